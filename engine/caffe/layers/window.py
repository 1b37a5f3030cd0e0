"""The `WindowData` layer: R-CNN's windows, cut from their images.

For each image, a window file has `#` and the image's number, the path, the channels, height and width, and
the count of windows. A line for each window follows: its class, overlap and inclusive corners x1, y1, x2, y2.
"""

import hashlib
import logging
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace import FormatError, Pipeline, formats
from headrace.caffe.errors import LayerError
from headrace.caffe.layer import Blobs, register_layer
from headrace.caffe.layers.base import SourceDataLayer, lines_of, path_of
from headrace.caffe.parameters import LocalPath, Positive, Unsigned
from headrace.caffe.transformer import decode_image, resize_image
from headrace.formats import urls

_log = logging.getLogger("headrace")


@dataclass(frozen=True)
class WindowDataParameter:
    source: LocalPath
    batch_size: Positive
    scale: float = 1.0
    fg_threshold: float = 0.5
    bg_threshold: float = 0.5
    fg_fraction: float = 0.25
    context_pad: Unsigned = 0
    crop_mode: Literal["warp", "square"] = "warp"
    cache_images: bool = False
    root_folder: LocalPath = ""

    def __post_init__(self) -> None:
        if not 0 <= self.fg_fraction <= 1:
            raise ValueError(f"fg_fraction must be from 0 to 1, not {self.fg_fraction}.")


