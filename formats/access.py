"""The one place that tells a path from a URL. Formats list, measure and read their files through it."""

import io
import os
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING, Any, BinaryIO, TypeAlias

import numpy as np

from headrace.formats import folders, urls
from headrace.formats.detect import HEAD_BYTES
from headrace.formats.folders import Path
from headrace.formats.remote.addresses import Addresses
from headrace.formats.source import Extent, Ids
from headrace.formats.storage.contents import Contents, read_extent
from headrace.formats.storage.versions import Versions

if TYPE_CHECKING:
    from headrace.formats.remote.client import Client
    from headrace.formats.remote.copies import Copies
    from headrace.formats.remote.fetch import Fetch
    from headrace.formats.storage.extents import Bytes, Extents

StorageOptions: TypeAlias = Mapping[str, Any] | None

_STAMPED_BYTES = 16 << 10


class FileAccess:
    """One source's way to its files, each as it was first found.

    It alone holds their secrets, and a disk cache's name leaves it out.
    """

    def __init__(self, options: StorageOptions = None, title: str = "") -> None:
        """The local copy is named after `title`, or else after the first name that is given."""
        if not isinstance(options, Mapping | None):
            raise ValueError(f"storage_options must be a dict, not a {type(options).__name__}")
        self._options, self._title = dict(options or {}), title
        self._cap = self._options.pop("local_copy", None) or 0
        if not isinstance(self._cap, Real) or isinstance(self._cap, bool) or not float(self._cap) >= 0:
            raise ValueError(f"local_copy must be a number of bytes, such as 50e9, not {self._cap!r}")
        self._addresses = Addresses()
        self.versions = Versions()
        self.remote = False
        """One of the names is a URL."""

    def name(self, path: Path, argument: str) -> str:
        """What to call a path or a URL that the user gave: absolute, and with no secret in it."""
        if url := urls.typed(path):
            name = self._addresses.name(url, argument)
            self.remote = True
        else:
            name = folders.absolute(path, argument)
        self._title = self._title or name
        return name

    @cached_property
    def _client(self) -> "Client":
        from headrace.formats.remote.client import Client

        return Client(self._options, self._addresses)

    @cached_property
    def _copies(self) -> "Copies | None":
        from headrace.formats.paths import digest
        from headrace.formats.remote.copies import Copies

        folder = folders.cache_folder("copies", digest(os.fsencode(self._title)))
        return Copies(folder, self._cap) if self._cap else None

    def expand(self, patterns: Iterable[str]) -> Iterable[str]:
        """The files of each path, glob or folder in turn, sorted."""
        self._learn(patterns)
        for pattern in patterns:
            yield from (
                folders.with_braces(pattern, self._objects)
                if urls.is_url(pattern)
                else folders.expand(pattern)
            )

    def _objects(self, patterns: list[str]) -> list[str]:
        from headrace.formats.remote import listing

        self._learn(patterns)
        return [url for pattern in patterns for url in listing.expand(self._client, pattern)]

    def walk(self, folder: str) -> Iterable[tuple[str, list[str]]]:
        """Each folder from `folder` down and the names of its files, in no order, less hidden ones."""
        from headrace.formats.remote import listing

        return listing.walk(self._client, folder) if urls.is_url(folder) else folders.walk(folder)

    def is_file(self, path: str) -> bool:
        """Whether there is a file or an object of this name."""
        return not self._learn([path]) if urls.is_url(path) else os.path.isfile(path)

    def size(self, path: str) -> int:
        """From now on, the file or object is held to the version that has this size."""
        if urls.is_url(path):
            return self._client.stamp(path).size
        return self._status(path).st_size

    def _status(self, path: Path) -> os.stat_result:
        self.versions.note(os.fsdecode(path), status := os.stat(path))
        return status

    def sizes(self, paths: Iterable[Any]) -> Ids:
        """0 for one that is missing: the error comes when it is read, where it costs one sample."""
        missing = self._learn(paths)

        def size(path: str) -> int:
            try:
                return 0 if path in missing else self.size(path)
            except OSError:
                return 0

        return np.fromiter(map(size, paths), np.int64)

    def dates(self, paths: Sequence[Any]) -> list[str]:
        """For a disk cache's name: when each file that exists was written, or an object and its version."""
        missing = self._learn(paths)
        return [
            f"{self.identity(path)} {self._client.version(path)}"
            if urls.is_url(path)
            else str(self._status(path).st_mtime_ns)
            for path in paths
            if (path not in missing if urls.is_url(path) else os.path.exists(path))
        ]

    def identity(self, path: str) -> str:
        """The same by whatever link or signature the file is reached."""
        return self._addresses.identity(path) if urls.is_url(path) else os.path.realpath(path)

    def version(self, path: str) -> bytes:
        """For a saved index. Dates can miss a quick rewrite, which first bytes do not."""
        if urls.is_url(path):
            return self._client.version(path).encode()
        contents = self.contents(path)
        status, head = contents.status, contents.read(0, _STAMPED_BYTES)
        return b"%d %d %d %d" % (status.st_size, status.st_mtime_ns, status.st_ctime_ns, zlib.crc32(head))

    def _learn(self, paths: Iterable[Any]) -> Mapping[str, OSError]:
        found = [path for path in paths if urls.is_url(path)]
        return self._client.learn(found) if found else {}

    def fetch(self, extents: Iterable[Extent]) -> "Fetch":
        """The reads of these extents, ready to be run side by side on a loop."""
        from headrace.formats.remote.fetch import Fetch

        return Fetch(self._client, self._copies, extents, self.versions)

    def read(self, extents: Sequence[Extent], *, here: bool = False) -> list[bytes]:
        """With `here`, requests are made in turn by this thread, and need no other."""
        if not any(urls.is_url(extent[0]) for extent in extents):
            return [read_extent(extent, self.versions) for extent in extents]
        from headrace.formats.remote.fetch import all_read

        fetch = self.fetch(extents)
        fetch.run_here() if here else fetch.wait()
        return all_read(fetch.records())

    def read_into(self, data: "Bytes", starts: Ids, extents: "Extents") -> None:
        """Put each extent at its start in `data`."""
        if self.remote:
            for start, record in zip(starts.tolist(), self.read([*extents]), strict=True):
                data.data[start : start + len(record)] = record
        else:
            from headrace.formats.storage.pread import read_into  # It loads Numba.

            read_into(data, starts, extents, self.versions)

    def heads(self, paths: Sequence[str]) -> list[bytes]:
        """Enough of the start of each file to tell its kind."""
        if not self.remote:
            return [self.contents(path).read(0, HEAD_BYTES) for path in paths]
        return self.read([Extent(path, 0, min(self.size(path), HEAD_BYTES)) for path in paths])

    def contents(self, path: str, *, here: bool = False) -> Contents:
        """Its bytes by offset. `here` is as for `read`."""
        if not urls.is_url(path):
            return Contents(path, self.versions)
        from headrace.formats.remote.objects import ObjectContents

        def fetch(offset: int, length: int) -> bytes:
            return self.read([Extent(path, offset, length)], here=here)[0]

        return ObjectContents(path, self.size(path), fetch, hops=here)

    def reader(self, path: str) -> Callable[[int, int], bytes]:
        """`contents(path).read`, with no file open between calls."""
        if urls.is_url(path):
            return self.contents(path).read
        return lambda offset, length: self.contents(path).read(offset, length)

    def open(self, path: str) -> BinaryIO:
        """A file object, for libraries that want one."""
        from headrace.formats.remote.objects import Stream

        # h5py reads under its lock, which any thread that we waited for might need, to collect garbage.
        return io.BufferedReader(Stream(self.contents(path, here=True)))
