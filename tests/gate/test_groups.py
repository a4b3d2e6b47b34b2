"""Faults that keep each column's histogram, or that lie in dates and free text."""

import numpy as np
import pandas as pd
import pytest

from benchmarks.gate import GROUP_FAULTS, Bench, refused_by, with_groups
from pcaqs_airflow import compare

# The pilot is not the whole of this table, so its own error must be allowed for.
SOURCE = with_groups(pd.DataFrame(index=range(90_000)), np.random.default_rng(5))
CAUSES = {
    "shuffled on number": "'level' and 'band': Two-way gap",
    "shuffled on category": "'region' and 'channel': Two-way gap",
    "relabelled on number": "'level' and 'band': Two-way gap",
    "relabelled on category": "'region' and 'channel': Two-way gap",
    "invented link": "'arm' and 'won': Two-way gap",
    "no cell": "'arm' is 'x' and 'won' is 'p' are 0.00% of the sample",
    "impossible": "'level': Range excess",
    "weekdays": "'day (weekday)': KL",
    "collapsed": "'code': KL",
    "emptied": "'note': KL",
}


@pytest.mark.parametrize("fault", CAUSES)
def test_the_fault_is_refused_with_its_cause(fault):
    report = compare(SOURCE, GROUP_FAULTS[fault](SOURCE.sample(2000, random_state=1)))
    assert CAUSES[fault] in " ".join(report.reasons)


@pytest.mark.parametrize("rows", [30, 1000, 60_000])
def test_honest_samples_pass(rows):
    bench, rng = Bench(SOURCE), np.random.default_rng(6)
    assert not any(bench.refusals(rng.choice(len(SOURCE), rows, False) for _ in range(15)))


def test_a_link_between_columns_of_many_values_is_seen():
    rng = np.random.default_rng(7)
    shop = rng.integers(200, size=20_000)
    source = pd.DataFrame({"shop": shop.astype(str), "city": rng.permutation(200)[shop]})
    bench, sample = Bench(source), source.sample(500, random_state=0)
    assert not refused_by(bench.compare(bench.encode(sample)))
    shuffled = sample.assign(city=sample.city.to_numpy()[::-1])
    assert "two_way" in refused_by(bench.compare(bench.encode(shuffled)))


def test_one_invented_link_among_two_hundred_category_columns_is_found():
    codes = np.random.default_rng(8).integers(5, size=(4000, 200))
    source = pd.DataFrame(codes).astype(str).add_prefix("c")
    sample = source.sample(400, random_state=0)
    assert compare(source, sample).passed
    assert (
        compare(source, sample.assign(c170=sample.c31)).metrics["two_way"].column == "c31 and c170"
    )


def test_a_table_of_text_alone_is_gated():
    source = pd.DataFrame(
        {name: [f"{name} {k}" for k in range(3000)] for name in ("ask", "answer")}
    )
    sample = source.sample(300, random_state=0)
    passed = compare(source, sample)
    assert passed.passed
    assert "answer 1" not in passed.to_json()
    assert not compare(source, sample.assign(answer="I cannot say")).passed


def test_a_faulty_column_does_not_mark_its_partners():
    sample = SOURCE.sample(1000, random_state=0)
    report = compare(SOURCE, sample.assign(band="a"))
    assert [column.name for column in report.columns if not column.passed] == ["band"]


@pytest.mark.parametrize(("scale", "passed"), [(1, True), (0.64, False), (1.5, False)])
def test_weights_must_add_up_to_the_source(scale, passed):
    sample = SOURCE.sample(900, random_state=0).assign(sample_weight=100 * scale)
    report = compare(SOURCE, sample)
    assert report.passed == report.metrics["weights"].passed == passed
    assert passed or f"add up to {scale:.1%}" in report.reasons[0]
