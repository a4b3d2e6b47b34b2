"""The parts of a `where` that partitions and statistics can answer.

A bound only lets a source skip data. The whole condition is still applied to what is read, so
anything in doubt here gives no bound.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any

import pyarrow as pa

_OPERATORS = {
    "COMPARE_EQUAL": ("in", "in"),
    "COMPARE_GREATERTHAN": (">=", "<="),
    "COMPARE_GREATERTHANOREQUALTO": (">=", "<="),
    "COMPARE_LESSTHAN": ("<=", ">="),
    "COMPARE_LESSTHANOREQUALTO": ("<=", ">="),
}
_TIME_CASTS = {"date": pa.date32(), "timestamp": pa.timestamp("us")}


@dataclass(frozen=True)
class Bound:
    """`column >= values[0]`, `column <= values[0]` or `column in values`."""

    column: str
    operator: str
    values: list[Any]

    def may_hold(self, least: Any, most: Any) -> bool:
        if self.operator == "in":
            return any(least <= value <= most for value in self.values)
        return bool(most >= self.values[0] if self.operator == ">=" else least <= self.values[0])


def bounds_in(tree: Any, params: Sequence[Any], fields: Sequence[pa.Field]) -> Iterator[Bound]:
    """`tree` is DuckDB's parse of the condition."""
    by_name = {field.name.casefold(): field for field in fields}
    for subject, operator, operands in _comparisons(tree):
        names = subject.get("column_names", [])
        if len(names) == 1 and (field := by_name.get(names[0].casefold())):
            values = [_typed(_constant(operand, params), field.type) for operand in operands]
            if None not in values:
                yield Bound(field.name, operator, values)


def _comparisons(tree: Any) -> Iterator[tuple[Any, str, list[Any]]]:
    kind = tree["type"]
    if kind == "CONJUNCTION_AND":
        for child in tree["children"]:
            yield from _comparisons(child)
    elif kind == "COMPARE_BETWEEN":
        yield tree["input"], ">=", [tree["lower"]]
        yield tree["input"], "<=", [tree["upper"]]
    elif kind == "COMPARE_IN":
        yield tree["children"][0], "in", tree["children"][1:]
    elif kind in _OPERATORS:
        yield tree["left"], _OPERATORS[kind][0], [tree["right"]]
        yield tree["right"], _OPERATORS[kind][1], [tree["left"]]


def _constant(tree: Any, params: Sequence[Any]) -> Any:
    if tree["class"] == "PARAMETER" and tree["identifier"].isdecimal():
        return dict(enumerate(params, start=1)).get(int(tree["identifier"]))
    if tree["class"] == "CAST":
        kind = _TIME_CASTS.get(tree.get("type_expr", {}).get("type_name", "").lower())
        return kind and _typed(_constant(tree["child"], params), kind)
    literal = tree.get("literal", {})
    if literal.get("kind") == "INTEGER" and literal["text"].isdecimal():
        return int(literal["text"])
    return literal["text"] if literal.get("kind") == "STRING" else None


def _typed(value: Any, kind: pa.DataType) -> Any:
    """`value` as the column's own type, if that is exact. Floats' statistics leave out NaN."""
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        return value if isinstance(value, str) else None
    ordered = pa.types.is_integer(kind) or pa.types.is_date32(kind) or pa.types.is_timestamp(kind)
    if not (ordered and isinstance(value, str | int | date)):
        return None
    text = pa.scalar(value.isoformat() if isinstance(value, date) else str(value))
    # A time without a zone is in UTC.
    for step in (kind, pa.timestamp("us")) if getattr(kind, "tz", None) else (kind,):
        try:
            return text.cast(step).cast(kind).as_py()
        except pa.ArrowException:
            continue
    return None
