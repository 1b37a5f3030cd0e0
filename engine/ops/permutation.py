"""A keyed permutation that is evaluated at any position, in constant memory. Saved states depend on it."""

import math
from collections.abc import Callable

import numpy as np

from headrace.formats.columns import Ints
from headrace.transforms.random import Keys, derive

Shifts = Callable[[int, Ints | slice, Ints], Ints]
"""What a round of the network adds, for these rows and their coordinates."""

_SORTED_UP_TO = 256  # A Feistel network on so few values is measurably uneven.
_ROUNDS = 6


def permute(seed: Keys, epochs: Ints, positions: Ints, length: int) -> Ints:
    """Where each position goes in its epoch's permutation of `range(length)`."""
    if length <= _SORTED_UP_TO:
        distinct, which = np.unique(epochs, return_inverse=True)
        return derive(derive(seed, distinct)[:, None], np.arange(length)).argsort(axis=1)[which, positions]
    side = math.isqrt(length - 1) + 1
    shifts = _shifter(seed, epochs, side)
    result = _feistel(shifts, slice(None), positions, side)
    # The network's domain is a little larger than ours. Going round again always leads back inside.
    while len(outside := np.flatnonzero(result >= length)):
        result[outside] = _feistel(shifts, outside, result[outside], side)
    return result


def _shifter(seed: Keys, epochs: Ints, side: int) -> Shifts:
    if side < len(epochs) and (epochs == epochs[0]).all():  # Then a table of them all is less work.
        table = _hashed(derive(seed, epochs[0]), np.arange(_ROUNDS)[:, None], np.arange(side), side)
        return lambda round_number, _, coordinates: table[round_number].take(coordinates)
    keys = derive(seed, epochs)
    return lambda round_number, rows, coordinates: _hashed(keys[rows], round_number, coordinates, side)


def _hashed(keys: Keys, round_numbers: Ints | int, coordinates: Ints, side: int) -> Ints:
    bits = derive(keys, coordinates * _ROUNDS + round_numbers) >> np.uint64(32)
    return (bits * np.uint64(side) >> np.uint64(32)).view(np.int64)


def _feistel(shifts: Shifts, rows: Ints | slice, values: Ints, side: int) -> Ints:
    """A permutation of a square grid: each round adds a hash of one coordinate to the other."""
    left = values // side
    right = values - left * side
    for round_number in range(_ROUNDS):
        moved = (left + shifts(round_number, rows, right)).view(np.uint64)
        left, right = right, np.minimum(moved, moved - np.uint64(side)).view(np.int64)  # Modulo `side`.
    return left * side + right
