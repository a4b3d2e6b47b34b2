import json
import struct
import uuid
import zlib

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.manifest import (
    DataFile,
    DataFileContent,
    FileFormat,
    ManifestContent,
    ManifestWriterV2,
)
from pyiceberg.table.snapshots import Operation, Summary
from pyiceberg.table.update import AddSnapshotUpdate
from pyiceberg.typedef import Record
from pyroaring import BitMap

from pcaqs_airflow.errors import DestinationError, SourceError
from pcaqs_airflow.io.sink import ExistingOutput
from tests.io.support import sink, write


def test_delta_deletes_and_versions(bench, tmp_path):
    write_deltalake(tmp_path, pa.table({"x": [1, 2, 3], "p": ["01", "01", "02"]}), partition_by="p")
    DeltaTable(tmp_path).delete("x = 2")
    uri = f"delta://{tmp_path}"
    assert bench.read(uri).sort_by("x").to_pydict() == {"x": [1, 3], "p": ["01", "02"]}
    assert len(bench.read(f"{uri}?version=0")) == 3
    assert bench.snapshot(uri).snapshot.version == "Delta version 1"
    for wrong in (f"{uri}?version=9", f"{uri}/missing"):
        with pytest.raises(SourceError):
            bench.snapshot(wrong)


def test_delta_deletion_vectors_are_honoured(bench, tmp_path):

    configuration = {"delta.enableDeletionVectors": "true"}
    write_deltalake(tmp_path, pa.table({"x": range(5)}), configuration=configuration)
    log = tmp_path / "_delta_log"
    actions = map(json.loads, (log / f"{0:020}.json").read_text().splitlines())
    (add,) = (action["add"] for action in actions if "add" in action)
    # The format is in the Delta protocol, under "Deletion Vector Format".
    bitmap = struct.pack("<iqi", 1681511377, 1, 0) + BitMap([1, 3]).serialize()
    file = tmp_path / f"deletion_vector_{uuid.uuid4()}.bin"
    file.write_bytes(
        b"\1" + struct.pack(">i", len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap))
    )
    vector = {"storageType": "p", "pathOrInlineDv": file.as_uri(), "offset": 1}
    vector |= {"sizeInBytes": len(bitmap), "cardinality": 2}
    commit = [
        {"remove": {"path": add["path"], "dataChange": True}},
        {"add": {**add, "deletionVector": vector}},
    ]
    (log / f"{1:020}.json").write_text("\n".join(map(json.dumps, commit)))
    assert bench.read(f"delta://{tmp_path}")["x"].to_pylist() == [0, 2, 4]
    assert bench.read(f"delta://{tmp_path}", where="x >= 2")["x"].to_pylist() == [2, 4]


def test_delta_keeps_the_users_settings_and_notices_other_writers(bench, tmp_path):
    schema = pa.schema(
        [pa.field("x", pa.int64(), metadata={"comment": "Metres"}), ("p", pa.string())]
    )
    settings = {"description": "Mine", "configuration": {"delta.checkpointInterval": "7"}}
    write_deltalake(tmp_path, pa.table([[1], ["a"]], schema), partition_by="p", **settings)
    uri = f"delta://{tmp_path}"
    assert sink(uri).existing_output() == ExistingOutput(None)
    sample = bench.publish(uri, {"x": [2, 3], "p": ["a", "b"], "new": [0.5, 1]})
    table = DeltaTable(tmp_path)
    metadata = table.metadata()
    assert (table.version(), metadata.description, metadata.partition_columns) == (1, "Mine", ["p"])
    assert metadata.configuration == settings["configuration"]
    assert table.schema().fields[0].metadata == {"comment": "Metres"}

    table.optimize.z_order(["x"])
    table.vacuum(0, dry_run=False, enforce_retention_duration=False)
    table.alter.set_table_description("Still mine")
    table.alter.set_table_properties({"delta.checkpointInterval": "8"})
    table.alter.set_column_metadata("new", {"comment": "New"})
    assert table.version() >= 6
    assert sink(uri).existing_output() == ExistingOutput(sample.marker)
    table.update({"x": "4"}, predicate="x = 2")
    assert sink(uri).existing_output() == ExistingOutput(None)


