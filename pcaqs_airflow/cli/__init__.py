"""The `pcaqs` command. Heavy libraries load inside commands, so that --help is instant."""

from pcaqs_airflow.cli.commands import main

__all__ = ["main"]
