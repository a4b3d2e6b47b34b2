"""Delta Lake, through delta-rs."""

from __future__ import annotations

import re
from contextlib import AbstractContextManager
from dataclasses import dataclass

from deltalake import DeltaTable
from deltalake.exceptions import CommitFailedError, DeltaError, TableNotFoundError

from pcaqs_airflow.errors import PcaqsError, SettingsError
from pcaqs_airflow.io.address import Address
from pcaqs_airflow.io.driver_errors import translated
from pcaqs_airflow.storage import S3_SCHEMES, Connections, Location, locate
from pcaqs_airflow.storage.s3 import S3Access

IN_ORDER = {"datafusion.execution.target_partitions": 1}
"""Session settings under which rows keep their order."""

# delta-rs words an outage as "Failed to parse parquet", so the cause is looked for first.
_OUTAGE = re.compile(
    r"status code: (5\d\d|408|429)|error sending request|response body|timed out|ExpiredToken"
    r"|No space left|quota exceeded"
)
_CERTAIN = re.compile(
    r"not found|No such file|(?<!\.)Parquet|403 Forbidden|Permission denied|append-only"
    r"|Invalid data|Schema error",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class DeltaFolder:
    """`delta:///path` or `delta+s3://conn_id@bucket/path`"""

    address: Address
    location: Location

    @classmethod
    def at(cls, address: Address, connections: Connections) -> DeltaFolder:
        uri = f"{address.store}://{address.path}" if address.store else address.path
        location = locate(uri, connections)
        if location.conn_id and location.scheme not in S3_SCHEMES:
            raise SettingsError(
                f"{address} names a connection, which Delta tables can use only on S3. "
                "Leave it out, to use the credentials in the environment."
            )
        if location.is_local and set(location.path) & set("[]|"):
            raise SettingsError(f"delta-rs cannot open a path with [, ] or |, as in {address}.")
        return cls(address, location)

    @property
    def uri(self) -> str:
        return str(Location(self.location.fs, self.location.path, self.location.scheme))

    def load(self, version: int | None = None) -> DeltaTable | None:
        if self.location.is_local and not (self.location / "_delta_log").info():
            return None
        try:
            return DeltaTable(self.uri, version, self.storage_options())
        except TableNotFoundError:
            return None

    def storage_options(self) -> dict[str, str] | None:
        """The endpoint and keys that the connection's own file system resolved."""
        if self.location.scheme not in S3_SCHEMES:
            return None
        access = S3Access.of(self.location.fs)
        options = {
            "aws_region": access.region,
            "aws_conditional_put": "etag",
            "aws_endpoint_url": access.endpoint,
            "aws_allow_http": access.endpoint and str(access.endpoint.startswith("http:")).lower(),
            "aws_access_key_id": access.key,
            "aws_secret_access_key": access.secret,
            "aws_session_token": access.token,
            "aws_skip_signature": None if access.key else "true",
        }
        return {name: value for name, value in options.items() if value}

    def errors_as(self, kind: type[PcaqsError], verb: str) -> AbstractContextManager[None]:
        return translated(kind, f"{verb} {self.address}", _is_certain)


def _is_certain(error: Exception) -> bool:
    if _OUTAGE.search(str(error)):
        return False
    ours = isinstance(error, DeltaError | ValueError) and not isinstance(error, CommitFailedError)
    from_the_store = re.search(r"Generic \w+ error", str(error))
    return bool(_CERTAIN.search(str(error))) or (ours and not from_the_store)
