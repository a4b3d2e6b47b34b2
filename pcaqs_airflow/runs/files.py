"""The files of a run that publishing, rollback and pruning must know."""

from __future__ import annotations

import pyarrow as pa

from pcaqs_airflow.io.sink import PublicationMarker, StagedSample
from pcaqs_airflow.runs.folder import EXTRACT as EXTRACT
from pcaqs_airflow.runs.folder import Manifest, RunFolder

SCHEMA = "schema.arrows"
PARTS = "parts"


def load_staged(run: RunFolder, sample: Manifest) -> StagedSample:
    """The staged sample that the `sample` manifest lists. Its checksums are not yet verified."""
    store = run.store(sample.stage)
    schema = pa.ipc.read_schema(pa.py_buffer(store.get_bytes(sample.file(SCHEMA))))
    parts = [stored for stored in sample.files if stored.name.startswith(f"{PARTS}/")]
    marker = PublicationMarker(sample.facts["sample_id"], run.name, sample.facts["as_of"])
    return StagedSample(store, parts, schema, sample.facts["rows"], marker)
