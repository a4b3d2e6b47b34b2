"""One snapshot of an Iceberg table."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from pyiceberg import expressions
from pyiceberg.io.pyarrow import ArrowScan, schema_to_pyarrow
from pyiceberg.table import DataScan

from pcaqs_airflow.config import Settings
from pcaqs_airflow.engines import Engine
from pcaqs_airflow.errors import SourceError
from pcaqs_airflow.io.address import Address
from pcaqs_airflow.io.filters.bounds import Bound
from pcaqs_airflow.io.filters.scan import Scan
from pcaqs_airflow.io.iceberg.connection import IcebergTable
from pcaqs_airflow.io.parquet.files import conform
from pcaqs_airflow.io.retyping import usual_field
from pcaqs_airflow.io.snapshot import Snapshot, SnapshotTable
from pcaqs_airflow.storage import Connections, Location

_COMPARISONS: dict[str, Any] = {
    "in": expressions.In,
    ">=": expressions.GreaterThanOrEqual,
    "<=": expressions.LessThanOrEqual,
}


def open_source(address: Address, settings: Settings, connections: Connections) -> IcebergSource:
    return IcebergSource(IcebergTable(address, connections), settings)


@dataclass(frozen=True)
class IcebergSource:
    table: IcebergTable
    settings: Settings

    def covers(self, place: object) -> bool:
        with self.table.catalog(SourceError, "read") as catalog:
            table = self.table.load(catalog)
        if table and isinstance(place, IcebergTable):
            with place.catalog(SourceError, "read") as catalog:
                other = place.load(catalog)
            return other is not None and other.metadata.table_uuid == table.metadata.table_uuid
        if table and isinstance(place, Location):
            return place.at(place.fs._strip_protocol(table.location())).contains(place)
        return False

    def snapshot(
        self, folder: Location, engine: Engine, previous: Snapshot | None = None
    ) -> SnapshotTable:
        with self.table.catalog(SourceError, "read") as catalog:
            table = self.table.load(catalog)
            if table is None:
                raise SourceError(f"There is no table {self.table}. Check its name and catalog.")
            rows = table.scan(snapshot_id=self.table.address.whole_number("snapshot"))
            whole = schema_to_pyarrow(rows.projection(), include_field_ids=False)
            scan = Scan(whole.names, self.settings)
            schema = pa.schema([usual_field(whole.field(name)) for name in scan.names])
            rows = rows.select(*scan.names)
            for bound in scan.bounds(schema):
                # PyIceberg finds a filter's column in today's schema, even for an old snapshot.
                column = rows.projection().find_field(bound.column)
                if column in table.schema().fields:
                    rows = rows.filter(_condition(bound))
            snapshot = rows.snapshot()
            version = f"Iceberg snapshot {snapshot.snapshot_id if snapshot else 'none'}"
            pieces = (conform(batch, schema, {}) for batch in _batches(rows))
            return scan.extract(pieces, schema, folder, engine, version)


def _batches(rows: DataScan) -> Iterator[pa.RecordBatch]:
    """File by file. PyIceberg's own reader loads every file at once."""
    reader = ArrowScan(rows.table_metadata, rows.io, rows.projection(), expressions.AlwaysTrue())
    for task in rows.plan_files():
        yield from reader.to_record_batches([task])


def _condition(bound: Bound) -> expressions.BooleanExpression:
    operand = bound.values if bound.operator == "in" else bound.values[0]
    return _COMPARISONS[bound.operator](bound.column, operand)
