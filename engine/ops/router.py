"""Combining indexed pipelines: the positions are listed first, and a router asks each input for its own."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, NamedTuple

import numpy as np

from headrace.batch import EPOCH, ID, KEY, MASK, RECEIPT, Rows
from headrace.formats.columns import Ints
from headrace.formats.storage.blocks import Blocks
from headrace.formats.storage.extents import groups_of
from headrace.ops.combine import Combination, Combiner, Input, Tap, interleave
from headrace.ops.shard import with_lanes
from headrace.plan.planner import Planner
from headrace.plan.recipe import OrderOp, Seeds
from headrace.runtime.channel import Channel
from headrace.runtime.chunk import Chunk, new_rows, rekey
from headrace.runtime.failure import raisable
from headrace.runtime.graph import Chunks, Context, helpers
from headrace.runtime.order import Derived, Order
from headrace.runtime.stats import Meter
from headrace.runtime.tuning import USUAL, ChunkTuner
from headrace.runtime.waiting import in_thread
from headrace.stages.lister import Lister

# An input that a shuffle still draws from is very unlikely to be left out of so many rows.
_IDLE_ROWS, _IDLE_ROWS_PER_INPUT = 256, 16


class Route(NamedTuple):
    """Where the items of some listed rows are."""

    owners: Ints | None
    """The input of each row. None if each row needs an item of every input."""
    positions: Ints
    """The position of each row's item in its input."""


class RoutedCombination(Combination):
    """A combination that can tell from a listed position alone which items of its inputs it needs."""

    frees_idle: ClassVar[bool] = True
    """Its router may take an input that has not been asked for a while to be finished."""

    @abstractmethod
    def route(self, positions: Ints, lengths: Sequence[int | None]) -> Route:
        """Find these positions of its own among inputs of those lengths."""

    async def gather(self, taps: Sequence[Tap], rows: Chunk) -> Chunk | None:
        """The items for the first of these rows, and for as many of the next as are ready.

        `rows.data` has the `owners` of their route.
        """
        return await interleave(taps, rows.data)

    def build_routed_inputs(self, planner: Planner) -> tuple[list[Planner], list["_Routed"]]:
        """The planners of inputs that fold, and their orders. `add_router` then asks them for positions."""
        parts = self.build_inputs(planner, [recipe.then(_RouteEnd()) for recipe in self.recipes])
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


class IndexedCombination(RoutedCombination):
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
        folded = with_lanes(
            planner.take_order_ops(), lambda: blocks is not None and blocks.lanes > 1, planner
        )
        order = planner.fold(folded, own, blocks)
        planner.add_lister(order)
        self.add_router(planner, parts, orders, own)


@dataclass(frozen=True)
class _RouteEnd(OrderOp):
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
    def lanes(self) -> int:
        """A shuffle after the combination may read all of the source's lanes."""
        return self.inner.lanes if self.blocks is None else self.blocks.lanes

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
        op: RoutedCombination,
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
                    if chunk.data is not None and (counts := np.bincount(chunk.data)).max() < len(chunk):
                        # Taking only what is ready would cut the chunk at every change of input.
                        for number in np.flatnonzero(counts).tolist():
                            await taps[number].wait(counts[number])
                    while done < len(chunk):
                        part = await self._op.gather(taps, chunk[done:])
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
                owners, positions = self._op.route(chunk.ids, self._lengths)
                # This channel bounds the requests, and holds their budget.
                await listed.send(chunk.holding(owners, failed=False))
                inbox.release()
                total += len(chunk)
                asked = (
                    dict.fromkeys(range(len(requests)), slice(None)) if owners is None else groups_of(owners)
                )
                for number, rows in asked.items():
                    if not requests[number].finished:
                        last_asked[number] = total
                        requests[number].put(Chunk(chunk.rows[rows], positions[rows, None], item_bytes=0))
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
