"""The files that stages hand on, and how a later stage opens them."""

from __future__ import annotations

from pcaqs_airflow.core.design import Design
from pcaqs_airflow.core.strata import Grid
from pcaqs_airflow.gate.reference import Reference
from pcaqs_airflow.io.snapshot import Snapshot, SnapshotTable
from pcaqs_airflow.pipeline.job import StageAttempt
from pcaqs_airflow.sampling.profile import TableProfile
from pcaqs_airflow.storage import locate

SNAPSHOT = "pin.npz"
PROFILE = "survey.npz"
GRID = "grid.npz"
STRATA = "strata.npz"
REFERENCE = "reference.npz"
DESIGN = "design.npz"
CLASSES = "classes.json"


def load_snapshot(attempt: StageAttempt) -> Snapshot:
    return attempt.load("fit_pca", SNAPSHOT, Snapshot)


def load_source(attempt: StageAttempt) -> SnapshotTable:
    pin = load_snapshot(attempt)
    return SnapshotTable(pin, locate(pin.root, attempt.job.connections))


def load_profile(attempt: StageAttempt) -> TableProfile:
    return attempt.load("fit_pca", PROFILE, TableProfile)


def load_grid(attempt: StageAttempt) -> Grid:
    return attempt.load("compute_cutpoints", GRID, Grid)


def load_reference(attempt: StageAttempt) -> Reference:
    return attempt.load("assign_strata", REFERENCE, Reference)


def load_design(attempt: StageAttempt) -> Design:
    return attempt.load("sample", DESIGN, Design)
