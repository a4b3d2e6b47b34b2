"""Judge a sample: examine it, run the checkpoint, and make the report."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace

from pcaqs_airflow import __version__
from pcaqs_airflow.config import Settings
from pcaqs_airflow.core.design import Design
from pcaqs_airflow.engines import Engine, single_threaded_blas
from pcaqs_airflow.errors import SettingsError
from pcaqs_airflow.gate.examination import Examination, examine
from pcaqs_airflow.gate.gx.checkpoint import CheckpointResult, run_checkpoint
from pcaqs_airflow.gate.gx.evidence import Evidence, SampleEvidence, streamed
from pcaqs_airflow.gate.gx.expectations import ExpectSampleNotToRepeatRows
from pcaqs_airflow.gate.gx.own_suite import own_expectations
from pcaqs_airflow.gate.gx.user_frame import needed_frame
from pcaqs_airflow.gate.gx.user_suite import user_expectations
from pcaqs_airflow.gate.metrics import metric_limits
from pcaqs_airflow.gate.queries import query_errors, query_gains, smallest_group
from pcaqs_airflow.gate.reference import Reference
from pcaqs_airflow.gate.repeats import find_repeats
from pcaqs_airflow.gate.report.model import Drift, Metric, Report
from pcaqs_airflow.gate.report.pictures import column_reports
from pcaqs_airflow.gate.report.wording import assertion_of, caveats, verdict_of
from pcaqs_airflow.io.table import Table
from pcaqs_airflow.storage import Connections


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
        source: Table | None = None,
    ) -> Verdict:
        """A pipeline run gives its `design`, which holds the sample to its size and schema.

        Another tool may have repeated rows, which only the `source` itself can tell.
        """
        settings = self.settings
        weight_column = design.weight_column if design else settings.weight_column
        added = set(sample.schema.names) - set(reference.schema.names)
        if not design and weight_column not in {*added, "sample_weight"}:
            raise SettingsError(
                f"weight_column={weight_column!r} must name a column that the sample has and the "
                "source lacks. Correct the name, or leave it out."
            )
        examination = replace(
            examine(reference, sample, self.engine, weight_column, design),
            private=frozenset([*settings.key, *settings.group_by]),
        )
        limits = (
            {**self.limits, "weights": self.limits.get("weights")}
            if examination.weight_column
            else self.limits
        )
        own, repeats = own_expectations(settings, reference_uri, design, baseline_uri, limits), None
        if source is not None and examination.comparison:
            repeats = find_repeats(examination, source, sample, self.engine)
            own.append(ExpectSampleNotToRepeatRows(reference_uri=reference_uri))
        with streamed(reference_uri, Evidence(examination, drift, repeats)):
            frame = needed_frame(self.users, sample, settings)
            checkpoint = run_checkpoint([*own, *self.users], frame)

        assertions, metrics, reasons = [], {}, []
        for place, result in enumerate(checkpoint.results):
            assertion, why = assertion_of(result, place < len(own), sample.schema.names)
            assertions.append(assertion)
            reasons += why
            if assertion.own and "metric" in (details := result["result"].get("details", {})):
                metrics[details["metric"]] = Metric(*(details[f.name] for f in fields(Metric)))
        measured = examination.comparison is not None and metrics.keys() == limits.keys()
        with single_threaded_blas():
            columns = column_reports(examination, limits) if measured else []
        queries = query_errors(examination) if measured else []
        accepted = drift.problems if drift and drift.accepted else []
        report = Report(
            passed=checkpoint.success,
            verdict=verdict_of(examination, assertions, metrics, accepted),
            reasons=list(dict.fromkeys(reasons)),
            notes=[
                *(design.notes if design else ()),
                *examination.notes,
                *caveats(examination, design),
            ],
            rows=examination.rows,
            source_rows=reference.rows,
            weighted=bool(examination.weight_column),
            weight_column=examination.weight_column,
            factor=examination.factor if measured else None,
            smallest_group=smallest_group(examination) if measured else None,
            queries=queries,
            query_gains=query_gains(queries),
            refresh=design.refresh if design else None,
            accepted=accepted,
            metrics=metrics if examination.comparison else {},
            assertions=assertions,
            columns=columns,
            drift=drift,
            settings=settings.public(),
            product_version=__version__,
        )
        return Verdict(report, checkpoint, examination)
