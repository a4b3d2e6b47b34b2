"""Balanced selection: a sample that matches its table closely, with every row equally likely.

Rows are split into two parts that resemble each other, one part is drawn by lot, and so on until
the size is reached. docs/selection.md explains the method.
"""

from pcaqs_airflow.core.balance.balancer import Balancer, fit_balancer
from pcaqs_airflow.core.balance.ordering import Levels
from pcaqs_airflow.core.balance.rounds import balanced_levels, balanced_rows
from pcaqs_airflow.core.balance.target import Importance, Target, fit_importance

__all__ = [
    "Balancer",
    "Importance",
    "Levels",
    "Target",
    "balanced_levels",
    "balanced_rows",
    "fit_balancer",
    "fit_importance",
]
