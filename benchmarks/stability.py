"""How many sampled keys survive a refresh, and what that costs in fidelity.

    python -m benchmarks.stability

The table is 20,000 rows of the synthetic one, sampled at 5% through the whole pipeline.
"""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import pcaqs_airflow
from benchmarks.exact import ExactScorer
from benchmarks.synthetic import synthetic_table

ROWS, SEEDS = 20_000, 16
METHODS: dict[str, dict[str, Any]] = {
    "`balanced`": {},
    "`random`, with `key`": {"selection": "random"},
    "`random`, with `key` and `reuse`": {"selection": "random", "reuse": True},
}


def refreshes(sources: list[pd.DataFrame], **options: Any) -> list[pd.DataFrame]:
    """The samples of one job, run on each source in turn."""
    with tempfile.TemporaryDirectory() as folder:
        source, sample = Path(folder, "source.parquet"), Path(folder, "sample.parquet")
        samples = []
        for frame in sources:
            frame.to_parquet(source, index=False)
            pcaqs_airflow.run(source, sample, workdir=Path(folder, "runs"), rate=0.05, **options)
            samples.append(pd.read_parquet(sample))
        return samples


def main() -> None:
    appended = synthetic_table(ROWS + ROWS // 100).to_pandas()
    table = appended[:ROWS]
    scorer = ExactScorer(table.drop(columns="id"))
    print("| Selection | Keys kept: reordered | 1% appended | Energy gain | MMD gain |")
    print("|---|---|---|---|---|")
    for name, options in METHODS.items():
        figures = []
        for seed in range(SEEDS):
            sources = [table, table.sample(frac=1, random_state=seed), appended]
            first, *later = refreshes(sources, key="id", seed=seed, **options)
            errors = scorer.errors(first)
            kept = [first["id"].isin(sample["id"]).mean() for sample in later]
            figures.append([*kept, errors["energy"], errors["mmd"]])
        mean, least = np.mean(figures, axis=0), np.min(figures, axis=0)
        shares = [f"{mean[place]:.1%} (least {least[place]:.1%})" for place in (0, 1)]
        print(f"| {name} | {' | '.join(shares)} | {1 / mean[2]:.1f} | {1 / mean[3]:.1f} |")


if __name__ == "__main__":
    main()
