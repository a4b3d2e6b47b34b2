"""From a list of files to a snapshot, with as little reading as possible."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pcaqs_airflow.config import SourceConfig
from pcaqs_airflow.engines import Engine
from pcaqs_airflow.errors import SourceError
from pcaqs_airflow.io.address import optional_import
from pcaqs_airflow.io.columns import chosen_columns
from pcaqs_airflow.io.files.column_mapping import ColumnMapping
from pcaqs_airflow.io.files.data_file import DataFile, Piece, digest
from pcaqs_airflow.io.files.footers import Footer, FooterReader
from pcaqs_airflow.io.files.masks import apply_filter, without_rows
from pcaqs_airflow.io.files.piece_reader import PieceReader
from pcaqs_airflow.io.filters.bounds import Bound
from pcaqs_airflow.io.parquet import metadata, unifying
from pcaqs_airflow.io.snapshot import Snapshot, SnapshotTable, hidden_path
from pcaqs_airflow.io.table import chunk_rows
from pcaqs_airflow.storage import Location

if TYPE_CHECKING:
    from pcaqs_airflow.io.filters.row_filter import RowFilter


@dataclass(frozen=True)
class TableFiles:
    """The files of a table, as its folder, log or catalog lists them.

    Attributes:
        version: The table's version in words.
        partitions: The columns whose values come with the list of files.
        in_paths: The columns whose values the files' paths may show.
        schema: The table's own schema. Without one, the files' schemas are unified.
        lost: Each column whose type Arrow cannot keep, and that type.
        deleted_rows: Gives the positions of a file's deleted rows.
    """

    root: Location
    files: list[DataFile]
    version: str
    partitions: list[pa.Field] = field(default_factory=list)
    in_paths: Sequence[str] = ()
    schema: pa.Schema | None = None
    lost: dict[str, str] = field(default_factory=dict)
    mapping: ColumnMapping | None = None
    deleted_rows: Callable[[DataFile], NDArray[np.integer]] | None = None


def open_filter(config: SourceConfig) -> RowFilter | None:
    """The job's `where`, if it has one."""
    if not config.where:
        return None
    with optional_import("Filtering with where", "duckdb"):
        from pcaqs_airflow.io.filters.row_filter import RowFilter
    return RowFilter(config)


def table_bounds(config: SourceConfig, schema: pa.Schema) -> list[Bound]:
    """Conditions that every matching row meets, by which a table format can skip files."""
    row_filter = open_filter(config)
    fields = [schema.field(name) for name in row_filter.columns(schema.names)] if row_filter else []
    return list(filter(None, row_filter.bounds(fields))) if row_filter else []


def published_columns(
    available: Sequence[str], config: SourceConfig, schemas: Sequence[pa.Schema] = ()
) -> list[str]:
    """The chosen columns, without any copy of an excluded one.

    A name in another letter case is a copy, unless one of the files' `schemas` has both names.
    """
    hidden = set(config.exclude)
    for excluded in config.exclude:
        others = {name for name in available if name.casefold() == excluded.casefold()}
        hidden |= others.difference(*(s.names for s in schemas if excluded in s.names))
    hidden = hidden.union(*(metadata.copies_of(hidden, schema) for schema in schemas))
    copies = [name for name in available if name in hidden and name not in config.exclude]
    return chosen_columns(available, replace(config, exclude=(*config.exclude, *copies)))


