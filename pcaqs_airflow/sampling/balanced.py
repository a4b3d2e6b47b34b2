"""Balanced selection over a whole table.

The full read thins each chunk. A chunk that would give few rows cannot balance them well, so it
keeps more than its share. These survivors are pooled and thinned again, until the size is reached.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pcaqs_airflow.core.allocation import Counts, Tallies, random_rows
from pcaqs_airflow.core.balance import Balancer, balanced_rows
from pcaqs_airflow.core.features import Features
from pcaqs_airflow.core.pca import Components
from pcaqs_airflow.core.randomness import stream
from pcaqs_airflow.core.strata import Grid, distinct_cells
from pcaqs_airflow.io.dictionaries import trim_dictionaries
from pcaqs_airflow.io.scratch import ScratchFile, ScratchTable, write_scratch
from pcaqs_airflow.io.table import Chunk, Table, row_count, take_rows
from pcaqs_airflow.sampling.context import DrawContext
from pcaqs_airflow.sampling.full_read import Observers, read_table
from pcaqs_airflow.sampling.groups import Groups, RowGroups, drawn_rows
from pcaqs_airflow.sampling.quotas import Quotas
from pcaqs_airflow.sampling.target import fit_balancers
from pcaqs_airflow.sampling.working_columns import GROUP

# A chunk is halved until about this many rows are left for each sampled row, but only so often.
_SURVIVORS_PER_ROW = 6
_FEWEST_HALVINGS, _MOST_HALVINGS = 4, 6
_FEW_CHUNKS = 8


@dataclass(frozen=True)
class Survivors:
    """The rows that are left, with each file's count of each group."""

    files: list[ScratchFile]
    tallies: Tallies
    groups: Groups


@dataclass(frozen=True)
class Selector:
    """Selects balanced rows inside each group of a chunk. It can be sent to the workers."""

    components: Components
    grid: Grid
    balancers: list[Balancer]
    seed: int
    purpose: str

    @classmethod
    def fit(cls, context: DrawContext, rows: int, purpose: str) -> Selector:
        """The selector for a table of `rows` rows."""
        balancers = fit_balancers(context.profile, context.config, rows)
        components, seed = context.profile.components, context.config.seed
        return cls(components, context.grid, balancers, seed, f"{context.folder} {purpose}")

    def select(
        self, guides: Features, groups: NDArray, quotas: Counts, splits: NDArray, *position: int
    ) -> Counts:
        """The sorted positions of `quotas[g]` rows of each group g, whose split is `splits[g]`."""
        scores = self.components.scores(guides.numbers, len(self.grid.cuts))
        _, strata = distinct_cells(self.grid.bins(scores))
        rng = partial(stream, self.seed, self.purpose, *position)
        if len(quotas) == 1:
            return balanced_rows(guides, strata, int(quotas[0]), self.balancers[splits[0]], rng(0))
        groups = groups.astype(np.min_scalar_type(len(quotas)))  # Narrow integers sort faster.
        counts = np.bincount(groups, minlength=len(quotas))
        # One row cannot be balanced, and a whole group need not be. Those are drawn all at once.
        balanced = (quotas > 1) & (quotas < counts)
        kept = [random_rows(groups, np.where(balanced, 0, quotas), rng(len(quotas)))]
        order, ends = np.argsort(groups, kind="stable"), np.cumsum(counts)
        for group in np.flatnonzero(balanced).tolist():
            rows = order[ends[group] - counts[group] : ends[group]]
            size, balancer = int(quotas[group]), self.balancers[splits[group]]
            kept.append(
                rows[balanced_rows(guides.take(rows), strata[rows], size, balancer, rng(group))]
            )
        return np.sort(np.concatenate(kept))


