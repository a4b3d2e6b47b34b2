"""Rows laid out for the kernels: everything about one row is contiguous."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pcaqs_airflow.core.balance.balancer import FARTHEST, LEADING, Balancer
from pcaqs_airflow.core.features import Features
from pcaqs_airflow.core.jit import kernel

_TILE = 256  # Rows transposed at a time, to stay in the processor's cache.


class Encoded(NamedTuple):
    """A chunk in the balancer's terms.

    Attributes:
        points: (rows, at least LEADING) Padded with zeros.
        leading: (rows, LEADING) The points along the leading axes.
        shrink: (rows,) The factor that brings a point within the balancer's radius.
        ranks: (rows, numbers) Quantile cells.
        labels: (rows, labels) Category codes, then null flags.
    """

    points: NDArray[np.float32]
    leading: NDArray[np.float32]
    shrink: NDArray[np.float32]
    ranks: NDArray[np.uint8]
    labels: NDArray[np.uint8]


def encode(features: Features, balancer: Balancer) -> Encoded:
    numbers = np.ascontiguousarray(features.numbers)
    columns, rows = numbers.shape
    points = np.zeros((rows, max(columns, LEADING)), np.float32)
    ranks = np.empty((rows, columns), np.uint8)
    scale = np.float32(balancer.scale)
    _transpose(numbers, balancer.fill, balancer.centre, scale, balancer.edges, points, ranks)

    norms = np.sqrt(np.einsum("ij,ij->i", points, points))
    flags = np.isnan(numbers[balancer.nullable]).view(np.uint8)
    return Encoded(
        points=points,
        leading=points if balancer.axes is None else points @ balancer.axes,
        shrink=balancer.radius / np.maximum(norms, balancer.radius),
        ranks=ranks,
        labels=np.concatenate([features.codes, flags]).T.copy(),
    )


@kernel
def _transpose(
    numbers: NDArray[np.float32],
    fill: NDArray[np.float32],
    centre: NDArray[np.float32],
    scale: np.float32,
    edges: NDArray[np.float32],
    points: NDArray[np.float32],
    ranks: NDArray[np.uint8],
) -> None:
    columns, rows = numbers.shape
    limit = np.float32(FARTHEST)
    values = np.empty(_TILE, np.float32)
    below = np.empty(_TILE, np.int32)
    for start in range(0, rows, _TILE):
        count = min(_TILE, rows - start)
        tile_points, tile_ranks = points[start:], ranks[start:]
        for column in range(columns):
            source = numbers[column, start:]
            for i in range(count):
                values[i] = fill[column] if np.isnan(source[i]) else source[i]
            for i in range(count):
                rank = np.int32(0)
                for cell in range(63):
                    rank = np.int32(rank + (values[i] > edges[column, cell]))
                below[i] = rank
            for i in range(count):
                tile_ranks[i, column] = below[i]
                tile_points[i, column] = min(
                    max((values[i] - centre[column]) * scale, -limit), limit
                )
