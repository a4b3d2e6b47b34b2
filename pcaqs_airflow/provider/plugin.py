"""Mounts the report's route on Airflow's API server."""

from __future__ import annotations

from typing import Any

from airflow.providers.common.compat.sdk import AirflowPlugin

from pcaqs_airflow.provider.report_link import URL_PREFIX


class _ReportApp:
    """Loads the route at its first request, since every worker and parser loads plugins too."""

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        from pcaqs_airflow.provider.report_route import app

        await app(scope, receive, send)


class ReportPlugin(AirflowPlugin):
    name = "pcaqs"
    fastapi_apps = [{"app": _ReportApp(), "url_prefix": URL_PREFIX, "name": "Sample reports"}]  # noqa: RUF012
