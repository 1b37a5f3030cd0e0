"""The two ways to drive a run: as a task on the caller's loop, or on a private loop's thread."""

import asyncio
import contextlib
import math
import os
import queue
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

import anyio

from headrace.formats.errors import Error
from headrace.memory.region import anonymous_file
from headrace.runtime import backlog
from headrace.runtime.backlog import awaited_on
from headrace.runtime.chunk import Chunk
from headrace.runtime.epochs import Output, Request
from headrace.runtime.failure import raisable
from headrace.runtime.machine import is_machines
from headrace.runtime.waiting import call_soon, in_thread

_LOOP_DESCRIPTORS = 12
_LATE_SECONDS = 0.01  # A consumer that has waited this long for a ready chunk gets several at once.
_STOP_SECONDS = 1.0
_LINGER_SECONDS = 0.1


class Runtime(Protocol):
    """What a driver drives. `prepare` and `release` block, so they run off the loop."""

    output: Output

    def prepare(self, inline: Callable[[Callable[[], None]], None]) -> None: ...

    def connect(self) -> None: ...

    async def run(self) -> None: ...

    def release(self) -> None: ...

    def generator_loops(self) -> list[asyncio.AbstractEventLoop]: ...


class Driver(ABC):
    queued = 0
    """How many items have left the last channel, and are yet to be fetched."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self.pid = runtime, os.getpid()

    def close(self) -> None:
        """Any thread may call this. It does nothing in a forked child, since the parent owns the run."""
        if os.getpid() != self.pid:
            return
        if threading.current_thread().name.startswith("headrace "):
            # The garbage collector can call this on one of the run's threads, while that holds a lock.
            threading.Thread(target=self._close, name="headrace close", daemon=True).start()
        else:
            self._close()

    async def aclose(self) -> None:
        if os.getpid() == self.pid:
            with anyio.CancelScope(shield=True):
                try:
                    await in_thread(self._close)
                except RuntimeError as error:
                    if not is_machines(error):
                        raise
                    self._close()  # No thread can start. Blocking is better than leaking workers.

    @abstractmethod
    def _close(self) -> None: ...


class OnCallersLoop(Driver):
    """For `async for`. The stages run in their own task, so any task may read or close the run."""

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._loop = asyncio.get_running_loop()
        self._inline: deque[Callable[[], None]] = deque()
        self._scope = anyio.CancelScope()
        self._prepared = asyncio.Event()
        self._error: Exception | None = None
        self._task = self._loop.create_task(self._run(), name="headrace run")

    async def _run(self) -> None:
        try:
            with self._scope:
                await in_thread(lambda: self._runtime.prepare(inline=self._do_soon))
                self._runtime.connect()
                self._prepared.set()
                await self._runtime.run()
        except Exception as error:
            self._error = error
        except asyncio.CancelledError:  # The loop is shutting down. The scope absorbs a cancel by `close`.
            self._error = Error("the run was cancelled, along with its event loop's other tasks")
            self._close()
            raise
        finally:
            self._runtime.output.stop()
            self._prepared.set()

    def _do_soon(self, work: Callable[[], None]) -> None:
        """Inline work blocks the loop, so other tasks get a turn after each chunk of it."""
        self._inline.append(work)
        if len(self._inline) == 1:
            self._loop.call_soon(self._do_next)

    def _do_next(self) -> None:
        work = self._inline.popleft()
        if self._inline:
            self._loop.call_soon(self._do_next)
        work()

    async def started(self) -> None:
        if asyncio.get_running_loop() is not self._loop:
            raise Error("a run belongs to the event loop that it started on. Open the pipeline again")
        await self._prepared.wait()
        if self._error is not None:
            raise self._error

    async def fetch(self) -> Chunk | None:
        """The next chunk, or None at the end. A cancelled call loses no chunk."""
        await self.started()
        output = self._runtime.output
        chunk = await output.fetch(output.request)
        output.release()
        return chunk

    async def yield_to_stages(self) -> None:
        await asyncio.sleep(0)

    async def aclose(self) -> None:
        try:
            if asyncio.get_running_loop() is self._loop:
                self._scope.cancel()
                with anyio.CancelScope(shield=True):
                    await asyncio.wait([self._task], timeout=_STOP_SECONDS)
        finally:
            await super().aclose()

    def _close(self) -> None:
        call_soon(self._loop, self._scope.cancel)
        self._runtime.release()


def _new_loop() -> asyncio.AbstractEventLoop:
    import uvloop

    with contextlib.ExitStack() as spare:  # libuv aborts the process if it runs out of descriptors.
        for _ in range(_LOOP_DESCRIPTORS):
            spare.callback(os.close, anonymous_file("spare"))
    loop: asyncio.AbstractEventLoop = uvloop.new_event_loop()
    return loop


_lingering: dict[asyncio.AbstractEventLoop, set[threading.Event]] = {}
"""The private loops that have outlasted their runs, each with the `stopped` events of later runs on it."""
os.register_at_fork(after_in_child=_lingering.clear)


def _serve(loop: asyncio.AbstractEventLoop, drivers: "list[OnPrivateLoop]", stopped: threading.Event) -> None:
    """A private loop's thread. It empties `drivers`, so that a lingering loop does not keep the run alive."""
    with asyncio.Runner(debug=False, loop_factory=lambda: loop) as runner:
        drivers.pop().serve(runner)
        if awaited_on(loop):
            _lingering[loop] = set()
            stopped.set()
            runner.run(_linger(loop))
    stopped.set()


