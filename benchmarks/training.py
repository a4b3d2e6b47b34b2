"""Measure how many random rows a sample is worth when it trains a model.

    pip install xgboost-cpu
    python -m benchmarks.training TABLE.parquet:COLUMN ... [--rate 0.0625] [--seeds 4]

A worth of 2 means that a random sample needs twice the rows to train as good a model. It is read
off a power law through the excess loss of random samples of 1, 2 and 4 times the size, over that of
a model fitted to all training rows. Random samples of classes are stratified. Write COLUMN=VALUE to
predict whether the column has that value.

Trees are scored on 30% of the rows, which no sample sees. The linear model is scored on the rows
that the sample came from, because its excess loss on unseen rows is smaller than that loss's noise.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import xgboost
from sklearn import ensemble, linear_model, metrics, model_selection

import pcaqs_airflow

MODELS = ("linear", "boosted", "XGBoost")
METHODS = {"default": (False, False), "target": (True, False), "importance": (True, True)}
RANDOM_SAMPLES = {1: 12, 2: 6, 4: 3}  # By multiple of the size.


class Task:
    """A table, split into training and test rows, and the models to train on it."""

    def __init__(self, table: pd.DataFrame, target: str) -> None:
        table = table.dropna(subset=target).sample(frac=1, random_state=0, ignore_index=True)
        self.train = table.head(len(table) * 7 // 10)
        self.has_classes = table[target].nunique() == 2
        self.labels = (
            pd.factorize(table[target])[0] if self.has_classes else table[target].to_numpy(float)
        )
        inputs = table.drop(columns=target)
        numbers, others = inputs.select_dtypes("number"), inputs.select_dtypes(exclude="number")
        others = others.loc[:, others.nunique() <= 120]
        flags = [pd.get_dummies(others[name]) for name in others]
        design = pd.concat([numbers, *flags], axis=1, ignore_index=True).astype(np.float32)
        self.design = ((design - design.mean()) / design.std()).fillna(0).clip(-5, 5).to_numpy()
        self.codes = np.column_stack(
            [numbers, *(pd.factorize(others[c])[0] for c in others)]
        ).astype(float)

    def losses(self, rows: np.ndarray, weights: pd.Series | None = None) -> np.ndarray:
        """The loss of each model, when it is trained on these rows."""
        boosting = {"max_iter": 80, "max_depth": 4, "early_stopping": False}
        extreme = {"n_estimators": 100, "max_depth": 4, "learning_rate": 0.1, "n_jobs": 1}
        if self.has_classes:
            linear = linear_model.LogisticRegression(C=0.3, max_iter=500)
            trees = (
                ensemble.HistGradientBoostingClassifier(**boosting),
                xgboost.XGBClassifier(**extreme),
            )
        else:
            linear = linear_model.Ridge(3)
            trees = (
                ensemble.HistGradientBoostingRegressor(**boosting),
                xgboost.XGBRegressor(**extreme),
            )
        seen, unseen = slice(len(self.train)), slice(len(self.train), None)
        scaled = None if weights is None else weights.to_numpy() / weights.mean()
        losses = []
        for model, inputs, scored in [
            (linear, self.design, seen),
            *((t, self.codes, unseen) for t in trees),
        ]:
            model.fit(inputs[rows], self.labels[rows], sample_weight=scaled)
            if self.has_classes:
                losses.append(
                    metrics.log_loss(self.labels[scored], model.predict_proba(inputs[scored]))
                )
            else:
                losses.append(
                    metrics.mean_squared_error(self.labels[scored], model.predict(inputs[scored]))
                )
        return np.array(losses)

    def random_losses(self, rate: float, samples: int) -> np.ndarray:
        rows = np.arange(len(self.train))
        strata = self.labels[rows] if self.has_classes else None
        parts = (
            model_selection.train_test_split(
                rows, train_size=rate, stratify=strata, random_state=seed
            )
            for seed in range(samples)
        )
        return np.mean([self.losses(part[0]) for part in parts], axis=0)


def worths(name: str, rate: float, seeds: int) -> pd.Series:
    path, _, column = name.rpartition(":")
    target, _, value = column.partition("=")
    table = pd.read_parquet(path).drop(columns="ID", errors="ignore")
    if value:
        table[target] = table[target].astype(str) == value
    task = Task(table, target)
    best = task.losses(np.arange(len(task.train)))
    curve = [task.random_losses(rate * k, count) - best for k, count in RANDOM_SAMPLES.items()]
    slopes = np.polyfit(np.log(list(RANDOM_SAMPLES)), np.log(curve), 1)[0]

    results = {}
    for method, (guided, importance) in METHODS.items():
        options = {"target": target, "importance": importance} if guided else {}
        samples = (pcaqs_airflow.sample(task.train, rate, seed=s, **options) for s in range(seeds))
        losses = [task.losses(s.index.to_numpy(), s.get("sample_weight")) for s in samples]
        # A sample can be worth no more than all training rows.
        excess = np.maximum(np.mean(losses, axis=0) - best, 1e-12)
        worth = np.minimum((excess / curve[0]) ** (1 / slopes), 1 / rate)
        results |= {(method, model): each for model, each in zip(MODELS, worth, strict=True)}
    return pd.Series(results, name=Path(path).stem)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tasks", nargs="+", metavar="TABLE.parquet:COLUMN")
    parser.add_argument("--rate", type=float, default=1 / 16)
    parser.add_argument("--seeds", type=int, default=4)
    options = parser.parse_args()
    results = pd.DataFrame([worths(name, options.rate, options.seeds) for name in options.tasks])
    results.loc["geometric mean"] = np.exp(np.log(results).mean())
    print(results.round(2).to_string())


if __name__ == "__main__":
    main()
