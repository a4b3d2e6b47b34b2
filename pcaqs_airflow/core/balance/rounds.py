"""Reach any size by repeated splits, keeping every row's probability exact."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pcaqs_airflow.core.balance.balancer import Balancer
from pcaqs_airflow.core.balance.copies import number_copies, pair_copies
from pcaqs_airflow.core.balance.effort import TREE_WORK, Detail, plan_search, split_work
from pcaqs_airflow.core.balance.objective import Objective
from pcaqs_airflow.core.balance.ordering import stratum_order, tree_order
from pcaqs_airflow.core.balance.swaps import split_by_swaps
from pcaqs_airflow.core.balance.walk import halve_by_walk
from pcaqs_airflow.core.features import Features

_EXACT_HALVINGS = 3
_LEAST_STAKE = 2e-5  # A halving that matters less than this is left to chance.
# Among fewer different rows, a search would find the same split for every seed. The sample would
# then be as unbalanced as it can be in whatever the objective does not measure.
_FEWEST_SEARCHED = 20


def balanced_rows(
    features: Features,
    strata: NDArray[np.integer],
    size: int,
    balancer: Balancer,
    rng: np.random.Generator,
) -> NDArray[np.int64]:
    """Return the sorted positions of `size` rows, each drawn with probability `size / len`.

    Each round splits the `m` rows in play into two halves that could each supply the `wanted` rows,
    and continues in one half, drawn in proportion to its size `a`. A row's probability is then
    `(a / m) * (wanted / a) = wanted / m`, however the halves were made.

    Args:
        features: The rows. Memory is about twice theirs, plus at most 16 MB.
        strata: (rows,) Below 2**31. Rows in the same or the next stratum should be neighbours.
        size: From 0 to `len(features)`.
        balancer: Fitted to the table that the rows come from.
        rng: The only source of randomness.
    """
    total = len(features)
    if not 0 <= size <= total:
        raise ValueError(f"Cannot select {size} of {total} rows.")
    if size in (0, total):
        return np.arange(size, dtype=np.int64)

    # If more than half are wanted, it is easier to choose the rows to leave out.
    fewer = min(size, total - size)
    rows = stratum_order(strata, rng)
    halver = _Halver(
        Objective(features, rows, fewer, balancer),
        number_copies(features, rows),
        balancer.effort(features) * total,
        rng,
    )
    # A size that is not a power of two of the rows takes many more halvings, which all add error.
    # They cost least when they come early, so the last few halvings are made to fit exactly.
    factor = 2 ** min((total // fewer).bit_length() - 1, _EXACT_HALVINGS)
    variance = fewer * (1 - fewer / total)
    rows = halver.select(rows, fewer * factor, variance * factor**2)
    chosen = np.zeros(total, np.bool_)
    chosen[halver.select(rows, fewer, variance)] = True
    return np.flatnonzero(chosen if fewer == size else ~chosen)


@dataclass(frozen=True)
class _Halver:
    objective: Objective
    copies: NDArray[np.int64] | None
    budget: float
    rng: np.random.Generator

    def select(self, rows: NDArray[np.int64], wanted: int, variance: float) -> NDArray[np.int64]:
        """Choose `wanted` of `rows`. A random sample would have this `variance` in their counts."""
        if 2 * wanted > len(rows):
            left_out = self.select(rows, len(rows) - wanted, variance)
            return rows[~np.isin(rows, left_out, kind="table")]
        if wanted == 0:
            return rows[:0]
        rows, marked = self._halve(rows, wanted**2 / len(rows) / variance)
        half = rows.compress(marked == marked[self.rng.integers(len(rows))])
        return self.select(half, wanted, variance)

    def _halve(
        self, rows: NDArray[np.int64], stake: float
    ) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """Reorder `rows`, and mark half of them."""
        pairs, single = (rows[:0], rows) if self.copies is None else pair_copies(self.copies, rows)
        if stake < _LEAST_STAKE or len(single) < _FEWEST_SEARCHED:
            return np.r_[pairs, self.rng.permutation(single)], self._toss(len(rows))
        single, marked = self._search(single, split_work(self.budget, stake, len(single)))
        return np.r_[pairs, single], np.r_[self._toss(len(pairs)), marked]

    def _toss(self, count: int) -> NDArray[np.bool_]:
        """Mark one of each two consecutive rows at random."""
        marked = np.zeros(count, np.bool_)
        marked[1::2] = self.rng.integers(2, size=count // 2, dtype=np.bool_)
        marked[:-1:2] = ~marked[1::2]
        return marked

    def _search(
        self, rows: NDArray[np.int64], work: float
    ) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        objective, rng = self.objective, self.rng
        search = plan_search(len(rows), work, objective.feature_count)
        if search is None:
            if work >= TREE_WORK:
                rows = tree_order(objective.points, rows, 2, objective.geometry.blur, rng)
            return rows, halve_by_walk(objective, rows, Detail.bought_by(work), rng)
        rows = tree_order(objective.points, rows, search.block, objective.geometry.blur, rng)
        return rows, split_by_swaps(
            objective, rows, len(rows) // 2, search, objective.geometry.weights, rng
        )
