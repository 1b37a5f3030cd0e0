"""Where a form's pixels come from: arrays on the host or on a device, or images not yet decoded."""

import importlib
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np

from headrace.transforms.table import Ints

Images = Any
"""Several images: one array with a row for each, or a list of arrays where their sizes differ."""

MAX_PIXELS = 150_000_000


class Pixels(Protocol):
    """Images that agree in dtype and channels, indexed height, width, channel."""

    kernels: Any
    dtype: np.dtype[Any]
    channels: int
    sizes: Ints

    def load(self, starts: Ints, ends: Ints) -> Iterator[tuple[slice, Ints, Ints]]:
        """Make this region of each image readable, a run of rows at a time.

        Yields the rows, the address that each one's pixel (0, 0) has or would have, and its bytes per line.
        """
        ...


def each(fn: Callable[[Any], Any], images: Images) -> Images:
    """Apply `fn`, which must index its argument from the last axis."""
    return [fn(image) for image in images] if isinstance(images, list) else fn(images)


def on_device(array: Any) -> bool:
    return type(array) is not np.ndarray and hasattr(array, "__cuda_array_interface__")


def addresses(kernels: Any, images: Images) -> Ints:
    if isinstance(images, list):
        return np.array([kernels.address(image) for image in images])
    return np.asarray(kernels.address(images) + np.arange(len(images)) * images.strides[0])


class ArrayPixels:
    def __init__(self, images: Images) -> None:
        # Imported late: Numba and CuPy each take most of a second.
        backend = "cuda" if on_device(images[0] if isinstance(images, list) else images) else "cpu"
        self.kernels: Any = importlib.import_module(f"headrace.transforms.{backend}")
        self.images = each(self.kernels.xp.ascontiguousarray, images)
        if isinstance(images, list):
            shapes = np.array([image.shape for image in images])
            self.dtype, self.channels = one_kind({(image.dtype, image.shape[2]) for image in images})
        else:
            shapes = np.tile(images.shape[1:], (len(images), 1))
            self.dtype, self.channels = images.dtype, images.shape[3]
        if not shapes.all():
            raise ValueError(f"an image of shape {tuple(shapes.min(axis=0).tolist())} has no pixels")
        self.sizes: Ints = shapes[:, :2]

    def load(self, starts: Ints, ends: Ints) -> Iterator[tuple[slice, Ints, Ints]]:
        pitches = self.sizes[:, 1] * self.channels * self.dtype.itemsize
        yield slice(None), addresses(self.kernels, self.images), pitches


def one_kind(kinds: set[tuple[np.dtype[Any], int]]) -> tuple[np.dtype[Any], int]:
    if len(kinds) > 1:
        found = ", ".join(sorted(f"{channels} of {dtype}" for dtype, channels in kinds))
        raise ValueError(f"the images differ in their channels: {found}")
    return next(iter(kinds))
