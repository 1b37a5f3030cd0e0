"""A recipe is what a Pipeline records: a chain of operations. `engine/ops/` has the operations themselves."""

import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from typing import TYPE_CHECKING, Any, ClassVar, Self

from headrace.formats.storage.blocks import Blocks
from headrace.plan.text import call_text, value_text
from headrace.runtime.order import Order
from headrace.transforms.random import Keys

if TYPE_CHECKING:
    from headrace.plan.planner import Planner

Seeds = Callable[[str], Keys]
"""Gives the next seed of a kind. Batches depend on the kinds' names, so those must not change."""

ImageFields = dict[Hashable, bool]
"""The fields that are taken for images, and whether each can stay a tensor, seen by built-ins alone.

A torch tensor is channels first, and an array is not. So a step that turns tensors into arrays must know.
"""

_LINE = 100
ANY_LENGTH = 1 << 40


class Seed(int):
    """A recipe's seed in its `cache_key`. A cache is named without it, since its steps may draw nothing."""


class Op:
    """An operation, as a frozen dataclass. The defaults are safe for one that may do anything to its items.

    A subclass needs only `name` and `build`. Its class's name, its metaclass and its fields go into the names
    of disk caches, unless it overrides `cache_key`. Making `Op` an ABC would therefore rename those caches.
    """

    name: ClassVar[str]
    """The name of the method or function that adds it."""

    folds: ClassVar[bool] = False
    """Each position after it still stands for a known sample, so later operations can join the order."""
    changes_count: ClassVar[bool] = True
    """How many items it gives depends on their values."""
    drops_samples: ClassVar[bool] = True
    """An epoch may lack some samples after it."""
    merges_samples: ClassVar[bool] = True
    """One of its items may be made of several samples."""
    keeps_items: ClassVar[bool] = False
    """Its items are some of those before it, as they were."""
    per_item: ClassVar[bool] = False
    """It changes or drops each item on its own. The name of a cache by sample covers only such operations."""
    calls_function: ClassVar[bool] = False
    """It hands single items to a function, which may change them in place."""
    counts_items: ClassVar[bool] = True
    """Its cursor depends on how the items before it were sharded or batched."""
    numbers_epochs: ClassVar[bool] = False
    """Its output depends on how an earlier repeat numbers the epochs."""
    pairs_items: ClassVar[bool] = False
    """It joins the items that have the same position in each of its inputs."""
    commutes_with_maps: ClassVar[bool] = False
    """A later transform may move past it, to stand before a batch."""
    commutes_with_cache: ClassVar[bool] = False
    """A later cache may move before it."""
    needs_device: ClassVar[bool] = False
    """On the CPU it is left out."""

    @property
    def group_size(self) -> int:
        """How many items it takes at a time. Earlier stages cut their chunks to line up with that."""
        return 1

    @property
    def varies_count(self) -> bool:
        """Ranks that give it equally many items may get different numbers from it."""
        return self.changes_count

    @property
    def depends_on_timing(self) -> bool:
        """Two runs may order or group its items differently."""
        return False

    @property
    def evens_ranks(self) -> bool:
        """It deals the items out to several ranks, and promises each equally many."""
        return False

    @property
    def adds_padding(self) -> bool:
        """It may add copies of rows, whose mask is False."""
        return False

    @property
    def reads_mask(self) -> bool:
        """It changes the rows whose mask is False, so it must run after all padding is added."""
        return False

    def yields_to(self, later: "Op") -> bool:
        """Whether it should run after `later`, which was written just after it."""
        return False

    @abstractmethod
    def build(self, planner: "Planner") -> None:
        """Add its steps or its stage to the plan."""

    def length(self, before: int | None, seed: int | None = None) -> int | None:
        """How many items it gives, or None for no end. It raises TypeError if that cannot be known.

        Without the pipeline's `seed` it calls no function of the user's, and any finite length will do.
        """
        if self.changes_count:
            raise TypeError(f"a pipeline has no length after {self.name}")
        return before

    def items_held(self, outputs: int) -> int:
        """How many of its input's items must be in flight for `outputs` of its own to be, at worst."""
        return outputs

    def most_used(self, outputs: float) -> float:
        """The most items that it uses up to give `outputs`, if no sample is skipped."""
        return math.inf

    def salted(self, seen: Counter[str]) -> Self:
        """A copy with a salt for its draws. `seen` counts the salts of each kind before it."""
        return self

    def placed_among(self, earlier: "list[Op]") -> "list[Op]":
        """`earlier` and itself, in the order to run them. The output must stay the same."""
        return [*earlier, self]

    def prepare(self, planner: "Planner", before: "Sequence[Op]") -> None:
        """Tell the planner what it must know while it builds the operations `before` this one."""

    def image_fields(self, later: ImageFields) -> ImageFields:
        """The image fields of its input, given those of its output."""
        return dict.fromkeys(later, False)

    def shapes_cursor(self, recipe: "Recipe", before: "Sequence[Op]") -> bool:
        """Whether a saved state means something else without it."""
        return True

    def state_token(self, later: "Sequence[Op]") -> str:
        """Its text in a saved state: all that the cursor's meaning depends on. It must not change."""
        return type(self).__name__.lower()

    def rank_token(self, before: "Recipe", later: "Sequence[Op]") -> str | None:
        """The rank and world size, if the cursor fits no others and `state_token` does not name them."""
        return None

    def cache_key(self) -> Any:
        """All that decides its output, for the name of a disk cache after it. None leaves it out."""
        return self

    def describe(self) -> str:
        """As it would be written. This default shows the fields in turn."""
        return call_text(
            self.name, *(value_text(value) for value in vars(self).values() if value is not None)
        )

    def written_with(self) -> Hashable:
        """Neighbours with an equal value are shown as one call, for which `describe` gets the later ones."""
        return object()

    def resuming(self, recipe: "Recipe", before: "Sequence[Op]") -> str | None:
        """How a run resumes, in words, if this operation decides that."""
        return None


