"""What the formats share about files: finding them, storing their names, and recognising them again."""

import errno
import glob
import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from headrace.formats.errors import FormatError
from headrace.formats.source import Ids, Source

Path: TypeAlias = str | os.PathLike[str]

IMAGE_EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".gif"),
    *(".bmp", ".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm"),
)

# What operating systems and file servers leave among people's data, besides names that start with a dot.
_LITTER = frozenset({"__MACOSX", "Thumbs.db", "desktop.ini", "lost+found", "@eaDir"})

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
        return self.take(np.array([index]))[0]

    def take(self, ids: Ids) -> list[str]:
        blob = self.blob.data
        bounds = zip(self._nuls[ids].tolist(), self._nuls[ids + 1].tolist(), strict=True)
        return [str(blob[start + 1 : end], "utf-8", "surrogatepass") for start, end in bounds]

    def __iter__(self) -> Iterator[str]:
        return iter(self.take(np.arange(len(self))))


class FileSet:
    """The `files` argument of a source: a path, a glob, a folder or a list of them. Listed on first use."""

    def __init__(self, files: Path | Iterable[Path]) -> None:
        if isinstance(files, str | bytes | os.PathLike) or not isinstance(files, Iterable):
            files = [files]
        patterns = [absolute(file, "files") for file in files]
        if not patterns:
            raise ValueError("files is empty. Give a path, a glob, a folder or a list of them.")
        # A set, or what `Path.glob` yields, comes in another order on another run.
        listed = isinstance(files, Sequence | np.ndarray)
        self._patterns = PackedStrings(patterns if listed else sorted(patterns))

    @cached_property
    def paths(self) -> PackedStrings:
        return PackedStrings(path for pattern in self._patterns for path in _expand(pattern))

    @cached_property
    def sizes(self) -> NDArray[np.int64]:
        return np.fromiter(map(_size, self.paths), np.int64)

    def fingerprint(self) -> str:
        return digest(relative_names(self.paths), self.sizes)

    def __repr__(self) -> str:
        (first,), others = self._patterns.take(np.array([0])), len(self._patterns) - 1
        return f"[{first!r}, and {others} more]" if others else repr(first)


def absolute(path: Path, argument: str) -> str:
    """`path` as it will still be found after a change of working directory."""
    name = os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else ""
    if not name or "\0" in name:
        raise ValueError(f"{argument} must be a path, not {path!r}.")
    name = os.path.expanduser(name)
    # Not `abspath`: it folds "link/..", which is not where the system goes when `link` is a symlink.
    parts = (name if name.startswith("/") else f"{os.getcwd()}/{name}").split("/")
    return "/" + "/".join([part for part in parts if part not in ("", ".")])


def walk(folder: str, above: tuple[tuple[int, int], ...] = ()) -> Iterator[tuple[str, list[str]]]:
    """Each folder from `folder` down and the names of its files, in no order, with hidden ones left out.

    Symlinks are followed, except back to a folder above. One that leads nowhere counts as a file.
    """
    status = os.stat(folder)
    identity = (status.st_dev, status.st_ino)
    if identity in above:
        return
    names, subfolders = [], []
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith(".") or entry.name in _LITTER:
                continue
            # Unlike `isdir`, the entry's own methods raise on a symlink to itself.
            if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
                subfolders.append(entry.path)
            elif entry.is_symlink() or entry.is_file():
                names.append(entry.name)
    yield folder, names
    for subfolder in subfolders:
        yield from walk(subfolder, (*above, identity))


def digest(*parts: bytes | NDArray[Any]) -> str:
    """A short hash. Saved states hold it, so it must not change from one release to the next."""
    hasher = hashlib.sha256()
    for part in parts:
        data = memoryview(part if isinstance(part, bytes) else part.data)
        hasher.update(data.nbytes.to_bytes(8, "little"))
        hasher.update(data)
    return hasher.hexdigest()[:16]


def relative_names(paths: PackedStrings) -> bytes:
    """All of `paths`, for a digest. If they are absolute, the folder that holds them all is taken off."""
    blob = paths.blob.tobytes()
    prefix = blob[: blob.index(b"\0", 1)]
    while prefix.startswith(b"\0/"):
        prefix = prefix.rpartition(b"/")[0]
        if blob.count(prefix + b"/") == len(paths):
            return blob.replace(prefix + b"/", b"\0")
    return blob


def sampled_sizes(source: Source) -> NDArray[np.int64]:
    """The sizes of evenly spaced files of `source`. Asking for millions would take minutes on a network."""
    count = min(len(source), _SIZES_SAMPLED)
    extents = source.locate(np.arange(count) * len(source) // count)
    return np.array([_size(extent.file) for extent in extents], np.int64)


def _size(path: Path) -> int:
    try:
        return os.stat(path).st_size
    except OSError:
        return 0  # The error comes when the file is read, where it costs one sample and not the run.


def _expand(pattern: str) -> list[str]:
    if os.path.isfile(pattern):
        paths = [pattern]
    elif os.path.isdir(pattern):
        paths = [os.path.join(folder, name) for folder, names in walk(pattern) for name in names]
    elif os.path.exists(pattern):
        raise FormatError(
            f"{pattern} is a pipe or a device, which cannot be read by offset. "
            "Save it to a file, or give Pipeline a generator that reads it."
        )
    else:
        paths = list(set(_match("/", *pattern[1:].split("/"))))
    if not paths:
        raise FileNotFoundError(errno.ENOENT, "No file was found", pattern)
    return sorted(paths)


def _match(folder: str, part: str, *rest: str) -> Iterator[str]:
    """A glob, a part at a time: a folder named "[2024]" is then itself, and "**" ends on a symlink cycle."""
    if part == "**":
        found, rest = [path for path, _ in walk(folder)], rest or ("*",)
    elif os.path.exists(os.path.join(folder, part)):
        found = [os.path.join(folder, part)]
    else:
        names = glob.glob(part, root_dir=folder)
        found = [os.path.join(folder, name) for name in names if name not in _LITTER]
    for path in found:
        if rest and os.path.isdir(path):
            yield from _match(path, *rest)
        elif not rest and (os.path.isfile(path) or not os.path.exists(path)):  # Or a dangling symlink.
            yield path
