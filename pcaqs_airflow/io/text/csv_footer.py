"""Totals and notes below a table, which would pass for rows."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from pcaqs_airflow.io.text.values import NUMBERS, POINT, MisfitError

_MOST_ROWS = 5
_ENOUGH_TO_COMPARE = 10
_TOTAL = re.compile(r"(?i)(grand |sub-?)?(totals?|totaal|totale|sum|summe|gesamt\w*|all) ?:?")
_NUMBER_OR_DATE = r"^ *[-+.]?\d[-\d.,:/ TZ]*$"


@dataclass(frozen=True)
class Footer:
    """How many rows it has, and the first value of its first row, with that value's column."""

    rows: int
    column: str
    label: str


def find_footer(last_rows: pa.Table) -> Footer | None:
    """Its first row is unlike all those above. So are the others, unless they hold one cell."""
    for count in range(min(_MOST_ROWS, len(last_rows) - 2), 0, -1):
        above = last_rows.slice(0, len(last_rows) - count)
        rows = last_rows.slice(len(above)).to_pylist()
        first, *others = ({name: v for name, v in row.items() if v is not None} for row in rows)
        telling = [first, *(row for row in others if len(row) != 1)]
        if all(row and _is_unlike(row, above) for row in telling):
            name, value = next(iter(first.items()))
            return Footer(count, name, str(value).strip())
    return None


def _is_unlike(row: dict[str, object], above: pa.Table) -> bool:
    """`row` has the cells that hold anything."""
    name, value = next(iter(row.items()))
    label, is_first = str(value).strip(), name == above.schema.names[0]
    if _TOTAL.fullmatch(label):
        return not pc.any(pc.equal(above[name], value)).as_py()
    enough = len(above) >= _ENOUGH_TO_COMPARE
    if not is_first:  # A sum with no label
        first_is_given = enough and not above.column(0).null_count
        return first_is_given and all(_exceeds(v, above[n]) for n, v in row.items())
    if not (isinstance(value, str) and label[:1].isalpha()) or POINT.fits(pa.array([value])):
        return False
    if len(row) == 1 and enough and above.num_columns > 2 and " " in label:  # A note
        return not any(column.null_count for column in above.columns)
    return bool(pc.all(pc.match_substring_regex(above[name], _NUMBER_OR_DATE)).as_py())


def _exceeds(value: object, above: pa.ChunkedArray) -> bool:
    """Whether it is a number, and larger than any above."""
    values = pa.concat_arrays([*above.chunks, pa.array([value], above.type)])
    if values.type == pa.string():
        for reading in NUMBERS[None]:
            with suppress(MisfitError):
                return _last_is_largest(reading.read(values))
    return pa.types.is_floating(values.type) and _last_is_largest(values)


def _last_is_largest(numbers: pa.Array) -> bool:
    sizes = pc.abs(numbers)
    return bool(pc.greater(sizes[-1], pc.max(sizes[:-1])).as_py())
