"""One version of a Delta table."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import UTC, date, datetime

import pyarrow as pa

from pcaqs_airflow.config import Settings
from pcaqs_airflow.engines import Engine
from pcaqs_airflow.errors import SourceError
from pcaqs_airflow.io.address import Address
from pcaqs_airflow.io.delta.connection import IN_ORDER, DeltaFolder
from pcaqs_airflow.io.filters.bounds import Bound
from pcaqs_airflow.io.filters.scan import Scan
from pcaqs_airflow.io.parquet.files import conform
from pcaqs_airflow.io.snapshot import Snapshot, SnapshotTable
from pcaqs_airflow.io.sql import statements as sql
from pcaqs_airflow.storage import Connections, Location


def open_source(address: Address, settings: Settings, connections: Connections) -> DeltaSource:
    address.allow_only("version")
    return DeltaSource(DeltaFolder.at(address, connections), settings)


@dataclass(frozen=True)
class DeltaSource:
    folder: DeltaFolder
    settings: Settings

    def covers(self, place: object) -> bool:
        return isinstance(place, Location) and self.folder.location.contains(place)

    def snapshot(
        self, folder: Location, engine: Engine, previous: Snapshot | None = None
    ) -> SnapshotTable:
        with self.folder.errors_as(SourceError, "read"):
            version = self.folder.address.whole_number("version")
            table = self.folder.load(version)
            if table is None:
                expired = "" if version is None else ", and that the version has not expired"
                raise SourceError(
                    f"There is no Delta table at {self.folder.address}. Check the path{expired}."
                )
            whole = pa.schema(table.schema().to_arrow())
            scan = Scan(whole.names, self.settings)
            schema = pa.schema([whole.field(name).remove_metadata() for name in scan.names])
            predicate = " AND ".join(map(_condition, scan.bounds(schema))) or None
            batches = table.scan(scan.names, predicate, session_config=IN_ORDER)
            pieces = (conform(b, schema, {}) for b in pa.RecordBatchReader.from_stream(batches))
            return scan.extract(pieces, schema, folder, engine, f"Delta version {table.version()}")


def _condition(bound: Bound) -> str:
    values = ", ".join(map(_literal, bound.values))
    return f"{sql.quote(bound.column)} {bound.operator} ({values})"


def _literal(value: int | str | date) -> str:
    """delta-rs takes no parameters."""
    if isinstance(value, datetime) and value.tzinfo:
        value = value.astimezone(UTC)
    if isinstance(value, date):
        return sql.literal(value.isoformat())
    return sql.literal(value) if isinstance(value, str) else str(value)
