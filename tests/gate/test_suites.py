"""Our expectations in a user's suite, and a user's expectations in ours."""

import json
import logging

import great_expectations as gx
import great_expectations.expectations as gxe
import pandas as pd
import pytest
from great_expectations.expectations.row_conditions import Column

from pcaqs_airflow import compare
from pcaqs_airflow import expectations as ours
from pcaqs_airflow.api import write_reference
from pcaqs_airflow.errors import SettingsError
from pcaqs_airflow.gate.checkpoint import run_checkpoint
from pcaqs_airflow.gate.user_suite import needed_frame
from pcaqs_airflow.settings import Settings
from pcaqs_airflow.tables.table import MemoryTable
from tests.samples import mixed_table

SOURCE = mixed_table().to_pandas()
SAMPLE = SOURCE.sample(800, random_state=0)


def test_expectations_serialise_and_work_in_a_users_context(tmp_path):
    uri = str(tmp_path / "reference.npz")
    write_reference(SOURCE, uri)
    context = gx.get_context(mode="ephemeral")
    listed = [
        ours.ExpectSampleKlDivergenceToBeLow(reference_uri=uri),
        ours.ExpectSampleMmdToBeLow(reference_uri=uri, gamma=0.5),
        ours.ExpectSampleMetricToBeAtMost(reference_uri=uri, metric="js", max_value=0.02),
    ]
    text = json.dumps(gx.ExpectationSuite("mine", listed).to_json_dict())
    expected = compare(SOURCE, SAMPLE, mmd_gamma=0.5).metrics  # Must leave the context current.
    suite = context.suites.add(gx.ExpectationSuite(**json.loads(text)))
    asset = context.data_sources.add_pandas("mine").add_dataframe_asset("frame")
    batches = asset.add_batch_definition_whole_dataframe("all")

    good = batches.get_batch({"dataframe": SAMPLE}).validate(suite)
    assert good.success
    found = {r.result["details"]["metric"]: r.result["observed_value"] for r in good.results}
    assert found == {name: expected[name].value for name in ("kl", "mmd", "js")}
    assert not batches.get_batch({"dataframe": SAMPLE.dropna()}).validate(suite).success
    (tmp_path / "reference.npz").write_bytes(b"damaged")
    assert not batches.get_batch({"dataframe": SAMPLE}).validate(suite).success


def test_a_users_expectation_gates_and_sees_every_row():
    last = int(SAMPLE.id.iloc[-1])
    failing = gxe.ExpectColumnValuesToNotBeInSet(column="id", value_set=[last], severity="warning")
    passing = [
        gxe.ExpectTableRowCountToEqual(value=800),
        gxe.ExpectTableColumnsToMatchOrderedList(column_list=list(SOURCE)),
        gxe.ExpectColumnValuesToBeBetween(column="y", min_value=0, row_condition=Column("x") > 2.2),
    ]
    assert compare(SOURCE, SAMPLE, suite=passing).passed
    [reason] = compare(SOURCE, SAMPLE, suite=[*passing, failing]).reasons
    assert "on 'id' failed: 1 of 800 rows" in reason


def test_only_the_needed_columns_are_loaded():
    pair = gxe.ExpectColumnPairValuesAToBeGreaterThanB(column_A="x", column_B="amount")
    table = MemoryTable(mixed_table())
    assert list(needed_frame([pair], table, Settings())) == ["x", "amount"]
    assert needed_frame([], table, Settings()).empty


def test_results_and_logs_hold_no_row_value(caplog, capfd):
    frame = pd.DataFrame({"name": ["Ada Lovelace"], "pay": [987654]})
    suite = [
        gxe.ExpectColumnValuesToBeInSet(column="name", value_set=["x"], result_format="COMPLETE"),
        gxe.ExpectColumnDistinctValuesToEqualSet(column="name", value_set=["x"]),
        gxe.ExpectColumnMaxToBeBetween(column="pay", max_value=1),
        gxe.ExpectColumnMeanToBeBetween(column="name", max_value=1),
    ]
    with caplog.at_level(logging.DEBUG):
        result = run_checkpoint(suite, frame)
    assert not any(found["success"] for found in result.results)
    assert result.results[-1]["exception_info"]["raised_exception"]
    kept = json.dumps(result.to_json_dict()) + caplog.text + "".join(capfd.readouterr())
    assert "Lovelace" not in kept
    assert "987654" not in kept


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"expectations": []}', "no expectations"),
        ('[{"type": "expect_column_to_exits", "kwargs": {}}]', "mean 'expect_column_to_exist'"),
        ('[{"type": "expect_column_to_exist", "kwargs": {}}]', "is not valid"),
        ("expectations:", "not a GX suite"),
        (None, "no suite at"),
    ],
)
def test_a_bad_suite_is_a_clear_error(tmp_path, text, message):
    if text:
        (tmp_path / "suite.json").write_text(text)
    with pytest.raises(SettingsError, match=message):
        compare(SOURCE, SAMPLE, suite=tmp_path / "suite.json")


def test_a_suite_is_found_under_airflow_home(tmp_path, monkeypatch):
    entry = {"type": "expect_column_values_to_not_be_null", "kwargs": {"column": "absent"}}
    (tmp_path / "mine.json").write_text(json.dumps({"expectations": [entry]}))
    monkeypatch.setenv("AIRFLOW_HOME", str(tmp_path))
    assert "no column 'absent'" in compare(SOURCE, SAMPLE, suite="mine.json").reasons[0]
