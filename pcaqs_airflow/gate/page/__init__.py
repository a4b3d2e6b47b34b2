"""The report as one HTML page."""

from __future__ import annotations

from html import escape

from pcaqs_airflow.gate.report import Report


def render_page(report: Report) -> str:
    return f'<!doctype html><meta charset="utf-8"><pre>{escape(str(report))}</pre>'
