"""Parquet files pinned by size and version, and read as one table."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from pcaqs_airflow.errors import SourceError
from pcaqs_airflow.storage import Location, version_of
from pcaqs_airflow.tables.table import Chunk, even_sizes, regroup

_STREAM_BUFFER_BYTES = 256 * 2**10


@dataclass(frozen=True)
class PinnedFile:
    """One file as it was when the run began.

    Attributes:
        row_groups: The rows in each row group.
        partition: Values of the columns that the file's path supplies.
    """

    path: str
    size: int
    version: str
    row_groups: list[int]
    partition: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Pin:
    """All that a later task needs in order to read the same rows. It holds no secret.

    Attributes:
        root: The URI of a folder in the store that holds the files.
        version: The source's version in words, for the report.
        extracted: The files are the run's own copy of the source.
    """

    root: str
    files: list[PinnedFile]
    serialized_schema: bytes
    chunk_rows: int
    version: str
    extracted: bool = False


@dataclass(frozen=True)
class ParquetTable:
    pin: Pin
    root: Location

    @cached_property
    def schema(self) -> pa.Schema:
        return pa.ipc.read_schema(pa.py_buffer(self.pin.serialized_schema))

    @cached_property
    def chunk_sizes(self) -> Sequence[int]:
        return [size for shard in self.shards() for size in shard.sizes]

    def shards(self, columns: Sequence[str] | None = None) -> Sequence[ParquetShard]:
        schema = self.schema
        if columns is not None:
            schema = pa.schema([schema.field(name) for name in columns], schema.metadata)
        shards, index, start = [], 0, 0
        for spans, rows in _pool(self.pin.files, self.pin.chunk_rows):
            sizes = even_sizes(rows, self.pin.chunk_rows)
            shards.append(
                ParquetShard(self.root, spans, schema, sizes, index, start, self.pin.extracted)
            )
            index, start = index + len(sizes), start + rows
        return shards


Span = tuple[PinnedFile, list[int]]
"""Some row groups of one file."""


def _pool(files: Sequence[PinnedFile], target: int) -> list[tuple[list[Span], int]]:
    """Gather consecutive row groups into shards of about `target` rows or one large group."""
    pools: list[tuple[list[Span], int]] = []
    spans: list[Span] = []
    held = 0
    for file in files:
        for group, rows in enumerate(file.row_groups):
            if not rows:
                continue
            if held >= target / 2 and held + rows > target:
                pools.append((spans, held))
                spans, held = [], 0
            if not spans or spans[-1][0] is not file:
                spans.append((file, []))
            spans[-1][1].append(group)
            held += rows
    return [*pools, (spans, held)] if held else pools


@dataclass(frozen=True)
class ParquetShard:
    root: Location
    spans: list[Span]
    schema: pa.Schema
    sizes: list[int]
    first_index: int
    start: int
    extracted: bool

    def __len__(self) -> int:
        return len(self.sizes)

    def __iter__(self) -> Iterator[Chunk]:
        pieces = (piece for file, groups in self.spans for piece in self._read(file, groups))
        start = self.start
        for index, data in enumerate(regroup(pieces, self.sizes), start=self.first_index):
            yield Chunk(index, start, data)
            start += len(data)

    def _read(self, file: PinnedFile, groups: list[int]) -> Iterator[pa.Table]:
        location = self.root.at(file.path)
        rows = sum(file.row_groups[group] for group in groups)
        streamed = rows > 2 * self.sizes[0]
        try:
            with open_parquet(location, streamed, file.size) as parquet:
                present = set(parquet.schema_arrow.names)
                wanted = [name for name in self.schema.names if name in present]
                batches = parquet.reader.iter_batches(
                    self.sizes[0] if streamed else rows,
                    groups,
                    column_indices=_leaves(parquet, wanted),
                    use_threads=False,
                )
                for batch in batches:
                    rows -= len(batch)
                    if not rows:  # Checked after the last read, so no change can slip past.
                        self._check_unchanged(file)
                    yield _conform(batch, self.schema, file.partition)
        except Exception:
            self._check_unchanged(file)
            raise
        if rows:
            self._check_unchanged(file)
            raise SourceError(f"{location} holds fewer rows than its footer says. Write it again.")

    def _check_unchanged(self, file: PinnedFile) -> None:
        location = self.root.at(file.path)
        info = location.info()
        if info and (info["size"], version_of(info)) == (file.size, file.version):
            return
        what = "This run's extract of the source," if self.extracted else "The source file"
        raise SourceError(
            f"{what} {location} {'changed' if info else 'was removed'} after the run pinned it. "
            "Clear the first task (fit_pca) and those after it, or run the job again."
        )


@contextmanager
def open_parquet(
    location: Location, streamed: bool = False, size: int | None = None
) -> Iterator[pq.ParquetFile]:
    """Open a file. `streamed` holds a page of each column in memory, and not a row group."""
    if location.is_local:
        source = pa.OSFile(location.path)
    else:
        source = location.fs.open(location.path, "rb", cache_type="none", size=size)
    try:
        with source:
            yield pq.ParquetFile(
                source,
                pre_buffer=not (streamed or location.is_local),
                buffer_size=_STREAM_BUFFER_BYTES if streamed else 0,
                page_checksum_verification=True,
            )
    except (pa.ArrowException, OSError) as error:
        # Arrow reports damage as a bare OSError; a fault of the store has a class or an errno.
        if isinstance(error, MemoryError) or (
            isinstance(error, OSError) and (error.errno or type(error) is not OSError)
        ):
            raise
        raise SourceError(
            f"{location} is not a readable Parquet file: {str(error).splitlines()[0]} "
            "If it is truncated or still being written, write it again."
        ) from None


def _leaves(parquet: pq.ParquetFile, names: Sequence[str]) -> list[int]:
    """Column indices by whole name. Arrow's own lookup reads a dot as nesting."""
    wanted = set(names)
    return [index for index, path in enumerate(parquet.reader.column_paths) if path[0] in wanted]


def _conform(batch: pa.RecordBatch, schema: pa.Schema, partition: dict[str, Any]) -> pa.Table:
    """Give a file's rows the table's columns and types."""
    if batch.schema.equals(schema):
        return pa.Table.from_arrays(batch.columns, schema=schema)
    held = dict(zip(batch.schema.names, batch.columns, strict=True))
    columns = [
        held[column.name].cast(column.type)
        if column.name in held
        else pa.repeat(pa.scalar(partition.get(column.name)), len(batch)).cast(column.type)
        for column in schema
    ]
    return pa.Table.from_arrays(columns, schema=schema)
