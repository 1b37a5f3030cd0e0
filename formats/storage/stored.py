"""Banded records, and columns of arrays that are still in such records.

A record is a checksum for each band of its payload, and then the payload. A reader takes any span of the
payload, and checks only the bands that hold the span. Both parts are multiples of 8 bytes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from headrace.formats.columns import Ints, Ragged
from headrace.formats.storage.extents import Allocate, new_bytes

BAND = 4096


def sums_size(lengths: Any) -> Any:
    """The bytes of the checksums of payloads of these lengths."""
    return (lengths + 2 * BAND - 1) // (2 * BAND) * 8


def part_bounds(sizes: Sequence[Ints]) -> Ints:
    """Where each part starts in payloads whose parts have these sizes. The last row has their lengths."""
    bounds = np.zeros((len(sizes) + 1, len(sizes[0])), np.int64)
    for at, part in enumerate(sizes):
        bounds[at + 1] = bounds[at] + (part + 7 & -8)
    return bounds


def starts_of(sizes: Ints) -> Ints:
    """Where pieces of these sizes start, if they lie back to back."""
    starts: Ints = sizes.cumsum() - sizes
    return starts


class Payloads(Protocol):
    """The payloads of some records."""

    def __getitem__(self, rows: slice) -> "Payloads": ...

    def spans(self, starts: Ints, ends: Ints) -> Iterator[tuple[slice, Ints]]:
        """Make a span of each payload readable, some rows at a time.

        Yields those rows and the address of each span, which is valid until the next are asked for.
        """

    def in_memory(self) -> "InMemory":
        """The same payloads, read whole."""


@dataclass(frozen=True, eq=False)
class InMemory:
    addresses: Ints
    owner: object
    """It keeps the memory at those addresses alive."""

    def __getitem__(self, rows: slice) -> "InMemory":
        return InMemory(self.addresses[rows], self.owner)

    def spans(self, starts: Ints, ends: Ints) -> Iterator[tuple[slice, Ints]]:
        yield slice(None), self.addresses + starts

    def in_memory(self) -> "InMemory":
        return self


@dataclass(frozen=True, eq=False)
class StoredArrays:
    """A column of arrays of one dtype and number of axes, which are yet to be read from their payloads."""

    payloads: Payloads
    starts: Ints
    shapes: Ints
    """A row for each axis."""
    dtype: np.dtype[Any]

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: slice) -> "StoredArrays":
        return StoredArrays(self.payloads[rows], self.starts[rows], self.shapes[:, rows], self.dtype)

    def __iter__(self) -> Iterator[NDArray[Any]]:
        return iter(self.read())

    @property
    def is_even(self) -> bool:
        return bool((self.shapes == self.shapes[:, :1]).all())

    def read(self, allocate: Allocate = np.empty) -> NDArray[Any] | list[NDArray[Any]]:
        """One array from `allocate` if the shapes are equal, and otherwise a list."""
        if not self.is_even:
            return list(map(np.ndarray.reshape, self.flattened(), self.shapes.T.tolist()))
        column: NDArray[Any] = allocate((len(self), *self.shapes[:, 0].tolist()), self.dtype)
        self._copy_to(column, np.full(len(self), column.nbytes // len(self)))
        return column

    def flattened(self) -> Ragged:
        counts = self.shapes.prod(0)
        bounds = np.concatenate([[0], counts.cumsum()])
        values = new_bytes(bounds[-1] * self.dtype.itemsize).view(self.dtype)
        self._copy_to(values, counts * self.dtype.itemsize)
        return Ragged(values, bounds)

    def _copy_to(self, values: NDArray[Any], sizes: Ints) -> None:
        from headrace.formats.native import copy_pieces  # It loads Numba.

        targets = values.ctypes.data + starts_of(sizes)
        for rows, sources in self.payloads.spans(self.starts, self.starts + sizes):
            copy_pieces(targets[rows], sources, sizes[rows])
