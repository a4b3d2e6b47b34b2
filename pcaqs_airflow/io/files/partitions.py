"""Columns that Hive-style folders, such as `day=2030-01-31/`, supply."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from urllib.parse import unquote

import pyarrow as pa

from pcaqs_airflow.storage import Location

NULL_TEXT = "__HIVE_DEFAULT_PARTITION__"


def partition_of(root: Location, path: str) -> dict[str, str | None]:
    """The values named by the folders between `root` and the file."""
    return values_of(path[len(root.path) :].rpartition("/")[0])


def values_of(folders: str) -> dict[str, str | None]:
    """The text of each column in a partition's name, such as `year=2030/month=1`."""
    pairs = (folder.partition("=") for folder in folders.split("/") if "=" in folder[1:])
    return {unquote(name): None if text == NULL_TEXT else unquote(text) for name, _, text in pairs}


def partition_fields(partitions: Iterable[Mapping[str, str | None]]) -> list[pa.Field]:
    values: dict[str, set[str | None]] = {}
    for partition in partitions:
        for name, text in partition.items():
            values.setdefault(name, set()).add(text)
    return [pa.field(name, _type_of(texts - {None})) for name, texts in values.items()]


def _type_of(texts: Collection[str | None]) -> pa.DataType:
    """A type is taken only if it spells every value the same again, so `00123` stays text."""
    written = pa.array(list(texts), pa.string())
    for kind in (pa.int64(), pa.date32(), pa.bool_()):
        try:
            if texts and written.cast(kind).cast(pa.string()).equals(written):
                return kind
        except pa.ArrowInvalid:
            continue
    return pa.string()
