"""What the formats share about files: storing their names, and recognising them again."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.formats import urls
from headrace.formats.access import FileAccess
from headrace.formats.columns import Ints
from headrace.formats.folders import Path as Path
from headrace.formats.folders import absolute as absolute
from headrace.formats.remote.addresses import web_names
from headrace.formats.source import Ids, Source, is_ours

_SIZES_SAMPLED = 1000


class PackedStrings:
    """Strings with no NUL in them, in two arrays, which processes can share however many there are."""

    def __init__(self, strings: Iterable[str]) -> None:
        blob, strings = bytearray(b"\0"), iter(strings)
        while block := list(islice(strings, 4096)):
            # A name that is not UTF-8 on disk holds lone surrogates, which must come back as they were.
            blob += ("\0".join(block) + "\0").encode("utf-8", "surrogatepass")
        self.blob = np.frombuffer(blob, np.uint8)
        self._nuls = np.flatnonzero(self.blob == 0)

    def __len__(self) -> int:
        return len(self._nuls) - 1

    def starts(self, ids: Ids) -> Ids:
        """Where each is in `blob`, as a C string."""
        return self._nuls[ids] + 1

    def __getitem__(self, index: int) -> str:
        start, end = self._nuls.item(index), self._nuls.item(index + 1)
        return str(self.blob.data[start + 1 : end], "utf-8", "surrogatepass")

    def take(self, ids: Ids) -> list[str]:
        """The strings with these indices."""
        blob = self.blob.data
        bounds = zip(self._nuls[ids].tolist(), self._nuls[ids + 1].tolist(), strict=True)
        return [str(blob[start + 1 : end], "utf-8", "surrogatepass") for start, end in bounds]

    def __iter__(self) -> Iterator[str]:
        return iter(self.take(np.arange(len(self))))


class FileSet:
    """The `files` argument of a source: a path, a glob, a folder or a list of them. Listed on first use."""

    def __init__(self, files: Path | Iterable[Path], access: FileAccess) -> None:
        self.access = access
        if isinstance(files, str | bytes | os.PathLike) or not isinstance(files, Iterable):
            files = [files]
        patterns = [access.name(each, "files") for file in files for each in web_names(file)]
        if not patterns:
            raise ValueError("files is empty. Give a path, a glob, a folder or a list of them.")
        # A set, or what `Path.glob` yields, comes in another order on another run.
        listed = isinstance(files, Sequence | np.ndarray)
        self._patterns = PackedStrings(patterns if listed else sorted(patterns))

    @cached_property
    def paths(self) -> PackedStrings:
        """Every file, in the order of reading."""
        return PackedStrings(self.access.expand(self._patterns))

    @cached_property
    def sizes(self) -> Ints:
        """The size of each of `paths`."""
        return self.access.sizes(self.paths)

    def fingerprint(self) -> str:
        """A hash of the relative names and the sizes."""
        return digest(relative_names(as_paths(self.paths, self.access)), self.sizes)

    def __repr__(self) -> str:
        first, others = self._patterns[0], len(self._patterns) - 1
        return f"[{first!r}, and {others} more]" if others else repr(first)


def digest(*parts: bytes | NDArray[Any]) -> str:
    """A short hash. Saved states hold it, so it must not change from one release to the next."""
    hasher = hashlib.sha256()
    for part in parts:
        data = memoryview(part if isinstance(part, bytes) else part.data)
        hasher.update(data.nbytes.to_bytes(8, "little"))
        hasher.update(data)
    return hasher.hexdigest()[:16]


def as_paths(names: PackedStrings, access: FileAccess) -> PackedStrings:
    """With URLs spelt as paths, so that a bucket has the fingerprint of its local copy."""
    return PackedStrings(map(urls.as_path, names)) if access.remote else names


def relative_names(paths: PackedStrings) -> bytes:
    """All of `paths`, for a digest. If they are absolute, the folder that holds them all is taken off."""
    blob = paths.blob.tobytes()
    prefix = blob[: blob.index(b"\0", 1)]
    while prefix.startswith(b"\0/"):
        prefix = prefix.rpartition(b"/")[0]
        if blob.count(prefix + b"/") == len(paths):
            return blob.replace(prefix + b"/", b"\0")
    return blob


def sampled_sizes(source: Source) -> Ints:
    """The sizes of evenly spaced files of `source`. Asking for millions would take minutes on a network.

    The others are held to their dates instead, unless a subclass may be making them as it goes.
    """
    if is_ours(type(source).locate) and is_ours(type(source).read):
        source._file_access.versions.begin()
    count = min(len(source), _SIZES_SAMPLED)
    extents = source.locate(np.arange(count) * len(source) // count)
    return source._file_access.sizes([extent.file for extent in extents])
