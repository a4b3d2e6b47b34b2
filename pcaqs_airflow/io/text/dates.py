"""Dates as people and spreadsheets spell them, respelled as ISO for Arrow's strict cast."""

from __future__ import annotations

import pyarrow as pa
import pyarrow.compute as pc

_YEAR, _DAY = r"(?P<year>\d{4})", r"(?P<day>\d\d?)"
_MONTH, _NAMED = r"(?P<month>\d\d?)", r"(?P<month>[A-Za-z]{3,9})\.?"
_TIME = r"(?:,? (?P<hour>\d\d?)(?P<rest>:\d\d(?::\d\d(?:\.\d+)?)?) ?(?P<half>[AaPp][Mm])?)?"

DAY_FIRST = rf"{_DAY}[-/.]{_MONTH}[-/.]{_YEAR}"
MONTH_FIRST = rf"{_MONTH}[-/]{_DAY}[-/]{_YEAR}"
SPELLINGS = (
    DAY_FIRST,
    MONTH_FIRST,
    rf"{_YEAR}[-/.]{_MONTH}[-/.]{_DAY}",
    rf"{_DAY}[- ]{_NAMED}[- ]{_YEAR}",
    rf"{_NAMED} {_DAY},? {_YEAR}",
)

_NAMES = "january february march april may june july august september october november december"
_MONTHS = {
    spelled: f"{number:02}"
    for number, name in enumerate(_NAMES.split(), start=1)
    for spelled in (name, name[:3], name[:4], str(number), f"{number:02}")
}


def parse_dates(spelling: str, kind: pa.DataType, values: pa.Array) -> pa.Array:
    """Raises ArrowInvalid unless every value is a real date, or time, in this spelling."""
    timed = pa.types.is_timestamp(kind)
    found = pc.extract_regex(values, f"^{spelling}{_TIME if timed else ''}$")
    part = dict(zip(found.type.names, found.flatten(), strict=True))
    month = pc.index_in(pc.ascii_lower(part["month"]), pa.array(list(_MONTHS)))
    pieces = [part["year"], pa.array(_MONTHS.values()).take(month), _two_digits(part["day"])]
    iso = pc.binary_join_element_wise(*pieces, "-")
    if timed:
        iso = pc.binary_join_element_wise(iso, " ", _two_digits(_hours(part)), part["rest"], "")
    if iso.null_count > values.null_count:
        raise pa.ArrowInvalid("A value is spelled otherwise.")
    return iso.cast(kind)


def _hours(part: dict[str, pa.Array]) -> pa.Array:
    hours, half = _two_digits(part["hour"]).cast(pa.int8()), pc.ascii_lower(part["half"])
    since_twelve = pc.if_else(pc.equal(hours, 12), 0, hours)
    on_the_clock = pc.add(since_twelve, pc.if_else(pc.equal(half, "pm"), 12, 0))
    return pc.if_else(pc.equal(half, ""), hours, on_the_clock).cast(pa.string())


def _two_digits(numbers: pa.Array) -> pa.Array:
    return pc.utf8_lpad(numbers, 2, "0")
