"""Stage 3: the full read, which puts rows in strata, thins them, and summarises the source."""

from __future__ import annotations

import logging
from dataclasses import replace
from functools import partial, reduce
from operator import add
from typing import Any

import pyarrow as pa

from pcaqs_airflow.config import SamplingConfig
from pcaqs_airflow.core.features import Features
from pcaqs_airflow.gate.reference import Bins, Reference, resolves
from pcaqs_airflow.io.snapshot import SnapshotTable
from pcaqs_airflow.io.table import Chunk, naming_rows, row_count
from pcaqs_airflow.pipeline import artifacts, incremental
from pcaqs_airflow.pipeline.job import Job, StageAttempt
from pcaqs_airflow.pipeline.pushdown.first_phase import FirstPhase
from pcaqs_airflow.pipeline.reference import (
    bins_for,
    gate_observers,
    observed_reference,
    reference_of,
)
from pcaqs_airflow.pipeline.source_checks import store_source_record, watch_source
from pcaqs_airflow.sampling.context import SURVIVORS, DrawContext
from pcaqs_airflow.sampling.draw import Candidates, start_draw
from pcaqs_airflow.sampling.incremental.changes import Published, pieces_to_read
from pcaqs_airflow.sampling.incremental.identity import IDENTITIES
from pcaqs_airflow.sampling.incremental.refresh import refresh
from pcaqs_airflow.sampling.incremental.units import SAMPLED
from pcaqs_airflow.sampling.pilot import fitting_rows
from pcaqs_airflow.sampling.roles import with_found_values
from pcaqs_airflow.storage.artifacts import ArtifactRef

log = logging.getLogger(__name__)

_FITTING_ROWS, _SOURCE_CHECKS = "fitting rows", "source checks"


def assign_strata(job: Job) -> dict[str, Any]:
    """Read the source, or in an incremental run its changed pieces."""
    attempt = job.begin("assign_strata")
    for folder in (SURVIVORS, SAMPLED, IDENTITIES):
        (attempt.store.folder / folder).remove()
    table, grid = artifacts.load_source(attempt), artifacts.load_grid(attempt)
    context = artifacts.draw_context(attempt, artifacts.load_profile(attempt), grid)
    read = _read_changes if job.settings.incremental else _read_whole
    if phase := artifacts.load_first_phase(attempt):
        read = partial(_read_candidates, phase)
    candidates, reference, facts, files = read(attempt, table, context)
    files.append(attempt.store.put(artifacts.CANDIDATES, candidates))
    files.append(attempt.store.put(artifacts.REFERENCE, reference))
    strata = (
        len(candidates.strata.cells) if candidates.strata else reduce(int.__mul__, grid.shape, 1)
    )
    return attempt.finish({"strata": min(strata, reference.rows), "full_reads": 1, **facts}, files)


_Read = tuple[Candidates, Reference, dict[str, Any], list[ArtifactRef]]


def _read_whole(attempt: StageAttempt, table: SnapshotTable, context: DrawContext) -> _Read:
    profile, config, store = context.profile, context.config, attempt.store
    bins = bins_for(profile, config)
    observers = dict(gate_observers(profile, bins, config))
    watch = watch_source(attempt.job, table.schema, profile.encoding, profile.pilot, table.pieces)
    observers[_SOURCE_CHECKS] = watch
    if profile.spread:
        observers[_FITTING_ROWS] = partial(_fitting_rows, config, profile.pilot_rate)
    with naming_rows(table.describe_row):
        candidates, observed = start_draw(
            table.with_dictionaries(), context, observers, artifacts.load_followed(attempt)
        )
    reference = observed_reference(table, profile, bins, config, observed)
    files = [store_source_record(attempt, watch, observed[_SOURCE_CHECKS])]
    if not profile.spread:
        return candidates, reference, {}, files

    refitted = profile.refitted(table.schema, observed[_FITTING_ROWS], config)
    better = store.put(artifacts.PROFILE, refitted)
    if resolves(bins, reference.summary):
        encoding = with_found_values(profile.encoding, refitted.encoding)
        return candidates, replace(reference, encoding=encoding), {}, [*files, better]
    log.info("The first pilot missed much of this sorted table, so the table is read once more")
    (store.folder / SURVIVORS).remove()
    context = artifacts.draw_context(attempt, refitted)
    candidates, reference, _, files = _read_whole(attempt, table, context)
    return (
        candidates,
        reference,
        {"full_reads": 2},
        [*files, better, store.put(artifacts.GRID, context.grid)],
    )


def _read_changes(attempt: StageAttempt, table: SnapshotTable, context: DrawContext) -> _Read:
    profile, config = context.profile, context.config
    published = incremental.load_published(attempt, table)
    intact = published.intact if published else []
    bins = _bins(published, context)
    read = pieces_to_read(table, intact)
    log.info("Reading %s of the %s rows", f"{row_count(read):,}", f"{profile.rows:,}")
    read_ids = {piece.id for piece in read.pieces}
    unread = [piece for piece in table.pieces if piece.id not in read_ids]
    watch = watch_source(
        attempt.job, table.schema, profile.encoding, profile.pilot, read.pieces, unread
    )
    with naming_rows(read.describe_row):
        state, design, observed = refresh(table, published, bins, context, {_SOURCE_CHECKS: watch})
    summary = reduce(add, (batch.summary for batch in state.batches))
    reference = reference_of(table, profile, state.pilot.rows.for_gate(config), bins, summary)
    files = [attempt.store.put(artifacts.STATE, state)]
    files.append(store_source_record(attempt, watch, observed.get(_SOURCE_CHECKS)))
    return (
        Candidates(design, sample=state.sampled),
        reference,
        {"rows_read": row_count(read)},
        files,
    )


def _read_candidates(
    phase: FirstPhase, attempt: StageAttempt, table: SnapshotTable, context: DrawContext
) -> _Read:
    """With pushdown the source is summarised already. Its checks must not watch the candidates."""
    files = []
    if context.config.incremental:
        published = incremental.load_published(attempt, table)
        bins = _bins(published, context)
        state, design, _ = refresh(table, published, bins, context, {})
        drawn, files = (
            Candidates(design, sample=state.sampled),
            [attempt.store.put(artifacts.STATE, state)],
        )
    else:
        drawn = start_draw(table, context, {}, artifacts.load_followed(attempt))[0]
    design = phase.design(drawn.design, attempt.job.settings)
    return replace(drawn, design=design), phase.reference, {}, files


def _bins(published: Published | None, context: DrawContext) -> Bins:
    """Summaries can be merged only on the same bins."""
    if published and published.intact:
        return published.state.bins
    return bins_for(context.profile, context.config)


def _fitting_rows(config: SamplingConfig, rate: float, chunk: Chunk, _: Features) -> list[pa.Table]:
    return [fitting_rows(chunk, config, rate)]
