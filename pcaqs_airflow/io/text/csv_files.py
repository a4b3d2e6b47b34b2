"""A CSV file: its dialect, and where its table begins and ends."""

from __future__ import annotations

import glob
import io
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from pcaqs_airflow.errors import SourceError
from pcaqs_airflow.io.parquet.files import SnapshotFile
from pcaqs_airflow.io.sql.statements import quote
from pcaqs_airflow.io.text import csv_lines
from pcaqs_airflow.io.text.csv_footer import find_footer
from pcaqs_airflow.io.text.csv_lines import SEPARATORS
from pcaqs_airflow.io.text.reading import MalformedError, TextFile, TextReader, renamed
from pcaqs_airflow.io.text.values import COMMA, EMPTY, POINT

log = logging.getLogger(__name__)

ADVICE = (
    "read_options can set delim, quote, escape, skip, skip_footer, comment, null_padding, "
    "max_line_size and encoding (latin-1 or utf-16). Save a file in any other encoding, such as "
    "Windows-1252, again as UTF-8"
)
UNNAMED = re.compile(r"column\d+")
_FIRST_LINES = 20


@dataclass(frozen=True)
class CsvFile(TextFile):
    """`path` is the file or its tidied copy, and `given` the user's options."""

    path: str
    given: Mapping[str, Any]

    def batches(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Rows of nothing but separators are left out."""
        first, *others = self.columns
        wanted = set(names)
        select = f"SELECT {', '.join(map(quote, [first, *(n for n in others if n in wanted)]))}"
        if others:
            filled = [f"{quote(name)} IS NOT NULL" for name in others]
            select += f" WHERE {' OR '.join(filled)} OR trim({quote(first)}::VARCHAR, ' \t') <> ''"
        last: list[pa.RecordBatch] = []
        for batch in filter(len, self._selected("read_csv", self.path, select)):
            last = [*last[-1:], batch]
            yield batch
        if last and others and "skip_footer" not in self.given:
            self._check_last_rows(pa.Table.from_batches(last), wanted)

    def check_first_row(self, rows: pa.Table) -> None:
        """A row of words above columns of numbers is a second header."""
        floats = [column for column in rows.columns if column.type == pa.float64()]
        if len(rows) < 3 or {"header", "skip", "names"} & set(self.given):
            return
        texts = [column.combine_chunks() for column in rows.columns if column.type == pa.string()]
        if any(column[0].is_valid for column in floats) or any(_are_numbers(t[:1]) for t in texts):
            return
        if words := [t[0].as_py() for t in texts if not EMPTY.fits(t[:1]) and _are_numbers(t[1:])]:
            skip = self.options["skip"]
            raise SourceError(
                f"{self} seems to have a second header row: {', '.join(words[:3])} stand above "
                f'columns of numbers. To take its names, set read_options to {{"skip": {skip + 1}}}'
                f'. To drop it, set {{"skip": {skip + 2}, "header": false, "names": [...]}}. '
                'If it is data, set {"header": true}.'
            )

    def _check_last_rows(self, rows: pa.Table, wanted: set[str]) -> None:
        if footer := find_footer(rows):
            label = repr(footer.label[:40]) if footer.column in wanted else "words"
            raise SourceError(
                f"{self} seems to end in a total or a note, which has {label} in column "
                f'{footer.column!r}. To drop it, set read_options to {{"skip_footer": '
                f'{footer.rows}}}. If it is data, set {{"skip_footer": 0}}.'
            )


def _are_numbers(values: pa.Array) -> bool:
    return not EMPTY.fits(values) and (POINT.fits(values) or COMMA.fits(values))


@dataclass(frozen=True)
class RawCsv:
    """A file whose dialect is still unknown. DuckDB reads `copy` in its place, if there is one."""

    reader: TextReader
    pinned: SnapshotFile
    given: Mapping[str, Any]
    copy: Path | None = None

    def __str__(self) -> str:
        return str(self.reader.root.at(self.pinned.path))

    def is_untidy(self) -> bool:
        return csv_lines.are_untidy(self._lines())

    def tidied(self, copy: Path) -> RawCsv:
        with copy.open("w", **self._decoding) as file:
            file.writelines(self._tidied_lines())
        return replace(self, copy=copy)

    def sniffed(self) -> CsvFile:
        """Every column is text, unless the user gave it a type."""
        options = {"quote": '"', "comment": "", **self.given}
        types = options.pop("types", {})
        options.pop("skip_footer", None)
        if self.copy:
            options.pop("compression", None)
        found = self._sniff(options)
        lines = self._first_lines(found["SkipRows"] + _FIRST_LINES)
        if titles := self._padded_titles(found, lines):
            found = self._sniff({**options, "skip": titles, "delim": found["Delimiter"]})
        names = [column["name"] for column in found["Columns"]]
        self._check_rows(found, names, lines)
        self._check_header(found, names, lines)
        options.pop("names", None)
        arguments = {
            "delim": ", " if _has_spaced_commas(found, lines) else found["Delimiter"],
            # The first rows may have no quote for the sniffer to see.
            "escape": options["quote"] if found["Escape"] == "(empty)" else found["Escape"],
            "skip": found["SkipRows"],
            "header": found["HasHeader"],
            "allow_quoted_nulls": False,
            "buffer_size": 4 * int(options.get("max_line_size", 2**21)),
            **options,
            "auto_detect": False,
        }
        columns = {name: types.get(name, "VARCHAR") for name in names}
        return CsvFile(self.reader, self.pinned, arguments, columns, self._path, self.given)

    @property
    def _path(self) -> str:
        return glob.escape(str(self.copy)) if self.copy else self.reader.path(self.pinned)

    @property
    def _decoding(self) -> dict[str, Any]:
        """Bytes that do not decode are passed on, for DuckDB to name their line."""
        encoding = self.given.get("encoding", "utf-8").lower()
        encoding = "utf-16-le" if encoding == "utf-16" else encoding  # As DuckDB means it
        return {"encoding": encoding, "errors": "surrogateescape", "newline": ""}

    def _lines(self) -> Iterator[csv_lines.Line]:
        with self.reader.open(self.pinned, self.given) as stream:
            text = io.TextIOWrapper(stream, **self._decoding)
            try:
                yield from csv_lines.split_ends(
                    text, self.given.get("quote", '"'), self.given.get("delim", "")
                )
            except UnicodeError as error:
                raise SourceError(f"Cannot decode {self}: {error}. Check encoding.") from None

    def _tidied_lines(self) -> Iterator[str]:
        return csv_lines.tidied(self._lines(), self.given.get("skip_footer", 0))

    def _sniff(self, options: Mapping[str, Any]) -> dict[str, Any]:
        with self.reader.reading(self.pinned):
            found = self.reader.query("sniff_csv", self._path, options).to_arrow_table()
        return dict(found.to_pylist()[0])

    def _first_lines(self, count: int) -> list[str]:
        return [line.rstrip("\r\n") for line in islice(self._tidied_lines(), count)]

    def _padded_titles(self, found: Mapping[str, Any], lines: list[str]) -> int:
        """Spreadsheets pad the lines of a title to the table's width, so they pass for a header."""
        names = [column["name"] for column in found["Columns"]]
        named = [name for name in names if not UNNAMED.fullmatch(name)]
        if len(named) > 2 or len(names) < 3 or {"skip", "header", "names"} & set(self.given):
            return 0
        rows = [_masked(line).split(found["Delimiter"]) for line in lines]
        # In a wider table a title may have two cells, such as a label and a date.
        most = 2 if len(named) == 2 else 1
        titles = next((place for place, fields in enumerate(rows) if any(fields[most:])), 0)
        if most == 2 and (len(names) < 4 or not all(map(_is_name, rows[titles][:4]))):
            return 0
        return titles if titles > found["SkipRows"] else 0

    def _check_rows(self, found: Mapping[str, Any], names: list[str], lines: list[str]) -> None:
        """A sniffer that finds no regular table reports one column, or skips what is irregular."""
        separated = sum(not set(_masked(line)).isdisjoint(SEPARATORS) for line in lines)
        if len(names) == 1 and "delim" not in self.given and 2 * separated > len(lines):
            raise MalformedError(
                f"The lines of {self} do not all have the same number of fields. Mend the file, "
                "or set delim in read_options, with null_padding, skip, skip_footer or quote if "
                "need be."
            )
        if not (skipped := found["SkipRows"]) or "skip" in self.given:
            return
        above = [_masked(line).split(found["Delimiter"]) for line in lines[:skipped]]
        is_set_apart = not any(above[-1])
        filled = 3 if is_set_apart else 2
        drops_rows = any(len(fields) == len(names) and all(fields[:filled]) for fields in above)
        if drops_rows or not found["HasHeader"] or _look_like_numbers(names):
            raise MalformedError(
                f"The first {skipped} lines of {self} have other fields than the rest. Mend the "
                f'file, or set read_options to {{"skip": {skipped}}} or {{"null_padding": true}}.'
            )
        log.warning("%s: skipping %d lines above the header (read_options: skip)", self, skipped)

    def _check_header(self, found: Mapping[str, Any], names: list[str], lines: list[str]) -> None:
        if "names" in self.given:
            return
        if "header" not in self.given and not found["HasHeader"]:
            log.warning('%s seems to have no header. If it has, set {"header": true}.', self)
        elif "header" not in self.given and _look_like_numbers(names):
            log.warning('%s has numbers for a header. If it has none, set {"header": false}.', self)
        elif repeated := [name for name in renamed(names) if name not in "\n".join(lines)]:
            raise SourceError(
                f"{self} has several columns named {repeated[0].rpartition('_')[0]!r}, letter case "
                'aside. Rename them, or set read_options to {"header": true, "names": [...]}.'
            )


def _masked(line: str) -> str:
    """With a letter in place of each quoted value."""
    return re.sub('"[^"]*"', "q", line)


def _is_name(field: str) -> bool:
    return field.strip()[:1].isalpha()


def _has_spaced_commas(found: Mapping[str, Any], lines: list[str]) -> bool:
    commas = len(found["Columns"]) - 1
    rows = map(_masked, filter(None, lines[found["SkipRows"] :]))
    spaced = all(row.count(", ") == commas == row.count(",") for row in rows)
    return found["Delimiter"] == "," and commas > 0 and spaced


def _look_like_numbers(names: Sequence[str]) -> bool:
    return 2 * sum(bool(re.fullmatch(r"[-+]?[\d.,_]+", name)) for name in names) >= len(names)
