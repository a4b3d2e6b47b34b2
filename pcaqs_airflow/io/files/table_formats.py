"""Delta and Iceberg folders keep the files of deleted rows, so they are never read as files."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from pcaqs_airflow.errors import SourceError
from pcaqs_airflow.storage import Location

_MARK = re.compile(r"(.*)/(?:(_delta_log)/|metadata/[^/]*\.metadata\.json)")


def refuse_table_formats(base: Location, files: Collection[str], listed: Iterable[str]) -> None:
    """`files` are to be read. A remote store has `listed` all that lies below `base`."""
    if base.is_local:
        parents = {path.rpartition("/")[0] for path in files}
        files = [f"{Path(parent).resolve()}/" for parent in parents]
    unlisted = {
        folder
        for path in (files if base.is_local else [f"{base.path}/"])
        for folder in _above(path)
    }
    logs = [f"{folder}/_delta_log" for folder in unlisted]
    logs += [
        f"{folder.removesuffix('/data')}/metadata"
        for folder in unlisted
        if folder.endswith("/data")
    ]
    marks = list(listed)
    for log in logs:
        with suppress(PermissionError):  # Access is often granted to the source's prefix alone.
            marks += base.at(log).files()
    tables = {(match[1], bool(match[2])) for path in marks if (match := _MARK.match(path))}
    for path, is_delta in sorted(tables):
        if any(file.startswith(f"{path}/") for file in files):
            table = base.at(path)
            uri = f"delta+{table}" if table.scheme else f"delta://{table}"
            raise SourceError(
                f"{table} is {'a Delta' if is_delta else 'an Iceberg'} table, whose files may hold "
                f"deleted rows. Name it as {uri if is_delta else 'iceberg://catalog/namespace.table'}."
            )


def _above(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path
