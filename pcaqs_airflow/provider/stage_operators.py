"""One operator for each stage."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from airflow.providers.common.compat.sdk import AirflowSkipException

from pcaqs_airflow.errors import GateRefusedError
from pcaqs_airflow.provider.assets import describe_publication, outlets_of
from pcaqs_airflow.provider.connections import AirflowConnections
from pcaqs_airflow.provider.options import workdir_or_default
from pcaqs_airflow.provider.report_link import ReportLink
from pcaqs_airflow.provider.stage_operator import StageOperator

if TYPE_CHECKING:
    from airflow.sdk import Asset, Context

    from pcaqs_airflow.pipeline import Job


class FitPCAOperator(StageOperator):
    """Start a run: pin the source, read it once, and fit the PCA.

    Args:
        job: What the runs are filed under, within this DAG. Default: the task's id.
    """

    stage = "fit_pca"

    def __init__(self, *, job: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.job = job or self.task_id

    def find_run(self, context: Context) -> tuple[str, str]:
        from pcaqs_airflow.provider.run_names import job_folder, name_new_run
        from pcaqs_airflow.storage import locate

        workdir, task = workdir_or_default(self.options.given.get("workdir")), context["ti"]
        job = job_folder(task.dag_id, self.job, task.map_index)
        folder = locate(workdir, AirflowConnections())
        return workdir, name_new_run(folder, job, task.dag_id, task.run_id)


class ComputeCutpointsOperator(StageOperator):
    """Choose the components and bins, and find their quantile cuts."""

    stage = "compute_cutpoints"


class AssignStrataOperator(StageOperator):
    """Write each row's stratum, and summarise the whole source for the gate."""

    stage = "assign_strata"


class SampleOperator(StageOperator):
    """Select the rows, and stage them in the workdir."""

    stage = "sample"


class ValidateSampleOperator(StageOperator):
    """Run the Great Expectations gate. A refusal fails the task without retries.

    The verdict is the task's XCom, and the report its link, whether or not the sample passed.
    """

    stage = "validate"
    operator_extra_links = (ReportLink(),)
    judged_run: Mapping[str, Any] | None = None

    def run_stage(self, job: Job, context: Context) -> dict[str, Any]:
        # Importing Great Expectations would write hundreds of lines into the task's log.
        logging.getLogger("great_expectations._docs_decorators").setLevel(logging.WARNING)
        try:
            result = super().run_stage(job, context)
        except GateRefusedError as refusal:
            self.judged_run = job.reference
            context["ti"].xcom_push("return_value", {**job.reference, **refusal.facts})
            raise
        self.judged_run = job.reference
        return result


class PublishSampleOperator(StageOperator):
    """Publish the sample that passed, and emit an event for every outlet.

    The task is skipped, with no event, if the destination already holds a newer sample.

    Args:
        asset: The sample's asset. Default, without `outlets`: one named after the destination.
        job: Names the default asset of a destination that is no fixed file. Default: the task's id.
    """

    stage = "publish"

    def __init__(
        self, *, asset: Asset | None = None, job: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        name = f"{self.dag_id}.{job or self.task_id}"
        self.outlets = outlets_of(asset, self.outlets, self.options.given.get("destination"), name)

    @classmethod
    def partial(cls, *, asset: Asset | None = None, job: str | None = None, **kwargs: Any) -> Any:
        """Airflow drops the events of an asset that it did not see when it parsed the DAG."""
        partial = super().partial(**kwargs)
        given = partial.kwargs
        name = f"{getattr(given['dag'], 'dag_id', 'pcaqs')}.{job or given['task_id']}"
        given["outlets"] = outlets_of(asset, given["outlets"], given.get("destination"), name)
        return partial

    def run_stage(self, job: Job, context: Context) -> dict[str, Any]:
        result = super().run_stage(job, context)
        if not result["published"]:
            raise AirflowSkipException(f"{result['destination']} already holds a newer sample.")
        describe_publication(context["outlet_events"], self.outlets, result)
        return result
