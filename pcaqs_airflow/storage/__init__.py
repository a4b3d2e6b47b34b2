"""Files in any fsspec store, addressed as `scheme://connection@bucket/key` or a local path."""

from pcaqs_airflow.storage.location import PARTIAL, Location, version_of
from pcaqs_airflow.storage.s3 import BLOCK_BYTES, S3_SCHEMES
from pcaqs_airflow.storage.uris import Connections, locate

__all__ = [
    "BLOCK_BYTES",
    "PARTIAL",
    "S3_SCHEMES",
    "Connections",
    "Location",
    "locate",
    "version_of",
]
