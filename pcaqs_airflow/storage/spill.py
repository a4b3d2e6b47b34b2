"""Records regrouped by hash through storage, for work that spans chunks in flat memory."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pcaqs_airflow.storage.artifacts import ArtifactRef, ArtifactStore

_BUCKET_BYTES = 2**25
_MOST_BUCKETS = 2**16 - 1
_READS_AT_ONCE = 64


def bucket_count(rows: int, record_bytes: int) -> int:
    return min(math.ceil(rows * record_bytes / _BUCKET_BYTES), _MOST_BUCKETS)


@dataclass(frozen=True)
class SpillFile:
    """One chunk's records, bucket after bucket. Buckets are ranges of hashes, in order."""

    name: str
    offsets: list[int]
    checksums: list[int]


def write_spill(
    store: ArtifactStore, name: str, records: NDArray[np.void], buckets: int
) -> SpillFile:
    """Store `records`, which have a uint64 field named `hash`."""
    bucket = ((records["hash"] >> np.uint64(32)) * np.uint64(buckets) >> np.uint64(32)).astype("u2")
    data = records.take(np.argsort(bucket, kind="stable")).view(np.uint8).data
    ends = (np.cumsum(np.bincount(bucket, minlength=buckets)) * records.itemsize).tolist()
    with (store.folder / name).create() as file:
        file.write(data)
    sections = zip([0, *ends], ends, strict=False)
    return SpillFile(name, [0, *ends], [zlib.crc32(data[start:end]) for start, end in sections])


def read_bucket(
    store: ArtifactStore, files: list[SpillFile], bucket: int, record: np.dtype
) -> Iterator[NDArray[np.void]]:
    """The bucket's records from each file in turn. An object store is asked for many at once."""
    for first in range(0, len(files), _READS_AT_ONCE):
        some = files[first : first + _READS_AT_ONCE]
        held = [file for file in some if file.offsets[bucket] < file.offsets[bucket + 1]]
        sections = _sections(store, held, bucket)
        yield from (np.frombuffer(sections.get(file.name, b""), record) for file in some)


def _sections(store: ArtifactStore, files: list[SpillFile], bucket: int) -> dict[str, bytes]:
    paths = [(store.folder / file.name).path for file in files]
    starts, ends = ([file.offsets[edge] for file in files] for edge in (bucket, bucket + 1))
    answers = store.folder.fs.cat_ranges(paths, starts, ends, on_error="return") if files else []
    for file, answer in zip(files, answers, strict=True):
        if isinstance(answer, FileNotFoundError):
            raise store.fault(ArtifactRef(file.name, ""), "is missing")
        if isinstance(answer, BaseException):
            with (store.folder / file.name).faults_sorted("read"):
                raise answer
        if zlib.crc32(answer) != file.checksums[bucket]:
            raise store.fault(ArtifactRef(file.name, ""), "has changed since it was written")
    return {file.name: answer for file, answer in zip(files, answers, strict=True)}
