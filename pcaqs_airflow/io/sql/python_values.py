"""A DB-API driver's Python values as Arrow arrays, for columns whose type is not declared."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime, time
from decimal import Decimal
from typing import Any

import pyarrow as pa

from pcaqs_airflow.errors import SourceError

# Arrow accepts other mixtures too, and changes values: among dates, a datetime loses its time.
_EXACT_MIXTURES = ({int, float}, {int, Decimal}, {bytes, bytearray, memoryview})


def to_array(name: str, values: Sequence[Any], so_far: pa.DataType) -> pa.Array:
    """One batch of the column `name`, whose earlier batches came to the type `so_far`."""
    try:
        array = _exact_array(values)
        if array is not None and (array := _continuing(array, so_far)) is not None:
            return array
    except (pa.ArrowException, OverflowError, TypeError):
        pass
    kinds = {type(value).__name__ for value in values if value is not None}
    earlier = "" if pa.types.is_null(so_far) else f" after {so_far}"
    raise SourceError(
        f"Column {name!r} holds values ({', '.join(sorted(kinds))}{earlier}) that no one type "
        "keeps exactly. Cast it in the query, or exclude it."
    )


def _exact_array(values: Sequence[Any]) -> pa.Array | None:
    """None where Arrow would silently change a value."""
    classes = set(map(type, values)) - {type(None)}
    if len(classes) > 1 and not any(classes <= mixture for mixture in _EXACT_MIXTURES):
        return None
    if classes & {datetime, time}:
        zoned = {value.tzinfo is not None for value in values if value is not None}
        if True in zoned and (False in zoned or time in classes):
            return None
    try:
        array = pa.array(values)
    except OverflowError:
        return pa.array(values, pa.uint64())
    # Dictionaries become one struct, in which each gains the keys of the others.
    return None if "struct<" in str(array.type) and array.to_pylist() != list(values) else array


def _continuing(array: pa.Array, so_far: pa.DataType) -> pa.Array | None:
    """`array` in a type that can follow `so_far` in one column, or None."""
    kind, types = array.type, pa.types
    if types.is_null(kind) or (types.is_integer(kind) and types.is_floating(so_far)):
        return array.cast(so_far)
    if types.is_timestamp(kind) and kind.tz:
        array = array.cast(pa.timestamp(kind.unit, "UTC"))
    if types.is_decimal128(kind):  # The digits seen so far say nothing of the rest.
        array = array.cast(pa.decimal128(38, kind.scale))
    return array if types.is_null(so_far) or _family(so_far) == _family(array.type) else None


def _family(kind: pa.DataType) -> object:
    types = pa.types
    if types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind):
        return "number"
    if types.is_struct(kind):
        return {field.name for field in kind}
    return kind if types.is_timestamp(kind) else kind.id
