"""A whole draw, in the two steps that the stages take, for rows and for entities."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pcaqs_airflow.config import SamplingConfig
from pcaqs_airflow.core.design import Design
from pcaqs_airflow.core.randomness import Hashes
from pcaqs_airflow.core.strata import distinct_cells
from pcaqs_airflow.errors import SourceError
from pcaqs_airflow.io.scratch import ScratchFile, ScratchTable
from pcaqs_airflow.io.table import Table, row_count
from pcaqs_airflow.sampling.balanced import Survivors
from pcaqs_airflow.sampling.classes import allocate
from pcaqs_airflow.sampling.context import DrawContext
from pcaqs_airflow.sampling.cutpoints import settings_that_fit_ceil
from pcaqs_airflow.sampling.entities import Chosen, entity_context, entity_facts, rows_of_entities
from pcaqs_airflow.sampling.entity_table import tabulate_entities
from pcaqs_airflow.sampling.follow import Followed
from pcaqs_airflow.sampling.full_read import Observers
from pcaqs_airflow.sampling.pilot import PILOT, PilotRows, pilot_seen
from pcaqs_airflow.sampling.quotas import Quotas, set_quotas
from pcaqs_airflow.sampling.stratified import Strata
from pcaqs_airflow.sampling.units import draw_units, finish_units, start_units
from pcaqs_airflow.storage.artifacts import ArtifactStore


@dataclass(frozen=True)
class Candidates:
    """What the full read leaves for the next stage. Each way to draw sets one optional field.

    Attributes:
        design: What the sample will be.
        sample: The finished sample of an incremental run.
    """

    design: Design
    survivors: Survivors | None = None
    strata: Strata | None = None
    entities: Chosen | None = None
    sample: list[ScratchFile] | None = None


def start_draw(
    table: Table, context: DrawContext, observers: Observers, followed: Followed | None = None
) -> tuple[Candidates, dict[str, Any]]:
    """Make the full read. Also return what the observers saw, among which may be the PILOT."""
    config, profile = context.config, context.profile
    if config.entity_columns:
        return _start_entities(table, context, observers, followed)
    quotas = set_quotas(table, context, lambda _: allocate(profile.classes, config))
    started, observed = start_units(table, context, quotas, observers)
    size = int(quotas.groups.quotas.sum())
    design = new_design(config, int(started.groups.quotas.sum()), size / profile.rows, quotas.notes)
    if config.allocation == "ceil":
        design = replace(design, fitting_settings=settings_that_fit_ceil(size))
    if config.weighted and PILOT in observed:
        pilot = pilot_seen(observed)
        if isinstance(started, Strata) and config.allocation == "ceil":
            chances = _stratum_probabilities(started, pilot, context)
        else:
            chances = _probabilities(quotas, context, pilot.classes, pilot.positions)
        design = replace(design, pilot_probabilities=chances)
    (context.store.folder / f"{context.folder}/groups").remove()
    if isinstance(started, Strata):
        return Candidates(design, strata=started), observed
    return Candidates(design, survivors=started), observed


def finish_draw(
    table: Table, candidates: Candidates, stored: ArtifactStore, context: DrawContext
) -> ScratchTable:
    """The sample, with its working columns. `stored` holds the files of `candidates`."""
    if candidates.entities:
        return rows_of_entities(table, candidates.entities, context)
    if started := candidates.survivors or candidates.strata:
        return finish_units(table, started, stored, context)
    return ScratchTable(stored, candidates.sample or [], context.profile.chunk_rows)


def new_design(
    config: SamplingConfig, rows: int, rate: float, notes: tuple[str, ...] = ()
) -> Design:
    """The design of a sample of `rows` rows. `rate` serves if the options give none."""
    return Design(
        rows,
        config.rate or rate,
        weight_column=config.weights_name if config.weighted else None,
        notes=notes,
        split_column=config.split_column if config.splits else None,
        splits=dict(config.splits) if config.splits else None,
    )


def _start_entities(
    table: Table, context: DrawContext, observers: Observers, followed: Followed | None
) -> tuple[Candidates, dict[str, Any]]:
    config, quotas = context.config, None
    entities, observed = tabulate_entities(table, context, observers)
    if followed:
        chosen = followed.chosen
    else:
        inner = entity_context(entities, context)
        quotas = set_quotas(entities, inner, partial(allocate, config=config))
        chosen = Chosen.of(draw_units(entities, inner, quotas)[0], context.engine)
    in_pilot = pilot_seen(observed).entities if PILOT in observed else np.empty(0, np.uint64)
    facts, total = entity_facts(entities, chosen, in_pilot, context), row_count(entities)
    if not facts.chosen:
        raise SourceError(
            f"No row has a {', '.join(config.entity_columns)} that is in the followed sample. "
            "Check that follow_on names the columns that join the two tables."
        )
    design = replace(
        new_design(config, facts.chosen_rows, facts.chosen / total, quotas.notes if quotas else ()),
        entities=facts.chosen,
        source_entities=total,
        largest_entities=facts.largest,
    )
    if quotas and config.weighted:
        chances = _probabilities(quotas, context, facts.pilot_classes, facts.pilot_positions)
        design = replace(design, pilot_probabilities=chances)
    elif followed and followed.weighted:
        # Only the sampled entities' chances are known. This one gives the same variance on average.
        chances = np.full(len(in_pilot), chosen.weights.sum() / np.square(chosen.weights).sum())
        design = replace(design, weight_column=config.weights_name, pilot_probabilities=chances)
    (context.store.folder / context.folder).remove()
    return Candidates(design, entities=chosen), observed


def _probabilities(
    quotas: Quotas, context: DrawContext, classes: Hashes, positions: NDArray[np.int64]
) -> NDArray[np.float64]:
    by_class = quotas.allocation.probabilities[
        np.searchsorted(context.profile.classes.hashes, classes)
    ]
    return by_class * quotas.relative_at(positions)


def _stratum_probabilities(
    strata: Strata, pilot: PilotRows, context: DrawContext
) -> NDArray[np.float64]:
    profile, grid = context.profile, context.grid
    numbers = profile.encoding.guides_of(pilot.features).numbers
    cells, index = distinct_cells(grid.bins(profile.components.scores(numbers, len(grid.cuts))))
    return strata.probabilities_of(cells)[index]
