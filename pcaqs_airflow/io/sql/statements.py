"""Building SQL in which users' names are quoted and their values bound."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from pcaqs_airflow.config import Settings
from pcaqs_airflow.errors import SettingsError
from pcaqs_airflow.io.address import Address

_STANDARD_STRING = r"'[^']*'"
_ESCAPED_STRING = r"'(?:[^'\\]|\\.)*'"
# Strings, quoted names and comments are matched whole, so that nothing in them is taken for SQL.
_PARAMETERS = {
    backslashes: re.compile(
        rf"""\b[eE]{_ESCAPED_STRING} | {_ESCAPED_STRING if backslashes else _STANDARD_STRING}
        | "[^"]*" | `[^`]*` | (?P<tag>\$\w*\$).*?(?P=tag) | --[^\n]* | /\*.*?\*/
        | (?P<bare_in>\bIN\s*)? (?<![\w:)\]'"]) :(?P<name>[^\W\d]\w*)""",
        re.VERBOSE | re.DOTALL | re.IGNORECASE,
    )
    for backslashes in (False, True)
}
_WRITING = re.compile(
    r"(?:^|;)\s*(alter|create(?!\s+temp)|delete|drop|insert|merge|replace|truncate|update)\b"
    r"|[()]\s*(delete(?=\s+from\b)|insert(?=\s+into\b)|update(?=\s+\S+\s+set\b))",
    re.IGNORECASE,
)
_NAME_PART = r'"(?:[^"]|"")+"|[^."]+'


def quote(name: str, marks: str = '""') -> str:
    opening, closing = marks[0], marks[-1]
    return f"{opening}{name.replace(closing, closing * 2)}{closing}"


def literal(text: str) -> str:
    """For the few statements that take no parameter, in systems with standard strings."""
    return quote(text, "''")


def name_parts(name: str) -> list[str]:
    """Split `schema.table`. A part that holds a dot goes in double quotes."""
    if not re.fullmatch(rf"(?:{_NAME_PART})(?:\.(?:{_NAME_PART}))*", name):
        raise SettingsError(
            f'{name!r} is not a table name. Write schema.table, or "a.b" in quotes.'
        )
    parts = re.findall(_NAME_PART, name)
    return [part[1:-1].replace('""', '"') if part[0] == '"' else part for part in parts]


def qualified(parts: Iterable[str], marks: str = '""') -> str:
    return ".".join(quote(part, marks) for part in parts)


def parameter_names(sql: str | None) -> set[str]:
    """Every `:name` that any dialect would see."""
    matches = (match for pattern in _PARAMETERS.values() for match in pattern.finditer(sql or ""))
    return {match["name"] for match in matches if match["name"]}


def check_only_reads(query: str, backslashes: bool) -> None:
    """Catches a mistake where no read-only transaction can. It is no substitute for grants."""
    if writing := _WRITING.search(_PARAMETERS[backslashes].sub(" ", query)):
        raise SettingsError(
            f"query holds {(writing[1] or writing[2]).upper()}, which would change the source's "
            "database. Give only a SELECT."
        )


def bind(
    sql: str,
    params: Mapping[str, Any] | None,
    placeholder: Callable[[int], str],
    backslashes: bool = False,
) -> tuple[str, list[Any]]:
    """Put `placeholder(index)` for each `:name`, and list the values. A list is spread for IN."""
    values: list[Any] = []

    def replace(match: re.Match[str]) -> str:
        name, bare_in = match["name"], match["bare_in"]
        if name is None:
            return match[0]
        if name not in (params or {}):
            raise SettingsError(f"The SQL uses :{name}, which params lacks. Add it to params.")
        value = (params or {})[name]
        items = list(value) if isinstance(value, list | tuple | set) else [value]
        if not items or any(isinstance(item, Mapping | list) for item in items):
            raise SettingsError(f"params[{name!r}] must be a value, or a list of one or more.")
        marks = []
        for item in items:
            marks.append("NULL" if item is None else placeholder(len(values)))
            values.extend([] if item is None else [item])
        return f"{bare_in}({', '.join(marks)})" if bare_in else ", ".join(marks)

    return _PARAMETERS[backslashes].sub(replace, sql), values


@dataclass(frozen=True)
class Selection:
    """The rows that a job reads from a database: a table or a query, and a filter."""

    table: str | None
    query: str | None
    where: str | None

    @classmethod
    def of(cls, address: Address, settings: Settings) -> Selection:
        table = address.options.get("table")
        if table and settings.query:
            raise SettingsError(f"{address} names a table, so it takes no query. Give one of them.")
        query = settings.query and re.sub(r";[\s;]*(--[^\n']*\s*)*$", "", settings.query)
        return cls(table, query, settings.where)

    @property
    def is_known(self) -> bool:
        """A query is never stored, so a later task that runs alone may not have it."""
        return bool(self.table or self.query)

    def from_where(self, table: str | None) -> str:
        """What follows a SELECT's columns. `table` is the quoted name."""
        if not self.is_known:
            raise SettingsError("The source needs ?table=name in its URI, or the query option.")
        # Line breaks end any comment in the user's SQL.
        where = f" WHERE (\n{self.where}\n)" if self.where else ""
        rows = table or f"(\n{self.query}\n) source_rows"
        return f"FROM {rows}{where}"
