"""Compiling a recipe: each operation in turn adds its steps or its stage to a Planner."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence

from headrace.formats.source import Source
from headrace.memory.devices import Transfers
from headrace.plan.layout import Layout, Plan
from headrace.plan.recipe import ImageFields, Recipe
from headrace.runtime.error_policy import ErrorPolicy
from headrace.stages.pusher import Pusher
from headrace.stages.transformer import Detach
from headrace.transforms.random import Keys, derive, salt_of

_BATCHES_AHEAD = 2


def compile_recipe(recipe: Recipe, workers: int, join: bool, transfers: Transfers | None) -> Plan:
    """This reads no sample and opens no cache. With no `transfers`, the device is the CPU."""
    planner = Planner(recipe, workers, join, transfers)
    planner.build()
    planner.add(Pusher())
    plan = planner.plan
    for tuner in plan.tuners + plan.input_tuners:
        tuner.ahead = _BATCHES_AHEAD * tuner.batch + plan.prefetch_rows // tuner.scale
    return plan


class Planner(Layout):
    """A layout, and what is known of the items that have come so far."""

    def __init__(
        self,
        recipe: Recipe,
        workers: int,
        join: bool,
        transfers: Transfers | None,
        images: Collection[Hashable] = (),
    ) -> None:
        """`images` are the fields that are taken for images after the recipe's end."""
        super().__init__(recipe.source, workers, join, transfers)
        self.recipe, self._images = recipe, images
        self.operations = recipe.arranged(on_device=transfers is not None)
        self.later = list(self.operations)
        """The operations that are yet to be built."""
        self.namers = [namer_of(recipe.source)]
        """For each source, what an error calls a sample."""
        self.on_device = self.batched = False
        self.items_on: str | None = None
        """Where code of the user's last had the items, or would have."""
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
        self._seeds: Counter[str] = Counter()

    def build(self) -> None:
        self.recipe.start.build(self)
        for at, operation in enumerate(self.operations):
            operation.prepare(self, self.operations[:at])
        while self.later:
            operation = self.later.pop(0)
            self.functions += operation.per_item
            operation.build(self)
        self.apply_error_policy()

    def build_inputs(self, recipes: Sequence[Recipe]) -> "list[Planner]":
        """Build each as a chain of its own, for a stage that runs them all."""
        parts = [Planner(recipe, self.workers, self.join, None, self.later_images()) for recipe in recipes]
        self.namers = []
        for part in parts:
            part.build()
            self.plan.take_in(part.plan)
            self.namers += part.namers
            self.feeding += part.feeding
            self.borrowed |= part.borrowed
            self.collated |= part.collated
        return parts

    def seeds(self, kind: str) -> Keys:
        """The next seed of this kind. Batches depend on the kinds' names, so those must not change."""
        self._seeds[kind] += 1
        return derive(self.recipe.seed, salt_of(kind, self._seeds[kind] - 1))

    def place(self, wanted: str | None) -> str | None:
        """Where a step runs that asks for `wanted`."""
        return "device" if self.on_device else wanted

    def later_images(self) -> ImageFields:
        """The fields that later operations take for images, of those whose layout is not yet known."""
        found = dict.fromkeys(self._images, False)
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

    def apply_error_policy(self, batch: int = 0) -> None:
        """Call it before a stage that must see no failed item. A `batch` of that size fills their places."""
        self.flush(max(batch, 1))
        whole = not any(operation.drops_samples for operation in self.operations)
        self.add(ErrorPolicy(self.plan.stages.copy(), self.namers, leave_holes=batch > 0, whole_epochs=whole))


def namer_of(source: object) -> Callable[[int], str | int]:
    """A new function each time, so that it also tells one source's samples from another's."""
    return source.key if isinstance(source, Source) else lambda index: index
