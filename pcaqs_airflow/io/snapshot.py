"""Pinned Parquet files as one table, cut into shards."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa

from pcaqs_airflow.io.parquet.files import FILES_FETCHED_TOGETHER, FileReader, SnapshotFile, Span
from pcaqs_airflow.io.table import Chunk, even_sizes, regroup
from pcaqs_airflow.storage import Location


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


@dataclass(frozen=True)
class SnapshotTable:
    snapshot: Snapshot
    root: Location

    @cached_property
    def schema(self) -> pa.Schema:
        return pa.ipc.read_schema(pa.py_buffer(self.snapshot.serialized_schema))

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
        pieces = self.reader.read(self.spans, self.schema, self.sizes[0])
        start = self.start
        for index, data in enumerate(regroup(pieces, self.sizes), start=self.first_index):
            # Kernels pay for each piece of a column, and tiny files give thousands.
            if data.num_columns and data.column(0).num_chunks > FILES_FETCHED_TOGETHER:
                with suppress(pa.ArrowInvalid):  # The files' categories overflow a narrow index.
                    data = data.combine_chunks()
            yield Chunk(index, start, data)
            start += len(data)
