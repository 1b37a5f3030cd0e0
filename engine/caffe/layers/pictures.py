"""What `Data` and `ImageData` share: from files or pixels to transformed rows."""

from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace import Pipeline, formats
from headrace import transforms as T
from headrace.caffe import images
from headrace.caffe.errors import LayerError
from headrace.caffe.layer import Blobs
from headrace.caffe.layers.feed import Feed
from headrace.caffe.layers.stored import StoredDataLayer
from headrace.caffe.transformation import Transformation


class PictureLayer(StoredDataLayer):
    """A layer whose first top has images, and whose second has their labels."""

    def _serve(
        self, source: formats.Source, order: Pipeline, pictures: "Pictures", batch_size: int, top: Blobs
    ) -> None:
        """`order` is an endless pipeline over `source`."""
        self._source, self._samples = source, self._in_turn(order).map(*pictures.steps)
        for blob, shape in zip(top, [pictures.row_shape, ()], strict=False):
            blob.reshape(batch_size, *shape)

    def _new_feed(self, top: Blobs) -> Feed:
        return _PictureFeed(self._title, self._pipeline(top), self._source, self._samples, top[0].shape[0])


class _PictureFeed(Feed):
    """Names the records whose shapes keep them from being batched."""

    def __init__(
        self, title: str, batches: Pipeline, source: formats.Source, samples: Pipeline, batch_size: int
    ) -> None:
        super().__init__(title, batches)
        self._source, self._samples, self._batch_size = source, samples, batch_size

    def _fetch(self) -> Any:
        try:
            return super()._fetch()
        except ValueError:  # The batcher's, which names no record. So read the batch's samples again.
            with self._samples.open(state=self.state) as run:
                shapes = [(sample["image"].shape, run.ids[0]) for sample in islice(run, self._batch_size)]
            if not (odd := [found for found in shapes if found[0] != shapes[0][0]]):
                raise
            first, other = (f"{shape} in {self._source.key(int(n))}" for shape, n in (shapes[0], odd[0]))
            raise LayerError(
                f"a batch's shapes differ: {first}, but {other}. Set crop_size, resize the images, or use "
                "batch_size 1. For channels, set force_color or force_gray."
            ) from None


class Pictures:
    """Readies a chunk's images for `steps`, and refuses those that Caffe would.

    If the `first` is a JPEG, the steps decode only the region that is cropped. They then need a file for
    every image, so the few that are no such JPEG are decoded here and handed on as bitmaps.
    """

    def __init__(
        self,
        transformation: Transformation,
        first: Any,
        mode: images.Mode,
        *,
        size: tuple[int, int] | None = None,
        may_vary: bool = False,
    ) -> None:
        """`size` is the height and width to resize to. With `may_vary`, images may differ in channels."""
        self._transformation, self._mode, self._size = transformation, mode, size
        self.row_shape = transformation.row_shape(self._pixels(first).shape)
        self._fused = images.jpeg_shape(first, mode) is not None and not size and not may_vary
        self.steps = transformation.steps
        if self._fused:
            channels = "GRAY" if self.row_shape[0] == 1 else "BGR"
            self.steps = [T.DecodeImage(channels, apply_exif=mode is not None), *self.steps]

    def __call__(self, column: Any, labels: Any) -> dict[str, Any]:
        if self._fused:
            column = [self._file(image) for image in column]
        elif isinstance(column, np.ndarray):
            self._transformation.row_shape(column.shape[1:])
        else:
            if bytes in map(type, column):
                column = [self._pixels(image) for image in column]
            for shape in {image.shape for image in column}:
                self._transformation.row_shape(shape)
        return {"image": column, "label": np.array(labels, np.float32)}

    def _pixels(self, image: Any) -> NDArray[Any]:
        pixels = images.decode(image, self._mode) if isinstance(image, bytes) else image
        return images.resize(pixels, *self._size) if self._size else pixels

    def _file(self, image: Any) -> Any:
        if shape := images.jpeg_shape(image, self._mode):
            with suppress(LayerError):  # It may fit once EXIF has turned it.
                if self._transformation.row_shape(shape)[0] == self.row_shape[0]:
                    return image
        pixels = self._pixels(image)
        if self._transformation.row_shape(pixels.shape)[0] != self.row_shape[0] or pixels.dtype != np.uint8:
            raise LayerError(
                f"the image has {pixels.shape[2]} channels of {pixels.dtype}, but the first has "
                f"{self.row_shape[0]} of uint8. For encoded images, set force_color or force_gray."
            )
        return images.as_bitmap(pixels)
