"""From strata to the sample's rows, for rows and for entities; and the whole method at once."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pcaqs_airflow.config import Settings
from pcaqs_airflow.core.allocation import Counts
from pcaqs_airflow.core.design import Design
from pcaqs_airflow.core.strata import Grid
from pcaqs_airflow.engines import Engine
from pcaqs_airflow.io.hashing import hash_rows
from pcaqs_airflow.io.scratch import ScratchTable
from pcaqs_airflow.io.table import Chunk, Table, row_count, take_rows
from pcaqs_airflow.sampling import entities
from pcaqs_airflow.sampling.classes import asked_size
from pcaqs_airflow.sampling.cutpoints import choose_grid
from pcaqs_airflow.sampling.profile import TableProfile, profile_table
from pcaqs_airflow.sampling.quotas import set_quotas
from pcaqs_airflow.sampling.select import Emit, Result, Selection
from pcaqs_airflow.sampling.stratify import Strata, stratify_table
from pcaqs_airflow.storage.artifacts import ArtifactStore


@dataclass(frozen=True)
class Draw(Generic[Result]):
    """`parts` is lazy, and reads the source. `class_rows` is None with `group_by`."""

    design: Design
    parts: Iterator[Result]
    class_rows: Counts | None = None


def keep_rows(index: int, data: pa.Table) -> pa.Table:
    """The `Emit` that hands the rows to the caller."""
    return data


def draw(
    table: Table,
    profile: TableProfile,
    grid: Grid,
    strata: Strata,
    settings: Settings,
    engine: Engine,
    strata_store: ArtifactStore,
    scratch: ArtifactStore,
    emit: Emit[Result],
) -> Draw[Result]:
    if strata.entities:
        everyone = ScratchTable.pooling(strata_store, strata.entities)
        return _draw_entities(table, everyone, settings, engine, scratch, emit)
    quotas = set_quotas(profile, grid, strata, settings)
    selection = Selection[Result](profile, strata, quotas, settings, engine, strata_store, scratch)
    return Draw(quotas.design, selection.run(table, emit), quotas.classes)


def draw_surveyed(
    table: Table, profile: TableProfile, settings: Settings, engine: Engine, scratch: ArtifactStore
) -> Draw[pa.Table]:
    """Every step after the profile, with no gate and nothing kept."""
    grid = choose_grid(profile, settings)
    strata = stratify_table(table, profile, grid, settings, engine, scratch).strata
    return draw(table, profile, grid, strata, settings, engine, scratch, scratch, keep_rows)


def _draw_entities(
    table: Table,
    everyone: Table,
    settings: Settings,
    engine: Engine,
    scratch: ArtifactStore,
    emit: Emit[Result],
) -> Draw[Result]:
    total = row_count(everyone)
    size = asked_size(total, settings, "entities")
    as_rows = Settings(
        rows=size,
        key=(entities.HASH,),
        seed=settings.seed,
        selection=settings.selection,
        components=settings.components,
        bins=settings.bins,
        preset=settings.preset,
        smoothing=settings.smoothing,
    )
    store = ArtifactStore(scratch.folder / "entity-draw")
    hashes, rows = [], 0
    try:
        profile = profile_table(everyone, as_rows, engine)
        for part in draw_surveyed(everyone, profile, as_rows, engine, store).parts:
            hashes.append(part[entities.HASH].to_numpy().copy())
            rows += int(pc.sum(part[entities.ROWS], min_count=0).as_py())
    finally:
        store.folder.remove()
    chosen, group_by, seed = np.sort(np.concatenate(hashes)), settings.group_by, settings.seed

    def select(chunk: Chunk) -> Result:
        owners = hash_rows(chunk.data, group_by, seed)
        kept = np.flatnonzero(chosen.take(np.searchsorted(chosen, owners), mode="clip") == owners)
        return emit(chunk.index, take_rows(chunk.data, kept))

    design = Design(
        rows,
        settings.rate or size / total,
        entities=size,
        source_entities=total,
        largest_entities=entities.largest_sizes(everyone, engine),
    )
    return Draw(design, engine.map(select, table.shards(), "Sampling"))
