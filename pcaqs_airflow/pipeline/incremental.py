"""Find the published run that an incremental run builds on, and what has changed since."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pcaqs_airflow.config import SamplingConfig
from pcaqs_airflow.core.design import Pilot
from pcaqs_airflow.errors import ArtifactError, ConcurrentRefreshError, SettingsError
from pcaqs_airflow.io.registry import is_database
from pcaqs_airflow.io.sink import ExistingOutput
from pcaqs_airflow.io.snapshot import Snapshot, SnapshotTable
from pcaqs_airflow.io.source import Source
from pcaqs_airflow.io.table import row_count
from pcaqs_airflow.pipeline.artifacts import PROFILE, SNAPSHOT, STATE
from pcaqs_airflow.pipeline.job import Job, StageAttempt
from pcaqs_airflow.runs.folder import Manifest, RunFolder
from pcaqs_airflow.sampling.incremental.changes import Published, needs_every_row, pieces_to_read
from pcaqs_airflow.sampling.incremental.state import PieceBatch, State
from pcaqs_airflow.sampling.profile import TableProfile, count_classes
from pcaqs_airflow.storage import Location

log = logging.getLogger(__name__)

_REMEDY = (
    "Run once with full_refresh=True, which draws a new sample. "
    "In Airflow, set it in the form that triggers the DAG."
)
# A change to one of these leaves the published rows valid.
_FREE_OPTIONS = {"incremental", "full_refresh", "weight_column", "split_column", "guide_by"}


@dataclass(frozen=True)
class Base:
    """The published run that this run builds on."""

    folder: RunFolder
    fit: Manifest
    read: Manifest
    earlier: Snapshot
    state: State

    @classmethod
    def load(cls, folder: RunFolder) -> Base:
        """Raise if the run's state is gone or damaged."""
        try:
            fit, read = folder.manifest("fit_pca"), folder.manifest("assign_strata")
            if fit and read and fit.options.get("incremental"):
                return cls(
                    folder,
                    fit,
                    read,
                    folder.load(fit, SNAPSHOT, Snapshot),
                    folder.load(read, STATE, State),
                )
            cause = "was not incremental" if fit and read else "is no longer in the workdir"
        except ArtifactError:
            cause = "has lost some of its files"
        raise ArtifactError(
            f"The published rows cannot be kept, because their run {folder.location} {cause}. "
            f"{_REMEDY}"
        )

    @property
    def facts(self) -> dict[str, Any]:
        """How the later stages find this run."""
        return {"base_run": self.folder.name, "base_fingerprint": self.read.fingerprint}

    def intact_batches(self, table: SnapshotTable, config: SamplingConfig) -> list[PieceBatch]:
        """The batches whose summaries and sampled rows still hold."""
        if needs_every_row(config) or not table.schema.equals(self.earlier.schema):
            return []
        if table.snapshot.mapping != self.earlier.mapping:  # A name may now mean another column.
            return []
        return self.state.intact_batches(table.pieces)

    def snapshot(self, source: Source, extract: Location, job: Job) -> SnapshotTable:
        """The source's snapshot, in which every piece that must be read can be."""
        settings = job.settings
        table = source.snapshot(extract, job.engine, self.earlier)
        needed = pieces_to_read(table, self.intact_batches(table, settings)).pieces
        fills = (settings.rows or settings.min_per_class) and needed and not settings.watermark
        if any(piece.carried for piece in (table.pieces if fills else needed)):
            table = source.snapshot(extract, job.engine)
        known = {piece.id for piece in self.earlier.pieces}
        if not (settings.key or settings.group_by or known & {piece.id for piece in table.pieces}):
            if settings.watermark:
                raise SettingsError(
                    "The table's columns have changed, so its old rows must be read again, and "
                    f"without key they cannot be recognised. {_REMEDY}"
                )
            log.warning(
                "Every file of the published run has been removed or rewritten, so none of its "
                "rows can be kept. With key, rows are kept when their files are rewritten."
            )
        return table

    def profile(self, table: SnapshotTable, job: Job) -> TableProfile | None:
        """The published run's profile, brought up to date. None if all rows are read again."""
        intact = self.intact_batches(table, job.settings)
        if not intact:
            return None
        earlier, rows = self.folder.load(self.fit, PROFILE, TableProfile), row_count(table)
        classes = count_classes(pieces_to_read(table, intact), job.settings, job.engine)
        pilot, rate = self.state.pilot.rows, min(earlier.pilot_rate, earlier.pilot_size / rows)
        return replace(
            earlier,
            rows=rows,
            classes=sum((batch.classes for batch in intact), classes),
            pilot=Pilot(pilot.features.take(np.flatnonzero(pilot.training)))
            if pilot.training.any()
            else earlier.pilot,
            pilot_rate=rate,
            pilot_entity_rate=earlier.pilot_entity_rate * rate / earlier.pilot_rate,
        )


