"""The metrics that are computed only on demand. They have no calibrated limit."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pcaqs_airflow.core.fidelity.column_metrics import Scores
from pcaqs_airflow.core.fidelity.fitting import squared_distances
from pcaqs_airflow.core.fidelity.view import PAIRWISE_ROWS, View
from pcaqs_airflow.core.randomness import stream

Array = NDArray[np.float64]

QUANTILE_LEVELS = np.arange(1, 20) / 20
_DISTANCE_BINS = 8192
_TRIALS = 8


def mahalanobis(source: View, sample: View) -> float:
    """The distance of the sample's mean from the source's, under the source's covariance."""
    return float(np.linalg.norm(source.whitening @ (sample.mean - source.mean)))


def covariance_error(source: View, sample: View) -> float:
    """The Frobenius norm of the difference, over that of the source's covariance."""
    difference = np.linalg.norm(sample.covariance - source.covariance)
    return float(difference / np.linalg.norm(source.covariance))


def quantile_error(source: View, sample: View) -> float:
    """The mean absolute difference in 19 quantiles of each number column."""
    gaps = [
        np.abs(
            np.nan_to_num(sample.quantiles(column, QUANTILE_LEVELS))
            - source.quantiles(column, QUANTILE_LEVELS)
        )
        for column in source.bins.space.numbers
    ]
    return float(np.mean(gaps)) if gaps else 0.0


def sliced_wasserstein(source: View, sample: View) -> float:
    """The root mean square over projections of the exact W2 between the histograms."""
    squares = []
    shares = (source.summary.slot_shares, sample.summary.slot_shares)
    for positions, *pair in zip(source.bins.projections.positions(), *shares, strict=True):
        running = np.cumsum(pair, axis=1)
        levels = np.r_[0, np.sort(running, axis=None)]
        middles = (levels[1:] + levels[:-1]) / 2
        first, second = (positions.take(np.searchsorted(r, middles), mode="clip") for r in running)
        squares.append(np.diff(levels) @ (first - second) ** 2)
    return math.sqrt(np.mean(squares))


def pairwise_difference(source: View, sample: View) -> float:
    """The mean absolute difference between the two tables' pairwise distances, matched by rank."""
    pairs = [_pair_distances(view) for view in (source, sample)]
    width = max(distances.max() for distances, _ in pairs) / (_DISTANCE_BINS - 1)
    if not width:
        return 0.0
    first, second = (
        np.bincount(np.rint(distances / width).astype(np.intp), weights, _DISTANCE_BINS)
        for distances, weights in pairs
    )
    return float(width * np.abs(np.cumsum(first - second)).sum())


def _pair_distances(view: View) -> tuple[Array, Array]:
    rows = stream(0, "gate pairwise").permutation(len(view.features))[:PAIRWISE_ROWS]
    if len(rows) < 2:
        return np.zeros(1), np.ones(1)
    points, weights = view.bins.space.points(view.features.take(rows)), view.weights_at(rows)
    upper = ~np.tri(len(rows), dtype=bool)
    pair_weights = np.outer(weights, weights)[upper]
    return np.sqrt(squared_distances(points, points)[upper]), pair_weights / pair_weights.sum()


@dataclass(frozen=True)
class Measure:
    """A metric whose error shrinks as one over the root of the rows that it uses."""

    compute: Callable[[View, View], float]
    rows_used: Callable[[View], int] = lambda view: view.summary.rows

    def score(self, source: View, sample: View, variance: float) -> Scores:
        """`variance` is that of a mean under the sample's design, over that of one row."""
        return Scores.single(self.compute(source, sample), self._random(source, sample, variance))

    def _random(self, source: View, sample: View, variance: float) -> float:
        """Simulate on the pilot, and scale to the real sizes."""
        pilot = View.of(source.features, source.bins, source.weights)
        held = len(pilot.features)
        size = min(sample.summary.rows, held // 2)
        if not size:
            return 0.0
        rng, scores = stream(0, "gate trials"), []
        for _ in range(_TRIALS):
            rows = rng.choice(held, size, replace=False)
            weights = None if pilot.weights is None else pilot.weights[rows]
            trial = View.of(pilot.features.take(rows), pilot.bins, weights)
            scores.append(self.compute(pilot, trial))
        real = variance + self._thinning(source) + self._thinning(sample)
        simulated = 1 / size - 1 / held + self._thinning(pilot) + self._thinning(trial)
        return float(np.mean(scores) * math.sqrt(real / simulated))

    def _thinning(self, view: View) -> float:
        return 1 / self.rows_used(view) - 1 / view.summary.rows


MEASURES = {
    "mahalanobis": Measure(mahalanobis),
    "wasserstein": Measure(sliced_wasserstein),
    "pairwise": Measure(pairwise_difference, lambda view: min(len(view.features), PAIRWISE_ROWS)),
    "covariance": Measure(
        covariance_error,
        lambda view: view.summary.rows if view.summary.products.size else len(view.features),
    ),
    "quantile": Measure(quantile_error),
}
