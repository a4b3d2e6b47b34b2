"""What differs between Snowflake, BigQuery and Databricks when a table is written."""

from __future__ import annotations

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar

import pyarrow as pa
import pyarrow.parquet as pq

from pcaqs_airflow.io.sql import statements as sql
from pcaqs_airflow.io.sql.drivers.dbapi import Driver
from pcaqs_airflow.io.sql.types import decimal_type

_MODULUS = 1_000_000_007  # Keeps a sum of hashes within 64 bits.
_STATEMENT_CHARACTERS = 2**22
_NAIVE, _ZONED = pa.timestamp("us"), pa.timestamp("us", "UTC")
_COMMON = {pa.bool_(): "BOOLEAN", pa.date32(): "DATE", pa.string(): "STRING"}


@dataclass(frozen=True)
class Loader(ABC):
    """Writes tables on an open connection. A table is given as the parts of its name.

    Attributes:
        types: The SQL type of each Arrow type that the warehouse holds, apart from decimals.
        row_hash: SQL that makes a whole number from the columns `{}`.
        comment_clause: The part of CREATE TABLE that gives the comment `{}`.
    """

    driver: Driver
    title: ClassVar[str]
    types: ClassVar[dict[pa.DataType, str]]
    row_hash: ClassVar[str]
    comment_clause: ClassVar[str]

    def name(self, table: Sequence[str]) -> str:
        """A table's name in SQL."""
        return sql.qualified(table, self.driver.dialect)

    def columns(self, names: Iterable[str]) -> str:
        """A list of columns in SQL."""
        return ", ".join(sql.quote(name, self.driver.dialect) for name in names)

    def text(self, value: str) -> str:
        """A string in SQL."""
        return sql.literal(value, self.driver.dialect)

    def sql_type(self, kind: pa.DataType) -> str | None:
        """The type of a column that holds `kind`, if there is one."""
        if pa.types.is_decimal128(kind):
            return f"DECIMAL({kind.precision}, {kind.scale})"
        return self.types.get(kind)

    def column_types(self, table: Sequence[str]) -> dict[str, pa.DataType]:
        """A table's columns, or none if it does not exist."""
        return {c.name: c.type for c in self.driver.describe_table(self.name(table))}

    def create_staging(self, table: Sequence[str], columns: str) -> None:
        """Create an empty table for the length of a publication."""
        self.driver.run(f"DROP TABLE IF EXISTS {self.name(table)}")
        self.driver.run(f"CREATE TABLE {self.name(table)} ({columns})")

    def create(self, table: Sequence[str], comment: str, query: str) -> None:
        """Create a table with its comment and the rows of `query`, in one commit."""
        clause = self.comment_clause.format(self.text(comment))
        self.driver.run(f"CREATE TABLE {self.name(table)} {clause} AS {query}")

    def counts(self, table: Sequence[str], names: Iterable[str] = ()) -> list[int]:
        """The number of rows, and then of values that are not null in each of `names`."""
        return self._numbers(["COUNT(*)", *(f"COUNT({self.columns([n])})" for n in names)], table)

    def checksum(self, table: Sequence[str], names: Iterable[str]) -> str:
        """A sum of the hashes of the rows' columns `names`."""
        row = self.row_hash.format(self.columns(sorted(names)))
        return str(self._numbers([f"SUM(MOD({row}, {_MODULUS}))"], table)[0])

    def _numbers(self, aggregates: list[str], table: Sequence[str]) -> list[int]:
        listed = ", ".join(f"{text} AS n{place}" for place, text in enumerate(aggregates))
        found = pa.concat_tables(self.driver.batches(f"SELECT {listed} FROM {self.name(table)}"))
        return [int(column[0].as_py() or 0) for column in found.columns]

    def set_comment(self, table: Sequence[str], comment: str) -> None:
        """Replace a table's comment."""
        self.driver.run(f"COMMENT ON TABLE {self.name(table)} IS {self.text(comment)}")

    @abstractmethod
    def comment(self, table: Sequence[str]) -> str | None:
        """A table's comment."""

    @abstractmethod
    def append(self, table: Sequence[str], rows: pa.Table) -> None:
        """Add rows that have all of the table's columns."""

    @abstractmethod
    def overwrite(self, table: Sequence[str], columns: str, query: str) -> None:
        """Replace a table's rows by those of `query`, in one commit."""


class SnowflakeLoader(Loader):
    """Uploads Parquet files to a temporary stage."""

    title = "Snowflake"
    row_hash = "HASH({})"
    comment_clause = "COMMENT = {}"
    types = _COMMON | {
        pa.int64(): "BIGINT",
        pa.float64(): "DOUBLE",
        pa.binary(): "BINARY",
        pa.time64("us"): "TIME",
        _NAIVE: "TIMESTAMP_NTZ",
        _ZONED: "TIMESTAMP_TZ",
    }

    def comment(self, table: Sequence[str]) -> str | None:
        schema = self.text(table[-2]) if len(table) > 1 else "CURRENT_SCHEMA()"
        catalog = f"{self.name(table[:-2])}." if len(table) > 2 else ""
        query = f"""SELECT comment FROM {catalog}information_schema.tables
            WHERE table_schema = {schema} AND table_name = {self.text(table[-1])}"""
        return next((found[0][0].as_py() for found in self.driver.batches(query) if found), None)

    def append(self, table: Sequence[str], rows: pa.Table) -> None:
        stage = self.name([*table[:-1], "PCAQS_FILES"])
        self.driver.run(f"CREATE OR REPLACE TEMPORARY STAGE {stage}")
        with _parquet_file(rows) as file:
            self.driver.run(f"PUT {self.text(f'file://{file}')} @{stage} AUTO_COMPRESS = FALSE")
        self.driver.run(
            f"""COPY INTO {self.name(table)} FROM @{stage}
            FILE_FORMAT = (TYPE = PARQUET USE_LOGICAL_TYPE = TRUE BINARY_AS_TEXT = FALSE)
            MATCH_BY_COLUMN_NAME = CASE_INSENSITIVE"""
        )
        self.driver.connection.commit()

    def overwrite(self, table: Sequence[str], columns: str, query: str) -> None:
        self.driver.run("BEGIN")
        try:
            self.driver.run(f"DELETE FROM {self.name(table)}")
            self.driver.run(f"INSERT INTO {self.name(table)} ({columns}) {query}")
            self.driver.run("COMMIT")
        except BaseException:
            self.driver.recover()  # Any later DDL would commit the DELETE.
            raise


