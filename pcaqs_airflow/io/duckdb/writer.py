"""A DuckDB table, replaced in one transaction under the file's lock."""

from __future__ import annotations

import tempfile
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from threading import Lock
from typing import Any

import pyarrow as pa

from pcaqs_airflow.config import Settings
from pcaqs_airflow.errors import DestinationError
from pcaqs_airflow.io import conversion
from pcaqs_airflow.io.address import Address
from pcaqs_airflow.io.declared import declared_type
from pcaqs_airflow.io.duckdb import connection as duckdb
from pcaqs_airflow.io.loading import loaded
from pcaqs_airflow.io.parquet.local_file import LocalFile
from pcaqs_airflow.io.sink import ExistingOutput, ShouldWrite, StagedSample
from pcaqs_airflow.io.sql import statements as sql
from pcaqs_airflow.io.sql.replacing import STAGING, Existing, SqlTable, occupant_of, require_table
from pcaqs_airflow.storage import Connections

_ONE_WRITER = Lock()  # The file's lock keeps out other processes only.
_THIS_TABLE = """database_name = current_database()
    AND lower(schema_name) = lower($1) AND lower(table_name) = lower($2)"""


def open_sink(address: Address, settings: Settings, connections: Connections) -> DuckDBSink:
    require_table(address)
    return DuckDBSink(duckdb.DuckDBTable(address))


@dataclass(frozen=True)
class DuckDBSink:
    place: duckdb.DuckDBTable
    single_file = False

    def check(self, schema: pa.Schema) -> None:
        LocalFile(self.place.file).check_folder()
        with duckdb.errors_as(DestinationError, f"write {self.place}"):
            _sql_types(schema)

    def existing_output(self) -> ExistingOutput | None:
        if not self.place.file.exists():
            return None
        with (
            duckdb.errors_as(DestinationError, f"look at {self.place}"),
            self.place.open(read_only=True) as connection,
        ):
            existing = self._existing(connection)
        return occupant_of(existing)

    def publish(self, sample: StagedSample, should_write: ShouldWrite) -> None:
        schema = _stored(sample.schema)
        if not self.place.file.exists():
            _create_database(LocalFile(self.place.file))
        with (
            duckdb.errors_as(DestinationError, f"write {self.place}"),
            _ONE_WRITER,
            self.place.open(read_only=False) as connection,
        ):
            connection.begin()
            existing = self._existing(connection)
            if not should_write(occupant_of(existing)):
                return
            run = partial(duckdb.rows, connection)
            with loaded(sample, schema) as batches:
                connection.register("pcaqs_sample", batches)
                run(f"CREATE TEMPORARY TABLE {STAGING} AS FROM pcaqs_sample")
            ((database,),) = run("SELECT current_database()")
            name = [database, *self.place.schema_and_name(connection)]
            run(f"CREATE SCHEMA IF NOT EXISTS {sql.qualified(name[:2])}")
            table = SqlTable(sql.qualified(name), run, run)
            table.replace(_spelled_as(existing, schema), _sql_types(sample.schema), sample.marker)
            run("COMMIT")

    def _existing(self, connection: duckdb.Connection) -> Existing | None:
        name = self.place.schema_and_name(connection)

        def ask(columns: str, catalog: str) -> list[Any]:
            query = f"SELECT {columns} FROM {catalog}() WHERE {_THIS_TABLE}"
            return duckdb.rows(connection, query, name)

        columns = ask("column_name, data_type, column_default, is_generated", "duckdb_columns")
        if not columns:
            return None
        comments = ask("comment", "duckdb_tables")
        if not comments:
            raise DestinationError(f"{self.place} is a view. Name a table.")
        # DuckDB lets no trigger write to its own table.
        return Existing.of(comments[0][0], columns, has_triggers=False)


def _create_database(target: LocalFile) -> None:
    """DuckDB would create it in place, and refuses for good a file that it left half made."""
    with target.locked(), tempfile.TemporaryDirectory() as folder:
        if target.path.exists():
            return
        empty = Path(folder, "empty.db")
        duckdb.connect(str(empty)).close()
        Path(f"{target.path}.wal").unlink(missing_ok=True)  # That of a database since deleted.
        with target.replaced() as file:
            file.write(empty.read_bytes())


def _spelled_as(existing: Existing | None, schema: pa.Schema) -> Existing | None:
    """DuckDB ignores case, so a column `ID` takes the sample's `id`."""
    spelling = {name.casefold(): name for name in schema.names}

    def spelled(name: str) -> str:
        return spelling.get(name.casefold(), name)

    return existing and replace(
        existing,
        types={spelled(name): kind for name, kind in existing.types.items()},
        generated=set(map(spelled, existing.generated)),
    )


def _stored(schema: pa.Schema) -> pa.Schema:
    """A column from DuckDB goes back as it travelled, and DuckDB casts it to its own type."""
    conversion.check_distinct_without_case("DuckDB", schema)
    return pa.schema(
        conversion.field_for("DuckDB", field, _as_read if declared_type(field, "duckdb") else _leaf)
        for field in schema
    )


def _as_read(kind: pa.DataType) -> pa.DataType:
    return kind.storage_type if isinstance(kind, pa.OpaqueType) else kind


def _leaf(kind: pa.DataType) -> pa.DataType | None:
    naive_time = pa.types.is_timestamp(kind) and not kind.tz
    if naive_time or pa.types.is_integer(kind) or isinstance(kind, pa.JsonType):
        return kind
    kind = conversion.portable(kind)
    return None if pa.types.is_decimal256(kind) else kind


def _sql_types(schema: pa.Schema) -> dict[str, str]:
    with closing(duckdb.connect()) as connection:
        inferred = connection.from_arrow(pa.Table.from_batches([], _stored(schema))).types
        return {
            field.name: str(
                connection.sqltype(name) if (name := declared_type(field, "duckdb")) else kind
            )
            for field, kind in zip(schema, inferred, strict=True)
        }
