"""The folder of one disk cache: its manifest, its lock, and the logs of what its records depend on.

`docs/caching.md` lists the files. Every run holds a shared lock on its folder, and a folder is removed only
under an exclusive one. A folder gets its name, and loses it, in one rename.
"""

import errno
import fcntl
import io
import json
import os
import re
import shutil
import stat
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from headrace.formats.columns import Ints
from headrace.formats.errors import FormatError
from headrace.formats.paths import cache_folder, digest
from headrace.ops.cache.segments import write_whole

VERSION = 1

_MANIFEST, _LOCK, _STALE = "manifest.json", "lock", "stale"
_ABANDONED_SECONDS = 3600


class Log(NamedTuple):
    """Some of what a folder's records depend on. A log is on disk before the records that need it."""

    facts: dict[str, str]
    libraries: dict[str, str | None]
    files: dict[str, int]
    """The stamp of each file that the user's code opened or imported."""


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """None if the folder has none that can be read, as one that the first release wrote has not."""
    with suppress(OSError, ValueError):
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        return manifest if isinstance(manifest, dict) and manifest.get("version") == VERSION else None
    return None


def caches_in(path: Path) -> dict[Path, dict[str, Any]]:
    """The manifest of each cache in the folder that was given to `cache`."""
    found = ((each, read_manifest(each)) for each in path.iterdir() if each.suffix != ".tmp")
    return {each: manifest for each, manifest in found if manifest is not None}


def holds_only_caches(path: Path) -> bool:
    """Whether the folder that was given to `cache` has none of the user's own files."""
    names = (each.name for each in path.iterdir())
    return all(re.fullmatch(r"[0-9a-f]{32}(-\d+|\.tmp)?", name) for name in names)


def register(folder: Path) -> None:
    """Leave a link to a cache in the user's cache folder, by which `headrace cache list` finds it."""
    link = Path(cache_folder("caches", digest(os.fsencode(folder := folder.absolute()))))
    with suppress(OSError):
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(folder)


def registered() -> list[Path]:
    """The caches that this user has opened. The links of those that are gone are removed."""
    found = []
    for link in Path(cache_folder("caches")).glob("*"):
        with suppress(OSError):
            if link.exists():
                found.append(link.readlink())
            else:
                link.unlink()
    return found


def number_of(folder: Path) -> int:
    """The folders of one name are numbered in the order in which they were made."""
    number = folder.name.partition("-")[2]
    return int(number) if number.isdecimal() else 0


def unused_seconds(folder: Path) -> float:
    with suppress(OSError):
        return time.time() - (folder / _LOCK).stat().st_mtime
    return 0


