"""The layers of labelled images."""

import enum
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace import Pipeline, formats
from headrace import transforms as T
from headrace.caffe.blob_proto import checked_count
from headrace.caffe.errors import LayerError, naming
from headrace.caffe.layer import Blobs, register_layer
from headrace.caffe.layers.base import StoredDataLayer, path_of
from headrace.caffe.layers.feed import Feed
from headrace.caffe.parameters import LocalPath, Positive, Unsigned
from headrace.caffe.transformer import (
    Mode,
    Transformation,
    as_bitmap,
    decode_image,
    jpeg_shape,
    resize_image,
    transformation_of,
)
from headrace.formats import urls
from headrace.formats.datums.source import columns_of
from headrace.formats.label_table import NUMBERS, LineError, Row, quoted
from headrace.formats.paths import PackedStrings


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
        mode: Mode,
        *,
        size: tuple[int, int] | None = None,
        may_vary: bool = False,
    ) -> None:
        """`size` is the height and width to resize to. With `may_vary`, images may differ in channels."""
        self._transformation, self._mode, self._size = transformation, mode, size
        self.row_shape = transformation.row_shape(self._pixels(first).shape)
        self._fused = jpeg_shape(first, mode) is not None and not size and not may_vary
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
        pixels = decode_image(image, self._mode) if isinstance(image, bytes) else image
        return resize_image(pixels, *self._size) if self._size else pixels

    def _file(self, image: Any) -> Any:
        if shape := jpeg_shape(image, self._mode):
            with suppress(LayerError):  # It may fit once EXIF has turned it.
                if self._transformation.row_shape(shape)[0] == self.row_shape[0]:
                    return image
        pixels = self._pixels(image)
        if self._transformation.row_shape(pixels.shape)[0] != self.row_shape[0] or pixels.dtype != np.uint8:
            raise LayerError(
                f"the image has {pixels.shape[2]} channels of {pixels.dtype}, but the first has "
                f"{self.row_shape[0]} of uint8. For encoded images, set force_color or force_gray."
            )
        return as_bitmap(pixels)


class Backend(enum.Enum):
    LEVELDB = 0
    LMDB = 1


@dataclass(frozen=True)
class DataParameter:
    source: LocalPath
    batch_size: Positive
    backend: Backend | None = None


class _Datums(formats.Datums):
    pictures: Pictures | None = None

    def parse(self, records: Sequence[bytes], ids: Any) -> Any:
        columns = columns_of(records)
        return columns if self.pictures is None else self.pictures(columns["image"], columns["label"])


@register_layer("Data")
class DataLayer(PictureLayer):
    """Raw, float or encoded Datums in the order of their keys, round and round. A second top has the labels.

    It takes `source`, `batch_size`, `backend` (as a keyword, it can be left out) and `transform_param`.
    """

    messages = {"data_param": DataParameter}  # noqa: RUF012
    data_param: DataParameter

    def data_layer_setup(self, bottom: Blobs, top: Blobs) -> None:
        """Open the database, and shape the tops by its first Datum."""
        param, datums = self.data_param, _Datums(self.data_param.source)
        if param.backend is not None and param.backend.name != (found := datums.backend.upper()):
            raise self._error(
                f"data_param.backend is {param.backend.name} (the default is LEVELDB), but {param.source!r} "
                f"is in {found} format. Write `backend: {found}`."
            )
        try:
            first = datums[0]["image"]
        except IndexError:
            raise self._error(f"data_param.source, {param.source!r}, has no records.") from None
        transformation = transformation_of(self.data_transformer)
        with naming(str(datums.key(0))):
            forced = self.transform_param.force_color != self.transform_param.force_gray
            mode = transformation.mode() if forced or isinstance(first, bytes) else None
            may_vary = mode is None and param.batch_size == 1
            datums.pictures = pictures = Pictures(transformation, first, mode, may_vary=may_vary)
        self._serve(datums, Pipeline(datums, seed=self.seed).repeat(), pictures, param.batch_size, top)


