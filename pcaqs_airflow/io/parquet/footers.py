"""From a list of Parquet files to a pinned table."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa

from pcaqs_airflow.config import Settings
from pcaqs_airflow.engines import Engine
from pcaqs_airflow.errors import SourceError
from pcaqs_airflow.io.columns import chosen_columns
from pcaqs_airflow.io.files.data_file import digest
from pcaqs_airflow.io.files.listing import Files
from pcaqs_airflow.io.files.partitions import partition_fields, partition_of
from pcaqs_airflow.io.parquet import int96, logical_types, unifying
from pcaqs_airflow.io.parquet.files import (
    FILES_FETCHED_TOGETHER,
    FileReader,
    SnapshotFile,
    fetch_small,
    leaf_indices,
    open_parquet,
)
from pcaqs_airflow.io.parquet.range_index import with_range_index
from pcaqs_airflow.io.snapshot import Snapshot, SnapshotTable
from pcaqs_airflow.io.table import chunk_rows
from pcaqs_airflow.storage import Location, version_of

_PROBED_ROWS = 128


@dataclass(frozen=True)
class _Footer:
    """What pinning needs of a file's footer.

    Attributes:
        heaviest: The bytes a row, and the index, of the row group with the largest rows.
        int96: The columns that hold Spark's legacy timestamps.
        lost: Each column whose Parquet type Arrow cannot keep, and that type.
    """

    file: SnapshotFile
    schema: pa.Schema
    heaviest: tuple[float, int]
    int96: list[str]
    lost: dict[str, str]


def snapshot_files(
    root: Location, files: Files, settings: Settings, engine: Engine
) -> SnapshotTable:
    """Pin `files`, a map from path to the store's info, as one table."""
    return Footers.read(root, files, engine).snapshot(settings)


def listed(root: Location, files: Files) -> list[SnapshotFile]:
    """The files as the listing shows them, with no row groups yet."""
    return [
        SnapshotFile(path, info["size"], version_of(info), [], partition_of(root, path))
        for path, info in files.items()
    ]


def describe(files: Sequence[SnapshotFile]) -> str:
    """A line for the report, which changes whenever a file does."""
    marks = repr([(file.path, file.size, file.version) for file in files]).encode()
    count = f"{len(files):,} file{'s' * (len(files) != 1)}"
    megabytes = sum(file.size for file in files) / 1e6
    return f"{count}, {megabytes:,.1f} MB, listing {hashlib.sha256(marks).hexdigest()[:12]}"


