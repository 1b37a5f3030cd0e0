"""Counter-based randomness: a draw is a hash of its key, so it depends on no earlier draw.

Saved run states rely on these exact values. Changing one changes every seed's batches.
"""

import functools
import zlib
from collections.abc import Callable
from contextvars import ContextVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

Keys = NDArray[np.uint64]

on_draw: ContextVar[Callable[[], None]] = ContextVar("on_draw", default=lambda: None)
"""Called whenever a transform draws. A disk cache learns from it that its samples depend on the seed."""

# NumPy takes a 0-D array in half the time of a scalar, and call overhead dominates for small chunks.
_1, _11, _27, _30, _31, _STEP, _FIRST, _SECOND = (
    np.array(value, np.uint64)
    for value in (1, 11, 27, 30, 31, 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)


def derive(keys: ArrayLike, salt: ArrayLike) -> Keys:
    """A new key for each pair of key and salt: output number `salt` of the SplitMix64 seeded with the key."""
    return _mix(np.asarray(keys).astype(np.uint64, copy=False) + _steps(salt))


def _steps(salt: ArrayLike) -> Keys:
    steps: Keys = (np.array(salt, ndmin=1, copy=None).astype(np.uint64) + _1) * _STEP
    return steps


def _mix(bits: Keys) -> Keys:
    bits ^= bits >> _30
    bits *= _FIRST
    bits ^= bits >> _27
    bits *= _SECOND
    bits ^= bits >> _31
    return bits


def salt_of(name: str, occurrence: int = 0) -> int:
    """The salt of a recipe's nth operation of one kind, which other kinds of operation do not affect."""
    return zlib.crc32(name.encode()) << 16 | occurrence


class Draws:
    """One operation's random numbers, for each row of a chunk."""

    def __init__(self, keys: Keys, salt: int) -> None:
        self._keys = keys.astype(np.uint64, copy=False)
        self._salt = salt
        self._taken = 0

    def __len__(self) -> int:
        return len(self._keys)

    def of_member(self, branch: int, place: int, rows: NDArray[np.int64] | slice = slice(None)) -> "Draws":
        """The draws of a transform that this operation holds, for some rows."""
        keys = derive(derive(self._keys[rows], self._salt), salt_of("branch", branch))
        return Draws(keys, salt_of("member", place))

    def uniform(self, count: int) -> NDArray[np.float64]:
        """Numbers in [0, 1), of shape `(count, rows)`. Each call gives new ones."""
        on_draw.get()()
        own, each = _draw_steps(self._salt, self._taken, count)
        self._taken += count
        bits = _mix(_mix(self._keys + own) + each) >> _11
        return bits.view(np.int64).astype(np.float64) * 2.0**-53


@functools.lru_cache(1024)
def _draw_steps(salt: int, start: int, count: int) -> tuple[Keys, Keys]:
    return _steps(salt), _steps(np.arange(start, start + count)[:, None])
