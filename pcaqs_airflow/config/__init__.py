"""A job's options, in groups. Only the standard library is imported, so DAGs parse quickly."""

from pcaqs_airflow.config.gate import GateConfig
from pcaqs_airflow.config.job import OPTIONS, Settings, check_names
from pcaqs_airflow.config.options import HIDDEN, STAGES, Option
from pcaqs_airflow.config.output import OutputConfig
from pcaqs_airflow.config.run import RunConfig
from pcaqs_airflow.config.sampling import SamplingConfig
from pcaqs_airflow.config.source import SourceConfig

__all__ = [
    "HIDDEN",
    "OPTIONS",
    "STAGES",
    "GateConfig",
    "Option",
    "OutputConfig",
    "RunConfig",
    "SamplingConfig",
    "Settings",
    "SourceConfig",
    "check_names",
]
