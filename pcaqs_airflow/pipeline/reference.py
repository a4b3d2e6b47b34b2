"""The gate's summary of a source, which is gathered during a full read."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from pcaqs_airflow.config import SamplingConfig
from pcaqs_airflow.core.design import Pilot
from pcaqs_airflow.core.features import Features
from pcaqs_airflow.engines import Engine, single_threaded_blas
from pcaqs_airflow.gate.reference import Bins, Reference, Summary, fit_bins, summarise
from pcaqs_airflow.io.table import Chunk, Table
from pcaqs_airflow.sampling.full_read import Observers, read_table
from pcaqs_airflow.sampling.pilot import PILOT, pilot_seen
from pcaqs_airflow.sampling.profile import TableProfile

_SUMMARY = "summary"


def bins_for(profile: TableProfile, config: SamplingConfig) -> Bins:
    """The gate's bins, fitted to the profile's pilot."""
    with single_threaded_blas():
        return fit_bins(profile.encoding, profile.pilot, config.seed)


def gate_observers(profile: TableProfile, bins: Bins, config: SamplingConfig) -> Observers:
    """What must see every chunk, so that the gate needs no read of its own."""
    return {_SUMMARY: partial(_summarise, bins), PILOT: profile.pilot_reader(config)}


def observed_reference(
    table: Table,
    profile: TableProfile,
    bins: Bins,
    config: SamplingConfig,
    observed: Mapping[str, Any],
) -> Reference:
    """The reference, from what the `gate_observers` saw."""
    return reference_of(
        table, profile, pilot_seen(observed).for_gate(config), bins, observed[_SUMMARY]
    )


def reference_of(
    table: Table, profile: TableProfile, pilot: Pilot, bins: Bins, summary: Summary
) -> Reference:
    """The reference of a source that has this pilot and this summary."""
    return Reference(
        table.schema.serialize().to_pybytes(), profile.rows, profile.encoding, pilot, bins, summary
    )


def build_reference(
    table: Table, profile: TableProfile, config: SamplingConfig, engine: Engine
) -> Reference:
    """Read a table only to summarise it."""
    bins = bins_for(profile, config)
    if len(profile.pilot.features) == profile.rows and not config.entity_columns:
        with single_threaded_blas():
            return reference_of(
                table, profile, profile.pilot, bins, summarise(profile.pilot.features, bins)
            )
    _, observed = read_table(table, profile.encoding, engine, gate_observers(profile, bins, config))
    return observed_reference(table, profile, bins, config, observed)


def _summarise(bins: Bins, chunk: Chunk, features: Features) -> Summary:
    return summarise(features, bins)
