"""A row's lineage, which with its id tells the row from all others, whatever the seed.

Each operation that gives rows new keys also pushes numbers onto their lineages, such as an item's place among
those that `flat_map` made of its sample. `KeyRules` work out from them the keys that the rows have under any
seeds, which lets runs with different seeds share a disk cache.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from headrace.batch import ID, KEY, LINEAGE, Rows
from headrace.formats.columns import Ints
from headrace.runtime.chunk import rekey, rekeyed
from headrace.transforms.random import Keys, derive

UNKNOWN = -1
"""The lineage of a row whose numbers take over 63 bits. Its key holds for one seed only."""

_WIDTH_BITS = 5  # Each number is followed by how many bits it has.

Rule = Callable[[Ints, Ints, Sequence[int]], Ints]
"""Gives the keys of the rows that have these ids and lineages, under these seeds."""


def push(rows: Rows, numbers: Ints | int) -> None:
    """A lineage that has only zeros is 0."""
    widths = numbers.bit_length() if isinstance(numbers, int) else np.frexp(numbers)[1].astype(np.int64)
    lineages, shifts = rows[:, LINEAGE], widths + _WIDTH_BITS
    too_long = np.flatnonzero(lineages >> 63 - shifts | numbers >> 31)
    lineages <<= shifts
    lineages |= numbers << _WIDTH_BITS | widths
    lineages[too_long] = UNKNOWN


def pop(lineages: Ints) -> tuple[Ints, Ints]:
    """The numbers that were pushed last, and the lineages as they were before."""
    widths, rest = lineages & (1 << _WIDTH_BITS) - 1, lineages >> _WIDTH_BITS
    return rest & (1 << widths) - 1, rest >> widths


def branch(rows: Rows, numbers: Ints) -> None:
    """Make these the rows of their samples' parts of those numbers."""
    rekey(rows, numbers)
    push(rows, numbers)


def renumber(rows: Rows, ids: Ints) -> None:
    push(rows, rows[:, ID])
    rows[:, ID] = ids


@dataclass(frozen=True)
class KeyRules:
    """How the rows at some point of a plan have come by their keys."""

    seeds: tuple[int, ...] = ()
    """This run's. The same recipe with other seeds has equally many."""
    rows: Rule = lambda ids, lineages, seeds: ids
    members: tuple[Rule, ...] = ()
    """The rules that held wherever batches were made, one of which gives the keys of a batch's rows."""

    def started(self, seed: Keys) -> Self:
        """After a source or a stage, whose rows are numbered anew."""
        at = len(self.seeds)

        def rule(ids: Ints, lineages: Ints, seeds: Sequence[int]) -> Ints:
            return derive(np.uint64(seeds[at]), ids).view(np.int64)

        return replace(self, seeds=(*self.seeds, seed.item()), rows=rule)

    def branched(self) -> Self:
        """After `branch`."""

        def rule(ids: Ints, lineages: Ints, seeds: Sequence[int]) -> Ints:
            numbers, lineages = pop(lineages)
            return rekeyed(self.rows(ids, lineages, seeds), numbers)

        return replace(self, rows=rule)

    def renumbered(self) -> Self:
        """After `renumber`."""
        return replace(self, rows=lambda _, lineages, seeds: self.rows(*pop(lineages), seeds))

    def batched(self) -> Self:
        return replace(self, members=(*self.members, self.rows))

    def shifted(self, count: int) -> Self:
        """For a combination, which has `count` other seeds before these."""

        def shift(rule: Rule) -> Rule:
            return lambda ids, lineages, seeds: rule(ids, lineages, seeds[count:])

        return replace(self, rows=shift(self.rows), members=tuple(map(shift, self.members)))

    def translate(self, rows: Rows, old_seeds: Sequence[int], *, are_members: bool) -> bool:
        """Give this run's keys to rows that have those of `old_seeds`. False if no rule gives some row's."""
        if are_members and not self.members:  # The batches are another pipeline's, which has its own seed.
            return True
        left = np.arange(len(rows))
        for rule in self.members if are_members else [self.rows]:
            found = rule(rows[left, ID], rows[left, LINEAGE], old_seeds) == rows[left, KEY]
            own, left = left[found], left[~found]
            if old_seeds != self.seeds:
                rows[own, KEY] = rule(rows[own, ID], rows[own, LINEAGE], self.seeds)
            if not len(left):
                return True
        return False
