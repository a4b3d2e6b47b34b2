"""The gate outside a pipeline run, for a sample that any tool drew."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from operator import add

from pcaqs_airflow.artifacts import codec
from pcaqs_airflow.engines import Engine, single_threaded_blas
from pcaqs_airflow.gate.reference import Reference, Summary, fit_probes, summarise
from pcaqs_airflow.gate.report import Report
from pcaqs_airflow.sampling.entities import PilotPart, entity_pilot, pilot_part
from pcaqs_airflow.sampling.survey import Survey, survey_table
from pcaqs_airflow.settings import Settings
from pcaqs_airflow.storage import Connections, Location
from pcaqs_airflow.tables.table import Chunk, Table


def compare_tables(
    source: Table, sample: Table, settings: Settings, engine: Engine, connections: Connections
) -> Report:
    """Judge `sample` by its values alone. A refusal is a report too, and not an exception."""
    # Imported here, since writing a reference needs no Great Expectations.
    from pcaqs_airflow.gate.portraits import variance_explained
    from pcaqs_airflow.gate.verdict import Gate

    gate = Gate(settings, engine, connections)
    survey = survey_table(source, settings, engine)
    reference = build_reference(source, survey, settings, engine)
    report = gate.judge(reference, sample, source=source).report
    pin = getattr(source, "pin", None)
    return replace(
        report,
        variance_explained=variance_explained(survey.components),
        source_version=pin.version if pin else None,
    )


def write_reference(source: Table, location: Location, settings: Settings, engine: Engine) -> None:
    """Write the file that the expectations take as `reference_uri`."""
    survey = survey_table(source, settings, engine)
    location.write_bytes(codec.to_npz(build_reference(source, survey, settings, engine)))


def build_reference(source: Table, survey: Survey, settings: Settings, engine: Engine) -> Reference:
    encoding, pilot, chunks = survey.encoding, survey.pilot, len(source.chunk_sizes)
    parts: list[PilotPart] = []

    def read(chunk: Chunk) -> tuple[Summary, list[PilotPart]]:
        features = encoding.encode(chunk.data)
        own = [pilot_part(survey, settings, chunks, chunk, features)] if settings.group_by else []
        return summarise(features, probes), own

    def summaries() -> Iterator[Summary]:
        for summary, own in engine.map(read, source.shards(encoding.names), "Summarising"):
            parts.extend(own)
            yield summary

    with single_threaded_blas():
        probes = fit_probes(encoding, pilot, settings.seed)
        has_every_row = len(pilot.features) == survey.rows and not settings.group_by
        summary = summarise(pilot.features, probes) if has_every_row else reduce(add, summaries())
    schema = source.schema.serialize().to_pybytes()
    pilot = entity_pilot(parts) if parts else pilot
    return Reference(schema, survey.rows, encoding, pilot, probes, summary)