def remove(folder: Path, only_if: Callable[[], bool] = lambda: True) -> bool:
    """Remove a cache unless a run has it open, or the file system has no locks to tell that by."""
    try:
        with open(folder / _LOCK, "ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not (os.path.samestat(os.fstat(lock.fileno()), os.stat(lock.name)) and only_if()):
                return False
            folder = folder.rename(_temporary(folder.parent))
    except OSError:
        return False
    shutil.rmtree(folder, ignore_errors=True)
    return True


def remove_abandoned(path: Path) -> None:
    """Remove what a killed program left of a folder that it was making or removing."""
    for folder in path.glob(f"{'[0-9a-f]' * 32}.tmp"):
        with suppress(OSError):
            if time.time() - folder.stat().st_mtime > _ABANDONED_SECONDS:
                remove(folder)


def _temporary(parent: Path) -> Path:
    return parent / f"{uuid.uuid4().hex}.tmp"


class Folder:
    """A cache's folder, which nobody removes while this object has it open."""

    def __init__(self, path: Path) -> None:
        """Raises FileNotFoundError if the folder has been removed."""
        self.path = path
        self._lock: io.FileIO | None = None
        try:
            self._lock = lock = io.FileIO(os.open(path / _LOCK, os.O_RDONLY | os.O_CREAT, self.file_mode))
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EROFS):
                raise
            return  # It is a folder of the first release's, in which we cannot write.
        try:
            with suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(lock, fcntl.LOCK_SH)
            if not os.path.samestat(os.fstat(lock.fileno()), os.stat(path / _LOCK)):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
        except BaseException:
            lock.close()
            raise

    @staticmethod
    def draft(parent: Path, readers: Callable[[int], int]) -> "Folder":
        """A new folder, for `publish` to name. `readers` gives the permissions for its group."""
        (path := _temporary(parent)).mkdir()
        try:
            _restrict(path, readers)
            return Folder(path)
        except BaseException:
            shutil.rmtree(path, ignore_errors=True)
            raise

    def publish(self, path: Path) -> bool:
        """False if another program has just made a folder of that name."""
        try:
            self.path = self.path.rename(path)
        except OSError as error:
            if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):
                raise
            return False
        return True

    def restrict(self, readers: Callable[[int], int]) -> None:
        _restrict(self.path, readers)

    def close(self) -> None:
        if self._lock is not None:
            self._lock.close()

    def remove_if_empty(self) -> bool:
        """Close it, and remove it if it has no records and no other run has it open."""
        self.close()
        return not self.segments() and remove(self.path, lambda: not self.segments())

    def discard(self) -> None:
        """Remove a draft."""
        self.close()
        shutil.rmtree(self.path, ignore_errors=True)

    @property
    def file_mode(self) -> int:
        """Its files are as readable as the folder."""
        return stat.S_IMODE(self.path.stat().st_mode) & 0o666

    def segments(self) -> list[Path]:
        return list(self.path.glob("*.segment"))

    def note_use(self) -> None:
        with suppress(OSError):
            os.utime(self.path / _LOCK)

    def seeds(self) -> set[str]:
        """The digests of the seeds under which its steps have drawn."""
        return {path.stem for path in self.path.glob("*.seed")}

    def add_seeds(self, digest: str) -> None:
        self._write(f"{digest}.seed", b"")

    def is_marked_stale(self) -> bool:
        return (self.path / _STALE).exists()

    def mark_stale(self) -> None:
        """For a folder whose samples differ from new ones, which no log shows."""
        with suppress(OSError):
            self._write(_STALE, b"")

    def write_manifest(self, manifest: dict[str, Any]) -> None:
        self._write(_MANIFEST, json.dumps({"version": VERSION, **manifest}, indent=2).encode())

    def logs(self) -> Iterator[Log]:
        for path in self.path.glob("*.seen"):
            try:
                yield Log(**json.loads(path.read_bytes()))
            except (ValueError, TypeError):
                raise FormatError(f"{path} is damaged") from None

    def add_log(self, log: Log) -> Path:
        return self._write(f"{uuid.uuid4().hex}.seen", json.dumps(log._asdict()).encode())

    def project(self) -> dict[str, int]:
        """The stamps of the user's modules when the cache was last used."""
        with suppress(OSError, ValueError):
            return dict(json.loads((self.path / "project.json").read_bytes()))
        return {}

    def write_project(self, stamps: dict[str, int]) -> None:
        with suppress(OSError):
            self._write("project.json", json.dumps(stamps).encode())

    def array(self, name: str) -> Ints | None:
        with suppress(OSError, ValueError, EOFError):
            return np.asarray(np.load(self.path / f"{name}.npy"))
        return None

    def write_array(self, name: str, array: Ints) -> None:
        np.save(data := io.BytesIO(), array)
        self._write(f"{name}.npy", data.getvalue())

    def link(self, path: Path) -> None:
        """Add another folder's file, which never changes."""
        try:
            os.link(path, self.path / path.name)
        except OSError:  # The file system has no hard links, or the file is another user's.
            shutil.copyfile(path, self.path / path.name)

    def _write(self, name: str, data: bytes) -> Path:
        return write_whole(self.path, self.file_mode, data, name)


def _restrict(path: Path, readers: Callable[[int], int]) -> None:
    status = path.stat()
    mode = stat.S_IMODE(status.st_mode)
    if (allowed := mode & (readers(status.st_gid) | stat.S_ISGID)) != mode:
        with suppress(PermissionError, NotImplementedError):  # It is another user's, or has no modes.
            path.chmod(allowed)
