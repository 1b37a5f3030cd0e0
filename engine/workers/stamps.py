"""Telling whether another machine sees the very files that this one does, and not others of their names."""

import os
import socket
from collections.abc import Iterable, Iterator
from contextlib import suppress

from headrace.formats.errors import Error
from headrace.formats.source import Ids, Source, overrides
from headrace.runtime.chunk import Chunk
from headrace.runtime.failure import Failure

Stamps = dict[str, tuple[int, int, int] | None]


def stamps_of(paths: Iterable[str]) -> Stamps:
    return {path: _stamp(path) for path in paths}


def _stamp(path: str) -> tuple[int, int, int] | None:
    """A copy can keep a file's size and date, but not its ctime. None for what is no readable file."""
    with suppress(OSError):
        if os.access(path, os.R_OK):
            status = os.stat(path)
            return status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return None


def check(stamps: Stamps) -> None:
    """On the other machine."""
    for path, stamp in stamps.items():
        if (found := _stamp(path)) != stamp:
            raise _not_shared(path, "cannot be read" if found is None else "is another file, or has changed,")


def _not_shared(path: str, how: str, host: str = "") -> Error:
    return Error(
        f"{path} {how} on the Ray node {host or socket.gethostname()}. Mount one shared file system at that "
        "path on every node, or read it on this machine: give on='ray' to later steps only."
    )


def check_failures(chunk: Chunk, host: str) -> None:
    """A file that the user's own code missed on `host`, but that is here, makes no sample bad."""
    for item in chunk.data if chunk.failed else ():
        if type(item) is Failure and isinstance(item.error, FileNotFoundError | PermissionError):
            path = item.error.filename
            if isinstance(path, str | os.PathLike) and _stamp(os.fspath(path)) is not None:
                raise _not_shared(os.fspath(path), "cannot be read", host) from item.error


def lasting_files(source: Source | None) -> Iterable[str]:
    """Files of many records. Any of them bears on the ids, so all are checked before the first chunk."""
    return () if source is None else map(os.fspath, source.data_files())


def files_of(source: Source | None, ids: Ids) -> Iterator[str]:
    """Any other source may have millions, so each is checked when it is read."""
    if source is None or overrides(source, "data_files"):
        return
    try:
        yield from [os.fspath(file) for file, *_ in source.locate(ids)]
    except Exception:  # Reading finds whose error it is.
        if middle := len(ids) // 2:
            yield from files_of(source, ids[:middle])
            yield from files_of(source, ids[middle:])
