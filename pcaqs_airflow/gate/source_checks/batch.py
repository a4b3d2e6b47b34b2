"""A description of some rows, whose size depends only on the columns. It holds no row."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from pcaqs_airflow.gate.source_checks.relations import Relations, explained_shares, relations_of
from pcaqs_airflow.gate.source_checks.values import Array, WatchedColumn

LEAST_ROWS = 10
"""Fewer values than this are neither described nor judged."""

MOST_CLASSES = 10
"""A column with no more values than this is taken to hold classes, and all of them are listed."""

QUANTILES = 128
_LISTED = 64
_LEAST_LISTED_ROWS = 5
_HIDDEN_EXTREMES = 2
_DIGITS = 5

Records = NDArray[np.void]

RECORD = np.dtype(
    [
        ("rows", np.int32),  # The rows that were looked at.
        ("present", np.int32),  # Those of them that are not null.
        ("zeros", np.int32),  # Those that are 0, or empty text.
        ("distinct", np.int32),
        ("quantiles", np.float64, QUANTILES),
        ("magnitudes", np.float64, 3),  # The quartiles of the absolute values, without zeros.
        ("values", np.float64, _LISTED),  # The commonest values, commonest first.
        ("counts", np.int32, _LISTED),
        ("explains", np.float64),  # The share of the target's variation that the column explains.
    ]
)


@dataclass(frozen=True)
class Batch:
    """The rows that one refresh added, a part of the first table, or a whole table.

    Attributes:
        keys: The `WatchedColumn.key` of each record.
        records: One `RECORD` for each column, from a uniform sample of the rows.
        target: The key of the column that the records' `explains` is about.
        origin: "refresh"; or for a part of the first table "file" or "period" if the parts are
            in time order, and "part" if they are not.
        number: Counts the job's refreshes. The parts of the first table have 0.
        time: The run's `as_of`, in seconds since 1970.
        gone: The rows that left the table in the same refresh.
        copies: The share of rows that repeat another row exactly.
        lookalikes: The share that repeat another row, perhaps under a new id or date.
        accepted: It had a problem, which `accept_drift` let through.
    """

    rows: int
    keys: list[str] = field(default_factory=list)
    records: Records = field(default_factory=lambda: np.zeros(0, RECORD))
    relations: Relations | None = None
    target: str | None = None
    origin: str = "refresh"
    number: int = 0
    time: float = 0.0
    gone: int = 0
    copies: float | None = None
    lookalikes: float | None = None
    accepted: bool = False

    @cached_property
    def places(self) -> dict[str, int]:
        """The place of each key's record."""
        return {key: place for place, key in enumerate(self.keys)}

    def only(self, keys: Collection[str]) -> Batch:
        """The same batch, with nothing of any other column."""
        kept = [place for place, key in enumerate(self.keys) if key in keys]
        if len(kept) == len(self.keys):
            return self
        return replace(
            self,
            keys=[self.keys[place] for place in kept],
            records=self.records[kept],
            relations=self.relations and self.relations.only(keys),
            target=self.target if self.target in keys else None,
        )


def describe(
    values: Array, columns: Sequence[WatchedColumn], rows: int, target: str | None = None
) -> Batch:
    """Describe `rows` rows from a uniform sample of them, as (columns, sampled rows) values."""
    if values.shape[1] < LEAST_ROWS:
        return Batch(rows)
    records = column_records(values, np.array([column.is_ordered for column in columns]))
    keys, labels = [c.key for c in columns], [c.label for c in columns]
    place = labels.index(target) if target in labels else None
    if place is not None:
        is_class = not columns[place].is_ordered or records["distinct"][place] <= MOST_CLASSES
        records["explains"] = explained_shares(values, place, is_class)
    # Two-valued columns come first, because only their relations can show that they are inverted.
    ranks = np.where(records["distinct"] == 2, 1, 2)
    if place is not None:
        ranks[place] = 0
    relations = relations_of(values, keys, np.argsort(ranks, kind="stable"))
    return Batch(rows, keys, records, relations, None if place is None else keys[place])


