"""From Arrow columns to the core's numbers and codes. Published values never pass through here."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pcaqs_airflow.core.codes import calendar_codes, hash_text_ends, text_codes
from pcaqs_airflow.core.features import FIRST_CATEGORY_CODE, NULL_CODE, OTHER_CODE, Features
from pcaqs_airflow.core.randomness import Hashes
from pcaqs_airflow.core.scaling import standardise
from pcaqs_airflow.io.table import take_values

LONGEST_LABEL_BYTES = 200

Floats = NDArray[np.floating]


@dataclass(frozen=True)
class NumberColumn:
    """A column that is read as numbers: value = centre + scale * feature.

    Dates, times and durations count their type's own units; booleans are 0 and 1.

    Attributes:
        element: Its place in a list. Each place of equally long lists is a column of its own.
        unused: Why it does not steer selection, or None if it does.
        identifier: It is a key or looks like one, so distances between rows should ignore it.
    """

    name: str
    element: int | None
    centre: float
    scale: float
    unused: str | None = None
    identifier: bool = False

    @property
    def label(self) -> str:
        return self.name if self.element is None else f"{self.name}[{self.element}]"


@dataclass(frozen=True)
class CategoryColumn:
    """Text, a nested column, or a part of a date, read as codes.

    Attributes:
        vocabulary: The commonest values, commonest first, as UTF-8 with `surrogateescape`.
        unused: Why it does not steer selection, or None if it does.
        part: "month", "weekday" or "hour", if it is that part of a date or timestamp column.
        buckets: Text outside the vocabulary is hashed into this many further codes. With none,
            it has OTHER_CODE.
        complete: The vocabulary held every value of the pilot. A value outside it is then a
            category that the pilot missed, and not a long tail, so its bucket is worth balancing.
        found: Common values that only the full read met, by the code of their bucket.
    """

    name: str
    vocabulary: list[str]
    unused: str | None = None
    part: str | None = None
    buckets: int = 0
    complete: bool = False
    found: dict[str, list[str]] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return f"{self.name} ({self.part})" if self.part else self.name

    @property
    def first_bucket(self) -> int:
        return FIRST_CATEGORY_CODE + len(self.vocabulary)

    @property
    def code_count(self) -> int:
        """Every code of the column is below this."""
        return self.first_bucket + self.buckets

    def values_of(self, code: int) -> list[str]:
        """The common values that are known to have this code."""
        if FIRST_CATEGORY_CODE <= code < self.first_bucket:
            return [self.vocabulary[code - FIRST_CATEGORY_CODE]]
        return self.found.get(str(code), [])

    def codes(self, column: pa.ChunkedArray) -> NDArray[np.uint8]:
        if self.part:
            return _with_nulls(calendar_codes(*_local_ticks(plain(column)), self.part), column)
        if not (self.vocabulary or self.buckets):
            return _with_nulls(np.full(len(column), OTHER_CODE, np.uint8), column)
        known = [label.encode(errors="surrogateescape") for label in self.vocabulary]
        vocabulary = _hashes(pa.array(known, pa.large_binary()))
        parts = [_text_codes(values, vocabulary, self.buckets) for values in column.chunks]
        return np.concatenate([np.empty(0, np.uint8), *parts])


@dataclass(frozen=True)
class Encoding:
    """The meaning of each array row in `Features`."""

    numbers: list[NumberColumn]
    categories: list[CategoryColumn]

    @property
    def names(self) -> list[str]:
        """The table columns that `encode` reads."""
        return list(dict.fromkeys(column.name for column in self.columns))

    @property
    def columns(self) -> list[NumberColumn | CategoryColumn]:
        return [*self.numbers, *self.categories]

    def guides(self) -> Encoding:
        """The columns that steer selection."""
        return Encoding(
            [column for column in self.numbers if not column.unused],
            [
                column if column.complete else replace(column, buckets=0)
                for column in self.categories
                if not column.unused
            ],
        )

    def guides_of(self, features: Features) -> Features:
        """What `guides().encode` would give, from what `encode` gave."""
        guiding = [row for row, column in enumerate(self.categories) if not column.unused]
        codes = features.codes[guiding]
        for row, column in zip(codes, (self.categories[row] for row in guiding), strict=True):
            if column.buckets and not column.complete:
                row[row >= column.first_bucket] = OTHER_CODE
        # A view saves a copy of nearly the whole chunk, when the guiding columns are consecutive.
        rows = np.flatnonzero([not column.unused for column in self.numbers])
        consecutive = len(rows) and rows[-1] - rows[0] < len(rows)
        return Features(
            features.numbers[slice(rows[0], rows[-1] + 1) if consecutive else rows], codes
        )

    def encode(self, data: pa.Table) -> Features:
        numbers = np.empty((len(self.numbers), len(data)), np.float32)
        raw = number_arrays(data, [(column.name, column.element) for column in self.numbers])
        for column, values, out in zip(self.numbers, raw, numbers, strict=True):
            standardise(values, column.centre, column.scale, out)
        codes = np.empty((len(self.categories), len(data)), np.uint8)
        for row, category in enumerate(self.categories):
            codes[row] = category.codes(data[category.name])
        return Features(numbers, codes)


def plain_type(kind: pa.DataType) -> pa.DataType:
    """The type of the values, without a dictionary, runs or an extension around them."""
    if isinstance(kind, pa.BaseExtensionType):
        return plain_type(kind.storage_type)
    is_encoded = pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind)
    return plain_type(kind.value_type) if is_encoded else kind


def plain(column: pa.ChunkedArray) -> pa.ChunkedArray:
    kind = plain_type(column.type)
    return column if kind == column.type else pa.chunked_array(map(_plain, column.chunks), kind)


def _plain(values: pa.Array) -> pa.Array:
    if isinstance(values, pa.ExtensionArray):
        return _plain(values.storage)
    if isinstance(values, pa.DictionaryArray):
        return take_values(_plain(values.dictionary), values.indices)
    if isinstance(values, pa.RunEndEncodedArray):
        rows = np.arange(values.offset, values.offset + len(values))
        runs = np.searchsorted(values.run_ends.to_numpy(), rows, side="right")
        return take_values(_plain(values.values), pa.array(runs))
    return values


def is_number(kind: pa.DataType) -> bool:
    if getattr(kind, "type_name", None) == "numeric":  # PostgreSQL's, carried exactly as text
        return True
    kind, types = plain_type(kind), pa.types
    tests = (types.is_integer, types.is_floating, types.is_decimal, types.is_boolean)
    return any(test(kind) for test in tests) or (
        types.is_temporal(kind) and not types.is_interval(kind)
    )


def is_text(kind: pa.DataType) -> bool:
    """Whether values are strings or bytes."""
    name = str(plain_type(kind)).removeprefix("large_").removeprefix("fixed_size_")
    return name.startswith(("string", "binary"))


def calendar_parts(kind: pa.DataType) -> tuple[str, ...]:
    """The parts by which people group a column of this type."""
    kind = plain_type(kind)
    if pa.types.is_timestamp(kind):
        return ("month", "weekday", "hour")
    return ("month", "weekday") if pa.types.is_date(kind) else ()


def is_number_list(kind: pa.DataType) -> bool:
    kind, types = plain_type(kind), pa.types
    tests = (types.is_list, types.is_large_list, types.is_fixed_size_list)
    return any(test(kind) for test in tests) and is_number(kind.value_type)


def number_places(schema: pa.Schema) -> list[tuple[str, int | None]]:
    """The name and list element of everything that its type alone shows to be a number."""
    places: list[tuple[str, int | None]] = []
    for column in schema:
        if is_number(column.type):
            places.append((column.name, None))
        elif is_number_list(column.type):
            length = getattr(plain_type(column.type), "list_size", 0)
            places.extend((column.name, element) for element in range(length))
    return places


def number_arrays(data: pa.Table, places: Sequence[tuple[str, int | None]]) -> Iterator[Floats]:
    """The values of each (name, list element), read-only and with NaN for null."""
    # `places` may name only some of a list's elements, and in any order.
    lengths = dict(sorted((name, element + 1) for name, element in places if element is not None))
    unpacked = None
    for name, element in places:
        if element is not None and name != unpacked:
            lists = plain(data[name]).combine_chunks()
            length = getattr(lists.type, "list_size", lengths[name])
            unpacked, elements = name, _list_elements(lists, length)
        values = _floats(data[name]) if element is None else elements[element]
        values.flags.writeable = False  # One array type, so each kernel compiles once.
        yield values


def _floats(column: pa.ChunkedArray) -> Floats:
    column = plain(column)
    if pa.types.is_decimal128(column.type) and len(column):
        return np.concatenate([_decimal_floats(values) for values in column.chunks if len(values)])
    if pa.types.is_temporal(column.type):
        column = column.cast(pa.int32() if column.type.bit_width == 32 else pa.int64())
    if column.type not in (pa.float32(), pa.float64()):
        column = column.cast(pa.float64(), safe=False)
    return column.to_numpy()


def _decimal_floats(values: pa.Decimal128Array) -> NDArray[np.float64]:
    """Arrow's own cast rounds exactly, which takes ten times as long and is not needed here."""
    words = np.frombuffer(values.buffers()[1], np.int64, 2 * len(values), 16 * values.offset)
    low, high = words[::2], words[1::2]
    floats = low.astype(np.float64)
    if values.type.precision > 18:
        floats += (high + (low < 0)) * 2.0**64
    floats /= 10.0**values.type.scale
    if values.null_count:
        floats[values.is_null().to_numpy(zero_copy_only=False)] = np.nan
    return floats


