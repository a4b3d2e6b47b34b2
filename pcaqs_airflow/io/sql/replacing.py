"""Replacing a SQL table's rows in place, so that its grants, indexes and views survive."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pcaqs_airflow.errors import DestinationError, SettingsError
from pcaqs_airflow.io.address import Address
from pcaqs_airflow.io.sink import MARKER_KEY, ExistingOutput, PublicationMarker
from pcaqs_airflow.io.sql.statements import literal, name_parts, quote

STAGING = "pcaqs_staging"
_STAMP_LINE = re.compile(rf"(?:^|\n){re.escape(MARKER_KEY)}=(.*)")
_EXACT_NUMBER = re.compile(r"(numeric|decimal)(\(.*\))?", re.IGNORECASE)


def require_table(address: Address) -> None:
    if not address.options.get("table"):
        raise SettingsError(f"The destination {address} names no table. Add ?table=name.")
    name_parts(address.options["table"])


@dataclass(frozen=True)
class Existing:
    """A table as it is. The marker is one line of its comment, and the rest is the user's.

    Attributes:
        types: Each column's SQL type.
        self_filling: The columns that have a default, or are generated.
        generated: The columns that take no value from an INSERT.
        has_triggers: Whether triggers or rules may change what is inserted.
    """

    comment: str | None
    types: dict[str, str]
    self_filling: set[str]
    generated: set[str]
    has_triggers: bool

    @classmethod
    def of(cls, comment: str | None, columns: list[Any], has_triggers: bool) -> Existing:
        """Each of `columns` is a name, a type, whether it fills itself, and whether generated."""
        return cls(
            comment,
            {name: kind for name, kind, _, _ in columns},
            {name for name, _, fills, _ in columns if fills},
            {name for name, _, _, generated in columns if generated},
            has_triggers,
        )


def occupant_of(existing: Existing | None) -> ExistingOutput | None:
    if existing is None:
        return None
    line = _STAMP_LINE.search(existing.comment or "")
    return ExistingOutput(PublicationMarker.from_json(line[1] if line else None))


@dataclass(frozen=True)
class SqlTable:
    """A table in an open transaction, in which the sample has been loaded into STAGING."""

    name: str
    run: Callable[[str], object]
    rows: Callable[[str], list[Any]]
    insert_clause: str = ""

    def replace(
        self, existing: Existing | None, types: Mapping[str, str], marker: PublicationMarker
    ) -> None:
        """`types` has the SQL type that each of the sample's columns calls for."""
        values = {name: f"CAST({quote(name)} AS {kind})" for name, kind in types.items()}
        if existing is None:
            columns = ", ".join(f"{quote(name)} {kind}" for name, kind in types.items())
            self.run(f"CREATE TABLE {self.name} ({columns})")
        else:
            for name, held in existing.types.items():
                if name in types and held != types[name]:
                    values[name] = self._exactly_as(held, name, values[name], types[name])
            self._align_columns(existing, types)
            self.run(f"DELETE FROM {self.name}")
        generated = existing.generated if existing else set()
        given = {name: value for name, value in values.items() if name not in generated}
        self.run(
            f"INSERT INTO {self.name} ({', '.join(map(quote, given))}) {self.insert_clause} "
            f"SELECT {', '.join(given.values())} FROM {STAGING}"
        )
        if existing and (existing.has_triggers or given != values):
            self._check_holds(values)
        own = _STAMP_LINE.sub("", (existing and existing.comment) or "")
        comment = "\n".join(filter(None, [own, f"{MARKER_KEY}={marker.to_json()}"]))
        self.run(f"COMMENT ON TABLE {self.name} IS {literal(comment)}")

    def _check_holds(self, values: Mapping[str, str]) -> None:
        """Rows are compared as text, since not every type has an equality."""
        held = f"SELECT CAST(ROW({', '.join(map(quote, values))}) AS text) FROM {self.name}"
        staged = f"SELECT CAST(ROW({', '.join(values.values())}) AS text) FROM {STAGING}"
        if self.rows(
            f"({held} EXCEPT ALL {staged}) UNION ALL ({staged} EXCEPT ALL {held}) LIMIT 1"
        ):
            raise DestinationError(
                f"{self.name} would not hold the sample's rows as they are. Remove the trigger, "
                "rule or generated column that changes them, or exclude that column."
            )

    def _exactly_as(self, held: str, name: str, value: str, wanted: str) -> str:
        """A column keeps the type that it has, as long as every value comes back unchanged."""
        stored = f"CAST({value} AS {held})"
        common = wanted if _EXACT_NUMBER.fullmatch(wanted) else "text"
        changed = f"CAST({stored} AS {wanted})::{common} IS DISTINCT FROM {value}::{common}"
        if self.rows(f"SELECT 1 FROM {STAGING} WHERE {changed} LIMIT 1"):
            raise DestinationError(
                f"Column {name!r} of {self.name} is {held}, which would change the sample's "
                f"values. Alter it to {wanted}, or drop the table."
            )
        return stored

    def _align_columns(self, existing: Existing, types: Mapping[str, str]) -> None:
        for name, kind in types.items():
            if name not in existing.types:
                self.run(f"ALTER TABLE {self.name} ADD COLUMN {quote(name)} {kind}")
        for name in existing.types:
            if name not in types and name not in existing.self_filling:
                self.run(f"ALTER TABLE {self.name} DROP COLUMN {quote(name)}")
