"""Parquet's types that Arrow reads as raw bytes: ENUM, INTERVAL and VARIANT."""

from __future__ import annotations

import pyarrow as pa
import pyarrow.parquet as pq

from pcaqs_airflow.io.retyping import retyped


def restored(parquet: pq.ParquetFile) -> tuple[pa.Schema, dict[str, str]]:
    """The schema with enums as text, and the type of each column that cannot be restored."""
    lost, enums, binary = {}, set(), set()
    for path, leaf in zip(parquet.reader.column_paths, parquet.schema, strict=True):
        if leaf.converted_type == "INTERVAL":
            lost[path[0]] = "INTERVAL"
        elif leaf.physical_type != "BYTE_ARRAY":
            continue
        elif leaf.logical_type.type == "ENUM":
            enums.add(path[0])
        elif leaf.logical_type.type == "NONE":
            binary.add(path[0])
            # The mark is on the group, which Arrow shows only in the printed schema.
            if path[1:][-1:] == ["metadata"] and f" {path[-2]} (Variant" in str(parquet.schema):
                lost[path[0]] = "VARIANT"
    schema = parquet.schema_arrow
    if enums:
        fields = [f.with_type(retyped(f.type, _as_text)) if f.name in enums else f for f in schema]
        schema = pa.schema(fields, schema.metadata)
    return schema, lost | dict.fromkeys(enums & binary, "ENUM, nested beside bytes")


def _as_text(kind: pa.DataType) -> pa.DataType:
    return pa.string() if kind == pa.binary() else kind
