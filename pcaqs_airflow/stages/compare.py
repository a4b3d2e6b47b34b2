"""The gate outside a pipeline run, for a sample that any tool drew."""

from __future__ import annotations

from dataclasses import replace
from functools import partial, reduce
from operator import add

from pcaqs_airflow.artifacts import codec
from pcaqs_airflow.engines import Engine, single_threaded_blas
from pcaqs_airflow.gate.reference import Probes, Reference, Summary, fit_probes, summarise
from pcaqs_airflow.gate.report import Report
from pcaqs_airflow.sampling.survey import Survey, survey_table
from pcaqs_airflow.settings import Settings
from pcaqs_airflow.storage import Connections, Location
from pcaqs_airflow.tables.encoding import Encoding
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
    report = gate.judge(build_reference(source, survey, settings, engine), sample).report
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
    encoding, pilot = survey.encoding, survey.pilot
    with single_threaded_blas():
        probes = fit_probes(encoding, pilot, settings.seed)
        if len(pilot.features) == survey.rows:
            summary = summarise(pilot.features, probes)
        else:
            read = partial(_summarise_chunk, encoding, probes)
            summary = reduce(add, engine.map(read, source.shards(encoding.names), "Summarising"))
    schema = source.schema.serialize().to_pybytes()
    return Reference(schema, survey.rows, encoding, pilot, probes, summary)


def _summarise_chunk(encoding: Encoding, probes: Probes, chunk: Chunk) -> Summary:
    return summarise(encoding.encode(chunk.data), probes)
