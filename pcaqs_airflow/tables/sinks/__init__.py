"""Destinations. Each replaces its contents in one atomic step."""

from __future__ import annotations

from pcaqs_airflow.settings import Settings
from pcaqs_airflow.storage import Connections, locate
from pcaqs_airflow.tables.sinks.base import STAMP_KEY, Occupant, Sink, StagedSample, Stamp
from pcaqs_airflow.tables.sinks.parquet import ParquetSink

__all__ = ["STAMP_KEY", "Occupant", "Sink", "StagedSample", "Stamp", "open_sink"]


def open_sink(settings: Settings, connections: Connections) -> Sink:
    return ParquetSink(locate(settings.require("destination"), connections))
