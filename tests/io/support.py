"""Sources and sinks called directly, with no sampling in between."""

import hashlib
import uuid
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pcaqs_airflow.config import Settings
from pcaqs_airflow.engines import ThreadEngine
from pcaqs_airflow.io.registry import open_sink, open_source
from pcaqs_airflow.io.sink import MARKER_KEY, PublicationMarker, StagedSample
from pcaqs_airflow.io.table_state import PublicationRecord
from pcaqs_airflow.provider.connections import AirflowConnections
from pcaqs_airflow.storage import locate
from pcaqs_airflow.storage.artifacts import ArtifactRef, ArtifactStore

CONNECTIONS = AirflowConnections()


def at(uri):
    return locate(str(uri), CONNECTIONS)


def source(uri, **options):
    return open_source(Settings.parse({"source": uri, **options}), CONNECTIONS)


def sink(uri, **options):
    return open_sink(Settings.parse({"destination": uri, **options}), CONNECTIONS)


def rows_of(table):
    chunks = [chunk.data for shard in table.shards() for chunk in shard]
    return pa.concat_tables(chunks or [table.schema.empty_table()])


def write(path, data, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(data), path, **options)
    return path


def trips(rows=2000):
    rng = np.random.default_rng(0)
    return pa.table(
        {
            "id": np.arange(rows),
            "fare": rng.gamma(2, 5, rows).round(2),
            "miles": rng.gamma(3, 1, rows),
            "zone": rng.choice(["north", "south", "east"], rows),
        }
    )


def always(occupant):
    return True


@dataclass(frozen=True)
class Bench:
    """A scratch folder for extracts and staged samples."""

    folder: Path

    def snapshot(self, uri, workers=1, **options):
        extract = at(self.folder / uuid.uuid4().hex)
        return source(uri, **options).snapshot(extract, ThreadEngine(workers))

    def read(self, uri, **options):
        return rows_of(self.snapshot(uri, **options))

    def stage(self, data, as_of="2030-01-01T00:00:00+00:00", parts=1):
        data = pa.table(data)
        stamp = PublicationMarker(uuid.uuid4().hex, "job/run", as_of)
        folder, stored = self.folder / stamp.sample_id, []
        stamped = data.replace_schema_metadata({MARKER_KEY: PublicationRecord(stamp).to_json()})
        size = -(-len(data) // parts)
        for part in range(parts):
            path = write(folder / f"{part}.parquet", stamped.slice(part * size, size))
            stored.append(ArtifactRef(path.name, hashlib.sha256(path.read_bytes()).hexdigest()))
        return StagedSample(ArtifactStore(at(folder)), stored, data.schema, len(data), stamp)

    def publish(self, uri, data, **options):
        sample, destination = self.stage(data), sink(uri, **options)
        destination.check(sample.schema)
        destination.publish(sample, always)
        return sample
