"""Write sampled rows as Parquet, stamped and checksummed."""

from __future__ import annotations

import hashlib
import io
from collections.abc import Iterable, Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from pcaqs_airflow.io.sink import MARKER_KEY, PublicationMarker
from pcaqs_airflow.io.table import as_row_groups
from pcaqs_airflow.storage.artifacts import ArtifactRef, ArtifactStore

_ROW_GROUP_ROWS = 131_072
_ROW_GROUP_BYTES = 32 * 2**20


def write_part(
    store: ArtifactStore,
    name: str,
    schema: pa.Schema,
    marker: PublicationMarker,
    tables: Iterable[pa.Table],
) -> ArtifactRef:
    # A dictionary of floats is nearly always abandoned, after most of the writing time.
    repeats = [field.name for field in schema if not pa.types.is_floating(field.type)]
    with (store.folder / name).create() as file:
        hashed = _HashedFile(file)
        with pq.ParquetWriter(hashed, schema, use_dictionary=repeats) as writer:
            for group in _row_groups(tables):
                writer.write_table(group, row_group_size=2 * _ROW_GROUP_ROWS)
            writer.add_key_value_metadata({MARKER_KEY: marker.to_json()})
    return ArtifactRef(name, hashed.digest.hexdigest())


def _row_groups(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    held: list[pa.Table] = []
    rows = size = 0
    for table in filter(len, tables):
        held.append(table)
        rows, size = rows + len(table), size + table.get_total_buffer_size()
        if rows >= _ROW_GROUP_ROWS or size >= _ROW_GROUP_BYTES:
            yield from as_row_groups(held)
            held, rows, size = [], 0, 0
    if held:
        yield from as_row_groups(held)


class _HashedFile(io.RawIOBase):
    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.digest = hashlib.sha256()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.digest.update(data)
        return self.file.write(data)
