"""Files in any fsspec store, addressed as `scheme://connection@bucket/key` or a local path."""

from __future__ import annotations

import errno
import glob
import hashlib
import io
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, Protocol

import fsspec
from fsspec.implementations.local import LocalFileSystem

from pcaqs_airflow.errors import AccessError, MissingExtraError, SettingsError
from pcaqs_airflow.redaction import redact

BLOCK_BYTES = 8 * 2**20
S3_SCHEMES = ("s3", "s3a")
PARTIAL = f"{'[0-9a-f]' * 32}.partial"
"""How the name of an unfinished local file ends, as a glob or a regular expression."""
_VERSION_FIELDS = ("ETag", "etag", "generation", "mtime", "last_modified", "created")
_PARTS_OF_ONE_SIZE = 1000
# s3fs reports these as denials, yet a retry has fresh keys and a new time.
_PASSING_DENIALS = ("ExpiredToken", "RequestTimeTooSkewed")
_UNUSABLE_PATH = (errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.ENAMETOOLONG)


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

    @contextmanager
    def faults_sorted(self, verb: str) -> Iterator[None]:
        """Raise AccessError for a denial that will last, and for no other fault."""
        try:
            yield
        except AccessError:
            raise
        except PermissionError as error:
            if _s3_code(error) in _PASSING_DENIALS:
                raise ConnectionError(f"Could not {verb} {self}: {error}") from error
            raise AccessError(f"Cannot {verb} {self}: {error}. Grant access.") from None

    def info(self) -> Mapping[str, Any] | None:
        """What the store says now, never from a cached listing. None if nothing is there."""
        self.fs.invalidate_cache(self.path)
        try:
            with self.faults_sorted("read"):
                return self.fs.info(self.path)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def files(self) -> dict[str, Mapping[str, Any]]:
        """Every file at or below this path, in order of path."""
        self.fs.invalidate_cache()
        with self.faults_sorted("list"):
            return dict(sorted(self.fs.find(self.path, detail=True).items()))

    def read_bytes(self) -> bytes:
        self.fs.invalidate_cache(self.path)
        with self.faults_sorted("read"):
            return bytes(self.fs.cat_file(self.path))

    def open(self) -> IO[bytes]:
        self.fs.invalidate_cache(self.path)
        with self.faults_sorted("read"):
            return self.fs.open(self.path, "rb", block_size=BLOCK_BYTES)

    def checksum(self) -> str:
        with self.faults_sorted("read"), self.open() as file:
            return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]

    def write_bytes(self, data: bytes) -> None:
        with self.create() as file:
            file.write(data)

    @contextmanager
    def create(self, **s3_conditions: str) -> Iterator[IO[bytes]]:
        """Write a file that appears whole on success, and not at all on failure."""
        writing = self._write_aside() if self.is_local else self._upload(s3_conditions)
        try:
            with self.faults_sorted("write"), writing as file:
                yield file
        except OSError as error:
            if error.errno in _UNUSABLE_PATH or _s3_code(error) == "NoSuchBucket":
                raise AccessError(f"Cannot write {self}: {error}. Choose another place.") from None
            raise

    def hidden_sibling(self, suffix: str) -> Path:
        """A local name beside this one, which fits even if this one is as long as names can be."""
        return Path(self.path).with_name(f".{self.name[:50]}.{suffix}")

    def partials(self) -> list[Path]:
        """Local files that a writer of this one is filling, or left behind when it was killed."""
        start = self.hidden_sibling("")
        return list(start.parent.glob(f"{glob.escape(start.name)}{PARTIAL}"))

    @contextmanager
    def _write_aside(self) -> Iterator[IO[bytes]]:
        partial = self.hidden_sibling(f"{uuid.uuid4().hex}.partial")
        partial.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
            partial.replace(self.path)
        finally:
            partial.unlink(missing_ok=True)

    @contextmanager
    def _upload(self, s3_conditions: Mapping[str, str]) -> Iterator[Any]:
        # S3 commits on closing, so that a small file is one request. s3fs passes the conditions
        # to whichever call commits: PUT or CompleteMultipartUpload.
        is_s3 = self.scheme in S3_SCHEMES
        upload = self.fs.open(
            self.path, "wb", block_size=BLOCK_BYTES, autocommit=is_s3, **s3_conditions
        )
        try:
            yield _GrowingParts(upload) if is_s3 else upload
            upload.close()
            if not is_s3:
                upload.commit()
        except BaseException:
            if is_s3:
                upload.closed = True  # Or it would commit when it is collected.
            with suppress(Exception):
                upload.discard()
            raise

    def remove(self, only: Iterable[str] | None = None) -> None:
        """Delete this file or folder, or `only` some paths in it. None is read as a pattern."""
        for path in self.files() if only is None else only:
            with self.faults_sorted("delete from"), suppress(FileNotFoundError):
                self.fs.rm_file(path)
        if self.is_local:
            for folder, _, _ in os.walk(self.path, topdown=False):
                with suppress(OSError):
                    Path(folder).rmdir()


class _GrowingParts(io.RawIOBase):
    """S3 takes 10,000 parts, which at one block each would end a file at 78 GiB."""

    def __init__(self, upload: Any) -> None:
        self.upload = upload

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.upload.tell()

    def write(self, data: Any) -> int:
        if not self.upload.fs.fixed_upload_size:
            self.upload.blocksize = max(BLOCK_BYTES, self.tell() // _PARTS_OF_ONE_SIZE)
        return self.upload.write(data)


def _s3_code(error: OSError) -> str | None:
    return getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")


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
