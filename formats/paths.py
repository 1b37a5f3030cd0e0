"""Local paths: finding files by folder, glob and braces, and storing and hashing their names."""

import errno
import glob
import hashlib
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice, product
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from headrace.formats import urls
from headrace.formats.errors import FormatError

Path: TypeAlias = str | os.PathLike[str]

# Files that operating systems and file servers add to a folder, besides those that start with a dot.
LITTER = frozenset({"__MACOSX", "Thumbs.db", "desktop.ini", "lost+found", "@eaDir"})

_BRACES = re.compile(r"\{(\d{1,18}\.\.\d{1,18}(?:\.\.[1-9]\d{0,17})?|[^{},]*(?:,[^{},]*)+)\}")
_MAX_NAMES = 1_000_000
_STRINGS_AT_ONCE = 4096


def is_hidden(name: str) -> bool:
    """Whether listings pass over this name."""
    return name.startswith(".") or name in LITTER


def without_sidecars(files: Iterable[str], given: Iterable[str], sidecars: str) -> list[str]:
    """The `files` whose names do not match `sidecars`, unless one of the `given` paths spells the name.

    A folder's name counts too if it starts with `_`, as that of Spark's `_temporary` does.
    """
    spelt = {part for path in given for part in path.split("/")}

    def is_sidecar(file: str) -> bool:
        *folders, name = file.split("/")
        names = [name, *(folder for folder in folders if folder.startswith("_") and "=" not in folder)]
        return any(each not in spelt and re.fullmatch(sidecars, each) for each in names)

    return [file for file in files if not is_sidecar(file)]


def is_file_struct(value: object) -> bool:
    """Whether it is Hugging Face's struct for an image or an audio file."""
    return isinstance(value, dict) and value.keys() == {"bytes", "path"}


def file_in(struct: Any) -> bytes | None:
    """The file in such a struct: its `bytes`, or else those at its `path`."""
    data: bytes | None = struct["bytes"]
    if data is not None or not struct["path"]:
        return data
    with open(struct["path"], "rb") as file:
        return file.read()


def cache_folder(*names: str) -> str:
    """A path in our part of the user's cache folder. It may not exist yet."""
    return os.path.join(
        os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "headrace", *names
    )


def absolute(path: Path, argument: str) -> str:
    """`path` as it will still be found after a change of working directory."""
    name = os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else ""
    if not name or "\0" in name:
        raise ValueError(f"{argument} must be a path, not {urls.scrubbed(repr(path))}.")
    urls.check_local(name, argument)
    name = os.path.expanduser(name)
    # `abspath` would drop "link/..", which leads elsewhere if `link` is a symlink.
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
            if is_hidden(entry.name):
                continue
            # Unlike `isdir`, the entry's own methods raise on a symlink to itself.
            if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
                subfolders.append(entry.path)
            elif entry.is_symlink() or entry.is_file():
                names.append(entry.name)
    yield folder, names
    for subfolder in subfolders:
        yield from walk(subfolder, (*above, identity))


def braces(pattern: str) -> list[str]:
    """The names that `{000..127}`, `{0..8..2}` and `{train,val}` stand for, in a shell's order."""
    parts = _BRACES.split(pattern)
    choices = [_choices(part) if at % 2 else ([part], 0) for at, part in enumerate(parts)]
    if math.prod(len(values) for values, _ in choices) > _MAX_NAMES:
        raise ValueError(f"{urls.scrubbed(pattern)} stands for more than the limit of {_MAX_NAMES:,} names.")
    texts = ([str(value).zfill(width) for value in values] for values, width in choices)
    return list(map("".join, product(*texts)))


def _choices(text: str) -> tuple[list[str] | range, int]:
    """What one pair of braces holds, and the width that zeros pad it to."""
    if "," in text:
        return text.split(","), 0
    first, last, step = [*text.split(".."), "1"][:3]
    padded = any(len(end) > 1 and end.startswith("0") for end in (first, last))
    sign = 1 if int(first) <= int(last) else -1
    return range(int(first), int(last) + sign, sign * int(step)), padded * max(len(first), len(last))


