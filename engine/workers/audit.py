"""The audit hook, which sees the files that Python code opens, but not those that native code opens.

It tells a Loader which files its workers opened while they read ahead, and tells a disk cache's witnesses
which files the user's code opened.
"""

import functools
import hashlib
import io
import os
import pickle
import stat
import sys
import types
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from headrace.dependencies import file_mark, is_users_file, package_at
from headrace.formats.paths import cache_folder, file_in
from headrace.memory.region import anonymous_file
from headrace.runtime import witness
from headrace.runtime.witness import Opened, Seen
from headrace.workers.inherited import worker_number

Address = tuple[str, os.stat_result]
"""Where a worker finds the log of `OpenedFiles`."""

MISSING = Opened(0, 0)

_WORKING_DIRECTORY = "the working directory"  # It is logged as a file is, whose paths are all absolute.
_OPENS = frozenset({"open", "os.listdir", "os.scandir", "sqlite3.connect"})
_EVENTS = _OPENS | {"exec"}
_WRITES = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_EXCL
_NOT_DATA = ("/proc/", "/sys/", "/run/secrets/", "/var/run/secrets/")
_MOST_HASHED_BYTES = 4 << 20

# By the modules on the stack. These open files for purposes of their own, whoever calls them:
_MACHINERY = (
    "headrace.formats.kernel_cache",
    "headrace.memory.",
    "headrace.ops.cache",
    "headrace.workers.audit",
    "linecache",
    "numba.",
)
# These open a source's files, which the cache stamps itself, unless the user's code calls them:
_BUILT_INS = ("headrace.formats.", "headrace.transforms.")

_log: int | None = None


@functools.cache
def install() -> None:
    """A hook slows the whole process a little and cannot be removed, so it is added only when needed."""
    sys.addaudithook(_audit)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS:
        return
    if event == "exec":
        if getattr(arguments[0], "co_name", None) == "<module>" and witness.busy():
            _report_import(arguments[0].co_filename, sys._getframe().f_back)
    elif isinstance(name := "." if arguments[0] is None else arguments[0], str | bytes | os.PathLike):
        flags, caller = arguments[2] if event == "open" else 0, sys._getframe().f_back
        if (log := _log) is not None and not flags & (os.O_WRONLY | os.O_RDWR):
            _add_to_log(log, os.fsdecode(name), caller)
        if witness.busy():
            _report_file(os.fsdecode(name), flags, caller, lists=event.startswith("os."))


def _report_file(name: str, flags: int, caller: types.FrameType | None, *, lists: bool) -> None:
    if not (witnesses := _witnesses_of(caller, imports=False)):
        return
    with suppress(OSError, ValueError):  # The working directory is gone, or the name is no path.
        path = name if os.path.isabs(name) else os.path.join(os.getcwd(), name)
        if flags & _WRITES:
            opened = None
        elif all(each.knows(path) for each in witnesses) or not _is_data(path, lists=lists):
            return
        else:
            opened = stamp_of(path)
        files = {path: opened}
        if path != name and opened not in (None, MISSING):  # Elsewhere, the name means another file.
            files[_WORKING_DIRECTORY] = stamp_of(_WORKING_DIRECTORY)
        for each in witnesses:
            each.tell(Seen(files, set(), False))


def _is_data(path: str, *, lists: bool) -> bool:
    """A library's own files count through its version."""
    if path.startswith((*_NOT_DATA, cache_folder(""))) or package_at(path):
        return False
    with suppress(OSError):
        return lists or stat.S_ISREG(os.stat(path).st_mode)
    return True  # The code may act on a file's absence.


def _report_import(path: str, caller: types.FrameType | None) -> None:
    if not path.startswith("<") and (witnesses := _witnesses_of(caller, imports=True)):
        package, path = package_at(path), os.path.abspath(path)
        if package and not is_users_file(package, path):
            seen = Seen({}, {package}, False)
        else:
            seen = Seen({path: stamp_of(path)}, set(), False)
        for each in witnesses:
            each.tell(seen)


