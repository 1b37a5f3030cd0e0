"""The `Data` and `ImageData` layers, which give images and their labels."""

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
from headrace.caffe.errors import LayerError, error_prefix
from headrace.caffe.layer import Blobs, register_layer
from headrace.caffe.layers.base import SourceDataLayer, path_of
from headrace.caffe.layers.feed import Feed
from headrace.caffe.parameters import LocalPath, Positive, Unsigned
from headrace.caffe.transformer import (
    Mode,
    Transformation,
    as_bitmap,
    decode_image,
    jpeg_shape,
    resize_image,
)
from headrace.formats import urls
from headrace.formats.datums.source import columns_of
from headrace.formats.label_table import NUMBERS, LineError, Row, quoted
from headrace.formats.paths import PackedStrings


class LabelledImageLayer(SourceDataLayer):
    """A layer whose first top has images, and whose second has their labels."""

    def _set_samples(
        self, source: formats.Source, order: Pipeline, preparer: "ImagePreparer", batch_size: int, top: Blobs
    ) -> None:
        """Set `_samples` and shape the tops. `order` is an endless pipeline over `source`."""
        self._source, self._samples = source, self._shard(order).map(*preparer.steps)
        for blob, shape in zip(top, [preparer.row_shape, ()], strict=False):
            blob.reshape(batch_size, *shape)

    def _new_feed(self, top: Blobs) -> Feed:
        return _ImageFeed(self._title, self._pipeline(top), self._source, self._samples, top[0].shape[0])


class _ImageFeed(Feed):
    """If the images of a batch differ in shape, this feed's error names two of the records."""

    def __init__(
        self, title: str, batches: Pipeline, source: formats.Source, samples: Pipeline, batch_size: int
    ) -> None:
        super().__init__(title, batches)
        self._source, self._samples, self._batch_size = source, samples, batch_size

    def _fetch(self) -> Any:
        try:
            return super()._fetch()
        except ValueError:  # The batcher's error names no record, so read the samples again to find it.
            with self._samples.open(state=self.state) as run:
                shapes = [(sample["image"].shape, run.ids[0]) for sample in islice(run, self._batch_size)]
            if not (odd := [found for found in shapes if found[0] != shapes[0][0]]):
                raise
            first, other = (f"{shape} in {self._source.key(int(n))}" for shape, n in (shapes[0], odd[0]))
            raise LayerError(
                f"a batch's shapes differ: {first}, but {other}. Set crop_size, resize the images, or use "
                "batch_size 1. For channels, set force_color or force_gray."
            ) from None


class ImagePreparer:
    """Checks a chunk's images as Caffe would, and decodes or resizes those that `steps` cannot.

    If the first image is a JPEG, `steps` starts with `DecodeImage`, which decodes only the cropped region.
    Every image must then be a file, so any but an ordinary JPEG is decoded here and passed on as a BMP.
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
        """The image as a file that `DecodeImage` decodes to Caffe's pixels."""
        if shape := jpeg_shape(image, self._mode):
            with suppress(LayerError):  # The image may fit after its EXIF rotation, so decode it.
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
    """Datums that pass through `preparer`, once the layer has set it."""

    stateless = immutable = fresh_columns = True
    preparer: ImagePreparer | None = None

    def parse(self, records: Sequence[bytes], ids: Any) -> Any:
        columns = columns_of(records)
        return columns if self.preparer is None else self.preparer(columns["image"], columns["label"])


