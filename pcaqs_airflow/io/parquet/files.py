"""Reading Parquet files that are pinned by size and version."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from threading import Lock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pcaqs_airflow.errors import SourceError
from pcaqs_airflow.io.retyping import conform as conform
from pcaqs_airflow.storage import Location, version_of

FILES_FETCHED_TOGETHER = 32
_SMALL_FILE_BYTES = 256 * 2**10
_STREAM_BUFFER_BYTES = 2**20
_ALL_STREAM_BUFFERS_BYTES = 64 * 2**20
_FOOTER_LOCK = Lock()


@dataclass(frozen=True)
class Numbering:
    """A column that is not stored, since it only counts the file's rows."""

    name: str
    start: int
    step: int

    def added_to(self, batch: pa.RecordBatch, first_row: int) -> pa.RecordBatch:
        rows = np.arange(first_row, first_row + len(batch))
        return batch.append_column(self.name, pa.array(self.start + self.step * rows))


@dataclass(frozen=True)
class SnapshotFile:
    """One file as it was when the run began.

    Attributes:
        row_groups: The rows in each row group.
        partition: Values of the columns that the file's path supplies, as text.
    """

    path: str
    size: int
    version: str
    row_groups: list[int]
    partition: dict[str, str | None] = field(default_factory=dict)
    numbering: Numbering | None = None
    id: str = ""
    carried: bool = False

    @property
    def rows(self) -> int:
        return sum(self.row_groups)

    @property
    def filled_groups(self) -> list[int]:
        return [index for index, rows in enumerate(self.row_groups) if rows]


Span = tuple[SnapshotFile, list[int]]
"""Some row groups of one file."""


@dataclass(frozen=True)
class FileReader:
    """Reads pinned files, and fails if one is no longer what was pinned."""

    root: Location
    extracted: bool = False
    int96_unit: str = "ns"

    def read(self, spans: Sequence[Span], schema: pa.Schema, batch_rows: int) -> Iterator[pa.Table]:
        """The rows of `spans` as `schema`, in pieces of at most twice `batch_rows`."""
        contents = fetch_small(self.root, [file for file, _ in spans])
        for (file, groups), content in zip(spans, contents, strict=True):
            rows = sum(file.row_groups[group] for group in groups)
            try:
                for batch in self._batches(file, groups, content, schema.names, batch_rows):
                    rows -= len(batch)
                    # Checked after the last read, so that no change can slip past.
                    if not rows and not _matches_etag(content, file):
                        self.check_unchanged(file)
                    yield conform(batch, schema, file.partition)
            except Exception:
                self.check_unchanged(file)
                raise
            if rows:
                self.check_unchanged(file)
                raise SourceError(
                    f"{self.root.at(file.path)} does not hold the number of rows that its footer "
                    "says. Write it again."
                )

    def _batches(
        self,
        file: SnapshotFile,
        groups: list[int],
        content: bytes | None,
        names: Sequence[str],
        batch_rows: int,
    ) -> Iterator[pa.RecordBatch]:
        location = self.root.at(file.path)
        rows = sum(file.row_groups[group] for group in groups)
        streamed = rows > 2 * batch_rows
        footer = None
        if content is None and len(groups) < len(file.row_groups):
            with _FOOTER_LOCK:
                footer = _shared_footer(location, file.size, file.version)
        with open_parquet(
            location,
            streamed,
            file.size,
            content=content,
            footer=footer,
            int96_unit=self.int96_unit,
        ) as parquet:
            # One group at a time: Arrow cannot join nested dictionaries across groups.
            leaves = leaf_indices(parquet, names)
            for group in groups:
                size = batch_rows if streamed else file.row_groups[group]
                row = sum(file.row_groups[:group]) if file.numbering else 0
                for batch in parquet.reader.iter_batches(size, [group], leaves, use_threads=False):
                    yield file.numbering.added_to(batch, row) if file.numbering else batch
                    row += len(batch)

    def check_unchanged(self, file: SnapshotFile) -> None:
        location = self.root.at(file.path)
        info = location.info()
        if info and (info["size"], version_of(info)) == (file.size, file.version):
            return
        what = "This run's extract of the source," if self.extracted else "The source file"
        raise SourceError(
            f"{what} {location} {'changed' if info else 'was removed'} after the run pinned it. "
            "Clear the first task (fit_pca) and those after it, or run the job again."
        )


