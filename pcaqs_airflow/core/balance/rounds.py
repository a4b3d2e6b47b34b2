"""Reach any size by repeated splits, keeping every row's probability exact."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from pcaqs_airflow.core.balance.balancer import Balancer, P
from pcaqs_airflow.core.balance.encoding import Encoded, encode
from pcaqs_airflow.core.balance.ordering import tree_order
from pcaqs_airflow.core.balance.swaps import LARGEST_BLOCK, split_by_swaps
from pcaqs_airflow.core.balance.walk import halve_by_walk
from pcaqs_airflow.core.features import Features

_SMALLEST_BLOCK = 256
_TREE_COST = 64
_BLOCK_OVERHEAD = 50_000


def balanced_rows(
    features: Features,
    strata: NDArray[np.integer],
    size: int,
    balancer: Balancer,
    rng: np.random.Generator,
) -> NDArray[np.int64]:
    """Return the sorted positions of `size` rows, each drawn with probability `size / len`."""
    total = len(features)
    if not 0 <= size <= total:
        raise ValueError(f"Cannot select {size} of {total} rows.")
    if size in (0, total):
        return np.arange(size, dtype=np.int64)

    encoded = encode(features, balancer)
    rows = np.sort(strata.astype(np.int64) * total + np.arange(total)) % total
    selected = np.zeros(total, np.bool_)
    wanted, verdict = size, True
    while True:
        if 2 * wanted > len(rows):
            selected[rows] = verdict
            wanted, verdict = len(rows) - wanted, not verdict
        if wanted == 0:
            return np.flatnonzero(selected)
        stake = wanted**2 / len(rows) / (size * (1 - size / total))
        budget = balancer.effort * total * min(stake, 0.5) ** P.get("pow", 0.75)
        rows, marked = _split(encoded, rows, wanted, budget, balancer, rng)
        rows = rows[marked == marked[rng.integers(len(rows))]]


def _split(
    encoded: Encoded,
    rows: NDArray[np.int64],
    wanted: int,
    budget: float,
    balancer: Balancer,
    rng: np.random.Generator,
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    count = len(rows)
    affordable = min(int((budget - _BLOCK_OVERHEAD) / count), LARGEST_BLOCK)
    if affordable < min(_SMALLEST_BLOCK, count):
        if budget > _TREE_COST * count:
            rows = tree_order(encoded, rows, 2)
        return rows, halve_by_walk(encoded, rows, balancer, rng)
    blocks = -(-count // affordable)
    block = -(-count // blocks)
    rows = tree_order(encoded, rows, block)
    size = wanted if count < 3 * wanted else count // 2
    return rows, split_by_swaps(encoded, rows, size, block, balancer, rng)
