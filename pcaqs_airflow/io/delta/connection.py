"""Delta Lake, through delta-rs."""

from __future__ import annotations

import re
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property

from deltalake import DeltaTable
from deltalake.exceptions import CommitFailedError, DeltaError, TableNotFoundError

from pcaqs_airflow.errors import PcaqsError, SettingsError
from pcaqs_airflow.io.address import Address
from pcaqs_airflow.io.driver_errors import translated
from pcaqs_airflow.storage import S3_SCHEMES, Connections, Location, locate
from pcaqs_airflow.storage.s3 import S3Access, encryption_options

IN_ORDER = {"datafusion.execution.target_partitions": 1}
"""Session settings under which rows keep their order."""

# delta-rs words an outage as "Failed to parse parquet", so the cause is looked for first.
_OUTAGE = re.compile(
    r"status code: (5\d\d|408|429)|error sending request|response body|timed out|ExpiredToken"
    r"|No space left|quota exceeded"
)
_PERMANENT = re.compile(
    r"not found|No such file|(?<!\.)Parquet|403 Forbidden|Permission denied|append-only"
    r"|Invalid data|Schema error|Unsupported table features",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class DeltaFolder:
    """`delta:///path` or `delta+s3://conn_id@bucket/path`"""

    address: Address
    location: Location

    @classmethod
    def at(cls, address: Address, connections: Connections) -> DeltaFolder:
        """The folder that `address` names."""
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
        """The folder's URI as delta-rs takes it, without the connection."""
        return str(Location(self.location.fs, self.location.path, self.location.scheme))

    def load(self, version: int | None = None) -> DeltaTable | None:
        """The table with keys that are valid now, or None if there is no table."""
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
        encryption = encryption_options(self.location.fs, self._bucket)
        options = {
            "aws_server_side_encryption": encryption.get("ServerSideEncryption"),
            "aws_sse_kms_key_id": encryption.get("SSEKMSKeyId"),
            "aws_region": self._bucket_region or access.region,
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
        """Raise `kind` for a permanent failure of delta-rs, and TransientError for any other."""
        return translated(kind, f"{verb} {self.address}", _is_permanent, reword=_without_rows)

    @property
    def _bucket(self) -> str:
        return self.location.path.partition("/")[0]

    @cached_property
    def _bucket_region(self) -> str | None:
        """delta-rs follows no redirect to a bucket that lies outside the connection's region."""
        try:
            answer = self.location.fs.call_s3("head_bucket", Bucket=self._bucket)
        except OSError as error:  # S3 names the region even when it denies the request.
            answer = getattr(error.__cause__, "response", {})
        return answer.get("ResponseMetadata", {}).get("HTTPHeaders", {}).get("x-amz-bucket-region")


def _without_rows(message: str) -> str:
    """delta-rs shows the rows that break a constraint, and the value that a cast fails on."""
    return re.sub(r"(Preview of invalid data|(?<=Cast error):).*", "", message, flags=re.DOTALL)


def _is_permanent(error: Exception) -> bool:
    if _OUTAGE.search(str(error)):
        return False
    ours = isinstance(error, DeltaError | ValueError) and not isinstance(error, CommitFailedError)
    from_the_store = re.search(r"Generic \w+ error", str(error))
    return bool(_PERMANENT.search(str(error))) or (ours and not from_the_store)
