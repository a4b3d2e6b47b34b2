"""What a job asks of a table that has no SQL of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import pyarrow as pa

from pcaqs_airflow.config import Settings
from pcaqs_airflow.engines import Engine
from pcaqs_airflow.io.address import optional_import
from pcaqs_airflow.io.columns import chosen_columns
from pcaqs_airflow.io.extract import Rows, write_extract
from pcaqs_airflow.io.files.data_file import DataFile, describe
from pcaqs_airflow.io.filters.bounds import Bound
from pcaqs_airflow.io.snapshot import Snapshot, SnapshotTable
from pcaqs_airflow.storage import Location

if TYPE_CHECKING:
    from pcaqs_airflow.io.filters.row_filter import RowFilter


class Scan:
    """`names` are the columns to read: those to publish, and those that `where` needs."""

    def __init__(self, available: Sequence[str], settings: Settings) -> None:
        self._kept = chosen_columns(available, settings)
        self._filter: RowFilter | None = None
        if settings.where:
            with optional_import("Filtering with where"):
                from pcaqs_airflow.io.filters import row_filter
            self._filter = row_filter.RowFilter(settings, available)
        needed = {*self._kept, *(self._filter.names if self._filter else ())}
        self.names = [name for name in available if name in needed]

    def bounds(self, schema: pa.Schema) -> list[Bound]:
        return self._filter.bounds(schema) if self._filter else []

    def extract_files(
        self,
        files: Sequence[DataFile],
        read: Callable[[DataFile], Iterable[Rows]],
        schema: pa.Schema,
        folder: Location,
        engine: Engine,
        previous: Snapshot | None = None,
    ) -> SnapshotTable:
        """Copy the matching rows of text files. `read` gives a file's rows as `schema`."""
        batches = (batch for file in files for batch in read(file))
        return self.extract(batches, schema, folder, engine, describe(files))

    def extract(
        self,
        pieces: Iterable[Rows],
        schema: pa.Schema,
        folder: Location,
        engine: Engine,
        version: str,
    ) -> SnapshotTable:
        """Keep the matching rows of `pieces`, which have the columns `names` as in `schema`."""
        if self._filter:
            pieces = self._filter.apply(pieces, schema, self._kept)
            schema = pa.schema([schema.field(name) for name in self._kept])
            version = f"{version}, filtered"
        return write_extract(pieces, schema, folder, engine, version)
