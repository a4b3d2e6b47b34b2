"""CSV and JSON Lines through DuckDB's readers, which find the dialect and split the values."""

from __future__ import annotations

import glob
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

import pyarrow as pa
from duckdb import list_type, map_type, sqltypes, struct_type
from fsspec import AbstractFileSystem

from pcaqs_airflow.errors import SourceError
from pcaqs_airflow.storage import Location
from pcaqs_airflow.tables.parquet import PinnedFile
from pcaqs_airflow.tables.sql import quote
from pcaqs_airflow.tables.systems import duckdb
from pcaqs_airflow.tables.systems.faults import translated

log = logging.getLogger(__name__)

UNNAMED = re.compile(r"column\d+")
_NOTHING = "(empty)"
_SEPARATORS = ",;\t|"
_KEPT_IN_JSON = ("boolean", "bigint", "double", "varchar")


@dataclass(frozen=True)
class TextFile:
    """A file, and the arguments with which `reader` splits it into `columns`."""

    pinned: PinnedFile
    reader: str
    arguments: Mapping[str, Any]

    @property
    def columns(self) -> Mapping[str, str]:
        """Each column's DuckDB type."""
        return self.arguments["columns"]


class TextReader:
    def __init__(self, connection: duckdb.Connection, root: Location) -> None:
        self._connection = connection
        self._root = root
        self._store = _Store(root)
        if not root.is_local:
            connection.register_filesystem(self._store)

    def csv(self, file: PinnedFile, options: Mapping[str, Any]) -> TextFile:
        """Every column is text, unless the user gave it a type."""
        given = {"quote": '"', "comment": "", **options}
        types = given.pop("types", {})
        found = self._sniff(file, given)
        if titles := self._padded_titles(file, found, options):
            found = self._sniff(file, {**given, "skip": titles, "delim": found["Delimiter"]})
        if "delim" not in options and self._has_spaced_commas(file, found, options):
            found["Delimiter"] = ", "
        names = [column["name"] for column in found["Columns"]]
        self._check_dialect(file, found, names, options)
        given.pop("names", None)
        arguments = {
            "delim": found["Delimiter"],
            # The first rows may have no quote for the sniffer to see.
            "escape": given["quote"] if found["Escape"] == _NOTHING else found["Escape"],
            "skip": found["SkipRows"],
            "header": found["HasHeader"],
            "allow_quoted_nulls": False,
            "buffer_size": 8 * 2**20
            if "max_line_size" not in given
            else 4 * int(given["max_line_size"]),
            **given,
            "auto_detect": False,
            "columns": {name: types.get(name, "VARCHAR") for name in names},
        }
        return TextFile(file, "read_csv", arguments)

    def json(self, files: Sequence[PinnedFile], options: Mapping[str, Any]) -> list[TextFile]:
        """Every line is looked at, or a key that first appears late would be dropped."""
        given = dict(options)
        types = given.pop("types", {})
        everything = {"sample_size": -1, "maximum_sample_files": -1, "union_by_name": True}
        with self._reading(*files):
            found = self._call("read_json", list(files), {**given, **everything, "records": "true"})
            pairs = zip(found.columns, found.types, strict=True)
            columns = {name: types.get(name, str(_as_written(kind))) for name, kind in pairs}
            self._check_keys(files, list(columns), given)
        return [TextFile(file, "read_json", {**given, "columns": columns}) for file in files]

    def batches(self, file: TextFile, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Those of `names` that the file has. Rows of nothing but separators are left out."""
        with self._reading(file.pinned):
            rows = self._call(file.reader, file.pinned, file.arguments, _select(file, names))
            yield from rows.to_arrow_reader(duckdb.BATCH_ROWS)

    def arrow_type(self, name: str) -> pa.DataType:
        with duckdb.errors_as(SourceError, "use read_options"):
            query = f"SELECT NULL::{self._connection.sqltype(name)}"
            return self._connection.sql(query).to_arrow_table().schema[0].type

    def _call(
        self,
        function: str,
        files: PinnedFile | list[PinnedFile],
        arguments: Mapping[str, Any],
        query: str = "FROM \0",
    ) -> Any:
        paths = [self._path(f) for f in files] if isinstance(files, list) else self._path(files)
        if function != "sniff_csv":
            arguments = {**arguments, "hive_partitioning": False}
        call = f"{function}(?{''.join(f', {quote(name)} = ?' for name in arguments)})"
        return self._connection.sql(query.replace("\0", call), params=[paths, *arguments.values()])

    def _path(self, file: PinnedFile) -> str:
        if self._root.is_local:
            return glob.escape(file.path)
        return f"{_Store.protocol}://{file.path.encode().hex()}.{file.path.rpartition('.')[2][-3:]}"

    @contextmanager
    def _reading(self, *files: PinnedFile) -> Iterator[None]:
        place = self._root.at(files[0].path) if len(files) == 1 else self._root
        try:
            with translated(SourceError, f"read {place}", duckdb.is_certain, reword=_without_rows):
                yield
        except SourceError:
            if self._store.faults:
                raise self._store.faults[0] from None
            raise

    def _check_dialect(
        self,
        file: PinnedFile,
        found: Mapping[str, Any],
        names: list[str],
        options: Mapping[str, Any],
    ) -> None:
        """Where the sniffer may have given up, or dropped rows, the user decides or is told."""
        place, skipped = self._root.at(file.path), found["SkipRows"]
        if len(names) == 1 and "delim" not in options and self._has_separators(file, options):
            raise SourceError(
                f"The lines of {place} do not all have the same number of fields. Mend the file, "
                "or set delim in read_options, with null_padding, skip or quote if need be."
            )
        if skipped and "skip" not in options:
            if not found["HasHeader"] or _are_numbers(names):
                raise SourceError(
                    f"The first {skipped} lines of {place} have other fields than the rest. Mend "
                    f'the file, or set read_options to {{"skip": {skipped}}} or '
                    '{"null_padding": true}.'
                )
            log.warning(
                "%s: skipping %d lines above the header (read_options: skip)", place, skipped
            )
        if {"header", "names"} & set(options):
            return
        if not found["HasHeader"]:
            log.warning('%s seems to have no header. If it has, set {"header": true}.', place)
        elif _are_numbers(names):
            log.warning(
                '%s has numbers for a header. If it has none, set {"header": false}.', place
            )

    def _check_keys(
        self, files: Sequence[PinnedFile], names: list[str], options: Mapping[str, Any]
    ) -> None:
        """DuckDB renames the second of `a` and `A` to `A_1`, which would then be read as null."""
        folded = {name.casefold() for name in names}
        renamed = [
            n
            for n in names
            if (stem := re.fullmatch(r"(.*)_\d+", n)) and stem[1].casefold() in folded
        ]
        if renamed:
            shared = {n: options[n] for n in ("compression", "maximum_object_size") if n in options}
            query = "SELECT DISTINCT unnest(json_keys(json)) FROM \0"
            keys = {
                key
                for (key,) in self._call("read_json_objects", list(files), shared, query).fetchall()
            }
            if lost := [name.rpartition("_")[0] for name in renamed if name not in keys]:
                raise SourceError(
                    f"{self._root} has the key {lost[0]!r} in several letter cases. Rename one."
                )

    def _sniff(self, file: PinnedFile, options: Mapping[str, Any]) -> dict[str, Any]:
        with self._reading(file):
            (found,) = self._call("sniff_csv", file, options).to_arrow_table().to_pylist()
        return dict(found)

    def _padded_titles(
        self, file: PinnedFile, found: Mapping[str, Any], options: Mapping[str, Any]
    ) -> int:
        """Spreadsheets pad the lines of a title to the table's width, so they pass for a header."""
        named = [column for column in found["Columns"] if not UNNAMED.fullmatch(column["name"])]
        if len(named) > 1 or len(found["Columns"]) < 3 or {"skip", "header", "names"} & {*options}:
            return 0
        rows = [line.split(found["Delimiter"]) for line in self._first_lines(file, options)]
        titles = next((place for place, fields in enumerate(rows) if any(fields[1:])), 0)
        return titles if titles > found["SkipRows"] else 0

    def _has_spaced_commas(
        self, file: PinnedFile, found: Mapping[str, Any], options: Mapping[str, Any]
    ) -> bool:
        commas = len(found["Columns"]) - 1
        if found["Delimiter"] != "," or not commas:
            return False
        lines = self._first_lines(file, options)[found["SkipRows"] :]
        return all(line.count(", ") == commas == line.count(",") for line in lines if line)

    def _has_separators(self, file: PinnedFile, options: Mapping[str, Any]) -> bool:
        """A sniffer that finds no regular table reports one column, which holds whole lines."""
        lines = self._first_lines(file, options)
        return 2 * sum(bool(set(line) & set(_SEPARATORS)) for line in lines) > len(lines)

    def _first_lines(self, file: PinnedFile, options: Mapping[str, Any]) -> list[str]:
        """With a letter in place of each quoted value."""
        decoding = {name: options[name] for name in ("encoding", "compression") if name in options}
        lines = {"delim": "\x1f", "quote": "", "columns": {"line": "VARCHAR"}, "auto_detect": False}
        with self._reading(file):
            first = self._call("read_csv", file, {**lines, **decoding}).limit(20).fetchall()
        return [re.sub('"[^"]*"', "q", line or "") for (line,) in first]


def _are_numbers(names: Sequence[str]) -> bool:
    return 2 * sum(bool(re.fullmatch(r"[-+]?[\d.,_]+", name)) for name in names) >= len(names)


def _select(file: TextFile, names: Sequence[str]) -> str:
    held = {name: quote(name) for name in names if name in file.columns}
    unquoted = {n: f"{c} ->> '$' AS {c}" for n, c in held.items() if file.columns[n] == "JSON"}
    selected = ", ".join({**held, **unquoted}.values()) or "NULL"
    filled = " OR ".join(f"{quote(name)} IS NOT NULL" for name in file.columns)
    may_be_blank = file.reader == "read_csv" and len(file.columns) > 1
    return f"SELECT {selected} FROM \0" + (f" WHERE {filled}" if may_be_blank else "")


def _as_written(kind: Any) -> sqltypes.DuckDBPyType:
    """DuckDB would guess that a string such as `01-02-03` is a date."""
    if kind.id == "struct":
        return struct_type({name: _as_written(child) for name, child in kind.children})
    if kind.id == "list":
        return list_type(_as_written(kind.children[0][1]))
    if kind.id == "map":
        return map_type(sqltypes.VARCHAR, _as_written(kind.children[1][1]))
    return kind if kind.id in _KEPT_IN_JSON else sqltypes.VARCHAR


def _without_rows(message: str) -> str:
    """DuckDB quotes the whole line, excluded columns and all, and then lists every option."""
    message = re.sub(
        r"Original Line:.*?\n(?=Expected|Invalid|Error|Value|Maximum)", "", message, flags=re.DOTALL
    )
    cause = re.split(r"\n+(?:Possible|The search space|\s*file ?=|Try )", message)[0]
    return (
        f"{cause.rstrip('. ')}. For CSV, read_options can set delim, quote, escape, skip, comment, "
        "null_padding and encoding (latin-1 or utf-16), and all lines must end alike"
    )


class _Store(AbstractFileSystem):
    """Lends DuckDB a store and its credentials. Paths are in hex, so none is taken for a glob."""

    protocol = "pcaqs"
    cachable = False

    def __init__(self, root: Location) -> None:
        super().__init__()
        self._root = root
        self.faults: list[Exception] = []

    def _noting_faults(self, path: str, call: Callable[..., Any], *arguments: Any) -> Any:
        """DuckDB turns an outage of the store into an error that looks like a malformed file."""
        try:
            with self._location(path).faults_sorted("read"):
                return call(*arguments)
        except FileNotFoundError:
            raise
        except Exception as error:
            self.faults.append(error)
            raise

    def _location(self, path: str) -> Location:
        return self._root.at(bytes.fromhex(self._strip_protocol(path).partition(".")[0]).decode())

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        info = self._noting_faults(path, self._root.fs.info, self._location(path).path)
        return {**info, "name": self._strip_protocol(path)}

    def modified(self, path: str) -> Any:
        return self._noting_faults(path, self._root.fs.modified, self._location(path).path)

    def _open(self, path: str, *_: Any, **__: Any) -> IO[bytes]:
        file = self._noting_faults(path, self._location(path).open)
        file.read = partial(self._noting_faults, path, file.read)
        return file
