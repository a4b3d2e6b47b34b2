"""Each of the paper's ways to choose components and bins, at the exact size."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks.paper import display, samplers
from benchmarks.paper.datasets import Dataset
from benchmarks.paper.scoring import BatchScorer

SEEDS = 6
# Random selection is cheap, and closest to random sampling, so it gets more seeds.
SEED_MULTIPLES = {"random": 4, "balanced": 1}
ROWS, RATE = 4_000, 0.05
TABLES = ("Credit card", "MAGIC", "EEG", "HIGGS")
METRICS = ["energy", "mmd", "kl"]
PRESETS = ("efficient", "representative", "geometric", "interpretable", "large-scale")
RULES: list[dict[str, Any]] = [
    {},
    {"components": 12, "bins": "paper"},
    *({"components": rule} for rule in (0.7, "gap", "capped", "cv")),
    {"components": 0.7, "bins": 10, "smoothing": 5},
    *({"preset": preset} for preset in PRESETS),
]


def measure(public: dict[str, Dataset], seeds: int) -> pd.DataFrame:
    tables = [part for name in TABLES for part in public[name].split(ROWS)]
    results = pd.concat([_measure_table(data, seeds) for data in tables], ignore_index=True)
    wrong = results[results["rows"] != round(RATE * ROWS)]
    assert wrong.empty, f"These samples missed the exact size:\n{wrong}"
    return results


def _measure_table(data: Dataset, seeds: int) -> pd.DataFrame:
    labels, draws = [], []
    for selection, multiple in SEED_MULTIPLES.items():
        for rule in RULES:
            name = ", ".join(f"{option}={value}" for option, value in rule.items()) or "(none)"
            for seed in range(multiple * seeds):
                labels.append((data.name, selection, name))
                draws.append(samplers.draw(data.features, RATE, seed, selection=selection, **rule))
    described = pd.DataFrame(labels, columns=["table", "selection", "options"])
    return described.join(BatchScorer(data).score(draws))


def present(results: pd.DataFrame, out: Path) -> str:
    arm = ["selection", "options"]
    gains = display.gains(results, ["table", *arm], METRICS)
    lowest = gains.loc[gains.groupby(["selection", "measure"], sort=False)["mean"].idxmin()]
    return "\n\n".join(
        [
            "## Gain over random of each rule and preset, at the exact size",
            f"### Geometric mean over {', '.join(TABLES)}",
            display.markdown(display.geometric_means(gains, arm), arm),
            "### The lowest gain on any one table",
            display.markdown(lowest, [*arm, "table"]),
        ]
    )
