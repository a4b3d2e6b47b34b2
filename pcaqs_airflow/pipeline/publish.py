"""Stage 6: put in place exactly the sample that passed."""

from __future__ import annotations

import hashlib
import logging
from typing import Any

from pcaqs_airflow.errors import GateRefusedError
from pcaqs_airflow.io.registry import destination_name, open_source
from pcaqs_airflow.io.sink import ExistingOutput, PublicationMarker, StagedSample
from pcaqs_airflow.pipeline.guards import (
    check_may_replace,
    check_source_is_spared,
    is_postdated,
    is_superseded,
)
from pcaqs_airflow.pipeline.job import Job
from pcaqs_airflow.runs.files import EXTRACT, load_staged

log = logging.getLogger(__name__)


def publish(job: Job) -> dict[str, Any]:
    """The result's `published` is false if the destination already holds a newer sample."""
    destination = destination_name(job.settings, job.sink)
    attempt = job.begin("publish")
    verdict = attempt.earlier["validate"]
    if not verdict.facts["passed"]:
        raise GateRefusedError(
            f"The gate refused this sample, so it is not published. See {verdict.facts['report']}"
        )
    check_source_is_spared(job, open_source(job.settings, job.connections))

    staged = load_staged(job.run, attempt.earlier["sample"])
    job.sink.check(staged.schema)
    own = staged.marker
    held: PublicationMarker | None = None

    def should_write(existing: ExistingOutput | None) -> bool:
        nonlocal held
        check_may_replace(job, existing)
        held = existing.marker if existing else None
        return held != own and not (held and is_superseded(job, own, held))

    job.sink.publish(staged, should_write)
    newer = held if held and is_superseded(job, own, held) else None
    if newer:
        log.warning("Not published: %s holds a newer sample, as of %s", destination, newer.as_of)
        if is_postdated(newer, own):
            log.warning("That time is in the future. If it was a mistake, run once with overwrite.")
    else:
        job.run.record_publication(destination)
        log.info("Published %s rows to %s", f"{staged.rows:,}", destination)
    (job.run.store("fit_pca").folder / EXTRACT).remove()
    facts = {
        "published": not newer,
        "destination": destination,
        "as_of": own.as_of,
        "replaced": held.run if held and not newer and held.run != own.run else None,
        "sha256": _checksum(staged),
        **{name: verdict.facts[name] for name in ("rows", "source_rows", "metrics", "report")},
    }
    return attempt.finish(facts, [])


def _checksum(staged: StagedSample) -> str:
    """That of the one file, or of the parts' checksums in order."""
    checksums = [part.sha256 for part in staged.parts]
    if len(checksums) == 1:
        return checksums[0]
    return hashlib.sha256("".join(checksums).encode()).hexdigest()
