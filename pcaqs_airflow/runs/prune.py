"""Bound a workdir, deleting only what this product wrote."""

from __future__ import annotations

import logging
import re
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path

from pcaqs_airflow.config import HIDDEN, STAGES, OutputConfig
from pcaqs_airflow.errors import PcaqsError
from pcaqs_airflow.io.registry import open_sink
from pcaqs_airflow.runs.folder import MARKER
from pcaqs_airflow.runs.history import Run, list_runs
from pcaqs_airflow.runs.publications import PUBLICATIONS, forget, publications
from pcaqs_airflow.runs.tags import tags_of
from pcaqs_airflow.runs.undo_log import forget_writes, logged_writes
from pcaqs_airflow.storage import PARTIAL, Connections, Location

log = logging.getLogger(__name__)

# What stages write. Pruning deletes nothing else.
_WRITTEN = (
    r"[\w-]+\.(npz|arrows)|report(-[0-9a-f]{64})?\.html|(manifest|classes|report|suite|result)\.json"
    r"|.+/.+\.(parquet|npz|bin|arrows|published)"
)
_OURS = re.compile(rf"({'|'.join(STAGES)})/({_WRITTEN})|(.*/)?\.[^/]*\.{PARTIAL}")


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
    """Keep each job's runs that are needed or in progress, and its `keep` newest of the rest.

    Publications are counted apart from other runs, so that failures never crowd out a rollback.
    An unfinished run is taken to be in progress until no stage has begun for `idle_hours`.
    """
    runs, pruned = list_runs(workdir, job), Pruned()
    cutoff = datetime.now(UTC) - timedelta(hours=idle_hours)
    for name in dict.fromkeys(run.job for run in runs):
        own = {run.folder.name: run for run in runs if run.job == name}
        published = [own[entry.run] for entry in publications(workdir, name) if entry.run in own]
        others = [run for run in own.values() if run not in published]
        busy = [run for run in others if run.status == "unfinished" and run.touched_at > cutoff]
        spared = {run.folder.name for run in published[:keep]}
        spared |= {run.folder.name for run in [r for r in others if r not in busy][:keep]}
        spared |= _needed(published, keep) | _at_destinations(published[:1], others, connections)
        spared |= set(tags_of(workdir, name).values())
        if keep > 1 and (last := next(logged_writes(workdir, name), None)):
            spared |= {last.run, *filter(None, last.partitions_by_earlier_run())}
        if not dry_run:
            forget_writes(workdir, own.keys() - spared - {run.folder.name for run in busy})
        for run in own.values():
            if run in busy or run.folder.marker() != run.marker:  # It may have begun again.
                continue
            if run.folder.name not in spared:
                pruned.deleted.append(run.folder.name)
                if not dry_run:
                    _delete(run)
            elif any(folder.files() for folder in run.folder.source_rows()):
                pruned.extracts_removed.append(run.folder.name)
                if not dry_run:
                    run.folder.remove_source_rows()
    if workdir.is_local and not dry_run:
        _remove_half_written_notes(workdir, job, cutoff)
    pruned.kept = len(runs) - len(pruned.deleted)
    return pruned


def _needed(published: list[Run], keep: int) -> set[str]:
    """The runs that the next run builds on, and those that one rollback would restore.

    A destination that was written twice is not a dated one, so its last run is needed too.
    """
    by_destination: dict[str, list[Run]] = {}
    for run in published:
        by_destination.setdefault(run.facts.get("destination", ""), []).append(run)
    standing = (
        runs for runs in by_destination.values() if len(runs) > 1 or runs[0].facts.get("replaced")
    )
    needed = published[:1] + [runs[0] for runs in standing]
    replaced = [run.facts.get("replaced") for run in needed] if keep > 1 else []
    return {run.folder.name for run in needed} | {name for name in replaced if name}


def _at_destinations(newest: list[Run], others: list[Run], connections: Connections) -> set[str]:
    """The record can lag behind a commit, so destinations are asked too where they can be."""
    unrecorded = [run for run in others if run.facts.get("passed") and "published" not in run.facts]
    destinations = {
        run.facts.get("destination") or run.manifests["validate"].options.get("destination")
        for run in newest + unrecorded
        if "validate" in run.manifests
    }
    held = set()
    for destination in (each for each in destinations if each and HIDDEN not in each):
        try:
            existing = open_sink(
                OutputConfig(destination=destination), connections
            ).existing_output()
        except PcaqsError as error:
            log.warning("Going by the workdir's record of what is published: %s", error)
            continue
        if existing and existing.marker:
            held.add(existing.marker.run)
    return held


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
