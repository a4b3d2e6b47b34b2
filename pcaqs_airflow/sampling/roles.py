"""Decide from a pilot what each column is, and whether it steers selection.

Only values and types decide. A column's name never does.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pcaqs_airflow.config import SamplingConfig
from pcaqs_airflow.core.codes import CALENDAR
from pcaqs_airflow.core.features import FIRST_CATEGORY_CODE, NULL_CODE
from pcaqs_airflow.core.scaling import centre_and_scale
from pcaqs_airflow.errors import SettingsError, SourceError
from pcaqs_airflow.io.columns import MOST_COLUMNS
from pcaqs_airflow.io.encoding import (
    LONGEST_LABEL_BYTES,
    CategoryColumn,
    Encoding,
    NumberColumn,
    calendar_parts,
    is_number_list,
    is_text,
    number_arrays,
    number_places,
    plain,
    plain_type,
)

log = logging.getLogger(__name__)

# Why a column does not guide.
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


def choose_encoding(
    schema: pa.Schema, pilot: pa.Table, rows: int, config: SamplingConfig
) -> Encoding:
    """`pilot` has the `fitting_rows` of a table with this schema and this many rows."""
    fields = [schema.field(name) for name in pilot.schema.names]
    places, lengths = number_places(pa.schema(fields)), list_lengths(pilot)
    if len(places) + sum(lengths.values()) > MOST_COLUMNS:
        raise SourceError(
            f"With its lists the source has {len(places) + sum(lengths.values()):,} number "
            f"columns, and the limit is {MOST_COLUMNS:,}. Choose fewer with columns or exclude."
        )
    places += [(name, element) for name, length in lengths.items() for element in range(length)]
    numbers = [
        _number_column(pilot[name], name, element, values, rows, config)
        for (name, element), values in zip(places, number_arrays(pilot, places), strict=True)
    ]
    named = {name for name, _ in places}
    categories = [_category_column(f, pilot[f.name], config) for f in fields if f.name not in named]
    categories += [
        _calendar_column(field.name, part, pilot[field.name], config)
        for field in fields
        for part in calendar_parts(field.type)
    ]
    if all(column.unused for column in Encoding(numbers, categories).columns):
        numbers = [
            replace(column, unused=None, identifier=False)
            if column.unused == IDENTIFIER
            else column
            for column in numbers
        ]
    return Encoding(numbers, categories)


def list_lengths(data: pa.Table) -> dict[str, int]:
    """The columns whose type lets lists differ in length, but whose lists are all equally long."""
    lengths = {}
    for field in data.schema:
        if is_number_list(field.type) and not pa.types.is_fixed_size_list(plain_type(field.type)):
            found = pc.unique(pc.list_value_length(plain(data[field.name]))).drop_null()
            if len(found) == 1 and 0 < found[0].as_py() <= MOST_COLUMNS:
                lengths[field.name] = found[0].as_py()
    return lengths


def with_found_values(encoding: Encoding, refitted: Encoding) -> Encoding:
    """The encoding with names for its buckets, from the vocabularies of a better pilot."""
    vocabularies = {c.name: c.vocabulary for c in refitted.categories if c.buckets}
    categories = []
    for column in encoding.categories:
        found: dict[str, list[str]] = {}
        labels = vocabularies.get(column.name, []) if column.complete else []
        values = pa.array([label.encode(errors="surrogateescape") for label in labels], pa.binary())
        codes = column.codes(pa.chunked_array([values])).tolist() if labels else []
        for label, code in zip(labels, codes, strict=True):
            if code >= column.first_bucket:
                found.setdefault(str(code), []).append(label)
        categories.append(replace(column, found=found))
    return replace(encoding, categories=categories)


def check_roles(encoding: Encoding, config: SamplingConfig) -> None:
    """Refuse a column that is named to steer the sample, and cannot."""
    for column in encoding.categories:
        for option in ("guide_by", "target"):
            named = column.name in config.needed_columns().get(option, ())
            if named and not column.vocabulary and column.unused != EMPTY:
                raise SettingsError(
                    f"{option} names {column.name!r}, which cannot steer a sample "
                    f"({TEXT if column.buckets else NESTED}). "
                    "Name numbers, dates or categories."
                )


def log_roles(encoding: Encoding) -> None:
    """Say which columns guide the sample, and why the others do not."""
    guides = encoding.guides()
    nulls_only = {column.name for column in guides.categories if not column.vocabulary}
    names = [f"{name} (its nulls)" if name in nulls_only else name for name in guides.names]
    log.info("Guiding the sample: %s", _listed(names) or "nothing, so rows are drawn at random")
    by_reason: dict[str, dict[str, None]] = {}
    guiding = set(guides.names)
    for column in encoding.columns:
        if column.unused and column.name not in guiding:
            by_reason.setdefault(column.unused, {})[column.name] = None
    if by_reason:
        parts = (f"{reason}: {_listed(list(some))}" for reason, some in by_reason.items())
        log.info("Not guiding, but kept: %s", "; ".join(parts))


def _listed(names: Sequence[str], most: int = 40) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def _set_aside(name: str, config: SamplingConfig) -> str | None:
    if name in config.guide_by or name == config.target:
        return None
    if name in config.key or name in config.entity_columns:
        return KEY
    return NOT_CHOSEN if config.guide_by else None


def _number_column(
    pilot: pa.ChunkedArray,
    name: str,
    element: int | None,
    values: np.ndarray,
    rows: int,
    config: SamplingConfig,
) -> NumberColumn:
    present = np.sort(values[np.isfinite(values)]).astype(np.float64)
    unused, chosen = _set_aside(name, config), name in config.guide_by or name == config.target
    identifier = unused == KEY or (not chosen and _counts_rows(pilot, rows))
    if not len(present):
        unused = unused or EMPTY
    elif present[0] == present[-1] and len(present) == len(values):
        unused = unused or CONSTANT
    elif identifier:
        unused = unused or IDENTIFIER
    return NumberColumn(name, element, *centre_and_scale(present, len(values)), unused, identifier)


def _counts_rows(pilot: pa.ChunkedArray, rows: int) -> bool:
    """Whether the values are integers that never repeat, and leave few gaps between them."""
    if not pa.types.is_integer(pilot.type) or len(pilot) < _LEAST_ROWS_FOR_ID or pilot.null_count:
        return False
    values = np.sort(pilot.to_numpy())
    return int(values[-1]) - int(values[0]) < 2 * rows and bool(np.diff(values).all())


def _category_column(
    field: pa.Field, pilot: pa.ChunkedArray, config: SamplingConfig
) -> CategoryColumn:
    text = is_text(field.type)
    labelled = text and field.name not in config.entity_columns
    vocabulary, distinct = _vocabulary(pilot) if labelled else ([], 0)
    reason = None
    if pilot.null_count == len(pilot):
        reason = EMPTY
    elif not pilot.null_count and not vocabulary:
        reason = TEXT if text else NESTED
    elif not pilot.null_count and distinct == 1:
        reason = CONSTANT
    return CategoryColumn(
        field.name,
        vocabulary,
        _set_aside(field.name, config) or reason,
        buckets=min(_BUCKETS, 256 - FIRST_CATEGORY_CODE - len(vocabulary)) if text else 0,
        complete=labelled and distinct == len(vocabulary),
    )


def _calendar_column(
    name: str, part: str, pilot: pa.ChunkedArray, config: SamplingConfig
) -> CategoryColumn:
    column = CategoryColumn(name, CALENDAR[part], part=part)
    constant = np.count_nonzero(np.bincount(column.codes(pilot))[NULL_CODE + 1 :]) < 2
    return replace(column, unused=_set_aside(name, config) or (CONSTANT if constant else None))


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
