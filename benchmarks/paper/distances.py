"""The paper's distance tables: its Table 3, and its appendix."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd

from benchmarks.paper import display, samplers
from benchmarks.paper.datasets import PUBLIC, Dataset, interactions, mixture
from benchmarks.paper.samplers import Components, Draw
from benchmarks.paper.scoring import LABEL_JS, METRICS, BatchScorer

SEEDS = 8
RATES = (0.01, 0.05, 0.1)
MAIN_RATE = 0.05


def measure(public: dict[str, Dataset], seeds: int) -> pd.DataFrame:
    return pd.concat(
        [
            *(_measure_table(data, RATES, (2, 10, 0.7), seeds) for data in public.values()),
            _measure_table(mixture(20_000), [MAIN_RATE], (3, 5, 10, 0.7), seeds),
            _measure_table(interactions(6_000), [MAIN_RATE], [0.7], seeds),
        ],
        ignore_index=True,
    )


def _measure_table(
    data: Dataset, rates: Sequence[float], choices: Sequence[Components], seeds: int
) -> pd.DataFrame:
    labels, draws = [], []
    for rate in rates:
        for seed in range(seeds):
            for sampler, components, draw in _draws(data, rate, seed, choices):
                labels.append((data.name, f"{rate:.0%}", sampler, components))
                draws.append(draw)
    described = pd.DataFrame(labels, columns=["table", "rate", "sampler", "components"])
    return described.join(BatchScorer(data).score(draws))


def _draws(
    data: Dataset, rate: float, seed: int, choices: Sequence[Components]
) -> Iterator[tuple[str, str, Draw]]:
    yield samplers.RANDOM, "", samplers.random(data, rate, seed)
    for components in choices:
        name = samplers.name_components(components)
        rule = samplers.paper_rule(data, rate, seed, components)
        yield samplers.PAPER, name, Draw(rule.rows)
        yield samplers.WEIGHTED, name, rule
        yield samplers.EQUAL, name, samplers.paper_strata(data, rate, seed, components)
    yield samplers.DEFAULT, "", samplers.default(data, rate, seed)


def present(results: pd.DataFrame, out: Path) -> str:
    arm = ["rate", "sampler", "components"]
    gains = display.gains(results, ["table", *arm], METRICS)
    at_main_rate = gains[gains["rate"] == f"{MAIN_RATE:.0%}"]
    _plot(at_main_rate, out / "distances.png")
    public = gains["table"].isin(PUBLIC)
    sections = [
        "## Gain over a random sample of the same size",
        "### Geometric mean over the public tables",
        "A table that the rule keeps whole has no gain, and is left out of that mean.",
        display.markdown(display.geometric_means(gains[public], arm), arm),
        "### Synthetic tables",
        display.markdown(gains[~public], ["table", *arm]),
        "## Distances from the whole table",
    ]
    for name, table in results.groupby("table", sort=False):
        errors = display.means(table, arm, ["rows", *METRICS, LABEL_JS])
        sections += [f"### {name}", display.markdown(errors, arm)]
    return "\n\n".join(sections)


def _plot(gains: pd.DataFrame, path: Path) -> None:
    titles = {"energy": "Energy distance", "mmd": "Squared MMD", "kl": "Column KL"}
    shown = gains[
        gains["sampler"].isin([samplers.RANDOM, samplers.EQUAL, samplers.DEFAULT])
        & gains["components"].isin(["", samplers.name_components(0.7)])
    ]
    axes = display.panels(list(titles.values()), 3.9)
    for panel, metric in zip(axes, titles, strict=True):
        display.dots(panel, shown[shown["measure"] == metric], "table")
        panel.axvline(1, color="black", linewidth=0.6)
        panel.set(xscale="log", xlabel=f"gain over random, at {MAIN_RATE:.0%}")
        display.plain_log_ticks(panel.xaxis)
    display.save(axes, path)