def column_records(values: Array, is_ordered: NDArray[np.bool_]) -> Records:
    """One `RECORD` for each array row of `values`."""
    records = np.zeros(len(values), RECORD)
    ordered = np.sort(values, axis=1)  # Nulls come last.
    records["rows"] = values.shape[1]
    records["present"] = values.shape[1] - np.count_nonzero(np.isnan(ordered), axis=1)
    records["zeros"] = np.count_nonzero(ordered == 0, axis=1)
    records["explains"] = np.nan
    levels = (np.arange(QUANTILES) + 0.5) / QUANTILES
    records["quantiles"] = _quantiles(ordered, 0 * records["zeros"], records["present"], levels)
    _list_common_values(ordered, records)
    sizes = np.abs(ordered, out=ordered)
    sizes.sort(axis=1)
    quartiles = np.array([0.25, 0.5, 0.75])
    records["magnitudes"] = _quantiles(sizes, records["zeros"], records["present"], quartiles)
    for name in ("quantiles", "magnitudes"):
        records[name][~is_ordered] = np.nan
    return records


def _quantiles(ordered: Array, starts: NDArray, stops: NDArray, levels: Array) -> Array:
    """Quantiles of each `ordered[i, starts[i]:stops[i]]`, which never give its extremes away."""
    counts = (stops - starts)[:, None]
    ranks = np.clip((levels * counts).astype(int), _HIDDEN_EXTREMES, counts - 1 - _HIDDEN_EXTREMES)
    places = np.clip(starts[:, None] + ranks, 0, ordered.shape[1] - 1)
    found = _rounded(np.take_along_axis(ordered, places, axis=1))
    return np.where(counts >= LEAST_ROWS, found, np.nan)


def _list_common_values(ordered: Array, records: Records) -> None:
    """Fill in `distinct`, `values` and `counts`, from the runs of equal values."""
    present = records["present"]
    repeats = np.zeros(ordered.shape, np.int8)
    np.equal(ordered[:, 1:], ordered[:, :-1], out=repeats[:, :-1].view(bool))
    records["distinct"] = present - np.count_nonzero(repeats, axis=1)
    edges = np.flatnonzero(np.diff(repeats.ravel(), prepend=np.int8(0)))
    starts, counts = edges[::2], edges[1::2] - edges[::2] + 1
    common = counts >= _LEAST_LISTED_ROWS
    starts, counts = starts[common], counts[common]
    by_count = np.lexsort((-counts, starts // ordered.shape[1]))
    starts, counts = starts[by_count], counts[by_count]
    columns = starts // ordered.shape[1]
    ranks = np.arange(len(columns)) - np.searchsorted(columns, columns)
    listed = ranks < _LISTED
    records["values"] = np.nan
    records["values"][columns[listed], ranks[listed]] = ordered.ravel()[starts[listed]]
    records["counts"][columns[listed], ranks[listed]] = counts[listed]
    has_rare = records["counts"].sum(axis=1) < present
    has_classes = records["distinct"] <= np.minimum(MOST_CLASSES, present // LEAST_ROWS)
    for column in np.flatnonzero(has_rare & has_classes):
        classes, sizes = np.unique(ordered[column, : present[column]], return_counts=True)
        by_size = np.argsort(-sizes, kind="stable")
        records["values"][column, : len(sizes)] = classes[by_size]
        records["counts"][column, : len(sizes)] = sizes[by_size]
    records["values"] = _rounded(records["values"])


def _rounded(values: Array) -> Array:
    """Round fractions, so that a value is the same whether it was read or came from a pilot."""
    with np.errstate(all="ignore"):
        factors = 10.0 ** (_DIGITS - 1 - np.floor(np.log10(np.abs(values))))
        rounded = np.rint(values * factors) / factors
    return np.where((values != np.rint(values)) & np.isfinite(rounded), rounded, values)
