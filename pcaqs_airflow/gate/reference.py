"""What the gate knows of a source: enough to judge any sample without reading it again."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from pcaqs_airflow.core.design import Pilot
from pcaqs_airflow.core.features import FIRST_CATEGORY_CODE
from pcaqs_airflow.core.fidelity.bins import Bins
from pcaqs_airflow.core.fidelity.fitting import choose_bins
from pcaqs_airflow.core.fidelity.summary import Summary, summarise
from pcaqs_airflow.io.encoding import Encoding

__all__ = ["Bins", "Reference", "Summary", "fit_bins", "summarise"]


@dataclass(frozen=True)
class Reference:
    """A source's summary. It includes the pilot's rows, so guard it as you would the source."""

    serialized_schema: bytes
    rows: int
    encoding: Encoding
    pilot: Pilot
    bins: Bins
    summary: Summary

    @property
    def schema(self) -> pa.Schema:
        return pa.ipc.read_schema(pa.py_buffer(self.serialized_schema))


def fit_bins(encoding: Encoding, pilot: Pilot, seed: int) -> Bins:
    """Choose the gate's own bins and projections, which are independent of the sampler's."""
    identifiers = np.array([column.identifier for column in encoding.numbers], bool)
    labels = max(
        (len(c.vocabulary) + getattr(c, "buckets", 0) for c in encoding.categories), default=0
    )
    return choose_bins(pilot.features, identifiers, FIRST_CATEGORY_CODE + labels, seed)
