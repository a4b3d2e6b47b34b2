"""CSV, TSV and JSON Lines files as one typed table."""

from __future__ import annotations

import logging
import re
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa

from pcaqs_airflow.config import SourceConfig
from pcaqs_airflow.engines import Engine
from pcaqs_airflow.errors import SourceError
from pcaqs_airflow.io.columns import check_columns
from pcaqs_airflow.io.duckdb.connection import connect
from pcaqs_airflow.io.files.data_file import DataFile
from pcaqs_airflow.io.files.listing import Files, listed
from pcaqs_airflow.io.files.partitions import partition_fields
from pcaqs_airflow.io.filters.scan import Scan
from pcaqs_airflow.io.parquet.unifying import check_related
from pcaqs_airflow.io.retyping import conform
from pcaqs_airflow.io.snapshot import Snapshot, SnapshotTable
from pcaqs_airflow.io.text.column_types import Column, decide, formats
from pcaqs_airflow.io.text.csv_files import CsvFile
from pcaqs_airflow.io.text.reading import JsonFiles, MalformedError, Reader
from pcaqs_airflow.storage import Location

log = logging.getLogger(__name__)

_STAYS_TEXT = (
    "Column %r stays text, since it may hold codes or has no one clear reading as numbers or "
    "dates. read_options can set types, decimal_separator, dateformat or nullstr."
)


def extract_text(
    root: Location,
    files: Files,
    form: str,
    options: Mapping[str, Any],
    config: SourceConfig,
    folder: Location,
    engine: Engine,
    previous: Snapshot | None = None,
) -> SnapshotTable:
    """Copy the rows of text files to `folder`, as Parquet."""
    if not (filled := [file for file in listed(root, files) if file.size]):
        raise SourceError(f"{root} is empty. Check the path, and what writes it.")
    with connect(workers=getattr(engine, "workers", None)) as connection:
        reader = Reader(connection, root, form, options)
        if form == "csv" and not any(map(options.get, ["skip_footer", "null_padding"])):
            with suppress(MalformedError), reader.explained():
                return _TextTable(reader, filled, config, "").extract(folder, engine)
        with TemporaryDirectory(prefix="pcaqs-") as scratch, reader.explained():
            return _TextTable(reader, filled, config, scratch).extract(folder, engine)


class _RevisedError(Exception):
    """Later rows contradict the types that earlier rows were given."""


class _TextTable:
    def __init__(self, reader: Reader, files: list[DataFile], config: SourceConfig, scratch: str):
        self.root, self.files, paths = reader.root, files, [file.path for file in files]
        json = JsonFiles(reader, paths) if reader.form == "json" else None
        self.texts = {path: json or CsvFile(reader, path, scratch) for path in paths}
        held = {name: kind for text in self.texts.values() for name, kind in text.columns.items()}
        check_columns("read_options' types", given := reader.given.get("types", {}), list(held))
        types = {field.name: field.type for field in partition_fields(f.partition for f in files)}
        self.scan = Scan(list(held | types), config)
        check_related({path: list(t.columns) for path, t in self.texts.items()}, self.scan.names)
        nothing = ", ".join(f"NULL::{reader.connection.sqltype(kind)}" for kind in held.values())
        types |= zip(
            held, reader.connection.sql(f"SELECT {nothing}").arrow().schema.types, strict=True
        )
        self.raw = pa.schema({name: types[name] for name in self.scan.names})
        delimiter, mark = self.texts[paths[0]].delimiter, reader.given.get("decimal_separator")
        self.formats, self.mark = formats(delimiter, mark), mark or "." * (delimiter != ";")
        # In JSON a string stays one, unless it is a time.
        times = [item for item in self.formats.items() if item[0].startswith(("ISO", "text"))]
        self.columns = {
            name: Column(times if json and name in json.strings else list(self.formats.items()))
            for name in self.scan.names
            if held.get(name) == "VARCHAR" and name not in given
        }
        self.chosen, self.nulls = decide(self.columns, self.mark)

    def extract(self, folder: Location, engine: Engine) -> SnapshotTable:
        next(self.read(self.files[0], survey=True), None)
        while True:  # The first rows nearly always settle the types, and then one pass is enough.
            types = {name: self.formats[format].type for name, format in self.chosen.items()}
            schema = pa.schema(
                {field.name: types.get(field.name, field.type) for field in self.raw}
            )
            with suppress(_RevisedError):
                table = self.scan.extract_files(self.files, self.read, schema, folder, engine)
                break
            deque((rows for file in self.files for rows in self.read(file, survey=True)), maxlen=0)
        for name, column in self.columns.items():
            if self.chosen[name] == "text" and (column.doubted or len(column.formats) > 1):
                log.warning(_STAYS_TEXT, name)
        # Spreadsheets end their lines with separators, which make columns that hold nothing.
        blank = {
            n for n, f in self.chosen.items() if f == "empty" and re.fullmatch(r"column\d+", n)
        }
        schema = pa.schema([f for f in table.schema if f.name not in blank] or table.schema)
        snapshot = replace(table.snapshot, serialized_schema=schema.serialize().to_pybytes())
        return replace(table, snapshot=snapshot)

    def read(self, file: DataFile, survey: bool = False) -> Iterator[pa.Table]:
        try:
            for batch in self.texts[file.path].batches(file.path, nulls := self.nulls):
                rows, before = conform(batch, self.raw, file.partition), self.chosen
                typed = {
                    n: c.read(rows[n].combine_chunks(), nulls) for n, c in self.columns.items()
                }
                self.chosen, self.nulls = decide(self.columns, self.mark)
                if (self.chosen, self.nulls) != (before, nulls) and not survey:
                    raise _RevisedError
                kept = {n: typed[n] for n in typed if self.chosen[n] not in ("text", "empty")}
                yield pa.table({name: kept.get(name, rows[name]) for name in self.raw.names})
        finally:
            file.check_unchanged(self.root)
