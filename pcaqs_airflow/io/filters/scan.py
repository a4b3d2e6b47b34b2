"""What a job asks of a table that has no SQL of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from pcaqs_airflow.config import SourceConfig
from pcaqs_airflow.engines import Engine
from pcaqs_airflow.io.extract import Rows, write_extracts
from pcaqs_airflow.io.files.data_file import DataFile, describe, digest
from pcaqs_airflow.io.files.planning import open_filter
from pcaqs_airflow.io.files.table_columns import published_columns
from pcaqs_airflow.io.snapshot import Snapshot, SnapshotTable
from pcaqs_airflow.io.table import take_rows
from pcaqs_airflow.storage import Location


class Scan:
    """Copies text files. `names` are the columns to publish, and those that `where` reads."""

    def __init__(self, available: Sequence[str], config: SourceConfig) -> None:
        self._config, self._available = config, available
        self._kept, self._filter = published_columns(available, config), open_filter(config)
        self._compared = self._filter.columns(available) if self._filter else []
        needed = {*self._kept, *self._compared}
        self.names = [name for name in available if name in needed]

    def extract_files(
        self,
        files: Sequence[DataFile],
        read: Callable[[DataFile], Iterable[Rows]],
        schema: pa.Schema,
        folder: Location,
        engine: Engine,
        previous: Snapshot | None = None,
    ) -> SnapshotTable:
        """Copy the matching rows. `read` gives a file's rows as `schema`, of the columns `names`.

        Files that `previous` copied with the same types are carried along, and not read.
        """
        if self._filter:
            self._filter.check(pa.schema(map(schema.field, self._compared)), self._available)
        kept = pa.schema(map(schema.field, self._kept))
        held = previous.files if previous and previous.schema.equals(kept) else []
        origins, known = _origins(files, self._config), {piece.origin for piece in held}
        parts = {
            origin: self._matching(read, file)
            for origin, file in zip(origins, files, strict=True)
            if origin not in known
        }
        version = describe(files) + (", filtered" if self._filter else "")
        table = write_extracts(parts, kept, folder, engine, version)
        order = {origin: index for index, origin in enumerate(origins)}
        pieces = [*table.snapshot.files, *(replace(piece, carried=True) for piece in held)]
        pieces = sorted((p for p in pieces if p.origin in order), key=lambda p: order[p.origin])
        return replace(table, snapshot=replace(table.snapshot, files=pieces))

    def _matching(
        self, read: Callable[[DataFile], Iterable[Rows]], file: DataFile
    ) -> Iterator[Rows]:
        if not self._filter:
            yield from read(file)
            return
        with self._filter.matcher() as matches:
            for rows in map(pa.table, read(file)):
                found = np.flatnonzero(matches(rows.select(self._compared)))
                yield take_rows(rows.select(self._kept), found)


def changed_files(
    files: Sequence[DataFile], config: SourceConfig, previous: Snapshot | None
) -> list[DataFile]:
    """The text files that `previous` has not copied with these options."""
    known = {piece.origin for piece in previous.files} if previous else set()
    return [
        f for f, origin in zip(files, _origins(files, config), strict=True) if origin not in known
    ]


def _origins(files: Sequence[DataFile], config: SourceConfig) -> list[str]:
    row_filter = open_filter(config)
    options = digest(row_filter and row_filter.key(), sorted((config.read_options or {}).items()))
    return [digest(file.path, file.size, file.version, options) for file in files]
