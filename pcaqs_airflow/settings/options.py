"""Every option, declared once for the DAG, the command line, Python and YAML."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from datetime import datetime
from typing import Any

from pcaqs_airflow.errors import SettingsError
from pcaqs_airflow.redaction import redact
from pcaqs_airflow.settings import parsers as parse

STAGES = ("fit_pca", "compute_cutpoints", "assign_strata", "sample", "validate", "publish")
FIT, CUT, _, SAMPLE, VALIDATE, PUBLISH = STAGES

HIDDEN = "***"
MOST_COMPONENTS = 64
MOST_BINS = 256


@dataclass(frozen=True)
class Option:
    """How an option is read and explained.

    Attributes:
        stage: The first stage whose result depends on it, if any does.
        private: It may hold secrets or personal values, so it is never stored or shown.
    """

    stage: str | None
    parse: parse.Parser
    help: str
    private: bool = False

    def read(self, name: str, value: Any) -> Any:
        try:
            return self.parse(value)
        except ValueError as error:
            is_table = hasattr(value, "shape")  # Its text would show its rows.
            shown = name if self.private or is_table else redact(f"{name}={value!r}")
            raise SettingsError(f"{shown} is not valid: it must be {error}.") from None


def _option(
    stage: str | None, parser: parse.Parser, help: str, default: Any = None, private: bool = False
) -> Any:
    return field(
        default=default, repr=False, metadata={"option": Option(stage, parser, help, private)}
    )


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A job's checked options. Build one with `Settings.parse`."""

    # What is read and published
    source: str | None = _option(FIT, parse.location, "The table to downsample: a path or URI.")
    destination: str | None = _option(PUBLISH, parse.location, "Where the sample is published.")
    query: str | None = _option(
        FIT, parse.text, "SQL whose result is the table, for a database source.", private=True
    )
    columns: tuple[str, ...] = _option(FIT, parse.names, "Read and publish only these columns.", ())
    exclude: tuple[str, ...] = _option(
        FIT, parse.names, "Columns that reach no sample, artifact or report.", ()
    )
    where: str | None = _option(
        FIT, parse.text, "A SQL row filter, with :name for each of params.", private=True
    )
    params: Mapping[str, Any] | None = _option(
        FIT, parse.Pairs(), "Values bound to :name in where and query.", private=True
    )
    read_options: Mapping[str, Any] | None = _option(
        FIT, parse.Pairs(), "Options for the source's reader.", private=True
    )
    load_sql: str | None = _option(
        PUBLISH, parse.text, "SQL that loads the file of a sql:// destination.", private=True
    )

    # What steers selection
    guide_by: tuple[str, ...] = _option(
        FIT, parse.names, "Columns that steer selection. Default: every usable one but key.", ()
    )
    key: tuple[str, ...] = _option(
        FIT, parse.names, "Columns that identify a row. They keep random selection stable.", ()
    )

    # Size
    rate: float | None = _option(CUT, parse.share, "The share of rows to keep, such as 0.05.")
    rows: int | None = _option(CUT, parse.whole(1), "The number of rows to keep, instead of rate.")
    stratify_by: tuple[str, ...] = _option(
        FIT, parse.names, "Columns whose classes each keep their share, to within a row.", ()
    )
    min_per_class: int | None = _option(
        CUT, parse.whole(1), "Keep at least this many rows of each class, or all that it has."
    )
    class_rates: Mapping[str, float] | None = _option(
        CUT,
        parse.Pairs(parse.share_or_zero),
        'Rates of named classes, such as {"fraud": 1}. The others use rate.',
    )
    group_by: tuple[str, ...] = _option(
        FIT,
        parse.names,
        "Columns that name an entity, whose rows are kept or dropped together.",
        (),
    )
    weight_column: str = _option(
        SAMPLE, parse.text, "The column added when probabilities are unequal.", "sample_weight"
    )

    # Method
    seed: int = _option(FIT, parse.whole(0), "The same seed and source give the same rows.", 0)
    selection: str = _option(
        FIT,
        parse.choice("balanced", "random"),
        "balanced (halving) or random (inside strata).",
        "balanced",
    )
    allocation: str = _option(
        CUT,
        parse.choice("exact", "ceil"),
        "exact (the asked size) or ceil (round each stratum up, as the paper does).",
        "exact",
    )
    components: int | float | str | None = _option(
        CUT,
        parse.either(
            parse.whole(1, MOST_COMPONENTS), parse.share, parse.choice("gap", "capped", "cv")
        ),
        "Components that define strata: a count, a share of variance, gap, capped or cv.",
    )
    bins: int | str | None = _option(
        CUT,
        parse.either(parse.whole(1, MOST_BINS), parse.choice("paper")),
        "Quantile bins for each component: a count, or paper for max(components, 15).",
    )
    preset: str | None = _option(
        CUT,
        parse.choice("efficient", "representative", "geometric", "interpretable", "large-scale"),
        "One of the paper's profiles for components and bins.",
    )
    smoothing: int | None = _option(
        CUT, parse.whole(1, 100), "Give each row the commonest bins of this many neighbours."
    )
    reuse: bool = _option(
        FIT, parse.flag, "Keep the PCA and cutpoints of the published run, if any.", False
    )

    # Gate
    max_kl: float | None = _option(
        VALIDATE, parse.positive, "Limit on any column's KL divergence. Default: calibrated."
    )
    max_energy: float | None = _option(
        VALIDATE, parse.positive, "Limit on the energy distance. Default: calibrated."
    )
    max_mmd: float | None = _option(
        VALIDATE, parse.positive, "Limit on the squared MMD. Default: calibrated."
    )
    min_gain: float | None = _option(
        VALIDATE, parse.positive, "The least gain in energy distance over a random sample."
    )
    metrics: tuple[str, ...] = _option(VALIDATE, parse.names, "Further metrics to report.", ())
    limits: Mapping[str, float] | None = _option(
        VALIDATE, parse.Pairs(parse.positive), 'Limits on any metrics, such as {"js": 0.01}.'
    )
    mmd_gamma: float | None = _option(
        VALIDATE, parse.positive, "The MMD kernel's gamma. Default: by the median distance."
    )
    max_rate: float | None = _option(
        VALIDATE, parse.share, "Refuse a ceil sample above this rate. Default: twice the asked."
    )
    suite: str | list[dict[str, Any]] | None = _option(
        VALIDATE, parse.suite, "Your own GX expectations, or a suite file. They gate too."
    )
    max_drift: float | None = _option(
        VALIDATE, parse.share, "Refuse when a column's distribution has drifted further than this."
    )
    accept_drift: bool = _option(
        VALIDATE, parse.flag, "Let an intended change in the source through.", False
    )

    # Running
    workdir: str | None = _option(None, parse.location, "The folder or URI that holds the runs.")
    workers: int | None = _option(
        None, parse.whole(1, 1024), "Threads to use. Default: the CPUs available."
    )
    engine: str = _option(
        None, parse.choice("threads", "spark"), "threads, or spark for a cluster.", "threads"
    )
    spark: str | None = _option(
        None, parse.text, "Spark's Airflow connection id or URL. Default: the active session."
    )
    as_of: datetime | None = _option(
        SAMPLE, parse.moment, "The time that orders publications. Default: the run's."
    )
    overwrite: bool = _option(
        PUBLISH,
        parse.flag,
        "Replace data that this product did not write, or a postdated sample.",
        False,
    )

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Settings:
        """Check `options`. None, and text that a template left blank, mean the default."""
        check_names(options)
        return cls(
            **{
                name: OPTIONS[name].read(name, value)
                for name, value in options.items()
                if value is not None and not (isinstance(value, str) and value in ("", "None"))
            }
        )

    def __post_init__(self) -> None:
        for conflict, message in self._rules():
            if conflict:
                raise SettingsError(message)

    def _rules(self) -> list[tuple[object, str]]:
        hidden = set(self.exclude) & {*self.guide_by, *self.key, *self.stratify_by, *self.group_by}
        ceil = self.allocation == "ceil"
        return [
            (self.rate and self.rows, f"Give rate={self.rate} or rows={self.rows}, not both."),
            (
                hidden,
                f"{sorted(hidden)} is excluded, so it cannot also be in guide_by, key, "
                "stratify_by or group_by. Remove it from one of them.",
            ),
            (
                (self.min_per_class or self.class_rates) and not self.stratify_by,
                "min_per_class and class_rates need stratify_by, to name the class column.",
            ),
            (
                self.class_rates and self.rows,
                "class_rates sets its own size. Give rate for the other classes, not rows.",
            ),
            (
                self.group_by and self.stratify_by,
                "group_by keeps entities whole, so it cannot also keep the row counts of "
                "stratify_by. Drop one: with group_by, category shares are still balanced.",
            ),
            (
                ceil and self.selection != "random",
                "allocation='ceil' is the paper's rule, and needs selection='random'.",
            ),
            (
                ceil and (self.stratify_by or self.group_by),
                "allocation='ceil' cannot be used with stratify_by or group_by. Use 'exact'.",
            ),
            (
                self.spark and self.engine != "spark",
                "spark names a cluster, which only engine='spark' uses. Set that too.",
            ),
            (
                self.preset and (self.components or self.bins),
                f"preset={self.preset!r} sets components and bins. Give it or them, not both.",
            ),
        ]

    def require(self, name: str) -> Any:
        value = getattr(self, name)
        if value is None:
            raise SettingsError(f"{name} is required. {OPTIONS[name].help}")
        return value

    def require_size(self) -> None:
        if not (self.rate or self.rows or self.class_rates):
            raise SettingsError("Give the sample's size, as rate (such as 0.05) or as rows.")

    def require_whole_job(self) -> None:
        self.require("source")
        self.require("destination")
        self.require_size()

    @property
    def keyed(self) -> bool:
        """Whether each row's draw comes from its key."""
        return bool(self.key) and self.selection == "random" and not self.group_by

    @property
    def weighted(self) -> bool:
        """Whether rows may have unequal probabilities."""
        return bool(self.allocation == "ceil" or self.min_per_class or self.class_rates)

    def public(self) -> dict[str, Any]:
        """The options that differ from their defaults, as JSON that is safe to store and show."""
        return {
            entry.name: HIDDEN if OPTIONS[entry.name].private else _public_value(value)
            for entry in fields(self)
            if (value := getattr(self, entry.name)) != entry.default
        }


OPTIONS: dict[str, Option] = {entry.name: entry.metadata["option"] for entry in fields(Settings)}


def check_names(names: Iterable[str]) -> None:
    for name in names:
        if name not in OPTIONS:
            close = difflib.get_close_matches(str(name).lower(), OPTIONS, n=1)
            remedy = f"Did you mean {close[0]!r}?" if close else f"Use: {', '.join(OPTIONS)}."
            raise SettingsError(f"{name!r} is not an option. {remedy}")


def _public_value(value: Any) -> Any:
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, str):
        return redact(value)
    return list(value) if isinstance(value, tuple) else value
