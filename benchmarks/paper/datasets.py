"""The paper's public and synthetic tables, as number features and a label."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from benchmarks.synthetic import synthetic_table


@dataclass(frozen=True)
class Dataset:
    """Features, which may have nulls, and a 0/1 label. Rows are numbered from 0."""

    name: str
    features: pd.DataFrame
    label: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.features)

    def split(self, *sizes: int) -> list[Dataset]:
        """Disjoint random parts, each in the table's order."""
        order = np.random.default_rng(0).permutation(len(self))
        parts = map(np.sort, np.split(order, np.cumsum(sizes))[:-1])
        return [
            Dataset(self.name, self.features.iloc[rows].reset_index(drop=True), self.label[rows])
            for rows in parts
        ]

    def standardised(self, like: Dataset | None = None) -> NDArray[np.float64]:
        """The varying columns, centred, scaled and imputed by their own moments or another's."""
        known = (like or self).features
        known = known.loc[:, known.std() > 0]
        scaled = (self.features[known.columns] - known.mean()) / known.std()
        return np.ascontiguousarray(scaled.fillna(0), np.float64)


@dataclass(frozen=True)
class Source:
    file: str
    target: str
    positive: Callable[[pd.Series], pd.Series]


PUBLIC = {
    "Credit card": Source("credit_card_default", "default payment next month", lambda y: y == 1),
    "MAGIC": Source("magic", "class", lambda y: y == "h"),
    "EEG": Source("eeg_eye_state", "eyeDetection", lambda y: y == 1),
    "Epileptic": Source("epileptic_seizure", "y", lambda y: y == 1),
    "HIGGS": Source("higgs_7500", "label", lambda y: y == 1),
    "Online news": Source("online_news_first9874", "shares", lambda y: y > y.median()),
    "APS": Source("aps_failure_subset", "class", lambda y: y == "pos"),
}


def load_public(folder: Path) -> dict[str, Dataset]:
    datasets = {}
    for name, source in PUBLIC.items():
        table = pd.read_parquet(folder / f"{source.file}.parquet").reset_index(drop=True)
        label = source.positive(table.pop(source.target)).to_numpy(np.int64)
        features = table.select_dtypes("number").drop(columns="ID", errors="ignore")
        datasets[name] = Dataset(name, features, label)
    return datasets


def mixture(rows: int) -> Dataset:
    """The 30 features of the paper's section 3.1."""
    table = synthetic_table(rows).to_pandas()
    return Dataset("Synthetic 30", table.drop(columns=["id", "y"]), table["y"].to_numpy(np.int64))


def interactions(rows: int) -> Dataset:
    """Section 3.1.1: 50 Gaussian features, their 1,225 products and their 50 sines."""
    rng = np.random.default_rng(0)
    label = rng.random(rows) < 0.1
    base = rng.standard_normal((rows, 50))
    base[label] = 0.5 + np.sqrt(1.2) * base[label]
    left, right = np.triu_indices(50, 1)
    features = pd.DataFrame(np.hstack([base, base[:, left] * base[:, right], np.sin(base)]))
    return Dataset("Synthetic 1,325", features.add_prefix("x"), label.astype(np.int64))