@dataclass(frozen=True)
class ImageDataParameter:
    source: str = field(repr=False)  # It may be a URL with a secret.
    batch_size: Positive = 1
    rand_skip: Unsigned = 0
    shuffle: bool = False
    new_height: Unsigned = 0
    new_width: Unsigned = 0
    is_color: bool = True
    root_folder: LocalPath = ""

    def __post_init__(self) -> None:
        checked_count((3, self.new_height, self.new_width))
        if bool(self.new_height) != bool(self.new_width):
            raise ValueError(
                f"new_height is {self.new_height} and new_width is {self.new_width}. Set both, or neither."
            )


class _Listed(formats.ImageList):
    pictures: Pictures | None = None

    def __init__(self, file: str, root_folder: str) -> None:
        super().__init__(file)
        self._start, self._root_folder = os.getcwd(), root_folder

    def _rows(self) -> Iterator[Row]:
        """A saved state has the fingerprint of the names without a first slash, so that is kept apart."""
        self._has_slash = bytearray()
        for number, path, label in super()._rows():
            if not _is_whole(label):
                raise LineError(
                    number,
                    "expected a path and then a label that is one whole number of 32 bits, not "
                    f"{quoted(f'{path} {label}'.strip())}. "
                    "For other labels, feed this layer from formats.ImageList, with sources=.",
                )
            self._has_slash.append(path.startswith("/"))
            yield number, path.lstrip("/"), label

    def _image_files(self, names: PackedStrings) -> PackedStrings:
        """Caffe's paths are whole, and do not start at the list's folder."""
        return names

    def locate(self, ids: Any) -> Sequence[formats.Extent]:
        """As in Caffe, `root_folder` is a prefix, and gets no slash."""
        return [
            formats.Extent(
                name
                if urls.is_url(name)
                else path_of(self._start, self._root_folder + "/" * self._has_slash[index] + name)
            )
            for index, name in zip(ids.tolist(), self._listing.names.take(ids), strict=True)
        ]

    def parse(self, records: Sequence[bytes], ids: Any) -> Any:
        columns = super().parse(records, ids)
        return columns if self.pictures is None else self.pictures(columns["image"], columns["label"])


@register_layer("ImageData")
class ImageDataLayer(PictureLayer):
    """Images in BGR or grey, and their labels. Each line of `source` is a path and a whole number.

    It also takes `batch_size`, `root_folder`, `new_height`, `new_width`, `is_color`, `shuffle`, `rand_skip`
    and `transform_param`.
    """

    messages = {"image_data_param": ImageDataParameter}  # noqa: RUF012
    image_data_param: ImageDataParameter
    _tops = (2,)

    def data_layer_setup(self, bottom: Blobs, top: Blobs) -> None:
        """Read the list, and shape the tops by the first image that `rand_skip` leaves."""
        param = self.image_data_param
        try:
            count = len(listed := _Listed(param.source, param.root_folder))
        except ValueError as error:  # `source` itself may be a URL that cannot be read.
            raise self._error(str(error)) from None
        skip = int(np.random.default_rng(self.seed).integers(param.rand_skip or 1))
        if skip >= count:
            raise self._error(
                f"rand_skip is {param.rand_skip}, and drew {skip}, but there are only {count} images."
            )
        size = (param.new_height, param.new_width) if param.new_height else None
        mode: Mode = "BGR" if param.is_color else "GRAY"
        first = listed[skip]["image"]
        transformation = transformation_of(self.data_transformer)
        with naming(str(listed.key(skip))):
            listed.pictures = pictures = Pictures(transformation, first, mode, size=size)
        epoch = Pipeline(listed, seed=self.seed)
        endless = (epoch.shuffle() if param.shuffle else epoch).repeat().skip(skip)
        self._serve(listed, endless, pictures, param.batch_size, top)


@lru_cache(1 << 15)
def _is_whole(label: str) -> bool:
    """Caffe would take the last word of each line for a whole number, whatever it is."""
    is_number = NUMBERS.fullmatch(label) is not None and len(label.split()) == 1
    return is_number and float(label).is_integer() and abs(float(label)) < 2**31
