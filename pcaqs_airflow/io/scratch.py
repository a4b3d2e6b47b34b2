"""Tables that a run writes for its own later use, such as survivors and entities."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise

import pyarrow as pa

from pcaqs_airflow.io.table import Chunk, even_sizes
from pcaqs_airflow.storage.artifacts import ArtifactRef, ArtifactStore

_FORMAT = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)


@dataclass(frozen=True)
class ScratchFile:
    """One file of rows."""

    ref: ArtifactRef
    rows: int


def write_scratch(store: ArtifactStore, name: str, data: pa.Table) -> ScratchFile:
    """Store `data` in Arrow's stream format, which holds every type as it is."""
    buffer = pa.BufferOutputStream()
    with pa.ipc.new_stream(buffer, data.schema, options=_FORMAT) as writer:
        writer.write_table(data)
    return ScratchFile(store.put_bytes(f"{name}.arrows", buffer.getvalue().to_pybytes()), len(data))


def _read(store: ArtifactStore, file: ScratchFile) -> pa.Table:
    options = pa.ipc.IpcReadOptions(use_threads=False)
    return pa.ipc.open_stream(store.get_bytes(file.ref), options=options).read_all()


@dataclass(frozen=True)
class ScratchTable:
    """One or more files as a table. Consecutive files are pooled into chunks near `pool_rows`."""

    store: ArtifactStore
    files: list[ScratchFile]
    pool_rows: int

    def of(self, files: Iterable[ScratchFile]) -> ScratchTable:
        """A table of other files in the same store."""
        return replace(self, files=list(files))

    @cached_property
    def schema(self) -> pa.Schema:
        return _read(self.store, min(self.files, key=lambda file: file.rows)).schema

    @cached_property
    def ranges(self) -> list[range]:
        """The files of each chunk."""
        ends = list(accumulate(file.rows for file in self.files))
        if not (ends and ends[-1]):
            return []
        targets = accumulate(even_sizes(ends[-1], self.pool_rows)[:-1])
        stops = {bisect_left(ends, target) + 1 for target in targets}
        stops = {stop for stop in stops if ends[stop - 1] < ends[-1]} | {len(ends)}
        return [range(*pair) for pair in pairwise([0, *sorted(stops)])]

    @property
    def chunk_sizes(self) -> Sequence[int]:
        return [sum(self.files[index].rows for index in pool) for pool in self.ranges]

    def shards(self, columns: Sequence[str] | None = None) -> Sequence[_PoolShard]:
        starts = accumulate(self.chunk_sizes, initial=0)
        return [
            _PoolShard(self.store, self.files[pool.start : pool.stop], columns, index, start)
            for index, (pool, start) in enumerate(zip(self.ranges, starts, strict=False))
        ]


@dataclass(frozen=True)
class _PoolShard:
    store: ArtifactStore
    files: list[ScratchFile]
    columns: Sequence[str] | None
    index: int
    start: int

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[Chunk]:
        tables = [_read(self.store, file) for file in self.files if file.rows]
        names = list(tables[0].schema.names if self.columns is None else self.columns)
        yield Chunk(self.index, self.start, pa.concat_tables(t.select(names) for t in tables))
