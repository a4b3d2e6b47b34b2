import pickle
from datetime import UTC, date, datetime
from decimal import Decimal

import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pcaqs_airflow.errors import SettingsError, SourceError
from tests.io.support import at, rows_of, source, trips, write


def test_folder_is_read_in_path_order_without_its_bookkeeping_files(bench, tmp_path):
    write(tmp_path / "b.parquet", {"x": [2]})
    write(tmp_path / "a.parquet", {"x": [1]})
    write(tmp_path / "c_000000_0", {"x": [3]})
    write(tmp_path / "_temporary/0/d.parquet", {"x": [9]})
    for name in ("_SUCCESS", ".a.parquet.crc", "README.md", "_metadata"):
        (tmp_path / name).write_text("not data")
    table = bench.snapshot(tmp_path)
    assert rows_of(table)["x"].to_pylist() == [1, 2, 3]
    assert table.snapshot.version.startswith("3 files")
    assert not table.snapshot.extracted


def test_globs_and_literal_names_with_wildcards(bench, tmp_path):
    write(tmp_path / "t[1]/a*.parquet", {"x": [1]})
    write(tmp_path / "t[1]/ab.parquet", {"x": [2]})
    write(tmp_path / "t1/deep/c.parquet", {"x": [3]})
    for path, expected in {
        "t[1]": [1, 2],
        "t[1]/a*.parquet": [1],
        "t[1]/?b.parquet": [2],
        "t[0-9]": [3],
        "**/c.parquet": [3],
    }.items():
        assert bench.read(tmp_path / path)["x"].to_pylist() == expected


def test_hive_values_keep_their_meaning(bench, tmp_path):
    write(tmp_path / "zip=00123/n=7/day=2030-01-31/city=S%C3%A3o%2FP/a.parquet", {"x": [1]})
    null = "__HIVE_DEFAULT_PARTITION__"
    write(tmp_path / f"zip=90210/n={null}/day=2030-02-01/city=a+b/a.parquet", {"x": [2]})
    assert bench.read(tmp_path).to_pydict() == {
        "x": [1, 2],
        "zip": ["00123", "90210"],
        "n": [7, None],
        "day": [date(2030, 1, 31), date(2030, 2, 1)],
        "city": ["São/P", "a+b"],
    }
    assert bench.read(tmp_path, columns="n")["n"].to_pylist() == [7, None]


def test_harmless_drift_is_one_table(bench, tmp_path):
    write(
        tmp_path / "a.parquet",
        {
            "n": pa.array([1], pa.int32()),
            "f": [3],
            "s": pa.array(["a"]).dictionary_encode(),
            "empty": [None],
            "point": [{"x": 1}],
        },
    )
    write(
        tmp_path / "b.parquet",
        {
            "s": pa.array(["b"], pa.large_string()),
            "n": [2**40],
            "new": [True],
            "f": pa.array([0.5], pa.float32()),
            "empty": ["z"],
            "point": [{"x": 2, "y": 3}],
        },
    )
    assert bench.read(tmp_path).to_pydict() == {
        "n": [1, 2**40],
        "f": [3, 0.5],
        "s": ["a", "b"],
        "empty": [None, "z"],
        "point": [{"x": 1, "y": None}, {"x": 2, "y": 3}],
        "new": [None, True],
    }


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ([1], ["1"]),
        (pa.array([b"ab"], pa.binary(2)), ["ab"]),
        ([2**53 + 1], [0.5]),
        ([Decimal("0.1")], [0.5]),
        ([[Decimal("0.1")]], [[0.5]]),
        ([datetime(2030, 1, 1)], [datetime(2030, 1, 1, tzinfo=UTC)]),
        (pa.array([2**63], pa.uint64()), [-1]),
    ],
)
def test_disagreement_names_both_files_and_the_column(bench, tmp_path, one, other):
    write(tmp_path / "a.parquet", {"id": [1], "odd": one})
    write(tmp_path / "b.parquet", {"id": [2], "odd": other})
    with pytest.raises(SourceError, match=r"'odd'.*a\.parquet.*b\.parquet"):
        bench.snapshot(tmp_path)
    assert len(bench.read(tmp_path, exclude="odd")) == 2


def test_a_name_in_another_letter_case_is_not_a_new_column(bench, tmp_path):
    write(tmp_path / "a.parquet", {"id": [1], "amount": [1.5]})
    write(tmp_path / "b.parquet", {"id": [2], "Amount": [2.5]})
    with pytest.raises(SourceError, match=r"a\.parquet has a column 'amount'.*b\.parquet"):
        bench.snapshot(str(tmp_path))
    assert bench.read(str(tmp_path), exclude="Amount").column_names == ["id"]
    both = write(tmp_path / "c.parquet", {"t": [1], "T": [2]})
    assert bench.read(both, exclude="T").column_names == ["t"]


