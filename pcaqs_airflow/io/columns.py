"""Which of a table's columns a job reads."""

from __future__ import annotations

import difflib
from collections import Counter
from collections.abc import Iterable, Sequence

from pcaqs_airflow.config import Settings
from pcaqs_airflow.errors import SettingsError, SourceError

MOST_COLUMNS = 10_000


def chosen_columns(available: Sequence[str], settings: Settings) -> list[str]:
    """The columns to publish, in source order, once every column option is checked."""
    for option in ("columns", "exclude"):
        check_columns(option, getattr(settings, option), available)
    wanted = set(settings.columns or available) - set(settings.exclude)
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
    for option in ("guide_by", "key", "stratify_by", "group_by"):
        check_columns(option, getattr(settings, option), chosen)
    return chosen


def check_columns(option: str, names: Iterable[str], available: Sequence[str]) -> None:
    by_folded = {name.casefold(): name for name in available}
    known = set(available)
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name.casefold(), by_folded, n=1)
            listed = ", ".join(available[:20]) + (", ..." if len(available) > 20 else "")
            remedy = f"Did you mean {by_folded[close[0]]!r}?" if close else f"They are: {listed}."
            raise SettingsError(
                f"{option} names {name!r}, which is not among the columns. {remedy}"
            )


def unused_name(names: Sequence[str]) -> str:
    """A name for a working column that cannot clash with any of `names`."""
    return "_" * (max(map(len, names)) + 1)