@dataclass(frozen=True)
class Footers:
    """The footers of a table's files. `schemas` has the first file of each distinct schema."""

    root: Location
    files: Files
    footers: list[_Footer]
    schemas: dict[str, pa.Schema]
    engine: Engine
    int96_unit: str

    @classmethod
    def read(cls, root: Location, files: Files, engine: Engine, int96_unit: str = "ns") -> Footers:
        entries, step = listed(root, files), FILES_FETCHED_TOGETHER
        groups = [[entries[first : first + step]] for first in range(0, len(entries), step)]
        footers: list[_Footer] = []
        distinct: dict[bytes, _Footer] = {}
        for group in engine.map(partial(_read_footers, root, int96_unit), groups, "Pinning"):
            for footer in group:  # Files of one schema share it, so that memory stays flat.
                key = footer.schema.remove_metadata().serialize().to_pybytes()
                footers.append(replace(footer, schema=distinct.setdefault(key, footer).schema))
        schemas = {str(root.at(first.file.path)): first.schema for first in distinct.values()}
        return cls(root, files, footers, schemas, engine, int96_unit)

    @property
    def names(self) -> list[str]:
        """Every column. A name that one file repeats is repeated here, to be refused."""
        names: list[str] = []
        partitions = pa.schema(partition_fields(footer.file.partition for footer in self.footers))
        for schema in (*self.schemas.values(), partitions):
            known = set(names)
            names += [name for name in schema.names if name not in known]
        return names

    def snapshot(self, settings: Settings, also: Sequence[str] = ()) -> SnapshotTable:
        """The table of the columns that `settings` choose, followed by `also`."""
        names = list(dict.fromkeys([*chosen_columns(self.names, settings), *also]))
        wanted = set(names)
        for footer in self.footers:
            if lost := [name for name in footer.lost if name in wanted]:
                raise SourceError(
                    f"Column {lost[0]!r} of {self.root.at(footer.file.path)} has Parquet's type "
                    f"{footer.lost[lost[0]]}, which Arrow would turn into raw bytes. Exclude it, "
                    "or write it with another type, such as text."
                )
        times = [(f.file, held) for f in self.footers if (held := wanted.intersection(f.int96))]
        if (unit := int96.exact_unit(self.root, times, self.engine)) != self.int96_unit:
            return self.read(self.root, self.files, self.engine, unit)._table(names, settings)
        return self._table(names, settings)

    def _table(self, names: list[str], settings: Settings) -> SnapshotTable:
        files, unit = [footer.file for footer in self.footers], self.int96_unit
        stored = {name for schema in self.schemas.values() for name in schema.names}
        fields = partition_fields(file.partition for file in files)
        fields += unifying.unify(self.schemas, [name for name in names if name in stored])
        by_name = {field.name: field for field in fields}
        schema = unifying.with_metadata(
            [by_name[name] for name in names],
            self.footers[0].schema,
            getattr(settings, "weighted", False),
        )
        if len(self.schemas) > 1:
            self._check_widening(schema, FileReader(self.root, int96_unit=unit))
        rows = chunk_rows(schema, self._variable_bytes_per_row(schema))
        serialized = schema.serialize().to_pybytes()
        pin = Snapshot(str(self.root), files, serialized, rows, describe(files), int96_unit=unit)
        return SnapshotTable(pin, self.root)

    def _check_widening(self, schema: pa.Schema, reader: FileReader) -> None:
        """Read the few columns whose widening is exact for some values only."""
        wanted = {field.name: field.type for field in schema}
        doubts = [
            [(footer.file, field, wanted[field.name])]
            for footer in self.footers
            for field in footer.schema
            if field.name in wanted and unifying.may_lose(field.type, wanted[field.name])
        ]
        for doubt in self.engine.map(partial(_inexact, reader), doubts, "Comparing types"):
            if doubt:
                file, field = doubt
                others = {
                    path: held.field(field.name).type
                    for path, held in self.schemas.items()
                    if field.name in held.names and held.field(field.name).type != field.type
                }
                sides = [(str(self.root.at(file.path)), field.type), next(iter(others.items()))]
                raise unifying.disagreement(field.name, dict(sides))

    def _variable_bytes_per_row(self, schema: pa.Schema) -> float:
        """A footer understates text that repeats, and the first rows text that comes late."""
        names = [field.name for field in schema if _is_variable(field.type)]
        filled = [footer for footer in self.footers if any(footer.file.row_groups)]
        if not (names and filled):
            return 0
        probed = [filled[0], filled[-1], max(filled, key=lambda footer: footer.heaviest[0])]
        widest = 0.0
        for footer in {footer.file.path: footer for footer in probed}.values():
            file = footer.file
            with open_parquet(self.root.at(file.path), True, file.size) as parquet:
                leaves = leaf_indices(parquet, names)
                for group in {footer.heaviest[1], file.filled_groups[-1]}:
                    batch = next(parquet.reader.iter_batches(_PROBED_ROWS, [group], leaves), None)
                    held = parquet.metadata.row_group(group)
                    stored = sum(held.column(leaf).total_uncompressed_size for leaf in leaves)
                    first = variable_bytes_per_row(batch) if batch else 0
                    widest = max(widest, first, stored / held.num_rows)
        return widest


def _read_footers(root: Location, int96_unit: str, files: list[SnapshotFile]) -> list[_Footer]:
    footers = []
    for file, content in zip(files, fetch_small(root, files), strict=True):
        location = root.at(file.path)
        with open_parquet(location, size=file.size, content=content, int96_unit=int96_unit) as held:
            groups = [held.metadata.row_group(index) for index in range(held.num_row_groups)]
            weights = [
                (group.total_byte_size / group.num_rows, index)
                for index, group in enumerate(groups)
                if group.num_rows
            ]
            schema, lost = logical_types.restored(held)
            schema, numbering = with_range_index(schema, held.metadata.num_rows)
            pinned = replace(
                file,
                row_groups=[g.num_rows for g in groups],
                numbering=numbering,
                id=digest(file.path, file.size, file.version),
            )
            heaviest = max(weights, default=(0, 0))
            footers.append(_Footer(pinned, schema, heaviest, int96.columns_of(held), lost))
    return footers


def _inexact(
    reader: FileReader, doubt: tuple[SnapshotFile, pa.Field, pa.DataType]
) -> tuple[SnapshotFile, pa.Field] | None:
    file, field, wanted = doubt
    schema = pa.schema([field])
    for piece in reader.read([(file, file.filled_groups)], schema, chunk_rows(schema)):
        try:
            piece.column(0).cast(wanted)
        except pa.ArrowException:
            return file, field
    return None


def _is_variable(kind: pa.DataType) -> bool:
    if pa.types.is_fixed_size_list(kind):
        return _is_variable(kind.value_type)
    return not (pa.types.is_primitive(kind) or pa.types.is_decimal(kind))


def variable_bytes_per_row(rows: pa.Table | pa.RecordBatch) -> float:
    """The size of text and nested values in the first rows, once decoded."""
    first = rows.slice(0, _PROBED_ROWS)
    columns = [column for column in first.columns if _is_variable(column.type)]
    decoded = [c.cast(c.type.value_type) if pa.types.is_dictionary(c.type) else c for c in columns]
    return float(sum(column.nbytes for column in decoded) / len(first))
