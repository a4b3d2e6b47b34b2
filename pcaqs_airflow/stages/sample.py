"""Stage 4: select the rows, and stage them in the run's folder."""

from __future__ import annotations

import json
import logging
import uuid
from datetime import UTC, datetime
from functools import partial
from typing import Any

import pyarrow as pa

from pcaqs_airflow.artifacts import Shelf, Stored
from pcaqs_airflow.core.allocation import Counts
from pcaqs_airflow.sampling.classes import Classes
from pcaqs_airflow.sampling.draw import draw, keep_rows
from pcaqs_airflow.sampling.profile import check_usable
from pcaqs_airflow.sampling.stratify import Strata
from pcaqs_airflow.stages import artifacts
from pcaqs_airflow.stages.guards import check_fits_one_file
from pcaqs_airflow.stages.job import Job
from pcaqs_airflow.stages.staging import write_part
from pcaqs_airflow.tables.sinks import Stamp

log = logging.getLogger(__name__)


def sample(job: Job) -> dict[str, Any]:
    attempt = job.begin("sample")
    settings, shelf = job.settings, attempt.shelf
    job.run.drop_manifest("validate")
    (shelf.folder / artifacts.PARTS).remove()

    table, survey = artifacts.load_source(attempt), artifacts.load_survey(attempt)
    check_usable(survey.encoding, settings)
    schema = table.schema
    if settings.weighted:
        schema = schema.append(pa.field(settings.weight_column, pa.float64()))
    stamp = Stamp(uuid.uuid4().hex, job.run.name, (settings.as_of or datetime.now(UTC)).isoformat())
    strata = attempt.load("assign_strata", artifacts.STRATA, Strata)
    one_file = not settings.destination or job.sink.single_file

    emit = keep_rows if one_file else partial(_write_own_part, shelf, schema, stamp)
    shelves = job.run.shelf("assign_strata"), shelf
    grid = artifacts.load_grid(attempt)
    drawn = draw(table, survey, grid, strata, settings, job.engine, *shelves, emit)
    if one_file:
        check_fits_one_file(job, drawn.design.rows, len(schema))
        files = [write_part(shelf, f"{artifacts.PARTS}/sample.parquet", schema, stamp, drawn.parts)]
    else:
        files = [part for part in drawn.parts if part]

    files.append(shelf.put_bytes(artifacts.SCHEMA, schema.serialize().to_pybytes()))
    files.append(shelf.put(artifacts.DESIGN, drawn.design))
    if survey.classes and drawn.class_rows is not None:
        files.append(_write_classes(shelf, survey.classes, drawn.class_rows))
    log.info("Staged %s of %s rows", f"{drawn.design.rows:,}", f"{survey.rows:,}")
    for note in drawn.design.notes:
        log.warning("%s See %s", note, shelf.folder / artifacts.CLASSES)
    facts = {"rows": drawn.design.rows, "sample_id": stamp.sample_id, "as_of": stamp.as_of}
    return attempt.finish(facts, files)


def _write_own_part(
    shelf: Shelf, schema: pa.Schema, stamp: Stamp, index: int, data: pa.Table
) -> Stored | None:
    name = f"{artifacts.PARTS}/{index:06}.parquet"
    return write_part(shelf, name, schema, stamp, [data]) if len(data) else None


def _write_classes(shelf: Shelf, classes: Classes, kept: Counts) -> Stored:
    listed = [
        {"class": label, "source_rows": rows, "sampled_rows": sampled}
        for label, rows, sampled in sorted(
            zip(classes.labels, classes.counts.tolist(), kept.tolist(), strict=True)
        )
    ]
    return shelf.put_bytes(artifacts.CLASSES, json.dumps(listed, indent=1).encode())