def with_braces(pattern: str, find: Callable[[list[str]], list[str]], folder: str = "") -> list[str]:
    """The files that `find` gives for a pattern. Braces after `folder` expand unless a name has them."""
    try:
        return find([pattern])
    except (FileNotFoundError, PermissionError):  # A store that may not be listed refuses unknown keys.
        if (names := [folder + name for name in braces(pattern[len(folder) :])]) == [pattern]:
            raise
    return find(names)


def expand(pattern: str) -> list[str]:
    """The files of an absolute path, glob or folder, sorted. With braces, those of each name in turn."""
    folder = os.path.dirname(pattern)
    while "{" in folder and not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    return with_braces(pattern, lambda names: [path for name in names for path in _find(name)], folder)


def _find(pattern: str) -> list[str]:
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
    """Match a glob a part at a time, so that a folder "[2024]" matches itself and "**" survives a cycle."""
    if part == "**":
        found, rest = [path for path, _ in walk(folder)], rest or ("*",)
    elif os.path.exists(os.path.join(folder, part)):
        found = [os.path.join(folder, part)]
    else:
        names = glob.glob(part, root_dir=folder)
        found = [os.path.join(folder, name) for name in names if name not in LITTER]
    for path in found:
        if rest and os.path.isdir(path):
            yield from _match(path, *rest)
        elif not rest and (os.path.isfile(path) or not os.path.exists(path)):  # Or a dangling symlink.
            yield path


class PackedStrings:
    """Strings with no NUL in them, in two arrays, which processes can share however many there are."""

    def __init__(self, strings: Iterable[str]) -> None:
        blob, strings = bytearray(b"\0"), iter(strings)
        while block := list(islice(strings, _STRINGS_AT_ONCE)):
            # A name that is not UTF-8 on disk holds lone surrogates, which must come back as they were.
            blob += ("\0".join(block) + "\0").encode("utf-8", "surrogatepass")
        self.blob = np.frombuffer(blob, np.uint8)
        self._nuls = np.flatnonzero(self.blob == 0)

    def __len__(self) -> int:
        return len(self._nuls) - 1

    def starts(self, ids: int | NDArray[np.int64]) -> NDArray[np.int64]:
        """The offset in `blob` of each string, which ends in a NUL as C expects."""
        return self._nuls[ids] + 1

    def __getitem__(self, index: int) -> str:
        start, end = self._nuls.item(index), self._nuls.item(index + 1)
        return str(self.blob.data[start + 1 : end], "utf-8", "surrogatepass")

    def take(self, ids: NDArray[np.int64]) -> list[str]:
        """The strings with these indices."""
        blob = self.blob.data
        bounds = zip(self._nuls[ids].tolist(), self._nuls[ids + 1].tolist(), strict=True)
        return [str(blob[start + 1 : end], "utf-8", "surrogatepass") for start, end in bounds]

    def __iter__(self) -> Iterator[str]:
        for start in range(0, len(self), _STRINGS_AT_ONCE):
            first, last = self._nuls[[start, min(start + _STRINGS_AT_ONCE, len(self))]].tolist()
            yield from str(self.blob.data[first + 1 : last], "utf-8", "surrogatepass").split("\0")


def relative_names(paths: PackedStrings) -> bytes:
    """All of `paths`, for a digest. If they are absolute, the folder that holds them all is taken off."""
    blob = paths.blob.tobytes()
    prefix = blob[: blob.index(b"\0", 1)]
    while prefix.startswith(b"\0/"):
        prefix = prefix.rpartition(b"/")[0]
        if blob.count(prefix + b"/") == len(paths):
            return blob.replace(prefix + b"/", b"\0")
    return blob


def digest(*parts: bytes | NDArray[Any]) -> str:
    """A short hash. Saved states hold it, so it must not change from one release to the next."""
    hasher = hashlib.sha256()
    for part in parts:
        data = memoryview(part if isinstance(part, bytes) else part.data)
        hasher.update(data.nbytes.to_bytes(8, "little"))
        hasher.update(data)
    return hasher.hexdigest()[:16]


def number_of(text: str) -> int:
    """A 64-bit hash. The names of saved indexes and copies depend on it."""
    data = hashlib.blake2b(text.encode("utf-8", "surrogatepass"), digest_size=8).digest()
    return int.from_bytes(data, "little", signed=True)
