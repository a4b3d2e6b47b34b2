"""Judge a sample: examine it, run the checkpoint, and put its result into words."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields, replace
from typing import Any

from pcaqs_airflow import __version__
from pcaqs_airflow.core.design import Design
from pcaqs_airflow.core.fidelity.probes import CLIP
from pcaqs_airflow.engines import Engine, single_threaded_blas
from pcaqs_airflow.gate.checkpoint import CheckpointResult, run_checkpoint
from pcaqs_airflow.gate.evidence import Evidence, SampleEvidence, streamed
from pcaqs_airflow.gate.examination import Examination, examine
from pcaqs_airflow.gate.metrics import metric_limits
from pcaqs_airflow.gate.own_suite import own_expectations
from pcaqs_airflow.gate.portraits import column_reports
from pcaqs_airflow.gate.reference import Reference
from pcaqs_airflow.gate.report import Assertion, Drift, Metric, Report, figure
from pcaqs_airflow.gate.user_frame import named_columns, needed_frame
from pcaqs_airflow.gate.user_suite import user_expectations
from pcaqs_airflow.settings import Settings
from pcaqs_airflow.storage import Connections
from pcaqs_airflow.tables.table import Table

_WEAK_UNITS = 100
_CLOSE = 1.25
_BOUNDS = ("min_value", "max_value", "value", "mostly")
_COUNTED = ("unexpected", "missing", "element")
_MAY_BE_CHANCE = (
    "It is close to its limit, so this may be chance: about one honest sample in 2,000 or fewer "
    "is refused. Try another seed or a larger sample; a second refusal means a real fault."
)


@dataclass(frozen=True)
class Verdict:
    report: Report
    checkpoint: CheckpointResult
    examination: Examination


class Gate:
    """A job's checks. Making one checks their settings, before any row is read."""

    def __init__(self, settings: Settings, engine: Engine, connections: Connections) -> None:
        self.settings, self.engine = settings, engine
        self.limits = metric_limits(settings)
        self.users = user_expectations(settings, connections)
        if not hasattr(SampleEvidence, "connections"):
            SampleEvidence.connections = connections

    def judge(
        self,
        reference: Reference,
        sample: Table,
        *,
        reference_uri: str = "memory://reference",
        design: Design | None = None,
        drift: Drift | None = None,
        baseline_uri: str | None = None,
    ) -> Verdict:
        """Only a pipeline run has a `design`, which holds the sample to its size and schema."""
        settings = self.settings
        weight_column = design.weight_column if design else settings.weight_column
        examination = replace(
            examine(reference, sample, self.engine, weight_column, design),
            private=frozenset([*settings.key, *settings.group_by]),
        )
        own = own_expectations(settings, reference_uri, design, baseline_uri)
        with streamed(reference_uri, Evidence(examination, drift)):
            frame = needed_frame(self.users, sample, settings)
            checkpoint = run_checkpoint([*own, *self.users], frame)

        assertions, metrics, reasons = [], {}, []
        for place, result in enumerate(checkpoint.results):
            assertion, why = _assertion(result, place < len(own), sample.schema.names)
            assertions.append(assertion)
            reasons += why
            if assertion.own and "metric" in (details := result["result"].get("details", {})):
                metrics[details["metric"]] = Metric(*(details[f.name] for f in fields(Metric)))
        measured = examination.comparison is not None and metrics.keys() == self.limits.keys()
        with single_threaded_blas():
            columns = column_reports(examination, self.limits) if measured else []
        report = Report(
            passed=checkpoint.success,
            verdict=_in_words(checkpoint.success, examination, assertions, metrics),
            reasons=list(dict.fromkeys(reasons)),
            notes=[*(design.notes if design else ()), *examination.notes, *_caveats(examination)],
            rows=examination.rows,
            source_rows=reference.rows,
            weighted=examination.weighted,
            metrics=metrics if examination.comparison else {},
            assertions=assertions,
            columns=columns,
            drift=drift,
            settings=settings.public(),
            product_version=__version__,
        )
        return Verdict(report, checkpoint, examination)


def _assertion(result: dict[str, Any], own: bool, names: list[str]) -> tuple[Assertion, list[str]]:
    """One expectation's result, and its reasons to refuse."""
    configuration, found = result["expectation_config"], result["result"]
    name, details = configuration["type"], found.get("details", {})
    columns = named_columns(configuration["kwargs"])
    column = details.get("column") or ", ".join(map(str, columns)) or None
    if absent := [column for column in columns if column not in names]:
        detail = f"the sample has no column {absent[0]!r}"
    elif error := result["exception_info"]["exception_message"]:
        detail = f"it raised {error}, whose message is withheld since it may quote a row"
    elif "metric" in details:
        detail = f"{details['metric']} {figure(details['value'])}, limit {figure(details['limit'])}"
    elif counts := _counts(found):
        detail = counts
    elif "observed_value" in found:
        detail = f"observed {found['observed_value']}"[:200]
    else:
        detail = "" if result["success"] else "its observed value is withheld, as a row's own"
    assertion = Assertion(name, result["success"], column, detail, own)
    if assertion.success:
        return assertion, []
    where = f" on {column!r}" if column else ""
    bounds = {k: v for k, v in configuration["kwargs"].items() if k in _BOUNDS}
    limits = "".join(f", with {key}={value}" for key, value in bounds.items())
    return assertion, details.get("reasons") or [f"{name}{where} failed{limits}: {detail}."]


def _counts(found: dict[str, Any]) -> str:
    unexpected, missing, rows = (found.get(f"{key}_count") for key in _COUNTED)
    if rows is not None:
        return "" if unexpected is None else f"{unexpected:,} of {rows:,} rows are unexpected"
    counts = {"unexpected": unexpected, "missing": missing}  # Of distinct values, not of rows.
    return ", ".join(f"{word} values: {n:,}" for word, n in counts.items() if n is not None)


def _in_words(
    passed: bool, examination: Examination, assertions: list[Assertion], metrics: dict[str, Metric]
) -> str:
    size = f"{examination.rows:,} of {examination.reference.rows:,} rows"
    if passed:
        gain = metrics["energy"].gain
        against = f" Its gain over random, by energy distance, is {figure(gain)}." if gain else ""
        return f"Passed: the sample ({size}) met all {len(assertions)} checks.{against}"
    failed = sum(not assertion.success for assertion in assertions)
    close = sum(
        metric.basis == "calibrated" and (metric.value or math.inf) < _CLOSE * (metric.limit or 0)
        for metric in metrics.values()
        if not metric.passed
    )
    chance = f" {_MAY_BE_CHANCE}" if close == failed else ""
    return f"Refused: the sample ({size}) failed {failed} of {len(assertions)} checks.{chance}"


def _caveats(examination: Examination) -> list[str]:
    if examination.comparison is None:
        return []
    notes, space = [], examination.reference.probes.space
    units = examination.comparison.chance.draw.effective_units
    if units < _WEAK_UNITS and examination.rows < examination.reference.rows:
        notes.append(
            f"The evidence is weak: the sample tells about as much as {max(units, 1):.0f} "
            "independent rows, so only a gross fault would be refused."
        )
    if len(space.numbers):
        notes.append(
            f"Distances between rows use {len(space.numbers):,} standardised number columns, "
            f"clipped at {CLIP:g} SDs, with missing values filled by the mean."
        )
    elif space.dimensions:
        notes.append("No number column varies, so distances use the commonest categories.")
    else:
        notes.append("No column varies, ids aside, so every distance between rows is 0.")
    return notes
