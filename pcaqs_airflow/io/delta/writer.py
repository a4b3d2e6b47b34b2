"""A Delta table, overwritten by one commit that carries the marker."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import pyarrow as pa
from deltalake import CommitProperties, DeltaTable, write_deltalake

from pcaqs_airflow.config import Settings
from pcaqs_airflow.errors import DestinationError
from pcaqs_airflow.io import conversion
from pcaqs_airflow.io.address import Address
from pcaqs_airflow.io.delta.connection import IN_ORDER, DeltaFolder
from pcaqs_airflow.io.loading import loaded, until_committed
from pcaqs_airflow.io.sink import (
    MARKER_KEY,
    ExistingOutput,
    PublicationMarker,
    ShouldWrite,
    StagedSample,
)
from pcaqs_airflow.storage import Connections, Location

_KEEP_THE_ROWS = {
    "ADD CONSTRAINT",
    "ADD FEATURE",
    "CHANGE COLUMN",
    "DROP CONSTRAINT",
    "OPTIMIZE",
    "SET TBLPROPERTIES",
    "UNSET TBLPROPERTIES",
    "UPDATE FIELD METADATA",
    "UPDATE TABLE METADATA",
    "UPGRADE PROTOCOL",
    "VACUUM END",
    "VACUUM START",
}
# Files without a log are someone's data, unless this shows that a first write of ours was killed.
_CLAIM = "_pcaqs_claim"


def open_sink(address: Address, settings: Settings, connections: Connections) -> DeltaSink:
    address.allow_only()
    return DeltaSink(DeltaFolder.at(address, connections))


@dataclass(frozen=True)
class DeltaSink:
    folder: DeltaFolder
    single_file = False

    @property
    def place(self) -> Location:
        return self.folder.location

    def check(self, schema: pa.Schema) -> None:
        _stored(schema)
        if (info := self.place.info()) and info["type"] == "file":
            raise DestinationError(f"{self.place} is a file, and a Delta table is a folder.")

    def existing_output(self) -> ExistingOutput | None:
        with self.folder.errors_as(DestinationError, "look at"):
            return self._occupant(self.folder.load())

    def publish(self, sample: StagedSample, should_write: ShouldWrite) -> None:
        with self.folder.errors_as(DestinationError, "write"):
            until_committed(lambda: self._try_commit(sample, should_write), self.place)

    def _occupant(self, table: DeltaTable | None) -> ExistingOutput | None:
        if table is None:
            is_foreign = self.place.files() and not (self.place / _CLAIM).info()
            return ExistingOutput(None) if is_foreign else None
        for commit in table.history():
            if (
                commit["version"] <= table.version()
                and commit.get("operation") not in _KEEP_THE_ROWS
            ):
                return ExistingOutput(PublicationMarker.from_json(commit.get(MARKER_KEY)))
        return ExistingOutput(None)

    def _try_commit(self, sample: StagedSample, should_write: ShouldWrite) -> bool:
        table = self.folder.load()
        existing = self._occupant(table)
        if not should_write(existing):
            return True
        if existing is None:
            (self.place / _CLAIM).write_bytes(b"")
        seen = table.version() if table else None
        schema = _with_notes(_stored(sample.schema), table)
        # With no retries, the commit succeeds only as the version right after the one just seen.
        commit = CommitProperties({MARKER_KEY: sample.marker.to_json()}, max_commit_retries=0)
        partitions = partial(_check_partitions, table.metadata().partition_columns if table else [])
        with loaded(sample, schema, conversion.check_finite, partitions) as batches:
            try:
                write_deltalake(
                    table or self.folder.uri,
                    batches,
                    mode="overwrite" if table else "error",
                    schema_mode="overwrite" if table else None,
                    storage_options=self.folder.storage_options(),
                    commit_properties=commit,
                    session_config=IN_ORDER,
                )
            except Exception:
                now = self.folder.load()
                if (now.version() if now else None) == seen:
                    raise
                return False
        return True


def _check_partitions(names: list[str], batch: pa.RecordBatch) -> None:
    """The log holds a partition's value as text, in which these stand for null or are garbled."""
    for name in set(names) & set(batch.schema.names):
        for value in batch[name].unique().to_pylist():
            if isinstance(value, bytes):
                raise conversion.cannot_partition("Delta", name, "bytes")
            if value in ("", "__HIVE_DEFAULT_PARTITION__"):
                raise conversion.cannot_partition("Delta", name, f"the text {value!r}")


def _stored(schema: pa.Schema) -> pa.Schema:
    conversion.check_distinct_without_case("Delta", schema)
    return conversion.schema_for("Delta", schema, _leaf)


def _leaf(kind: pa.DataType) -> pa.DataType | None:
    kind, types = conversion.portable(kind), pa.types
    if types.is_time(kind) or types.is_duration(kind) or types.is_decimal256(kind):
        return None
    return pa.string() if kind == pa.uuid() else kind


def _with_notes(schema: pa.Schema, table: DeltaTable | None) -> pa.Schema:
    """Columns keep the comments that the table has for them."""
    notes = {f.name: f.metadata for f in pa.schema(table.schema().to_arrow())} if table else {}
    return pa.schema([pa.field(f.name, f.type, metadata=notes.get(f.name)) for f in schema])
