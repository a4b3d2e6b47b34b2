"""The options that say where the sample goes."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime

from pcaqs_airflow.config import parsers as parse
from pcaqs_airflow.config.options import PUBLISH, SAMPLE, Config, Rule, option


@dataclass(frozen=True, kw_only=True)
class OutputConfig(Config):
    """The destination, and what a publication may replace there."""

    destination: str | None = option(PUBLISH, parse.location, "Where the sample is published.")
    partition_by: tuple[str, ...] = option(
        SAMPLE, parse.names, "Columns by which the destination is partitioned.", ()
    )
    replace: str | None = option(
        SAMPLE,
        parse.choice("table", "partitions"),
        "What a publication replaces: table, or its own partitions. "
        "Default: the table, unless that would erase other partitions.",
    )
    load_sql: str | None = option(
        PUBLISH, parse.text, "SQL that loads the file of a sql:// destination.", private=True
    )
    as_of: datetime | None = option(
        SAMPLE, parse.moment, "The time that orders publications. Default: the run's."
    )
    overwrite: bool = option(
        PUBLISH,
        parse.flag,
        "Replace data that this job did not write, or a postdated sample.",
        False,
    )

    def rules(self) -> list[Rule]:
        return [
            (
                self.replace == "partitions" and not self.partition_by,
                "replace='partitions' needs partition_by, to say which columns make a partition.",
            ),
            (
                self.partition_by and self.load_sql,
                "load_sql loads one file, so it takes no partition_by. Remove one of them.",
            ),
        ]
