"""Names for tables, as OpenLineage spells them: the same for any connection, and never secret."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pcaqs_airflow.io.registry import parse_address
from pcaqs_airflow.redaction import redact

if TYPE_CHECKING:
    from pcaqs_airflow.storage import Connections

_LOCAL = "file"
_POSTGRES_PORT = 5432


@dataclass(frozen=True)
class Dataset:
    """A table's name in OpenLineage."""

    namespace: str
    name: str

    @property
    def uri(self) -> str:
        """The same as an asset's URI. Airflow would drop an Azure container before an `@`."""
        if self.namespace == _LOCAL:
            return f"file://{self.name}"
        scheme, _, server = self.namespace.partition("://")
        return f"{scheme}://{'/'.join(reversed(server.split('@')))}/{self.name}"


def file_dataset(uri: str) -> Dataset | None:
    """None for a table, for a URI with credentials, and for a relative path."""
    if redact(uri) != uri or parse_address(uri):
        return None
    scheme, separator, rest = uri.partition("://")
    if not separator or scheme in (_LOCAL, "local"):
        path = rest if separator else uri
        return Dataset(_LOCAL, os.path.normpath(path)) if Path(path).is_absolute() else None
    authority, _, key = rest.partition("/")
    # In Azure's `container@account.dfs.core.windows.net`, the container is no connection.
    has_container = (
        scheme.startswith(("abfs", "wasb", "az", "adl")) and "." in authority.rpartition("@")[2]
    )
    server = "@".join(authority.split("@")[-2 if has_container else -1 :])
    return Dataset(f"{scheme}://{server}", key.rstrip("/") or "/")


def dataset_at(uri: str, connections: Connections) -> Dataset:
    """A database that is read by a query is named as a whole, since queries are private."""
    address = parse_address(uri)
    if address is None:
        return _files(uri)
    table = address.options.get("table")
    if address.system == "delta":
        return _files(f"{address.store}://{address.path}" if address.store else address.path)
    if address.system == "duckdb":
        return Dataset(f"duckdb://{_files(address.path).name}", table or "query")
    server, _, database = address.path.partition("/")
    if address.system == "iceberg":
        return Dataset(f"iceberg://{server.rpartition('@')[2]}", database)

    system, server = address.system, server.rpartition("@")[2] or server
    if system == "sql" or server.endswith("@"):
        stored = connections.connection(server.rstrip("@"))
        system = stored.conn_type if system == "sql" else system
        host = (stored.host or "").rpartition("@")[2]
        server = f"{host}:{stored.port}" if stored.port else host
        database = database or stored.schema
    if system == "postgres":
        server = server if ":" in server else f"{server}:{_POSTGRES_PORT}"
        table = f"public.{table}" if table and "." not in table else table
    name = ".".join(filter(None, [database, table])) or "query"
    return Dataset(redact(f"{system}://{server}"), name)


def _files(uri: str) -> Dataset:
    absolute = uri if "://" in uri else str(Path(uri).expanduser().absolute())
    return file_dataset(absolute) or Dataset(_LOCAL, redact(uri))
