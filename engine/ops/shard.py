"""`shard`: one rank's share of the items."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import dropwhile, takewhile
from typing import Any

import numpy as np

from headrace.batch import MASK, Rows
from headrace.formats.columns import Ints
from headrace.formats.source import Source
from headrace.formats.storage.blocks import Blocks
from headrace.ops.permutations import InLanes
from headrace.ops.slice import Skip
from headrace.plan.planner import Planner
from headrace.plan.recipe import Op, OrderOp, Recipe, Seeds, Start
from headrace.plan.text import call_text
from headrace.runtime.chunk import Chunk, concatenate
from headrace.runtime.graph import Chunks, Context, Stage
from headrace.runtime.order import Derived, Order
from headrace.workers.launchers import world


@dataclass(frozen=True)
class Shard(OrderOp):
    rank: int | None
    world_size: int | None
    last: str

    name = "shard"

    def resolved(self) -> tuple[int, int]:
        """The rank and the world size, looked up late so that torch.distributed can start first."""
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

    @property
    def evens_ranks(self) -> bool:
        return self.last != "keep" and self.resolved()[1] > 1

    @property
    def adds_padding(self) -> bool:
        return self.last == "pad" and self.evens_ranks

    def divides(self, before: Recipe) -> bool:
        """Whether every rank is known to get equally many real items. No file is scanned to find out."""
        if (size := self.resolved()[1]) == 1:
            return True
        scans = any(
            isinstance(leaf.source, Source) and leaf.source.lazy_length for leaf, _ in before.leaves()
        )
        with suppress(TypeError):
            return not scans and (before.count() or 0) % size == 0
        return False

    def length(self, before: int | None, seed: int | None = None) -> int | None:
        return before if before is None or seed is None else _share(before, *self.resolved(), self.last)

    def items_held(self, outputs: int) -> int:
        return outputs + self.resolved()[1] - 1

    def fold(self, order: Order, seeds: Seeds, blocks: Blocks | None) -> Order:
        length = None if order.length is None else _share(order.length, *self.resolved(), self.last)
        return Sharded(length, order.seed, order, *self.resolved(), self.last)

    def build(self, planner: Planner) -> None:
        planner.flush_through_filters()
        planner.add(ShardStage(*self.resolved(), self.last))

    def state_token(self, later: Sequence[Op]) -> str:
        """The state names the world size, and the rank, only if a later cursor depends on them."""
        rank, size = self.resolved()
        if not any(op.counts_items for op in later):
            return f"shard({self.last})"
        return f"shard({self.last},{rank if any(op.changes_count for op in later) else ''}/{size})"

    def rank_token(self, before: Recipe, later: Sequence[Op]) -> str | None:
        if any(op.changes_count for op in takewhile(lambda op: not isinstance(op, Start), later)):
            return None
        own = any(op.varies_count for op in later)
        if self.last == "keep" and not own:
            # The ranks with fewer items get further ahead with each epoch.
            drifts = any(op.numbers_epochs for op in later)
            # A count of items ends lower on a shorter rank, whose last batch may still be the others' last.
            counted = dropwhile(lambda op: not (op.counts_items and op.shapes_cursor(before, ())), later)
            lags = self.resolved()[0] > 0 and any(op.group_size > 1 for op in counted)
            own = (drifts or lags) and not self.divides(before)
        return "{} of {}".format(*self.resolved()) if own else None

    def cache_key(self) -> Any:
        return self.last, *self.resolved()

    def describe(self) -> str:
        last = None if self.last == "pad" else self.last
        return call_text("shard", rank=self.rank, world_size=self.world_size, last=last)


@dataclass(frozen=True)
class _Lanes(OrderOp):
    """No method records it. `with_lanes` adds it."""

    name = "lanes"
    reorders = True

    def fold(self, order: Order, seeds: Seeds, blocks: Blocks | None) -> Order:
        assert blocks is not None
        return InLanes(order.length, order.seed, order, int(blocks.lanes))

    def build(self, planner: Planner) -> None:
        raise AssertionError("it stands only among operations that fold")


def with_lanes(folded: list[OrderOp], has_lanes: Callable[[], bool], planner: Planner) -> list[OrderOp]:
    """Where a shard deals out blocks in their stored order, put them in lanes first, as a shuffle would.

    The lanes are used at every world size, so that a state fits them all. They are not used after a `take`,
    whose count may change at a resume, or in an input of a zip, whose items must stay beside the others'.
    """
    rest = list(dropwhile(lambda op: isinstance(op, Skip), folded))
    deals = isinstance(next(dropwhile(lambda op: op.name == "repeat", rest), None), Shard)
    if not deals or any(op.pairs_items for op in planner.outer) or not has_lanes():
        return folded
    return [*folded[: len(folded) - len(rest)], _Lanes(), *rest]


def world_sizes(operations: Iterable[Op]) -> list[int]:
    """That of each shard among them."""
    return [op.resolved()[1] for op in operations if isinstance(op, Shard)]


@dataclass(frozen=True)
class Sharded(Derived):
    """Its cursor is a position in the global order, so any rank's will do, at any world size."""

    rank: int
    world_size: int
    last: str
    shifted_epoch: int = -1
    shift: int = 0
    """In the epoch where it resumed, rounds may start at other positions than multiples of the world size."""

    @property
    def lanes(self) -> int:
        return self.inner.lanes // math.gcd(self.inner.lanes, self.world_size)

    def _rounds(self, epochs: Ints, positions: Ints) -> Ints:
        return np.asarray(positions * self.world_size + self.shift * (epochs == self.shifted_epoch))

    def rows(self, epochs: Ints, positions: Ints) -> Rows:
        ours, total = self._rounds(epochs, positions) + self.rank, self.inner.length
        if total is None:
            return self.inner.rows(epochs, ours)
        # In lanes, padding repeats the rank's last item, since the epoch's first are in other ranks' blocks.
        back = self.world_size if self.inner.lanes > 1 else 0
        rows = self.inner.rows(epochs, (ours - back * (ours >= total)) % total)
        rows[ours >= total, MASK] = 0
        return rows

    def cursors(self, epochs: Ints, positions: Ints) -> list[Ints]:
        rounds = self._rounds(epochs, positions + 1)
        return [rounds if self.inner.length is None else np.minimum(rounds, self.inner.length)]

    @property
    def end_cursor(self) -> list[int] | None:
        return [self.inner.length] if self.last == "keep" and self.inner.length else None

    def resume(self, epoch: int, cursor: tuple[int, ...]) -> tuple[Order, int]:
        position = cursor[0] // self.world_size
        if self.length is not None and self.inner.length is not None:
            left = max(self.inner.length - cursor[0], 0)
            position = self.length - _share(left, self.rank, self.world_size, self.last)
        return replace(self, shifted_epoch=epoch, shift=cursor[0] - position * self.world_size), position


