"""From Arrow columns to the core's numbers and codes. Published values never pass through here."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pcaqs_airflow.core.features import FIRST_CATEGORY_CODE, NULL_CODE, OTHER_CODE, Features
from pcaqs_airflow.core.scaling import standardise
from pcaqs_airflow.io.table import take_values

LONGEST_LABEL_BYTES = 200

Floats = NDArray[np.float32] | NDArray[np.float64]


@dataclass(frozen=True)
class NumberColumn:
    """A column that is read as numbers: value = centre + scale * feature.

    Dates, times and durations count their type's own units; booleans are 0 and 1.

    Attributes:
        element: The place in a fixed-size list, each of which is a column of its own.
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
    """Any other column. With no vocabulary, as for free text, only its nulls are told apart.

    Attributes:
        vocabulary: The commonest values, commonest first, as UTF-8 with `surrogateescape`.
    """

    name: str
    vocabulary: list[str]
    unused: str | None = None

    @property
    def label(self) -> str:
        return self.name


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
            [column for column in self.categories if not column.unused],
        )

    def guides_of(self, features: Features) -> Features:
        """What `guides().encode` would give, from what `encode` gave."""
        return Features(
            _guiding(features.numbers, self.numbers), _guiding(features.codes, self.categories)
        )

    def encode(self, data: pa.Table) -> Features:
        numbers = np.empty((len(self.numbers), len(data)), np.float32)
        raw = number_arrays(data, [(column.name, column.element) for column in self.numbers])
        for column, values, out in zip(self.numbers, raw, numbers, strict=True):
            standardise(values, column.centre, column.scale, out)
        codes = np.empty((len(self.categories), len(data)), np.uint8)
        for row, category in enumerate(self.categories):
            codes[row] = _codes(data[category.name], category.vocabulary)
        return Features(numbers, codes)


def _guiding(array: NDArray, columns: Sequence[NumberColumn | CategoryColumn]) -> NDArray:
    """The array rows of the guiding columns: a view, when they are consecutive."""
    rows = np.flatnonzero([not column.unused for column in columns])
    consecutive = len(rows) and rows[-1] - rows[0] < len(rows)
    return array[rows[0] : rows[-1] + 1] if consecutive else array[rows]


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


def number_places(schema: pa.Schema) -> list[tuple[str, int | None]]:
    """The name and list element of everything that is read as a number."""
    places: list[tuple[str, int | None]] = []
    for field in schema:
        kind = plain_type(field.type)
        if is_number(field.type):
            places.append((field.name, None))
        elif pa.types.is_fixed_size_list(kind) and is_number(kind.value_type):
            places.extend((field.name, element) for element in range(kind.list_size))
    return places


def number_arrays(data: pa.Table, places: Sequence[tuple[str, int | None]]) -> Iterator[Floats]:
    """Each place's values, read-only and with NaN for null. Plain floats are not copied."""
    unpacked = None
    for name, element in places:
        if element is not None and name != unpacked:
            unpacked, elements = name, _list_elements(plain(data[name]).combine_chunks())
        values = _floats(data[name]) if element is None else elements[element]
        values.flags.writeable = False  # One array type, so each kernel compiles once.
        yield values


def _floats(column: pa.ChunkedArray) -> Floats:
    column = plain(column)
    if pa.types.is_temporal(column.type):
        column = column.cast(pa.int32() if column.type.bit_width == 32 else pa.int64())
    if column.type not in (pa.float32(), pa.float64()):
        column = column.cast(pa.float64(), safe=False)
    return column.to_numpy()


def _list_elements(lists: pa.FixedSizeListArray) -> Floats:
    size = lists.type.list_size
    flat = _floats(pa.chunked_array([lists.values.slice(lists.offset * size, len(lists) * size)]))
    elements = flat.reshape(len(lists), size).T.copy()
    elements[:, lists.is_null().to_numpy(zero_copy_only=False)] = np.nan
    return elements


def text_bytes(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return plain(column).cast(pa.large_binary())


def _codes(column: pa.ChunkedArray, vocabulary: list[str]) -> NDArray[np.uint8]:
    column = plain(column)  # A dictionary or runs keep their nulls among the values.
    if vocabulary:
        known = [label.encode(errors="surrogateescape") for label in vocabulary]
        ranks = pc.index_in(text_bytes(column), value_set=pa.array(known, pa.large_binary()))
        ranks = ranks.fill_null(OTHER_CODE - FIRST_CATEGORY_CODE).to_numpy()
        codes = (ranks + FIRST_CATEGORY_CODE).astype(np.uint8)
    else:
        codes = np.full(len(column), OTHER_CODE, np.uint8)
    if column.null_count:
        codes[column.is_null().to_numpy()] = NULL_CODE
    return codes
