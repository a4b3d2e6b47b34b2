"""One schema for files that were written at different times."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import pyarrow as pa

from pcaqs_airflow.errors import SourceError
from pcaqs_airflow.io.declared import without_declared_type
from pcaqs_airflow.io.parquet.metadata import geometries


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
                    "become two half-empty columns. Spell them alike, or exclude them."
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


def check_geometries(schemas: Mapping[str, pa.Schema], names: Collection[str]) -> None:
    """Refuse GeoParquet files whose coordinates mean different things, since one footer remains."""
    seen: dict[str, tuple[str, object]] = {}
    for path, schema in schemas.items():
        for name, notes in geometries(schema).items():
            meaning = [notes.get(key, "") for key in ("encoding", "crs", "edges")]
            if name in names and (first := seen.setdefault(name, (path, meaning)))[1] != meaning:
                raise SourceError(
                    f"Column {name!r} has another coordinate system or encoding in {path} than in "
                    f"{first[0]}. Convert the files to one, or exclude it."
                )
