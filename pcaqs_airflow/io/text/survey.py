"""Which reading each column of a text file takes, from the values seen so far."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from pcaqs_airflow.errors import SourceError
from pcaqs_airflow.io.text import dates
from pcaqs_airflow.io.text.values import (
    COMMA,
    EMPTY,
    GROUPED,
    NUMBERS,
    POINT,
    SPELLED,
    TEXT,
    WHOLE,
    Reading,
    present,
)

log = logging.getLogger(__name__)

_MOSTLY = 0.8
_DIGITS = r"[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?"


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
                self._viable[name] = [r for r in viable if r in NUMBERS[None]]
                continue
            self._viable[name] = [r for r in viable if r is not EMPTY and r.fits(values)]
            marked = values.filter(pc.match_substring_regex(values, r"\d[.,]\d"))
            if len(marked):
                self._examples.setdefault(name, marked[0].as_py())
            if not self._viable[name] and any(r in NUMBERS[None] for r in viable):
                _warn_if_meant_otherwise(name, values)

    def choose(self) -> dict[str, Reading]:
        chosen = {name: viable[0] if viable else TEXT for name, viable in self._viable.items()}
        return chosen | dict.fromkeys(self.unordered_dates(), TEXT)

    def unordered_dates(self) -> list[str]:
        """The columns whose every date, such as 01/02/2030, reads both day and month first."""
        both = {SPELLED[dates.DAY_FIRST][-1], SPELLED[dates.MONTH_FIRST][-1]}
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
    filled = present(values).drop_null()

    def is_mostly(pattern: str) -> bool:
        return bool(pc.mean(pc.match_substring_regex(filled, pattern)).as_py() >= _MOSTLY)

    odd = filled.filter(pc.invert(pc.match_substring_regex(filled, f"^{_DIGITS}$")))
    if is_mostly(rf"^(\p{{Sc}} ?{_DIGITS}|{_DIGITS} ?[%\p{{Sc}}])$"):
        log.warning("Column %r stays text, since it has currency or percent signs.", name)
    elif is_mostly(r"^\d{1,4}[-/. ](\d\d?|\pL{3,9})[-/. ]\d{2,4}\b"):
        log.warning(
            "Column %r stays text, since its dates or times have no one clear spelling. Set "
            "types and dateformat or timestampformat in read_options.",
            name,
        )
    elif len(odd) and is_mostly(rf"^[(\p{{Sc}} ]*{_DIGITS}[-)%\p{{Sc}} ]*$"):
        log.warning(
            "Column %r stays text, since it has %r among its numbers. If that marks a missing "
            'value, add {"nullstr": [...]} to read_options.',
            name,
            odd[0].as_py()[:40],
        )
