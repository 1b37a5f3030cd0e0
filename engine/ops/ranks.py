"""Keeping ranks in step where a step after `shard` gives each a different number of items."""

import copy
import hashlib
import operator
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from headrace.batch import MASK, NO_RECEIPT, RECEIPT, Batch, rows_of
from headrace.formats.errors import Error
from headrace.ops.delivery import ToDevice
from headrace.ops.flat_map import FlatMap
from headrace.ops.pack.bucket import Bucket
from headrace.ops.repeat import Repeat
from headrace.ops.shard import Shard
from headrace.ops.shuffle import Shuffle
from headrace.ops.unordered import Unordered
from headrace.plan.planner import Planner
from headrace.plan.recipe import ImageFields, ItemOp, Op, Recipe, Start
from headrace.plan.state import description
from headrace.plan.text import name_of
from headrace.runtime.agreement import Agreement, Group, default_group
from headrace.runtime.chunk import Chunk, detached
from headrace.runtime.cursor import column
from headrace.runtime.epochs import Output
from headrace.runtime.error_policy import read_first_good
from headrace.runtime.graph import Chunks, Context, Stage
from headrace.runtime.waiting import in_thread

_PADDING_BYTES, _MOST_PADDING = 1 << 20, 256  # In one chunk.
_COUNTING = (FlatMap, Shard, Unordered)  # They find their place by counting the rows that they get.


class _Ends(NamedTuple):
    """How a recipe ends on the ranks that it is sharded among."""

    shards: tuple[Shard, ...]
    """Those that promise equal counts."""
    cause: Op | None
    """The first operation that makes the counts differ."""
    endless: bool


def _ends(recipe: Recipe, returned: Sequence[Op] = ()) -> _Ends:
    """A stage is taken to go on for as long as its input does, unless it is among those that `returned`."""
    inputs = [_ends(each, returned) for each in recipe.inputs]
    shards = tuple(shard for each in inputs for shard in each.shards)
    cause = next((each.cause for each in inputs if each.cause is not None), None)
    endless = recipe.start.is_endless([each.endless for each in inputs])
    for op in (recipe.start, *recipe.operations):
        if op.varies_count:
            cause = cause or (op if shards else None)
            endless &= not any(op is each for each in returned)
        elif op is not recipe.start:
            endless = op.length(None if endless else 1) is None
        if isinstance(op, Shard) and op.evens_ranks:
            shards += (op,)
        cause = None if endless else cause
    return _Ends(shards, cause, endless)


def agreeing_group(recipe: Recipe) -> Group | None:
    """The ranks that must agree on the end, or None if they end together anyway.

    Raises:
        ValueError: They would not, and they have no way to agree.
    """
    shards, cause, _ = _ends(recipe)
    if cause is None:
        return None
    group, size = default_group(), max(shard.resolved()[1] for shard in shards)
    if group is None or group.size % size:
        lack = "is not initialised" if group is None else f"has a world size of {group.size}"
        step = f"the end of the {cause.name}" if isinstance(cause, Start) else cause.describe()
        raise ValueError(
            f"{step} comes after {shards[0].describe()}, so the {size} ranks would get unequal numbers of "
            f"items. They can agree on the end through torch.distributed, but it {lack}. Initialise it "
            "before the run starts, or shard later (after that step), or repeat endlessly, as in "
            '.repeat().take(n), or pass last="keep" to let the numbers differ.'
        )
    return group


def check_return(recipe: Recipe, returned: list[Op], stage: Op) -> None:
    """Add `stage` to those that have `returned` in this run.

    Raises:
        Error: The ranks do not agree on the end, since they counted on that stage to go on for ever.
    """
    if any(stage is each for each in returned):
        return
    if _ends(recipe, [*returned, stage]).cause is not None and _ends(recipe).cause is None:
        raise Error(
            f"{stage.describe()} returned although its input repeats for ever, so this rank may have fewer "
            "steps than the others. End the run with take(n) instead, or give repeat a count, or shard after "
            'the stage, or pass last="keep" to let the numbers differ.'
        )
    returned.append(stage)


