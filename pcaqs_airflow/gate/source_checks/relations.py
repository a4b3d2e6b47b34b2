"""How columns go together, which shows what no column shows alone."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pcaqs_airflow.core.randomness import stream
from pcaqs_airflow.gate.source_checks.values import Array

_MOST_COLUMNS = 48
_CORRELATION_ROWS = 4096
_ORDER_ROWS = 256
_EXPLAINED_ROWS = 4096
_LEAST_MINORITY_ROWS = 8


@dataclass(frozen=True)
class Relations:
    """Statistics of each pair of some columns.

    Attributes:
        rows: The rows that the correlations come from.
        correlations: Between being in the upper half of one column and of the other.
        orders: The share of rows in which the first column is the larger, less the share in which
            the second is.
    """

    keys: list[str]
    rows: int
    correlations: NDArray[np.float32]
    orders: NDArray[np.float32]

    def only(self, keys: Collection[str]) -> Relations:
        """The relations between those of `keys` that it has, in the order of `keys`."""
        own = {key: place for place, key in enumerate(self.keys)}
        kept = [key for key in keys if key in own]
        pairs = np.ix_(*[np.array([own[key] for key in kept], int)] * 2)
        return Relations(kept, self.rows, self.correlations[pairs], self.orders[pairs])


def relations_of(values: Array, keys: Sequence[str], preferred: NDArray[np.intp]) -> Relations:
    """The relations between the first few of the columns `preferred`."""
    chosen = np.sort(preferred[:_MOST_COLUMNS])
    some = _thinned(values, _CORRELATION_ROWS)[chosen]
    present = ~np.isnan(some)
    counts = np.maximum(present.sum(axis=1, keepdims=True), 1)
    medians = np.take_along_axis(np.sort(some, axis=1), counts // 2, axis=1)
    # Rows at the median join whichever half leaves the halves more even.
    above, below = some > medians, some < medians
    is_upper = np.where(above.sum(axis=1)[:, None] >= below.sum(axis=1)[:, None], above, ~below)
    is_upper &= present
    scores = ((is_upper - is_upper.sum(axis=1, keepdims=True) / counts) * present).astype("f4")
    scores /= np.maximum(np.linalg.norm(scores, axis=1, keepdims=True), 1e-9)
    few = _thinned(some, _ORDER_ROWS)
    larger = np.count_nonzero(few[:, None] > few[None], axis=2) / few.shape[1]
    orders = (larger - larger.T).astype(np.float32)
    return Relations([keys[place] for place in chosen], some.shape[1], scores @ scores.T, orders)


def explained_shares(values: Array, target: int, is_class: bool) -> Array:
    """For each column, the share of the target's variation that it explains, from 0 to 1.

    The rows are sorted by the column, and neighbours' targets are compared, as in Chatterjee's
    coefficient. That suits numbers, text and nulls alike, and fits nothing, so an id scores 0.
    The result is NaN if the target hardly varies.
    """
    rows = np.flatnonzero(~np.isnan(values[target]))
    rng = stream(0, "source checks: ties")
    rows = rng.permutation(rows)
    kinds, labels, sizes = np.unique(values[target, rows], return_inverse=True, return_counts=True)
    if len(rows) - sizes.max(initial=0) < _LEAST_MINORITY_ROWS:
        return np.full(len(values), np.nan)
    if is_class:
        # The commonest class is cut down first, so that a rare one keeps its rows.
        is_commonest = labels == sizes.argmax()
        kept = ~is_commonest | (np.cumsum(is_commonest) <= _EXPLAINED_ROWS * 4)
        # The cut leaves only rare rows at the end, and ties would keep them together.
        order = rng.permutation(np.flatnonzero(kept))
        rows, labels = rows[order], labels[order]
    most = _EXPLAINED_ROWS * (8 if is_class else 1)
    rows, labels = rows[:most], labels[:most]
    by_column = np.argsort(values[:, rows], axis=1, kind="stable")
    if is_class:
        differences = np.mean(np.diff(labels[by_column], axis=1) != 0, axis=1)
        by_chance = 1 - np.sum((np.bincount(labels, minlength=len(kinds)) / len(labels)) ** 2)
    else:
        ranks = (np.cumsum(sizes) - sizes / 2)[labels]
        differences = np.mean(np.diff(ranks[by_column], axis=1) ** 2, axis=1)
        by_chance = 2 * ranks.var()
    return np.asarray(np.clip(1 - differences / max(by_chance, 1e-12), 0, 1))


def _thinned(values: Array, most: int) -> Array:
    """At most `most` rows, spread evenly."""
    count = min(most, values.shape[1])
    return values[:, np.arange(count) * values.shape[1] // count]
