"""Order rows so that neighbours in the order are neighbours in space."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pcaqs_airflow.core.balance.geometry import LEADING, Points
from pcaqs_airflow.core.jit import kernel

# NumPy sorts integers far faster than it argsorts, so a key carries its row in the low bits.
_ROW_BITS = 32
_ROW_MASK = 2**_ROW_BITS - 1
_PROBES = 64  # Pairs of rows that estimate a node's widest direction.


class Levels(NamedTuple):
    """Sets of rows that each have one probability.

    Attributes:
        of_row: (rows,) Each row's level.
        weights: (levels,) How many source rows a selected row stands for, up to a common factor.
    """

    of_row: NDArray[np.integer]
    weights: NDArray[np.float64]

    def sort(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """Bring the rows of each level together, and keep their order otherwise."""
        if len(self.weights) == 1:
            return rows
        return rows[np.argsort(self.of_row[rows], kind="stable")]

    def scales(self, rows: NDArray[np.int64]) -> NDArray[np.float32]:
        """The weights of `rows`, scaled so that their squares average 1."""
        if len(self.weights) == 1:
            return np.ones(len(rows), np.float32)
        weights = self.weights[self.of_row[rows]]
        return (weights / np.sqrt(np.mean(weights**2))).astype(np.float32)


def stratum_order(
    combinations: NDArray[np.uint32], strata: NDArray[np.integer], rng: np.random.Generator
) -> NDArray[np.int64]:
    """List all rows by combination of groups, then by stratum, and then in random order."""
    if strata.max() >= len(strata):
        strata = np.unique(strata, return_inverse=True)[1]
    strata = combinations * np.int64(strata.max() + 1) + strata.astype(np.int64)
    row_bits = len(strata).bit_length()
    random_bits = 63 - row_bits - int(strata.max()).bit_length()
    keys = rng.integers(2**random_bits, size=len(strata)) | strata.astype(np.int64) << random_bits
    return np.sort(keys << row_bits | np.arange(len(strata))) & 2**row_bits - 1


def tree_order(
    points: Points, rows: NDArray[np.int64], leaf: int, blur: np.float32, rng: np.random.Generator
) -> NDArray[np.int64]:
    """Cut `rows` across their widest direction, again and again, into runs of `leaf` rows."""
    rows = rng.permutation(rows)  # Ties must not be decided by the position in the table.
    _, leading, shrink = points._replace(full=points.leading).take(rows)
    depth = ((len(rows) - 1) // leaf).bit_length()
    padded = np.full(leaf << depth, np.iinfo(np.int64).max)
    keys = padded[: len(rows)]
    keys[:] = np.arange(len(rows))
    for level in range(depth, 0, -1):
        _project(leading, shrink, keys, leaf << level, blur)
        padded.reshape(-1, leaf << level).sort()
        keys &= _ROW_MASK
    return rows[keys]


@kernel
def _project(
    points: NDArray[np.float32],
    shrink: NDArray[np.float32],
    keys: NDArray[np.int64],
    width: int,
    blur: np.float32,
) -> None:
    """Prefix each row with its position along the widest direction of its run of `width` rows."""
    direction = np.empty(LEADING, np.float32)
    axes = points.shape[1]
    for start in range(0, len(keys), width):
        node = keys[start : start + width]

        # Differences between rows, each turned to agree with those before, add up along it.
        for axis in range(axes):
            direction[axis] = 0
        for probe in range(0, len(node) // 2, max(1, len(node) // (2 * _PROBES))):
            a, b = node[probe], node[len(node) - 1 - probe]
            agreement = np.float32(0)
            for axis in range(axes):
                agreement += (points[a, axis] - points[b, axis]) * direction[axis]
            step = min(shrink[a], shrink[b]) * np.float32(-1 if agreement < 0 else 1)
            for axis in range(axes):
                direction[axis] += step * (points[a, axis] - points[b, axis])

        for i in range(len(node)):
            along = blur * np.float32(node[i] / len(keys))  # The rows are in random order.
            for axis in range(axes):
                along += points[node[i], axis] * direction[axis]
            magnitude = np.int64(np.float32(abs(along)).view(np.int32))  # Sorts as the float does.
            node[i] |= (-magnitude if along < 0 else magnitude) << _ROW_BITS
