"""From a URI to its store, through the connection that it names."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Protocol

import fsspec
from fsspec.implementations.local import LocalFileSystem

from pcaqs_airflow.errors import MissingExtraError, SettingsError
from pcaqs_airflow.redaction import redact
from pcaqs_airflow.storage.azure import AZURE_SCHEMES, azure_filesystem
from pcaqs_airflow.storage.location import Location
from pcaqs_airflow.storage.s3 import S3_SCHEMES


class Connections(Protocol):
    """Named credentials. An unknown id raises SettingsError."""

    def filesystem(self, scheme: str, conn_id: str) -> fsspec.AbstractFileSystem: ...

    def connection(self, conn_id: str) -> Any:
        """The Airflow connection, for its fields, URI and hook."""

    def sql_hook(self, connection: Any) -> Any:
        """The hook that runs SQL on a connection."""


def locate(uri: str, connections: Connections) -> Location:
    """Open the store that `uri` names. Only without a connection id are ambient keys used."""
    scheme, separator, rest = uri.partition("://")
    scheme = scheme.lower()
    if not separator or scheme in ("file", "local"):
        path = Path(rest if separator else uri).expanduser()
        return Location(LocalFileSystem(), os.path.abspath(path))  # noqa: PTH100 (keeps links)
    if redact(uri) != uri:
        raise SettingsError(
            f"{redact(uri)} holds credentials. Put them in an Airflow connection, "
            f"and write {scheme}://connection_id@bucket/path."
        )
    authority, slash, key = rest.partition("/")
    conn_id, _, bucket = authority.rpartition("@")
    is_azure, host = scheme in AZURE_SCHEMES, ""
    if is_azure and conn_id and "." in bucket:  # Azure's own form is container@account.domain.
        (conn_id, _, bucket), host = conn_id.rpartition("@"), bucket
    try:
        if is_azure:
            fs = azure_filesystem(connections.connection(conn_id) if conn_id else None, host)
        else:
            fs = connections.filesystem(scheme, conn_id) if conn_id else fsspec.filesystem(scheme)
    except SettingsError:
        raise
    except (ImportError, ValueError) as error:
        is_missing = isinstance(error, ImportError) or "No filesystem registered" in str(error)
        if scheme in S3_SCHEMES and is_missing:
            raise MissingExtraError("S3", "s3") from None
        raise SettingsError(f"Cannot open {uri}: {error}") from None
    path = fs._strip_protocol(f"{'abfs' if is_azure else scheme}://{bucket}{slash}{key}")
    return Location(fs, path.rstrip("/"), scheme, conn_id or None, host)
