"""A SQL table as it is before a publication. Its record is one line of its comment."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pcaqs_airflow.io.sink import MARKER_KEY
from pcaqs_airflow.io.table_state import PublicationRecord

_RECORD_LINE = re.compile(rf"(?:^|\n){re.escape(MARKER_KEY)}=(.*)")


@dataclass(frozen=True)
class ExistingTable:
    """What the database's catalog says about a table.

    Attributes:
        types: Each column's SQL type.
        self_filling: The columns that have a default, or are generated.
        generated: The columns that take no value from an INSERT.
        has_triggers: Whether triggers or rules may change what is inserted.
    """

    comment: str | None
    types: Mapping[str, str]
    self_filling: set[str]
    generated: set[str]
    has_triggers: bool

    @classmethod
    def of(cls, comment: str | None, columns: Sequence[Any], has_triggers: bool) -> ExistingTable:
        """Each of `columns` is a name, a type, whether it fills itself, and whether generated."""
        return cls(
            comment,
            {name: kind for name, kind, _, _ in columns},
            {name for name, _, fills, _ in columns if fills},
            {name for name, _, _, generated in columns if generated},
            has_triggers,
        )

    @cached_property
    def record(self) -> PublicationRecord | None:
        """The record of the last publication, if there was one."""
        line = _RECORD_LINE.search(self.comment or "")
        return PublicationRecord.from_json(line[1] if line else None)

    def comment_with(self, record: PublicationRecord) -> str:
        """The user's own lines of the comment, and then `record`."""
        users = _RECORD_LINE.sub("", self.comment or "")
        return "\n".join(filter(None, [users, f"{MARKER_KEY}={record.to_json()}"]))
