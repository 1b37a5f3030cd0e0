"""The kernels' input: source images, on the host or a device, and a table of what to do with each."""

import copy
import importlib
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from headrace.formats.columns import Ints
from headrace.formats.storage.stored import StoredArrays

Floats = NDArray[np.float64]

# The columns of a kernel's table, which has a row for each image. `cuda.cu` repeats this layout.
# A box of the source is resampled to a size, and a window of the result is stored. Each axis has five
# columns for these. Any part of the window outside the resampled image is filled with zeros.
SOURCE, PITCH, TARGET, FLIP, Y_AXIS, X_AXIS, COLUMNS = 0, 1, 2, 3, 4, 9, 14
BOX_START, BOX_LENGTH, SIZE, WINDOW_START, WINDOW_LENGTH = range(5)

# A filter's number is also its radius in pixels.
NEAREST, BILINEAR, BICUBIC = range(3)
FILTERS = {"nearest": NEAREST, "bilinear": BILINEAR, "bicubic": BICUBIC}


Images = Any
"""Several images or clips: one array with a row for each, or a list of arrays where their sizes differ."""

Regions = Callable[[], tuple[Ints, Ints]]
"""Gives the corners of the part of each image that will be read."""

MAX_PIXELS = 150_000_000


class Pixels(Protocol):
    """Source images of one dtype and channel count, indexed height, width, channel.

    A row may instead hold a clip, whose frames have one size. The kernels take each frame as an image.
    """

    kernels: Any
    """The module `cpu` or `cuda`."""
    dtype: np.dtype[Any]
    channels: int
    sizes: Ints
    frames: Ints | None
    """The length of each row's clip, or None if the rows hold images."""
    steps: Ints
    """The bytes from a pixel to the next and from a channel to the next, for each image or for all."""

    def packed(self) -> "Pixels":
        """The same images, with each line contiguous in memory."""
        ...

    def take(self, rows: Ints) -> "Pixels":
        """Some of the images. No pixel is read or copied."""
        ...

    def load(self, regions: Regions) -> Iterator[tuple[slice, Ints, Ints]]:
        """Make a region of each image readable, some rows at a time.

        Yields those rows, the address of each image's pixel (0, 0), and each image's bytes per line. The
        address is only a base for offsets, since pixel (0, 0) may lie outside the region. For clips, the
        slice counts the frames of all the rows. A frame that is yielded again replaces its earlier pixels.
        """
        ...


def each(fn: Callable[[Any], Any], images: Images) -> Images:
    """Apply `fn` to the array, or to each image of a list. `fn` must count axes from the last."""
    return [fn(image) for image in images] if isinstance(images, list) else fn(images)


def on_device(array: Any) -> bool:
    return type(array) is not np.ndarray and hasattr(array, "__cuda_array_interface__")


def module_of(array: Any) -> Any:
    """CuPy for an array on a device, and otherwise NumPy."""
    return importlib.import_module("cupy") if on_device(array) else np


def per_frame(values: Any, frames: Ints | None, axis: int = 0) -> Any:
    """Each row's values, once for each frame of its clip."""
    return values if frames is None else values.repeat(frames, axis)


def _are_clips(images: Images) -> bool:
    return bool(images[0].ndim == 4 if isinstance(images, list) else images.ndim == 5)


def addresses(kernels: Any, images: Images) -> Ints:
    """The address of each image, or of each frame of each clip."""
    if _are_clips(images):
        return np.concatenate([addresses(kernels, clip) for clip in images])
    if isinstance(images, list):
        return np.array([kernels.address(image) for image in images])
    return np.asarray(kernels.address(images) + np.arange(len(images)) * images.strides[0])


