"""A connection that drops at each step of reading and publishing."""

from dataclasses import replace

import pytest

from pcaqs_airflow.io.driver_errors import TransientError
from pcaqs_airflow.pipeline import run_job, run_stage
from tests.faults.proxy import CuttingProxy, serving
from tests.samples import open_job, run_stages


@pytest.fixture
def proxy(postgres):
    with serving(CuttingProxy(postgres.port)) as proxy:
        yield proxy


@pytest.fixture
def options(postgres, proxy, tmp_path):
    postgres.run("CREATE TABLE trips AS SELECT i, sin(i) x FROM generate_series(1, 600) i")
    uri = replace(postgres, port=proxy.port).uri
    tables = {"source": f"{uri}?table=trips", "destination": f"{uri}?table=sample"}
    return {**tables, "workdir": tmp_path, "rows": 60}


@pytest.mark.parametrize(
    ("cut_at", "delivers"),
    [
        (b"BEGIN", False),
        (b"LOCK TABLE", True),
        (b"PGCOPY", True),
        (b"INSERT INTO", True),
        (b"COMMIT\0", False),
        (b"COMMIT\0", True),
    ],
)
def test_a_dropped_publication_is_retried(postgres, proxy, options, cut_at, delivers):
    run_job(open_job("job/old", **options))
    job = open_job(**{**options, "rows": 70})
    run_stages(job, last="validate")
    proxy.cut_at, proxy.delivers = cut_at, delivers
    with pytest.raises(TransientError):
        run_stage(job, "publish")
    proxy.cut_at = None
    may_have_committed = delivers and b"COMMIT" in cut_at
    assert len(postgres.rows("SELECT i FROM sample")) in (60, 70 if may_have_committed else 60)
    assert run_stage(job, "publish")["published"]
    assert len(postgres.rows("SELECT i FROM sample")) == 70


def test_a_source_that_ends_midway_is_never_taken_for_a_short_table(postgres, options):
    query = """SELECT i, sin(i) x, CASE WHEN i = 300000 AND (SELECT count(*) FROM outage) > 0
        THEN pg_terminate_backend(pg_backend_pid()) END AS gone FROM generate_series(1, 400000) i"""
    postgres.run("CREATE TABLE outage AS SELECT 1 AS one")
    job = open_job(**{**options, "source": postgres.uri, "query": query})
    with pytest.raises(TransientError):
        run_stage(job, "fit_pca")
    postgres.run("DELETE FROM outage")
    assert run_stage(job, "fit_pca")["source_rows"] == 400_000
