"""What an S3 file system has resolved, for code that cannot share the file system itself."""

from __future__ import annotations

from dataclasses import dataclass, field

from fsspec import AbstractFileSystem
from fsspec.asyn import sync


@dataclass(frozen=True)
class S3Access:
    """Attributes: endpoint is None for AWS's usual ones, and key is None for anonymous access."""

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
