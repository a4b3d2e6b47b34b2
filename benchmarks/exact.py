"""Score samples against their table over all pairs of rows, sharing no code with the package.

Every error is relative to what a simple random sample of the same size expects, so its inverse is
a *gain*: at 5, random sampling needs about five times the rows. Over seeds, average the errors
and then invert. The cost is quadratic, which suits tables of up to about 60,000 rows.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd
from numpy.typing import NDArray

METRICS = ("energy", "mmd", "kl", "mean", "cov")

_BINS = 23  # A prime, so that no sampler's bins coincide with these.
_BANDWIDTH_ROWS = 1500
_BATCH = 32

Matrix = NDArray[np.float64]


class ExactScorer:
    """Errors on a table's varying number columns, mean-imputed and standardised.

    - energy: the energy distance.
    - mmd: the squared MMD under a Gaussian kernel of median bandwidth.
    - kl: KL divergences over each column's 23 quantile bins, summed.
    - mean, cov: squared errors in the column means and the covariance matrix.
    """

    def __init__(self, table: pd.DataFrame) -> None:
        numbers = table.select_dtypes("number").astype(float)
        numbers = numbers.loc[:, numbers.std() > 0]
        self._means = numbers.mean()
        self._deviations = numbers.fillna(self._means).std(ddof=0)
        self.points = points = self._standardise(table)

        some = points[np.random.default_rng(0).permutation(len(points))[:_BANDWIDTH_ROWS]]
        squares = _squared_distances(some, some)
        self.bandwidth = float(np.median(squares[squares > 1e-9]))
        self._potentials = self._mean_kernels(points, points)
        self._covariance = points.T @ points / len(points)
        cuts = np.quantile(points, np.arange(1, _BINS) / _BINS, axis=0)
        self._cuts = [np.unique(column) for column in cuts.T]
        self._shares = self._bin_shares(points)

        distance, similarity = self._potentials.mean(axis=0)
        columns = points.shape[1]
        self._single_row_errors = {
            "energy": distance,
            "mmd": 1 - similarity,
            "kl": (np.count_nonzero(self._shares) - columns) / 2,
            "mean": columns,
            "cov": np.mean(np.sum(points**2, axis=1) ** 2) - np.sum(self._covariance**2),
        }

    def errors(self, sample: pd.DataFrame) -> dict[str, float]:
        """Score any rows that have the table's columns."""
        points = self._standardise(sample)
        return self._errors(points, self._mean_kernels(points, self.points))

    def errors_at(self, positions: NDArray[np.integer]) -> dict[str, float]:
        """Score the table's own rows, without another pass over the table."""
        return self._errors(self.points[positions], self._potentials[positions])

    def _errors(self, points: Matrix, potentials: Matrix) -> dict[str, float]:
        within = self._mean_kernels(points, points).mean(axis=0)
        distance, similarity = within - 2 * potentials.mean(axis=0) + self._potentials.mean(axis=0)
        errors = {
            "energy": -distance,
            "mmd": similarity,
            "kl": _kl(self._bin_shares(points), self._shares),
            "mean": np.sum(points.mean(axis=0) ** 2),
            "cov": np.sum((points.T @ points / len(points) - self._covariance) ** 2),
        }
        random = 1 / len(points) - 1 / len(self.points)
        return {m: float(errors[m] / (random * self._single_row_errors[m])) for m in METRICS}

    def _standardise(self, frame: pd.DataFrame) -> Matrix:
        centred = frame[self._means.index].astype(float) - self._means
        return np.ascontiguousarray((centred / self._deviations).fillna(0))

    def _mean_kernels(self, points: Matrix, others: Matrix) -> Matrix:
        """Each point's mean distance and mean Gaussian similarity to `others`."""
        means = np.empty((len(points), 2))
        for start in range(0, len(points), _BATCH):
            batch = slice(start, start + _BATCH)
            squares = _squared_distances(points[batch], others)
            means[batch, 0] = np.sqrt(squares).mean(axis=1)
            means[batch, 1] = np.exp(-squares / self.bandwidth).mean(axis=1)
        return means

    def _bin_shares(self, points: Matrix) -> Matrix:
        bins = map(np.searchsorted, self._cuts, points.T)
        return np.stack([np.bincount(column, minlength=_BINS) for column in bins]) / len(points)


def share_error(codes: NDArray[np.integer], positions: NDArray[np.integer]) -> float:
    """KL divergences of a sample's shares, summed over `codes` of shape (columns, rows)."""
    return sum(
        _kl(
            np.bincount(column[positions], minlength=column.max() + 1) / len(positions),
            np.bincount(column) / len(column),
        )
        for column in codes
    )


def gains(errors: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Turn the errors of several seeds into one gain for each metric."""
    return {str(name): 1 / mean for name, mean in pd.DataFrame(list(errors)).mean().items()}


def _kl(shares: Matrix, reference: Matrix) -> float:
    present = shares > 0
    return float(shares[present] @ np.log(shares[present] / reference[present]))


def _squared_distances(left: Matrix, right: Matrix) -> Matrix:
    lengths = np.einsum("ij,ij->i", left, left)[:, None] + np.einsum("ij,ij->i", right, right)
    return np.maximum(lengths - 2 * left @ right.T, 0)
