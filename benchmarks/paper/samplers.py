"""The samplers that every study compares."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

import pcaqs_airflow
from benchmarks.paper.datasets import Dataset

RANDOM = "random"
PAPER = "paper's rule"
WEIGHTED = "paper's rule, weighted"
MATCHED = "random at the rule's size"
EQUAL = "paper's strata, equal size"
DEFAULT = "default"

BINS = 10  # The only number of bins that the paper's experiments state.

Components = int | float


@dataclass(frozen=True)
class Draw:
    """Row numbers. Without `weights` the rows count alike."""

    rows: NDArray[np.intp]
    weights: NDArray[np.float64] | None = None


def draw(table: pd.DataFrame, rate: float, seed: int, **options: Any) -> Draw:
    sample = pcaqs_airflow.sample(table, rate, seed=seed, workers=1, **options)
    weights = sample["sample_weight"].to_numpy() if "sample_weight" in sample else None
    return Draw(sample.index.to_numpy(), weights)


def random_rows(data: Dataset, size: int, seed: int) -> Draw:
    return Draw(np.sort(np.random.default_rng([seed, size]).choice(len(data), size, replace=False)))


def random(data: Dataset, rate: float, seed: int) -> Draw:
    return random_rows(data, round(rate * len(data)), seed)


def paper_rule(data: Dataset, rate: float, seed: int, components: Components) -> Draw:
    """Keep ceil(rate * rows) of each stratum. The paper ignores the weights that this implies."""
    return _on_grid(data, rate, seed, components, "ceil")


def paper_strata(data: Dataset, rate: float, seed: int, components: Components) -> Draw:
    """The same strata, at exactly the asked size."""
    return _on_grid(data, rate, seed, components, "exact")


def default(data: Dataset, rate: float, seed: int, *, sees_label: bool = False) -> Draw:
    table = data.features
    if sees_label:
        table = pd.concat([table, pd.Series(data.label, name="label")], axis=1)
    return draw(table, rate, seed)


def name_components(components: Components) -> str:
    return f"k={components}" if isinstance(components, int) else f"k for {components:.0%}"


def _on_grid(
    data: Dataset, rate: float, seed: int, components: Components, allocation: str
) -> Draw:
    grid = {"components": components, "bins": BINS, "selection": "random"}
    return draw(data.features, rate, seed, allocation=allocation, **grid)
