"""Reads row groups of Parquet files, and no more bytes than they need."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from threading import Lock
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pcaqs_airflow.io.files.data_file import DataFile, Piece, RowGroup
from pcaqs_airflow.io.files.opening import opened
from pcaqs_airflow.io.parquet.calendar import in_present_calendar, julian_columns
from pcaqs_airflow.io.retyping import conform as conform
from pcaqs_airflow.storage import Location

_STREAM_BUFFER_BYTES = 2**20
_ALL_STREAM_BUFFERS_BYTES = 16 * 2**20
_LARGE_FOOTER_BYTES = 2**18
_FOOTER_LOCK = Lock()


@contextmanager
def open_parquet(location: Location, size: int | None = None) -> Iterator[pq.ParquetFile]:
    """Open a file that is not part of a snapshot."""
    with opened(location, "parquet", size) as source:
        yield pq.ParquetFile(source)


def read_footer(location: Location, size: int, length: int = 0) -> tuple[pq.FileMetaData, int]:
    """A file's footer and its length. Arrow would read 64 KiB, which is most of a small file."""
    with opened(location, "parquet", size) as source:
        if not length:
            source.seek(max(size - 8, 0))
            tail = source.read(8)
            length = int.from_bytes(tail[:4], "little") + 8 if tail.endswith(b"PAR1") else 8
        source.seek(max(size - length, 0))
        return pq.read_metadata(pa.BufferReader(source.read(length))), length


@lru_cache(maxsize=4)
def _shared_footer(location: Location, size: int, length: int, version: str) -> pq.FileMetaData:
    """A file of many shards has a large footer, which is parsed once for each version."""
    return read_footer(location, size, length)[0]


@contextmanager
def open_piece(
    location: Location, piece: Piece, streamed: bool, content: bytes | None = None, **options: Any
) -> Iterator[pq.ParquetFile]:
    """Open a piece's file. `streamed` holds a page of each column, and not a whole row group."""
    footer, buffer = None, 0
    if content is None:
        with _FOOTER_LOCK if piece.footer_bytes > _LARGE_FOOTER_BYTES else nullcontext():
            footer = _shared_footer(location, piece.size, piece.footer_bytes, piece.version)
        buffer = min(_ALL_STREAM_BUFFERS_BYTES // max(footer.num_columns, 1), _STREAM_BUFFER_BYTES)
    with opened(location, "parquet", piece.size, content) as source:
        # A local read costs little, so a small buffer saves reading pages that are never used.
        buffer = min(buffer, 2**16) if location.is_local else buffer
        defaults = {
            "buffer_size": buffer if streamed else 0,
            "pre_buffer": not (streamed or location.is_local or content),
            "coerce_int96_timestamp_unit": piece.int96_unit,
        }
        yield pq.ParquetFile(
            source, metadata=footer, page_checksum_verification=True, **(defaults | options)
        )


def leaf_indices(parquet: pq.ParquetFile, names: Collection[str]) -> list[int]:
    """Column indices by whole name. Arrow's own lookup reads a dot as nesting."""
    return [index for index, path in enumerate(parquet.reader.column_paths) if path[0] in names]


def read_groups(
    location: Location,
    piece: Piece,
    content: bytes | None,
    wanted: Callable[[pa.Schema], set[str]],
    batch_rows: int,
) -> Iterator[tuple[RowGroup, pa.RecordBatch]]:
    """The stored rows of the piece's row groups, with the columns that `wanted` picks."""
    streamed = any(group.stored > 2 * batch_rows for group in piece.groups)
    with open_piece(location, piece, streamed, content) as parquet:
        names = wanted(parquet.schema_arrow)
        leaves, julian = leaf_indices(parquet, names), julian_columns(parquet) & names
        # Groups are read one at a time, since Arrow cannot join nested dictionaries across them.
        for group in piece.groups:
            size, row = batch_rows if streamed else group.stored, group.start
            for batch in parquet.reader.iter_batches(
                size, [group.index], leaves, use_threads=False
            ):
                changed = {
                    name: in_present_calendar(
                        batch[name], name, parquet.metadata.metadata, location
                    )
                    for name in julian
                }
                if index := piece.range_index:
                    changed[index.name] = index.start + index.step * np.arange(
                        row, row + len(batch)
                    )
                row += len(batch)
                columns = dict(zip(batch.schema.names, batch.columns, strict=True))
                yield group, pa.record_batch(columns | changed) if changed else batch


SnapshotFile = DataFile


class FileReader:
    def __init__(self, root: Location) -> None:
        self.root = root

    def check_unchanged(self, file: DataFile) -> None:
        file.check_unchanged(self.root)
