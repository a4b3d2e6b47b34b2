"""Publish again a sample that passed earlier."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Collection
from dataclasses import replace
from datetime import datetime
from typing import Any

from pcaqs_airflow.config import OutputConfig
from pcaqs_airflow.errors import DestinationError, SettingsError
from pcaqs_airflow.io.registry import destination_name, open_sink
from pcaqs_airflow.io.sink import ExistingOutput, Replacement, ShouldWrite, Sink, StagedSample
from pcaqs_airflow.runs import publications as record
from pcaqs_airflow.runs.folder import RunFolder
from pcaqs_airflow.runs.history import Run, list_runs
from pcaqs_airflow.runs.staging import load_staged
from pcaqs_airflow.runs.undo_log import PartitionWrite, log_write, logged_writes
from pcaqs_airflow.storage import Connections, Location


def roll_back(
    output: OutputConfig, workdir: Location, run_id: str | None, connections: Connections
) -> dict[str, Any]:
    """Restore the run `run_id`, or else undo the last publication.

    A destination that was deleted gets its last publication back. The destination keeps its
    `as_of`, so a backfill that was too late stays too late.
    """
    sink = open_sink(output, connections)
    destination = destination_name(output, sink)
    noted = record.run_last_published_to(workdir, destination)

    def sink_for(run: Run, replaces: str | None = None) -> Sink:
        """The destination, partitioned as `run` had it."""
        options = run.manifests["sample"].options
        layout = tuple(options.get("partition_by", ()))
        replaces = replaces or options.get("replace") or "table"
        return open_sink(replace(output, partition_by=layout, replace=replaces), connections)

    runs = list_runs(workdir, noted.partition("/")[0]) if noted else []
    if known := next((r for r in runs if r.folder.name == noted and "sample" in r.manifests), None):
        sink = sink_for(known)
    present = sink.existing_output()
    by_partition = known and known.manifests["sample"].options.get("replace") == "partitions"
    writes = [write for write in logged_writes(workdir) if write.destination == destination]
    live = {held.run for held in present.markers} if present else set()
    if present and live and (by_partition or (writes and writes[0].run in live)):
        if not run_id:
            return _undo_last_write(workdir, writes, present, destination, sink_for)
        jobs = {run.job for run in runs} | {write.job for write in writes}
        run = _named([run for job in sorted(jobs) for run in list_runs(workdir, job)], run_id)
        return _write_partitions(run, present, destination, sink_for)

    held = present.marker if present else None
    if not (last := (held and held.run) if present else noted):
        raise DestinationError(
            f"{destination} holds no sample that this product published, so there is nothing to "
            "roll back. Check the destination and the workdir."
        )
    if not (runs := list_runs(workdir, last.partition("/")[0])):
        raise SettingsError(
            f"workdir {workdir} has no run of the job that published {destination}. "
            "Give that job's workdir."
        )
    run = (
        _previous(runs, last, destination) if held and not run_id else _named(runs, run_id or last)
    )
    if by_partition:
        return _write_partitions(run, present, destination, sink_for)
    times = [] if held else [r.as_of for r in runs if r.status == "published"]
    _restore(sink_for(run), _again(run, *times), _unless_changed(present, destination))
    record.record_rollback(run, destination)
    return {**run.summary(), "destination": destination, "replaced": held and held.run}


def _write_partitions(
    run: Run,
    present: ExistingOutput | None,
    destination: str,
    sink_for: Callable[[Run, str], Sink],
) -> dict[str, Any]:
    """Publish the run's partitions again, as a write that the next rollback undoes."""
    sample = _again(run)
    done = _restore(sink_for(run, "partitions"), sample, _unless_changed(present, destination))
    log_write(run.folder.workdir, sample.marker, destination, done)
    record.record_publication(run.folder, destination)
    changes = {"restored": {run.id: sorted(done.written)}, "removed": []}
    return {**run.summary(), "destination": destination, "replaced": None, **changes}


