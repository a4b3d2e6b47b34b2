"""Pruning as a task."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pcaqs_airflow.config import Option, parsers
from pcaqs_airflow.config.uses import IDLE_HOURS, KEEP_RUNS
from pcaqs_airflow.provider.connections import AirflowConnections
from pcaqs_airflow.provider.options import workdir_or_default
from pcaqs_airflow.provider.task import PcaqsOperator

if TYPE_CHECKING:
    from airflow.sdk import Context


class PruneRunsOperator(PcaqsOperator):
    """Delete old runs. The published run and runs in progress always stay.

    It runs after a skipped publication too. It does not run after a failure, since a last task
    that succeeds would make Airflow call the whole DAG run a success.

    Args:
        workdir: Default: `[pcaqs] workdir` in Airflow's configuration.
        job: The id of a DownsampleTaskGroup, or of a FitPCAOperator, in this DAG.
            Default: every job in the workdir.
        keep: How many of each job's newest publications to keep, and of its other finished runs.
        idle_hours: How long an unfinished run counts as in progress.
    """

    template_fields: Sequence[str] = ("workdir", "keep", "idle_hours")

    def __init__(
        self,
        *,
        workdir: Any = None,
        job: str | None = None,
        keep: int | str = KEEP_RUNS,
        idle_hours: float | str = IDLE_HOURS,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"trigger_rule": "none_failed", **kwargs})
        self.workdir, self.job = workdir, job
        self.keep, self.idle_hours = keep, idle_hours

    def work(self, context: Context) -> dict[str, Any]:
        from pcaqs_airflow.provider.run_names import job_folder
        from pcaqs_airflow.runs.prune import prune
        from pcaqs_airflow.storage import locate

        connections, task = AirflowConnections(), context["ti"]
        pruned = prune(
            locate(workdir_or_default(self.workdir), connections),
            connections,
            keep=self._parsed("keep", parsers.whole(0)),
            idle_hours=self._parsed("idle_hours", parsers.positive),
            job=self.job and job_folder(task.dag_id, self.job, task.map_index),
        )
        for name in [*pruned.deleted, *(f"the extract of {n}" for n in pruned.extracts_removed)]:
            self.log.info("Deleted %s", name)
        return {
            "deleted": len(pruned.deleted),
            "extracts_removed": len(pruned.extracts_removed),
            "kept": pruned.kept,
        }

    def _parsed(self, name: str, parser: parsers.Parser) -> Any:
        return Option(None, parser, "").read(name, getattr(self, name))
