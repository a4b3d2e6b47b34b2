"""CSV, TSV and JSON Lines as one typed table."""

from __future__ import annotations

import codecs
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa

from pcaqs_airflow.config import Settings
from pcaqs_airflow.engines import Engine
from pcaqs_airflow.errors import SettingsError, SourceError
from pcaqs_airflow.io.address import check_option_names
from pcaqs_airflow.io.columns import check_columns
from pcaqs_airflow.io.duckdb import connection as duckdb
from pcaqs_airflow.io.files.listing import Files
from pcaqs_airflow.io.files.partitions import partition_fields
from pcaqs_airflow.io.filters.scan import Scan
from pcaqs_airflow.io.parquet import unifying
from pcaqs_airflow.io.parquet.files import FileReader, SnapshotFile, conform
from pcaqs_airflow.io.parquet.footers import describe, listed
from pcaqs_airflow.io.snapshot import SnapshotTable
from pcaqs_airflow.io.text import csv_files, json_files, values
from pcaqs_airflow.io.text.csv_files import UNNAMED, CsvFile, RawCsv
from pcaqs_airflow.io.text.reading import MalformedError, TextFile, TextReader
from pcaqs_airflow.io.text.survey import Survey
from pcaqs_airflow.storage import Location

log = logging.getLogger(__name__)

