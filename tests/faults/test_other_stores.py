"""Azure (Azurite), Google Cloud Storage (an emulator), and a store that writes files in place."""

import base64
import gc
import uuid

import fsspec
import numpy as np
import pyarrow.parquet as pq
import pytest

import pcaqs_airflow
from pcaqs_airflow.errors import ArtifactError
from pcaqs_airflow.io.sink import ExistingOutput
from pcaqs_airflow.runs.prune import prune
from pcaqs_airflow.storage import BLOCK_BYTES
from tests.io.support import CONNECTIONS, always, at, sink
from tests.samples import mixed_table
from tests.servers import running_azure, running_gcs


@pytest.fixture(scope="module", params=["abfs", "gcs", "memory"])
def scheme(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "abfs":
            key = base64.b64encode(b"dummy").decode()
            with running_azure("tests", key) as endpoint:
                login = f"AccountName=tests;AccountKey={key};BlobEndpoint={endpoint}/tests"
                patch.setitem(fsspec.config.conf, "abfs", {"connection_string": login})
                yield request.param
        elif request.param == "gcs":
            with running_gcs() as endpoint:
                login = {"token": "anon", "project": "tests", "endpoint_url": endpoint}
                patch.setitem(fsspec.config.conf, "gcs", login)
                yield request.param
        else:
            yield request.param


@pytest.fixture
def bucket(scheme):
    name = f"b{uuid.uuid4().hex[:12]}"
    fsspec.filesystem(scheme).mkdir(name)
    return f"{scheme}://{name}"


def test_a_job_runs_twice_and_is_pruned(bucket):
    with at(f"{bucket}/source/a.parquet").create() as file:
        pq.write_table(mixed_table(), file)
    places = f"{bucket}/source/", f"{bucket}/sample.parquet"
    for rows in (400, 300):
        pcaqs_airflow.run(*places, workdir=f"{bucket}/work", rows=rows)

    with at(places[1]).open() as file:
        assert pq.read_table(file).num_rows == 300
    assert len(prune(at(f"{bucket}/work"), CONNECTIONS, keep=0, idle_hours=0).deleted) == 1


@pytest.mark.parametrize("values", [1, BLOCK_BYTES // 7])
def test_a_failed_upload_leaves_the_published_sample(bench, bucket, values):
    uri = f"{bucket}/a.parquet"
    published = bench.publish(uri, {"x": [1]})
    altered = bench.stage({"x": np.random.default_rng(0).random(values)})
    part = altered.store.folder / altered.parts[0].name
    part.write_bytes(part.read_bytes()[:-1])

    with pytest.raises(ArtifactError, match="has changed"):
        sink(uri).publish(altered, always)
    gc.collect()

    assert at(uri).checksum() == published.parts[0].sha256
    assert list(at(bucket).files()) == [at(uri).path]


@pytest.mark.parametrize("occupied", [False, True])
def test_a_rival_that_commits_during_the_upload_is_noticed(bench, bucket, occupied):
    uri, rivals = f"{bucket}/a.parquet", []
    if occupied:
        bench.publish(uri, {"x": [0]})

    def only_the_first_time(occupant):
        rivals.append(rivals or bench.publish(uri, {"x": [1]}))
        return len(rivals) == 1

    sink(uri).publish(bench.stage({"x": [2]}), only_the_first_time)
    assert sink(uri).existing_output() == ExistingOutput(rivals[0].marker)
