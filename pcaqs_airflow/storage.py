"""Files in any fsspec store, addressed as `scheme://connection@bucket/key` or a local path."""

from __future__ import annotations

import hashlib
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, Protocol

import fsspec
from fsspec.implementations.local import LocalFileSystem

from pcaqs_airflow.errors import MissingExtraError, SettingsError
from pcaqs_airflow.redaction import redact

BLOCK_BYTES = 8 * 2**20
S3_SCHEMES = ("s3", "s3a")
_VERSION_FIELDS = ("ETag", "etag", "generation", "mtime", "last_modified", "created")


class Connections(Protocol):
    """Named credentials. An unknown id raises SettingsError."""

    def filesystem(self, scheme: str, conn_id: str) -> fsspec.AbstractFileSystem: ...

    def connection(self, conn_id: str) -> Any:
        """The Airflow connection, for its fields, URI and hook."""


@dataclass(frozen=True)
class Location:
    """A path in a store. Its text form names the connection and holds no secret."""

    fs: fsspec.AbstractFileSystem
    path: str
    scheme: str = ""
    conn_id: str | None = None

    def __str__(self) -> str:
        connection = f"{self.conn_id}@" if self.conn_id else ""
        return f"{self.scheme}://{connection}{self.path}" if self.scheme else self.path

    def __truediv__(self, name: str) -> Location:
        return self.at(f"{self.path.rstrip('/')}/{name}")

    def at(self, path: str) -> Location:
        """Another path in the same store."""
        return replace(self, path=path)

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    def contains(self, other: Location) -> bool:
        """Whether `other` is this path or lies below it, through any link or connection."""
        if self.is_local and other.is_local:
            return Path(other.path).resolve().is_relative_to(Path(self.path).resolve())
        same_store = self.fs.protocol == other.fs.protocol
        return same_store and f"{other.path}/".startswith(f"{self.path.rstrip('/')}/")

    def info(self) -> Mapping[str, Any] | None:
        """What the store says now, never from a cached listing. None if nothing is there."""
        self.fs.invalidate_cache(self.path)
        try:
            return self.fs.info(self.path)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def files(self) -> dict[str, Mapping[str, Any]]:
        """Every file at or below this path, in order of path."""
        self.fs.invalidate_cache()
        return dict(sorted(self.fs.find(self.path, detail=True).items()))

    def read_bytes(self) -> bytes:
        return bytes(self.fs.cat_file(self.path))

    def open(self) -> IO[bytes]:
        self.fs.invalidate_cache(self.path)
        return self.fs.open(self.path, "rb", block_size=BLOCK_BYTES)

    def checksum(self) -> str:
        with self.open() as file:
            return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]

    def write_bytes(self, data: bytes) -> None:
        with self.create() as file:
            file.write(data)

    @contextmanager
    def create(self) -> Iterator[IO[bytes]]:
        """Write a file that appears whole on success, and not at all on failure."""
        if self.is_local:
            target = Path(self.path)
            target.parent.mkdir(parents=True, exist_ok=True)
            partial = target.with_name(f".{target.name[:100]}.{uuid.uuid4().hex}.partial")
            try:
                with partial.open("wb") as file:
                    yield file
                partial.replace(target)
            finally:
                partial.unlink(missing_ok=True)
            return
        upload = self.fs.open(self.path, "wb", block_size=BLOCK_BYTES, autocommit=False)
        try:
            yield upload
            upload.close()
            upload.commit()
        except BaseException:
            with suppress(Exception):
                upload.discard()
            raise

    def remove(self, only: Iterable[str] | None = None) -> None:
        """Delete this file or folder, or `only` some paths in it. None is read as a pattern."""
        for path in self.files() if only is None else only:
            with suppress(FileNotFoundError):
                self.fs.rm_file(path)
        if self.is_local:
            for folder, _, _ in os.walk(self.path, topdown=False):
                with suppress(OSError):
                    Path(folder).rmdir()


def version_of(info: Mapping[str, Any]) -> str:
    """A mark that changes when the file is written again."""
    return next((str(info[name]) for name in _VERSION_FIELDS if info.get(name)), "")


def locate(uri: str, connections: Connections) -> Location:
    """Open the store that `uri` names. Only without a connection id are ambient keys used."""
    scheme, separator, rest = uri.partition("://")
    scheme = scheme.lower()
    if not separator or scheme in ("file", "local"):
        path = Path(rest if separator else uri).expanduser()
        return Location(LocalFileSystem(), os.path.abspath(path))  # noqa: PTH100 (keeps links)
    if redact(uri) != uri:
        raise SettingsError(
            f"{redact(uri)} holds credentials. Put them in an Airflow connection, "
            f"and write {scheme}://connection_id@bucket/path."
        )
    authority, slash, key = rest.partition("/")
    conn_id, _, bucket = authority.rpartition("@")
    try:
        fs = connections.filesystem(scheme, conn_id) if conn_id else fsspec.filesystem(scheme)
    except SettingsError:
        raise
    except (ImportError, ValueError) as error:
        if scheme in S3_SCHEMES and isinstance(error, ImportError):
            raise MissingExtraError("S3", "s3") from None
        raise SettingsError(f"Cannot open {uri}: {error}") from None
    path = fs._strip_protocol(f"{scheme}://{bucket}{slash}{key}").rstrip("/")
    return Location(fs, path, scheme, conn_id or None)