def find_base(job: Job) -> Base | None:
    """The run to build on. None if the job is not incremental, or must draw a whole new sample."""
    settings = job.settings
    if not settings.incremental:
        if settings.key and not settings.keyed and not settings.group_by:
            log.info("Each run draws other rows. To keep the published ones, set incremental=True.")
        return None
    if is_database(settings.require("source")) and not (
        settings.key or settings.group_by or settings.watermark
    ):
        raise SettingsError(
            "incremental must recognise the rows of a database again. Give key, or watermark if "
            "rows are only ever appended."
        )
    if not settings.destination:
        raise SettingsError(
            "incremental needs destination in the first task, to find the published sample."
        )
    folder = None if settings.full_refresh else _published_folder(job)
    if folder is None:
        return None
    base, now = Base.load(folder), settings.public()
    for name in [*SamplingConfig.options(), "watermark"]:
        before = base.read.options.get(name)
        if name not in _FREE_OPTIONS and before != now.get(name):
            raise SettingsError(
                f"{name} was {before!r} for the published sample, and is now {now.get(name)!r}, so "
                f"its rows cannot be kept. Set it back. Or: {_REMEDY}"
            )
    log.info("Keeping the rows of %s", folder.name)
    return base


def load_published(attempt: StageAttempt, table: SnapshotTable) -> Published | None:
    """The state that `fit_pca` chose to build on."""
    facts, job = attempt.earlier["fit_pca"].facts, attempt.job
    if "base_run" not in facts:
        return None
    base = Base.load(RunFolder(job.run.workdir, facts["base_run"]))
    if base.read.fingerprint != facts["base_fingerprint"]:
        raise ArtifactError(
            f"{base.folder.location} has been run again. Clear the fit_pca task and those after it."
        )
    return Published(
        base.state, base.folder.store("assign_strata"), base.intact_batches(table, job.settings)
    )


def starting_point(job: Job, existing: ExistingOutput | None) -> dict[str, Any]:
    """The fact that says which sample the destination held when a refresh began."""
    if not job.settings.incremental or job.settings.full_refresh:
        return {}
    return {"base_sample": existing.marker.sample_id if existing and existing.marker else None}


def check_base_is_published(attempt: StageAttempt, existing: ExistingOutput | None) -> None:
    """Raise if publishing would drop the rows of a sample that this refresh has never seen."""
    facts, held = attempt.earlier["fit_pca"].facts, existing and existing.marker
    if "base_sample" not in facts or not held or held.run == attempt.job.run.name:
        return
    if held.sample_id != facts["base_sample"]:
        raise ConcurrentRefreshError(
            f"The sample of {held.run} was published after this run began, and this run does not "
            "keep its rows. The destination is untouched. Clear the fit_pca task and those after "
            "it, or wait for the next run. To keep runs apart, set max_active_runs=1 on the DAG."
        )


def _published_folder(job: Job) -> RunFolder | None:
    marker = job.published_marker()
    folder = RunFolder(job.run.workdir, marker.run) if marker else job.published_run()
    if folder and folder.name == job.run.name:
        # Its own files are about to be replaced, so a cleared run repeats what it did at first.
        fit = folder.manifest("fit_pca")
        if fit is None:
            return folder
        name = fit.facts.get("base_run")
        return RunFolder(job.run.workdir, name) if name else None
    return folder
