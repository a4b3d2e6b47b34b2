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

from pcaqs_airflow.engines import Engine
from pcaqs_airflow.errors import SourceError
from pcaqs_airflow.settings import Settings
from pcaqs_airflow.storage import Connections, Location
from pcaqs_airflow.tables import sql
from pcaqs_airflow.tables.address import Address
from pcaqs_airflow.tables.columns import chosen_columns
from pcaqs_airflow.tables.parquet import ParquetTable, conform
from pcaqs_airflow.tables.sources.extract import write_extract
from pcaqs_airflow.tables.systems import duckdb
from pcaqs_airflow.tables.systems.declared import EXACT_NUMERIC, declare
from pcaqs_airflow.tables.systems.faults import PassingError

_SCAN_MEMORY = "192MB"
_HUGE_INTEGERS = ("HUGEINT", "UHUGEINT", "BIGNUM")
# Arrow or Parquet would change or refuse these, so they travel as text.
_AS_TEXT = re.compile(
    r"\b(U?HUGEINT|BIGNUM|INTERVAL|BIT|TIME WITH TIME ZONE|UNION|VARIANT|GEOMETRY)\b"
)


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
            connection.execute(
                "PRAGMA disable_optimizer"
            )  # It would drop scans that it can answer.
            query, values = self._select("*")
            plan = connection.execute(f"EXPLAIN (FORMAT json) {query}", values).fetchall()[0][1]
        read = [*_scanned(json.loads(plan)), *([self.table.parts] if self.table.name else [])]
        return any(_schema_and_name(parts) == _schema_and_name(place.parts) for parts in read)

    def pin(self, extract: Location, engine: Engine) -> ParquetTable:
        try:
            return self._extract(extract, engine, frugal=True)
        except PassingError as error:
            if "Out of Memory" not in str(error):
                raise
        return self._extract(extract, engine, frugal=False)  # As for a large join or sort

    def _extract(self, extract: Location, engine: Engine, frugal: bool) -> ParquetTable:
        with self._connection() as connection:
            if frugal:  # Or DuckDB keeps every block that it has scanned.
                connection.execute(f"SET memory_limit = '{_SCAN_MEMORY}'; SET temp_directory = ''")
            query, values = self._select("*")
            described = connection.execute(f"DESCRIBE {query}", values).fetchall()
            names = chosen_columns([row[0] for row in described], self.settings)
            types = {name: kind for name, kind, *_ in described}
            query, values = self._select(", ".join(_expression(n, types[n]) for n in names))
            batches = connection.sql(query, params=values or None).to_arrow_reader(
                duckdb.BATCH_ROWS
            )
            schema = pa.schema([_field(field, types[field.name]) for field in batches.schema])
            pieces = (conform(batch, schema, {}) for batch in batches)
            return write_extract(pieces, schema, extract, engine, "DuckDB, in one snapshot")

    def _select(self, columns: str) -> tuple[str, list[Any]]:
        return duckdb.bind(self.selection.select(columns, self.table.name), self.settings.params)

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
    unquoted = re.sub(r"'[^']*'|\"[^\"]*\"", "", kind)
    return f"CAST({column} AS VARCHAR) AS {column}" if _AS_TEXT.search(unquoted) else column


def _field(field: pa.Field, kind: str) -> pa.Field:
    exact = field.with_type(EXACT_NUMERIC) if kind in _HUGE_INTEGERS else field
    is_plain = (
        pa.types.is_primitive(field.type) and kind != "TIMESTAMP_S"
    )  # Parquet has no seconds.
    return exact if is_plain else declare(exact, "duckdb", kind)


def _scanned(plan: list[dict[str, Any]]) -> Iterator[list[str]]:
    for node in plan:
        if name := node.get("extra_info", {}).get("Table"):
            yield sql.name_parts(name)
        yield from _scanned(node.get("children", []))


def _schema_and_name(parts: list[str]) -> list[str]:
    return [part.casefold() for part in ["main", *parts][-2:]]
