"""The options of the gate."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pcaqs_airflow.config import parsers as parse
from pcaqs_airflow.config.options import VALIDATE, Config, option


@dataclass(frozen=True, kw_only=True)
class GateConfig(Config):
    """What a sample and its source must meet before the sample is published."""

    max_kl: float | None = option(
        VALIDATE, parse.positive, "Limit on any column's KL divergence. Default: calibrated."
    )
    max_energy: float | None = option(
        VALIDATE, parse.positive, "Limit on the energy distance. Default: calibrated."
    )
    max_mmd: float | None = option(
        VALIDATE, parse.positive, "Limit on the squared MMD. Default: calibrated."
    )
    min_gain: float | None = option(
        VALIDATE, parse.positive, "The least gain in energy distance over a random sample."
    )
    metrics: tuple[str, ...] = option(VALIDATE, parse.names, "Further metrics to report.", ())
    limits: Mapping[str, float] | None = option(
        VALIDATE, parse.Pairs(parse.positive), 'Limits on any metrics, such as {"js": 0.01}.'
    )
    mmd_gamma: float | None = option(
        VALIDATE, parse.positive, "The MMD kernel's gamma. Default: by the median distance."
    )
    max_rate: float | None = option(
        VALIDATE,
        parse.share,
        "Refuse a sample that keeps a larger share. Default: with ceil, twice the asked rate.",
    )
    suite: str | list[dict[str, Any]] | None = option(
        VALIDATE, parse.suite, "Your own GX expectations, or a suite file. They gate too."
    )
    max_drift: float | Mapping[str, float | None] | None = option(
        VALIDATE,
        parse.either(parse.share, parse.Pairs(parse.optional(parse.share))),
        "A limit on any column's drift, or limits by column, in which None exempts one.",
    )
    accept_drift: bool = option(
        VALIDATE, parse.flag, "Let an intended change in the source through.", False
    )
