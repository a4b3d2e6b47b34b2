"""pandas keeps a named index of consecutive integers in the footer alone. It is made a column."""

from __future__ import annotations

import json

import pyarrow as pa

from pcaqs_airflow.io.parquet.files import Numbering


def with_range_index(schema: pa.Schema, rows: int) -> tuple[pa.Schema, Numbering | None]:
    try:
        notes = schema.pandas_metadata
        (index,) = notes["index_columns"]
        name, numbers = index["name"], range(index["start"], index["stop"], index["step"])
    except (ValueError, KeyError, TypeError):
        return schema, None
    if not isinstance(name, str) or name in schema.names or len(numbers) != rows:
        return schema, None
    column = {"name": name, "field_name": name, "pandas_type": "int64", "numpy_type": "int64"}
    notes |= {"index_columns": [name], "columns": [*notes["columns"], {**column, "metadata": None}]}
    metadata = {**schema.metadata, b"pandas": json.dumps(notes).encode()}
    widened = schema.append(pa.field(name, pa.int64())).with_metadata(metadata)
    return widened, Numbering(name, numbers.start, numbers.step)
