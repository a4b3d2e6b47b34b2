"""How a source has changed since the published run, from small profiles of the two."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pcaqs_airflow.config import Settings
from pcaqs_airflow.core.features import FIRST_CATEGORY_CODE, NULL_CODE
from pcaqs_airflow.core.fidelity.view import View
from pcaqs_airflow.gate.reference import Reference
from pcaqs_airflow.gate.report.model import ColumnDrift, Drift
from pcaqs_airflow.io.encoding import NumberColumn, plain_type

Array = NDArray[np.float64]

FIRST_RUN = Drift("first", "No earlier sample is published, so there is no drift to measure.")

_LEVELS = (np.arange(500) + 0.5) / 500
_PRECISION = 1e-6  # Features are single precision, about each run's own centre.
_PERIOD_NAME = re.compile(
    r"(.*(?<!per)_)?(year|quarter|month|week|day|hour|date|dt|ds|partition|batch)(_?(id|key))?"
)
_DATE_DIGITS = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])([0-3]\d([0-2]\d)?)?")
_DATE_TEXT = re.compile(rf"(19|20)\d\d-[01]\d(-[0-3]\d([T ].*)?)?|{_DATE_DIGITS.pattern}")


@dataclass(frozen=True)
class ColumnBaseline:
    """One column in its own units, so that runs with different bins can be compared.

    Attributes:
        quantiles: For a number column, its row of `Baseline.quantiles`.
        categories: For a category column, the share of present values by the hash of each.
        unit: The type of a date, time or duration, whose numbers mean nothing in another.
        moves: It is an id, a time or a partition's key, which moves on in any growing table.
    """

    name: str
    nulls: float
    quantiles: int | None = None
    centre: float = 0.0
    categories: dict[str, float] | None = None
    unit: str | None = None
    moves: bool = False


@dataclass(frozen=True)
class Baseline:
    rows: int
    types: dict[str, str]
    columns: dict[str, ColumnBaseline]
    quantiles: Array

    def within(self, settings: Settings) -> Baseline:
        """Without the columns that the job has since chosen not to read."""
        wanted = set(settings.columns or self.types) - set(settings.exclude)
        return replace(
            self,
            types={name: kind for name, kind in self.types.items() if name in wanted},
            columns={label: c for label, c in self.columns.items() if c.name in wanted},
        )


def baseline_of(reference: Reference) -> Baseline:
    schema, pilot = reference.schema, reference.pilot
    source = View(reference.bins, reference.summary, pilot.features, pilot.weights)
    columns, quantiles = {}, np.empty((len(reference.encoding.numbers), len(_LEVELS)))
    for index, column in enumerate(reference.encoding.columns):
        counts = reference.summary.cells[index]
        entry = ColumnBaseline(column.name, float(counts[NULL_CODE] / reference.rows))
        if isinstance(column, NumberColumn):
            quantiles[index] = column.centre + column.scale * source.quantiles(index, _LEVELS)
            kind = plain_type(schema.field(column.name).type)
            entry = replace(
                entry,
                quantiles=index,
                centre=column.centre,
                unit=str(kind) if pa.types.is_temporal(kind) else None,
                moves=column.identifier or _is_dated(column.name, kind, quantiles[index]),
            )
        else:
            shares = counts[FIRST_CATEGORY_CODE:] / max(counts[NULL_CODE + 1 :].sum(), 1)
            known = zip(map(_hashed, column.vocabulary), shares.tolist(), strict=False)
            dated = bool(column.vocabulary) and all(map(_DATE_TEXT.fullmatch, column.vocabulary))
            entry = replace(entry, categories=dict(known), moves=dated)
        columns[column.label] = entry
    return Baseline(reference.rows, {f.name: str(f.type) for f in schema}, columns, quantiles)


def measure_drift(
    before: Baseline,
    now: Baseline,
    max_drift: float | Mapping[str, float | None] | None = None,
    accepted: bool = False,
) -> Drift:
    """`max_drift` makes a change in any distribution a problem, beside the ones that always are."""
    removed = [name for name in before.types if name not in now.types]
    problems = [f"Column {name!r} has vanished from the source." for name in removed]
    if 2 * now.rows < before.rows:
        problems.append(
            f"The source has {now.rows:,} rows, under half of the {before.rows:,} that it had."
        )
    columns = []
    for label in (label for label in now.columns if label in before.columns):
        old, new = before.columns[label], now.columns[label]
        values, nulls = _value_distance(before, now, label), abs(new.nulls - old.nulls)
        columns.append(
            ColumnDrift(
                label, values if values is None else max(values, nulls), old.nulls, new.nulls
            )
        )
        gated = nulls if values is None or new.moves else max(values, nulls)
        limit = max_drift.get(new.name) if isinstance(max_drift, Mapping) else max_drift
        if new.nulls == 1 > old.nulls:
            problems.append(f"Column {label!r} has become all null.")
        elif old.quantiles is not None and new.quantiles is None and old.nulls < 1:
            problems.append(f"Column {label!r} no longer holds numbers or dates.")
        elif limit is not None and gated > limit:
            problems.append(f"Column {label!r} has drifted by {gated:.3g}, over max_drift={limit}.")
    columns.sort(key=lambda c: -max(c.distance or 0, abs(c.nulls_now - c.nulls_before)))
    retyped = {
        name: f"{before.types[name]} -> {kind}"
        for name, kind in now.types.items()
        if before.types.get(name, kind) != kind
    }
    summary = f"Since the published run, the source went from {before.rows:,} to {now.rows:,} rows."
    if most := next((c for c in columns if c.distance and not now.columns[c.name].moves), None):
        summary += f" {most.name!r} changed most, by {most.distance:.2g}."
    if moved := [repr(c.name) for c in columns if c.distance and now.columns[c.name].moves]:
        summary += f" Ids, dates and partition keys may move freely: {', '.join(moved[:5])}."
    if problems and accepted:
        summary += f" accept_drift let through: {problems[0]}"
    return Drift(
        "compared",
        summary,
        rows_before=before.rows,
        rows_now=now.rows,
        added=[name for name in now.types if name not in before.types],
        removed=removed,
        retyped=retyped,
        columns=columns,
        problems=problems,
        limit=None if isinstance(max_drift, Mapping) else max_drift,
        accepted=accepted,
    )


def _is_dated(name: str, kind: pa.DataType, quantiles: Array) -> bool:
    """Dates, and integers that are named as periods are or that all read like 20240131."""
    if not pa.types.is_integer(kind):
        return bool(pa.types.is_timestamp(kind) or pa.types.is_date(kind))
    named = _PERIOD_NAME.fullmatch(name.lower())
    return bool(named) or all(_DATE_DIGITS.fullmatch(f"{value:.0f}") for value in quantiles)


def _value_distance(before: Baseline, now: Baseline, label: str) -> float | None:
    old, new = before.columns[label], now.columns[label]
    if 1 in (old.nulls, new.nulls) or old.unit != new.unit:
        return None
    if old.categories is not None and new.categories is not None:
        return max(_excess(old.categories, new.categories), _excess(new.categories, old.categories))
    if old.quantiles is None or new.quantiles is None:
        return None
    first, second = before.quantiles[old.quantiles], now.quantiles[new.quantiles]
    if not np.isfinite([first, second]).all():
        return None

    def lead(lower: Array, upper: Array) -> float:
        slack = _PRECISION * (np.abs(lower - old.centre) + np.abs(lower - new.centre))
        ahead = np.arange(1, len(lower) + 1) - np.searchsorted(upper, lower + slack, "right")
        return float(ahead.max() / len(lower))

    return max(lead(first, second), lead(second, first), 0.0)


def _excess(shares: dict[str, float], others: dict[str, float]) -> float:
    """The least share that must move. Values that `others` does not list may be in its rest."""
    shared = sum(max(share - others[key], 0) for key, share in shares.items() if key in others)
    unlisted = sum(share for key, share in shares.items() if key not in others)
    return float(shared + max(unlisted - (1 - sum(others.values())), 0))


def _hashed(label: str) -> str:
    return hashlib.sha256(label.encode(errors="surrogateescape")).hexdigest()[:16]
