"""The run's own Parquet copy of a source that cannot be read twice alike."""

from __future__ import annotations

import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import TypeAlias

import pyarrow as pa
import pyarrow.parquet as pq

from pcaqs_airflow.config import Settings
from pcaqs_airflow.engines import Engine
from pcaqs_airflow.errors import SourceError
from pcaqs_airflow.io.parquet.footers import snapshot_files, variable_bytes_per_row
from pcaqs_airflow.io.snapshot import Snapshot, SnapshotTable
from pcaqs_airflow.io.table import as_row_groups, chunk_rows
from pcaqs_airflow.storage import Location

Rows: TypeAlias = pa.Table | pa.RecordBatch

_GROUPS_PER_FILE = 16
_MOST_GROUP_BYTES = 96 * 2**20


def write_extract(
    pieces: Iterable[Rows],
    schema: pa.Schema,
    folder: Location,
    engine: Engine,
    version: str,
    *,
    after: Snapshot | None = None,
    watermark: str | None = None,
) -> SnapshotTable:
    """Stream `pieces` into `folder`, behind the pieces of `after`, which are carried along."""
    schema = after.schema if after else schema
    folder.remove()
    # Pieces are fetched on this thread, which drivers insist on, while another one writes.
    with _Files(folder) as files, ThreadPoolExecutor(1, "pcaqs-extract") as writer:
        writing = None
        for group in _row_groups(pieces):
            if writing:
                writing.result()
            writing = writer.submit(files.write, group)
        (writing or writer.submit(files.write, pa.Table.from_batches([], schema))).result()
    table = snapshot_files(folder, folder.files(), Settings(), engine)
    held = [replace(piece, carried=True) for piece in (after.pieces if after else [])]
    held += [replace(piece, id=uuid.uuid4().hex) for piece in table.pieces]
    snapshot = replace(table.snapshot, files=held, version=version, watermark=watermark)
    return SnapshotTable(replace(snapshot, extracted=True), folder)


def _row_groups(pieces: Iterable[Rows]) -> Iterator[pa.Table]:
    """Tables of about a chunk each, so that later stages read one row group at a time."""
    held: list[pa.Table] = []
    rows = size = limit = 0
    for piece in filter(len, pieces):
        if held and not piece.schema.equals(held[0].schema):
            yield from as_row_groups(held)
            held, rows, size, limit = [], 0, 0, 0
        limit = limit or chunk_rows(piece.schema, variable_bytes_per_row(piece))
        table = pa.table(piece)
        while len(table):
            held.append(table.slice(0, limit - rows))
            table = table.slice(len(held[-1]))
            rows, size = rows + len(held[-1]), size + held[-1].nbytes
            if rows == limit or size > _MOST_GROUP_BYTES:
                yield from as_row_groups(held)
                held, rows, size = [], 0, 0
    if held:
        yield from as_row_groups(held)


class _Files(ExitStack):
    """Numbered files. A new one begins when the last is full, or the types change."""

    def __init__(self, folder: Location) -> None:
        super().__init__()
        self._folder = folder
        self._count = self._room = 0
        self._writer: pq.ParquetWriter = None

    def write(self, group: pa.Table) -> None:
        if not self._room or not group.schema.equals(self._writer.schema):
            self._begin(group.schema)
        self._writer.write_table(group, row_group_size=max(len(group), 1))
        self._room -= 1

    def _begin(self, schema: pa.Schema) -> None:
        self.close()
        file = self.enter_context((self._folder / f"part-{self._count:06}.parquet").create())
        try:
            writer = pq.ParquetWriter(
                file,
                schema,
                use_dictionary=[f.name for f in schema if pa.types.is_dictionary(f.type)],
                compression="none" if self._folder.is_local else "lz4",
                write_statistics=False,
                write_page_checksum=True,
            )
        except pa.ArrowNotImplementedError as error:
            raise SourceError(
                f"The source has a type that Parquet cannot hold: {error}. "
                "Cast that column in a query, or exclude it."
            ) from None
        self._writer = self.enter_context(closing(writer))
        self._count, self._room = self._count + 1, _GROUPS_PER_FILE
