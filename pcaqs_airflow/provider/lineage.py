"""What a stage read and wrote, and what the gate asserted, for OpenLineage."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from pcaqs_airflow.provider.datasets import Dataset, dataset_at

if TYPE_CHECKING:
    from pcaqs_airflow.gate.report.model import Assertion
    from pcaqs_airflow.pipeline import Job

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Lineage:
    """Plain data, gathered by the task: OpenLineage asks in a fork, where stores cannot be read.

    Attributes:
        rows: How many the output has.
        assertions: The gate's, on the input.
    """

    input: Dataset
    output: Dataset | None = None
    rows: int | None = None
    assertions: list[Assertion] = field(default_factory=list)

    def inputs_and_outputs(self) -> tuple[list[Any], list[Any]]:
        from openlineage.client.event_v2 import InputDataset, OutputDataset
        from openlineage.client.facet_v2 import data_quality_assertions_dataset as quality
        from openlineage.client.facet_v2 import output_statistics_output_dataset as statistics

        read, written = InputDataset(self.input.namespace, self.input.name), []
        if self.assertions:
            results = [
                quality.Assertion(assertion=each.name, success=each.success, column=each.column)
                for each in self.assertions
            ]
            facet = quality.DataQualityAssertionsDatasetFacet(assertions=results)
            read.inputFacets = {"dataQualityAssertions": facet}
        if self.output:
            written.append(OutputDataset(self.output.namespace, self.output.name))
            size = statistics.OutputStatisticsOutputDatasetFacet(rowCount=self.rows)
            written[0].outputFacets = {"outputStatistics": size}
        return [read], written


def trace(job: Job, stage: str, result: Mapping[str, Any]) -> Lineage | None:
    """`result` is empty if the stage failed. Lineage never fails a task."""
    if find_spec("openlineage") is None:
        return None
    try:
        return _trace(job, stage, result)
    except Exception as error:
        log.debug("No lineage for %s: %s", stage, error)
        return None


def _trace(job: Job, stage: str, result: Mapping[str, Any]) -> Lineage | None:
    """Rows go from the source to the job's staged sample, and from there to the destination."""
    folder = job.run.workdir / job.run.name.partition("/")[0]
    staged = dataset_at(str(folder), job.connections)
    if stage == "compute_cutpoints":
        return None
    if stage == "validate":
        return Lineage(staged, assertions=_assertions(job))
    if stage == "publish":
        destination = dataset_at(job.settings.require("destination"), job.connections)
        return Lineage(staged, destination if result.get("published") else None, result.get("rows"))
    source = dataset_at(job.settings.require("source"), job.connections)
    return Lineage(source, staged if stage == "sample" and result else None, result.get("rows"))


def _assertions(job: Job) -> list[Assertion]:
    from pcaqs_airflow.gate.report.model import Report

    manifest = job.run.manifest("validate")
    if manifest is None:
        return []
    stored = job.run.store("validate").get_bytes(manifest.file("report.json"))
    return Report.from_json(stored).assertions
