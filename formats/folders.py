"""Finding local files: paths, folders and globs."""

import errno
import glob
import os
from collections.abc import Iterator
from typing import TypeAlias

from headrace.formats import urls
from headrace.formats.errors import FormatError

Path: TypeAlias = str | os.PathLike[str]

# What operating systems and file servers leave among people's data, besides names that start with a dot.
LITTER = frozenset({"__MACOSX", "Thumbs.db", "desktop.ini", "lost+found", "@eaDir"})


def is_hidden(name: str) -> bool:
    """Whether listings pass over this name."""
    return name.startswith(".") or name in LITTER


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
    if urls.ANY_SCHEME.match(name):
        raise ValueError(
            f"{argument} must be local, not the URL {urls.scrubbed(name)!r}. "
            "Databases and writers need a file system: copy the data to or from the store yourself."
        )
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


def expand(pattern: str) -> list[str]:
    """The files of an absolute path, glob or folder, sorted."""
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
        found = [os.path.join(folder, name) for name in names if name not in LITTER]
    for path in found:
        if rest and os.path.isdir(path):
            yield from _match(path, *rest)
        elif not rest and (os.path.isfile(path) or not os.path.exists(path)):  # Or a dangling symlink.
            yield path
