"""Airflow's connections, for every interface. Airflow is imported only when a URI names one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pcaqs_airflow.errors import SettingsError

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem


class UnknownConnectionError(SettingsError):
    """Airflow gives the same answer while a secrets backend is down."""


class AirflowConnections:
    def connection(self, conn_id: str) -> Any:
        from airflow.exceptions import AirflowNotFoundException
        from airflow.sdk import BaseHook

        try:
            return BaseHook.get_connection(conn_id)
        except AirflowNotFoundException:
            raise UnknownConnectionError(
                f"Airflow has no connection {conn_id!r}. Correct the id in the URI, or define "
                f"the connection (for example as AIRFLOW_CONN_{conn_id.upper()})."
            ) from None

    def filesystem(self, scheme: str, conn_id: str) -> AbstractFileSystem:
        from airflow.sdk.io import get_fs

        # Airflow's own hooks only warn about an unknown id, then use ambient credentials.
        self.connection(conn_id)
        return get_fs(scheme, conn_id)
