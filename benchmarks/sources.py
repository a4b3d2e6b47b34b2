"""What reading each system costs, beyond its library's own read and the same run on Parquet.

    python -m benchmarks.sources --rows 5000000 [--only duckdb postgres]

The ratio is `run / (bare read + run on Parquet)`, in whole processes. Peak memory is given at
the full size and at half of it: equal figures mean that it is flat.
"""

from __future__ import annotations

import argparse
import json
import sqlite3
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from benchmarks.process import PCAQS, Cost, measure

TARGET_RATIO = 1.25
_PART_ROWS = 250_000

# Each reads the table at `place` into Arrow, batch by batch, and keeps nothing.
_DRAIN_DUCKDB = "for _ in {}.to_arrow_reader(): pass"
_DRAIN_CURSOR = """
import pyarrow
cursor.execute('SELECT * FROM t')
while rows := cursor.fetchmany(8192): [pyarrow.array(column) for column in zip(*rows)]
"""
_BARE_READS = {
    "csv": "import duckdb\n" + _DRAIN_DUCKDB.format("duckdb.read_csv(place)"),
    "jsonl": "import duckdb\n" + _DRAIN_DUCKDB.format("duckdb.read_json(place)"),
    "duckdb": "import duckdb\ndatabase = duckdb.connect(place, True)\n"
    + _DRAIN_DUCKDB.format("database.table('t')"),
    "postgres": """
from adbc_driver_postgresql import dbapi
with dbapi.connect(place) as connection, connection.cursor() as cursor:
    for _ in cursor.execute('SELECT * FROM t').fetch_record_batch(): pass
""",
    "delta": """
import deltalake, pyarrow
for _ in pyarrow.RecordBatchReader.from_stream(deltalake.DeltaTable(place).scan()): pass
""",
    "iceberg": """
from pyiceberg.catalog import load_catalog
for _ in load_catalog('c', uri=place).load_table('db.t').scan().to_arrow_batch_reader(): pass
""",
    "sqlite": """
from airflow.sdk import BaseHook
cursor = BaseHook.get_hook('bench').get_conn().cursor()
"""
    + _DRAIN_CURSOR,
    "mariadb": """
from airflow.sdk import BaseHook
from MySQLdb.cursors import SSCursor
connection = BaseHook.get_hook('bench').get_conn()
cursor = connection.cursor(SSCursor)
"""
    + _DRAIN_CURSOR,
}


@dataclass(frozen=True)
class Loaded:
    """A copy of the table: its URI for the product, and its place for the library."""

    uri: str
    place: str = ""
    connection: str = ""


def run_product(table: Loaded, folder: Path) -> Cost:
    with tempfile.TemporaryDirectory(dir=folder) as work:
        options = ["--rate", "0.05", "--key", "id", "--workdir", f"{work}/runs"]
        command = [PCAQS, "run", table.uri, f"{work}/sample.parquet", *options]
        return measure(command, AIRFLOW_HOME=str(folder), AIRFLOW_CONN_BENCH=table.connection)


def run_bare(system: str, table: Loaded, folder: Path) -> Cost:
    code = f"import sys\nplace = sys.argv[1]\n{_BARE_READS[system]}"
    return measure(
        [sys.executable, "-c", code, table.place],
        AIRFLOW_HOME=str(folder),
        AIRFLOW_CONN_BENCH=table.connection,
    )


def parts(rows: int) -> Iterator[Any]:
    from benchmarks.synthetic import synthetic_table

    for part, start in enumerate(range(0, rows, _PART_ROWS)):
        yield synthetic_table(_PART_ROWS, part).slice(0, rows - start)


def load_parquet(rows: int, folder: Path, server: Any) -> Loaded:
    import pyarrow.parquet as pq

    from benchmarks.synthetic import ROWS_PER_GROUP

    for index, part in enumerate(parts(rows)):
        pq.write_table(part, folder / f"{index:04}.parquet", row_group_size=ROWS_PER_GROUP)
    return Loaded(str(folder))


def load_duckdb(rows: int, folder: Path, server: Any) -> Loaded:
    import duckdb

    with duckdb.connect(folder / "t.db") as database:
        for index, part in enumerate(parts(rows)):
            relation = database.from_arrow(part)
            (relation.insert_into if index else relation.create)("t")
    return Loaded(f"duckdb://{folder}/t.db?table=t", f"{folder}/t.db")


def load_text(name: str, rows: int, folder: Path, server: Any) -> Loaded:
    import duckdb

    with duckdb.connect(load_duckdb(rows, folder, None).place) as database:
        database.execute("COPY t TO ?", [f"{folder}/{name}"])
    return Loaded(f"{folder}/{name}", f"{folder}/{name}")


