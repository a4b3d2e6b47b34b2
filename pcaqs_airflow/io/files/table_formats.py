"""Folders in which not every file is part of the table, because a log says which ones are."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from pcaqs_airflow.errors import SourceError
from pcaqs_airflow.storage import Location

_ONLY_ITS_OWN = "Read it with its own engine, through sql://, or export it."
# A path that marks the folder before it as a table, what that table is, and the remedy.
_MARKS = {
    r"_delta_log/": ("a Delta", "Name it as {delta}."),
    r"metadata/[^/]*\.metadata\.json": (
        "an Iceberg",
        "Name it as iceberg://catalog/namespace.table.",
    ),
    r"\.hoodie/": ("a Hudi", _ONLY_ITS_OWN),
    r"(?:(?:delete_)?delta_\d{7}|base)_\d{7}[^/]*/": ("a Hive ACID", _ONLY_ITS_OWN),
    r"snapshot/snapshot-\d": ("a Paimon", _ONLY_ITS_OWN),
    r"ducklake-[-0-9a-f]{36}": ("a DuckLake", _ONLY_ITS_OWN),
}
_STREAM_LOG = "_spark_metadata"
_TRANSACTION = re.compile(r"-tid-(\d+)-")


def committed_files(base: Location, files: Collection[str], listed: Collection[str]) -> set[str]:
    """Those of `files` that their writer has committed. `listed` is all that lies below `base`.

    Raises:
        SourceError: The files belong to a table format that may have deleted rows in them.
    """
    folders = {path: path.rpartition("/")[0] for path in files}
    real = {f: str(Path(f).resolve()) if base.is_local else f for f in set(folders.values())}
    marks = [*listed, *_logs_above(base, real.values() if base.is_local else [base.path])]
    for pattern, (kind, remedy) in _MARKS.items():
        mark = re.compile(f"/{pattern}")
        for path in sorted(
            {path[: found.start()] for path in marks if (found := mark.search(path))}
        ):
            if any(f"{folder}/".startswith(f"{path}/") for pair in real.items() for folder in pair):
                table = base.at(path)
                delta = f"delta+{table}" if table.scheme else f"delta://{table}"
                raise SourceError(
                    f"{table} is {kind} table, whose files may hold deleted rows. "
                    + remedy.format(delta=delta)
                )
    kept = set(files) - _uncommitted_on_databricks(base, files, listed)
    for folder in {
        path.partition(f"/{_STREAM_LOG}/")[0] for path in marks if f"/{_STREAM_LOG}/" in path
    }:
        names = _in_stream_log(base.at(folder) / _STREAM_LOG)
        inside = {path for path in kept if f"{real[folders[path]]}/".startswith(f"{folder}/")}
        kept -= {path for path in inside if path.rpartition("/")[2] not in names}
    return kept


def _logs_above(base: Location, folders: Collection[str]) -> Iterator[str]:
    """The files of any table's log in the folders that hold `folders`."""
    for folder in {above for path in folders for above in _above(f"{path}/")}:
        logs = [f"{folder}/{name}" for name in ("_delta_log", _STREAM_LOG, ".hoodie")]
        if folder.endswith("/data"):
            logs.append(f"{folder.removesuffix('/data')}/metadata")
        for log in logs:
            with suppress(PermissionError):  # Access is often granted to the source's prefix alone.
                yield from base.at(log).files() if not base.is_local or Path(log).exists() else ()


def _above(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path


def _in_stream_log(log: Location) -> set[str]:
    """The names of the files that Spark's streaming sink has committed. Each name is unique."""
    found = (re.fullmatch(r"(\d+)(\.compact)?", log.at(path).name) for path in log.files())
    batches = sorted((int(batch[1]), batch[0]) for batch in found if batch)
    # A compacted batch repeats all the earlier ones.
    first = max((number for number, name in batches if name.endswith("compact")), default=0)
    names: set[str] = set()
    for batch in (log / name for number, name in batches if number >= first):
        try:
            for entry in map(json.loads, batch.read_bytes().splitlines()[1:]):
                change = names.discard if entry["action"] == "delete" else names.add
                change(unquote(entry["path"].rpartition("/")[2]))
        except (ValueError, KeyError):
            raise SourceError(f"{batch} is not a log of Spark's file sink. Restore it.") from None
    return names


def _uncommitted_on_databricks(
    base: Location, files: Collection[str], listed: Collection[str]
) -> set[str]:
    """Databricks leaves a mark in a folder when a write starts, and another when it commits."""
    stale, committed = set(), {}
    for path in listed:
        folder, _, name = path.rpartition("/")
        if re.fullmatch(r"_committed_(vacuum)?\d+", name):
            with suppress(ValueError):  # It is still being written.
                commit = json.loads(base.at(path).read_bytes())
                committed[path] = set(commit.get("added", []))
                stale |= {f"{folder}/{removed}" for removed in commit.get("removed", [])}
    for path in files:
        folder, _, name = path.rpartition("/")
        if found := _TRANSACTION.search(name):
            added = committed.get(f"{folder}/_committed_{found[1]}")
            if name not in added if added else f"{folder}/_started_{found[1]}" in listed:
                stale.add(path)
    return stale
