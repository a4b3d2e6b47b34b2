"""The job's options, as the source checks see them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class CheckOptions:
    """What the job asks of the source checks.

    Attributes:
        classes: The columns of `stratify_by`. Their rare classes are watched, as the target's are.
        time: The run's `as_of`, in seconds since 1970.
    """

    max_drift: float | Mapping[str, float | None] | None = None
    accept_drift: bool = False
    target: str | None = None
    classes: tuple[str, ...] = ()
    time: float = 0.0

    def is_exempt(self, name: str) -> bool:
        """Whether `max_drift` maps the column to None."""
        return isinstance(self.max_drift, Mapping) and self.max_drift.get(name, 0) is None

    def limit_of(self, name: str) -> float | None:
        """The column's own limit in `max_drift`."""
        return self.max_drift.get(name) if isinstance(self.max_drift, Mapping) else None

    @property
    def table_limit(self) -> float | None:
        """`max_drift`, if it is one number."""
        return None if isinstance(self.max_drift, Mapping) else self.max_drift
