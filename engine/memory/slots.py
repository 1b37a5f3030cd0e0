"""A map from well-mixed 64-bit keys to rows, asked a chunk at a time. A dict would need the GIL for each."""

import numpy as np

from headrace.formats.columns import Ints

ABSENT = -1
_CELLS_TO_A_KEY = 4  # At least. Each further probe is a round of NumPy calls.


class Slots:
    """A key's row is the count of those added before it. One thread may add while others find."""

    def __init__(self) -> None:
        self.count = 0
        self._table: tuple[Ints, Ints] = np.zeros(1, np.int64), np.full(_CELLS_TO_A_KEY, ABSENT)
        """The keys by row, and the rows by the low bits of their keys, or else in the next free cell."""

    def find(self, keys: Ints) -> Ints:
        """Each key's row, or ABSENT."""
        known, cells = self._table
        rows, asking, probe = np.empty(len(keys), np.int64), np.arange(len(keys)), 0
        while len(asking):
            rows[asking] = found = cells.take(keys + probe & len(cells) - 1)
            (others,) = ((known.take(found) != keys) & (found != ABSENT)).nonzero()
            asking, keys, probe = asking[others], keys[others], probe + 1
        return rows

    def add(self, keys: Ints) -> None:
        """A key that is added again may keep either row."""
        (known, cells), start, end = self._table, self.count, self.count + len(keys)
        first = start
        if end > len(known):
            known, first = np.resize(known, 1 << end.bit_length()), 0
            cells = np.full(_CELLS_TO_A_KEY * len(known), ABSENT)
        known[start:end] = keys
        rows, probe = np.arange(first, end), 0
        while len(rows):
            places = known[rows] + probe & len(cells) - 1
            free = cells[places] == ABSENT
            # A cell is written once, or a key could be found and then be lost for a moment.
            taken, takers = np.unique(places[free], return_index=True)
            cells[taken] = rows[free][takers]
            rows, probe = rows[known[cells[places]] != known[rows]], probe + 1
        self._table, self.count = (known, cells), end
