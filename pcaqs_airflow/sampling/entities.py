"""Sampling whole entities: choose among the table of entities, then take their rows."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pcaqs_airflow.core.allocation import Counts
from pcaqs_airflow.core.randomness import Hashes
from pcaqs_airflow.engines import Engine
from pcaqs_airflow.io.hashing import hash_rows, look_up
from pcaqs_airflow.io.scratch import ScratchFile, ScratchTable, write_scratch
from pcaqs_airflow.io.table import Chunk, Table, row_count
from pcaqs_airflow.sampling.classes import class_hashes, expected_size
from pcaqs_airflow.sampling.context import DrawContext
from pcaqs_airflow.sampling.cutpoints import choose_grid
from pcaqs_airflow.sampling.entity_table import ROWS
from pcaqs_airflow.sampling.profile import profile_table
from pcaqs_airflow.sampling.splits import fixed_splits
from pcaqs_airflow.sampling.working_columns import ENTITY, SPLIT, WEIGHT, keep_rows, with_columns

_LARGEST_ENTITIES = 1024


@dataclass(frozen=True)
class Chosen:
    """The sorted hashes of the sampled entities, and the weight of each."""

    hashes: Hashes
    weights: NDArray[np.float64]

    @classmethod
    def of(cls, drawn: ScratchTable, engine: Engine) -> Chosen:
        """From the rows that were drawn from a table of entities."""
        parts = engine.map(lambda chunk: chunk.data, drawn.shards([ENTITY, WEIGHT]), "Listing")
        nobody = pa.table({ENTITY: np.empty(0, np.uint64), WEIGHT: np.empty(0)})
        data = pa.concat_tables([nobody, *parts]).sort_by(ENTITY)
        return cls(data[ENTITY].to_numpy(), data[WEIGHT].to_numpy())


@dataclass(frozen=True)
class EntityFacts:
    """What the gate must know of the entities.

    Attributes:
        chosen, chosen_rows: How many of the chosen entities the table has, and their rows.
        largest: The rows of each of the largest entities, which a pilot may miss.
        pilot_positions, pilot_classes: For each row of the pilot, its entity's place and class.
    """

    chosen: int
    chosen_rows: int
    largest: Counts
    pilot_positions: Counts
    pilot_classes: Hashes


def entity_context(entities: ScratchTable, context: DrawContext) -> DrawContext:
    """The context in which the table of entities is sampled. Its classes count entities."""
    config = replace(context.config, group_by=(), key=(ENTITY,), guide_by=())
    unclassed = replace(
        config, stratify_by=(), min_per_class=None, class_rates=None, rate=1, rows=None
    )
    classes, engine = context.profile.classes, context.engine
    counts = np.array([row_count(entities)])
    if classes.columns:
        counts = np.asarray(
            sum(engine.map(lambda c: classes.tally(c.data), entities.shards(), "Counting"))
        )
    profile = replace(
        profile_table(entities, unclassed, engine), classes=classes.with_counts(counts)
    )
    size = expected_size(profile.classes, context.config)
    inner = replace(context.within("entity-draw"), profile=profile, config=config)
    return replace(inner, grid=choose_grid(profile, config, size))


def entity_facts(
    entities: Table, chosen: Chosen, pilot: Hashes, context: DrawContext
) -> EntityFacts:
    """`pilot` has the entity of each of the pilot's rows."""
    stratify_by, wanted = context.config.stratify_by, np.unique(pilot)

    def measure(chunk: Chunk) -> tuple[NDArray, NDArray, tuple[NDArray, ...]]:
        hashes, sizes = chunk.data[ENTITY].to_numpy(), chunk.data[ROWS].to_numpy()
        rows = np.flatnonzero(look_up(wanted, hashes)[1])
        classes = class_hashes(chunk.data, stratify_by, len(hashes))
        found = hashes[rows], chunk.start + rows, classes[rows]
        return sizes[look_up(chosen.hashes, hashes)[1]], np.sort(sizes)[-_LARGEST_ENTITIES:], found

    count = rows = 0
    largest, parts = np.empty(0), []
    for sizes, some_largest, found in context.engine.map(measure, entities.shards(), "Sizing"):
        count, rows = count + len(sizes), rows + int(sizes.sum())
        largest = np.sort(np.r_[largest, some_largest])[-_LARGEST_ENTITIES:]
        parts.append(found)
    hashes, positions, classes = map(np.concatenate, zip(*parts, strict=True))
    places = np.searchsorted(
        hashes, pilot
    )  # The table of entities is in the order of their hashes.
    return EntityFacts(count, rows, largest.astype(np.int64), positions[places], classes[places])


def rows_of_entities(table: Table, chosen: Chosen, context: DrawContext) -> ScratchTable:
    """Read the table, and keep the rows of the chosen entities."""
    config, store, folder = context.config, context.store, context.folder

    def take(chunk: Chunk) -> ScratchFile:
        places, found = look_up(chosen.hashes, hash_rows(chunk.data, config.entity_columns, 0))
        rows = np.flatnonzero(found)
        data = with_columns(keep_rows(chunk, rows), {WEIGHT: chosen.weights[places[rows]]})
        if config.splits:
            data = with_columns(data, {SPLIT: fixed_splits(replace(chunk, data=data), config)})
        return write_scratch(store, f"{folder}/{chunk.index:06}", data)

    return context.table(context.engine.map(take, table.shards(), "Sampling"))
