"""Refresh a sample of entities."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from pcaqs_airflow.io.scratch import ScratchFile
from pcaqs_airflow.io.table import row_count
from pcaqs_airflow.sampling.entities import Chosen, entity_context, entity_facts, rows_of_entities
from pcaqs_airflow.sampling.entity_table import tabulate_entities
from pcaqs_airflow.sampling.full_read import Observers
from pcaqs_airflow.sampling.incremental.changes import Changes, Drawn
from pcaqs_airflow.sampling.incremental.identity import (
    Identity,
    find_new_rows,
)
from pcaqs_airflow.sampling.incremental.rates import ClassRates
from pcaqs_airflow.sampling.incremental.state import (
    EntityState,
)
from pcaqs_airflow.sampling.incremental.units import (
    draw_new,
    label,
    restore_size,
)
from pcaqs_airflow.sampling.pilot import pilot_seen
from pcaqs_airflow.sampling.working_columns import CLASS, ENTITY


def refresh_entities(changes: Changes, carried: list[ScratchFile], observers: Observers) -> Drawn:
    """Offer the new entities, and take the rows of all sampled ones from the pieces read."""
    config, context, earlier = (
        changes.config,
        changes.context,
        changes.earlier and changes.earlier.entities,
    )
    # While some pieces are not read, an entity that is not seen may still have rows there.
    nowhere = np.zeros(1 if changes.intact else 0, np.uint64)
    kept, before = changes.carry_over(earlier.sampled if earlier else [], nowhere, "entities")
    seen = changes.adopt(earlier.identities if earlier else [])
    if changes.earlier and earlier and not changes.read.pieces:
        return Drawn(carried, changes.earlier.rates, {}, entities=replace(earlier, sampled=kept))

    entities, observed = tabulate_entities(changes.read, context, observers)
    inner, total = entity_context(entities, context), row_count(entities)
    identity = Identity(
        (ENTITY, CLASS) if config.has_class_rates else (ENTITY,),
        np.zeros(1, np.uint64),
        np.zeros(1, np.int64),
    )
    new, (files,) = find_new_rows(
        entities, identity, np.array([total]), seen, changes.generation, inner
    )
    rates = ClassRates.for_classes(changes.rates, inner.profile.classes, config, changes.rng)
    known = None if changes.intact else before
    sampled, rates, quotas, _ = draw_new(
        entities, identity, new, known, rates, inner, {}, "entities"
    )
    sample, lacking = inner.table(kept + sampled), 0
    if not changes.intact and (earlier or not sampled):
        sample, rates, lacking = restore_size(
            sample, (entities, identity), rates, inner, "entities"
        )
    chosen = Chosen.of(sample, context.engine)
    facts = entity_facts(entities, chosen, pilot_seen(observed).entities, context)
    state = EntityState(sample.files, files, total, facts.largest)
    if earlier and changes.intact:
        fresh = int(quotas.tallies.totals(len(quotas.groups.quotas))[1:].sum())
        largest = np.sort(np.r_[earlier.largest, facts.largest])[
            -max(len(earlier.largest), len(facts.largest)) :
        ]
        state = EntityState(sample.files, seen + files, earlier.count + fresh, largest)
    else:
        changes.remove(seen)
    rows = rows_of_entities(changes.read, chosen, context)
    labelled = label(
        rows, Identity.within(changes.read.pieces, config.group_by), context, "rows-new"
    )
    relative = quotas.relative_at(facts.pilot_positions)
    return Drawn(
        carried + labelled, rates, observed, facts.pilot_classes, relative, None, state, lacking
    )
