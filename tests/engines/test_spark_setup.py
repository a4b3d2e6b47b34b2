"""How the Spark engine is set up, and what it refuses, as far as that needs no Java."""

import json
import pickle
import subprocess
import sys

import pytest

from pcaqs_airflow.errors import MissingExtraError, SettingsError
from pcaqs_airflow.provider.connections import AirflowConnections
from pcaqs_airflow.storage import locate
from tests.samples import open_job
from tests.servers import free_port, unavailable

try:
    from pcaqs_airflow.engines.spark import SparkEngine
    from pcaqs_airflow.engines.spark_parcel import pack
    from pcaqs_airflow.engines.spark_session import address_of
except ImportError:
    SparkEngine = None

pytestmark = pytest.mark.spark

CONNECTIONS = AirflowConnections()


@pytest.fixture(autouse=True)
def _pyspark():
    if SparkEngine is None:
        unavailable("pyspark")


def map_on(spark):
    with SparkEngine(spark, CONNECTIONS) as engine:
        return list(engine.map(str, [[1]], "Testing"))


@pytest.mark.parametrize(
    ("fields", "url"),
    [
        ({"conn_type": "spark", "host": "yarn"}, "yarn"),
        ({"conn_type": "spark", "host": "head", "port": 7077}, "spark://head:7077"),
        ({"conn_type": "spark", "host": "k8s://https://api", "port": 443}, "k8s://https://api:443"),
        ({"conn_type": "spark_connect", "host": "sc://head", "port": 15002}, "sc://head:15002/"),
        (
            {
                "conn_type": "spark_connect",
                "host": "head",
                "login": "ann",
                "password": "a;b",
                "extra": {"use_ssl": True},
            },
            "sc://head/;user_id=ann;token=a%3Bb;use_ssl=true",
        ),
    ],
)
def test_a_connection_gives_a_url(fields, url, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_CLUSTER", json.dumps(fields))
    assert address_of(CONNECTIONS.connection("cluster")) == (url, {})


@pytest.mark.parametrize(
    ("spark", "message"),
    [
        (None, "no active Spark session"),
        ("misspelt", "no connection 'misspelt'"),
        ("database", "not for Spark"),
        ("sc://127.0.0.1/;token=hunter2", r"token=\*\*\* holds credentials"),
        ("sc://127.0.0.1/path", "not a URL like"),
    ],
)
def test_a_wrong_spark_option_is_explained(spark, message, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_DATABASE", "postgres://127.0.0.1/shop")
    with pytest.raises(SettingsError, match=message):
        map_on(spark)


def test_a_connect_server_that_is_down_fails_soon_and_may_be_retried(monkeypatch, capfd):
    monkeypatch.setattr("pcaqs_airflow.engines.spark_session._BRIEF_RETRIES", 1)
    fields = {"conn_type": "spark_connect", "host": "127.0.0.1", "port": free_port()}
    monkeypatch.setenv("AIRFLOW_CONN_REMOTE", json.dumps({**fields, "password": "hunter2"}))
    with pytest.raises(ConnectionError, match="did not answer") as raised:
        map_on("remote")
    assert "hunter2" not in str(raised.value) + "".join(capfd.readouterr())


def test_a_cluster_without_the_spark_engine_is_refused(tmp_path):
    with pytest.raises(SettingsError, match="only engine='spark' uses"):
        open_job(workdir=tmp_path, spark="yarn")


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    for module in ("spark", "spark_parcel"):
        monkeypatch.delitem(sys.modules, f"pcaqs_airflow.engines.{module}")
    monkeypatch.setitem(sys.modules, "pyspark", None)
    with pytest.raises(MissingExtraError, match=r"pcaqs-airflow\[spark\]"):
        open_job(workdir=tmp_path, engine="spark")


def test_a_connection_without_keys_stays_anonymous_where_keys_lie_about(s3_endpoint, monkeypatch):
    extra = {"endpoint_url": s3_endpoint, "region_name": "eu-west-1"}
    monkeypatch.setenv("AIRFLOW_CONN_OPEN", json.dumps({"conn_type": "aws", "extra": extra}))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID", raising=False)
    parcel = pack(str, [[locate("s3://open@bucket/key", CONNECTIONS)]])

    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "ambient")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "ambient")
    _, [[place]] = pickle.loads(parcel)
    client = place.fs.connect()
    assert str(place) == "s3://open@bucket/key"
    assert (client.meta.endpoint_url, client.meta.region_name) == (s3_endpoint, "eu-west-1")
    assert client._request_signer._credentials is None


def test_executors_without_the_package_are_told_what_to_install():
    from pyspark import cloudpickle

    from pcaqs_airflow.engines.spark import _explained, _task

    executor = (
        "import pickle, sys; sys.modules['pcaqs_airflow'] = None;"
        "list(pickle.loads(sys.stdin.buffer.read())([]))"
    )
    ended = subprocess.run(
        [sys.executable, "-c", executor], input=cloudpickle.dumps(_task(b"")), capture_output=True
    )
    message = str(_explained(RuntimeError(ended.stderr.decode())))
    assert "they lack pcaqs-airflow. Install pcaqs-airflow[spark]==" in message


def test_importing_the_gate_does_not_end_a_process_that_has_no_script():
    """With PySpark but not Spark Connect's libraries, importing GX alone exits with status 0."""
    code = (
        "import sys; sys.modules['grpc_status'] = None;"
        "import pcaqs_airflow.expectations; print('reached')"
    )
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert ended.stdout == "reached\n"
    assert "PySpark" not in ended.stderr
