"""Tables in Snowflake, BigQuery and Databricks, as destinations."""

from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest

from pcaqs_airflow.errors import DestinationError, SettingsError
from pcaqs_airflow.io.driver_errors import TransientError
from pcaqs_airflow.io.sql.loaders import LOADERS
from tests.io.support import always, sink, source
from tests.warehouses.engines import on

in_warehouses = on("snowflake", "bigquery", "spark")


@in_warehouses
def test_values_survive_and_columns_may_change(bench, engine):
    data = {
        "n": pa.array([2**53 + 1, None]),
        "small": pa.array([255, 0], pa.uint8()),
        "real": [0.1 + 0.2, float("inf")],
        "money": [Decimal("12345678901234567890.123456"), Decimal("-0.000001")],
        "kind": pa.array(["it's \\ 10% ${x}", None]).dictionary_encode(),
        "bytes": [b"\x00\xff", b""],
        "day": [date(1900, 1, 1), date(9999, 12, 31)],
        "naive": [datetime(2030, 1, 1, 1, 2, 3, 4), None],
        "zoned": [datetime(2030, 1, 1, tzinfo=UTC), None],
    }
    uri = engine.table("t")
    first = bench.publish(uri, {"gone": ["old"], "n": [1]})
    assert sink(uri).existing_output().marker == first.marker
    second = bench.publish(uri, data)
    rows = bench.read(uri).sort_by([("small", "descending")])
    found, expected = rows.to_pydict(), {"gone": [None, None], **pa.table(data).to_pydict()}
    if engine.dialect == "snowflake":  # Its emulator sends a null timestamp as the year 1970.
        nulls = bench.read(uri, where='"naive" IS NULL AND "zoned" IS NULL')
        assert nulls["small"].to_pylist() == [0]
        found["naive"][1] = found["zoned"][1] = None
    assert found == expected
    assert sink(uri).existing_output().marker == second.marker


@in_warehouses
def test_a_failed_publication_leaves_the_old_sample_as_ours(bench, engine, monkeypatch):
    uri = engine.table("t")
    old, new = bench.publish(uri, {"x": [1, 2]}), bench.stage({"x": [3], "y": [4]})
    loader = LOADERS[engine.dialect]
    overwrite = loader.overwrite

    def fail_half_way(self, table, columns, query):
        overwrite(self, table, columns, f"{query} WHERE nowhere = 1")

    with monkeypatch.context() as patch, pytest.raises((DestinationError, TransientError)):
        patch.setattr(loader, "overwrite", fail_half_way)
        sink(uri).publish(new, always)
    assert sorted(bench.read(uri)["x"].to_pylist()) == [1, 2]
    assert sink(uri).existing_output().marker == old.marker
    assert sink(uri).publish(new, always).replaced == {old.marker}
    assert bench.read(uri).to_pydict() == {"x": [3], "y": [4]}
    assert not sink(uri).publish(new, always).written


@in_warehouses
def test_what_is_not_ours_is_seen_and_kept(bench, engine):
    uri = engine.table("t")
    engine.run("CREATE TABLE @t (x BIGINT, note TEXT)")
    assert sink(uri).existing_output() is None
    bench.publish(uri, {"x": [1, 2]})
    engine.insert("t", (3, "mine"))
    assert sink(uri).existing_output().marker is None
    sink(uri).publish(bench.stage({"x": [9]}), lambda existing: False)
    assert len(bench.read(uri)) == 3
    with pytest.raises(DestinationError, match="Alter it"):
        sink(uri).check(pa.schema({"x": pa.float64()}))
    with pytest.raises(DestinationError, match="cannot hold column 'many'"):
        sink(uri).check(pa.schema({"many": pa.list_(pa.int8())}))
    with pytest.raises(DestinationError, match="would change"):
        bench.publish(uri, {"x": [Decimal("0.5")]})
    assert source(engine.uri, query=engine.sql('SELECT * FROM @"t"')).covers(sink(uri).place)
    assert not source(engine.table("t2")).covers(sink(uri).place)


@on("snowflake", "bigquery")  # Spark's Parquet tables take no UPDATE.
def test_values_put_in_a_column_that_the_sample_lacks_are_not_ours(bench, engine):
    uri = engine.table("t")
    engine.run("CREATE TABLE @t (x BIGINT, note TEXT)")
    sample = bench.publish(uri, {"x": [1, 2]})
    assert sink(uri).existing_output().marker == sample.marker
    engine.run("UPDATE @t SET note = 'checked' WHERE x = 1")
    assert sink(uri).existing_output().marker is None


@on("sqlite")
def test_another_warehouse_needs_load_sql(engine):
    with pytest.raises(SettingsError, match="give load_sql"):
        sink(engine.table("t")).check(pa.schema({"x": pa.int8()}))
