"""`type: "ImageData"`: image files that a text file lists."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from headrace import Pipeline, formats
from headrace.caffe.errors import naming
from headrace.caffe.images import Mode
from headrace.caffe.layer import Blobs, register_layer
from headrace.caffe.layers.pictures import PictureLayer, Pictures
from headrace.caffe.layers.text import path_of
from headrace.caffe.parameters import LocalPath, Positive, Unsigned
from headrace.caffe.shape import checked_count
from headrace.caffe.transformer import transformation_of
from headrace.formats import urls
from headrace.formats.label_table import NUMBERS, LineError, Row, quoted
from headrace.formats.paths import PackedStrings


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
