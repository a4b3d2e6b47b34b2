import re
import subprocess
import sys

import pytest

from pcaqs_airflow.errors import MissingExtraError, SettingsError
from pcaqs_airflow.io.registry import parse_address
from pcaqs_airflow.io.sql import statements as sql
from pcaqs_airflow.redaction import redact
from tests.io.support import sink, source


@pytest.mark.parametrize(
    ("uri", "login", "path"),
    [
        ("postgresql://ann:p@ss/w?rd@host:5432/db?table=t", ("ann", "p@ss/w?rd"), "host:5432/db"),
        ("postgresql+psycopg2://ann:p%40ss@host/db?table=t", ("ann", "p@ss"), "host/db"),
        ("postgres://ann@azure:p@ss@host/db?table=t", ("ann@azure", "p@ss"), "host/db"),
        ("postgres://host:5432/db?table=t&password=p@ss", None, "host:5432/db"),
        ("postgresql://warehouse@?table=t", None, "warehouse@"),
    ],
)
def test_passwords_are_found_and_never_shown(uri, login, path):
    address = parse_address(uri)
    assert (address.login, address.path, address.options["table"]) == (login, path, "t")
    for shown in (str(address), repr(address), redact(uri)):
        assert not re.search("ss/|@ss|%40ss", shown)


def test_a_connection_id_is_not_taken_for_a_password():
    uri = "sql://warehouse?file=s3://lake@bucket/sample.parquet"
    assert str(parse_address(uri)) == redact(uri) == uri


def test_only_real_placeholders_are_bound():
    text = """a::int = :a AND ':b' = ":c" AND x[1:n] = $t$ :d $t$ AND y IN :e /* :f */ -- :g"""
    (bound,) = sql.bind([text], {"a": "'", "e": [-1, None]}, "postgres", sql.literal)
    assert bound == text.replace("= :a", "= ''''").replace("IN :e", "IN ((-1), NULL)")


@pytest.mark.parametrize(
    ("open_table", "uri", "options", "message"),
    [
        (sink, "sample.csv", {}, "neither a file ending in .parquet nor a table"),
        (sink, "sample.parquet", {"load_sql": "SELECT 1"}, r"sql://connection_id\?file="),
        (sink, "sql://wh", {"load_sql": "SELECT 1"}, r"needs \?file="),
        (sink, "duckdb:///a.db", {}, "names no table"),
        (sink, "delta:///t?version=1", {}, "does not apply"),
        (source, "mysql://ann:secret@host/db", {}, "sql://connection_id"),
        (source, "duckdb:///a.db?table=t", {"query": "SELECT 1"}, "takes no query"),
        (source, "duckdb:///a.db?tabel=t", {}, "It takes: table"),
        (source, "delta:///t", {"read_options": {"a": 1}}, "does not apply"),
        (source, "delta+s3://key:secret@bucket/t", {}, "holds credentials"),
        (source, "iceberg://c/a.b?uri=postgresql%3A%2F%2Fu%3Asecret%40h", {}, "out of logs"),
        (source, "iceberg://catalog/table", {}, "namespace.table"),
    ],
)
def test_a_wrong_uri_says_what_to_write(open_table, uri, options, message):
    with pytest.raises(SettingsError, match=message) as raised:
        open_table(uri, **options)
    assert "secret" not in str(raised.value)


def test_a_missing_back_end_gives_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "deltalake", None)
    for part in ("reader", "connection"):
        monkeypatch.delitem(sys.modules, f"pcaqs_airflow.io.delta.{part}", raising=False)
    with pytest.raises(MissingExtraError, match=r"pcaqs-airflow\[delta\]"):
        source("delta:///t")


def test_no_back_end_is_imported_until_it_is_used():
    code = "import sys, pcaqs_airflow.io.registry; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"airflow", "duckdb", "deltalake", "pyiceberg", "adbc_driver_manager"} & set(loaded)
