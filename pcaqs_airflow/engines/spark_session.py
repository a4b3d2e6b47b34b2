"""From the `spark` option to a session: the active one, a URL's, or an Airflow connection's."""

from __future__ import annotations

import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any
from urllib.parse import quote

from pyspark.errors import AnalysisException, PySparkException, PySparkRuntimeError
from pyspark.sql import SparkSession

from pcaqs_airflow.errors import MissingExtraError, SettingsError
from pcaqs_airflow.pyspark_import import importing_pyspark
from pcaqs_airflow.redaction import redact
from pcaqs_airflow.storage import Connections

_URL = re.compile(r"\w+://.*|yarn|local(-cluster)?(\[.*\])?")
_ON_THIS_MACHINE = {
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.ui.enabled": "false",
}
_BRIEF_RETRIES = 4  # About 5 seconds, for the first and last call. PySpark waits over 10 minutes.
_KEEPALIVE_SECONDS = 60


def open_session(spark: str | None, connections: Connections) -> AbstractContextManager[Any]:
    """A session that is stopped afterwards only if it was started here."""
    if spark is None:
        return nullcontext(_active_session())
    if redact(spark) != spark:
        raise SettingsError(
            f"spark={redact(spark)} holds credentials. Put them in an Airflow connection, "
            "and give its id."
        )
    url, config = (
        (spark, {}) if _URL.fullmatch(spark) else address_of(connections.connection(spark))
    )
    return _connected(url, config) if url.startswith("sc://") else _driving(url, config)


def address_of(connection: Any) -> tuple[str, dict[str, str]]:
    """A connection's URL, and the Spark settings among its extras."""
    extras, kind = connection.extra_dejson, (connection.conn_type or "").replace("-", "_")
    if kind not in ("spark", "spark_connect") or not connection.host:
        raise SettingsError(
            f"The connection {connection.conn_id!r} is not for Spark. It needs a host, and the "
            "type spark or spark_connect."
        )
    url = connection.host.rstrip("/") + (f":{connection.port}" if connection.port else "")
    if "://" not in url and (kind == "spark_connect" or not _URL.fullmatch(url)):
        url = f"{'spark' if kind == 'spark' else 'sc'}://{url}"
    if url.startswith("sc://"):
        secure = str(extras.get("use_ssl")).lower() == "true"
        given = {"user_id": connection.login, "token": connection.password}
        given["use_ssl"] = "true" if secure else None
        url += "" if "/;" in url else "/"
        url += "".join(f";{name}={quote(text, safe='')}" for name, text in given.items() if text)
    return url, {name: str(value) for name, value in extras.items() if name.startswith("spark.")}


def _active_session() -> SparkSession:
    try:
        return SparkSession.active()
    except PySparkRuntimeError:
        raise SettingsError(
            "engine='spark' found no active Spark session. Start one first, or set spark to an "
            "Airflow connection id, a master URL or an sc:// URL."
        ) from None


@contextmanager
def _connected(url: str, config: dict[str, str]) -> Iterator[Any]:
    """A Spark Connect session of our own, whatever others this process has."""
    try:
        with importing_pyspark():
            from pyspark.sql.connect.client.retries import DefaultPolicy
            from pyspark.sql.connect.session import SparkSession as ConnectSession
    except ImportError:
        raise MissingExtraError("Spark Connect", "spark") from None

    try:
        session = ConnectSession(url)
    except (PySparkException, ValueError):  # Its message quotes the URL, token and all.
        raise SettingsError(f"{redact(url)} is not a URL like sc://host:15002.") from None
    patient, brief = session.client.get_retry_policies(), [DefaultPolicy(_BRIEF_RETRIES)]
    session.client.set_retry_policies(brief)
    try:
        session.version  # noqa: B018 (the first call to the server)
    except PySparkException as error:
        session.release_session_on_close = False
        session.stop()
        cause = redact(" ".join(str(error).split()))
        raise ConnectionError(f"Spark Connect at {redact(url)} did not answer: {cause}") from None
    try:
        session.client.set_retry_policies(patient)
        for name, value in config.items():
            try:
                session.conf.set(name, value)
            except AnalysisException:
                raise SettingsError(
                    f"Spark Connect at {redact(url)} does not let a session set {name}. "
                    "Set it on the server, and remove it from the connection's extras."
                ) from None
        with _kept_alive(session):
            yield session
    finally:
        session.client.set_retry_policies(brief)
        session.stop()


@contextmanager
def _kept_alive(session: Any) -> Iterator[None]:
    """The server closes a session that is idle for an hour, and an extract can take longer."""
    left = threading.Event()

    def call_now_and_then() -> None:
        while not left.wait(_KEEPALIVE_SECONDS):
            with suppress(Exception):  # The next wave reports a server that is lost.
                session.conf.get("spark.sql.session.timeZone")

    threading.Thread(target=call_now_and_then, name="pcaqs-keepalive", daemon=True).start()
    try:
        yield
    finally:
        left.set()


@contextmanager
def _driving(master: str, config: dict[str, str]) -> Iterator[SparkSession]:
    """This process as the driver. It can drive only one cluster at a time."""
    from pyspark import SparkContext

    if running := SparkContext._active_spark_context:
        if running.master != master:
            raise SettingsError(
                f"spark names {master}, but this process already drives {running.master}. "
                "Stop that session, or leave spark unset to use it."
            )
        yield SparkSession.builder.getOrCreate()
        return
    is_local = master.startswith("local")
    defaults = {"spark.app.name": "pcaqs", "spark.ui.showConsoleProgress": "false"}
    settings: dict[str, Any] = defaults | (_ON_THIS_MACHINE if is_local else {}) | config
    try:
        session = SparkSession.builder.master(master).config(map=settings).getOrCreate()
    except PySparkRuntimeError as error:
        if error.getCondition() != "JAVA_GATEWAY_EXITED":
            raise
        raise SettingsError(
            f"Spark did not start for {master}. Check the URL, and that this machine has Java 17 "
            "or later. An sc:// URL needs no Java here."
        ) from None
    try:
        if is_local and "PYSPARK_PYTHON" not in os.environ:
            session.sparkContext.pythonExec = sys.executable  # Not whichever is on the PATH.
        yield session
    finally:
        session.stop()
