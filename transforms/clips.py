"""Clips that are not decoded yet. Their edits wait too, and are made to a few frames at a time."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from headrace.formats.columns import Ints
from headrace.transforms.kernels.pixels import MAX_PIXELS, Images, Regions, addresses, each

MAX_CLIP_PIXELS = 4 * MAX_PIXELS


class LazyClip(NamedTuple):
    """One row's decoder, and the edits that follow it. `size` is a frame's height and width after them."""

    decode: Callable[[], Iterator[tuple[int, Images]]]
    """Yields a place in the clip, and some frames from there on. A later yield may replace earlier frames."""
    frames: int
    size: Sequence[int]
    edits: tuple[Callable[[Images], Images], ...] = ()

    def runs(self) -> Iterator[tuple[int, Images]]:
        """As `decode`, with the edits made."""
        return ((place, self.edit(frames)) for place, frames in self.decode())

    def edit(self, frames: Images, first: int = 0) -> Images:
        for edit in self.edits[first:]:
            frames = edit(frames)
        return frames


class ClipPixels:
    """The `Pixels` of lazy clips. Each `load` decodes them again."""

    def __init__(self, clips: list[LazyClip], dtype: DTypeLike, channels: int) -> None:
        from headrace.transforms.kernels import cpu  # Importing it loads Numba.

        self.kernels: Any = cpu
        self.clips, self.dtype, self.channels = clips, np.dtype(dtype), channels
        self.sizes: Ints = np.array([clip.size for clip in clips])
        self.frames: Ints | None = np.array([clip.frames for clip in clips])
        self.steps = np.array([[channels, 1]]) * self.dtype.itemsize

    def packed(self) -> "ClipPixels":
        return self

    def take(self, rows: Ints) -> "ClipPixels":
        return ClipPixels([self.clips[row] for row in rows.tolist()], self.dtype, self.channels)

    def edited(
        self, edit: Callable[[int, Images], Images], sizes: Ints, dtype: DTypeLike, channels: int
    ) -> "ClipPixels":
        """The clips after `edit(row, frames)`, which gives new frames with contiguous lines."""
        clips = [
            clip._replace(size=size, edits=(*clip.edits, partial(edit, row)))
            for row, (clip, size) in enumerate(zip(self.clips, sizes.tolist(), strict=True))
        ]
        return ClipPixels(clips, dtype, channels)

    def converted(self, fn: Callable[[Any], Any]) -> "ClipPixels":
        pixel = fn(np.zeros(self.channels, self.dtype))
        return self.edited(lambda _, frames: each(fn, frames), self.sizes, pixel.dtype, len(pixel))

    def runs(self) -> Iterator[tuple[int, slice, Images]]:
        """A row, and some of its frames with their places among the frames of all the rows."""
        first = 0
        for row, clip in enumerate(self.clips):
            for place, frames in clip.runs():
                yield row, slice(first + place, first + place + len(frames)), frames
            first += clip.frames

    def load(self, regions: Regions) -> Iterator[tuple[slice, Ints, Ints]]:
        for _, places, frames in self.runs():
            yield places, addresses(self.kernels, frames), np.array([frame.strides[0] for frame in frames])

    def render_each(self, views: Sequence["ClipPixels"]) -> list[Images]:
        """Decode the clips once, and give the arrays of each of `views`, which add edits to these clips."""
        for view in views:
            check_clips(view.sizes, view.frames)
        arrays = [
            [np.empty((clip.frames, *clip.size, view.channels), view.dtype) for clip in view.clips]
            for view in views
        ]
        for row, clip in enumerate(self.clips):
            for place, frames in clip.runs():
                for view, clips in zip(views, arrays, strict=True):
                    clips[row][place : place + len(frames)] = view.clips[row].edit(frames, len(clip.edits))
        return arrays


def check_clips(sizes: Ints, frames: Ints | None) -> None:
    """Refuse to allocate a clip that is too large."""
    if frames is not None and (counts := sizes.prod(axis=1) * frames).max() > MAX_CLIP_PIXELS:
        (height, width), length = sizes[counts.argmax()], frames[counts.argmax()]
        raise ValueError(
            f"the clip, {length} frames of {width} by {height}, is over the limit of {MAX_CLIP_PIXELS:,} "
            "pixels. Crop or resize it before any function of yours"
        )
