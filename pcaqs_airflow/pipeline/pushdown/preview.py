"""What a run would do in a database, for a dry run."""

from __future__ import annotations

from dataclasses import dataclass
from textwrap import shorten

import pyarrow as pa

from pcaqs_airflow.config import Settings
from pcaqs_airflow.io.sql import statements as sql
from pcaqs_airflow.io.sql.pushdown_queries import FUNCTIONS, Queries
from pcaqs_airflow.io.sql.source import DatabaseSource, SourceRows
from pcaqs_airflow.pipeline.pushdown.reading import choose_plan

_PILOT_ROWS = 50_000
_LONGEST_SHOWN = 4_000


@dataclass(frozen=True)
class Preview:
    """The figures of a first run.

    Attributes:
        pilot: A small random sample of the rows, or of whole entities.
        is_random: False if the dialect is unknown, so that the pilot is only the first rows.
        statements: The SQL that would run, with `:name` in place of each parameter's value.
        rows_fetched, bytes_fetched: About how much would be copied to the workdir.
        no_pushdown: Why the whole table would be read, or None if it would not.
    """

    pilot: pa.Table
    is_random: bool
    source_rows: int
    statements: list[str]
    rows_fetched: int
    bytes_fetched: int
    no_pushdown: str | None


def preview(
    source: DatabaseSource, settings: Settings, followed: pa.Table | None = None
) -> Preview:
    """Count the table and draw a small pilot. `followed` has the keys of the followed sample."""

    def look(rows: SourceRows) -> Preview:
        plan, reason = choose_plan(rows, settings, followed, None)
        queries = Queries(rows, rows.schema, settings.seed % 2**31)
        total = plan.rows if plan else int(rows.result(queries.class_counts(()))[0][0].as_py())
        pilot = _pilot(queries, total, settings.entity_columns)
        trees = [plan.counting, rows.fetching(plan.condition)] if plan else [rows.fetching()]
        statements = [_shown(sql.to_sql(tree, rows.dialect), source, rows) for tree in trees]
        if plan:
            statements.append(
                "-- Then one GROUP BY counts the table, in bins fitted to those rows."
            )
        fetched = plan.expected_rows if plan else total
        size = round(fetched * pilot.nbytes / max(len(pilot), 1))
        return Preview(pilot, rows.dialect in FUNCTIONS, total, statements, fetched, size, reason)

    return source.read(look)


def _pilot(queries: Queries, total: int, entity_columns: tuple[str, ...]) -> pa.Table:
    rows, condition = queries.rows, None
    if total > _PILOT_ROWS and rows.dialect in FUNCTIONS:
        rate = _PILOT_ROWS / total
        at_random = queries.at_random(queries.constant(rate))
        condition = queries.by_hash(entity_columns, rate) if entity_columns else at_random
    parts: list[pa.Table] = []
    for batch in rows.batches(condition):
        parts.append(pa.table(batch))
        if sum(map(len, parts)) > 2 * _PILOT_ROWS:
            break
    return pa.concat_tables(parts or [rows.schema.empty_table()], promote_options="permissive")


def _shown(statement: str, source: DatabaseSource, rows: SourceRows) -> str:
    written = (source.config.query, source.config.where)
    for bound, text in zip(source.user_sql(rows.dialect), written, strict=True):
        statement = statement.replace(f"(\n{bound}\n)", f"(\n{text}\n)") if text else statement
    return statement if len(statement) < _LONGEST_SHOWN else shorten(statement, _LONGEST_SHOWN)
