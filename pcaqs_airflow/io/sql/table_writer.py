"""A table in Snowflake, BigQuery or Databricks, whose rows are replaced in one commit.

None of them commits a comment together with rows. So the comment is written first, with the new
record and the old one, and a checksum of the rows shows which of the two is true.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from pcaqs_airflow.config import OutputConfig
from pcaqs_airflow.engines import Engine
from pcaqs_airflow.errors import DestinationError, SettingsError
from pcaqs_airflow.io import conversion
from pcaqs_airflow.io.driver_errors import touching_rows
from pcaqs_airflow.io.loading import gathered, staged_tables
from pcaqs_airflow.io.sink import MARKER_KEY, ExistingOutput, Replacement, ShouldWrite, StagedSample
from pcaqs_airflow.io.sql import statements as sql
from pcaqs_airflow.io.sql.connection import Warehouse
from pcaqs_airflow.io.sql.loaders import LOADERS, Loader
from pcaqs_airflow.io.table_state import WHOLE_TABLE, PublicationRecord, TableState

_RECORD = f"{MARKER_KEY}="


@dataclass(frozen=True)
class WarehouseSink:
    """`sql://conn_id?table=name`. The table keeps its grants, policies and clustering."""

    place: Warehouse
    output: OutputConfig
    single_file = False

    def check(self, schema: pa.Schema) -> None:
        """Raise if the table cannot take a sample with these columns."""
        if self.output.partition_by:
            raise SettingsError(
                f"partition_by does not apply to {self.place}. Create the table with the "
                "partitions that you want, which every publication keeps."
            )
        with self._open("write") as table:
            table.stored_schema(schema)

    def existing_output(self) -> ExistingOutput | None:
        """What a reader would find now, or None if there are no rows."""
        with self._open("look at") as table:
            return table.state().existing()

    def publish(
        self, sample: StagedSample, should_write: ShouldWrite, engine: Engine | None = None
    ) -> Replacement:
        """Load the sample beside the table, and then decide whether it replaces the rows."""
        with self._open("write") as table:
            loader, schema = table.loader, table.stored_schema(sample.schema)
            staging = [*table.parts[:-1], f"PCAQS_STAGING_{sample.marker.sample_id.upper()}"]
            loader.create_staging(staging, ", ".join(_definition(loader, f) for f in schema))
            try:
                _load(loader, staging, sample, schema)
                # Loading takes long, so the table is looked at again.
                return self._find(loader).replace(
                    staging, schema, sample, self.output, should_write
                )
            finally:
                with suppress(Exception):  # The error that led here matters more.
                    loader.driver.run(f"DROP TABLE IF EXISTS {loader.name(staging)}")

    @contextmanager
    def _open(self, verb: str) -> Iterator[_Table]:
        with self.place.driver(DestinationError, f"{verb} {self.place}") as driver:
            if driver.dialect not in LOADERS:
                raise SettingsError(
                    f"{self.place} is not in Snowflake, BigQuery or Databricks. For another "
                    "warehouse, write ?file=where/the/sample.parquet, and give load_sql."
                )
            yield self._find(LOADERS[driver.dialect](driver))

    def _find(self, loader: Loader) -> _Table:
        spellings = sql.spellings(self.place.address.options["table"], loader.driver.dialect)
        for parts in reversed(spellings):  # A new table gets the name that needs no quotes.
            if types := loader.column_types(parts):
                return _Table(loader, parts, types, (loader.comment(parts) or "").splitlines())
        return _Table(loader, spellings[-1], {}, [])


@dataclass(frozen=True)
class _Table:
    """The destination as it is. `types` is empty if it does not exist."""

    loader: Loader
    parts: list[str]
    types: dict[str, pa.DataType]
    comment: list[str]

    def spelled(self, name: str) -> str:
        """The table's column `ID` takes the sample's `id`."""
        alike = (held for held in self.types if held.casefold() == name.casefold())
        return name if name in self.types else next(alike, name)

    def stored_schema(self, schema: pa.Schema) -> pa.Schema:
        """The sample's columns as the table will hold them."""
        conversion.check_distinct_without_case(self.loader.title, schema)
        fields = []
        for field in schema:
            wanted = conversion.field_for(self.loader.title, field, self._leaf).type
            if not self.loader.sql_type(wanted):
                raise conversion.cannot_hold(self.loader.title, field)
            held = self.types.get(self.spelled(field.name), wanted)
            fits = pa.types.is_null(field.type) or _family(held) == _family(wanted)
            if not (fits and self.loader.sql_type(conversion.portable(held))):
                raise DestinationError(
                    f"Column {field.name!r} of {self.loader.name(self.parts)} is {held}, and the "
                    f"sample's is {wanted}. Alter it, or drop the table."
                )
            fields.append((self.spelled(field.name), held))
        return pa.schema(fields)

    def _leaf(self, kind: pa.DataType) -> pa.DataType:
        kind = conversion.portable(kind)
        if self.loader.sql_type(kind):
            return kind
        if pa.types.is_integer(kind):
            return pa.int64()
        return {pa.float32(): pa.float64(), pa.uuid(): pa.string()}.get(kind, kind)

    def state(self) -> TableState:
        """The table with the record that its rows match, newest first."""
        if not (self.types and (count := self.loader.counts(self.parts)[0])):
            return TableState(columns=list(self.types))
        lines = (line.removeprefix(_RECORD) for line in self.comment if line.startswith(_RECORD))
        records = list(filter(None, map(PublicationRecord.from_json, lines)))
        # A publication that was cut short may have added its columns already.
        ours = [name for record in records for name in record.columns or ()]
        matching = (
            replace(record, columns=ours)
            for record in records
            if (names := _hashed_columns(record)) <= self.types.keys()
            and self.loader.checksum(self.parts, names) == record.checksums.get(WHOLE_TABLE)
        )
        found, rows = next(matching, None), {WHOLE_TABLE: count}
        were_null = [name for name in found.null_columns if name in self.types] if found else []
        changed = rows if self._all_null(were_null) != were_null else ()
        return TableState(found, list(self.types), rows=rows, changed=changed)

    def _all_null(self, names: list[str]) -> list[str]:
        counts = self.loader.counts(self.parts, names)[1:] if names else []
        return [name for name, count in zip(names, counts, strict=True) if not count]

    def replace(
        self,
        staging: list[str],
        schema: pa.Schema,
        sample: StagedSample,
        output: OutputConfig,
        should_write: ShouldWrite,
    ) -> Replacement:
        """Move the rows of `staging` into the table, if `should_write` agrees."""
        loader, state = self.loader, self.state()
        plan = state.plan(sample, [WHOLE_TABLE], output, should_write)
        if not plan.cleared:
            return plan
        others = [name for name in self.types if name not in schema.names]
        checksum = loader.checksum(staging, schema.names)
        record = PublicationRecord(
            plan.written[WHOLE_TABLE],
            [*schema.names, *others],
            others,
            checksums={WHOLE_TABLE: checksum},
        )
        users = [line for line in self.comment if not line.startswith(_RECORD)]
        old = [line for line in self.comment if state.record and _is_of(line, state.record)][:1]
        comment = "\n".join([*users, _RECORD + record.to_json(), *old])
        columns = loader.columns(schema.names)
        query = f"SELECT {columns} FROM {loader.name(staging)}"
        if not self.types:
            loader.create(self.parts, comment, query)
            return plan
        loader.set_comment(self.parts, comment)
        for field in schema:
            if field.name not in self.types:
                added = _definition(loader, field)
                loader.driver.run(f"ALTER TABLE {loader.name(self.parts)} ADD COLUMN {added}")
        with touching_rows():
            loader.overwrite(self.parts, columns, query)
        # Only now is it known which other columns have no default, so that a value is someone's.
        if null_columns := self._all_null(others):
            record = replace(record, null_columns=null_columns)
            loader.set_comment(self.parts, "\n".join([*users, _RECORD + record.to_json()]))
        return plan


