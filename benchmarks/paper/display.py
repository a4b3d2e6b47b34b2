"""Means with their standard errors, as Markdown tables and as plots."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator
from PIL import Image

from benchmarks.paper import samplers

COLOURS = {
    samplers.RANDOM: "#6b7280",
    samplers.EQUAL: "#e69f00",
    samplers.DEFAULT: "#2563c9",
    samplers.MATCHED: "#b8bec8",
    samplers.PAPER: "#c2410c",
    samplers.WEIGHTED: "#a855f7",
}


def means(results: pd.DataFrame, by: Sequence[str], values: Sequence[str]) -> pd.DataFrame:
    """One row for each group and "measure", with its "mean" and standard "error" over seeds."""
    long = results.melt(list(by), list(values), "measure")
    groups = long.groupby([*by, "measure"], sort=False)["value"]
    return groups.agg(mean="mean", error="sem").reset_index()


def gains(results: pd.DataFrame, by: Sequence[str], metrics: Sequence[str]) -> pd.DataFrame:
    """Random's error over the sample's. Errors are averaged first, and then inverted."""
    ratios = means(results, by, [f"{metric} ratio" for metric in metrics])
    return ratios.assign(
        measure=ratios["measure"].str.removesuffix(" ratio"),
        mean=1 / ratios["mean"],
        error=ratios["error"] / ratios["mean"] ** 2,
    )


def geometric_means(estimates: pd.DataFrame, by: Sequence[str]) -> pd.DataFrame:
    """Over the tables that have a figure. The error is that of the seeds, for these tables."""
    logs = estimates.dropna().eval("log = log(mean)\nvariance = (error / mean) ** 2")
    groups = logs.groupby([*by, "measure"], sort=False)
    mean = np.exp(groups["log"].mean())
    error = mean * np.sqrt(groups["variance"].sum()) / groups.size()
    return pd.DataFrame({"mean": mean, "error": error}).reset_index()


def cell(mean: float, error: float) -> str:
    """The mean, to the place of its error's first two digits or to four digits of its own."""
    if np.isnan(mean):
        return ""
    if not error > 1e-5 * abs(mean):
        return f"{mean:,.0f}" if abs(mean) >= 100 else f"{mean:.3g}"
    if 0 < abs(mean) < 1e-4:
        return f"{mean:.1e} ({error:.0e})"
    places = max(min(1 - _magnitude(error), 3 - _magnitude(mean or error)), 0)
    return f"{mean:,.{places}f} ({error:,.{places}f})"


def markdown(
    estimates: pd.DataFrame,
    rows: Sequence[str],
    columns: str = "measure",
    wording: Callable[[float, float], str] = cell,
) -> str:
    headings = list(estimates[columns].unique())
    lines = [[*rows, *headings], ["---"] * len(rows) + ["--:"] * len(headings)]
    for labels, group in estimates.groupby(list(rows), sort=False):
        cells = dict(zip(group[columns], map(wording, group["mean"], group["error"]), strict=True))
        lines.append([*labels, *(cells.get(heading, "") for heading in headings)])
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def panels(titles: Sequence[str], height: float, *, share_rows: bool = True) -> list[Axes]:
    figure = Figure((9, height), layout="constrained")
    axes = list(figure.subplots(1, len(titles), sharey=share_rows, squeeze=False)[0])
    for panel, title in zip(axes, titles, strict=True):
        panel.set_title(title, fontsize=10)
        panel.spines[["top", "right"]].set_visible(False)
        panel.tick_params(labelsize=8, which="both")
        panel.xaxis.label.set_fontsize(8)
        panel.grid(axis="x", color="#e8eaee")
    return axes


def dots(panel: Axes, estimates: pd.DataFrame, rows: str) -> None:
    """A line for each of `rows`, with a dot and two standard errors for each sampler."""
    names = list(estimates[rows].unique())
    groups = estimates.groupby("sampler", sort=False)
    for offset, (sampler, group) in zip(np.linspace(-0.25, 0.25, len(groups)), groups, strict=True):
        places = [names.index(name) + offset for name in group[rows]]
        style = {"fmt": "o", "markersize": 4, "color": COLOURS[sampler], "label": sampler}
        panel.errorbar(group["mean"], places, xerr=2 * group["error"], **style)
    panel.set_yticks(range(len(names)), names)
    panel.set_ylim(len(names) - 0.5, -0.5)
    panel.hlines(
        np.arange(1, len(names)) - 0.5, 0, 1, "#e8eaee", transform=panel.get_yaxis_transform()
    )


def plain_log_ticks(axis: Axis) -> None:
    low, high = axis.get_view_interval()
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter("{x:g}")


def save(axes: Sequence[Axes], path: Path) -> None:
    """With one legend for all the panels, and a palette that keeps the file small."""
    figure = axes[0].figure
    assert isinstance(figure, Figure)
    entries = {
        label: handle
        for panel in axes
        for handle, label in zip(*panel.get_legend_handles_labels(), strict=True)
    }
    figure.legend(
        entries.values(), entries, loc="outside lower center", ncols=6, frameon=False, fontsize=8
    )
    figure.savefig(path, dpi=150)
    picture = Image.open(path).convert("RGB")
    picture.quantize(256).save(path, optimize=True)


def _magnitude(value: float) -> int:
    return int(np.floor(np.log10(abs(value))))
