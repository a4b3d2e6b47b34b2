"""Options and defaults outside the pipeline. An option that would be ignored is an error."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pcaqs_airflow.config.job import Settings, check_names
from pcaqs_airflow.errors import SettingsError

KEEP_RUNS = 10
IDLE_HOURS = 48.0

READER_OPTIONS = frozenset({"query", "where", "params", "read_options"})
_SHARED = frozenset({"columns", "exclude", "key", "group_by", "weight_column", "seed", "workers"})
SAMPLE_OPTIONS = _SHARED | {
    *("guide_by", "rate", "rows", "stratify_by", "min_per_class", "class_rates"),
    *("selection", "allocation", "components", "bins", "preset", "smoothing"),
}
COMPARE_OPTIONS = (
    _SHARED
    | READER_OPTIONS
    | {"max_kl", "max_energy", "max_mmd", "min_gain", "metrics", "limits", "mmd_gamma", "suite"}
    | {"max_rate"}
)
REFERENCE_OPTIONS = (_SHARED | READER_OPTIONS) - {"weight_column"}


def parse_for(use: str, allowed: frozenset[str], options: Mapping[str, Any]) -> Settings:
    check_names(options)
    for name, value in options.items():
        if name not in allowed and value is not None:
            raise SettingsError(f"{name} does not apply to {use}. Leave it out.")
    return Settings.parse(options)


def default_workdir() -> str:
    """Outside Airflow. It does not follow the current folder, so each run finds the last."""
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
    return os.environ.get("PCAQS_WORKDIR") or str(Path(state, "pcaqs"))
