"""DuckDB: database files, and the engine that reads text and evaluates filters."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb

from pcaqs_airflow.engines.threads import available_cpus
from pcaqs_airflow.errors import PcaqsError, SettingsError
from pcaqs_airflow.io.address import Address
from pcaqs_airflow.io.driver_errors import translated
from pcaqs_airflow.io.sql import statements as sql
from pcaqs_airflow.io.stopping import stoppable

BATCH_ROWS = 32_768
_LOCK_WAIT_SECONDS = 60
_PASSING = re.compile(
    r"set lock|different configuration|No space left|already attached"
    r"|(handle|write|Transaction) conflict|Conflict on",
    re.IGNORECASE,
)

Connection = duckdb.DuckDBPyConnection


def connect(path: str = ":memory:", read_only: bool = False, workers: int | None = 1) -> Connection:
    """A connection that downloads nothing, and does not depend on the machine's time zone."""
    config: dict[str, Any] = {"autoinstall_known_extensions": False}
    connection = duckdb.connect(path, read_only, config)
    connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
    connection.execute(f"SET threads = {workers or available_cpus()}")
    connection.execute("SET enable_external_file_cache = false")
    return connection


def bind(text: str, params: Mapping[str, Any] | None) -> tuple[str, list[Any]]:
    return sql.bind(text, params, lambda index: f"${index + 1}")


def rows(connection: Connection, query: str, values: Sequence[Any] = ()) -> list[Any]:
    """The result of a statement that a signal may stop."""
    return stoppable(lambda: connection.execute(query, values).fetchall(), connection.interrupt)


def errors_as(kind: type[PcaqsError], doing: str) -> AbstractContextManager[None]:
    return translated(kind, doing, is_certain)


def is_certain(error: Exception) -> bool:
    # Errors met while streaming arrive as Arrow's bare OSError.
    ours = isinstance(error, duckdb.Error) or (type(error) is OSError and not error.errno)
    passing = isinstance(error, duckdb.OutOfMemoryException | duckdb.InterruptException)
    return ours and not passing and not _PASSING.search(str(error))


@dataclass(frozen=True)
class DuckDBTable:
    """`duckdb:///path.db?table=name`"""

    address: Address

    def __post_init__(self) -> None:
        self.address.allow_only("table")
        if self.address.store or not self.address.path or ":memory:" in self.address.path:
            raise SettingsError(f"{self} names no local file. Write duckdb:///path.db?table=name.")

    def __str__(self) -> str:
        return str(self.address)

    @property
    def file(self) -> Path:
        return Path(self.address.path).expanduser().resolve()

    @property
    def parts(self) -> list[str]:
        return sql.name_parts(self.address.options["table"])

    @property
    def name(self) -> str | None:
        return sql.qualified(self.parts) if self.address.options.get("table") else None

    def schema_and_name(self, connection: Connection) -> list[str]:
        """In `lake.trips`, `lake` is the database if the file is lake.db and has no such schema."""
        *path, name = self.parts
        ((database, schemas),) = connection.execute(
            """SELECT lower(current_database()), list(lower(schema_name)) FROM duckdb_schemas()
            WHERE database_name = current_database()"""
        ).fetchall()
        if path and path[0].lower() == database and (len(path) > 1 or database not in schemas):
            del path[0]
        if len(path) > 1:
            raise SettingsError(f"{self} names another database. Write ?table=schema.name.")
        return [*(path or ["main"]), name]

    @contextmanager
    def open(self, read_only: bool, workers: int | None = 1) -> Iterator[Connection]:
        """Wait a while for the file's lock, which the system frees when its holder dies."""
        deadline = time.monotonic() + _LOCK_WAIT_SECONDS
        while True:
            try:
                connection = connect(str(self.file), read_only, workers)
                break
            except duckdb.Error as error:
                if is_certain(error) or time.monotonic() > deadline:
                    raise
                time.sleep(0.1)
        with closing(connection):
            yield connection
