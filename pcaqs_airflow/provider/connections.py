"""Airflow's connections, for every interface. Airflow is imported only when a URI names one."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from pcaqs_airflow.errors import SettingsError

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem


class AirflowConnections:
    """Looks up connections, and the file systems that they open."""

    def connection(self, conn_id: str) -> Any:
        """The connection. If Airflow may only be unreachable, the failure is one to retry."""
        from airflow.exceptions import AirflowNotFoundException
        from airflow.sdk import BaseHook

        try:
            return BaseHook.get_connection(conn_id)
        except AirflowNotFoundException:
            cause = _possible_outage(conn_id)
        if cause:
            raise ConnectionError(f"Airflow did not find the connection {conn_id!r}. {cause}")
        raise SettingsError(
            f"Airflow has no connection {conn_id!r}. Correct the id in the URI, or define "
            f"the connection (for example as AIRFLOW_CONN_{conn_id.upper()})."
        )

    def sql_hook(self, connection: Any) -> Any:
        """The hook that runs SQL on `connection`. For two types it is not the type's own."""
        if connection.conn_type == "databricks":
            from airflow.providers.databricks.hooks.databricks_sql import DatabricksSqlHook

            return DatabricksSqlHook(connection.conn_id)
        if connection.conn_type == "google_cloud_platform":
            from airflow.providers.google.cloud.hooks.bigquery import BigQueryHook

            return BigQueryHook(gcp_conn_id=connection.conn_id)
        return connection.get_hook()

    def filesystem(self, scheme: str, conn_id: str) -> AbstractFileSystem:
        """The file system of `scheme`, with the connection's credentials and no others."""
        from airflow.sdk.io import get_fs

        # Airflow's own hooks only warn about an unknown id, then use ambient credentials.
        extras = self.connection(conn_id).extra_dejson
        fs = get_fs(scheme, conn_id)
        if extras.get("s3_additional_kwargs"):
            fs.s3_additional_kwargs = extras["s3_additional_kwargs"]
        if hasattr(fs, "set_session") and not hasattr(fs, "_session_is_owned"):
            _keep_first_client(fs)
        return fs


def _possible_outage(conn_id: str) -> str | None:
    """Inside a task, Airflow also answers "not found" when it could not ask. This tells which."""
    runner = sys.modules.get("airflow.sdk.execution_time.task_runner")
    supervisor = getattr(runner, "SUPERVISOR_COMMS", None)
    if supervisor is None:
        return None
    from airflow.providers.common.compat.sdk import conf
    from airflow.sdk.exceptions import ErrorType
    from airflow.sdk.execution_time.comms import GetConnection

    for place in (("secrets", "backend"), ("workers", "secrets_backend")):
        if conf.get(*place, fallback=None):
            return "Either the id in the URI is wrong, or the secrets backend is down."
    try:
        answer = supervisor.send(GetConnection(conn_id=conn_id))
    except Exception as error:
        answer = getattr(error, "error", None)
    if getattr(answer, "error", None) == ErrorType.CONNECTION_NOT_FOUND:
        return None
    return "The API server did not answer."


def _keep_first_client(fs: Any) -> None:
    """Older releases of s3fs replace an unused client with one that has ambient credentials."""
    client = fs.s3

    async def first_client(*args: Any, **kwargs: Any) -> Any:
        return client

    fs.set_session, fs.connect = first_client, lambda *args, **kwargs: client
