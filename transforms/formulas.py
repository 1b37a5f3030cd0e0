"""Arithmetic on one pixel. Numba compiles it for numbers, and on a device it runs as it is, on arrays.

So the two round alike. The constants are typed, or Numba would widen each step to 64 bits.
"""

from typing import Any

import numpy as np

BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)

LEVELS = np.float32(255)
TO_LEVELS = np.float32(255.999 / 255)
"""torchvision stretches a change of hue by this before it rounds down, so that whole numbers survive."""
FIXED_POINT = np.float32(2**22)
"""Greys are added as whole multiples of 1 over this, so that the order of the sum cannot show."""
LEAST, MOST = np.float32(-0.5), np.float32(1.5)
"""Floats beyond these were not meant to run from 0 to 1. A bicubic resize overshoots by less."""
NOISE_BITS = 12

_0, _1, _2, _3, _4, _6 = np.array([0, 1, 2, 3, 4, 6], np.float32)
_RED, _GREEN, _BLUE = np.array([0.2989, 0.587, 0.114], np.float32)
_27, _30, _TOP = np.array([27, 30, 64 - NOISE_BITS], np.uint64)
_STEP, _FIRST, _SECOND = np.array([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB], np.uint64)


def grey(red: Any, green: Any, blue: Any) -> Any:
    return red * _RED + green * _GREEN + blue * _BLUE


def blend(value: Any, other: Any, weight: Any) -> Any:
    return value * weight + other * (_1 - weight)


def turn(red: Any, green: Any, blue: Any, sixths: Any, least: Any, most: Any) -> tuple[Any, Any, Any]:
    """Add 0 to 6 sixths of a turn to the hue. `least` and `most` pick one of two values.

    The hue is kept in sixths times the chroma, which needs no division and no case for grey.
    """
    low, high = least(least(red, green), blue), most(most(red, green), blue)
    chroma = high - low
    # From red to cyan, by way of green or of blue, one channel moves at a time. This adds up the moves.
    from_red = (most(green, blue) - low) + (high - red) + (least(green, blue) - low)
    hue = from_red + (chroma * _6 - from_red * _2) * (blue > green) + chroma * sixths
    hue = hue - chroma * _6 * (hue >= chroma * _6)
    return (
        low + least(most(abs(hue - chroma * _3) - chroma, _0), chroma),
        low + least(most(chroma * _2 - abs(hue - chroma * _2), _0), chroma),
        low + least(most(chroma * _2 - abs(hue - chroma * _4), _0), chroma),
    )


def noise(key: Any, place: Any) -> Any:
    """`NOISE_BITS` random bits for each place in an image: the top of SplitMix64's output."""
    bits = key + place * _STEP
    bits = (bits ^ (bits >> _30)) * _FIRST
    return (bits ^ (bits >> _27)) * _SECOND >> _TOP