def _witnesses_of(frame: types.FrameType | None, *, imports: bool) -> tuple[witness.Witness, ...]:
    """Those to tell of an event in this frame: none, unless it comes of a call of the user's code."""
    own, by_user, built_in = witness.current.get(), False, False
    while frame is not None:
        module, file = str(frame.f_globals.get("__name__")), frame.f_code.co_filename
        if not by_user and (
            module.startswith(_MACHINERY) or (file.startswith("<frozen importlib") and not imports)
        ):
            return ()
        if frame.f_code is file_in.__code__:  # The user's data names the file, and no source stamps it.
            by_user = True
        elif module.startswith(_BUILT_INS):
            built_in = True
        elif module.startswith("headrace.") and module != "headrace.workers.overlay":
            return own if by_user or not (built_in or module.startswith("headrace.workers.")) else ()
        elif module == "concurrent.futures.thread":
            # A pool's thread does not know whose work it does, so every cache that is being filled is told.
            return (own or witness.busy()) if by_user or not built_in else ()
        elif not file.startswith("<frozen") and is_users_file(module, file):
            if own or worker_number() is not None:
                return own or witness.busy()
            by_user = True
        frame = frame.f_back
    return () if built_in else own


def stamp_of(path: str) -> Opened:
    """A stamp that changes with a file or a folder's listing, even if its size and mtime stay.

    Code and the system's settings count by their contents, since each checkout and container has new copies.
    """
    try:
        status = os.stat("." if path == _WORKING_DIRECTORY else path)
        data = b"%d %d %d %d" % (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
        if path == _WORKING_DIRECTORY:
            data = os.getcwdb()
        elif stat.S_ISDIR(status.st_mode):  # A folder's dates also change with each temporary file.
            data = b"/".join(os.listdir(os.fsencode(path)))
        elif path.endswith(".py") or path.startswith("/etc/"):  # noqa: SIM102
            if stat.S_ISREG(status.st_mode) and status.st_size <= _MOST_HASHED_BYTES:
                with io.FileIO(path) as file:
                    data = file.readall()
    except (OSError, ValueError):
        return MISSING
    return Opened(int.from_bytes(hashlib.blake2b(data, digest_size=7).digest()) + 1, status.st_ctime_ns)


class OpenedFiles:
    """A log of the files that workers open while they read ahead, which the program may then rewrite.

    Workers add to the log only while it is not empty, so `start` turns logging on.
    """

    def __init__(self) -> None:
        self._file = io.FileIO(number := anonymous_file("opened"), "r+")
        self.address: Address = f"/proc/{os.getpid()}/fd/{number}", os.fstat(number)

    def start(self) -> None:
        os.pwrite(self._file.fileno(), pickle.dumps(("", file_mark(""))), 0)

    def have_changed(self) -> bool:
        """Whether any file has changed since a worker opened it. This also empties the log."""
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
    """A worker's end of `OpenedFiles`."""

    def __init__(self, address: Address | None = None) -> None:
        self._log: int | None = None
        if address is not None:
            with suppress(OSError):
                found = os.open(address[0], os.O_PATH)
                weakref.finalize(self, os.close, found)
                if os.path.samestat(os.fstat(found), address[1]):  # Descriptors get reused.
                    self._log = os.open(f"/proc/self/fd/{found}", os.O_WRONLY | os.O_APPEND)
                    weakref.finalize(self, os.close, self._log)

    @contextmanager
    def recording(self) -> Iterator[None]:
        global _log
        if self._log is not None and os.fstat(self._log).st_size:
            install()
            _log = self._log
        try:
            yield
        finally:
            _log = None


def _add_to_log(log: int, path: str, caller: types.FrameType | None) -> None:
    imports = caller is not None and caller.f_code.co_filename.startswith("<frozen importlib")
    if not imports and os.fstat(log).st_size:
        os.write(log, pickle.dumps((path, file_mark(path))))
