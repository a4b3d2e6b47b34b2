"""The expectations that a job's settings ask for."""

from __future__ import annotations

from typing import Any

from pcaqs_airflow.config import Settings
from pcaqs_airflow.core.design import Design
from pcaqs_airflow.gate.gx import expectations as ours

_DEDICATED: dict[str, type[ours.MetricExpectation]] = {
    "kl": ours.ExpectSampleKlDivergenceToBeLow,
    "share": ours.ExpectSampleSharesToMatchSource,
    "shift": ours.ExpectSampleRanksToMatchSource,
    "dependence": ours.ExpectSampleDependenceToMatchSource,
    "two_way": ours.ExpectSampleTwoWayCountsToMatchSource,
    "range": ours.ExpectSampleValuesToBeInSourceRange,
    "weights": ours.ExpectSampleWeightsToSumToSourceRows,
    "energy": ours.ExpectSampleEnergyDistanceToBeLow,
    "mmd": ours.ExpectSampleMmdToBeLow,
}


def own_expectations(
    settings: Settings,
    reference_uri: str,
    design: Design | None,
    baseline_uri: str | None,
    limits: dict[str, float | None],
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
    elif settings.max_rate:
        suite.append(ours.ExpectSampleRateToBeAtMost(max_value=settings.max_rate, **shared))
    if baseline_uri:
        suite.append(
            ours.ExpectSourceNotToHaveDrifted(
                baseline_uri=baseline_uri,
                max_drift=settings.max_drift,
                accept_drift=settings.accept_drift,
                **shared,
            )
        )
    for name, limit in limits.items():
        kind = _DEDICATED.get(name, ours.ExpectSampleMetricToBeAtMost)
        offered = {"metric": name, "gamma": settings.mmd_gamma, "min_gain": settings.min_gain}
        taken: dict[str, Any] = {key: v for key, v in offered.items() if key in kind.__fields__}
        suite.append(kind(max_value=limit, **taken, **shared))
    return suite