def take_snapshot(
    table: TableFiles, config: SourceConfig, engine: Engine, previous: Snapshot | None = None
) -> SnapshotTable:
    """Fix the rows and columns that a job reads. No file that `previous` knows is opened."""
    row_filter = open_filter(config)
    files = _in_matching_partitions(table, row_filter) if row_filter else table.files
    unsettled = None if row_filter is None or row_filter.is_settled else row_filter
    options = digest(config.columns, config.exclude, unsettled and unsettled.key(), table.mapping)
    origins = {f.path: digest(f.path, f.size, f.version, f.deletes, options) for f in files}
    known = {piece.origin: piece for piece in previous.files} if previous else {}
    new = [file for file in files if origins[file.path] not in known]
    previous = previous if len(new) < len(files) else None

    reader = FooterReader(
        table.root, config, row_filter.mentioned if row_filter else frozenset(), table.mapping
    )
    # If no partition matches, one file must still tell the columns.
    footers = reader.read(new if files or table.schema is not None else table.files[:1], engine)
    columns = _Columns(table, config, row_filter, footers, previous)
    if previous and not columns.schema.equals(previous.schema):
        return take_snapshot(table, config, engine)
    columns.check(footers, engine)

    footers = [_undeleted(table, footer) for footer in footers] if files else []
    if unsettled:
        compared = PieceReader(table.root, columns.compared, table.mapping)
        footers = apply_filter(unsettled, footers, compared, engine)
    rows = chunk_rows(columns.schema, reader.text_bytes(footers, engine))
    mapping = digest(table.mapping)
    for piece in (footer.piece for footer in footers):
        known[origins[piece.path]] = replace(
            piece, id=_identity(piece, mapping), origin=origins[piece.path]
        )

    hides = not {name.casefold() for name in config.exclude}.isdisjoint(
        map(str.casefold, table.in_paths)
    )
    names = set(columns.schema.names)
    pieces = [_storable(known[origins[file.path]], file, names, hides) for file in files]
    snapshot = Snapshot(
        root=str(table.root),
        files=pieces,
        serialized_schema=columns.schema.serialize().to_pybytes(),
        chunk_rows=min(rows, previous.chunk_rows) if previous else rows,
        version=table.version + (", filtered" if row_filter else ""),
        stored_columns=columns.stored,
        mapping=table.mapping,
    )
    paths = {hidden_path(file.path): file.path for file in files} if hides else {}
    return SnapshotTable(snapshot, table.root, paths)


def _in_matching_partitions(table: TableFiles, row_filter: RowFilter) -> list[DataFile]:
    columns = {
        column.name: pa.array(
            [file.partition[column.name] for file in table.files], pa.string()
        ).cast(column.type)
        for column in table.partitions
        if "binary" not in str(column.type) and all(column.name in f.partition for f in table.files)
    }
    if not columns:
        return table.files
    return [table.files[index] for index in np.flatnonzero(row_filter.settle(pa.table(columns)))]


def _undeleted(table: TableFiles, footer: Footer) -> Footer:
    if not (footer.piece.deletes and table.deleted_rows):
        return footer
    return replace(footer, piece=without_rows(footer.piece, table.deleted_rows(footer.piece)))


def _identity(piece: Piece, mapping: str) -> str:
    """It names the rows and not the filter, so a file keeps its id while a time window moves."""
    rows = [(group.index, group.packed_mask) for group in piece.groups]
    return digest(piece.path, piece.size, piece.version, rows, mapping)


def _storable(piece: Piece, file: DataFile, names: set[str], hides_path: bool) -> Piece:
    """The piece with nothing of the columns that are not published."""
    index = piece.range_index
    return replace(
        piece,
        path=hidden_path(file.path) if hides_path else file.path,
        partition={name: text for name, text in file.partition.items() if name in names},
        range_index=index if index and index.name in names else None,
    )


