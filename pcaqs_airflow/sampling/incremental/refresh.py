"""One incremental run: read the pieces that changed, and update the sample and its state."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from pcaqs_airflow.config import SamplingConfig
from pcaqs_airflow.core.allocation import Counts
from pcaqs_airflow.core.design import Design, RefreshCounts
from pcaqs_airflow.core.features import Features
from pcaqs_airflow.core.fidelity.bins import Bins
from pcaqs_airflow.core.fidelity.summary import summarise
from pcaqs_airflow.core.randomness import Hashes, stream
from pcaqs_airflow.errors import SourceError
from pcaqs_airflow.io.hashing import look_up
from pcaqs_airflow.io.scratch import ScratchFile, ScratchTable
from pcaqs_airflow.io.snapshot import SnapshotTable
from pcaqs_airflow.io.table import Chunk, row_count
from pcaqs_airflow.sampling.classes import Classes
from pcaqs_airflow.sampling.context import DrawContext
from pcaqs_airflow.sampling.draw import new_design
from pcaqs_airflow.sampling.entities import Chosen, entity_context, entity_facts, rows_of_entities
from pcaqs_airflow.sampling.entity_table import tabulate_entities
from pcaqs_airflow.sampling.full_read import Observers
from pcaqs_airflow.sampling.incremental.identity import (
    Identity,
    batch_spans,
    find_new_rows,
    piece_hashes,
)
from pcaqs_airflow.sampling.incremental.rates import ClassRates
from pcaqs_airflow.sampling.incremental.state import (
    Batch,
    EntityState,
    State,
    StoredPilot,
    bounded,
    cut_into_batches,
)
from pcaqs_airflow.sampling.incremental.units import (
    Members,
    carry_over,
    draw_new,
    label,
    restore_size,
)
from pcaqs_airflow.sampling.pilot import PILOT, PilotRows, pilot_seen
from pcaqs_airflow.sampling.working_columns import CLASS, ENTITY, IDENTITY
from pcaqs_airflow.storage.artifacts import ArtifactStore
from pcaqs_airflow.storage.spill import SpillFile, adopt_spills

_BATCHES = "batches"


@dataclass(frozen=True)
class Published:
    """The state of the published run, where its files are, and the batches that need no reading."""

    state: State
    store: ArtifactStore
    intact: list[Batch]


def needs_every_row(config: SamplingConfig) -> bool:
    """An entity's class, and the number of entities, depend on rows in any piece."""
    return bool(config.group_by and (config.stratify_by or config.rows))


def pieces_to_read(table: SnapshotTable, intact: Sequence[Batch]) -> SnapshotTable:
    """The table without the pieces of the `intact` batches."""
    unread = {piece for batch in intact for piece in batch.pieces}
    return table.subset(piece.id for piece in table.pieces if piece.id not in unread)


def refresh(
    table: SnapshotTable,
    published: Published | None,
    bins: Bins,
    context: DrawContext,
    observers: Observers,
) -> tuple[State, Design, dict[str, Any]]:
    """Draw the sample, from nothing or from the `published` one. Also return what was observed."""
    generation = published.state.generation + 1 if published else 0
    return _Refresh(table, published, generation, context.within(f"refresh-{generation}")).run(
        bins, observers
    )


@dataclass(frozen=True)
class _Drawn:
    """What the draw of rows or of entities gives. The pilot's arrays cover the rows just read."""

    sampled: list[ScratchFile]
    rates: ClassRates
    observed: dict[str, Any]
    pilot_classes: Hashes | None = None
    pilot_relative: np.ndarray | None = None
    identities: list[list[SpillFile]] | None = None
    entities: EntityState | None = None
    lacking: int = 0


