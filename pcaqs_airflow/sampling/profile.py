"""The first read: moments, class counts and a uniform pilot, from which the PCA is fitted."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pcaqs_airflow.config import Settings
from pcaqs_airflow.config.sampling import MOST_COMPONENTS
from pcaqs_airflow.core.allocation import Counts
from pcaqs_airflow.core.codes import TEXT_END_BYTES
from pcaqs_airflow.core.design import Pilot
from pcaqs_airflow.core.features import LARGEST_NUMBER
from pcaqs_airflow.core.moments import Moments
from pcaqs_airflow.core.pca import Components, fit_components
from pcaqs_airflow.core.randomness import Hashes, mix, stream, uniforms
from pcaqs_airflow.engines import Engine, single_threaded_blas
from pcaqs_airflow.errors import SourceError
from pcaqs_airflow.io.columns import MOST_COLUMNS, check_columns
from pcaqs_airflow.io.encoding import (
    Encoding,
    is_text,
    number_arrays,
    number_places,
    text_bytes,
)
from pcaqs_airflow.io.hashing import check_hashable, hash_rows
from pcaqs_airflow.io.table import Chunk, Table, row_count, take_rows
from pcaqs_airflow.sampling.classes import Classes
from pcaqs_airflow.sampling.keys import glance_at_keys
from pcaqs_airflow.sampling.roles import profile_columns

_PILOT_ROWS = 65_536
_LEAST_PILOT_ROWS = 4_096
_PILOT_VALUES = 2**23
_PILOT_ROWS_PER_ENTITY = 16


@dataclass(frozen=True)
class TableProfile:
    """What the first read learned.

    Attributes:
        encoding: Covers every column; `components` covers `encoding.guides().numbers`.
        pilot_rate: The chance that each row had of entering the pilot.
        pilot_entity_rate: With `group_by`, a share of the entities that is enough for a pilot.
    """

    rows: int
    encoding: Encoding
    pilot: Pilot
    components: Components
    pilot_rate: float
    classes: Classes | None = None
    pilot_classes: Counts | None = None
    pilot_entity_rate: float = 1.0

    def pilot_scores(self, count: int) -> NDArray[np.float64]:
        return self.components.scores(self.encoding.guides_of(self.pilot.features).numbers, count)


def profile_table(table: Table, settings: Settings, engine: Engine) -> TableProfile:
    rows, places = row_count(table), number_places(table.schema)
    _check(table.schema, rows, len(places), settings)
    width = max(len(places), len(table.schema))
    pilot_rows = min(max(_PILOT_VALUES // width, _LEAST_PILOT_ROWS), _PILOT_ROWS)
    reader = _Reader(settings, places, min(pilot_rows / rows, 1), pilot_rows)
    found = reduce(add, engine.map(partial(_survey_chunk, reader), table.shards(), "Fitting"))

    sampled = pa.concat_tables(found.pilot).combine_chunks()
    encoding = profile_columns(table.schema, sampled, found.moments, found.nulls, settings)
    features = encoding.encode(sampled)
    profile = TableProfile(
        rows,
        encoding,
        Pilot(features),
        _fit(found.moments, encoding, encoding.guides_of(features).numbers),
        reader.pilot_rate,
    )
    if found.classes:
        index = np.searchsorted(found.classes.hashes, np.concatenate(found.pilot_class_hashes))
        profile = replace(profile, classes=found.classes, pilot_classes=index)
    if len(found.first_entities) == reader.pilot_entities:
        rate = max(float(uniforms(found.first_entities)[-1]), reader.pilot_rate)
        profile = replace(profile, pilot_entity_rate=rate)
    return profile


def pilot_hashes(data: pa.Table, names: tuple[str, ...], seed: int) -> Hashes:
    """Hashes for entering a pilot, independent of those for entering the sample."""
    return mix(hash_rows(data, names, seed))


def _check(schema: pa.Schema, rows: int, numbers: int, settings: Settings) -> None:
    if not rows:
        cause = "No row of the source matches where" if settings.where else "The source has no rows"
        raise SourceError(f"{cause}, so there is nothing to sample. Check that it was loaded.")
    if numbers > MOST_COLUMNS:
        raise SourceError(
            f"With its fixed-size lists the source has {numbers:,} number columns, and the limit "
            f"is {MOST_COLUMNS:,}. Choose fewer with columns or exclude."
        )
    for option, names in settings.needed_columns().items():
        check_columns(option, names, schema.names)
    check_hashable("stratify_by", settings.stratify_by, schema)
    check_hashable("group_by", settings.group_by, schema)
    check_hashable("key", settings.key if settings.keyed else (), schema)


def _fit(moments: Moments, encoding: Encoding, pilot: NDArray[np.float32]) -> Components:
    guiding = np.array([not column.unused for column in encoding.numbers], bool)
    guides = encoding.guides().numbers
    centres = np.array([column.centre for column in guides])
    scales = np.array([column.scale for column in guides])
    sds = moments.sds[guiding]
    with np.errstate(over="ignore"):
        means = (moments.means[guiding] / 2 - centres / 2) / scales * 2
    factors = np.divide(scales, sds, out=np.zeros_like(sds), where=sds > 0)
    correlations = moments.correlations()
    with single_threaded_blas():
        return fit_components(
            None if correlations is None else correlations[np.ix_(guiding, guiding)],
            pilot,
            means.clip(-LARGEST_NUMBER, LARGEST_NUMBER),
            factors,
            MOST_COMPONENTS,
        )


@dataclass(frozen=True)
class _Reader:
    settings: Settings
    places: list[tuple[str, int | None]]
    pilot_rate: float
    pilot_rows: int

    @property
    def pilot_entities(self) -> int:
        return self.pilot_rows // _PILOT_ROWS_PER_ENTITY


@dataclass
class _Findings:
    """What some chunks showed. `first_entities` has the smallest hashes of entities."""

    moments: Moments
    nulls: dict[str, int]
    pilot: list[pa.Table]
    classes: Classes | None
    pilot_class_hashes: list[Hashes]
    first_entities: Hashes
    pilot_entities: int

    def __add__(self, other: _Findings) -> _Findings:
        self.moments += other.moments
        self.nulls = {name: count + other.nulls[name] for name, count in self.nulls.items()}
        self.pilot += other.pilot
        if len(self.pilot) > 256:  # Tiny tables cost more than the rows in them.
            self.pilot = [pa.concat_tables(self.pilot).combine_chunks()]
        if self.classes and other.classes:
            self.classes += other.classes
        self.pilot_class_hashes += other.pilot_class_hashes
        entities = np.union1d(self.first_entities, other.first_entities)
        self.first_entities = entities[: self.pilot_entities]
        return self


def _survey_chunk(reader: _Reader, chunk: Chunk) -> _Findings:
    data, settings = chunk.data, reader.settings
    if settings.keyed:  # So that the cutpoints do not depend on the order of the rows.
        hashes = pilot_hashes(data, settings.key, settings.seed)
        glance_at_keys(chunk, hashes, settings)
        draws = uniforms(hashes)
    else:
        draws = stream(settings.seed, "pilot", chunk.index).random(len(data))
    sampled = take_rows(data, np.flatnonzero(draws < reader.pilot_rate))
    numbers = {name for name, _ in reader.places}
    stratify_by = settings.stratify_by
    entities = np.empty(0, np.uint64)
    if settings.group_by:
        entities = np.sort(pilot_hashes(data, settings.group_by, settings.seed))
        entities = entities[np.r_[True, entities[1:] != entities[:-1]]]
    return _Findings(
        Moments.of(number_arrays(data, reader.places), len(data)),
        {name: data[name].null_count for name in data.schema.names if name not in numbers},
        [_lightened(sampled, numbers)],
        Classes.count(data, stratify_by) if stratify_by else None,
        [hash_rows(sampled, stratify_by, 0)] if stratify_by else [],
        entities[: reader.pilot_entities],
        reader.pilot_entities,
    )


def _lightened(data: pa.Table, numbers: set[str]) -> pa.Table:
    """Drop what no encoding looks at: the ends of long text, and nested values."""

    def lighten(name: str) -> pa.ChunkedArray:
        column = data[name]
        if name in numbers:
            return column
        if is_text(column.type):
            text = text_bytes(column)
            ends = (
                pc.binary_slice(text, 0, TEXT_END_BYTES),
                pc.binary_slice(text, -TEXT_END_BYTES, 2**62),
            )
            joined = pc.binary_join_element_wise(*ends, pa.scalar(b"", text.type))
            return pc.if_else(pc.greater(pc.binary_length(text), 2 * TEXT_END_BYTES), joined, text)
        return pc.if_else(column.is_valid(), True, pa.scalar(None, pa.bool_()))

    return pa.table({name: lighten(name) for name in data.schema.names})
