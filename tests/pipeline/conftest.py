import pytest

from tests.samples import mixed_table, write_files


@pytest.fixture
def options(tmp_path):
    """A job on 2,000 rows in two files."""
    return {
        "source": write_files(mixed_table(2000), tmp_path / "source", files=2),
        "destination": tmp_path / "out" / "sample.parquet",
        "workdir": tmp_path / "work",
        "rate": 0.1,
    }
