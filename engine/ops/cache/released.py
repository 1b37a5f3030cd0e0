"""The first release's disk caches. Such a folder has only segments, so dates must tell what has changed.

A file counts as changed if its ctime, which no program can set, is later than the folder's first segment.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.formats import urls
from headrace.ops.cache import folders
from headrace.ops.cache.digest import digest
from headrace.ops.cache.folders import Folder


def path_of(parent: Path, cache_key: Any) -> Path | None:
    """Where the release kept this cache. The name is slow to compute, so None if `parent` has no such."""
    unadopted = (each for each in parent.glob("?" * 32) if folders.read_manifest(each) is None)
    if any(re.fullmatch("[0-9a-f]*", each.name) for each in unadopted):
        return parent / digest(cache_key, "release")
    return None


def unadopted(path: Path | None, stack: ExitStack) -> Folder | None:
    """The folder, open until `stack` closes, if it has records and no manifest."""
    if path is not None and folders.read_manifest(path) is None:
        with suppress(FileNotFoundError):
            stack.callback((folder := Folder(path)).close)
            return folder if folder.segments() else None
    return None


def written_ns(folder: Folder) -> int | None:
    """When the release began to write the folder's records, or None if the folder has none of those."""
    if (manifest := folders.read_manifest(folder.path)) is None:
        return min(path.stat().st_mtime_ns for path in folder.segments())
    return manifest.get("released_ns")


def are_newer(paths: Iterable[str], time_ns: int) -> NDArray[np.bool_]:
    """Which local files were written, replaced or removed after a time."""
    return np.fromiter((_is_newer(path, time_ns) for path in paths), bool)


def newer_like(opened: Iterable[str], time_ns: int) -> str | None:
    """A file that is newer than `time_ns`, among those that the steps may have read.

    The release kept no log, so the files that the compared samples `opened` stand for all the others. Several
    with one extension stand for every file that has it, under the folder that holds them all.
    """
    by_extension = defaultdict(list)
    for path in filter(os.path.isfile, map(os.path.abspath, opened)):
        by_extension[os.path.splitext(path)[1]].append(path)
    for extension, paths in by_extension.items():
        alone = len(paths) == 1 or extension == ".py"
        for path in paths if alone else _files_under(os.path.commonpath(paths), extension):
            if _is_newer(path, time_ns):
                return path
    return None


def _files_under(top: str, extension: str) -> Iterator[str]:
    seen = set()
    for folder, inner, names in os.walk(top, followlinks=True):
        if (real := os.path.realpath(folder)) in seen or folders.read_manifest(Path(folder)) is not None:
            inner.clear()  # A link has led back here, or the folder is a cache.
        else:
            seen.add(real)
            yield from (f"{folder}/{name}" for name in names if os.path.splitext(name)[1] == extension)


def _is_newer(path: str, time_ns: int) -> bool:
    try:
        return os.stat(path).st_ctime_ns > time_ns
    except OSError:
        return not urls.is_url(path)