class _Refresh:
    def __init__(
        self,
        table: SnapshotTable,
        published: Published | None,
        generation: int,
        context: DrawContext,
    ) -> None:
        self.table, self.published, self.generation, self.context = (
            table,
            published,
            generation,
            context,
        )
        self.config, self.earlier = context.config, published.state if published else None
        self.rates = published.state.rates if published else None
        self.intact = published.intact if published else []
        self.unread = piece_hashes([piece for batch in self.intact for piece in batch.pieces])
        self.read = pieces_to_read(table, self.intact)
        self.new_batches = cut_into_batches(self.read.pieces)
        self.ends = np.cumsum([sum(piece.rows for piece in some) for some in self.new_batches])
        self.rng = stream(self.config.seed, "class rates", generation)

    def run(self, bins: Bins, observers: Observers) -> tuple[State, Design, dict[str, Any]]:
        config, profile = self.config, self.context.profile
        carried, before = self._carry_over(
            self.earlier.sampled if self.earlier else [], self.unread, "rows"
        )
        pilot = replace(profile.pilot_reader(config), purpose=f"pilot {self.generation}")
        observers = {
            **observers,
            PILOT: pilot,
            _BATCHES: partial(_summarise, self.ends, bins, config.stratify_by),
        }
        drawn = (
            self._entities(carried, observers)
            if config.group_by
            else self._rows(carried, before, observers)
        )

        batches = list(self.intact)
        self._adopt([file for batch in batches for file in batch.identities])
        for index, pieces in enumerate(self.new_batches):
            files = drawn.identities[index] if drawn.identities else []
            batch = drawn.observed[_BATCHES].parts[index]
            batches.append(replace(batch, pieces=[piece.id for piece in pieces], identities=files))
        changed = (
            self.earlier.changed_rows + self._changed_rows(self.earlier) if self.earlier else 0
        )
        state = State(
            self.generation,
            changed,
            drawn.rates,
            drawn.sampled,
            bins,
            bounded(batches),
            self._pilot(drawn),
            drawn.entities,
        )
        (self.context.store.folder / self.context.folder).remove()
        return state, self._design(state, carried, before, drawn.lacking), drawn.observed

    def _rows(self, carried: list[ScratchFile], before: Members, observers: Observers) -> _Drawn:
        config, context, earlier = self.config, self.context, self.earlier
        # A row that moves to a class with another rate must be offered again, at that rate.
        columns = (
            (*config.key, *config.stratify_by)
            if config.key and config.has_class_rates
            else config.key
        )
        columns = tuple(dict.fromkeys(columns))
        rates = ClassRates.for_classes(self.rates, context.profile.classes, config, self.rng)
        drawn = _Drawn(carried, rates, {})
        if self.read.pieces:
            identity, new, files = Identity.within(self.read.pieces, columns), None, None
            broken = [
                b
                for b in (earlier.batches if earlier else [])
                if not any(b is kept for kept in self.intact)
            ]
            if config.key:
                seen = self._adopt([file for batch in broken for file in batch.identities])
                new, files = find_new_rows(
                    self.read, identity, self.ends, seen, self.generation, context
                )
                self._remove(seen)
            elif broken:
                new = identity.outside_pieces(piece_hashes([p for b in broken for p in b.pieces]))
            known = before if earlier and (broken or config.key) else None
            sampled, rates, quotas, observed = draw_new(
                self.read,
                identity,
                new if earlier else None,
                known,
                rates,
                context,
                observers,
                "rows",
            )
            if config.key and carried:
                self._check_keys_are_new(sampled, before)
            pilot = pilot_seen(observed)
            drawn = _Drawn(
                carried + sampled,
                rates,
                observed,
                pilot.classes,
                quotas.relative_at(pilot.positions),
                files,
            )
        if not (earlier and self._changed_rows(earlier)) and drawn.sampled:
            return drawn
        readable = not any(piece.carried for piece in self.table.pieces)
        whole = (self.table, Identity.within(self.table.pieces, columns)) if readable else None
        sample, rates, lacking = restore_size(
            context.table(drawn.sampled), whole, drawn.rates, context, "rows"
        )
        return replace(drawn, sampled=sample.files, rates=rates, lacking=lacking)

    def _entities(self, carried: list[ScratchFile], observers: Observers) -> _Drawn:
        config, context, earlier = self.config, self.context, self.earlier and self.earlier.entities
        # While some pieces are not read, an entity that is not seen may still have rows there.
        nowhere = np.zeros(1 if self.intact else 0, np.uint64)
        kept, before = self._carry_over(earlier.sampled if earlier else [], nowhere, "entities")
        seen = self._adopt(earlier.identities if earlier else [])
        if self.earlier and earlier and not self.read.pieces:
            return _Drawn(carried, self.earlier.rates, {}, entities=replace(earlier, sampled=kept))

        entities, observed = tabulate_entities(self.read, context, observers)
        inner, total = entity_context(entities, context), row_count(entities)
        identity = Identity(
            (ENTITY, CLASS) if config.has_class_rates else (ENTITY,),
            np.zeros(1, np.uint64),
            np.zeros(1, np.int64),
        )
        new, (files,) = find_new_rows(
            entities, identity, np.array([total]), seen, self.generation, inner
        )
        rates = ClassRates.for_classes(self.rates, inner.profile.classes, config, self.rng)
        known = None if self.intact else before
        sampled, rates, quotas, _ = draw_new(
            entities, identity, new, known, rates, inner, {}, "entities"
        )
        sample, lacking = inner.table(kept + sampled), 0
        if not self.intact and (earlier or not sampled):
            sample, rates, lacking = restore_size(
                sample, (entities, identity), rates, inner, "entities"
            )
        chosen = Chosen.of(sample, context.engine)
        facts = entity_facts(entities, chosen, pilot_seen(observed).entities, context)
        state = EntityState(sample.files, files, total, facts.largest)
        if earlier and self.intact:
            fresh = int(quotas.tallies.totals(len(quotas.groups.quotas))[1:].sum())
            largest = np.sort(np.r_[earlier.largest, facts.largest])[
                -max(len(earlier.largest), len(facts.largest)) :
            ]
            state = EntityState(sample.files, seen + files, earlier.count + fresh, largest)
        else:
            self._remove(seen)
        rows = rows_of_entities(self.read, chosen, context)
        labelled = label(
            rows, Identity.within(self.read.pieces, config.group_by), context, "rows-new"
        )
        relative = quotas.relative_at(facts.pilot_positions)
        return _Drawn(
            carried + labelled, rates, observed, facts.pilot_classes, relative, None, state, lacking
        )

    def _pilot(self, drawn: _Drawn) -> StoredPilot:
        profile, parts = self.context.profile, []
        if self.earlier and self.intact:
            old = self.earlier.pilot
            rate = profile.pilot_entity_rate if self.config.group_by else profile.pilot_rate
            rows = np.flatnonzero(np.isin(old.pieces, self.unread) & (old.rows.draws <= rate))
            parts.append((old.rows.take(rows), old.pieces[rows], old.relative[rows]))
        if drawn.pilot_classes is not None and drawn.pilot_relative is not None:
            new = replace(pilot_seen(drawn.observed), classes=drawn.pilot_classes)
            pieces = Identity.within(self.read.pieces, ()).pieces_at(new.positions)
            parts.append((new, pieces, drawn.pilot_relative))
        pilots, pieces_of, relatives = zip(*parts, strict=True)
        return StoredPilot(
            PilotRows.concatenate(pilots), np.concatenate(pieces_of), np.concatenate(relatives)
        )

    def _design(
        self, state: State, carried: list[ScratchFile], before: Members, lacking: int
    ) -> Design:
        config, profile, sample = (
            self.config,
            self.context.profile,
            self.context.table(state.sampled),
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
        if not self.earlier:
            return design
        kept = self._count_kept(sample, [file for file in carried if file in sample.files], before)
        counts = RefreshCounts(
            kept,
            rows - kept,
            len(before.identities) - kept,
            state.generation,
            state.changed_rows / profile.rows,
        )
        return replace(design, refresh=counts)

    def _count_kept(self, sample: ScratchTable, carried: list[ScratchFile], before: Members) -> int:
        others = sample.of(file for file in sample.files if file not in carried)
        now = self._identities(others)
        old = (
            before.identities[~np.isin(before.pieces, self.unread)]
            if carried
            else before.identities
        )
        distinct, counts = np.unique(
            now, return_counts=True
        )  # An entity's rows share its identity.
        had = np.searchsorted(old, distinct, "right") - np.searchsorted(old, distinct)
        return sum(file.rows for file in carried) + int(np.minimum(counts, had).sum())

    def _check_keys_are_new(self, sampled: list[ScratchFile], before: Members) -> None:
        unread = before.identities[np.isin(before.pieces, self.unread)]
        if repeated := int(look_up(unread, self._identities(self.context.table(sampled)))[1].sum()):
            raise SourceError(
                f"key={', '.join(self.config.key)} is repeated: {repeated:,} of the sample's keys "
                "are "
                "in new files, and also in files that have not changed. Remove the rows that were "
                "loaded twice, or add a column to key."
            )

    def _identities(self, table: ScratchTable) -> Hashes:
        parts = self.context.engine.map(
            lambda chunk: chunk.data[IDENTITY].to_numpy().copy(),
            table.shards([IDENTITY]),
            "Listing",
        )
        return np.concatenate([np.empty(0, np.uint64), *parts])

    def _changed_rows(self, earlier: State) -> int:
        """The rows of the pieces that came or went. Rewritten rows with a key do not count."""
        known = {piece for batch in earlier.batches for piece in batch.pieces}
        stayed = sum(piece.rows for piece in self.table.pieces if piece.id in known)
        before, now = (
            sum(batch.summary.rows for batch in earlier.batches),
            self.context.profile.rows,
        )
        recognised = self.config.key or self.config.group_by
        return (
            max(abs(now - before), int(stayed < now))
            if recognised and stayed < before
            else before + now - 2 * stayed
        )

    def _carry_over(
        self, files: list[ScratchFile], unread: Hashes, name: str
    ) -> tuple[list[ScratchFile], Members]:
        table = self.context.table(files)
        return carry_over(
            replace(table, store=self.published.store) if self.published else table,
            unread,
            self.context,
            name,
        )

    def _adopt(self, files: list[SpillFile]) -> list[SpillFile]:
        if self.published:
            adopt_spills(self.published.store, self.context.store, files)
        return files

    def _remove(self, files: list[SpillFile]) -> None:
        for file in files:
            (self.context.store.folder / file.name).remove()


@dataclass
class _BatchParts:
    """The summaries of the batches that are being read, by their numbers."""

    parts: dict[int, Batch]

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
        parts[index] = Batch([], classes, summarise(some, bins), [])
    return _BatchParts(parts)
