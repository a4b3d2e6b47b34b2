"""Refresh a sample of rows or of entities: draw among the new ones, then restore the size."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pcaqs_airflow.core.allocation import Counts
from pcaqs_airflow.core.features import Features
from pcaqs_airflow.core.randomness import Hashes
from pcaqs_airflow.io.dictionaries import trim_dictionaries
from pcaqs_airflow.io.hashing import look_up
from pcaqs_airflow.io.scratch import ScratchFile, ScratchTable, write_scratch
from pcaqs_airflow.io.table import Chunk, Table, take_rows
from pcaqs_airflow.sampling.classes import Allocation, Classes, class_hashes
from pcaqs_airflow.sampling.context import DrawContext
from pcaqs_airflow.sampling.full_read import Observers
from pcaqs_airflow.sampling.incremental.identity import Identity
from pcaqs_airflow.sampling.incremental.rates import ClassRates
from pcaqs_airflow.sampling.quotas import Eligible, Quotas, set_quotas
from pcaqs_airflow.sampling.units import draw_units
from pcaqs_airflow.sampling.weights import column_sizes
from pcaqs_airflow.sampling.working_columns import (
    GROUP,
    IDENTITY,
    PIECE,
    POSITION,
    SIZE,
    SPLIT,
    WEIGHT,
    keep_rows,
    with_columns,
)

SAMPLED = "sampled"
"""The folder that holds the sample with its working columns, for the next run."""

_KEPT = "kept rows"


@dataclass(frozen=True)
class Members:
    """The rows or entities of a sample, in the order of their identities."""

    identities: Hashes
    weights: NDArray[np.float64]
    splits: NDArray[np.uint8]
    pieces: Hashes

    @classmethod
    def of(cls, data: pa.Table) -> Members:
        """From rows with their working columns, in any order."""
        splits = (
            data[SPLIT].to_numpy() if SPLIT in data.schema.names else np.zeros(len(data), np.uint8)
        )
        return cls(
            data[IDENTITY].to_numpy().copy(),
            data[WEIGHT].to_numpy().copy(),
            splits.copy(),
            data[PIECE].to_numpy().copy(),
        )

    @classmethod
    def joined(cls, parts: Sequence[Members]) -> Members:
        """All of `parts`, sorted."""
        nobody = cls(np.empty(0, "u8"), np.empty(0), np.empty(0, "u1"), np.empty(0, "u8"))
        arrays = [
            np.concatenate(some)
            for some in zip(*(vars(p).values() for p in (nobody, *parts)), strict=True)
        ]
        order = np.argsort(arrays[0])
        return cls(*(array[order] for array in arrays))


def carry_over(
    published: ScratchTable, unread: Hashes, context: DrawContext, name: str
) -> tuple[list[ScratchFile], Members]:
    """Copy the published rows that lie in `unread` pieces. Also list all the published rows."""
    store = context.store

    def copy(chunk: Chunk) -> tuple[ScratchFile | None, Members]:
        data, kept = chunk.data, np.isin(chunk.data[PIECE].to_numpy(), unread)
        if not kept.all():
            data = trim_dictionaries(take_rows(data, np.flatnonzero(kept)))
        file = (
            write_scratch(store, f"{SAMPLED}/{name}-{chunk.index:06}", data) if len(data) else None
        )
        return file, Members.of(chunk.data)

    results = list(context.engine.map(copy, published.shards(), "Keeping rows"))
    return [file for file, _ in results if file], Members.joined([part for _, part in results])


def label(
    drawn: ScratchTable, identity: Identity, context: DrawContext, name: str
) -> list[ScratchFile]:
    """Store newly drawn rows with what the next run will know them by."""
    return _rewritten(drawn, lambda data: _labelled(data, identity), context, f"{SAMPLED}/{name}")


def draw_new(
    table: Table,
    identity: Identity,
    new: Eligible | None,
    published: Members | None,
    rates: ClassRates,
    context: DrawContext,
    observers: Observers,
    name: str,
) -> tuple[list[ScratchFile], ClassRates, Quotas, dict[str, Any]]:
    """Read the table: take the `published` rows with their present values, and draw `new` ones."""
    store, has_splits, offered = context.store, bool(context.config.splits), []

    def allocate(classes: Classes) -> Allocation:
        offered.append(classes.counts)
        return rates.allocate(classes)

    def keep(chunk: Chunk, _: Features) -> list[ScratchFile]:
        assert published
        places, found = look_up(published.identities, identity.of(chunk))
        rows = np.flatnonzero(found)
        columns = {WEIGHT: published.weights[places[rows]]}
        columns |= {SPLIT: published.splits[places[rows]]} if has_splits else {}
        data = _labelled(with_columns(keep_rows(chunk, rows), columns), identity)
        return (
            [write_scratch(store, f"{SAMPLED}/{name}-kept-{chunk.index:06}", data)]
            if len(rows)
            else []
        )

    quotas = set_quotas(table, context, allocate, new)
    watching = {**observers, _KEPT: keep} if published else observers
    drawn, observed = draw_units(table, context, quotas, watching)
    files = observed.pop(_KEPT, []) + label(drawn, identity, context, f"{name}-new")
    return files, rates.after(offered[0]), quotas, observed


def restore_size(
    sample: ScratchTable,
    whole: tuple[Table, Identity] | None,
    rates: ClassRates,
    context: DrawContext,
    name: str,
) -> tuple[ScratchTable, ClassRates, int]:
    """Thin the classes that have too many rows, and fill the others from the `whole` source.

    Returns:
        The sample, the new rates, and how many rows it lacks because they could not be drawn.
    """
    config, classes, engine = context.config, context.profile.classes, context.engine
    if sample.ranges and not (rates.follow_size(config) or config.min_per_class):
        return sample, rates, 0
    tallies = engine.map(lambda chunk: classes.tally(chunk.data), sample.shards(), "Counting")
    held = sum(tallies, np.zeros(len(classes.hashes), np.int64))
    wanted, resized = rates.resized(classes, held, config)
    lacking = np.maximum(wanted - held, 0)
    # Unequal probabilities cannot be raised without the sizes that the other rows had at the time.
    sized = bool(config.weights or config.importance)
    if sized or whole is None:
        unchanged = np.where(lacking > 0, rates.probabilities, resized.probabilities)
        resized, wanted = replace(resized, probabilities=unchanged), np.minimum(wanted, held)
    if (wanted == held).all() and np.array_equal(rates.probabilities, resized.probabilities, True):
        return sample, resized, int(lacking.sum())

    files = sample.files
    if (wanted < held).any():
        files = _thinned(sample, np.minimum(wanted, held), context.within("thinning")).files
    if whole and (wanted > held).any():
        table, identity = whole
        parts = engine.map(lambda chunk: Members.of(chunk.data), sample.shards(), "Listing")
        outside, filling = (
            identity.outside(Members.joined(list(parts)).identities),
            context.within("filling"),
        )
        quotas = set_quotas(table, filling, lambda free: _exactly(lacking, free), outside)
        files = files + label(
            draw_units(table, filling, quotas)[0], identity, context, f"{name}-filled"
        )
    names = sample.schema.names if sample.files else None

    def reweighted(data: pa.Table) -> pa.Table:
        data = data.select(names or data.schema.names)
        chances = resized.of(class_hashes(data, classes.columns, len(data)))
        return data if sized else with_columns(data, {WEIGHT: 1 / chances})

    final = _rewritten(sample.of(files), reweighted, context, f"{SAMPLED}/{name}-resized")
    for file in [*sample.files, *files]:
        (context.store.folder / file.ref.name).remove()
    return sample.of(final), resized, int((lacking - np.maximum(wanted - held, 0)).sum())


def _thinned(sample: ScratchTable, wanted: Counts, context: DrawContext) -> ScratchTable:
    config = context.config

    def with_sizes(data: pa.Table) -> pa.Table:
        # A row's size over its probability: thinning by that keeps the two in proportion.
        if not config.weights:
            return with_columns(data, {SIZE: np.ones(len(data))})
        sizes = column_sizes(SIZE if SIZE in data.schema.names else config.weights).of(
            Chunk(0, 0, data)
        )
        return with_columns(data, {SIZE: sizes * data[WEIGHT].to_numpy()})

    if config.weights or config.importance:
        sample = sample.of(_rewritten(sample, with_sizes, context, f"{context.folder}/sized"))
    quotas = set_quotas(sample, context, lambda held: _exactly(wanted, held))
    return draw_units(sample, context, quotas)[0]


def _exactly(quotas: Counts, available: Classes) -> Allocation:
    return Allocation(quotas, quotas / np.maximum(available.counts, 1))


def _labelled(data: pa.Table, identity: Identity) -> pa.Table:
    positions = data[POSITION].to_numpy()
    labels = {IDENTITY: identity.at(data, positions), PIECE: identity.pieces_at(positions)}
    return with_columns(
        data.drop_columns([n for n in (GROUP, POSITION) if n in data.schema.names]), labels
    )


def _rewritten(
    table: ScratchTable, change: Callable[[pa.Table], pa.Table], context: DrawContext, name: str
) -> list[ScratchFile]:
    store = context.store

    def write(chunk: Chunk) -> ScratchFile:
        return write_scratch(store, f"{name}-{chunk.index:06}", change(chunk.data))

    return list(context.engine.map(write, table.shards(), "Storing rows"))
