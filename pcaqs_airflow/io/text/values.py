"""The types of a text file's columns.

A column takes a type only if that keeps the meaning of every value in it. DuckDB's own choice
would turn `yes` into true, round `1.5` into a column of whole numbers, and leave `NA` among
numbers as text.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pcaqs_airflow.errors import SourceError
from pcaqs_airflow.io.retyping import leaf_values
from pcaqs_airflow.io.text import dates

_MISSING = pa.array(
    [
        *("", "NA", "na", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "None", "\\N", "NaT"),
        *("?", "-", "--", ".", "*", "**", "***", "****", "#DIV/0!", "#NUM!", "#VALUE!"),
    ]
)
_FIRST_VALUES = 64
_EXACT_IN_A_FLOAT = 2**53
_LONGEST_WHOLE_NUMBER = 1e38


class MisfitError(ValueError):
    """A value does not have the type in which it was read."""


@dataclass(frozen=True)
class Reading:
    type: pa.DataType
    parse: Callable[[pa.Array], pa.Array]

    def read(self, values: pa.Array) -> pa.Array:
        if values.null_count == len(values):
            return pa.nulls(len(values), self.type)
        for prepare in (lambda raw: raw, present):
            with suppress(pa.ArrowInvalid, MisfitError):
                self.parse(prepare(values[:_FIRST_VALUES]))  # Arrow is slow to fail on many.
                return self.parse(prepare(values))
        raise MisfitError

    def fits(self, values: pa.Array) -> bool:
        try:
            self.read(values)
        except MisfitError:
            return False
        return True


def present(values: pa.Array) -> pa.Array:
    trimmed = pc.replace_substring(pc.utf8_trim_whitespace(values), "\N{MINUS SIGN}", "-")
    return pc.if_else(pc.is_in(trimmed, _MISSING), None, trimmed)


def _refuse(values: pa.Array, pattern: str) -> None:
    if pc.any(pc.match_substring_regex(values, pattern)).as_py():
        raise MisfitError


def _require(values: pa.Array, pattern: str) -> None:
    if pc.all(pc.match_substring_regex(values, pattern)).as_py() is False:
        raise MisfitError


def _refuse_codes(values: pa.Array) -> None:
    """`00123`, `0x1F` and `+4930123456` parse as numbers, and are not. Two bytes tell."""
    if values.null_count == len(values):
        return
    _, offsets, data = values.buffers()
    edges = np.frombuffer(offsets, np.int32)[values.offset : values.offset + len(values) + 1]
    text, starts = np.frombuffer(data, np.uint8), edges[:-1]
    signs = text.take(starts, mode="clip")
    starts = starts + (signs <= ord("-"))
    first, second = text.take(starts, mode="clip"), text.take(starts + 1, mode="clip")
    padded = (first == ord("0")) & (second != ord(".")) & (starts + 1 < edges[1:])
    if (doubtful := padded | (signs == ord("+"))).any():
        _refuse(values.filter(doubtful), r"^[-+]?0[\dxX]|^\+\d{7,}$")


def _whole(values: pa.Array) -> pa.Array:
    numbers = values.cast(pa.int64())
    _refuse_codes(values)
    return numbers


def _with_point(values: pa.Array) -> pa.Array:
    numbers = values.cast(pa.float64())
    _refuse_codes(values)
    if (large := np.abs(numbers.to_numpy(zero_copy_only=False)) >= _EXACT_IN_A_FLOAT).any():
        _require(values.filter(large), "[eEnN]")  # An exponent or `inf`, and not a long id
        _refuse(values.filter(pc.is_inf(numbers)), r"\d")
    return numbers


def are_measurements(values: pa.Array) -> bool:
    """Whether these are plain floats with more decimals than codes or grouped numbers have."""
    try:
        _with_point(values[:_FIRST_VALUES])
        _with_point(values)
    except (pa.ArrowInvalid, MisfitError):
        return False
    return bool(pc.any(pc.match_substring_regex(values[:_FIRST_VALUES], r"\.\d{5}")).as_py())


def check_floats(name: str, values: pa.Array) -> None:
    """A float that another reader made may have been a whole number too long for it."""
    for leaf in leaf_values(values):
        if leaf.type != pa.float64():
            continue
        sizes = np.abs(leaf.to_numpy(zero_copy_only=False))
        large = sizes[sizes >= _EXACT_IN_A_FLOAT]
        if len(large) and leaf is values:
            raise MisfitError  # The column is then read from its text.
        if (large < _LONGEST_WHOLE_NUMBER).any():
            raise SourceError(
                f"Column {name!r} nests a number of about {large.min():.3g}, which a float may "
                "round. Give the column a type in read_options' types: JSON keeps it as text, and "
                "one with DOUBLE accepts the rounding."
            )


def _with_separators(point: str, thousands: str, values: pa.Array) -> pa.Array:
    grouped = rf"[1-9]\d{{0,2}}([{thousands}]\d{{3}})+"
    _require(values, rf"^[-+]?(\d*|{grouped})([{point}]\d+)?([eE][-+]?\d+)?$")
    plain = pc.replace_substring_regex(values, f"[{thousands}]", "")
    return _with_point(pc.replace_substring(plain, point, "."))


def _truth(values: pa.Array) -> pa.Array:
    _require(values, "(?i)^(true|false)$")
    return values.cast(pa.bool_())


def _nothing(values: pa.Array) -> pa.Array:
    if values.null_count < len(values):
        raise MisfitError
    return values


def _as_typed_while_empty(values: pa.Array) -> pa.Array:
    _nothing(present(values))
    return values


def _by_cast(kind: pa.DataType) -> Reading:
    return Reading(kind, lambda values: values.cast(kind))


_SPACES = " \u00a0\u202f'"
EMPTY = Reading(pa.string(), _as_typed_while_empty)
TEXT = Reading(pa.string(), lambda values: values)
WHOLE = Reading(pa.int64(), _whole)
POINT = Reading(pa.float64(), _with_point)
GROUPED = Reading(pa.float64(), partial(_with_separators, ".", f",{_SPACES}"))
COMMA = Reading(pa.float64(), partial(_with_separators, ",", f".{_SPACES}"))
NUMBERS = {None: (WHOLE, POINT, GROUPED, COMMA), ".": (WHOLE, POINT, GROUPED), ",": (WHOLE, COMMA)}
TIMES = tuple(
    _by_cast(kind)
    for kind in (
        pa.date32(),
        *(pa.timestamp(u, zone) for u in ("us", "ns") for zone in (None, "UTC")),
    )
)
SPELLED = {
    spelling: [
        Reading(kind, partial(dates.parse_dates, spelling, kind))
        for kind in (pa.date32(), pa.timestamp("us"))
    ]
    for spelling in dates.SPELLINGS
}


def readings(decimal_mark: str | None) -> list[Reading]:
    """Every reading, the narrowest first."""
    spelled = [reading for pair in SPELLED.values() for reading in pair]
    return [*NUMBERS[decimal_mark], *TIMES, *spelled, Reading(pa.bool_(), _truth)]
