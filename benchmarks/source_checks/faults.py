"""Faults to plant in the newest batch. Each picks at random a column that it can break."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from benchmarks.source_checks.series import Series

LEAST_CLASS_ROWS = 15


@dataclass(frozen=True)
class Planted:
    """`dropped` has the numbers of earlier batches that the table loses."""

    batch: pd.DataFrame
    detail: str = ""
    dropped: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Planter:
    """Plants faults in batch `number`. The table begins at batch `first`."""

    series: Series
    first: int
    number: int
    random: np.random.Generator

    @property
    def batch(self) -> pd.DataFrame:
        return self.series.batches[self.number]

    def unit(self) -> Planted | None:
        factor = self.random.choice([100, 1000, 60, 0.01, 0.001])
        return self._change(self._measures(), lambda c: c * factor, f" x {factor:g}")

    def mostly_null(self) -> Planted | None:
        return self._change(self._filled(), lambda c: c.mask(self._most()))

    def mostly_zero(self) -> Planted | None:
        return self._change(self._measures(), lambda c: c.mask(self._most(), 0))

    def mostly_empty(self) -> Planted | None:
        return self._change(self._texts(), lambda c: c.mask(self._most(), ""))

    def constant(self) -> Planted | None:
        varied = [c for c in self._filled() if self.batch[c].value_counts(True).iloc[0] < 0.7]
        return self._change(varied, lambda c: c.dropna().iloc[0])

    def respelled(self) -> Planted | None:
        categories = [c for c in self._texts() if self.batch[c].nunique() <= 250]
        return self._change(categories, lambda c: c.str.lower() + "_")

    def swapped(self) -> Planted | None:
        names = self._measures()
        a, b = self.random.choice(names, 2, replace=False)
        return Planted(self.batch.rename(columns={a: b, b: a})[self.batch.columns], f"{a}, {b}")

    def class_collapsed(self) -> Planted | None:
        rarer = {
            name: self.batch[name].value_counts().iloc[1:].sum() for name in self.series.classes
        }
        names = [name for name, rows in rarer.items() if rows >= LEAST_CLASS_ROWS]
        return self._change(names, lambda c: c.mask(c.notna(), c.mode()[0]))

    def class_exploded(self) -> Planted | None:
        """The rarer class gets twenty times its odds."""

        def explode(column: pd.Series) -> pd.Series:
            shares = pd.concat(self.series.batches[: self.number])[column.name].value_counts(True)
            odds = 20 * shares.iloc[1] / shares.iloc[0]
            chance = 1 - 1 / (1 + odds) / shares.iloc[0]
            return column.mask(self.random.random(len(column)) < chance, shares.index[1])

        return self._change(self.series.classes, explode)

    def class_inverted(self) -> Planted | None:
        both = self.series.batches[self.number - 1]
        return self._change(
            self.series.classes, lambda c: both[c.name].min() + max(both[c.name].max(), 1) - c
        )

    def loaded_twice(self) -> Planted:
        return Planted(pd.concat([self.batch] * 2))

    def last_batch_again(self) -> Planted:
        return Planted(self.series.batches[self.number - 1])

    def far_too_small(self) -> Planted:
        return Planted(self.batch.head(len(self.batch) // 10))

    def far_too_large(self) -> Planted:
        """Eight times the rows, none of them a copy: each measure is shuffled anew."""
        parts = [
            self.batch.assign(
                **{c: self.random.permutation(self.batch[c]) for c in self._measures()}
            )
            for _ in range(8)
        ]
        return Planted(pd.concat(parts))

    def partition_gone(self) -> Planted:
        lost = int(self.random.integers(self.first + 2, self.number - 1))
        return Planted(self.batch, self.series.names[lost], [lost])

    def oldest_third_gone(self) -> Planted:
        count = (self.number - self.first) // 3
        return Planted(self.batch, dropped=list(range(self.first, self.first + count)))

    def _change(self, names: list[str], change: Callable, detail: str = "") -> Planted | None:
        if not names:
            return None
        name = str(self.random.choice(names))
        return Planted(self.batch.assign(**{name: change(self.batch[name])}), name + detail)

    def _most(self) -> np.ndarray:
        return self.random.random(len(self.batch)) < 0.9

    def _filled(self) -> list[str]:
        rest = self.batch.drop(columns=self.series.keys)
        return list(rest.columns[rest.isna().mean() < 0.3])

    def _texts(self) -> list[str]:
        return [c for c in self._filled() if pd.api.types.is_string_dtype(self.batch[c].dropna())]

    def _measures(self) -> list[str]:
        numbers = self.batch[self._filled()].select_dtypes("number")
        return list(numbers.columns[(numbers.nunique() > 10) & ((numbers == 0).mean() < 0.5)])


FAULTS = [name for name in vars(Planter) if callable(vars(Planter)[name]) and name[0] != "_"]