def test_a_folder_of_other_files_is_foreign_to_delta(tmp_path):
    write(tmp_path / "a.parquet", {"x": [1]})
    assert sink(f"delta://{tmp_path}").existing_output() == ExistingOutput(None)
    with pytest.raises(DestinationError, match="cannot hold column 't'"):
        sink(f"delta://{tmp_path}").check(pa.schema({"t": pa.time32("s")}))


def test_iceberg_deletes_renames_and_snapshots(bench, iceberg):
    uri, catalog = iceberg
    data = pa.table({"x": [1, 2, 3]})
    table = catalog.create_table("db.t", data.schema)
    table.append(data)
    first = table.current_snapshot().snapshot_id
    table.delete("x = 2")
    table.update_schema().rename_column("x", "y").commit()
    assert bench.read(uri("t")).to_pydict() == {"y": [1, 3]}
    assert bench.read(f"{uri('t')}&snapshot={first}").to_pydict() == {"x": [1, 2, 3]}
    for wrong in (f"{uri('t')}&snapshot=1", uri("missing"), "iceberg://unknown/db.t"):
        with pytest.raises(SourceError):
            bench.snapshot(wrong)
    for folder in (table.location(), f"{table.location()}/data"):
        with pytest.raises(SourceError, match="an Iceberg table"):
            bench.snapshot(folder)


def add_delete_file(table, content, path, monkeypatch):
    """PyIceberg writes no delete files itself, so this goes through its append."""
    file = DataFile.from_args(
        content=content,
        file_path=path.as_uri(),
        file_format=FileFormat.PARQUET,
        partition=Record(),
        record_count=1,
        file_size_in_bytes=path.stat().st_size,
    )
    file.spec_id = 0
    with monkeypatch.context() as patch, table.transaction() as transaction:
        patch.setattr(ManifestWriterV2, "content", lambda _: ManifestContent.DELETES)
        with transaction.update_snapshot().fast_append() as append:
            append.append_data_file(file)


def test_iceberg_delete_files_are_honoured_or_refused_by_name(
    bench, iceberg, tmp_path, monkeypatch
):
    uri, catalog = iceberg
    bench.publish(uri("t"), {"x": [1, 2, 3]})
    table = catalog.load_table("db.t")
    (task,) = table.scan().plan_files()
    positions = write(tmp_path / "p.parquet", {"file_path": [task.file.file_path], "pos": [1]})
    add_delete_file(table, DataFileContent.POSITION_DELETES, positions, monkeypatch)
    assert bench.read(uri("t"))["x"].to_pylist() == [1, 3]
    values = write(tmp_path / "e.parquet", {"x": [3]})
    add_delete_file(table, DataFileContent.EQUALITY_DELETES, values, monkeypatch)
    with pytest.raises(SourceError, match="equality deletes"):
        bench.snapshot(uri("t"))


def test_iceberg_keeps_the_users_settings_and_notices_other_writers(bench, iceberg):
    uri, catalog = iceberg
    schema = pa.schema(
        [pa.field("x", pa.int32(), metadata={"doc": "Metres"}), pa.field("k", pa.string(), False)]
    )
    table = catalog.create_table("db.t", schema, properties={"comment": "Mine"})
    table.update_spec().add_identity("k").commit()
    data = {"k": ["a", "a"], "x": [2**40, 1], "u": pa.array([b"0" * 16, None], pa.uuid())}
    sample = bench.publish(uri("t"), data)
    table.refresh()
    assert bench.read(uri("t")).to_pydict() == pa.table(data).to_pydict()
    assert table.properties["comment"] == "Mine"
    assert "commit.retry.num-retries" not in table.properties
    assert table.schema().find_field("x").doc == "Metres"

    # PyIceberg cannot compact, so this commits what Spark would: the same rows, as a "replace".
    last = table.current_snapshot()
    ids = {"snapshot_id": 7, "parent_snapshot_id": last.snapshot_id}
    changes = {"sequence_number": last.sequence_number + 1, "summary": Summary(Operation.REPLACE)}
    compaction = AddSnapshotUpdate(snapshot=last.model_copy(update=ids | changes))
    catalog.commit_table(table, (), (compaction,))
    table.refresh().manage_snapshots().set_current_snapshot(7).commit()
    assert sink(uri("t")).existing_output() == ExistingOutput(sample.marker)
    table.delete("x = 1")
    assert sink(uri("t")).existing_output() == ExistingOutput(None)


