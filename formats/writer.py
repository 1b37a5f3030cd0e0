"""The base of the writers. A file gets its final name only when it is complete."""

import errno
import logging
import os
import shutil
import stat
import sys
import uuid
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Self

from headrace.formats.paths import Path, absolute

_ACL = "system.posix_acl_access"
_log = logging.getLogger("headrace")


class Writer(ABC):
    """Writes a draft, a file or a folder, under a hidden name. Closing renames it; an error deletes it."""

    def __init__(self, path: Path, *, is_folder: bool = False) -> None:
        """Make the empty draft."""
        self._path = absolute(path, "path")
        if os.path.exists(self._path) and not (os.path.isfile(self._path) or os.path.isdir(self._path)):
            raise ValueError(
                f"{self._path} is a pipe or a device, which a writer would replace. Name a file."
            )
        if os.path.isdir(self._path) and not is_folder:
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), self._path)
        folder, name = os.path.split(self._path)
        self._draft = os.path.join(folder, f".{name[:50]}.{uuid.uuid4().hex[:12]}.draft")
        mode = 0o700 if os.path.exists(self._path) else 0o777  # The file that it replaces may be private.
        with naming(self._path):
            os.makedirs(folder, exist_ok=True)
            if is_folder:
                os.mkdir(self._draft, mode)
            else:
                os.close(os.open(self._draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode & 0o666))
        self._if_dropped = weakref.finalize(self, _abandon, self._draft, self._path, os.getpid())

    @abstractmethod
    def _finish(self) -> None:
        """Write what is left, and close the draft."""

    def _check_open(self) -> None:
        if not self._if_dropped.alive:
            raise ValueError(f"the writer of {self._path} is closed")

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """An error in the block, such as a full disk, closes the writer and deletes the draft."""
        try:
            with naming(self._path):
                yield
        except BaseException as error:
            self.__exit__(error)
            raise

    def close(self) -> None:
        """Finish the file and give it its name. Leaving a `with` block without an error does this.

        Raises:
            OSError: If it cannot be written, as on a full disk. Nothing is then published.
        """
        if self._if_dropped.detach():
            try:
                with naming(self._path):
                    self._finish()
                    _sync(self._draft)  # Otherwise a power cut could leave half a file under the name.
                    copy_permissions(self._path, self._draft)
                    os.replace(self._draft, self._path)
            finally:
                _remove(self._draft)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error is None:
            self.close()
        elif self._if_dropped.detach():
            with suppress(Exception):  # The error from the `with` block is the one to report.
                self._finish()
            _remove(self._draft)


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """An OSError in the block gets `path` as its filename. It would have none, or the draft's."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error


def copy_permissions(old: Path, new: Path) -> None:
    """Give `new` the mode, the ACL, the group and the owner of `old`, if that exists."""
    try:
        status = os.stat(old)
    except OSError:
        return
    mode = stat.S_IMODE(status.st_mode)
    if stat.S_ISDIR(status.st_mode) != os.path.isdir(new):  # Only a folder needs the bits to search it.
        mode = mode & 0o666 | ((mode & 0o444) >> 2 if os.path.isdir(new) else 0)
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(OSError):  # Only root may give a file away, or to a group that it is not in.
            os.chown(new, owner, group)
    if os.stat(new).st_gid != status.st_gid:  # Another group must get no more access than others had.
        mode &= ~0o070 | (mode & 0o007) << 3
    if sys.platform == "linux":
        with suppress(OSError):  # The folder's default ACL may let in users that `old` did not.
            os.removexattr(new, _ACL)
        with suppress(OSError):
            os.setxattr(new, _ACL, os.getxattr(old, _ACL))
    with suppress(OSError):  # Some file systems have no modes.
        os.chmod(new, mode)


def _sync(path: str) -> None:
    for entry in os.listdir(path) if os.path.isdir(path) else ():
        _sync(os.path.join(path, entry))
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove(draft: str) -> None:
    with suppress(OSError):
        shutil.rmtree(draft) if os.path.isdir(draft) else os.unlink(draft)


def _abandon(draft: str, path: str, pid: int) -> None:
    if pid == os.getpid() and os.path.exists(draft):
        _log.warning("%s was not written, because its writer was never closed. Use `with`.", path)
        _remove(draft)
