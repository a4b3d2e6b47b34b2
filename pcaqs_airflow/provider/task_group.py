"""The six stages as one task group."""

from __future__ import annotations

import inspect
import os
from collections.abc import Mapping
from typing import Any

from airflow.sdk import Asset, TaskGroup, XComArg

from pcaqs_airflow import operators
from pcaqs_airflow.config import OPTIONS
from pcaqs_airflow.config.files import load_settings
from pcaqs_airflow.errors import SettingsError
from pcaqs_airflow.provider.options import take_options
from pcaqs_airflow.provider.stage_operator import StageOperator

_GROUP_ARGUMENTS = frozenset(inspect.signature(TaskGroup.__init__).parameters)


class DownsampleTaskGroup(TaskGroup):
    """Sample `source`, check the sample, and publish it to `destination`.

    Every option is a keyword, and may be a template or an XComArg. TaskGroup's arguments apply to
    the group, and an operator's, such as `retries` or `pool`, to each of its tasks.

    Args:
        config: A YAML file of options, as for `pcaqs run --config`. Keywords win over it,
            and it wins over `default_args`.
        asset: The sample's asset. Default, without `outlets`: one named after the destination.
        outlets: Further outlets of the publish task.
        task_arguments: Airflow's arguments for single tasks, such as {"sample": {"pool": "big"}}.

    Attributes:
        tasks: The six operators, by the name of their stage.
    """

    def __init__(
        self,
        group_id: str = "downsample",
        *,
        config: str | os.PathLike[str] | None = None,
        asset: Asset | None = None,
        outlets: Any = None,
        task_arguments: Mapping[str, Mapping[str, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        if "task_id" in kwargs:
            raise SettingsError(
                f"A task group has no task_id. Write group_id={kwargs['task_id']!r}."
            )
        for_group = {name: kwargs.pop(name) for name in _GROUP_ARGUMENTS & kwargs.keys()}
        super().__init__(group_id=group_id, **for_group)
        defaults = {**self.dag.default_args, **self.default_args}
        defaults["params"] = defaults.get("sql_params")  # In default_args, `params` is Airflow's.
        # Options that are unset go to every task too, so that a cleared task inherits no old value.
        options = {name: defaults.get(name) for name in OPTIONS}
        options |= (load_settings(config) if config else {}) | take_options(kwargs)
        for names in (["source"], ["destination"], ["rate", "rows"]):
            if all(options[name] is None for name in names):
                raise SettingsError(f"The task group {group_id!r} needs {' or '.join(names)}.")

        stages: dict[type[StageOperator], dict[str, Any]] = {
            operators.FitPCAOperator: {"job": self.group_id},
            operators.ComputeCutpointsOperator: {},
            operators.AssignStrataOperator: {},
            operators.SampleOperator: {},
            operators.ValidateSampleOperator: {},
            operators.PublishSampleOperator: {
                "job": self.group_id,
                "asset": asset,
                "outlets": outlets,
            },
        }
        self.tasks: dict[str, StageOperator] = {}
        single, run = dict(task_arguments or {}), None
        for operator, own in stages.items():
            arguments = {**kwargs, **options, **own, **single.pop(operator.stage, {})}
            task = operator(
                task_id=operator.stage, dag=self.dag, task_group=self, run=run, **arguments
            )
            self.tasks[operator.stage], run = task, task.output
        if single:
            raise SettingsError(f"task_arguments has {[*single]}. Use: {', '.join(self.tasks)}.")

    @property
    def output(self) -> XComArg:
        """The publication: its `destination`, `rows`, `metrics`, `sha256` and `report`."""
        return self.tasks["publish"].output

    @property
    def asset(self) -> Asset:
        """Updated on each real publication. Give it to another DAG as its `schedule`."""
        return self.tasks["publish"].outlets[0]

    def then_prune(self, **arguments: Any) -> operators.PruneRunsOperator:
        """Add, after the group, a PruneRunsOperator for this group's runs alone."""
        defaults = {
            "task_id": f"prune_{str(self.group_id).rpartition('.')[2]}",
            "workdir": self.tasks["fit_pca"].options.given["workdir"],
        }
        prune = operators.PruneRunsOperator(
            job=self.group_id, dag=self.dag, task_group=self.parent_group, **defaults | arguments
        )
        self.set_downstream(prune)
        return prune
