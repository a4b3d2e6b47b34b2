"""Which files a path, folder or glob stands for."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from pcaqs_airflow.errors import SettingsError, SourceError
from pcaqs_airflow.io.files.data_file import DataFile
from pcaqs_airflow.io.files.partitions import partition_of
from pcaqs_airflow.io.files.table_formats import refuse_table_formats
from pcaqs_airflow.storage import Location, version_of

log = logging.getLogger(__name__)

Files = Mapping[str, Mapping[str, Any]]
"""What the store says of each path."""

_SUFFIXES = {
    "parquet": (".parquet", ".parq", ".pq"),
    "csv": (".csv", ".tsv", ".psv", ".tab"),
    "json": (".jsonl", ".ndjson", ".json"),
}
_FORMAT_OF_SUFFIX = {suffix: name for name, suffixes in _SUFFIXES.items() for suffix in suffixes}
_PROBABLY_CSV = (".txt", ".data", ".dat")
_COMPRESSED = re.compile(r"\.(gz|zst)$")
_WILDCARD = re.compile(r"[*?[]")


@dataclass(frozen=True)
class FileSet:
    """The files at or below `base` whose further path matches `pattern`, name by name."""

    base: Location
    pattern: tuple[str, ...] = ()

    @classmethod
    def at(cls, location: Location) -> FileSet:
        """A name that exists is taken literally, even if it holds `[` or `*`."""
        names = location.path.split("/")
        for depth, name in enumerate(names):
            if _WILDCARD.search(name) and not _exists(location.at("/".join(names[: depth + 1]))):
                return cls(location.at("/".join(names[:depth]) or "/"), tuple(names[depth:]))
        return cls(location)

    def __str__(self) -> str:
        return "/".join([str(self.base), *self.pattern])

    def files(self) -> Files:
        """The data files, in order of path."""
        with self.base.faults_sorted("list"):
            found = dict(self._walk(self.base.path)) if self.base.is_local else self._remote()
        files = {
            path: info
            for path, info in sorted(found.items())
            if not path.endswith(("/", "_$folder$"))
            and not any(map(self._is_hidden, self._names(path)))
            and _matches(self.pattern, self._names(path))
        }
        if not files:
            raise SourceError(f"There is no data file at {self}. Check the path.")
        refuse_table_formats(self.base, files, found)
        return files

    def covers(self, place: Location) -> bool:
        """Whether a file written at or below `place` would join or replace these files."""
        if not (self.base.is_local and place.is_local):
            return self.base.contains(place) and self._would_match(self._names(place.path), place)
        target = Path(place.path).resolve()
        links: list[str] = []
        with suppress(PermissionError):  # `files` reports it.
            links += (p for p, info in self._walk(self.base.path, links=True) if info["islink"])
        for entry in (self.base.path, *links):
            if target.is_relative_to(real := Path(entry).resolve()):
                names = [*self._names(entry), *target.relative_to(real).parts]
                if self._would_match(names, place):
                    return True
        return False

    def _would_match(self, names: Sequence[str], place: Location) -> bool:
        is_folder = not place.name.lower().endswith(".parquet")
        return _matches(self.pattern, names, or_below=is_folder and bool(names))

    def _names(self, path: str) -> list[str]:
        return [name for name in path[len(self.base.path) :].split("/") if name]

    def _is_hidden(self, name: str) -> bool:
        """As in Spark, `_a=1` is a partition. A hidden name that the glob spells out is wanted."""
        hidden = name.startswith(".") or (name.startswith("_") and "=" not in name)
        return hidden and not any(p[0] == name[0] and fnmatchcase(name, p) for p in self.pattern)

    def _remote(self) -> Files:
        try:
            return self.base.files()
        except FileNotFoundError:  # No such bucket
            return {}

    def _walk(
        self, path: str, links: bool = False, above: tuple[int, ...] = ()
    ) -> Iterator[tuple[str, Mapping[str, Any]]]:
        """Local files, and with `links` folders too. fsspec's own walk follows no link."""
        info = self.base.at(path).info()
        if info is None:
            if links:
                yield path, {"islink": Path(path).is_symlink()}
            elif above and Path(path).is_symlink() and _matches(self.pattern, self._names(path)):
                raise SourceError(f"{path} is a link to nothing. Mend or remove it.")
            return
        is_folder = info["type"] == "directory"
        if links or not is_folder:
            yield path, info
        if is_folder and info["ino"] not in above:
            for name in os.listdir(path):  # noqa: PTH208 (names, not paths)
                child = f"{path.rstrip('/')}/{name}"
                wanted = _matches(self.pattern, self._names(child), or_below=True)
                if wanted and not self._is_hidden(name):
                    yield from self._walk(child, links, (*above, info["ino"]))


def listed(root: Location, files: Files) -> list[DataFile]:
    """The files with their versions, and the partition values that their folders name."""
    return [
        DataFile(path, info["size"], version_of(info), partition_of(root, path))
        for path, info in files.items()
    ]


def _exists(location: Location) -> bool:
    try:
        return location.info() is not None
    except PermissionError:  # Listing the files reports it.
        return False


def _matches(pattern: Sequence[str], names: Sequence[str], or_below: bool = False) -> bool:
    """A matched folder stands for all that it holds. `or_below` asks if anything below may."""
    if not pattern:
        return True
    if pattern[0] == "**":
        return any(_matches(pattern[1:], names[skip:], or_below) for skip in range(len(names) + 1))
    if not names:
        return or_below
    return fnmatchcase(names[0], pattern[0]) and _matches(pattern[1:], names[1:], or_below)


def split_by_format(files: Files, named: object, where: FileSet) -> tuple[str, Files]:
    """The files' one format, and those files without the notes and logs that lie beside them."""
    if named is not None and named not in _SUFFIXES:
        raise SettingsError(f"read_options has format={named!r}. Use: {', '.join(_SUFFIXES)}.")
    suffixes = {path: Path(_COMPRESSED.sub("", path.lower())).suffix for path in files}
    examples = {
        _FORMAT_OF_SUFFIX[s]: path for path, s in suffixes.items() if s in _FORMAT_OF_SUFFIX
    }
    if len(examples) > 1 and not named:
        raise SourceError(
            f"{where} mixes formats: {' and '.join(examples.values())}. "
            "Choose one with a glob, such as *.parquet."
        )
    guess = "csv" if set(suffixes.values()) <= set(_PROBABLY_CSV) else "parquet"
    chosen = str(named or next(iter(examples), guess))
    if chosen not in examples:
        return chosen, files
    # Hive and Athena write data files with no suffix.
    kept = {path: files[path] for path, s in suffixes.items() if s in ("", *_SUFFIXES[chosen])}
    if others := [path for path in files if path not in kept]:
        log.warning("Ignoring %d files that are not %s, such as %s", len(others), chosen, others[0])
    return chosen, kept
