"""Compiling a recipe: fold the order, fuse the built-ins, and join steps that share an executor into hops."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from headrace.channels.budget import Pace
from headrace.channels.stats import Meter
from headrace.formats.source import Source
from headrace.memory.device import Transfers
from headrace.plan import order as o
from headrace.plan import recipe as r
from headrace.plan.length import length_after
from headrace.plan.rewrite import hoisted, salted
from headrace.stages import regroup
from headrace.stages.batcher import Batcher
from headrace.stages.calls import Call
from headrace.stages.chain import Stage
from headrace.stages.collate import Collate, CustomCollate, Pack
from headrace.stages.custom import Custom
from headrace.stages.hop import Hop
from headrace.stages.lister import Lister
from headrace.stages.parser import Parse
from headrace.stages.pusher import Lend, Pusher, Upload
from headrace.stages.reader import Gather, GetItem, Read
from headrace.stages.repeat import Repeat
from headrace.stages.screen import Screen
from headrace.stages.steps import ColumnStep
from headrace.stages.streams import StreamLister
from headrace.stages.transformer import Detach, Expand, Filter, Fused, Select
from headrace.transforms import Apply, ChannelsFirst, DecodeImage
from headrace.transforms.apply import apply_to_batch
from headrace.transforms.random import Keys, derive, salt_of
from headrace.transforms.transform import Transform
from headrace.workers.job import Step

_LOOP_WIDTH = 16
_DEVICE_WIDTH = 2  # Streams: one copies while the other's thread is in Python.
_BATCHES_AHEAD = 2
_MOST_THREADS = 8  # Any more decoders than this queue for the GIL, and are better off as processes.


@dataclass
class Plan:
    stages: list[Stage]
    hops: list[Hop]
    paces: list[Pace]
    meters: list[Meter]
    cursor_width: int
    item_rows: int
    """Samples to an item that the consumer gets."""
    prefetch: int


def compile_recipe(recipe: r.Recipe, workers: int, join: bool, transfers: Transfers | None) -> Plan:
    """Of the data, this touches only its length. With no `transfers`, the device is the CPU."""
    operations = [op for op in salted(recipe.operations) if transfers or not isinstance(op, r.ToDevice)]
    return _Compiler(recipe, workers, join, transfers).compile(hoisted(operations))


class _Compiler:
    """Steps wait in `_steps` for as long as the operations after them commute with them, and so meet."""

    def __init__(self, recipe: r.Recipe, workers: int, join: bool, transfers: Transfers | None) -> None:
        self._recipe, self._workers, self._join, self._transfers = recipe, workers, join, transfers
        self._on_device = self._batched = False
        self._prefetch_rows = 0
        self._plan = Plan([], [], [], [], cursor_width=1, item_rows=1, prefetch=0)
        self._steps: list[Step] = []
        self._seeds: Counter[str] = Counter()
        self._planar: frozenset[Hashable] = frozenset()
        self._key_of: Callable[[int], str | int] = (
            recipe.source.key if isinstance(recipe.source, Source) else int
        )
        self._feeding: list[Pace] = []  # The paces of the stages whose items reach this point one for one.
        self._borrowed = False  # Something else may hold the items, or parts of them.
        self._collate_on = recipe.on or ("process" if recipe.indexed else "thread")

    def _seed(self, kind: str) -> Keys:
        self._seeds[kind] += 1
        return derive(self._recipe.seed, salt_of(kind, self._seeds[kind] - 1))

    def compile(self, operations: list[r.Operation]) -> Plan:
        if self._recipe.indexed:
            folded = next((at for at, op in enumerate(operations) if r.regroups(op)), len(operations))
            order = o.Order(len(self._recipe.source), self._seed("source"))
            for operation in operations[:folded]:
                order = self._fold(order, operation)
            first = operations[folded] if folded < len(operations) else None
            self._plan.cursor_width = order.cursor_width
            self._add(Lister(order, first.size if isinstance(first, r.Batch) else 1))
            self._steps = self._source_steps()
            unfolded = r.Map | r.Select | r.Prefetch
            operations = [op for op in operations[:folded] if isinstance(op, unfolded)] + operations[folded:]
        else:
            self._plan.cursor_width = 0
            self._add(StreamLister(self._recipe.source, self._seed("source"), self._pace(width=1)))
        for operation in operations:
            self._compile(operation)
        self._screen()
        self._add(Pusher())
        for pace in self._plan.paces:
            pace.ahead = _BATCHES_AHEAD * pace.batch + self._prefetch_rows // pace.scale
        return self._plan

    def _fold(self, order: o.Order, operation: r.Operation) -> o.Order:
        length = length_after(operation, order.length)
        match operation:
            case r.Shuffle():
                return o.Shuffled(length, self._seed("Shuffle"), order)
            case r.Sample(indices):
                return o.sampled(order, indices, self._seed("Sample"))
            case r.Shard(last=last):
                return o.Sharded(length, order.seed, order, *operation.resolved(), last)
            case r.Repeat(count):
                return o.Repeated(length, order.seed, order, count)
            case r.Take():
                return o.Sliced(length, order.seed, order, 0)
            case r.Skip(count):
                return o.Sliced(length, order.seed, order, count)
        return order

    def _source_steps(self) -> list[Step]:
        source, on, kind = self._recipe.source, self._recipe.on, type(self._recipe.source)
        if isinstance(source, Source) and kind.__getitem__ is Source.__getitem__:
            reads = kind.locate is not Source.locate or kind.read is not Source.read
            apart = source.long_reads and on is None
            read = Read(source, "loop", max(self._workers, 2)) if apart else Read(source, on)
            return [*([read] if reads else []), Parse(source, on, reads=reads)]
        if kind in (range, list, tuple, np.ndarray, np.memmap):
            return [Gather(source, on)]
        on = on or ("loop" if r.is_async(source.__getitem__) else "process")
        collates = any(isinstance(op, r.Batch) and op.collate for op in self._recipe.operations)
        return [GetItem(source, on, protect=collates or self._recipe.has(r.Function, r.Stage))]

    def _compile(self, operation: r.Operation) -> None:
        match operation:
            case r.Map(fn) if isinstance(fn, Transform):
                self._fuse(fn, operation)
            case r.Map():
                self._call(Call, "transformer", operation)
            case r.Select(fields):
                self._steps.append(Select(fields, self._on(None)))
                names = dict(fields.items() if isinstance(fields, Mapping) else enumerate(fields))
                self._planar = frozenset(new for new, old in names.items() if old in self._planar)
                self._borrowed |= len(set(names.values())) < len(names)
            case r.Filter():
                self._call(Filter, "filter", operation)
            case r.FlatMap():
                self._call(Expand, "flat_map", operation)
                self._flush()
                self._add(regroup.Flatten())
                self._begin_afresh()
            case r.Stage(fn):
                self._detach()
                self._screen()
                self._plan.cursor_width = 0
                self._add(Custom(f"stage({r.name_of(fn)})", fn, self._seed("Stage")))
                self._begin_afresh()
                self._key_of, self._collate_on = int, "thread"
            case r.Shuffle(int(buffer)):
                self._flush()
                self._plan.cursor_width = 0
                self._add(regroup.Window(buffer, self._seed("Window")))
            case r.Batch():
                self._batch(operation)
            case r.Prefetch(count):
                self._plan.prefetch += count
                self._prefetch_rows += count * self._plan.item_rows
            case r.Take(count):
                self._count_items(regroup.Take(count))
            case r.Skip(count):
                self._count_items(regroup.Skip(count))
            case r.Shard(last=last):
                self._count_items(regroup.Shard(*operation.resolved(), last))
            case r.Repeat(count):
                self._flush_through_filters()
                inner, self._plan.stages = self._plan.stages, []
                self._add(Repeat(inner, count))
            case r.ToDevice() if self._transfers is not None:
                self._steps.append(Upload(self._transfers))
                self._on_device = True

    def _begin_afresh(self) -> None:
        """After a step that makes items of its own."""
        self._feeding, self._plan.item_rows, self._batched, self._borrowed = [], 1, False, True

    def _on(self, wanted: str | None) -> str | None:
        return "device" if self._on_device else wanted

    def _fuse(self, transform: Transform, operation: r.Map) -> None:
        transforms, planar, on = [(transform, operation.salt)], self._planar, self._on(operation.on)
        last, moved = self._steps[-1] if self._steps else None, int(operation.moved)
        if isinstance(last, Fused) and (last.on, last.concurrency) == (on, operation.concurrency):
            transforms, planar = [*last.transforms, *transforms], frozenset(last.planar)
            moved += last.moved
            self._steps.pop()
        self._steps.append(Fused(transforms, planar, on, operation.concurrency, moved))
        if isinstance(transform, ChannelsFirst):
            self._planar |= {transform.field}

    def _detach(self) -> None:
        """Before the user's code, which may change its items in place."""
        if self._borrowed and not self._on_device:
            self._steps.append(Detach())
        self._borrowed = False

    def _call(self, kind: type[Call], role: str, operation: r.Function) -> None:
        self._detach()
        self._collate_on = operation.on or ("loop" if r.is_async(operation.fn) else "process")
        if self._on_device and self._transfers is not None:
            self._steps.append(Lend(self._transfers))  # The function may use other streams than ours.
        name, on = f"{role}({r.name_of(operation.fn)})", self._on(self._collate_on)
        batched = isinstance(operation.fn, Apply) and self._batched
        fn = partial(apply_to_batch, operation.fn) if batched else operation.fn
        step = kind(name, fn, operation.salt, on, operation.concurrency, operation.rng)
        step.gets_indices = isinstance(self._recipe.source, range) and [*map(type, self._steps)] == [Gather]
        self._steps.append(step)

    def _batch(self, batch: r.Batch) -> None:
        if batch.collate is None:
            self._steps.append(Pack())
            self._borrowed = False
        else:
            self._detach()
        self._screen(batch.size)
        self._add(Batcher(batch.size, batch.last, batch.max_wait))
        self._plan.item_rows *= batch.size
        self._batched = True
        for pace in self._feeding:
            pace.batch *= batch.size
        if batch.collate is None:
            self._steps.append(Collate(batch.pad_value))
        else:
            # Where the samples last were: any others might not pickle.
            on = "process" if self._collate_on == "process" else "thread"
            on = "loop" if r.is_async(batch.collate) else on
            name = f"batcher({r.name_of(batch.collate)})"
            self._steps.append(CustomCollate(name, batch.collate, salt_of("collate"), on, None, rng=False))

    def _count_items(self, stage: Stage) -> None:
        self._flush_through_filters()
        self._add(stage)

    def _flush_through_filters(self) -> None:
        if any(isinstance(step, Filter) for step in self._steps):
            self._flush()

    def _screen(self, batch: int = 0) -> None:
        self._flush(max(batch, 1))
        whole = not self._recipe.has(r.Take, r.Skip, r.Filter, r.FlatMap) and not any(
            isinstance(op, r.Shuffle) and op.buffer for op in self._recipe.operations
        )
        self._add(Screen(self._plan.stages.copy(), self._key_of, leave_holes=batch > 0, whole_epochs=whole))

    def _flush(self, batch: int = 1) -> None:
        """Turn the waiting steps into hops. The last may write into batches of this size."""
        hops: list[list[Step]] = []
        for step in self._steps:
            if hops and _can_join(hops[-1], step) and (self._join or step.on == "device"):
                hops[-1].append(step)
            else:
                hops.append([step])
        self._steps = []
        for steps in hops:
            on = _executor_of(steps)
            if on == "device" and self._transfers is not None:
                steps.append(Lend(self._transfers, wait=True))
            if (
                on is None
                and self._workers > _MOST_THREADS
                and _decodes_our_files(steps, self._recipe.source)
            ):
                on = "process"
            if on is None or (on == "process" and not self._workers):
                on = "thread" if self._workers else "inline"
            default = {"loop": _LOOP_WIDTH, "device": _DEVICE_WIDTH}.get(on, max(self._workers, 1))
            width = _concurrency_of(steps) or default
            width = min(width, default) if on in ("process", "inline") else width
            fills = isinstance(steps[-1], Pack) and not any(isinstance(step, Filter) for step in steps)
            if fills and len(steps) > 1 and isinstance(steps[-2], ColumnStep):
                steps[-2].fills_batch = True
            self._plan.hops.append(Hop(steps, on, self._pace(width), batch if fills else 1))
            self._add(self._plan.hops[-1])

    def _pace(self, width: int) -> Pace:
        pace = Pace(width, scale=self._plan.item_rows)
        self._plan.paces.append(pace)
        self._feeding.append(pace)
        return pace

    def _add(self, stage: Stage) -> None:
        self._plan.stages.append(stage)
        self._plan.meters.append(stage.meter)
        self._plan.cursor_width += stage.counts


def _decodes_our_files(steps: list[Step], source: object) -> bool:
    """Then the work is long enough to repay starting processes, and all of it is sure to pickle."""
    transforms = (transform for step in steps if isinstance(step, Fused) for transform, _ in step.transforms)
    ours = isinstance(steps[0], Read) and type(source).__module__.startswith("headrace.")
    return ours and any(isinstance(transform, DecodeImage) for transform in transforms)


def _executor_of(steps: list[Step]) -> str | None:
    return next((step.on for step in steps if step.on), None)


def _concurrency_of(steps: list[Step]) -> int | None:
    return next((step.concurrency for step in steps if not step.light), None)


def _can_join(hop: list[Step], step: Step) -> bool:
    places = {_executor_of(hop), step.on}
    if "device" in places or "loop" in places:
        return places == {"device"}
    if len(places - {None}) > 1:
        return False
    return step.light or all(other.light for other in hop) or _concurrency_of(hop) == step.concurrency
