"""Trino and SQL Server, which give each column's type by its name."""

from __future__ import annotations

from contextlib import closing
from typing import Any

from pcaqs_airflow.io.driver_errors import is_named
from pcaqs_airflow.io.sql import statements as sql
from pcaqs_airflow.io.sql.drivers.dbapi import Driver, ResultColumn
from pcaqs_airflow.io.sql.types import arrow_type

_SQL_SERVER_DEADLOCK = 1205
_SQL_SERVER_CLIENT_ERRORS = range(20000, 21000)


class TrinoDriver(Driver):
    """The declared types keep a ROW's fields apart, which the driver returns as a tuple."""

    def _declared_types(self, cursor: Any) -> list[Any]:
        return [arrow_type(column[1], self.dialect) for column in cursor.description]

    @staticmethod
    def is_permanent(error: Exception) -> bool:
        """Trino itself says which errors are the user's."""
        return is_named(error, "TrinoUserError", "TrinoAuthError", "PrestoUserError")


class SQLServerDriver(Driver):
    """Asks the server for a query's columns, since it lets few queries be nested."""

    def describe(self, query: str) -> list[ResultColumn]:
        """The columns of `query`. No row is read."""
        with closing(self.connection.cursor()) as cursor:
            cursor.execute(f"EXEC sp_describe_first_result_set {sql.literal(query, self.dialect)}")
            rows = [list(r.values()) if isinstance(r, dict) else r for r in cursor.fetchall()]
        return [ResultColumn(row[2] or "", arrow_type(row[5], self.dialect)) for row in rows]

    @staticmethod
    def is_permanent(error: Exception) -> bool:
        """Decided by the error's number, since the driver calls most errors operational."""
        first = error.args[0] if error.args and is_named(error, "DatabaseError") else None
        number = first[0] if isinstance(first, tuple) else first
        return isinstance(number, int) and not (
            number == _SQL_SERVER_DEADLOCK or number in _SQL_SERVER_CLIENT_ERRORS
        )
