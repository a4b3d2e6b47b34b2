"""Hashes of column values that stay the same across files, runs and integer widths."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from pcaqs_airflow.core.randomness import Hashes, hash_strings, mix
from pcaqs_airflow.errors import SettingsError
from pcaqs_airflow.io.encoding import is_number, is_text, plain, plain_type, text_bytes

_NULL_WORD = np.uint64(0xA5A5_5A5A_C3C3_3C3C)


def check_hashable(option: str, names: Sequence[str], schema: pa.Schema) -> None:
    for name in names:
        kind = schema.field(name).type
        if not (is_number(kind) or is_text(kind) or pa.types.is_null(kind)):
            raise SettingsError(
                f"{option} names {name!r}, whose type is {kind}. "
                "Name a column of numbers, text, dates or booleans."
            )


def hash_rows(data: pa.Table, names: Sequence[str], seed: int) -> Hashes:
    """One hash a row of the named columns. Null is a value of its own, and NaN counts as null."""
    hashes = mix(np.array([seed], np.uint64))
    for name in names:
        column = plain(data[name])
        words = mix(_words(column))
        if column.null_count or pa.types.is_floating(column.type):
            words[is_missing(column)] = _NULL_WORD
        hashes = mix(hashes ^ words)
    return hashes


def look_up(ordered: Hashes, hashes: Hashes) -> tuple[np.ndarray, np.ndarray]:
    """Each hash's place among the `ordered` ones, and whether it is there at all."""
    places = np.searchsorted(ordered, hashes)
    found = ordered.take(places, mode="clip") == hashes if len(ordered) else places < 0
    return places, found


def is_missing(column: pa.ChunkedArray) -> np.ndarray:
    """Which values are null or NaN."""
    return np.asarray(plain(column).is_null(nan_is_null=True))


def _words(column: pa.ChunkedArray) -> Hashes:
    kind = plain_type(column.type)
    if pa.types.is_decimal(kind):
        column = column.cast(pa.string())
    if is_text(column.type):
        text = text_bytes(column).combine_chunks()
        _, offsets, data = text.buffers()
        words = np.empty(len(text), np.uint64)
        starts = np.frombuffer(offsets, np.int64)[text.offset :].copy()
        hash_strings(starts, np.frombuffer(data or b"", np.uint8).copy(), words)
        return words
    if pa.types.is_floating(kind):
        return np.asarray(column.cast(pa.float64()).to_numpy() + 0.0).view(np.uint64)  # -0 is 0
    if pa.types.is_temporal(kind) and kind.bit_width == 32:
        column = column.cast(pa.int32())
    return np.asarray(column.cast(pa.int64(), safe=False).fill_null(0)).view(np.uint64)
