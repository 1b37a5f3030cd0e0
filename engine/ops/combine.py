"""What the operations with several inputs share. Each input runs as a chain of its own, inside one stage."""

import hashlib
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from typing import Any, ClassVar

import numpy as np

from headrace.batch import KEY, ROW_WIDTH, SOURCE
from headrace.formats.columns import Ints
from headrace.formats.storage.extents import groups_of
from headrace.ops.one_shot import Bookmark
from headrace.plan.planner import Planner
from headrace.plan.recipe import Op, Recipe, Start
from headrace.plan.state import description
from headrace.runtime.chunk import ORIGINS, Chunk, concatenate, rekeyed
from headrace.runtime.graph import Chunks, Context, Stage, helpers, run_chain
from headrace.runtime.ledger import Ledger
from headrace.runtime.lineage import KeyRules, Rule, pop, push
from headrace.runtime.tuning import ChunkTuner
from headrace.transforms.random import derive


@dataclass(frozen=True)
class Input:
    """One of the combined pipelines, compiled."""

    stages: Sequence[Stage]
    tuners: list[ChunkTuner]
    cursor_width: int
    replays: bool
    sources: range
    """The numbers of its sources, among those of all the inputs."""
    salt: int
    """Tells its samples' keys from those of other inputs, which may number their samples alike."""
    number: int | None
    """What `Batch.sources` gives for its rows. With None they keep what they have, as in a zip."""
    free: Sequence[Callable[[], None]]
    """These free what its sources keep in memory, such as decoded blocks. It can still be read afterwards."""


class Tap:
    """Reads the output of a running input, any number of items at a time."""

    def __init__(self, input: Input, output: Chunks, cursor: tuple[int, ...], ledger: Ledger) -> None:
        self._input, self._output, self.ledger = input, output, ledger
        self._chunk: Chunk | None = None
        self.cursor = np.array(cursor) if cursor else np.zeros(input.cursor_width, np.int64)
        """The input's cursor after the last item that was taken."""

    @property
    def ready(self) -> int:
        """How many items can be taken without waiting."""
        return len(self._chunk or ())

    async def wait(self, count: int = 1) -> bool:
        """Wait for `count` items to be ready. False if the input ends first."""
        while self.ready < count and (chunk := await anext(self._output, None)) is not None:
            self._chunk = concatenate(self._chunk, chunk) if self._chunk else chunk
        return self.ready >= count

    def take(self, count: int) -> Chunk:
        """Some of the ready items. Each row gets a key of its own, which also names the row's source."""
        assert self._chunk is not None
        taken, self._chunk = self._chunk[:count], self._chunk[count:] or None
        rows, self.cursor = taken.rows.copy(), taken.cursors[-1]
        rows[:, KEY] = _tapped(rows[:, KEY], self._input.salt, self._input.sources)
        taken = taken.at(rows, taken.cursors)
        if self._input.number is not None:
            push(rows, self._input.number)
            taken.members = taken.members and [each.copy() for each in taken.members]
            for each in (rows, *(taken.members or ())):
                each[..., SOURCE] = self._input.number
        return taken


def _tapped(keys: Ints, salt: int, sources: range) -> Ints:
    keys = rekeyed(keys, salt)
    inner = keys % ORIGINS
    return keys + (sources.start + inner * (len(sources) > 1) - inner)


def _tapped_rule(rule: Rule, salt_at: int, sources: range) -> Rule:
    return lambda ids, lineages, seeds: _tapped(rule(ids, lineages, seeds), seeds[salt_at], sources)


