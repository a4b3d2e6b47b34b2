"""The present source as a whole, from the gate's reference."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from pcaqs_airflow.core.features import NULL_CODE
from pcaqs_airflow.gate.labels import LEAST_NAMED_ROWS, LEAST_NAMED_SHARE
from pcaqs_airflow.gate.reference import Reference
from pcaqs_airflow.gate.source_checks.batch import Batch, describe
from pcaqs_airflow.gate.source_checks.first_table import columns_that_follow_time
from pcaqs_airflow.gate.source_checks.history import Baseline
from pcaqs_airflow.gate.source_checks.values import (
    TEXT,
    Array,
    label_values,
    pilot_values,
    watched_columns,
)
from pcaqs_airflow.gate.source_checks.watch import sample_rows
from pcaqs_airflow.gate.source_checks.wording import Names


@dataclass(frozen=True)
class SourceTable:
    """`values` is a uniform sample of its rows, as (columns, rows). It is never stored."""

    baseline: Baseline
    values: Array
    names: Names

    @classmethod
    def of(
        cls, reference: Reference, target: str | None = None, private: Collection[str] = ()
    ) -> SourceTable:
        """`private` names the columns whose values may not be shown."""
        encoding, schema = reference.encoding, reference.schema
        columns = watched_columns(encoding, schema)
        values = pilot_values(reference.pilot, encoding, schema, columns, sample_rows(columns) // 2)
        nulls, categories = {}, {}
        least = max(LEAST_NAMED_ROWS, LEAST_NAMED_SHARE * reference.rows)
        for column in columns:
            first_row = 0 if column.is_ordered else len(encoding.numbers)
            counts = reference.summary.cells[first_row + column.row]
            nulls[column.key] = float(counts[NULL_CODE] / reference.summary.weight)
            if column.kind == TEXT:
                values_of = encoding.categories[column.row].values_of
                common = [
                    v for code in np.flatnonzero(counts >= least) for v in values_of(int(code))
                ]
                categories[column.key] = dict(zip(label_values(common), common, strict=True))
        batch = describe(values, columns, reference.rows, target)
        baseline = Baseline({f.name: str(f.type) for f in schema}, columns, nulls, batch)
        return cls.with_clocks(baseline, values, Names(categories, private))

    @classmethod
    def with_clocks(cls, baseline: Baseline, values: Array, names: Names) -> SourceTable:
        """Complete `baseline` with the columns that tell the time."""
        follows_time = columns_that_follow_time(values, baseline.columns)
        latest = {
            column.key: float(np.nanmax(some))
            for column, some in zip(baseline.columns, values, strict=True)
            if column.is_ordered and column.key in follows_time and np.isfinite(some).any()
        }
        return cls(replace(baseline, follows_time=follows_time, latest=latest), values, names)

    def rows_after(self, before: Baseline, target: str | None) -> Batch | None:
        """The rows whose date or id is past the last table's, as far as the sample shows them.

        This finds the new rows when there are no fingerprints. It is None if no column accounts
        for the table's growth.
        """
        rows, columns = self.baseline.batch.rows, self.baseline.columns
        growth, best = rows - before.batch.rows, None
        for column, some in zip(columns, self.values, strict=True):
            if column.key in before.latest:
                is_later = some > before.latest[column.key]
                if is_later.mean() * rows >= 0.7 * growth and is_later.sum() > (
                    0 if best is None else best.sum()
                ):
                    best = is_later
        if best is None:
            return None
        estimate = best.mean() * rows
        # The exact growth is the better figure, unless rows have clearly gone too.
        is_growth = abs(estimate - growth) <= 0.1 * estimate + 4 * estimate / np.sqrt(best.sum())
        return describe(
            self.values[:, best], columns, max(growth, 0) if is_growth else round(estimate), target
        )
