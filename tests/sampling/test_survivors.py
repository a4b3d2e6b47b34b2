"""How many rows survive each step of thinning."""

from __future__ import annotations

import numpy as np
import pytest

from pcaqs_airflow.sampling.balanced import surviving_rows

CHUNK_ROWS = 131_072


def steps(held, quotas):
    """The survivors of each step, down to the sample."""
    kept = [np.array(held)]
    while kept[-1].sum() > sum(quotas):
        chunks = -(-kept[-1].sum() // CHUNK_ROWS)
        kept.append(surviving_rows(kept[-1], np.array(quotas), chunks, pooled=len(kept) > 1))
        assert kept[-1].sum() < kept[-2].sum()
        assert (quotas <= kept[-1]).all() and (kept[-1] <= kept[-2]).all()
    return [int(rows.sum()) for rows in kept[1:]]


def test_a_large_table_is_halved_exactly_and_ends_with_one_halving():
    assert steps([6_400_000], [64_000]) == [400_000, 128_000, 64_000]


@pytest.mark.parametrize("seed", range(20))
def test_every_group_shrinks_to_its_quota(seed):
    rng = np.random.default_rng(seed)
    held = (10 ** rng.uniform(1, 9, 4)).astype(np.int64)
    quotas = np.ceil(held * 10 ** rng.uniform(-5, -0.01, 4)).astype(np.int64)

    assert steps(held, quotas)[-1] == quotas.sum()
