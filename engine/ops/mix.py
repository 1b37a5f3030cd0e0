"""`mix`: draws each item from one of several pipelines."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.batch import KEY
from headrace.formats.columns import Ints
from headrace.plan.planner import Planner
from headrace.plan.recipe import Op, Recipe, Start
from headrace.plan.state import description
from headrace.runtime.chunk import ORIGINS, Chunk, rekey
from headrace.runtime.graph import Chunks, Context, Stage, helpers, run_chain
from headrace.runtime.tuning import ChunkTuner
from headrace.transforms.random import Draws, Keys, derive

_MOST_ITEMS = 4096


@dataclass(frozen=True)
class Mix(Start):
    recipes: tuple[Recipe, ...]
    weights: tuple[float, ...]

    name = "mix"

    @property
    def inputs(self) -> tuple[Recipe, ...]:
        return self.recipes

    def build(self, planner: Planner) -> None:
        parts = planner.build_inputs(self.recipes)
        branches = [
            Branch(
                part.plan.stages,
                part.plan.tuners,
                part.plan.cursor_width,
                weight,
                not part.recipe.one_shot,
                len(part.namers),
            )
            for part, weight in zip(parts, self.weights, strict=True)
        ]
        if len(planner.namers) > ORIGINS:
            raise ValueError(f"mix takes at most {ORIGINS} sources, not {len(planner.namers)}")
        if len({(part.batched, part.planar) for part in parts}) > 1:
            raise ValueError(
                "mix needs pipelines that are all batched or all not, and alike in ChannelsFirst"
            )
        planner.batched, planner.planar = parts[0].batched, parts[0].planar
        planner.plan.item_rows = parts[0].plan.item_rows
        planner.add(Mixer(branches, planner.seeds("Mixture"), planner.tuner()))

    def data_token(self) -> str:
        parts = repr([self.weights, *([*description(recipe).values()] for recipe in self.recipes)])
        return f"a mix of {len(self.recipes)} ({hashlib.sha256(parts.encode()).hexdigest()[:16]})"

    def cache_key(self) -> Any:
        return [self.weights, *(recipe.cache_key() for recipe in self.recipes)], ""

    def describe_start(self, seed: int) -> str:
        return f"mix([{', '.join(map(str, self.recipes))}], {list(self.weights)}, seed={seed})"

    def resuming(self, recipe: Recipe, before: Sequence[Op]) -> str:
        return "; ".join(f"pipeline {at} {part.resuming()}" for at, part in enumerate(self.recipes))


@dataclass(frozen=True)
class Branch:
    stages: Sequence[Stage]
    tuners: list[ChunkTuner]
    cursor_width: int
    weight: float
    replays: bool
    sources: int


@dataclass
class _Tap:
    output: Chunks
    cursor: Ints
    """After the last item that was drawn from it."""
    chunk: Chunk | None = None


class Mixer(Stage):
    """Its cursor is every branch's, side by side, then the number of draws. So each resumes its own way."""

    summary = "mix: draws from the pipelines above"
    counts = True

    def __init__(self, branches: Sequence[Branch], seed: Keys, tuner: ChunkTuner) -> None:
        super().__init__("mixer")
        self._branches, self._seed, self._tuner = branches, seed, tuner
        self._sources = np.array([branch.sources for branch in branches])
        self._first_sources = self._sources.cumsum() - self._sources
        self._bounds = np.cumsum([branch.weight for branch in branches])

    async def run(self, inbox: Chunks, outbox: Chunks, context: Context) -> None:
        taps: list[_Tap] = []
        try:
            async with helpers() as tasks:
                cursor = context.cursor
                for branch in self._branches:
                    # A budget each, or a branch that is seldom drawn would fill it, and starve the others.
                    budget = context.shared.budget.branch(branch.tuners, len(self._branches))
                    shared = replace(context.shared, budget=budget, replays=branch.replays)
                    own, cursor = cursor[: branch.cursor_width], cursor[branch.cursor_width :]
                    output = shared.channel(branch.stages[-1].meter, self.meter)
                    budget.has_output = output.has_cargo
                    taps.append(_Tap(output, np.array(own or [0] * branch.cursor_width)))
                    start = Context(shared, context.epoch, own, previous=context.previous)
                    tasks.start_soon(run_chain, branch.stages, output, start)
                await self._draw_all(taps, outbox, context)
        finally:
            for tap in taps:
                tap.output.close()

    async def _draw_all(self, taps: list[_Tap], outbox: Chunks, context: Context) -> None:
        budget, seed, drawn = context.shared.budget, derive(self._seed, context.epoch), context.count
        while True:
            await budget.admit(self.meter.blocked)
            numbers = drawn + np.arange(min(budget.rows, _MOST_ITEMS))
            uniform = Draws(derive(seed, numbers), 0).uniform(1)[0]
            choices = self._bounds.searchsorted(uniform * self._bounds[-1], "right")
            first = taps[choices[0]]
            if not first.chunk:
                first.chunk = await anext(first.output, None)
                if first.chunk is None:
                    return
            # As far as what is at hand goes, so that a slow branch holds back no item before its own.
            for index, tap in enumerate(taps):
                wanted = np.flatnonzero(choices == index)[len(tap.chunk or ()) :]
                choices = choices[: wanted[0]] if len(wanted) else choices
            chunk = _interleave(taps, choices).counted(numbers[: len(choices)] + 1)
            rekey(chunk.rows, choices)  # Branches may number their samples alike.
            keys, sources = chunk.rows[:, KEY], self._sources[choices]
            inner = keys % ORIGINS
            keys += self._first_sources[choices] + inner * (sources > 1) - inner
            drawn += len(chunk)
            self.meter.works[0].items += len(chunk)
            self._tuner.observe(len(chunk), 0, chunk.item_bytes)
            budget.revise()
            await outbox.send(chunk)
            del chunk


def _interleave(taps: list[_Tap], choices: NDArray[np.intp]) -> Chunk:
    rows = np.empty((len(choices), 4), np.int64)
    items: list[Any] = [None] * len(choices)
    members: list[Any] = [None] * len(choices)
    cursors, item_bytes = [], 0
    for index, tap in enumerate(taps):
        chosen, history = choices == index, tap.cursor[None]
        if tap.chunk and len(places := np.flatnonzero(chosen).tolist()):
            taken, tap.chunk = tap.chunk[: len(places)], tap.chunk[len(places) :] or None
            rows[places], item_bytes = taken.rows, max(item_bytes, taken.item_bytes)
            for number, (place, item) in enumerate(zip(places, taken.items(), strict=True)):
                items[place], members[place] = item, taken.members and taken.members[number]
            history, tap.cursor = np.vstack([history, taken.cursors]), taken.cursors[-1]
        cursors.append(history[chosen.cumsum()])
    chunk = Chunk(rows, np.hstack(cursors), items, item_bytes=item_bytes)
    return chunk if any(rows is None for rows in members) else replace(chunk, members=members)