def fetch_small(root: Location, files: Sequence[SnapshotFile]) -> Iterator[bytes | None]:
    """The content of each small remote file, in one request each and many at once; else None."""
    for first in range(0, len(files), FILES_FETCHED_TOGETHER):
        group = files[first : first + FILES_FETCHED_TOGETHER]
        sizes = {file.path: file.size for file in group if 0 < file.size <= _SMALL_FILE_BYTES}
        fetched = {}
        if sizes and not root.is_local:
            contents = root.fs.cat_ranges(list(sizes), 0, list(sizes.values()), on_error="return")
            fetched = dict(zip(sizes, contents, strict=True))
        for file in group:
            content = fetched.get(file.path)
            yield content if isinstance(content, bytes) else None  # A plain read reports faults.


def _matches_etag(content: bytes | None, file: SnapshotFile) -> bool:
    """S3's version of a small file is usually its MD5, which saves asking for it again."""
    digest = content and hashlib.md5(content, usedforsecurity=False).hexdigest()
    return digest == file.version.strip('"')


@lru_cache(maxsize=4)
def _shared_footer(location: Location, size: int, version: str) -> pq.FileMetaData:
    """A file of many shards has a large footer, which is parsed once for each version."""
    with open_parquet(location, size=size) as parquet:
        return parquet.metadata


@contextmanager
def open_parquet(
    location: Location,
    streamed: bool = False,
    size: int | None = None,
    *,
    content: bytes | None = None,
    footer: pq.FileMetaData | None = None,
    int96_unit: str = "ns",
) -> Iterator[pq.ParquetFile]:
    """Open a file. `streamed` holds a page of each column in memory, and not a row group."""
    with location.faults_sorted("read"):
        if content is not None:
            source = pa.BufferReader(content)
        elif location.is_local:
            source = pa.OSFile(location.path)
        else:
            source = location.fs.open(location.path, "rb", cache_type="none", size=size)
    try:
        with location.faults_sorted("read"), source:
            buffer = 0
            if streamed:
                footer = footer or pq.read_metadata(source)
                buffer = _ALL_STREAM_BUFFERS_BYTES // max(footer.num_columns, 1)
            yield pq.ParquetFile(
                source,
                metadata=footer,
                pre_buffer=not (streamed or isinstance(source, pa.NativeFile)),
                buffer_size=min(buffer, _STREAM_BUFFER_BYTES),
                page_checksum_verification=True,
                coerce_int96_timestamp_unit=int96_unit,
            )
    except (pa.ArrowException, OSError) as error:
        # Arrow reports damage as a bare OSError; a fault of the store has a class or an errno.
        if isinstance(error, MemoryError) or (
            isinstance(error, OSError) and (error.errno or type(error) is not OSError)
        ):
            raise
        cause = str(error).splitlines()[0].rstrip(".")
        remedy = "If it is truncated or still being written, write it again."
        if isinstance(error, pa.ArrowNotImplementedError) or "not implemented" in cause:
            remedy = "Write it with a type that Arrow can read."
        elif location.name.lower().endswith((".db", ".duckdb")):
            remedy = f"Name a DuckDB table as duckdb://{location}?table=name."
        raise SourceError(f"{location} is not a readable Parquet file: {cause}. {remedy}") from None


def leaf_indices(parquet: pq.ParquetFile, names: Sequence[str]) -> list[int]:
    """Column indices by whole name. Arrow's own lookup reads a dot as nesting."""
    wanted = set(names)
    return [index for index, path in enumerate(parquet.reader.column_paths) if path[0] in wanted]
