"""`select`: some of each item's fields, as a tuple or under new names."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from headrace.plan.planner import Planner
from headrace.plan.recipe import ImageFields, ItemOp
from headrace.plan.text import call_text, value_text
from headrace.stages.transformer import SelectStep


@dataclass(frozen=True)
class Select(ItemOp):
    fields: Sequence[Hashable] | Mapping[str, Hashable]

    name = "select"

    @property
    def _old_names(self) -> dict[Hashable, Hashable]:
        return dict(self.fields.items() if isinstance(self.fields, Mapping) else enumerate(self.fields))

    def build(self, planner: Planner) -> None:
        planner.steps.append(SelectStep(self.fields, planner.place(None)))
        names = self._old_names
        planner.planar = frozenset(new for new, old in names.items() if old in planner.planar)
        planner.borrowed |= len(set(names.values())) < len(names)

    def image_fields(self, later: ImageFields) -> ImageFields:
        return {self._old_names[name]: False for name in later if name in self._old_names}

    def describe(self) -> str:
        if isinstance(self.fields, Mapping):
            return call_text("select", **self.fields)
        return call_text("select", *map(value_text, self.fields))
