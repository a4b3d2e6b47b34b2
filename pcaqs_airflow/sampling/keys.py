"""Keyed draws: each stratum keeps the rows whose keys have the smallest hashes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from pcaqs_airflow.config import Settings
from pcaqs_airflow.core.allocation import Counts, Tallies
from pcaqs_airflow.core.randomness import Hashes
from pcaqs_airflow.engines import Engine
from pcaqs_airflow.errors import SourceError
from pcaqs_airflow.io.hashing import hash_rows, is_missing
from pcaqs_airflow.io.table import Chunk, Table, take_rows
from pcaqs_airflow.storage.artifacts import ArtifactStore
from pcaqs_airflow.storage.spill import SpillFile, bucket_count, read_bucket, write_spill

_RECORD = np.dtype([("hash", np.uint64), ("stratum", np.uint32)])
_SUSPECTS = 64
_GLANCE_ROWS = 4096

_Suspects = tuple[list[int], pa.Table]
"""Positions in the table, and the keys at them."""


@dataclass(frozen=True)
class KeyIndex:
    """Every key's hash and stratum, and each bucket's count of each stratum."""

    files: list[SpillFile]
    buckets: Tallies


def glance_at_keys(chunk: Chunk, hashes: Hashes, settings: Settings) -> None:
    """Raise for null keys, and for repeats so common that a pilot drawn by key would be no use."""
    for name in settings.key:
        if (missing := is_missing(chunk.data[name])).any():
            row = chunk.start + int(missing.argmax()) + 1
            raise SourceError(
                f"key column {name!r} is null in row {row:,} of the source. "
                "Fill it, filter such rows out with where, or choose another key."
            )
    if len(suspects := _repeated(hashes[:_GLANCE_ROWS].copy())):
        _raise_if_repeated([_suspect_rows(hashes, suspects, chunk, settings)], settings)


def spill_keys(
    chunk: Chunk, strata: Counts, rows: int, settings: Settings, store: ArtifactStore
) -> SpillFile:
    """`strata` numbers the chunk's own strata, and `rows` counts the whole table."""
    records = np.empty(len(strata), _RECORD)
    records["hash"] = hash_rows(chunk.data, settings.key, settings.seed)
    records["stratum"] = strata
    name = f"keys/{chunk.index:06}.bin"
    return write_spill(store, name, records, bucket_count(rows, 2 * _RECORD.itemsize))


def index_keys(
    table: Table,
    files: list[SpillFile],
    chunks: Tallies,
    settings: Settings,
    engine: Engine,
    store: ArtifactStore,
) -> KeyIndex:
    """Count the spilled keys, and raise if one is repeated."""

    def count(bucket: int) -> tuple[tuple[Counts, Counts], Hashes]:
        hashes, strata = _read(store, files, chunks, bucket)
        counts = np.bincount(strata)
        return (np.flatnonzero(counts), counts[counts > 0]), _repeated(hashes)

    buckets = [[bucket] for bucket in range(len(files[0].checksums))]
    tallies, repeated = zip(*engine.map(count, buckets, "Checking keys"), strict=True)
    if len(suspects := np.concatenate(repeated)):

        def find(chunk: Chunk) -> _Suspects:
            hashes = hash_rows(chunk.data, settings.key, settings.seed)
            return _suspect_rows(hashes, suspects, chunk, settings)

        _raise_if_repeated(engine.map(find, table.shards(settings.key), "Checking keys"), settings)
    return KeyIndex(files, Tallies.of(tallies))


def last_hashes(
    index: KeyIndex, chunks: Tallies, quotas: Counts, engine: Engine, store: ArtifactStore
) -> Hashes:
    """For each stratum with a quota, the largest hash that it keeps."""

    def find(task: tuple[int, Counts, Counts]) -> tuple[Counts, Hashes]:
        bucket, wanted, ranks = task
        hashes, strata = _read(store, index.files, chunks, bucket)
        by_hash = np.argsort(hashes)
        strata = strata[by_hash].astype(np.min_scalar_type(len(quotas)))  # Narrow ones sort faster.
        order = np.argsort(strata, kind="stable")
        return wanted, hashes[by_hash[order[np.searchsorted(strata[order], wanted) + ranks - 1]]]

    tasks = [[task] for task in _deciding_buckets(index.buckets, quotas)]
    last = np.zeros(len(quotas), np.uint64)
    for strata, hashes in engine.map(find, tasks, "Ranking keys"):
        last[strata] = hashes
    return last


def _deciding_buckets(buckets: Tallies, quotas: Counts) -> Iterator[tuple[int, Counts, Counts]]:
    """Each bucket in which some strata reach their quota, with the ranks at which they do."""
    needed = quotas.copy()
    for bucket, (strata, counts) in enumerate(buckets):
        reached = strata[(needed[strata] > 0) & (needed[strata] <= counts)]
        if len(reached):
            yield bucket, reached, needed[reached]
        needed[strata] -= counts


def _read(
    store: ArtifactStore, files: list[SpillFile], chunks: Tallies, bucket: int
) -> tuple[Hashes, Counts]:
    parts = list(read_bucket(store, files, bucket, _RECORD))
    strata = [groups[part["stratum"]] for part, (groups, _) in zip(parts, chunks, strict=True)]
    return np.concatenate([part["hash"] for part in parts]), np.concatenate(strata)


def _repeated(hashes: Hashes) -> Hashes:
    """Some of the hashes that occur more than once. `hashes` is sorted in place."""
    hashes.sort()
    return np.unique(hashes[1:][hashes[1:] == hashes[:-1]])[:_SUSPECTS]


def _suspect_rows(hashes: Hashes, suspects: Hashes, chunk: Chunk, settings: Settings) -> _Suspects:
    rows = np.flatnonzero(np.isin(hashes, suspects))[:_GLANCE_ROWS]
    return (chunk.start + rows).tolist(), take_rows(chunk.data.select(settings.key), rows)


def _raise_if_repeated(found: Iterable[_Suspects], settings: Settings) -> None:
    """Equal hashes are nearly always equal keys. Among billions they may not be, so look."""
    first_rows: dict[tuple[object, ...], int] = {}
    for rows, keys in found:
        for row, key in zip(rows, keys.to_pylist(), strict=True):
            first = first_rows.setdefault(tuple(key.values()), row)
            if first != row:
                raise SourceError(
                    f"key={', '.join(settings.key)} is repeated: rows {first + 1:,} and "
                    f"{row + 1:,} of the source have the same value. A key must identify one "
                    "row: add a column to key, or use group_by for entities."
                )
