"""The table systems, and the way from a URI to the source or destination that it names.

A system is a folder of `io` whose reader.py has `open_source` and whose writer.py has
`open_sink`. Each is imported only when a URI names it.
"""

from __future__ import annotations

from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from pcaqs_airflow.errors import SettingsError
from pcaqs_airflow.io.address import Address, optional_import, scheme_of
from pcaqs_airflow.redaction import redact

if TYPE_CHECKING:
    from pcaqs_airflow.config import OutputConfig, SourceConfig
    from pcaqs_airflow.io.sink import Sink
    from pcaqs_airflow.io.source import Source
    from pcaqs_airflow.storage import Connections


@dataclass(frozen=True)
class System:
    """A kind of table that is not plain files.

    Attributes:
        schemes: The URI schemes that name it.
        extra: The package's extra that installs its driver.
        is_database: Whether it runs SQL.
        takes_login: Whether its URI may hold a user and a password.
    """

    schemes: tuple[str, ...]
    extra: str | None
    is_database: bool = False
    takes_login: bool = False


SYSTEMS = {
    "postgres": System(("postgresql", "postgres"), "postgres", is_database=True, takes_login=True),
    "duckdb": System(("duckdb",), "duckdb", is_database=True),
    "sql": System(("sql",), None, is_database=True),
    "delta": System(("delta",), "delta"),
    "iceberg": System(("iceberg",), "iceberg"),
}
_NEED_A_HOOK = {"bigquery", "clickhouse", "databricks", "mariadb", "mssql", "mysql", "oracle"}
_NEED_A_HOOK |= {"redshift", "snowflake", "sqlite", "trino"}


def parse_address(uri: str) -> Address | None:
    """The table that `uri` names, or None if it names files."""
    scheme = scheme_of(uri)
    if scheme in _NEED_A_HOOK:
        raise SettingsError(
            f"A {scheme} database is reached through Airflow. Define a connection for it, "
            "and write sql://connection_id."
        )
    for name, system in SYSTEMS.items():
        if scheme in system.schemes:
            return Address.of(uri, name, system.takes_login)
    return None


def is_database(uri: str) -> bool:
    """Whether `uri` names a system that runs SQL."""
    address = parse_address(uri)
    return bool(address and SYSTEMS[address.system].is_database)


def open_source(config: SourceConfig, connections: Connections) -> Source:
    """The job's source. Nothing is read yet."""
    uri = config.require("source")
    address = parse_address(uri)
    _check_options_apply(config, address)
    if address:
        return _module(address, "reader").open_source(address, config, connections)
    from pcaqs_airflow.io.files.listing import FileSet
    from pcaqs_airflow.io.files.reader import FileSource
    from pcaqs_airflow.storage import locate

    return FileSource(FileSet.at(locate(uri, connections)), config)


def open_sink(config: OutputConfig, connections: Connections) -> Sink:
    """The job's destination. Nothing is written yet."""
    uri = config.require("destination")
    address = parse_address(uri)
    if config.load_sql and not (address and address.system == "sql"):
        raise SettingsError(
            "load_sql needs a warehouse to run in. "
            "Write the destination as sql://connection_id?file=where/the/sample.parquet."
        )
    if address:
        return _module(address, "writer").open_sink(address, config, connections)
    from pcaqs_airflow.io.parquet import folder_writer

    return folder_writer.open_sink(uri, config, connections)


def destination_name(config: OutputConfig, sink: Sink) -> str:
    """The destination's URI with no secret, and with a local file's whole path."""
    uri = config.require("destination")
    return redact(uri) if parse_address(uri) else str(sink.place)


def _module(address: Address, part: str) -> ModuleType:
    with optional_import(f"Using {address}", SYSTEMS[address.system].extra):
        return import_module(f"pcaqs_airflow.io.{address.system}.{part}")


def _check_options_apply(config: SourceConfig, address: Address | None) -> None:
    if not is_database(config.require("source")):
        if config.query:
            raise SettingsError("query needs a database source. Use where and columns here.")
        if config.watermark or config.pushdown:
            option = "watermark" if config.watermark else "pushdown"
            raise SettingsError(f"{option} needs a database source. Remove it for this one.")
    if config.read_options and address:
        raise SettingsError(f"read_options is for files, and does not apply to {address}.")
    if config.params and not (config.where or config.query):
        raise SettingsError("params needs where or query, whose :names it fills. Remove it.")
