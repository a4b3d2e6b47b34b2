"""The Julian calendar, in which old versions of Spark and Hive stored dates before 1582."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pcaqs_airflow.errors import SourceError
from pcaqs_airflow.io.retyping import leaf_values
from pcaqs_airflow.storage import Location

# Days are counted from 1970.
_CALENDAR_REFORM, _YEAR_1900, _JULIAN_YEAR_ZERO = -141_427, -25_567, -719_470


def julian_columns(parquet: pq.ParquetFile) -> set[str]:
    """The columns whose early dates are Julian, by the notes that the writer left."""
    notes = parquet.metadata.metadata or {}
    spark = notes.get(b"org.apache.spark.version", b"")
    times = spark.startswith((b"1.", b"2.")) or b"org.apache.spark.legacyDateTime" in notes
    old = {
        "DATE": times or notes.get(b"writer.date.proleptic") == b"false",
        "TIMESTAMP": times,
        "INT96": spark.startswith((b"1.", b"2.", b"3.0."))
        or b"org.apache.spark.legacyINT96" in notes,
    }
    leaves = (
        zip(parquet.reader.column_paths, parquet.schema, strict=True) if any(old.values()) else []
    )
    return {
        p[0] for p, leaf in leaves if old.get(leaf.logical_type.type, old.get(leaf.physical_type))
    }


def in_present_calendar(
    batch: pa.RecordBatch, julian: set[str], notes: Mapping[bytes, bytes], file: Location
) -> pa.RecordBatch:
    """Give early dates the numbers under which other readers show the day that was written."""
    for name in julian:
        index = batch.schema.get_field_index(name)
        batch = batch.set_column(index, batch.field(index), _moved(batch[name], name, notes, file))
    return batch


def _moved(column: pa.Array, name: str, notes: Mapping[bytes, bytes], file: Location) -> pa.Array:
    for values in leaf_values(column):
        is_date = pa.types.is_date32(values.type)
        if not (is_date or pa.types.is_timestamp(values.type)):
            continue
        numbers = values.view(pa.int32() if is_date else pa.int64())
        ticks = 1 if is_date else np.timedelta64(1, "D") // np.timedelta64(1, values.type.unit)
        days = pc.fill_null(numbers, 0).to_numpy() // ticks
        # Before 1900, Java's old and new rules for other time zones differ too.
        is_exact = is_date or notes.get(b"org.apache.spark.timeZone") in (b"UTC", b"Etc/UTC")
        if not (early := days < (_CALENDAR_REFORM if is_exact else _YEAR_1900)).any():
            continue
        if column.type.num_fields or not is_exact:
            raise SourceError(
                f"Column {name!r} of {file} has times before 1900 in the old calendar of Spark or "
                "Hive. Exclude it, or write it again with Spark's rebase modes set to CORRECTED."
            )
        years = (4 * (days - _JULIAN_YEAR_ZERO) + 3) // 1461
        shift = np.where(early, years // 100 - years // 400 - 2, 0) * ticks
        return pc.subtract(numbers, pa.array(shift, numbers.type)).view(column.type)
    return column
