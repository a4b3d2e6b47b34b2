"""What is learnt once from the pilot: where rows lie, and how much each imbalance counts."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pcaqs_airflow.core.features import Features

LEADING = 32  # Covariances are carried in this many directions.
RANKS = 64  # Quantile cells in a number column.
RANK_REACH = 4  # Values count as alike while they are fewer than this many cells apart.
P0 = 0
FARTHEST = 1e3  # In typical distances. Beyond it, float32 cannot tell neighbours apart.
CODES = 256

# Each term is scaled so that a random split scores 1 on it, and then multiplied by its priority.
P = dict(
    energy=1.0, gauss=1.5, mean=1.0, cov=0.5, rank=0.3, label=1.0, radius=2.0, effort=1.0, q=0.99
)
P.update(mean=0.7, cov=0.6, gauss=4, rank=0.25, radius=2, cap=5)
_FIT_VALUES = 2**19
_RAREST_SHARE = 1e-3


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
        edges: (numbers, RANKS - 1) Quantiles.
        nullable: The number columns whose null flags are labels.
        label_weights: (labels, CODES) In inverse proportion to each label's share.
        effort: How many pairs of rows may be compared, for each row of input.
    """

    centre: NDArray[np.float32]
    fill: NDArray[np.float32]
    scale: float
    radius: float
    axes: NDArray[np.float32] | None
    edges: NDArray[np.float32]
    nullable: NDArray[np.intp]
    label_weights: NDArray[np.float32]
    energy_weight: float
    gaussian_weight: float
    mean_weight: float
    covariance_weight: float
    rank_weight: float
    effort: float


def fit_balancer(pilot: Features, table_rows: int, rng: np.random.Generator) -> Balancer:
    """Fit to `pilot`, a uniform sample of a table that has `table_rows` rows."""
    missing = np.isnan(pilot.numbers)
    nullable = np.flatnonzero(missing.any(axis=1))
    labels = [*pilot.codes, *missing[nullable].view(np.uint8)]

    columns = len(pilot.numbers)
    rows = rng.permutation(len(pilot))[: max(1024, _FIT_VALUES // max(columns, LEADING))]
    numbers, fill = _impute(pilot.numbers.take(rows, axis=1))
    edges = _quantile_edges(numbers)
    centre = edges[:, RANKS // 2 - 1].copy()

    centred = (numbers - centre[:, None]).T
    distances = _distances(centred)
    # Repeated rows would drag the median to zero.
    scale = 1 / max(float(np.median(distances[distances > 0])), 1e-12) if distances.any() else 1.0
    distances = np.minimum(distances * scale, FARTHEST)
    points = np.clip(centred * np.float32(scale), -FARTHEST, FARTHEST)

    norms = np.linalg.norm(points, axis=1)
    radius = P["radius"] * max(1.0, min(float(np.quantile(norms, P["q"])), P.get("cap", 3)))
    points *= (radius / np.maximum(norms, radius))[:, None]
    squares = np.minimum(norms, radius).astype(np.float64) ** 2

    return Balancer(
        centre=centre,
        fill=fill,
        scale=scale,
        radius=radius,
        axes=_leading_axes(points, rng) if columns > LEADING else None,
        edges=edges,
        nullable=nullable,
        label_weights=_label_weights(labels),
        energy_weight=_weight(P["energy"], np.minimum(distances, 2 * radius).mean()),
        gaussian_weight=_weight(P["gauss"], 1 - np.exp(-(distances**2)).mean()),
        mean_weight=_weight(P["mean"], squares.mean()),
        covariance_weight=_weight(P["cov"], (squares**2).mean()),
        rank_weight=_weight(P["rank"], columns * RANK_REACH),
        effort=_effort(table_rows, columns + len(labels)),
    )


def _impute(numbers: NDArray[np.float32]) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    missing = np.isnan(numbers)
    totals = np.where(missing, 0, numbers).sum(axis=1, dtype=np.float64)
    means = (totals / np.maximum((~missing).sum(axis=1), 1)).astype(np.float32)
    return np.where(missing, means[:, None], numbers), means


def _quantile_edges(numbers: NDArray[np.float32]) -> NDArray[np.float32]:
    """A value's rank is the number of edges below it."""
    positions = np.arange(1, RANKS) * numbers.shape[1] // RANKS
    edges = np.sort(numbers, axis=1).take(positions, axis=1)
    # A value that fills several cells goes in the middle one, apart from both its neighbours.
    equal = edges[:, :, None] == edges[:, None, :]
    in_lower_half = np.tril(equal).sum(axis=2) <= equal.sum(axis=2) // 2
    return np.where(in_lower_half, np.nextafter(edges, np.float32(-np.inf)), edges)


def _distances(shuffled: NDArray[np.float32]) -> NDArray[np.float64]:
    """Distances between random pairs of rows."""
    steps = shuffled - np.roll(shuffled, 1, axis=0)
    return np.sqrt(np.einsum("ij,ij->i", steps, steps, dtype=np.float64))


def _leading_axes(points: NDArray[np.float32], rng: np.random.Generator) -> NDArray[np.float32]:
    """Subspace iteration: the span matters, not the single axes."""
    axes = rng.standard_normal((points.shape[1], LEADING), dtype=np.float32)
    for _ in range(3):
        axes = np.linalg.qr(points.T @ (points @ axes)).Q
    return axes


def _label_weights(labels: list[NDArray[np.uint8]]) -> NDArray[np.float32]:
    """Chi-squared weights, so that a rare label is matched as closely as its share deserves."""
    shares = np.array([np.bincount(label, minlength=CODES) / len(label) for label in labels])
    shares = shares.reshape(-1, CODES)
    weights = 1 / np.maximum(shares, _RAREST_SHARE)
    random_score = (weights * shares * (1 - shares)).sum()
    return (weights * P["label"] / max(random_score, 1)).astype(np.float32)


def _weight(priority: float, random_score: float) -> float:
    return priority / max(float(random_score), 1e-3)


def _effort(table_rows: int, columns: int) -> float:
    """Total effort grows as the fourth root of the table's size: small tables get the most."""
    values = max(table_rows, 1) * max(columns, LEADING)
    return P["effort"] * max(24_000 * (2**19 / values) ** 0.9, 32)
