"""Permanent failures, which a retry cannot mend. Airflow retries any other failure."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping
from typing import Any


class PcaqsError(Exception):
    """The root of every permanent failure. The message gives the value, cause and remedy."""

    exit_code = 2


class SettingsError(PcaqsError, ValueError):
    """An option is invalid, or impossible for this table."""


class SourceError(PcaqsError):
    """The source is missing, unreadable, unusable, or changed under the run."""


class DestinationError(PcaqsError):
    """The destination cannot or may not take the sample."""


class ConcurrentRefreshError(DestinationError):
    """Another sample was published after this incremental run began."""


class ArtifactError(PcaqsError):
    """A file of the run is missing, damaged or out of date."""


class AccessError(PcaqsError, PermissionError):
    """A store refuses to read or write a path."""


class MissingExtraError(PcaqsError):
    """An optional back end is not installed."""

    def __init__(self, feature: str, extra: str) -> None:
        super().__init__(feature, extra)

    def __str__(self) -> str:
        feature, extra = self.args
        return f"{feature} needs the {extra!r} extra: pip install 'pcaqs-airflow[{extra}]'"


class GateRefusedError(PcaqsError):
    """The sample did not pass the gate. `facts` has the verdict's figures and report."""

    exit_code = 3

    def __init__(self, message: str, facts: Mapping[str, Any] | None = None) -> None:
        super().__init__(message)
        self.facts = dict(facts or {})


def did_you_mean(name: str, choices: Iterable[str]) -> str:
    """A sentence that suggests the choice closest to `name`, or "" if no choice is close."""
    by_folded = {choice.casefold(): choice for choice in choices}
    close = difflib.get_close_matches(name.casefold(), by_folded, n=1)
    return f"Did you mean {by_folded[close[0]]!r}?" if close else ""
