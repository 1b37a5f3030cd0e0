"""Caffe's DataTransformer, and decoding and resizing that give exactly the pixels of its calls to OpenCV."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from headrace import FormatError
from headrace import transforms as T
from headrace.caffe.blob import Blob
from headrace.caffe.blob_proto import Dims
from headrace.caffe.errors import LayerError, error_prefix
from headrace.caffe.parameters import LocalPath, Phase, Settings, Unsigned, build
from headrace.formats.datums.source import columns_of
from headrace.formats.detect import is_jpeg
from headrace.transforms import codecs

Mode = Literal["BGR", "GRAY"] | None
"""The channels to decode to. None keeps the stored channels, and ignores the EXIF orientation."""

_JPEG_FRAMES = (0xC0, 0xC1, 0xC2)  # Baseline, extended and progressive.


def decode_image(file: bytes, mode: Mode) -> NDArray[Any]:
    """An image file's pixels, indexed height, width, channel.

    `T.DecodeImage` does not match Caffe: it makes a colour PNG grey with another formula, and it applies the
    EXIF orientation of files other than JPEGs.
    """
    import cv2

    flags = {"BGR": cv2.IMREAD_COLOR, "GRAY": cv2.IMREAD_GRAYSCALE, None: cv2.IMREAD_UNCHANGED}[mode]
    if not is_jpeg(file):
        flags |= cv2.IMREAD_IGNORE_ORIENTATION
    elif mode and (frame := codecs.jpeg_frame(file)) and frame.bits == 8 and frame.marker in _JPEG_FRAMES:
        return codecs.decode(file, mode, apply_exif=True)  # It gives the same pixels, and checks in one pass.
    else:
        file = codecs.whole_jpeg(file)
    try:
        image = cv2.imdecode(np.frombuffer(file, np.uint8), flags)
    except cv2.error as error:
        raise FormatError(f"the image is empty, damaged or too large ({error.err}).") from error
    if image is None:
        codecs.decode(file, "UNCHANGED", apply_exif=False)  # For a damaged file, this raises the reason.
        raise FormatError(
            f"OpenCV, with which Caffe decodes, cannot read this kind of {codecs.type_of(file)} image. "
            "Convert it, or read it with a Pipeline and DecodeImage."
        )
    if image.dtype != np.uint8:
        raise FormatError(f"the image holds {image.dtype} values, not bytes. Set force_color or force_gray.")
    return np.atleast_3d(image)


def resize_image(image: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    """OpenCV's linear resize. `T.Resize` can differ from it by one level."""
    import cv2

    return np.atleast_3d(cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR))


def as_bitmap(image: NDArray[Any]) -> bytes:
    """The image as a BMP file, which is lossless and quick to decode."""
    import cv2

    return cv2.imencode(".bmp", image)[1].tobytes()


def jpeg_shape(file: Any, mode: Mode) -> tuple[int, int, int] | None:
    """The decoded shape of an ordinary JPEG, ignoring its EXIF orientation. None for anything else."""
    frame = codecs.jpeg_frame(file) if is_jpeg(file) else None
    if frame is None or frame.marker not in _JPEG_FRAMES:
        return None
    return frame.height, frame.width, 1 if mode == "GRAY" or (mode is None and frame.components == 1) else 3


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


class Transformation:
    """A `transform_param` as built-in transforms, `steps`, with Caffe's checks on the images.

    A data layer maps `steps` in its pipeline. A DataTransformer calls them directly.
    """

    def __init__(self, param: TransformationParameter, phase: Phase) -> None:
        self.param, self.mean = param, _read_mean(param)
        self.steps: list[Any] = [T.SubtractMean(self.mean, param.scale)]
        if size := param.crop_size:
            crop = T.RandomCrop(size) if phase is Phase.TRAIN else T.CenterCrop(size, round_down=True)
            self.steps.append(crop)
        if param.mirror:
            self.steps.append(T.RandomFlip())
        self.steps.append(T.ChannelsFirst())

    def mode(self) -> Mode:
        """The channels that encoded images are decoded to."""
        if self.param.force_color and self.param.force_gray:
            raise LayerError("transform_param has both force_color and force_gray. Keep one.")
        return "BGR" if self.param.force_color else "GRAY" if self.param.force_gray else None

    def row_shape(self, shape: Dims) -> Dims:
        """The channels, height and width after the steps, for an image of this height, width and channels.

        It raises where Caffe would abort.
        """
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
        """Raise unless `mean_value` has at most one number, or one for each channel."""
        if len(values := self.param.mean_value) not in (0, 1, channels):
            raise LayerError(
                f"mean_value has {len(values)} numbers, {[*values]}, but the image has {channels} channels. "
                "Give one number, or one for each channel."
            )


