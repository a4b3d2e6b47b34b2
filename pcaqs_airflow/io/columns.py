"""Which of a table's columns a job reads."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from pcaqs_airflow.config import SourceConfig
from pcaqs_airflow.errors import SettingsError, SourceError, did_you_mean

MOST_COLUMNS = 10_000


def chosen_columns(available: Sequence[str], config: SourceConfig) -> list[str]:
    """The columns to publish, in source order, once every column option is checked."""
    for option in ("columns", "exclude"):
        check_columns(option, getattr(config, option), available)
    wanted = set(config.columns or available) - set(config.exclude)
    chosen = [name for name in available if name in wanted]
    if not chosen:
        raise SettingsError("columns and exclude leave no column. Keep at least one.")
    if len(chosen) > MOST_COLUMNS:
        raise SourceError(
            f"The source has {len(chosen):,} columns, and the limit is {MOST_COLUMNS:,}. "
            "Choose fewer with columns or exclude."
        )
    if repeated := [name for name, count in Counter(chosen).items() if count > 1]:
        raise SourceError(f"The source has several columns named {repeated[0]!r}. Rename them.")
    return chosen


def check_columns(option: str, names: Iterable[str], available: Sequence[str]) -> None:
    known = set(available)
    for name in names:
        if name not in known:
            listed = ", ".join(available[:20]) + (", ..." if len(available) > 20 else "")
            remedy = did_you_mean(name, available) or f"They are: {listed}."
            raise SettingsError(
                f"{option} names {name!r}, which is not among the columns. {remedy}"
            )
