"""Destinations. Each replaces its contents in one atomic step."""

from __future__ import annotations

from importlib import import_module

from pcaqs_airflow.errors import SettingsError
from pcaqs_airflow.redaction import redact
from pcaqs_airflow.settings import Settings
from pcaqs_airflow.storage import Connections
from pcaqs_airflow.tables.address import Address, optional_import
from pcaqs_airflow.tables.sinks.base import STAMP_KEY, Occupant, Sink, StagedSample, Stamp
from pcaqs_airflow.tables.sinks.parquet import ParquetSink

__all__ = [
    "STAMP_KEY",
    "Occupant",
    "Sink",
    "StagedSample",
    "Stamp",
    "destination_name",
    "open_sink",
]


def open_sink(settings: Settings, connections: Connections) -> Sink:
    uri = settings.require("destination")
    address = Address.parse(uri)
    if settings.load_sql and not (address and address.system == "sql"):
        raise SettingsError(
            "load_sql needs a warehouse to run in. "
            "Write the destination as sql://connection_id?file=where/the/sample.parquet."
        )
    if address is None:
        return ParquetSink.at(uri, connections)
    with optional_import(f"Writing {address}"):
        module = import_module(f"{__name__}.{address.system}")
    return module.open_sink(address, settings, connections)


def destination_name(settings: Settings, sink: Sink) -> str:
    """The destination's URI with no secret, and with a local file's whole path."""
    uri = settings.require("destination")
    return redact(uri) if Address.parse(uri) else str(sink.place)
