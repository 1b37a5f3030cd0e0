"""The transformer's steps: fused built-ins, selections, filters and the first half of a flat map."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

from headrace.batch import Rows
from headrace.channels.chunk import Chunk, keys_of
from headrace.channels.failure import Failure
from headrace.formats.columns import Columns
from headrace.stages.steps import Call, ColumnStep
from headrace.transforms.fields import AllocateColumn, Fields
from headrace.transforms.transform import Transform, as_columns, fuse


class Fused(ColumnStep):
    def __init__(
        self,
        transforms: Sequence[tuple[Transform, int]],
        planar: Collection[Hashable],
        on: str | None,
        concurrency: int | None,
    ) -> None:
        self.name = f"transformer({', '.join(type(transform).__name__ for transform, _ in transforms)})"
        self.transforms, self.planar, self.on, self.concurrency = transforms, planar, on, concurrency

    def apply(self, columns: Columns, rows: Rows, allocate: AllocateColumn | None) -> Columns:
        allocate = None if self.on == "device" else allocate
        return fuse(self.transforms, as_columns(columns), keys_of(rows), self.planar, allocate)


class Select(ColumnStep):
    light = True

    def __init__(self, fields: Sequence[Hashable] | Mapping[str, Hashable], on: str | None) -> None:
        self.name = f"select({', '.join(map(str, fields))})"
        self._fields, self.on = fields, on

    def apply(self, columns: Columns, rows: Rows, allocate: AllocateColumn | None) -> Columns:
        fields = Fields(as_columns(columns))
        if fields.bare:
            raise ValueError("select needs samples that are dicts or tuples")
        if isinstance(self._fields, Mapping):
            return {new: fields[old] for new, old in self._fields.items()}
        return tuple(fields[name] for name in self._fields)


class Filter(Call):
    def keep(self, result: Any) -> Any:
        return bool(result)

    def assemble(self, chunk: Chunk, inputs: list[Any], results: list[Any]) -> Chunk:
        items = [
            result if type(result) is Failure else item for item, result in zip(inputs, results, strict=True)
        ]
        return chunk.holding(items).pick([row for row, result in enumerate(results) if result])


class Expand(Call):
    """Replaces each item with the list of its offspring, for `Flatten` to lay out."""

    def keep(self, result: Any) -> Any:
        return list(result)
