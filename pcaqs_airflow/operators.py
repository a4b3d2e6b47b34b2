"""The operators: one for a whole job, one for each stage, and one that prunes old runs.

Every option is a keyword of each operator, and may be a template or an XComArg.
`DownsampleTaskGroup` wires the six stages together. To wire them yourself:

    >>> from airflow.sdk import DAG
    >>> with DAG("trips"):
    ...     fit = FitPCAOperator(task_id="fit", source="/lake/trips", workdir="/lake/_pcaqs")
    ...     cuts = ComputeCutpointsOperator(task_id="cuts", run=fit.output, rate=0.05)
    >>> cuts.upstream_task_ids
    {'fit'}
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pcaqs_airflow.config import STAGES
from pcaqs_airflow.provider.job_operator import JobOperator
from pcaqs_airflow.provider.prune_operator import PruneRunsOperator, prune_after
from pcaqs_airflow.provider.report_link import ReportLink
from pcaqs_airflow.provider.task_options import require_whole_job

if TYPE_CHECKING:
    from airflow.sdk import Asset

__all__ = [
    "AssignStrataOperator",
    "ComputeCutpointsOperator",
    "DownsampleOperator",
    "FitPCAOperator",
    "PruneRunsOperator",
    "PublishSampleOperator",
    "SampleOperator",
    "ValidateSampleOperator",
]


class DownsampleOperator(JobOperator):
    """Sample `source`, check the sample, and publish it to `destination`, in one task.

    It gives the same rows, report and asset event as DownsampleTaskGroup, and starts one process
    where the group starts six. A retry reads the source again.

    Example:
        >>> from airflow.sdk import DAG
        >>> with DAG("small_tables", schedule="@daily"):
        ...     orders = DownsampleOperator(
        ...         task_id="orders", source="/lake/orders", destination="/lake/s.parquet", rows=500
        ...     )
        >>> orders.asset.uri
        'file:///lake/s.parquet'
    """

    stages = STAGES
    operator_extra_links = (ReportLink(),)

    def declare(self, asset: Asset | None) -> None:
        require_whole_job(self.task_id, self.options.given)
        super().declare(asset)

    @property
    def asset(self) -> Asset:
        """Updated on each real publication. Give it to another DAG as its `schedule`."""
        return self.outlets[0]

    def then_prune(self, **arguments: Any) -> PruneRunsOperator:
        """Add, after this task, a PruneRunsOperator for this task's runs alone."""
        return prune_after(self, self, self.task_group, arguments)


class FitPCAOperator(JobOperator):
    """Start a run: take a snapshot of the source, and fit the PCA on a pilot of it."""

    stages = ("fit_pca",)


class ComputeCutpointsOperator(JobOperator):
    """Choose the components and bins, and find their quantile cuts."""

    stages = ("compute_cutpoints",)


class AssignStrataOperator(JobOperator):
    """Read the whole source, to find each row's stratum and to summarise it for the gate."""

    stages = ("assign_strata",)


class SampleOperator(JobOperator):
    """Select the rows, and stage them in the workdir."""

    stages = ("sample",)


class ValidateSampleOperator(JobOperator):
    """Run the Great Expectations gate. A refusal fails the task without retries.

    The verdict is the task's XCom, and the report its link, whether or not the sample passed.
    """

    stages = ("validate",)
    operator_extra_links = (ReportLink(),)


class PublishSampleOperator(JobOperator):
    """Publish the sample that passed, and emit an event for `asset` and every other outlet.

    The task is skipped, with no event, if the destination already holds a newer sample. Without
    `asset` or `outlets`, the asset is named after the destination.
    """

    stages = ("publish",)
    operator_extra_links = (ReportLink(),)