class BigQueryLoader(Loader):
    """Uploads Parquet files in load jobs, which are free."""

    title = "BigQuery"
    row_hash = "FARM_FINGERPRINT(TO_JSON_STRING(STRUCT({})))"
    comment_clause = "OPTIONS (description = {})"
    types = _COMMON | {
        pa.int64(): "INT64",
        pa.float64(): "FLOAT64",
        pa.binary(): "BYTES",
        pa.time64("us"): "TIME",
        _NAIVE: "DATETIME",
        _ZONED: "TIMESTAMP",
    }

    def sql_type(self, kind: pa.DataType) -> str | None:
        if not pa.types.is_decimal(kind):
            return self.types.get(kind)
        whole_digits = kind.precision - kind.scale
        name = "NUMERIC" if kind.scale <= 9 and whole_digits <= 29 else "BIGNUMERIC"
        fits = 0 <= kind.scale <= 38 and whole_digits <= 38
        return f"{name}({kind.precision}, {kind.scale})" if fits else None

    def column_types(self, table: Sequence[str]) -> dict[str, pa.DataType]:
        types = super().column_types(table)
        # A query's result does not show a column's own digits, to which an INSERT would round.
        limited = [field for field in self._table(table).schema if field.precision] if types else []
        return types | {f.name: decimal_type(f.precision, f.scale or 0) for f in limited}

    def _table(self, table: Sequence[str]) -> Any:
        return self.driver.connection.get_table(".".join(table))

    def comment(self, table: Sequence[str]) -> str | None:
        return self._table(table).description

    def set_comment(self, table: Sequence[str], comment: str) -> None:
        found = self._table(table)
        found.description = comment
        self.driver.connection.update_table(found, ["description"])

    def append(self, table: Sequence[str], rows: pa.Table) -> None:
        from google.cloud.bigquery import LoadJobConfig

        found = self._table(table)
        config = LoadJobConfig(source_format="PARQUET", schema=found.schema)
        with _parquet_file(rows) as path, path.open("rb") as file:
            self.driver.connection.load_table_from_file(file, found, job_config=config).result()

    def overwrite(self, table: Sequence[str], columns: str, query: str) -> None:
        self.driver.run(
            f"""BEGIN TRANSACTION;
            DELETE FROM {self.name(table)} WHERE TRUE;
            INSERT INTO {self.name(table)} ({columns}) {query};
            COMMIT TRANSACTION"""
        )


class DatabricksLoader(Loader):
    """Sends rows as SQL, which needs no volume or bucket."""

    title = "Databricks"
    row_hash = "xxhash64({})"
    comment_clause = "COMMENT {}"
    types = _COMMON | {
        pa.int8(): "TINYINT",
        pa.int16(): "SMALLINT",
        pa.int32(): "INT",
        pa.int64(): "BIGINT",
        pa.float32(): "FLOAT",
        pa.float64(): "DOUBLE",
        pa.binary(): "BINARY",
        _NAIVE: "TIMESTAMP_NTZ",
        _ZONED: "TIMESTAMP",
    }

    def comment(self, table: Sequence[str]) -> str | None:
        described = self.driver.batches(f"DESCRIBE TABLE EXTENDED {self.name(table)}")
        lines = [tuple(line.values())[:2] for part in described for line in part.to_pylist()]
        details = [name for name, _ in lines].index("# Detailed Table Information")
        return dict(lines[details:]).get("Comment")

    def append(self, table: Sequence[str], rows: pa.Table) -> None:
        held: list[str] = []
        size = 0
        for batch in rows.to_batches(1024):
            for row in zip(*(column.to_pylist() for column in batch.columns), strict=True):
                held.append(f"({', '.join(map(self._value, row))})")
                if (size := size + len(held[-1])) > _STATEMENT_CHARACTERS:
                    self._insert(table, held)
                    held, size = [], 0
        if held:
            self._insert(table, held)

    def _insert(self, table: Sequence[str], rows: list[str]) -> None:
        self.driver.run(f"INSERT INTO {self.name(table)} VALUES {', '.join(rows)}")

    def _value(self, value: object) -> str:
        if isinstance(value, datetime) and not value.tzinfo:
            return f"TIMESTAMP_NTZ '{value}'"
        if isinstance(value, str) and "\0" in value:
            return f"CAST(X'{value.encode().hex()}' AS STRING)"
        return sql.literal(value, self.driver.dialect)

    def overwrite(self, table: Sequence[str], columns: str, query: str) -> None:
        self.driver.run(f"INSERT OVERWRITE TABLE {self.name(table)} ({columns}) {query}")


LOADERS: dict[str, type[Loader]] = {
    "snowflake": SnowflakeLoader,
    "bigquery": BigQueryLoader,
    "databricks": DatabricksLoader,
}


@contextmanager
def _parquet_file(rows: pa.Table) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(rows, Path(folder, "rows.parquet"))
        yield Path(folder, "rows.parquet")
