"""Stage 5: run the gate on the staged sample, as read back from storage."""

from __future__ import annotations

import json
import logging
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from pcaqs_airflow.artifacts import RunFolder, Shelf, Stored
from pcaqs_airflow.errors import ArtifactError, GateRefusedError
from pcaqs_airflow.gate.drift import FIRST_RUN, Profile, measure_drift, profile_of
from pcaqs_airflow.gate.evidence import load
from pcaqs_airflow.gate.facts import facts_of, refusal
from pcaqs_airflow.gate.portraits import strata_plane, variance_explained
from pcaqs_airflow.gate.report import Drift, Report
from pcaqs_airflow.gate.verdict import Gate, Verdict
from pcaqs_airflow.settings import Settings
from pcaqs_airflow.stages import artifacts
from pcaqs_airflow.stages.guards import is_superseded
from pcaqs_airflow.stages.job import Job, StageAttempt
from pcaqs_airflow.tables.sinks import StagedSample, Stamp
from pcaqs_airflow.tables.sources import pin_files
from pcaqs_airflow.tables.table import Table

PROFILE = "profile.npz"
PAGE = "report.html"

log = logging.getLogger(__name__)


def validate(job: Job) -> dict[str, Any]:
    """A refused run keeps its report and manifest, and then raises GateRefusedError."""
    attempt = job.begin("validate")
    gate = Gate(job.settings, job.engine, job.connections)
    reference = artifacts.load_reference(attempt)
    profile = profile_of(reference)
    staged = artifacts.load_staged(job.run, attempt.earlier["sample"])
    drift, baseline_uri = _drift(job, staged.stamp, profile)
    verdict = gate.judge(
        reference,
        _read_back(job, staged),
        reference_uri=str(job.run.shelf("assign_strata").folder / artifacts.REFERENCE),
        design=artifacts.load_design(attempt),
        drift=drift,
        baseline_uri=baseline_uri,
    )
    report, shelf = _with_run(verdict, attempt), attempt.shelf
    files = [
        shelf.put_bytes("report.json", report.to_json().encode()),
        shelf.put_bytes(PAGE, report.to_html().encode()),
        shelf.put_bytes("suite.json", json.dumps(verdict.checkpoint.suite, indent=1).encode()),
        shelf.put_bytes("result.json", json.dumps(verdict.checkpoint.to_json_dict()).encode()),
    ]
    # A refused rerun of the published run must not become the baseline of the next.
    if report.passed:
        files.append(shelf.put(PROFILE, profile))
    page = str(shelf.folder / PAGE)
    result = attempt.finish(facts_of(report, page), files)
    if not report.passed:
        raise GateRefusedError(refusal(report, page), result)
    log.info("%s Report: %s", report.verdict, page)
    return result


def _read_back(job: Job, staged: StagedSample) -> Table:
    """The staged parts, with the schema and row counts of their own footers."""
    parts = [[part] for part in staged.parts]
    files = dict(job.engine.map(partial(_verified, staged.shelf), parts, "Verifying"))
    return pin_files(staged.shelf.folder, files, Settings(), job.engine)


def _verified(shelf: Shelf, part: Stored) -> tuple[str, Mapping[str, Any]]:
    # The version is noted first, so a change after the checksum fails the read.
    info = (shelf.folder / part.name).info()
    return shelf.verified(part).path, info or {}


def _drift(job: Job, own: Stamp, now: Profile) -> tuple[Drift, str | None]:
    """The drift since the published run, and where its profile is."""
    held, settings = job.published_stamp(), job.settings
    if held is None:
        return FIRST_RUN, None
    if is_superseded(job, own, held):  # A backfill's source is rightly smaller, or of older shape.
        summary = "Drift was not checked: the published sample is newer, and will stay."
        return Drift("unavailable", summary, held.run), None
    run = RunFolder(job.run.workdir, held.run)
    place = run.shelf("validate").folder / PROFILE
    try:
        before = load(place, Profile).within(settings)
    except ArtifactError:
        summary = f"Drift was not checked: the published run's {place} is gone or damaged."
        log.warning(summary)
        return Drift("unavailable", summary, run.name), None
    drift = measure_drift(before, now, settings.max_drift, settings.accept_drift)
    return replace(drift, baseline_run=run.name), str(place)


def _with_run(verdict: Verdict, attempt: StageAttempt) -> Report:
    components = artifacts.load_survey(attempt).components
    timings = {stage: manifest.seconds for stage, manifest in attempt.earlier.items()}
    return replace(
        verdict.report,
        variance_explained=variance_explained(components),
        strata=strata_plane(verdict.examination, components, artifacts.load_grid(attempt)),
        timings={**timings, attempt.stage: round(time.monotonic() - attempt.started, 3)},
        source_version=attempt.earlier["fit_pca"].facts["source_version"],
        run=attempt.job.run.name,
    )
