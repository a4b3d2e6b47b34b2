"""Groups of rows that have one probability, and what a drawn row carries from its group."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pcaqs_airflow.config import SamplingConfig
from pcaqs_airflow.core.allocation import Counts
from pcaqs_airflow.io.table import Chunk
from pcaqs_airflow.sampling.working_columns import GROUP, SPLIT, WEIGHT, keep_rows, with_columns


@dataclass(frozen=True)
class QuotaGroups:
    """For each group: how many rows it gives, their probability, and their split."""

    quotas: Counts
    probabilities: NDArray[np.float64]
    splits: NDArray[np.uint8]


@dataclass(frozen=True)
class RowGroups:
    """Each row's group and, if sizes are unequal, its own probability over its group's."""

    groups: NDArray[np.integer]
    ratios: NDArray[np.float64] | None = None

    @classmethod
    def same(cls, rows: int) -> RowGroups:
        """All rows in group 0."""
        return cls(np.zeros(rows, np.uint8))


def drawn_rows(
    chunk: Chunk, kept: Counts, rows: RowGroups, groups: QuotaGroups, config: SamplingConfig
) -> pa.Table:
    """The rows `kept`, with their working columns. A weight from an earlier draw is multiplied."""
    data, own = keep_rows(chunk, kept), rows.groups[kept].astype(np.int64)
    weights = 1 / groups.probabilities[own] / (1 if rows.ratios is None else rows.ratios[kept])
    if WEIGHT in data.schema.names:
        weights *= data[WEIGHT].to_numpy()
    split = {SPLIT: groups.splits[own]} if config.has_fixed_splits else {}
    return with_columns(data, {GROUP: own, WEIGHT: weights, **split})
