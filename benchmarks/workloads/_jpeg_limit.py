"""The bare computation of `jpeg` on one core: region decode, `cv2.resize` and one store. No headrace code."""

import ctypes
import random
from pathlib import Path

import cv2
import numba
import numpy as np
import turbojpeg

from workloads import _loaders, _photos
from workloads._augment import BATCH, MEAN, SIZE, STD, random_box

# From turbojpeg.h.
INIT_DECOMPRESS = 1
PARAM_SUBSAMPLING, PARAM_WIDTH, PARAM_HEIGHT = 4, 5, 6
PIXEL_FORMAT_RGB = 0
MCU_WIDTHS = (8, 16, 16, 8, 8, 32, 8)

GAIN = 1 / np.float32(STD)
BIAS = -np.float32(MEAN) * GAIN


class Region(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int) for name in ("x", "y", "w", "h")]


# The wheel's own API cannot crop, but the library that it bundles can.
library = ctypes.CDLL(next(Path(turbojpeg.__file__).parent.glob("turbojpeg.libs/libturbojpeg*")))
library.tj3Init.restype = ctypes.c_void_p


def decode_random_crop(handle, data):
    size = ctypes.c_size_t(len(data))
    if library.tj3DecompressHeader(handle, data, size) == 0:
        left, top, w, h = random_box(
            library.tj3Get(handle, PARAM_WIDTH), library.tj3Get(handle, PARAM_HEIGHT)
        )
        margin = left % MCU_WIDTHS[library.tj3Get(handle, PARAM_SUBSAMPLING)]  # A region starts on an MCU.
        pixels = np.empty((h, margin + w, 3), np.uint8)
        address = ctypes.c_void_p(pixels.ctypes.data)
        if (
            library.tj3SetCroppingRegion(handle, Region(left - margin, top, margin + w, h)) == 0
            and library.tj3Decompress8(handle, data, size, address, 0, PIXEL_FORMAT_RGB) == 0
        ):
            return pixels[:, margin:]
    # The few that TurboJPEG cannot crop to RGB, such as CMYK.
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION)
    left, top, w, h = random_box(pixels.shape[1], pixels.shape[0])
    return cv2.cvtColor(pixels[top : top + h, left : left + w], cv2.COLOR_BGR2RGB)


@numba.njit(cache=True, fastmath=True)
def store(pixels, out):
    # Flat, with a constant stride, so that the loop vectorises.
    for index in range(SIZE * SIZE):
        for channel in range(3):
            out[channel * SIZE * SIZE + index] = pixels[3 * index + channel] * GAIN[channel] + BIAS[channel]


def batches(root):
    cv2.setNumThreads(1)
    handle = ctypes.c_void_p(library.tj3Init(INIT_DECOMPRESS))
    photos = _loaders.endless(_photos.listing(root), shuffle=True)
    images, labels = np.empty((BATCH, 3, SIZE, SIZE), np.float32), np.empty(BATCH, np.int64)
    while True:
        for row in range(BATCH):
            path, labels[row] = next(photos)
            with open(path, "rb", buffering=0) as file:
                pixels = cv2.resize(decode_random_crop(handle, file.read()), (SIZE, SIZE))
            if random.random() < 0.5:
                pixels = cv2.flip(pixels, 1)
            store(pixels.ravel(), images[row].ravel())
        yield {"image": images, "label": labels}
