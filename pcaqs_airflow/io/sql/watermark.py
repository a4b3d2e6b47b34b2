"""The new rows of an append-only table: those past the last run's largest value in one column."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import TYPE_CHECKING, Any

import pyarrow as pa
from sqlglot import exp

from pcaqs_airflow.errors import SettingsError, SourceError
from pcaqs_airflow.io.columns import check_columns
from pcaqs_airflow.io.declared import EXACT_NUMERIC
from pcaqs_airflow.io.driver_errors import TransientError
from pcaqs_airflow.io.extract import Rows
from pcaqs_airflow.io.sql import statements as sql

if TYPE_CHECKING:
    from pcaqs_airflow.io.sql.source import SourceRows

_PARSERS: dict[str, Callable[[str], Any]] = {
    "int": int,
    "float": float,
    "Decimal": Decimal,
    "str": str,
    "date": date.fromisoformat,
    "datetime": datetime.fromisoformat,
}


@dataclass(frozen=True)
class Watermark:
    """The largest value in a column, and how many rows the table had with it."""

    column: str
    value: Any
    rows: int

    def to_json(self) -> str:
        """The form that a snapshot stores."""
        return json.dumps({**vars(self), "type": type(self.value).__name__}, default=str)

    @classmethod
    def from_json(cls, text: str) -> Watermark:
        """The opposite of `to_json`."""
        fields = json.loads(text)
        return cls(fields["column"], _PARSERS[fields["type"]](fields["value"]), fields["rows"])

    def covers(self, dialect: str) -> exp.Expr:
        """The condition that a row is at or below this watermark."""
        column = sql.column(self.column)
        if isinstance(self.value, datetime):  # The database may hold nanoseconds.
            later = self.value + timedelta(microseconds=1)
            return column < sql.verbatim(sql.literal(later, dialect))
        return column <= sql.verbatim(sql.literal(self.value, dialect))


def measure_watermark(rows: SourceRows, name: str, old: Watermark | None) -> Watermark | None:
    """The table's watermark now, or None if it is empty. `old` must still cover the same rows."""
    check_columns("watermark", [name], rows.schema.names)
    column = sql.column(name)
    is_old = exp.case().when(old.covers(rows.dialect), "1") if old else exp.Literal.number(1)
    counts = [exp.Count(this=what, big_int=True) for what in (exp.Star(), column, is_old)]
    found = rows.result(rows.select(*counts, exp.Max(this=column)))
    total, present, covered = (int(values[0].as_py()) for values in found.columns[:3])
    if present < total:
        raise SourceError(
            f"The watermark column {name!r} is null in {total - present:,} rows, so nothing shows "
            "whether they are new. Fill it, leave them out with where, or use key instead."
        )
    if old and covered != old.rows:
        raise SourceError(
            f"The table is not append-only: it had {old.rows:,} rows up to the last run's largest "
            f"{name!r}, and now has {covered:,}. Rows were deleted or arrived late. Run once with "
            "full_refresh, or use key in place of watermark."
        )
    return Watermark(name, _largest(found[3], rows.schema.field(name)), total) if total else None


def _largest(found: pa.ChunkedArray, field: pa.Field) -> Any:
    if pa.types.is_timestamp(found.type):
        found = found.cast(pa.timestamp("us", found.type.tz), safe=False)
    value = found[0].as_py()
    if pa.types.is_decimal(field.type) or field.type == EXACT_NUMERIC:
        return Decimal(value)
    if type(value).__name__ not in _PARSERS:
        raise SettingsError(
            f"watermark names {field.name!r}, of type {field.type}. Name a column of numbers, "
            "dates, timestamps or text."
        )
    return value


def rows_past_watermark(
    rows: SourceRows, name: str, stored: str | None
) -> tuple[Iterable[Rows], str | None]:
    """The rows past the `stored` watermark, and the new watermark to store."""
    old = Watermark.from_json(stored) if stored else None
    if old and old.column != name:
        raise SettingsError(
            f"watermark was {old.column!r} and is now {name!r}. Run once with full_refresh."
        )
    new = measure_watermark(rows, name, old)
    if new is None or (old and old.rows == new.rows):
        return [], stored
    where = new.covers(rows.dialect)  # Rows that arrive from now on belong to the next run.
    if old:  # A plain comparison, unlike NOT, lets a warehouse skip the old partitions.
        below = old.covers(rows.dialect)
        above = exp.GTE if isinstance(below, exp.LT) else exp.GT
        where = exp.and_(above(**below.args), where)
    return _exactly(rows.batches(where), new.rows - (old.rows if old else 0)), new.to_json()


def _exactly(batches: Iterable[Rows], expected: int) -> Iterator[Rows]:
    """A database without snapshots may change between the count and the read."""
    for batch in batches:
        expected -= len(batch)
        yield batch
    if expected:
        raise TransientError("Rows below the watermark changed while they were read.")
