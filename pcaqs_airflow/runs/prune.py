"""Bound a workdir, deleting only what this product wrote."""

from __future__ import annotations

import logging
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path

from pcaqs_airflow.config import HIDDEN, STAGES, Settings
from pcaqs_airflow.errors import PcaqsError
from pcaqs_airflow.io.registry import open_sink
from pcaqs_airflow.runs.files import EXTRACT, WRITTEN
from pcaqs_airflow.runs.folder import MARKER
from pcaqs_airflow.runs.history import Run, list_runs
from pcaqs_airflow.runs.publications import PUBLICATIONS, forget, last_publication
from pcaqs_airflow.storage import PARTIAL, Connections, Location

log = logging.getLogger(__name__)

_OURS = re.compile(rf"({'|'.join(STAGES)})/({WRITTEN})|(.*/)?\.[^/]*\.{PARTIAL}")


@dataclass
class Pruned:
    """Run names: those deleted, and those kept but for their copy of the source."""

    deleted: list[str] = field(default_factory=list)
    extracts_removed: list[str] = field(default_factory=list)
    kept: int = 0


def prune(
    workdir: Location,
    connections: Connections,
    *,
    keep: int,
    idle_hours: float,
    job: str | None = None,
    dry_run: bool = False,
) -> Pruned:
    """Keep each job's published run, its runs in progress, and its `keep` newest of the rest.

    Publications are counted apart from other runs, so that failures never crowd out a rollback.
    An unfinished run is taken to be in progress until no stage has begun for `idle_hours`.
    """
    runs, pruned = list_runs(workdir, job), Pruned()
    cutoff = datetime.now(UTC) - timedelta(hours=idle_hours)
    for name in dict.fromkeys(run.job for run in runs):
        own_runs = [run for run in runs if run.job == name]
        published, seen = _published_runs(workdir, own_runs, connections), Counter[bool]()
        for run in own_runs:
            if run.status == "unfinished" and run.touched_at > cutoff:
                continue
            if run.folder.marker() != run.marker:  # It was cleared a moment ago.
                continue
            extract = run.folder.store(STAGES[0]).folder / EXTRACT
            seen[was_published := run.status == "published"] += 1
            if seen[was_published] > keep and run.folder.name not in published:
                pruned.deleted.append(run.folder.name)
                if not dry_run:
                    _delete(run)
            elif extract.files():
                pruned.extracts_removed.append(run.folder.name)
                if not dry_run:
                    extract.remove()
    if workdir.is_local and not dry_run:
        _remove_half_written_notes(workdir, job, cutoff)
    pruned.kept = len(runs) - len(pruned.deleted)
    return pruned


def _published_runs(workdir: Location, runs: list[Run], connections: Connections) -> set[str]:
    """The workdir's note can lag behind a commit, so the destination is asked too if it can be."""
    noted = last_publication(workdir, runs[0].job)
    published = {noted["run"]} if noted else set()
    may_have_committed = (run for run in runs if run.facts.get("passed"))
    destinations = (
        {noted["destination"]}
        if noted
        else {run.manifests["validate"].options.get("destination") for run in may_have_committed}
    )
    for destination in destinations:
        if not destination or HIDDEN in destination:
            continue
        try:
            existing = open_sink(Settings(destination=destination), connections).existing_output()
        except PcaqsError as error:
            log.warning("Going by the workdir's note of what is published: %s", error)
            continue
        if existing and existing.marker:
            published.add(existing.marker.run)
    return published


def _remove_half_written_notes(workdir: Location, job: str | None, cutoff: datetime) -> None:
    """A kill can leave these outside any run."""
    for pattern in (f"{PUBLICATIONS}/.*.{PARTIAL}", f"*/.{MARKER}.{PARTIAL}"):
        for path in Path(workdir.path).glob(f"{job or '*'}/{pattern}"):
            with suppress(OSError):  # It was renamed meanwhile, or its folder holds more.
                if path.stat().st_mtime < cutoff.timestamp():
                    path.unlink()
                    path.parent.rmdir()


def _delete(run: Run) -> None:
    """Manifests go first and the marker last, so that an interrupted prune can be finished."""
    folder = run.folder.location
    forget(run.folder)
    for stage in reversed(STAGES):
        run.folder.drop_manifest(stage)
    ours = [path for path in folder.files() if _OURS.fullmatch(path[len(folder.path) + 1 :])]
    folder.remove([*ours, (folder / MARKER).path])
