"""A query on any SQL warehouse, fetched in batches through its Airflow hook."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import date
from typing import Any

import pyarrow as pa

from pcaqs_airflow.config import Settings
from pcaqs_airflow.engines import Engine
from pcaqs_airflow.errors import SourceError
from pcaqs_airflow.io.address import Address
from pcaqs_airflow.io.columns import chosen_columns
from pcaqs_airflow.io.extract import write_extract
from pcaqs_airflow.io.snapshot import SnapshotTable
from pcaqs_airflow.io.sql import statements as sql
from pcaqs_airflow.io.sql.connection import Warehouse
from pcaqs_airflow.io.sql.values import to_array
from pcaqs_airflow.storage import Connections, Location

_BATCH_VALUES = 250_000
_MYSQL_DRIVERS = ("MySQLdb", "pymysql")


def open_source(address: Address, settings: Settings, connections: Connections) -> HookSource:
    address.allow_only("table")
    return HookSource(
        Warehouse(address, connections), sql.Selection.of(address, settings), settings
    )


@dataclass(frozen=True)
class HookSource:
    warehouse: Warehouse
    selection: sql.Selection
    settings: Settings

    def covers(self, place: object) -> bool:
        """A PostgreSQL destination may be this very table, named another way."""
        address, connections = self.warehouse.address, self.warehouse.connections
        if getattr(getattr(place, "address", None), "system", None) != "postgres":
            return False
        if connections.connection(self.warehouse.conn_id).conn_type != "postgres":
            return False
        from pcaqs_airflow.io.postgres import reader as postgres

        direct = replace(address, path=f"{self.warehouse.conn_id}@")
        return postgres.open_source(direct, self.settings, connections).covers(place)

    def snapshot(self, extract: Location, engine: Engine) -> SnapshotTable:
        with (
            self.warehouse.hook(SourceError, f"read {self.warehouse.address}") as hook,
            closing(hook.get_conn()) as connection,
        ):
            # It ends with the connection. Closed first, MySQL's would fetch every row that is left.
            cursor = self._execute(hook, connection, self._statement(hook, connection))
            names = [column[0] for column in cursor.description]
            if not (self.settings.columns or self.settings.exclude):
                chosen_columns(names, self.settings)  # Checks the other column options.
            schema = pa.schema([(name, pa.null()) for name in names])
            version = f"{self.warehouse.conn_id}, in one query"
            return write_extract(_pieces(cursor, names), schema, extract, engine, version)

    def _statement(self, hook: Any, connection: Any) -> str:
        """The user's query is wrapped only if need be, since some dialects limit subqueries."""
        marks = hook.escape_word_format.format("")
        name = self.selection.table and sql.qualified(sql.name_parts(self.selection.table), marks)
        if not (self.settings.columns or self.settings.exclude):
            bare = not self.selection.where and self.selection.query
            return bare or f"SELECT * {self.selection.from_where(name)}"
        nothing = f"SELECT * {replace(self.selection, where='1 = 0').from_where(name)}"
        with closing(self._execute(hook, connection, nothing)) as cursor:
            names = chosen_columns([column[0] for column in cursor.description], self.settings)
            cursor.fetchall()
        columns = ", ".join(sql.quote(column, marks) for column in names)
        return f"SELECT {columns} {self.selection.from_where(name)}"

    def _execute(self, hook: Any, connection: Any, statement: str) -> Any:
        driver = type(connection).__module__.partition(".")[0]
        is_mysql = driver in (*_MYSQL_DRIVERS, "mysql")
        sql.check_only_reads(statement, is_mysql)
        text, values = sql.bind(statement, self.settings.params, lambda _: "\0", is_mysql)
        if values and hook.placeholder == "%s" and driver != "mysql":
            text = text.replace("%", "%%")
        text = text.replace("\0", hook.placeholder)
        if driver == "sqlite3":  # Its adapters for these are deprecated.
            values = [str(value) if isinstance(value, date) else value for value in values]
        if driver in _MYSQL_DRIVERS:  # Their default cursor loads the whole result.
            cursor = connection.cursor(sys.modules[f"{driver}.cursors"].SSCursor)
        else:
            cursor = connection.cursor()
        cursor.execute(*([text, tuple(values)] if values else [text]))
        if cursor.description is None:
            raise SourceError("The query returns no result. Give a SELECT.")
        return cursor


def _pieces(cursor: Any, names: Sequence[str]) -> Iterator[pa.Table]:
    types = [pa.null()] * len(names)
    while rows := cursor.fetchmany(max(_BATCH_VALUES // len(names), 1)):
        if isinstance(rows[0], Mapping):  # The connection asks for a dictionary cursor.
            rows = [row.values() for row in rows]
        columns = zip(names, zip(*rows, strict=True), types, strict=True)
        arrays = [to_array(name, values, so_far) for name, values, so_far in columns]
        types = [array.type for array in arrays]
        yield pa.Table.from_arrays(arrays, names)
