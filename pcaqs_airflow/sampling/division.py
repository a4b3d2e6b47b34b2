"""Divide a drawn sample into splits that each resemble the whole of it."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from pcaqs_airflow.core.allocation import Counts, Tallies, random_rows, round_shares
from pcaqs_airflow.core.features import Features
from pcaqs_airflow.core.randomness import stream
from pcaqs_airflow.io.scratch import ScratchFile, ScratchTable, write_scratch
from pcaqs_airflow.io.table import Chunk, row_count
from pcaqs_airflow.sampling.balanced import Selector
from pcaqs_airflow.sampling.context import DrawContext
from pcaqs_airflow.sampling.full_read import read_table
from pcaqs_airflow.sampling.splits import split_shares
from pcaqs_airflow.sampling.working_columns import GROUP, SPLIT, with_columns


def divide(sample: ScratchTable, context: DrawContext) -> ScratchTable:
    """The same rows, each with its split. Every group is divided by the splits' shares."""
    config, store, folder, rows = context.config, context.store, context.folder, row_count(sample)
    if not rows:
        return sample
    classes, shares = context.profile.classes, split_shares(config)
    rng = stream(config.seed, f"{folder} division")

    def groups_of(chunk: Chunk) -> Counts:
        # Tiny classes may share a group, and weights give one class many.
        return chunk.data[GROUP].to_numpy() if config.weights else classes.index(chunk.data)

    counted = context.engine.map(
        lambda chunk: np.unique(groups_of(chunk), return_counts=True), sample.shards(), "Counting"
    )
    left = Tallies.of(list(counted))
    # The smallest split gains most from balance, so it chooses first. The largest is what is left.
    order, sizes, wanted = np.argsort(shares, kind="stable"), round_shares(shares * rows, rng), []
    for split in order[:-1]:
        held = left.totals(int(left.groups.max()) + 1)
        wanted.append(
            left.share_out(round_shares(held * (sizes[split] / max(held.sum(), 1)), rng), rng)
        )
        left = replace(left, counts=left.counts - wanted[-1].counts)
    selector = Selector.fit(context, rows, "division")

    def label(present: Counts, quotas: list[Counts], chunk: Chunk, guides: Features) -> ScratchFile:
        places = np.searchsorted(present, groups_of(chunk))
        splits, free = np.full(len(places), order[-1], np.uint8), np.arange(len(places))
        for split, some in zip(order, quotas, strict=False):
            if config.selection == "random":
                kept = random_rows(
                    places[free],
                    some,
                    stream(config.seed, f"{folder} division", chunk.index, split),
                )
            else:
                kept = selector.select(
                    guides.take(free), places[free], some, 0 * some, chunk.index, split
                )
            splits[free[kept]], free = split, np.delete(free, kept)
        data = with_columns(chunk.data, {SPLIT: splits})
        return write_scratch(store, f"{folder}/divided-{chunk.index:06}", data)

    steps = [partial(label, left[i][0], [some[i][1] for some in wanted]) for i in range(len(left))]
    files, _ = read_table(sample, context.profile.encoding.guides(), context.engine, {}, steps)
    return context.table(file for file in files if file)
