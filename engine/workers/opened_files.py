"""The files that workers open while they read ahead, since the program may rewrite one before it is due."""

import io
import os
import pickle
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from headrace.dependencies import file_mark
from headrace.memory.region import anonymous_file

Address = tuple[str, os.stat_result]

_EVENTS = frozenset({"open", "os.listdir", "os.scandir", "sqlite3.connect"})

_log: int | None = None
_hooked = False


class OpenedFiles:
    """A log of paths, each with its file's mark. Workers add to it only while it is not empty."""

    def __init__(self) -> None:
        self._file = io.FileIO(number := anonymous_file("opened"), "r+")
        self.address: Address = f"/proc/{os.getpid()}/fd/{number}", os.fstat(number)

    def start(self) -> None:
        os.pwrite(self._file.fileno(), pickle.dumps(("", file_mark(""))), 0)

    def have_changed(self) -> bool:
        """Whether any is not as a worker found it. This also empties the log."""
        self._file.seek(0)
        log, entries = io.BytesIO(self._file.readall()), set()
        self._file.truncate(0)
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                entries.add(pickle.load(log))
        return any(file_mark(path) != mark for path, mark in entries)

    def close(self) -> None:
        self._file.close()


class Recorder:
    """A worker's end of the log. It sees what Python opens, and not what a library's native code does."""

    def __init__(self, address: Address | None = None) -> None:
        self._log: int | None = None
        if address is not None:
            with suppress(OSError):
                found = os.open(address[0], os.O_PATH)
                weakref.finalize(self, os.close, found)
                if os.path.samestat(os.fstat(found), address[1]):  # A closed run's number is used again.
                    self._log = os.open(f"/proc/self/fd/{found}", os.O_WRONLY | os.O_APPEND)
                    weakref.finalize(self, os.close, self._log)

    @contextmanager
    def recording(self) -> Iterator[None]:
        global _log, _hooked
        if self._log is not None and os.fstat(self._log).st_size:
            if not _hooked:  # A hook cannot be removed, so a worker that never reads ahead has none.
                sys.addaudithook(_audit)
            _log, _hooked = self._log, True
        try:
            yield
        finally:
            _log = None


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _EVENTS and (log := _log) is not None and isinstance(arguments[0], str | bytes | os.PathLike):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        imports = sys._getframe(1).f_code.co_filename.startswith("<frozen importlib")
        if not (writes or imports) and os.fstat(log).st_size:
            os.write(log, pickle.dumps((path := os.fsdecode(arguments[0]), file_mark(path))))
