"""What the operations with several inputs share. Each input runs as a chain of its own, inside one stage."""

import hashlib
from abc import abstractmethod
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from typing import Any, ClassVar

import numpy as np

from headrace.batch import EPOCH, ID, KEY, MASK, RECEIPT, ROW_WIDTH, SOURCE, Rows
from headrace.formats.columns import Ints
from headrace.formats.storage.blocks import Blocks
from headrace.plan.planner import Planner
from headrace.plan.recipe import Op, OrderOp, Recipe, Seeds, Start
from headrace.plan.state import description
from headrace.runtime.channel import Channel
from headrace.runtime.chunk import ORIGINS, Chunk, concatenate, new_rows, rekey
from headrace.runtime.failure import raisable
from headrace.runtime.graph import Chunks, Context, Stage, helpers, run_chain
from headrace.runtime.ledger import Ledger
from headrace.runtime.order import Derived, Order
from headrace.runtime.stats import Meter
from headrace.runtime.tuning import USUAL, ChunkTuner
from headrace.runtime.waiting import in_thread
from headrace.stages.lister import Lister
from headrace.transforms.random import derive

# An input that a shuffle still draws from is very unlikely to be left out of so many rows.
_IDLE_ROWS, _IDLE_ROWS_PER_INPUT = 256, 16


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
        rows, sources, self.cursor = taken.rows.copy(), self._input.sources, taken.cursors[-1]
        rekey(rows, self._input.salt)
        inner = rows[:, KEY] % ORIGINS
        rows[:, KEY] += sources.start + inner * (len(sources) > 1) - inner
        taken = taken.at(rows, taken.cursors)
        if self._input.number is not None:
            taken.members = taken.members and [each.copy() for each in taken.members]
            for each in (rows, *(taken.members or ())):
                each[..., SOURCE] = self._input.number
        return taken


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


Route = list[tuple[Ints, Ints]]
"""For each input, which rows of a chunk need an item of it, and those items' positions in the input."""


@dataclass(frozen=True)
class Combination(Start):
    """An operation that starts a recipe from other recipes.

    `build` calls `build_inputs`, then `attach`, and then adds a Combiner to the planner. To keep bad samples
    from the Combiner, call `apply_error_policy` on each input's planner before `attach`.
    """

    recipes: tuple[Recipe, ...]

    alike: ClassVar[bool] = True
    """Each of its items is one input's. Otherwise it is a tuple, with a field for each input."""
    frees_idle: ClassVar[bool] = True
    """Its router may take an input that has not been asked for a while to be finished."""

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
            plan, first = part.plan, len(planner.namers)
            planner.plan.add_input(plan)
            planner.plan.cursor_width += plan.cursor_width
            planner.namers += part.namers
            planner.feeding += part.feeding
            planner.borrowed |= part.borrowed
            planner.collated |= part.collated
            sources, salt = range(first, len(planner.namers)), self.salt(planner.recipe.seed, number)
            replays, shown = not part.recipe.one_shot, number if self.alike else None
            inputs.append(
                Input(plan.stages, plan.tuners, plan.cursor_width, replays, sources, salt, shown, plan.free)
            )
        if len(planner.namers) > ORIGINS:
            raise ValueError(f"{self.name} takes at most {ORIGINS} sources, not {len(planner.namers)}")
        return inputs

    def build_routed_inputs(self, planner: Planner) -> tuple[list[Planner], list["_Routed"]]:
        """The planners of inputs that fold, and their orders. `add_router` then asks them for positions."""
        parts = self.build_inputs(planner, [recipe.then(_Route()) for recipe in self.recipes])
        orders = (lister.order for part in parts if isinstance(lister := part.plan.stages[0], Lister))
        return parts, [order for order in orders if isinstance(order, _Routed)]

    def add_router(self, planner: Planner, parts: list[Planner], orders: Sequence[Order], own: Order) -> None:
        """Add the stage that makes the item for each listed row of the order `own`."""
        lengths = [order.length for order in orders]
        for part, inner in zip(parts, orders, strict=True):
            part.plan.stages[0] = part.plan.all_stages[0] = _InputLister(inner, own)
            part.plan.cursor_width = 0
        inputs = self.attach(planner, parts)
        # A chunk is shared out among the inputs, so it must be large enough to occupy their workers.
        width = max((tuner.width for input in inputs for tuner in input.tuners), default=1)
        limits = USUAL._replace(time_factor=len(inputs))
        planner.add(_Router(self, lengths, inputs, planner.tuner(width, limits)))

    @abstractmethod
    def route(self, positions: Ints, lengths: Sequence[int | None]) -> Route: ...

    @abstractmethod
    async def gather(
        self, taps: Sequence[Tap], positions: Ints, lengths: Sequence[int | None]
    ) -> Chunk | None:
        """The items at the first of these positions, and at as many of the next as are ready."""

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


