"""Banded records, and columns of arrays that are still in such records.

A record is a checksum for each band of its payload, and then the payload. A reader takes any span of the
payload, and checks only the bands that hold the span. A payload holds some arrays: the lengths of all their
axes, as 64-bit integers, and then the elements of each. Every part is padded to a multiple of 8 bytes.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from headrace.formats.columns import Ints, Ragged
from headrace.formats.storage.extents import Allocate, new_bytes

BAND = 4096


def sums_size(lengths: Any) -> Any:
    """The bytes of the checksums of payloads of these lengths."""
    return (lengths + (2 * BAND - 1)) // (2 * BAND) * 8


class Payloads(Protocol):
    """The payloads of some records."""

    def __getitem__(self, rows: slice | Ints) -> "Payloads": ...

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

    def __getitem__(self, rows: slice | Ints) -> "InMemory":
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
    ends: Ints
    shapes: Ints
    """A row for each axis."""
    dtype: np.dtype[Any]
    is_even: bool
    """The shapes are known to be equal."""

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: slice | Ints) -> "StoredArrays":
        spans = self.starts[rows], self.ends[rows]
        return StoredArrays(self.payloads[rows], *spans, self.shapes[:, rows], self.dtype, self.is_even)

    def __iter__(self) -> Iterator[NDArray[Any]]:
        return iter(self.read())

    def read(self, allocate: Allocate = np.empty) -> NDArray[Any] | list[NDArray[Any]]:
        """One array from `allocate` if the shapes are equal, and otherwise a list."""
        if not self.is_even:
            return list(map(np.ndarray.reshape, self.flattened(), self.shapes.T.tolist()))
        return self._copy_to(allocate((len(self), *self.shapes[:, 0].tolist()), self.dtype))

    def flattened(self) -> Ragged:
        bounds = np.concatenate([[0], (self.ends - self.starts).cumsum()])
        return Ragged(self._copy_to(new_bytes(bounds[-1]).view(self.dtype)), bounds // self.dtype.itemsize)

    def _copy_to(self, values: NDArray[Any]) -> NDArray[Any]:
        from headrace.formats.native import gather  # It loads Numba.

        target = values.ctypes.data
        for rows, sources in self.payloads.spans(self.starts, self.ends):
            target = gather(target, sources, self.starts[rows], self.ends[rows], values.nbytes)
        return values
