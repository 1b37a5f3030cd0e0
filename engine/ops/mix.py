"""`mix`: draws each item from one of several pipelines."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.ops.combine import Combination, Combiner, Input, interleave
from headrace.plan.planner import Planner
from headrace.plan.state import description
from headrace.runtime.graph import Chunks, Context
from headrace.runtime.tuning import ChunkTuner
from headrace.transforms.random import Draws, Keys, derive

_MOST_ITEMS = 4096


@dataclass(frozen=True)
class Mix(Combination):
    weights: tuple[float, ...]

    name = "mix"

    def build(self, planner: Planner) -> None:
        parts = self.build_inputs(planner, self.recipes)
        for part in parts:
            part.apply_error_policy()
        inputs = self.attach(planner, parts)
        planner.add(Mixer(inputs, planner.tuner(), self.weights, planner.seeds("Mixture")))

    def salt(self, seed: int, number: int) -> int:
        return number

    def token_parts(self) -> list[Any]:
        return [self.weights, *([*description(recipe).values()] for recipe in self.recipes)]

    def cache_key(self) -> Any:
        return [self.weights, *(recipe.cache_key() for recipe in self.recipes)], ""

    def describe_start(self, seed: int) -> str:
        return f"mix([{', '.join(map(str, self.recipes))}], {list(self.weights)}, seed={seed})"


class Mixer(Combiner):
    """Its own number on the cursor is the count of draws."""

    summary = "mix: draws from the pipelines above"
    counts = True

    def __init__(
        self, inputs: Sequence[Input], tuner: ChunkTuner, weights: Sequence[float], seed: Keys
    ) -> None:
        super().__init__("mixer", inputs, tuner)
        self._bounds, self._seed = np.cumsum(weights), seed

    async def run(self, inbox: Chunks, outbox: Chunks, context: Context) -> None:
        budget, seed, drawn = context.shared.budget, derive(self._seed, context.epoch), context.count
        async with self.running(self.inputs, context) as taps:
            while True:
                await budget.admit(self.meter.blocked)
                numbers = drawn + np.arange(min(budget.rows, _MOST_ITEMS))
                uniform = Draws(derive(seed, numbers), 0).uniform(1)[0]
                chunk = await interleave(taps, self._bounds.searchsorted(uniform * self._bounds[-1], "right"))
                if chunk is None:
                    return
                drawn += len(chunk)
                await self.send(chunk.counted(numbers[: len(chunk)] + 1), outbox, context)
                del chunk
