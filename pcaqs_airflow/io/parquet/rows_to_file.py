"""Writing rows as a Parquet file that has a marker in its footer."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from pcaqs_airflow.errors import DestinationError
from pcaqs_airflow.io.declared import lists_values, without_declared_type
from pcaqs_airflow.io.sink import MARKER_KEY, PublicationMarker
from pcaqs_airflow.io.table import as_row_groups
from pcaqs_airflow.io.table_state import WHOLE_TABLE, PublicationRecord

_ROW_GROUP_ROWS = 131_072
_ROW_GROUP_BYTES = 32 * 2**20


def write_parquet(
    file: Any, schema: pa.Schema, marker: PublicationMarker, tables: Iterable[pa.Table]
) -> None:
    """Write `tables` to an open file, in row groups of a usual size."""
    fields = [without_declared_type(field) if lists_values(field) else field for field in schema]
    # A dictionary of floats is nearly always abandoned, after most of the writing time.
    repeats = [field.name for field in schema if not pa.types.is_floating(field.type)]
    rows = 0
    with pq.ParquetWriter(
        file,
        pa.schema(fields, schema.metadata),
        use_dictionary=repeats,
    ) as writer:
        for group in _row_groups(tables):
            rows += len(group)
            try:
                writer.write_table(group, row_group_size=2 * _ROW_GROUP_ROWS)
            except pa.ArrowNotImplementedError as error:
                raise DestinationError(
                    f"pyarrow {pa.__version__} cannot write the sample as Parquet: {error}. "
                    "Upgrade pyarrow, or exclude the column."
                ) from None
        # Some tools copy a footer's notes to the file that they write. These show such a rewrite.
        record = PublicationRecord(marker, schema.names, checksums={WHOLE_TABLE: str(rows)})
        writer.add_key_value_metadata({MARKER_KEY: record.to_json()})


def _row_groups(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    held: list[pa.Table] = []
    rows = size = 0
    for table in filter(len, tables):
        held.append(table)
        rows, size = rows + len(table), size + table.get_total_buffer_size()
        if rows >= _ROW_GROUP_ROWS or size >= _ROW_GROUP_BYTES:
            yield from as_row_groups(held)
            held, rows, size = [], 0, 0
    if held:
        yield from as_row_groups(held)
