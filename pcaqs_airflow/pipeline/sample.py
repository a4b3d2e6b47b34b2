"""Stage 4: finish the selection, and stage the rows in the run's folder."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from pcaqs_airflow.core.allocation import Counts
from pcaqs_airflow.io.scratch import ScratchTable
from pcaqs_airflow.io.table import Chunk, Table
from pcaqs_airflow.pipeline import artifacts
from pcaqs_airflow.pipeline.destination import begin_staging
from pcaqs_airflow.pipeline.guards import check_fits_one_file
from pcaqs_airflow.pipeline.job import Job, StageAttempt
from pcaqs_airflow.sampling.checks import sample_schema
from pcaqs_airflow.sampling.classes import Classes
from pcaqs_airflow.sampling.context import SURVIVORS, DrawContext
from pcaqs_airflow.sampling.draw import Candidates, finish_draw, start_draw
from pcaqs_airflow.sampling.output import Publishable, notes_on_empty_classes
from pcaqs_airflow.sampling.profile import TableProfile
from pcaqs_airflow.storage.artifacts import ArtifactRef, ArtifactStore

log = logging.getLogger(__name__)


def sample(job: Job) -> dict[str, Any]:
    """The default selection finishes on the survivors, and does not read the source."""
    attempt = job.begin("sample")
    settings, store = job.settings, attempt.store
    job.run.drop_manifest("validate")
    table = artifacts.load_source(attempt)
    candidates = attempt.load("assign_strata", artifacts.CANDIDATES, Candidates)
    design = candidates.design
    if design.weight_column or settings.weighted:
        design = replace(design, weight_column=settings.weights_name)
    schema = sample_schema(table.schema, settings, bool(design.weight_column))

    context = _context(attempt)
    classes, staging = context.profile.classes, begin_staging(job, schema)
    if staging.single_file:
        check_fits_one_file(job, design.rows, len(schema))
    emit, sampled = staging.emit, np.zeros(len(classes.hashes), np.int64)
    try:
        drawn = _finish(attempt, table, candidates, context)
        publishable = Publishable.of(
            drawn, schema, settings, bool(design.weight_column), job.engine
        )

        def stage(chunk: Chunk) -> tuple[Any, Counts]:
            return emit(chunk.index, publishable(chunk.data)), classes.tally(chunk.data)

        def parts() -> Iterator[Any]:
            for part, tally in job.engine.map(stage, drawn.shards(), "Staging"):
                sampled[:] += tally
                yield part

        facts, files = staging.finish(parts(), design.rows)
    finally:
        (store.folder / SURVIVORS).remove()

    log.info("Staged %s of %s rows", f"{design.rows:,}", f"{context.profile.rows:,}")
    if classes.columns:
        files.append(_write_classes(store, classes, sampled))
        design = replace(design, notes=design.notes + notes_on_empty_classes(classes, sampled))
    for note in design.notes:
        log.warning(note)
    if counts := design.refresh:
        log.info("Rows kept: %d, added: %d, dropped: %d", counts.kept, counts.added, counts.dropped)
        facts |= {
            "rows_kept": counts.kept,
            "rows_added": counts.added,
            "rows_dropped": counts.dropped,
        }
    return attempt.finish(facts, [*files, store.put(artifacts.DESIGN, design)])


def _context(attempt: StageAttempt) -> DrawContext:
    """With the profile that the full read fitted, if the first one saw only a few chunks."""
    if artifacts.PROFILE in (file.name for file in attempt.earlier["assign_strata"].files):
        profile = attempt.load("assign_strata", artifacts.PROFILE, TableProfile)
        return artifacts.draw_context(attempt, profile)
    return artifacts.draw_context(
        attempt, artifacts.load_profile(attempt), artifacts.load_grid(attempt)
    )


def _finish(
    attempt: StageAttempt, table: Table, candidates: Candidates, context: DrawContext
) -> ScratchTable:
    stored = attempt.job.run.store("assign_strata")
    if (candidates.survivors or candidates.strata) and not (stored.folder / SURVIVORS).files():
        log.info("The survivors were removed when the run ended, so the source is read again")
        first = artifacts.draw_context(
            attempt, artifacts.load_profile(attempt), artifacts.load_grid(attempt)
        )
        candidates, stored = start_draw(table, first, {})[0], attempt.store
    return finish_draw(table, candidates, stored, context)


def _write_classes(store: ArtifactStore, classes: Classes, kept: Counts) -> ArtifactRef:
    listed = [
        {"class": label, "source_rows": rows, "sampled_rows": sampled}
        for label, rows, sampled in sorted(
            zip(classes.labels, classes.counts.tolist(), kept.tolist(), strict=True)
        )
    ]
    return store.put_bytes(artifacts.CLASSES, json.dumps(listed, indent=1).encode())
