"""The arithmetic of the source checks, against independent routes."""

from __future__ import annotations

from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import stats

from pcaqs_airflow.gate.source_checks.batch import column_records
from pcaqs_airflow.gate.source_checks.fingerprints import match, row_hashes
from pcaqs_airflow.gate.source_checks.relations import explained_shares
from pcaqs_airflow.gate.source_checks.series import distances_between
from pcaqs_airflow.gate.source_checks.values import NUMBER, TEXT, WatchedColumn, column_values


def test_records_agree_with_pandas():
    random = np.random.default_rng(0)
    values = np.array([random.normal(size=999), random.poisson(4, 999), random.zipf(1.5, 999)])
    values[random.random(values.shape) < 0.1] = np.nan
    for record, column in zip(column_records(values, np.ones(3, bool)), values, strict=True):
        series = pd.Series(column).dropna()
        counts = series.value_counts()
        listed = record["counts"] > 0
        assert (record["present"], record["distinct"]) == (len(series), len(counts))
        assert record["zeros"] == (series == 0).sum()
        assert dict(zip(record["values"][listed], record["counts"][listed], strict=True)) == dict(
            counts[counts >= 5]
        )
        sizes = series[series != 0].abs().quantile([0.25, 0.5, 0.75], interpolation="nearest")
        assert record["magnitudes"] == pytest.approx(sizes.to_numpy(), rel=0.02)


def test_distances_are_kolmogorov_smirnov_and_total_variation():
    random = np.random.default_rng(0)
    samples = np.array(
        [random.poisson(3, 5000), random.poisson(4, 5000), random.normal(3, 1, 5000)]
    )
    found = distances_between(column_records(samples, np.ones(3, bool)), is_ordered=True)
    for other in (1, 2):
        exact = stats.ks_2samp(samples[0], samples[other]).statistic
        assert found[0, other] == pytest.approx(exact, abs=0.01)
    shares = pd.crosstab(np.repeat([0, 1], 5000), samples[:2].ravel(), normalize="index")
    moved = distances_between(column_records(samples[:2], np.zeros(2, bool)), is_ordered=False)
    assert moved[0, 1] == pytest.approx(shares.diff().abs().iloc[1].sum() / 2, abs=0.005)


def test_the_explained_share_of_a_number_is_the_squared_rank_correlation():
    random = np.random.default_rng(0)
    target, noise = random.normal(size=(2, 4000))
    values = np.array([target, target + noise / 2, noise, np.zeros(4000)])
    expected = [1, stats.spearmanr(target, values[1]).statistic ** 2, 0, 0]
    assert explained_shares(values, 0, is_class=False) == pytest.approx(expected, abs=0.06)


def test_tied_values_explain_nothing_of_a_rare_class_in_a_large_batch():
    random = np.random.default_rng(0)
    target = random.random(60_000) < 0.005
    values = np.array([target, random.integers(3, size=60_000), np.zeros(60_000), 2 * target])
    assert explained_shares(values, 0, is_class=True) == pytest.approx([1, 0, 0, 1], abs=0.06)


def test_match_pairs_keys_as_multisets():
    keys, others = np.random.default_rng(0).integers(50, size=(2, 200)).astype(np.uint64)
    partners = match(keys, others)
    paired = partners[partners >= 0]
    assert len(set(paired)) == len(paired) == (Counter(keys) & Counter(others)).total()
    assert (others[paired] == keys[partners >= 0]).all()


def test_a_rows_hash_does_not_depend_on_how_it_is_stored():
    columns = [WatchedColumn("x", None, NUMBER, 0), WatchedColumn("t", None, TEXT, 0)]
    text = pa.array(["a", None, ""])
    narrow = pa.table({"x": pa.array([1.0, None, 3.0], pa.float32()), "t": text})
    wide = pa.table({"x": pa.array([1, None, 3]), "t": text.dictionary_encode()})
    first, second = (row_hashes(column_values(table, columns), 3) for table in (narrow, wide))
    assert first.tolist() == second.tolist()
    assert len(set(first)) == 3
