"""A metric's scores as a figure for the report, and as reasons when it is over its limit."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from pcaqs_airflow.core.features import NULL_CODE
from pcaqs_airflow.core.fidelity.columns import ROUNDING, Scores
from pcaqs_airflow.gate.examination import Examination
from pcaqs_airflow.gate.labels import category_name
from pcaqs_airflow.gate.metrics import METRICS, check_metric
from pcaqs_airflow.gate.report.model import Metric, figure

MOST_REASONS = 5


@dataclass(frozen=True)
class Finding:
    metric: Metric
    reasons: list[str]


def find(
    examination: Examination,
    name: str,
    limit: float | None = None,
    min_gain: float | None = None,
    gamma: float | None = None,
) -> Finding:
    """Measure one metric against `limit`, or its calibrated limit if it has one."""
    check_metric(name, "metric")
    title, meaning = METRICS[name]
    if examination.comparison is None:
        return Finding(Metric(title, meaning, None, passed=False), [str(examination.fault)])
    scores = examination.comparison.scores(name, limit, gamma)
    basis = "calibrated" if limit is None else "set"
    if not len(scores.values):
        return Finding(Metric(title, meaning, 0.0, limit, None if limit is None else basis), [])
    if min_gain and (demanded := scores.random.max() / min_gain) < scores.limits.min():
        scores, basis = scores.limited_to(demanded), "min_gain"

    strains = scores.strains
    order = np.lexsort((-scores.values, -strains))
    worst, failed = order[0], order[: np.count_nonzero(strains > 1)]
    pooled = scores.cells is None  # Worst cells differ in size, so their gaps do not add up.
    total = scores.values.sum()
    metric = Metric(
        title,
        meaning,
        value=finite(scores.values[worst]),
        limit=finite(scores.limits[worst]),
        basis=basis if math.isfinite(scores.limits[worst]) else None,
        random=finite(scores.random[worst]),
        gain=finite(scores.random.sum() / total) if pooled and total > ROUNDING**1.5 else None,
        column=" and ".join(_columns(examination, name, worst)) or None,
        passed=not len(failed),
    )
    reasons = [_reason(examination, name, scores, line) for line in failed[:MOST_REASONS]]
    if basis == "min_gain" and reasons:
        reasons[0] += f" Its gain over random is {figure(metric.gain)}, and min_gain={min_gain:g}."
    if len(failed) > MOST_REASONS:
        reasons.append(f"{title} is over its limit in {len(failed) - MOST_REASONS:,} more places.")
    return Finding(metric, reasons)


def finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def _columns(examination: Examination, name: str, line: int) -> list[str]:
    assert examination.comparison
    places = examination.comparison.columns_of(name)[line : line + 1].ravel()
    return [examination.reference.encoding.columns[place].label for place in places]


def _reason(examination: Examination, name: str, scores: Scores, line: int) -> str:
    title, value, limit = METRICS[name][0], scores.values[line], scores.limits[line]
    names = [repr(label) for label in _columns(examination, name, line)]
    where = f"Column{'s' * (len(names) - 1)} {' and '.join(names)}" if names else "All columns"
    if math.isnan(value + limit):
        return f"{where}: {title} could not be computed."
    sentence = f"{where}: {title} ({name}) is {figure(value)}, over its limit of {figure(limit)}."
    if name == "share" and scores.cells is not None:
        sentence += f" {_cell_sentence(examination, line, int(scores.cells[line]))}"
    return sentence


def _cell_sentence(examination: Examination, line: int, cell: int) -> str:
    assert examination.comparison
    histograms = examination.comparison.histograms
    source, sample = histograms.source[line], histograms.sample[line]
    if line == examination.reference.bins.columns:
        what, cell = "Rows with missing values are", NULL_CODE
    elif cell == NULL_CODE:
        what = "Nulls are"
    elif not source[cell]:
        what = "Values that the source lacks are"
    elif line < len(examination.reference.encoding.numbers):
        below, within = source[1:cell].sum(), source[cell]
        low, high = np.array([below, below + within]) / source[1:].sum()
        what = f"Values ranked from {low:.0%} to {high:.0%} are"
    else:
        label = category_name(examination, line, cell)
        what = "Some rare values are" if label is None else f"The value {label!r} is"
    return f"{what} {sample[cell]:.2%} of the sample and {source[cell]:.2%} of the source."
