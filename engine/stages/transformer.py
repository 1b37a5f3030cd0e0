"""The transformer's steps: fused built-ins, selections, filters and the first half of a flat map."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from headrace.batch import MASK, Rows
from headrace.formats.columns import Columns, Ints
from headrace.formats.detect import is_jpeg
from headrace.runtime.chunk import Chunk, all_immutable, detached, is_tensor, keys_of
from headrace.runtime.failure import DROPPED, Failure
from headrace.runtime.step import Job, Step
from headrace.steps import Call, ColumnStep
from headrace.transforms import CenterCrop, DecodeImage, RandomCrop, RandomResizedCrop, Resize
from headrace.transforms.fields import AllocateColumn, Fields
from headrace.transforms.headers import decoded_bytes
from headrace.transforms.transform import Transform, as_columns, check_takes_samples, fuse

_SHRINKING = (CenterCrop, RandomCrop, RandomResizedCrop, Resize)


class Fused(ColumnStep):
    def __init__(
        self,
        transforms: Sequence[tuple[Transform, int]],
        planar: Collection[Hashable],
        on: str | None,
        concurrency: int | None,
        moved: int = 0,
    ) -> None:
        """The last `moved` of the transforms come after the batch, in the recipe."""
        self.name = f"transformer({', '.join(type(transform).__name__ for transform, _ in transforms)})"
        self.transforms, self.planar, self.on, self.concurrency = transforms, planar, on, concurrency
        self.moved = moved
        self.doubted: Collection[Hashable] = ()
        """The fields whose arrays may have been collated from tensors."""
        self.as_arrays: Collection[Hashable] = ()
        """The fields that their batch left as tensors for these transforms, and no later one."""

    def weigh(self, chunk: Chunk) -> Ints | None:
        """Only decoding makes far more of some samples than of others that weigh the same."""
        names = [transform.field for transform, _ in self.transforms if isinstance(transform, DecodeImage)]
        if not names:
            return None
        shrinks = any(isinstance(transform, _SHRINKING) for transform, _ in self.transforms)
        depth = 1 if shrinks or len(names) == len(self.transforms) else 4  # The result may be float32.
        try:
            fields = Fields(as_columns(chunk.data))
            # A JPEG is drawn into its small result as it is decoded. Other types are all decoded first.
            sizes = [
                [0 if shrinks and is_jpeg(file) else decoded_bytes(file) for file in fields[name]]
                for name in names
            ]
            weights: Ints = depth * np.array(sizes, np.int64).sum(0).reshape(len(chunk))
            return weights
        except (ValueError, TypeError):
            return None  # The transform says what is wrong with them.

    def __call__(self, chunk: Chunk, job: Job) -> Chunk:
        if chunk.members is None:  # Raised here, it is no sample's failure, so no policy lets it through.
            for transform, _ in self.transforms:
                check_takes_samples(transform)
        done = super().__call__(chunk, job)
        if self.moved and done.failed:
            # A sample that gets through the others fails in a batch's map, which no policy lets through.
            others = Fused(self.transforms[: -self.moved], self.planar, self.on, self.concurrency)
            others.doubted = self.doubted
            for row, item in enumerate(done.data):
                if type(item) is Failure and not others._make(chunk.pick([row]), row, job).failed:
                    done.data[row] = replace(item, fatal=True)
        return done

    def apply(self, columns: Columns, rows: Rows, allocate: AllocateColumn | None) -> Columns:
        allocate = None if self.on == "device" else allocate
        keys = keys_of(rows, by_epoch=not self.cached)
        done = fuse(
            self.transforms, as_columns(columns), keys, self.planar, allocate, rows[..., MASK], self.doubted
        )
        if not self.as_arrays:
            return done
        fields = Fields(done)
        for name in self.as_arrays:
            if is_tensor(type(fields[name])):
                fields[name] = fields[name].numpy()
        return fields.columns()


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


class Detach(Step):
    """Copies items that may come twice, for a function to change in place."""

    name, light = "transformer(copy)", True

    def skips(self, chunk: Chunk) -> bool:
        return chunk.all_failed or (type(chunk.data) is list and all_immutable(chunk.data))

    def __call__(self, chunk: Chunk, job: Job) -> Chunk:
        return chunk if self.skips(chunk) else chunk.holding(list(map(detached, chunk.items())))


class Filter(Call):
    keep, drops_rows = bool, True

    def assemble(self, results: Chunk, inputs: list[Any]) -> Chunk:
        verdicts = results.data
        items = [verdict if type(verdict) is Failure else inputs[row] for row, verdict in enumerate(verdicts)]
        if self.cached:
            return results.holding([item if verdicts[row] else DROPPED for row, item in enumerate(items)])
        return results.holding(items).pick([row for row, verdict in enumerate(verdicts) if verdict])


class Expand(Call):
    """Replaces each item with the list of its offspring, for `Flatten` to lay out."""

    keep = list
