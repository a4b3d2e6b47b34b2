"""The Python interface. Options are those of the DAG and the command line."""

from __future__ import annotations

import logging
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import pyarrow as pa
from fsspec.implementations.memory import MemoryFileSystem

from pcaqs_airflow.config import Settings, parsers
from pcaqs_airflow.config.uses import (
    COMPARE_OPTIONS,
    READER_OPTIONS,
    REFERENCE_OPTIONS,
    SAMPLE_OPTIONS,
    parse_for,
)
from pcaqs_airflow.engines import Engine, Progress, ThreadEngine
from pcaqs_airflow.errors import SettingsError
from pcaqs_airflow.io.columns import unused_name
from pcaqs_airflow.io.frames import rows_of, to_arrow
from pcaqs_airflow.io.table import MemoryTable, Table
from pcaqs_airflow.provider.connections import AirflowConnections
from pcaqs_airflow.sampling.draw import draw_surveyed
from pcaqs_airflow.sampling.profile import profile_table
from pcaqs_airflow.sampling.roles import check_usable, log_roles
from pcaqs_airflow.storage import Location, locate
from pcaqs_airflow.storage.artifacts import ArtifactStore

if TYPE_CHECKING:
    from pcaqs_airflow.gate.report.model import Report

Frame = TypeVar("Frame")

log = logging.getLogger(__name__)


def sample(table: Frame, rate: float | None = None, **options: Any) -> Frame:
    """Downsample a table in memory, with no gate.

    Args:
        table: A pandas DataFrame, an Arrow table or a NumPy array.
        rate: The share of rows to keep. Or give `rows`.

    Returns:
        The same type, with rows in their first order. A pandas index is kept.
    """
    settings = parse_for("sample()", SAMPLE_OPTIONS, {"rate": rate, **options})
    settings.require_size()
    data, engine = to_arrow(table, settings), ThreadEngine(settings.workers)
    profile = profile_table(MemoryTable(data), settings, engine)
    check_usable(profile.encoding, settings)
    log_roles(profile.encoding)

    position = unused_name([*data.schema.names, settings.weight_column])
    numbered = MemoryTable(data, position)
    memory = MemoryFileSystem(global_store=False, skip_instance_cache=True)
    drawn = draw_surveyed(
        numbered, profile, settings, engine, ArtifactStore(Location(memory, "/scratch"))
    )
    kept = pa.concat_tables(part.drop_columns(data.schema.names) for part in drawn.parts)
    for note in drawn.design.notes:
        log.warning(note)
    rows = np.asarray(kept[position])
    return rows_of(table, data.schema.names, rows, kept.drop_columns([position]))


def compare(
    source: Any, sample: Any, *, progress: Progress | None = None, **options: Any
) -> Report:
    """Judge a sample from any tool by its values alone. Each may be a table or a location."""
    from pcaqs_airflow.pipeline.compare import compare_tables

    settings = parse_for("compare()", COMPARE_OPTIONS, options)
    engine = ThreadEngine(settings.workers, progress)
    with _opened(source, settings, engine) as whole, _opened(sample, Settings(), engine) as part:
        return compare_tables(whole, part, settings, engine, AirflowConnections())


def write_reference(source: Any, location: str | os.PathLike[str], **options: Any) -> None:
    """Summarise a source in a file, which the expectations take as `reference_uri`."""
    from pcaqs_airflow.pipeline import compare

    settings = parse_for("write_reference()", REFERENCE_OPTIONS, options)
    engine = ThreadEngine(settings.workers)
    target = locate(parsers.location(location), AirflowConnections())
    with _opened(source, settings, engine) as table:
        compare.write_reference(table, target, settings, engine)


def run(
    source: Any = None, destination: Any = None, *, progress: Progress | None = None, **options: Any
) -> Mapping[str, Any]:
    """Run all six stages in this process, as `pcaqs run` does, and return what was published.

    Raises:
        GateRefusedError: The sample did not pass, and the destination is untouched.
    """
    from pcaqs_airflow.pipeline import Job, run_job

    settings = Settings.parse({"source": source, "destination": destination, **options})
    return run_job(Job.standalone(settings, AirflowConnections(), progress))


@contextmanager
def _opened(table: Any, settings: Settings, engine: Engine) -> Iterator[Table]:
    if not (isinstance(table, str | os.PathLike) or hasattr(table, "conn_id")):
        for name in READER_OPTIONS & settings.public().keys():
            raise SettingsError(f"{name} does not apply to a table in memory. Leave it out.")
        yield MemoryTable(to_arrow(table, settings))
        return
    from pcaqs_airflow.io.registry import open_source

    connections = AirflowConnections()
    source = open_source(replace(settings, source=parsers.location(table)), connections)
    with tempfile.TemporaryDirectory(prefix="pcaqs-") as folder:
        yield source.snapshot(locate(folder, connections), engine)
