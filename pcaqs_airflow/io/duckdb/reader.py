"""A table or query in a DuckDB file."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from pcaqs_airflow.config import Settings
from pcaqs_airflow.engines import Engine
from pcaqs_airflow.errors import SourceError
from pcaqs_airflow.io.address import Address
from pcaqs_airflow.io.columns import chosen_columns
from pcaqs_airflow.io.declared import EXACT_NUMERIC, declare
from pcaqs_airflow.io.driver_errors import TransientError
from pcaqs_airflow.io.duckdb import connection as duckdb
from pcaqs_airflow.io.extract import write_extract
from pcaqs_airflow.io.parquet.files import conform
from pcaqs_airflow.io.snapshot import SnapshotTable
from pcaqs_airflow.io.sql import statements as sql
from pcaqs_airflow.io.stopping import stoppable, stoppable_batches
from pcaqs_airflow.storage import Connections, Location

_SCAN_MEMORY = "192MB"
_FEWEST_ROWS = 2048
_NEEDS_ROOM = re.compile("Out of Memory|maximum total string size")
_HUGE_INTEGERS = ("HUGEINT", "UHUGEINT", "BIGNUM")
# Arrow or Parquet would change or refuse these, so they travel as text.
_AS_TEXT = re.compile(
    r"\b(U?HUGEINT|BIGNUM|INTERVAL|BIT|TIME WITH TIME ZONE|UNION|VARIANT|GEOMETRY)\b"
)
# Text does not say which member a value is, so these cannot be restored from it.
_STAYS_TEXT = re.compile(r"\b(UNION|VARIANT)\b")
# Arrow's type for these, or Parquet's, would be taken for another.
_NEEDS_DECLARING = ("TIMESTAMP_S", "TIMESTAMPTZ_NS", "TIME_NS")


def open_source(address: Address, settings: Settings, connections: Connections) -> DuckDBSource:
    return DuckDBSource(duckdb.DuckDBTable(address), sql.Selection.of(address, settings), settings)


@dataclass(frozen=True)
class DuckDBSource:
    table: duckdb.DuckDBTable
    selection: sql.Selection
    settings: Settings

    def covers(self, place: object) -> bool:
        if isinstance(place, Location):
            return place.is_local and Path(place.path).resolve() == self.table.file
        if not (isinstance(place, duckdb.DuckDBTable) and place.file == self.table.file):
            return False
        if not self.selection.is_known:
            return False
        with self._connection() as connection:
            # The optimizer would drop a scan that it can answer from statistics.
            connection.execute("PRAGMA disable_optimizer")
            query, values = self._select("*")
            plan = duckdb.rows(connection, f"EXPLAIN (FORMAT json) {query}", values)[0][1]
            written = place.schema_and_name(connection)
            named = [self.table.schema_and_name(connection)] if self.table.name else []
        return any(
            _folded(name) == _folded(written) for name in [*named, *_scanned(json.loads(plan))]
        )

    def snapshot(self, extract: Location, engine: Engine) -> SnapshotTable:
        try:
            return self._extract(extract, engine, frugal=True)
        except (TransientError, SourceError) as error:
            if not _NEEDS_ROOM.search(str(error)):
                raise
        # A large join or sort needs more memory, and long values need shorter batches.
        return self._extract(extract, engine, frugal=False)

    def _extract(self, extract: Location, engine: Engine, frugal: bool) -> SnapshotTable:
        with self._connection() as connection:
            if frugal:  # Or DuckDB keeps every block that it has scanned.
                connection.execute(f"SET memory_limit = '{_SCAN_MEMORY}'; SET temp_directory = ''")
            query, values = self._select("*")
            described = duckdb.rows(connection, f"DESCRIBE {query}", values)
            names = chosen_columns([row[0] for row in described], self.settings)
            types = {name: kind for name, kind, *_ in described}
            query, values = self._select(", ".join(_expression(n, types[n]) for n in names))
            batch_rows = duckdb.BATCH_ROWS if frugal else _FEWEST_ROWS
            reader = stoppable(
                lambda: connection.sql(query, params=values or None).to_arrow_reader(batch_rows),
                connection.interrupt,
            )
            schema = pa.schema([_field(field, types[field.name]) for field in reader.schema])
            batches = stoppable_batches(reader, connection.interrupt)
            pieces = (conform(batch, schema, {}) for batch in batches)
            return write_extract(pieces, schema, extract, engine, "DuckDB, in one snapshot")

    def _select(self, columns: str) -> tuple[str, list[Any]]:
        query = f"SELECT {columns} {self.selection.from_where(self.table.name)}"
        return duckdb.bind(query, self.settings.params)

    @contextmanager
    def _connection(self) -> Iterator[duckdb.Connection]:
        if not self.table.file.is_file():
            raise SourceError(f"There is no DuckDB file at {self.table.file}. Check the path.")
        with (
            duckdb.errors_as(SourceError, f"read {self.table}"),
            self.table.open(read_only=True, workers=self.settings.workers) as connection,
        ):
            yield connection


def _expression(name: str, kind: str) -> str:
    column = sql.quote(name)
    return f"CAST({column} AS VARCHAR) AS {column}" if _AS_TEXT.search(_words(kind)) else column


def _field(field: pa.Field, kind: str) -> pa.Field:
    is_plain = pa.types.is_primitive(field.type) and kind not in _NEEDS_DECLARING
    if is_plain or _STAYS_TEXT.search(_words(kind)):
        return field
    exact = field.with_type(EXACT_NUMERIC) if kind in _HUGE_INTEGERS else field
    return declare(exact, "duckdb", kind)


def _words(kind: str) -> str:
    """A type's name, without its enums' values and its quoted field names."""
    return re.sub(r"'[^']*'|\"[^\"]*\"", "", kind)


def _scanned(plan: list[dict[str, Any]]) -> Iterator[list[str]]:
    for node in plan:
        if name := node.get("extra_info", {}).get("Table"):
            yield sql.name_parts(name)
        yield from _scanned(node.get("children", []))


def _folded(name: list[str]) -> list[str]:
    return [part.casefold() for part in ["main", *name][-2:]]
