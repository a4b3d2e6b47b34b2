"""Measure how well samples answer GROUP BY queries, filters and regressions.

    python -m benchmarks.queries TABLE.parquet ... [--rate 0.05] [--seeds 4] [--pipeline]

Each query runs on the table and on a sample, with pandas and NumPy alone. A figure is a gain: the
squared error of random samples of the same size, over that of the default sample. Each query counts
once, and a result row is scored only if it expects 20 sampled rows.
"""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Callable
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd

import pcaqs_airflow

FEWEST_ROWS = 20
MOST_GROUPS = 120
FILTERS = 100
RANDOM_SAMPLES = 40

Query = Callable[[pd.DataFrame], np.ndarray]


class Workload:
    """Queries for one table. They run on `prepare`d rows."""

    def __init__(self, table: pd.DataFrame, rate: float) -> None:
        distinct = table.nunique(dropna=False)
        self._levels = {
            c: pd.Index(table[c].unique()) for c in table if 1 < distinct[c] <= MOST_GROUPS
        }
        numbers = [c for c in table if distinct[c] > 20 and _is_number(table[c])]
        self._limits = table[numbers].astype(float).quantile([0.001, 0.5, 0.999])
        self.rows = self.prepare(table)
        self._fewest = FEWEST_ROWS / rate
        self._groups = [c for c in self.rows if c[0] == "group"]
        self._numbers = [c for c in self.rows if c[0] == "number"]
        rng = np.random.default_rng(0)
        self.queries = {
            "averages": [
                self._average(g, n) for g in self._groups for n in self._numbers if g[1] != n[1]
            ],
            "two-way counts": [self._counts(*pair) for pair in combinations(self._groups, 2)],
            "filters": [self._filter(rng) for _ in range(FILTERS)],
            "regressions": [self._regression(number) for number in self._numbers[:4]],
        }
        self._truths = {kind: [q(self.rows) for q in some] for kind, some in self.queries.items()}

    def prepare(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Number the groups, and clip and fill the numbers."""
        columns = {("group", c): levels.get_indexer(rows[c]) for c, levels in self._levels.items()}
        for name, (low, median, high) in self._limits.items():
            columns["number", name] = (
                rows[name].astype(float).clip(low, high).fillna(median).to_numpy()
            )
        return pd.DataFrame(columns)

    def squared_errors(self, samples: list[pd.DataFrame]) -> dict[str, list[np.ndarray]]:
        """For each query, the mean squared error in each row of its result."""
        return {
            kind: [
                np.mean([(query(sample) - truth) ** 2 for sample in samples], axis=0)
                for query, truth in zip(queries, self._truths[kind], strict=True)
            ]
            for kind, queries in self.queries.items()
        }

    def _average(self, group: tuple, number: tuple) -> Query:
        sizes = np.bincount(self.rows[group])
        scored = sizes >= self._fewest

        def average(rows: pd.DataFrame) -> np.ndarray:
            sums, counts = (np.bincount(rows[group], w, len(sizes)) for w in (rows[number], None))
            return sums[scored] / np.maximum(counts[scored], 1)

        return average

    def _counts(self, first: tuple, second: tuple) -> Query:
        def counts(rows: pd.DataFrame) -> np.ndarray:
            return np.bincount(rows[first] * MOST_GROUPS + rows[second], minlength=MOST_GROUPS**2)

        scored = counts(self.rows) >= self._fewest
        return lambda rows: counts(rows)[scored] / len(rows)

    def _filter(self, rng: np.random.Generator) -> Query:
        """The share of rows in a random row's group, or below its value, in two columns."""
        columns = [self.rows.columns[i] for i in rng.permutation(self.rows.shape[1])[:2]]
        values = [self.rows[column].iloc[rng.integers(len(self.rows))] for column in columns]

        def share(rows: pd.DataFrame) -> np.ndarray:
            tests = [
                rows[c] == v if c[0] == "group" else rows[c] <= v
                for c, v in zip(columns, values, strict=True)
            ]
            return np.logical_and.reduce(tests).mean(keepdims=True)

        scored = share(self.rows) * len(self.rows) >= self._fewest
        return lambda rows: share(rows)[scored]

    def _regression(self, outcome: tuple) -> Query:
        """Least squares of one number on the other numbers."""
        inputs = [number for number in self._numbers if number != outcome]
        scales = self.rows[inputs].std().to_numpy() + 1e-12

        def coefficients(rows: pd.DataFrame) -> np.ndarray:
            design = (rows[inputs] - rows[inputs].mean()).to_numpy() / scales
            return np.linalg.lstsq(design, rows[outcome].to_numpy(), rcond=1e-4)[0]

        return coefficients


def _is_number(column: pd.Series) -> bool:
    return column.dtype.kind in "iuf" or pd.api.types.infer_dtype(column) == "decimal"


def through_pipeline(path: Path, rate: float, seed: int) -> pd.DataFrame:
    with tempfile.TemporaryDirectory() as folder:
        destination = f"{folder}/sample.parquet"
        pcaqs_airflow.run(str(path), destination, rate=rate, seed=seed, workdir=f"{folder}/work")
        return pd.read_parquet(destination)


def gains(path: Path, rate: float, seeds: int, pipeline: bool) -> dict[str, float]:
    table = pd.read_parquet(path)
    workload = Workload(table, rate)
    samples = [
        through_pipeline(path, rate, seed)
        if pipeline
        else pcaqs_airflow.sample(table, rate, seed=seed)
        for seed in range(seeds)
    ]
    ours = workload.squared_errors([workload.prepare(sample) for sample in samples])
    chance = workload.squared_errors(
        [workload.rows.sample(len(samples[0]), random_state=s) for s in range(RANDOM_SAMPLES)]
    )
    results = {}
    for kind in ours:
        varying = [
            (a[b > 1e-20], b[b > 1e-20]) for a, b in zip(ours[kind], chance[kind], strict=True)
        ]
        results[kind] = 1 / np.mean([np.mean(a / b) for a, b in varying if len(b)] or np.nan)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tables", nargs="+", type=Path)
    parser.add_argument("--rate", type=float, default=0.05)
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--pipeline", action="store_true", help="sample the file, not a data frame")
    options = parser.parse_args()
    results = pd.DataFrame(
        {p.stem: gains(p, options.rate, options.seeds, options.pipeline) for p in options.tables}
    ).T
    results.loc["geometric mean"] = np.exp(np.log(results).mean())
    print(results.round(1).to_string())


if __name__ == "__main__":
    main()
