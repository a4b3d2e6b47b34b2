"""What the stages before `publish` need from the destination."""

from __future__ import annotations

import uuid
from datetime import UTC, datetime

import pyarrow as pa

from pcaqs_airflow.io.sink import PublicationMarker
from pcaqs_airflow.pipeline.guards import check_fits_one_file
from pcaqs_airflow.pipeline.job import Job
from pcaqs_airflow.runs.staging import Staging


def check_destination(job: Job, schema: pa.Schema, rows: float = 0) -> None:
    """Raise if the destination cannot take a sample with this schema and about `rows` rows."""
    if job.settings.destination:
        job.sink.check(schema)
        if job.sink.single_file:
            check_fits_one_file(job, rows, len(schema))


def begin_staging(job: Job, schema: pa.Schema) -> Staging:
    """Prepare to stage a new sample in the form that the destination needs."""
    as_of = job.settings.as_of or datetime.now(UTC)
    # A query is private, so the first task may be the only one that can hash it.
    first = job.run.manifest("fit_pca")
    source = first.facts["source_id"] if first else None
    marker = PublicationMarker(uuid.uuid4().hex, job.run.name, as_of.isoformat(), source)
    single_file = not job.settings.destination or job.sink.single_file
    return Staging(job.run.store("sample"), schema, marker, single_file)
