"""Stage 1: pin the source, read it once, and fit the PCA."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Any

import pyarrow as pa

from pcaqs_airflow.gate.metrics import metric_limits
from pcaqs_airflow.gate.suite_file import suite_entries
from pcaqs_airflow.sampling.profile import check_usable, log_roles
from pcaqs_airflow.sampling.survey import survey_table
from pcaqs_airflow.stages.artifacts import EXTRACT, PIN, REUSED_GRID, SURVEY
from pcaqs_airflow.stages.guards import (
    check_executors_see_workdir,
    check_fits_one_file,
    check_may_replace,
    check_source_is_spared,
)
from pcaqs_airflow.stages.job import Job
from pcaqs_airflow.stages.reuse import earlier_fit
from pcaqs_airflow.tables.sources import open_source
from pcaqs_airflow.tables.table import row_count

log = logging.getLogger(__name__)


def fit_pca(job: Job) -> dict[str, Any]:
    settings = job.settings
    metric_limits(settings)  # The gate's settings too are checked before anything is read.
    suite_entries(settings, job.connections)
    source = open_source(settings, job.connections)
    check_source_is_spared(job, source)
    if settings.destination:
        check_may_replace(job, job.sink.occupant())
    earlier = earlier_fit(job) if settings.reuse else None

    attempt = job.begin("fit_pca")
    check_executors_see_workdir(job)
    extract = attempt.shelf.folder / EXTRACT
    extract.remove()
    table = source.pin(extract, job.engine)
    if settings.destination:
        weights = [pa.field(settings.weight_column, pa.float64())] if settings.weighted else []
        job.sink.check(pa.schema([*table.schema, *weights]))
        if job.sink.single_file and not settings.class_rates:
            rows = row_count(table)
            size = min(settings.rows, rows) if settings.rows else (settings.rate or 0) * rows
            check_fits_one_file(job, size, len(table.schema))

    survey = survey_table(table, settings, job.engine)
    check_usable(survey.encoding, settings)
    log.info("Source: %s rows, %s columns", f"{survey.rows:,}", len(table.schema))
    log_roles(survey.encoding)

    files = [attempt.shelf.put(PIN, table.pin)]
    reused = earlier.components_for(survey.encoding) if earlier else None
    if earlier and reused:
        survey = replace(survey, components=reused)
        files.append(attempt.shelf.put(REUSED_GRID, earlier.grid))
    files.append(attempt.shelf.put(SURVEY, survey))
    facts = {
        "source_rows": survey.rows,
        "columns": len(table.schema),
        "guiding_columns": len(survey.encoding.guides().names),
        "source_version": table.pin.version,
        "reused": reused is not None,
    }
    return attempt.finish(facts, files)
