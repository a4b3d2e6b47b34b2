"""The classes of `stratify_by`: counting them, and giving each its number of rows."""

from __future__ import annotations

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pcaqs_airflow.config import Settings
from pcaqs_airflow.core.allocation import Counts, round_shares, shares_with_minimums
from pcaqs_airflow.core.randomness import Hashes, stream
from pcaqs_airflow.errors import SettingsError
from pcaqs_airflow.io.encoding import plain
from pcaqs_airflow.io.hashing import hash_rows
from pcaqs_airflow.io.table import take_rows

MOST_CLASSES = 100_000

_NO_SUCH_CLASS = (
    "Spell it as the source does, with booleans as true and false. For a class that is sometimes "
    "absent, use min_per_class."
)


@dataclass(frozen=True)
class Classes:
    """Each class's hash, in increasing order, with its rows and its values as text."""

    columns: tuple[str, ...]
    hashes: Hashes
    counts: Counts
    labels: list[str]

    @classmethod
    def count(cls, data: pa.Table, columns: tuple[str, ...]) -> Classes:
        hashes, codes = _factorise(hash_rows(data, columns, 0))
        _check_count(columns, len(hashes))
        first_rows = np.searchsorted(np.maximum.accumulate(codes), np.arange(len(hashes)))
        examples = take_rows(data.select(list(columns)), first_rows)
        values = zip(*(plain(column).to_pylist() for column in examples.columns), strict=True)
        labels = [",".join(map(_label, parts)) for parts in values]
        order = np.argsort(hashes)
        return cls(columns, hashes[order], np.bincount(codes)[order], [labels[i] for i in order])

    def __add__(self, other: Classes) -> Classes:
        hashes, first, index = np.unique(
            np.concatenate([self.hashes, other.hashes]), return_index=True, return_inverse=True
        )
        _check_count(self.columns, len(hashes))
        counts = np.bincount(index, np.concatenate([self.counts, other.counts])).astype(np.int64)
        labels = self.labels + other.labels
        return Classes(self.columns, hashes, counts, [labels[place] for place in first])

    def index(self, data: pa.Table) -> Counts:
        """Each row's class."""
        hashes, codes = _factorise(hash_rows(data, self.columns, 0))
        return np.searchsorted(self.hashes, hashes)[codes]


def class_quotas(classes: Classes | None, rows: int, settings: Settings) -> Counts:
    """The rows to keep of each class. Without classes, the table is the only one."""
    if classes is None:
        return np.array([asked_size(rows, settings)])
    counts = classes.counts
    minimums = np.minimum(counts, settings.min_per_class or 0)
    rng = stream(settings.seed, "classes")
    if settings.class_rates:
        return np.maximum(_quotas_by_rate(classes, settings, rng), minimums)
    size = asked_size(rows, settings)
    if size < minimums.sum():
        raise SettingsError(
            f"A sample of {size:,} rows cannot hold min_per_class={settings.min_per_class} for "
            f"the {len(counts):,} classes of {', '.join(classes.columns)}. "
            f"Ask for at least {minimums.sum():,} rows, or lower min_per_class."
        )
    return round_shares(shares_with_minimums(counts, size, minimums), rng)


def asked_size(available: int, settings: Settings, unit: str = "rows") -> int:
    settings.require_size()
    if settings.rate:
        return max(round(settings.rate * available), 1)
    assert settings.rows
    if settings.rows > available:
        raise SettingsError(
            f"rows={settings.rows:,} is more than the source's {available:,} {unit}. "
            "Ask for fewer, or give a rate."
        )
    return settings.rows


def _quotas_by_rate(classes: Classes, settings: Settings, rng: np.random.Generator) -> Counts:
    counts = classes.counts
    quotas, others = np.zeros_like(counts), np.ones(len(counts), bool)
    for index, rate in _named_rates(classes, settings.class_rates or {}).items():
        quotas[index] = max(round(rate * counts[index]), rate > 0)
        others[index] = False
    if others.any():
        if settings.rate is None:
            raise SettingsError(
                f"class_rates leaves out {others.sum():,} classes. Give rate, for those."
            )
        rows = int(counts[others].sum())
        quotas[others] = round_shares(counts[others] * (asked_size(rows, settings) / rows), rng)
    if not quotas.any() and not settings.min_per_class:
        raise SettingsError("class_rates keeps no row. Give some class a rate above 0.")
    return quotas


def _named_rates(classes: Classes, rates: Mapping[str, float]) -> dict[int, float]:
    named = {}
    for name, rate in rates.items():
        matches = [index for index, label in enumerate(classes.labels) if label == name]
        if not matches:  # Templates and shells spell 1 as 1.0, and true as True.
            spelled = _respelled(name)
            matches = [i for i, label in enumerate(classes.labels) if _respelled(label) == spelled]
        if len(matches) != 1:
            close = difflib.get_close_matches(name, classes.labels, n=1)
            found = "several classes" if matches else "no class"
            remedy = "Recode them." if matches else _NO_SUCH_CLASS
            hint = f" Did you mean {close[0]!r}?" if close and not matches else ""
            raise SettingsError(
                f"class_rates names {name!r}, which matches {found} of "
                f"{', '.join(classes.columns)}. {remedy}{hint}"
            )
        named[matches[0]] = rate
    return named


def _respelled(label: str) -> list[str]:
    words = {"True": "true", "False": "false", "None": "null"}
    parts = [part.strip() for part in label.split(",")]
    return [words.get(part, part.removesuffix(".0")) for part in parts]


def _label(value: object) -> str:
    if value is None or value != value:
        return "null"
    return str(value).lower() if isinstance(value, bool) else str(value)


def _factorise(hashes: Hashes) -> tuple[Hashes, Counts]:
    """The distinct hashes in order of appearance, and each row's index among them."""
    encoded = pc.dictionary_encode(pa.array(hashes))
    return encoded.dictionary.to_numpy(), encoded.indices.to_numpy().astype(np.int64)


def _check_count(columns: Sequence[str], count: int) -> None:
    if count > MOST_CLASSES:
        raise SettingsError(
            f"stratify_by={', '.join(columns)} has over {MOST_CLASSES:,} classes, which is the "
            "limit. Name coarser columns; for ids, use group_by or key."
        )
