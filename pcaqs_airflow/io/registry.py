"""From a URI to the source or destination that it names."""

from __future__ import annotations

from importlib import import_module

from pcaqs_airflow.config import Settings
from pcaqs_airflow.errors import SettingsError
from pcaqs_airflow.io.address import Address, optional_import
from pcaqs_airflow.io.files.listing import FileSet
from pcaqs_airflow.io.files.reader import FileSource
from pcaqs_airflow.io.parquet.writer import ParquetSink
from pcaqs_airflow.io.sink import Sink
from pcaqs_airflow.io.source import Source
from pcaqs_airflow.io.sql.statements import parameter_names
from pcaqs_airflow.redaction import redact
from pcaqs_airflow.storage import Connections, locate

_DATABASES = ("postgres", "duckdb", "sql")


def open_source(settings: Settings, connections: Connections) -> Source:
    uri = settings.require("source")
    address = Address.parse(uri)
    _check_options_apply(settings, address)
    if address is None:
        return FileSource(FileSet.at(locate(uri, connections)), settings)
    with optional_import(f"Reading {address}"):
        module = import_module(f"pcaqs_airflow.io.{address.system}.reader")
    return module.open_source(address, settings, connections)


def _check_options_apply(settings: Settings, address: Address | None) -> None:
    if settings.query and not (address and address.system in _DATABASES):
        raise SettingsError("query needs a database source. Use where and columns for this one.")
    if settings.read_options and address:
        raise SettingsError(f"read_options is for files, and does not apply to {address}.")
    used = parameter_names(settings.where) | parameter_names(settings.query)
    if unused := sorted(set(settings.params or {}) - used):
        raise SettingsError(
            f"params has {unused[0]!r}, but neither where nor query uses :{unused[0]}. "
            "Write it there, without quotes around it, or remove it."
        )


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
        module = import_module(f"pcaqs_airflow.io.{address.system}.writer")
    return module.open_sink(address, settings, connections)


def destination_name(settings: Settings, sink: Sink) -> str:
    """The destination's URI with no secret, and with a local file's whole path."""
    uri = settings.require("destination")
    return redact(uri) if Address.parse(uri) else str(sink.place)
