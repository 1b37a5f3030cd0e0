"""`prefetch` and `to_device`, which say how items are delivered and leave their values alone."""

from dataclasses import dataclass

from headrace.plan.planner import Planner
from headrace.plan.recipe import ImageFields, ItemOp, Recipe
from headrace.stages.pusher import Upload


@dataclass(frozen=True)
class Prefetch(ItemOp):
    count: int

    name = "prefetch"
    per_item = False
    keeps_items = commutes_with_maps = commutes_with_cache = True

    def build(self, planner: Planner) -> None:
        planner.plan.prefetch += self.count
        planner.plan.prefetch_rows += self.count * planner.plan.item_rows

    def image_fields(self, later: ImageFields) -> ImageFields:
        return later

    def cache_key(self) -> None:
        return None


@dataclass(frozen=True)
class ToDevice(ItemOp):
    device: str

    name = "to_device"
    per_item = False
    commutes_with_cache = needs_device = True

    def build(self, planner: Planner) -> None:
        assert planner.transfers is not None
        planner.steps.append(Upload(planner.transfers, planner.later_images()))
        planner.on_device = True


def device_of(recipe: Recipe) -> str:
    """The name of the device that it delivers on."""
    return next((op.device for op in recipe.operations if isinstance(op, ToDevice)), "cpu")
