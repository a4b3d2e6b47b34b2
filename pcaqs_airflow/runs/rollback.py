"""Publish again a sample that passed earlier."""

from __future__ import annotations

import uuid
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa

from pcaqs_airflow.config import Settings
from pcaqs_airflow.errors import DestinationError, SettingsError
from pcaqs_airflow.io.parquet.files import open_parquet
from pcaqs_airflow.io.registry import destination_name, open_sink
from pcaqs_airflow.io.sink import ExistingOutput, PublicationMarker, StagedSample
from pcaqs_airflow.runs.files import PARTS, load_staged
from pcaqs_airflow.runs.history import Run, list_runs
from pcaqs_airflow.runs.publications import record_rollback, run_last_published_to
from pcaqs_airflow.runs.staging import write_part
from pcaqs_airflow.storage import Connections, locate
from pcaqs_airflow.storage.artifacts import ArtifactStore


def rollback(settings: Settings, run_id: str | None, connections: Connections) -> dict[str, Any]:
    """Restore the run `run_id`, or else the one that the present sample replaced.

    A destination that was deleted gets its last publication back. The destination keeps its
    `as_of`, so a backfill that was too late stays too late.
    """
    workdir = locate(settings.require("workdir"), connections)
    sink = open_sink(settings, connections)
    destination = destination_name(settings, sink)
    present = sink.existing_output()
    held = present.marker if present else None
    last = (held and held.run) if present else run_last_published_to(workdir, destination)
    if not last:
        raise DestinationError(
            f"{destination} holds no sample that this product published, so there is nothing to "
            "roll back. Check the destination and the workdir."
        )
    runs = list_runs(workdir, last.partition("/")[0])
    if not runs:
        raise SettingsError(
            f"workdir {workdir} has no run of the job that published {destination}. "
            "Give that job's workdir."
        )
    if held and not run_id:
        run = _previous(runs, last, destination)
    else:
        run = _named(runs, run_id or last)

    def should_write(existing: ExistingOutput | None) -> bool:
        if existing != present:
            raise DestinationError(
                f"{destination} was published to during the rollback. Look at the history, "
                "then roll back again if you still need to."
            )
        return True

    staged = load_staged(run.folder, run.manifests["sample"])
    sink.check(staged.schema)
    earlier = [held.moment] if held else [r.as_of for r in runs if r.status == "published"]
    marker = PublicationMarker(
        uuid.uuid4().hex, run.folder.name, max([*earlier, run.as_of]).isoformat()
    )
    store = ArtifactStore(staged.store.folder / PARTS / f"rollback-{marker.sample_id}")
    try:
        if sink.single_file:  # The marker is in its footer, so the file is written again.
            part = write_part(
                store, "sample.parquet", staged.schema, marker, _verified_rows(staged)
            )
            staged = replace(staged, store=store, parts=[part])
        sink.publish(replace(staged, marker=marker), should_write)
    finally:
        store.folder.remove()
    record_rollback(run, destination)
    return {**run.summary(), "destination": destination, "replaced": held and held.run}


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
    raise SettingsError(
        f"The workdir has no earlier publication to {destination}. "
        "`pcaqs history` lists the runs, and --run names any that passed."
    )


def _verified_rows(staged: StagedSample) -> Iterator[pa.Table]:
    for part in staged.parts:
        with open_parquet(staged.store.verified(part)) as parquet:
            for group in range(parquet.num_row_groups):
                yield pa.Table.from_arrays(
                    parquet.read_row_group(group).columns, schema=staged.schema
                )
