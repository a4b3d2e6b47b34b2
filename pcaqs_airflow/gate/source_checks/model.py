"""What the source checks found, as the report holds it."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Trend:
    """One statistic in each earlier batch, oldest first, and last in this run's batch.

    Attributes:
        statistic: What the values are, such as "median" or "null share".
        values: None where a batch had too few values.
        usual: The range of the earlier values, in words.
        now: The last value, in words.
        verdict: "broken", "changed" or "usual".
    """

    statistic: str
    values: list[float | None]
    usual: str
    now: str
    verdict: str = "usual"

    def points(self) -> list[tuple[float, float]]:
        """Where to draw each known value, in percent from the left and from the top."""
        known = [(place, value) for place, value in enumerate(self.values) if value is not None]
        low = min((value for _, value in known), default=0)
        span = max((value for _, value in known), default=0) - low
        last = max(len(self.values) - 1, 1)
        return [
            (
                round(100 * place / last, 1),
                round(100 - 100 * (value - low) / span if span else 50, 1),
            )
            for place, value in known
        ]


@dataclass(frozen=True)
class ColumnDrift:
    """How a column has changed since the published run.

    Attributes:
        distance: Between the whole tables: the largest gap between the two cumulative
            distributions, or for categories the share of rows that would have to change.
            From 0 to 1; None if the two cannot be compared.
        trend: The statistic that changed, or else the column's most telling one.
    """

    name: str
    distance: float | None
    nulls_before: float
    nulls_now: float
    trend: Trend | None = None


@dataclass(frozen=True)
class Drift:
    """This source against the job's history.

    Attributes:
        status: "compared", "first" (nothing is published) or "unavailable" (the history is gone,
            or the published sample is newer).
        summary: What was compared, in a sentence or two.
        new_rows, gone_rows: None if new rows could not be told from old ones. They are estimates
            where a large table was rewritten.
        retyped: Column name to "old type -> new type".
        columns: The columns that both tables have, most changed first.
        problems: The changes that refuse the run, unless `accepted`.
        changes: Smaller changes, which pass.
        limit: The job's max_drift, if it is one number.
        sizes: The rows in each batch.
    """

    status: str
    summary: str
    baseline_run: str | None = None
    rows_before: int | None = None
    rows_now: int | None = None
    new_rows: int | None = None
    gone_rows: int | None = None
    added: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    retyped: dict[str, str] = field(default_factory=dict)
    columns: list[ColumnDrift] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    changes: list[str] = field(default_factory=list)
    limit: float | None = None
    accepted: bool = False
    sizes: Trend | None = None

    @property
    def notice(self) -> str:
        """The smaller changes in a few words, for the verdict."""
        return f"Smaller changes in the source: {first_three(self.changes)}" if self.changes else ""


def first_three(changes: list[str]) -> str:
    """As many of the sentences as a verdict has room for."""
    more = f" The report lists {len(changes) - 3:,} more." if len(changes) > 3 else ""
    return " ".join(changes[:3]) + more
