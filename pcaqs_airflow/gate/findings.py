"""A metric's scores as a figure for the report, and as reasons when it is over its limit."""

from __future__ import annotations

import difflib
import math
from dataclasses import dataclass

import numpy as np

from pcaqs_airflow.core.features import NULL_CODE
from pcaqs_airflow.core.fidelity.columns import ROUNDING, Scores
from pcaqs_airflow.core.fidelity.geometry import PAIRWISE_ROWS
from pcaqs_airflow.core.fidelity.summary import MOST_PRODUCT_DIMENSIONS
from pcaqs_airflow.errors import SettingsError
from pcaqs_airflow.gate.examination import Examination
from pcaqs_airflow.gate.labels import category_name
from pcaqs_airflow.gate.report import Metric, figure

MOST_REASONS = 5

METRICS = {
    "kl": (
        "KL divergence",
        "How far a column's histogram, nulls included, is from the source's.",
    ),
    "share": (
        "Share gap",
        "The least likely difference in the share of one category, one range, or the nulls.",
    ),
    "shift": (
        "Rank shift",
        "How far a number column's mean rank has moved, on a scale from 0 to 1.",
    ),
    "dependence": (
        "Dependence gap",
        "The change in how often two related columns are high or low together.",
    ),
    "energy": (
        "Energy distance",
        "How far the rows lie from the source's, over all the columns at once.",
    ),
    "mmd": (
        "Squared MMD",
        "The difference in local density, under a Gaussian kernel, over all the columns at once.",
    ),
    "js": (
        "Jensen-Shannon divergence",
        "A symmetric and bounded form of a column's KL divergence.",
    ),
    "mahalanobis": (
        "Mahalanobis distance",
        "How far the sample's mean is from the source's, under the source's covariance.",
    ),
    "wasserstein": (
        "Sliced Wasserstein distance",
        "How far rows must move along a random direction to match the source, in SDs.",
    ),
    "pairwise": (
        "Pairwise-distance difference",
        "The mean gap between the two tables' row-to-row distances, matched by rank. "
        f"It uses at most {PAIRWISE_ROWS:,} rows of each.",
    ),
    "covariance": (
        "Covariance error",
        "The relative error in the covariance matrix. "
        f"Above {MOST_PRODUCT_DIMENSIONS} columns it uses the pilot, and not every row.",
    ),
    "quantile": (
        "Quantile error",
        "The mean error in each column's 5% to 95% quantiles, in SDs. "
        "Places inside a bin come from the pilot.",
    ),
    "composite": (
        "Composite score",
        "The mean of KL, energy, MMD and squared Mahalanobis, each as a multiple of random's.",
    ),
}


@dataclass(frozen=True)
class Finding:
    metric: Metric
    reasons: list[str]


def check_metric(name: str, option: str) -> None:
    if name not in METRICS:
        close = difflib.get_close_matches(name.lower(), METRICS, n=1)
        remedy = f"Did you mean {close[0]!r}?" if close else f"Use: {', '.join(METRICS)}."
        raise SettingsError(f"{option} names {name!r}, which is not a metric. {remedy}")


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
    # Of a metric that picks each column's worst cell, random's mean is no fair yardstick.
    fair = scores.cells is None
    total = scores.values.sum()
    metric = Metric(
        title,
        meaning,
        value=finite(scores.values[worst]),
        limit=finite(scores.limits[worst]),
        basis=basis if math.isfinite(scores.limits[worst]) else None,
        random=finite(scores.random[worst]),
        gain=finite(scores.random.sum() / total) if fair and total > ROUNDING**1.5 else None,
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
    reference = examination.reference
    columns = reference.encoding.columns
    if name == "dependence":
        return [columns[index].label for index in reference.probes.pairs[line]]
    single = name in ("kl", "js", "share", "shift") and line < len(columns)
    return [columns[line].label] if single else []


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
    if line == examination.reference.probes.columns:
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
