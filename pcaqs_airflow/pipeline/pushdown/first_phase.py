"""What the later stages must know when the table that they read is only a database's candidates."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from pcaqs_airflow.config import SamplingConfig, Settings
from pcaqs_airflow.core.allocation import Counts
from pcaqs_airflow.core.design import Design
from pcaqs_airflow.core.randomness import Hashes
from pcaqs_airflow.errors import ArtifactError
from pcaqs_airflow.gate.reference import Reference
from pcaqs_airflow.sampling.classes import Classes, allocate
from pcaqs_airflow.sampling.profile import TableProfile

_DECIDING_OPTIONS = ("rate", "rows", "class_rates", "min_per_class", "weights", "importance")


@dataclass(frozen=True)
class FirstPhase:
    """How the candidates relate to the whole table. Either `classes` or `share` is set.

    Attributes:
        reference: The gate's summary of the whole table.
        fetched: The rows that left the database in this run.
        options: The options for which the candidates were drawn, as text.
        classes: The whole table's, from which the quotas are then set.
        pilot_classes: The class of each row of the reference's pilot.
        share: The share of the rows or entities that are candidates. The later stages then take
            the candidates for the table, and sample it at a rate that is higher to match.
        hash_rate: The share of the keys that are candidates, if a hash chose them.
        entities, largest_entities: Of the whole table, if entities are sampled.
    """

    reference: Reference
    fetched: int
    options: str
    classes: Classes | None = None
    pilot_classes: Hashes | None = None
    share: float | None = None
    hash_rate: float | None = None
    entities: int | None = None
    largest_entities: Counts | None = None

    def profile(self, of_candidates: TableProfile) -> TableProfile:
        """The profile with which the candidates are sampled."""
        if self.classes is None:
            return of_candidates
        return replace(of_candidates, rows=self.reference.rows, classes=self.classes)

    def config(self, asked: Settings) -> Settings:
        """The options with which the candidates are sampled."""
        if deciding_options(asked) != self.options:
            raise ArtifactError(
                "The database drew its candidates for another size or design of sample. "
                "Give all tasks the same options, and clear the fit_pca task and those after it."
            )
        return replace(asked, rate=asked.rate / self.share) if asked.rate and self.share else asked

    def design(self, drawn: Design, asked: SamplingConfig) -> Design:
        """The design of the sample as one of the whole table."""
        units, total = drawn.entities or drawn.rows, self.entities or self.reference.rows
        design = replace(drawn, rate=asked.rate or units / total)
        if self.entities:
            sizes = self.largest_entities
            return replace(design, source_entities=self.entities, largest_entities=sizes)
        if asked.weighted and self.classes and self.pilot_classes is not None:
            places = np.searchsorted(self.classes.hashes, self.pilot_classes)
            chances = allocate(self.classes, asked).probabilities[places]
            return replace(design, pilot_probabilities=chances)
        return design


def deciding_options(config: SamplingConfig) -> str:
    """The options that decide which candidates are needed."""
    return repr([config.keyed, config.weighted, *(getattr(config, n) for n in _DECIDING_OPTIONS)])
