"""Repeating a chain of stages. Each pass starts as the one before runs dry, so that no worker idles."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import anyio

from headrace.channels.channel import Channel
from headrace.channels.stats import Meter
from headrace.stages.chain import Chunks, Pass, Stage, helpers, run_chain

_PASSES_AHEAD = 8
_ENDLESS = 1_000_000


def inner_epoch(outer: int, count: int | None) -> int:
    """The first epoch of a repeat in the `outer`th pass of another. An endless one gets a wide berth."""
    return outer * (count or _ENDLESS)


@dataclass
class _Started:
    number: int
    output: Chunks
    weight = 0


class Repeat(Stage):
    counts = True

    def __init__(self, stages: Sequence[Stage], count: int | None) -> None:
        super().__init__()
        self.stages, self._count = stages, count

    async def run(self, inbox: Chunks, outbox: Chunks, this: Pass) -> None:
        started: Channel[_Started] = Channel(this.shared.budget, _PASSES_AHEAD, Meter(), Meter())
        outputs: set[Chunks] = set()

        async def run_pass(output: Chunks, inner: Pass, finished: anyio.Event) -> None:
            await run_chain(self.stages, output, inner)
            inner.listed.set()
            await inner.turn()
            finished.set()

        async def start_passes() -> None:
            cursor, previous = this.cursor[:-1], this.previous
            numbers = itertools.count(this.count) if self._count is None else range(this.count, self._count)
            for number in numbers:
                await started.room()
                epoch = inner_epoch(this.epoch, self._count) + number
                inner = Pass(this.shared, epoch, cursor, previous=previous)
                output = this.shared.channel(self.stages[-1].meter, self.meter)
                cursor, previous = (), anyio.Event()
                outputs.add(output)
                started.put(_Started(number, output))
                tasks.start_soon(run_pass, output, inner, previous)
                await inner.listed.wait()
            started.finish()
            this.listed.set()

        try:
            async with helpers() as tasks:
                tasks.start_soon(start_passes)
                async for current in started:
                    barren = not (this.resumed and current.number == this.count)
                    async for chunk in current.output:
                        barren = False
                        await outbox.send(chunk.counted(current.number))
                        del chunk
                    outputs.remove(current.output)
                    current.output.close()
                    if barren and self._count is None:  # Or it would spin for ever.
                        break
        finally:
            started.close()
            for output in outputs:
                output.close()
