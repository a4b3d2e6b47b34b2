"""The operators. `DownsampleTaskGroup` wires the six stages together."""

from pcaqs_airflow.provider.prune_operator import PruneRunsOperator
from pcaqs_airflow.provider.stage_operators import (
    AssignStrataOperator,
    ComputeCutpointsOperator,
    FitPCAOperator,
    PublishSampleOperator,
    SampleOperator,
    ValidateSampleOperator,
)

__all__ = [
    "AssignStrataOperator",
    "ComputeCutpointsOperator",
    "FitPCAOperator",
    "PruneRunsOperator",
    "PublishSampleOperator",
    "SampleOperator",
    "ValidateSampleOperator",
]
