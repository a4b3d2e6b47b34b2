"""Results as people read them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

_METRIC_NAMES = {"energy": "energy distance", "mmd": "MMD", "kl": "KL"}


def describe_run(result: Mapping[str, Any]) -> str:
    """The verdict of a run that passed, and where its files are."""
    gains = ", ".join(
        f"{label} {_gain(result['metrics'], name)}" for name, label in _METRIC_NAMES.items()
    )
    place = result["destination"]
    return "\n".join(
        [
            f"Verdict: passed, with {result['rows']:,} of {result['source_rows']:,} rows",
            f"Gain over a random sample: {gains}",
            f"Sample: {place}" if result["published"] else f"Not published: {place} is newer",
            f"Report: {result['report']}",
        ]
    )


def describe_history(runs: Sequence[Mapping[str, Any]]) -> str:
    """A table for each job, with the reasons below each run that was refused or failed."""
    blocks = []
    for job in dict.fromkeys(run["job"] for run in runs):
        mine = [run for run in runs if run["job"] == job]
        rows: list[tuple[str, ...]] = [
            ("run", "as of", "status", "rows", "source rows", "energy gain", "MMD gain", "tags")
        ]
        rows += [_history_row(run) for run in mine]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        for place, run in enumerate(mine, start=1):
            lines[place] += "".join(f"\n    {reason}" for reason in run["reasons"])
        title = next((run["destination"] for run in mine if run["destination"]), "nothing")
        blocks.append("\n".join([f"Job {job}, which publishes {title}", *lines]))
    return "\n\n".join(blocks)


def _history_row(run: Mapping[str, Any]) -> tuple[str, ...]:
    return (
        run["run"],
        run["as_of"][:19].replace("T", " "),
        run["status"] + (" (current)" if run["current"] else ""),
        f"{run['rows']:,}" if run["rows"] else "-",
        f"{run['source_rows']:,}" if run["source_rows"] else "-",
        _gain(run["metrics"], "energy"),
        _gain(run["metrics"], "mmd"),
        ", ".join(run["tags"]),
    )


def _gain(metrics: Mapping[str, Any] | None, name: str) -> str:
    gain = (metrics or {}).get(name, {}).get("gain")
    return "-" if gain is None else f"{gain:,.1f}x"
