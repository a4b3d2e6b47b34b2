from datetime import UTC, date, datetime

import pandas as pd
import pytest

from pcaqs_airflow import load_settings
from pcaqs_airflow.config import Settings
from pcaqs_airflow.errors import SettingsError
from pcaqs_airflow.redaction import redact


def test_templated_text_means_what_the_python_values_do():
    values = {
        "rate": 0.05,
        "seed": 7,
        "overwrite": False,
        "stratify_by": ["a,b", "c"],
        "class_rates": {"fraud": 1},
        "as_of": datetime(2030, 1, 2, tzinfo=UTC),
        "components": 0.9,
        "rows": None,
    }
    assert Settings.parse({name: str(value) for name, value in values.items()}) == Settings.parse(
        values
    )


def test_public_options_parse_back_and_hold_no_secret():
    options = {"rate": 0.1, "key": "id", "as_of": date(2030, 1, 2), "limits": "js=0.1"}
    assert Settings.parse(Settings.parse(options).public()) == Settings.parse(options)
    private = Settings.parse(
        {"source": "postgresql://u:hunter2@h/db", "read_options": {"token": "hunter2"}}
    )
    assert "hunter2" not in f"{private.public()} {private!r}"


@pytest.mark.parametrize(
    "text",
    [
        "postgresql://me:hunter2@host/db",
        "postgresql://me:a@b/#?hunter2@host/db?table=t",
        "postgresql://host/db?password=hunter2&table=t",
        "host=h password='x hunter2' dbname=d",
        "iceberg://c/t?adls.account-key=hunter2",
        "iceberg://c/t?header.Authorization=Bearer hunter2&uri=x",
        "iceberg://c/t?adls.connection-string=AccountName=a;AccountKey=hunter2",
        "iceberg://c/t?s3.secret-access-key=hunter2",
    ],
)
def test_redaction(text):
    assert "hunter2" not in redact(text)


@pytest.mark.parametrize(
    "text", ["s3://conn@bucket/a:b@c", "s3://conn@lake/token=abc/signal=1/x.parquet", "key=id"]
)
def test_redaction_leaves_ordinary_paths(text):
    assert redact(text) == text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rate": 0}, "above 0"),
        ({"rate": "nan"}, "above 0"),
        ({"rate": True}, "above 0"),
        ({"rows": 1.5}, "whole number"),
        ({"selection": "best"}, "balanced, random"),
        ({"stratifyby": "a"}, "Did you mean 'stratify_by'"),
        ({"min_per_class": 1}, "need stratify_by"),
        ({"allocation": "ceil"}, "selection='random'"),
        ({"exclude": "a", "key": "a"}, "is excluded"),
        ({"as_of": "01/02/2030"}, "ISO date"),
    ],
)
def test_bad_options_name_the_remedy(options, message):
    with pytest.raises(SettingsError, match=message):
        Settings.parse(options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_as_people_write_it(tmp_path, encoding):
    text = (
        "# Nightly\r\nRate: 5e-2\r\n\r\nstratify-by: [no]\r\nclass_rates: {010: 1, yes: 0.5}\r\n"
        "overwrite: Yes\r\nrows:\r\nparams: {day: 2030-01-02}\r\n"
    )
    (tmp_path / "job.yaml").write_bytes(text.encode(encoding))
    assert Settings.parse(load_settings(tmp_path / "job.yaml")) == Settings(
        rate=0.05,
        stratify_by=("no",),
        class_rates={"010": 1, "yes": 0.5},
        overwrite=True,
        params={"day": date(2030, 1, 2)},
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [("rate: 1\nrate: 2", "twice"), ("rate: [1\nrows: 2", "line 2"), ("rate=1", "option: value")],
)
def test_bad_yaml(tmp_path, text, message):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(SettingsError, match=message):
        load_settings(tmp_path / "job.yaml")


def test_a_set_of_names_has_one_order_in_every_process():
    assert Settings.parse({"exclude": set("hgfedcba")}).exclude == tuple("abcdefgh")
    assert Settings.parse({"params": {"a": set("hgfedcba")}}).params == {"a": list("abcdefgh")}


@pytest.mark.parametrize("code", ["NO", "0123", "12:30", "0x1F"])
def test_yaml_never_changes_a_parameter(tmp_path, code):
    (tmp_path / "job.yaml").write_text(f"params:\n  codes: [SE, {code}]")
    with pytest.raises(SettingsError, match=r"line 2 .* quotes"):
        load_settings(tmp_path / "job.yaml")
    (tmp_path / "job.yaml").write_text(f"params: {{codes: ['{code}', 0, 0.5, 10, true]}}")
    assert load_settings(tmp_path / "job.yaml")["params"] == {"codes": [code, 0, 0.5, 10, True]}


def test_a_table_given_as_a_location_is_not_shown():
    with pytest.raises(SettingsError, match=r"^source is not valid: it must be a path"):
        Settings.parse({"source": pd.DataFrame({"email": ["ann@example.com"]})})
