"""A folder on any of fsspec's file systems, which takes the checksum of every file as it is written."""

import copy
import errno
import logging
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import fsspec
import xxhash
from fsspec.implementations.local import LocalFileSystem
from fsspec.spec import AbstractBufferedFile

from rlcore.errors import UsageError

log = logging.getLogger("rlcore")

_BLOCK = 2**24  # bytes read at a time


class Digest(NamedTuple):
    bytes: int
    xxh3_128: str


class Claim(Protocol):
    """A run's right to write to a folder. It is pickled with the folder for the workers."""

    def verify(self) -> None:
        """Asks the storage, and raises RunError if the right is lost."""

    def raise_if_lost(self) -> None:
        """Raises RunError if the right is already known to be lost."""


class Folder:
    def __init__(self, location: str | Path) -> None:
        self.written: dict[str, Digest] = {}  # by whole path; shared with subfolders
        self.claim: Claim | None = None  # verified before every change, here and in subfolders
        self._undeleted: set[str] = set()  # shared with subfolders
        if "://" not in str(location):
            self._fs, self.path = LocalFileSystem(), str(Path(location).expanduser().resolve())
            return
        try:
            self._fs, path = fsspec.core.url_to_fs(str(location))
        except (ImportError, ValueError, OSError) as error:
            raise UsageError(
                f"{location} cannot be opened. Check the address, or install its package: {error}"
            ) from None
        if set(path) & set("*?["):
            raise UsageError(f"{location} would be taken for a pattern. Choose a name without *, ? and [.")
        self.path = path.rstrip("/")

    def afresh(self) -> "Folder":
        """The same folder, with no file counted as written."""
        fresh = copy.copy(self)
        fresh.written = {}
        return fresh

    @property
    def is_link(self) -> bool:
        return self.is_local and Path(self.path).is_symlink()

    @property
    def is_local(self) -> bool:
        return isinstance(self._fs, LocalFileSystem)

    @property
    def is_s3(self) -> bool:
        return "s3" in self._fs.protocol

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    def __str__(self) -> str:
        return self.path if self.is_local else self._fs.unstrip_protocol(self.path)

    def __truediv__(self, name: str) -> "Folder":
        child = copy.copy(self)
        child.path = self._at(name)
        return child

    def names(self) -> list[str]:
        """Of its files and folders. None if it is not there."""
        self._fs.invalidate_cache()
        try:
            paths = self._fs.ls(self.path, detail=False)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(path.rstrip("/").rpartition("/")[2] for path in paths if path.rstrip("/") != self.path)

    def size(self, name: str) -> int | None:
        self._fs.invalidate_cache()
        try:
            return self._fs.size(self._at(name))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def read(self, name: str, start: int | None = None, stop: int | None = None) -> bytes:
        return self._fs.cat_file(self._at(name), start=start, end=stop)

    def blocks(self, name: str) -> Iterator[bytes]:
        with self._fs.open(self._at(name), "rb") as file:
            yield from iter(lambda: file.read(_BLOCK), b"")

    def digest(self, name: str) -> Digest:
        checksum, size = xxhash.xxh3_128(), 0
        for block in self.blocks(name):
            checksum.update(block)
            size += len(block)
        return Digest(size, checksum.hexdigest())

    @contextmanager
    def create(self, name: str) -> Iterator[Callable[[Any], None]]:
        """Yields a function that appends bytes. The file is on the disk when this ends."""
        path, checksum, sizes = self._at(name), xxhash.xxh3_128(), []
        self._verify_claim()
        if not self.is_s3:  # where it would try to make the bucket
            self._fs.makedirs(path.rpartition("/")[0], exist_ok=True)
        with self._fs.open(path, "wb") as file:

            def write(data: Any) -> None:
                checksum.update(data)
                sizes.append(len(data))
                file.write(data)

            try:
                yield write
                self._verify_claim()  # again, since a large file takes longer than a lease lasts
            except BaseException:
                if isinstance(file, AbstractBufferedFile):  # closing it would upload what it has
                    file.closed = True
                    with suppress(Exception):
                        file.discard()
                raise
            if self.is_local:
                file.flush()
                os.fsync(file.fileno())
        self._sync(path)
        self.written[path] = Digest(sum(sizes), checksum.hexdigest())

    def write(self, name: str, data: bytes) -> None:
        with self.create(name) as write:
            write(data)

    def read_versioned(self, name: str) -> tuple[bytes, str | None]:
        """A small file, and its ETag on S3. The ETag is read first, so it is never newer than the contents."""
        self._fs.invalidate_cache()
        etag = self._fs.info(self._at(name)).get("ETag") if self.is_s3 else None
        return self.read(name), etag

    def write_if_unchanged(self, name: str, data: bytes, etag: str | None) -> None:
        """Writes a small file, unless S3 has another version than `etag`. None stands for no file.

        Other storage cannot tell, and always writes. Read the file again to learn what it holds.
        """
        if not self.is_s3:
            if self._fs.async_impl:  # an object store, where a file appears whole
                self.write(name, data)
            else:  # a reader must never see half of it
                self.write(partial := f"{name}.{uuid.uuid4().hex}", data)
                self.move(partial, name)
            return
        try:
            self._fs.pipe_file(self._at(name), data, **({"IfMatch": etag} if etag else {"IfNoneMatch": "*"}))
        except OSError as error:
            status = getattr(error.__cause__, "response", {}).get("ResponseMetadata", {}).get("HTTPStatusCode")
            if error.errno == errno.ENOSYS:  # an S3-compatible server without conditional writes
                self.write(name, data)
            elif status not in (409, 412) and not (status == 404 and etag):
                raise

    def record(self, name: str) -> None:
        """Counts in a file that was written some other way."""
        self.written[self._at(name)] = self.digest(name)

    def move(self, name: str, new_name: str) -> None:
        source, target = self._at(name), self._at(new_name)
        self._verify_claim()
        if self.is_local:  # fsspec would take brackets in a path for a pattern
            Path(source).replace(target)
        else:
            self._fs.invalidate_cache()
            for file in self._fs.find(source) if self._fs.isdir(source) else [source]:
                if self.is_s3:  # which cannot rename, and may allow the copy but not the delete
                    self._fs.cp_file(file, target + file.removeprefix(source))
                else:
                    self._fs.mv(file, target + file.removeprefix(source))
            if self.is_s3:
                self.remove(name)
        self._sync(target)
        if source in self.written:
            self.written[target] = self.written.pop(source)

    def remove(self, name: str) -> bool:
        """Removes a file or a folder, if it is there. Returns False if remote storage refuses, and logs the first."""
        path = self._at(name)
        self._verify_claim()
        if self.is_local:
            with suppress(FileNotFoundError):
                if Path(path).is_dir() and not Path(path).is_symlink():
                    shutil.rmtree(path)
                else:
                    Path(path).unlink()
            return True
        self._fs.invalidate_cache()
        with suppress(FileNotFoundError, PermissionError):
            self._fs.rm(path, recursive=True)
        # S3 answers a refused bulk delete with 200 and a list of errors, which s3fs drops.
        self._fs.invalidate_cache()
        if not self._fs.find(path):
            return True
        if not self._undeleted:
            remedy = "Allow s3:DeleteObject there" if self.is_s3 else "Allow deletes there"
            log.warning("The storage refuses to delete %s/%s. %s, or old files will pile up.", self, name, remedy)
        self._undeleted.add(path)
        return False

    def raise_if_taken(self) -> None:
        """Stops a run that has lost this folder to another. It asks no server, so it is cheap at every step."""
        if self.claim:
            self.claim.raise_if_lost()

    def _verify_claim(self) -> None:
        if self.claim:
            self.claim.verify()

    def _at(self, name: str) -> str:
        return f"{self.path}/{name}"

    def _sync(self, path: str) -> None:
        """A file's name survives a power cut only once its folder is flushed."""
        if self.is_local:
            descriptor = os.open(Path(path).parent, os.O_RDONLY)
            with suppress(OSError):  # some network file systems refuse
                os.fsync(descriptor)
            os.close(descriptor)
