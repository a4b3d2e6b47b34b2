"""Bound a workdir, deleting only what this product wrote."""

from __future__ import annotations

import logging
import re
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from pcaqs_airflow.artifacts.run_folder import MARKER
from pcaqs_airflow.errors import PcaqsError
from pcaqs_airflow.history.runs import Run, last_publication, list_runs
from pcaqs_airflow.settings import HIDDEN, STAGES, Settings
from pcaqs_airflow.stages.artifacts import EXTRACT, WRITTEN
from pcaqs_airflow.storage import Connections, Location
from pcaqs_airflow.tables.sinks import open_sink

log = logging.getLogger(__name__)

_OURS = re.compile(rf"({'|'.join(STAGES)})/({WRITTEN})|(.*/)?\.[^/]*\.[0-9a-f]{{32}}\.partial")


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
    """Keep each job's published run, its runs in progress, and its `keep` newest others.

    An unfinished run is taken to be in progress until no stage has begun for `idle_hours`.
    """
    runs, pruned = list_runs(workdir, job), Pruned()
    cutoff = datetime.now(UTC) - timedelta(hours=idle_hours)
    for name in dict.fromkeys(run.job for run in runs):
        published, room = _published_runs(workdir, name, connections), keep
        for run in (run for run in runs if run.job == name):
            if run.status == "unfinished" and run.touched_at > cutoff:
                continue
            if run.folder.marker() != run.marker:  # It was cleared a moment ago.
                continue
            extract = run.folder.shelf(STAGES[0]).folder / EXTRACT
            if room <= 0 and run.folder.name not in published:
                pruned.deleted.append(run.folder.name)
                if not dry_run:
                    _delete(run)
            elif extract.files():
                pruned.extracts_removed.append(run.folder.name)
                if not dry_run:
                    extract.remove()
            room -= 1
    pruned.kept = len(runs) - len(pruned.deleted)
    return pruned


def _published_runs(workdir: Location, job: str, connections: Connections) -> set[str]:
    """The workdir's note can lag behind a commit, so the destination is asked too if it can be."""
    noted = last_publication(workdir, job)
    if not noted:
        return set()
    occupant = None
    if HIDDEN not in noted["destination"]:
        try:
            occupant = open_sink(Settings(destination=noted["destination"]), connections).occupant()
        except PcaqsError as error:
            log.warning("Going by the workdir's note of what is published: %s", error)
    return {noted["run"], *([occupant.stamp.run] if occupant and occupant.stamp else [])}


def _delete(run: Run) -> None:
    """Manifests go first and the marker last, so that an interrupted prune can be finished."""
    folder = run.folder.location
    for stage in reversed(STAGES):
        run.folder.drop_manifest(stage)
    ours = [path for path in folder.files() if _OURS.fullmatch(path[len(folder.path) + 1 :])]
    folder.remove([*ours, (folder / MARKER).path])
