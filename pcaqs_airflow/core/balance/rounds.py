"""Reach any size by repeated splits, keeping every row's probability exact."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from pcaqs_airflow.core.balance.balancer import Balancer
from pcaqs_airflow.core.balance.effort import DETAIL_WORK, TREE_WORK, plan_search, split_work
from pcaqs_airflow.core.balance.ordering import stratum_order, tree_order
from pcaqs_airflow.core.balance.points import Encoded, encode
from pcaqs_airflow.core.balance.swaps import split_by_swaps
from pcaqs_airflow.core.balance.walk import halve_by_walk
from pcaqs_airflow.core.features import Features


def balanced_rows(
    features: Features,
    strata: NDArray[np.integer],
    size: int,
    balancer: Balancer,
    rng: np.random.Generator,
) -> NDArray[np.int64]:
    """Return the sorted positions of `size` rows, each drawn with probability `size / len`.

    Each round splits the `m` rows in play into two parts that could each supply the `wanted` rows,
    and goes on in one, drawn in proportion to its size `a`. A row's chance is then
    `(a / m) * (wanted / a) = wanted / m`, however the parts were made.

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

    encoded = encode(features, balancer)
    rows = stratum_order(strata)
    selected = np.zeros(total, np.bool_)
    wanted, verdict = size, True
    while True:
        if 2 * wanted > len(rows):
            # Give all rows in play the verdict, and look for the exceptions instead.
            selected[rows] = verdict
            wanted, verdict = len(rows) - wanted, not verdict
        if wanted == 0:
            return np.flatnonzero(selected)
        work = split_work(balancer.effort, total, size, len(rows), wanted)
        rows, marked = _split(encoded, rows, wanted, work, balancer, rng)
        rows = rows.compress(marked == marked[rng.integers(len(rows))])


def _split(
    encoded: Encoded,
    rows: NDArray[np.int64],
    wanted: int,
    work: float,
    balancer: Balancer,
    rng: np.random.Generator,
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Reorder `rows` and mark a part, leaving at least `wanted` both marked and unmarked."""
    search = plan_search(len(rows), work)
    if search is None:
        if work >= TREE_WORK:
            rows = tree_order(encoded, rows, leaf=2)
        return rows, halve_by_walk(encoded, rows, balancer, rng, detailed=work >= DETAIL_WORK)

    # Halving to the end would leave a tail of splits too small to balance. Cutting off exactly
    # the wanted rows ends the selection at least one time in three.
    part = wanted if len(rows) < 3 * wanted else len(rows) // 2
    rows = tree_order(encoded, rows, leaf=search.block)
    return rows, split_by_swaps(encoded, rows, part, search, balancer, rng)
