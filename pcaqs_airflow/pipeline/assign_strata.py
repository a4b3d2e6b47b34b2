"""Stage 3: write each row's stratum, and summarise the whole source for the gate."""

from __future__ import annotations

from functools import partial
from typing import Any

from pcaqs_airflow.gate.reference import Reference, fit_bins, summarise
from pcaqs_airflow.pipeline.artifacts import REFERENCE, STRATA, load_grid, load_profile, load_source
from pcaqs_airflow.pipeline.job import Job
from pcaqs_airflow.sampling.stratify import stratify_table


def assign_strata(job: Job) -> dict[str, Any]:
    attempt = job.begin("assign_strata")
    table, profile, grid = load_source(attempt), load_profile(attempt), load_grid(attempt)
    bins = fit_bins(profile.encoding, profile.pilot, job.settings.seed)
    observe = partial(summarise, bins=bins)
    result = stratify_table(table, profile, grid, job.settings, job.engine, attempt.store, observe)
    schema = table.snapshot.serialized_schema
    reference = Reference(
        schema, profile.rows, profile.encoding, result.pilot, bins, result.observed
    )
    files = [attempt.store.put(STRATA, result.strata), attempt.store.put(REFERENCE, reference)]
    return attempt.finish({"strata": len(result.strata.cells)}, files)
