import numpy as np
import pytest

from pcaqs_airflow.errors import ArtifactError
from pcaqs_airflow.provider.connections import AirflowConnections
from pcaqs_airflow.storage import locate
from pcaqs_airflow.storage.artifacts import ArtifactStore
from pcaqs_airflow.storage.spill import read_bucket, write_spill

RECORD = np.dtype([("hash", np.uint64), ("row", np.uint32)])


@pytest.fixture(params=["folder", "s3"])
def store(request, tmp_path):
    place = request.getfixturevalue("s3").url if request.param == "s3" else str(tmp_path)
    return ArtifactStore(locate(place, AirflowConnections()))


def spill(store, sizes, buckets):
    rng = np.random.default_rng(0)
    chunks = [np.frombuffer(rng.bytes(size * RECORD.itemsize), RECORD) for size in sizes]
    return chunks, [write_spill(store, f"{n}.bin", c, buckets) for n, c in enumerate(chunks)]


def test_a_bucket_has_each_file_s_records_in_its_range_of_hashes(store, monkeypatch):
    monkeypatch.setattr("pcaqs_airflow.storage.spill._READS_AT_ONCE", 2)
    chunks, files = spill(store, [50, 1, 1, 1, 30], buckets=4)
    for bucket in range(4):
        expected = [chunk[chunk["hash"] >> 62 == bucket].tolist() for chunk in chunks]
        assert [part.tolist() for part in read_bucket(store, files, bucket, RECORD)] == expected


def test_a_changed_file_and_a_missing_one_are_named(store):
    _, files = spill(store, [20, 20], buckets=1)
    (store.folder / "1.bin").write_bytes(bytes(20 * RECORD.itemsize))
    with pytest.raises(ArtifactError, match=r"1\.bin has changed"):
        list(read_bucket(store, files, 0, RECORD))
    (store.folder / "0.bin").remove()
    with pytest.raises(ArtifactError, match=r"0\.bin is missing"):
        list(read_bucket(store, files, 0, RECORD))


def test_a_store_is_asked_for_the_next_range_before_it_has_answered(s3, monkeypatch):
    store = ArtifactStore(locate(s3.url, AirflowConnections()))
    _, files = spill(store, [20] * 5, buckets=1)
    events, cat_file = [], store.folder.fs._cat_file

    async def noted(*arguments, **keywords):
        events.append("asked")
        answer = await cat_file(*arguments, **keywords)
        events.append("answered")
        return answer

    monkeypatch.setattr(store.folder.fs, "_cat_file", noted)
    list(read_bucket(store, files, 0, RECORD))
    assert events == ["asked"] * 5 + ["answered"] * 5
