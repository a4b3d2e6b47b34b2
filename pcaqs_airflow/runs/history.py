"""What a workdir's runs did, as their manifests tell it."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from pcaqs_airflow.config import STAGES
from pcaqs_airflow.errors import ArtifactError
from pcaqs_airflow.runs.folder import Manifest, RunFolder, RunMarker
from pcaqs_airflow.storage import Location

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Run:
    """`manifests` has the stages that finished and whose results still hold."""

    folder: RunFolder
    marker: RunMarker
    manifests: dict[str, Manifest]

    @classmethod
    def read(cls, folder: RunFolder) -> Run | None:
        """None if the folder is no run."""
        marker = folder.marker()
        if marker is None:
            return None
        manifests = {}
        try:
            for manifest in folder.finished_stages():
                manifests[manifest.stage] = manifest
        except ArtifactError as error:
            log.warning("%s", error)
        return cls(folder, marker, manifests)

    @property
    def job(self) -> str:
        """The name of the job's folder."""
        return self.folder.job

    @property
    def id(self) -> str:
        """The run's name inside its job."""
        return self.folder.name.partition("/")[2]

    @property
    def facts(self) -> dict[str, Any]:
        """The small results of all finished stages."""
        return {k: v for manifest in self.manifests.values() for k, v in manifest.facts.items()}

    @property
    def touched_at(self) -> datetime:
        """When a stage last began or failed."""
        return datetime.fromisoformat(self.marker.touched_at)

    @property
    def as_of(self) -> datetime:
        """Until a stage has finished, only the time of its last attempt is known."""
        given = self.manifests[STAGES[0]].options.get("as_of") if self.manifests else None
        return datetime.fromisoformat(self.facts.get("as_of") or given or self.marker.touched_at)

    @property
    def status(self) -> str:
        """published, superseded, refused, failed, or unfinished (running, or killed)."""
        facts = self.facts
        if "published" in facts:
            return "published" if facts["published"] else "superseded"
        if facts.get("passed") is False:
            return "refused"
        return "failed" if self.marker.failed else "unfinished"

    def summary(self) -> dict[str, Any]:
        """The run as `pcaqs history` shows it. `reasons` says why it was refused or failed."""
        facts = self.facts
        shown = ("passed", "rows", "source_rows", "metrics", "destination", "report", "sample_uri")
        failure = [self.marker.reason] if self.status == "failed" and self.marker.reason else []
        return {
            "job": self.job,
            "run": self.id,
            "status": self.status,
            "as_of": self.as_of.isoformat(),
            "reasons": facts.get("reasons") or failure,
            **{name: facts.get(name) for name in shown},
        }


def list_runs(workdir: Location, job: str | None = None) -> list[Run]:
    """Every run, or every run of one job, newest first."""
    names = (
        f"{folder}/{run}"
        for folder in ([job] if job else subfolders(workdir))
        for run in subfolders(workdir / folder)
    )
    runs = [run for name in names if (run := Run.read(RunFolder(workdir, name)))]
    return sorted(runs, key=lambda run: (run.as_of, run.touched_at), reverse=True)


def subfolders(parent: Location) -> Iterator[str]:
    """The names of the folders directly inside `parent`."""
    parent.fs.invalidate_cache()
    try:
        entries = parent.fs.ls(parent.path, detail=True)
    except (FileNotFoundError, NotADirectoryError):
        return
    for entry in entries:
        if entry["type"] == "directory" and not entry.get("islink"):
            yield parent.at(entry["name"].rstrip("/")).name
