"""`mix`: draws each item from one of several pipelines.

Saved states point into these draws, so they must not change.
"""

import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from numbers import Real
from typing import Any

import anyio.lowlevel
import numpy as np
from numpy.typing import NDArray

from headrace.batch import RECEIPT, ROW_WIDTH
from headrace.formats.columns import Ints
from headrace.formats.errors import Error
from headrace.ops.batch import Batch
from headrace.ops.combine import Combiner, Input, interleave
from headrace.ops.map import Filter
from headrace.ops.repeat import Repeat
from headrace.ops.router import Route, RoutedCombination
from headrace.ops.shard import Shard, world_sizes
from headrace.ops.slice import Take
from headrace.ops.stage import Stage as StageOp
from headrace.plan.planner import Planner
from headrace.plan.recipe import Op, OrderOp, Recipe
from headrace.plan.state import description
from headrace.runtime.chunk import Chunk, new_rows
from headrace.runtime.graph import Chunks, Context, Stage
from headrace.runtime.order import Order
from headrace.runtime.tuning import ChunkTuner
from headrace.transforms.random import Draws, Keys, derive

UNTIL = ("first", "all")

_MOST_ITEMS = 4096
_MOST_INTEGERS = (
    1 << 18
)  # In the rows and cursors of draws that are only listed. They take a few milliseconds.


@dataclass(frozen=True)
class Mix(RoutedCombination):
    weights: tuple[float, ...]
    until: str = "first"
    ranks_apart: bool = True
    """False only to go on from a state of the first release, in which all ranks drew alike."""

    name = "mix"
    frees_idle = False  # A pipeline that is seldom drawn would decode its block again for each item.
    drops_samples = (
        True  # Each pipeline is at an epoch of its own, so epochs arrive neither whole nor in order.
    )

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
        chooser = _Chooser(self, planner)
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
        return {"weights": list(self.weights), "until": self.until, "ranks_apart": self.ranks_apart}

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


class _Chooser:
    """Tells which pipeline each draw takes from, and what the end of a pipeline means."""

    def __init__(self, mix: Mix, planner: Planner) -> None:
        self._mix, self._weights, self._seed = mix, np.array(mix.weights), planner.seeds("Mixture")
        rank, size = mix.place()
        self._offset = rank / size
        self._repeated = any(
            isinstance(op, Repeat) and op.count is None for op in planner.later + planner.outer
        )

    def start(self) -> NDArray[np.bool_]:
        """Which pipelines may be drawn as an epoch starts or resumes. Their ends are then found anew."""
        return self._weights > 0

    def choose(self, epoch: int, numbers: Ints, going: NDArray[np.bool_]) -> Ints:
        """The pipeline for each of these draws, among those that are `going`."""
        keys, bounds = derive(derive(self._seed, epoch), numbers), self._weights.cumsum()
        choices: Ints = bounds.searchsorted(self._uniform(keys, 0, 1)[0] * bounds[-1], "right")
        if (again := ~going[choices]).any():
            # The shortest of exponential waits wins. Removing a loser changes no winner, so the result does
            # not depend on which ends have been found so far, and a state need not list them.
            waits = -np.log1p(-self._uniform(keys[again], 1, len(going))[going])
            choices[again] = np.flatnonzero(going)[(waits / self._weights[going, None]).argmin(axis=0)]
        return choices

    def _uniform(self, keys: Keys, salt: int, count: int) -> NDArray[np.float64]:
        """The ranks' numbers are evenly spaced, so that even one step's items follow the weights."""
        shifted = Draws(keys, salt).uniform(count) + self._offset
        return np.asarray(shifted - np.floor(shifted))

    def end(self, number: int, going: NDArray[np.bool_], *, empty: bool) -> None:
        """Update `going`, now that a draw has found a pipeline at its end."""
        recipe, first = self._mix.recipes[number], self._mix.until == "first"
        if _is_endless(recipe.operations, Take, StageOp) or (
            empty
            and (any(_is_endless(ops, Take) for _, ops in recipe.leaves()) or (first and self._repeated))
        ):
            raise Error(
                f"this mix should go on for ever, but a whole epoch of its pipeline {number} gave no item. "
                "A rank's share of a small source may be empty, or too little for a filter, a stage or a "
                f"batch. Put repeat() before shard() and those steps. The pipeline is {recipe}"
            )
        going[slice(None) if first else number] = False


def _is_endless(operations: Iterable[Op], *may_stop: type[Op]) -> bool:
    """Whether they have an endless repeat, with no operation of the kinds `may_stop` after it."""
    endless = False
    for operation in operations:
        if isinstance(operation, Repeat) and not operation.count:
            endless = operation.count is None
        endless &= not isinstance(operation, may_stop)
    return endless


