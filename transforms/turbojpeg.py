"""Region decoding with TurboJPEG 3. One call handles a run of images, so the GIL is seldom needed."""

import ctypes
import ctypes.util
import functools
import importlib.util
from pathlib import Path
from typing import Any

import numpy as np

from headrace.formats.columns import Ints
from headrace.formats.native import call, kernel

PIXEL_FORMATS = {"RGB": 0, "BGR": 1, "GRAY": 6}

_FUNCTIONS = ("Init", "Destroy", "DecompressHeader", "Get", "SetCroppingRegion", "Decompress8")
_INIT, _DESTROY, _HEADER, _GET, _CROP, _DECOMPRESS = range(6)
_FOR_DECOMPRESSION = 1
_SUBSAMPLING, _WIDTH, _HEIGHT, _PRECISION, _COLOUR_SPACE, _LOSSLESS = 4, 5, 6, 7, 8, 15
_CMYK = 3
_MCU_WIDTHS = (8, 16, 16, 8, 8, 32, 8)  # By subsampling.


@functools.cache
def functions() -> Ints | None:
    """The addresses of the library's functions: the `turbojpeg` wheel's copy, or else the system's."""
    wheel = importlib.util.find_spec("turbojpeg")
    bundled = Path(wheel.origin).parent.glob("turbojpeg.libs/libturbojpeg*") if wheel and wheel.origin else ()
    path = next(map(str, bundled), None) or ctypes.util.find_library("turbojpeg")
    library = ctypes.CDLL(path) if path else None
    if not hasattr(library, "tj3SetCroppingRegion"):
        return None
    return np.array(
        [ctypes.cast(getattr(library, f"tj3{name}"), ctypes.c_void_p).value for name in _FUNCTIONS]
    )


def locate(files: list[bytes]) -> Ints:
    """The address and length of each file's bytes."""
    starts = np.frombuffer(memoryview((ctypes.c_char_p * len(files))(*files)), np.int64)
    return np.stack([starts, np.array([len(file) for file in files])], axis=1)


@kernel
def read_headers(api: Any, files: Any, headers: Any) -> None:
    """Fill in the height, width and MCU width of each file whose regions can be decoded."""
    for row in range(len(files)):
        # A new handle for each image: a used one would lend its tables to a file that lacks its own.
        handle = call(api[_INIT], (_FOR_DECOMPRESSION,))
        if np.int32(call(api[_HEADER], (handle, files[row, 0], files[row, 1]))) == 0:
            subsampling = np.int32(call(api[_GET], (handle, _SUBSAMPLING)))
            if (
                0 <= subsampling < len(_MCU_WIDTHS)
                and np.int32(call(api[_GET], (handle, _PRECISION))) == 8
                and np.int32(call(api[_GET], (handle, _COLOUR_SPACE))) < _CMYK
                and np.int32(call(api[_GET], (handle, _LOSSLESS))) == 0
            ):
                headers[row, 0] = np.int32(call(api[_GET], (handle, _HEIGHT)))
                headers[row, 1] = np.int32(call(api[_GET], (handle, _WIDTH)))
                headers[row, 2] = _MCU_WIDTHS[subsampling]
        call(api[_DESTROY], (handle,))


@kernel
def decode_regions(
    api: Any, files: Any, starts: Any, sizes: Any, targets: Any, pixel_format: int, failed: Any
) -> None:
    """Decode a region of each file to an address. A warning counts as a failure."""
    for row in range(len(files)):
        if failed[row]:
            continue
        file, length = files[row, 0], files[row, 1]
        # The region is a struct of four ints, which x86-64 and AArch64 both pass as two words.
        corner, extent = starts[row, 1] | starts[row, 0] << 32, sizes[row, 1] | sizes[row, 0] << 32
        handle = call(api[_INIT], (_FOR_DECOMPRESSION,))
        failed[row] = (
            np.int32(call(api[_HEADER], (handle, file, length))) != 0
            or np.int32(call(api[_CROP], (handle, corner, extent))) != 0
            or np.int32(call(api[_DECOMPRESS], (handle, file, length, targets[row], 0, pixel_format))) != 0
        )
        call(api[_DESTROY], (handle,))
