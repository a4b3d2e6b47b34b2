"""Names for runs. A tagged run is never pruned. Each tag is a file, `job/tags/name@run`."""

from __future__ import annotations

import re

from pcaqs_airflow.errors import SettingsError, did_you_mean
from pcaqs_airflow.runs.folder import RunFolder
from pcaqs_airflow.runs.history import Run, subfolders
from pcaqs_airflow.storage import Location

_TAG = r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}"


def tags_of(workdir: Location, job: str) -> dict[str, str]:
    """The run, as `job/run`, that each of a job's tags names."""
    names = (workdir.at(path).name for path in (workdir / job / "tags").files())
    found = (re.fullmatch(rf"({_TAG})@(.+)", name) for name in names)
    return {match[1]: f"{job}/{match[2]}" for match in found if match}


def add_tag(run: Run, tag: str) -> None:
    """Name a run. A tag never moves by itself, since something may rely on its sample."""
    if not re.fullmatch(_TAG, tag):
        raise SettingsError(f"{tag!r} is no tag. Use up to 100 letters, digits, '.', '_' and '-'.")
    named = tags_of(run.folder.workdir, run.job).get(tag, run.folder.name)
    if named != run.folder.name:
        raise SettingsError(
            f"The tag {tag!r} names the run {named}. Delete it first, or use another."
        )
    _file(run, tag).write_bytes(b"")


def delete_tag(run: Run, tag: str) -> None:
    """Take a name from a run, which can then be pruned."""
    if not _file(run, tag).info():
        raise SettingsError(f"The run {run.id} has no tag {tag!r}. `pcaqs history` lists the tags.")
    _file(run, tag).remove()


def find_run(workdir: Location, name: str) -> Run:
    """The one run that has this id, `job/run` name or tag."""
    job, _, wanted = name.rpartition("/")
    jobs = [folder for folder in subfolders(workdir) if job in ("", folder)]
    tags = {folder: tags_of(workdir, folder) for folder in jobs}
    names = (tags[folder].get(wanted, f"{folder}/{wanted}") for folder in jobs)
    runs = [run for each in names if (run := Run.read(RunFolder(workdir, each)))]
    if len(runs) > 1:
        raise SettingsError(f"Several jobs have a run {name!r}. Write {runs[0].job}/{wanted}.")
    if not runs:
        hint = did_you_mean(wanted, (tag for own in tags.values() for tag in own))
        raise SettingsError(
            f"{workdir} has no run or tag {name!r}. {hint or 'See `pcaqs history`.'}"
        )
    return runs[0]


def run_of_tag(workdir: Location, name: str) -> str:
    """The run that a tag names. Any other name is returned as it is."""
    is_tag = any(name.rpartition("/")[2] in tags_of(workdir, job) for job in subfolders(workdir))
    return find_run(workdir, name).folder.name if is_tag else name


def _file(run: Run, tag: str) -> Location:
    return run.folder.workdir / run.job / "tags" / f"{tag}@{run.id}"
