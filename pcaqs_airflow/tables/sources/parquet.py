"""Parquet as a source: a file, a folder or a glob."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from pcaqs_airflow.engines import Engine
from pcaqs_airflow.errors import SourceError
from pcaqs_airflow.settings import Settings
from pcaqs_airflow.storage import Location, version_of
from pcaqs_airflow.tables.columns import chosen_columns
from pcaqs_airflow.tables.parquet import ParquetTable, Pin, PinnedFile, open_parquet
from pcaqs_airflow.tables.table import chunk_rows


@dataclass(frozen=True)
class ParquetSource:
    location: Location
    settings: Settings

    def covers(self, place: object) -> bool:
        return isinstance(place, Location) and self.location.contains(place)

    def pin(self, extract: Location, engine: Engine) -> ParquetTable:
        files = self.location.files()
        if not files:
            raise SourceError(f"There is nothing at {self.location}. Check the path.")
        return pin_files(self.location, files, self.settings, engine)


def pin_files(
    root: Location, files: Mapping[str, Mapping[str, Any]], settings: Settings, engine: Engine
) -> ParquetTable:
    """Pin `files`, a map from path to the store's info, as one table."""

    def read_footer(path: str) -> tuple[PinnedFile, pa.Schema]:
        info = files[path]
        with open_parquet(root.at(path), size=info["size"]) as parquet:
            groups = [parquet.metadata.row_group(i).num_rows for i in range(parquet.num_row_groups)]
            return PinnedFile(path, info["size"], version_of(info), groups), parquet.schema_arrow

    footers = list(engine.map(read_footer, [[path] for path in files], "Pinning"))
    schema = footers[0][1]
    schema = pa.schema(
        [schema.field(name) for name in chosen_columns(schema.names, settings)], schema.metadata
    )
    pinned = [file for file, _ in footers]
    version = f"{len(pinned)} files"
    return ParquetTable(
        Pin(str(root), pinned, schema.serialize().to_pybytes(), chunk_rows(schema), version), root
    )
