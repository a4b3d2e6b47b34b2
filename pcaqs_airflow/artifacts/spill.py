"""Records regrouped by hash through storage, for work that spans chunks in flat memory."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pcaqs_airflow.artifacts.shelf import Shelf, Stored

_BUCKET_BYTES = 2**25
_MOST_BUCKETS = 2**16 - 1


def bucket_count(rows: int, record_bytes: int) -> int:
    return min(math.ceil(rows * record_bytes / _BUCKET_BYTES), _MOST_BUCKETS)


@dataclass(frozen=True)
class SpillFile:
    """One chunk's records, bucket after bucket. Buckets are ranges of hashes, in order."""

    name: str
    offsets: list[int]
    checksums: list[int]


def write_spill(shelf: Shelf, name: str, records: NDArray[np.void], buckets: int) -> SpillFile:
    """Store `records`, which have a uint64 field named `hash`."""
    bucket = ((records["hash"] >> np.uint64(32)) * np.uint64(buckets) >> np.uint64(32)).astype("u2")
    data = records.take(np.argsort(bucket, kind="stable")).view(np.uint8).data
    ends = (np.cumsum(np.bincount(bucket, minlength=buckets)) * records.itemsize).tolist()
    with (shelf.folder / name).create() as file:
        file.write(data)
    sections = zip([0, *ends], ends, strict=False)
    return SpillFile(name, [0, *ends], [zlib.crc32(data[start:end]) for start, end in sections])


def read_bucket(
    shelf: Shelf, files: list[SpillFile], bucket: int, record: np.dtype
) -> Iterator[NDArray[np.void]]:
    """The bucket's records from each file in turn."""
    for file in files:
        location = shelf.folder / file.name
        start, end = file.offsets[bucket : bucket + 2]
        try:
            data = location.fs.cat_file(location.path, start=start, end=end) if end > start else b""
        except FileNotFoundError:
            raise shelf.fault(Stored(file.name, ""), "is missing") from None
        if zlib.crc32(data) != file.checksums[bucket]:
            raise shelf.fault(Stored(file.name, ""), "has changed since it was written")
        yield np.frombuffer(data, record)
