from contextlib import closing

import pytest

from tests.provider.dag_runner import DagRunner
from tests.provider.home import create_home
from tests.samples import mixed_table, write_files


@pytest.fixture(scope="session")
def airflow(tmp_path_factory):
    with closing(DagRunner(create_home(tmp_path_factory.mktemp("airflow")))) as runner:
        yield runner


@pytest.fixture
def options(tmp_path):
    """A job that keeps 400 of 4,000 rows."""
    return {
        "source": str(write_files(mixed_table(), tmp_path / "source", files=2)),
        "destination": str(tmp_path / "sample.parquet"),
        "workdir": str(tmp_path / "runs"),
        "rate": 0.1,
    }