class Mixer(Combiner):
    """Its own number on the cursor is the count of draws."""

    summary = "mix: draws from the pipelines above"
    counts = True

    def __init__(self, inputs: Sequence[Input], tuner: ChunkTuner, chooser: _Chooser) -> None:
        super().__init__("mixer", inputs, tuner)
        self._chooser = chooser

    async def run(self, inbox: Chunks, outbox: Chunks, context: Context) -> None:
        budget, drawn, going = context.shared.budget, context.count, self._chooser.start()
        async with self.running(self.inputs, context) as taps:
            while going.any():
                await budget.admit(self.meter.blocked)
                numbers = drawn + np.arange(min(budget.rows, _MOST_ITEMS))
                choices = self._chooser.choose(context.epoch, numbers, going)
                if (chunk := await interleave(taps, choices)) is None:
                    self._chooser.end(choices[0], going, empty=not any(taps[choices[0]].cursor))
                    continue
                drawn += len(chunk)
                await self.send(chunk.counted(numbers[: len(chunk)] + 1), outbox, context)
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
        budget, drawn, going = context.shared.budget, context.count, self._chooser.start()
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
        while going.any():
            await budget.admit(self.meter.blocked)
            room = math.inf if window is None else await window.wait_for_room(self.meter.blocked)
            numbers = drawn + np.arange(int(min(budget.rows * self._ranks, most, room)))
            choices = self._chooser.choose(context.epoch, numbers, going)
            if not len(possible := self._possible(choices, positions)):
                self._chooser.end(choices[0], going, empty=not positions[choices[0]])
                continue
            chunk = self._list(possible, positions, np.split(last, edges[:-1]), context.epoch)
            if window is not None:
                chunk.rows[:, RECEIPT] = ledger.issue(window, len(chunk), context.shared.scopes)
            positions += np.bincount(possible, minlength=len(positions))
            drawn, last, chunk.item_bytes = drawn + len(chunk), chunk.cursors[-1], budget.row_bytes
            self.meter.works[0].items += len(chunk)
            await outbox.send(chunk.counted(numbers[: len(chunk)] + 1))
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


def fitted(recipe: Recipe, state: Mapping[str, Any]) -> tuple[Recipe, Mapping[str, Any]]:
    """The recipe that goes on from `state`, and the state as if it had been saved with that recipe's weights.

    A state that differs in anything else is left for `cursor_of` to refuse.
    """
    mixes = [(part.start, later) for part, later in recipe.parts() if isinstance(part.start, Mix)]
    if "mixes" not in state:
        return _changed(recipe, iter([{"ranks_apart": False}] * len(mixes))), state
    saved = _saved_settings(state["mixes"])
    if [len(each["weights"]) for each in saved] != [len(mix.weights) for mix, _ in mixes]:
        return recipe, state
    recipe = _changed(recipe, ({"ranks_apart": each["ranks_apart"]} for each in saved))
    earlier = _changed(recipe, iter(saved))
    if earlier is recipe or earlier.start.data_token() != state["data"]:
        return recipe, state
    for (mix, later), old in zip(mixes, saved, strict=True):
        replaying = [op for op in later if not _seeks(op, recipe)]
        if replaying and state["cursor"] and (mix.weights, mix.until) != (old["weights"], old["until"]):
            raise ValueError(
                f"the state does not fit: it was saved with the weights {list(old['weights'])} and "
                f"until={old['until']!r}, and {replaying[0].name} needs those to make earlier items "
                "again. To change them within an epoch, put that step inside the pipelines of the mix."
            )
    return recipe, {**state, "data": recipe.start.data_token()}


def _saved_settings(saved: Any) -> list[dict[str, Any]]:
    def is_valid(each: Any) -> bool:
        match each:
            case {"weights": list(weights), "until": until, "ranks_apart": bool(), **others}:
                return not others and until in UNTIL and are_weights(weights, len(weights))
        return False

    if not isinstance(saved, list) or not all(map(is_valid, saved)):
        raise ValueError(f"the state is damaged: its 'mixes' is {saved!r:.200}")
    return [{**each, "weights": tuple(map(float, each["weights"]))} for each in saved]


def _changed(recipe: Recipe, changes: Iterator[dict[str, Any]]) -> Recipe:
    """With new fields for each mix, in the order of `Recipe.parts`. If none differs, `recipe` itself."""
    start: Any = recipe.start
    fields = next(changes) if isinstance(start, Mix) else {}
    fields = {name: value for name, value in fields.items() if value != getattr(start, name)}
    inputs = tuple(_changed(each, changes) for each in recipe.inputs)
    if not fields and all(map(operator.is_, inputs, recipe.inputs)):
        return recipe
    return replace(recipe, start=replace(start, recipes=inputs, **fields))


def _seeks(operation: Op, recipe: Recipe) -> bool:
    """Whether it resumes without seeing any item a second time."""
    if isinstance(operation, OrderOp):
        return operation.folds
    return isinstance(operation, Batch | Filter) or not operation.shapes_cursor(recipe, ())
