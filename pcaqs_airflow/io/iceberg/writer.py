"""An Iceberg table, overwritten by one commit whose snapshot carries the marker."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np
import pyarrow as pa
from pyiceberg.catalog import Catalog
from pyiceberg.exceptions import CommitFailedException, ValidationException
from pyiceberg.table import Table, Transaction
from pyiceberg.table.snapshots import Operation, ancestors_of

from pcaqs_airflow.config import Settings
from pcaqs_airflow.errors import DestinationError, SettingsError
from pcaqs_airflow.io import conversion
from pcaqs_airflow.io.address import Address
from pcaqs_airflow.io.iceberg.connection import IcebergTable
from pcaqs_airflow.io.loading import loaded, until_committed
from pcaqs_airflow.io.retyping import usual_field
from pcaqs_airflow.io.sink import (
    MARKER_KEY,
    ExistingOutput,
    PublicationMarker,
    ShouldWrite,
    StagedSample,
)
from pcaqs_airflow.storage import Connections

# PyIceberg holds a whole file's rows in memory.
_FILE_BYTES = 128 * 2**20
_PROMOTIONS = ({pa.int32(), pa.int64()}, {pa.float32(), pa.float64()})


def open_sink(address: Address, settings: Settings, connections: Connections) -> IcebergSink:
    if "snapshot" in address.options:
        raise SettingsError(f"The destination {address} cannot name a snapshot. Remove it.")
    return IcebergSink(IcebergTable(address, connections))


@dataclass(frozen=True)
class IcebergSink:
    place: IcebergTable
    single_file = False

    def check(self, schema: pa.Schema) -> None:
        _stored(schema)

    def existing_output(self) -> ExistingOutput | None:
        with self.place.catalog(DestinationError, "look at") as catalog:
            return _occupant(self.place.load(catalog))

    def publish(self, sample: StagedSample, should_write: ShouldWrite) -> None:
        with self.place.catalog(DestinationError, "write") as catalog:
            until_committed(lambda: self._try_commit(catalog, sample, should_write), self.place)

    def _try_commit(
        self, catalog: Catalog, sample: StagedSample, should_write: ShouldWrite
    ) -> bool:
        table = self.place.load(catalog)
        if not should_write(_occupant(table)):
            return True
        seen = table and table.metadata_location
        schema, marker = _stored(sample.schema), {MARKER_KEY: sample.marker.to_json()}
        try:
            if table is None:
                catalog.create_namespace_if_not_exists(self.place.identifier[:-1])
                transaction: Transaction = catalog.create_table_transaction(
                    self.place.identifier, schema
                )
            else:
                transaction = _emptied(table, schema)
            partitions = partial(_check_partitions, _partition_columns(transaction))
            with loaded(sample, schema, conversion.check_finite, partitions) as batches:
                _append(transaction, batches, marker)
            transaction.commit_transaction()
        except Exception:
            now = self.place.load(catalog)
            if (now and now.metadata_location) == seen:
                raise
            return False
        return True


def _occupant(table: Table | None) -> ExistingOutput | None:
    """Compaction keeps the rows, and so the marker. Any other write makes the table foreign."""
    if table is None:
        return None
    for snapshot in ancestors_of(table.current_snapshot(), table.metadata):
        if snapshot.summary is None:
            break
        if snapshot.summary.operation != Operation.REPLACE:
            return ExistingOutput(PublicationMarker.from_json(snapshot.summary[MARKER_KEY]))
    return ExistingOutput(None)


@dataclass(frozen=True)
class _CommitsOnce:
    """A catalog whose refusal of a commit PyIceberg does not recognise.

    It would retry on top of another writer's commit, and at last delete our manifests. Those are
    the table's own if a commit was sent twice, and only the second was refused.
    """

    catalog: Catalog

    def __getattr__(self, name: str) -> Any:
        return getattr(self.catalog, name)

    def commit_table(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.catalog.commit_table(*args, **kwargs)
        except (CommitFailedException, ValidationException) as error:
            raise RuntimeError(f"The catalog refused the commit: {error}") from None


def _emptied(table: Table, schema: pa.Schema) -> Transaction:
    """A transaction that has removed every row, and given the table the sample's columns."""
    table.catalog = cast(Catalog, _CommitsOnce(table.catalog))
    transaction = table.transaction()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Delete operation did not match|Merge on read")
        transaction.delete("true")
    _give_columns(transaction, schema)
    return transaction


def _give_columns(transaction: Transaction, schema: pa.Schema) -> None:
    """A column keeps its identity where Iceberg allows, and its comment in any case."""
    before = transaction.table_metadata.schema()
    wanted = {field.name: field.type for field in schema}
    with transaction.update_schema() as update:
        for field in map(usual_field, before.as_arrow()):
            kinds = {field.type, wanted.get(field.name)}
            if len(kinds) > 1 and kinds not in _PROMOTIONS:
                update.delete_column((field.name,))
    notes = {field.name: {"doc": field.doc} for field in before.fields if field.doc}
    with transaction.update_schema() as update:
        update.union_by_name(pa.schema([f.with_metadata(notes.get(f.name, {})) for f in schema]))
    if transaction.table_metadata.schema().as_arrow().names != schema.names:
        with transaction.update_schema() as update:
            for name in reversed(schema.names):
                update.move_first((name,))


def _partition_columns(transaction: Transaction) -> set[str | None]:
    metadata = transaction.table_metadata
    return {metadata.schema().find_column_name(field.source_id) for field in metadata.spec().fields}


def _check_partitions(names: set[str | None], batch: pa.RecordBatch) -> None:
    """PyIceberg finds a partition's rows by equality: none for NaN, and both zeros for each."""
    for field in batch.schema:
        if field.name in names and pa.types.is_floating(field.type):
            values = batch[field.name].drop_null().to_numpy()
            if (np.isnan(values) | (values == 0) & np.signbit(values)).any():
                raise conversion.cannot_partition("PyIceberg", field.name, "NaN or -0.0")


def _append(
    transaction: Transaction, batches: pa.RecordBatchReader, marker: dict[str, str]
) -> None:
    held: list[pa.RecordBatch] = []
    for batch in batches:
        if sum(earlier.nbytes for earlier in held) > _FILE_BYTES:
            transaction.append(pa.Table.from_batches(held))
            held = []
        held.append(batch)
    transaction.append(pa.Table.from_batches(held, batches.schema), marker)


def _stored(schema: pa.Schema) -> pa.Schema:
    return pa.schema(map(usual_field, conversion.schema_for("Iceberg", schema, _leaf)))


def _leaf(kind: pa.DataType) -> pa.DataType | None:
    kind = conversion.portable(kind)
    if pa.types.is_duration(kind) or pa.types.is_decimal256(kind):
        return None
    return pa.int32() if kind in (pa.int8(), pa.int16()) else kind
