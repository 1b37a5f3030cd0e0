"""`mix`: draws each item from one of several pipelines.

Saved states point into these draws, so they must not change.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import repeat, takewhile
from numbers import Real
from typing import Any, NamedTuple

import anyio.lowlevel
import numpy as np
from numpy.typing import NDArray

from headrace.batch import RECEIPT, ROW_WIDTH
from headrace.formats.columns import Ints
from headrace.formats.errors import Error
from headrace.ops.batch import Batch
from headrace.ops.combine import Combiner, Input, interleave
from headrace.ops.map import Filter
from headrace.ops.repeat import Repeat, starved_mix
from headrace.ops.router import Route, RoutedCombination
from headrace.ops.shard import Shard, world_sizes
from headrace.ops.slice import Take
from headrace.plan.planner import Planner
from headrace.plan.recipe import Op, OrderOp, Start
from headrace.plan.state import description
from headrace.runtime.chunk import Chunk, new_rows
from headrace.runtime.cursor import ALL_DRAWS, Noted
from headrace.runtime.graph import Chunks, Context, Stage
from headrace.runtime.order import Order
from headrace.runtime.tuning import ChunkTuner
from headrace.transforms.random import Draws, Keys, derive

UNTIL = ("first", "all")

_MOST_ITEMS = 4096
_MOST_INTEGERS = (
    1 << 18
)  # In the rows and cursors of draws that are only listed. They take a few milliseconds.


class Phase(NamedTuple):
    """Settings that hold up to a draw of an epoch."""

    weights: tuple[float, ...]
    until: str
    epoch: int
    stop: int


@dataclass(frozen=True)
class Mix(RoutedCombination):
    weights: tuple[float, ...]
    until: str = "first"
    ranks_apart: bool = True
    """False only to go on from a state of the first release, in which all ranks drew alike."""
    phases: tuple[Phase, ...] = ()
    """The settings from before each resume that changed them, where later steps make those draws again."""

    name = "mix"
    frees_idle = False  # A pipeline that is seldom drawn would decode its block again for each item.
    drops_samples = (
        True  # Each pipeline is at an epoch of its own, so epochs arrive neither whole nor in order.
    )

    @staticmethod
    def key(path: Sequence[int]) -> str:
        """The name, in a state's notes, of the mix at that `Planner.path`."""
        return ".".join(map(str, ["mix", *path]))

    def place(self) -> tuple[int, int]:
        """The rank and the world size that it draws for: those of the pipeline with the most shards."""
        places = [(0, 1)]
        for _, operations in (leaf for recipe in self.recipes for leaf in recipe.leaves()):
            rank, size = 0, 1
            for own_rank, own_size in (op.resolved() for op in operations if isinstance(op, Shard)):
                rank, size = rank * own_size + own_rank, size * own_size
            places.append((rank, size))
        return max(places, key=lambda place: place[1]) if self.ranks_apart else places[0]

    @property
    def varies_count(self) -> bool:
        return self.until == "first"

    def is_endless(self, inputs: Sequence[bool]) -> bool:
        drawn = [endless for endless, weight in zip(inputs, self.weights, strict=True) if weight]
        return all(drawn) if self.until == "first" else any(drawn)

    def length(self, before: int | None, seed: int | None = None) -> int | None:
        drawn = (recipe for recipe, weight in zip(self.recipes, self.weights, strict=True) if weight)
        lengths = [recipe.count(exact=seed is not None) for recipe in drawn]
        if self.until == "all":
            return None if None in lengths else sum(filter(None, lengths))
        if any(length is not None for length in lengths):
            raise TypeError("a mix has no length if it ends with the first of its pipelines")
        return None

    def build(self, planner: Planner) -> None:
        chooser = _Chooser.of(self, planner)
        if dealing := self._dealing(planner.later):
            self._build_routed(planner, chooser, dealing)
            return
        parts = self.build_inputs(planner, self.recipes)
        for part in parts:
            part.apply_error_policy()
        inputs = self.attach(planner, parts)
        planner.add(Mixer(inputs, planner.tuner(), chooser))

    def _dealing(self, later: Sequence[Op]) -> list[Op]:
        """The operations up to a shard over several ranks, if the draws alone tell which items it keeps."""
        # A sharded pipeline's positions shift when it resumes at another world size.
        if not all(recipe.folds and not recipe.has(Shard) for recipe in self.recipes):
            return []
        ahead = list(takewhile(lambda op: op.folds and (isinstance(op, OrderOp) or op.per_item), later))
        ends = (at + 1 for at, op in enumerate(ahead) if math.prod(world_sizes([op])) > 1)
        return ahead[: max(ends, default=0)]

    def _build_routed(self, planner: Planner, chooser: "_Chooser", dealing: list[Op]) -> None:
        """List every rank's draws, let `dealing` choose among them, and only then make the items.

        The cursors are those that a `Mixer` before the same operations gives, so states fit either plan.
        """
        demand = planner.demand()
        planner.later[: len(dealing)] = [op for op in dealing if not isinstance(op, OrderOp)]
        parts, routed = self.build_routed_inputs(planner)
        orders = [order.inner for order in routed]
        own = Order(None, planner.seeds("source"))
        planner.plan.cursor_width = sum(order.cursor_width for order in orders)
        planner.add(lister := _DrawLister(chooser, orders, own, math.prod(world_sizes(dealing))))
        lister.demand = demand
        for operation in dealing:
            if isinstance(operation, OrderOp):
                operation.build(planner)
                planner.plan.stages[-1].summary = f"{operation.name}: of the draws, before any item is made"
        self.add_router(planner, parts, orders, own)

    def route(self, positions: Ints, lengths: Sequence[int | None]) -> Route:
        inner, owners = np.divmod(positions, len(lengths))
        return Route(owners, inner)

    def salt(self, seed: int, number: int) -> int:
        return number

    def settings(self) -> dict[str, Any]:
        settings = {"weights": list(self.weights), "until": self.until, "ranks_apart": self.ranks_apart}
        phases = [[list(weights), *rest] for weights, *rest in self.phases]
        return settings | ({"phases": phases} if phases else {})

    def _options(self) -> list[str]:
        """What else decides the draws. It is empty where the first release drew the same."""
        rank, size = self.place()
        return ["until all end"] * (self.until == "all") + [f"drawn for rank {rank} of {size}"] * (size > 1)

    def data_token(self) -> str:
        return ", ".join([super().data_token(), *self._options()])

    def token_parts(self) -> list[Any]:
        return [self.weights, *([*description(recipe).values()] for recipe in self.recipes)]

    def cache_key(self) -> Any:
        return [self.weights, *(recipe.cache_key() for recipe in self.recipes), *self._options()], ""

    def describe_start(self, seed: int) -> str:
        until = "" if self.until == "first" else f", until={self.until!r}"
        return f"mix([{', '.join(map(str, self.recipes))}], {list(self.weights)}{until}, seed={seed})"


