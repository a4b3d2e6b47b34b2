"""Put each row in one cell of each column."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from pcaqs_airflow.core.features import NULL_CODE, Features
from pcaqs_airflow.core.jit import kernel

EDGES_AT_ONCE = 4
"""Each column's edges are padded with infinity to a multiple of this."""

_BLOCK_ROWS = 2048
_MAGNITUDE, _INFINITY = np.int32(0x7FFFFFFF), np.int32(0x7F800000)  # Bits of a float32.


def column_cells(
    features: Features, edges: NDArray[np.float32], spare: int = 0
) -> tuple[NDArray[np.uint8], NDArray[np.float64]]:
    """Return the cells, and what the same pass learns about each number column.

    Returns:
        cells: (columns + spare, rows) The spare array rows are not filled.
        facts: (number columns, 4) The lowest value, the highest, the sum and the sum of squares.
    """
    numbers, categories = len(features.numbers), len(features.codes)
    cells = np.empty((numbers + categories + spare, len(features)), np.uint8)
    facts = np.tile([np.inf, -np.inf, 0.0, 0.0], (numbers, 1))
    _bin(np.ascontiguousarray(features.numbers), edges, cells, facts)
    cells[numbers : numbers + categories] = features.codes
    return cells, facts


def null_counts(cells: NDArray[np.uint8]) -> NDArray[np.uint16]:
    """How many values each row lacks."""
    counts = np.zeros(cells.shape[1], np.uint16)
    for column in np.flatnonzero(cells.min(axis=1, initial=1) == NULL_CODE):
        counts += cells[column] == NULL_CODE
    return counts


@kernel
def _bin(
    numbers: NDArray[np.float32],
    edges: NDArray[np.float32],
    cells: NDArray[np.uint8],
    facts: NDArray[np.float64],
) -> None:
    # Comparing a block with several edges at a time vectorises, which a binary search does not.
    passed, ends = np.empty(_BLOCK_ROWS, np.int32), np.empty(2, np.float32)
    for column in range(len(numbers)):
        cuts = edges[column]
        for start in range(0, numbers.shape[1], _BLOCK_ROWS):
            values = numbers[column, start : start + _BLOCK_ROWS]
            _find_ends(values.view(np.int32), ends.view(np.int32))
            # Edges outside the block's range need no comparison with each row.
            first = np.searchsorted(cuts, ends[0]) // EDGES_AT_ONCE * EDGES_AT_ONCE
            total = squares = 0.0
            for row in range(len(values)):
                missing = math.isnan(values[row])
                passed[row] = 0 if missing else 1 + first
                value = np.float64(np.float32(0) if missing else values[row])
                total, squares = total + value, squares + value * value
            for edge in range(first, np.searchsorted(cuts, ends[1], "right"), EDGES_AT_ONCE):
                a, b, c, d = cuts[edge], cuts[edge + 1], cuts[edge + 2], cuts[edge + 3]
                for row in range(len(values)):
                    x = values[row]
                    passed[row] += int(x >= a) + int(x >= b) + int(x >= c) + int(x >= d)
            out = cells[column, start : start + _BLOCK_ROWS]
            for row in range(len(values)):
                out[row] = passed[row]
            facts[column, 0] = min(facts[column, 0], ends[0])
            facts[column, 1] = max(facts[column, 1], ends[1])
            facts[column, 2] += total
            facts[column, 3] += squares


@kernel
def _find_ends(bits: NDArray[np.int32], ends: NDArray[np.int32]) -> None:
    """Find the lowest and highest float that is not NaN. Floats are given and written as bits.

    A minimum of floats does not vectorise, so this uses integers that have the same order.
    """
    highest = _INFINITY
    lowest = np.int32(~highest)
    low, high = highest, lowest
    for row in range(len(bits)):
        key = np.int32(bits[row] ^ ((bits[row] >> 31) & _MAGNITUDE))
        present = np.int32(bits[row] & _MAGNITUDE) <= _INFINITY
        low, high = min(low, key if present else highest), max(high, key if present else lowest)
    ends[0], ends[1] = low ^ ((low >> 31) & _MAGNITUDE), high ^ ((high >> 31) & _MAGNITUDE)
