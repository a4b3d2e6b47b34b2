"""The expectations that a job's settings ask for."""

from __future__ import annotations

from typing import Any

from pcaqs_airflow.core.design import Design
from pcaqs_airflow.gate import expectations as ours
from pcaqs_airflow.gate.metrics import metric_limits
from pcaqs_airflow.settings import Settings

_BESIDE_KL: dict[str, type[ours.MetricExpectation]] = {
    "share": ours.ExpectSampleSharesToMatchSource,
    "shift": ours.ExpectSampleRanksToMatchSource,
    "dependence": ours.ExpectSampleDependenceToMatchSource,
}


def own_expectations(
    settings: Settings, reference_uri: str, design: Design | None, baseline_uri: str | None
) -> list[ours.SampleExpectation]:
    shared: dict[str, Any] = {
        "reference_uri": reference_uri,
        "weight_column": settings.weight_column,
    }
    size: dict[str, Any] = {"min_value": design.rows, "max_value": design.rows} if design else {}
    suite = [
        ours.ExpectSampleSchemaToMatchSource(exact=design is not None, **shared),
        ours.ExpectSampleRowCountToBeBetween(**size, **shared),
    ]
    if design and settings.allocation == "ceil":
        remedy = f"The ceil rule rounds every stratum up. Use {design.fitting_settings}."
        most = settings.max_rate or 2 * design.rate
        suite.append(ours.ExpectSampleRateToBeAtMost(max_value=most, remedy=remedy, **shared))
    if baseline_uri:
        drift: dict[str, Any] = {
            "max_drift": settings.max_drift,
            "accept_drift": settings.accept_drift,
        }
        suite.append(
            ours.ExpectSourceNotToHaveDrifted(baseline_uri=baseline_uri, **drift, **shared)
        )
    for name, limit in metric_limits(settings).items():
        kind, options = _metric_expectation(name, settings)
        suite.append(kind(max_value=limit, **options, **shared))
    return suite


def _metric_expectation(
    name: str, settings: Settings
) -> tuple[type[ours.MetricExpectation], dict[str, Any]]:
    if name == "energy":
        return ours.ExpectSampleEnergyDistanceToBeLow, {"min_gain": settings.min_gain}
    if name == "mmd":
        return ours.ExpectSampleMmdToBeLow, {"gamma": settings.mmd_gamma}
    if name == "kl" or name in _BESIDE_KL:
        return _BESIDE_KL.get(name, ours.ExpectSampleKlDivergenceToBeLow), {}
    return ours.ExpectSampleMetricToBeAtMost, {"metric": name, "gamma": settings.mmd_gamma}
