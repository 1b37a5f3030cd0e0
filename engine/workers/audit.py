"""The audit hook, which sees the files that Python code opens.

It tells a Loader which files its workers opened while they read ahead, and tells a disk cache's witnesses
which files the user's code opened. Both are also told what `native_opens.py` logs.
"""

import functools
import hashlib
import io
import os
import pickle
import re
import shlex
import stat
import sys
import threading
import time
import types
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import unquote

from headrace.dependencies import file_mark, is_users_file, package_at
from headrace.formats.paths import cache_folder, file_in
from headrace.formats.storage.versions import TICK_NS
from headrace.memory.region import anonymous_file
from headrace.runtime import witness
from headrace.runtime.witness import Opened, Seen
from headrace.workers import native_opens
from headrace.workers.inherited import worker_number

Address = list[tuple[str, os.stat_result]]
"""Where a worker finds the logs of `OpenedFiles`."""

MISSING = Opened(0, 0)

_WORKING_DIRECTORY = "the working directory"  # It is logged as a file is, whose paths are all absolute.
_OPENS = frozenset({"open", "os.listdir", "os.scandir", "sqlite3.connect"})
_COMMANDS = {"subprocess.Popen": 1, "os.system": 0}  # With the place of the command among the arguments.
_LOADS = frozenset({"import", "ctypes.dlopen"})
_EVENTS = _OPENS | _LOADS | {"exec", *_COMMANDS}
_WRITES = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_EXCL
_NOT_DATA = ("/proc/", "/sys/", "/run/secrets/", "/var/run/secrets/")
_MOST_HASHED_BYTES = 4 << 20
_WRITE_AHEAD_LOG = "-wal"  # How SQLite ends that file's name.

# By the modules on the stack. These open files for purposes of their own, whoever calls them:
_MACHINERY = (
    "headrace.formats.kernel_cache",
    "headrace.memory.",
    "headrace.ops.cache",
    "headrace.workers.audit",
    "headrace.workers.native_opens",
    "linecache",
    "numba.",
)
# These open a source's files, which the cache stamps itself, unless the user's code calls them:
_BUILT_INS = ("headrace.formats.", "headrace.transforms.")

_log: int | None = None
_native: "_NativeReporter | None" = None
_starting = threading.Lock()


@functools.cache
def install() -> None:
    """A hook slows the whole process a little and cannot be removed, so it is added only when needed."""
    sys.addaudithook(_audit)


def watch_for_witnesses() -> None:
    """From now on, tell witnesses of the files that Python and native libraries open."""
    global _native
    with _starting:
        install()
        if _native is None and native_opens.SUPPORTED:
            witness.late_reporters.append(_native := _NativeReporter())


def _forget_native() -> None:
    """A forked child must not write to its parent's log, or take entries from it."""
    global _native
    if _native is not None:
        _native.opens.switch(on=False)
        _native.opens.copy_to(None)
        witness.late_reporters.clear()
        _native = None


os.register_at_fork(after_in_child=_forget_native)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS:
        return
    if event == "exec":
        if getattr(arguments[0], "co_name", None) == "<module>" and witness.busy():
            _report_import(arguments[0].co_filename, caller := sys._getframe().f_back)
            if _native is not None:  # The module may load a library through cffi.
                _native.patch_after(caller)
    elif event in _LOADS:
        if _native is not None and (event != "import" or arguments[1]):  # Only an extension has a file name.
            _native.patch_after(sys._getframe().f_back)
    elif event in _COMMANDS:
        if witness.busy() and (witnesses := _witnesses_of(sys._getframe().f_back, imports=False)):
            for name in filter(os.path.isfile, _words(arguments[_COMMANDS[event]])):
                _report_file(witnesses, name, stamp_of)
    elif isinstance(name := "." if arguments[0] is None else arguments[0], str | bytes | os.PathLike):
        flags, caller = arguments[2] if event == "open" else 0, sys._getframe().f_back
        for path in _database_files(os.fsdecode(name)) if event == "sqlite3.connect" else [os.fsdecode(name)]:
            if (log := _log) is not None and not flags & (os.O_WRONLY | os.O_RDWR):
                _add_to_log(log, path, caller)
            if witness.busy() and (witnesses := _witnesses_of(caller, imports=False)):
                stamp = None if flags & _WRITES else stamp_of
                _report_file(witnesses, path, stamp, lists=event.startswith("os."))


