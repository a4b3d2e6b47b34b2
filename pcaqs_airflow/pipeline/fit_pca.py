"""Stage 1: take a snapshot of the source, and fit the PCA to a pilot."""

from __future__ import annotations

import logging
from typing import Any

import pyarrow as pa

from pcaqs_airflow.config import SourceConfig
from pcaqs_airflow.errors import SourceError
from pcaqs_airflow.gate.gx.suite_file import suite_entries
from pcaqs_airflow.gate.metrics import metric_limits
from pcaqs_airflow.io.registry import open_source
from pcaqs_airflow.io.table import naming_rows, row_count
from pcaqs_airflow.pipeline import incremental
from pcaqs_airflow.pipeline.artifacts import FOLLOWED, PROFILE, SNAPSHOT
from pcaqs_airflow.pipeline.destination import check_destination
from pcaqs_airflow.pipeline.guards import (
    check_executors_see_workdir,
    check_may_replace,
    check_source_is_spared,
    source_id,
)
from pcaqs_airflow.pipeline.job import Job
from pcaqs_airflow.runs.folder import EXTRACT
from pcaqs_airflow.sampling.checks import check_schema, sample_schema
from pcaqs_airflow.sampling.classes import expected_size
from pcaqs_airflow.sampling.follow import Followed, read_followed
from pcaqs_airflow.sampling.profile import profile_table
from pcaqs_airflow.sampling.roles import check_roles, log_roles

log = logging.getLogger(__name__)


def fit_pca(job: Job) -> dict[str, Any]:
    """Check all that can be checked early, fix the rows to read, and fit the profile."""
    settings = job.settings
    metric_limits(settings)  # The gate's settings too are checked before anything is read.
    suite_entries(settings, job.connections)
    source = open_source(settings, job.connections)
    check_source_is_spared(job, source)
    if settings.destination:
        check_may_replace(job, job.sink.existing_output())
    base = incremental.find_base(job)

    attempt = job.begin("fit_pca")
    check_executors_see_workdir(job)
    extract = attempt.store.folder / EXTRACT
    extract.remove()
    table = base.snapshot(source, extract, job) if base else source.snapshot(extract, job.engine)
    if settings.where and not row_count(table):
        raise SourceError(
            "No row of the source matches where, so there is nothing to sample. "
            "Check that it was loaded."
        )
    check_schema(table.schema, settings)
    followed = _followed(job, table.schema) if settings.follow else None
    schema = sample_schema(
        table.schema, settings, followed.weighted if followed else settings.weighted
    )
    check_destination(job, schema)

    profile = base.profile(table, job) if base else None
    with naming_rows(table.describe_row):
        profile = profile or profile_table(
            table, settings, job.engine, spread=settings.allows_spread_pilot
        )
    check_roles(profile.encoding, settings)
    if settings.rate or settings.rows or settings.class_rates:  # A later task may give the size.
        check_destination(job, schema, expected_size(profile.classes, settings))
    log.info("Source: %s rows, %s columns", f"{profile.rows:,}", len(table.schema))
    log_roles(profile.encoding)

    files = [attempt.store.put(SNAPSHOT, table.snapshot), attempt.store.put(PROFILE, profile)]
    files += [attempt.store.put(FOLLOWED, followed)] if followed else []
    facts = {
        "source_rows": profile.rows,
        "columns": len(table.schema),
        "guiding_columns": len(profile.encoding.guides().names),
        "source_id": source_id(job),
        "source_version": table.snapshot.version,
        **(base.facts if base else {}),
    }
    return attempt.finish(facts, files)


def _followed(job: Job, schema: pa.Schema) -> Followed:
    sample = open_source(SourceConfig(source=job.settings.follow), job.connections)
    extract = job.run.store("fit_pca").folder / EXTRACT / "followed"
    try:
        return read_followed(sample.snapshot(extract, job.engine), schema, job.settings, job.engine)
    finally:
        extract.remove()
