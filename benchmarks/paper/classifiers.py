"""The paper's five classifiers, trained on samples and tested on rows that no sampler saw."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, f1_score, recall_score, roc_auc_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC
from xgboost import XGBClassifier

from benchmarks.paper import display, samplers
from benchmarks.paper.datasets import Dataset, interactions

SEEDS = 10
LARGE_SEEDS = 3  # The rule keeps most of the table, so its fits are slow and vary little.
RATE = 0.1
COMPONENTS = 0.7
MEASURES = ["AUC", "accuracy", "F1", "TPR", "FPR"]
ALL = "mean of the five"


def measure(public: dict[str, Dataset], seeds: int) -> pd.DataFrame:
    splits = [
        public["Credit card"].split(10_000, 4_000),
        public["APS"].split(6_000, 3_000),
        interactions(5_000).split(4_000, 1_000),
    ]
    return pd.DataFrame(row for train, test in splits for row in _measure_task(train, test, seeds))


def _measure_task(train: Dataset, test: Dataset, seeds: int) -> Iterator[dict[str, Any]]:
    known, unseen = train.standardised(), test.standardised(like=train)

    @cache
    def evaluate(rows: tuple[int, ...]) -> dict[str, dict[str, float]]:
        features, label = known[list(rows)], train.label[list(rows)]
        return {
            name: _test(model.fit(features, label), unseen, test.label)
            for name, model in _models().items()
        }

    for seed in range(seeds):
        draws = {
            samplers.RANDOM: samplers.random(train, RATE, seed),
            samplers.EQUAL: samplers.paper_strata(train, RATE, seed, COMPONENTS),
            samplers.DEFAULT: samplers.default(train, RATE, seed, sees_label=True),
        }
        if seed < LARGE_SEEDS:
            rule = draws[samplers.PAPER] = samplers.paper_rule(train, RATE, seed, COMPONENTS)
            draws[samplers.MATCHED] = samplers.random_rows(train, len(rule.rows), seed)
        for sampler, draw in draws.items():
            scores = evaluate(tuple(draw.rows))
            trial = {"table": train.name, "sampler": sampler, "rows": f"{len(draw.rows):,}"}
            for name, figures in {**scores, ALL: pd.DataFrame(scores).mean(axis=1)}.items():
                yield {**trial, "classifier": name, **figures}


def _models() -> dict[str, Any]:
    """The paper gives no settings. These are the libraries' own, with smaller ensembles."""
    return {
        "logistic": LogisticRegression(max_iter=2000),
        "kNN": KNeighborsClassifier(),
        "random forest": RandomForestClassifier(50, random_state=0),
        "SVM": SVC(),
        "XGBoost": XGBClassifier(n_estimators=50, max_bin=64, n_jobs=1),
    }


def _test(model: Any, features: np.ndarray, label: np.ndarray) -> dict[str, float]:
    if isinstance(model, SVC):
        score = model.decision_function(features)
    else:
        score = model.predict_proba(features)[:, 1] - 0.5
    predicted = score > 0
    return {
        "AUC": roc_auc_score(label, score),
        "accuracy": accuracy_score(label, predicted),
        "F1": f1_score(label, predicted, zero_division=0),
        "TPR": recall_score(label, predicted),
        "FPR": predicted[label == 0].mean(),
    }


def present(results: pd.DataFrame, out: Path) -> str:
    arm = ["table", "classifier", "sampler", "rows"]
    scores = display.means(results, arm, MEASURES)
    pooled = scores["classifier"] == ALL
    tasks = scores[~pooled & (scores["measure"] == "AUC")].groupby("table", sort=False)
    axes = display.panels(list(results["table"].unique()), 3.6)
    for panel, (_, task) in zip(axes, tasks, strict=True):
        display.dots(panel, task, "classifier")
        panel.set_xlabel("AUC on the test rows")
    display.save(axes, out / "classifiers.png")
    each = scores[~pooled].sort_values(["table", "classifier"], kind="stable")
    return "\n\n".join(
        [
            "## Classifiers",
            "### Mean of the five",
            display.markdown(scores[pooled], ["table", "sampler", "rows"]),
            "### Each classifier",
            display.markdown(each, arm),
        ]
    )
