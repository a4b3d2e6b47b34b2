"""Stage 3: write each row's stratum, and summarise the whole source for the gate."""

from __future__ import annotations

from functools import partial
from typing import Any

from pcaqs_airflow.gate.reference import Reference, fit_probes, summarise
from pcaqs_airflow.sampling.stratify import stratify_table
from pcaqs_airflow.stages.artifacts import REFERENCE, STRATA, load_grid, load_source, load_survey
from pcaqs_airflow.stages.job import Job


def assign_strata(job: Job) -> dict[str, Any]:
    attempt = job.begin("assign_strata")
    table, survey, grid = load_source(attempt), load_survey(attempt), load_grid(attempt)
    probes = fit_probes(survey.encoding, survey.pilot, job.settings.seed)
    observe = partial(summarise, probes=probes)
    result = stratify_table(table, survey, grid, job.settings, job.engine, attempt.shelf, observe)
    schema = table.pin.serialized_schema
    reference = Reference(
        schema, survey.rows, survey.encoding, result.pilot, probes, result.observed
    )
    files = [attempt.shelf.put(STRATA, result.strata), attempt.shelf.put(REFERENCE, reference)]
    return attempt.finish({"strata": len(result.strata.cells)}, files)
