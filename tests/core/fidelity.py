"""Bins for bare arrays, which have no schema to give their columns' roles."""

import numpy as np

from pcaqs_airflow.core.fidelity.fitting import ColumnRoles, choose_bins


def bins_of(features):
    numbers, columns = len(features.numbers), len(features.numbers) + len(features.codes)
    neither, codes = np.zeros(numbers, bool), int(features.codes.max(initial=0)) + 1
    roles = ColumnRoles(neither, neither, np.arange(columns), list(range(numbers, columns)), codes)
    return choose_bins(features, roles, seed=0)
