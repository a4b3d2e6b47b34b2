"""How a row is recognised in a later run, and which rows have been offered before."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pcaqs_airflow.core.allocation import Counts
from pcaqs_airflow.core.randomness import Hashes, mix
from pcaqs_airflow.io.hashing import hash_rows, look_up
from pcaqs_airflow.io.snapshot import Piece
from pcaqs_airflow.io.table import Chunk, Table, row_count
from pcaqs_airflow.sampling.context import DrawContext
from pcaqs_airflow.sampling.keys import (
    RECORD,
    check_suspects,
    glance_at_keys,
    repeated_hashes,
    spill_hashes,
)
from pcaqs_airflow.sampling.quotas import Eligible
from pcaqs_airflow.storage.spill import Bucket, SpillFile, into_buckets, read_bucket

IDENTITIES = "identities"
"""The folder that holds the hash of every key or entity that the source has."""

_POSITION_BITS = 44  # A spilled value has the run's generation above these bits.


def piece_hashes(ids: Sequence[str]) -> Hashes:
    """A number for each piece, by which a sampled row remembers where it lies."""
    digests = b"".join(hashlib.sha256(text.encode()).digest()[:8] for text in ids)
    return np.frombuffer(digests, np.uint64)


@dataclass(frozen=True)
class Identity:
    """A row is known by its `columns` or, with none, by its piece and its place there.

    Attributes:
        pieces, starts: The hash and the first position of each piece of the table.
    """

    columns: tuple[str, ...]
    pieces: Hashes
    starts: Counts

    @classmethod
    def within(cls, pieces: Sequence[Piece], columns: tuple[str, ...]) -> Identity:
        """For a table of `pieces`."""
        starts = np.cumsum([0, *(piece.rows for piece in pieces)])[:-1]
        return cls(columns, piece_hashes([piece.id for piece in pieces]), starts)

    def pieces_at(self, positions: Counts) -> Hashes:
        """The piece that holds each position."""
        return self.pieces[self._index(positions)]

    def at(self, data: pa.Table, positions: Counts) -> Hashes:
        """The identities of the rows `data`, which lie at `positions`."""
        if self.columns:
            return hash_rows(data, self.columns, 0)
        index = self._index(positions)
        return mix(self.pieces[index] ^ mix((positions - self.starts[index]).astype(np.uint64)))

    def of(self, chunk: Chunk) -> Hashes:
        """The identities of a chunk's rows."""
        return self.at(chunk.data, _positions(chunk))

    def outside_pieces(self, known: Hashes) -> Eligible:
        """The rows of the pieces that are not `known`."""
        new = ~np.isin(self.pieces, known)
        return Eligible([], lambda chunk: new[self._index(_positions(chunk))])

    def outside(self, identities: Hashes) -> Eligible:
        """The rows that have none of these sorted identities."""
        return Eligible(list(self.columns), lambda chunk: ~look_up(identities, self.of(chunk))[1])

    def _index(self, positions: Counts) -> Counts:
        return np.searchsorted(self.starts, positions, "right") - 1


def batch_spans(chunk: Chunk, ends: Counts) -> Iterator[tuple[int, slice]]:
    """Each batch that has rows in the chunk, and those rows. `ends` has each batch's end."""
    first, stop = chunk.start, chunk.start + len(chunk.data)
    while first < stop:
        batch = int(np.searchsorted(ends, first, "right"))
        last = min(int(ends[batch]), stop)
        yield batch, slice(first - chunk.start, last - chunk.start)
        first = last


def find_new_rows(
    table: Table,
    identity: Identity,
    ends: Counts,
    seen: Sequence[SpillFile],
    generation: int,
    context: DrawContext,
) -> tuple[Eligible, list[list[SpillFile]]]:
    """The rows whose identities are not among those `seen`. Raise if a key is null or repeated.

    Also return, for each batch, the files of its identities, which later runs will have seen.
    """
    store, engine, key = context.store, context.engine, context.config.key

    def spill(chunk: Chunk) -> list[tuple[int, SpillFile]]:
        glance_at_keys(chunk, key)
        hashes, values = identity.of(chunk), generation << _POSITION_BITS | _positions(chunk)
        name = f"{IDENTITIES}/{generation}-{chunk.index}"
        return [
            (batch, spill_hashes(store, f"{name}-{batch}.bin", hashes[rows], values[rows]))
            for batch, rows in batch_spans(chunk, ends)
        ]

    def join(bucket: Bucket) -> tuple[Counts, Hashes]:
        records = read_bucket(store, bucket, RECORD)
        now = records["value"] >> _POSITION_BITS == generation
        order = np.argsort(hashes := records["hash"][now])
        known = look_up(np.sort(records["hash"][~now]), hashes[order])[1]
        return records["value"][now][order[known]] % 2**_POSITION_BITS, repeated_hashes(hashes)

    files: list[list[SpillFile]] = [[] for _ in ends]
    for some in engine.map(spill, table.shards(identity.columns), "Reading keys"):
        for batch, file in some:
            files[batch].append(file)
    everything = [*seen, *(file for some in files for file in some)]
    buckets = into_buckets(store, everything, RECORD, f"{context.folder}/join", engine.map)
    old = np.zeros(row_count(table) // 8 + 1, np.uint8)  # One bit for each row.
    for positions, repeated in engine.map(join, [[bucket] for bucket in buckets], "Matching keys"):
        np.add.at(old, positions >> 3, (1 << (positions & 7)).astype(np.uint8))
        check_suspects(table, key, repeated, identity.of, engine)

    def is_new(chunk: Chunk) -> NDArray[np.bool_]:
        positions = _positions(chunk)
        return old[positions >> 3] >> (positions & 7) & 1 == 0

    return Eligible([], is_new), files


def _positions(chunk: Chunk) -> Counts:
    return np.arange(chunk.start, chunk.start + len(chunk.data))
