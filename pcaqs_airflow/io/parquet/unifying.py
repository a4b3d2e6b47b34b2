"""One schema for files that were written at different times."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence

import pyarrow as pa

from pcaqs_airflow.errors import SourceError
from pcaqs_airflow.io.declared import without_declared_type
from pcaqs_airflow.io.sink import MARKER_KEY

# Readers trust these copies of the schema over the columns that a file really has.
_SCHEMA_COPIES = (b"org.apache.spark.sql.parquet.row.metadata", b"parquet.avro.schema")
_PANDAS = b"pandas"


def check_related(columns: Mapping[str, Sequence[str]], wanted: Sequence[str]) -> None:
    """`columns` has each file's names, and `wanted` those that will be read."""
    first_path, first = next(iter(columns.items()))
    for path, names in columns.items():
        if path != first_path and set(first).isdisjoint(names):
            raise SourceError(
                f"{first_path} and {path} have no column in common, so they are not one table. "
                "Choose the files with a glob."
            )
    spellings: dict[str, str] = {}
    for name in wanted:
        other = spellings.setdefault(name.casefold(), name)
        if other != name and not any(name in held and other in held for held in columns.values()):
            one, two = ([path for path in columns if n in columns[path]] for n in (other, name))
            if one and two:
                raise SourceError(
                    f"{one[0]} has a column {other!r}, and {two[0]} has {name!r}. They would "
                    "become two half-empty columns. Spell them alike, or exclude one."
                )


def unify(schemas: Mapping[str, pa.Schema], names: Sequence[str]) -> list[pa.Field]:
    """The fields `names`, wide enough for every file. `schemas` has one file of each schema."""
    check_related({path: schema.names for path, schema in schemas.items()}, names)
    by_name = {path: {field.name: field for field in schema} for path, schema in schemas.items()}
    unified = []
    for name in names:
        fields = {path: held[name] for path, held in by_name.items() if name in held}
        merged = next(iter(fields.values()))
        for path, field in fields.items():
            wider = _widen(merged, field)
            if wider is None:
                others = (other for other, held in fields.items() if not _widen(held, field))
                other = next(others, next(iter(fields)))
                raise disagreement(name, {other: fields[other].type, path: field.type})
            merged = wider
        if any(field.metadata != merged.metadata for field in fields.values()):
            merged = without_declared_type(merged)  # One file's type could round another's values.
        unified.append(merged.with_nullable(True) if len(fields) < len(schemas) else merged)
    return unified


def disagreement(name: str, types: Mapping[str, pa.DataType]) -> SourceError:
    sides = " but ".join(f"{kind} in {path}" for path, kind in types.items())
    return SourceError(
        f"Column {name!r} is {sides}, and no one type holds the values of both. "
        "Give it one type in the source, or exclude it."
    )


def may_lose(held: pa.DataType, wanted: pa.DataType) -> bool:
    """Whether only the values can tell if a widening is exact, as from int64 to float64."""
    if held == wanted or pa.types.is_null(held):
        return False
    if pa.types.is_signed_integer(held) and pa.types.is_signed_integer(wanted):
        return False
    return not (pa.types.is_floating(held) or _family(held) in ("string", "binary"))


def _widen(one: pa.Field, other: pa.Field) -> pa.Field | None:
    if one.type != other.type:
        one, other = (field.with_type(_decoded(field.type)) for field in (one, other))
        if not _same_meaning(one.type, other.type):
            return None
        if _family(one.type) == _family(other.type) in ("string", "binary"):
            other = other.with_type(one.type)
        if {_family(one.type), _family(other.type)} == {"integer", "float"}:
            one = one.with_type(pa.float64())
    try:
        schemas = [pa.schema([one]), pa.schema([other])]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0)
    except pa.ArrowException:
        return None


def _decoded(kind: pa.DataType) -> pa.DataType:
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def _same_meaning(one: pa.DataType, other: pa.DataType) -> bool:
    """Arrow would also merge decimals into floats, which rounds, and text into bytes."""
    families = {"binary" if pa.types.is_fixed_size_binary(k) else _family(k) for k in (one, other)}
    if families in ({"decimal", "float"}, {"string", "binary"}):
        return False
    if pa.types.is_struct(one) and pa.types.is_struct(other):
        pairs = [(field, other.field(field.name)) for field in one if field.name in other.names]
    else:
        count = min(one.num_fields, other.num_fields)
        pairs = [(one.field(index), other.field(index)) for index in range(count)]
    return all(_same_meaning(left.type, right.type) for left, right in pairs)


def _family(kind: pa.DataType) -> str:
    if pa.types.is_integer(kind):
        return "integer"
    if pa.types.is_floating(kind):
        return "float"
    if pa.types.is_decimal(kind):
        return "decimal"
    return str(kind).removeprefix("large_").removesuffix("_view")


def with_metadata(fields: Sequence[pa.Field], written: pa.Schema, reshaped: bool) -> pa.Schema:
    """A schema with those of a file's notes that stay true. `reshaped`: a column will be added."""
    metadata = dict(written.metadata or {})
    metadata.pop(MARKER_KEY.encode(), None)
    schema = pa.schema(fields)
    if reshaped or not schema.equals(written):
        metadata = {key: value for key, value in metadata.items() if key not in _SCHEMA_COPIES}
        intact = {field.name for field in written} & set(schema.names)
        intact = {name for name in intact if schema.field(name).type == written.field(name).type}
        if notes := _pandas_notes(metadata.pop(_PANDAS, b""), intact):
            metadata[_PANDAS] = notes
    return schema.with_metadata(metadata) if metadata else schema


def _pandas_notes(text: bytes, names: set[str]) -> bytes | None:
    try:
        notes = json.loads(text)
        notes["columns"] = [entry for entry in notes["columns"] if entry["field_name"] in names]
        notes["index_columns"] = [name for name in notes["index_columns"] if str(name) in names]
    except (ValueError, KeyError, TypeError):
        return None
    return json.dumps(notes).encode()