def thin_table(
    table: Table, context: DrawContext, quotas: Quotas, observers: Observers
) -> tuple[Survivors, dict[str, Any]]:
    """Read the table, and store its survivors. Also return what the observers saw."""
    config, store, folder, groups = context.config, context.store, context.folder, quotas.groups
    encoding = context.profile.encoding if observers else context.profile.encoding.guides()
    selector = Selector.fit(context, row_count(table), "thinning")
    shares = _shares(table, context, quotas.tallies, groups, level=0)

    def thin(
        read: Callable[[], RowGroups],
        present: Counts,
        wanted: Counts,
        chunk: Chunk,
        features: Features,
    ) -> ScratchFile:
        rows, guides = read(), encoding.guides_of(features)
        places = np.searchsorted(present, rows.groups) if len(present) > 1 else rows.groups
        kept = selector.select(guides, places, wanted, groups.splits[present], chunk.index)
        data = drawn_rows(chunk, kept, rows, groups, config)
        return write_scratch(store, f"{folder}/0-{chunk.index:06}", data)

    steps = [
        partial(thin, read, *share) if share[1].any() else None
        for read, share in zip(quotas.readers, shares, strict=True)
    ]
    files, observed = read_table(table, encoding, context.engine, observers, steps)
    return _survivors(files, shares, groups), observed


def finish_thinning(
    survivors: Survivors, stored: ScratchTable, context: DrawContext
) -> ScratchTable:
    """Thin the survivors, which are the files of `stored`, until only the sample is left."""
    level, table = 0, stored
    while row_count(table) > survivors.groups.quotas.sum():
        level += 1
        survivors = _thin_pools(survivors, table, context, level)
        table = context.table(survivors.files)
    return table


def _thin_pools(
    survivors: Survivors, table: ScratchTable, context: DrawContext, level: int
) -> Survivors:
    store, folder, groups = context.store, context.folder, survivors.groups
    selector = Selector.fit(context, row_count(table), f"thinning {level}")
    shares = _shares(table, context, survivors.tallies.pooled(table.ranges), groups, level)

    def thin(present: Counts, wanted: Counts, chunk: Chunk, guides: Features) -> ScratchFile:
        places = np.searchsorted(present, chunk.data[GROUP].to_numpy())
        kept = selector.select(guides, places, wanted, groups.splits[present], chunk.index)
        data = trim_dictionaries(take_rows(chunk.data, kept))
        return write_scratch(store, f"{folder}/{level}-{chunk.index:06}", data)

    steps = [partial(thin, *share) if share[1].any() else None for share in shares]
    files, _ = read_table(table, context.profile.encoding.guides(), context.engine, {}, steps)
    return _survivors(files, shares, groups)


def _survivors(files: list[ScratchFile | None], shares: Tallies, groups: Groups) -> Survivors:
    tallies = [share for file, share in zip(files, shares, strict=True) if file]
    return Survivors([file for file in files if file], Tallies.of(tallies), groups)


def _shares(
    table: Table, context: DrawContext, tallies: Tallies, groups: Groups, level: int
) -> Tallies:
    """How many rows of each group each chunk keeps in this round."""
    held = tallies.totals(len(groups.quotas))
    factor = _survivor_factor(table, int(groups.quotas.sum()), int(held[groups.quotas > 0].sum()))
    rng = stream(context.config.seed, f"{context.folder} shares", level)
    return tallies.share_out(np.minimum(held, (groups.quotas * factor).astype(np.int64)), rng)


def _survivor_factor(table: Table, size: int, rows: int) -> float:
    """How many of `rows` to keep for each sampled row. At 1, the sample is taken at once."""
    chunks = len(table.chunk_sizes)
    if chunks == 1 or not size:
        return 1
    # Exact halvings cost least, so an odd share is left for the pool, where few rows remain.
    halvings = round(math.log2(rows / size / _SURVIVORS_PER_ROW))
    factor = rows / size / 2 ** min(max(halvings, _FEWEST_HALVINGS), _MOST_HALVINGS)
    # Each chunk rounds its rare categories by itself. A last halving in one pool evens that out.
    if chunks <= _FEW_CHUNKS and 2 * size <= min(row_count(table) / chunks, rows / 2):
        return max(factor, 2)
    return factor if factor >= 2 else 1
