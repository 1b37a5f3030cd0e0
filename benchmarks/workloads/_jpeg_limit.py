"""The bare computation of `jpeg` on one core: region decode, `cv2.resize` and one store. No headrace code."""

import ctypes
import random

import cv2
import numba
import numpy as np
from PIL import _imaging

from workloads import _loaders, _photos
from workloads._augment import BATCH, MEAN, SIZE, STD, random_box

# From jpeglib.h: the version and size of `jpeg_decompress_struct`, and where its members lie, in ints.
ABI = {"6.2": (62, 632), "8.0": (80, 656)}[_imaging.jpeglib_version]
WIDTH, HEIGHT, COMPONENTS, OUT_COLOUR_SPACE = 12, 13, 14, 16
RGB = 2

GAIN = 1 / np.float32(STD)
BIAS = -np.float32(MEAN) * GAIN


# The libjpeg-turbo that Pillow links to. With its standard error handler, a damaged file ends the process.
library = ctypes.CDLL(_imaging.__file__)
read_scanlines = library.jpeg_read_scanlines
read_scanlines.argtypes, read_scanlines.restype = [ctypes.c_int64] * 3, ctypes.c_int32


def new_decoder():
    errors, decoder = (ctypes.c_int64 * 32)(), (ctypes.c_int32 * 256)()
    library.jpeg_std_error(errors)
    ctypes.c_int64.from_buffer(decoder).value = ctypes.addressof(errors)
    library.jpeg_CreateDecompress(decoder, ABI[0], ctypes.c_size_t(ABI[1]))
    decoder.errors = errors  # It must live as long.
    return decoder


@numba.njit
def read_lines(decoder, pixels):
    lines, done = np.int64(pixels.ctypes.data) + np.arange(len(pixels)) * pixels.strides[0], 0
    while done < len(lines):
        done += read_scanlines(decoder, np.int64(lines.ctypes.data) + 8 * done, len(lines) - done)


def decode_random_crop(decoder, data):
    if data.startswith(b"\xff\xd8"):
        library.jpeg_abort_decompress(decoder)
        library.jpeg_mem_src(decoder, data, ctypes.c_ulong(len(data)))
        library.jpeg_read_header(decoder, True)
        if decoder[COMPONENTS] < 4:
            left, top, w, h = random_box(decoder[WIDTH], decoder[HEIGHT])
            decoder[OUT_COLOUR_SPACE], start, width = RGB, ctypes.c_uint(left), ctypes.c_uint(w)
            library.jpeg_start_decompress(decoder)
            library.jpeg_crop_scanline(
                decoder, ctypes.byref(start), ctypes.byref(width)
            )  # It widens to an MCU.
            library.jpeg_skip_scanlines(decoder, top)
            read_lines(ctypes.addressof(decoder), pixels := np.empty((h, width.value, 3), np.uint8))
            return pixels[:, left - start.value :]
    # The few that cannot be cropped to RGB, such as CMYK.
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
    decoder = new_decoder()
    photos = _loaders.endless(_photos.listing(root), shuffle=True)
    images, labels = np.empty((BATCH, 3, SIZE, SIZE), np.float32), np.empty(BATCH, np.int64)
    while True:
        for row in range(BATCH):
            path, labels[row] = next(photos)
            with open(path, "rb", buffering=0) as file:
                pixels = cv2.resize(decode_random_crop(decoder, file.read()), (SIZE, SIZE))
            if random.random() < 0.5:
                pixels = cv2.flip(pixels, 1)
            store(pixels.ravel(), images[row].ravel())
        yield {"image": images, "label": labels}
