"""Every source is pinned as Parquet files, so no later stage knows where rows came from."""

from __future__ import annotations

from importlib import import_module

from pcaqs_airflow.errors import SettingsError
from pcaqs_airflow.settings import Settings
from pcaqs_airflow.storage import Connections, locate
from pcaqs_airflow.tables.address import Address, optional_import
from pcaqs_airflow.tables.sources.base import Source
from pcaqs_airflow.tables.sources.files import FileSource
from pcaqs_airflow.tables.sources.folders.listing import FileSet
from pcaqs_airflow.tables.sources.parquet.pinning import pin_files
from pcaqs_airflow.tables.sql import parameter_names

__all__ = ["Source", "open_source", "pin_files"]

_DATABASES = ("postgres", "duckdb", "sql")


def open_source(settings: Settings, connections: Connections) -> Source:
    uri = settings.require("source")
    address = Address.parse(uri)
    _check_options_apply(settings, address)
    if address is None:
        return FileSource(FileSet.at(locate(uri, connections)), settings)
    with optional_import(f"Reading {address}"):
        module = import_module(f"{__name__}.{address.system}")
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
