"""Engines supply one thing: an ordered map over shards."""

from __future__ import annotations

from pcaqs_airflow.engines.base import Engine, Progress, Shard
from pcaqs_airflow.engines.threads import ThreadEngine, single_threaded_blas
from pcaqs_airflow.settings import Settings

__all__ = ["Engine", "Progress", "Shard", "ThreadEngine", "open_engine", "single_threaded_blas"]


def open_engine(settings: Settings, progress: Progress | None = None) -> Engine:
    return ThreadEngine(settings.workers, progress)
