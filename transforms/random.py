"""Counter-based randomness: a draw is a hash of its key, so it depends on no earlier draw.

Saved run states rely on these exact values. Changing one changes every seed's batches.
"""

import zlib

import numpy as np
from numpy.typing import ArrayLike, NDArray

Keys = NDArray[np.uint64]


def derive(keys: ArrayLike, salt: ArrayLike) -> Keys:
    """A new key for each pair of key and salt: output number `salt` of the SplitMix64 seeded with the key."""
    steps = np.array(salt, ndmin=1, copy=None).astype(np.uint64)
    steps += np.uint64(1)
    steps *= np.uint64(0x9E3779B97F4A7C15)
    bits = np.asarray(keys).astype(np.uint64, copy=False) + steps
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    bits ^= bits >> np.uint64(31)
    return bits


def salt_of(name: str, occurrence: int = 0) -> int:
    """The salt of a recipe's nth operation of one kind. Operations of other kinds do not change it."""
    return zlib.crc32(name.encode()) << 16 | occurrence


class Draws:
    """One operation's random numbers, for each row of a chunk."""

    def __init__(self, keys: Keys, salt: int) -> None:
        self._keys = keys
        self._salt = salt

    def uniform(self, count: int) -> NDArray[np.float64]:
        """An array of `count` by rows, in [0, 1). A second call gives the same numbers."""
        bits = derive(derive(self._keys, self._salt), np.arange(count)[:, None])
        return (bits >> np.uint64(11)) * 2.0**-53
