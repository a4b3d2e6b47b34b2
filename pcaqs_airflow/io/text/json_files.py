"""JSON files: their keys and types, from the first lines or from all."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from duckdb import list_type, map_type, sqltypes, struct_type
from pyarrow import json

from pcaqs_airflow.errors import SourceError
from pcaqs_airflow.io.parquet.files import SnapshotFile
from pcaqs_airflow.io.sql.statements import quote
from pcaqs_airflow.io.text.reading import MalformedError, TextFile, TextReader, renamed

ADVICE = "Each line must be one JSON object, and read_options can raise maximum_object_size"
_KEPT = ("boolean", "bigint", "double", "varchar")
_SPLITTING = {"compression", "maximum_object_size"}
_EVERY_LINE = {"sample_size": -1, "maximum_sample_files": -1, "union_by_name": True}
_NO_MAPS = {"map_inference_threshold": -1, "field_appearance_threshold": 0}
_BATCH_BYTES = 16 * 2**20


class NotUniformError(Exception):
    """The keys and types of the first lines do not serve for all."""


@dataclass(frozen=True)
class JsonFile(TextFile):
    """`columns` must come from every line: DuckDB would drop other keys, and round values."""

    def batches(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        held = {name: quote(name) for name in names if name in self.columns}
        held |= {n: f"{c} ->> '$' AS {c}" for n, c in held.items() if self.columns[n] == "JSON"}
        select = f"SELECT {', '.join(held.values()) or 'NULL'}"
        return self._selected("read_json", self.reader.path(self.pinned), select)


@dataclass(frozen=True)
class UniformJsonFile(TextFile):
    """Arrow converts nothing, so any line with another key or type raises NotUniformError."""

    schema: pa.Schema
    threaded: bool

    def batches(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        reading = json.ReadOptions(use_threads=self.threaded)
        strictly = json.ParseOptions(self.schema, unexpected_field_behavior="error")
        # Blocks are cut here: Arrow's own stream reads ahead, and goes on after it is dropped.
        for block in self._blocks():
            try:
                rows = json.read_json(pa.BufferReader(block), reading, strictly)
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
                raise NotUniformError from None
            yield from rows.select(list({*names} & {*self.columns})).combine_chunks().to_batches()

    def _blocks(self) -> Iterator[memoryview]:
        """Whole lines, in one buffer that each block overwrites."""
        buffer = np.empty(2 * _BATCH_BYTES, np.uint8).data
        with self.reader.open(self.pinned, self.options) as stream:
            while size := stream.readinto(buffer[:_BATCH_BYTES]):
                rest = stream.readline(_BATCH_BYTES)
                buffer[size : size + len(rest)] = rest
                yield buffer[: size + len(rest)]


def presumed_uniform(
    reader: TextReader, files: Sequence[SnapshotFile], options: Mapping[str, Any], threaded: bool
) -> list[TextFile]:
    """Files with the keys and types of the first lines."""
    if set(options) - _SPLITTING:  # The rest ask for DuckDB's casts.
        raise NotUniformError
    try:
        columns = _columns(reader, files[:1], options)
    except MalformedError:
        raise NotUniformError from None
    arrow = {kind: reader.arrow_type(kind) for kind in set(columns.values())}
    schema = pa.schema({name: arrow[kind] for name, kind in columns.items()})
    return [UniformJsonFile(reader, file, options, columns, schema, threaded) for file in files]


def surveyed(
    reader: TextReader, files: Sequence[SnapshotFile], options: Mapping[str, Any]
) -> list[TextFile]:
    """Files with the keys and types of every line."""
    options = dict(options)
    types = options.pop("types", {})
    columns = _columns(reader, files, {**options, **_EVERY_LINE})
    if doubtful := renamed(list(columns)):  # They would be read as null.
        shared = {name: options[name] for name in _SPLITTING & set(options)}
        paths, select = list(map(reader.path, files)), "SELECT DISTINCT unnest(json_keys(json))"
        with reader.reading(*files):
            keys = reader.query("read_json_objects", paths, shared, select).fetchall()
        if lost := [name.rpartition("_")[0] for name in doubtful if (name,) not in keys]:
            raise SourceError(
                f"{reader.root} has the key {lost[0]!r} in several letter cases. Rename one."
            )
    return [JsonFile(reader, file, options, columns).retyped(types) for file in files]


def _columns(
    reader: TextReader, files: Sequence[SnapshotFile], options: Mapping[str, Any]
) -> dict[str, str]:
    def sniff(**more: Any) -> dict[str, str]:
        with reader.reading(*files):
            arguments = {**options, **more, "records": "true"}
            found = reader.query("read_json", list(map(reader.path, files)), arguments)
            return {n: str(_as_written(t)) for n, t in zip(found.columns, found.types, strict=True)}

    try:
        return sniff()
    except MalformedError as error:
        if "non-record" not in str(error):
            raise
    return sniff(**_NO_MAPS)  # DuckDB takes rows with many keys, or rare ones, for maps.


def _as_written(kind: Any) -> sqltypes.DuckDBPyType:
    """DuckDB would guess that a string such as `01-02-03` is a date."""
    if kind.id == "struct":
        return struct_type({name: _as_written(child) for name, child in kind.children})
    if kind.id == "list":
        return list_type(_as_written(kind.children[0][1]))
    if kind.id == "map":
        return map_type(sqltypes.VARCHAR, _as_written(kind.children[1][1]))
    return kind if kind.id in _KEPT else sqltypes.VARCHAR
