"""A job's options. Only the standard library is imported, so DAGs parse quickly."""

from pcaqs_airflow.settings.options import HIDDEN, OPTIONS, STAGES, Option, Settings, check_names

__all__ = ["HIDDEN", "OPTIONS", "STAGES", "Option", "Settings", "check_names"]