class ItemOp(Op):
    """It gives one item for each that it gets, in their order.

    `build` appends a Step to `planner.steps`.
    """

    folds = per_item = True
    changes_count = drops_samples = merges_samples = False

    def most_used(self, outputs: float) -> float:
        return outputs

    def shapes_cursor(self, recipe: "Recipe", before: Sequence[Op]) -> bool:
        return False


class OrderOp(Op):
    """It chooses items by their positions. Over an indexed source it folds, and is never built."""

    folds = keeps_items = True
    changes_count = drops_samples = merges_samples = False
    reorders: ClassVar[bool] = False
    """Its positions do not rise with the source's."""

    @abstractmethod
    def fold(self, order: Order, seeds: Seeds, blocks: Blocks | None) -> Order:
        """The order after it. `blocks` are the source's, if it is compressed."""

    def image_fields(self, later: ImageFields) -> ImageFields:
        return later


class Start(Op):
    """The first operation of a recipe. It reads a source, or combines other recipes."""

    drops_samples = False

    source: Any = None
    """What the user gave, unless it has `inputs`."""
    on: str | None = None

    @property
    def indexed(self) -> bool:
        """Any of its items can be asked for by position."""
        return False

    @property
    def inputs(self) -> "tuple[Recipe, ...]":
        return ()

    @property
    def one_shot(self) -> bool:
        """It can be read only once."""
        return any(recipe.one_shot for recipe in self.inputs)

    def length(self, before: int | None, seed: int | None = None) -> int | None:
        raise TypeError("a pipeline over a stream has no length")

    def settings(self) -> dict[str, Any] | None:
        """What a saved state notes about it, so that a resume may change that."""
        return None

    def claimed_length(self, seed: int | None) -> int | None:
        """As `length`, but a stream's own `len` is believed."""
        return self.length(None, seed)

    def is_endless(self, inputs: Sequence[bool]) -> bool:
        """Whether it is known to have no end, given that for each of its inputs."""
        return bool(inputs) and all(inputs)

    @abstractmethod
    def data_token(self) -> str:
        """The data's text in a saved state. It must not change."""

    @abstractmethod
    def describe_start(self, seed: int) -> str:
        """The call that makes a pipeline of it."""


