"""The pieces of balanced selection, each against a plain NumPy computation."""

from __future__ import annotations

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from pcaqs_airflow.core.balance import fit_balancer
from pcaqs_airflow.core.balance.balancer import RANK_REACH
from pcaqs_airflow.core.balance.kernel_matrix import Ledger, likeness_within, nearby_excess
from pcaqs_airflow.core.balance.ordering import tree_order
from pcaqs_airflow.core.balance.points import encode
from pcaqs_airflow.core.features import Features

ROWS = 301


def prepare(columns):
    rng = np.random.default_rng(0)
    numbers = rng.normal(size=(columns, ROWS)).astype(np.float32)
    numbers[:, 0] *= 30
    numbers[1, 5:200:7] = np.nan
    features = Features(numbers, rng.integers(4, size=(2, ROWS), dtype=np.uint8))
    balancer = fit_balancer(features, ROWS, rng)
    return features, balancer, encode(features, balancer)


def likeness_of(encoded, balancer):
    matrix = np.empty((ROWS, ROWS), np.float32)
    likeness_within(encoded, balancer, out=matrix)
    return matrix


def test_encoding_imputes_scales_and_ranks():
    features, balancer, encoded = prepare(5)
    means = np.nanmean(features.numbers, axis=1, keepdims=True)
    filled = np.where(np.isnan(features.numbers), balancer.fill[:, None], features.numbers)

    assert_allclose(balancer.fill, means.ravel(), atol=1e-6)
    assert_allclose(encoded.points[:, :5], (filled.T - balancer.centre) * balancer.scale)
    assert_array_equal(encoded.ranks.T, list(map(np.searchsorted, balancer.edges, filled)))
    assert_array_equal(encoded.labels.T, [*features.codes, np.isnan(features.numbers[1])])


def test_a_common_value_is_ranked_apart_from_both_neighbours():
    values = np.concatenate([np.linspace(-1, -0.1, 100), np.zeros(800), np.linspace(0.1, 1, 100)])
    features = Features(values[None].astype(np.float32), np.empty((0, 1000), np.uint8))
    balancer = fit_balancer(features, 1000, np.random.default_rng(0))

    ranks = encode(features, balancer).ranks[[99, 100, 900], 0].astype(int)

    assert (np.diff(ranks) >= RANK_REACH).all()


@pytest.mark.parametrize("columns", [5, 200])
def test_likeness_is_the_sum_of_its_terms(columns):
    _, balancer, encoded = prepare(columns)
    distances = cdist(encoded.points, encoded.points)
    norms = np.linalg.norm(encoded.points, axis=1, keepdims=True)
    shrunk = encoded.points * np.minimum(1, balancer.radius / norms)
    inner = shrunk @ shrunk.T
    expected = (
        balancer.gaussian_weight * np.expm1(-(distances**2))
        - balancer.energy_weight * distances
        + balancer.mean_weight * inner
        + balancer.covariance_weight * inner**2
    )
    for ranks in encoded.ranks.T.astype(int):
        expected += balancer.rank_weight * np.maximum(RANK_REACH - abs(ranks[:, None] - ranks), 0)
    for label, weights in zip(encoded.labels.T, balancer.label_weights, strict=True):
        expected += (label[:, None] == label) * weights[label]

    assert_allclose(likeness_of(encoded, balancer), expected, atol=0.03)


def test_ledger_and_lookback_together_give_the_likeness_across_blocks():
    _, balancer, encoded = prepare(5)
    earlier, later = encoded.take(np.arange(200)), encoded.take(np.arange(200, ROWS))
    surplus = np.random.default_rng(1).choice(np.float32([-0.5, 0.5]), 200)

    ledger = Ledger(encoded, balancer)
    ledger.add(earlier, surplus)
    excess = ledger.excess(later, balancer)
    excess += nearby_excess(later, earlier.points, surplus, balancer)

    assert_allclose(excess, likeness_of(encoded, balancer)[200:, :200] @ surplus, atol=0.01)


def test_tree_order_sorts_points_on_a_line():
    values = np.random.default_rng(2).permutation(np.linspace(-1, 1, ROWS, dtype=np.float32))
    features = Features(np.stack([values, -values]), np.empty((0, ROWS), np.uint8))
    encoded = encode(features, fit_balancer(features, ROWS, np.random.default_rng(0)))

    order = tree_order(encoded, np.arange(ROWS), leaf=7)

    assert_array_equal(np.sort(order), np.arange(ROWS))
    leaves = values.argsort().argsort()[order].reshape(-1, 7)
    assert (np.ptp(leaves, axis=1) == 6).all()
