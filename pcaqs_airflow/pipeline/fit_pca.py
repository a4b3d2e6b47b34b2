"""Stage 1: pin the source, read it once, and fit the PCA."""

from __future__ import annotations

import logging
from typing import Any

import pyarrow as pa

from pcaqs_airflow.gate.gx.suite_file import suite_entries
from pcaqs_airflow.gate.metrics import metric_limits
from pcaqs_airflow.io.registry import open_source
from pcaqs_airflow.io.table import row_count
from pcaqs_airflow.pipeline.artifacts import PROFILE, SNAPSHOT
from pcaqs_airflow.pipeline.guards import (
    check_executors_see_workdir,
    check_fits_one_file,
    check_may_replace,
    check_source_is_spared,
)
from pcaqs_airflow.pipeline.job import Job
from pcaqs_airflow.runs.files import EXTRACT
from pcaqs_airflow.sampling.profile import profile_table
from pcaqs_airflow.sampling.roles import check_usable, log_roles

log = logging.getLogger(__name__)


def fit_pca(job: Job) -> dict[str, Any]:
    settings = job.settings
    metric_limits(settings)  # The gate's settings too are checked before anything is read.
    suite_entries(settings, job.connections)
    source = open_source(settings, job.connections)
    check_source_is_spared(job, source)
    if settings.destination:
        check_may_replace(job, job.sink.existing_output())

    attempt = job.begin("fit_pca")
    check_executors_see_workdir(job)
    extract = attempt.store.folder / EXTRACT
    extract.remove()
    table = source.snapshot(extract, job.engine)
    if settings.destination:
        weights = [pa.field(settings.weight_column, pa.float64())] if settings.weighted else []
        job.sink.check(pa.schema([*table.schema, *weights]))
        if job.sink.single_file and not settings.class_rates:
            rows = row_count(table)
            size = min(settings.rows, rows) if settings.rows else (settings.rate or 0) * rows
            check_fits_one_file(job, size, len(table.schema))

    profile = profile_table(table, settings, job.engine)
    check_usable(profile.encoding, settings)
    log.info("Source: %s rows, %s columns", f"{profile.rows:,}", len(table.schema))
    log_roles(profile.encoding)

    files = [attempt.store.put(SNAPSHOT, table.snapshot)]
    files.append(attempt.store.put(PROFILE, profile))
    facts = {
        "source_rows": profile.rows,
        "columns": len(table.schema),
        "guiding_columns": len(profile.encoding.guides().names),
        "source_version": table.snapshot.version,
    }
    return attempt.finish(facts, files)