def test_bad_input_is_named(bench, tmp_path):
    with pytest.raises(SourceError, match="no data file"):
        bench.snapshot(tmp_path / "missing")
    path = write(tmp_path / "a.parquet", trips())
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(SourceError, match=r"a\.parquet is not a readable Parquet"):
        bench.snapshot(tmp_path)
    (tmp_path / "b.csv").write_text("x\n1\n")
    with pytest.raises(SourceError, match="mixes formats"):
        bench.snapshot(tmp_path)


def test_a_changed_file_fails_and_an_added_one_is_ignored(bench, tmp_path):
    write(tmp_path / "a.parquet", {"x": [1]})
    table = bench.snapshot(tmp_path)
    write(tmp_path / "b.parquet", {"x": [2]})
    assert len(rows_of(table)) == 1
    write(tmp_path / "a.parquet", {"x": [3]})
    with pytest.raises(SourceError, match="changed after the run took its snapshot"):
        rows_of(table)


@pytest.mark.parametrize("path", ["", "t", "t/day=1", "t/*/*.parquet", "t/day=1/a.parquet"])
def test_a_delta_folder_is_never_read_as_files(bench, tmp_path, path):
    write(tmp_path / "t/day=1/a.parquet", {"x": [1]})
    (tmp_path / "t/_delta_log").mkdir()
    (tmp_path / "t/_delta_log/00000000000000000000.json").write_text("{}")
    with pytest.raises(SourceError, match=f"delta://{tmp_path}/t"):
        bench.snapshot(tmp_path / path)


def test_covers_follows_globs_and_links(bench, tmp_path):
    elsewhere = write(tmp_path / "other/real.parquet", {"x": [1]})
    write(tmp_path / "more/m.parquet", {"x": [2]})
    data = tmp_path / "data"
    write(data / "part-1.parquet", {"x": [3]})
    (data / "link.parquet").symlink_to(elsewhere)
    (data / "linked").symlink_to(tmp_path / "more")
    (tmp_path / "alias").symlink_to(data)
    assert bench.read(data)["x"].to_pylist() == [1, 2, 3]
    for pattern, place, covered in [
        ("data", "data/sample.parquet", True),
        ("data", "data2/sample.parquet", False),
        ("data", "alias/sample.parquet", True),
        ("data", "other/real.parquet", True),
        ("data", "other/sample.parquet", False),
        ("data", "more/sample.parquet", True),
        ("data/*.parquet", "data/sample.parquet", True),
        ("data/part-*.parquet", "data/sample.parquet", False),
        ("data/*.parquet", "data/work", False),
        ("data/**/*.parquet", "data/work", True),
        ("data/*/m.parquet", "data/sample.parquet", False),
    ]:
        assert source(tmp_path / pattern).covers(at(tmp_path / place)) == covered, (pattern, place)


def test_metadata_loses_our_stamp_and_excluded_names(bench, tmp_path):
    frame = pd.DataFrame({"n": pd.array([1, None], "Int64"), "salary": [1.0, 2.0]})
    sample = bench.stage(pa.Table.from_pandas(frame))
    assert not bench.snapshot(sample.store.folder.path).schema.metadata
    frame.to_parquet(tmp_path / "a.parquet")
    rows = bench.read(tmp_path, exclude="salary")
    assert "salary" not in str(rows.schema.metadata)
    pd.testing.assert_frame_equal(rows.to_pandas(), frame[["n"]])


def test_chunks_allow_for_text_that_is_small_only_on_disk(bench, tmp_path):
    text = pa.DictionaryArray.from_arrays([0] * 5000, ["x" * 50_000])
    path = write(tmp_path / "a.parquet", {"text": text}, store_schema=False)
    assert path.stat().st_size < 50_000
    assert bench.snapshot(path).snapshot.chunk_rows * 50_000 < 64 * 2**20


def test_chunks_allow_for_text_that_begins_late(bench, tmp_path):
    text = [None] * 200 + [f"{row:05}" * 4000 for row in range(200)]
    assert (
        bench.snapshot(write(tmp_path / "a.parquet", {"t": text})).snapshot.chunk_rows * 10_000
        < 2**26
    )


def test_spark_timestamps_beyond_nanoseconds_are_intact(bench, tmp_path):
    times = [datetime(2030, 1, 1, 0, 0, 0, 1), datetime(9999, 12, 31), None]
    data = {"until": times, "all": [times] * 3}
    write(tmp_path / "a.parquet", data, use_deprecated_int96_timestamps=True, store_schema=False)
    assert bench.read(tmp_path).to_pydict() == data


def test_one_large_file_has_picklable_shards_and_one_footer(bench, tmp_path, monkeypatch):
    data = pa.table({"x": pa.array(range(600_000))})
    path = write(tmp_path / "a.parquet", data, row_group_size=5000)
    table = bench.snapshot(path)
    assert table.snapshot == bench.snapshot(path, workers=3).snapshot
    footers, read = [], pq.read_metadata
    monkeypatch.setattr(pq, "read_metadata", lambda file: footers.append(file) or read(file))
    shards = pickle.loads(pickle.dumps(table.shards()))
    assert pa.concat_tables(chunk.data for shard in shards for chunk in shard).equals(data)
    assert len(shards) > 3
    assert len(footers) == 1