async def _linger(loop: asyncio.AbstractEventLoop) -> None:
    """Closing the loop would end the async generators that began on it, which a later run may go on with."""
    while True:
        await asyncio.sleep(_LINGER_SECONDS)
        with backlog.lock:
            if not awaited_on(loop) and not _lingering[loop]:
                del _lingering[loop]
                break
    await asyncio.sleep(_LINGER_SECONDS)  # A generator that was just dropped gets a task for its clean-up.
    if cleaning := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.wait(cleaning, timeout=_STOP_SECONDS)


class _Reply(NamedTuple):
    request: Request | None
    """None answers any request."""
    value: Chunk | Exception | None
    behind: int = 0
    """How many items were queued behind it, in the same turn of the loop."""


class OnPrivateLoop(Driver):
    """For `for`. The loop's thread keeps one chunk in a queue, so the consumer need not wait for it."""

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._messages: queue.SimpleQueue[_Reply | Callable[[], None]] = queue.SimpleQueue()
        self._taken, self._stopping, self._stopped = asyncio.Event(), asyncio.Event(), threading.Event()
        self._thread: threading.Thread | None = None
        self._waiting_since = math.inf  # When the consumer called `fetch`, while it is in that call.
        with contextlib.ExitStack() as undo:
            with backlog.lock:
                borrowed = next((loop for loop in runtime.generator_loops() if loop in _lingering), None)
                (guests := set() if borrowed is None else _lingering[borrowed]).add(self._stopped)
            self._loop = borrowed or _new_loop()
            undo.callback(partial(guests.discard, self._stopped) if borrowed else self._loop.close)
            runtime.prepare(inline=self._messages.put)
            undo.callback(runtime.release)  # Starting the thread may fail.
            if borrowed:
                asyncio.run_coroutine_threadsafe(self._serve_as_guest(guests), borrowed)
            else:
                arguments = self._loop, [self], self._stopped
                self._thread = threading.Thread(None, _serve, "headrace loop", arguments, daemon=True)
                self._thread.start()
            undo.pop_all()

    def serve(self, runner: asyncio.Runner) -> None:
        try:
            runner.run(self._run())
        except BaseException as error:
            self._messages.put(_Reply(None, raisable(error)))

    async def _serve_as_guest(self, guests: set[threading.Event]) -> None:
        try:
            await self._run()
        except BaseException as error:
            self._messages.put(_Reply(None, raisable(error)))
        finally:
            guests.discard(self._stopped)
            self._stopped.set()

    async def _run(self) -> None:
        self._runtime.connect()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._runtime.run)
            tasks.start_soon(self._forward, self._runtime.output)
            await self._stopping.wait()
            tasks.cancel_scope.cancel()

    async def _forward(self, output: Output) -> None:
        while True:
            self._taken.clear()
            request = output.request
            try:
                # With one chunk for each turn, a loop that is busy with calls would starve the consumer.
                late = time.perf_counter() - self._waiting_since > _LATE_SECONDS and output.is_ready()
                self._queue(request, [await output.fetch(request), *(output.more(request) if late else ())])
            except Exception as error:
                self._messages.put(_Reply(request, error))
            await self._taken.wait()

    def _queue(self, request: Request, chunks: list[Chunk | None]) -> None:
        self.queued = behind = sum(len(chunk or ()) for chunk in chunks)
        for chunk in chunks:
            behind -= len(chunk or ())
            self._messages.put(_Reply(request, chunk, behind))

    def fetch(self) -> Chunk | None:
        """The next chunk, or None at the end. Meanwhile, this thread does any inline work."""
        self._waiting_since = time.perf_counter()
        while True:
            if callable(message := self._messages.get()):
                message()
            else:
                self.queued = message.behind
                if message.request in (None, self._runtime.output.request):
                    break
                if not message.behind:
                    call_soon(self._loop, self._taken.set)
            del message  # A chunk of an earlier request must not keep its buffers during the wait.
        self._waiting_since = math.inf
        if isinstance(message.value, Exception):
            raise message.value
        if not message.behind:
            call_soon(self._loop, self._taken.set)
        return message.value

    def _close(self) -> None:
        call_soon(self._loop, self._stopping.set)
        if self._stopped.wait(_STOP_SECONDS) and self._thread and self._loop.is_closed():
            self._thread.join()
        self._runtime.release()
        self.queued = 0
        with contextlib.suppress(queue.Empty):
            while True:
                self._messages.get_nowait()
        self._messages.put(_Reply(None, None))  # Wakes a consumer that is waiting in `fetch`.