def are_weights(weights: Sequence[Any], count: int) -> bool:
    numbers = all(isinstance(weight, Real) and 0 <= float(weight) < math.inf for weight in weights)
    return len(weights) == count and numbers and any(weights)


class _Chooser(NamedTuple):
    """What decides a mix's draws, in any epoch."""

    mix: Mix
    seed: Keys
    offset: float
    """The ranks' numbers are evenly spaced by this, so that even one step's items follow the weights."""
    repeated: bool
    """An endless repeat follows."""
    key: str | None
    """Its name, if a later step must note how far it has read."""

    @classmethod
    def of(cls, mix: Mix, planner: Planner) -> "_Chooser":
        (rank, size), later = mix.place(), planner.later + planner.outer
        repeated = any(isinstance(op, Repeat) and op.count is None for op in later)
        replayed = any(op.shapes_cursor(planner.recipe, ()) and not seeks(op) for op in later)
        key = Mix.key(planner.path) if replayed else None
        return cls(mix, planner.seeds("Mixture"), rank / size, repeated, key)


class _Drawn(Noted):
    """A count of draws. Its `note` is the name of the mix, and the epoch."""

    __slots__ = ()

    def saved(self) -> Any:
        key, epoch = self.note
        return {"reach": {key: [epoch, self.number]}}


