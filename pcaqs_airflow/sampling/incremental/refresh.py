"""One incremental run: read the pieces that changed, and update the sample and its state."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from pcaqs_airflow.core.allocation import Counts
from pcaqs_airflow.core.design import Design, RefreshCounts
from pcaqs_airflow.core.features import Features
from pcaqs_airflow.core.fidelity.bins import Bins
from pcaqs_airflow.core.fidelity.summary import summarise
from pcaqs_airflow.io.scratch import ScratchFile, ScratchTable
from pcaqs_airflow.io.snapshot import SnapshotTable
from pcaqs_airflow.io.table import Chunk, row_count
from pcaqs_airflow.sampling.classes import Classes
from pcaqs_airflow.sampling.context import DrawContext
from pcaqs_airflow.sampling.draw import new_design
from pcaqs_airflow.sampling.full_read import Observers
from pcaqs_airflow.sampling.incremental.changes import Changes, Drawn, Published
from pcaqs_airflow.sampling.incremental.entities import refresh_entities
from pcaqs_airflow.sampling.incremental.identity import (
    Identity,
    batch_spans,
)
from pcaqs_airflow.sampling.incremental.rows import refresh_rows
from pcaqs_airflow.sampling.incremental.state import (
    PieceBatch,
    State,
    StoredPilot,
    bounded,
)
from pcaqs_airflow.sampling.incremental.units import (
    Members,
)
from pcaqs_airflow.sampling.pilot import PILOT, PilotRows, pilot_seen

_BATCHES = "batches"


def refresh(
    table: SnapshotTable,
    published: Published | None,
    bins: Bins,
    context: DrawContext,
    observers: Observers,
) -> tuple[State, Design, dict[str, Any]]:
    """Draw the sample, from nothing or from the `published` one. Also return what was observed."""
    generation = published.state.generation + 1 if published else 0
    changes = Changes(table, published, generation, context.within(f"refresh-{generation}"))
    config, profile = changes.config, changes.context.profile
    carried, before = changes.carry_over(
        changes.earlier.sampled if changes.earlier else [], changes.unread, "rows"
    )
    pilot = replace(profile.pilot_reader(config), purpose=f"pilot {changes.generation}")
    observers = {
        **observers,
        PILOT: pilot,
        _BATCHES: partial(_summarise, changes.ends, bins, config.stratify_by),
    }
    drawn = (
        refresh_entities(changes, carried, observers)
        if config.group_by
        else refresh_rows(changes, carried, before, observers)
    )

    batches = list(changes.intact)
    changes.adopt([file for batch in batches for file in batch.identities])
    for index, pieces in enumerate(changes.new_batches):
        files = drawn.identities[index] if drawn.identities else []
        batch = drawn.observed[_BATCHES].parts[index]
        batches.append(replace(batch, pieces=[piece.id for piece in pieces], identities=files))
    changed = (
        changes.earlier.changed_rows + changes.changed_rows(changes.earlier)
        if changes.earlier
        else 0
    )
    state = State(
        changes.generation,
        changed,
        drawn.rates,
        drawn.sampled,
        bins,
        bounded(batches),
        _pilot(changes, drawn),
        drawn.entities,
    )
    (changes.context.store.folder / changes.context.folder).remove()
    return state, _design(changes, state, carried, before, drawn.lacking), drawn.observed


def _pilot(changes: Changes, drawn: Drawn) -> StoredPilot:
    profile, parts = changes.context.profile, []
    if changes.earlier and changes.intact:
        old = changes.earlier.pilot
        rate = profile.pilot_entity_rate if changes.config.group_by else profile.pilot_rate
        rows = np.flatnonzero(np.isin(old.pieces, changes.unread) & (old.rows.draws <= rate))
        parts.append((old.rows.take(rows), old.pieces[rows], old.relative[rows]))
    if drawn.pilot_classes is not None and drawn.pilot_relative is not None:
        new = replace(pilot_seen(drawn.observed), classes=drawn.pilot_classes)
        pieces = Identity.within(changes.read.pieces, ()).pieces_at(new.positions)
        parts.append((new, pieces, drawn.pilot_relative))
    pilots, pieces_of, relatives = zip(*parts, strict=True)
    return StoredPilot(
        PilotRows.concatenate(pilots), np.concatenate(pieces_of), np.concatenate(relatives)
    )


def _design(
    changes: Changes, state: State, carried: list[ScratchFile], before: Members, lacking: int
) -> Design:
    config, profile, sample = (
        changes.config,
        changes.context.profile,
        changes.context.table(state.sampled),
    )
    rows, notes = row_count(sample), []
    if lacking:
        notes.append(
            f"The sample lacks {lacking:,} {config.unit}, because those that left it cannot be "
            "replaced at the right probability. Run once with full_refresh to restore its size."
        )
    design = new_design(config, rows, rows / profile.rows, tuple(notes))
    if config.weighted:
        chances = state.rates.of(state.pilot.rows.classes) * state.pilot.relative
        design = replace(design, pilot_probabilities=np.minimum(chances, 1))
    if entities := state.entities:
        chosen = sum(file.rows for file in entities.sampled)
        design = replace(
            design,
            entities=chosen,
            source_entities=entities.count,
            largest_entities=entities.largest,
        )
    if not changes.earlier:
        return design
    kept = _count_kept(changes, sample, [file for file in carried if file in sample.files], before)
    counts = RefreshCounts(
        kept,
        rows - kept,
        len(before.identities) - kept,
        state.generation,
        state.changed_rows / profile.rows,
    )
    return replace(design, refresh=counts)


def _count_kept(
    changes: Changes, sample: ScratchTable, carried: list[ScratchFile], before: Members
) -> int:
    others = sample.of(file for file in sample.files if file not in carried)
    now = changes.identities(others)
    old = (
        before.identities[~np.isin(before.pieces, changes.unread)] if carried else before.identities
    )
    distinct, counts = np.unique(now, return_counts=True)  # An entity's rows share its identity.
    had = np.searchsorted(old, distinct, "right") - np.searchsorted(old, distinct)
    return sum(file.rows for file in carried) + int(np.minimum(counts, had).sum())


@dataclass
class _BatchParts:
    """The summaries of the batches that are being read, by their numbers."""

    parts: dict[int, PieceBatch]

    def __iadd__(self, other: _BatchParts) -> _BatchParts:
        for index, part in other.parts.items():
            self.parts[index] = self.parts[index] + part if index in self.parts else part
        return self


def _summarise(
    ends: Counts, bins: Bins, stratify_by: tuple[str, ...], chunk: Chunk, features: Features
) -> _BatchParts:
    parts = {}
    for index, span in batch_spans(chunk, ends):
        whole = span.stop - span.start == len(features)
        some = features if whole else features.take(np.arange(span.start, span.stop))
        classes = Classes.count(chunk.data[span], stratify_by)
        parts[index] = PieceBatch([], classes, summarise(some, bins), [])
    return _BatchParts(parts)
