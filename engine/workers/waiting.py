"""Waiting on the loop for what a thread is doing."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from headrace.channels.failure import raisable

T = TypeVar("T")


def call_soon(loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *arguments: Any) -> None:
    """From any thread. If the loop has closed, nobody is waiting."""
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(callback, *arguments)


def completion(future: Future[Any]) -> asyncio.Event:
    """An event that is set when `future` is done. Unlike `wrap_future`, it can be waited for again."""
    loop, done = asyncio.get_running_loop(), asyncio.Event()
    future.add_done_callback(lambda _: call_soon(loop, done.set))
    return done


async def in_thread(function: Callable[[], T]) -> T:
    """Call `function` on a thread that ends with it. A pool's would outlive the run."""
    future: Future[T] = Future()

    def call() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(raisable(error))

    thread = threading.Thread(target=call, name="headrace call", daemon=True)
    thread.start()
    await completion(future).wait()
    thread.join()
    return future.result()
