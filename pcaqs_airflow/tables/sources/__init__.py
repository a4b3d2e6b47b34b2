"""Every source is pinned as Parquet files, so no later stage knows where rows came from."""

from __future__ import annotations

from pcaqs_airflow.settings import Settings
from pcaqs_airflow.storage import Connections, locate
from pcaqs_airflow.tables.sources.base import Source
from pcaqs_airflow.tables.sources.parquet import ParquetSource

__all__ = ["Source", "open_source"]


def open_source(settings: Settings, connections: Connections) -> Source:
    return ParquetSource(locate(settings.require("source"), connections), settings)