_OPTIONS = {
    "csv": [
        *("format", "delim", "quote", "escape", "header", "skip", "comment", "null_padding"),
        *("names", "types", "nullstr", "decimal_separator", "dateformat", "timestampformat"),
        *("encoding", "compression", "max_line_size", "skip_footer"),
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
) -> SnapshotTable:
    options = _checked(options, form)
    decimal_mark = options.pop("decimal_separator", None)
    pinned = [file for file in listed(root, files) if file.size]
    if not pinned:
        raise SourceError(f"{root} is empty. Check the path, and what writes it.")
    job = _Extraction(options.get("types", {}), decimal_mark, settings, extract, engine)
    with closing(duckdb.connect(workers=settings.workers)) as connection:
        if form == "json":
            return _from_json(job, TextReader(connection, root, json_files.ADVICE), pinned, options)
        reader = TextReader(connection, root, csv_files.ADVICE)
        return _from_csv(job, [RawCsv(reader, file, options) for file in pinned])


def _from_json(
    job: _Extraction, reader: TextReader, pinned: list[SnapshotFile], options: Mapping[str, Any]
) -> SnapshotTable:
    with suppress(json_files.NotUniformError, values.MisfitError):
        files = json_files.presumed_uniform(reader, pinned, options, job.settings.workers != 1)
        with suppress(values.MisfitError):
            return job.run(files)
        return job.run(files, survey_all=True)
    log.info("The first lines do not settle the keys and types, so all lines are surveyed.")
    files = json_files.surveyed(reader, pinned, options)
    with suppress(values.MisfitError):
        return job.run(files)
    floats = [n for n, kind in files[0].columns.items() if kind == "DOUBLE" and n not in job.types]
    return job.run([f.retyped(dict.fromkeys(floats, "JSON")) for f in files], survey_all=True)


def _from_csv(job: _Extraction, files: list[RawCsv]) -> SnapshotTable:
    """Files are read where they are, unless DuckDB can read only a tidied copy."""
    untidy = [True] * len(files)
    if not files[0].given.get("skip_footer"):
        try:
            return _from_tidy_csv(job, files)
        except MalformedError:
            if not any(untidy := [file.is_untidy() for file in files]):
                raise
    log.info("Reading a tidied copy of %d of the files.", sum(untidy))
    with TemporaryDirectory(prefix="pcaqs-") as folder:
        tidy = [f.tidied(Path(folder, f"{i}.csv")) if untidy[i] else f for i, f in enumerate(files)]
        return _from_tidy_csv(job, tidy)


def _from_tidy_csv(job: _Extraction, raw: list[RawCsv]) -> SnapshotTable:
    files = [file.sniffed() for file in raw]
    # DuckDB parses floats fastest, so it gets the columns that cannot be codes.
    names = [n for n in files[0].columns if n not in job.types and n not in job.settings.exclude]
    rows = next(files[0].batches(names), None) if job.decimal_mark != "," else None
    measured = {name: "DOUBLE" for name in names if rows and values.are_measurements(rows[name])}
    try:
        return job.run([file.retyped(measured) for file in files])
    except (values.MisfitError, MalformedError) as error:
        if isinstance(error, MalformedError) and "Conversion Error" not in str(error):
            raise
    log.info("The first rows do not settle the column types, so all rows are surveyed.")
    return job.run(files, survey_all=True)


def _checked(options: Mapping[str, Any], form: str) -> dict[str, Any]:
    checked = {_SYNONYMS.get(name, name): value for name, value in options.items()}
    check_option_names(f"For {form.upper()}, read_options", checked, _OPTIONS[form])
    if checked.get("decimal_separator") not in (None, ".", ","):
        raise SettingsError('In read_options, decimal_separator must be "." or ",".')
    if not isinstance(checked.get("types", {}), Mapping):
        raise SettingsError('In read_options, types must be a mapping, such as {"zip": "VARCHAR"}.')
    if type(footer := checked.get("skip_footer", 0)) is not int or footer < 0:
        raise SettingsError(f"read_options has skip_footer={footer!r}. Give a number of rows.")
    try:
        codecs.lookup(encoding := str(checked.get("encoding", "utf-8")))
    except LookupError:
        raise SettingsError(
            f"read_options has encoding={encoding!r}. Use utf-8, utf-16 or latin-1."
        ) from None
    if (markers := checked.get("nullstr")) is not None:
        checked["nullstr"] = ["", *map(str, markers if isinstance(markers, list) else [markers])]
    return checked


@dataclass(frozen=True)
class _Extraction:
    """Types the columns of text files, and writes the extract. `types` are the user's."""

    types: Mapping[str, str]
    decimal_mark: str | None
    settings: Settings
    folder: Location
    engine: Engine

    def run(self, files: Sequence[TextFile], survey_all: bool = False) -> SnapshotTable:
        """Without `survey_all` the first rows choose the types, and MisfitError says they erred."""
        held = {name: kind for file in files for name, kind in file.columns.items()}
        check_columns("read_options' types", self.types, list(held))
        partitions = {f.name: f for f in partition_fields(t.pinned.partition for t in files)}
        scan = Scan(list({**held, **partitions}), self.settings)
        unifying.check_related({str(file): list(file.columns) for file in files}, scan.names)
        arrow = {kind: files[0].reader.arrow_type(kind) for kind in set(held.values())}
        raw = pa.schema(
            [pa.field(n, arrow[held[n]]) if n in held else partitions[n] for n in scan.names]
        )
        untyped = {
            name: held[name] for name in scan.names if name in held and name not in self.types
        }
        chosen = self._choose(files, raw, untyped, survey_all)
        typed = pa.schema(
            [f.with_type(chosen[f.name].type) if f.name in chosen else f for f in raw]
        )
        pieces = (_typed(piece, chosen, untyped, typed) for piece in _pieces(files, raw))
        version = describe([file.pinned for file in files])
        table = scan.extract(pieces, typed, self.folder, self.engine, version)
        # Spreadsheets end their lines with separators that make columns of nothing.
        blank = {n for n in chosen if chosen[n] is values.EMPTY and UNNAMED.fullmatch(n)}
        schema = pa.schema([f for f in table.schema if f.name not in blank] or table.schema)
        return replace(
            table,
            snapshot=replace(table.snapshot, serialized_schema=schema.serialize().to_pybytes()),
        )

    def _choose(
        self,
        files: Sequence[TextFile],
        raw: pa.Schema,
        untyped: Mapping[str, str],
        survey_all: bool,
    ) -> dict[str, values.Reading]:
        csv = files[0] if isinstance(files[0], CsvFile) else None
        everything = values.readings(self.decimal_mark)
        # In JSON a string stays one, unless it is a time. Mixed columns have the type JSON.
        by_type = {"VARCHAR": everything if csv else values.TIMES, "JSON": everything}
        survey = Survey({name: by_type[kind] for name, kind in untyped.items() if kind in by_type})
        for index, piece in enumerate(_pieces(files, raw)):
            if csv and index == 0:
                csv.check_first_row(piece)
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
        if csv and values.COMMA in chosen.values() and "DOUBLE" in untyped.values():
            raise values.MisfitError  # Both decimal marks occur, which the full survey reports.
        return chosen


def _pieces(files: Sequence[TextFile], raw: pa.Schema) -> Iterator[pa.Table]:
    for file in files:
        try:
            for batch in file.batches(raw.names):
                yield conform(batch, raw, file.pinned.partition)
        finally:
            FileReader(file.reader.root).check_unchanged(file.pinned)


def _typed(
    piece: pa.Table,
    chosen: Mapping[str, values.Reading],
    untyped: Mapping[str, str],
    typed: pa.Schema,
) -> pa.Table:
    columns = []
    for name, column in zip(piece.column_names, piece.columns, strict=True):
        if name in chosen:
            column = chosen[name].read(column.chunk(0))
        elif name in untyped:
            values.check_floats(name, column.chunk(0))
        columns.append(column)
    return pa.Table.from_arrays(columns, schema=typed)
