"""The options that say where and how a job runs."""

from __future__ import annotations

from dataclasses import dataclass

from pcaqs_airflow.config import parsers as parse
from pcaqs_airflow.config.options import Config, Rule, option


@dataclass(frozen=True, kw_only=True)
class RunConfig(Config):
    """Where a job keeps its runs, and what does the work. No option here changes a row."""

    workdir: str | None = option(None, parse.location, "The folder or URI that holds the runs.")
    job: str | None = option(
        None, parse.text, "The name of the job whose history this run belongs to."
    )
    workers: int | None = option(
        None, parse.whole(1, 1024), "Threads to use. Default: the CPUs available."
    )
    engine: str = option(
        None, parse.choice("threads", "spark"), "threads, or spark for a cluster.", "threads"
    )
    spark: str | None = option(
        None, parse.text, "Spark's Airflow connection id or URL. Default: the active session."
    )

    def rules(self) -> list[Rule]:
        return [
            (
                self.spark and self.engine != "spark",
                "spark names a cluster, which only engine='spark' uses. Set that too.",
            ),
        ]