async def interleave(taps: Sequence[Tap], choices: Ints) -> Chunk | None:
    """The next item of each tap that `choices` names in turn, or None if the first of them has ended.

    It waits for the first item alone, so that a slow input holds back no item before its own.
    The cursors are those of all the taps, side by side.
    """
    if not await taps[choices[0]].wait():
        return None
    for index in np.unique(choices).tolist():
        if len(unready := np.flatnonzero(choices == index)[taps[index].ready :]):
            choices = choices[: unready[0]]
    parts: list[tuple[Ints, Chunk]] = []
    cursors = []
    for index, tap in enumerate(taps):
        chosen, history = choices == index, tap.cursor[None]
        if len(places := np.flatnonzero(chosen)):
            parts.append((places, taken := tap.take(len(places))))
            history = np.vstack([history, taken.cursors])
        cursors.append(history[chosen.cumsum()])
    if len(parts) == 1:
        return taken.at(taken.rows, np.hstack(cursors))
    rows = np.empty((len(choices), ROW_WIDTH), np.int64)
    items, members = np.empty((2, len(choices)), object)
    for places, taken in parts:
        rows[places], items[places] = taken.rows, np.fromiter(taken.items(), object, len(places))
        if taken.members is not None:
            members[places] = np.fromiter(taken.members, object, len(places))
    chunk = Chunk(rows, np.hstack(cursors), item_bytes=max(taken.item_bytes for _, taken in parts))
    chunk.members = None if any(taken.members is None for _, taken in parts) else members.tolist()
    return chunk.holding(items.tolist(), any(taken.failed for _, taken in parts))


class Combiner(Stage):
    """The stage that runs the inputs. Its cursor includes theirs, so that each resumes in its own way.

    `run` takes items from the taps that `running` gives, and passes chunks to `send`. Each item's cursor must
    hold the inputs' cursors, as `interleave` makes it, and then the stage's own number if it sets `counts`.
    """

    def __init__(self, name: str, inputs: Sequence[Input], tuner: ChunkTuner) -> None:
        super().__init__(name)
        self.inputs, self.tuner = inputs, tuner

    @asynccontextmanager
    async def running(
        self, inputs: Sequence[Input], context: Context, inboxes: Sequence[Chunks] = ()
    ) -> AsyncIterator[list[Tap]]:
        """Run `inputs`. Their cursors stand side by side at the start of `context.cursor`."""
        taps, cursor = [], context.cursor
        with ExitStack() as outputs:
            async with helpers() as tasks:
                for input, inbox in zip_longest(inputs, inboxes):
                    # With one budget for all, an input that is seldom read would fill it and starve the rest.
                    budget = context.shared.budget.branch(input.tuners, len(inputs))
                    shared = replace(context.shared, budget=budget, replays=input.replays)
                    own, cursor = cursor[: input.cursor_width], cursor[input.cursor_width :]
                    output = shared.channel(input.stages[-1].meter, self.meter)
                    outputs.callback(output.close)
                    budget.has_output = output.has_cargo
                    taps.append(Tap(input, output, own, shared.ledger))
                    continued = context.continued and not context.cursor  # Else the input's own cursor tells.
                    start = Context(
                        shared, context.epoch, own, previous=context.previous, continued=continued
                    )
                    tasks.start_soon(run_chain, input.stages, output, start, inbox)
                yield taps

    async def send(self, chunk: Chunk, outbox: Chunks, context: Context) -> None:
        """Send a chunk on, and report its size to the stats and the budget."""
        self.meter.works[0].items += len(chunk)
        self.tuner.observe(len(chunk), 0, chunk.item_bytes)
        context.shared.budget.revise()
        await outbox.send(chunk)


