"""PostgreSQL, through ADBC."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, urlencode

import pyarrow as pa
from adbc_driver_postgresql import dbapi

from pcaqs_airflow.errors import PcaqsError, SettingsError
from pcaqs_airflow.io.address import Address
from pcaqs_airflow.io.driver_errors import translated
from pcaqs_airflow.io.sql import statements as sql
from pcaqs_airflow.io.stopping import Result, stoppable, stoppable_batches
from pcaqs_airflow.storage import Connections

_LIBPQ_EXTRA = re.compile(
    r"ssl\w+|gss\w+|krbsrvname|keepalives\w*|options|application_name|connect_timeout|passfile"
    r"|service|target_session_attrs|channel_binding|tcp_user_timeout|host|hostaddr"
)
# Connections, rollbacks, resources, locks, operators' actions, the system, and a failover.
_PASSING_STATES = ("08", "40", "53", "55", "57", "58", "XX", "25P03")
_PASSING_WORDS = re.compile(r"canceling|out of memory|No space|deadlock|could not|too old")
_REFUSALS = re.compile(
    r"authentication failed|no password supplied|does not exist|no pg_hba|invalid |not permitted"
)
# The driver quotes the whole statement before the cause.
_STATEMENT = re.compile(r"^.*?Failed to execute query '.*?': (?=ERROR:|FATAL:)", re.DOTALL)
_LONGEST_NAME_BYTES = 63
# Values that travel as text must be exact, and mean the same on any server.
_SESSION = """
    SET LOCAL DateStyle = 'ISO'; SET LOCAL IntervalStyle = 'iso_8601';
    SET LOCAL extra_float_digits = 3; SET LOCAL standard_conforming_strings = on;
    SET LOCAL client_encoding = 'UTF8'
"""


@dataclass(frozen=True)
class Session:
    """One transaction. It is rolled back unless it is committed."""

    connection: Any

    def run(self, statement: str) -> None:
        self._call(lambda cursor: cursor.executescript(statement))

    def rows(self, query: str, values: Sequence[Any] = ()) -> list[tuple[Any, ...]]:
        return self._call(lambda cursor: cursor.execute(query, list(values) or None).fetchall())

    def column_names(self, query: str) -> list[str]:
        return self._call(lambda cursor: cursor.adbc_execute_schema(query).names)

    def fill(self, temporary_table: str, batches: pa.RecordBatchReader) -> None:
        self._call(
            lambda cursor: cursor.adbc_ingest(temporary_table, batches, "append", temporary=True)
        )

    @contextmanager
    def stream(self, query: str) -> Iterator[Iterator[pa.RecordBatch]]:
        with closing(self.connection.cursor()) as cursor:
            reader = stoppable(lambda: cursor.execute(query).fetch_record_batch(), self._cancel)
            yield stoppable_batches(reader, self._cancel)

    def _call(self, use: Callable[[Any], Result]) -> Result:
        with closing(self.connection.cursor()) as cursor:
            return stoppable(lambda: use(cursor), self._cancel)

    def _cancel(self) -> None:
        self.connection.adbc_cancel()

    def find(self, name: str) -> str | None:
        """The quoted name of the table written as `name`, or else as SQL would fold it."""
        check_name_lengths(sql.name_parts(name), SettingsError)
        for spelling in (name, _folded(name)):
            quoted = sql.qualified(sql.name_parts(spelling))
            if self.rows("SELECT to_regclass($1) IS NOT NULL", [quoted])[0][0]:
                return quoted
        return None


def check_name_lengths(names: Sequence[str], kind: type[PcaqsError]) -> None:
    """The server would cut a longer name short, and so take it for another."""
    for name in names:
        if not 0 < len(name.encode()) <= _LONGEST_NAME_BYTES:
            raise kind(
                f"PostgreSQL takes names of 1 to {_LONGEST_NAME_BYTES} bytes, so not {name!r}. "
                "Rename or exclude it."
            )


def _folded(name: str) -> str:
    return re.sub(
        r'"[^"]*"|[^"]+', lambda part: part[0] if '"' in part[0] else part[0].lower(), name
    )


@dataclass(frozen=True)
class PostgresTable:
    """`postgresql://user:password@host/database?table=name`, or `postgresql://conn_id@?table=`"""

    address: Address
    connections: Connections

    def __str__(self) -> str:
        return str(self.address)

    @contextmanager
    def transaction(
        self, kind: type[PcaqsError], verb: str, isolation: str = "READ COMMITTED"
    ) -> Iterator[Session]:
        uri, secrets = self._libpq_uri()
        with translated(kind, f"{verb} {self}", _is_certain, secrets, _without_statement):
            connection = dbapi.connect(uri, autocommit=True)
            with closing(connection):
                session = Session(connection)
                session.run(f"BEGIN ISOLATION LEVEL {isolation}; {_SESSION}")
                yield session

    def _libpq_uri(self) -> tuple[str, list[str | None]]:
        options: Mapping[str, Any] = {k: v for k, v in self.address.options.items() if k != "table"}
        user, password = self.address.login or (None, None)
        server, _, database = self.address.path.partition("/")
        if server.endswith("@"):
            stored = self.connections.connection(server[:-1])
            if stored.conn_type not in ("postgres", "postgresql", "generic"):
                raise SettingsError(
                    f"The connection {server[:-1]!r} is of type {stored.conn_type}, not postgres. "
                    f"Write sql://{server[:-1]}."
                )
            extras = {k: v for k, v in stored.extra_dejson.items() if _LIBPQ_EXTRA.fullmatch(k)}
            options = {"host": stored.host, "port": stored.port, **extras, **options}
            user, password, server = stored.login, stored.password, ""
            database = database or quote(stored.schema or "", safe="")
        options = {"connect_timeout": 30, "user": user, "password": password, **options}
        query = urlencode(
            {k: v for k, v in options.items() if v not in (None, "")}, quote_via=quote
        )
        secrets = [options["password"], options.get("sslpassword")]
        return f"postgresql://{server}/{database}?{query}", secrets


def _without_statement(message: str) -> str:
    return _STATEMENT.sub("", message)


def _is_certain(error: Exception) -> bool:
    if state := getattr(error, "sqlstate", None):
        return not state.startswith(_PASSING_STATES)
    if "Failed to connect" in str(error):
        return bool(_REFUSALS.search(str(error)))
    if "]: ERROR:" in str(error):  # Met while streaming, where Arrow drops the state.
        return not _PASSING_WORDS.search(str(error))
    return isinstance(error, dbapi.NotSupportedError | dbapi.DataError)
