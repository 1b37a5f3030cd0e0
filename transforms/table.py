"""What the CPU and CUDA kernels are told about each image. `kernels.cu` repeats these numbers."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# The columns of a kernel's table, which has a row for each image. An axis is five numbers: where the box
# starts in the source and its length, the length that it is resampled to, and where the window starts in
# that and its length. The window may overhang; zeros fill it there.
SOURCE, PITCH, TARGET, FLIP, Y_AXIS, X_AXIS, COLUMNS = 0, 1, 2, 3, 4, 9, 14
BOX_START, BOX_LENGTH, SIZE, WINDOW_START, WINDOW_LENGTH = range(5)

# A filter's number is also its radius in pixels.
NEAREST, BILINEAR, BICUBIC = range(3)
FILTERS = {"nearest": NEAREST, "bilinear": BILINEAR, "bicubic": BICUBIC}
