"""`map` and `filter`: a function of each item."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from headrace.formats.coco import Coco
from headrace.ops.batch import Batch
from headrace.plan.planner import Planner
from headrace.plan.recipe import ImageFields, ItemOp, Op
from headrace.plan.text import call_text, declared, is_async, name_of, value_text
from headrace.runtime.step import AUTO
from headrace.stages.pusher import Lend
from headrace.stages.reader import Gather
from headrace.stages.transformer import FilterStep, Fused
from headrace.steps import Call
from headrace.transforms import DecodeImage, Transform
from headrace.transforms.random import salt_of


@dataclass(frozen=True)
class Function(Op):
    """What `map`, `filter` and `flat_map` share."""

    fn: Callable[..., Any]
    on: str | None
    concurrency: int | None
    rng: bool
    retries: int = 0
    ordered: bool = True
    """If False, an `Unordered` stands just before it in the recipe."""
    salt: int = 0

    per_item = calls_function = True
    merges_samples = False

    def salted(self, seen: Counter[str]) -> Self:
        kind = self._salt_name()
        seen[kind] += 1
        return replace(self, salt=salt_of(kind, seen[kind] - 1))

    def _salt_name(self) -> str:
        return "function"

    def cache_key(self) -> Any:
        return type(self).__name__, self.fn, self.rng

    def describe(self, *more: "Function") -> str:
        fns = (value_text(each.fn) for each in (self, *more))
        concurrency = "auto" if self.concurrency == AUTO else self.concurrency
        options = {"rng": self.rng or None, "ordered": self.ordered and None, "retries": self.retries or None}
        return call_text(self.name, *fns, on=self.on, concurrency=concurrency, **options)

    def add_call(self, planner: Planner, kind: type[Call], role: str) -> None:
        """Add the step that calls `fn`. Errors and stats name it by its `role`."""
        planner.detach()
        planner.items_on = self.on or ("loop" if is_async(self.fn) else "process")
        if planner.on_device and planner.transfers is not None:
            planner.steps.append(Lend(planner.transfers))  # The function may use other streams than ours.
        name, on, fn = f"{role}({name_of(self.fn)})", planner.place(planner.items_on), self.fn
        if for_items := declared(fn, "for_items", None):
            fn = for_items(planner.batched, planner.planar)
        step = kind(name, fn, self.salt, on, self.concurrency, self.rng)
        gets_indices = [*map(type, planner.steps)] == [Gather] and isinstance(planner.recipe.source, range)
        planner.steps.append(step.replace(gets_indices=gets_indices, retries=self.retries))


@dataclass(frozen=True)
class Map(Function, ItemOp):
    moved: bool = False
    """It was written after the batch that now follows it."""

    name = "map"

    def __post_init__(self) -> None:
        if self.retries and isinstance(self.fn, Transform) and not self.fn.pure:
            raise ValueError(
                f"{name_of(self.fn)} works on many samples in one call, so it cannot take retries. "
                "Write it as a function of one sample."
            )

    def _salt_name(self) -> str:
        """A transform's draws do not change when other kinds of step come or go."""
        return type(self.fn).__name__ if isinstance(self.fn, Transform) else "function"

    @property
    def reads_mask(self) -> bool:
        return isinstance(self.fn, Transform) and self.fn.reads_mask

    def yields_to(self, later: Op) -> bool:
        """A transform that reads the mask moves past the operations that only arrange or stack its items."""
        if not (self.reads_mask and self.ordered and isinstance(fn := self.fn, Transform)):
            return False
        stacks = isinstance(later, Batch) and later.only_stacks and not fn.mixes_rows
        return stacks or (later.keeps_items and not later.calls_function)

    def prepare(self, planner: Planner, before: Sequence[Op]) -> None:
        self._check_turns(planner)
        if self.reads_mask:
            self._check_padding(planner, before)

    def _check_padding(self, planner: Planner, before: Sequence[Op]) -> None:
        """Refuse padding that is added after a transform that reads the mask."""
        padded = any(op.adds_padding for op in before)
        for op in planner.operations[len(before) + 1 :] + planner.outer:
            # A cache would keep a padding row's result for the sample that the row repeats.
            if op.adds_padding or (padded and op.name == "cache"):
                raise ValueError(
                    f"{name_of(self.fn)} must know which rows are padding, so it cannot run before "
                    f"{op.describe()}. Put it after shard, cache and batch."
                )

    def placed_among(self, earlier: list[Op]) -> list[Op]:
        """A pure transform moves from just after a batch to just before it, to fuse with those there."""
        at, fn = len(earlier), self.fn
        while at and earlier[at - 1].commutes_with_maps:
            at -= 1
        # Not a decoder: after the batch, images of unequal sizes stay a list.
        by_sample = isinstance(fn, Transform) and fn.pure and not (fn.mixes_rows or fn.decodes_files)
        by_sample &= not self.reads_mask
        batch = earlier[at - 1] if at else None
        if by_sample and self.on is None and isinstance(batch, Batch) and batch.only_stacks:
            return [*earlier[: at - 1], replace(self, moved=True), *earlier[at - 1 :]]
        return [*earlier, self]

    def _check_turns(self, planner: Planner) -> None:
        """Refuse to turn images in another way than their source's annotations are turned."""
        if not isinstance(self.fn, DecodeImage):
            return
        for recipe, _ in planner.recipe.leaves():
            if isinstance(source := recipe.source, Coco) and source.apply_exif != bool(self.fn.apply_exif):
                raise ValueError(
                    f"Coco has apply_exif={source.apply_exif}, but DecodeImage has {self.fn.apply_exif}, so "
                    "the boxes would not fit a turned photograph. Give both the same"
                )

    def build(self, planner: Planner) -> None:
        if self.reads_mask and not any(isinstance(op, Batch) for op in planner.operations + planner.outer):
            planner.apply_error_policy()  # It masks the stand-ins for bad rows, as a batch would have.
        if isinstance(self.fn, Transform):
            self._fuse(planner, self.fn)
        else:
            self.add_call(planner, Call, "transformer")

    def _fuse(self, planner: Planner, transform: Transform) -> None:
        transforms, planar, on = [(transform, self.salt)], planner.planar, planner.place(self.on)
        last, moved = planner.steps[-1] if planner.steps else None, int(self.moved)
        as_arrays: set[Hashable] = set()
        if isinstance(last, Fused) and (last.asked_on, last.concurrency) == (on, self.concurrency):
            transforms, planar = [*last.transforms, *transforms], frozenset(last.planar)
            moved, as_arrays = moved + last.moved, set(last.as_arrays)
            planner.steps.pop()
        if not transform.pure:
            planner.items_on, planner.may_have_tensors = self.on or "process", True
        planner.planar = frozenset(transform.fields_after(planner.planar) | transform.planar_fields)
        planner.tensors = transform.fields_after(planner.tensors)
        as_arrays = transform.fields_after(as_arrays)
        images = {name for each, _ in transforms for name in each.reads_images}
        collated = images - planner.tensors - as_arrays if planner.collated else set()
        as_arrays |= planner.tensors - planner.later_images().keys()
        planner.tensors -= as_arrays
        planner.steps.append(Fused(transforms, planar, on, self.concurrency, moved, collated, as_arrays))

    def image_fields(self, later: ImageFields) -> ImageFields:
        fn = self.fn
        if not isinstance(fn, Transform):
            return dict.fromkeys([*later, *declared(fn, "reads_images", ())], False)
        if fn.channels_first:  # The plan knows the layout from here on.
            return later | {fn.field: True}
        made = fn.fields_after(fn.reads_images) - {*fn.reads_images}
        return dict.fromkeys(fn.reads_images, True) | {
            name: later[name] for name in later if name not in made
        }

    def written_with(self) -> Hashable:
        return self.on, self.concurrency, self.rng, self.ordered, self.retries


@dataclass(frozen=True)
class Filter(Function):
    name = "filter"
    keeps_items = True

    def build(self, planner: Planner) -> None:
        self.add_call(planner, FilterStep, "filter")
