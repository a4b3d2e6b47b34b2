"""Exact distances from a table to many samples at once, weighted ones too."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import rel_entr
from sklearn.metrics import euclidean_distances

from benchmarks.exact import ExactScorer
from benchmarks.paper.datasets import Dataset
from benchmarks.paper.samplers import Draw

METRICS = ["energy", "mmd", "kl", "mahalanobis"]
LABEL_JS = "label js"

_BLOCK = 256
_LEAST_VARIANCE = 1e-8

Matrix = NDArray[np.float64]


class BatchScorer(ExactScorer):
    """Adds the squared Mahalanobis distance of the means, and the label's JS divergence.

    Energy and MMD are quadratic forms in a sample's row masses less the table's. So one pass over
    the pairs of rows scores every sample, even those that keep most of the table.
    """

    def __init__(self, data: Dataset) -> None:
        super().__init__(data.features)
        self._classes = np.eye(2)[data.label]
        variances, axes = np.linalg.eigh(self._covariance)
        real = variances > _LEAST_VARIANCE
        self._whitening = axes[:, real] / np.sqrt(variances[real])
        self._single_row_errors["mahalanobis"] = real.sum()

    def score(self, draws: Sequence[Draw]) -> pd.DataFrame:
        """Each draw's errors, and under "<metric> ratio" each over random's at the same size."""
        rows = len(self.points)
        masses = np.zeros((rows, len(draws)))
        for mass, draw in zip(masses.T, draws, strict=True):
            mass[draw.rows] = 1 if draw.weights is None else draw.weights
        masses /= masses.sum(axis=0)
        excess = masses - 1 / rows
        energy, mmd = self._kernel_forms(excess)
        scores = pd.DataFrame(
            {
                "rows": [len(draw.rows) for draw in draws],
                "energy": energy,
                "mmd": mmd,
                "kl": self._divergences(masses),
                "mahalanobis": np.sum((excess.T @ self.points @ self._whitening) ** 2, axis=1),
                LABEL_JS: self._label_divergences(masses),
            }
        )
        whole = scores["rows"] == rows
        scores.loc[whole, [*METRICS, LABEL_JS]] = 0.0
        spread = (1 / scores["rows"] - 1 / rows).mask(whole)
        for metric in METRICS:
            scores[f"{metric} ratio"] = scores[metric] / (spread * self._single_row_errors[metric])
        return scores

    def _kernel_forms(self, excess: Matrix) -> Matrix:
        forms = np.zeros((2, excess.shape[1]))
        lengths = np.sum(self.points**2, axis=1)
        for start in range(0, len(self.points), _BLOCK):
            block = slice(start, start + _BLOCK)
            squares = euclidean_distances(
                self.points[block],
                self.points[start:],
                Y_norm_squared=lengths[start:],
                squared=True,
            )
            for form, kernel in zip(
                forms, (-np.sqrt(squares), np.exp(squares / -self.bandwidth)), strict=True
            ):
                kernel[:, _BLOCK:] *= 2  # Pairs outside the block stand for their mirror images.
                form += np.sum(excess[block] * (kernel @ excess[start:]), axis=0)
        return forms

    def _label_divergences(self, masses: Matrix) -> Matrix:
        sample, table = self._classes.T @ masses, self._classes.mean(axis=0)[:, None]
        middle = (sample + table) / 2
        return np.sum(rel_entr(sample, middle) + rel_entr(table, middle), axis=0) / 2

    def _divergences(self, masses: Matrix) -> Matrix:
        total = np.zeros(masses.shape[1])
        for cuts, column, shares in zip(self._cuts, self.points.T, self._shares, strict=True):
            members = np.searchsorted(cuts, column) == np.arange(len(shares))[:, None]
            total += rel_entr(members @ masses, shares[:, None]).sum(axis=0)
        return total
