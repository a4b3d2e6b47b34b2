"""Pinned Parquet files as one table, cut into shards."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import pyarrow as pa

from pcaqs_airflow.io.parquet.files import FILES_FETCHED_TOGETHER, FileReader, SnapshotFile, Span
from pcaqs_airflow.io.table import Chunk, even_sizes, regroup
from pcaqs_airflow.storage import Connections, Location, locate

Piece = SnapshotFile


@dataclass(frozen=True)
class Snapshot:
    """All that a later task needs in order to read the same rows. It holds no secret.

    Attributes:
        root: The URI of a folder in the store that holds the files.
        version: The source's version in words, for the report.
        extracted: The files are the run's own copy of the source.
        int96_unit: The unit in which Spark's legacy timestamps are read exactly.
    """

    root: str
    files: list[SnapshotFile]
    serialized_schema: bytes
    chunk_rows: int
    version: str
    extracted: bool = False
    int96_unit: str = "ns"
    watermark: str | None = None

    @property
    def schema(self) -> pa.Schema:
        """The columns that the job publishes."""
        return pa.ipc.read_schema(pa.py_buffer(self.serialized_schema))

    @property
    def pieces(self) -> list[Piece]:
        """The pieces that have rows, in table order."""
        return [file for file in self.files if file.rows]


def open_snapshot(snapshot: Snapshot, connections: Connections) -> SnapshotTable:
    """Open a stored snapshot again, with credentials from `connections`."""
    return SnapshotTable(snapshot, locate(snapshot.root, connections))


@dataclass(frozen=True)
class SnapshotTable:
    snapshot: Snapshot
    root: Location

    @cached_property
    def schema(self) -> pa.Schema:
        return self.snapshot.schema

    @property
    def pieces(self) -> list[Piece]:
        """The pieces that have rows, in table order."""
        return self.snapshot.pieces

    def subset(self, ids: Iterable[str]) -> SnapshotTable:
        """A table of only the pieces `ids`, in table order and with the same schema."""
        wanted = set(ids)
        files = [file for file in self.snapshot.files if file.id in wanted]
        return replace(self, snapshot=replace(self.snapshot, files=files))

    @cached_property
    def chunk_sizes(self) -> Sequence[int]:
        return [size for shard in self.shards() for size in shard.sizes]

    def shards(self, columns: Sequence[str] | None = None) -> Sequence[ParquetShard]:
        schema = self.schema
        if columns is not None:
            schema = pa.schema([schema.field(name) for name in columns], schema.metadata)
        shards, index, start = [], 0, 0
        reader = FileReader(self.root, self.snapshot.extracted, self.snapshot.int96_unit)
        for spans, rows in _pool(self.snapshot.files, self.snapshot.chunk_rows):
            sizes = even_sizes(rows, self.snapshot.chunk_rows)
            shards.append(ParquetShard(reader, spans, schema, sizes, index, start))
            index, start = index + len(sizes), start + rows
        return shards


def _pool(files: Sequence[SnapshotFile], target: int) -> list[tuple[list[Span], int]]:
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
    reader: FileReader
    spans: list[Span]
    schema: pa.Schema
    sizes: list[int]
    first_index: int
    start: int

    def __len__(self) -> int:
        return len(self.sizes)

    def __iter__(self) -> Iterator[Chunk]:
        if any(file.carried for file, _ in self.spans):
            raise ValueError("A carried piece cannot be read. Take a snapshot without `previous`.")
        pieces = self.reader.read(self.spans, self.schema, self.sizes[0])
        start = self.start
        for index, data in enumerate(regroup(pieces, self.sizes), start=self.first_index):
            # Kernels pay for each piece of a column, and tiny files give thousands.
            if data.num_columns and data.column(0).num_chunks > FILES_FETCHED_TOGETHER:
                with suppress(pa.ArrowInvalid):  # The files' categories overflow a narrow index.
                    data = data.combine_chunks()
            yield Chunk(index, start, data)
            start += len(data)
