"""What the gate knows of a source: enough to judge any sample without reading it again."""

from __future__ import annotations

import io
import json
import zipfile
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import pyarrow as pa

from pcaqs_airflow.core.design import Pilot
from pcaqs_airflow.core.fidelity.bins import Bins
from pcaqs_airflow.core.fidelity.fitting import ColumnRoles, choose_bins
from pcaqs_airflow.core.fidelity.summary import Summary, resolves, summarise
from pcaqs_airflow.errors import ArtifactError
from pcaqs_airflow.io.encoding import Encoding
from pcaqs_airflow.storage import Location, codec

__all__ = ["Bins", "Reference", "Summary", "fit_bins", "load", "resolves", "summarise"]

T = TypeVar("T")


@dataclass(frozen=True)
class Reference:
    """A source's summary. It includes the pilot's rows, so guard it as you would the source.

    Attributes:
        candidates: If a database drew a first phase, its rows. Parts of `summary` are then
            estimates from those rows.
        replicates: With `candidates`, summaries that differ from `summary` as the true one may.
    """

    serialized_schema: bytes
    rows: int
    encoding: Encoding
    pilot: Pilot
    bins: Bins
    summary: Summary
    candidates: int | None = None
    replicates: list[Summary] = field(default_factory=list)

    @property
    def schema(self) -> pa.Schema:
        """The source's columns and types."""
        return pa.ipc.read_schema(pa.py_buffer(self.serialized_schema))


def fit_bins(encoding: Encoding, pilot: Pilot, seed: int) -> Bins:
    """Choose the gate's own bins and projections, which are independent of the sampler's."""
    numbers = encoding.numbers
    categories = list(enumerate(encoding.categories, len(numbers)))
    places = {column.name: place for place, column in enumerate(numbers)}
    dates = {column.name for _, column in categories if column.part}
    families = [places[column.name] if column.part else place for place, column in categories]
    roles = ColumnRoles(
        identifiers=np.array([column.identifier for column in numbers], bool),
        times=np.array([column.name in dates for column in numbers], bool),
        families=np.array([*range(len(numbers)), *families], np.int64),
        labelled=[place for place, column in categories if column.vocabulary],
        most_codes=max((column.code_count for _, column in categories), default=0),
    )
    return choose_bins(pilot.features, roles, seed)


def load(location: Location, kind: type[T]) -> T:
    """Read a file that has no manifest. The ZIP format's own checksums show any damage."""
    what = kind.__name__.lower()
    try:
        with np.load(io.BytesIO(location.read_bytes()), allow_pickle=False) as arrays:
            tree = json.loads(arrays["json"].tobytes())
            if "probes" in tree:  # Release 0.2.0 had this name for a reference's bins.
                tree["bins"] = tree.pop("probes")
            return codec.from_tree(kind, tree, arrays)
    except FileNotFoundError:
        raise ArtifactError(f"There is no {what} at {location}. Check the path.") from None
    except (zipfile.BadZipFile, EOFError, ValueError, KeyError, TypeError):
        raise ArtifactError(f"{location} is not a readable {what}. Write it again.") from None