class ArrayPixels:
    """The `Pixels` of arrays, which the kernels read where they are."""

    def __init__(self, images: Images) -> None:
        # Imported on first use, because Numba and CuPy each take most of a second to load.
        backend = "cuda" if on_device(images[0] if isinstance(images, list) else images) else "cpu"
        self.kernels: Any = importlib.import_module(f"headrace.transforms.kernels.{backend}")
        self._addresses = addresses(self.kernels, images)
        self.images = images
        if isinstance(images, list):
            shapes = [image.shape for image in images]
            self.dtype, self.channels = _one_kind({(image.dtype, image.shape[-1]) for image in images})
            strides = np.array([image.strides[-3:] for image in images])
        else:
            shapes, strides = [images.shape[1:]], np.array([images.strides[-3:]])
            self.dtype, self.channels = images.dtype, images.shape[-1]
        if not all(map(all, shapes)):
            raise ValueError(f"an image of shape {tuple(np.min(shapes, axis=0).tolist())} has no pixels")
        self.sizes: Ints = np.empty((len(images), 2), np.int64, order="F")
        self.sizes[:] = [shape[-3:-1] for shape in shapes]
        self.frames: Ints | None = np.array(list(map(len, images))) if _are_clips(images) else None
        strides = per_frame(strides, self.frames) if len(strides) > 1 else strides
        self._pitches, self.steps = strides[:, 0], strides[:, 1:].copy()

    def packed(self) -> "ArrayPixels":
        return self.converted(self.kernels.xp.ascontiguousarray)

    def converted(self, fn: Callable[[Any], Any]) -> "ArrayPixels":
        """The images after `fn`, which may change only an array's dtype, strides and last axis."""
        return ArrayPixels(each(fn, self.images))

    def take(self, rows: Ints) -> "ArrayPixels":
        part = copy.copy(self)
        part.images = [self.images[row] for row in rows.tolist()]
        if self.frames is not None:
            return ArrayPixels(part.images)
        part.sizes, part._addresses = self.sizes[rows], self._addresses[rows]
        if len(self.steps) > 1:
            part.steps, part._pitches = self.steps[rows], self._pitches[rows]
        return part

    def load(self, regions: Regions) -> Iterator[tuple[slice, Ints, Ints]]:
        yield slice(None), self._addresses, self._pitches


class StoredPixels:
    """The `Pixels` of images in a cache. Of each, only the lines that rendering needs are read."""

    frames: Ints | None = None

    def __init__(self, images: StoredArrays) -> None:
        from headrace.transforms.kernels import cpu  # Importing it loads Numba.

        self.kernels: Any = cpu
        self.dtype, self.channels = images.dtype, int(images.shapes[2:, 0].prod())
        self.sizes: Ints = images.shapes[:2].T
        self.steps = np.array([[self.channels, 1]]) * self.dtype.itemsize
        self._images = images

    @staticmethod
    def can_read(images: StoredArrays) -> bool:
        """Whether the kernels take their dtype, and they are all images with one number of channels."""
        channels = images.shapes[2:]
        alike = len(channels) < 2 and images.shapes.min() > 0 and (channels == channels[:, :1]).all()
        return images.dtype in (np.uint8, np.float32) and bool(alike)

    def packed(self) -> "StoredPixels":
        return self

    def take(self, rows: Ints) -> "StoredPixels":
        return StoredPixels(self._images[rows])

    def whole(self) -> ArrayPixels:
        images = self._images.read()
        return ArrayPixels(images if len(self._images.shapes) == 3 else each(lambda x: x[..., None], images))

    def load(self, regions: Regions) -> Iterator[tuple[slice, Ints, Ints]]:
        pitches, starts = self.sizes[:, 1] * self.steps[0, 0], self._images.starts
        above, below = (corners[:, 0] * pitches for corners in regions())
        for rows, lines in self._images.payloads.spans(starts + above, starts + below):
            yield rows, lines - above[rows], pitches[rows]


def _one_kind(kinds: set[tuple[np.dtype[Any], int]]) -> tuple[np.dtype[Any], int]:
    if len(kinds) > 1:
        found = ", ".join(sorted(f"{channels} of {dtype}" for dtype, channels in kinds))
        raise ValueError(f"the images differ in their channels: {found}")
    return next(iter(kinds))
