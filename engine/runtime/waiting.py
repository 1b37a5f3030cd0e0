"""Helpers for asyncio: waking a task from any thread, and waiting for threads and tasks."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

import anyio
from anyio.abc import TaskGroup

from headrace.runtime.failure import raisable
from headrace.runtime.witness import keeping_witnesses

T = TypeVar("T")


def wake(waiter: asyncio.Future[None] | None) -> None:
    if waiter is not None and not waiter.done():
        waiter.set_result(None)


def call_soon(loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *arguments: Any) -> None:
    """Schedule a call from any thread. If the loop has closed, nothing is waiting for the call."""
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(callback, *arguments)


def completion(future: Future[Any]) -> asyncio.Future[None]:
    """A future that is done when `future` is. Unlike `wrap_future`, it passes on no error or cancel."""
    loop = asyncio.get_running_loop()
    done = loop.create_future()
    future.add_done_callback(lambda _: call_soon(loop, wake, done))
    return done


async def in_thread(function: Callable[[], T]) -> T:
    """Call `function` on a new thread. A thread pool's threads would outlive the run."""
    future: Future[T] = Future()

    def call() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(raisable(error))

    thread = threading.Thread(target=keeping_witnesses(call), name="headrace call", daemon=True)
    thread.start()
    await completion(future)
    thread.join()
    return future.result()


def without_loop(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that never suspends, so that blocking and async callers can share its code."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise RuntimeError(f"{coroutine} needs an event loop")


class Tasks:
    """An anyio task group that tracks the coroutines that have not started yet."""

    def __init__(self, group: TaskGroup) -> None:
        self._group = group
        self.unstarted: set[Coroutine[Any, Any, object]] = set()

    def start_soon(
        self, function: Callable[..., Coroutine[Any, Any, object]], *arguments: Any, name: str | None = None
    ) -> None:
        async def run() -> None:
            self.unstarted.discard(coroutine)
            await function(*arguments)

        coroutine = run()
        self.unstarted.add(coroutine)
        self._group.start_soon(lambda: coroutine, name=name or "headrace helper")

    def cancel(self) -> None:
        self._group.cancel_scope.cancel()


@contextlib.asynccontextmanager
async def task_group() -> AsyncIterator[Tasks]:
    """Like anyio's, but with no "never awaited" warning if shutdown cancels a task before it starts."""
    group = anyio.create_task_group()
    tasks = Tasks(group)
    try:
        async with group:
            yield tasks
    finally:
        for coroutine in tasks.unstarted:
            coroutine.close()
