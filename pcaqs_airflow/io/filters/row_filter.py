"""`where` for sources that have no SQL of their own.

DuckDB only says which rows match, and Arrow takes them, so no value or type is ever converted.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import pyarrow as pa

from pcaqs_airflow.config import Settings
from pcaqs_airflow.errors import SettingsError
from pcaqs_airflow.io.columns import check_columns
from pcaqs_airflow.io.duckdb import connection as duckdb
from pcaqs_airflow.io.extract import Rows
from pcaqs_airflow.io.filters.bounds import Bound, bounds_in
from pcaqs_airflow.io.stopping import stoppable
from pcaqs_airflow.io.table import take_rows

_POSITION = "pcaqs_position"


class RowFilter:
    """A parsed `where`. `names` are the columns that it reads."""

    def __init__(self, settings: Settings, available: Sequence[str]) -> None:
        condition, self._values = duckdb.bind(settings.require("where"), settings.params)
        self._query = f"SELECT {_POSITION} FROM pcaqs_rows WHERE (\n{condition}\n) ORDER BY 1"
        with closing(duckdb.connect()) as connection:
            ((text,),) = connection.execute(
                "SELECT json_serialize_sql(?)", [self._query]
            ).fetchall()
        parsed = json.loads(text)
        statements = parsed.get("statements", [])
        self._tree = statements[0]["node"].get("where_clause") if len(statements) == 1 else None
        if self._tree is None:
            raise SettingsError(
                f"where is not one SQL condition: {parsed.get('error_message', 'it holds more')}. "
                "Write it like: day >= :start AND amount > 0"
            )
        references = [[name.casefold() for name in names] for names in _references(self._tree)]
        mentioned = {names[0] for names in references}
        self.names = [name for name in available if name.casefold() in mentioned]
        if len({name.casefold() for name in self.names}) < len(self.names):
            raise SettingsError(f"where cannot tell {self.names} apart, since SQL ignores case.")
        self._available = available

    def bounds(self, schema: pa.Schema) -> list[Bound]:
        """Conditions that every matching row meets, by which a source may skip files."""
        return list(bounds_in(self._tree, self._values, [schema.field(n) for n in self.names]))

    def apply(self, pieces: Iterable[Rows], schema: pa.Schema, kept: list[str]) -> Iterator[Rows]:
        """The matching rows, with the columns `kept`."""
        with closing(duckdb.connect()) as connection:
            # Arrow would evaluate pushed filters by its own rules for NaN and time zones.
            connection.execute("SET disabled_optimizers = 'filter_pushdown'")
            connection.execute("SET enable_external_access = false")
            nothing = pa.Table.from_batches([], schema)
            self._matching(connection, nothing)  # A mistake fails before any read.
            for piece in pieces:
                yield take_rows(pa.table(piece.select(kept)), self._matching(connection, piece))

    def _matching(self, connection: duckdb.Connection, piece: Rows) -> np.ndarray:
        columns = {name: piece[name] for name in self.names}
        with duckdb.errors_as(SettingsError, "evaluate where"):
            connection.register(
                "pcaqs_rows", pa.table({**columns, _POSITION: np.arange(len(piece))})
            )
            try:
                return stoppable(
                    lambda: connection.execute(self._query, self._values).fetchnumpy()[_POSITION],
                    connection.interrupt,
                )
            except Exception as error:
                if "Referenced column" in str(error):
                    names = (names[0] for names in _references(self._tree))
                    known = {name.casefold() for name in self.names}
                    unknown = [name for name in names if name.casefold() not in known]
                    check_columns("where", unknown, self._available)
                raise


def _references(tree: Any) -> Iterator[list[str]]:
    if isinstance(tree, dict) and tree.get("class") == "COLUMN_REF":
        yield tree["column_names"]
    elif isinstance(tree, dict | list):
        for child in tree.values() if isinstance(tree, dict) else tree:
            yield from _references(child)