class IndexedCombination(Combination):
    """It is indexed if its inputs are. Later operations then fold into an order of its own positions."""

    drops_samples = numbers_epochs = True

    @property
    def indexed(self) -> bool:
        return all(recipe.folds for recipe in self.recipes) and self.length(None) is not None

    @property
    def changes_count(self) -> bool:  # type: ignore[override]
        return not self.indexed

    @property
    def varies_count(self) -> bool:
        return False

    def is_endless(self, inputs: Sequence[bool]) -> bool:
        return self.combined_length([None if endless else 1 for endless in inputs]) is None

    def length(self, before: int | None, seed: int | None = None) -> int | None:
        return self.combined_length([recipe.count(exact=seed is not None) for recipe in self.recipes])

    def claimed_length(self, seed: int | None) -> int | None:
        return self.combined_length(
            [each.count(exact=seed is not None, claimed=True) for each in self.recipes]
        )

    @abstractmethod
    def combined_length(self, lengths: Sequence[int | None]) -> int | None: ...

    @abstractmethod
    def combined_blocks(self, blocks: Sequence[Blocks | None]) -> Blocks | None:
        """Given those of each input that is compressed and in its source's order."""

    @abstractmethod
    def build_sequential(self, planner: Planner, parts: list[Planner]) -> None:
        """Where it is not indexed, `attach` the inputs and add a Combiner that reads them in order."""

    def build(self, planner: Planner) -> None:
        if not self.indexed:
            self.build_sequential(planner, self.build_inputs(planner, self.recipes))
            return
        parts, orders = self.build_routed_inputs(planner)
        lengths = [order.length for order in orders]
        blocks = self.combined_blocks([order.blocks for order in orders if order.length != 0])
        own = Order(self.combined_length(lengths), planner.seeds("source"))
        order = planner.fold(planner.take_order_ops(), own, blocks)
        planner.add_lister(order)
        self.add_router(planner, parts, orders, own)


@dataclass(frozen=True)
class _Route(OrderOp):
    """Ends an input of a router, which may ask for its positions in any order."""

    name = "route"
    reorders = True

    def fold(self, order: Order, seeds: Seeds, blocks: Blocks | None) -> Order:
        return _Routed(order.length, order.seed, order, blocks if type(order) is Order else None)

    def build(self, planner: Planner) -> None:
        raise AssertionError("it follows only operations that fold")


@dataclass(frozen=True)
class _Routed(Derived):
    blocks: Blocks | None

    @property
    def steps(self) -> list[str]:
        return self.inner.steps

    def rows(self, epochs: Ints, positions: Ints) -> Rows:
        return self.inner.rows(epochs, positions)


class _InputLister(Lister):
    """Lists the positions that the router sends, which it gets as rows of the combination's own order."""

    def __init__(self, order: Order, outer: Order) -> None:
        super().__init__(order, 1)
        self._outer = outer

    async def run(self, inbox: Chunks, outbox: Chunks, context: Context) -> None:
        async for chunk in inbox:
            work = partial(self._rows, chunk.rows, chunk.cursors[:, 0])
            rows = await in_thread(work) if self.order.slow else work()
            self.meter.works[0].items += len(rows)
            await outbox.send(Chunk(rows, chunk.cursors[:, :0]))

    def _rows(self, outer: Rows, positions: Ints) -> Rows:
        rows = self.order.rows(outer[:, EPOCH], positions)
        rows[:, MASK] &= outer[:, MASK]
        # `sample` gives a repeated position a new key, and the input's draws must differ likewise.
        again = outer[:, KEY] != new_rows(self._outer.seed, 0, outer[:, ID])[:, KEY]
        repeats = rows[again]
        rekey(repeats, outer[again, KEY])
        rows[again] = repeats
        return rows


