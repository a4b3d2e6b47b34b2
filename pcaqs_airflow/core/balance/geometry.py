"""Rows as points in space, for the terms of the objective that compare numbers alone."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pcaqs_airflow.core.jit import kernel

LEADING = 32  # Covariances are tracked in this many directions.
RANKS = 64  # The number of quantile bins in a number column.
RANK_REACH = 3  # Two values count as similar while they are fewer than this many bins apart.

# Each term is scaled so that a random split scores about 1 on it, and is then multiplied by its
# priority. The terms compete: raising one priority lowers the gains of the other terms.
_ENERGY_PRIORITY = 1.5
_GAUSSIAN_PRIORITY = 12.0
_MEAN_PRIORITY = 2.6
_COVARIANCE_PRIORITY = 1.1
_RANK_PRIORITY = 0.125

_BLUR_STEPS = 8
_FINER_COLUMNS = 0.35  # If this share of the columns is fine-grained, the rows form no grid.
_STRAIGHT = 1.7  # Along a line, two steps lead twice as far as one. A random walk has 1.4.
_FARTHEST = 1e3  # In median distances. Farther out, float32 cannot tell neighbours apart.
_CLOSE = 0.05  # The distance between two points, divided by their distance from the centre.
_TILE = 128  # This many rows are handled at a time, so that they stay in the processor's cache.
_EDGES_AT_ONCE = 8  # This divides RANKS, and is small enough for the compiler to unroll.


class Weights(NamedTuple):
    """The weight of each term that compares numbers alone."""

    energy: np.float32
    gaussian: np.float32
    mean: np.float32
    covariance: np.float32
    rank: np.float32

    def times(self, *factors: float) -> Weights:
        """Multiply each weight by its own factor."""
        return Weights(*np.array(self, np.float32) * np.array(factors, np.float32))


class Points(NamedTuple):
    """Rows as points. The median distance between two different points is 1.

    Attributes:
        full: (rows, at least LEADING) The imputed, centred and scaled numbers, padded with zeros.
        leading: (rows, LEADING) The points along the leading axes. This is `full` itself if the
            table has no more columns than that.
        shrink: (rows,) The factor that brings each point within the geometry's radius.
    """

    full: NDArray[np.float32]
    leading: NDArray[np.float32]
    shrink: NDArray[np.float32]

    def take(self, rows: NDArray[np.int64]) -> Points:
        """Copy the points of `rows`."""
        full = self.full.take(rows, axis=0)
        leading = full if self.leading is self.full else self.leading.take(rows, axis=0)
        return Points(full, leading, self.shrink.take(rows))


@dataclass(frozen=True)
class Geometry:
    """How numbers become points.

    Attributes:
        centre: (numbers,) Each column's median.
        fill: (numbers,) Each column's mean, which replaces its nulls.
        scale: The factor that turns centred numbers into points.
        radius: Means and covariances treat farther points as if they lay at this distance from
            the centre. Otherwise the search would distort most rows to offset a few outliers.
        axes: (numbers, LEADING) The leading principal axes, or None for a narrower table.
        edges: (numbers, RANKS - 1) The quantiles of the points.
        blur: Distances below this one are hardly told apart. See `_blur`.
        precision: The type for products of points. For very close points, float32 would leave
            only rounding error, and the search would optimise that error.
    """

    centre: NDArray[np.float32]
    fill: NDArray[np.float32]
    scale: np.float32
    radius: np.float32
    axes: NDArray[np.float32] | None
    edges: NDArray[np.float32]
    weights: Weights
    blur: np.float32
    precision: type[np.floating]

    def points(self, numbers: NDArray[np.float32]) -> Points:
        """Turn `Features.numbers` into points."""
        full = np.zeros((numbers.shape[1], max(len(numbers), LEADING)), np.float32)
        squares = np.zeros(len(full), np.float32)
        _place(np.ascontiguousarray(numbers), self.fill, self.centre, self.scale, full, squares)
        shrink = np.divide(self.radius, np.maximum(np.sqrt(squares), self.radius))
        return Points(full, full if self.axes is None else full @ self.axes, shrink)

    def ranks(self, points: Points, width: int = 1) -> NDArray[np.uint8]:
        """(numbers, rows) The quantile bin of each value, with each `width` bins joined."""
        return bin_numbers(points.full.T, self.edges[:, width - 1 :: width])


def fit_geometry(pilot: NDArray[np.float32], rng: np.random.Generator) -> Geometry:
    """Fit to the numbers of a uniform sample of rows, in source order."""
    missing = np.isnan(pilot)
    totals = np.where(missing, 0, pilot).sum(axis=1, dtype=np.float64)
    fill = (totals / np.maximum((~missing).sum(axis=1), 1)).astype(np.float32)
    numbers = np.where(missing, fill[:, None], pilot)
    ordered = np.sort(numbers, axis=1)
    centre = ordered[:, ordered.shape[1] // 2].copy()

    centred = numbers.T - centre
    distances = _norms(centred - centred[rng.permutation(len(centred))])
    apart = distances[distances > 1e-12]  # Repeated rows would pull the median down to zero.
    scale = np.float32(1 / np.median(apart) if len(apart) else 1)
    distances *= scale
    points = np.clip(centred * scale, -_FARTHEST, _FARTHEST)
    blur = _blur(centred, ordered) * float(scale)

    norms = _norms(points)
    radius = np.float32(np.clip(2 * np.quantile(norms, 0.99), 6, 10))
    points *= (radius / np.maximum(norms, radius))[:, None]
    weights = Weights(
        energy=_weight(_ENERGY_PRIORITY, np.minimum(distances, 2 * radius).mean()),
        gaussian=_weight(
            _GAUSSIAN_PRIORITY * np.exp(-(blur**2)), 1 - np.exp(-(distances**2)).mean()
        ),
        mean=_weight(_MEAN_PRIORITY, (np.minimum(norms, radius) ** 2).mean()),
        # Rows far beyond the radius spoil covariances in any sample, so they lower this weight.
        covariance=_weight(_COVARIANCE_PRIORITY, (np.minimum(norms, 3 * radius) ** 4).mean()),
        rank=_weight(_RANK_PRIORITY, len(pilot) * RANK_REACH),
    )
    return Geometry(
        centre=centre,
        fill=fill,
        scale=scale,
        radius=radius,
        axes=_leading_axes(points, rng) if len(pilot) > LEADING else None,
        edges=_quantile_edges(
            np.clip((ordered - centre[:, None]) * scale, -_FARTHEST, _FARTHEST), rng
        ),
        weights=weights,
        blur=np.float32(min(blur, _FARTHEST)),
        precision=np.float64 if (distances < _CLOSE * norms).any() else np.float32,
    )


def bin_numbers(numbers: NDArray[np.float32], edges: NDArray[np.float32]) -> NDArray[np.uint8]:
    """For each row of `edges`, count the edges below each value in that row of `numbers`."""
    padded = np.full((len(edges), edges.shape[1] + -edges.shape[1] % _EDGES_AT_ONCE), np.inf, "f4")
    padded[:, : edges.shape[1]] = edges
    bins = np.empty((len(edges), numbers.shape[1]), np.uint8)
    _count_edges_below(numbers, padded, bins)
    return bins


def _blur(in_source_order: NDArray[np.float32], ordered: NDArray[np.float32]) -> float:
    """A few times the step between neighbours, if the rows lie on a grid or follow a line.

    There, a search that separates all neighbours finds a checkerboard, and the sample gets only one
    of its colours. Blurring a few steps leaves such patterns to chance. Scattered rows are far more
    than a few steps apart in any one column, so they are not affected.
    """
    steps = [np.median(gaps[gaps > 0]) for gaps in np.diff(ordered) if gaps.any()]
    if not steps or len(in_source_order) < 3:
        return 0
    step = np.quantile(steps, _FINER_COLUMNS, method="lower")
    one, two = (np.median(_norms(in_source_order[k:] - in_source_order[:-k])) for k in (1, 2))
    return float(_BLUR_STEPS * (max(step, one) if two > _STRAIGHT * one else step))


def _norms(vectors: NDArray[np.float32]) -> NDArray[np.float64]:
    return np.sqrt(np.einsum("ij,ij->i", vectors, vectors, dtype=np.float64))


def _quantile_edges(ordered: NDArray[np.float32], rng: np.random.Generator) -> NDArray[np.float32]:
    # The bins are slightly uneven, so that they cannot line up with a period in the table.
    levels = (np.arange(1, RANKS) + rng.uniform(-0.25, 0.25, RANKS - 1)) / RANKS
    edges = ordered.take((levels * ordered.shape[1]).astype(np.intp), axis=1)
    # A value that fills several bins goes in the middle one, apart from both its neighbours.
    equal = edges[:, :, None] == edges[:, None, :]
    in_lower_half = np.tril(equal).sum(axis=2) <= equal.sum(axis=2) // 2
    return np.where(in_lower_half, np.nextafter(edges, np.float32(-np.inf)), edges)


def _leading_axes(points: NDArray[np.float32], rng: np.random.Generator) -> NDArray[np.float32]:
    """Run a few subspace iterations, because only the rough span of the axes matters."""
    axes = rng.standard_normal((points.shape[1], LEADING), np.float32)
    for _ in range(3):
        axes = np.linalg.qr(points.T @ (points @ axes)).Q.astype(np.float32)
    return axes


def _weight(priority: float, random_score: float) -> np.float32:
    return np.float32(priority / max(random_score, 1e-3))


@kernel
def _place(
    numbers: NDArray[np.float32],
    fill: NDArray[np.float32],
    centre: NDArray[np.float32],
    scale: np.float32,
    points: NDArray[np.float32],
    squares: NDArray[np.float32],
) -> None:
    columns, rows = numbers.shape
    limit = np.float32(_FARTHEST)
    values = np.zeros(_TILE, np.float32)
    for start in range(0, rows, _TILE):
        count = min(_TILE, rows - start)
        tile_points, tile_squares = points[start:], squares[start:]
        for column in range(columns):
            source, mean, median = numbers[column, start:], fill[column], centre[column]
            for i in range(count):
                value = mean if np.isnan(source[i]) else source[i]
                values[i] = min(max((value - median) * scale, -limit), limit)
                tile_squares[i] += values[i] * values[i]
            for i in range(count):
                tile_points[i, column] = values[i]


@kernel
def _count_edges_below(
    numbers: NDArray[np.float32], edges: NDArray[np.float32], bins: NDArray[np.uint8]
) -> None:
    """Counting compiles to vector instructions, so it is faster than a binary search."""
    values = np.zeros(_TILE, np.float32)
    below = np.empty(_TILE, np.int32)
    for start in range(0, bins.shape[1], _TILE):
        count = min(_TILE, bins.shape[1] - start)
        for column in range(len(edges)):
            source, target = numbers[column, start:], bins[column, start:]
            for i in range(count):
                values[i], below[i] = source[i], 0
            for first in range(0, edges.shape[1], _EDGES_AT_ONCE):
                some = edges[column, first:]
                for i in range(_TILE):
                    total = below[i]
                    for edge in range(_EDGES_AT_ONCE):
                        total = np.int32(total + (values[i] > some[edge]))
                    below[i] = total
            for i in range(count):
                target[i] = below[i]
