import hashlib
import stat

import numpy as np
import pyarrow as pa
import pytest

from pcaqs_airflow.errors import ArtifactError, DestinationError
from pcaqs_airflow.io.sink import ExistingOutput
from pcaqs_airflow.storage import BLOCK_BYTES
from tests.io.support import always, at, sink, write


@pytest.fixture
def large(bench):
    return bench.stage({"x": np.random.default_rng(0).random(BLOCK_BYTES // 7)})


def test_a_link_stays_a_link_and_the_file_keeps_its_mode(bench, tmp_path):
    real = write(tmp_path / "real.parquet", {"x": [0]})
    real.chmod(0o600)
    (tmp_path / "link.parquet").symlink_to(real)
    assert sink(real).existing_output() == ExistingOutput(None)
    sample = bench.publish(tmp_path / "link.parquet", {"x": [1]})
    assert hashlib.sha256(real.read_bytes()).hexdigest() == sample.parts[0].sha256
    assert stat.S_IMODE(real.stat().st_mode) == 0o600


def test_an_impossible_path_is_refused_early(tmp_path, s3):
    (tmp_path / "folder.parquet").mkdir()
    (tmp_path / "file").touch()
    for uri in (tmp_path / "folder.parquet", tmp_path / "file/a.parquet", f"{s3.url}x/a.parquet"):
        with pytest.raises(DestinationError):
            sink(uri).check(pa.schema({"x": pa.int8()}))


def test_a_large_upload_loses_a_race_to_create(bench, s3, large):
    uri, rivals = f"{s3.url}/a.parquet", []

    def only_if_absent(occupant):
        rivals.append(occupant or bench.publish(uri, {"x": [1]}))
        return occupant is None

    sink(uri).publish(large, only_if_absent)
    assert sink(uri).existing_output() == ExistingOutput(rivals[0].marker)
    assert not s3.fs.list_multipart_uploads(s3.bucket)


def test_parts_staged_for_a_table_become_one_file(bench, tmp_path):
    sink(tmp_path / "a.parquet").publish(bench.stage({"x": [1, 2, 3]}, parts=2), always)
    assert bench.read(tmp_path / "a.parquet").to_pydict() == {"x": [1, 2, 3]}


def test_a_large_upload_names_the_version_that_it_replaces(bench, s3, large):
    """moto ignores If-Match when it completes an upload, so this looks at the request."""
    destination = sink(f"{s3.url}/a.parquet")
    destination.publish(bench.stage({"x": [1]}), always)
    before, sent = destination.place.info()["ETag"], []
    destination.place.fs.s3.meta.events.register(
        "before-send.s3.CompleteMultipartUpload",
        lambda request, **_: sent.append(request.headers["If-Match"].decode()),
    )
    destination.publish(large, always)
    assert sent == [before]
    assert destination.place.checksum() == large.parts[0].sha256


def test_a_missing_part_is_an_artifact_error(bench, tmp_path):
    sample = bench.stage({"x": [1]})
    at(sample.store.folder.path).remove()
    with pytest.raises(ArtifactError, match="is missing"):
        sink(tmp_path / "a.parquet").publish(sample, always)
    assert not list(tmp_path.iterdir())