def _database_files(name: str) -> list[str]:
    """While any connection to an SQLite database is open, its changes may be only in its write-ahead log."""
    if name.startswith("file:"):
        name = unquote(re.sub(r"^file:(//[^/]*)?|[?#].*", "", name))
    with suppress(OSError, ValueError):
        return [name, os.path.realpath(name) + _WRITE_AHEAD_LOG]
    return []


def _words(command: Any) -> Iterator[str]:
    """What may name a file in another program's command line. That program's own opens cannot be seen."""
    for argument in map(os.fsdecode, [command] if isinstance(command, str | bytes) else command[1:]):
        words = [argument]
        with suppress(ValueError):
            words += shlex.split(argument)
        yield from {*words, *(word.partition("=")[2] for word in words)}


class _NativeReporter:
    """Tells witnesses of the files that native libraries have opened since it was last called."""

    def __init__(self) -> None:
        self.opens = native_opens.NativeOpens()
        self._modules = len(sys.modules)  # When the libraries were last patched.
        self.opens.patch_libraries()
        self._since_ns = time.time_ns()

    def __call__(self) -> None:
        is_on = bool(witness.busy())
        if (is_on or _log is not None) and self._modules != (modules := len(sys.modules)):
            self.opens.patch_libraries()
            self._modules = modules
        since_ns, self._since_ns = self._since_ns, time.time_ns()
        if entries := self.opens.take():
            # Our own threads and the program's have no witnesses unless they run a step. Any other thread
            # may be in a library's pool, which does not know whose work it does.
            ours = {each.ident for each in threading.enumerate() if each.name.startswith("headrace")}
            ours.add(threading.main_thread().ident)
            for thread, flags, name in entries:
                if witnesses := witness.busy(thread) or (() if thread in ours else witness.busy()):
                    stamp = functools.partial(_late_stamp, flags, since_ns)
                    _report_file(witnesses, name, stamp, lists=flags & os.O_DIRECTORY > 0)
        self.opens.switch(on=is_on)

    def patch_after(self, frame: types.FrameType | None) -> None:
        """A step may use a library as soon as this frame has loaded it, and no audit event comes between."""

        def profile(current: types.FrameType, event: str, _: Any) -> None:
            if current is frame and event == "return":
                sys.setprofile(None)
                self._modules = 0
                witness.catch_up()

        self._modules = 0
        is_watched = _log is not None or (witness.busy() and _witnesses_of(frame, imports=True))
        if is_watched and sys.getprofile() is None:
            sys.setprofile(profile)


def _late_stamp(flags: int, since_ns: int, path: str) -> Opened | None:
    """For a file that was opened with these flags, at some time after `since_ns`."""
    opened = stamp_of(path)
    if path.endswith(_WRITE_AHEAD_LOG):  # Even a reader creates it.
        return opened
    if flags & _WRITES:  # A database opens even the data that it only reads this way, so the date must tell.
        return opened if 0 < opened.ctime_ns < since_ns - TICK_NS else None
    # The library may have read an earlier version, so the file gets a stamp that nothing matches.
    return opened._replace(stamp=-1) if opened.ctime_ns > since_ns and not flags & os.O_DIRECTORY else opened


