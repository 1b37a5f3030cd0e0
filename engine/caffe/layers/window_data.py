"""`type: "WindowData"`: R-CNN's windows, cut from their images."""

import hashlib
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from headrace import FormatError, Pipeline, formats
from headrace.caffe import images
from headrace.caffe.layer import Blobs, register_layer
from headrace.caffe.layers.stored import StoredDataLayer
from headrace.caffe.layers.text import path_of
from headrace.caffe.layers.window_file import read_windows
from headrace.caffe.layers.window_warp import warp
from headrace.caffe.parameters import LocalPath, Positive, Unsigned
from headrace.caffe.transformer import transformation_of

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
    """Sample 2n is window n, and 2n + 1 its mirror image. Padding makes that more than a flip."""

    def __init__(self, param: WindowDataParameter, mean: NDArray[np.float32], world_size: int) -> None:
        self._param, self._mean = param, mean
        names, self.windows = read_windows(param.source)
        start = os.getcwd()
        self._paths = [path_of(start, param.root_folder + name) for name in names]
        self._cache = {path: Path(path).read_bytes() for path in self._paths if param.cache_images}
        self.is_foreground = self.windows["overlap"] >= np.float32(param.fg_threshold)
        self.is_background = ~self.is_foreground & (self.windows["overlap"] < np.float32(param.bg_threshold))
        self.labels = self.windows["label"] * self.is_foreground
        # A position counts whole batches of all ranks, so it would mean nothing with another size of them.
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
            image, box = images.decode(file, "BGR"), self.windows["box"][index // 2].tolist()
            pixels, top, left = warp(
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
class WindowDataLayer(StoredDataLayer):
    """Windows drawn at random and warped to `crop_size`: first the background, with label 0, then objects.

    It takes `source`, `batch_size`, `fg_threshold`, `bg_threshold`, `fg_fraction`, `context_pad`,
    `crop_mode`, `scale`, `cache_images`, `root_folder`, and `transform_param`'s crop, mirror and mean.
    """

    messages = {"window_data_param": WindowDataParameter}  # noqa: RUF012
    window_data_param: WindowDataParameter
    _tops = (2,)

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
        self._samples = self._in_turn(Pipeline(source, seed=self.seed).sample(draw)).repeat()

    def _groups(self, source: _Windows) -> list[tuple[NDArray[Any], int]]:
        """The windows of each kind, and how many of them all the ranks take for a batch."""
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
        """Planes of the crop's size."""
        transformation = transformation_of(self.data_transformer)
        transformation.check_mean_values(3)
        if (mean := transformation.mean).ndim == 3:
            (height, width, channels), start = mean.shape, (mean.shape[1] - size) // 2  # On both axes.
            if channels != 3 or start < 0 or start + size > height:
                raise self._error(
                    f"mean_file has the shape {(channels, height, width)}, but needs 3 channels, and room "
                    f"for crop_size, {size}, at its centre."
                )
            mean = mean[start : start + size, start : start + size]
        return np.broadcast_to(mean, (size, size, 3)).transpose(2, 0, 1).copy()


def _draw(groups: list[tuple[NDArray[Any], int]], mirror: bool, _: int, rng: np.random.Generator) -> Any:
    windows = np.concatenate([rng.choice(group, count) for group, count in groups])
    return 2 * windows + rng.integers(1 + mirror, size=len(windows))
