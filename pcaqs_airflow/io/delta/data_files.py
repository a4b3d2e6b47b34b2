"""Writing a Delta table's data files, on the engine's workers."""

from __future__ import annotations

import json
import time
import uuid
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from deltalake.transaction import AddAction

from pcaqs_airflow.io import conversion, partitioning
from pcaqs_airflow.io.files.partitions import values_of
from pcaqs_airflow.storage import Location

_LONGEST_BOUND = 32


@dataclass(frozen=True)
class FileWriter:
    """Writes rows with the types of `schema`, into one folder for each partition."""

    root: Location
    schema: pa.Schema
    layout: list[str]

    def keys(self, rows: pa.Table) -> Collection[str]:
        """The names of the partitions that have some of `rows`."""
        wanted = pa.schema([self.schema.field(name) for name in self.layout])
        return partitioning.positions_by_partition(conversion.convert(rows, wanted), self.layout)

    def partitions(self, keys: Collection[str], rows: pa.Table) -> Iterator[tuple[str, pa.Table]]:
        """Those of `rows` that lie in the partitions `keys`."""
        divided = partitioning.split(conversion.convert_finite(rows, self.schema), self.layout)
        return ((key, own) for key, own in divided if key in keys)

    def write(self, keys: Collection[str], rows: pa.Table) -> Iterator[AddAction]:
        """Write a file for each of those partitions. No reader sees it before the commit."""
        for key, own in self.partitions(keys, rows):
            path = f"{key}/part-{uuid.uuid4()}.snappy.parquet".lstrip("/")
            stored, buffer = own.drop_columns(self.layout), pa.BufferOutputStream()
            pq.write_table(stored, buffer)
            content = buffer.getvalue().to_pybytes()
            (self.root / path).write_bytes(content)
            values, now = values_of(key), int(time.time() * 1000)
            yield AddAction(path, len(content), values, now, True, _statistics(stored))


def _statistics(rows: pa.Table) -> str:
    """Readers skip files by these. Only bounds that JSON holds exactly are given."""
    nulls, least, most = {}, {}, {}
    for name, column in zip(rows.column_names, rows.columns, strict=True):
        kind, types = column.type, pa.types
        if not types.is_nested(kind):
            nulls[name] = column.null_count
        if types.is_integer(kind) or types.is_date(kind) or types.is_string(kind):
            ends = pc.min_max(column)
            low, high = (
                end if types.is_integer(kind) else end.cast("string") for end in ends.values()
            )
            if low.is_valid and max(len(str(low)), len(str(high))) <= _LONGEST_BOUND:
                least[name], most[name] = low.as_py(), high.as_py()
    return json.dumps(
        {"numRecords": len(rows), "minValues": least, "maxValues": most, "nullCount": nulls}
    )
