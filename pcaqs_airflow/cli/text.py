"""Results as people read them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pcaqs_airflow.pipeline.plan import Plan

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
        lines = _aligned(rows)
        for place, run in enumerate(mine, start=1):
            lines[place] += "".join(f"\n    {reason}" for reason in run["reasons"])
        title = next((run["destination"] for run in mine if run["destination"]), "nothing")
        blocks.append("\n".join([f"Job {job}, which publishes {title}", *lines]))
    return "\n\n".join(blocks)


def describe_plan(plan: Plan) -> str:
    """A dry run's findings, with its estimates last."""
    reads = plan.reads
    copied = f"{reads.rows_copied:,} rows, about {_megabytes(reads.bytes_copied)}, to the workdir"
    lines = [
        f"Source: {plan.source}, with {plan.source_rows:,} rows",
        f"Reads: {reads.rows_read:,} rows, about {_megabytes(reads.bytes_read)}",
        f"Copies: {copied if reads.rows_copied else 'nothing; the source is read in place'}",
        *([f"Sample: about {plan.rows:,} rows"] if plan.rows else []),
        *([f"Destination: {plan.destination}", f"Replaces: {plan.replaces}"] * bool(plan.replaces)),
        *plan.notes,
    ]
    columns = [(name, each["type"][:30], each["role"]) for name, each in plan.columns.items()]
    blocks = [lines, _aligned([("column", "type", "role"), *columns])]
    blocks += [["SQL:", *reads.sql]] if reads.sql else []
    blocks += [_estimates(plan)] if plan.estimates else []
    return "\n\n".join(map("\n".join, blocks))


def _estimates(plan: Plan) -> list[str]:
    def error(ours: float | None, random: float | None) -> str:
        return "-" if ours is None or random is None else f"{100 * ours:.2g}% ({100 * random:.2g}%)"

    rows = [("rows", "totals", "group averages", plan.loss or "")]
    rows += [
        (
            f"{size.rows:,}" + "*" * size.extrapolated,
            error(size.total_error, size.random_total_error),
            error(size.group_error, size.random_group_error),
            f"{size.model_loss:.4g}" if size.model_loss is not None else "-" * bool(plan.loss),
        )
        for size in plan.estimates
    ]
    title = f"Estimates from a pilot of {plan.pilot_rows:,} rows: typical error (a random sample's)"
    footnote = "* The pilot is too small for this size, so the gain of a smaller one is assumed."
    return [title, *_aligned(rows), *[footnote] * plan.estimates[-1].extrapolated]


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"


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


def describe_rollback(result: dict[str, Any]) -> str:
    """What the destination now holds or, for single partitions, what happened to each."""
    destination = result["destination"]
    if "restored" not in result:
        return f"{destination} now holds the {result['rows']:,} rows of run {result['run']}."
    undone = (result["replaced"] or "").partition("/")[2]
    what = f"the publication of run {undone} is undone" if undone else "a run is published again"
    changes = {f"Restored from run {run}": keys for run, keys in result["restored"].items()}
    changes["Removed"] = result["removed"]
    lines = [f"{change}: {', '.join(keys)}" for change, keys in changes.items() if keys]
    return "\n".join([f"In {destination}, {what}.", *(lines or ["No partition has changed."])])
