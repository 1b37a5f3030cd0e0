"""One worker process, as its supervisor sees it."""

import contextlib
import os
import pickle
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from typing import Any

from headrace.memory.region import Region, anonymous_file
from headrace.runtime.failure import raisable
from headrace.runtime.step import NO_ROW, ROW, STEP, Watch
from headrace.workers.inherited import worker_variables
from headrace.workers.supervision import Lost

_PROGRESS_BYTES = 32
_POLL_SECONDS = 0.05
_STALL = struct.pack("ll", 10, 0)  # A worker that is still for 10 s in the middle of a message is lost.


class Process:
    def __init__(self, number: int) -> None:
        with contextlib.ExitStack() as resources:
            self._status = anonymous_file("status")
            resources.callback(os.close, self._status)
            os.write(self._status, bytes(_PROGRESS_BYTES))
            self._progress = Region(self._status).view(0, _PROGRESS_BYTES).data.cast("q")
            ours, theirs = socket.socketpair()
            for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
                ours.setsockopt(socket.SOL_SOCKET, option, _STALL)
            for end in (ours, theirs):
                end.setblocking(True)  # Whatever `socket.setdefaulttimeout` says.
            self._connection = resources.enter_context(Connection(ours.detach()))
            # The connection's own `poll` and `send` make a new selector and a new pickler's table each time.
            self._replies = select.poll()
            self._replies.register(self._connection, select.POLLIN)
            with theirs, open(os.dup(2), "wb", buffering=0) as stderr:
                descriptors = theirs.fileno(), self._status, stderr.fileno()
                # Not multiprocessing, which would import the script again. In a group of its own, the worker
                # gets no Ctrl-C, and its children can be ended with it.
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "headrace.workers", *map(str, [*descriptors, number])],
                    stdin=subprocess.DEVNULL,
                    stderr=self._status,  # Until it has started, so that we can say why it could not.
                    pass_fds=descriptors,
                    process_group=0,
                    env=_environment(),
                )
            self._resources = resources.pop_all()
        self.pid = self._process.pid
        self._reaping = threading.Lock()
        self._killed = False

    def call(
        self,
        request: tuple[Any, ...],
        *,
        abandoned: Callable[[], bool],
        descriptors: tuple[int, ...] = (),
        answer: Callable[..., Any] = print,
        timeout: float | None = None,
    ) -> Any:
        """Make a request, and `answer` the worker's own until it replies. Raises `Lost` if it never does."""
        self._progress[ROW] = NO_ROW
        watch = Watch(self._progress, timeout)
        message: Any = request
        refusal: Exception | None = None
        while True:
            try:
                self._connection.send_bytes(pickle.dumps(message))
                for descriptor in descriptors:
                    send_handle(self._connection, descriptor, self.pid)
                while not self._replies.poll(1000 * _POLL_SECONDS):
                    if watch.overrun(frozen=self._is_frozen()):
                        os.kill(self.pid, signal.SIGUSR1)
                        time.sleep(_POLL_SECONDS)  # For it to dump its stack.
                        raise self._lost(f"ran past the timeout of {timeout} s")
                    if abandoned() or self._has_exited():  # A child of its own may hold its socket open.
                        raise EOFError
                kind, *content = self._connection.recv()
            except (EOFError, OSError):
                raise self._lost() from None
            if kind == "done":
                return content[0]
            if kind == "failed":
                raise refusal or raisable(content[0].error)
            try:
                message, descriptors = answer(kind, *content), ()
            except Exception as error:  # Such as a closed run's arena. The worker may serve other runs yet.
                message, descriptors, refusal = None, (), error

    def _is_frozen(self) -> bool:
        """True from SIGSTOP until SIGCONT."""
        if sys.platform == "linux":
            with contextlib.suppress(ChildProcessError):
                return os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
        return False

    def _has_exited(self) -> bool:
        with self._reaping:
            return self._process.poll() is not None

    def _lost(self, how: str = "") -> Lost:
        at = self._progress[STEP], self._progress[ROW]
        if not how:
            with self._reaping, contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(2 * _POLL_SECONDS)  # Its socket closes a moment before it has a status.
        self.kill()
        code = self._process.returncode
        how = how or (f"exited with status {code}" if code >= 0 else f"died of {_signal_name(-code)}")
        stack = os.pread(self._status, 1 << 16, _PROGRESS_BYTES).decode(errors="replace")
        return Lost(f"{how}\n{stack}".rstrip(), at, by_signal=code < 0)

    def kill(self) -> None:
        """From any thread."""
        with self._reaping:
            if not self._killed:  # Even if it has exited, its children may not have.
                self._killed = True
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(self.pid, signal.SIGKILL)
                self._process.kill()
                self._process.wait()

    def close(self) -> None:
        self.kill()
        self._resources.close()


def _signal_name(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")


def _environment() -> dict[str, str]:
    path = os.pathsep.join(os.path.abspath(folder) for folder in sys.path)
    return {**os.environ, **worker_variables(), "PYTHONPATH": path}
