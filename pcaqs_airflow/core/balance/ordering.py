"""Order rows so that neighbours in the order are neighbours in space."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from pcaqs_airflow.core.balance.balancer import LEADING
from pcaqs_airflow.core.balance.points import Encoded
from pcaqs_airflow.core.jit import kernel

# NumPy sorts integers far faster than it argsorts, so a key carries its row in the low bits.
_ROW_BITS = 32
_ROW_MASK = 2**_ROW_BITS - 1
_PROBES = 64  # Pairs of rows that estimate a node's widest direction.


def stratum_order(strata: NDArray[np.integer]) -> NDArray[np.int64]:
    """All rows, by stratum and then by position."""
    return np.sort(strata.astype(np.int64) << _ROW_BITS | np.arange(len(strata))) & _ROW_MASK


def tree_order(encoded: Encoded, rows: NDArray[np.int64], leaf: int) -> NDArray[np.int64]:
    """Cut `rows` across their widest direction, again and again, into runs of `leaf` rows."""
    depth = ((len(rows) - 1) // leaf).bit_length()
    padded = np.full(leaf << depth, np.iinfo(np.int64).max)
    keys = padded[: len(rows)]
    keys[:] = rows
    for level in range(depth, 0, -1):
        _project(encoded.leading, encoded.shrink, keys, leaf << level)
        padded.reshape(-1, leaf << level).sort()
        keys &= _ROW_MASK
    return keys


@kernel
def _project(
    points: NDArray[np.float32], shrink: NDArray[np.float32], keys: NDArray[np.int64], width: int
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
            along = np.float32(0)
            for axis in range(axes):
                along += points[node[i], axis] * direction[axis]
            magnitude = np.int64(np.float32(abs(along)).view(np.int32))  # Sorts as the float does.
            node[i] |= (-magnitude if along < 0 else magnitude) << _ROW_BITS
