"""Fused parameters: decode(region) -> resample(box, size) -> store(window, flip, a*x + b, dtype, layout).

A transform edits these parameters for each row, and no pixel moves until they are rendered. An edit that they
cannot express flushes them: the images so far are rendered, and become the source of new parameters. Without
resampling, they can also subtract a mean from x. Any other change is an in-place operation on the rendered
images.

A row that holds a clip has one set of parameters, like any other row. Rendering applies them to each frame.
Until a clip is decoded, a flush only adds to the edits that its frames will get.
"""

import copy
import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from headrace.formats.columns import Ints
from headrace.formats.storage.extents import Allocate
from headrace.transforms.clips import ClipPixels, LazyClip, check_clips
from headrace.transforms.kernels.pixels import (
    BOX_LENGTH,
    BOX_START,
    COLUMNS,
    FLIP,
    MAX_PIXELS,
    NEAREST,
    PITCH,
    SIZE,
    SOURCE,
    TARGET,
    WINDOW_LENGTH,
    WINDOW_START,
    Y_AXIS,
    ArrayPixels,
    Floats,
    Images,
    Pixels,
    StoredPixels,
    addresses,
    each,
    module_of,
    per_frame,
)

InPlaceOp = Callable[[Any, slice], None]
"""Changes rendered images, which are indexed row, height, width, channel. The slice says which rows.

For clips, it is called for one frame of each of those rows at a time.
"""

_MEASURED_WHOLE_PIXELS = 8_000_000  # A larger clip is decoded once for its moments, and again to be rendered.

_UINT8, _FLOAT32 = np.dtype(np.uint8), np.dtype(np.float32)


