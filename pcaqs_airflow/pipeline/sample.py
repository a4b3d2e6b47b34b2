"""Stage 4: select the rows, and stage them in the run's folder."""

from __future__ import annotations

import json
import logging
import uuid
from datetime import UTC, datetime
from functools import partial
from typing import Any

import pyarrow as pa

from pcaqs_airflow.core.allocation import Counts
from pcaqs_airflow.io.sink import PublicationMarker
from pcaqs_airflow.pipeline import artifacts
from pcaqs_airflow.pipeline.guards import check_fits_one_file
from pcaqs_airflow.pipeline.job import Job
from pcaqs_airflow.runs.files import PARTS, SCHEMA
from pcaqs_airflow.runs.staging import write_part
from pcaqs_airflow.sampling.classes import Classes
from pcaqs_airflow.sampling.draw import draw, keep_rows
from pcaqs_airflow.sampling.roles import check_usable
from pcaqs_airflow.sampling.stratify import Strata
from pcaqs_airflow.storage.artifacts import ArtifactRef, ArtifactStore

log = logging.getLogger(__name__)


def sample(job: Job) -> dict[str, Any]:
    attempt = job.begin("sample")
    settings, store = job.settings, attempt.store
    job.run.drop_manifest("validate")
    (store.folder / PARTS).remove()

    table, profile = artifacts.load_source(attempt), artifacts.load_profile(attempt)
    check_usable(profile.encoding, settings)
    schema = table.schema
    if settings.weighted:
        schema = schema.append(pa.field(settings.weight_column, pa.float64()))
    marker = PublicationMarker(
        uuid.uuid4().hex, job.run.name, (settings.as_of or datetime.now(UTC)).isoformat()
    )
    strata = attempt.load("assign_strata", artifacts.STRATA, Strata)
    one_file = not settings.destination or job.sink.single_file

    emit = keep_rows if one_file else partial(_write_own_part, store, schema, marker)
    stores = job.run.store("assign_strata"), store
    grid = artifacts.load_grid(attempt)
    drawn = draw(table, profile, grid, strata, settings, job.engine, *stores, emit)
    if one_file:
        check_fits_one_file(job, drawn.design.rows, len(schema))
        files = [write_part(store, f"{PARTS}/sample.parquet", schema, marker, drawn.parts)]
    else:
        files = [part for part in drawn.parts if part]

    files.append(store.put_bytes(SCHEMA, schema.serialize().to_pybytes()))
    files.append(store.put(artifacts.DESIGN, drawn.design))
    if profile.classes and drawn.class_rows is not None:
        files.append(_write_classes(store, profile.classes, drawn.class_rows))
    log.info("Staged %s of %s rows", f"{drawn.design.rows:,}", f"{profile.rows:,}")
    for note in drawn.design.notes:
        log.warning("%s See %s", note, store.folder / artifacts.CLASSES)
    facts = {"rows": drawn.design.rows, "sample_id": marker.sample_id, "as_of": marker.as_of}
    return attempt.finish(facts, files)


def _write_own_part(
    store: ArtifactStore, schema: pa.Schema, marker: PublicationMarker, index: int, data: pa.Table
) -> ArtifactRef | None:
    name = f"{PARTS}/{index:06}.parquet"
    return write_part(store, name, schema, marker, [data]) if len(data) else None


def _write_classes(store: ArtifactStore, classes: Classes, kept: Counts) -> ArtifactRef:
    listed = [
        {"class": label, "source_rows": rows, "sampled_rows": sampled}
        for label, rows, sampled in sorted(
            zip(classes.labels, classes.counts.tolist(), kept.tolist(), strict=True)
        )
    ]
    return store.put_bytes(artifacts.CLASSES, json.dumps(listed, indent=1).encode())
