"""The expectations that a job's options ask for."""

from __future__ import annotations

from typing import Any

from pcaqs_airflow.config import GateConfig
from pcaqs_airflow.core.design import Design
from pcaqs_airflow.gate.gx import expectations as ours

_BY_METRIC = {str(kind.metric_name): kind for kind in ours.MetricExpectation.__subclasses__()}


def size_expectations(
    config: GateConfig, design: Design | None, **shared: Any
) -> list[ours.SampleExpectation]:
    """The checks of the sample's columns and rows. `shared` is given to each expectation."""
    size: dict[str, Any] = {"min_value": design.rows, "max_value": design.rows} if design else {}
    suite = [
        ours.ExpectSampleSchemaToMatchSource(exact=design is not None, **shared),
        ours.ExpectSampleRowCountToBeBetween(**size, **shared),
    ]
    most, remedy = config.max_rate, ""
    if design and design.fitting_settings:
        most = most or 2 * design.rate
        remedy = f"The ceil rule rounds every stratum up. Use {design.fitting_settings}."
    if most:
        suite.append(ours.ExpectSampleRateToBeAtMost(max_value=most, remedy=remedy, **shared))
    return suite


def metric_expectation(
    config: GateConfig, name: str, limit: float | None, **shared: Any
) -> ours.MetricExpectation:
    """The check of one metric. Without a `limit`, it has its default one."""
    kind = _BY_METRIC.get(name, ours.ExpectSampleMetricToBeAtMost)
    offered = {"metric": name, "gamma": config.mmd_gamma, "min_gain": config.min_gain}
    taken: dict[str, Any] = {key: value for key, value in offered.items() if key in kind.__fields__}
    return kind(max_value=limit, **taken, **shared)
