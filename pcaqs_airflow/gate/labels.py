"""Words for bins and categories, none of which may give away a single row."""

from __future__ import annotations

import math
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa

from pcaqs_airflow.core.features import FIRST_CATEGORY_CODE
from pcaqs_airflow.gate.examination import Examination
from pcaqs_airflow.io.encoding import CategoryColumn, NumberColumn, plain_type

LEAST_NAMED_ROWS = 25
LEAST_NAMED_SHARE = 0.01
_LONGEST_LABEL = 60
_SECONDS = {"s": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_DAY = 86_400
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def category_name(examination: Examination, index: int, code: int) -> str | None:
    """The category's text, or None if it is rare enough to be somebody's name."""
    reference = examination.reference
    column = reference.encoding.columns[index]
    assert isinstance(column, CategoryColumn)
    least = max(LEAST_NAMED_ROWS, LEAST_NAMED_SHARE * reference.rows)
    rare = reference.summary.cells[index, code] < least
    listed = 0 <= code - FIRST_CATEGORY_CODE < len(column.vocabulary)
    if rare or not listed or column.name in examination.private:
        return None
    text = column.vocabulary[code - FIRST_CATEGORY_CODE]
    text = text.encode(errors="surrogateescape").decode(errors="replace")
    return text if len(text) <= _LONGEST_LABEL else f"{text[: _LONGEST_LABEL - 3]}..."


def number_texts(column: NumberColumn, kind: pa.DataType, features: list[float]) -> list[str]:
    """Increasing values in feature units, as the column's own, rounded as far as they allow."""
    kind = plain_type(kind.value_type if column.element is not None else kind)
    values = [column.centre + column.scale * feature for feature in features]
    if pa.types.is_boolean(kind):
        return [str(value > 0.5).lower() for value in values]
    if pa.types.is_temporal(kind):
        unit = _DAY if kind == pa.date32() else _SECONDS[getattr(kind, "unit", "ms")]
        return _time_texts(kind, [value * unit for value in values])
    # Features are single precision, so a value near 0 comes back as noise near 0.
    values = [0.0 if abs(value) < 1e-6 * abs(value - column.centre) else value for value in values]
    least = 0 if pa.types.is_integer(kind) else -math.inf
    distinct = len({round(value) for value in values} if least == 0 else set(values))
    for digits in range(3, 16):
        texts = [_rounded(value, digits, least) for value in values]
        if len(set(texts)) == distinct:
            break
    return texts


def _rounded(value: float, digits: int, least_place: float) -> str:
    if not (value and math.isfinite(value)):
        return "0" if not value else str(value)
    if not 1e-4 <= abs(value) < 1e12 and (least_place or abs(value) > 1):
        return f"{value:.{digits}g}"
    place = math.floor(math.log10(abs(value))) + 1 - digits
    place = int(max(min(place, 0) if abs(value) < 1e4 else place, least_place))
    text = f"{round(value, -place) + 0.0:.{max(-place, 0)}f}"
    return text.rstrip("0").rstrip(".") if "." in text else text


def _time_texts(kind: pa.DataType, seconds: list[float]) -> list[str]:
    try:
        if pa.types.is_duration(kind):
            return [f"{value:.4g} s" for value in seconds]
        moments = [_EPOCH + timedelta(seconds=round(value)) for value in seconds]
    except OverflowError:
        return [f"{value / _DAY / 365.2425 + 1970:.0f}" for value in seconds]
    if pa.types.is_time(kind):
        return [f"{moment:%H:%M:%S}" for moment in moments]
    gaps = np.diff(seconds)
    finest = gaps[gaps > 0].min(initial=np.inf)
    if pa.types.is_date(kind) or finest >= 3 * _DAY:
        return [f"{(moment + timedelta(hours=12)).date()}" for moment in moments]
    layout = "%Y-%m-%d %H:%M" + (":%S" if finest < 120 else "")
    zone = " UTC" if kind.tz else ""
    return [f"{moment:{layout}}{zone}" for moment in moments]
