"""Where the harness publishes, and how a reader who has never heard of this product looks there."""

import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import s3fs
from deltalake import DeltaTable
from pyiceberg.catalog.sql import SqlCatalog

from pcaqs_airflow.config import STAGES
from pcaqs_airflow.io.delta.writer import _DeltaCommit
from pcaqs_airflow.io.duckdb import connection as duckdb_connection
from pcaqs_airflow.io.parquet.writer import ParquetSink
from pcaqs_airflow.io.postgres.connection import Session
from pcaqs_airflow.io.sink import Replacement
from tests.servers import running_postgres, running_s3


@dataclass(frozen=True)
class S3Connections:
    """Every connection id leads to one endpoint."""

    endpoint: str
    config: dict = field(default_factory=dict)

    def filesystem(self, scheme="s3", conn_id=None):
        return s3fs.S3FileSystem(
            key="testkey",
            secret="dummy-s3-secret",
            endpoint_url=self.endpoint,
            config_kwargs=self.config,
        )


@dataclass(frozen=True)
class Target:
    """Attributes:
    root: The folder of the source and the workdir.
    destination: The URI of a table, by name.
    read: A table's rows by name, or None if there is no such table.
    stages: Those in which runs are killed.
    commit: The owner and name of the function that commits. With a statement, only that call.
    prepare: Called in a child before the first run.
    options: What every job needs in order to publish here.
    is_atomic: Whether several partitions appear together.
    """

    root: str
    destination: Callable[[str], str]
    read: Callable[[str], pa.Table | None]
    commit: tuple = (ParquetSink, "replace")
    stages: tuple[str, ...] = ("publish",)
    connections: S3Connections | None = None
    prepare: Callable[[], object] = lambda: None
    options: dict = field(default_factory=dict)
    is_atomic: bool = True


def local(folder, stack):
    def read(name):
        with suppress(FileNotFoundError):
            return pq.read_table(pa.BufferReader((folder / f"out/{name}.parquet").read_bytes()))

    return Target(str(folder), lambda name: f"{folder}/out/{name}.parquet", read, stages=STAGES)


def parquet_folder(folder, stack):
    def read(name):
        if list(folder.glob(f"out/{name}/*/*.parquet")):
            return ds.dataset(folder / "out" / name, partitioning="hive").to_table()
        return None

    layout = {"options": {"partition_by": "day"}, "is_atomic": False}
    return Target(str(folder), lambda name: f"{folder}/out/{name}", read, **layout)


def s3(folder, stack):
    connections = S3Connections(stack.enter_context(running_s3()))

    def read(name):
        store = connections.filesystem()
        store.invalidate_cache()
        with suppress(FileNotFoundError):
            return pq.read_table(pa.BufferReader(store.cat_file(f"lake/out/{name}.parquet")))

    return Target(
        "s3://test@lake",
        lambda name: f"s3://test@lake/out/{name}.parquet",
        read,
        stages=STAGES,
        connections=connections,
        prepare=lambda: connections.filesystem().mkdir("lake"),
    )


def postgres(folder, stack):
    database = stack.enter_context(running_postgres())

    def read(name):
        if database.rows(f"SELECT to_regclass('{name}') IS NULL")[0][0]:
            return None
        with closing(database.connect()) as connection, closing(connection.cursor()) as cursor:
            cursor.execute(f"SELECT * FROM {name}")
            return cursor.fetch_arrow_table()

    return Target(
        str(folder), lambda name: f"{database.uri}?table={name}", read, (Session, "run", "COMMIT")
    )


def duck(folder, stack):
    def read(name):
        if not (folder / f"{name}.db").exists():
            return None
        with (
            duckdb.connect(folder / f"{name}.db", read_only=True) as connection,
            suppress(duckdb.CatalogException),
        ):
            return connection.sql("FROM t").to_arrow_table()

    return Target(
        str(folder),
        lambda name: f"duckdb://{folder}/{name}.db?table=t",
        read,
        (duckdb_connection, "rows", "COMMIT"),
    )


def delta(folder, stack):
    def read(name):
        if not list(folder.glob(f"{name}/_delta_log/*.json")):
            return None
        return pa.table(DeltaTable(folder / name).scan().read_all())

    return Target(
        str(folder), lambda name: f"delta://{folder}/{name}", read, (_DeltaCommit, "_commit_files")
    )


def iceberg(folder, stack):
    properties = {"uri": f"sqlite:///{folder}/catalog.db", "warehouse": f"file://{folder}/lake"}
    query = "&".join(f"{name}={value}" for name, value in properties.items())

    def read(name):
        with closing(SqlCatalog("local", **properties)) as catalog:
            exists = catalog.table_exists(("db", name))
            return catalog.load_table(("db", name)).scan().to_arrow() if exists else None

    return Target(
        str(folder),
        lambda name: f"iceberg://local/db.{name}?{query}",
        read,
        (SqlCatalog, "commit_table"),
    )


def not_atomic(folder, stack):
    """A sink that writes in place. The harness must catch it."""

    def write_in_place(sink, sample, should_write, fill):
        data = sample.store.get_bytes(sample.parts[0])
        Path(sink.place.path).parent.mkdir(exist_ok=True)
        with Path(sink.place.path).open("wb", buffering=0) as file:
            file.write(data[:100])
            time.sleep(0.3)
            file.write(data[100:])
        return Replacement({"": sample.marker})

    stack.callback(setattr, ParquetSink, "replace", ParquetSink.replace)
    ParquetSink.replace = write_in_place
    honest = local(folder, stack)
    return Target(honest.root, honest.destination, honest.read)


TARGETS = {
    "local": local,
    "s3": s3,
    "folder": parquet_folder,
    "postgres": postgres,
    "duckdb": duck,
    "delta": delta,
    "iceberg": iceberg,
}
CONTROL = {"not-atomic": not_atomic}
