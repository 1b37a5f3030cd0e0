"""Compiling a recipe: each operation in turn adds its steps or its stage to a Planner."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from headrace.formats.source import Source
from headrace.formats.storage.blocks import Blocks
from headrace.memory.devices import Transfers
from headrace.plan.placement import place_steps
from headrace.plan.recipe import ImageFields, Op, OrderOp, Recipe
from headrace.runtime.dispatch import MapStage
from headrace.runtime.error_policy import ErrorPolicy
from headrace.runtime.graph import Stage
from headrace.runtime.ledger import Demand
from headrace.runtime.lineage import KeyRules
from headrace.runtime.order import Order
from headrace.runtime.stats import Meter
from headrace.runtime.step import Step
from headrace.runtime.tuning import USUAL, ChunkLimits, ChunkTuner
from headrace.stages.lister import Frontier, Lister
from headrace.stages.pusher import Handover, Pusher
from headrace.stages.transformer import Detach
from headrace.transforms.random import Keys, derive, salt_of

CacheSteps = Callable[["Planner", int], None]
"""Makes a planner's waiting steps skip the samples that a cache has. The int salts the samples' keys."""

_BATCHES_AHEAD = 2


@dataclass
class Plan:
    """A compiled recipe."""

    stages: list[Stage] = field(default_factory=list)
    """The chain that a run starts."""
    all_stages: list[Stage] = field(default_factory=list)
    """Those and the stages that they run themselves, in the order that data reaches them."""
    tuners: list[ChunkTuner] = field(default_factory=list)
    input_tuners: list[ChunkTuner] = field(default_factory=list)
    """Those of the pipelines that it combines, which have budgets of their own."""
    openers: list[Callable[[], None]] = field(default_factory=list)
    """For a run to call as it starts, so that compiling writes no file."""
    closers: list[Callable[[], None]] = field(default_factory=list)
    """For a run to call when it has stopped, the last first."""
    free: list[Callable[[], None]] = field(default_factory=list)
    """To free the memory that its sources keep, while nothing reads them."""
    cursor_width: int = 0
    item_rows: int = 1
    """The samples in one item that the consumer gets."""
    prefetch: int = 0
    prefetch_rows: int = 0

    @property
    def map_stages(self) -> list[MapStage]:
        return [stage for stage in self.all_stages if isinstance(stage, MapStage)]

    @property
    def meters(self) -> list[Meter]:
        return [stage.meter for stage in self.all_stages]

    def add_input(self, part: "Plan") -> None:
        """Account for a pipeline that this one combines with others."""
        self.all_stages += part.all_stages
        self.input_tuners += part.tuners + part.input_tuners
        self.openers += part.openers
        self.closers += part.closers
        self.free += part.free
        self.prefetch += part.prefetch
        self.prefetch_rows += part.prefetch_rows


def compile_recipe(recipe: Recipe, workers: int, join: bool, transfers: Transfers | None) -> Plan:
    """This reads no sample and opens no cache. With no `transfers`, the device is the CPU."""
    planner = Planner(recipe, workers, join, transfers)
    planner.build()
    planner.apply_error_policy()
    planner.add(Handover())
    plan = planner.plan
    for tuner in plan.tuners + plan.input_tuners:
        tuner.ahead = _BATCHES_AHEAD * tuner.batch + plan.prefetch_rows // tuner.scale
    return plan


class Planner:
    """A plan under construction, and what is known of the items that have come so far.

    Operations append steps to `steps`, where they wait so that neighbours can share one trip to a worker.
    `flush` turns them into map stages. An operation that adds a stage of its own must flush first.
    """

    def __init__(self, recipe: Recipe, workers: int, join: bool, transfers: Transfers | None) -> None:
        self.recipe, self.workers, self.join, self.transfers = recipe, workers, join, transfers
        self.plan = Plan()
        self.operations = recipe.arranged(on_device=transfers is not None)
        self.later = list(self.operations)
        """The operations that are yet to be built."""
        self.outer: list[Op] = []
        """The combination and the operations that follow, if this recipe is the input of another."""
        self.path: tuple[int, ...] = ()
        """The number of this recipe among the inputs of each such combination, the outermost first."""
        self._building: list[Op] = []
        self.steps: list[Step] = []
        self.caches: list[CacheSteps] = []
        """One for each cache by sample that is yet to be built."""
        self.all_caches: list[Any] = []
        """Every cache of the run so far, also in the recipes that this one combines or is combined with."""
        self.key_rules = KeyRules()
        self.draws_order = False
        """A seed decides which items come, or their order."""
        self.functions = 0
        """How many operations have changed the samples so far. A cache keeps each count's results apart."""
        self.feeding: list[ChunkTuner] = []
        """The tuners of the stages whose items reach this point one for one."""
        self.namers = [namer_of(recipe.source)]
        """For each source, what an error calls a sample."""
        self.on_device = self.batched = False
        self.has_new_items = False
        """A stage has made items of its own, so an id no longer stands for one sample."""
        self.items_on: str | None = None
        """Where the user's code last had the items, or would have."""
        self.borrowed = False
        """Something else may hold the items, or parts of them."""
        self.planar: frozenset[Hashable] = frozenset()
        """The fields whose channels come first."""
        self.tensors: set[Hashable] = set()
        """The fields that the last batch leaves as tensors, if they are."""
        self.may_have_tensors = True
        """False while the items are known to hold none."""
        self.collated = False
        """Arrays may have been tensors, with their channels first."""
        self._outer_images: Collection[Hashable] = ()
        self._seeds: Counter[str] = Counter()

    def build(self, outer_caches: Sequence[CacheSteps] = ()) -> None:
        for at, operation in enumerate(self.operations):
            operation.prepare(self, self.operations[:at])
        self.caches += outer_caches
        self.recipe.start.build(self)
        while self.later:
            operation = self.later.pop(0)
            self.functions += operation.per_item
            self._building = [operation]
            was_batched = self.batched
            operation.build(self)
            if self.batched and not was_batched:
                self.key_rules = self.key_rules.batched()
        self._building = []

    def build_input(self, recipe: Recipe, number: int, images: Collection[Hashable]) -> "Planner":
        """Build a recipe that this one combines. Later steps take the fields `images` for images."""
        part = Planner(recipe, self.workers, self.join, None)
        part.outer, part._outer_images = [self.recipe.start, *self.operations, *self.outer], images
        part.path = (*self.path, number)
        part.all_caches = self.all_caches
        # A later cache also stands before the input's steps, and keeps each input's samples apart.
        part.build([partial(_for_input, cache, number) for cache in self.caches[:1]])
        return part

    def built(self) -> Recipe:
        """The recipe before the operation that is being built, which must be one that does not fold."""
        return replace(self.recipe, operations=tuple(self.operations[: -len(self.later) - 1]))

    def add(self, stage: Stage) -> None:
        """Append a stage to the chain. Steps that are still waiting will run after the stage."""
        self.plan.stages.append(stage)
        self.plan.all_stages.append(stage)
        self.plan.cursor_width += stage.counts

    def take_stages(self) -> list[Stage]:
        """All the stages so far, for a stage that runs them itself."""
        stages, self.plan.stages = self.plan.stages, []
        return stages

    def flush(self, batch: int = 1) -> None:
        """Turn the waiting steps into map stages. The last may write into batches of this size."""
        if self.steps and self.caches:
            self.caches[0](self, self.functions)
        steps, self.steps = self.steps, []
        for placed in place_steps(steps, self.recipe.source, self.workers, join=self.join):
            tuner = self.tuner(placed.width, placed.limits)
            if placed.on == "device" and self.transfers is not None:
                self.add(Pusher(placed.steps, tuner, self.transfers))
            else:
                fills = batch if placed.fills_batch else 1
                self.add(MapStage(placed.steps, placed.on, tuner, fills, placed.source))

    def flush_through_filters(self) -> None:
        """Flush only if a step drops rows. Other steps may follow a stage that only counts or picks items."""
        if any(step.drops_rows for step in self.steps):
            self.flush()

    def apply_error_policy(self, batch: int = 0) -> None:
        """Flush, and take out the bad samples. For a `batch` of that size, they keep their rows."""
        self.flush(max(batch, 1))
        start = self.recipe.start
        whole = not any(operation.drops_samples for operation in [start, *self.operations])
        policy = ErrorPolicy(
            self.plan.stages.copy(),
            self.namers,
            start.name,
            leave_holes=batch > 0,
            whole_epochs=whole,
            step_rows=max(batch, 1) if self._holds_steps() else 0,
            has_read_mask=self._has_built(lambda op: op.reads_mask),
        )
        self.add(policy)

    def _holds_steps(self) -> bool:
        """Whether a rank that lost an item or a batch here would fall out of step with the others."""
        rest = [*self._building, *self.later, *self.outer]
        return self._has_built(lambda op: op.evens_ranks) and not any(op.varies_count for op in rest)

    def _has_built(self, test: Callable[[Op], bool]) -> bool:
        """Whether an operation before the one that is being built passes the test, also in an input."""
        return sum(test(op) for op, _, _ in self.recipe.walk()) > sum(map(test, self._building + self.later))

    def take_order_ops(self) -> list[OrderOp]:
        """Remove from `later` the operations that fold into an indexed start's order, and return them."""
        count = next((at for at, op in enumerate(self.later) if not op.folds), len(self.later))
        folding, rest = self.later[:count], self.later[count:]
        self.later = [op for op in folding if not isinstance(op, OrderOp)] + rest
        return [op for op in folding if isinstance(op, OrderOp)]

    def fold(self, operations: Sequence[OrderOp], order: Order, blocks: Blocks | None = None) -> Order:
        for operation in operations:
            order = operation.fold(order, self.seeds, blocks)
        return order

    def add_lister(self, order: Order, frontier: Frontier | None = None) -> None:
        group = next((op.group_size for op in self.later if not op.folds), 1)
        self.plan.cursor_width = order.cursor_width
        self.add(lister := Lister(order, group, frontier))
        lister.demand = self.demand()

    def demand(self) -> Demand:
        """What the operations that are yet to be built ask of the source."""
        holds, most = [], math.inf
        for operation in reversed(self.later + self.outer):
            holds.append((id(operation), operation.items_held))
            most = operation.most_used(most)
        return Demand(holds, most)

    def tuner(self, width: int = 1, limits: ChunkLimits = USUAL) -> ChunkTuner:
        """A new tuner, known to the budget, for a stage that works on `width` chunks at once."""
        tuner = ChunkTuner(width, scale=self.plan.item_rows, limits=limits)
        self.plan.tuners.append(tuner)
        self.feeding.append(tuner)
        return tuner

    def seeds(self, kind: str) -> Keys:
        """The next seed of this kind. Batches depend on the kinds' names, so those must not change."""
        self._seeds[kind] += 1
        seed = derive(self.recipe.seed, salt_of(kind, self._seeds[kind] - 1))
        if kind == "source":
            self.key_rules = self.key_rules.started(seed)
        self.draws_order |= kind not in ("source", "Stage")
        return seed

    def place(self, wanted: str | None) -> str | None:
        """The `on` for a step that asks for `wanted`. After `to_device`, every step runs on the device."""
        return "device" if self.on_device else wanted

    def later_images(self) -> ImageFields:
        """The fields that later operations take for images, of those whose layout is not yet known."""
        found = dict.fromkeys(self._outer_images, False)
        for operation in reversed(self.later):
            found = operation.image_fields(found)
        return {name: stays for name, stays in found.items() if name not in self.planar}

    def detach(self) -> None:
        """Call it before the user's code, which may change its items in place, and may return anything."""
        if self.borrowed and not self.on_device:
            self.steps.append(Detach())
        self.borrowed, self.may_have_tensors = False, True

    def start_new_items(self) -> None:
        """Call it after a stage that makes items of its own."""
        self.feeding, self.plan.item_rows, self.batched, self.borrowed = [], 1, False, True
        self.has_new_items = True


def _for_input(cache: CacheSteps, number: int, planner: Planner, salt: int) -> None:
    cache(planner, int(derive(derive(salt, 0), number).item()))


def namer_of(source: object) -> Callable[[int], str | int]:
    """Each call gives a new function, whose identity tells one source's samples from another's."""
    return source.key if isinstance(source, Source) else lambda index: index
