"""Files in any fsspec store, addressed as `scheme://connection@bucket/key` or a local path."""

from pcaqs_airflow.storage.location import PARTIAL, Location
from pcaqs_airflow.storage.object_stores import OBJECT_STORES, upload_conditions, version_of
from pcaqs_airflow.storage.s3 import BLOCK_BYTES, S3_SCHEMES
from pcaqs_airflow.storage.uris import Connections, locate

__all__ = [
    "BLOCK_BYTES",
    "OBJECT_STORES",
    "PARTIAL",
    "S3_SCHEMES",
    "Connections",
    "Location",
    "locate",
    "upload_conditions",
    "version_of",
]