@dataclass(frozen=True)
class Combination(Start):
    """An operation that starts a recipe from other recipes.

    `build` calls `build_inputs`, then `attach`, and then adds a Combiner to the planner. To keep bad samples
    from the Combiner, call `apply_error_policy` on each input's planner before `attach`.
    """

    recipes: tuple[Recipe, ...]

    alike: ClassVar[bool] = True
    """Each of its items is one input's. Otherwise it is a tuple, with a field for each input."""

    @property
    def inputs(self) -> tuple[Recipe, ...]:
        return self.recipes

    def build_inputs(self, planner: Planner, recipes: Sequence[Recipe]) -> list[Planner]:
        """The planner of each, with its last steps still waiting."""
        images, alike = planner.later_images(), self.alike
        parts = [
            # An input whose items become one field of a tuple gives bare images, if that field is an image.
            planner.build_input(recipe, number, images if alike else ["image"] * (number in images))
            for number, recipe in enumerate(recipes)
        ]
        if alike and len({(part.batched, part.planar) for part in parts}) > 1:
            raise ValueError(
                f"{self.name} needs pipelines that are all batched or all not, and alike in ChannelsFirst"
            )
        planar = frozenset(number for number, part in enumerate(parts) if part.planar)
        planner.planar = parts[0].planar if alike else planar
        planner.batched = all(part.batched for part in parts)
        planner.plan.item_rows = parts[0].plan.item_rows if planner.batched else 1
        return parts

    def attach(self, planner: Planner, parts: Sequence[Planner]) -> list[Input]:
        """Finish the inputs' plans, and account for them in `planner`."""
        inputs, planner.namers = [], []
        for number, part in enumerate(parts):
            part.flush()
            if planner.recipe.one_shot and not part.recipe.one_shot:
                part.add(Bookmark(part.recipe, part.outer))
            plan, first = part.plan, len(planner.namers)
            planner.plan.add_input(plan)
            planner.plan.cursor_width += plan.cursor_width
            planner.namers += part.namers
            planner.feeding += part.feeding
            planner.borrowed |= part.borrowed
            planner.collated |= part.collated
            planner.draws_order |= part.draws_order
            sources, salt = range(first, len(planner.namers)), self.salt(planner.recipe.seed, number)
            replays, shown = not part.recipe.one_shot, number if self.alike else None
            inputs.append(
                Input(plan.stages, plan.tuners, plan.cursor_width, replays, sources, salt, shown, plan.free)
            )
        if len(planner.namers) > ORIGINS:
            raise ValueError(f"{self.name} takes at most {ORIGINS} sources, not {len(planner.namers)}")
        planner.key_rules = self._key_rules(parts, inputs)
        return inputs

    def _key_rules(self, parts: Sequence[Planner], inputs: Sequence[Input]) -> KeyRules:
        seeds, rules, members = [input.salt for input in inputs], [], list[Rule]()
        for number, (part, input) in enumerate(zip(parts, inputs, strict=True)):
            own = part.key_rules.shifted(len(seeds))
            rules.append(_tapped_rule(own.rows, number, input.sources))
            seeds += own.seeds
            members += own.members
        return KeyRules(tuple(seeds), partial(self.combined_keys, rules), tuple(members))

    def combined_keys(self, rules: Sequence[Rule], ids: Ints, lineages: Ints, seeds: Sequence[int]) -> Ints:
        """The rule for its rows, given those for the rows that each input's tap gives."""
        (numbers, lineages), keys = pop(lineages), np.zeros_like(ids)
        for number, rows in groups_of(numbers % len(rules)).items():
            keys[rows] = rules[number](ids[rows], lineages[rows], seeds)
        return keys

    def salt(self, seed: int, number: int) -> int:
        return int(derive(seed, number).item())

    def data_token(self) -> str:
        parts = hashlib.sha256(repr(self.token_parts()).encode()).hexdigest()[:16]
        return f"a {self.name} of {len(self.recipes)} ({parts})"

    def token_parts(self) -> list[Any]:
        # This operation follows each input, so that their tokens include what its own cursor depends on.
        return [[*description(recipe.then(self)).values()] for recipe in self.recipes]

    def cache_key(self) -> Any:
        return [self.name, *(recipe.cache_key() for recipe in self.recipes)], ""

    def describe_start(self, seed: int) -> str:
        return f"{self.name}([{', '.join(map(str, self.recipes))}], seed={seed})"

    def resuming(self, recipe: Recipe, before: Sequence[Op]) -> str:
        return "; ".join(f"pipeline {at} {part.resuming()}" for at, part in enumerate(self.recipes))
