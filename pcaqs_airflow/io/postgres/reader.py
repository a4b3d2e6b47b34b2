"""A table or query in PostgreSQL, streamed from one snapshot."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Any

import pyarrow as pa

from pcaqs_airflow.config import Settings
from pcaqs_airflow.engines import Engine
from pcaqs_airflow.errors import SourceError
from pcaqs_airflow.io.address import Address
from pcaqs_airflow.io.columns import chosen_columns
from pcaqs_airflow.io.extract import write_extract
from pcaqs_airflow.io.parquet.files import conform
from pcaqs_airflow.io.postgres.columns import describe
from pcaqs_airflow.io.postgres.connection import PostgresTable, Session
from pcaqs_airflow.io.snapshot import SnapshotTable
from pcaqs_airflow.io.sql import statements as sql
from pcaqs_airflow.storage import Connections, Location

log = logging.getLogger(__name__)

_PARAMETER_TYPES = ((bool, "bool"), (int, "int8"), (float | Decimal, "numeric"), (bytes, "bytea"))
# The tables that this transaction has read, and if $1 those that they are partitions of. They are
# named alike through any connection, and on a standby as on its primary.
_READ = """
    WITH locked AS (SELECT relation FROM pg_locks WHERE pid = pg_backend_pid())
    SELECT d.oid::int8, c.oid::int8, c.relname::text, c.xmin::text FROM pg_class c, pg_database d
    WHERE d.datname = current_database() AND c.oid >= 16384 AND c.oid IN (
        SELECT relation FROM locked
        UNION SELECT relid FROM locked, pg_partition_ancestors(relation) WHERE $1)
"""


def open_source(address: Address, settings: Settings, connections: Connections) -> PostgresSource:
    selection = sql.Selection.of(address, settings)
    return PostgresSource(PostgresTable(address, connections), selection, settings)


class _MisfitError(SourceError):
    """A column holds a value that its Arrow type cannot."""


@dataclass(frozen=True)
class PostgresSource:
    table: PostgresTable
    selection: sql.Selection
    settings: Settings

    def covers(self, place: object) -> bool:
        if not (isinstance(place, PostgresTable) and self.selection.is_known):
            return False
        with place.transaction(SourceError, "look at") as session:
            name = session.find(place.address.options["table"])
            if name is None:
                return False
            # A filter may keep the source from reading a partition, which is still part of it.
            written = _tables_behind(session, f"FROM {name}", with_parents=True)
        with self.table.transaction(SourceError, "read", "READ COMMITTED READ ONLY") as session:
            return bool(written & _tables_behind(session, self._from_where(session)))

    def snapshot(self, extract: Location, engine: Engine) -> SnapshotTable:
        as_text: set[str] = set()
        while True:
            try:
                with self.table.transaction(SourceError, "read", "REPEATABLE READ") as session:
                    return self._extract(session, as_text, extract, engine)
            except _MisfitError as misfit:
                as_text.update(misfit.args)
                log.warning(
                    "%s holds a value that Arrow's type for it cannot, such as NaN, infinity or "
                    "an array of arrays. Reading again, with that column as exact text.",
                    ", ".join(misfit.args),
                )

    def _extract(
        self, session: Session, as_text: set[str], extract: Location, engine: Engine
    ) -> SnapshotTable:
        rows = self._from_where(session)
        described = describe(session, f"SELECT * {rows}", self._table_name(session))
        session.run("SET TRANSACTION READ ONLY; SET LOCAL synchronize_seqscans = off")
        names = set(chosen_columns([column.name for column in described], self.settings))
        columns = [c.as_text() if c.name in as_text else c for c in described if c.name in names]
        tests = [f"WHEN {c.misfit} THEN {i}" for i, c in enumerate(columns) if c.misfit]
        misfit = f"CASE {' '.join(tests)} END" if tests else "NULL::int4"
        selected = ", ".join([*(column.expression for column in columns), misfit])
        schema = pa.schema([column.field for column in columns])
        with session.stream(f"SELECT {selected} {rows}") as batches:
            pieces = _pieces(batches, schema)
            return write_extract(pieces, schema, extract, engine, "PostgreSQL, in one snapshot")

    def _table_name(self, session: Session) -> str | None:
        name = self.selection.table and session.find(self.selection.table)
        if self.selection.table and not name:
            raise SourceError(f"There is no table at {self.table}. Check its name and schema.")
        return name

    def _from_where(self, session: Session) -> str:
        """The clauses that give the job's rows.

        COPY, which streams, takes no parameters. So values are bound to settings of the
        transaction, which the query reads as the types that the server infers for them.
        """
        clauses = self.selection.from_where(self._table_name(session))
        numbered, values = sql.bind(clauses, self.settings.params, lambda index: f"${index + 1}")
        if not values:
            return numbered
        session.run(f"PREPARE pcaqs_rows ({', '.join(map(_type_of, values))}) AS SELECT {numbered}")
        types = session.rows(
            """SELECT format_type(type, -1) FROM pg_prepared_statements,
            unnest(parameter_types::oid[]) type WHERE name = 'pcaqs_rows'"""
        )
        session.run("DEALLOCATE pcaqs_rows")
        for index, value in enumerate(values):
            session.rows("SELECT set_config($1, $2, true)", [f"pcaqs.p{index}", _text_of(value)])
        return sql.bind(
            clauses,
            self.settings.params,
            lambda index: f"(current_setting('pcaqs.p{index}')::{types[index][0]})",
        )[0]


def _tables_behind(
    session: Session, from_where: str, with_parents: bool = False
) -> set[tuple[Any, ...]]:
    session.run(f"SELECT {from_where} LIMIT 0")
    return set(session.rows(_READ, [with_parents]))


def _pieces(batches: Iterable[pa.RecordBatch], schema: pa.Schema) -> Iterator[pa.Table]:
    """The last column of a batch has the place of a column that does not fit, or null."""
    for batch in batches:
        if misfits := batch[len(schema)].drop_null().unique().to_pylist():
            raise _MisfitError(*(schema[index].name for index in misfits))
        yield conform(batch.remove_column(len(schema)), schema, {})


def _type_of(value: Any) -> str:
    if isinstance(value, datetime):
        return "timestamptz" if value.tzinfo else "timestamp"
    known = (*_PARAMETER_TYPES, (date, "date"), (timedelta, "interval"))
    return next((name for kind, name in known if isinstance(value, kind)), "unknown")


def _text_of(value: Any) -> str:
    if isinstance(value, timedelta):
        return f"{value.total_seconds()} seconds"
    return f"\\x{value.hex()}" if isinstance(value, bytes) else str(value)
