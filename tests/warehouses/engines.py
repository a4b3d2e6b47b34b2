"""One way to fill tables in every engine."""

from collections.abc import Callable
from dataclasses import dataclass

import pytest
import sqlglot
from sqlglot import exp

from pcaqs_airflow.io.sql.statements import literal

NEED_HOOKS = ["postgres_hook", "clickhouse", "spark", "snowflake", "bigquery"]
ALL = ["postgres", "mariadb", "duckdb", "sqlite", *NEED_HOOKS]


def on(*names):
    return pytest.mark.parametrize("engine", names, indirect=True)


@dataclass(frozen=True)
class Engine:
    """`schema` goes before each table's name, where the connection has no default."""

    dialect: str
    uri: str
    execute: Callable[[str], object]
    schema: str = ""

    def table(self, name):
        return f"{self.uri}?table={self.schema}{name}"

    def sql(self, text):
        """DuckDB's SQL in this engine's dialect. `@name` is a table."""
        tree = sqlglot.parse_one(text.replace("@", self.schema), "duckdb")
        if self.dialect == "clickhouse" and isinstance(tree, exp.Create):
            engine = exp.EngineProperty(this=exp.var("MergeTree ORDER BY tuple()"))
            tree.set("properties", exp.Properties(expressions=[engine]))
        return tree.sql(self.dialect)

    def run(self, *statements):
        for statement in statements:
            self.execute(self.sql(statement))

    def insert(self, name, *rows):
        spelled = (", ".join(literal(value, self.dialect) for value in row) for row in rows)
        self.execute(f"INSERT INTO {self.schema}{name} VALUES ({'), ('.join(spelled)})")

    def name(self, column):
        """The name that the engine gives to an unquoted column."""
        return column.upper() if self.dialect == "snowflake" else column

    def create_trips(self, thousands=20):
        """A table of made-up trips, whose columns are hashes of the row's number."""
        self.run("CREATE TABLE @digits (d BIGINT)")
        self.insert("digits", *([digit] for digit in range(10)))
        self.run(
            f"""CREATE TABLE @trips AS SELECT id, h1 % 500 AS rider,
                CAST(h2 * h2 / 1000000.0 + h3 / 100.0 AS DOUBLE) AS fare,
                CASE WHEN h1 % 10 > 0 THEN CAST(h3 / 7.0 AS DOUBLE) END AS miles,
                CAST(h4 / 100.0 AS DECIMAL(8, 2)) AS tip,
                CASE WHEN h4 % 200 = 0 THEN 'rare' WHEN h4 % 7 < 3 THEN 'north'
                    WHEN h4 % 7 < 5 THEN 'North' WHEN h4 % 7 < 6 THEN 'it''s' END AS area
            FROM (SELECT id, {", ".join(_hash(n) for n in range(1, 5))} FROM (
                SELECT a.d + 10 * b.d + 100 * c.d + 1000 * e.d + 10000 * f.d AS id
                FROM @digits a CROSS JOIN @digits b CROSS JOIN @digits c CROSS JOIN @digits e
                CROSS JOIN @digits f) numbers WHERE id < {1000 * thousands}) hashes"""
        )


def _hash(n):
    return f"(((id + {n * 7919}) * (id + {n * 104729})) % 1000003 * {n * 611953}) % 10007 AS h{n}"


class SparkConnection:
    """The part of databricks-sql-connector that is used, as a connection and as its cursor."""

    def __init__(self, spark):
        self._spark, self._rows = spark, None

    def cursor(self):
        return SparkConnection(self._spark)

    def execute(self, text):
        from databricks.sql.exc import ServerOperationError
        from pyspark.errors import PySparkException

        try:
            self._rows = self._spark.sql(text).toArrow()
        except PySparkException as error:
            raise ServerOperationError(str(error)) from None

    def fetchall_arrow(self):
        return self._rows

    def fetchmany_arrow(self, size):
        rows, self._rows = self._rows[:size], self._rows[size:]
        return rows

    def close(self):
        pass