def with_agreement(recipe: Recipe, output: Output) -> Recipe:
    """`recipe` with a step that makes the ranks end together."""
    at = len(operations := recipe.operations)
    for number, op in enumerate(operations):  # Padding is copied on the host, where that is possible.
        if isinstance(op, ToDevice) and all(isinstance(later, ItemOp) for later in operations[number:]):
            at = number
    agree = Agree(any(shard.last == "pad" for shard in _ends(recipe).shards), output)
    return replace(recipe, operations=(*operations[:at], agree, *operations[at:]))


def common_name(recipe: Recipe) -> str:
    """A name that all ranks give the recipe. It reads no data, and leaves out the maps, which may differ."""
    words = [recipe.start.name, str(recipe.seed), name_of(recipe.source), *map(common_name, recipe.inputs)]
    for op in recipe.operations:
        words += [] if isinstance(op, ItemOp) else [op.name, name_of(getattr(op, "fn", None))]
        if isinstance(op, Shard):
            # A shard among some of the ranks may be over data that only those have.
            sized = op.world_size is None and isinstance(recipe.source, range | list | tuple | np.ndarray)
            words += [op.last, str(len(recipe.source) if sized else op.world_size)]
    return hashlib.sha256(" ".join(words).encode()).hexdigest()[:16]


@dataclass(frozen=True, eq=False)
class Agree(ItemOp):
    """No method records it. A run adds it, so it is no part of a state or of a cache's name."""

    pads: bool
    output: Output

    name = "agree"
    folds = False
    keeps_items = commutes_with_cache = True

    @property
    def adds_padding(self) -> bool:
        return self.pads

    def placed_among(self, earlier: list[Op]) -> list[Op]:
        """It moves before a transform that reads the mask, if only maps follow that transform."""
        maps = takewhile(
            lambda op: isinstance(op, ItemOp) and (op.per_item or op.commutes_with_maps), reversed(earlier)
        )
        at = len(earlier) - max((back for back, op in enumerate(maps, 1) if op.reads_mask), default=0)
        return [*earlier[:at], self, *earlier[at:]]

    def describe(self) -> str:
        return "the padding that ends the ranks together"

    def build(self, planner: Planner) -> None:
        planner.apply_error_policy()
        planner.add(AgreeStage(self.pads, self.output, planner.plan.stages.copy()))

    def image_fields(self, later: ImageFields) -> ImageFields:
        return later

    def cache_key(self) -> None:
        return None


