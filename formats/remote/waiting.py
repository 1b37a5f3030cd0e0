"""The background loop that runs requests for blocking callers, so that closing a run can cancel them."""

import asyncio
import atexit
import math
import os
import socket
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from typing import Any, ParamSpec, TypeVar

from headrace.formats.errors import StoreError

T = TypeVar("T")
P = ParamSpec("P")

_DISK_THREADS = 8
_EXIT_SECONDS = 2
_DROP_SECONDS = 0.3
_cancelled_at = -math.inf
_starting = threading.Lock()
_idle_loops: list[asyncio.AbstractEventLoop] = []
_closers: dict[asyncio.AbstractEventLoop, Callable[[], Awaitable[None]]] = {}


class Waits:
    """The requests that one run's threads are waiting for."""

    def __init__(self) -> None:
        self.futures: set[Future[Any]] = set()
        self.cancelled = False

    def call(self, function: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
        """Call `function`, counting its requests among these."""
        token = _current.set(self)
        try:
            return function(*arguments, **keywords)
        finally:
            _current.reset(token)

    def cancel(self) -> None:
        """End the requests under way, and refuse any more."""
        self.cancelled = True
        for future in self.futures.copy():
            future.cancel()

    def __reduce__(self) -> tuple[Any, ...]:
        return Waits, ()


_current: ContextVar[Waits | None] = ContextVar("waits", default=None)


def check_wanted() -> None:
    """Raise if the run that this thread works for has been closed."""
    if (waits := _current.get()) and waits.cancelled:
        raise StoreError("the run was closed")


def wait(function: Callable[..., Coroutine[Any, Any, T]], *arguments: Any) -> T:
    """Run a coroutine function on the background loop, and block until it ends or the run is closed."""
    check_wanted()
    waits, future = _current.get() or Waits(), asyncio.run_coroutine_threadsafe(function(*arguments), _loop())
    waits.futures.add(future)
    try:
        check_wanted()
        return future.result()
    except CancelledError:
        # Unless the run was closed, Python is exiting. A daemon thread should end with it, and print nothing.
        while not waits.cancelled:
            time.sleep(0.05)
        raise StoreError("the run was closed") from None
    finally:
        future.cancel()  # After Ctrl-C.
        waits.futures.discard(future)


async def on_our_loop(function: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Await `function` on the background loop, where connections can outlast a run and its loop."""
    if (loop := _loop()) is asyncio.get_running_loop():
        return await function()
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(function(), loop))


class _LoneLoop(asyncio.SelectorEventLoop):
    """A loop that needs no second thread, even to look up a server's name."""

    async def getaddrinfo(self, *arguments: Any, **keywords: Any) -> Any:
        return socket.getaddrinfo(*arguments, **keywords)


def run_here(function: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Run `function` in this thread. A loop that is already running here, as in a notebook, is suspended."""
    try:
        loop = _idle_loops.pop()
    except IndexError:
        loop = _LoneLoop()
    outer = asyncio._get_running_loop()
    if task := outer and asyncio.current_task():
        asyncio._leave_task(outer, task)
    asyncio._set_running_loop(None)
    request = loop.create_task(function())
    try:
        return loop.run_until_complete(request)
    finally:
        request.cancel()  # After Ctrl-C.
        asyncio._set_running_loop(outer)
        if outer and task:
            asyncio._enter_task(outer, task)
        _idle_loops.append(loop)


def close_at_exit(close: Callable[[], Awaitable[None]]) -> None:
    """Have `close` awaited on the running loop, which is one of ours."""
    _closers[asyncio.get_running_loop()] = close


async def for_each(function: Callable[[T], Awaitable[object]], items: Iterable[T], width: int) -> None:
    """Await `function` for each item, `width` at a time. The first error cancels the rest, and is raised."""
    left = list(items)[::-1]

    async def work() -> None:
        while left:
            await function(left.pop())

    tasks = [asyncio.create_task(work(), name="headrace request") for _ in range(min(width, len(left)))]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def on_disk(function: Callable[..., T], *arguments: Any) -> T:
    return await asyncio.get_running_loop().run_in_executor(_disk_threads(), function, *arguments)


@cache
def _disk_threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_DISK_THREADS, "headrace copy")


def _loop() -> asyncio.AbstractEventLoop:
    with _starting:
        return _started_loop()


@cache
def _started_loop() -> asyncio.AbstractEventLoop:
    """The background loop lasts as long as the process, as obstore's own threads do."""
    loop = asyncio.SelectorEventLoop()
    threading.Thread(target=loop.run_forever, name="headrace requests", daemon=True).start()
    return loop


async def _end_requests() -> None:
    for task in (tasks := asyncio.all_tasks() - {asyncio.current_task()}):
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    if close := _closers.get(asyncio.get_running_loop()):
        await close()


def note_cancelled() -> None:
    """Delay an exit a little. obstore's thread needs the GIL to drop a request, and gives no sign of it."""
    global _cancelled_at
    _cancelled_at = time.monotonic()


def prepare_exit() -> None:
    """Call this once, before the first request."""
    atexit.register(_exit, os.getpid())


def _exit(process: int) -> None:
    if process != os.getpid():
        return
    for loop in _idle_loops:
        loop.run_until_complete(_end_requests())
        loop.close()
    if _started_loop.cache_info().currsize:
        with suppress(TimeoutError):
            asyncio.run_coroutine_threadsafe(_end_requests(), _loop()).result(_EXIT_SECONDS)
    time.sleep(max(_cancelled_at + _DROP_SECONDS - time.monotonic(), 0))
    # obstore's threads hand an answer to the loop, and then need the GIL once more to return. If Python is
    # exiting by then, it ends such a thread in a way that Rust answers by aborting the process.
    end = time.monotonic() + _EXIT_SECONDS
    while any(map(_is_handing_over, sys._current_frames().values())) and time.monotonic() < end:
        time.sleep(0.001)


def _is_handing_over(frame: Any) -> bool:
    while frame.f_back:
        frame = frame.f_back
    return bool(frame.f_code.co_name == "call_soon_threadsafe")
