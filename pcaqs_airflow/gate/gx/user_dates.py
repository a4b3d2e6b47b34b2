"""The dates in a user's expectation, which JSON and GX's own store both turn into text.

Text equals no timestamp, so left alone a check such as "not in this set" could never fail.
"""

from __future__ import annotations

from collections.abc import Mapping
from datetime import date
from typing import Any

import pandas as pd
from great_expectations.expectations.expectation import Expectation

from pcaqs_airflow.errors import SettingsError

_DATED_ARGUMENTS = ("min_value", "max_value", "value_set")
_EQUALITIES = ("==", "!=", "IN", "NOT_IN")


def dated_arguments(expectation: Expectation, frame: pd.DataFrame) -> dict[str, Any]:
    """Its bounds and value set as timestamps, if its column holds dates or timestamps."""
    arguments = expectation.configuration.kwargs
    _check_condition(arguments.get("row_condition") or {}, frame)
    name = arguments.get("column")
    if not _is_dated(name, frame):
        return {}
    zone = frame[name].dt.tz

    def typed(value: Any) -> Any:
        if isinstance(value, list):
            return [typed(item) for item in value]
        if not isinstance(value, str | date):
            return value
        try:
            moment = pd.Timestamp(value)
            return moment.tz_convert(zone) if moment.tz else moment.tz_localize(zone)
        except ValueError:
            raise SettingsError(
                f"The suite compares column {name!r} with {value!r}, which is not a date or "
                "time. Write it as 2024-01-31 or 2024-01-31T12:00:00+00:00."
            ) from None

    return {key: typed(arguments[key]) for key in _DATED_ARGUMENTS if arguments.get(key)}


def _is_dated(name: Any, frame: pd.DataFrame) -> bool:
    return name in frame and pd.api.types.is_datetime64_any_dtype(frame[name])


def _check_condition(condition: Any, frame: pd.DataFrame) -> None:
    if not isinstance(condition, Mapping):
        return
    for part in condition.get("conditions", ()):
        _check_condition(part, frame)
    name = condition.get("column", {}).get("name")
    if "parameter" in condition and condition["operator"] in _EQUALITIES and _is_dated(name, frame):
        raise SettingsError(
            f"The suite has a row condition with {condition['operator']} on the dates in {name!r}, "
            "which Great Expectations would never find equal. Use >= and <= instead."
        )
