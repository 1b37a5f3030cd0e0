"""`type: "ImageData"`: image files that a text file lists."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace import FormatError, Pipeline, formats
from headrace.caffe.errors import naming
from headrace.caffe.images import Mode
from headrace.caffe.layer import Blobs, register_layer
from headrace.caffe.layers.pictures import PictureLayer, Pictures
from headrace.caffe.layers.text import lines_of, prefix_of
from headrace.caffe.parameters import Positive, Unsigned
from headrace.caffe.shape import checked_count


@dataclass(frozen=True)
class ImageDataParameter:
    source: str
    batch_size: Positive = 1
    rand_skip: Unsigned = 0
    shuffle: bool = False
    new_height: Unsigned = 0
    new_width: Unsigned = 0
    is_color: bool = True
    root_folder: str = ""

    def __post_init__(self) -> None:
        checked_count((3, self.new_height, self.new_width))
        if bool(self.new_height) != bool(self.new_width):
            raise ValueError(
                f"new_height is {self.new_height} and new_width is {self.new_width}. Set both, or neither."
            )


class _Listed(formats.ImageList):
    pictures: Pictures | None = None

    def __init__(self, file: str, root_folder: str) -> None:
        super().__init__(file, root="/")  # Each path then has one slash before it, written or not.
        slashes = np.fromiter((line.lstrip('"')[0] in "/\\" for _, line in _rows_of(file)), bool)
        self._has_slash = slashes[-len(self) :]
        self._relative, self._absolute = prefix_of(root_folder), root_folder and prefix_of(root_folder)

    def locate(self, ids: Any) -> Sequence[formats.Extent]:
        paths = (os.fspath(extent.file) for extent in super().locate(ids))
        return [
            formats.Extent(self._absolute + path if has_slash else self._relative + path[1:])
            for path, has_slash in zip(paths, self._has_slash[ids].tolist(), strict=True)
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

    messages = {**PictureLayer.messages, "image_data_param": ImageDataParameter}  # noqa: RUF012
    image_data_param: ImageDataParameter
    _tops = (2,)

    def data_layer_setup(self, bottom: Blobs, top: Blobs) -> None:
        """Read the list, and shape the tops by the first image that `rand_skip` leaves."""
        param = self.image_data_param
        listed = _Listed(param.source, param.root_folder)
        _check_labels(listed, param.source)
        skip = int(np.random.default_rng(self.seed).integers(param.rand_skip or 1))
        if skip >= len(listed):
            raise self._error(
                f"rand_skip is {param.rand_skip}, and drew {skip}, but there are only {len(listed)} images."
            )
        size = (param.new_height, param.new_width) if param.new_height else None
        mode: Mode = "BGR" if param.is_color else "GRAY"
        first = listed[skip]["image"]
        with naming(str(listed.key(skip))):
            listed.pictures = pictures = Pictures(self.data_transformer, first, mode, size=size)
        epoch = Pipeline(listed, seed=self.seed)
        endless = (epoch.shuffle() if param.shuffle else epoch).repeat().skip(skip)
        self._serve(listed, endless, pictures, param.batch_size, top)


def _rows_of(file: str) -> Iterator[tuple[int, str]]:
    """The lines that `ImageList` makes samples of, after the header if there is one."""
    return (row for row in lines_of(file) if row[1].strip('",; \t') and not row[1].startswith("# "))


def _check_labels(listed: _Listed, file: str) -> None:
    """Caffe would take the last word of each line for a whole number, whatever it is."""
    count = len(listed)
    labels = np.asarray(listed.parse([], np.arange(count)).get("label", [""]))
    numbers = labels.ndim == 1 and labels.dtype.kind in "if"
    odd = np.flatnonzero((labels % 1 != 0) | (abs(labels) >= 2**31)) if numbers else [0]
    if len(odd):
        number, line = list(_rows_of(file))[odd[0] - count]
        raise FormatError(
            f"{file}, line {number}: expected a path and then a label that is one whole number of 32 bits, "
            f"not {line!r:.200}. For other labels, feed this layer from formats.ImageList, with sources=."
        )
