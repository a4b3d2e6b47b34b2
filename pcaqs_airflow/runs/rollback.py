"""Publish again a sample that passed earlier."""

from __future__ import annotations

import uuid
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from typing import Any

from pcaqs_airflow.config import OutputConfig
from pcaqs_airflow.errors import DestinationError, SettingsError
from pcaqs_airflow.io.registry import destination_name, open_sink
from pcaqs_airflow.io.sink import ExistingOutput, ShouldWrite, Sink, StagedSample
from pcaqs_airflow.runs import publications as record
from pcaqs_airflow.runs.history import Run, list_runs
from pcaqs_airflow.runs.staging import load_staged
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
    if present and by_partition and present.markers:
        return _roll_back_partitions(runs, run_id, present, destination, sink_for)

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
    times = [] if held or by_partition else [r.as_of for r in runs if r.status == "published"]
    _restore(sink_for(run), _again(run, *times), _unless_changed(present, destination))
    if by_partition:
        record.record_publication(run.folder, destination)
    else:
        record.record_rollback(run, destination)
    return {**run.summary(), "destination": destination, "replaced": held and held.run}


def _roll_back_partitions(
    runs: list[Run],
    run_id: str | None,
    present: ExistingOutput,
    destination: str,
    sink_for: Callable[[Run, str], Sink],
) -> dict[str, Any]:
    """Only the partitions of the named run, or of the last publication, are touched."""
    if run_id:
        run = _named(runs, run_id)
        _restore(sink_for(run, "partitions"), _again(run), _unless_changed(present, destination))
        record.record_publication(run.folder, destination)
        return {**run.summary(), "destination": destination, "replaced": None}

    live = {held.run for held in present.markers} & {run.folder.name for run in runs}
    recorded = record.publications(runs[0].folder.workdir, runs[0].job)
    entries = [entry for entry in recorded if entry.run in live]
    last = _named(runs, max(entries, key=lambda entry: entry.recorded_at).run) if entries else None
    names = last.facts.get("replaced_runs") if last else None
    if last is None or names is None or not (names or len(present.markers) > 1):
        raise _nothing_earlier(destination)
    if pruned := set(names) - {run.folder.name for run in runs}:
        raise SettingsError(
            f"The last publication replaced the run {min(pruned)}, which has been pruned. "
            "Run the job again for those partitions, or name another run with --run."
        )
    # Where two of them have rows for a partition, the newer comes first, and its rows stay.
    newest_first = dict.fromkeys([*(entry.run for entry in recorded), *names])
    earlier = [_named(runs, name) for name in newest_first if name in names]

    def is_undone(existing: ExistingOutput | None) -> bool:
        return bool(existing and existing.marker and existing.marker.run == last.folder.name)

    for run in earlier:
        _restore(sink_for(run, "partitions"), _again(run), is_undone)
    for run in reversed(earlier):
        record.record_publication(run.folder, destination)
    # The partitions that the run was the first to write had no rows before it.
    nothing = replace(_again(last), parts=[], rows=0, withdraws=last.folder.name)
    _restore(sink_for(last, "partitions"), nothing, is_undone)
    record.forget(last.folder)
    others = (run for run in runs if run.folder.name in live - {last.folder.name})
    shown = earlier[0] if earlier else next(others, last)
    return {**shown.summary(), "destination": destination, "replaced": last.folder.name}


def _again(run: Run, *times: datetime) -> StagedSample:
    """The run's sample with a new marker, which is no older than any of `times`."""
    staged = load_staged(run.folder, run.manifests["sample"])
    as_of = max([run.as_of, *times]).isoformat()
    marker = replace(staged.marker, sample_id=uuid.uuid4().hex, as_of=as_of)
    return replace(staged, marker=marker, restored=True)


def _restore(sink: Sink, sample: StagedSample, should_write: ShouldWrite) -> None:
    sink.check(sample.schema)
    sink.publish(sample, should_write)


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
