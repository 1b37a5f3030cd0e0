"""A keyed permutation that is evaluated at any position, in constant memory. Saved states depend on it."""

import math

import numpy as np
from numpy.typing import NDArray

from headrace.transforms.random import Keys, derive

_SORTED_UP_TO = 256  # A Feistel network on so few values is measurably uneven.
_ROUNDS = 6


def permute(
    seed: Keys, epochs: NDArray[np.int64], positions: NDArray[np.int64], length: int
) -> NDArray[np.int64]:
    """Where each position goes in its epoch's permutation of `range(length)`."""
    if length <= _SORTED_UP_TO:
        distinct, which = np.unique(epochs, return_inverse=True)
        return derive(derive(seed, distinct)[:, None], np.arange(length)).argsort(axis=1)[which, positions]
    keys = derive(seed, epochs)
    result = _feistel(keys, positions, length)
    # The network's domain is a little larger than ours. Going round again always leads back inside.
    while len(outside := np.flatnonzero(result >= length)):
        result[outside] = _feistel(keys[outside], result[outside], length)
    return result


def _feistel(keys: Keys, values: NDArray[np.int64], length: int) -> NDArray[np.int64]:
    """A permutation of a square grid: each round adds a hash of one coordinate to the other."""
    side = math.isqrt(length - 1) + 1
    left, right = np.divmod(values, side)
    for round_number in range(_ROUNDS):
        bits = derive(keys, right * _ROUNDS + round_number) >> np.uint64(32)
        left += (bits * np.uint64(side) >> np.uint64(32)).view(np.int64)
        left -= side * (left >= side)
        left, right = right, left
    return np.asarray(left * side + right)