class AgreeStage(Stage):
    """Pads to the longest rank, or stops with the shortest. Padding has the cursor of the last real item.

    The ranks count from where the loop starts or resumes, so a state needs nothing more.
    """

    def __init__(self, pads: bool, output: Output, before: Sequence[Stage]) -> None:
        super().__init__()
        self._pads, self._output, self._before = pads, output, before
        self.summary = f"ranks: {'pads to the longest' if pads else 'stops with the shortest'}"

    async def run(self, inbox: Chunks, outbox: Chunks, context: Context) -> None:
        # Ranks differ in how far they read ahead, so only an epoch that is asked for counts.
        ranks = (await self._output.request_for(context.epoch)).agreement
        assert ranks is not None
        try:
            await (self._pad(inbox, outbox, context, ranks) if self._pads else _trim(inbox, outbox, ranks))
            await ranks.finish(lends=self._pads)
        finally:
            ranks.leave()

    async def _pad(self, inbox: Chunks, outbox: Chunks, context: Context, ranks: Agreement) -> None:
        cursor = column(context.cursor)[None]
        async for chunk in inbox:
            if len(chunk):
                if ranks.sample is None:  # A copy: once sent, it can be changed in place.
                    ranks.sample = await in_thread(partial(_padding, chunk[:1], 1))
                cursor = chunk.cursors[-1:]
                ranks.made(len(chunk))
                await outbox.send(chunk)
            del chunk
        ranks.dry, step, sample = True, ranks.items, None
        while (most := await ranks.most(step)) > step:
            sample = sample or await self._sample(context, ranks)
            while step < most:
                count = min(most - step, _PADDING_BYTES // max(sample.item_bytes, 1) + 1, _MOST_PADDING)
                padding = await in_thread(partial(_padding, sample, count))
                await outbox.send(padding.at(padding.rows, cursor.repeat(count, axis=0)))
                step += count

    async def _sample(self, context: Context, ranks: Agreement) -> Chunk:
        """The epoch's first item, or failing that, the first of this loop or of another rank's."""
        again = context.resumed and context.shared.replays
        first = await read_first_good(self._before, context) if again else None
        return first or ranks.sample or await ranks.borrow()


async def _trim(inbox: Chunks, outbox: Chunks, ranks: Agreement) -> None:
    step = allowed = 0
    async for chunk in inbox:
        ranks.made(len(chunk))
        while len(chunk):
            if allowed <= step and (allowed := await ranks.fewest(step)) <= step:
                return
            ours, chunk = chunk[: allowed - step], chunk[allowed - step :]
            step += len(ours)
            await outbox.send(ours)
            del ours
        del chunk
    ranks.dry = True


def _padding(sample: Chunk, count: int) -> Chunk:
    """Copies of a chunk's one item, with False masks and no cursors."""
    [item] = sample.items()
    padding = Chunk(sample.rows.repeat(count, axis=0), np.empty((count, 0), np.int64))
    padding.members = sample.members and [sample.members[0].copy() for _ in range(count)]
    padding.item_bytes = sample.item_bytes
    for rows in (padding.rows, *(padding.members or ())):
        rows[..., MASK], rows[..., RECEIPT] = 0, NO_RECEIPT
    return padding.holding([_masked(_copied(item)) for _ in range(count)], False)


def _copied(item: Any) -> Any:
    with suppress(Exception):  # It may hold an object that refuses, such as a lock.
        return copy.deepcopy(item)
    return detached(item)


def _masked(item: Any) -> Any:
    """A stage or a zip may hand on whole batches, which have masks of their own."""
    if isinstance(item, Batch):
        item._rows = rows_of(item).copy()
        item._rows[..., MASK] = 0
    elif isinstance(item, tuple):
        for part in item:
            _masked(part)
    return item


def as_kept(recipe: Recipe, state: Mapping[str, Any]) -> tuple[Recipe, Mapping[str, Any]]:
    """The recipe and the state to go on with, if `recipe` has "keep" where uneven ranks saved under "pad".

    A state that differs in anything else is left for `cursor_of` to refuse.
    """
    recipe = _with_kept_shards(recipe, Shard, "keep")  # A Loader may have had such a state before.
    padded = _with_kept_shards(recipe, Shard, "pad")
    if padded is recipe or not _ends(padded).cause or not description(padded).items() <= state.items():
        return recipe, state
    for op, before, later in recipe.walk():
        moved = state["cursor"] and _moved_by_padding(later)
        if moved and isinstance(op, Shard) and op.last == "keep" and not op.divides(before):
            return _with_kept_shards(recipe, _StillPadded, "pad"), state
    return recipe, {**state, **description(recipe)}


class _StillPadded(Shard):
    """A shard with `last="keep"` that goes on padding, since a saved cursor counts the padding."""

    @property
    def evens_ranks(self) -> bool:
        return False


def _with_kept_shards(recipe: Recipe, kind: type[Shard], last: str) -> Recipe:
    """With that kind for each shard that lets its ranks differ. If all are so, `recipe` itself."""

    def changed(op: Op) -> Op:
        if not isinstance(op, Shard) or op.evens_ranks or op.resolved()[1] == 1:
            return op
        return op if (type(op), op.last) == (kind, last) else kind(op.rank, op.world_size, last)

    start: Any = recipe.start
    inputs = tuple(_with_kept_shards(each, kind, last) for each in recipe.inputs)
    operations = tuple(map(changed, recipe.operations))
    if all(map(operator.is_, (*inputs, *operations), (*recipe.inputs, *recipe.operations))):
        return recipe
    return replace(recipe, start=replace(start, recipes=inputs) if inputs else start, operations=operations)


def _moved_by_padding(later: Sequence[Op]) -> bool:
    """Whether the cursor of the operations after a shard may mean another place without its padding."""
    within = False  # Real items follow the padding.
    for op in later:
        if isinstance(op, Start):  # Some combinations go on past the end of an input.
            within |= op.is_endless([True] + [False] * (len(op.inputs) - 1))
        elif isinstance(op, Bucket):  # Padding takes a place in its batches.
            return True
        elif op.changes_count and op.merges_samples:  # A stage or a packer, whose output has no padding.
            return within
        elif not op.folds if isinstance(op, Shuffle) else within and isinstance(op, _COUNTING):
            return True
        within |= isinstance(op, Repeat)
    return False
