import pytest

from tests.io.support import Bench
from tests.servers import mariadb, mariadb_server, postgres, postgres_server  # noqa: F401


@pytest.fixture
def bench(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("bench"))


@pytest.fixture
def iceberg(tmp_path):
    """The URI of a table in a new SQLite catalog, and that catalog."""
    from pyiceberg.catalog import load_catalog

    properties = {"uri": f"sqlite:///{tmp_path}/catalog.db", "warehouse": f"file://{tmp_path}/lake"}
    query = "&".join(f"{name}={value}" for name, value in properties.items())
    catalog = load_catalog("local", **properties)
    catalog.create_namespace("db")
    yield lambda name: f"iceberg://local/db.{name}?{query}", catalog
    catalog.close()