@register_layer("Data")
class DataLayer(LabelledImageLayer):
    """`type: "Data"`: raw, float or encoded Datums in the order of their keys, repeated without end.

    The first top has the images. A second, if there is one, has the labels.

    Args:
        source: The folder of an LMDB or a LevelDB.
        batch_size: The Datums in a batch.
        backend: "LMDB" or "LEVELDB". As a keyword it is optional, and in a prototxt the default is LEVELDB.
        **options: As for `BasePrefetchingDataLayer`, such as `transform_param`.

    Example:
        >>> from headrace import caffe
        >>> with formats.DatumWriter("lmdb") as writer:
        ...     writer.write(np.zeros((8, 8, 3), np.uint8), label=7)
        >>> top = [caffe.Blob(), caffe.Blob()]
        >>> with caffe.DataLayer(source="lmdb", batch_size=2, crop_size=4) as layer:
        ...     layer.setup([], top)
        ...     layer.forward([], top)
        >>> top[0].shape, top[1].data.tolist()
        ((2, 3, 4, 4), [7.0, 7.0])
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
        transformation = self.data_transformer._transformation
        with error_prefix(str(datums.key(0))):
            forced = self.transform_param.force_color != self.transform_param.force_gray
            mode = transformation.mode() if forced or isinstance(first, bytes) else None
            may_vary = mode is None and param.batch_size == 1
            datums.preparer = preparer = ImagePreparer(transformation, first, mode, may_vary=may_vary)
        self._set_samples(datums, Pipeline(datums, seed=self.seed).repeat(), preparer, param.batch_size, top)


@dataclass(frozen=True)
class ImageDataParameter:
    source: str = field(repr=False)  # Kept out of the repr, since a URL may hold a secret.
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
    """An ImageList with Caffe's rules for paths and labels, whose images pass through `preparer`."""

    stateless = immutable = fresh_columns = True
    preparer: ImagePreparer | None = None

    def __init__(self, file: str, root_folder: str) -> None:
        super().__init__(file)
        self._start, self._root_folder = os.getcwd(), root_folder

    def _rows(self) -> Iterator[Row]:
        """Saved states hash the names without a leading slash, so the slashes are stored separately."""
        self._has_slash = bytearray()
        for number, path, label in super()._rows():
            if not _is_int32(label):
                raise LineError(
                    number,
                    "expected a path and then a label that is one whole number of 32 bits, not "
                    f"{quoted(f'{path} {label}'.strip())}. "
                    "For other labels, feed this layer from formats.ImageList, with sources=.",
                )
            self._has_slash.append(path.startswith("/"))
            yield number, path.lstrip("/"), label

    def _image_files(self, names: PackedStrings) -> PackedStrings:
        """Unlike ImageList's own, Caffe's paths are not relative to the list's folder."""
        return names

    def locate(self, ids: Any) -> Sequence[formats.Extent]:
        """As in Caffe, `root_folder` is a plain prefix: no slash is added after it."""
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
        return columns if self.preparer is None else self.preparer(columns["image"], columns["label"])


@register_layer("ImageData")
class ImageDataLayer(LabelledImageLayer):
    """`type: "ImageData"`: the image files that a text file lists, and their labels.

    Args:
        source: A text file with a path and a whole number on each line.
        batch_size: The images in a batch. The default is 1.
        root_folder: A prefix for each path.
        new_height: With `new_width`, the size to resize each image to.
        new_width: See `new_height`.
        is_color: True for BGR, the default, or False for grey.
        shuffle: Whether to shuffle each epoch.
        rand_skip: At the start, skip a random number of images that is below this.
        **options: As for `BasePrefetchingDataLayer`, such as `transform_param`.

    Example:
        >>> from PIL import Image
        >>> from headrace import caffe
        >>> Image.new("RGB", (8, 6)).save("cat.png")
        >>> with open("list.txt", "w") as file:
        ...     print("cat.png 3", file=file)
        >>> top = [caffe.Blob(), caffe.Blob()]
        >>> with caffe.ImageDataLayer(source="list.txt") as layer:
        ...     layer.setup([], top)
        ...     layer.forward([], top)
        >>> top[0].shape, top[1].data.tolist()
        ((1, 3, 6, 8), [3.0])
    """

    messages = {"image_data_param": ImageDataParameter}  # noqa: RUF012
    image_data_param: ImageDataParameter
    _top_counts = (2,)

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
        transformation = self.data_transformer._transformation
        with error_prefix(str(listed.key(skip))):
            listed.preparer = preparer = ImagePreparer(transformation, first, mode, size=size)
        epoch = Pipeline(listed, seed=self.seed)
        endless = (epoch.shuffle() if param.shuffle else epoch).repeat().skip(skip)
        self._set_samples(listed, endless, preparer, param.batch_size, top)


@lru_cache(1 << 15)
def _is_int32(label: str) -> bool:
    """Whether a label is one whole number of 32 bits. Caffe silently misreads any other label."""
    is_number = NUMBERS.fullmatch(label) is not None and len(label.split()) == 1
    return is_number and float(label).is_integer() and abs(float(label)) < 2**31