class FusedParams:
    """The pending edits of one field's images. Sizes and positions are integer (y, x) pairs, one per row.

    Per-row arrays are stored with the rows innermost, because NumPy is slow over a short last axis.
    """

    def __init__(self, pixels: Pixels, *, planar: bool = False, flat: bool = False) -> None:
        self.planar = planar
        self.rows_are_mixed = False  # An in-place operation may need every row at once.
        self._flat = flat  # The images are 2-D, and stay so unless `planar` is set.
        self._reset(pixels)

    def _reset(self, pixels: Pixels) -> None:
        self._pixels = pixels
        self.dtype, self.channels = pixels.dtype, pixels.channels
        self._axes = np.zeros((2, 5, len(pixels.sizes)), np.int64).transpose(2, 0, 1)
        self._axes[..., BOX_LENGTH] = self._axes[..., SIZE] = self._axes[..., WINDOW_LENGTH] = pixels.sizes
        self._flip = np.zeros(len(pixels.sizes), bool)
        self._filter: tuple[int, bool] | None = None
        self._affine: Floats | None = None
        self._mean: NDArray[np.float32] | None = None  # Planes of the source's size, or of one line.
        self._moments: tuple[Floats, Floats] | None = None  # Of the window, before `_affine`.
        self._in_place_ops: list[InPlaceOp] = []
        self._ops_need_packing = False
        self._taken_from: Pixels | None = None  # The source of which `_pixels` is some rows.

    def flush(self) -> None:
        """Start again with the images so far as the source. Clips that are not decoded yet stay so."""
        if not isinstance(pixels := self._pixels, ClipPixels) or self.rows_are_mixed:
            self._flush_to_arrays()
            return
        operations, self._in_place_ops = self._in_place_ops, []
        edits = self.over(pixels)

        def render(row: int, frames: Images) -> Images:
            frames = edits._over_frames(row, frames)._render(planar=False)
            for frame, operation in product(frames, operations):
                operation(frame[None], slice(row, row + 1))
            return frames

        self._reset(pixels.edited(render, self.sizes, self.dtype, self.channels))

    def _flush_to_arrays(self) -> None:
        self.restart(self._render(planar=False))

    def _flush_in_place_ops(self) -> None:
        if self._in_place_ops:
            self.flush()

    def _flush_before_scaling(self) -> None:
        """Flush if a new gain and bias cannot be folded into the pending edits without changing values."""
        changed = self._filter is not None or self._affine is not None
        if self._in_place_ops or self._mean is not None or (changed and self.dtype not in (_UINT8, _FLOAT32)):
            self.flush()

    @property
    def sizes(self) -> Ints:
        """The height and width that each image has by now."""
        return self._axes[..., WINDOW_LENGTH].copy("F")

    @property
    def have_one_shape(self) -> bool:
        """Whether all the images have one size by now, and all the clips one length."""
        sizes, frames = self._axes[..., WINDOW_LENGTH], self._pixels.frames
        return bool((sizes == sizes[:1]).all() and (frames is None or (frames == frames[0]).all()))

    @property
    def in_place_kernels(self) -> Any:
        """The `ArrayInPlace` methods, for the device that holds the images."""
        return self._pixels.kernels.in_place

    @property
    def pixels(self) -> Pixels:
        """The source images, before the pending edits."""
        return self._pixels

    @property
    def only_moves(self) -> bool:
        """Whether the pending edits are all crops, resizes and flips."""
        return self._affine is None and not self._in_place_ops

    @property
    def last_in_place(self) -> InPlaceOp | None:
        """The latest edit, if it is an in-place operation."""
        return self._in_place_ops[-1] if self._in_place_ops else None

    def _is_uncropped(self) -> bool:
        axes = self._axes
        return not axes[..., WINDOW_START].any() and (axes[..., WINDOW_LENGTH] == axes[..., SIZE]).all()

    def _is_edited(self) -> bool:
        return bool(self._filter or not self.only_moves or self._flip.any() or not self._is_uncropped())

    def _is_padded(self) -> bool:
        starts = self._axes[..., WINDOW_START]
        return bool(starts.min() < 0 or (starts + self.sizes > self._axes[..., SIZE]).any())

    def crop(self, starts: Ints, sizes: Ints) -> None:
        """Keep a window of each image. Any part of the window outside the image is filled with zeros."""
        check_sizes(sizes)
        self._flush_in_place_ops()
        beyond = self._axes[..., WINDOW_LENGTH] - starts - sizes
        overhangs = np.minimum(starts, beyond).min() < 0
        if self._affine is not None:
            # A crop between two scalings rounds to float32. A mean is never folded, so it need not flush.
            if overhangs or self._mean is None:
                self.flush()
        elif overhangs and not self._is_uncropped():
            self.flush()
        self._moments = None
        self._axes[:, 0, WINDOW_START] += starts[:, 0]
        self._axes[:, 1, WINDOW_START] += np.where(self._flip, beyond[:, 1], starts[:, 1])
        self._axes[..., WINDOW_LENGTH] = sizes

    def resize(self, sizes: Ints, radius: int, antialias: bool) -> None:
        """Resample each image with the filter of this radius: NEAREST, BILINEAR or BICUBIC."""
        check_sizes(sizes)
        self._flush_in_place_ops()
        if self._filter is not None or self._affine is not None or self._is_padded() or self._flip.any():
            self.flush()
        axes = self._axes
        axes[..., BOX_START], axes[..., BOX_LENGTH] = axes[..., WINDOW_START], axes[..., WINDOW_LENGTH]
        axes[..., WINDOW_START], axes[..., SIZE], axes[..., WINDOW_LENGTH] = 0, sizes, sizes
        self._filter, self._moments = (radius, antialias), None

    def flip(self, rows: NDArray[np.bool_]) -> None:
        """Mirror left to right the images for which `rows` is true."""
        self._flush_in_place_ops()
        self._flip ^= rows

    def in_place(self, operation: InPlaceOp, *, packed: bool = False) -> None:
        """Call `operation(images, rows)` after rendering. It may be called once for each image.

        With `packed`, the images are contiguous, and are never a view of planes.
        """
        self._in_place_ops.append(operation)
        self._ops_need_packing |= packed

    def arrays(self) -> Images:
        """The images with the edits so far, indexed height, width, channel. They may be the input itself."""
        if self._is_edited() or not isinstance(self._pixels, ArrayPixels):
            self._flush_to_arrays()
        assert isinstance(self._pixels, ArrayPixels)
        return self._pixels.images

    def restart(self, images: Images) -> None:
        """Drop the pending edits, and take `images` as the source. Their channels are last."""
        self._reset(ArrayPixels(images))

    def replace_each(self, fn: Callable[[Any, int], Any], sizes: Ints) -> None:
        """Replace each image, or each frame of a clip, with `fn(image, row)`, which has its row's size."""

        def of_frames(row: int, frames: Images) -> Images:
            return [fn(frame, row) for frame in frames]

        def replaced(row: int, image: Any) -> Any:
            return module_of(image).stack(of_frames(row, image)) if image.ndim == 4 else fn(image, row)

        if self._is_edited():
            self.flush()
        if isinstance(self._pixels, ClipPixels):
            self._reset(self._pixels.edited(of_frames, sizes, self.dtype, self.channels))
        else:
            self.restart([replaced(row, image) for row, image in enumerate(self.arrays())])

    def over(self, pixels: Pixels, rows: Ints | slice = slice(None)) -> "FusedParams":
        """A copy of the edits of `rows`, with `pixels` as its source. No in-place operation is pending."""
        assert not self._in_place_ops
        part = copy.copy(self)
        part._pixels, part._moments, part._in_place_ops = pixels, None, []
        part._axes, part._flip = self._axes[rows].copy("K"), self._flip[rows].copy()
        part._affine = None if self._affine is None else self._affine[:, rows].copy("K")
        return part

    def _over_frames(self, row: int, frames: Images) -> "FusedParams":
        return self.over(ArrayPixels(frames), np.full(len(frames), row))

    def take(self, rows: Ints) -> "FusedParams":
        """Some rows, in ascending order, to edit apart from the others and then give to `merge`."""
        self._flush_in_place_ops()  # An operation may need every row.
        part = self.over(self._pixels.take(rows), rows)
        part._taken_from = self._pixels
        return part

    def merge(self, parts: Sequence[tuple[Ints, "FusedParams"]]) -> None:
        """Replace each row with its edited part. The edits stay pending if one pass can make them all."""
        pixels, filters = self._pixels, {part._filter for _, part in parts}
        # A filter copies an image that keeps its size, except that other dtypes are rounded to float32.
        one_filter = len(filters - {None} if pixels.dtype in (_UINT8, _FLOAT32) else filters) <= 1
        # A pending gain is always rendered. Otherwise other rows would decide whether a later gain is
        # folded into it, and the rounding would depend on the chunk.
        if one_filter and all(
            part._taken_from is pixels
            and part._affine is None
            and (pixels.kernels.READS_IN_PLACE or not part._in_place_ops)
            for _, part in parts
        ):
            self._filter, self._moments = next(iter(filters - {None}), None), None
            for rows, part in parts:
                self._axes[rows], self._flip[rows] = part._axes, part._flip
                for operation in part._in_place_ops:
                    self.in_place(partial(_on_some_rows, operation, rows), packed=part._ops_need_packing)
            return
        for _, part in parts:
            if part._is_edited():
                part.flush()
        order = np.concatenate([rows for rows, _ in parts]).argsort()
        lazy = [part._pixels for _, part in parts if isinstance(part._pixels, ClipPixels)]
        if lazy:
            clips = [clip for _, part in parts for clip in part._lazy_clips()]
            self._reset(ClipPixels(clips, lazy[0].dtype, lazy[0].channels).take(order))
        else:
            images = [image for _, part in parts for image in part.arrays()]
            self.restart([images[place] for place in order.tolist()])

    def _lazy_clips(self) -> list[LazyClip]:
        """Clips that are decoded already are wrapped, so that the others beside them need not be."""
        if isinstance(self._pixels, ClipPixels):
            return self._pixels.clips
        return [LazyClip(partial(iter, [(0, clip)]), len(clip), clip.shape[1:3]) for clip in self.arrays()]

    def scale(self, gain: ArrayLike, bias: ArrayLike, dtype: DTypeLike = _FLOAT32) -> None:
        """`x * gain + bias`. Each is a number, or a 2-D array that broadcasts to rows by channels."""
        if 1 in (np.ndim(gain), np.ndim(bias)):  # With as many rows as channels, either reading would fit.
            raise ValueError("a gain or a bias must have shape (rows, 1) or (1, channels), not one axis")
        self._flush_before_scaling()
        affine = self._gain_and_bias(self.channels)
        affine *= np.asarray(gain)
        affine[1] += bias
        self._affine, self.dtype = affine, np.dtype(dtype)

    def subtract(self, mean: NDArray[np.float32], gain: float) -> None:
        """`(x - mean) * gain`, rounded to float32 at each step. `mean` is planes: image-sized, or 1 by 1."""
        self._flush_in_place_ops()
        moved = mean.shape[1:] != (1, 1) and (not self._is_uncropped() or self._flip.any())
        if self._filter is not None or self._affine is not None or moved or self._is_padded():
            self.flush()
        pixels = self._pixels
        if not pixels.kernels.READS_IN_PLACE:
            assert isinstance(pixels, ArrayPixels)
            on_device = pixels.kernels.xp.asarray(np.moveaxis(mean, 0, -1))
            self._pixels = pixels.converted(lambda image: image.astype(_FLOAT32) - on_device)
        elif mean.shape[1:] == (1, 1):
            mean = np.broadcast_to(mean, (self.channels, 1, pixels.sizes[:, 1].max())).copy()
        self.scale(gain, 0)
        self._gain_and_bias(self.channels)[1] = -0.0  # Unlike 0.0, adding -0.0 keeps the sign of a zero.
        self._mean = mean

    def _gain_and_bias(self, channels: int) -> Floats:
        if self._affine is not None:
            return self._affine
        identity = np.zeros((2, channels, len(self._axes))).transpose(0, 2, 1)
        identity[0] = 1
        return identity

    def moments(self) -> tuple[Floats, Floats]:
        """The mean and the variance of each channel of each image or whole clip, with the edits so far."""
        self._flush_before_scaling()
        mean, variance = self._moments = self._moments or self._measure()
        gain, bias = self._gain_and_bias(self.channels)
        return mean * gain + bias, variance * gain**2

    def _measure(self) -> tuple[Floats, Floats]:
        pixels, areas = self._pixels, self.sizes.prod(axis=1)
        if isinstance(pixels, ClipPixels) and (areas * pixels.frames).max() > _MEASURED_WHOLE_PIXELS:
            sums = np.empty((2, sum(clip.frames for clip in pixels.clips), self.channels))
            for row, places, images in pixels.runs():
                sums[:, places] = self._over_frames(row, images)._sums()
        else:
            sums = self._sums()
        if (frames := pixels.frames) is not None:
            sums = np.add.reduceat(sums, frames.cumsum() - frames, axis=1) / frames[:, None]
        mean, square = sums / areas[:, None]
        return mean, np.maximum(square - mean**2, 0)

    def _sums(self) -> Any:
        """The sums of the values and of their squares, by image or frame and by channel, before `_affine`."""
        if isinstance(self._pixels, StoredPixels):  # Sums of floats would change with a flush.
            self._pixels = self._pixels.whole()
        in_place, whole = self._pixels.kernels.READS_IN_PLACE, self._is_uncropped()
        if self._filter or not isinstance(self._pixels, ArrayPixels) or not (in_place or whole):
            affine, dtype = self._affine, self.dtype
            self._affine, self.dtype = None, self._pixels.dtype
            self._flush_to_arrays()
            self._affine, self.dtype = affine, dtype
        assert isinstance(self._pixels, ArrayPixels)
        pixels = self._pixels if self._pixels.dtype == _UINT8 else _as_float32(self._pixels)
        pixels, table = pixels if in_place else pixels.packed(), self._table()
        ((_, table[:, SOURCE], table[:, PITCH]),) = pixels.load(self.regions)
        if whole:
            table[:, FLIP] = False  # Add floats in their stored order, as the CUDA kernel does.
        return pixels.kernels.moments(table, pixels.steps, self.channels, pixels.dtype)

    def render(self, allocate: Allocate | None = None) -> Images:
        """The finished images. Images of one size go into the array that `allocate` gives."""
        if self._flat and not self.planar:
            return each(lambda image: image[..., 0], self._render(planar=False))
        return self._render(self.planar, allocate)

    def _render(self, planar: bool, allocate: Allocate | None = None) -> Images:
        if planar and self._ops_need_packing:
            self.flush()
        images = self._render_fused(planar, allocate)
        if self._in_place_ops:
            for row, block in enumerate([x[None] for x in images] if isinstance(images, list) else [images]):
                for frames in block.swapaxes(0, 1) if block.ndim == 5 else [block]:
                    self._change_in_place(frames, slice(row, row + len(block)), planar)
        return images

    def _change_in_place(self, images: Any, rows: slice, planar: bool) -> None:
        # The kernels need contiguous images, and the frames of several clips lie apart.
        work = self._pixels.kernels.xp.ascontiguousarray(images)
        for operation in self._in_place_ops:
            operation(work.transpose(0, 2, 3, 1) if planar else work, rows)
        if work is not images:
            images[...] = work

    def _render_fused(self, planar: bool, allocate: Allocate | None) -> Images:
        """Render any dtype, although the kernels read only uint8 and float32."""
        pixels, dtype, xp = self._pixels, self.dtype, self._pixels.kernels.xp
        if pixels.dtype not in (_UINT8, _FLOAT32):
            assert isinstance(pixels, ArrayPixels | ClipPixels)
            if self._affine is None and (self._filter is None or self._filter[0] == NEAREST):
                # Copy the values as bytes, because float32 cannot hold them all exactly.
                as_bytes = pixels.packed().converted(lambda image: image.view(_UINT8))
                moved = each(lambda image: image.view(dtype), self._run_kernel(as_bytes, _UINT8, False))
                return (
                    each(lambda x: xp.ascontiguousarray(xp.moveaxis(x, -1, -3)), moved) if planar else moved
                )
            pixels = _as_float32(pixels)
        if dtype in pixels.kernels.TARGET_DTYPES:
            return self._run_kernel(pixels, dtype, planar, allocate)
        return each(lambda image: convert(xp, image, dtype), self._run_kernel(pixels, _FLOAT32, planar))

    def _run_kernel(
        self, pixels: Pixels, dtype: np.dtype[Any], planar: bool, allocate: Allocate | None = None
    ) -> Images:
        kernels, sizes, channels, frames = pixels.kernels, self.sizes, pixels.channels, pixels.frames
        check_clips(sizes, frames)

        def shape(row: int) -> tuple[int, ...]:
            image = (channels, *sizes[row].tolist()) if planar else (*sizes[row].tolist(), channels)
            return image if frames is None else (int(frames[row]), *image)

        if self.have_one_shape:
            images = (allocate or kernels.xp.empty)((len(sizes), *shape(0)), dtype)
        else:
            images = [kernels.xp.empty(shape(row), dtype) for row in range(len(sizes))]
        table, affine = self._table(), per_frame(self._gain_and_bias(channels), frames, axis=1)
        table[:, TARGET] = addresses(kernels, images)
        copies = self._filter is None and kernels.READS_IN_PLACE
        pixels = pixels if kernels.READS_IN_PLACE else pixels.packed()
        radius, antialias = self._filter or (NEAREST, False)
        for rows, sources, pitches in pixels.load(self.regions):
            table[rows, SOURCE], table[rows, PITCH] = sources, pitches
            factors = affine[:, rows].astype(np.float32, order="C")
            if copies:
                kernels.copy(table[rows], pixels.steps, self._mean, factors, planar, pixels.dtype, dtype)
            else:
                kernels.render(
                    table[rows], pixels.steps, factors, radius, antialias, planar, pixels.dtype, dtype
                )
        return images

    def _table(self) -> Ints:
        """A kernel's table, with the addresses yet to be filled in."""
        table = np.empty((len(self._axes), COLUMNS), np.int64)
        table[:, FLIP], table[:, Y_AXIS:] = self._flip, self._axes.reshape(len(table), -1)
        return np.asarray(per_frame(table, self._pixels.frames))

    def regions(self) -> tuple[Ints, Ints]:
        """The corners of the region of each source image that rendering will read."""
        radius, antialias = self._filter or (NEAREST, False)
        box_start, box_length, size, window_start, window_length = self._axes.transpose(2, 0, 1).copy()
        scale = box_length / size
        reach = radius * (np.maximum(scale, 1) if antialias else 1) + 1
        starts = np.clip(window_start * scale - reach, 0, box_length - 1).astype(np.int64)
        ends = np.clip((window_start + window_length) * scale + reach + 1, 1, box_length).astype(np.int64)
        return box_start + starts, box_start + ends