@dataclass(frozen=True)
class Recipe:
    start: Start
    seed: int
    operations: tuple[Op, ...] = ()

    def then(self, *operations: Op) -> "Recipe":
        return replace(self, operations=self.operations + operations)

    def has(self, *kinds: type[Op]) -> bool:
        return any(isinstance(operation, kinds) for operation in self.operations)

    @property
    def source(self) -> Any:
        return self.start.source

    @property
    def inputs(self) -> "tuple[Recipe, ...]":
        return self.start.inputs

    @property
    def indexed(self) -> bool:
        return self.start.indexed

    @property
    def one_shot(self) -> bool:
        return self.start.one_shot

    @property
    def folds(self) -> bool:
        """Whether each position still stands for a known sample, so that an operation can join the order."""
        return self.indexed and all(operation.folds for operation in self.operations)

    def parts(self, later: tuple[Op, ...] = ()) -> "Iterator[tuple[Recipe, tuple[Op, ...]]]":
        """Itself and each recipe within it, with all the operations that follow that recipe's start."""
        yield self, self.operations + later
        for recipe in self.inputs:
            yield from recipe.parts(self.operations + later)

    def leaves(self) -> "Iterator[tuple[Recipe, tuple[Op, ...]]]":
        """The parts that read a source."""
        return (part for part in self.parts() if not part[0].inputs)

    def walk(self, outer: tuple[Op, ...] = ()) -> "Iterator[tuple[Op, Recipe, tuple[Op, ...]]]":
        """Each operation here or in an input, with the recipe before it and all that follows it."""
        for recipe in self.inputs:
            yield from recipe.walk((self.start, *self.operations, *outer))
        for at, operation in enumerate(self.operations):
            yield operation, replace(self, operations=self.operations[:at]), self.operations[at + 1 :] + outer

    def arranged(self, *, on_device: bool = True) -> list[Op]:
        """The operations with their salts, in the order to run them."""
        seen: Counter[str] = Counter()
        result: list[Op] = []
        for operation in self.operations:
            if on_device or not operation.needs_device:
                at = len(result)
                while at and result[at - 1].yields_to(operation):
                    at -= 1
                result = [*operation.salted(seen).placed_among(result[:at]), *result[at:]]
        return result

    def length(self, *, claimed: bool = False) -> int:
        """How many items it yields, or a TypeError. With `claimed`, a stream's own `len` is believed."""
        if (length := self.count(claimed=claimed)) is None:
            raise TypeError("a pipeline that repeats for ever has no length")
        return length

    def has_length(self) -> bool:
        """Without asking the source for its own, or calling a function of the user's."""
        with suppress(TypeError):
            return self.count(exact=False, claimed=True) is not None
        return False

    def count(self, *, exact: bool = True, claimed: bool = False) -> int | None:
        """As `length`, but None for no end. Unless `exact`, any number stands for a finite length."""
        seed = self.seed if exact else None
        length = self.start.claimed_length(seed) if claimed else self.start.length(None, seed)
        for operation in self.operations:
            length = operation.length(length, seed)
        return length

    def cache_key(self) -> list[Any]:
        """All that decides what it yields, and nothing about where it runs."""
        keys = (operation.cache_key() for operation in self.operations)
        return [Seed(self.seed), *self.start.cache_key(), *(key for key in keys if key is not None)]

    def resuming(self) -> str:
        """How a run resumes, in words. The last operation that cannot seek decides."""
        chain = [self.start, *self.arranged()]
        return next(
            filter(None, (chain[at].resuming(self, chain[1:at]) for at in reversed(range(len(chain)))))
        )

    def __str__(self) -> str:
        """As it would be written. It reads nothing."""
        parts = [self.start.describe_start(self.seed)]
        for _, (first, *more) in groupby(self.operations, lambda operation: operation.written_with()):
            if text := first.describe(*more):
                parts.append(f".{text}")
        return ("" if sum(map(len, parts)) <= _LINE else "\n    ").join(parts)
