"""Compiling a recipe: fold the order, fuse the built-ins, and give each other operation its step or stage."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping
from functools import partial

from headrace.channels.chunk import ORIGINS
from headrace.formats.source import Source
from headrace.memory.device import Transfers
from headrace.plan import recipe as r
from headrace.plan.caching import by_sample, store_of
from headrace.plan.image_fields import image_fields, taken_by
from headrace.plan.layout import Layout, Plan
from headrace.plan.rewrite import hoisted, salted
from headrace.plan.sources import start_of
from headrace.stages import regroup
from headrace.stages.batcher import Batcher
from headrace.stages.calls import Call
from headrace.stages.chain import Stage
from headrace.stages.collate import Collate, CustomCollate, Pack
from headrace.stages.custom import Custom
from headrace.stages.lister import Lister
from headrace.stages.mixer import Branch, Mixer
from headrace.stages.pusher import Lend, Pusher, Upload
from headrace.stages.reader import Gather
from headrace.stages.recording import Recording
from headrace.stages.repeat import Repeat
from headrace.stages.screen import Screen
from headrace.stages.streams import StreamLister
from headrace.stages.transformer import Detach, Expand, Filter, Fused, Select
from headrace.transforms import Apply, ChannelsFirst
from headrace.transforms.apply import apply_to_batch, apply_to_sample
from headrace.transforms.random import Keys, derive, salt_of
from headrace.transforms.transform import Transform
from headrace.workers.seeding import may_draw

_BATCHES_AHEAD = 2


def compile_recipe(recipe: r.Recipe, workers: int, join: bool, transfers: Transfers | None) -> Plan:
    """This reads no sample and opens no cache. With no `transfers`, the device is the CPU."""
    return _Compiler(recipe, workers, join, transfers).compile_whole()


class _Compiler:
    """Says what each operation needs: a step, a stage or a change to the order. Its layout places them."""

    def __init__(self, recipe: r.Recipe, workers: int, join: bool, transfers: Transfers | None) -> None:
        self._recipe, self._workers, self._join, self._transfers = recipe, workers, join, transfers
        self._layout = Layout(recipe.source, workers, join, transfers)
        self._plan = self._layout.plan
        self._on_device = self._batched = False
        self._seeds: Counter[str] = Counter()
        self._planar: frozenset[Hashable] = frozenset()
        self._later: list[r.Operation] = []  # Those after the operation that is being compiled.
        self._mix_images: Collection[Hashable] = ()  # What the mix that this feeds takes for images.
        self._tensors: set[Hashable] = set()  # The fields that the last batch leaves as tensors, if they are.
        self._collated = False  # Arrays may have been tensors, with their channels first.
        self._namers = [_namer(recipe.source)]  # For each source, what an error calls a sample.
        self._borrowed = False  # Something else may hold the items, or parts of them.
        self._collate_on = recipe.on or ("process" if recipe.indexed else None)

    def _seed(self, kind: str) -> Keys:
        self._seeds[kind] += 1
        return derive(self._recipe.seed, salt_of(kind, self._seeds[kind] - 1))

    def compile_whole(self) -> Plan:
        self._compile_chain()
        self._layout.add(Pusher())
        for pace in self._plan.paces + self._plan.branch_paces:
            pace.ahead = _BATCHES_AHEAD * pace.batch + self._plan.prefetch_rows // pace.scale
        return self._plan

    def _compile_chain(self) -> None:
        recipe = self._recipe
        wanted = (op for op in salted(recipe.operations) if self._transfers or not isinstance(op, r.ToDevice))
        operations = self._operations = self._later = hoisted(list(wanted))
        if isinstance(recipe.source, r.Mixture):
            self._mix(recipe.source)
        elif recipe.indexed:
            operations = self._list(operations)
        else:
            self._layout.add(StreamLister(recipe.source, self._seed("source"), self._layout.pace()))
        for at, operation in enumerate(operations):
            self._later = operations[at + 1 :]
            self._compile(operation)
        self._screen()

    def _list(self, operations: list[r.Operation]) -> list[r.Operation]:
        """Fold what can be into the order, and return the rest."""
        folded = next((at for at, op in enumerate(operations) if r.regroups(op)), len(operations))
        first = operations[folded] if folded < len(operations) else None
        start = start_of(self._recipe, operations[:folded], self._seed, self._workers)
        self._plan.cursor_width = start.order.cursor_width
        self._plan.closers.append(start.close)
        self._layout.add(Lister(start.order, first.size if isinstance(first, r.Batch) else 1, start.frontier))
        self._layout.steps = start.steps
        for at, operation in enumerate(operations):
            if isinstance(operation, r.Cache) and by_sample(self._recipe, operations[:at]):
                store = store_of(operation, self._recipe, operations[:at])
                self._layout.stores.append((store, None if operation.path else operation.table))
                self._plan.stores.append(store)
                self._plan.closers += [store.discard, store.publish]  # A run calls the last first.
        unfolded = r.Map | r.Select | r.Cache | r.Prefetch
        return [op for op in operations[:folded] if isinstance(op, unfolded)] + operations[folded:]

    def _mix(self, mixture: r.Mixture) -> None:
        parts = [_Compiler(recipe, self._workers, self._join, None) for recipe in mixture.recipes]
        branches, self._namers = [], []
        for part, weight in zip(parts, mixture.weights, strict=True):
            part._mix_images = self._images()
            part._compile_chain()
            plan = part._plan
            replays, sources = not part._recipe.one_shot, len(part._namers)
            branches.append(Branch(plan.stages, plan.paces, plan.cursor_width, weight, replays, sources))
            self._plan.take_in(plan)
            self._namers += part._namers
            self._layout.feeding += part._layout.feeding
            self._borrowed |= part._borrowed
            self._collated |= part._collated
        if len(self._namers) > ORIGINS:
            raise ValueError(f"mix takes at most {ORIGINS} sources, not {len(self._namers)}")
        if len({(part._batched, part._planar) for part in parts}) > 1:
            raise ValueError(
                "mix needs pipelines that are all batched or all not, and alike in ChannelsFirst"
            )
        self._batched, self._planar = parts[0]._batched, parts[0]._planar
        self._plan.item_rows = parts[0]._plan.item_rows
        self._layout.add(Mixer(branches, self._seed("Mixture"), self._layout.pace()))

    def _compile(self, operation: r.Operation) -> None:
        self._layout.functions += isinstance(operation, r.Function | r.Select)
        match operation:
            case r.Map(fn) if isinstance(fn, Transform):
                self._fuse(fn, operation)
            case r.Map():
                self._call(Call, "transformer", operation)
            case r.Select(fields):
                self._layout.steps.append(Select(fields, self._on(None)))
                names = dict(fields.items() if isinstance(fields, Mapping) else enumerate(fields))
                self._planar = frozenset(new for new, old in names.items() if old in self._planar)
                self._borrowed |= len(set(names.values())) < len(names)
            case r.Filter():
                self._call(Filter, "filter", operation)
            case r.FlatMap():
                self._call(Expand, "flat_map", operation)
                self._layout.flush()
                self._layout.add(regroup.Flatten())
                self._begin_afresh()
            case r.Stage(fn):
                self._detach()
                self._screen()
                self._plan.cursor_width = 0
                self._layout.add(Custom(f"stage({r.name_of(fn)})", fn, self._seed("Stage")))
                self._begin_afresh()
                self._namers, self._collate_on = [_namer(None)], None
            case r.Shuffle(int(buffer)):
                self._layout.flush()
                self._plan.cursor_width = 0
                self._layout.add(regroup.Window(buffer, self._seed("Window")))
            case r.Batch():
                self._batch(operation)
            case r.Cache() if self._layout.stores:
                self._layout.reach_cache()
            case r.Cache():
                self._record(operation)
            case r.Prefetch(count):
                self._plan.prefetch += count
                self._plan.prefetch_rows += count * self._plan.item_rows
            case r.Take(count):
                self._count_items(regroup.Take(count))
            case r.Skip(count):
                self._count_items(regroup.Skip(count))
            case r.Shard(last=last):
                self._count_items(regroup.Shard(*operation.resolved(), last))
            case r.Repeat(count):
                self._layout.flush_through_filters()
                self._layout.add(Repeat(self._layout.take_stages(), count))
            case r.ToDevice() if self._transfers is not None:
                self._layout.steps.append(Upload(self._transfers, self._images()))
                self._on_device = True

    def _begin_afresh(self) -> None:
        """After a step that makes items of its own."""
        self._layout.feeding, self._plan.item_rows, self._batched, self._borrowed = [], 1, False, True

    def _on(self, wanted: str | None) -> str | None:
        return "device" if self._on_device else wanted

    def _images(self) -> dict[Hashable, bool]:
        """The fields that later steps take for images, of those whose layout the plan does not know."""
        found = image_fields(self._later, self._mix_images)
        return {name: stays for name, stays in found.items() if name not in self._planar}

    def _fuse(self, transform: Transform, operation: r.Map) -> None:
        transforms, planar, on = [(transform, operation.salt)], self._planar, self._on(operation.on)
        last, moved = self._layout.steps[-1] if self._layout.steps else None, int(operation.moved)
        as_arrays: set[Hashable] = set()
        if isinstance(last, Fused) and (last.on, last.concurrency) == (on, operation.concurrency):
            transforms, planar = [*last.transforms, *transforms], frozenset(last.planar)
            moved, as_arrays = moved + last.moved, set(last.as_arrays)
            self._layout.steps.pop()
        self._layout.steps.append(step := Fused(transforms, planar, on, operation.concurrency, moved))
        if isinstance(transform, ChannelsFirst):
            self._planar |= {transform.field}
        step.as_arrays = as_arrays | (self._tensors - self._images().keys())
        if self._collated:
            step.doubted = {name for it, _ in transforms for name in taken_by(it)} - self._tensors - as_arrays
        self._tensors -= step.as_arrays

    def _detach(self) -> None:
        """Before the user's code, which may change its items in place."""
        if self._borrowed and not self._on_device:
            self._layout.steps.append(Detach())
        self._borrowed = False

    def _call(self, kind: type[Call], role: str, operation: r.Function) -> None:
        self._detach()
        self._collate_on = operation.on or ("loop" if r.is_async(operation.fn) else "process")
        if self._on_device and self._transfers is not None:
            self._layout.steps.append(Lend(self._transfers))  # The function may use other streams than ours.
        name, on = f"{role}({r.name_of(operation.fn)})", self._on(self._collate_on)
        fn = operation.fn
        if isinstance(fn, Apply):
            applier = partial(apply_to_batch if self._batched else apply_to_sample, fn)
            fn = partial(applier, planar=True) if fn.pil and fn.field in self._planar else applier
        step = kind(name, fn, operation.salt, on, operation.concurrency, operation.rng)
        only_gathered = [*map(type, self._layout.steps)] == [Gather]
        step.gets_indices = only_gathered and isinstance(self._recipe.source, range)
        self._layout.steps.append(step)

    def _batch(self, batch: r.Batch) -> None:
        images, self._collated = self._images(), True
        if batch.collate is None:
            self._layout.steps.append(Pack(batch.pad_value, images))
            self._tensors = {name for name, stays in images.items() if stays}
            self._borrowed = False
        else:
            self._detach()
        self._screen(batch.size)
        self._layout.add(Batcher(batch.size, batch.last, batch.max_wait))
        self._plan.item_rows *= batch.size
        self._batched = True
        for pace in self._layout.feeding:
            pace.batch *= batch.size
        if batch.collate is None:
            self._layout.steps.append(Collate(batch.pad_value, images))
        else:
            # Where the samples last were: any others might not pickle.
            # A stream's are here by default, but only in a process can the function's draws be seeded.
            draws = self._collate_on is None and may_draw(batch.collate)
            on = "process" if draws or self._collate_on in ("process", "ray") else "thread"
            on = "loop" if r.is_async(batch.collate) else on
            name = f"batcher({r.name_of(batch.collate)})"
            self._layout.steps.append(
                CustomCollate(name, batch.collate, salt_of("collate"), on, None, rng=False)
            )

    def _record(self, cache: r.Cache) -> None:
        self._layout.flush()
        store = store_of(cache, self._recipe, self._operations[: self._operations.index(cache)])
        self._plan.stores.append(store)
        self._plan.closers.append(store.discard)
        self._plan.cursor_width = 0
        self._layout.add(Recording(self._layout.take_stages(), store, self._layout.pace()))

    def _count_items(self, stage: Stage) -> None:
        self._layout.flush_through_filters()
        self._layout.add(stage)

    def _screen(self, batch: int = 0) -> None:
        self._layout.flush(max(batch, 1))
        whole = not self._recipe.has(r.Take, r.Skip, r.Filter, r.FlatMap) and not any(
            isinstance(op, r.Shuffle) and op.buffer for op in self._recipe.operations
        )
        self._layout.add(
            Screen(self._plan.stages.copy(), self._namers, leave_holes=batch > 0, whole_epochs=whole)
        )


def _namer(source: object) -> Callable[[int], str | int]:
    """A new function each time, so that it also tells one source's samples from another's."""
    return source.key if isinstance(source, Source) else lambda index: index