def _report_file(
    witnesses: tuple[witness.Witness, ...],
    name: str,
    stamp: Callable[[str], Opened | None] | None,
    *,
    lists: bool = False,
) -> None:
    """A file that is written has no `stamp`."""
    with suppress(OSError, ValueError):  # The working directory is gone, or the name is no path.
        path = name if os.path.isabs(name) else os.path.join(os.getcwd(), name)
        if stamp is None:
            opened = None
        elif all(each.knows(path) for each in witnesses) or not _is_data(path, lists=lists):
            return
        else:
            opened = stamp(path)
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
        elif path.endswith(_WRITE_AHEAD_LOG):  # A reader makes an empty one, and may change the ctime of any.
            if not status.st_size:
                return MISSING
            data = b"%d %d %d" % (status.st_size, status.st_mtime_ns, status.st_ino)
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
        numbers = anonymous_file("opened"), anonymous_file("opened-natively")
        self._file, self._native = (io.FileIO(number, "r+") for number in numbers)
        self.address: Address = [(f"/proc/{os.getpid()}/fd/{it}", os.fstat(it)) for it in numbers]
        self._started_ns = 0

    def start(self) -> None:
        self._native.truncate(0)
        self._started_ns = time.time_ns()
        os.pwrite(self._file.fileno(), pickle.dumps(("", file_mark(""))), 0)

    def have_changed(self) -> bool:
        """Whether any file has changed since a worker opened it. This also empties the log."""
        self._file.seek(0)
        log, entries = io.BytesIO(self._file.readall()), set()
        self._file.truncate(0)
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                entries.add(pickle.load(log))
        if any(file_mark(path) != mark for path, mark in entries):
            return True
        self._native.seek(0)
        opens = map(native_opens.parse, self._native.readall().split(b"\0")[:-1] if entries else ())
        reads = {each.path for each in opens if not each.flags & (os.O_WRONLY | os.O_RDWR)}
        return any(_changed_since(path, self._started_ns) for path in reads)

    def close(self) -> None:
        self._file.close()
        self._native.close()


def _changed_since(path: str, time_ns: int) -> bool:
    """A native library's entry has only the path, so dates must tell. For a missing file, its folder's do."""
    if path.startswith((*_NOT_DATA, "/dev/")) and not path.startswith("/dev/shm/"):
        return False
    try:
        ctime_ns = max(os.stat(path).st_ctime_ns, os.lstat(path).st_ctime_ns)
    except OSError:
        folder = os.path.dirname(path := os.path.abspath(path))
        return folder != path and _changed_since(folder, time_ns)
    return ctime_ns > time_ns - TICK_NS


class Recorder:
    """A worker's end of `OpenedFiles`."""

    def __init__(self, address: Address | None = None) -> None:
        logs: list[int | None] = [self._open(*each) for each in address] if address else [None, None]
        self._log, self._native_log = logs

    def _open(self, path: str, status: os.stat_result) -> int | None:
        with suppress(OSError):
            found = os.open(path, os.O_PATH)
            weakref.finalize(self, os.close, found)
            if os.path.samestat(os.fstat(found), status):  # Descriptors get reused.
                log = os.open(f"/proc/self/fd/{found}", os.O_WRONLY | os.O_APPEND)
                weakref.finalize(self, os.close, log)
                return log
        return None

    @contextmanager
    def recording(self) -> Iterator[None]:
        global _log
        if self._log is not None and os.fstat(self._log).st_size:
            watch_for_witnesses()
            _log = self._log
            if _native is not None:
                witness.catch_up()  # This patches the libraries that were loaded since the last job.
                _native.opens.copy_to(self._native_log)
        try:
            yield
        finally:
            _log = None
            if _native is not None:
                _native.opens.copy_to(None)


def _add_to_log(log: int, path: str, caller: types.FrameType | None) -> None:
    imports = caller is not None and caller.f_code.co_filename.startswith("<frozen importlib")
    if not imports and not path.startswith(_NOT_DATA) and os.fstat(log).st_size:
        os.write(log, pickle.dumps((path, file_mark(path))))
