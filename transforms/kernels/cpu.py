"""The CPU backend: the kernels of `resample`, `windows` and `cpu_in_place`.

No kernel checks a bound, because `FusedParams` keeps every box inside its image. There is no fast-math, so
the results are the same on every processor, and the CUDA kernels can match them.
"""

from typing import Any

import numpy as np

from headrace.transforms.kernels import cpu_in_place, resample, windows

xp = np
TARGET_DTYPES = (np.uint8, np.float32)
READS_IN_PLACE = True
render, copy, moments = resample.render, windows.copy, windows.moments
in_place = cpu_in_place


def address(array: Any) -> int:
    return int(array.ctypes.data)
