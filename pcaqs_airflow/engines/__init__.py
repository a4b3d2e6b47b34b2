"""Engines supply one thing: an ordered map over shards."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

from pcaqs_airflow.config import RunConfig
from pcaqs_airflow.engines.base import Engine, Progress, Shard, paired
from pcaqs_airflow.engines.threads import ThreadEngine, single_threaded_blas
from pcaqs_airflow.errors import MissingExtraError
from pcaqs_airflow.storage import Connections

__all__ = [
    "Engine",
    "Progress",
    "Shard",
    "ThreadEngine",
    "in_use",
    "open_engine",
    "paired",
    "single_threaded_blas",
]


def open_engine(config: RunConfig, connections: Connections, progress: Progress | None) -> Engine:
    """The engine that `config` names. Nothing is started until it is `in_use` and has work."""
    if config.engine == "threads":
        return ThreadEngine(config.workers, progress)
    try:
        from pcaqs_airflow.engines.spark import SparkEngine
    except ModuleNotFoundError:
        raise MissingExtraError("engine='spark'", "spark") from None
    return SparkEngine(config.spark, connections, config.workers, progress)


def in_use(engine: Engine) -> AbstractContextManager[object]:
    """When the outermost such block ends, the engine stops whatever it has started."""
    return engine if isinstance(engine, AbstractContextManager) else nullcontext()
