"""The gate's report: plain data, with no source row, rare category or secret in it.

Every text is unescaped and may come from the data. Every number is finite, or None.
"""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any

from pcaqs_airflow.core.design import RefreshCounts
from pcaqs_airflow.gate.source_checks.model import Drift
from pcaqs_airflow.storage import codec


@dataclass(frozen=True)
class Metric:
    """One measure of the sample's error. Lower is better.

    Attributes:
        title, meaning: Its name for people, and a sentence on what it measures and how.
        value: None if it could not be computed, which never passes a limit.
        limit: None if it is only reported.
        basis: Where the limit comes from: "calibrated", "fixed", "set" or "min_gain".
        random: What a random sample of this size and design scores on average. For share and
            dependence, in its own worst cell.
        gain: Random's error over this sample's. For kl and js it pools all the columns.
        column: For a metric of single columns, the one nearest its limit, or furthest past it.
    """

    title: str
    meaning: str
    value: float | None
    limit: float | None = None
    basis: str | None = None
    random: float | None = None
    gain: float | None = None
    column: str | None = None
    passed: bool = True


@dataclass(frozen=True)
class QueryError:
    """How far the sample's answer to one query is from the whole source's.

    Attributes:
        kind: "total" is SUM(column). "count" and "average" are COUNT(*) and AVG(column), each
            with GROUP BY `by`.
        groups: The groups that were scored: those of which a sample holds about 20 rows or more.
        error: The root mean square error over those groups, as a share of the answers' size.
        random: The same, on average, for a plain random sample with as many rows.
        gain: Random's squared error over this sample's. None if this sample has no error.
        size: For an average, the answers' size in the column's own unit.
    """

    kind: str
    column: str | None
    by: str | None
    groups: int
    error: float
    random: float
    gain: float | None
    size: float | None = None


@dataclass(frozen=True)
class SplitReport:
    """One split, judged as a sample by itself. `gain` is that in energy distance."""

    name: str
    rows: int
    passed: bool
    factor: float
    gain: float | None


@dataclass(frozen=True)
class Assertion:
    """The result of one expectation. `own` is false for those of the user's suite."""

    name: str
    success: bool
    column: str | None = None
    detail: str = ""
    own: bool = True


@dataclass(frozen=True)
class ColumnReport:
    """One column's distribution in the source and in the (weighted) sample.

    Attributes:
        kind: "number" (dates and times too), "category", "text" if its values are compared by
            their hashes, or "opaque" if only nulls are compared.
        type: Its Arrow type.
        labels: Each bar's range or category. Number bars are in order, and are quantile bins, so
            the source's are about level. Rare categories are pooled as "(other)".
        source, sample: Each bar's share of all rows. With the null share, each sums to 1.
        limit_ratio: The worst of its checks, as value over limit. Above 1 it is refused.
        unweighted: With weights, each bar's share of the sample's rows if they are ignored.
        unused: Why it did not guide selection, or None if it did.
    """

    name: str
    kind: str
    type: str
    labels: list[str]
    source: list[float]
    sample: list[float]
    source_nulls: float
    sample_nulls: float
    kl: float | None
    kl_limit: float | None
    kl_random: float | None
    limit_ratio: float | None
    passed: bool
    unused: str | None = None
    unweighted: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class ComponentPlane:
    """Rows in the plane of the first two components, as counts on an even grid.

    With one component, `y_edges` is [0, 1] and `y_cuts` is empty.

    Attributes:
        x_cuts, y_cuts: The cutpoints that bound the strata.
        source, sample: [y bin][x bin] Rows among a bounded uniform draw of each. The sample's
            are weighted. Rows beyond the edges count in the outermost bins.
        bins: The bins of every component that defines strata.
    """

    x_edges: list[float]
    y_edges: list[float]
    x_cuts: list[float]
    y_cuts: list[float]
    source: list[list[int]]
    sample: list[list[int]]
    bins: list[int]


@dataclass(frozen=True)
class Report:
    """The verdict on one sample, and the evidence for it.

    Attributes:
        verdict: The outcome in a sentence or two of plain words.
        reasons: Why it was refused, one sentence each. Empty if it passed.
        notes: What else a reader should know, such as that the evidence is weak.
        metrics: By name. kl, energy and mmd are there unless the sample could not be measured.
        columns: Worst first.
        variance_explained: Each leading component's share of the variance, if there was a PCA.
        strata, drift: None outside a pipeline run.
        timings: Seconds by stage.
        factor: Multiply the sample's counts and sums by this, after weighting them by
            `weight_column` if there is one.
        smallest_group: The source rows that a group needs for its count to be within about 10%.
            None if even the whole table has too few.
        queries: The measured errors of totals, and of counts and averages by group.
        query_gains: Random's squared error over the sample's, for each kind of query.
        refresh: What an incremental run kept, added and dropped.
        accepted: The changes in the source that accept_drift let through.
    """

    passed: bool
    verdict: str
    reasons: list[str]
    notes: list[str]
    rows: int
    source_rows: int
    weighted: bool
    metrics: dict[str, Metric]
    assertions: list[Assertion]
    columns: list[ColumnReport]
    variance_explained: list[float] = field(default_factory=list)
    strata: ComponentPlane | None = None
    drift: Drift | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    timings: dict[str, float] = field(default_factory=dict)
    source_version: str | None = None
    run: str | None = None
    product_version: str = ""
    weight_column: str | None = None
    factor: float | None = None
    smallest_group: int | None = None
    queries: list[QueryError] = field(default_factory=list)
    query_gains: dict[str, float] = field(default_factory=dict)
    refresh: RefreshCounts | None = None
    accepted: list[str] = field(default_factory=list)
    splits: list[SplitReport] = field(default_factory=list)

    def to_json(self) -> str:
        """The whole report, with the names of its attributes as keys."""
        return json.dumps(codec.to_tree(self), allow_nan=False)

    @classmethod
    def from_json(cls, text: str | bytes) -> Report:
        """Read what `to_json` wrote, in this release or an earlier one."""
        tree = json.loads(text)
        for column in tree["columns"]:
            if "strain" in column:  # Release 0.2.0 had this name.
                column["limit_ratio"] = column.pop("strain")
        return codec.from_tree(cls, tree)

    def to_html(self) -> str:
        """One page that makes no outside request."""
        from pcaqs_airflow.gate.report.page import render_page

        return render_page(self)

    def __str__(self) -> str:
        table = [["metric", "value", "limit", "random", "gain", "where"]]
        for name, metric in self.metrics.items():
            figures = map(figure, (metric.value, metric.limit, metric.random, metric.gain))
            remark = f"{'' if metric.passed else 'REFUSED '}{metric.column or ''}"
            table.append([name, *figures, remark])
        lines = [self.verdict, *(f"  - {reason}" for reason in self.reasons)]
        if self.metrics:
            lines.append("")
            lines.extend("{:<12}{:>10}{:>10}{:>10}{:>8}  {}".format(*r).rstrip() for r in table)
            lines.append("A named column is the worst one, and the gain pools all the columns.")
        sentences = [self.drift.summary, *self.notes] if self.drift else self.notes
        return "\n".join([*lines, "", *sentences]).rstrip()

    def __repr__(self) -> str:
        return f"<Report: {self.verdict}>"


def figure(value: float | None) -> str:
    """Three significant digits, or a dash."""
    return "-" if value is None else f"{value:.3g}"
