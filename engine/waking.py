"""Waking a task on the loop, from the loop or from a thread."""

import asyncio
import contextlib
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any


def wake(waiter: asyncio.Future[None] | None) -> None:
    if waiter is not None and not waiter.done():
        waiter.set_result(None)


def call_soon(loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *arguments: Any) -> None:
    """From any thread. If the loop has closed, nobody is waiting."""
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(callback, *arguments)


def completion(future: Future[Any]) -> asyncio.Future[None]:
    """Done when `future` is. Unlike `wrap_future`, it passes on no error and no cancellation."""
    loop = asyncio.get_running_loop()
    done = loop.create_future()
    future.add_done_callback(lambda _: call_soon(loop, wake, done))
    return done
