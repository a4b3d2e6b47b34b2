"""Find a sample's repeated rows, and count them in the source. Histograms cannot see them."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pcaqs_airflow.core.fidelity.repeats import Repeats, common_factor, count_repeats
from pcaqs_airflow.core.randomness import Hashes, mix, uniforms
from pcaqs_airflow.engines import Engine
from pcaqs_airflow.gate.examination import Examination
from pcaqs_airflow.gate.schema import conform
from pcaqs_airflow.io.encoding import is_number, is_text, number_arrays, number_places, plain_type
from pcaqs_airflow.io.hashing import hash_rows
from pcaqs_airflow.io.table import Chunk, Table

_MOST_ROWS = 65_536


def find_repeats(examination: Examination, source: Table, sample: Table, engine: Engine) -> Repeats:
    """The source is read only if the sample repeats more than one of unique rows could."""
    assert examination.comparison
    names = source.schema.names
    single = {f.name for table in (source, sample) for f in table.schema if _is_single(f.type)}
    hasher = _Hasher(source.schema, single, _MOST_ROWS / examination.rows)
    hashes = np.concatenate(list(engine.map(hasher, sample.shards(names), "Hashing")))
    distinct, held = np.unique(hashes, return_counts=True)
    # With weights or entities a row's own chance is unknown, so allow the highest.
    draw = examination.comparison.chance.draw
    rate = draw.fraction if draw.simple else 1.0
    if (repeats := count_repeats(held, np.full(len(held), rate))).passed:
        return repeats

    def places(chunk: Chunk) -> NDArray[np.intp]:
        found = hasher(chunk)
        nearest = np.searchsorted(distinct, found).clip(max=len(distinct) - 1)
        return nearest[distinct[nearest] == found]

    copies = np.zeros(len(distinct))
    for some in engine.map(places, source.shards(names), "Counting repeats"):
        copies += np.bincount(some, minlength=len(distinct))
    repeats = count_repeats(held, rate * copies)
    return replace(repeats, factor=common_factor(held, rate * copies)) if draw.simple else repeats


@dataclass(frozen=True)
class _Hasher:
    """Hashes rows by their numbers and text, alike in any types that the gate forgives.

    Attributes:
        single: The columns that either table holds in single precision.
        share: Of the hashes, the part to keep. A row's copies are kept or dropped together.
    """

    source: pa.Schema
    single: set[str]
    share: float

    def __call__(self, chunk: Chunk) -> Hashes:
        data, places = conform(chunk.data, self.source), number_places(self.source)
        texts = [f.name for f in self.source if is_text(f.type) and not is_number(f.type)]
        hashes = np.broadcast_to(hash_rows(data, texts, 0), len(data))
        for (name, _), values in zip(places, number_arrays(data, places), strict=True):
            with np.errstate(over="ignore"):
                values = values.astype(np.float32) if name in self.single else values
            values = np.where(np.isnan(values), np.nan, values.astype(np.float64) + 0.0)  # -0 is 0
            hashes = mix(hashes ^ values.view(np.uint64))
        return hashes[uniforms(hashes) < self.share]


def _is_single(kind: pa.DataType) -> bool:
    kind = plain_type(kind)
    return bool(getattr(kind, "value_type", kind) == pa.float32())