class _Drawing:
    """One epoch of a mix: which pipeline each draw takes from, and what the end of a pipeline means."""

    def __init__(self, chooser: _Chooser, context: Context) -> None:
        self._chooser, self._epoch, self._drawn = chooser, context.epoch, context.count
        self._enter_phase()

    def _enter_phase(self) -> None:
        """The ends of the pipelines are then found anew."""
        mix = self._chooser.mix
        ahead = (each for each in mix.phases if (each.epoch, each.stop) > (self._epoch, self._drawn))
        weights, self._until, epoch, stop = next(ahead, (mix.weights, mix.until, self._epoch, ALL_DRAWS))
        self._weights, self._stop = np.array(weights), stop if epoch == self._epoch else ALL_DRAWS
        self._going = self._weights > 0

    @property
    def has_ended(self) -> bool:
        return not self._going.any()

    def choose(self, most: int) -> Ints:
        """The pipeline for each of the next draws, among those that have not ended."""
        numbers, going = np.arange(self._drawn, min(self._drawn + most, self._stop)), self._going
        keys, bounds = derive(derive(self._chooser.seed, self._epoch), numbers), self._weights.cumsum()
        choices: Ints = bounds.searchsorted(self._uniform(keys, 0, 1)[0] * bounds[-1], "right")
        if (again := ~going[choices]).any():
            # The shortest of exponential waits wins. Removing a loser changes no winner, so the result does
            # not depend on which ends have been found so far, and a state need not list them.
            waits = -np.log1p(-self._uniform(keys[again], 1, len(going))[going])
            choices[again] = np.flatnonzero(going)[(waits / self._weights[going, None]).argmin(axis=0)]
        return choices

    def _uniform(self, keys: Keys, salt: int, count: int) -> NDArray[np.float64]:
        shifted = Draws(keys, salt).uniform(count) + self._chooser.offset
        return np.asarray(shifted - np.floor(shifted))

    def counted(self, chunk: Chunk) -> Chunk:
        """Count the draws that gave these items, and add the counts to their cursors."""
        first, self._drawn = self._drawn + 1, self._drawn + len(chunk)
        if self._drawn == self._stop:
            self._enter_phase()
        if (key := self._chooser.key) is None:
            return chunk.counted(np.arange(first, self._drawn + 1))
        counts = map(_Drawn, range(first, self._drawn + 1), repeat((key, self._epoch)), repeat(False))
        return chunk.counted(np.fromiter(counts, object, len(chunk)))

    def end(self, number: int, *, empty: bool) -> None:
        """A draw has found that pipeline at its end. An endless repeat within it raises an error instead."""
        recipe, first = self._chooser.mix.recipes[number], self._until == "first"
        endless = any(_is_endless(operations) for _, operations in recipe.leaves())
        if empty and (endless or (first and self._chooser.repeated)):
            raise Error(starved_mix(number, recipe))
        self._going[slice(None) if first else number] = False


def _is_endless(operations: Iterable[Op]) -> bool:
    """Whether they have an endless repeat, with no `take` after it."""
    endless = False
    for operation in operations:
        if isinstance(operation, Repeat) and not operation.count:
            endless = operation.count is None
        endless &= not isinstance(operation, Take)
    return endless


