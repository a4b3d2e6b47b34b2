"""The former place of `gate.suite_file`."""

from pcaqs_airflow.gate.suite_file import suite_entries

__all__ = ["suite_entries"]
