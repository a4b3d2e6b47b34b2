"""Our Great Expectations. Import them from `pcaqs_airflow.expectations`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar

from great_expectations.expectations.expectation import BatchExpectation

from pcaqs_airflow.engines import single_threaded_blas
from pcaqs_airflow.gate.findings import MOST_REASONS, find
from pcaqs_airflow.gate.gx.evidence import Evidence, SampleEvidence
from pcaqs_airflow.gate.reference import load
from pcaqs_airflow.gate.schema import schema_problems
from pcaqs_airflow.gate.source_checks.drift import Baseline, baseline_of, measure_drift
from pcaqs_airflow.storage import locate


@dataclass(frozen=True)
class Outcome:
    """An expectation succeeds exactly when it gives no reason to refuse."""

    observed: Any
    reasons: list[str]
    details: dict[str, Any] = field(default_factory=dict)


class SampleExpectation(BatchExpectation, ABC):
    """An expectation of a pandas batch that is a sample of a known source.

    Args:
        reference_uri: The source's reference, from `write_reference` or from a run's folder.
        weight_column: The sample's weights. Used if the batch has it and the source does not.
    """

    reference_uri: str
    weight_column: str = "sample_weight"

    metric_dependencies = (SampleEvidence.metric_name,)
    success_keys = SampleEvidence.value_keys

    @abstractmethod
    def judge(self, evidence: Evidence) -> Outcome: ...

    def _validate(
        self, metrics: dict, runtime_configuration: dict | None = None, execution_engine: Any = None
    ) -> dict[str, Any]:
        with single_threaded_blas():
            outcome = self.judge(metrics[SampleEvidence.metric_name])
        details = {**outcome.details, "reasons": outcome.reasons}
        return {
            "success": not outcome.reasons,
            "result": {"observed_value": outcome.observed, "details": details},
        }


class ExpectSampleSchemaToMatchSource(SampleExpectation):
    """Expect every column of the source, in a type that holds the same kind of values.

    Args:
        exact: Also expect the same types and order, and no other column but the weights.
    """

    exact: bool = False

    def judge(self, evidence: Evidence) -> Outcome:
        found = evidence.examination
        problems = schema_problems(found.reference.schema, found.schema, self.exact)
        return Outcome(len(found.schema), _first_few(problems))


class ExpectSampleRowCountToBeBetween(SampleExpectation):
    """Expect a number of rows within bounds. By default, from one to as many as the source has."""

    min_value: int = 1
    max_value: int | None = None

    def judge(self, evidence: Evidence) -> Outcome:
        rows, least = evidence.examination.rows, self.min_value
        most = evidence.examination.reference.rows if self.max_value is None else self.max_value
        wanted = f"{least:,}" if least == most else f"from {least:,} to {most:,}"
        reason = f"The sample has {rows:,} rows, and should have {wanted}."
        return Outcome(rows, [] if least <= rows <= most else [reason])


class ExpectSampleRateToBeAtMost(SampleExpectation):
    """Expect the sample to keep at most a share of the source's rows.

    Args:
        remedy: A sentence to add to a refusal.
    """

    max_value: float
    remedy: str = ""

    def judge(self, evidence: Evidence) -> Outcome:
        rate = evidence.examination.rows / evidence.examination.reference.rows
        reason = f"The sample keeps {rate:.1%} of the source, over max_rate={self.max_value:g}."
        return Outcome(rate, [] if rate <= self.max_value else [f"{reason} {self.remedy}".strip()])


class ExpectSampleNotToRepeatRows(SampleExpectation):
    """Expect no more repeated rows than the source explains. Only `compare` can evaluate it."""

    def judge(self, evidence: Evidence) -> Outcome:
        found = evidence.repeats
        if found is None:
            return Outcome(None, ["Repeats need the source, not its reference. Use compare."])
        cause = (
            f"each appears a multiple of {found.factor:,} times"
            if found.factor > 1
            else f"{found.repeated:,} of {found.distinct:,} that are rare in the source appear "
            f"more than once, and chance explains at most {found.limit:,}"
        )
        reason = f"The sample repeats rows: {cause}. Look for a join or append that copied them."
        return Outcome(found.repeated, [] if found.passed else [reason])


class MetricExpectation(SampleExpectation, ABC):
    """Expect one metric to be within its limit.

    Args:
        max_value: An absolute limit. By default the limit is calibrated: an honest random sample
            of this size from this source exceeds it about once in 10,000 times, or less.
    """

    max_value: float | None = None

    @abstractmethod
    def measured(self) -> str:
        """The metric's name."""

    def judge(self, evidence: Evidence) -> Outcome:
        options = self.dict(include={"min_gain", "gamma"})
        finding = find(evidence.examination, self.measured(), self.max_value, **options)
        details = {"metric": self.measured(), **asdict(finding.metric)}
        return Outcome(finding.metric.value, finding.reasons, details)


