"""The pieces of balanced selection, each against a plain NumPy computation."""

from __future__ import annotations

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from pcaqs_airflow.core.balance import fit_balancer
from pcaqs_airflow.core.balance.copies import number_copies, pair_copies
from pcaqs_airflow.core.balance.effort import Detail
from pcaqs_airflow.core.balance.geometry import RANK_REACH
from pcaqs_airflow.core.balance.groups import find_groups
from pcaqs_airflow.core.balance.kernel_matrix import Ledger, fill_kernel_matrix, nearby_excess
from pcaqs_airflow.core.balance.objective import Objective
from pcaqs_airflow.core.balance.ordering import stratum_order, tree_order
from pcaqs_airflow.core.features import Features

ROWS = 301
EVERY_ROW = np.arange(ROWS)


def objective_of(numbers, codes=()):
    rows = numbers.shape[1]
    features = Features(np.float32(numbers), np.uint8(codes).reshape(-1, rows))
    balancer = fit_balancer(features, rows, np.random.default_rng(0))
    return Objective(
        features, find_groups(features, rows // 2, balancer), np.arange(rows), rows // 2, balancer
    )


def mixed_table(columns):
    rng = np.random.default_rng(0)
    numbers = rng.normal(size=(columns, ROWS))
    numbers[:, 0] *= 30
    numbers[1, 5:200:7] = np.nan
    numbers[2] = rng.integers(3, size=ROWS)
    return numbers, [rng.integers(2, size=ROWS), rng.integers(10, size=ROWS) % 6]


def kernel_matrix(objective):
    matrix = np.full((ROWS, ROWS), np.nan, np.float32)
    block = objective.block(EVERY_ROW, Detail.MODELS)
    fill_kernel_matrix(block, objective, objective.geometry.weights, matrix)
    return matrix


def test_points_are_imputed_scaled_and_ranked():
    numbers, _ = mixed_table(5)
    objective = objective_of(numbers)
    geometry, points = objective.geometry, objective.points.full[:, :5]
    filled = np.where(np.isnan(numbers), np.nanmean(numbers, axis=1, keepdims=True), numbers)

    assert_allclose(points, (filled.T - geometry.centre) * geometry.scale, atol=1e-5)
    ranks = list(map(np.searchsorted, geometry.edges, points.T))
    assert_array_equal(geometry.ranks(objective.points), ranks)


def test_a_common_value_is_ranked_apart_from_both_neighbours():
    values = np.concatenate([np.linspace(-1, -0.1, 100), np.zeros(800), np.linspace(0.1, 1, 100)])
    objective = objective_of(values[None])

    ranks = objective.geometry.ranks(objective.points)[0, [99, 100, 900]].astype(int)

    assert (np.diff(ranks) >= RANK_REACH).all()


def test_a_number_with_few_values_gives_each_value_and_null_a_group():
    values = np.tile(np.float32([0.5, np.nan, -3, 7]), 50)
    features = Features(np.stack([values, np.arange(200, dtype="f4")]), np.empty((0, 200), "u1"))

    codes = fit_balancer(features, 200, np.random.default_rng(0)).group_codes(features)

    assert_array_equal(codes, [np.tile([2, 0, 1, 3], 50)])


@pytest.mark.parametrize("columns", [5, 200])
def test_the_kernel_matrix_is_the_sum_of_its_terms(columns):
    objective = objective_of(*mixed_table(columns))
    geometry, term = objective.geometry, objective.group_means
    block, weights = objective.block(EVERY_ROW, Detail.MODELS), geometry.weights
    points, (left, right) = block.points.full, block.products
    assert len(block.cells.ids) == 4 + 3 and len(block.groups) == 3

    distances = cdist(points, points)
    shrunk = points * np.minimum(1, geometry.radius / np.linalg.norm(points, axis=1))[:, None]
    inner = shrunk @ shrunk.T
    expected = (
        weights.gaussian * np.expm1(-(distances**2))
        - weights.energy * (np.hypot(distances, geometry.blur) - geometry.blur)
        + weights.mean * inner
        + weights.covariance * inner**2
        + (left @ left.T) * (right @ right.T)
    )
    for ranks in block.ranks.astype(int):
        expected += weights.rank * np.maximum(RANK_REACH - abs(ranks[:, None] - ranks), 0)
    for cells, amounts in zip(*block.cells, strict=True):
        expected += (cells[:, None] == cells) * np.outer(amounts, amounts)
    for groups in block.groups:
        scaled = (block.values - term.means[groups]) * np.sqrt(term.weights[groups])
        expected += (groups[:, None] == groups) * (scaled @ scaled.T)

    assert_allclose(kernel_matrix(objective), expected, atol=0.03, rtol=1e-4)


def test_regression_features_span_the_influence_on_least_squares():
    numbers, codes = mixed_table(5)
    block = objective_of(numbers, codes[:1]).block(EVERY_ROW, Detail.MODELS)
    flags = [numbers[2] == 1, numbers[2] == 2, codes[0]]
    design = np.column_stack([block.values[:, 1:4], *flags, np.ones(ROWS)])
    outcome = block.values[:, 0]
    residuals = outcome - design @ np.linalg.lstsq(design, outcome)[0]
    influence = (np.linalg.pinv(design) * residuals)[0]

    features = block.products.left[:, :1] * block.products.right

    typical = np.argsort(np.abs(block.values).max(axis=1))[:-10]  # Outliers are scaled down.
    explained = features[typical] @ np.linalg.lstsq(features[typical], influence[typical])[0]
    assert_allclose(explained, influence[typical], atol=1e-3 * influence.std())


def test_ledger_and_lookback_together_give_the_kernel_across_blocks():
    objective = objective_of(*mixed_table(5))
    weights = objective.geometry.weights
    earlier, later = (objective.block(rows, Detail.MODELS) for rows in np.split(EVERY_ROW, [200]))
    surplus = np.random.default_rng(1).choice(np.float32([-0.5, 0.5]), 200)

    ledger = Ledger(earlier, objective)
    ledger.add(earlier, surplus)
    excess = ledger.excess(later, weights)
    excess += nearby_excess(later, EVERY_ROW[:200], surplus, objective, weights)

    assert_allclose(excess, kernel_matrix(objective)[200:, :200] @ surplus, atol=0.01, rtol=1e-4)


def test_the_features_of_a_row_are_bounded_on_many_categories():
    rng = np.random.default_rng(2)
    numbers = rng.normal(size=(8, 4000))
    wide, wider = (objective_of(numbers, rng.integers(5, size=(n, 4000))) for n in (200, 400))

    assert wide.feature_count < 1000
    assert wider.feature_count - wide.feature_count == 200  # One count for each new column.


def test_copies_pair_up_and_leave_at_most_one_of_each_row():
    rng = np.random.default_rng(3)
    values = rng.integers(4, size=(3, ROWS))
    features = Features(np.float32(values[:2]), np.uint8(values[2:]))
    rows = rng.permutation(ROWS)[:250]

    pairs, single = pair_copies(number_copies(features, EVERY_ROW, np.zeros(ROWS, int)), rows)

    assert_array_equal(np.sort(np.r_[pairs, single]), np.sort(rows))
    assert_array_equal(values[:, pairs[::2]], values[:, pairs[1::2]])
    assert np.unique(values[:, single], axis=1).shape[1] == len(single)


def test_stratum_order_shuffles_inside_strata():
    strata = EVERY_ROW % 3 * (2**30 - 1)

    order = stratum_order(np.zeros(ROWS, np.uint32), strata, np.random.default_rng(4))

    assert_array_equal(np.sort(order), EVERY_ROW)
    assert (np.diff(strata[order]) >= 0).all()
    assert 0.35 < (np.diff(order) > 0).mean() < 0.65


def test_tree_order_sorts_points_on_a_line():
    rng = np.random.default_rng(2)
    values = rng.permutation(np.linspace(-1, 1, ROWS))
    points = objective_of(np.stack([values, -values])).points

    order = tree_order(points, EVERY_ROW, 7, np.float32(0), rng)

    assert_array_equal(np.sort(order), EVERY_ROW)
    leaves = values.argsort().argsort()[order].reshape(-1, 7)
    assert (np.ptp(leaves, axis=1) == 6).all()
