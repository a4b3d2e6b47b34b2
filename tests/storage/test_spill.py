from unittest.mock import patch

import numpy as np
import pytest

from pcaqs_airflow.engines import ThreadEngine
from pcaqs_airflow.errors import ArtifactError
from pcaqs_airflow.provider.connections import AirflowConnections
from pcaqs_airflow.storage import locate
from pcaqs_airflow.storage.artifacts import ArtifactStore
from pcaqs_airflow.storage.spill import into_buckets, read_bucket, write_spill

RECORD = np.dtype([("hash", np.uint64), ("row", np.uint32)])


@pytest.fixture(params=["folder", "s3"])
def store(request, tmp_path):
    place = request.getfixturevalue("s3").url if request.param == "s3" else str(tmp_path)
    return ArtifactStore(locate(place, AirflowConnections()))


def spill(store, sizes):
    rng = np.random.default_rng(0)
    chunks = [np.frombuffer(rng.bytes(size * RECORD.itemsize), RECORD) for size in sizes]
    return chunks, [write_spill(store, f"{n}.bin", c) for n, c in enumerate(chunks)]


def test_buckets_hold_every_record_in_ranges_of_hashes(store, monkeypatch):
    monkeypatch.setattr("pcaqs_airflow.storage.spill._READS_AT_ONCE", 2)
    monkeypatch.setattr("pcaqs_airflow.storage.spill._BUCKET_BYTES", 300)
    chunks, files = spill(store, [50, 1, 1, 1, 30])
    buckets = into_buckets(store, files, RECORD, "split", ThreadEngine().map)
    found = [np.sort(read_bucket(store, bucket, RECORD)) for bucket in buckets]
    assert len(found) > 3
    assert np.array_equal(np.concatenate(found), np.sort(np.concatenate(chunks)))


def test_reads_grow_in_step_with_the_records(tmp_path, monkeypatch):
    monkeypatch.setattr("pcaqs_airflow.storage.spill._SECTION_BITS", 2)
    monkeypatch.setattr("pcaqs_airflow.storage.spill._SECTIONS", 4)
    monkeypatch.setattr("pcaqs_airflow.storage.spill._BUCKET_BYTES", 100 * RECORD.itemsize)
    store = ArtifactStore(locate(str(tmp_path), AirflowConnections()))

    def ranges_read(count):
        chunks, files = spill(store, [80] * count)
        with patch.object(store.folder.fs, "cat_file", wraps=store.folder.fs.cat_file) as read:
            buckets = into_buckets(store, files, RECORD, "split", ThreadEngine().map)
            found = [np.sort(read_bucket(store, bucket, RECORD)) for bucket in buckets]
        assert max(map(len, found)) <= 100
        assert np.array_equal(np.concatenate(found), np.sort(np.concatenate(chunks)))
        return read.call_count

    # Reading each bucket from each file would take 256 times as many.
    assert 16 < ranges_read(256) / ranges_read(16) < 48


def test_a_changed_file_and_a_missing_one_are_named(store):
    _, files = spill(store, [20, 20])
    (store.folder / "1.bin").write_bytes(bytes(20 * RECORD.itemsize))
    with pytest.raises(ArtifactError, match=r"1\.bin has changed"):
        read_bucket(store, files, RECORD)
    (store.folder / "0.bin").remove()
    with pytest.raises(ArtifactError, match=r"0\.bin is missing"):
        read_bucket(store, files, RECORD)


def test_a_store_is_asked_for_the_next_range_before_it_has_answered(s3, monkeypatch):
    store = ArtifactStore(locate(s3.url, AirflowConnections()))
    _, files = spill(store, [20] * 5)
    events, cat_file = [], store.folder.fs._cat_file

    async def noted(*arguments, **keywords):
        events.append("asked")
        answer = await cat_file(*arguments, **keywords)
        events.append("answered")
        return answer

    monkeypatch.setattr(store.folder.fs, "_cat_file", noted)
    read_bucket(store, files, RECORD)
    assert events == ["asked"] * 5 + ["answered"] * 5