def load_postgres(rows: int, folder: Path, server: Any) -> Loaded:
    with closing(server.connect()) as connection, connection.cursor() as cursor:
        for part in parts(rows):
            cursor.adbc_ingest("t", part, mode="create_append")
    server.run("VACUUM FREEZE t")
    return Loaded(f"{server.uri}?table=t", server.uri)


def load_delta(rows: int, folder: Path, server: Any) -> Loaded:
    from deltalake import write_deltalake

    for part in parts(rows):
        write_deltalake(folder, part, mode="append")
    return Loaded(f"delta://{folder}", str(folder))


def load_iceberg(rows: int, folder: Path, server: Any) -> Loaded:
    from pyiceberg.catalog import load_catalog

    place = f"sqlite:///{folder}/catalog.db"
    catalog = load_catalog("c", uri=place, warehouse=folder.as_uri())
    catalog.create_namespace("db")
    for part in parts(rows):
        catalog.create_table_if_not_exists("db.t", part.schema).append(part)
    return Loaded(f"iceberg://c/db.t?uri={place}", place)


def insert_rows(rows: int, connection: Any, placeholder: str) -> None:
    with closing(connection):
        cursor = connection.cursor()
        for part in parts(rows):
            types = {"float": "FLOAT", "int64": "BIGINT", "int8": "TINYINT"}
            columns = ", ".join(f"{field.name} {types[str(field.type)]}" for field in part.schema)
            cursor.execute(f"CREATE TABLE IF NOT EXISTS t ({columns})")
            values = zip(*(column.to_numpy().tolist() for column in part.columns), strict=True)
            marks = ", ".join([placeholder] * part.num_columns)
            cursor.executemany(f"INSERT INTO t VALUES ({marks})", list(values))
        connection.commit()


def load_sqlite(rows: int, folder: Path, server: Any) -> Loaded:
    insert_rows(rows, sqlite3.connect(folder / "t.db"), "?")
    connection = json.dumps({"conn_type": "sqlite", "host": f"{folder}/t.db"})
    return Loaded("sql://bench?table=t", connection=connection)


def load_mariadb(rows: int, folder: Path, server: Any) -> Loaded:
    insert_rows(rows, server.connect(), "%s")
    return Loaded("sql://bench?table=t", connection=server.uri)


_LOADERS: dict[str, Callable[[int, Path, Any], Loaded]] = {
    "parquet": load_parquet,
    "csv": partial(load_text, "t.csv"),
    "jsonl": partial(load_text, "t.jsonl"),
    "duckdb": load_duckdb,
    "postgres": load_postgres,
    "delta": load_delta,
    "iceberg": load_iceberg,
    "sqlite": load_sqlite,
    "mariadb": load_mariadb,
}


def costs(system: str, rows: int, with_bare: bool) -> tuple[Cost, Cost | None]:
    """Load a copy of the table, and measure a run on it and the library's bare read."""
    from tests import servers

    running = {"postgres": servers.running_postgres, "mariadb": servers.running_mariadb}
    with ExitStack() as stack:
        home, folder = (Path(stack.enter_context(tempfile.TemporaryDirectory())) for _ in range(2))
        server = (
            stack.enter_context(running[system]()).create_another() if system in running else None
        )
        # A child inherits its parent's peak memory, so this process never holds the table.
        with ProcessPoolExecutor(1, get_context("spawn")) as loader:
            table = loader.submit(_LOADERS[system], rows, folder, server).result()
        return run_product(table, home), run_bare(system, table, home) if with_bare else None


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--only", nargs="+", choices=list(_BARE_READS), default=list(_BARE_READS))
    arguments = parser.parse_args()

    costs("parquet", min(arguments.rows, 50_000), False)  # Compiles the kernels.
    print(f"{arguments.rows:,} rows of 32 columns. The target ratio is {TARGET_RATIO}.\n")
    print("| Source | Bare read, s | Run, s | Ratio | Ratio of CPU time | Peak MB | At half size |")
    print("|---|---|---|---|---|---|---|")
    base = None
    for system in ("parquet", *arguments.only):
        run, bare = costs(system, arguments.rows, with_bare=base is not None)
        half, _ = costs(system, arguments.rows // 2, with_bare=False)
        base, bare = base or run, bare or Cost(0, 0, 0)
        ratio = run.seconds / (bare.seconds + base.seconds)
        cpu_ratio = run.cpu_seconds / (bare.cpu_seconds + base.cpu_seconds)
        print(
            f"| {system} | {bare.seconds:.1f} | {run.seconds:.1f} | {ratio:.2f} | {cpu_ratio:.2f} "
            f"| {run.peak_mb:,.0f} | {half.peak_mb:,.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
