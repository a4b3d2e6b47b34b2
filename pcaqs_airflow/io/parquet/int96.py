"""Spark's legacy timestamps, which have a longer range than Arrow's nanoseconds."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pcaqs_airflow.engines import Engine
from pcaqs_airflow.errors import SourceError
from pcaqs_airflow.io.parquet.files import SnapshotFile, leaf_indices, open_parquet
from pcaqs_airflow.io.retyping import leaf_values
from pcaqs_airflow.storage import Location

_MOST_MICROSECONDS_IN_NS = (2**63 - 1) // 1000

Columns = tuple[SnapshotFile, set[str]]


def columns_of(parquet: pq.ParquetFile) -> list[str]:
    leaves = zip(parquet.reader.column_paths, parquet.schema, strict=True)
    return [path[0] for path, leaf in leaves if leaf.physical_type == "INT96"]


def exact_unit(root: Location, columns: Sequence[Columns], engine: Engine) -> str:
    """Nanoseconds, unless a date such as 9999-12-31 would silently wrap around in them."""
    shards = [[one] for one in columns]
    if not any(engine.map(partial(_overflows_ns, root), shards, "Reading times")):
        return "ns"
    for path in engine.map(partial(_needs_ns, root), shards, "Reading times"):
        if path:
            raise SourceError(
                f"{path} has INT96 times that microseconds would change, and the table has "
                "some outside the years 1678 to 2261, which nanoseconds cannot hold. "
                "Exclude such a column, or write it as a plain timestamp."
            )
    return "us"


def _overflows_ns(root: Location, columns: Columns) -> bool:
    extremes = (pc.max(pc.abs(times)).as_py() for times in _times(root, *columns, "us"))
    return any((extreme or 0) >= _MOST_MICROSECONDS_IN_NS for extreme in extremes)


def _needs_ns(root: Location, columns: Columns) -> str | None:
    # Both sides wrap around alike, so they differ only by nanoseconds.
    pairs = zip(_times(root, *columns, "ns"), _times(root, *columns, "us"), strict=True)
    differ = any(not fine.equals(pc.multiply(coarse, 1000)) for fine, coarse in pairs)
    return str(root.at(columns[0].path)) if differ else None


def _times(root: Location, file: SnapshotFile, names: set[str], unit: str) -> Iterator[pa.Array]:
    """Every timestamp in the columns `names`, as whole numbers of `unit`."""
    with open_parquet(root.at(file.path), True, file.size, int96_unit=unit) as parquet:
        indices = leaf_indices(parquet, list(names))
        indices = [i for i in indices if parquet.schema.column(i).physical_type == "INT96"]
        for batch in parquet.reader.iter_batches(2**16, range(len(file.row_groups)), indices):
            for column in batch.columns:
                for leaf in leaf_values(column):
                    if pa.types.is_timestamp(leaf.type) and leaf.type.unit == unit:
                        yield leaf.cast(pa.int64())
