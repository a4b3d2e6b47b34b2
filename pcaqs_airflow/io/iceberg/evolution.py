"""Giving an Iceberg table the sample's columns and partitioning, inside a transaction."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import pyarrow as pa
from pyiceberg.table import Transaction

from pcaqs_airflow.errors import DestinationError
from pcaqs_airflow.io.retyping import usual_field

_PROMOTIONS = ({pa.int32(), pa.int64()}, {pa.float32(), pa.float64()})


def evolve(
    transaction: Transaction, schema: pa.Schema, kept: Collection[str], layout: Sequence[str] | None
) -> pa.Schema:
    """Return the schema of the data files. With no `layout`, the partitioning stays as it is."""
    if layout is not None and (fields := transaction.table_metadata.spec().fields):
        with transaction.update_spec() as update:
            for field in fields:
                update.remove_field(field.name)
    schema = _set_columns(transaction, schema, kept)
    if layout:
        with transaction.update_spec() as update:
            for name in layout:
                update.add_identity(name)
    return schema


def _set_columns(transaction: Transaction, schema: pa.Schema, kept: Collection[str]) -> pa.Schema:
    """A column keeps its identity where Iceberg allows, and its comment in any case."""
    before, spec = transaction.table_metadata.schema(), transaction.table_metadata.spec()
    identifiers = before.identifier_field_names()
    needed = {*identifiers, *(before.find_column_name(field.source_id) for field in spec.fields)}
    wanted = {field.name: field.type for field in schema}
    with transaction.update_schema() as update:
        for field in map(usual_field, before.as_arrow()):
            kinds = {field.type, wanted.get(field.name)}
            if len(kinds) == 1 or kinds in _PROMOTIONS:
                continue
            if field.name in needed:
                raise DestinationError(
                    f"The destination is identified or partitioned by {field.name!r}, so the "
                    f"sample needs that column as {field.type}. Include it, or cast it."
                )
            if field.name not in kept:
                update.delete_column((field.name,))
    schema = pa.schema(field.with_nullable(field.name not in identifiers) for field in schema)
    notes = {field.name: {"doc": field.doc} for field in before.fields if field.doc}
    with transaction.update_schema() as update:
        update.union_by_name(pa.schema([f.with_metadata(notes.get(f.name, {})) for f in schema]))
    now = [field.name for field in transaction.table_metadata.schema().fields]
    if [name for name in now if name not in kept] != schema.names:
        with transaction.update_schema() as update:
            for name in reversed(schema.names):
                update.move_first((name,))
    return schema
