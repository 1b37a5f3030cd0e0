"""The kernel of a shuffle in lanes. Saved states point into its order, so it must not change."""

from typing import Any

import numpy as np

from headrace.formats.gathering import place_in
from headrace.formats.native import helper, kernel

_ROUNDS = 6


@helper
def _derive(key: Any, salt: int) -> Any:
    """`random.derive`, for one key."""
    bits = key + np.uint64(salt + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@kernel
def lane_places(key: Any, positions: Any, lanes: Any, windows: Any) -> Any:
    """Each position's place in the layout, whose lanes and windows start at these places.

    The lanes take turns, and a Feistel network on a square grid permutes each window.
    """
    places = np.empty_like(positions)
    for at in range(len(positions)):
        turn, lane = divmod(positions[at], len(lanes))
        window = place_in(windows, lanes[lane] + turn)
        start, length = windows[window], windows[window + 1] - windows[window]
        own, side = _derive(key, window), np.int64(np.sqrt(length - 1)) + 1
        left, right = divmod(lanes[lane] + turn - start, side)
        while True:  # The grid is a little larger than the window. Going on leads back inside.
            for number in range(_ROUNDS):
                bits = _derive(own, right * _ROUNDS + number) >> np.uint64(32)
                moved = left + np.int64(bits * np.uint64(side) >> np.uint64(32))
                left, right = right, moved - side * (moved >= side)
            if left * side + right < length:
                break
        places[at] = start + left * side + right
    return places
