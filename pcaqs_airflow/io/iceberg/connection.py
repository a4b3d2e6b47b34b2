"""Apache Iceberg, through PyIceberg."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cache, wraps
from typing import Any

import numpy as np
import pyarrow as pa
from pyiceberg import exceptions
from pyiceberg.catalog import Catalog, load_catalog
from pyiceberg.io.pyarrow import ArrowProjectionVisitor
from pyiceberg.table import Table

from pcaqs_airflow.errors import PcaqsError, SettingsError
from pcaqs_airflow.io.address import Address
from pcaqs_airflow.io.driver_errors import translated
from pcaqs_airflow.io.sql.statements import name_parts
from pcaqs_airflow.redaction import is_secret
from pcaqs_airflow.storage import Connections

_PERMANENT = (
    ValueError,
    TypeError,
    NotImplementedError,
    FileNotFoundError,
    PermissionError,
    exceptions.BadRequestError,
    exceptions.ForbiddenError,
    exceptions.NoSuchNamespaceError,
    exceptions.NoSuchPropertyException,
    exceptions.NotInstalledError,
    exceptions.ResolveError,
    exceptions.UnauthorizedError,
    exceptions.ValidationError,
)


@cache
def keep_nested_nulls() -> None:
    """Call this before PyIceberg writes rows, in the process that does so.

    PyIceberg turns a null list or map of structs into an empty one, and offers no hook.
    """
    for name in ("list", "map"):
        setattr(ArrowProjectionVisitor, name, _keeping_nulls(getattr(ArrowProjectionVisitor, name)))


def _keeping_nulls(visit: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(visit)
    def visit_and_mend(visitor: Any, kind: Any, original: Any, *children: Any) -> Any:
        rebuilt = visit(visitor, kind, original, *children)
        if rebuilt is None or rebuilt.null_count == original.null_count:
            return rebuilt
        nulls = original.is_null().to_numpy(zero_copy_only=False)
        return rebuilt.take(pa.array(np.arange(len(nulls)), mask=nulls))

    return visit_and_mend


@dataclass(frozen=True)
class IcebergTable:
    """`iceberg://catalog/namespace.table`, or `iceberg://conn_id@catalog/namespace.table`

    The catalog's properties come from PyIceberg's configuration, then the connection's extras,
    then the URI's options.
    """

    address: Address
    connections: Connections

    def __post_init__(self) -> None:
        if "/" not in self.address.path or len(self.identifier) < 2:
            raise SettingsError(f"{self} names no table. Write iceberg://catalog/namespace.table.")

    def __str__(self) -> str:
        return str(self.address)

    @property
    def identifier(self) -> tuple[str, ...]:
        """The table's namespace and name."""
        return tuple(name_parts(self.address.path.partition("/")[2].replace("/", ".")))

    @contextmanager
    def catalog(self, kind: type[PcaqsError], verb: str) -> Iterator[Catalog]:
        """The open catalog. A permanent failure while it is open is raised as `kind`."""
        conn_id, _, name = self.address.path.partition("/")[0].rpartition("@")
        extras = self.connections.connection(conn_id).extra_dejson if conn_id else {}
        properties = {key: str(value) for key, value in {**extras, **self.address.options}.items()}
        properties.pop("snapshot", None)
        secrets = [value for key, value in properties.items() if is_secret(key)]
        with (
            translated(kind, f"{verb} {self}", lambda e: isinstance(e, _PERMANENT), secrets),
            closing(load_catalog(name or conn_id or None, **properties)) as catalog,
        ):
            yield catalog

    def load(self, catalog: Catalog) -> Table | None:
        """The table as it is now, or None if there is no such table."""
        try:
            return catalog.load_table(self.identifier)
        except (exceptions.NoSuchTableError, exceptions.NoSuchNamespaceError):
            return None