def _read_mean(param: TransformationParameter) -> NDArray[np.float32]:
    """The mean values, or the mean file's image as height, width, channel."""
    if (path := param.mean_file) is None:
        return np.array(param.mean_value or 0, np.float32)
    with error_prefix(f"mean_file {path!r}"):
        mean = Blob.from_proto(Path(os.path.expanduser(path)).read_bytes())
        if mean.num_axes() > 4 or not mean.count or not np.isfinite(mean.data).all():
            raise LayerError(f"expected a finite image, but it holds {mean.count} values, of {mean.shape}.")
    first = mean.data.reshape(-1)[: mean.count // mean.num]
    return first.reshape(mean.channels, mean.height, mean.width).transpose(1, 2, 0)


class DataTransformer:
    """Subtracts a mean, scales, crops and mirrors, as a layer's `transform_param` does.

    Args:
        param: A dict of the fields of `transform_param`: `scale`, `mirror`, `crop_size`, `mean_file`,
            `mean_value`, and for encoded Datums `force_color` and `force_gray`.
        phase: "TRAIN" crops at random, and "TEST" at the centre.
        seed: Fixes the random crops and mirrors.
        **fields: The same fields as keywords, in place of `param`.

    Raises:
        ValueError: A field is unknown or invalid, or there is both a `mean_file` and a `mean_value`.

    Example:
        >>> from headrace import caffe
        >>> transformer = caffe.DataTransformer(crop_size=2, mean_value=1, scale=0.5)
        >>> transformer.transform(np.full((4, 4), 9, np.uint8)).tolist()
        [[[[4.0, 4.0], [4.0, 4.0]]]]
    """

    def __init__(self, param: Any = None, phase: Any = "TRAIN", *, seed: int = 0, **fields: Any) -> None:
        if param is not None and fields:
            raise ValueError("pass the fields as a dict or as keywords, not both")
        try:
            self.param = build(TransformationParameter, param or fields, name="transform_param")
        except ValueError as error:
            raise LayerError(str(error)) from None
        self.phase = build(Settings, {"phase": phase}, name="DataTransformer").phase
        self._seed, self._calls = seed % 2**64, 0  # Together they fix the next random draws.
        self._transformation = Transformation(self.param, self.phase)

    def infer_blob_shape(self, source: Any) -> Dims:
        """The shape that `transform(source)` would return."""
        return self._shape_of(self._images(source))

    def transform(self, source: Any, blob: Blob | None = None) -> NDArray[np.float32]:
        """Transform images into a float32 array, indexed row, channel, height, width.

        Args:
            source: A Datum (its bytes, its message, or a sample of `formats.Datums`), an image indexed
                height, width, channel, a list of those, or a Blob. As in Caffe, all the rows of a Blob get
                the same crop and mirror.
            blob: If given, the result is also written to its first rows. An empty Blob is reshaped.

        Raises:
            ValueError: An image does not fit the crop or the mean, the results differ in shape, or they do
                not fit `blob`.
        """
        pixels = self._images(source)
        result = np.empty(self._shape_of(pixels), np.float32)
        for row, image in enumerate(pixels):
            rng = np.random.default_rng([self._seed, self._calls, 0 if isinstance(source, Blob) else row])
            for step in self._transformation.steps:
                image = step(image, rng)
            result[row] = image
        if blob is not None:
            if not blob.count:
                blob.reshape(result.shape)
            if blob.shape[1:] != result.shape[1:] or blob.num < len(result):
                raise LayerError(f"the result's shape {result.shape} does not fit a Blob of {blob.shape}.")
            blob.data[: len(result)] = result
        self._calls += 1
        return result

    def _images(self, source: Any) -> list[NDArray[Any]]:
        if isinstance(source, Blob):
            legacy = source.num, source.channels, source.height, source.width
            return list(source.cpu_data().reshape(legacy).transpose(0, 2, 3, 1)) if source.count else []
        several = isinstance(source, list | tuple) or getattr(source, "ndim", 0) == 4
        return [self._image(item) for item in (source if several else [source])]

    def _image(self, item: Any) -> NDArray[Any]:
        image = item if isinstance(item, np.ndarray) else as_sample(item)["image"]
        if isinstance(image, bytes):
            return decode_image(image, self._transformation.mode())
        if np.ndim(image) not in (2, 3) or not np.size(image):
            raise LayerError(
                f"an image is height, width and perhaps channel, not of shape {np.shape(image)}."
            )
        return np.atleast_3d(image)

    def _shape_of(self, pixels: list[NDArray[Any]]) -> Dims:
        shapes = sorted({self._transformation.row_shape(image.shape) for image in pixels})
        if len(shapes) != 1:
            raise LayerError(f"expected images that come out in one shape, but their shapes are {shapes}.")
        return len(pixels), *shapes[0]


def as_sample(datum: Any) -> Mapping[str, Any]:
    """A Datum, as `formats.Datums` would give it."""
    if hasattr(datum, "SerializeToString"):
        datum = datum.SerializeToString()
    if isinstance(datum, bytes | bytearray | memoryview):
        return {name: column[0] for name, column in columns_of([bytes(datum)]).items()}
    if not isinstance(datum, Mapping) or "image" not in datum:
        raise LayerError(f"expected a Datum's bytes or message, or a dict with an image, not {datum!r:.60}.")
    return datum
