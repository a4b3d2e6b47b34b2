"""Every metric of one sample, by name."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property

from pcaqs_airflow.core.fidelity import columns, distances
from pcaqs_airflow.core.fidelity.columns import ROUNDING, Histograms, Scores
from pcaqs_airflow.core.fidelity.draw import Draw
from pcaqs_airflow.core.fidelity.geometry import MEASURES
from pcaqs_airflow.core.fidelity.noise import cell_noise
from pcaqs_airflow.core.fidelity.view import View


@dataclass(frozen=True)
class Comparison:
    source: View
    sample: View
    draw: Draw
    _known: dict[tuple[str, float | None], Scores] = field(default_factory=dict, repr=False)

    def scores(self, metric: str, limit: float | None = None, gamma: float | None = None) -> Scores:
        """Against `limit`, or else the calibrated limits. `gamma` is the MMD kernel's."""
        if metric in ("share", "dependence") and limit is not None:
            return columns.largest_gaps(self._lines(metric)).limited_to(limit)
        key = (metric, gamma if metric in ("mmd", "composite") else None)
        if key not in self._known:
            self._known[key] = self._compute(*key)
        return self._known[key] if limit is None else self._known[key].limited_to(limit)

    @cached_property
    def histograms(self) -> Histograms:
        summary = self.source.summary
        noise = cell_noise(summary.cell_shares, self.source.probes, self.draw)
        return Histograms(summary.cell_shares, self.sample.summary.cell_shares, summary.rows, noise)

    def _lines(self, metric: str) -> Histograms:
        probes = self.source.probes
        if metric == "dependence":
            return self.histograms[probes.columns :]
        return self.histograms[: len(probes.edges) if metric == "shift" else probes.columns]

    def _compute(self, metric: str, gamma: float | None) -> Scores:
        if metric in _BY_LINE:
            return _BY_LINE[metric](self._lines(metric))
        if metric == "composite":
            return self._composite(gamma)
        probes = self.source.probes
        if not probes.space.dimensions:
            return Scores.single(0.0, 0.0, math.inf if metric in MEASURES else 0.0)
        if metric in MEASURES:
            return MEASURES[metric].score(self.source, self.sample, self._variance)
        if metric == "energy":
            features = distances.energy_features(probes.projections)
        else:
            features = distances.mmd_features(probes.projections, gamma or probes.projections.gamma)
        shares = (self.source.summary.slot_shares, self.sample.summary.slot_shares)
        return distances.distance(features, *shares, probes, self._influential)

    @cached_property
    def _influential(self) -> Draw:
        return distances.influential(self.draw, self.source.probes)

    @property
    def _variance(self) -> float:
        """That of a typical column's mean under this design, over that of one row."""
        noise = self._lines("kl").noise
        return float((1 - noise.fraction) / noise.usual_rows.mean())

    def _composite(self, gamma: float | None) -> Scores:
        """The paper's four metrics, each as a multiple of random's, averaged."""
        ratios = []
        for metric, power in (("kl", 1), ("energy", 1), ("mmd", 1), ("mahalanobis", 2)):
            scores = self.scores(metric, gamma=gamma)
            ratios.append((scores.values.sum() / (scores.random.sum() + ROUNDING)) ** power)
        return Scores.single(sum(ratios) / len(ratios), 1.0)


_BY_LINE = {
    "kl": columns.kl,
    "js": columns.js,
    "share": columns.least_likely_gaps,
    "dependence": columns.least_likely_gaps,
    "shift": columns.shifts,
}
