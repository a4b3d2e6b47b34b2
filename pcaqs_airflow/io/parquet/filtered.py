"""The rows of Parquet files that match `where`. Folders and row groups that cannot are skipped."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from pcaqs_airflow.config import Settings
from pcaqs_airflow.engines import Engine
from pcaqs_airflow.io.columns import chosen_columns
from pcaqs_airflow.io.extract import write_extract
from pcaqs_airflow.io.files.listing import Files
from pcaqs_airflow.io.filters.bounds import Bound
from pcaqs_airflow.io.filters.row_filter import RowFilter
from pcaqs_airflow.io.parquet import unifying
from pcaqs_airflow.io.parquet.files import FileReader, SnapshotFile, Span, open_parquet
from pcaqs_airflow.io.parquet.footers import Footers
from pcaqs_airflow.io.snapshot import SnapshotTable
from pcaqs_airflow.storage import Location


def extract_matching(
    root: Location, files: Files, settings: Settings, extract: Location, engine: Engine
) -> SnapshotTable:
    footers = Footers.read(root, files, engine)
    available = footers.names
    kept, row_filter = chosen_columns(available, settings), RowFilter(settings, available)
    table = footers.snapshot(settings, also=row_filter.names)
    schema = table.schema
    published = unifying.with_metadata([schema.field(name) for name in kept], schema, False)
    reader = FileReader(root, int96_unit=table.snapshot.int96_unit)
    spans = list(_spans(table, row_filter.bounds(schema)))
    pieces = row_filter.apply(reader.read(spans, schema, table.snapshot.chunk_rows), schema, kept)
    pieces = (piece.replace_schema_metadata(published.metadata) for piece in pieces)
    return write_extract(pieces, published, extract, engine, f"{table.snapshot.version}, filtered")


def _spans(table: SnapshotTable, bounds: Sequence[Bound]) -> Iterator[Span]:
    for file in table.snapshot.files:
        groups = file.filled_groups
        by_path = [bound for bound in bounds if bound.column in file.partition]
        if not all(_partition_may_hold(bound, file, table.schema) for bound in by_path):
            continue
        if by_statistics := [bound for bound in bounds if bound not in by_path]:
            with open_parquet(table.root.at(file.path), size=file.size) as parquet:
                groups = [
                    group
                    for group in groups
                    if all(_group_may_hold(bound, parquet, group) for bound in by_statistics)
                ]
        if groups:
            yield file, groups


def _partition_may_hold(bound: Bound, file: SnapshotFile, schema: pa.Schema) -> bool:
    text = pa.scalar(file.partition[bound.column], pa.string())
    try:
        value = text.cast(schema.field(bound.column).type).as_py()
    except pa.ArrowException:  # The files hold this column too, with another type.
        return True
    return value is not None and bound.may_hold(value, value)


def _group_may_hold(bound: Bound, parquet: pq.ParquetFile, group: int) -> bool:
    paths = parquet.reader.column_paths
    if [bound.column] not in paths:
        return True
    try:
        statistics = (
            parquet.metadata.row_group(group).column(paths.index([bound.column])).statistics
        )
        return not (statistics and statistics.has_min_max) or bound.may_hold(
            statistics.min, statistics.max
        )
    except (TypeError, ValueError, OverflowError):  # Cut-off text, or a time beyond Python's
        return True