def _share(total: int, rank: int, world_size: int, last: str) -> int:
    """How many of `total` items a rank gets."""
    spare = {"drop": 0, "pad": world_size - 1, "keep": world_size - 1 - rank}[last]
    return (total + spare) // world_size


class ShardStage(Stage):
    """Takes one item from each round of `world_size`. Its cursor is the round's, so all ranks agree on it."""

    summary = "shard: makes every rank's items, and drops the others'"

    def __init__(self, rank: int, world_size: int, last: str) -> None:
        super().__init__()
        self._rank, self._world_size, self._last = rank, world_size, last

    @staticmethod
    def _leave_out(rounds: Rows, ours: Chunk, context: Context) -> None:
        """A one-shot stream's next run is sharded too, so it must get each undelivered round whole."""
        if context.shared.replays:
            context.shared.ledger.drop(rounds.reshape(-1, rounds.shape[-1]), ours.rows)
        else:
            ours.rows = context.shared.ledger.standing_for(ours.rows, rounds)

    async def run(self, inbox: Chunks, outbox: Chunks, context: Context) -> None:
        rank, size = self._rank, self._world_size
        rest: Chunk | None = None
        async for chunk in inbox:
            chunk = concatenate(rest, chunk) if rest else chunk
            whole = len(chunk) // size * size
            rest = chunk[whole:]
            if whole:
                ours = chunk.pick(range(rank, whole, size))
                ours.cursors = chunk.cursors[size - 1 : whole : size]
                self._leave_out(chunk.rows[:whole].reshape(len(ours), size, -1), ours, context)
                await outbox.send(ours)
        if rest and self._last == "keep" and rank >= len(rest):  # The other ranks deliver this round.
            context.shared.ledger.drop(rest.rows)
            outbox.end_cursor = rest.cursors[-1].tolist()
        elif rest and self._last != "drop":
            ours = rest.pick([rank % len(rest)])
            ours.cursors = rest.cursors[-1:]
            self._leave_out(rest.rows[None], ours, context)
            if rank >= len(rest):
                ours.members = ours.members and [rows.copy() for rows in ours.members]
                for rows in (ours.rows, *(ours.members or ())):
                    rows[..., MASK] = 0
            await outbox.send(ours)
