"""A table as the metrics see it: a summary of all its rows, and a bounded draw of them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from pcaqs_airflow.core.features import Features
from pcaqs_airflow.core.fidelity.bins import Bins
from pcaqs_airflow.core.fidelity.summary import Summary, summarise

Array = NDArray[np.float64]

_NEGLIGIBLE_VARIANCE = 1e-5  # Of the largest. The products are summed in single precision.

PAIRWISE_ROWS = 2048


@dataclass(frozen=True)
class View:
    """A summary, and some rows with their weights.

    Attributes:
        entities: Each row's entity, if the rows were drawn as whole entities.
        largest_entity: The rows of the table's largest entity, if that is known.
        overlap: See `Pilot.overlap`.
    """

    bins: Bins
    summary: Summary
    features: Features
    weights: Array | None = None
    entities: NDArray[np.int64] | None = None
    largest_entity: int = 1
    overlap: float = 0.0

    @classmethod
    def of(cls, features: Features, bins: Bins, weights: Array | None = None) -> View:
        """The view of a table that is all in `features`."""
        return cls(bins, summarise(features, bins, weights), features, weights)

    def __add__(self, other: View) -> View:
        """The rows of both, which must be weighted alike and hold no entities."""
        weights = None if self.weights is None else np.r_[self.weights, other.weights]
        features = Features.concatenate([self.features, other.features])
        return View(self.bins, self.summary + other.summary, features, weights)

    def weights_at(self, rows: NDArray[np.integer] | slice) -> Array:
        """The weights of some drawn rows, which are 1 if the table has none."""
        return (np.ones(len(self.features)) if self.weights is None else self.weights)[rows]

    @property
    def mean(self) -> Array:
        return self.summary.sums / self.summary.weight

    @cached_property
    def covariance(self) -> Array:
        """Of all the rows; of the drawn ones if the table is too wide for the summary's."""
        if self.summary.products.size:
            return self.summary.products / self.summary.weight - np.outer(self.mean, self.mean)
        return np.cov(self.bins.space.points(self.features), aweights=self.weights, bias=True)

    @cached_property
    def whitening(self) -> Array:
        """(rank, dimensions) Maps to unit variance, without the directions that have none."""
        variances, axes = np.linalg.eigh(self.covariance)
        kept = variances > _NEGLIGIBLE_VARIANCE * max(variances[-1], 0)
        return axes.T[kept] / np.sqrt(variances[kept])[:, None]

    def quantiles(self, column: int, levels: Array) -> Array:
        """Of a number column's present values. NaN if it has none.

        The summary's counts find each quantile's cell, and the drawn rows its place in the cell.
        """
        values = self.features.numbers[column]
        present = ~np.isnan(values)
        if not present.any():
            return np.full(len(levels), np.nan)
        if self.weights is None:
            ordered, running = np.sort(values[present]), np.arange(present.sum() + 1.0)
        else:
            order = np.argsort(values[present])
            ordered = values[present][order]
            running = np.r_[0, np.cumsum(self.weights[present][order])]
        edges = self.bins.edges[column]
        drawn = running[np.r_[0, np.searchsorted(ordered, edges), len(ordered)]]
        counted = np.r_[0, np.cumsum(self.summary.cells[column, 1 : len(edges) + 2])]
        targets = np.interp(levels * counted[-1] * (1 - 1e-12), counted, drawn)
        places = (np.searchsorted(running, targets) - 1).clip(0, len(ordered) - 1)
        return ordered[places].astype(np.float64)
