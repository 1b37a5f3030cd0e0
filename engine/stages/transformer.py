"""The transformer's steps: fused transforms, selections, filters and the first half of a flat map."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from headrace.batch import MASK, Rows, real_rows
from headrace.formats.columns import Columns, Ints
from headrace.runtime.chunk import Chunk, all_immutable, detached, is_tensor, keys_of
from headrace.runtime.failure import DROPPED, Failure
from headrace.runtime.step import Job, Step
from headrace.steps import Call, ColumnStep, Seed
from headrace.transforms.fields import AllocateColumn, Fields
from headrace.transforms.random import derive
from headrace.transforms.transform import Transform, as_columns, check_takes_samples, fuse, shrinks_early
from headrace.workers.seeding import Seeder


class Fused(ColumnStep):
    """Applies neighbouring transforms, each with its salt, in as few passes over the pixels as possible."""

    def __init__(
        self,
        transforms: Sequence[tuple[Transform, int]],
        planar: Collection[Hashable],
        on: str | None,
        concurrency: int | None,
        moved: int = 0,
        collated: Collection[Hashable] = (),
        as_arrays: Collection[Hashable] = (),
    ) -> None:
        """The last `moved` of the transforms were written after the batch that this step now precedes."""
        self.name = f"transformer({', '.join(type(transform).__name__ for transform, _ in transforms)})"
        self.transforms, self.planar, self.concurrency, self.moved = transforms, planar, concurrency, moved
        self._impure = [(transform, salt) for transform, salt in transforms if not transform.pure]
        self._seeder = Seeder([transform for transform, _ in self._impure])
        self.runs_user_code = bool(self._impure)
        self.asked_on, self.on = on, on or ("process" if self._impure else None)
        if not self._impure:
            self.takes_unread = {name for transform, _ in transforms for name in transform.reads_images}
        self.collated = collated
        """The fields whose arrays may have been collated from tensors."""
        self.as_arrays = as_arrays
        """The fields that the batch left as tensors only for these transforms. They leave as arrays."""

    def prepare(self) -> None:
        if self.runs_user_code:
            self._seeder.look()

    def weigh(self, chunk: Chunk) -> Ints | None:
        """Each row's decoded size, from its files' headers. Files of one size can decode to any size."""
        decoders = [transform for transform, _ in self.transforms if transform.decodes_files]
        if not decoders:
            return None
        shrinks = shrinks_early(transform for transform, _ in self.transforms)
        depth = 1 if shrinks or len(decoders) == len(self.transforms) else 4  # The result may be float32.
        try:
            fields = Fields(as_columns(chunk.data))
            sizes = [[it.decoded_bytes(file, shrinks) for file in fields[it.field]] for it in decoders]
            weights: Ints = depth * np.array(sizes, np.int64).sum(0).reshape(len(chunk))
            return weights
        except (ValueError, TypeError):
            return None  # The decoder will report the bad input.

    def __call__(self, chunk: Chunk, job: Job) -> Chunk:
        if chunk.members is None:  # Raised here, the error belongs to no sample, so on_error cannot skip it.
            for transform, _ in self.transforms:
                check_takes_samples(transform)
        if not self.runs_user_code:
            return self._run(chunk, job, None)
        seeder = self._seeder
        if job.owns_globals:  # Seeding needs a pass for each item, so it starts only if a generator moves.
            return seeder.run(
                lambda seeded: self._run(chunk, job, seeder.seed if seeded else None),
                quick=True,
                repeatable=True,
            )
        with seeder.turn():
            return self._run(chunk, job, seeder.seed_held if seeder.held else None)

    def _run(self, chunk: Chunk, job: Job, seed: Seed | None) -> Chunk:
        job.cut = None  # An unseeded first try may have set it.
        if seed or (self.runs_user_code and job.timed):
            keys = derive(keys_of(chunk.rows, by_epoch=not self.cached), self._impure[0][1]).tolist()
            done = self.one_by_one(chunk, job, lambda row: seed(keys[row]) if seed else None)
        else:
            done = super().__call__(chunk, job)
        if self.moved and done.failed:
            # A failure in a moved transform is a failure of the batch's map, which on_error must not skip.
            unmoved = Fused(
                self.transforms[: -self.moved], self.planar, self.on, None, collated=self.collated
            )
            for row, item in enumerate(done.data):
                if type(item) is Failure and not unmoved._make(chunk[row : row + 1], row, job).failed:
                    done.data[row] = replace(item, fatal=True)
        return done

    def apply(self, columns: Columns, rows: Rows, allocate: AllocateColumn | None) -> Columns:
        allocate, columns = None if self.on == "device" else allocate, as_columns(columns)
        if self.runs_user_code:  # It may change arrays that a source, or a second try, still needs.
            columns = detached(columns)
        keys = keys_of(rows, by_epoch=not self.cached)
        done = fuse(self.transforms, columns, keys, self.planar, allocate, rows[..., MASK], self.collated)
        if not self.as_arrays:
            return done
        fields = Fields(done)
        for name in self.as_arrays:
            if is_tensor(type(fields[name])):
                fields[name] = fields[name].numpy()
        return fields.columns()


class SelectStep(ColumnStep):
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


class FilterStep(Call):
    drops_rows = True

    def keep(self, result: Any, item: Any) -> bool:
        return bool(result)

    def assemble(self, results: Chunk, inputs: list[Any]) -> Chunk:
        verdicts = results.data
        items = [verdict if type(verdict) is Failure else inputs[row] for row, verdict in enumerate(verdicts)]
        if self.cached:
            return results.holding([item if verdicts[row] else DROPPED for row, item in enumerate(items)])
        return results.holding(items).pick([row for row, verdict in enumerate(verdicts) if verdict])


class Expand(Call):
    """Replaces each item with the list of the items made from it, for `Flatten` to lay out."""

    def keep(self, result: Any, item: Any) -> list[Any]:
        """An iterator may fill one array again and again."""
        return list(map(self.outputs_of(item), result) if hasattr(result, "__next__") else result)


class ExpandBatches(Expand):
    """The function gets no masked row, and is not called for a batch that has no other."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._fn = partial(_unless_padding, self._fn)

    def inputs(self, chunk: Chunk) -> list[Any]:
        batches = chunk.items()
        for at, rows in enumerate(chunk.members or ()):
            if type(batches[at]) is not Failure and not rows[..., MASK].all():
                batches[at] = real_rows(batches[at], rows, self.name) if rows[..., MASK].any() else _Padding
        return batches


class _Padding:
    """The class itself stands for a batch with no real row."""


def _unless_padding(fn: Callable[..., Any], batch: Any, *rng: Any) -> Any:
    return () if batch is _Padding else fn(batch, *rng)
