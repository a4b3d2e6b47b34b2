"""What is particular to S3."""

from __future__ import annotations

import io
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.asyn import sync

BLOCK_BYTES = 8 * 2**20
S3_SCHEMES = ("s3", "s3a")
_PARTS_OF_ONE_SIZE = 1000
# s3fs reports these as denials, but a retry has fresh keys and a new time.
TRANSIENT_DENIALS = ("ExpiredToken", "RequestTimeTooSkewed")


@dataclass(frozen=True)
class S3Access:
    """What a file system has resolved, for code that cannot share the file system itself.

    `endpoint` is None for AWS's usual ones, and `key` is None for anonymous access.
    """

    region: str | None
    endpoint: str | None
    key: str | None = field(default=None, repr=False)
    secret: str | None = field(default=None, repr=False)
    token: str | None = field(default=None, repr=False)

    @classmethod
    def of(cls, fs: AbstractFileSystem) -> S3Access:
        """Temporary keys are renewed first if they are about to expire."""
        client = fs.connect()
        region = None if client.meta.region_name == "aws-global" else client.meta.region_name
        url = client.meta.endpoint_url
        endpoint = fs.endpoint_url if url.endswith(".amazonaws.com") else url
        credentials = client._request_signer._credentials
        if not credentials:
            return cls(region, endpoint)
        keys = sync(fs.loop, credentials.get_frozen_credentials)
        return cls(region, endpoint, keys.access_key, keys.secret_key, keys.token)


class GrowingParts(io.RawIOBase):
    """S3 takes 10,000 parts, which at one block each would end a file at 78 GiB."""

    def __init__(self, upload: Any) -> None:
        self.upload = upload

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.upload.tell()

    def write(self, data: Any) -> int:
        if not self.upload.fs.fixed_upload_size:
            self.upload.blocksize = max(BLOCK_BYTES, self.tell() // _PARTS_OF_ONE_SIZE)
        return self.upload.write(data)


def error_code(error: OSError) -> str | None:
    """The code in the answer from S3 that caused this error, if there was one."""
    return getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")


@cache
def encryption_options(fs: AbstractFileSystem, bucket: str) -> dict[str, str]:
    """The encryption to ask for in each upload, since a bucket's policy often demands that.

    It is the connection's own, or else the bucket's default, which S3 would have used anyway.
    """
    if "ServerSideEncryption" in (own := fs.s3_additional_kwargs):
        return {name: own[name] for name in ("ServerSideEncryption", "SSEKMSKeyId") if name in own}
    try:
        answer = fs.call_s3("get_bucket_encryption", Bucket=bucket)
    except OSError as error:
        if error_code(error) in (None, "InternalError", "SlowDown", "503", *TRANSIENT_DENIALS):
            raise
        return {}  # The store has no such setting, or does not let us read it.
    rules = answer.get("ServerSideEncryptionConfiguration", {}).get("Rules") or [{}]
    default = rules[0].get("ApplyServerSideEncryptionByDefault", {})
    names = {"SSEAlgorithm": "ServerSideEncryption", "KMSMasterKeyID": "SSEKMSKeyId"}
    return {option: default[name] for name, option in names.items() if default.get(name)}
