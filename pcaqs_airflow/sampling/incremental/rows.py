"""Refresh a sample of rows."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from pcaqs_airflow.errors import SourceError
from pcaqs_airflow.io.hashing import look_up
from pcaqs_airflow.io.scratch import ScratchFile
from pcaqs_airflow.sampling.full_read import Observers
from pcaqs_airflow.sampling.incremental.changes import Changes, Drawn
from pcaqs_airflow.sampling.incremental.identity import (
    Identity,
    find_new_rows,
    piece_hashes,
)
from pcaqs_airflow.sampling.incremental.rates import ClassRates
from pcaqs_airflow.sampling.incremental.units import (
    Members,
    draw_new,
    restore_size,
)
from pcaqs_airflow.sampling.pilot import pilot_seen


def refresh_rows(
    changes: Changes, carried: list[ScratchFile], before: Members, observers: Observers
) -> Drawn:
    """`carried` has the published rows that are not read again, and `before` lists them all."""
    config, context, earlier = changes.config, changes.context, changes.earlier
    # A row that moves to a class with another rate must be offered again, at that rate.
    columns = (
        (*config.key, *config.stratify_by) if config.key and config.has_class_rates else config.key
    )
    columns = tuple(dict.fromkeys(columns))
    rates = ClassRates.for_classes(changes.rates, context.profile.classes, config, changes.rng)
    drawn = Drawn(carried, rates, {})
    if changes.read.pieces:
        identity, new, files = Identity.within(changes.read.pieces, columns), None, None
        broken = [
            b
            for b in (earlier.batches if earlier else [])
            if not any(b is kept for kept in changes.intact)
        ]
        if config.key:
            seen = changes.adopt([file for batch in broken for file in batch.identities])
            new, files = find_new_rows(
                changes.read, identity, changes.ends, seen, changes.generation, context
            )
            changes.remove(seen)
        elif broken:
            new = identity.outside_pieces(piece_hashes([p for b in broken for p in b.pieces]))
        known = before if earlier and (broken or config.key) else None
        sampled, rates, quotas, observed = draw_new(
            changes.read,
            identity,
            new if earlier else None,
            known,
            rates,
            context,
            observers,
            "rows",
        )
        if config.key and carried:
            _check_keys_are_new(changes, sampled, before)
        pilot = pilot_seen(observed)
        drawn = Drawn(
            carried + sampled,
            rates,
            observed,
            pilot.classes,
            quotas.relative_at(pilot.positions),
            files,
        )
    if not (earlier and changes.changed_rows(earlier)) and drawn.sampled:
        return drawn
    readable = not any(piece.carried for piece in changes.table.pieces)
    whole = (changes.table, Identity.within(changes.table.pieces, columns)) if readable else None
    sample, rates, lacking = restore_size(
        context.table(drawn.sampled), whole, drawn.rates, context, "rows"
    )
    return replace(drawn, sampled=sample.files, rates=rates, lacking=lacking)


def _check_keys_are_new(changes: Changes, sampled: list[ScratchFile], before: Members) -> None:
    unread = before.identities[np.isin(before.pieces, changes.unread)]
    if repeated := int(
        look_up(unread, changes.identities(changes.context.table(sampled)))[1].sum()
    ):
        raise SourceError(
            f"key={', '.join(changes.config.key)} is repeated: {repeated:,} of the sample's keys "
            "are "
            "in new files, and also in files that have not changed. Remove the rows that were "
            "loaded twice, or add a column to key."
        )
