"""The limit on rows that go through Spark's driver. It needs no PySpark."""

from __future__ import annotations

from pcaqs_airflow.config import RunConfig
from pcaqs_airflow.errors import SettingsError

MOST_DRIVER_VALUES = 500_000_000


def check_driver_can_take(
    config: RunConfig, rows: float, columns: int, purpose: str, remedy: str
) -> None:
    """Refuse, before any work is done, what would not fit in the driver's memory."""
    if config.engine == "spark" and rows * columns > MOST_DRIVER_VALUES:
        raise SettingsError(
            f"{purpose} would bring {rows:,.0f} rows of {columns:,} columns to Spark's driver, "
            f"and the limit is {MOST_DRIVER_VALUES:,} values. {remedy}"
        )