def _load(loader: Loader, staging: list[str], sample: StagedSample, schema: pa.Schema) -> None:
    """A warehouse fills a column that it could not match with nulls, so the values are counted."""
    sent = np.zeros(1 + len(schema), np.int64)
    for rows in gathered(staged_tables(sample)):
        rows = conversion.convert_finite(rows.rename_columns(schema.names), schema)
        sent += [len(rows), *(len(rows) - column.null_count for column in rows.columns)]
        with touching_rows():
            loader.append(staging, rows)
    if loader.counts(staging, schema.names) != sent.tolist():
        raise DestinationError(
            f"{loader.title} did not load all of the sample's values, so the table is unchanged. "
            "Publish a file with ?file=, and load it with load_sql."
        )


def _definition(loader: Loader, field: pa.Field) -> str:
    portable = conversion.portable(field.type)
    return f"{loader.columns([field.name])} {loader.sql_type(portable)}"


def _hashed_columns(record: PublicationRecord) -> set[str]:
    return set(record.columns or ()) - set(record.users_columns)


def _is_of(line: str, record: PublicationRecord) -> bool:
    return line.startswith(_RECORD) and record.marker.sample_id in line


def _family(kind: pa.DataType) -> object:
    """Within a family, a value is converted exactly or the conversion fails."""
    if pa.types.is_integer(kind) or pa.types.is_decimal(kind):
        return "exact number"
    return conversion.portable(kind)
