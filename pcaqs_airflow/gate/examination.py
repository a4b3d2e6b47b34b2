"""Read a sample once, chunk by chunk, into everything that its metrics need."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pcaqs_airflow.core.design import Design
from pcaqs_airflow.core.features import Features
from pcaqs_airflow.core.fidelity.comparison import Chance, Comparison
from pcaqs_airflow.core.fidelity.units import Draw
from pcaqs_airflow.core.fidelity.view import View
from pcaqs_airflow.core.randomness import stream
from pcaqs_airflow.engines import Engine, single_threaded_blas
from pcaqs_airflow.gate.reference import Bins, Reference, Summary, summarise
from pcaqs_airflow.gate.schema import MistypedError, conform, schema_problems
from pcaqs_airflow.io.encoding import Encoding, is_number, number_arrays
from pcaqs_airflow.io.table import Chunk, Table, row_count


@dataclass(frozen=True)
class Examination:
    """One sample beside its source.

    Attributes:
        schema: The sample's, without its weights.
        comparison: None if the sample cannot be measured. Then `fault` says why.
        private: Columns that name rows or entities, whose values are never shown.
    """

    reference: Reference
    schema: pa.Schema
    rows: int
    weighted: bool
    comparison: Comparison | None = None
    fault: str | None = None
    notes: list[str] = field(default_factory=list)
    private: frozenset[str] = frozenset()


def examine(
    reference: Reference,
    sample: Table,
    engine: Engine,
    weight_column: str | None = None,
    design: Design | None = None,
) -> Examination:
    """`weight_column` counts if the sample has it and the source does not.

    Without a `design`, the sample's size and weights say how it was drawn.
    """
    source, schema, rows = reference.schema, sample.schema, row_count(sample)
    if weight_column in source.names or schema.names.count(weight_column) != 1:
        weight_column = None
    if weight_column:
        schema = schema.remove(schema.get_field_index(weight_column))
    examination = Examination(reference, schema, rows, weight_column is not None)
    if design and design.weight_column and not weight_column:
        return replace(examination, fault=f"The sample lacks its {design.weight_column!r} column.")
    if problems := schema_problems(source, schema, exact=False):
        return replace(examination, fault=problems[0])
    if not rows:
        return replace(examination, fault="The sample has no rows.")

    keep = min(max(len(reference.pilot.features), 2048) / rows, 1)
    reader = _Reader(source, reference.encoding, reference.bins, weight_column, keep)
    try:
        view = _read(reader, sample, engine)
    except _UnreadableError as error:
        return replace(examination, fault=str(error))
    with single_threaded_blas():
        comparison, notes = compare_views(reference, view, design)
    if further := [name for name in schema.names if name not in source.names]:
        notes.append(f"Columns that the source lacks were not judged: {', '.join(further[:10])}.")
    return replace(examination, comparison=comparison, notes=notes)


def compare_views(
    reference: Reference, sample: View, design: Design | None = None
) -> tuple[Comparison, list[str]]:
    """Set a sample beside its source, allowing for how it was drawn. Also return any notes."""
    pilot, total, notes = reference.pilot, reference.rows, []
    source = View(reference.bins, reference.summary, pilot.features, pilot.weights)
    rate = min(sample.summary.rows / total, 1.0)
    if design and design.pilot_probabilities is not None:
        probabilities, pilot_rate = design.pilot_probabilities, len(pilot.features) / total
        if len(absent := np.flatnonzero(probabilities == 0)):
            sample = _completed(sample, pilot.features.take(absent), 1 / pilot_rate)
            probabilities = np.where(probabilities == 0, pilot_rate, probabilities)
            notes.append(
                f"Classes with no sampled row hold about {len(absent) / len(probabilities):.2%} "
                "of the source. The metrics do not count their absence against the sample."
            )
        draw = Draw.of_rows(pilot.features, total, probabilities)
    elif sample.weights is not None and sample.weights.any():
        # The weights are all that is known of the design, so the sample stands in for the pilot.
        rows = np.flatnonzero(sample.weights)
        weights = sample.weights[rows] * (total / sample.summary.weight)
        draw = Draw.of_rows(sample.features.take(rows), total, 1 / weights, weights)
    elif pilot.entities is not None:
        if design and design.entities and design.source_entities:
            rate = design.entities / design.source_entities
        draw = Draw.of_entities(pilot, total, rate, design.largest_entities if design else None)
    else:
        draw = Draw.of_rows(pilot.features, total, rate)
    return Comparison(Chance(source, draw), sample), notes


def _completed(sample: View, absent: Features, weight: float) -> View:
    """Let the pilot's rows stand in for the classes that the design leaves out."""
    weights = np.full(len(absent), weight)
    held = sample.weights_at(slice(None))
    return View(
        sample.bins,
        sample.summary + summarise(absent, sample.bins, weights),
        Features.concatenate([sample.features, absent]),
        np.r_[held * (sample.summary.weight / held.sum()), weights],
    )


class _UnreadableError(Exception):
    """The sample's values cannot be measured. The message holds none of them."""


@dataclass(frozen=True)
class _Reader:
    source: pa.Schema
    encoding: Encoding
    bins: Bins
    weight_column: str | None
    keep: float


def _read(reader: _Reader, sample: Table, engine: Engine) -> View:
    names = [*reader.source.names, *([reader.weight_column] if reader.weight_column else [])]
    summary, drawn, weights = None, [], []
    for result in engine.map(partial(_read_chunk, reader), sample.shards(names), "Validating"):
        if isinstance(result, str):
            raise _UnreadableError(result)
        summary = result[0] if summary is None else summary + result[0]
        drawn.append(result[1])
        weights.append(result[2])
    if summary is None or not 0 < summary.weight < np.inf:
        raise _UnreadableError(f"The weights in {reader.weight_column!r} have no positive sum.")
    kept_weights = np.concatenate(weights) if reader.weight_column else None
    return View(reader.bins, summary, Features.concatenate(drawn), kept_weights)


def _read_chunk(
    reader: _Reader, chunk: Chunk
) -> tuple[Summary, Features, NDArray[np.float64]] | str:
    """A fault comes back as text, since an engine may wrap an exception in its own."""
    data, name, weights = chunk.data, reader.weight_column, None
    if name:
        if not is_number(data.schema.field(name).type):
            return f"The weights in {name!r} are not numbers."
        weights = next(number_arrays(data, [(name, None)])).astype(np.float64)
        if not (np.isfinite(weights) & (weights >= 0)).all():
            return f"Some weights in {name!r} are null, negative or infinite."
    try:
        features = reader.encoding.encode(conform(data, reader.source))
    except MistypedError as error:
        return str(error)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError):
        return "Some of the sample's values cannot be read as the source's types."
    kept = np.flatnonzero(stream(0, "gate", chunk.index).random(len(data)) < reader.keep)
    summary = summarise(features, reader.bins, weights)
    return summary, features.take(kept), np.empty(0) if weights is None else weights[kept]
