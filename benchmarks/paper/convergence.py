"""How errors fall as the sample grows, against the rates of the paper's Table 2."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import ot
import pandas as pd
from numpy.typing import NDArray
from scipy.stats import linregress
from sklearn.decomposition import PCA

from benchmarks.paper import display, samplers
from benchmarks.paper.datasets import Dataset, mixture
from benchmarks.paper.scoring import BatchScorer

SEEDS = 8
ROWS = 4_096  # Exact transport is what limits it.
SIZES = (64, 128, 256, 512)
COMPONENTS = 2
# The rate needs a positive density, and the outer tenth ends in the gap between the two classes.
LEVELS = np.linspace(0.15, 0.85, 15)

QUANTILES, KL = "Quantile error", "Column KL"
PLANE, SPACE = "W2, 2 components", "W2, 30 columns"
CLAIMED_SLOPES = {QUANTILES: -1 / 2, KL: -1, PLANE: -1 / 2, SPACE: -1 / 30}


def measure(public: dict[str, Dataset], seeds: int) -> pd.DataFrame:
    data = mixture(ROWS)
    points = data.standardised()
    scores = PCA(COMPONENTS).fit_transform(points)
    quantiles = np.quantile(scores, LEVELS, axis=0)
    results, draws = [], []
    for size in SIZES:
        for seed in range(seeds):
            rate = size / ROWS
            rule = samplers.paper_rule(data, rate, seed, COMPONENTS)
            for sampler, draw in {
                samplers.RANDOM: samplers.random(data, rate, seed),
                samplers.PAPER: samplers.Draw(rule.rows),
                samplers.EQUAL: samplers.paper_strata(data, rate, seed, COMPONENTS),
                samplers.DEFAULT: samplers.default(data, rate, seed),
            }.items():
                gaps = np.quantile(scores[draw.rows], LEVELS, axis=0) - quantiles
                errors = {
                    QUANTILES: np.abs(gaps).max(),
                    PLANE: _wasserstein(scores[draw.rows], scores),
                    SPACE: _wasserstein(points[draw.rows], points),
                }
                results.append({"sampler": sampler, "rows": len(draw.rows), **errors})
                draws.append(draw)
    return pd.DataFrame(results).assign(**{KL: BatchScorer(data).score(draws)["kl"]})


def _wasserstein(sample: NDArray[np.float64], table: NDArray[np.float64]) -> float:
    return float(np.sqrt(ot.emd2([], [], ot.dist(sample, table), numItermax=10**8)))


def present(results: pd.DataFrame, out: Path) -> str:
    errors = display.means(results, ["sampler", "rows"], list(CLAIMED_SLOPES))
    _plot(errors, out / "convergence.png")
    slopes = [("claimed", measure, slope, 0) for measure, slope in CLAIMED_SLOPES.items()]
    for sampler, group in results.groupby("sampler", sort=False):
        for measure in CLAIMED_SLOPES:
            line = linregress(np.log(group["rows"]), np.log(group[measure]))
            slopes.append((sampler, measure, line.slope, line.stderr))
    estimates = pd.DataFrame(slopes, columns=["sampler", "measure", "mean", "error"])
    return "\n\n".join(
        [
            "## Convergence",
            display.markdown(errors, ["sampler", "rows"]),
            "### Slope of log error against log rows",
            display.markdown(estimates, ["sampler"]),
        ]
    )


def _plot(errors: pd.DataFrame, path: Path) -> None:
    axes = display.panels(list(CLAIMED_SLOPES), 2.9, share_rows=False)
    for panel, (measure, slope) in zip(axes, CLAIMED_SLOPES.items(), strict=True):
        curves = errors[errors["measure"] == measure]
        for sampler, curve in curves.groupby("sampler", sort=False):
            style: dict[str, Any] = {
                "fmt": "o-",
                "markersize": 3,
                "color": display.COLOURS[sampler],
            }
            panel.errorbar(curve["rows"], curve["mean"], 2 * curve["error"], label=sampler, **style)
        claimed = curves["mean"].iloc[0] * (np.array(SIZES) / SIZES[0]) ** slope
        panel.plot(SIZES, claimed, "k:", label="claimed slope")
        panel.set(xscale="log", yscale="log", xlabel="rows kept")
        display.plain_log_ticks(panel.xaxis)
        display.plain_log_ticks(panel.yaxis)
    display.save(axes, path)