class Mixer(Combiner):
    """Its own number on the cursor is the count of draws."""

    summary = "mix: draws from the pipelines above"
    counts = True

    def __init__(self, inputs: Sequence[Input], tuner: ChunkTuner, chooser: _Chooser) -> None:
        super().__init__("mixer", inputs, tuner)
        self._chooser = chooser

    async def run(self, inbox: Chunks, outbox: Chunks, context: Context) -> None:
        budget, drawing = context.shared.budget, _Drawing(self._chooser, context)
        async with self.running(self.inputs, context) as taps:
            while not drawing.has_ended:
                await budget.admit(self.meter.blocked)
                choices = drawing.choose(min(budget.rows, _MOST_ITEMS))
                if (chunk := await interleave(taps, choices)) is None:
                    drawing.end(choices[0], empty=not any(taps[choices[0]].cursor))
                    continue
                await self.send(drawing.counted(chunk), outbox, context)
                del chunk


class _DrawLister(Stage):
    """Lists the draws from indexed pipelines, with a `Mixer`'s cursors, and reads nothing.

    A row's id is the position in its pipeline, times the count of pipelines, plus the pipeline's number.
    """

    summary = "lister: computes the draws of the mix, so that only this rank's items are made"
    counts = True

    def __init__(self, chooser: _Chooser, orders: Sequence[Order], own: Order, ranks: int) -> None:
        super().__init__("lister")
        self._chooser, self._orders, self._own, self._ranks = chooser, orders, own, ranks

    async def run(self, inbox: Chunks, outbox: Chunks, context: Context) -> None:
        budget, drawing = context.shared.budget, _Drawing(self._chooser, context)
        edges = np.cumsum([order.cursor_width for order in self._orders])
        last = np.array(context.cursor[:-1] or [0] * edges[-1], np.int64)
        positions = np.array(
            [
                order.resume(context.epoch, tuple(cursor.tolist()))[1]
                for order, cursor in zip(self._orders, np.split(last, edges[:-1]), strict=True)
            ]
        )
        window = (ledger := context.shared.ledger).windows.get(self)
        most = max(_MOST_ITEMS, _MOST_INTEGERS // (ROW_WIDTH + len(last)))
        while not drawing.has_ended:
            await budget.admit(self.meter.blocked)
            room = math.inf if window is None else await window.wait_for_room(self.meter.blocked)
            choices = drawing.choose(int(min(budget.rows * self._ranks, most, room)))
            if not len(possible := self._possible(choices, positions)):
                drawing.end(choices[0], empty=not positions[choices[0]])
                continue
            chunk = self._list(possible, positions, np.split(last, edges[:-1]), context.epoch)
            if window is not None:
                chunk.rows[:, RECEIPT] = ledger.issue(window, len(chunk), context.shared.scopes)
            positions += np.bincount(possible, minlength=len(positions))
            last, chunk.item_bytes = chunk.cursors[-1], budget.row_bytes
            self.meter.works[0].items += len(chunk)
            await outbox.send(drawing.counted(chunk))
            await anyio.lowlevel.checkpoint()  # A long `skip` drops every chunk, and so never makes us wait.
        context.listed.set()

    def _possible(self, choices: Ints, positions: Ints) -> Ints:
        """The choices before the first that finds its pipeline at an end."""
        for number, order in enumerate(self._orders):
            if order.length is not None:
                left = max(order.length - positions[number], 0)
                if len(beyond := np.flatnonzero(choices == number)[left:]):
                    choices = choices[: beyond[0]]
        return choices

    def _list(self, choices: Ints, positions: Ints, before: Sequence[Ints], epoch: int) -> Chunk:
        ids, cursors = np.empty_like(choices), []
        for number, order in enumerate(self._orders):
            chosen = choices == number
            taken = positions[number] + np.arange(chosen.sum())
            ids[chosen] = taken * len(self._orders) + number
            after = np.column_stack(order.cursors(np.full(len(taken), epoch), taken))
            cursors.append(np.vstack([before[number], after])[chosen.cumsum()])
        return Chunk(new_rows(self._own.seed, epoch, ids), np.hstack(cursors))


def seeks(operation: Op) -> bool:
    """Whether an operation that shapes the cursor resumes without seeing any item a second time."""
    return (
        operation.folds if isinstance(operation, OrderOp) else isinstance(operation, Start | Batch | Filter)
    )
