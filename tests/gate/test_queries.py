"""What the report says a sample is good for, against pandas."""

import json
import operator
import re

import numpy as np
import pandas as pd
import pytest

from pcaqs_airflow import compare
from pcaqs_airflow.errors import SettingsError
from tests.samples import mixed_table

SOURCE = mixed_table(8000).to_pandas()
SAMPLE = SOURCE.sample(1000, random_state=0)


def rms(values):
    return np.sqrt(np.mean(np.square(values)))


def exact_errors(sample, weights):
    by_colour, averages = weights.groupby(sample.colour), SOURCE.groupby("colour").delay.mean()
    present = (weights * sample.delay.notna()).groupby(sample.colour).sum()
    estimates = (weights * sample.delay).groupby(sample.colour).sum() / present
    return {
        ("total", "delay", None): abs((weights * sample.delay).sum() / SOURCE.delay.sum() - 1),
        ("count", None, "colour"): rms(by_colour.sum() / SOURCE.colour.value_counts() - 1),
        ("average", "delay", "colour"): rms(estimates - averages) / rms(averages),
    }


def by_query(report):
    return {(query.kind, query.column, query.by): query for query in report.queries}


def test_errors_are_the_samples_own_and_randoms_are_what_random_samples_show():
    report = compare(SOURCE, SAMPLE)
    found = by_query(report)
    samples = (SOURCE.sample(1000, random_state=seed) for seed in range(300))
    randoms = [exact_errors(sample, pd.Series(8.0, sample.index)) for sample in samples]
    for query, error in exact_errors(SAMPLE, pd.Series(8.0, SAMPLE.index)).items():
        assert found[query].error == pytest.approx(error, rel=1e-3)
        assert found[query].random == pytest.approx(rms([r[query] for r in randoms]), rel=0.15)
    assert ("total", "id", None) not in found
    assert (report.factor, report.smallest_group) == (8, 700)
    assert json.loads(report.to_json())["query_gains"].keys() == {"total", "count", "average"}


def test_a_weighted_sample_says_why_its_weights_are_needed():
    blue, rest = SOURCE[SOURCE.colour == "blue"], SOURCE[SOURCE.colour != "blue"]
    sample = pd.concat(
        [blue.assign(w=1.0), rest.sample(600, random_state=0).assign(w=len(rest) / 600)]
    )
    for scale in (1, 1e-6):
        report = compare(SOURCE, sample.assign(w=sample.w * scale), weight_column="w")
        assert (report.weight_column, report.factor) == ("w", pytest.approx(1 / scale))
        for query, error in exact_errors(sample, sample.w).items():
            assert by_query(report)[query].error == pytest.approx(error, rel=1e-3)
    assert f"“blue” in <b>{len(blue) / len(sample):.1%}</b>" in report.to_html()


def test_a_weight_column_that_would_be_ignored_is_an_error():
    with pytest.raises(SettingsError, match="weight_column='w'"):
        compare(SOURCE, SAMPLE, weight_column="w")


TESTS = {"from": operator.ge, "above": operator.gt, "below": operator.lt, "up to": operator.le}


def test_each_range_label_selects_the_rows_of_its_figure():
    rng = np.random.default_rng(0)
    source = pd.DataFrame(
        {
            "hour": rng.normal(13, 3.5, 8000).round().clip(0, 23).astype(int),
            "tip": np.where(rng.random(8000) < 0.4, 0, rng.lognormal(size=8000).round(1)),
            "rate": rng.normal(1e-3, 1e-5, 8000).astype("float32"),
            "at": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(10**7, size=8000), "s"),
        }
    )
    columns = [c for c in compare(source, source[::8]).columns if c.name in source]
    for column in columns:
        values, read = source[column.name], pd.Timestamp if column.name == "at" else float
        for label, share in zip(column.labels, column.source, strict=True):
            parts = re.findall(rf"({'|'.join(TESTS)}) ([^,]+)", label)
            tests = [TESTS[word](values, read(bound)) for word, bound in parts]
            rows = np.all(tests, axis=0) if tests else values == read(label)
            assert rows.mean() == pytest.approx(share, abs=0.0011), (column.name, label)
    assert len(columns) == 4
