"""Sentences about a batch and the ones before it. They never name a rare value."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from pcaqs_airflow.gate.labels import LEAST_NAMED_ROWS, short_label
from pcaqs_airflow.gate.source_checks.batch import Batch
from pcaqs_airflow.gate.source_checks.model import Trend
from pcaqs_airflow.gate.source_checks.values import Array, WatchedColumn

Format = Callable[[float], str]


@dataclass(frozen=True)
class Finding:
    """One change. `keys` are the columns that it explains, so that it is told only once."""

    sentence: str
    is_break: bool
    keys: tuple[str, ...] = ()
    trend: Trend | None = None


@dataclass(frozen=True)
class Names:
    """What may be shown of a source's values.

    Attributes:
        categories: The text of each common category, by its value.
        private: Columns that name rows or entities, whose values are never shown.
    """

    categories: Mapping[str, Mapping[float, str]] = field(default_factory=dict)
    private: Collection[str] = ()

    def of(self, column: WatchedColumn, value: float, rows: float) -> str | None:
        """A value that `rows` rows have, or None if it may not be shown."""
        if column.name in self.private:
            return None
        if column.is_ordered:
            return self.format_of(column)(value) if rows >= LEAST_NAMED_ROWS else None
        text = "" if value == 0 else self.categories.get(column.key, {}).get(value)
        return None if text is None else repr(short_label(text))

    def format_of(self, column: WatchedColumn) -> Format:
        """How to write the values of an ordered column."""
        if not column.is_date:
            return number
        unit = {"date32[day]": "D", "date64[ms]": "ms"}.get(column.kind)
        unit = unit or column.kind.removeprefix("timestamp[").rstrip("]").partition(",")[0]
        return lambda value: str(np.array(int(value), f"M8[{unit}]").astype("M8[D]"))


@dataclass(frozen=True)
class Wording:
    """The words for the rows that are judged and for their past."""

    rows: str
    past: str

    @classmethod
    def of(cls, now: Batch, earlier: Sequence[Batch], whole: bool) -> Wording:
        """`whole` says that the batches are whole tables."""
        rows = f"the table's {now.rows:,} rows" if whole else f"the {now.rows:,} new rows"
        if any(batch.origin != "refresh" for batch in earlier):
            return cls(rows, "the earlier rows")
        count = len(earlier)
        return cls(rows, "the last refresh" if count == 1 else f"the last {count} refreshes")

    def finding(
        self,
        statistic: str,
        subject: str,
        values: Array,
        show: Format,
        is_break: bool,
        keys: tuple[str, ...] = (),
        cause: str = "",
    ) -> Finding:
        """Say that `subject` has moved to the last of `values`, and what may have caused it."""
        trend = trend_of(statistic, values, show, "broken" if is_break else "changed")
        sentence = f"In {self.rows}, {subject} is {trend.now}. In {self.past} it was {trend.usual}."
        if looks_unchanged(values, show):
            sentence = f"In {self.rows}, {subject} has changed from what it was in {self.past}."
        return Finding(f"{sentence} {cause}".strip(), is_break, keys, trend)


def trend_of(statistic: str, values: Array, show: Format, verdict: str = "usual") -> Trend:
    """The last of `values` is this run's. NaN stands for a batch with too few values."""
    earlier = values[:-1][np.isfinite(values[:-1])]
    ends = [show(earlier.min()), show(earlier.max())] if len(earlier) else ["unknown"]
    now = show(values[-1]) if np.isfinite(values[-1]) else "unknown"
    points = [float(f"{value:.6g}") if np.isfinite(value) else None for value in values]
    return Trend(statistic, points, " to ".join(dict.fromkeys(ends)), now, verdict)


def looks_unchanged(values: Array, show: Format) -> bool:
    """Whether the last of `values` is written like the least or the greatest of the others."""
    trend = trend_of("", values, show)
    return trend.now in trend.usual.split(" to ")


def above(value: float, limit: float, digits: int) -> str:
    """`value` with `digits` digits, or as many more as show that it is over `limit`."""
    texts = (f"{value:.{more}g}" for more in range(digits, 18))
    return next(text for text in texts if float(text) > limit)


def number(value: float) -> str:
    """Three significant digits, and whole numbers in full up to five."""
    if not value or not 1e-4 <= abs(value) < 1e15:
        return f"{value + 0.0:.3g}"
    if abs(value) < 100:
        return f"{value:.3g}"
    return f"{round(value, 0 if abs(value) < 1e5 else 2 - math.floor(math.log10(abs(value)))):,.0f}"


def count(value: float) -> str:
    """A number of rows."""
    return f"{value:,.0f}"


def percent(share: float) -> str:
    """Two digits, or more where a share would otherwise look like 100%."""
    nearest = min(share, 1 - share)
    if nearest <= 0 or nearest >= 0.095:
        return f"{share:.0%}"
    return f"{share:.{-1 - math.floor(math.log10(nearest))}%}"