def _list_elements(lists: pa.Array, length: int) -> Floats:
    """(length, rows) A list that is null, or has another length, is missing in every place."""
    whole = pc.equal(pc.list_value_length(lists), length).fill_null(False)
    flat = _floats(pa.chunked_array([lists.filter(whole).flatten()]))
    if not whole.false_count:
        return flat.reshape(-1, length).T.copy()
    elements = np.full((length, len(lists)), np.nan, flat.dtype)
    elements[:, whole.to_numpy(zero_copy_only=False)] = flat.reshape(-1, length).T
    return elements


def text_bytes(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return plain(column).cast(pa.large_binary())


def _text_codes(values: pa.Array, vocabulary: Hashes, buckets: int) -> NDArray[np.uint8]:
    if isinstance(values, pa.DictionaryArray) and 0 < len(values.dictionary) < len(values):
        codes = pa.array(_text_codes(values.dictionary, vocabulary, buckets))
        return np.asarray(codes.take(values.indices).fill_null(NULL_CODE))
    text = _plain(values).cast(pa.large_binary())
    return _with_nulls(text_codes(_hashes(text), vocabulary, buckets), pa.chunked_array([text]))


def _hashes(text: pa.LargeBinaryArray) -> Hashes:
    _, offsets, data = text.buffers()
    hashes = np.empty(len(text), np.uint64)
    if len(text):
        arrays = np.frombuffer(offsets, np.int64)[text.offset :], np.frombuffer(data or b"", "u1")
        for array in arrays:
            array.flags.writeable = False  # One array type, so the kernel compiles once.
        hash_text_ends(*arrays, hashes)
    return hashes


def _local_ticks(column: pa.ChunkedArray) -> tuple[NDArray[np.int64], int]:
    """The values as the clock of their own time zone shows them, and the ticks in a day."""
    kind = column.type
    if getattr(kind, "tz", None) not in (None, "UTC"):
        column = pc.local_timestamp(column)
    whole = column.cast(pa.int32() if kind.bit_width == 32 else pa.int64()).fill_null(0)
    per_second = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}[getattr(kind, "unit", "ms")]
    per_day = 1 if kind.bit_width == 32 else 86_400 * per_second
    return whole.to_numpy().astype(np.int64, copy=False), per_day


def _with_nulls(codes: NDArray[np.uint8], column: pa.ChunkedArray) -> NDArray[np.uint8]:
    column = plain(column)  # A dictionary or runs keep their nulls among the values.
    if column.null_count:
        codes[column.is_null().to_numpy()] = NULL_CODE
    return codes
