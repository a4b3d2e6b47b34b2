"""What an Iceberg table's snapshots say about who wrote its rows."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from pyiceberg.manifest import DataFile, DataFileContent
from pyiceberg.table import Table
from pyiceberg.table.snapshots import Operation, ancestors_of
from pyiceberg.utils.concurrent import ExecutorFactory

from pcaqs_airflow.io.sink import MARKER_KEY
from pcaqs_airflow.io.table_state import PublicationRecord, TableState, changed_partitions

_EARLIER_LAYOUT = "earlier layout "


def files_by_partition(table: Table, snapshot_id: int | None = None) -> dict[str, set[DataFile]]:
    """The data files and delete files of a snapshot, by default the present one."""
    snapshot = table.snapshot_by_id(snapshot_id) if snapshot_id else table.current_snapshot()
    manifests = snapshot.manifests(table.io) if snapshot else []
    read = ExecutorFactory.get_or_create().map(
        lambda m: m.fetch_manifest_entry(table.io), manifests
    )
    files, spec, schema = defaultdict(set), table.spec(), table.schema()
    for manifest, entries in zip(manifests, read, strict=True):
        for file in (entry.data_file for entry in entries):
            if manifest.partition_spec_id == spec.spec_id:
                files[spec.partition_to_path(file.partition, schema)].add(file)
            else:
                files[f"{_EARLIER_LAYOUT}{file.partition}"].add(file)
    return dict(files)


def layout_of(table: Table) -> list[str]:
    """The columns from which the table's partitions are made."""
    names = (table.schema().find_column_name(field.source_id) for field in table.spec().fields)
    return list(dict.fromkeys(filter(None, names)))


def has_earlier_layout(state: TableState) -> bool:
    """Whether some files were written before the table's partitioning last changed."""
    return any(key.startswith(_EARLIER_LAYOUT) for key in state.rows)


def state_of(table: Table, files: dict[str, set[DataFile]]) -> TableState:
    """The record of our last commit, and the partitions that others have changed since."""
    counts = {
        key: sum(file.record_count for file in held if file.content == DataFileContent.DATA)
        for key, held in files.items()
    }
    rows = {key: count for key, count in counts.items() if count}
    state = TableState(None, [f.name for f in table.schema().fields], layout_of(table), rows)
    later: list[tuple[int, bool]] = []
    for snapshot in ancestors_of(table.current_snapshot(), table.metadata):
        summary = snapshot.summary
        if summary and (record := PublicationRecord.from_json(summary[MARKER_KEY])):
            break
        later.insert(
            0, (snapshot.snapshot_id, bool(summary and summary.operation == Operation.REPLACE))
        )
    else:
        return state
    # Every snapshot's summary is in each metadata file, so a summary has only the marker. The
    # whole record is a property, which is out of date if someone went back to an older snapshot.
    whole = PublicationRecord.from_json(table.properties.get(MARKER_KEY))
    if whole and whole.marker == record.marker:
        record = whole
    elif schema := table.schemas().get(snapshot.schema_id or 0):
        record = replace(record, columns=[field.name for field in schema.fields])
    changed = changed_partitions(
        snapshot.snapshot_id, later, lambda at: files_by_partition(table, at)
    )
    return replace(state, record=record, changed=changed)