class _Router(Combiner):
    """Sends each listed position to the inputs that it needs, and gathers their items in the listed order."""

    def __init__(
        self,
        op: Combination,
        lengths: Sequence[int | None],
        inputs: Sequence[Input],
        tuner: ChunkTuner,
    ) -> None:
        super().__init__(op.name, inputs, tuner)
        self.summary = f"{op.name}: asks the pipelines above for the listed items"
        self._op, self._lengths = op, lengths

    async def run(self, inbox: Chunks, outbox: Chunks, context: Context) -> None:
        shared, gathered = context.shared, 0
        last_asked: dict[int, int] = {}  # By input: the rows listed up to its last request.
        listed: Channel[Chunk] = shared.channel(Meter(blocked=self.meter.blocked), Meter())
        requests: list[Chunks] = [shared.channel(Meter(), input.stages[0].meter) for input in self.inputs]
        try:
            async with (
                self.running(self.inputs, replace(context, cursor=()), requests) as taps,
                helpers() as tasks,
            ):
                tasks.start_soon(self._request_all, inbox, listed, requests, last_asked)
                async for chunk in listed:
                    done, item_bytes = 0, 0
                    counts = [len(rows) for rows, _ in self._op.route(chunk.ids, self._lengths)]
                    if self._op.alike and max(counts) < len(chunk):
                        # Taking only what is ready would cut the chunk at every change of input.
                        for tap, count in zip(taps, counts, strict=True):
                            await tap.wait(count)
                    while done < len(chunk):
                        part = await self._op.gather(taps, chunk.rows[done:, ID], self._lengths)
                        assert part is not None
                        done, item_bytes = done + len(part), max(item_bytes, part.item_bytes)
                        part.rows[:, RECEIPT] = chunk.rows[done - len(part) : done, RECEIPT]
                        await outbox.send(part.at(part.rows, chunk.cursors[done - len(part) : done]))
                        del part
                    self.meter.works[0].items += done
                    self.tuner.observe(done, done * self._item_seconds(), item_bytes)
                    shared.budget.revise()
                    gathered += done
                    if self._op.frees_idle:
                        self._free_idle(last_asked, gathered)
        finally:
            listed.close()

    async def _request_all(
        self, inbox: Chunks, listed: Chunks, requests: Sequence[Chunks], last_asked: dict[int, int]
    ) -> None:
        total = 0
        try:
            async for chunk in inbox:
                await listed.send(chunk)  # This channel bounds the requests, and holds their budget.
                inbox.release()
                total += len(chunk)
                for number, (rows, positions) in enumerate(self._op.route(chunk.ids, self._lengths)):
                    if len(rows) and not requests[number].finished:
                        last_asked[number] = total
                        requests[number].put(Chunk(chunk.rows[rows], positions[:, None], item_bytes=0))
            listed.finish()
        except Exception as error:
            listed.finish(raisable(error))

    def _free_idle(self, last_asked: dict[int, int], gathered: int) -> None:
        """Or every input that was ever read would keep its decoded blocks."""
        idle_rows = max(_IDLE_ROWS, _IDLE_ROWS_PER_INPUT * len(self.inputs))
        for number in [number for number, total in last_asked.items() if gathered - total > idle_rows]:
            del last_asked[number]
            for free in self.inputs[number].free:
                free()

    def _item_seconds(self) -> float:
        works = (work for input in self.inputs for stage in input.stages for work in stage.meter.works)
        return sum(work.seconds for work in works) / self.meter.works[0].items