class _Windows(formats.Source):
    """Sample 2n is window n, and 2n + 1 is its mirror image, whose padding is not an exact flip."""

    stateless = immutable = fresh_columns = True

    def __init__(self, param: WindowDataParameter, mean: NDArray[np.float32], world_size: int) -> None:
        self._param, self._mean = param, mean
        names, self.windows = _read_windows(param.source)
        start = os.getcwd()
        self._paths = [path_of(start, param.root_folder + name) for name in names]
        self._cache = {path: Path(path).read_bytes() for path in self._paths if param.cache_images}
        self.is_foreground = self.windows["overlap"] >= np.float32(param.fg_threshold)
        self.is_background = ~self.is_foreground & (self.windows["overlap"] < np.float32(param.bg_threshold))
        self.labels = self.windows["label"] * self.is_foreground
        # A saved position assumes this batch size and world size, so the fingerprint includes both.
        digest = hashlib.sha256(repr([*map(os.path.basename, names)]).encode())
        for column in ("label", "overlap", "box", "image"):
            digest.update(self.windows[column].tobytes())
        self._fingerprint = f"{digest.hexdigest()[:16]}, for {world_size} x {param.batch_size} at a time"

    def __len__(self) -> int:
        return 2 * len(self.windows)

    def locate(self, ids: Any) -> Sequence[formats.Extent]:
        return [formats.Extent(self._paths[image]) for image in self.windows["image"][ids // 2].tolist()]

    def read(self, extents: Sequence[formats.Extent]) -> Sequence[bytes]:
        return [self._cache[str(file)] for file, *_ in extents] if self._cache else super().read(extents)

    def parse(self, records: Sequence[bytes], ids: Any) -> Any:
        param, size = self._param, self._mean.shape[-1]
        crops = np.zeros((len(ids), *self._mean.shape), np.float32)
        for crop, file, index in zip(crops, records, ids.tolist(), strict=True):
            image, box = decode_image(file, "BGR"), self.windows["box"][index // 2].tolist()
            pixels, top, left = _warp(
                image, box, size, param.context_pad, param.crop_mode == "square", index % 2
            )
            place = np.s_[:, top : top + pixels.shape[0], left : left + pixels.shape[1]]
            np.subtract(pixels.transpose(2, 0, 1), self._mean[place], out=crop[place])
            crop[place] *= np.float32(param.scale)
        return {"image": crops, "label": self.labels[ids // 2].astype(np.float32)}

    def key(self, index: int) -> str:
        window = self.windows[index // 2]
        return f"{self._param.source}, line {window['line']} ({self._paths[window['image']]})"

    def fingerprint(self) -> str:
        return self._fingerprint


@register_layer("WindowData")
class WindowDataLayer(SourceDataLayer):
    """`type: "WindowData"`: random windows of images, warped to `crop_size`, and their classes.

    A batch has background windows first, with the label 0, and then objects.

    Args:
        source: R-CNN's window file.
        batch_size: The windows in a batch.
        fg_threshold: The least overlap of an object. The default is 0.5.
        bg_threshold: A background window's overlap is below this. The default is 0.5.
        fg_fraction: The share of a batch that is objects. The default is 0.25.
        context_pad: The pixels of context on each side of a window, after the warp.
        crop_mode: "warp", or "square" to make each window square first.
        scale: A factor for the pixels, applied after the mean is subtracted.
        cache_images: Whether to keep the image files in memory.
        root_folder: A prefix for each path.
        **options: As for `BasePrefetchingDataLayer`. The `scale` of `transform_param` is ignored.

    Example:
        >>> from PIL import Image
        >>> from headrace import caffe
        >>> Image.new("RGB", (32, 32)).save("a.png")
        >>> with open("windows.txt", "w") as file:
        ...     print("# 0 a.png 3 32 32 2", file=file)
        ...     print("7 0.9 0 0 15 15", file=file)
        ...     print("0 0.1 8 8 31 31", file=file)
        >>> top = [caffe.Blob(), caffe.Blob()]
        >>> with caffe.WindowDataLayer(source="windows.txt", batch_size=4, crop_size=8) as layer:
        ...     layer.setup([], top)
        ...     layer.forward([], top)
        >>> top[0].shape, top[1].data.tolist()
        ((4, 3, 8, 8), [0.0, 0.0, 0.0, 7.0])
    """

    messages = {"window_data_param": WindowDataParameter}  # noqa: RUF012
    window_data_param: WindowDataParameter
    _top_counts = (2,)

    def data_layer_setup(self, bottom: Blobs, top: Blobs) -> None:
        """Read the window file, sort its windows by their overlap, and shape the tops."""
        param, size = self.window_data_param, self.transform_param.crop_size
        if size <= 2 * param.context_pad:
            raise self._error(
                f"crop_size is {size}, but must be over twice context_pad, {param.context_pad}."
            )
        if self.transform_param.scale != 1:
            _log.warning("%s ignores transform_param.scale, as Caffe's does.", self._title)
        top[0].reshape(param.batch_size, 3, size, size)
        top[1].reshape(param.batch_size)
        source = _Windows(param, self._mean(size), self.world_size)
        if len(bad := source.windows[source.is_foreground & (source.labels < 1)]):
            raise FormatError(
                f"{param.source}, line {bad[0]['line']}: the overlap {bad[0]['overlap']:g} reaches "
                f"fg_threshold, {param.fg_threshold}, so the class must be above 0, not {bad[0]['label']}."
            )
        used = source.labels[source.is_foreground | source.is_background]
        for label, count in ({0: 0} | dict(zip(*np.unique(used, return_counts=True), strict=True))).items():
            _log.info("%s: class %d has %d samples", self._title, label, count)
        draw = partial(_draw, self._groups(source), self.transform_param.mirror)
        self._samples = self._shard(Pipeline(source, seed=self.seed).sample(draw)).repeat()

    def _groups(self, source: _Windows) -> list[tuple[NDArray[Any], int]]:
        """For background and then objects: the windows' numbers, and how many all ranks take per batch."""
        param, groups = self.window_data_param, []
        objects = int(np.float32(param.batch_size) * np.float32(param.fg_fraction))
        for chosen, count, rule in (
            (source.is_background, param.batch_size - objects, f"below bg_threshold, {param.bg_threshold}"),
            (source.is_foreground, objects, f"of at least fg_threshold, {param.fg_threshold}"),
        ):
            if count and not chosen.any():
                raise self._error(
                    f"with fg_fraction {param.fg_fraction}, a batch needs {count} windows with an overlap "
                    f"{rule}, but {param.source} has none."
                )
            groups.append((np.flatnonzero(chosen), count * self.world_size))
        return groups

    def _mean(self, size: int) -> NDArray[np.float32]:
        """The mean to subtract from a crop, indexed channel, height, width."""
        transformation = self.data_transformer._transformation
        transformation.check_mean_values(3)
        if (mean := transformation.mean).ndim == 3:
            height, width, channels = mean.shape
            start = (width - size) // 2  # Caffe uses the width's offset on both axes.
            if channels != 3 or start < 0 or start + size > height:
                raise self._error(
                    f"mean_file has the shape {(channels, height, width)}, but needs 3 channels, and room "
                    f"for crop_size, {size}, at its centre."
                )
            mean = mean[start : start + size, start : start + size]
        return np.broadcast_to(mean, (size, size, 3)).transpose(2, 0, 1).copy()


def _draw(groups: list[tuple[NDArray[Any], int]], mirror: bool, _: int, rng: np.random.Generator) -> Any:
    """The sample numbers for one batch on every rank."""
    windows = np.concatenate([rng.choice(group, count) for group, count in groups])
    return 2 * windows + rng.integers(1 + mirror, size=len(windows))


_LINE = np.dtype([("label", "<i4"), ("overlap", "<f4"), ("box", "<i4", 4)])
_WINDOW = np.dtype([*_LINE.descr, ("image", "<i4"), ("line", "<i8")])


def _read_windows(file: str) -> tuple[list[str], NDArray[Any]]:
    """The images' paths, and a record array with each window's label, overlap, box, image and line."""
    paths: list[str] = []
    windows = []
    with closing(lines_of(file)) as lines:
        reader = _WindowFileReader(file, lines)
        while reader.has_more():
            if (mark := reader.word("#")) != "#":
                raise reader.error(
                    f"expected '# {len(paths)}' to start an image, not {mark!r:.60}. "
                    "Is the count of windows before it too low?"
                )
            # Caffe uses this number as an index into the file's images, so any other gives the wrong one.
            if (index := reader.number("the image's number")) != len(paths):
                raise reader.error(f"images are numbered from 0, so expected {len(paths)}, not {index}.")
            paths.append(reader.path())
            if (channels := reader.number("the number of channels")) != 3:
                raise reader.error(f"images are read in colour, so expected 3 channels, not {channels}.")
            reader.number("the height")
            reader.number("the width")
            windows.append(reader.windows(reader.number("the count of windows"), index))
    if not paths:
        raise FormatError(f"{file}: the window file is empty.")
    return paths, np.concatenate(windows)


class _WindowFileReader:
    def __init__(self, file: str, lines: Iterator[tuple[int, str]]) -> None:
        self._file, self._lines = file, lines
        self._number, self._rest = 0, ""

    def error(self, message: str) -> FormatError:
        return FormatError(f"{self._file}, line {self._number}: {urls.scrubbed(message)}")

    def has_more(self) -> bool:
        if not self._rest:
            self._number, self._rest = next(self._lines, (self._number, ""))
        return bool(self._rest)

    def word(self, what: str) -> str:
        if not self.has_more():
            raise self.error(f"the file ends before {what}.")
        word, self._rest = [*self._rest.split(None, 1), ""][:2]
        return word

    def number(self, what: str) -> int:
        if not (word := self.word(what)).isdecimal() or len(word) > 9:
            raise self.error(f"expected {what}, a whole number, not {word!r:.60}.")
        return int(word)

    def path(self) -> str:
        """The next word, if only numbers follow it. Otherwise the rest of the line, as a path with spaces."""
        line = self._rest if self.has_more() else ""
        try:
            urls.check_local(line, "the image")
        except ValueError as error:
            raise self.error(str(error)) from None
        word = self.word("the image's path")
        if all(part.replace(".", "").isdecimal() for part in self._rest.split()):
            return word
        self._rest = ""
        return line

    def windows(self, count: int, image: int) -> NDArray[Any]:
        lines = [(self._number, self._rest)] if self._rest and count else []
        self._rest = "" if lines else self._rest
        lines += islice(self._lines, count - len(lines))
        windows = np.empty(len(lines), _WINDOW)
        if lines:
            windows[list(_LINE.names or ())] = self._parse(lines, count)
            windows["image"], windows["line"] = image, [number for number, _ in lines]
            self._number = lines[-1][0]
        if len(lines) < count:
            raise self.error(f"the file ends after {len(lines)} of this image's {count} windows.")
        return windows

    def _parse(self, lines: list[tuple[int, str]], count: int) -> NDArray[Any]:
        try:
            windows = np.loadtxt([line for _, line in lines], _LINE, comments=None, ndmin=1)
            if np.isfinite(windows["overlap"]).all():
                return windows
        except ValueError:
            pass
        # Bisect to find the first bad line.
        for half in (lines[: len(lines) // 2], lines[len(lines) // 2 :]) if len(lines) > 1 else ():
            self._parse(half, count)
        self._number, line = lines[0]
        raise self.error(
            f"expected one of this image's {count} windows, as `class overlap x1 y1 x2 y2` with spaces "
            f"between and whole numbers but for the overlap, not {line!r:.200}."
        )


class _Span(NamedTuple):
    """Along one axis: the pixels to take, and the length and the padding that they get in the crop."""

    start: int
    stop: int
    length: int
    before: int = 0
    after: int = 0


def _warp(
    image: NDArray[Any], box: list[int], size: int, context_pad: int, square: bool, mirror: bool
) -> tuple[NDArray[Any], int, int]:
    """Cut out and resize a window, with Caffe's float32 arithmetic and rounding.

    Returns the pixels, and their top and left in a crop of `size`. The rest of the crop is outside the image.
    """
    (x1, y1, x2, y2), (height, width, _) = box, image.shape
    down, across = _Span(y1, y2 + 1, size), _Span(x1, x2 + 1, size)
    if context_pad or square:
        lengths = y2 - y1 + 1, x2 - x1 + 1
        growth = np.float32(size) / np.float32(size - 2 * context_pad)
        down, across = (
            _widened(span, np.float32((max(lengths) if square else length) / 2) * growth, limit, size)
            for span, length, limit in zip((down, across), lengths, (height, width), strict=True)
        )
    top, left = down.before, across.after if mirror else across.before
    rows, columns = min(down.length, size - top), min(across.length, size - left)
    inside = 0 <= down.start < down.stop <= height and 0 <= across.start < across.stop <= width
    if not inside or min(rows, columns) < 1:
        raise LayerError(f"the window {box} is empty, or not inside its image of {width} by {height}.")
    pixels = resize_image(image[down.start : down.stop, across.start : across.stop], rows, columns)
    return pixels[:, ::-1] if mirror else pixels, top, left


def _widened(span: _Span, reach: np.float32, limit: int, size: int) -> _Span:
    """The span grown to `reach` on each side of its centre, and clipped to an image of `limit` pixels."""
    centre = np.float32((span.start + span.stop) / 2)
    start, stop = _round(centre - reach), _round(centre + reach) + 1
    before, after = max(-start, 0), max(stop - limit, 0)
    scale = np.float32(size) / np.float32(max(stop - start, 1))
    lengths = (stop - start - before - after, before, after)
    return _Span(start + before, stop - after, *(_round(np.float32(length) * scale) for length in lengths))


def _round(value: np.float32) -> int:
    """Round halves away from zero, as C does."""
    return int(math.copysign(math.floor(abs(float(value)) + 0.5), value))
