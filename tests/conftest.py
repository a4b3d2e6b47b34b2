import json
import os
import tempfile
import uuid
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, Phase, settings

from tests.servers import running_s3

# Nothing that a test starts may read the user's own configuration or look for real credentials.
_HOME = tempfile.TemporaryDirectory(prefix="pcaqs-tests-")
os.environ.update(
    AIRFLOW_HOME=f"{_HOME.name}/airflow",
    AIRFLOW__CORE__LOAD_EXAMPLES="false",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",  # It would ask Google about each bucket.
    GCSFS_NO_TELEMETRY="true",
    GX_ANALYTICS_ENABLED="false",
    NO_GCE_CHECK="true",
    PCAQS_WORKDIR=f"{_HOME.name}/workdir",
    SCARF_ANALYTICS="false",
)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.explicit, Phase.generate],  # Shrinking whole runs takes minutes.
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def s3_endpoint():
    with running_s3() as endpoint:
        yield endpoint


@pytest.fixture
def s3(s3_endpoint, monkeypatch):
    """A new bucket. `url` reaches it through an Airflow connection, and `fs` directly."""
    import s3fs

    key, secret, bucket = "testkey", "dummy-s3-secret", f"b{uuid.uuid4().hex[:12]}"
    extra = {"endpoint_url": s3_endpoint, "region_name": "us-east-1"}
    connection = {"conn_type": "aws", "login": key, "password": secret, "extra": extra}
    monkeypatch.setenv("AIRFLOW_CONN_LAKE", json.dumps(connection))
    fs = s3fs.S3FileSystem(
        key=key, secret=secret, endpoint_url=s3_endpoint, use_listings_cache=False
    )
    fs.mkdir(bucket)
    return SimpleNamespace(
        url=f"s3://lake@{bucket}", bucket=bucket, fs=fs, endpoint=s3_endpoint, secret=secret
    )


@pytest.fixture
def small_chunks(monkeypatch):
    """Make tables of a few thousand rows span many chunks and spill buckets."""
    monkeypatch.setattr("pcaqs_airflow.io.table._CHUNK_ROWS", 256)
    monkeypatch.setattr("pcaqs_airflow.storage.spill._BUCKET_BYTES", 2**14)