class _Columns:
    """The table's columns, from the footers of new files and from the previous snapshot.

    Attributes:
        schema: The published columns.
        compared: The columns that `where` reads.
        stored: The names of all the columns inside the files.
    """

    def __init__(
        self,
        table: TableFiles,
        config: SourceConfig,
        row_filter: RowFilter | None,
        footers: Sequence[Footer],
        previous: Snapshot | None,
    ) -> None:
        self._table, self._filter = table, row_filter
        self._schemas = schemas = _distinct_schemas(table, footers, previous)
        self.stored = _all_names(list(schemas.values()))
        in_files = set(self.stored)
        outside = [column for column in table.partitions if column.name not in in_files]
        self._available = [*self.stored, *(column.name for column in outside)]
        names = published_columns(self._available, config, list(schemas.values()))
        compared = row_filter.columns(self._available) if row_filter else []
        read = [name for name in dict.fromkeys([*names, *compared]) if name in in_files]
        fields = {column.name: column for column in [*outside, *unifying.unify(schemas, read)]}
        first = next(iter(schemas.values()))
        self.schema = metadata.with_true_metadata(
            [fields[n] for n in names], first, bool(row_filter)
        )
        if previous:
            self.schema = self.schema.with_metadata(previous.schema.metadata or {})
        self.compared = pa.schema([fields[name] for name in compared])
        self.stored = [
            name for name in self.stored if name in fields or name not in _copies(config, schemas)
        ]

    def check(self, footers: Sequence[Footer], engine: Engine) -> None:
        """Refuse a filter that does not suit the columns, and any type that would lose meaning."""
        wanted = {column.name: column.type for column in [*self.schema, *self.compared]}
        root = self._table.root
        for path, lost in [
            (root.path, self._table.lost),
            *((f.piece.path, f.lost) for f in footers),
        ]:
            if names := [name for name in lost if name in wanted]:
                raise SourceError(
                    f"Column {names[0]!r} of {root.at(path)} has the type {lost[names[0]]}, which "
                    "Arrow cannot keep. Exclude it, or write it with another type, such as text."
                )
        if self._filter and not self._filter.is_settled:
            self._filter.check(self.compared, self._available)
        unifying.check_geometries(self._schemas, wanted)
        doubts = [
            [(footer.piece, column, wanted[column.name])]
            for footer in (footers if len(self._schemas) > 1 else [])
            for column in footer.schema
            if column.name in wanted and unifying.may_lose(column.type, wanted[column.name])
        ]
        for doubt in engine.map(partial(_inexact, self._table.root), doubts, "Comparing types"):
            if doubt:
                path, column = doubt
                types = {
                    p: s.field(column.name).type
                    for p, s in self._schemas.items()
                    if column.name in s.names
                }
                other = next(p for p, kind in types.items() if kind not in (column.type, pa.null()))
                raise unifying.disagreement(column.name, {path: column.type, other: types[other]})


def _copies(config: SourceConfig, schemas: dict[str, pa.Schema]) -> set[str]:
    found = (metadata.copies_of(config.exclude, schema) for schema in schemas.values())
    return set().union(*found) - set(config.exclude)


def _distinct_schemas(
    table: TableFiles, footers: Sequence[Footer], previous: Snapshot | None
) -> dict[str, pa.Schema]:
    """Each distinct schema, under the name of the first file that has it."""
    if table.schema is not None:
        return {str(table.root): table.schema}
    schemas: dict[int, tuple[str, pa.Schema]] = {}
    if previous:
        held = {column.name: column for column in previous.schema}
        fields = [held.get(name, pa.field(name, pa.null())) for name in previous.stored_columns]
        schemas[0] = "the files of the last run", pa.schema(fields, previous.schema.metadata)
    for footer in footers:
        schemas.setdefault(
            id(footer.schema), (str(table.root.at(footer.piece.path)), footer.schema)
        )
    return dict(schemas.values())


def _all_names(schemas: Sequence[pa.Schema]) -> list[str]:
    """A name that one file repeats is repeated here, so that it is refused."""
    names: list[str] = []
    for schema in schemas:
        known = set(names)
        names += [name for name in schema.names if name not in known]
    return names


def _inexact(
    root: Location, doubt: tuple[Piece, pa.Field, pa.DataType]
) -> tuple[str, pa.Field] | None:
    """Read a column whose widening is exact for some values only."""
    piece, column, wanted = doubt
    schema = pa.schema([column])
    for rows in PieceReader(root, schema).read([piece] if piece.rows else [], chunk_rows(schema)):
        try:
            rows.column(0).cast(wanted)
        except pa.ArrowException:
            return str(root.at(piece.path)), column
    return None
