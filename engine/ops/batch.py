"""`batch`: a number of items, collated into one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from headrace.plan.planner import Planner
from headrace.plan.recipe import Op, Recipe
from headrace.plan.text import call_text, is_async, name_of
from headrace.stages.batcher import Batcher, Collate, CustomCollate, Pack
from headrace.transforms.random import salt_of
from headrace.workers.seeding import may_draw


@dataclass(frozen=True)
class Batch(Op):
    size: int
    last: str
    max_wait: float | None
    pad_value: Any
    collate: Callable[[list[Any]], Any] | None

    name = "batch"
    changes_count = counts_items = drops_samples = False

    @property
    def group_size(self) -> int:
        return self.size

    @property
    def varies_count(self) -> bool:
        return self.max_wait is not None

    @property
    def adds_padding(self) -> bool:
        return self.last == "pad"

    @property
    def only_stacks(self) -> bool:
        return self.pad_value is None and self.collate is None

    @property
    def calls_function(self) -> bool:  # type: ignore[override]
        return self.collate is not None

    @property
    def commutes_with_cache(self) -> bool:  # type: ignore[override]
        return self.collate is None

    @property
    def depends_on_timing(self) -> bool:
        return self.max_wait is not None

    def length(self, before: int | None, seed: int | None = None) -> int | None:
        if self.max_wait is not None:
            raise TypeError("a pipeline has no length after max_wait")
        if before is None:
            return None
        return before // self.size if self.last == "drop" else -(-before // self.size)

    def items_held(self, outputs: int) -> int:
        return outputs * self.size if self.max_wait is None else (outputs - 1) * self.size + 1

    def most_used(self, outputs: float) -> float:
        return outputs * self.size

    def build(self, planner: Planner) -> None:
        images = planner.later_images()
        planner.collated |= planner.may_have_tensors or self.collate is not None
        if self.collate is None:
            if planner.steps or not planner.plan.stages[-1].trickles:  # Or each item would cost a trip.
                planner.steps.append(Pack(self.pad_value, images))
            planner.tensors = {name for name, stays in images.items() if stays}
            planner.borrowed = False
        else:
            planner.detach()
        planner.apply_error_policy(self.size)
        planner.add(Batcher(self.size, self.last, self.max_wait))
        planner.plan.item_rows *= self.size
        planner.batched = True
        for tuner in planner.feeding:
            tuner.batch *= self.size
        if self.collate is None:
            planner.steps.append(Collate(self.pad_value, images))
            return
        # The function runs where the samples last were, since they might not pickle. A stream's samples
        # are in this process, but the function's draws can be seeded only in a worker process.
        draws = planner.items_on is None and may_draw(self.collate)
        on = "process" if draws or planner.items_on in ("process", "ray") else "thread"
        on = "loop" if is_async(self.collate) else on
        name = f"batcher({name_of(self.collate)})"
        planner.steps.append(CustomCollate(name, self.collate, salt_of("collate"), on, None, rng=False))

    def state_token(self, later: Sequence[Op]) -> str:
        """The size may change at a resume, unless a later cursor counts batches."""
        return f"batch({self.size},{self.last})" if any(op.counts_items for op in later) else ""

    def describe(self) -> str:
        options = {"max_wait": self.max_wait, "pad_value": self.pad_value, "collate": self.collate}
        return call_text("batch", str(self.size), last=None if self.last == "keep" else self.last, **options)


def ends_in_collate(recipe: Recipe) -> bool:
    """Whether each item is what a collate function returned."""
    for operation in reversed(recipe.operations):
        if not operation.keeps_items:
            return isinstance(operation, Batch) and operation.collate is not None
    return bool(recipe.inputs) and all(map(ends_in_collate, recipe.inputs))
