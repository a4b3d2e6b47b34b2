"""A table or query in any SQL warehouse, fetched in batches through its Airflow hook."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
from sqlglot import exp

from pcaqs_airflow.config import SourceConfig
from pcaqs_airflow.errors import SourceError
from pcaqs_airflow.io.address import Address
from pcaqs_airflow.io.sql import statements as sql
from pcaqs_airflow.io.sql.connection import Warehouse
from pcaqs_airflow.io.sql.drivers.dbapi import Driver, ResultColumn
from pcaqs_airflow.io.sql.source import QUERY_ALIAS, DatabaseSource, Result, SourceRows
from pcaqs_airflow.storage import Connections


def open_source(address: Address, config: SourceConfig, connections: Connections) -> HookSource:
    """The source at a sql:// URI."""
    address.allow_only("table")
    return HookSource(address, config, connections)


class HookSource(DatabaseSource):
    """Reads through the driver that suits the connection's type."""

    @property
    def _warehouse(self) -> Warehouse:
        return Warehouse(self.address, self.connections)

    def covers(self, place: object) -> bool:
        """Whether `place` is a table that the job reads, perhaps through another connection."""
        system = getattr(getattr(place, "address", None), "system", None)
        if system not in ("postgres", "sql"):
            return False
        stored = self.connections.connection(self._warehouse.conn_id)
        if isinstance(place, Warehouse):
            other = self.connections.connection(place.conn_id)
            return _database(stored) == _database(other) and self._names(
                place.address.options["table"]
            )
        if stored.conn_type != "postgres":
            return False
        from pcaqs_airflow.io.postgres import reader as postgres

        direct = replace(self.address, path=f"{self._warehouse.conn_id}@")
        return postgres.open_source(direct, self.config, self.connections).covers(place)

    def _names(self, table: str) -> bool:
        """Whether the job's SQL names `table`. A name without a schema may be in any."""
        written = [part.casefold() for part in reversed(sql.name_parts(table))]
        names = sql.dotted_names(f"{self.config.query or ''} {self.config.where or ''}")
        return any(
            all(a.casefold() == b for a, b in zip(reversed(name), written, strict=False))
            for name in [*names, *([sql.name_parts(self.table_name)] if self.table_name else [])]
        )

    def read(self, use: Callable[[SourceRows], Result]) -> Result:
        """Call `use` on a new connection."""
        with self._warehouse.driver(SourceError, f"read {self.address}") as driver:
            table, described = self._described(driver)
            names = set(self.chosen([column.name for column in described]))
            chosen = [column for column in described if column.name in names]
            # In an unknown dialect, a bare name in double quotes might be a string.
            owner = None if driver.dialect else sql.verbatim(table or QUERY_ALIAS)
            values = {c.name: c.value or sql.column(c.name, owner) for c in chosen}
            query, where = self.user_sql(driver.dialect)
            as_written = chosen == described and not (where or any(c.value for c in chosen))
            rows = _HookRows(
                driver.dialect,
                self.relation(table, driver.dialect),
                pa.schema((column.name, column.type) for column in chosen),
                f"{self._warehouse.conn_id}, in one query",
                driver,
                values,
                query if as_written else "",
            )
            return use(rows)

    def _described(self, driver: Driver) -> tuple[str | None, list[ResultColumn]]:
        """The quoted name of the table, if there is one, and the source's columns."""
        query, where = self.user_sql(driver.dialect)

        def columns(table: str | None) -> list[ResultColumn]:
            whole = sql.to_sql(self.relation(table, driver.dialect).select("*"), driver.dialect)
            return driver.describe(query if query and not where else whole)

        if not self.table_name:
            return None, columns(None)
        spellings = sql.spellings(self.table_name, driver.dialect)
        *others, last = (sql.qualified(parts, driver.dialect) for parts in spellings)
        table = next(filter(driver.describe_table, others), last)
        return table, columns(table)


def _database(stored: Any) -> list[object]:
    """The parts of a connection that say which database it reaches."""
    extras = map(stored.extra_dejson.get, ("account", "database", "project", "catalog"))
    return [stored.conn_type, stored.host, stored.port, stored.schema, *extras]


@dataclass(frozen=True)
class _HookRows(SourceRows):
    """`whole_query` is the user's, if it gives just these rows. Not every query can be nested."""

    driver: Driver
    values: dict[str, exp.Expr]
    whole_query: str

    def value(self, name: str) -> exp.Expr:
        return self.values[name].copy()

    def run(self, statement: str) -> None:
        self.driver.run(statement)

    def hold_snapshot(self) -> None:
        if self.driver.snapshot_statements:
            self.driver.recover()
        for statement in self.driver.snapshot_statements:
            self.driver.run(statement)

    def _batches(self, where: exp.Expr | None) -> Iterator[pa.Table]:
        query = (not where and self.whole_query) or sql.to_sql(self.fetching(where), self.dialect)
        return self.driver.batches(query, self.schema)

    def _result(self, query: str) -> pa.Table:
        tables = list(self.driver.batches(query))
        numbered = [t.rename_columns(list(map(str, range(t.num_columns)))) for t in tables]
        return pa.concat_tables(numbered, promote_options="permissive") if tables else pa.table({})
