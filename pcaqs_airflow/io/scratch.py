"""Tables that a stage writes for its own later use, such as survivors and entities."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import pyarrow as pa

from pcaqs_airflow.io.table import Chunk, chunk_rows, even_sizes
from pcaqs_airflow.storage.artifacts import ArtifactRef, ArtifactStore


@dataclass(frozen=True)
class Piece:
    stored: ArtifactRef
    rows: int


def put_piece(store: ArtifactStore, name: str, data: pa.Table) -> Piece:
    buffer = pa.BufferOutputStream()
    with pa.ipc.new_stream(buffer, data.schema) as writer:
        writer.write_table(data)
    return Piece(store.put_bytes(f"{name}.arrows", buffer.getvalue().to_pybytes()), len(data))


def _get_piece(store: ArtifactStore, piece: Piece) -> pa.Table:
    return pa.ipc.open_stream(store.get_bytes(piece.stored)).read_all()


@dataclass(frozen=True)
class ScratchTable:
    """Each range of pieces is one chunk."""

    store: ArtifactStore
    schema: pa.Schema
    pieces: list[Piece]
    ranges: list[range]

    @classmethod
    def pooling(
        cls, store: ArtifactStore, pieces: list[Piece], rows: int | None = None
    ) -> ScratchTable:
        """Join consecutive pieces into chunks of about equal size, near `rows` rows."""
        schema = _get_piece(store, pieces[0]).schema
        sizes = [piece.rows for piece in pieces]
        targets = accumulate(even_sizes(sum(sizes), rows or chunk_rows(schema))[:-1])
        ends = list(accumulate(sizes))
        stops = {bisect_left(ends, target) + 1 for target in targets}
        stops = {stop for stop in stops if ends[stop - 1] < ends[-1]} | {len(pieces)}
        return cls(store, schema, pieces, [range(*pair) for pair in pairwise([0, *sorted(stops)])])

    @property
    def pools(self) -> list[list[Piece]]:
        return [self.pieces[pool.start : pool.stop] for pool in self.ranges]

    @property
    def chunk_sizes(self) -> Sequence[int]:
        return [sum(piece.rows for piece in pool) for pool in self.pools]

    def shards(self, columns: Sequence[str] | None = None) -> Sequence[_PoolShard]:
        names = list(self.schema.names if columns is None else columns)
        shards, start = [], 0
        for index, (pool, rows) in enumerate(zip(self.pools, self.chunk_sizes, strict=True)):
            shards.append(_PoolShard(self.store, pool, names, index, start))
            start += rows
        return shards


@dataclass(frozen=True)
class _PoolShard:
    store: ArtifactStore
    pool: list[Piece]
    columns: list[str]
    index: int
    start: int

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[Chunk]:
        data = pa.concat_tables(_get_piece(self.store, piece) for piece in self.pool)
        yield Chunk(self.index, self.start, data.select(self.columns))
