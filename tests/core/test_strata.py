import numpy as np
import pytest
from scipy import stats

from pcaqs_airflow.core import grid_shape
from pcaqs_airflow.core.allocation import Tallies, round_shares, shares_with_minimums
from pcaqs_airflow.core.pca import Components
from pcaqs_airflow.core.strata import Grid, classes_of, distinct_cells, quantile_grid, rank_error


def test_bins_are_half_open():
    scores = np.array([[0.5, 1.0, 1.5, 2.0, 9.0]])
    assert Grid([np.array([1.0, 2.0])]).bins(scores).tolist() == [[0, 1, 1, 2, 2]]


def test_a_tied_value_gets_its_own_bin():
    scores = np.r_[np.zeros(950), np.arange(1, 51)][None]
    bins = quantile_grid(scores, [10], isolate_ties=True).bins(scores)[0]
    assert set(bins[:950]).isdisjoint(bins[950:])


def test_strata_do_not_overflow_at_21_components_of_30_bins():
    rng = np.random.default_rng(0)
    bins = rng.integers(30, size=(21, 400), dtype=np.uint8)[:, rng.integers(400, size=2000)]
    bins[:20, :500] = 29  # These differ in the last component alone.
    classes = rng.choice([0, 256, 70_000], 2000)
    rows = list(zip(classes.tolist(), *bins.tolist(), strict=True))
    expected = sorted(set(rows))

    cells, index = distinct_cells(bins, classes)

    assert [expected[place] for place in index] == rows
    assert np.array_equal(cells, np.unique(cells))
    assert np.array_equal(classes_of(cells)[index], classes)


def test_pilot_cutpoints_are_within_their_stated_rank_error():
    pilot = np.random.default_rng(0).normal(size=(1, 20_000))
    (cuts,) = quantile_grid(pilot, [30], isolate_ties=True).cuts
    worst = np.abs(stats.norm.cdf(cuts) - np.arange(1, 30) / 30).max()
    assert worst < rank_error(20_000, 10**9) < 4 * worst


def test_smoothing_follows_the_nearest_neighbours():
    scores = np.random.default_rng(0).normal(size=(2, 300))
    plain = quantile_grid(scores, [4, 4], isolate_ties=False).bins(scores)
    nearest = np.argsort(((scores[:, :, None] - scores[:, None]) ** 2).sum(axis=0))[:, :5]
    expected = [[np.bincount(bins[rows]).argmax() for rows in nearest] for bins in plain]

    smoothed = quantile_grid(scores, [4, 4], isolate_ties=False, neighbours=5).bins(scores)

    assert smoothed.tolist() == expected != plain.tolist()


def test_rules_for_the_number_of_components():
    variances = np.array([4, 3.5, 1.5, 1, 0.6, 0.4, 0.3, 0.3, 0.2, 0.1, 0.05, 0.05])
    components = Components(variances, 12.0, np.eye(12), np.zeros(12), np.ones(12))
    assert grid_shape.count_for_variance(components, 0.75) == 3
    assert grid_shape.count_for_variance(components, 0.9) == 6
    assert grid_shape.count_by_gap(components) == 2
    assert grid_shape.count_capped(components) == 3
    assert grid_shape.even_shape(2, "paper", 1) == [15, 15]
    assert grid_shape.even_shape(21, "paper", 1) == [21] * 21


@pytest.mark.parametrize("cells", [0.5, 2, 37, 1000])
def test_automatic_grid_fills_but_never_exceeds_its_cells(cells):
    shape = grid_shape.automatic_shape(np.array([9.0, 3, 1, 0.01]), cells)
    assert cells / 2 <= np.prod(shape) <= max(cells, 1)
    assert shape == sorted(shape, reverse=True)


def test_rounding_is_unbiased_and_keeps_the_total():
    shares, rng = np.array([0.1, 2.0, 0.75, 3.3, 0.0, 0.85, 1 / 3, 2 / 3]), np.random.default_rng(0)
    draws = np.array([round_shares(shares, rng) for _ in range(4000)])
    assert (draws.sum(axis=1) == 8).all()
    assert (np.abs(draws - shares) < 1).all()
    assert np.abs(draws.mean(axis=0) - shares).max() < 0.03


def test_quotas_are_shared_among_pieces_without_bias():
    pieces = [([0, 1], [3, 1]), ([1], [5]), ([0, 1], [4, 1])]
    tallies = Tallies.of([tuple(map(np.array, piece)) for piece in pieces])
    rng = np.random.default_rng(0)
    draws = [tallies.share_out(np.array([2, 6]), rng) for _ in range(3000)]
    assert all(draw.totals(2).tolist() == [2, 6] for draw in draws)
    mean = np.mean([draw.counts for draw in draws], axis=0)
    assert np.abs(mean - np.array([6, 6, 30, 8, 6]) / 7).max() < 0.03


def test_minimums_override_shares():
    shares = shares_with_minimums(np.array([800, 100, 90, 10]), 100, np.array([10, 10, 10, 10]))
    assert shares.tolist() == pytest.approx([70, 10, 10, 10])