def _on_some_rows(operation: InPlaceOp, chosen: Ints, images: Any, rows: slice) -> None:
    """Call an operation that numbers only the `chosen` rows, on each run of them that is in `images`."""
    first, stop = chosen.searchsorted([rows.start, rows.stop]).tolist()
    places = (chosen[first:stop] - rows.start).tolist()
    start = 0
    for end, place in enumerate(places, 1):
        if end == len(places) or places[end] != place + 1:
            operation(images[places[start] : place + 1], slice(first + start, first + end))
            start = end


def check_sizes(sizes: Ints) -> None:
    """Every edit that sets a size is checked, so the kernels meet no empty image and no overflow."""
    if sizes.min() < 1:
        raise ValueError(f"an image needs a height and a width of at least 1, not {sizes.min()}")
    areas = np.multiply(sizes[:, 0], sizes[:, 1], dtype=float)
    if areas.max() > MAX_PIXELS:
        height, width = sizes[areas.argmax()]
        raise ValueError(f"the result, {width} by {height}, is over the limit of {MAX_PIXELS:,} pixels")


def _as_float32(pixels: ArrayPixels | ClipPixels) -> ArrayPixels | ClipPixels:
    return pixels.converted(lambda image: image.astype(_FLOAT32, copy=False))


def convert(xp: Any, image: Any, dtype: np.dtype[Any]) -> Any:
    """Floats as `dtype`. For integers they are rounded and clamped."""
    if dtype.kind == "f":
        return image.astype(dtype)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    # As a float, `high` can round up to a value that overflows the integer type.
    return xp.rint(image).astype(np.float64).clip(low, math.nextafter(high + 1, 0)).astype(dtype)
