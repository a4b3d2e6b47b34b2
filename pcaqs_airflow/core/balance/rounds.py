"""Reach any size by repeated splits, keeping every row's probability exact."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pcaqs_airflow.core.balance.balancer import Balancer
from pcaqs_airflow.core.balance.copies import number_copies, pair_copies
from pcaqs_airflow.core.balance.effort import Detail, Walk, plan_search, plan_walk, split_work
from pcaqs_airflow.core.balance.groups import find_groups
from pcaqs_airflow.core.balance.objective import Objective
from pcaqs_airflow.core.balance.ordering import stratum_order, tree_order
from pcaqs_airflow.core.balance.swaps import split_by_swaps
from pcaqs_airflow.core.balance.walk import halve_by_walk
from pcaqs_airflow.core.features import Features

_EXACT_HALVINGS = 3
_NEGLIGIBLE = 2e-4  # So few rows, as a share of the variance, are chosen at random.
_LEAST_STAKE = 2e-5  # A halving that matters less than this is left to chance.
# Among fewer different rows, a search would find the same split for every seed. The sample would
# then be as unbalanced as it can be in whatever the objective does not measure.
_FEWEST_SEARCHED = 20
_FEW_DISTINCT = 400
_SHUFFLE_REACH = 32
_LIGHT_WALK = Walk(Detail.GROUPS, by_tree=False, passes=1, partial=False)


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
    groups = find_groups(features, fewer, balancer)
    rows = stratum_order(groups.combinations(), strata, rng)
    copies = number_copies(features, rows)
    halver = _Halver(
        Objective(features, groups, rows, fewer, balancer),
        copies,
        copies is not None and copies.max() < min(_FEW_DISTINCT, total * 2 / 3),
        balancer.effort(features) * total,
        rng,
    )
    # A size that is not a power of two of the rows takes many more halvings, which all add error.
    # They cost least when they come early, so the last few halvings are made to fit exactly.
    factor = 2 ** min((total // fewer).bit_length() - 1, _EXACT_HALVINGS)
    variance = fewer * (balancer.oversampling - fewer / total)
    rows = halver.select(rows, fewer * factor, variance * factor**2)
    chosen = np.zeros(total, np.bool_)
    chosen[halver.select(rows, fewer, variance)] = True
    return np.flatnonzero(chosen if fewer == size else ~chosen)


@dataclass(frozen=True)
class _Halver:
    objective: Objective
    copies: NDArray[np.int64] | None
    few_distinct: bool
    budget: float
    rng: np.random.Generator

    def select(self, rows: NDArray[np.int64], wanted: int, variance: float) -> NDArray[np.int64]:
        """Choose `wanted` of `rows`. A random sample would have this `variance` in their counts."""
        if 2 * wanted > len(rows):
            left_out = self.select(rows, len(rows) - wanted, variance)
            return rows[~np.isin(rows, left_out, kind="table")]
        if wanted <= _NEGLIGIBLE * variance:
            return rows[np.sort(self.rng.choice(len(rows), wanted, replace=False))]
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
        if self.few_distinct:
            # A thorough search would find much the same split for every seed. A walk in random
            # order balances the rows left over, and still leaves most of the split to chance.
            single = self.rng.permutation(single)
            marked = halve_by_walk(self.objective, single, _LIGHT_WALK, self.rng)
        else:
            if len(pairs) >= len(single):
                # The rows left over would be in the same order for every seed.
                nearby = np.arange(len(single)) + _SHUFFLE_REACH * self.rng.random(len(single))
                single = single[nearby.argsort()]
            single, marked = self._search(single, stake)
        return np.r_[pairs, single], np.r_[self._toss(len(pairs)), marked]

    def _toss(self, count: int) -> NDArray[np.bool_]:
        """Mark one of each two consecutive rows at random."""
        marked = np.zeros(count, np.bool_)
        marked[1::2] = self.rng.integers(2, size=count // 2, dtype=np.bool_)
        marked[:-1:2] = ~marked[1::2]
        return marked

    def _search(
        self, rows: NDArray[np.int64], stake: float
    ) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        objective, rng = self.objective, self.rng
        work = split_work(self.budget, stake, len(rows))
        search = plan_search(len(rows), work, objective.feature_count)
        if search is None:
            walk = plan_walk(work, stake, objective.feature_count)
            if walk.by_tree:
                rows = tree_order(objective.points, rows, 2, objective.geometry.blur, rng)
            return rows, halve_by_walk(objective, rows, walk, rng)
        rows = tree_order(objective.points, rows, search.block, objective.geometry.blur, rng)
        return rows, split_by_swaps(
            objective, rows, len(rows) // 2, search, objective.geometry.weights, rng
        )
