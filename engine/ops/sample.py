"""`sample`: the rows that a list of indices, or a function, chooses."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.batch import Rows
from headrace.formats.columns import Ints
from headrace.formats.storage.blocks import Blocks
from headrace.plan.planner import Planner
from headrace.plan.recipe import Op, OrderOp, Seeds
from headrace.runtime.chunk import rekey
from headrace.runtime.order import Derived, Order
from headrace.transforms.random import Keys, derive, salt_of
from headrace.workers.seeding import Seeder


@dataclass(frozen=True, eq=False)
class Sample(OrderOp):
    indices: Ints | Callable[[int, np.random.Generator], Any]

    name = "sample"
    reorders = numbers_epochs = True

    def length(self, before: int | None, seed: int | None = None) -> int | None:
        if seed is None:
            return 1
        keys = derive(seed, salt_of("Sample"))
        return _sampled(Order(before, keys), self.indices, keys).length

    def fold(self, order: Order, seeds: Seeds, blocks: Blocks | None) -> Order:
        return _sampled(order, self.indices, seeds("Sample"))

    def build(self, planner: Planner) -> None:
        raise AssertionError("Pipeline.sample accepts only a place where it folds")

    def state_token(self, later: Sequence[Op]) -> str:
        if callable(self.indices):
            return "sample"
        return f"sample({hashlib.sha256(self.indices.astype('<i8').data).hexdigest()[:16]})"


@dataclass(frozen=True)
class Sampled(Derived):
    choose: Callable[[int], tuple[Ints, Ints]]
    """An epoch's indices, and for each, how often it has come before."""
    varies: bool

    @property
    def calls_user(self) -> bool:
        return self.varies or self.inner.calls_user

    def rows(self, epochs: Ints, positions: Ints) -> Rows:
        indices, occurrences = np.empty_like(positions), np.empty_like(positions)
        variants = epochs if self.varies else np.zeros_like(epochs)
        for variant in np.unique(variants).tolist():
            chosen, where = self.choose(variant), variants == variant
            if len(chosen[0]) != self.length:
                raise ValueError(
                    f"sample() must give as many indices in every epoch, but epoch 0 has {self.length} "
                    f"and epoch {variant} has {len(chosen[0])}"
                )
            indices[where], occurrences[where] = chosen[0][positions[where]], chosen[1][positions[where]]
        rows = self.inner.rows(epochs, indices)
        again = rows[occurrences > 0]
        rekey(again, occurrences[occurrences > 0])
        rows[occurrences > 0] = again
        return rows


def _sampled(inner: Order, indices: Ints | Callable[[int, np.random.Generator], Any], seed: Keys) -> Sampled:
    pick = _picker(indices, seed) if callable(indices) else lambda _: indices

    @functools.lru_cache(maxsize=2)
    def choose(epoch: int) -> tuple[Ints, Ints]:
        chosen = pick(epoch)
        if len(chosen) and inner.length is not None and chosen.max() >= inner.length:
            raise ValueError(
                f"sample() was given the index {chosen.max()}, but there are {inner.length} samples"
            )
        ranked = chosen.argsort(kind="stable")
        occurrences = np.empty_like(chosen)
        occurrences[ranked] = np.arange(len(chosen)) - chosen[ranked].searchsorted(chosen[ranked])
        return chosen, occurrences

    return Sampled(len(choose(0)[0]), seed, inner, choose, varies=callable(indices))


def _picker(function: Callable[[int, np.random.Generator], Any], seed: Keys) -> Callable[[int], Ints]:
    """The model may use the global generators, so they are seeded only if `function` is seen to draw."""
    seeder = Seeder(function)

    def pick(epoch: int) -> Ints:
        return as_indices(function(epoch, np.random.default_rng(derive(seed, epoch))))

    def pick_seeded(epoch: int) -> Ints:
        with seeder.saved():
            seeder.seed(derive(seed, epoch).item())
            return pick(epoch)

    with seeder.saved() as before:
        first = pick(0)
        return pick_seeded if before.have_moved() else lambda epoch: pick(epoch) if epoch else first


def as_indices(values: Any) -> Ints:
    indices = np.asarray(values)
    if indices.ndim != 1 or (len(indices) and (indices.dtype.kind not in "iu" or indices.min() < 0)):
        raise ValueError(f"sample() needs a sequence of integers, none negative, not {indices!r}")
    return indices.astype(np.int64)
