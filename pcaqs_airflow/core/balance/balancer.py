"""What is learnt once from the pilot: where rows lie, and how much each imbalance counts."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from pcaqs_airflow.core.balance.effort import table_effort
from pcaqs_airflow.core.features import Features

LEADING = 32  # Covariances are carried in this many directions.
RANKS = 64  # Quantile cells in a number column.
RANK_REACH = 3  # Values count as alike while they are fewer than this many cells apart.
FARTHEST = 1e3  # In median distances. Beyond it, float32 cannot tell neighbours apart.

# Each term of the objective is scaled so that a random split scores about 1 on it, and is then
# multiplied by its priority. The terms compete: raising one lowers the others' gains.
_ENERGY_PRIORITY = 1.0
_GAUSSIAN_PRIORITY = 12.0
_MEAN_PRIORITY = 2.6
_COVARIANCE_PRIORITY = 1.1
_RANK_PRIORITY = 0.125
_LABEL_PRIORITY = 1.4
_RELAXATION = 0.22  # What a relaxed balancer keeps of the smooth terms.

_CLOSE = 0.05  # A distance between two points, over their distance from the centre.
_CODES = 256
_FIT_VALUES = 2**19  # Enough to place quantiles and scales; labels use the whole pilot.
_FEWEST_FIT_ROWS = 1024


@dataclass(frozen=True)
class Balancer:
    """The geometry and the objective, shared by every chunk of a table.

    A *point* is a row's numbers, imputed, centred and scaled so that the median distance between
    two different rows is 1. A *label* is a category code or a number's null flag.

    Attributes:
        centre: (numbers,) Each column's median.
        fill: (numbers,) Each column's mean, which stands in for its nulls.
        scale: Turns centred numbers into points.
        radius: Means and covariances see farther points as if they lay at this distance from the
            centre, or else the bulk would be bent to offset a few outliers.
        axes: (numbers, LEADING) Leading principal axes, or None if there are no more columns.
        edges: (numbers, RANKS - 1) Quantiles. A value's rank is the number of edges below it.
        nullable: The number columns whose null flags are labels.
        label_weights: (labels, 256) The weight of each code of each label.
        energy_weight, gaussian_weight, mean_weight, covariance_weight, rank_weight: The weights
            of the objective's other terms.
        precision: For products of points. Between close ones float32 would leave only rounding
            error, which a search would chase.
        table_rows: How many rows all chunks have together. It sets the effort.
    """

    centre: NDArray[np.float32]
    fill: NDArray[np.float32]
    scale: np.float32
    radius: np.float32
    axes: NDArray[np.float32] | None
    edges: NDArray[np.float32]
    nullable: NDArray[np.intp]
    label_weights: NDArray[np.float32]
    energy_weight: np.float32
    gaussian_weight: np.float32
    mean_weight: np.float32
    covariance_weight: np.float32
    rank_weight: np.float32
    precision: type[np.floating]
    table_rows: int

    @property
    def effort(self) -> float:
        """Work for each row of input."""
        columns = len(self.centre) + len(self.label_weights)
        return table_effort(self.table_rows, max(columns, LEADING))

    def relaxed(self) -> Balancer:
        """The balancer with less weight on its smooth terms.

        They make every swap costly, and so freeze a search early, yet a few swaps can meet them.
        """
        return replace(
            self,
            gaussian_weight=self.gaussian_weight * _RELAXATION,
            mean_weight=self.mean_weight * _RELAXATION,
            covariance_weight=self.covariance_weight * _RELAXATION,
        )

    def for_survivors(self, rows: int) -> Balancer:
        """The balancer for a table thinned to `rows` rows, each of which deserves more work."""
        return replace(self, table_rows=rows)


def fit_balancer(pilot: Features, table_rows: int, rng: np.random.Generator) -> Balancer:
    """Fit to `pilot`, a uniform sample of at least one of a table's `table_rows` rows."""
    missing = np.isnan(pilot.numbers)
    nullable = np.flatnonzero(missing.any(axis=1))
    labels = [*pilot.codes, *missing[nullable].view(np.uint8)]

    columns = len(pilot.numbers)
    fit_rows = max(_FEWEST_FIT_ROWS, _FIT_VALUES // max(columns, LEADING))
    numbers, fill = _impute(pilot.numbers.take(rng.permutation(len(pilot))[:fit_rows], axis=1))
    ordered = np.sort(numbers, axis=1)
    centre = ordered[:, ordered.shape[1] // 2].copy()

    centred = numbers.T - centre
    distances = _distances_to_next(centred)
    apart = distances[distances > 1e-12]  # Repeated rows would drag the median to zero.
    scale = np.float32(1 / np.median(apart) if len(apart) else 1)
    distances *= scale
    points = np.clip(centred * scale, -FARTHEST, FARTHEST)

    norms = np.linalg.norm(points, axis=1)
    radius = np.float32(np.clip(2 * np.quantile(norms, 0.99), 6, 10))
    points *= (radius / np.maximum(norms, radius))[:, None]
    squares = np.minimum(norms, radius) ** 2
    # Rows far beyond the radius spoil covariances whatever is done, and so lower their weight.
    fourth_powers = np.minimum(norms, 3 * radius) ** 4

    return Balancer(
        centre=centre,
        fill=fill,
        scale=scale,
        radius=radius,
        axes=_leading_axes(points, rng) if columns > LEADING else None,
        edges=_quantile_edges(ordered),
        nullable=nullable,
        label_weights=_label_weights(labels, len(pilot)),
        energy_weight=_weight(_ENERGY_PRIORITY, np.minimum(distances, 2 * radius).mean()),
        gaussian_weight=_weight(_GAUSSIAN_PRIORITY, 1 - np.exp(-(distances**2)).mean()),
        mean_weight=_weight(_MEAN_PRIORITY, squares.mean()),
        covariance_weight=_weight(_COVARIANCE_PRIORITY, fourth_powers.mean()),
        rank_weight=_weight(_RANK_PRIORITY, columns * RANK_REACH),
        precision=np.float64 if (distances < _CLOSE * norms).any() else np.float32,
        table_rows=table_rows,
    )


def _impute(numbers: NDArray[np.float32]) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Return the numbers with each column's mean for its nulls, and those means."""
    missing = np.isnan(numbers)
    totals = np.where(missing, 0, numbers).sum(axis=1, dtype=np.float64)
    means = (totals / np.maximum((~missing).sum(axis=1), 1)).astype(np.float32)
    return np.where(missing, means[:, None], numbers), means


def _distances_to_next(rows: NDArray[np.float32]) -> NDArray[np.float64]:
    steps = rows - np.roll(rows, 1, axis=0)
    return np.sqrt(np.einsum("ij,ij->i", steps, steps, dtype=np.float64))


def _quantile_edges(ordered: NDArray[np.float32]) -> NDArray[np.float32]:
    edges = ordered.take(np.arange(1, RANKS) * ordered.shape[1] // RANKS, axis=1)
    # A value that fills several cells goes in the middle one, apart from both its neighbours.
    equal = edges[:, :, None] == edges[:, None, :]
    in_lower_half = np.tril(equal).sum(axis=2) <= equal.sum(axis=2) // 2
    return np.where(in_lower_half, np.nextafter(edges, np.float32(-np.inf)), edges)


def _leading_axes(points: NDArray[np.float32], rng: np.random.Generator) -> NDArray[np.float32]:
    """A few subspace iterations: only the span matters, and only roughly."""
    axes = rng.standard_normal((points.shape[1], LEADING), np.float32)
    for _ in range(3):
        axes = np.linalg.qr(points.T @ (points @ axes)).Q.astype(np.float32)
    return axes


def _label_weights(labels: list[NDArray[np.uint8]], rows: int) -> NDArray[np.float32]:
    """Chi-squared weights: a row too many matters in inverse proportion to its code's share."""
    counts = np.array([np.bincount(label, minlength=_CODES) for label in labels])
    shares = counts.reshape(-1, _CODES) / rows
    # Damp labels with many codes, lest they crowd out those with few.
    freedom = np.maximum(np.count_nonzero(shares, axis=1, keepdims=True) - 1, 1)
    weights = 1 / np.maximum(shares, 1 / rows) / np.sqrt(freedom)
    random_score = (weights * shares * (1 - shares)).sum()
    return (weights * _LABEL_PRIORITY / max(random_score, 1)).astype(np.float32)


def _weight(priority: float, random_score: float) -> np.float32:
    return np.float32(priority / max(random_score, 1e-3))
