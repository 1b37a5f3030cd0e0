"""Copying bytes, for the kernels of Datums and their databases."""

from typing import Any

import numpy as np

from headrace.formats.native import helper


@helper
def copy(source: Any, start: int, target: Any, at: int, size: int) -> None:
    """Front to back, so a target that overlaps its source repeats it."""
    for index in range(size):  # Unsigned indices let this use vectors.
        target[np.uint64(at) + np.uint64(index)] = source[np.uint64(start) + np.uint64(index)]
