"""Order rows so that neighbours in the order are neighbours in space."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from pcaqs_airflow.core.balance.balancer import LEADING
from pcaqs_airflow.core.balance.encoding import Encoded
from pcaqs_airflow.core.jit import kernel

_PROBES = 64  # Rows that estimate a node's widest direction.


def tree_order(encoded: Encoded, rows: NDArray[np.int64], leaf: int) -> NDArray[np.int64]:
    """Cut `rows` across their widest direction, again and again, into runs of `leaf` rows."""
    ordered = rows.copy()
    _order(encoded.leading, encoded.shrink, ordered, leaf)
    return ordered


@kernel
def _order(
    points: NDArray[np.float32], shrink: NDArray[np.float32], rows: NDArray[np.int64], leaf: int
) -> None:
    keys = np.empty(len(rows), np.float32)
    probes = np.empty((_PROBES, LEADING), np.float32)
    direction = np.empty(LEADING, np.float32)
    width = leaf
    while width < len(rows):
        width *= 2
    while width > leaf:
        for start in range(0, len(rows) - width // 2, width):
            node = rows[start : start + width]
            _widest_direction(points, shrink, node, probes, direction)
            for i in range(len(node)):
                key = np.float32(0)
                for axis in range(len(direction)):
                    key += points[node[i], axis] * direction[axis]
                keys[i] = key
            _partition(keys, node, width // 2)
        width //= 2


@kernel
def _widest_direction(
    points: NDArray[np.float32],
    shrink: NDArray[np.float32],
    rows: NDArray[np.int64],
    probes: NDArray[np.float32],
    direction: NDArray[np.float32],
) -> None:
    """Add up differences between rows, each turned to agree with the sum so far."""
    count = min(_PROBES, len(rows) // 2)
    stride = len(rows) // 2 // count
    for axis in range(len(direction)):
        direction[axis] = 0
    for probe in range(count):
        a, b = rows[probe * stride], rows[len(rows) - 1 - probe * stride]
        along = np.float32(0)
        for axis in range(len(direction)):
            along += (points[a, axis] - points[b, axis]) * direction[axis]
        step = min(shrink[a], shrink[b])
        step = -step if along < 0 else step
        for axis in range(len(direction)):
            direction[axis] += step * (points[a, axis] - points[b, axis])


@kernel
def _partition(keys: NDArray[np.float32], rows: NDArray[np.int64], cut: int) -> None:
    """Quickselect: move the rows with the `cut` smallest keys to the front."""
    low, high = 0, len(rows) - 1
    while low < high:
        pivot = keys[cut]
        left, right = low, high
        while left <= right:
            while keys[left] < pivot:
                left += 1
            while keys[right] > pivot:
                right -= 1
            if left <= right:
                keys[left], keys[right] = keys[right], keys[left]
                rows[left], rows[right] = rows[right], rows[left]
                left += 1
                right -= 1
        if right < cut:
            low = left
        if left > cut:
            high = right
