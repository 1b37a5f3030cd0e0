"""Caffe's DataTransformer, which transforms Datums and images outside any pipeline."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.caffe import images
from headrace.caffe.blob import Blob
from headrace.caffe.errors import LayerError
from headrace.caffe.parameters import build
from headrace.caffe.phase import NetState
from headrace.caffe.shape import Dims
from headrace.caffe.transformation import Transformation, TransformationParameter, mean_of, steps_of
from headrace.formats.datums.source import columns_of


class DataTransformer:
    """Crops, mirrors, subtracts a mean and scales. The fields of `param` can also be keywords.

    They are `scale`, `mirror`, `crop_size` (random in TRAIN, central in TEST), `mean_file`, `mean_value`,
    and for encoded Datums `force_color` and `force_gray`.
    """

    def __init__(self, param: Any = None, phase: Any = "TRAIN", *, seed: int = 0, **fields: Any) -> None:
        if param is not None and fields:
            raise ValueError("pass the fields as a dict or as keywords, not both")
        try:
            self.param = build(TransformationParameter, param or fields, name="transform_param")
        except ValueError as error:
            raise LayerError(str(error)) from None
        self.phase = build(NetState, {"phase": phase}, name="DataTransformer").phase
        self._seed, self._calls = seed % 2**64, 0
        self._mean = mean_of(self.param)
        self._steps = steps_of(self.param, self.phase, self._mean)

    def infer_blob_shape(self, source: Any) -> Dims:
        """The shape of `transform(source)`."""
        return self._shape_of(self._images(source))

    def transform(self, source: Any, blob: Blob | None = None) -> NDArray[np.float32]:
        """Number, channel, height, width. It is also written to the first rows of `blob`, if one is given.

        `source` is a Datum (its bytes, its message, or a sample of `formats.Datums`), an image indexed
        height, width, channel, a list of those, or a Blob. As in Caffe, a Blob's rows share one draw.
        """
        pixels = self._images(source)
        result = np.empty(self._shape_of(pixels), np.float32)
        for row, image in enumerate(pixels):
            rng = np.random.default_rng([self._seed, self._calls, 0 if isinstance(source, Blob) else row])
            for step in self._steps:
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
            return images.decode(image, transformation_of(self).mode())
        if np.ndim(image) not in (2, 3) or not np.size(image):
            raise LayerError(
                f"an image is height, width and perhaps channel, not of shape {np.shape(image)}."
            )
        return np.atleast_3d(image)

    def _shape_of(self, pixels: list[NDArray[Any]]) -> Dims:
        shapes = sorted({transformation_of(self).row_shape(image.shape) for image in pixels})
        if len(shapes) != 1:
            raise LayerError(f"expected images that come out in one shape, but their shapes are {shapes}.")
        return len(pixels), *shapes[0]


# For the layers. As methods, these would be public names.


def transformation_of(transformer: DataTransformer) -> Transformation:
    """All of it but its draws."""
    return Transformation(transformer.param, transformer._mean, transformer._steps)


def calls_of(transformer: DataTransformer) -> int:
    """How often it has transformed. With its seed, that fixes its next draws."""
    return transformer._calls


def set_calls(transformer: DataTransformer, calls: int) -> None:
    """Go on from what `calls_of` gave."""
    transformer._calls = calls


def as_sample(datum: Any) -> Mapping[str, Any]:
    """A Datum, as `formats.Datums` would give it."""
    if hasattr(datum, "SerializeToString"):
        datum = datum.SerializeToString()
    if isinstance(datum, bytes | bytearray | memoryview):
        return {name: column[0] for name, column in columns_of([bytes(datum)]).items()}
    if not isinstance(datum, Mapping) or "image" not in datum:
        raise LayerError(f"expected a Datum's bytes or message, or a dict with an image, not {datum!r:.60}.")
    return datum
