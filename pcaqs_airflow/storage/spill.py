"""Records regrouped by hash through storage, for work that spans chunks in flat memory.

Each file has a fixed number of sections, which are ranges of hashes. A range that is too large
for memory is split again, as in a radix sort, so the reads grow in step with the records.
"""

from __future__ import annotations

import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pcaqs_airflow.errors import ArtifactError
from pcaqs_airflow.storage.artifacts import ArtifactRef, ArtifactStore

_BUCKET_BYTES = 2**25
_SECTION_BITS = 6
_SECTIONS = 2**_SECTION_BITS
_DEEPEST_SPLIT = 4  # A range that is still too large then holds many records of one hash.
_READS_AT_ONCE = 64


@dataclass(frozen=True)
class SpillFile:
    """Consecutive sections of a file: where each begins and ends, and its checksum."""

    name: str
    offsets: list[int]
    checksums: list[int]

    @property
    def size(self) -> int:
        return self.offsets[-1] - self.offsets[0]

    def sections(self, first: int, stop: int) -> SpillFile:
        """Only these sections of the file."""
        return SpillFile(self.name, self.offsets[first : stop + 1], self.checksums[first:stop])


Bucket = list[SpillFile]
"""All the records of one range of hashes."""


def write_spill(
    store: ArtifactStore, name: str, records: NDArray[np.void], depth: int = 0
) -> SpillFile:
    """Store `records`, which have a uint64 field named `hash`."""
    shift = np.uint64(64 - _SECTION_BITS * (depth + 1))
    section = (records["hash"] >> shift).astype(np.uint8) % _SECTIONS
    data = records.take(np.argsort(section, kind="stable")).view(np.uint8).data
    offsets = [
        0,
        *(np.cumsum(np.bincount(section, minlength=_SECTIONS)) * records.itemsize).tolist(),
    ]
    with (store.folder / name).create() as file:
        file.write(data)
    return SpillFile(name, offsets, [zlib.crc32(data[a:b]) for a, b in pairwise(offsets)])


def into_buckets(
    store: ArtifactStore,
    files: Sequence[SpillFile],
    record: np.dtype,
    folder: str,
    map_shards: Callable[..., Iterator[Any]],
    depth: int = 0,
) -> list[Bucket]:
    """Buckets that each fit in memory, in the order of their hashes.

    Args:
        folder: Where the files go that are made by splitting a range again.
        map_shards: An engine's `map`.
    """
    sizes = np.diff([file.offsets for file in files]).sum(axis=0)
    buckets: list[Bucket] = []
    for span in _runs(sizes.tolist()):
        bucket = [part for file in files if (part := file.sections(span.start, span.stop)).size]
        if sizes[span].sum() > _BUCKET_BYTES and depth < _DEEPEST_SPLIT:
            inner = f"{folder}/{span.start}"
            groups = enumerate(bucket[some] for some in _runs(file.size for file in bucket))
            tasks = [[(f"{inner}/{number}.bin", group)] for number, group in groups]
            split = list(map_shards(partial(_split, store, record, depth + 1), tasks, "Grouping"))
            buckets += into_buckets(store, split, record, inner, map_shards, depth + 1)
        elif bucket:
            buckets.append(bucket)
    return buckets


def read_bucket(store: ArtifactStore, bucket: Bucket, record: np.dtype) -> NDArray[np.void]:
    """The bucket's records. An object store is asked for many ranges at once."""
    parts = []
    for first in range(0, len(bucket), _READS_AT_ONCE):
        files = bucket[first : first + _READS_AT_ONCE]
        paths = [(store.folder / file.name).path for file in files]
        starts, ends = ([file.offsets[edge] for file in files] for edge in (0, -1))
        answers = store.folder.fs.cat_ranges(paths, starts, ends, on_error="return")
        parts += [_checked(store, *pair) for pair in zip(files, answers, strict=True)]
    return np.frombuffer(b"".join(parts), record)


def adopt_spills(source: ArtifactStore, target: ArtifactStore, files: Sequence[SpillFile]) -> None:
    """Give `target` the same files, without passing their bytes through this process."""
    pairs = [((source.folder / file.name).path, (target.folder / file.name).path) for file in files]
    try:
        if pairs and not source.folder.is_local:
            source.folder.fs.copy(*map(list, zip(*pairs, strict=True)))
            return
        for old, new in pairs:
            Path(new).parent.mkdir(0o700, parents=True, exist_ok=True)
            try:
                os.link(old, new)
            except OSError:  # Some file systems have no hard links.
                source.folder.fs.cp_file(old, new)
    except FileNotFoundError:
        raise ArtifactError(
            f"{source.folder} has lost the hashes of its keys, so the published rows cannot be "
            "kept. Run once with full_refresh=True, which draws a new sample."
        ) from None


def _runs(sizes: Iterable[int]) -> Iterator[slice]:
    """Cut into consecutive runs that fit in a bucket. One size that does not is a run alone."""
    first = held = stop = 0
    for stop, size in enumerate(sizes):
        if stop > first and held + size > _BUCKET_BYTES:
            yield slice(first, stop)
            first, held = stop, 0
        held += size
    yield slice(first, stop + 1)


def _split(
    store: ArtifactStore, record: np.dtype, depth: int, task: tuple[str, Bucket]
) -> SpillFile:
    name, files = task
    return write_spill(store, name, read_bucket(store, files, record), depth)


def _checked(store: ArtifactStore, file: SpillFile, answer: bytes | BaseException) -> bytes:
    if isinstance(answer, FileNotFoundError):
        raise store.fault(ArtifactRef(file.name, ""), "is missing")
    if isinstance(answer, BaseException):
        with (store.folder / file.name).access_errors("read"):
            raise answer
    edges = pairwise(offset - file.offsets[0] for offset in file.offsets)
    if [zlib.crc32(memoryview(answer)[a:b]) for a, b in edges] != file.checksums:
        raise store.fault(ArtifactRef(file.name, ""), "has changed since it was written")
    return answer
