"""Pushdown in every engine, against a full read of the same table."""

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from pcaqs_airflow.gate.reference import summarise
from tests.warehouses.runs import Runner


@pytest.fixture
def run(engine, tmp_path):
    engine.create_trips()
    return Runner(engine.table("trips"), tmp_path)


def test_a_tenth_of_the_rows_leave_and_the_counts_are_exact(bench, engine, run):
    whole = bench.read(run.source, where="id >= 100")
    result, sample = run(rate=0.01, where="id >= :least", params={"least": 100})
    assert (len(sample), result["source_rows"]) == (199, 19_900)
    reference = run.reference()
    assert reference.candidates < 0.1 * len(whole)
    assert result["rows_fetched"] < 0.1 * len(whole)
    known = {tuple(row.values()) for row in whole.to_pylist()}
    assert all(tuple(row.values()) in known for row in sample.to_pylist())

    truth = summarise(reference.encoding.encode(whole), reference.bins)
    columns = slice(reference.bins.columns)
    np.testing.assert_allclose(reference.summary.cells[columns], truth.cells[columns], atol=1e-6)


def test_a_rare_class_is_fetched_at_its_own_rate(bench, engine, run):
    area, whole = engine.name("area"), bench.read(run.source)
    result, sample = run(rate=0.01, stratify_by=area, class_rates={"rare": 1, "North": 0.02})
    assert result["rows_fetched"] < 0.3 * len(whole)
    counts = {c["values"]: c["counts"] for c in pc.value_counts(whole[area]).to_pylist()}
    for value, rate in {"rare": 1, "North": 0.02, "north": 0.01, "it's": 0.01, None: 0.01}.items():
        weights = [row["sample_weight"] for row in sample.to_pylist() if row[area] == value]
        assert abs(len(weights) - rate * counts[value]) < 1.5
        assert sum(weights) == pytest.approx(counts[value])


def test_entities_come_whole_and_a_follower_joins(bench, engine, run, tmp_path):
    rider, whole = engine.name("rider"), bench.read(run.source)
    result, sample = run(rate=0.02, group_by=rider)
    riders = sample[rider].unique()
    assert len(riders) == 10 and result["rows_fetched"] < 0.4 * len(whole)
    assert len(sample) == pc.sum(pc.is_in(whole[rider], riders)).as_py()

    pq.write_table(sample.select([rider]), tmp_path / "riders.parquet")
    follower = Runner(run.source, tmp_path / "follower")
    result, followed = follower(follow=str(tmp_path / "riders.parquet"), follow_on=rider)
    assert result["rows_fetched"] < 0.4 * len(whole) == 0.4 * result["source_rows"]
    assert sorted(followed[0].to_pylist()) == sorted(sample[0].to_pylist())
