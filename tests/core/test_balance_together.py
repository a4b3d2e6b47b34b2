"""Columns are balanced together, in the walk and across the blocks of a search."""

from __future__ import annotations

from itertools import combinations

import numpy as np
import pytest

from pcaqs_airflow.core.balance import balanced_rows, fit_balancer
from pcaqs_airflow.core.features import Features

ROWS, SIZE = 20_000, 2_300

pytestmark = pytest.mark.usefixtures("one_blas_thread")


def gain(columns, samples):
    """Random sampling's squared error in the totals of `columns`, over that of `samples`."""
    centred = np.array(columns, float)
    centred -= centred.mean(axis=1, keepdims=True)
    errors = np.array([centred[:, sample].sum(axis=1) for sample in samples])
    return 1 / np.mean(errors**2 / (centred.var(axis=1) * SIZE * (1 - SIZE / ROWS)))


@pytest.mark.parametrize(("table_rows", "floor"), [(200_000, 12), (2_000_000, 5)])
@pytest.mark.parametrize("pilot_rows", [ROWS, ROWS // 5])
def test_group_means_two_way_counts_and_regressions_are_balanced(table_rows, floor, pilot_rows):
    rng = np.random.default_rng(0)
    # The table is sorted by its first category, so a short pilot misses most of its values.
    groups = [np.arange(ROWS) * 5 // ROWS, *(rng.integers(n, size=ROWS) for n in (7, 4, 2))]
    x, y, noise = rng.normal(size=(3, ROWS))
    x *= np.where(groups[1] == 3, 0.05, 1)  # In one group, it hardly varies.
    z = x + y + 0.02 * noise
    features = Features(np.float32([x, y, z, *groups[2:]]), np.uint8(groups[:2]))
    balancer = fit_balancer(features.take(np.arange(pilot_rows)), table_rows, rng)

    samples = [balanced_rows(features, np.zeros(ROWS, int), SIZE, balancer, rng) for _ in range(4)]

    flags = [[group == code for code in np.unique(group)] for group in groups]
    means = [flag * (n - n[flag].mean()) for some in flags for flag in some for n in (x, y, z)]
    cells = [a & b for first, second in combinations(flags, 2) for a in first for b in second]
    assert gain(means, samples) > floor
    assert gain(cells, samples) > floor
    assert gain([noise * x, noise * y, noise * groups[3]], samples) > floor / 3


def test_the_quickest_halvings_still_balance_means_and_shares():
    rng = np.random.default_rng(1)
    rows, size = 40_000, 20_000
    codes = rng.integers(20, size=(5, rows), dtype=np.uint8)
    features = Features(rng.normal(size=(4, rows)).astype(np.float32), codes)
    # So many survivors are kept that this halving hardly matters, and walks few of its pairs.
    balancer = fit_balancer(features, 10**10, rng).for_survivors(10**10, oversampling=40)

    sample = balanced_rows(features, np.zeros(rows, int), size, balancer, rng)

    columns = np.vstack([features.numbers, *(codes == code for code in range(20))])
    errors = (columns[:, sample].mean(axis=1) - columns.mean(axis=1)) / columns.std(axis=1)
    assert np.mean(errors**2) * rows < 1 / 5  # Random sampling gives 1.
