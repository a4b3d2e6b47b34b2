"""All the options of one job."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from pcaqs_airflow.config.gate import GateConfig
from pcaqs_airflow.config.options import Option, Rule, check_known
from pcaqs_airflow.config.output import OutputConfig
from pcaqs_airflow.config.run import RunConfig
from pcaqs_airflow.config.sampling import SamplingConfig
from pcaqs_airflow.config.source import SourceConfig


@dataclass(frozen=True, kw_only=True)
class Settings(RunConfig, OutputConfig, GateConfig, SamplingConfig, SourceConfig):
    """Every group of options."""

    def rules(self) -> list[Rule]:
        hidden = set(self.exclude) & {*self.guide_by, *self.key, *self.stratify_by, *self.group_by}
        return [
            *SamplingConfig.rules(self),
            *RunConfig.rules(self),
            (
                hidden,
                f"{sorted(hidden)} is excluded, so it cannot also be in guide_by, key, "
                "stratify_by or group_by. Remove it from one of them.",
            ),
        ]

    def require_whole_job(self) -> None:
        self.require("source")
        self.require("destination")
        self.require_size()


OPTIONS: dict[str, Option] = Settings.options()


def check_names(names: Iterable[str]) -> None:
    check_known(names, OPTIONS)
