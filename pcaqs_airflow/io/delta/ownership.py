"""What a Delta table's log says about who wrote its rows."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace

import pyarrow as pa
from deltalake import DeltaTable

from pcaqs_airflow.io.delta.connection import DeltaFolder
from pcaqs_airflow.io.partitioning import positions_by_partition
from pcaqs_airflow.io.sink import MARKER_KEY
from pcaqs_airflow.io.table_state import (
    WHOLE_TABLE,
    PublicationRecord,
    TableState,
    changed_partitions,
)

# These operations may rewrite files, and leave every row as it was.
_COMPACTIONS = ("OPTIMIZE", "REORG", "AUTO OPTIMIZE")


@dataclass(frozen=True)
class LoggedFile:
    """A data file of one version. `path` is percent-encoded, as the log has it."""

    path: str
    size: int
    rows: int
    deleted_rows: int


def files_by_partition(table: DeltaTable) -> dict[str, set[LoggedFile]]:
    """The files that hold rows. One whose row count is unknown counts as its size in bytes."""
    actions = pa.table(table.get_add_actions(flatten=True))
    layout = table.metadata().partition_columns
    if not len(actions):
        return {}
    values = pa.table({name: actions[f"partition.{name}"] for name in layout})
    groups = (
        positions_by_partition(values, layout) if layout else {WHOLE_TABLE: range(len(actions))}
    )
    wanted = {"path", "size_bytes", "num_records", "deletion_vector.cardinality"}
    entries = actions.select(wanted.intersection(actions.column_names)).to_pylist()
    files = defaultdict(set)
    for key, positions in groups.items():
        for entry in (entries[position] for position in positions):
            size, deleted = entry["size_bytes"], entry.get("deletion_vector.cardinality") or 0
            rows = size if entry.get("num_records") is None else entry["num_records"]
            if rows > deleted:
                files[key].add(LoggedFile(entry["path"], size, rows - deleted, deleted))
    return dict(files)


def state_of(folder: DeltaFolder, table: DeltaTable) -> TableState:
    """The record of our last commit, and the partitions that others have changed since."""
    files = files_by_partition(table)
    rows = {key: sum(file.rows for file in held) for key, held in files.items()}
    state = TableState(None, _columns(table), table.metadata().partition_columns, rows)
    later: list[tuple[int, bool]] = []
    for commit in table.history():
        if record := PublicationRecord.from_json(commit.get(MARKER_KEY)):
            break
        later.insert(0, (commit["version"], commit.get("operation") in _COMPACTIONS))
    else:
        return state

    def files_at(version: int) -> dict[str, set[LoggedFile]]:
        old = table if version == table.version() else folder.load(version)
        return files_by_partition(old) if old else {}

    if record.columns is None and later and (ours := folder.load(commit["version"])):
        record = replace(record, columns=_columns(ours))
    changed = changed_partitions(commit["version"], later, files_at)
    return replace(state, record=record, changed=changed)


def _columns(table: DeltaTable) -> list[str]:
    return [field.name for field in table.schema().fields]
