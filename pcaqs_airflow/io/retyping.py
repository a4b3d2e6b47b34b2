"""Arrow types and values, at any depth."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

import pyarrow as pa

Leaf = Callable[[pa.DataType], pa.DataType]


def is_list(kind: pa.DataType) -> bool:
    return bool(kind.num_fields == 1 and "list" in str(kind).partition("<")[0])


def retyped(kind: pa.DataType, leaf: Leaf) -> pa.DataType:
    """`kind` with plain lists, no dictionaries, and `leaf` applied to every innermost type."""
    if pa.types.is_dictionary(kind):
        return retyped(kind.value_type, leaf)
    if pa.types.is_map(kind):
        return pa.map_(retyped(kind.key_type, leaf), retyped(kind.item_type, leaf))
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, retyped(field.type, leaf)) for field in kind])
    if is_list(kind):
        return pa.list_(retyped(kind.value_type, leaf))
    name = str(kind).removeprefix("large_").removesuffix("_view")
    return leaf({"string": pa.string(), "binary": pa.binary()}.get(name, kind))


def leaf_values(values: pa.Array) -> Iterator[pa.Array]:
    """The innermost arrays of structs, lists and maps."""
    if pa.types.is_struct(values.type):
        for child in values.flatten():
            yield from leaf_values(child)
    elif values.type.num_fields:
        yield from leaf_values(values.values)
    else:
        yield values


def usual_field(field: pa.Field) -> pa.Field:
    """The field without a reader's choice of layout, such as large strings."""
    return pa.field(field.name, retyped(field.type, lambda kind: kind), field.nullable)


def conform(
    batch: pa.RecordBatch | pa.Table, schema: pa.Schema, partition: Mapping[str, str | None]
) -> pa.Table:
    """Give a file's rows the table's columns and types."""
    if batch.schema.equals(schema):
        batches = batch.to_batches() if isinstance(batch, pa.Table) else [batch]
        return pa.Table.from_batches(batches, schema)
    held = dict(zip(batch.schema.names, batch.columns, strict=True))

    def values(column: pa.Field) -> pa.Array:
        if column.name in held and not pa.types.is_null(held[column.name].type):
            return held[column.name].cast(column.type)
        if (text := partition.get(column.name)) is None:
            return pa.nulls(len(batch), column.type)
        return pa.repeat(pa.scalar(text).cast(column.type), len(batch))

    return pa.Table.from_arrays([values(column) for column in schema], schema=schema)
