"""`stage`: an async generator that the user wrote, over single items."""

import inspect
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from headrace.ops.repeat import replayed
from headrace.plan.planner import Planner, namer_of
from headrace.plan.recipe import Op, Recipe
from headrace.plan.text import name_of
from headrace.runtime import graph
from headrace.runtime.graph import Chunks, Context, helpers
from headrace.runtime.ledger import Attribution
from headrace.runtime.stats import Stopwatch
from headrace.runtime.tuning import ChunkTuner
from headrace.stages.lister import StageFeed, numbered
from headrace.transforms.random import Keys


@dataclass(frozen=True)
class Stage(Op):
    fn: Callable[..., Any]

    name = "stage"
    calls_function = True
    drops_samples = False  # `on_error` applies before the stage, where epochs are still whole.

    def build(self, planner: Planner) -> None:
        planner.detach()
        planner.apply_error_policy()
        planner.plan.cursor_width = 0
        planner.add(UserStage(f"stage({name_of(self.fn)})", self.fn, planner.seeds("Stage")))
        planner.start_new_items()
        planner.namers, planner.items_on = [namer_of(None)], None

    def resuming(self, recipe: Recipe, before: Sequence[Op]) -> str | None:
        return f"replays the {replayed(before)} so far, because of {self.describe()}"


class UserStage(graph.Stage):
    """Its cursor is a count of its output. To resume, it starts the epoch again and drops that many items."""

    counts = True

    def __init__(self, name: str, fn: Callable[[AsyncIterator[Any]], Any], seed: Keys) -> None:
        super().__init__(name)
        self._fn, self._seed = fn, seed

    async def run(self, inbox: Chunks, outbox: Chunks, context: Context) -> None:
        waiting = Stopwatch()
        upstream_errors: list[Exception] = []
        attribution, read_all = Attribution(context.shared.ledger), False

        async def items() -> AsyncGenerator[Any, None]:
            nonlocal read_all
            while True:
                try:
                    with waiting:
                        chunk = await anext(inbox)
                except StopAsyncIteration:
                    read_all = True
                    return
                except Exception as error:
                    upstream_errors.append(error)
                    raise
                for item in attribution.inputs(chunk.rows, chunk.items(), chunk.item_bytes):
                    yield item

        def call() -> Any:
            stream = self._fn(source)
            if hasattr(stream, "__aiter__"):
                return stream
            if inspect.iscoroutine(stream):
                stream.close()
            raise ValueError(f"{self.meter.works[0].name} must be an `async def` that yields its items")

        await context.previous_epoch()
        position, source = context.count, items()
        feed = StageFeed(context.replayed, context, attribution)
        tuner, counted = ChunkTuner(), 0.0
        try:
            async with helpers() as tasks:
                tasks.start_soon(lambda: feed.fill(call, asynchronous=True))
                while output := await feed.take(
                    lambda: min(tuner.items, context.shared.budget.most_items(tuner.item_bytes, 2))
                ):
                    chunk = numbered(output, self._seed, context.epoch, position)
                    attribution.stamp(chunk.rows)
                    tuner.observe(len(output), 0, chunk.item_bytes)
                    position += len(output)
                    seconds = max(feed.reading.seconds - waiting.seconds - counted, 0)
                    self.meter.add((len(output), seconds))
                    counted += seconds
                    await outbox.send(chunk)
                    del output, chunk
        finally:
            await source.aclose()
        if upstream_errors:  # The function swallowed it, but the data did not end.
            raise upstream_errors[0]
        attribution.returned(read_all=read_all)
