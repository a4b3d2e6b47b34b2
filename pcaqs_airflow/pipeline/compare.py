"""The gate outside a pipeline run, for a sample that any tool drew."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from operator import add

from pcaqs_airflow.config import Settings
from pcaqs_airflow.engines import Engine, single_threaded_blas
from pcaqs_airflow.gate.reference import Reference, Summary, fit_bins, summarise
from pcaqs_airflow.gate.report.model import Report
from pcaqs_airflow.io.table import Chunk, Table
from pcaqs_airflow.sampling.entities import PilotPart, entity_pilot, pilot_part
from pcaqs_airflow.sampling.profile import TableProfile, profile_table
from pcaqs_airflow.storage import Connections, Location, codec


def compare_tables(
    source: Table, sample: Table, settings: Settings, engine: Engine, connections: Connections
) -> Report:
    """Judge `sample` by its values alone. A refusal is a report too, and not an exception."""
    # Imported here, since writing a reference needs no Great Expectations.
    from pcaqs_airflow.gate.report.pictures import variance_explained
    from pcaqs_airflow.gate.verdict import Gate

    gate = Gate(settings, engine, connections)
    profile = profile_table(source, settings, engine)
    reference = build_reference(source, profile, settings, engine)
    report = gate.judge(reference, sample, source=source).report
    pin = getattr(source, "snapshot", None)
    return replace(
        report,
        variance_explained=variance_explained(profile.components),
        source_version=pin.version if pin else None,
    )


def write_reference(source: Table, location: Location, settings: Settings, engine: Engine) -> None:
    """Write the file that the expectations take as `reference_uri`."""
    profile = profile_table(source, settings, engine)
    location.write_bytes(codec.to_npz(build_reference(source, profile, settings, engine)))


def build_reference(
    source: Table, profile: TableProfile, settings: Settings, engine: Engine
) -> Reference:
    encoding, pilot, chunks = profile.encoding, profile.pilot, len(source.chunk_sizes)
    parts: list[PilotPart] = []

    def read(chunk: Chunk) -> tuple[Summary, list[PilotPart]]:
        features = encoding.encode(chunk.data)
        own = [pilot_part(profile, settings, chunks, chunk, features)] if settings.group_by else []
        return summarise(features, bins), own

    def summaries() -> Iterator[Summary]:
        for summary, own in engine.map(read, source.shards(encoding.names), "Summarising"):
            parts.extend(own)
            yield summary

    with single_threaded_blas():
        bins = fit_bins(encoding, pilot, settings.seed)
        has_every_row = len(pilot.features) == profile.rows and not settings.group_by
        summary = summarise(pilot.features, bins) if has_every_row else reduce(add, summaries())
    schema = source.schema.serialize().to_pybytes()
    pilot = entity_pilot(parts) if parts else pilot
    return Reference(schema, profile.rows, encoding, pilot, bins, summary)
