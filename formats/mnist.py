"""MNIST and its kin, in the IDX format: two zeros, a type, a rank, big-endian sizes, and the values."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from headrace.formats.access import FileAccess, StorageOptions
from headrace.formats.columns import Columns
from headrace.formats.errors import FormatError
from headrace.formats.fixed_length import whole_size
from headrace.formats.paths import Path
from headrace.formats.source import Ids
from headrace.formats.storage.extents import Bytes, Extents, Records
from headrace.formats.storage.file_records import FileRecords

_UINT8 = b"\0\0\x08"
_IMAGES, _LABELS = range(2)


class _Listing(NamedTuple):
    labels: Bytes
    height: int
    width: int


class Mnist(FileRecords):
    """`{"image": uint8 array of height by width by 1, "label": int}`, from two IDX files, gzipped or not."""

    def __init__(self, images: Path, labels: Path, *, storage_options: StorageOptions = None) -> None:
        for argument, path in (("images", images), ("labels", labels)):
            FileAccess().name(path, argument)  # So that an error names the argument.
        super().__init__([images, labels], storage_options=storage_options)

    @cached_property
    def _listing(self) -> _Listing:
        if len(self._files.paths) != 2:
            raise FormatError(f"{self!r} needs one file of images and one of labels: {[*self.files()][:5]}")
        reader = self.for_reading(in_order=True)
        (count, height, width), (labels,) = reader._shape(_IMAGES, rank=3), reader._shape(_LABELS, rank=1)
        if count != labels:
            raise FormatError(
                f"{self._files.paths[_IMAGES]} has {count} images, but {self._files.paths[_LABELS]} has "
                f"{labels} labels. Is one for training, and the other for testing?"
            )
        return _Listing(np.frombuffer(reader._contents(_LABELS).read(8, labels), np.uint8), height, width)

    def _shape(self, file: int, rank: int) -> list[int]:
        contents, header_bytes = self._contents(file), 4 + 4 * rank
        header = contents.read(0, header_bytes)
        if len(header) < header_bytes or header[:4] != _UINT8 + bytes([rank]):
            raise FormatError(
                f"{contents.path} is not an IDX file of {'labels' if file else 'images'}: it starts with "
                f"{header[:4].hex(' ')}, not 00 00 08 0{rank}. The images come first, and then the labels."
            )
        shape: list[int] = np.frombuffer(header[4:], ">u4").tolist()
        size = header_bytes + math.prod(shape)
        if contents.reach(size + 1) > size or whole_size(contents) < size:
            raise FormatError(
                f"{contents.path}: its header gives the shape {tuple(shape)}, which takes {size} bytes, "
                f"but it has {'more' if contents.reach(size + 1) > size else 'fewer'}. Copy the file again."
            )
        return shape

    @property
    def _starts(self) -> Ids:
        return np.array([0, len(self)])

    def __len__(self) -> int:
        return len(self._listing.labels)

    def locate(self, ids: Ids) -> Extents:
        size = self._listing.height * self._listing.width
        return Extents(
            self._files.paths, np.full_like(ids, _IMAGES), 16 + ids * size, np.full_like(ids, size)
        )

    def parse(self, records: Sequence[bytes], ids: Ids) -> Columns:
        labels, height, width = self._listing
        return {
            "image": Records.of(records).data.reshape(len(ids), height, width, 1),
            "label": labels[ids].tolist(),
        }

    def key(self, index: int) -> str | int:
        return self._key(_IMAGES, index, self.locate(np.array([index])).offsets[0])
