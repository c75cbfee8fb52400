"""A folder on any of fsspec's file systems, which takes the checksum of every file as it is written."""

import copy
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import fsspec
import xxhash
from fsspec.implementations.local import LocalFileSystem

from rlcore.errors import UsageError

_BLOCK = 2**24  # bytes read at a time


class Digest(NamedTuple):
    bytes: int
    xxh3_128: str


class Folder:
    def __init__(self, location: str | Path) -> None:
        self.written: dict[str, Digest] = {}  # by whole path; shared with subfolders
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
        if "s3" not in self._fs.protocol:  # where it would try to make the bucket
            self._fs.makedirs(path.rpartition("/")[0], exist_ok=True)
        with self._fs.open(path, "wb") as file:

            def write(data: Any) -> None:
                checksum.update(data)
                sizes.append(len(data))
                file.write(data)

            yield write
            if self.is_local:
                file.flush()
                os.fsync(file.fileno())
        self._sync(path)
        self.written[path] = Digest(sum(sizes), checksum.hexdigest())

    def write(self, name: str, data: bytes) -> None:
        with self.create(name) as write:
            write(data)

    def record(self, name: str) -> None:
        """Counts in a file that was written some other way."""
        self.written[self._at(name)] = self.digest(name)

    def move(self, name: str, new_name: str) -> None:
        source, target = self._at(name), self._at(new_name)
        if self.is_local:  # fsspec would take brackets in a path for a pattern
            Path(source).replace(target)
        else:
            self._fs.invalidate_cache()
            for file in self._fs.find(source) if self._fs.isdir(source) else [source]:
                self._fs.mv(file, target + file.removeprefix(source))
        self._sync(target)
        if source in self.written:
            self.written[target] = self.written.pop(source)

    def remove(self, name: str) -> None:
        """A file or a folder, if it is there."""
        path = self._at(name)
        self._fs.invalidate_cache()
        with suppress(FileNotFoundError):
            if not self.is_local:
                self._fs.rm(path, recursive=True)
            elif Path(path).is_dir() and not Path(path).is_symlink():
                shutil.rmtree(path)
            else:
                Path(path).unlink()

    def _at(self, name: str) -> str:
        return f"{self.path}/{name}"

    def _sync(self, path: str) -> None:
        """A file's name survives a power cut only once its folder is flushed."""
        if self.is_local:
            descriptor = os.open(Path(path).parent, os.O_RDONLY)
            with suppress(OSError):  # some network file systems refuse
                os.fsync(descriptor)
            os.close(descriptor)
