"""Rows laid out for the kernels: everything about one row is contiguous."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pcaqs_airflow.core.balance.balancer import FARTHEST, LEADING, RANKS, Balancer
from pcaqs_airflow.core.features import Features
from pcaqs_airflow.core.jit import kernel

_TILE = 128  # Rows transposed at a time, to stay in the processor's cache.
_EDGES_AT_ONCE = 9  # Divides RANKS - 1, and is few enough for the compiler to unroll.


class Encoded(NamedTuple):
    """Rows in the balancer's terms.

    Attributes:
        points: (rows, at least LEADING) Padded with zeros.
        leading: (rows, LEADING) The points along the leading axes; `points` itself if as narrow.
        shrink: (rows,) The factor that brings a point within the balancer's radius.
        ranks: (rows, numbers) Quantile cells.
        labels: (rows, labels) Category codes, then null flags.
    """

    points: NDArray[np.float32]
    leading: NDArray[np.float32]
    shrink: NDArray[np.float32]
    ranks: NDArray[np.uint8]
    labels: NDArray[np.uint8]

    def take(self, rows: NDArray[np.int64]) -> Encoded:
        points = self.points.take(rows, axis=0)
        return Encoded(
            points,
            points if self.leading is self.points else self.leading.take(rows, axis=0),
            self.shrink.take(rows),
            self.ranks.take(rows, axis=0),
            self.labels.take(rows, axis=0),
        )


def encode(features: Features, balancer: Balancer) -> Encoded:
    numbers = np.ascontiguousarray(features.numbers)
    columns, rows = numbers.shape
    points = np.zeros((rows, max(columns, LEADING)), np.float32)
    squares = np.zeros(rows, np.float32)
    ranks = np.empty((rows, columns), np.uint8)
    _encode(
        numbers,
        balancer.fill,
        balancer.centre,
        balancer.scale,
        balancer.edges,
        points,
        squares,
        ranks,
    )

    null_flags = np.isnan(numbers[balancer.nullable]).view(np.uint8)
    return Encoded(
        points=points,
        leading=points if balancer.axes is None else points @ balancer.axes,
        shrink=np.divide(balancer.radius, np.maximum(np.sqrt(squares), balancer.radius)),
        ranks=ranks,
        labels=np.concatenate([features.codes, null_flags]).T.copy(),
    )


@kernel
def _encode(
    numbers: NDArray[np.float32],
    fill: NDArray[np.float32],
    centre: NDArray[np.float32],
    scale: np.float32,
    edges: NDArray[np.float32],
    points: NDArray[np.float32],
    squares: NDArray[np.float32],
    ranks: NDArray[np.uint8],
) -> None:
    columns, rows = numbers.shape
    limit = np.float32(FARTHEST)
    values = np.zeros(_TILE, np.float32)
    below = np.empty(_TILE, np.int32)
    for start in range(0, rows, _TILE):
        count = min(_TILE, rows - start)
        tile_points, tile_squares, tile_ranks = points[start:], squares[start:], ranks[start:]
        for column in range(columns):
            source, mean, median = numbers[column, start:], fill[column], centre[column]
            for i in range(count):
                values[i] = mean if np.isnan(source[i]) else source[i]
            # Counting edges vectorises, and so beats a binary search.
            for i in range(_TILE):
                below[i] = 0
            for first in range(0, RANKS - 1, _EDGES_AT_ONCE):
                some = edges[column, first:]
                for i in range(_TILE):
                    rank = below[i]
                    for edge in range(_EDGES_AT_ONCE):
                        rank = np.int32(rank + (values[i] > some[edge]))
                    below[i] = rank
            for i in range(count):
                values[i] = min(max((values[i] - median) * scale, -limit), limit)
                tile_squares[i] += values[i] * values[i]
            for i in range(count):
                tile_points[i, column] = values[i]
                tile_ranks[i, column] = below[i]
