"""The types of a text file's columns.

A column takes a type only if that keeps the meaning of every value in it. DuckDB's own choice
would turn `yes` into true, round `1.5` into a column of whole numbers, and leave `NA` among
numbers as text.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pcaqs_airflow.errors import SourceError
from pcaqs_airflow.tables.sources import text_dates

log = logging.getLogger(__name__)

_MISSING = pa.array(
    [
        *("", "NA", "na", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "None", "\\N", "NaT"),
        *("?", "-", "--", ".", "*", "**", "***", "****", "#DIV/0!", "#NUM!", "#VALUE!"),
    ]
)
_FIRST_VALUES = 64
_EXACT_IN_A_FLOAT = 2**53
_MOSTLY = 0.8
_DIGITS = r"[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?"


class MisfitError(ValueError):
    """A value does not have the type in which it was read."""


@dataclass(frozen=True)
class Reading:
    type: pa.DataType
    parse: Callable[[pa.Array], pa.Array]

    def read(self, values: pa.Array) -> pa.Array:
        if values.null_count == len(values):
            return pa.nulls(len(values), self.type)
        for prepare in (lambda raw: raw, _present):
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


def _present(values: pa.Array) -> pa.Array:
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


def refuse_inexact(numbers: pa.ChunkedArray) -> None:
    """Floats that another reader made may have been whole numbers too long for them."""
    if (pc.max(pc.abs(numbers)).as_py() or 0) >= _EXACT_IN_A_FLOAT:
        raise MisfitError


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
    _nothing(_present(values))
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
_NUMBERS = {None: (WHOLE, POINT, GROUPED, COMMA), ".": (WHOLE, POINT, GROUPED), ",": (WHOLE, COMMA)}
TIMES = tuple(
    _by_cast(kind)
    for kind in (
        pa.date32(),
        *(pa.timestamp(u, zone) for u in ("us", "ns") for zone in (None, "UTC")),
    )
)
_SPELLED = {
    spelling: [
        Reading(kind, partial(text_dates.parse_dates, spelling, kind))
        for kind in (pa.date32(), pa.timestamp("us"))
    ]
    for spelling in text_dates.SPELLINGS
}


def readings(decimal_mark: str | None) -> list[Reading]:
    """Every reading, the narrowest first."""
    spelled = [reading for pair in _SPELLED.values() for reading in pair]
    return [*_NUMBERS[decimal_mark], *TIMES, *spelled, Reading(pa.bool_(), _truth)]


class Survey:
    """Narrows each column's readings to those that fit all the values seen."""

    def __init__(self, candidates: Mapping[str, Sequence[Reading]]) -> None:
        self._viable = {name: [EMPTY, *listed] for name, listed in candidates.items()}
        self._examples: dict[str, str] = {}

    def add(self, rows: pa.Table) -> None:
        for name, viable in self._viable.items():
            values = rows[name].combine_chunks()
            if not viable or EMPTY.fits(values):
                continue
            if WHOLE in viable and WHOLE.fits(values):
                self._viable[name] = [r for r in viable if r in _NUMBERS[None]]
                continue
            self._viable[name] = [r for r in viable if r is not EMPTY and r.fits(values)]
            marked = values.filter(pc.match_substring_regex(values, r"\d[.,]\d"))
            if len(marked):
                self._examples.setdefault(name, marked[0].as_py())
            if not self._viable[name] and any(r in _NUMBERS[None] for r in viable):
                _warn_if_meant_otherwise(name, values)

    def choose(self) -> dict[str, Reading]:
        chosen = {name: viable[0] if viable else TEXT for name, viable in self._viable.items()}
        return chosen | dict.fromkeys(self.unordered_dates(), TEXT)

    def unordered_dates(self) -> list[str]:
        """The columns whose every date, such as 01/02/2030, reads both day and month first."""
        both = {_SPELLED[text_dates.DAY_FIRST][-1], _SPELLED[text_dates.MONTH_FIRST][-1]}
        return [
            n for n, viable in self._viable.items() if both <= {*viable} and EMPTY not in viable
        ]

    def ambiguity(self) -> SourceError | None:
        """`1,234` is either of two numbers, and so is `1.234` in a file that has decimal commas."""
        chosen = self.choose()
        commas = [name for name, reading in chosen.items() if reading is COMMA]
        points = [name for name, reading in chosen.items() if reading in (POINT, GROUPED)]
        doubtful = [
            name
            for name in points
            if name in self._examples
            and (commas or (chosen[name] is GROUPED and COMMA in self._viable[name]))
        ]
        if not doubtful:
            return None
        values = " and ".join(
            f"column {name!r} has {self._examples.get(name)!r}"
            for name in doubtful[:1] + commas[:1]
        )
        return SourceError(
            f"The decimal mark is ambiguous: {values}. "
            'Set read_options to {"decimal_separator": ","} or {"decimal_separator": "."}.'
        )


def _warn_if_meant_otherwise(name: str, values: pa.Array) -> None:
    """Text is always as typed, but the user should hear if it was meant as numbers or dates."""
    present = _present(values).drop_null()

    def is_mostly(pattern: str) -> bool:
        return bool(pc.mean(pc.match_substring_regex(present, pattern)).as_py() >= _MOSTLY)

    odd = present.filter(pc.invert(pc.match_substring_regex(present, f"^{_DIGITS}$")))
    if is_mostly(r"^\d{1,4}[-/. ](\d\d?|\pL{3,9})[-/. ]\d{2,4}\b"):
        log.warning(
            "Column %r stays text, since its dates have no one clear spelling. Set types and "
            "dateformat or timestampformat in read_options.",
            name,
        )
    elif len(odd) and is_mostly(rf"^[(\p{{Sc}} ]*{_DIGITS}[-)%\p{{Sc}} ]*$"):
        log.warning(
            "Column %r stays text, since it has %r among its numbers. If that marks a missing "
            'value, add {"nullstr": [...]} to read_options.',
            name,
            odd[0].as_py()[:40],
        )


def second_header(rows: pa.Table) -> list[str] | None:
    """The first row, if it is all words while the rows below it have columns of numbers."""
    columns = [column.combine_chunks() for column in rows.columns if column.type == pa.string()]

    def is_numbers(values: pa.Array) -> bool:
        return not EMPTY.fits(values) and (POINT.fits(values) or COMMA.fits(values))

    has_floats = any(c[0].is_valid for c in rows.columns if c.type == pa.float64() and len(c))
    if len(rows) < 3 or has_floats or any(is_numbers(values[:1]) for values in columns):
        return None
    words = [values for values in columns if not EMPTY.fits(values[:1]) and is_numbers(values[1:])]
    return [values[0].as_py() for values in words] or None
