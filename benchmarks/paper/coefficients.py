"""How close coefficients fitted on a sample come to those of the whole table."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression, Ridge

from benchmarks.paper import display, samplers
from benchmarks.paper.datasets import Dataset, mixture

SEEDS = 12
RATE = 0.05
COMPONENTS = 0.7
# Several tables are collinear, and have no unique fit without a penalty. This one is per row, so
# that samples of every size estimate the same coefficients.
PENALTY = 0.01
MODELS = ["linear", "logistic"]


def measure(public: dict[str, Dataset], seeds: int) -> pd.DataFrame:
    tables = [*public.values(), mixture(20_000)]
    return pd.DataFrame(row for data in tables for row in _measure_table(data, seeds))


def _measure_table(data: Dataset, seeds: int) -> Iterator[dict[str, Any]]:
    points = data.standardised()
    truth = _fit(points, data.label)
    for seed in range(seeds):
        rule = samplers.paper_rule(data, RATE, seed, COMPONENTS)
        draws = {
            samplers.RANDOM: samplers.random(data, RATE, seed),
            samplers.EQUAL: samplers.paper_strata(data, RATE, seed, COMPONENTS),
            samplers.DEFAULT: samplers.default(data, RATE, seed, sees_label=True),
            samplers.PAPER: rule,
            samplers.MATCHED: samplers.random_rows(data, len(rule.rows), seed),
        }
        for sampler, draw in draws.items():
            whole = len(draw.rows) == len(data)
            fitted = truth if whole else _fit(points[draw.rows], data.label[draw.rows])
            errors = np.linalg.norm(fitted - truth, axis=1) / np.linalg.norm(truth, axis=1)
            trial = {"table": data.name, "sampler": sampler, "rows": f"{len(draw.rows):,}"}
            yield trial | dict(zip(MODELS, errors, strict=True))


def _fit(points: NDArray[np.float64], label: NDArray[np.int64]) -> NDArray[np.float64]:
    penalty = PENALTY * len(points)
    linear = Ridge(penalty).fit(points, label)
    logistic = LogisticRegression(C=1 / penalty, solver="newton-cholesky", tol=1e-6)
    return np.vstack([linear.coef_, logistic.fit(points, label).coef_])


def present(results: pd.DataFrame, out: Path) -> str:
    errors = display.means(results, ["table", "sampler", "rows"], MODELS)
    equal = errors[errors["sampler"].isin([samplers.RANDOM, samplers.EQUAL, samplers.DEFAULT])]
    axes = display.panels([f"{model.capitalize()} regression" for model in MODELS], 3.6)
    for panel, model in zip(axes, MODELS, strict=True):
        display.dots(panel, equal[equal["measure"] == model], "table")
        panel.set(xscale="log", xlabel=f"relative error of the coefficients, at {RATE:.0%}")
        display.plain_log_ticks(panel.xaxis)
    display.save(axes, out / "coefficients.png")
    return "\n\n".join(
        [
            "## Relative error of the coefficients",
            "### Geometric mean over the tables, at equal size",
            display.markdown(display.geometric_means(equal, ["sampler"]), ["sampler"]),
            "### Each table",
            display.markdown(errors, ["table", "sampler", "rows"]),
        ]
    )
