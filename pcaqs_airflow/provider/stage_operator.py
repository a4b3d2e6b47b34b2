"""What the six operators share: their options, and running one stage of a run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from airflow.sdk import XComArg
from airflow.sdk.bases.operator import BaseOperatorMeta

from pcaqs_airflow.config import HIDDEN, STAGES, Settings
from pcaqs_airflow.errors import SettingsError
from pcaqs_airflow.provider.connections import AirflowConnections
from pcaqs_airflow.provider.lineage import Lineage, trace
from pcaqs_airflow.provider.options import TaskOptions, lists_every_option, take_options
from pcaqs_airflow.provider.task import PcaqsOperator, ProgressLog

if TYPE_CHECKING:
    from airflow.sdk import Context

    from pcaqs_airflow.pipeline import Job


class _OwnParams(BaseOperatorMeta):
    """Renames `params` before Airflow merges it with the DAG's, and lets a trigger replace it."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if "params" in kwargs and not kwargs.get("_airflow_from_mapped"):
            kwargs["sql_params"] = kwargs.pop("params")
        return super().__call__(*args, **kwargs)


class StageOperator(PcaqsOperator, metaclass=_OwnParams):
    """Runs one stage, and returns the run's reference with the stage's facts.

    Every option is a keyword, and may be a template or an XComArg. One that is left out keeps the
    value that the previous stage had, unless it is private or holds a password.

    Args:
        run: The previous stage's `output`.
        sql_params: The `params` option, for `partial` and `expand`, where `params` is Airflow's.
    """

    stage: ClassVar[str]
    template_fields: Sequence[str] = ("options", "run")
    template_fields_renderers: ClassVar[dict[str, str]] = {"options": "json", "run": "json"}
    _lineage: Lineage | None = None

    @lists_every_option
    def __init__(self, *, run: Any = None, sql_params: Any = None, **kwargs: Any) -> None:
        airflow_params = kwargs.pop("params", None)
        options = take_options(kwargs) | ({} if sql_params is None else {"params": sql_params})
        super().__init__(**{**kwargs, "params": airflow_params, "do_xcom_push": True})
        if run is None and self.previous_stage:
            raise SettingsError(f"{self.task_id} needs run=, the output of {self.previous_stage}.")
        self.options, self.run = TaskOptions(options), run
        if self.has_dag() and self.dag.task_dict.get(self.task_id) is self:  # Not an expanded copy.
            XComArg.apply_upstream_relationship(self, options)

    @property
    def previous_stage(self) -> str | None:
        index = STAGES.index(self.stage)
        return STAGES[index - 1] if index else None

    def render_template(self, content: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(content, TaskOptions):
            return TaskOptions(super().render_template(content.given, *args, **kwargs))
        return super().render_template(content, *args, **kwargs)

    def work(self, context: Context) -> dict[str, Any]:
        from pcaqs_airflow.pipeline import Job

        self.options.mask_secrets()
        workdir, name = self.find_run(context)
        options = {**self.options.given, "workdir": workdir}
        if "as_of" in options or not self.previous_stage:
            dag_run, given = context["dag_run"], Settings.parse({"as_of": options.get("as_of")})
            options["as_of"] = given.as_of or dag_run.logical_date or dag_run.run_after
        job = Job.open(
            options, name, AirflowConnections(), ProgressLog(), after=self.previous_stage
        )
        opens_destination = self.stage in ("validate", "publish")
        if opens_destination and HIDDEN in (job.settings.destination or ""):
            raise SettingsError(
                "destination holds a password, which is never stored with a run. "
                f"Give destination to {self.task_id} too, or name an Airflow connection in it."
            )
        return self.run_stage(job, context)

    def find_run(self, context: Context) -> tuple[str, str]:
        """The workdir, and the run's name in it."""
        if not (isinstance(self.run, Mapping) and {"workdir", "run"} <= self.run.keys()):
            raise SettingsError(
                f"run is not the output of a {self.previous_stage} task. "
                "Pass run=that_task.output, and clear that task if it has not run."
            )
        return self.run["workdir"], self.run["run"]

    def run_stage(self, job: Job, context: Context) -> dict[str, Any]:
        from pcaqs_airflow.pipeline import run_stage

        result: dict[str, Any] = {}
        try:
            result = run_stage(job, self.stage)
        finally:
            self._lineage = trace(job, self.stage, result)
        return result

    def get_openlineage_facets_on_complete(self, task_instance: Any) -> Any:
        from airflow.providers.openlineage.extractors import OperatorLineage

        return OperatorLineage(*self._lineage.inputs_and_outputs() if self._lineage else ())
