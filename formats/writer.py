"""What the writers share: nothing has its final name until it is whole."""

import logging
import os
import shutil
import uuid
import weakref
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Self

from headrace.formats.paths import Path, absolute

_log = logging.getLogger("headrace")


class Writer(ABC):
    """Writes a draft, a file or a folder, under a hidden name. Closing renames it; an error deletes it."""

    def __init__(self, path: Path) -> None:
        self._path = absolute(path, "path")
        if os.path.exists(self._path) and not (os.path.isfile(self._path) or os.path.isdir(self._path)):
            raise ValueError(
                f"{self._path} is a pipe or a device, which a writer would replace. Name a file."
            )
        folder, name = os.path.split(self._path)
        os.makedirs(folder, exist_ok=True)
        self._draft = os.path.join(folder, f".{name[:50]}.{uuid.uuid4().hex[:12]}.draft")
        self._if_dropped = weakref.finalize(self, _abandon, self._draft, self._path, os.getpid())

    @abstractmethod
    def _finish(self) -> None:
        """Write what is left, and close the draft."""

    def _check_open(self) -> None:
        if not self._if_dropped.alive:
            raise ValueError(f"the writer of {self._path} is closed")

    def close(self) -> None:
        """Publish what was written."""
        if self._if_dropped.detach():
            try:
                self._finish()
                _sync(self._draft)  # Or a power cut could leave the name on half a file.
                os.replace(self._draft, self._path)
            finally:
                _remove(self._draft)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error is None:
            self.close()
        elif self._if_dropped.detach():
            with suppress(Exception):  # The block's own error says more.
                self._finish()
            _remove(self._draft)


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