def _undo_last_write(
    workdir: Location,
    writes: list[PartitionWrite],
    present: ExistingOutput,
    destination: str,
    sink_for: Callable[[Run, str], Sink],
) -> dict[str, Any]:
    """Give each partition of the newest of `writes` what it had before. No other is touched."""
    live = {held.run for held in present.markers}
    for name in sorted(live - {write.run for write in writes}):
        if (run := Run.read(RunFolder(workdir, name))) and "published" not in run.facts:
            raise SettingsError(
                f"Run {run.id} wrote to {destination} and did not finish, so what it replaced is "
                "not on record. Name the run to restore with --run."
            )
    if not writes or writes[0].before is None:
        raise _nothing_earlier(destination)
    write = writes[0]
    partitions = write.partitions_by_earlier_run()
    created = partitions.pop(None, [])
    if not partitions and live == {write.run} and len(writes) == 1:
        raise _nothing_earlier(destination)  # The destination would be left empty.
    last = _unpruned(workdir, write.run)
    # Oldest first, so that the record keeps its order among runs with one `as_of`.
    order = {entry.run: entry.recorded_at for entry in record.publications(workdir, write.job)}
    earlier = [_unpruned(workdir, name) for name in partitions if name]
    earlier.sort(key=lambda run: order.get(run.folder.name, run.touched_at))

    def is_undone(existing: ExistingOutput | None) -> bool:
        return bool(existing and existing.marker and existing.marker.run == write.run)

    def put(run: Run, keys: Collection[str], **changes: Any) -> Replacement:
        sample = replace(_again(run), only=frozenset(keys), **changes)
        return _restore(sink_for(run, "partitions"), sample, is_undone)

    restored = {run.id: sorted(put(run, partitions[run.folder.name]).written) for run in earlier}
    removed = put(last, created, parts=[], rows=0, withdraws=write.run).removed if created else ()
    for run in earlier:
        record.record_publication(run.folder, destination)
    if write.run not in {*partitions, *(older.run for older in writes[1:])}:
        record.forget(last.folder)
    write.file(workdir).remove()
    others = (Run.read(RunFolder(workdir, older.run)) for older in writes[1:])
    shown = earlier[-1] if earlier else next(filter(None, others), last)
    changes = {"restored": restored, "removed": sorted(removed)}
    return {**shown.summary(), "destination": destination, "replaced": write.run, **changes}


def _unpruned(workdir: Location, name: str) -> Run:
    if not (run := Run.read(RunFolder(workdir, name))):
        raise SettingsError(
            f"Undoing the last publication needs the run {name}, which has been pruned. "
            "Run the job again for those partitions, or name another run with --run."
        )
    return _named([run], name)


def _again(run: Run, *times: datetime) -> StagedSample:
    """The run's sample with a new marker, which is no older than any of `times`."""
    staged = load_staged(run.folder, run.manifests["sample"])
    as_of = max([run.as_of, *times]).isoformat()
    marker = replace(staged.marker, sample_id=uuid.uuid4().hex, as_of=as_of)
    return replace(staged, marker=marker, restored=True)


def _restore(sink: Sink, sample: StagedSample, should_write: ShouldWrite) -> Replacement:
    sink.check(sample.schema)
    return sink.publish(sample, should_write)


def _unless_changed(present: ExistingOutput | None, destination: str) -> ShouldWrite:
    known = present.markers if present else frozenset()

    def should_write(existing: ExistingOutput | None) -> bool:
        if existing and not (existing.marker and existing.markers <= known):
            raise DestinationError(
                f"{destination} was written to during the rollback, or by another writer before "
                "it. Look at the history, then roll back again if you still need to."
            )
        return True

    return should_write


def _named(runs: list[Run], run_id: str) -> Run:
    for run in runs:
        if run_id in (run.id, run.folder.name):
            if run.facts.get("passed"):
                return run
            raise SettingsError(
                f"Run {run_id} has no sample that passed the gate ({run.status}). Choose another."
            )
    raise SettingsError(f"This job has no run {run_id!r}. `pcaqs history` lists its runs.")


def _previous(runs: list[Run], present: str, destination: str) -> Run:
    """The run that `present` replaced or, where that is not on record, the next older one."""
    names = [run.folder.name for run in runs]
    if present in names:
        facts = runs[place := names.index(present)].facts
        older = [run for run in runs[place + 1 :] if run.status == "published"]
        if replaced := facts.get("replaced"):
            older = [run for run in runs if run.folder.name == replaced and run.facts.get("passed")]
        for run in older:
            if replaced or facts.get("destination") in (None, run.facts["destination"]):
                return run
    raise _nothing_earlier(destination)


def _nothing_earlier(destination: str) -> SettingsError:
    return SettingsError(
        f"The workdir has no earlier publication to {destination}. "
        "`pcaqs history` lists the runs, and --run names any that passed."
    )
