"""A column's type in its own database, carried in its field so that a sink can restore it."""

from __future__ import annotations

import pyarrow as pa

EXACT_NUMERIC = pa.opaque(pa.string(), "numeric", "PostgreSQL")
"""Numbers of any size, as text."""


def declare(field: pa.Field, system: str, type_name: str) -> pa.Field:
    return field.with_metadata({f"pcaqs.{system}.type": type_name})


def declared_type(field: pa.Field, system: str) -> str | None:
    """It may come from any Parquet file, so the database must parse it before it enters SQL."""
    name = (field.metadata or {}).get(f"pcaqs.{system}.type".encode())
    return name.decode() if name else None
