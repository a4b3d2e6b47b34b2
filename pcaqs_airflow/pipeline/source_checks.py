"""Compare the source with the job's history."""

from __future__ import annotations

import logging
from dataclasses import replace

from pcaqs_airflow.errors import ArtifactError
from pcaqs_airflow.gate.reference import load
from pcaqs_airflow.gate.report.model import Drift
from pcaqs_airflow.gate.source_checks.drift import FIRST_RUN, Baseline, measure_drift
from pcaqs_airflow.io.sink import PublicationMarker
from pcaqs_airflow.pipeline.guards import is_superseded
from pcaqs_airflow.pipeline.job import Job
from pcaqs_airflow.runs.folder import RunFolder

BASELINE = "profile.npz"

log = logging.getLogger(__name__)


def check_source(job: Job, own: PublicationMarker, now: Baseline) -> tuple[Drift, str | None]:
    """The drift since the published run, and where its baseline is."""
    held, settings = job.published_marker(), job.settings
    if held is None:
        return FIRST_RUN, None
    if is_superseded(job, own, held):  # A backfill's source is rightly smaller, or of older shape.
        summary = "Drift was not checked: the published sample is newer, and will stay."
        return Drift("unavailable", summary, held.run), None
    run = RunFolder(job.run.workdir, held.run)
    place = run.store("validate").folder / BASELINE
    try:
        before = load(place, Baseline).within(settings)
    except ArtifactError:
        summary = f"Drift was not checked: the published run's {place} is gone or damaged."
        log.warning(summary)
        return Drift("unavailable", summary, run.name), None
    drift = measure_drift(before, now, settings.max_drift, settings.accept_drift)
    return replace(drift, baseline_run=run.name), str(place)
