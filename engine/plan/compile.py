"""Compiling a recipe: fold the order, fuse the built-ins, and join steps that share an executor into hops."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import partial

from headrace.channels.budget import Pace
from headrace.channels.chunk import ORIGINS
from headrace.channels.stats import Meter
from headrace.formats.source import Source
from headrace.memory.device import Transfers
from headrace.memory.stores import Store
from headrace.memory.table import Table
from headrace.plan import recipe as r
from headrace.plan.caching import by_sample, open_store
from headrace.plan.joining import join_steps, place, prices, split_for_ray, spread_decoders
from headrace.plan.rewrite import hoisted, salted
from headrace.plan.sources import start_of
from headrace.stages import regroup
from headrace.stages.batcher import Batcher
from headrace.stages.cache import Keep, Lookup, Shelf
from headrace.stages.calls import Call
from headrace.stages.chain import Stage
from headrace.stages.collate import Collate, CustomCollate, Pack
from headrace.stages.custom import Custom
from headrace.stages.hop import Hop
from headrace.stages.lister import Lister
from headrace.stages.mixer import Branch, Mixer
from headrace.stages.parser import Parse
from headrace.stages.pusher import Lend, Pusher, Upload
from headrace.stages.reader import Gather, Read
from headrace.stages.recording import Recording
from headrace.stages.repeat import Repeat
from headrace.stages.screen import Screen
from headrace.stages.streams import StreamLister
from headrace.stages.transformer import Detach, Expand, Filter, Fused, Select
from headrace.transforms import Apply, ChannelsFirst
from headrace.transforms.apply import apply_to_batch
from headrace.transforms.random import Keys, derive, salt_of
from headrace.transforms.transform import Transform
from headrace.workers.job import Step

_BATCHES_AHEAD = 2


@dataclass
class Plan:
    stages: list[Stage] = field(default_factory=list)
    made: list[Stage] = field(default_factory=list)
    """All the stages, with those inside others, in the order that data reaches them."""
    paces: list[Pace] = field(default_factory=list)
    closers: list[Callable[[], None]] = field(default_factory=list)
    """To call when the run has stopped."""
    cursor_width: int = 0
    item_rows: int = 1
    """Samples to an item that the consumer gets."""
    prefetch: int = 0

    @property
    def hops(self) -> list[Hop]:
        return [stage for stage in self.made if isinstance(stage, Hop)]

    @property
    def meters(self) -> list[Meter]:
        return [stage.meter for stage in self.made]


def compile_recipe(recipe: r.Recipe, workers: int, join: bool, transfers: Transfers | None) -> Plan:
    """This reads no sample. With no `transfers`, the device is the CPU."""
    return _Compiler(recipe, workers, join, transfers).compile_whole()


class _Compiler:
    """Steps wait in `_steps` for as long as the operations after them commute with them, and so meet."""

    def __init__(self, recipe: r.Recipe, workers: int, join: bool, transfers: Transfers | None) -> None:
        self._recipe, self._workers, self._join, self._transfers = recipe, workers, join, transfers
        self._on_device = self._batched = False
        self._prefetch_rows = 0
        self._plan = Plan()
        self._branch_paces: list[Pace] = []
        self._stores: list[tuple[Store, Table | None]] = []  # Of the caches by sample still to come.
        self._steps_so_far = 0
        self._steps: list[Step] = []
        self._seeds: Counter[str] = Counter()
        self._planar: frozenset[Hashable] = frozenset()
        self._namers = [_namer(recipe.source)]  # For each source, what an error calls a sample.
        self._feeding: list[Pace] = []  # The paces of the stages whose items reach this point one for one.
        self._borrowed = False  # Something else may hold the items, or parts of them.
        self._collate_on = recipe.on or ("process" if recipe.indexed else "thread")

    def _seed(self, kind: str) -> Keys:
        self._seeds[kind] += 1
        return derive(self._recipe.seed, salt_of(kind, self._seeds[kind] - 1))

    def compile_whole(self) -> Plan:
        self._compile_chain()
        self._add(Pusher())
        for pace in self._plan.paces + self._branch_paces:
            pace.ahead = _BATCHES_AHEAD * pace.batch + self._prefetch_rows // pace.scale
        return self._plan

    def _compile_chain(self) -> None:
        recipe = self._recipe
        wanted = (op for op in salted(recipe.operations) if self._transfers or not isinstance(op, r.ToDevice))
        operations = self._operations = hoisted(list(wanted))
        if isinstance(recipe.source, r.Mixture):
            self._mix(recipe.source)
        elif recipe.indexed:
            operations = self._list(operations)
        else:
            self._add(StreamLister(recipe.source, self._seed("source"), self._pace(width=1)))
        for operation in operations:
            self._compile(operation)
        self._screen()

    def _list(self, operations: list[r.Operation]) -> list[r.Operation]:
        """Fold what can be into the order, and return the rest."""
        folded = next((at for at, op in enumerate(operations) if r.regroups(op)), len(operations))
        first = operations[folded] if folded < len(operations) else None
        start = start_of(self._recipe, operations[:folded], self._seed, self._workers)
        self._plan.cursor_width = start.order.cursor_width
        self._plan.closers.append(start.close)
        self._add(Lister(start.order, first.size if isinstance(first, r.Batch) else 1, start.frontier))
        self._steps = start.steps
        for at, operation in enumerate(operations):
            if isinstance(operation, r.Cache) and by_sample(self._recipe, operations[:at]):
                store = open_store(operation, self._recipe, operations[:at])
                self._stores.append((store, None if operation.path else operation.table))
                self._plan.closers.append(store.publish)
        unfolded = r.Map | r.Select | r.Cache | r.Prefetch
        return [op for op in operations[:folded] if isinstance(op, unfolded)] + operations[folded:]

    def _mix(self, mixture: r.Mixture) -> None:
        parts = [_Compiler(recipe, self._workers, self._join, None) for recipe in mixture.recipes]
        branches, self._namers = [], []
        for part, weight in zip(parts, mixture.weights, strict=True):
            part._compile_chain()
            plan = part._plan
            branches.append(
                Branch(
                    plan.stages,
                    plan.paces,
                    plan.cursor_width,
                    weight,
                    not part._recipe.one_shot,
                    len(part._namers),
                )
            )
            self._plan.made += plan.made
            self._plan.closers += plan.closers
            self._plan.cursor_width += plan.cursor_width
            self._plan.prefetch += plan.prefetch
            self._prefetch_rows += part._prefetch_rows
            self._branch_paces += plan.paces + part._branch_paces
            self._namers += part._namers
            self._feeding += part._feeding
            self._borrowed |= part._borrowed
        if len(self._namers) > ORIGINS:
            raise ValueError(f"mix takes at most {ORIGINS} sources, not {len(self._namers)}")
        if len({(part._batched, part._planar) for part in parts}) > 1:
            raise ValueError(
                "mix needs pipelines that are all batched or all not, and alike in ChannelsFirst"
            )
        self._batched, self._planar = parts[0]._batched, parts[0]._planar
        self._plan.item_rows = parts[0]._plan.item_rows
        self._add(Mixer(branches, self._seed("Mixture"), self._pace(width=1)))

    def _compile(self, operation: r.Operation) -> None:
        self._steps_so_far += isinstance(operation, r.Function | r.Select)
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
                self._namers, self._collate_on = [_namer(None)], "thread"
            case r.Shuffle(int(buffer)):
                self._flush()
                self._plan.cursor_width = 0
                self._add(regroup.Window(buffer, self._seed("Window")))
            case r.Batch():
                self._batch(operation)
            case r.Cache() if len(self._stores) == 1 and self._steps:  # What follows may join its hop.
                self._cache_steps(*self._stores.pop())
            case r.Cache() if self._stores:
                self._flush()
                self._stores.pop(0)
            case r.Cache():
                self._record(operation)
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
        fn = operation.fn
        if isinstance(fn, Apply) and self._batched:
            fn = partial(apply_to_batch, fn)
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
            on = "process" if self._collate_on in ("process", "ray") else "thread"
            on = "loop" if r.is_async(batch.collate) else on
            name = f"batcher({r.name_of(batch.collate)})"
            self._steps.append(CustomCollate(name, batch.collate, salt_of("collate"), on, None, rng=False))

    def _cache_steps(self, store: Store, table: Table | None) -> None:
        """Put the waiting steps between a lookup and the store."""
        shelf = Shelf(store, table, self._steps_so_far)
        self._add(Lookup(shelf))
        for step in self._steps:
            step.cached = True
        self._steps.append(Keep(shelf))

    def _record(self, cache: r.Cache) -> None:
        self._flush()
        store = open_store(cache, self._recipe, self._operations[: self._operations.index(cache)])
        self._plan.closers.append(store.discard)
        inner, self._plan.stages, self._plan.cursor_width = self._plan.stages, [], 0
        self._add(Recording(inner, store, self._pace(width=1)))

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
        self._add(Screen(self._plan.stages.copy(), self._namers, leave_holes=batch > 0, whole_epochs=whole))

    def _flush(self, batch: int = 1) -> None:
        """Turn the waiting steps into hops. The last may write into batches of this size."""
        if self._steps and self._stores:
            self._cache_steps(*self._stores[0])
        split_for_ray(self._steps, self._workers, self._recipe.source)
        spread_decoders(self._steps, self._workers, self._recipe.source)
        hops, self._steps = join_steps(self._steps, self._join), []
        for steps in hops:
            on, width = place(steps, self._workers)
            if on == "device" and self._transfers is not None:
                steps.append(Lend(self._transfers, wait=True))
            fills = isinstance(steps[-1], Pack) and not any(isinstance(step, Filter) for step in steps)
            if fills and len(steps) > 1:
                steps[-2].fills_batch = True
                steps[-1] = Pack(adopts=isinstance(steps[-2], Parse) and steps[-2].makes_new_arrays)
            reads = self._recipe.source if any(isinstance(step, Read | Parse) for step in steps) else None
            pace = self._pace(width)
            pace.toll, pace.bulk = prices(steps, on)
            self._add(Hop(steps, on, pace, batch if fills else 1, reads))

    def _pace(self, width: int) -> Pace:
        pace = Pace(width, scale=self._plan.item_rows)
        self._plan.paces.append(pace)
        self._feeding.append(pace)
        return pace

    def _add(self, stage: Stage) -> None:
        self._plan.stages.append(stage)
        self._plan.made.append(stage)
        self._plan.cursor_width += stage.counts


def _namer(source: object) -> Callable[[int], str | int]:
    """A new function each time, so that it also tells one source's samples from another's."""
    return source.key if isinstance(source, Source) else lambda index: index
