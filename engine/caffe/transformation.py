"""A `transform_param` as a recipe of built-in transforms, and the images that Caffe lets it take."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace import transforms as T
from headrace.caffe import images
from headrace.caffe.blob import Blob
from headrace.caffe.errors import LayerError, naming
from headrace.caffe.parameters import LocalPath, Unsigned
from headrace.caffe.phase import Phase
from headrace.caffe.shape import Dims


@dataclass(frozen=True)
class TransformationParameter:
    scale: float = 1.0
    mirror: bool = False
    crop_size: Unsigned = 0
    mean_file: LocalPath | None = None
    mean_value: tuple[float, ...] = ()
    force_color: bool = False
    force_gray: bool = False

    def __post_init__(self) -> None:
        if self.mean_file is not None and self.mean_value:
            raise ValueError(
                f"it has both mean_file {self.mean_file!r} and mean_value {[*self.mean_value]}. Keep one."
            )
        if not all(map(math.isfinite, (self.scale, *self.mean_value))):
            raise ValueError(f"scale {self.scale} and mean_value {[*self.mean_value]} must be finite.")


class Transformation(NamedTuple):
    """A layer maps `steps` in its pipeline. A DataTransformer applies them itself."""

    param: TransformationParameter
    mean: NDArray[np.float32]
    steps: list[Any]

    def mode(self) -> images.Mode:
        """The channels that encoded images are decoded to."""
        if self.param.force_color and self.param.force_gray:
            raise LayerError("transform_param has both force_color and force_gray. Keep one.")
        return "BGR" if self.param.force_color else "GRAY" if self.param.force_gray else None

    def row_shape(self, shape: Dims) -> Dims:
        """What becomes of an image of this height, width and channels, if Caffe would take it."""
        (height, width, channels), size = shape, self.param.crop_size
        if size > min(height, width):
            raise LayerError(f"crop_size is {size}, but the image is only {height} high and {width} wide.")
        if self.mean.ndim == 3 and self.mean.shape != shape:
            raise LayerError(
                f"mean_file {self.param.mean_file!r} has the shape {np.moveaxis(self.mean, 2, 0).shape}, "
                f"but must have that of the image before it is cropped, {(channels, height, width)}."
            )
        self.check_mean_values(channels)
        return channels, size or height, size or width

    def check_mean_values(self, channels: int) -> None:
        """There must be at most one, or one for each channel."""
        if len(values := self.param.mean_value) not in (0, 1, channels):
            raise LayerError(
                f"mean_value has {len(values)} numbers, {[*values]}, but the image has {channels} channels. "
                "Give one number, or one for each channel."
            )


def steps_of(param: TransformationParameter, phase: Phase, mean: NDArray[np.float32]) -> list[Any]:
    """From an image to a row of a top."""
    steps: list[Any] = [T.SubtractMean(mean, param.scale)]
    if size := param.crop_size:
        steps.append(T.RandomCrop(size) if phase is Phase.TRAIN else T.CenterCrop(size, round_down=True))
    if param.mirror:
        steps.append(T.RandomFlip())
    return [*steps, T.ChannelsFirst()]


def mean_of(param: TransformationParameter) -> NDArray[np.float32]:
    """The mean values, or the mean file's image as height, width, channel."""
    if (path := param.mean_file) is None:
        return np.array(param.mean_value or 0, np.float32)
    with naming(f"mean_file {path!r}"):
        mean = Blob.from_proto(Path(os.path.expanduser(path)).read_bytes())
        if mean.num_axes() > 4 or not mean.count or not np.isfinite(mean.data).all():
            raise LayerError(f"expected a finite image, but it holds {mean.count} values, of {mean.shape}.")
    first = mean.data.reshape(-1)[: mean.count // mean.num]
    return first.reshape(mean.channels, mean.height, mean.width).transpose(1, 2, 0)
