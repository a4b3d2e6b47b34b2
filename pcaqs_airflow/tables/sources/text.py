"""CSV, TSV and JSON Lines as one typed table."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from pcaqs_airflow.engines import Engine
from pcaqs_airflow.errors import SettingsError, SourceError
from pcaqs_airflow.settings import Settings
from pcaqs_airflow.storage import Location
from pcaqs_airflow.tables.address import check_option_names
from pcaqs_airflow.tables.columns import check_columns
from pcaqs_airflow.tables.parquet import FileReader, ParquetTable, conform
from pcaqs_airflow.tables.sources import drift
from pcaqs_airflow.tables.sources import text_values as values
from pcaqs_airflow.tables.sources.listing import Files
from pcaqs_airflow.tables.sources.partitions import partition_fields
from pcaqs_airflow.tables.sources.pinning import describe, listed
from pcaqs_airflow.tables.sources.scan import Scan
from pcaqs_airflow.tables.sources.text_files import UNNAMED, TextFile, TextReader
from pcaqs_airflow.tables.systems import duckdb

log = logging.getLogger(__name__)

_OPTIONS = {
    "csv": [
        *("format", "delim", "quote", "escape", "header", "skip", "comment", "null_padding"),
        *("names", "types", "nullstr", "decimal_separator", "dateformat", "timestampformat"),
        *("encoding", "compression", "max_line_size"),
    ],
    "json": [
        *("format", "types", "dateformat", "timestampformat"),
        *("compression", "maximum_object_size"),
    ],
}
_SYNONYMS = {"sep": "delim", "delimiter": "delim"}


def extract_text(
    root: Location,
    files: Files,
    form: str,
    options: Mapping[str, Any],
    settings: Settings,
    extract: Location,
    engine: Engine,
) -> ParquetTable:
    options = _checked(options, form)
    decimal_mark = options.pop("decimal_separator", None)
    pinned = [file for file in listed(root, files) if file.size]
    if not pinned:
        raise SourceError(f"{root} is empty. Check the path, and what writes it.")
    with closing(duckdb.connect(workers=settings.workers)) as connection:
        reader = TextReader(connection, root)
        texts = (
            [reader.csv(f, options) for f in pinned]
            if form == "csv"
            else reader.json(pinned, options)
        )
        table = _TextTable(root, reader, texts, options, decimal_mark, settings)
        try:
            return table.with_measurements_parsed().extract(False, extract, engine)
        except (values.MisfitError, SourceError) as error:
            if isinstance(error, SourceError) and "Conversion Error" not in str(error):
                raise
        log.info("The first rows do not settle the column types, so all rows are surveyed.")
        return table.with_floats_unparsed().extract(True, extract, engine)


def _checked(options: Mapping[str, Any], form: str) -> dict[str, Any]:
    checked = {_SYNONYMS.get(name, name): value for name, value in options.items()}
    check_option_names(f"For {form.upper()}, read_options", checked, _OPTIONS[form])
    if checked.get("decimal_separator") not in (None, ".", ","):
        raise SettingsError('In read_options, decimal_separator must be "." or ",".')
    if not isinstance(checked.get("types", {}), Mapping):
        raise SettingsError('In read_options, types must be a mapping, such as {"zip": "VARCHAR"}.')
    if (markers := checked.get("nullstr")) is not None:
        checked["nullstr"] = ["", *map(str, markers if isinstance(markers, list) else [markers])]
    return checked


@dataclass(frozen=True)
class _TextTable:
    root: Location
    reader: TextReader
    files: Sequence[TextFile]
    options: Mapping[str, Any]
    decimal_mark: str | None
    settings: Settings

    def extract(self, survey_all: bool, folder: Location, engine: Engine) -> ParquetTable:
        """Without `survey_all` the first rows choose the types, and MisfitError says they erred."""
        held = self._held_types()
        partitions = {f.name: f for f in partition_fields(t.pinned.partition for t in self.files)}
        scan = Scan(list({**held, **partitions}), self.settings)
        arrow = {kind: self.reader.arrow_type(kind) for kind in set(held.values())}
        raw = pa.schema(
            [pa.field(n, arrow[held[n]]) if n in held else partitions[n] for n in scan.names]
        )
        chosen = self._choose({n: held[n] for n in scan.names if n in held}, raw, survey_all)
        typed = pa.schema(
            [f.with_type(chosen[f.name].type) if f.name in chosen else f for f in raw]
        )
        pieces = (self._typed(piece, chosen, typed) for piece in self._pieces(raw))
        version = describe([file.pinned for file in self.files])
        table = scan.extract(pieces, typed, folder, engine, version)
        # Spreadsheets end their lines with separators that make columns of nothing.
        blank = {
            name for name in chosen if chosen[name] is values.EMPTY and UNNAMED.fullmatch(name)
        }
        schema = pa.schema(
            [field for field in table.schema if field.name not in blank] or table.schema
        )
        return replace(
            table, pin=replace(table.pin, serialized_schema=schema.serialize().to_pybytes())
        )

    def with_measurements_parsed(self) -> _TextTable:
        """DuckDB parses floats fastest, so it gets the columns that cannot be codes."""
        first = self.files[0]
        if first.reader != "read_csv" or self.decimal_mark == ",":
            return self
        texts = [name for name, kind in first.columns.items() if kind == "VARCHAR"]
        names = [name for name in texts if name not in self.settings.exclude]
        rows = next(self.reader.batches(first, names), None) if names else None
        measured = [name for name in names if rows and values.are_measurements(rows[name])]
        return self._retyped(dict.fromkeys(measured, "DOUBLE"))

    def with_floats_unparsed(self) -> _TextTable:
        """JSON's floats, to be read by the same careful rules as CSV's."""
        floats = [name for name, kind in self._held_types().items() if kind == "DOUBLE"]
        return self._retyped(dict.fromkeys(floats, "JSON"))

    def _retyped(self, types: Mapping[str, str]) -> _TextTable:
        types = {**types, **self.options.get("types", {})}
        files = []
        for file in self.files:
            columns = {name: types.get(name, kind) for name, kind in file.columns.items()}
            files.append(replace(file, arguments={**file.arguments, "columns": columns}))
        return replace(self, files=files)

    def _held_types(self) -> dict[str, str]:
        drift.check_related({str(self.root.at(f.pinned.path)): list(f.columns) for f in self.files})
        held = {name: kind for file in self.files for name, kind in file.columns.items()}
        check_columns("read_options' types", self.options.get("types", {}), list(held))
        return held

    def _choose(
        self, held: Mapping[str, str], raw: pa.Schema, survey_all: bool
    ) -> dict[str, values.Reading]:
        is_csv = self.files[0].reader == "read_csv"
        everything = values.readings(self.decimal_mark)
        # In JSON a string stays one, unless it is a time. Mixed columns have the type JSON.
        by_type = {"VARCHAR": everything if is_csv else values.TIMES, "JSON": everything}
        untyped = [name for name in held if name not in self.options.get("types", {})]
        survey = values.Survey({n: by_type[held[n]] for n in untyped if held[n] in by_type})
        for index, piece in enumerate(self._pieces(raw)):
            if is_csv and index == 0:
                self._check_header(piece)
            survey.add(piece)
            if not survey_all:
                break
        if ambiguity := survey.ambiguity():
            raise ambiguity if survey_all else values.MisfitError
        for name in survey.unordered_dates():
            if not survey_all:
                raise values.MisfitError
            log.warning(
                "Column %r stays text, since its dates could be day first or month first. To read "
                'them, set read_options to {"types": {"%s": "DATE"}, "dateformat": "%%d/%%m/%%Y"}.',
                name,
                name,
            )
        chosen = survey.choose()
        if is_csv and values.COMMA in chosen.values() and "DOUBLE" in map(held.get, untyped):
            raise values.MisfitError  # Both decimal marks occur, which the full survey reports.
        return chosen

    def _check_header(self, first: pa.Table) -> None:
        if {"header", "skip", "names"} & set(self.options):
            return
        if words := values.second_header(first):
            skip = self.files[0].arguments["skip"]
            raise SourceError(
                f"{self.root.at(self.files[0].pinned.path)} seems to have a second header row: "
                f"{', '.join(words[:3])} stand above columns of numbers. To take its names, set "
                f'read_options to {{"skip": {skip + 1}}}. To drop it, set {{"skip": {skip + 2}, '
                '"header": false, "names": [...]}. If it is data, set {"header": true}.'
            )

    def _pieces(self, raw: pa.Schema) -> Iterator[pa.Table]:
        for file in self.files:
            try:
                for batch in self.reader.batches(file, raw.names):
                    yield conform(batch, raw, file.pinned.partition)
            finally:
                FileReader(self.root).check_unchanged(file.pinned)

    def _typed(
        self, piece: pa.Table, chosen: Mapping[str, values.Reading], typed: pa.Schema
    ) -> pa.Table:
        columns = []
        for name, column in zip(piece.column_names, piece.columns, strict=True):
            if name in chosen:
                column = chosen[name].read(column.chunk(0))
            elif column.type == pa.float64() and name not in self.options.get("types", {}):
                values.refuse_inexact(column)
            columns.append(column)
        return pa.Table.from_arrays(columns, schema=typed)