def test_small_files_on_s3_take_one_request_each(bench, tmp_path, s3, monkeypatch):
    for index in range(40):
        write(tmp_path / f"n={index:02}/a.parquet", {"x": [index]})
    s3.fs.put(f"{tmp_path}/", f"{s3.bucket}/t/", recursive=True)
    table = bench.snapshot(f"{s3.url}/t/n=*/*.parquet")
    calls, call = [], table.root.fs._call_s3
    monkeypatch.setattr(table.root.fs, "_call_s3", lambda *a, **k: calls.append(a) or call(*a, **k))
    assert rows_of(table)["x"].to_pylist() == list(range(40))
    assert len(calls) == 40
    s3.fs.put(str(write(tmp_path / "new.parquet", {"x": [99]})), f"{s3.bucket}/t/n=07/a.parquet")
    with pytest.raises(SourceError, match="changed"):
        rows_of(table)


def test_where_keeps_types_and_may_use_an_excluded_column(bench, tmp_path):
    data = pa.table(
        {
            "big": [2**53 + 1, None, 3],
            "kind": pa.array(["a", "b", "a"]).dictionary_encode(),
            "at": pa.array([1, 2, 3], pa.timestamp("ns", "Asia/Tokyo")),
            "half": pa.array([1.0, 2.0, 3.0]).cast(pa.float16()),
            "owner": ["x'; --", "x'; --", "y"],
        }
    )
    write(tmp_path / "a.parquet", data)
    table = bench.snapshot(
        tmp_path, where="OWNER = :who", params={"who": "x'; --"}, exclude="owner"
    )
    assert rows_of(table).equals(data.drop_columns("owner").slice(0, 2))
    assert not table.snapshot.extracted


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": "fair > 1"}, "Did you mean 'fare'"),
        ({"where": "fare >"}, "not one SQL condition"),
        ({"where": "fare > :least"}, "params lacks"),
        ({"where": "fare > ':least'", "params": {"least": 1}}, "neither where nor query"),
        ({"params": {"least": 1}}, "needs where or query"),
        ({"query": "SELECT 1"}, "needs a database source"),
        ({"read_options": {"delim": ";"}}, "does not apply"),
    ],
)
def test_options_are_never_silently_ignored(bench, tmp_path, options, message):
    with pytest.raises(SettingsError, match=message):
        bench.snapshot(write(tmp_path / "a.parquet", trips()), **options)


def write_with_duckdb(path, select):
    with duckdb.connect() as connection:
        connection.execute(f"COPY (SELECT 1 AS id, {select}) TO ?", [str(path)])
    return path


@pytest.mark.parametrize(
    ("value", "kind"),
    [("INTERVAL 1 DAY", "INTERVAL"), ("[INTERVAL 1 DAY]", "INTERVAL"), ("1::VARIANT", "VARIANT")],
)
def test_a_type_that_arrow_reads_as_bytes_is_refused(bench, tmp_path, value, kind):
    write_with_duckdb(tmp_path / "a.parquet", f"{value} AS odd, {{'metadata': 'x'::BLOB}} AS fine")
    with pytest.raises(SourceError, match=rf"'odd'.*a\.parquet.*{kind}"):
        bench.snapshot(tmp_path)
    assert bench.read(tmp_path, exclude="odd").column_names == ["id", "fine"]


def test_an_enum_is_text(bench, tmp_path):
    path = write_with_duckdb(tmp_path / "a.parquet", "'red' AS tint, [{'tint': 'blue'}] AS parts")
    # As Avro's writers mark it: the footer's converted type goes from UTF8 to ENUM.
    path.write_bytes(path.read_bytes().replace(b"tint%\x00", b"tint%\x08"))
    assert pq.ParquetFile(path).schema.column(1).converted_type == "ENUM"
    rows = [{"id": 1, "tint": "red", "parts": [{"tint": "blue"}]}]
    assert bench.read(path).to_pylist() == rows
    assert bench.read(path, where="tint = 'red'").to_pylist() == rows


def test_where_keeps_views(bench, tmp_path):
    data = pa.table({"n": [1, 2], "s": pa.array(["a", "b"], pa.string_view())})
    assert bench.read(write(tmp_path / "a.parquet", data), where="s = 'b'").equals(data.slice(1))


def test_where_over_files_whose_categories_together_overflow_their_index(bench, tmp_path):
    kind = pa.dictionary(pa.int8(), pa.string())
    labels = [f"label {number}" for number in range(200)]
    for start in (0, 100):
        write(tmp_path / f"{start}.parquet", {"c": pa.array(labels[start : start + 100], kind)})
    assert bench.read(str(tmp_path), where="c <> 'label 0'")["c"].to_pylist() == labels[1:]


def test_a_damaged_page_is_refused(bench, tmp_path):
    options = {"write_page_checksum": True, "compression": "none", "write_statistics": False}
    path = write(tmp_path / "a.parquet", {"s": ["intact"]}, **options)
    path.write_bytes(path.read_bytes().replace(b"intact", b"broken"))
    with pytest.raises(SourceError, match="checksum"):
        bench.read(path)