class ExpectSampleKlDivergenceToBeLow(MetricExpectation):
    """Expect each column's histogram, nulls included, to be close to the source's."""

    def measured(self) -> str:
        return "kl"


class ExpectSampleSharesToMatchSource(MetricExpectation):
    """Expect each category, each range of numbers and each column's nulls to keep its share."""

    def measured(self) -> str:
        return "share"


class ExpectSampleRanksToMatchSource(MetricExpectation):
    """Expect no number column to have shifted up or down."""

    def measured(self) -> str:
        return "shift"


class ExpectSampleDependenceToMatchSource(MetricExpectation):
    """Expect columns that go together in the source to do so as often in the sample."""

    def measured(self) -> str:
        return "dependence"


class ExpectSampleTwoWayCountsToMatchSource(MetricExpectation):
    """Expect the table of every two columns to match the source's, in each cell and as a whole."""

    def measured(self) -> str:
        return "two_way"


class ExpectSampleValuesToBeInSourceRange(MetricExpectation):
    """Expect no number or date to lie far outside the source's range."""

    def measured(self) -> str:
        return "range"


class ExpectSampleWeightsToSumToSourceRows(MetricExpectation):
    """Expect the weights to add up to about the source's row count."""

    def measured(self) -> str:
        return "weights"


class ExpectSampleEnergyDistanceToBeLow(MetricExpectation):
    """Expect a small energy distance between the sample's rows and the source's.

    Args:
        min_gain: Also expect it to be this many times smaller than a random sample's.
    """

    min_gain: float | None = None

    def measured(self) -> str:
        return "energy"


class ExpectSampleMmdToBeLow(MetricExpectation):
    """Expect a small squared maximum mean discrepancy, under the kernel exp(-gamma * distance^2).

    Args:
        gamma: By default, one over the median squared distance between the source's rows.
    """

    gamma: float | None = None

    def measured(self) -> str:
        return "mmd"


class ExpectSampleMetricToBeAtMost(MetricExpectation):
    """Expect any of the gate's metrics, such as "js" or "wasserstein", to be within a limit.

    A metric that has no calibrated limit and no `max_value` need only be a number.
    """

    metric: str
    gamma: float | None = None

    def measured(self) -> str:
        return self.metric


class ExpectSourceNotToHaveDrifted(SampleExpectation):
    """Expect the source to keep its columns, their values, and at least half of its rows.

    Args:
        baseline_uri: The `validate/profile.npz` of an earlier run that passed.
        max_drift: Also expect no column's distribution to have moved further than this.
        accept_drift: Report any drift, but succeed.
    """

    baseline_uri: str
    max_drift: float | None = None
    accept_drift: bool = False

    _REMEDY: ClassVar[str] = "If the change is intended, run once with accept_drift."

    def judge(self, evidence: Evidence) -> Outcome:
        drift = evidence.drift or measure_drift(
            load(locate(self.baseline_uri, SampleEvidence.connections), Baseline),
            baseline_of(evidence.examination.reference),
            self.max_drift,
        )
        reasons = [] if self.accept_drift else _first_few(drift.problems)
        reasons[:1] = [f"{reason} {self._REMEDY}" for reason in reasons[:1]]
        return Outcome(len(drift.problems), reasons, {"summary": drift.summary})


def _first_few(problems: list[str]) -> list[str]:
    more = len(problems) - MOST_REASONS
    return problems if more <= 1 else [*problems[:MOST_REASONS], f"{more:,} more are like these."]
