"""Read a sample once, chunk by chunk, into everything that its metrics need."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pcaqs_airflow.core.design import Design
from pcaqs_airflow.core.features import Features
from pcaqs_airflow.core.fidelity.comparison import Comparison, NullDistribution
from pcaqs_airflow.core.fidelity.units import Units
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
        weight_column: The sample's weights, if it has any.
        summary, drawn: The sample's own summary and some of its rows, with no stand-in for the rows
            that could not be drawn.
        factor: What turns the sample's counts and sums, weighted if it has weights, into the
            source's. It is 1 for weights that are meant to count source rows.
        private: Columns that name rows or entities, whose values are never shown.
    """

    reference: Reference
    schema: pa.Schema
    rows: int
    weight_column: str | None
    comparison: Comparison | None = None
    summary: Summary | None = None
    drawn: Features | None = None
    factor: float = 1.0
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
    examination = Examination(reference, schema, rows, weight_column)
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
    # Weights that average 1 or less cannot count source rows, so another tool meant them as ratios.
    counts_rows = weight_column and (design or view.summary.weight > rows * (1 + 1e-6))
    factor = 1.0 if counts_rows else reference.rows / view.summary.weight
    return replace(
        examination,
        comparison=comparison,
        summary=view.summary,
        drawn=view.features,
        factor=factor,
        notes=notes,
    )


def compare_views(
    reference: Reference, sample: View, design: Design | None = None
) -> tuple[Comparison, list[str]]:
    """Set a sample beside its source, allowing for how it was drawn. Also return any notes."""
    pilot, total, notes = reference.pilot, reference.rows, []
    largest = design.largest_entities if design else None
    source = View(reference.bins, reference.summary, pilot.features, pilot.weights, pilot.entities)
    if largest is not None:
        source = replace(source, largest_entity=int(largest.max(initial=1)))
    rate = min(sample.summary.rows / total, 1.0)
    if design and design.pilot_probabilities is not None:
        probabilities, weights = design.pilot_probabilities, source.weights_at(slice(None))
        pilot_rate = weights.sum() / total
        if len(absent := np.flatnonzero(probabilities == 0)):
            sample = _completed(sample, pilot.features.take(absent), weights[absent] / pilot_rate)
            probabilities = np.where(probabilities == 0, pilot_rate, probabilities)
            share = weights[absent].sum() / weights.sum()
            notes.append(
                f"Rows that could not be drawn are about {share:.2%} "
                "of the source. The metrics do not count their absence against the sample."
            )
        if pilot.entities is None:
            units = Units.of_rows(pilot.features, total, probabilities)
        else:
            units = Units.of_entities(pilot, total, probabilities, largest)
    elif sample.weights is not None and sample.weights.any() and pilot.entities is None:
        # The weights are all that is known of the design, so the sample stands in for the pilot.
        rows = np.flatnonzero(sample.weights)
        weights = sample.weights[rows] * (total / sample.summary.weight)
        units = Units.of_rows(sample.features.take(rows), total, 1 / weights, weights)
    elif pilot.entities is not None:
        if design and design.entities and design.source_entities:
            rate = design.entities / design.source_entities
        elif sample.weights is not None and sample.weights.any():
            # The sample does not say which entity had which chance, so allow the lowest.
            rate = sample.summary.weight / total / sample.weights.max()
        units = Units.of_entities(pilot, total, rate, largest)
    else:
        units = Units.of_rows(pilot.features, total, rate)
    return Comparison(NullDistribution(source, units, reference.replicates), sample), notes


def _completed(sample: View, absent: Features, weights: NDArray[np.float64]) -> View:
    """Let the pilot's rows stand in for the classes that the design leaves out."""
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
