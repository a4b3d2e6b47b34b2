"""A table or query in PostgreSQL, streamed from one snapshot."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Any

import pyarrow as pa

from pcaqs_airflow.engines import Engine
from pcaqs_airflow.errors import SourceError
from pcaqs_airflow.settings import Settings
from pcaqs_airflow.storage import Connections, Location
from pcaqs_airflow.tables import sql
from pcaqs_airflow.tables.address import Address
from pcaqs_airflow.tables.columns import chosen_columns
from pcaqs_airflow.tables.parquet import ParquetTable, conform
from pcaqs_airflow.tables.sources.extract import write_extract
from pcaqs_airflow.tables.sources.postgres_columns import Column, describe
from pcaqs_airflow.tables.systems.postgres import PostgresTable, Session

log = logging.getLogger(__name__)

_PARAMETER_TYPES = ((bool, "bool"), (int, "int8"), (float | Decimal, "numeric"), (bytes, "bytea"))
_MISFIT = "pcaqs_misfit"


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
            written = session.tables_read_by(f"SELECT * FROM {name}") if name else set()
        with self.table.transaction(SourceError, "read", "READ COMMITTED READ ONLY") as session:
            return bool(written and written & session.tables_read_by(self._rows(session)))

    def pin(self, extract: Location, engine: Engine) -> ParquetTable:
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
    ) -> ParquetTable:
        rows = self._rows(session)
        described = describe(session, rows, self._table_name(session))
        session.run("SET TRANSACTION READ ONLY; SET LOCAL synchronize_seqscans = off")
        names = set(chosen_columns([column.name for column in described], self.settings))
        columns = [c.as_text() if c.name in as_text else c for c in described if c.name in names]
        tests = [f"WHEN {c.misfit} THEN {i}" for i, c in enumerate(columns) if c.misfit]
        misfit = f"CASE {' '.join(tests)} END" if tests else "NULL::int4"
        selected = ", ".join([*(column.expression for column in columns), f"{misfit} AS {_MISFIT}"])
        schema = pa.schema([column.field for column in columns])
        with closing(session.connection.cursor()) as cursor:
            cursor.execute(f"SELECT {selected} FROM ({rows}) source_rows")
            pieces = _pieces(cursor.fetch_record_batch(), columns, schema)
            return write_extract(pieces, schema, extract, engine, "PostgreSQL, in one snapshot")

    def _table_name(self, session: Session) -> str | None:
        name = self.selection.table and session.find(self.selection.table)
        if self.selection.table and not name:
            raise SourceError(f"There is no table at {self.table}. Check its name and schema.")
        return name

    def _rows(self, session: Session) -> str:
        """The SELECT for every column of the job's rows.

        COPY, which streams, takes no parameters. So values are bound to settings of the
        transaction, which the query reads as the types that the server infers for them.
        """
        select = self.selection.select("*", self._table_name(session))
        numbered, values = sql.bind(select, self.settings.params, lambda index: f"${index + 1}")
        if not values:
            return numbered
        session.run(f"PREPARE pcaqs_rows ({', '.join(map(_type_of, values))}) AS {numbered}")
        types = session.rows(
            """SELECT format_type(type, -1) FROM pg_prepared_statements,
            unnest(parameter_types::oid[]) type WHERE name = 'pcaqs_rows'"""
        )
        session.run("DEALLOCATE pcaqs_rows")
        for index, value in enumerate(values):
            session.rows("SELECT set_config($1, $2, true)", [f"pcaqs.p{index}", _text_of(value)])
        return sql.bind(
            select,
            self.settings.params,
            lambda index: f"(current_setting('pcaqs.p{index}')::{types[index][0]})",
        )[0]


def _pieces(
    batches: pa.RecordBatchReader, columns: Sequence[Column], schema: pa.Schema
) -> Iterator[pa.Table]:
    for batch in batches:
        if misfits := batch[_MISFIT].drop_null().unique().to_pylist():
            raise _MisfitError(*(columns[index].name for index in misfits))
        yield conform(batch, schema, {})


def _type_of(value: Any) -> str:
    if isinstance(value, datetime):
        return "timestamptz" if value.tzinfo else "timestamp"
    known = (*_PARAMETER_TYPES, (date, "date"), (timedelta, "interval"))
    return next((name for kind, name in known if isinstance(value, kind)), "unknown")


def _text_of(value: Any) -> str:
    if isinstance(value, timedelta):
        return f"{value.total_seconds()} seconds"
    return f"\\x{value.hex()}" if isinstance(value, bytes) else str(value)
