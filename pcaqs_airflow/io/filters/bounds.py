"""The parts of a `where` that statistics can answer. Anything in doubt gives no answer."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any, NamedTuple

import pyarrow as pa

_COMPARISONS = {">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le}
# Each of DuckDB's comparisons, and the same with its sides swapped.
_OPERATORS = {
    "COMPARE_EQUAL": ("in", "in"),
    "COMPARE_GREATERTHAN": (">", "<"),
    "COMPARE_GREATERTHANOREQUALTO": (">=", "<="),
    "COMPARE_LESSTHAN": ("<", ">"),
    "COMPARE_LESSTHANOREQUALTO": ("<=", ">="),
}


class Statistics(NamedTuple):
    """What a footer says of a column in one row group. `nulls` is None if it is not known."""

    least: Any
    most: Any
    nulls: int | None


@dataclass(frozen=True)
class Bound:
    """`column in values`, or a comparison such as `column >= values[0]`."""

    column: str
    operator: str
    values: list[Any]

    def holds(self, known: Statistics | None) -> bool | None:
        """True if every row meets the bound, False if none does, and otherwise None."""
        if known is None:
            return None
        try:
            if self.operator == "in":
                some = any(known.least <= value <= known.most for value in self.values)
                every = known.least == known.most
            else:
                ends = [_COMPARISONS[self.operator](end, self.values[0]) for end in known[:2]]
                some, every = any(ends), all(ends)
        except TypeError:  # The file has another type than the table.
            return None
        return (True if every and known.nulls == 0 else None) if some else False


def bounds_of(
    tree: Any, fields: Sequence[pa.Field], evaluate: Callable[[list[Any]], list[Any] | None]
) -> list[Bound | None]:
    """Bounds that together mean the condition `tree`, with None for a part that is no bound.

    `tree` is DuckDB's parse. `evaluate` gives the values of expressions that read no column.
    """
    kind, by_name = tree["type"], {field.name.casefold(): field for field in fields}

    def bound(subject: Any, comparison: str, operands: list[Any]) -> Bound | None:
        names = subject.get("column_names", [])
        field = by_name.get(names[0].casefold()) if len(names) == 1 else None
        values = field and [_typed(value, field.type) for value in evaluate(operands) or [None]]
        return (
            Bound(field.name, comparison, values)
            if field and values and None not in values
            else None
        )

    if kind == "COMPARE_BETWEEN":
        subject = tree["input"]
        return [bound(subject, ">=", [tree["lower"]]), bound(subject, "<=", [tree["upper"]])]
    if kind == "COMPARE_IN":
        return [bound(tree["children"][0], "in", tree["children"][1:])]
    if kind in _OPERATORS:
        (plain, swapped), left, right = _OPERATORS[kind], tree["left"], tree["right"]
        return [bound(left, plain, [right]) or bound(right, swapped, [left])]
    return [None]


def _typed(value: Any, kind: pa.DataType) -> Any:
    """`value` as the column's own type, if that is exact. Floats' statistics leave out NaN."""
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    if kind in (pa.string(), pa.large_string(), pa.string_view()):
        return value if isinstance(value, str) else None
    ordered = pa.types.is_integer(kind) or pa.types.is_date32(kind) or pa.types.is_timestamp(kind)
    if not (ordered and isinstance(value, str | int | date)):
        return None
    text = value.isoformat() if isinstance(value, date) else str(value)
    if pa.types.is_date32(kind):  # DuckDB makes a timestamp of a date minus an interval.
        text = text.removesuffix("T00:00:00")
    # A time without a zone is in UTC.
    for step in (kind, pa.timestamp("us")) if getattr(kind, "tz", None) else (kind,):
        try:
            return pa.scalar(text).cast(step).cast(kind).as_py()
        except pa.ArrowException:
            continue
    return None
