"""A recipe: what a Pipeline records, and the facts that can be read off it."""

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from headrace.formats.columns import Ints
from headrace.memory.table import Table
from headrace.transforms import Apply
from headrace.transforms.transform import Transform
from headrace.workers.launchers import world


@dataclass(frozen=True)
class Shuffle:
    buffer: int | None


@dataclass(frozen=True, eq=False)
class Sample:
    indices: Ints | Callable[[int, np.random.Generator], Any]


@dataclass(frozen=True)
class Shard:
    rank: int | None
    world_size: int | None
    last: str

    def resolved(self) -> tuple[int, int]:
        """The rank and the world size, which are looked up as late as can be."""
        rank, size = self.rank, self.world_size
        if rank is None or size is None:
            found = world()
            rank, size = found.rank if rank is None else rank, size or found.size
        if rank is None:
            raise ValueError(
                f"the environment has {size} ranks, but does not say which this process is. Initialise "
                "torch.distributed first, set RANK, or pass rank to shard(). "
                "If the process runs alone, set WORLD_SIZE=1."
            )
        if not 0 <= rank < size:
            raise ValueError(f"rank must be from 0 to world_size - 1, but it is {rank} of {size}")
        return rank, size


@dataclass(frozen=True)
class Repeat:
    count: int | None


@dataclass(frozen=True)
class Take:
    count: int


@dataclass(frozen=True)
class Skip:
    count: int


@dataclass(frozen=True)
class Function:
    fn: Callable[..., Any]
    on: str | None
    concurrency: int | None
    rng: bool
    salt: int = 0


@dataclass(frozen=True)
class Map(Function):
    moved: bool = False
    """It was written after the batch that now follows it."""

    @property
    def built_in(self) -> bool:
        return isinstance(self.fn, Transform)


@dataclass(frozen=True)
class Filter(Function):
    pass


@dataclass(frozen=True)
class FlatMap(Function):
    pass


@dataclass(frozen=True)
class Select:
    fields: Sequence[Hashable] | Mapping[str, Hashable]


@dataclass(frozen=True)
class Stage:
    fn: Callable[..., Any]


@dataclass(frozen=True)
class Batch:
    size: int
    last: str
    max_wait: float | None
    pad_value: Any
    collate: Callable[[list[Any]], Any] | None


@dataclass(frozen=True, eq=False)
class Cache:
    path: Path | None
    memory: dict[int, bytes] = field(default_factory=dict)
    """Without a path, the records. They last as long as a pipeline that has this step."""
    table: Table = field(default_factory=Table)
    """Likewise the samples that need not be pickled."""


@dataclass(frozen=True)
class Prefetch:
    count: int


@dataclass(frozen=True)
class ToDevice:
    device: str


Operation = (
    Shuffle
    | Sample
    | Shard
    | Repeat
    | Take
    | Skip
    | Map
    | Filter
    | FlatMap
    | Select
    | Stage
    | Batch
    | Cache
    | Prefetch
    | ToDevice
)


@dataclass(frozen=True)
class Recipe:
    source: Any
    seed: int
    on: str | None
    operations: tuple[Operation, ...] = ()

    def then(self, *operations: Operation) -> "Recipe":
        return replace(self, operations=self.operations + operations)

    def has(self, *kinds: type) -> bool:
        return any(isinstance(operation, kinds) for operation in self.operations)

    @property
    def indexed(self) -> bool:
        # A torch IterableDataset inherits a `__getitem__` that only raises.
        if any(kind.__name__ == "IterableDataset" for kind in type(self.source).__mro__):
            return False
        return hasattr(type(self.source), "__len__") and hasattr(type(self.source), "__getitem__")

    @property
    def one_shot(self) -> bool:
        if isinstance(self.source, Mixture):
            return any(recipe.one_shot for recipe in self.source.recipes)
        return not self.indexed and (hasattr(self.source, "__next__") or hasattr(self.source, "__anext__"))

    @property
    def folds(self) -> bool:
        """Whether each position still stands for a known sample, so that a step can join the order."""
        return self.indexed and not any(map(regroups, self.operations))


@dataclass(frozen=True)
class Mixture:
    """The source of a mixed pipeline."""

    recipes: tuple[Recipe, ...]
    weights: tuple[float, ...]


def regroups(operation: Operation) -> bool:
    if isinstance(operation, Shuffle):
        return operation.buffer is not None
    return isinstance(operation, Batch | Filter | FlatMap | Stage)


def name_of(fn: Any) -> str:
    if isinstance(fn, Apply):
        return f"Apply({name_of(fn.fn)})"
    if isinstance(fn, functools.partial):
        return name_of(fn.func)
    return str(getattr(fn, "__name__", type(fn).__name__))


def is_async(fn: Any) -> bool:
    tests = inspect.iscoroutinefunction, inspect.isasyncgenfunction
    return any(test(candidate) for test in tests for candidate in (fn, type(fn).__call__))
