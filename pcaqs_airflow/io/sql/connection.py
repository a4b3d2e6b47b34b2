"""Any SQL warehouse, through the hook of its Airflow connection."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from pcaqs_airflow.errors import PcaqsError, SettingsError
from pcaqs_airflow.io.address import Address
from pcaqs_airflow.io.driver_errors import translated
from pcaqs_airflow.storage import Connections

_CERTAIN_CLASSES = {"ProgrammingError", "DataError", "IntegrityError", "NotSupportedError"}
# SQLite and MySQL report these as OperationalError, like a lost connection.
_CERTAIN_WORDS = re.compile(
    r"no such|syntax|unknown (column|database|table)|denied|does(n't| not) exist|not a database"
    r"|has no column|already exists",
    re.IGNORECASE,
)
_SECRET_EXTRA = re.compile(r"pass|secret|token|key", re.IGNORECASE)


@dataclass(frozen=True)
class Warehouse:
    """`sql://conn_id`"""

    address: Address
    connections: Connections

    @property
    def conn_id(self) -> str:
        return self.address.path.rstrip("/").removesuffix("@")

    @contextmanager
    def hook(self, kind: type[PcaqsError], doing: str) -> Iterator[Any]:
        stored = self.connections.connection(self.conn_id)
        try:
            hook = stored.get_hook()
        except Exception as error:
            raise SettingsError(
                f"The connection {self.conn_id!r} has no hook ({type(error).__name__}). "
                f"Install Airflow's provider for its type, {stored.conn_type}."
            ) from None
        if not hasattr(hook, "placeholder"):
            raise SettingsError(
                f"The connection {self.conn_id!r} is of type {stored.conn_type}, which does not "
                "run SQL. Name a database connection."
            )
        hook.log_sql = False  # Load statements often hold storage keys.
        extras = [str(v) for name, v in stored.extra_dejson.items() if _SECRET_EXTRA.search(name)]
        with translated(kind, doing, _is_certain, [stored.password, *extras]):
            yield hook


def _is_certain(error: Exception) -> bool:
    classes = {kind.__name__ for kind in type(error).__mro__}
    return bool(classes & _CERTAIN_CLASSES or _CERTAIN_WORDS.search(str(error)))
