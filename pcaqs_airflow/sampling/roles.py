"""Decide from the first read what each column is, and whether it steers selection."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pcaqs_airflow.config import Settings
from pcaqs_airflow.core.codes import CALENDAR
from pcaqs_airflow.core.features import FIRST_CATEGORY_CODE, NULL_CODE
from pcaqs_airflow.core.moments import Moments
from pcaqs_airflow.core.scaling import centre_and_scale
from pcaqs_airflow.errors import SettingsError, SourceError
from pcaqs_airflow.io.encoding import (
    LONGEST_LABEL_BYTES,
    CategoryColumn,
    Encoding,
    NumberColumn,
    calendar_parts,
    is_text,
    number_arrays,
    number_places,
    plain_type,
)

log = logging.getLogger(__name__)

KEY = "named as key or group_by"
NOT_CHOSEN = "not in guide_by"
IDENTIFIER = "an id"
CONSTANT = "constant"
EMPTY = "no values"
TEXT = "ids or free text"
NESTED = "nested"

_LARGEST_VOCABULARY = 250
_BUCKETS = 32
_LEAST_SHARE = 0.001
_LEAST_ROWS_FOR_ID = 100
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|key|uuid))$|[a-z]I[dD]$")


def profile_columns(
    schema: pa.Schema,
    pilot: pa.Table,
    moments: Moments,
    nulls: Mapping[str, int],
    settings: Settings,
) -> Encoding:
    """`nulls` has the null count of each column that is not read as numbers."""
    numbers = _number_columns(schema, pilot, moments, settings)
    categories = [
        _category_column(schema.field(name), pilot[name], count, moments.rows, settings)
        for name, count in nulls.items()
    ]
    categories += _calendar_columns(schema, pilot, settings)
    if not any(column.unused is None for column in Encoding(numbers, categories).columns):
        numbers = [
            replace(column, unused=None, identifier=False)
            if column.unused == IDENTIFIER
            else column
            for column in numbers
        ]
    return Encoding(numbers, categories)


def check_usable(encoding: Encoding, settings: Settings) -> None:
    """Refuse a table that these settings cannot sample, or whose sample cannot be checked."""
    for column in encoding.categories:
        if column.name in settings.guide_by and column.unused in (TEXT, NESTED):
            raise SettingsError(
                f"guide_by names {column.name!r}, which cannot steer a sample "
                f"({column.unused}). Name columns of numbers, dates or categories."
            )
    if settings.weighted and settings.weight_column in encoding.names:
        raise SettingsError(
            f"The source already has a column {settings.weight_column!r}, which the sample's "
            "weights would replace. Give weight_column another name, or exclude that column."
        )
    usable = [column for column in encoding.numbers if column.unused not in (KEY, EMPTY)]
    if not (usable or any(column.vocabulary for column in encoding.categories)):
        reasons = _describe_unused(encoding) or "only the nulls of text or nested columns"
        raise SourceError(
            f"No column can guide the sample ({reasons}). "
            "Add a column of numbers, dates, booleans or categories."
        )


def log_roles(encoding: Encoding) -> None:
    guides = encoding.guides()
    nulls_only = {column.name for column in guides.categories if not column.vocabulary}
    names = [f"{name} (its nulls)" if name in nulls_only else name for name in guides.names]
    log.info("Guiding the sample: %s", _listed(names) or "no column varies")
    if unused := _describe_unused(encoding):
        log.info("Not guiding, but kept: %s", unused)


def _describe_unused(encoding: Encoding) -> str:
    guiding = set(encoding.guides().names)
    by_reason: dict[str, dict[str, None]] = {}
    for column in encoding.columns:
        if column.unused and column.name not in guiding:
            by_reason.setdefault(column.unused, {})[column.name] = None
    return "; ".join(f"{reason}: {_listed(list(names))}" for reason, names in by_reason.items())


def _listed(names: Sequence[str], most: int = 40) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def _set_aside(name: str, settings: Settings) -> str | None:
    if settings.guide_by and name in settings.guide_by:
        return None
    if name in settings.key or name in settings.group_by:
        return KEY
    return NOT_CHOSEN if settings.guide_by else None


def _number_columns(
    schema: pa.Schema, pilot: pa.Table, moments: Moments, settings: Settings
) -> list[NumberColumn]:
    places = number_places(schema)
    means, sds, present, varies = moments.means, moments.sds, moments.present, moments.varies
    columns = []
    for index, values in enumerate(number_arrays(pilot, places)):
        name, element = places[index]
        unused = _set_aside(name, settings)
        identifier = unused == KEY or (
            name not in settings.guide_by
            and _is_identifier(schema.field(name), pilot[name], moments, index)
        )
        if not present[index]:
            unused = unused or EMPTY
        elif not varies[index] and present[index] == moments.rows:
            unused = unused or CONSTANT
        elif identifier:
            unused = unused or IDENTIFIER
        centre, scale = centre_and_scale(values, float(means[index]), float(sds[index]))
        columns.append(NumberColumn(name, element, centre, scale, unused, identifier))
    return columns


def _is_identifier(field: pa.Field, pilot: pa.ChunkedArray, moments: Moments, index: int) -> bool:
    """Integers that never repeat, and either count up or are named as ids are."""
    if not pa.types.is_integer(plain_type(field.type)) or len(pilot) < _LEAST_ROWS_FOR_ID:
        return False
    counts_up = moments.rows - 1 <= moments.highs[index] - moments.lows[index] < 2 * moments.rows
    if not (counts_up or _ID_NAME.search(field.name)) or pilot.null_count:
        return False
    return bool(np.diff(np.sort(pilot.to_numpy())).all())


def _category_column(
    field: pa.Field, pilot: pa.ChunkedArray, nulls: int, rows: int, settings: Settings
) -> CategoryColumn:
    text = is_text(field.type)
    labelled = text and field.name not in settings.group_by
    vocabulary, distinct = _vocabulary(pilot) if labelled else ([], 0)
    reason = None
    if nulls == rows:
        reason = EMPTY
    elif not nulls and not vocabulary:
        reason = TEXT if text else NESTED
    elif not nulls and distinct == 1:
        reason = CONSTANT
    complete = labelled and distinct == len(vocabulary)
    return CategoryColumn(
        field.name,
        vocabulary,
        _set_aside(field.name, settings) or reason,
        buckets=min(_BUCKETS, 256 - FIRST_CATEGORY_CODE - len(vocabulary)) if text else 0,
        complete=complete,
    )


def _calendar_columns(
    schema: pa.Schema, pilot: pa.Table, settings: Settings
) -> list[CategoryColumn]:
    columns = []
    for field in schema:
        for part in calendar_parts(field.type):
            column = CategoryColumn(field.name, CALENDAR[part], part=part)
            codes = column.codes(pilot[field.name])
            constant = len(np.unique(codes[codes != NULL_CODE])) < 2
            unused = _set_aside(field.name, settings) or (CONSTANT if constant else None)
            columns.append(replace(column, unused=unused))
    return columns


def _vocabulary(pilot: pa.ChunkedArray) -> tuple[list[str], int]:
    """The values that act as categories, commonest first, and the count of distinct values."""
    tally = pc.value_counts(pilot.drop_null())
    values, counts = tally.field("values"), tally.field("counts").to_numpy()
    seen = int(counts.sum())
    few = len(counts) <= min(_LARGEST_VOCABULARY, max(seen // 2, 1))
    least = 1 if few else max(_LEAST_SHARE * seen, 2 if seen < 1000 else 5)
    common = np.flatnonzero(
        (counts >= least) & (pc.binary_length(values).to_numpy() <= LONGEST_LABEL_BYTES)
    )
    ranked = sorted(zip(-counts[common], values.take(common).to_pylist(), strict=True))
    labels = [value.decode(errors="surrogateescape") for _, value in ranked[:_LARGEST_VOCABULARY]]
    return labels, len(counts)
