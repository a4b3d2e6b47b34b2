"""What Airflow learns about this provider. Every Airflow process calls it, so it stays light."""

from __future__ import annotations

from typing import Any


def get_provider_info() -> dict[str, Any]:
    workdir = {
        "description": "The folder or URI that holds runs, for tasks that name no workdir. "
        "Every worker, and the API server, must be able to reach it.",
        "version_added": "0.1.0",
        "type": "string",
        "example": "s3://aws_default@lake/_pcaqs",
        "default": None,
    }
    return {
        "package-name": "pcaqs-airflow",
        "name": "PCA-QS",
        "description": "Downsample a large table, and prove the sample before publishing it.",
        "operators": [
            {"integration-name": "PCA-QS", "python-modules": ["pcaqs_airflow.operators"]}
        ],
        "extra-links": ["pcaqs_airflow.provider.report_link.ReportLink"],
        "config": {"pcaqs": {"description": "Downsampling.", "options": {"workdir": workdir}}},
    }
