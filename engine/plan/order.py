"""The order: a pure function from epochs and positions to rows. Each class wraps the order before it."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from headrace.batch import MASK, Rows
from headrace.channels.chunk import new_rows, rekey
from headrace.formats.columns import Ints
from headrace.plan.permutation import permute
from headrace.stages.repeat import inner_epoch
from headrace.transforms.random import Keys, derive
from headrace.workers.seeding import Seeder


@dataclass(frozen=True)
class Order:
    """The source's own order."""

    length: int | None
    seed: Keys

    @property
    def calls_user(self) -> bool:
        return False

    @property
    def slow(self) -> bool:
        """Its rows may take too long for the loop."""
        return False

    @property
    def steps(self) -> list[str]:
        """What was folded into it, in words."""
        return []

    def rows(self, epochs: Ints, positions: Ints) -> Rows:
        return new_rows(self.seed, epochs, positions)

    def cursors(self, epochs: Ints, positions: Ints) -> list[Ints]:
        """The columns of the cursor that follows each position."""
        return [positions + 1]

    def resume(self, epoch: int, cursor: tuple[int, ...]) -> tuple["Order", int]:
        """The order to go on with after a cursor, and the position in it."""
        return self, cursor[0]

    @property
    def cursor_width(self) -> int:
        return 1


@dataclass(frozen=True)
class Derived(Order):
    inner: Order

    @property
    def calls_user(self) -> bool:
        return self.inner.calls_user

    @property
    def slow(self) -> bool:
        return self.calls_user or self.inner.slow

    @property
    def steps(self) -> list[str]:
        return [*self.inner.steps, re.sub("(?<=.)([A-Z])", r" \1", type(self).__name__).lower()]


@dataclass(frozen=True)
class Shuffled(Derived):
    def rows(self, epochs: Ints, positions: Ints) -> Rows:
        return self.inner.rows(epochs, permute(self.seed, epochs, positions, self.length or 0))


@dataclass(frozen=True)
class Sliced(Derived):
    start: int

    def rows(self, epochs: Ints, positions: Ints) -> Rows:
        return self.inner.rows(epochs, positions + self.start)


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


def sampled(inner: Order, indices: Ints | Callable[[int, np.random.Generator], Any], seed: Keys) -> Sampled:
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
    """The model may be using the global generators, so they are seeded only if it is seen to draw."""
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


@dataclass(frozen=True)
class Sharded(Derived):
    """Its cursor is a position in the global order, so any rank's will do, at any world size."""

    rank: int
    world_size: int
    last: str
    shifted_epoch: int = -1
    shift: int = 0
    """In the epoch where it resumed, rounds may start at other positions than multiples of the world size."""

    def _rounds(self, epochs: Ints, positions: Ints) -> Ints:
        return np.asarray(positions * self.world_size + self.shift * (epochs == self.shifted_epoch))

    def rows(self, epochs: Ints, positions: Ints) -> Rows:
        ours, total = self._rounds(epochs, positions) + self.rank, self.inner.length
        if total is None:
            return self.inner.rows(epochs, ours)
        rows = self.inner.rows(epochs, ours % total)
        rows[ours >= total, MASK] = 0
        return rows

    def cursors(self, epochs: Ints, positions: Ints) -> list[Ints]:
        rounds = self._rounds(epochs, positions + 1)
        return [rounds if self.inner.length is None else np.minimum(rounds, self.inner.length)]

    def resume(self, epoch: int, cursor: tuple[int, ...]) -> tuple[Order, int]:
        position = cursor[0] // self.world_size
        if self.length is not None and self.inner.length is not None:
            left = max(self.inner.length - cursor[0], 0)
            position = self.length - share(left, self.rank, self.world_size, self.last)
        return replace(self, shifted_epoch=epoch, shift=cursor[0] - position * self.world_size), position


def share(total: int, rank: int, world_size: int, last: str) -> int:
    """How many of `total` items a rank gets."""
    spare = {"drop": 0, "pad": world_size - 1, "keep": world_size - 1 - rank}[last]
    return (total + spare) // world_size


@dataclass(frozen=True)
class Repeated(Derived):
    count: int | None

    def _split(self, epochs: Ints, positions: Ints) -> tuple[Ints, Ints, Ints]:
        """The number of the pass, its epoch, and the position in it."""
        if self.inner.length is None:
            return np.zeros_like(positions), epochs * inner_epoch(1, self.count), positions
        passes, positions = np.divmod(positions, self.inner.length)
        return passes, epochs * inner_epoch(1, self.count) + passes, positions

    def rows(self, epochs: Ints, positions: Ints) -> Rows:
        return self.inner.rows(*self._split(epochs, positions)[1:])

    def cursors(self, epochs: Ints, positions: Ints) -> list[Ints]:
        passes, epochs, positions = self._split(epochs, positions)
        return [*self.inner.cursors(epochs, positions), passes]

    def resume(self, epoch: int, cursor: tuple[int, ...]) -> tuple[Order, int]:
        inner, position = self.inner.resume(inner_epoch(epoch, self.count) + cursor[-1], cursor[:-1])
        return replace(self, inner=inner), cursor[-1] * (self.inner.length or 0) + position

    @property
    def cursor_width(self) -> int:
        return self.inner.cursor_width + 1
