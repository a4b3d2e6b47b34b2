"""The files that stages hand on, and how a later stage opens them."""

from __future__ import annotations

import pyarrow as pa

from pcaqs_airflow.artifacts import Manifest, RunFolder
from pcaqs_airflow.core.design import Design
from pcaqs_airflow.core.strata import Grid
from pcaqs_airflow.gate.reference import Reference
from pcaqs_airflow.sampling.survey import Survey
from pcaqs_airflow.stages.job import StageAttempt
from pcaqs_airflow.storage import locate
from pcaqs_airflow.tables.parquet import ParquetTable, Pin
from pcaqs_airflow.tables.sinks import StagedSample, Stamp

PIN = "pin.npz"
SURVEY = "survey.npz"
REUSED_GRID = "reused-grid.npz"
EXTRACT = "extract"
GRID = "grid.npz"
STRATA = "strata.npz"
REFERENCE = "reference.npz"
DESIGN = "design.npz"
CLASSES = "classes.json"
SCHEMA = "schema.arrows"
PARTS = "parts"

# Every name that any stage writes in its folder. Pruning deletes nothing else.
WRITTEN = (
    r"(pin|survey|reused-grid|grid|strata|reference|design|profile)\.npz|schema\.arrows"
    r"|report\.html|(manifest|classes|report|suite|result)\.json"
    r"|(extract|strata|keys|entities|entity-draw|survivors|parts)/.+\.(parquet|npz|bin|arrows)"
)


def load_pin(attempt: StageAttempt) -> Pin:
    return attempt.load("fit_pca", PIN, Pin)


def load_source(attempt: StageAttempt) -> ParquetTable:
    pin = load_pin(attempt)
    return ParquetTable(pin, locate(pin.root, attempt.job.connections))


def load_survey(attempt: StageAttempt) -> Survey:
    return attempt.load("fit_pca", SURVEY, Survey)


def load_grid(attempt: StageAttempt) -> Grid:
    return attempt.load("compute_cutpoints", GRID, Grid)


def load_reference(attempt: StageAttempt) -> Reference:
    return attempt.load("assign_strata", REFERENCE, Reference)


def load_design(attempt: StageAttempt) -> Design:
    return attempt.load("sample", DESIGN, Design)


def load_staged(run: RunFolder, sample: Manifest) -> StagedSample:
    """The staged sample that the `sample` manifest lists. Its checksums are not yet verified."""
    shelf = run.shelf(sample.stage)
    schema = pa.ipc.read_schema(pa.py_buffer(shelf.get_bytes(sample.file(SCHEMA))))
    parts = [stored for stored in sample.files if stored.name.startswith(f"{PARTS}/")]
    stamp = Stamp(sample.facts["sample_id"], run.name, sample.facts["as_of"])
    return StagedSample(shelf, parts, schema, sample.facts["rows"], stamp)
