"""The fixture `engine`: an empty database in each engine that can start on this machine.

Those that need a cloud provider's hook run under `make test-warehouses`, which sets
PCAQS_EMULATORS.
"""

import json
import os
import sqlite3
import uuid
from contextlib import closing
from functools import partial

import duckdb
import pytest

from tests.io.conftest import bench  # noqa: F401
from tests.servers import (  # noqa: F401
    PASSWORD,
    USER,
    mariadb,
    mariadb_server,
    postgres,
    postgres_server,
    running_bqemulator,
    running_fakesnow,
)
from tests.warehouses.engines import ALL, NEED_HOOKS, Engine, SparkConnection


@pytest.fixture(params=ALL)
def engine(request):
    if request.param in NEED_HOOKS and "PCAQS_EMULATORS" not in os.environ:
        pytest.skip("Runs under make test-warehouses.")
    return request.getfixturevalue(f"in_{request.param}")


@pytest.fixture
def define(monkeypatch):
    return lambda **fields: monkeypatch.setenv("AIRFLOW_CONN_WH", json.dumps(fields))


def _login(database):
    fields = {"host": "127.0.0.1", "port": database.port, "schema": database.name}
    return {"login": USER, "password": PASSWORD, **fields}


def _new_name():
    return f"test_{uuid.uuid4().hex[:12]}"


@pytest.fixture
def in_postgres(postgres):  # noqa: F811
    return Engine("postgres", postgres.uri, postgres.run)


@pytest.fixture
def in_postgres_hook(postgres, define):  # noqa: F811
    """The code that reads Redshift, on the database that Redshift came from."""
    define(conn_type="postgres", **_login(postgres))
    return Engine("postgres", "sql://wh", postgres.run)


@pytest.fixture
def in_mariadb(mariadb, define):  # noqa: F811
    define(conn_type="mysql", **_login(mariadb))
    return Engine("mysql", "sql://wh", mariadb.run)


@pytest.fixture
def in_duckdb(tmp_path):
    def execute(statement):
        with duckdb.connect(tmp_path / "store.db") as connection:
            connection.execute(statement)

    return Engine("duckdb", f"duckdb://{tmp_path}/store.db", execute)


@pytest.fixture
def in_sqlite(tmp_path, define):
    define(conn_type="sqlite", host=str(tmp_path / "store.db"))
    file = sqlite3.connect(tmp_path / "store.db", isolation_level=None, check_same_thread=False)
    with closing(file):
        file.execute("PRAGMA journal_mode = WAL")  # Writers need not wait for readers.
        yield Engine("sqlite", "sql://wh", file.execute)


@pytest.fixture(scope="session")
def chdb_client(tmp_path_factory):
    import clickhouse_connect

    options = {"interface": "chdb", "path": str(tmp_path_factory.mktemp("chdb"))}
    with closing(clickhouse_connect.get_client(**options)) as client:
        yield client, options


@pytest.fixture
def in_clickhouse(chdb_client, define):
    """ClickHouse's own engine, which its client runs inside this process."""
    (client, options), name = chdb_client, _new_name()
    client.command(f"CREATE DATABASE {name}")
    define(conn_type="clickhouse", host="127.0.0.1", extra={"client_kwargs": options})
    return Engine("clickhouse", "sql://wh", client.command, f"{name}.")


@pytest.fixture(scope="session")
def fakesnow_port():
    with running_fakesnow() as endpoint:
        yield int(endpoint.rpartition(":")[2])


@pytest.fixture
def in_snowflake(fakesnow_port, define, monkeypatch):
    # Otherwise the connector asks each cloud's metadata service where it runs.
    monkeypatch.setenv("SNOWFLAKE_DISABLE_PLATFORM_DETECTION", "true")
    from snowflake import connector

    quiet = {"CLIENT_OUT_OF_BAND_TELEMETRY_ENABLED": False, "CLIENT_TELEMETRY_ENABLED": False}
    place = {"account": "fake", "host": "127.0.0.1", "port": fakesnow_port, "database": _new_name()}
    place["session_parameters"] = quiet
    # The hook has no field for plain HTTP.
    monkeypatch.setattr(connector, "connect", partial(connector.connect, protocol="http"))
    define(conn_type="snowflake", login="fake", password="dummy-pw", schema="SAMPLES", extra=place)
    with connector.connect(
        user="fake", password="dummy-pw", schema="SAMPLES", **place
    ) as connection:
        yield Engine("snowflake", "sql://wh", connection.cursor().execute)


@pytest.fixture(scope="session")
def bqemulator():
    with running_bqemulator() as addresses:
        yield addresses


@pytest.fixture
def in_bigquery(bqemulator, define, monkeypatch):
    import grpc
    from google.auth.credentials import AnonymousCredentials
    from google.cloud import bigquery, bigquery_storage

    (rest, storage), name = bqemulator, _new_name()
    monkeypatch.setenv("BIGQUERY_EMULATOR_HOST", rest)
    real = bigquery_storage.BigQueryReadClient
    channel = grpc.insecure_channel(storage, [("grpc.enable_http_proxy", 0)])
    transport = real.get_transport_class("grpc")(channel=channel)
    monkeypatch.setattr(
        bigquery_storage, "BigQueryReadClient", lambda **_: real(transport=transport)
    )
    define(conn_type="google_cloud_platform", extra={"project": "fake", "is_anonymous": True})
    with closing(bigquery.Client("fake", AnonymousCredentials())) as client, channel:
        client.create_dataset(name)
        yield Engine("bigquery", "sql://wh", lambda text: client.query(text).result(), f"{name}.")


@pytest.fixture(scope="session")
def local_spark(tmp_path_factory):
    from pyspark.sql import SparkSession

    options = {
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.sql.shuffle.partitions": "1",
        "spark.sql.session.timeZone": "UTC",
        "spark.sql.warehouse.dir": str(tmp_path_factory.mktemp("spark")),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        with SparkSession.builder.master("local[1]").config(map=options).getOrCreate() as spark:
            yield spark


@pytest.fixture
def in_spark(local_spark, define, monkeypatch):
    """Databricks's hook, with a local Spark in place of its connector."""
    name = _new_name()
    local_spark.sql(f"CREATE DATABASE {name}")
    monkeypatch.setattr("databricks.sql.connect", lambda *_, **__: SparkConnection(local_spark))
    define(conn_type="databricks", host="127.0.0.1", password="dummy-pw", extra={"http_path": "/"})
    return Engine("databricks", "sql://wh", local_spark.sql, f"{name}.")
