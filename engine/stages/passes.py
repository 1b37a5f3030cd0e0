"""Repeating a chain of stages. Each pass starts as the one before runs dry, so that no worker idles."""

from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import anyio

from headrace.runtime.channel import Channel
from headrace.runtime.graph import Chunks, Context, Stage, helpers, run_chain
from headrace.runtime.stats import Meter

_PASSES_AHEAD = 8


@dataclass
class Started:
    """A pass that is under way."""

    epoch: int
    output: Chunks
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    """Cancelling it ends the pass early, and leaves the later ones running."""
    weight = 0


@asynccontextmanager
async def passes(
    stages: Sequence[Stage],
    epochs: Iterable[int],
    receiver: Meter,
    context: Context,
    until_due: Callable[[int], Awaitable[None]] | None = None,
) -> AsyncIterator[Callable[[], Awaitable[Started | None]]]:
    """Runs a pass for each of `epochs`, the first from `this.cursor`. Each first awaits `until_due`.

    The block gets a function that lets go of one pass and gives the next, or None after the last.
    """
    started: Channel[Started] = Channel(context.shared.budget, _PASSES_AHEAD, Meter(), Meter())
    open_passes: deque[Started] = deque()
    reading: Started | None = None

    async def run_pass(current: Started, inner: Context, finished: anyio.Event) -> None:
        with current.scope:
            await run_chain(stages, current.output, inner)
        if current.scope.cancel_called:
            current.output.finish()
        inner.listed.set()
        await inner.turn()
        finished.set()

    async def start_passes() -> None:
        cursor, previous = context.cursor, context.previous
        for epoch in epochs:
            await started.room()
            if until_due is not None:
                await until_due(epoch)
            inner = Context(context.shared, epoch, cursor, previous=previous)
            current = Started(epoch, context.shared.channel(stages[-1].meter, receiver))
            cursor, previous = (), anyio.Event()
            open_passes.append(current)
            started.put(current)
            tasks.start_soon(run_pass, current, inner, previous)
            await inner.listed.wait()
        started.finish()
        context.listed.set()

    async def next_pass() -> Started | None:
        nonlocal reading
        if reading is not None:
            open_passes.popleft().output.close()
        reading = await anext(started, None)
        return reading

    try:
        async with helpers() as tasks:
            tasks.start_soon(start_passes)
            yield next_pass
    finally:
        started.close()
        for current in open_passes:
            current.output.close()
