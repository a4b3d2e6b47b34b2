"""DuckDB's readers of text, on the files of any store."""

from __future__ import annotations

import glob
import io
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import IO, Any, Self

import pyarrow as pa
from fsspec import AbstractFileSystem

from pcaqs_airflow.errors import SourceError
from pcaqs_airflow.io.driver_errors import translated
from pcaqs_airflow.io.duckdb import connection as duckdb
from pcaqs_airflow.io.parquet.files import SnapshotFile
from pcaqs_airflow.io.sql.statements import quote
from pcaqs_airflow.storage import Location

_CODECS = {"gz": "gzip", "zst": "zstd"}
_PROBED_BYTES = 2**20
_BATCH_BYTES = 64 * 2**20
_LEAST_BATCH_ROWS = 2048


class MalformedError(SourceError):
    """The text cannot be split into rows and values."""


class TextReader:
    """`advice` ends the message about a malformed file."""

    def __init__(self, connection: duckdb.Connection, root: Location, advice: str) -> None:
        self.root = root
        self._connection = connection
        self._advice = advice
        self._store = _Store(root)
        if not root.is_local:
            connection.register_filesystem(self._store)

    def path(self, file: SnapshotFile) -> str:
        """DuckDB's name for the file."""
        if self.root.is_local:
            return glob.escape(file.path)
        return f"{_Store.protocol}://{file.path.encode().hex()}.{file.path.rpartition('.')[2][-3:]}"

    def query(
        self, function: str, paths: str | list[str], arguments: Mapping[str, Any], select: str = ""
    ) -> Any:
        """`select` follows the FROM clause, as DuckDB allows."""
        if function != "sniff_csv":
            arguments = {**arguments, "hive_partitioning": False}
        call = f"{function}(?{''.join(f', {quote(name)} = ?' for name in arguments)})"
        return self._connection.sql(f"FROM {call} {select}", params=[paths, *arguments.values()])

    def arrow_type(self, name: str) -> pa.DataType:
        with duckdb.errors_as(SourceError, "use read_options"):
            query = f"SELECT NULL::{self._connection.sqltype(name)}"
            return self._connection.sql(query).to_arrow_table().schema[0].type

    def batch_rows(self, file: SnapshotFile, options: Mapping[str, Any]) -> int:
        """Fewer for long lines, since a batch's column can hold only 2 GB of text."""
        if file.size < _PROBED_BYTES:
            return duckdb.BATCH_ROWS
        with self.open(file, options) as stream:
            rows = stream.read(_PROBED_BYTES).count(b"\n") * _BATCH_BYTES // _PROBED_BYTES
        return min(max(rows, _LEAST_BATCH_ROWS), duckdb.BATCH_ROWS)

    @contextmanager
    def open(self, file: SnapshotFile, options: Mapping[str, Any]) -> Iterator[io.BufferedReader]:
        """The file's bytes, decompressed as DuckDB would."""
        codec = options.get("compression", "auto")
        if codec in ("auto", "auto_detect", "infer"):
            codec = _CODECS.get(file.path.rpartition(".")[2])
        location = self.root.at(file.path)
        with self.reading(file), location.faults_sorted("read"), location.open() as stream:
            raw: Any = (
                pa.CompressedInputStream(stream, codec) if codec in _CODECS.values() else stream
            )
            yield io.BufferedReader(raw)

    @contextmanager
    def reading(self, *files: SnapshotFile) -> Iterator[None]:
        place = self.root.at(files[0].path) if len(files) == 1 else self.root
        try:
            with translated(MalformedError, f"read {place}", duckdb.is_certain, reword=self._brief):
                yield
        except SourceError:
            if self._store.faults:
                raise self._store.faults[0] from None
            raise

    def _brief(self, message: str) -> str:
        """DuckDB quotes the whole row, excluded columns and all, and then lists every option."""
        row = r"Original Line:.*?\n(?=Expected|Invalid|Error|Value|Maximum)|(?<=Object )\{.*\} "
        message = re.sub(row, "", message, flags=re.DOTALL)
        cause = re.split(r"\n+ ?(?:Possible|The search space|\s*file ?=|Try )", message)[0]
        return f"{cause.rstrip('. ')}. {self._advice}"


@dataclass(frozen=True)
class TextFile(ABC):
    """A file, the options that split it into values, and each column's DuckDB type."""

    reader: TextReader
    pinned: SnapshotFile
    options: Mapping[str, Any]
    columns: Mapping[str, str]

    def __str__(self) -> str:
        return str(self.reader.root.at(self.pinned.path))

    def retyped(self, types: Mapping[str, str]) -> Self:
        return replace(self, columns={n: types.get(n, kind) for n, kind in self.columns.items()})

    @abstractmethod
    def batches(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """The rows, with at least those of `names` that the file has."""

    def _selected(self, function: str, path: str, select: str) -> Iterator[pa.RecordBatch]:
        size = self.reader.batch_rows(self.pinned, self.options)
        with self.reader.reading(self.pinned):
            rows = self.reader.query(
                function, path, {**self.options, "columns": self.columns}, select
            )
            yield from rows.to_arrow_reader(size)


def renamed(names: Sequence[str]) -> list[str]:
    """Names that DuckDB may have made up, as it makes `A_1` of the second of `a` and `A`."""
    folded = {name.casefold() for name in names}
    stems = {name: re.fullmatch(r"(.*)_\d+", name) for name in names}
    return [name for name, stem in stems.items() if stem and stem[1].casefold() in folded]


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
