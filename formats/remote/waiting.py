"""Requests for callers that block. They run on one loop of their own, so that they can be cancelled."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextvars import ContextVar
from functools import cache
from typing import Any, ParamSpec, TypeVar

from headrace.formats.errors import StoreError

T = TypeVar("T")
P = ParamSpec("P")

_DISK_THREADS = 8
_starting = threading.Lock()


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
    """Run a coroutine function on that loop, until it ends or the run is closed."""
    check_wanted()
    with _starting:
        loop = _loop()
    waits, future = _current.get() or Waits(), asyncio.run_coroutine_threadsafe(function(*arguments), loop)
    waits.futures.add(future)
    try:
        check_wanted()
        return future.result()
    except CancelledError:
        raise StoreError("the run was closed") from None
    finally:
        future.cancel()  # After Ctrl-C.
        waits.futures.discard(future)


async def for_each(function: Callable[[T], Awaitable[object]], items: Iterable[T], width: int) -> None:
    """`width` at a time. The first error cancels the others, and comes out unwrapped."""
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


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """It lasts as long as the process, as obstore's own threads do."""
    loop = asyncio.SelectorEventLoop()
    threading.Thread(target=loop.run_forever, name="headrace requests", daemon=True).start()
    return loop