@pytest.mark.parametrize(
    ("kept", "changed"), [("a/b =%20é", ""), ("a", "__HIVE_DEFAULT_PARTITION__"), ("a", b"a")]
)
def test_delta_refuses_a_partition_value_that_it_would_change(bench, tmp_path, kept, changed):
    write_deltalake(tmp_path, pa.table({"x": [0], "p": ["a"]}), partition_by="p")
    uri = f"delta://{tmp_path}"
    bench.publish(uri, {"x": [1], "p": [kept]})
    with pytest.raises(DestinationError, match="partitioned by 'p'"):
        bench.publish(uri, {"x": [2], "p": [changed]})
    assert bench.read(uri).to_pydict() == {"x": [1], "p": [kept]}


def test_delta_column_mapping_and_constraints(bench, tmp_path):
    mapped, checked = tmp_path / "mapped", tmp_path / "checked"
    mapping = {"delta.columnMapping.mode": "name"}
    write_deltalake(mapped, pa.table({"a b": [1], "gone": [1]}), configuration=mapping)
    bench.publish(f"delta://{mapped}", {"new": [2], "a b": [3]}, overwrite=True)
    assert bench.read(f"delta://{mapped}").to_pydict() == {"new": [2], "a b": [3]}

    write_deltalake(checked, pa.table({"x": [1]}))
    DeltaTable(checked).alter.add_constraint({"positive": "x > 0"})
    for data in ({"x": [-1]}, {"y": [1]}):
        with pytest.raises(DestinationError):
            bench.publish(f"delta://{checked}", data)
    assert bench.read(f"delta://{checked}").to_pydict() == {"x": [1]}


def test_iceberg_filters_an_old_snapshot_by_its_own_columns(bench, iceberg):
    uri, catalog = iceberg
    bench.publish(uri("t"), {"a": [1], "b": [100]})
    table = catalog.load_table("db.t")
    old = f"{uri('t')}&snapshot={table.current_snapshot().snapshot_id}"
    for name, new_name in [("a", "c"), ("b", "a")]:
        table.update_schema().rename_column(name, new_name).commit()
        assert bench.read(old, where="a = 1").to_pydict() == {"a": [1], "b": [100]}


@pytest.mark.parametrize("values", [[0.0, -0.0], [1.0, float("nan")]])
def test_iceberg_refuses_partition_values_that_it_would_confuse(bench, iceberg, values):
    uri, catalog = iceberg
    catalog.create_table("db.t", pa.schema({"p": pa.float64()})).update_spec().add_identity(
        "p"
    ).commit()
    bench.publish(uri("t"), {"p": [0.0, None]})
    with pytest.raises(DestinationError, match="partitioned by 'p'"):
        bench.publish(uri("t"), {"p": values})


def test_an_iceberg_commit_that_is_sent_twice_keeps_its_files(bench, iceberg, monkeypatch):
    """A client or proxy repeats a request whose answer was lost, and the repeat is refused."""
    uri, _ = iceberg
    bench.publish(uri("t"), {"x": [1]})
    commit = SqlCatalog.commit_table
    monkeypatch.setattr(SqlCatalog, "commit_table", lambda *args: commit(*args) and commit(*args))
    sample = bench.stage({"x": [2]})
    sink(uri("t")).publish(sample, lambda occupant: occupant.marker != sample.marker)
    assert bench.read(uri("t")).to_pydict() == {"x": [2]}
