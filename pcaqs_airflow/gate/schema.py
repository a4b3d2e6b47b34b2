"""Whether a sample has its source's columns, and how to read it as if it had their types."""

from __future__ import annotations

import pyarrow as pa

from pcaqs_airflow.io.encoding import is_number, is_text, plain, plain_type


class UnreadableError(Exception):
    """The sample's values cannot be measured. The message holds none of them."""


def schema_problems(source: pa.Schema, sample: pa.Schema, exact: bool) -> list[str]:
    """Unless `exact`, order, further columns and types that hold the same values are allowed."""
    problems = []
    for field in source:
        places = sample.get_all_field_indices(field.name)
        if len(places) != 1:
            count = "is repeated in" if places else "is missing from"
            problems.append(f"Column {field.name!r} {count} the sample.")
            continue
        found = sample.field(places[0]).type
        if found != field.type and (exact or not _comparable(field.type, found)):
            problems.append(_mistyped(field, found))
    if exact and not problems and sample.names != source.names:
        problems.append("The sample has further columns, or has them in another order.")
    return problems


def with_source_types(data: pa.Table, source: pa.Schema) -> pa.Table:
    """The source's columns of `data`, in types that encode as the source's do."""
    columns = {}
    for field in source:
        try:
            columns[field.name] = _with_source_type(data[field.name], field)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError):
            raise UnreadableError(_mistyped(field, data[field.name].type)) from None
    return pa.table(columns)


def _mistyped(field: pa.Field, found: pa.DataType) -> str:
    return f"Column {field.name!r} is {found} in the sample, and {field.type} in the source."


def _comparable(wanted: pa.DataType, found: pa.DataType) -> bool:
    if pa.types.is_null(plain_type(found)) or pa.types.is_null(wanted):
        return True
    # Text files have no types, so a sample's dates or empty columns may arrive as text.
    return _family(found) in (_family(wanted), "text")


def _family(kind: pa.DataType) -> str:
    values = plain_type(kind)
    if pa.types.is_timestamp(values) or pa.types.is_date(values):
        return "moment"
    if pa.types.is_time(values) or pa.types.is_duration(values):
        return "time" if pa.types.is_time(values) else "duration"
    return "number" if is_number(kind) else "text" if is_text(kind) else "other"


def _with_source_type(column: pa.ChunkedArray, field: pa.Field) -> pa.ChunkedArray:
    if column.type == field.type:
        return column
    column, values = plain(column), plain_type(field.type)
    if column.null_count == len(column):
        return pa.chunked_array([pa.nulls(len(column), values)])
    if is_text(column.type) and _family(values) not in ("text", "moment") and values != pa.null():
        raise UnreadableError(_mistyped(field, column.type))
    if pa.types.is_floating(column.type) and pa.types.is_null(values):
        return pa.chunked_array([pa.array(column.to_numpy(), from_pandas=True)])
    if pa.types.is_temporal(values):  # Features count the source's own units.
        return column.cast(values, safe=False)
    if pa.types.is_fixed_size_list(values) and is_number(values.value_type):
        return column.cast(pa.list_(pa.float64(), values.list_size), safe=False)
    return column
