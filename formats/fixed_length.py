"""Records that are all one size: any such files, CIFAR and MNIST."""

import math
import os
from collections.abc import Iterable, Sequence
from functools import cached_property
from numbers import Integral
from typing import ClassVar, NamedTuple

import numpy as np

from headrace.formats.access import FileAccess, FileStamps, StorageOptions
from headrace.formats.columns import Columns
from headrace.formats.description import Format, head_of, inflated_head_of, some
from headrace.formats.errors import Error, FormatError
from headrace.formats.file_records import FileRecords, whole_size
from headrace.formats.paths import Path
from headrace.formats.source import Ids, Source
from headrace.formats.storage.contents import Contents
from headrace.formats.storage.extents import MAX_RECORD_BYTES, Bytes, Extents, Records

_CIFAR_PIXELS = 3 * 32 * 32
_UINT8 = b"\0\0\x08"  # An IDX file of bytes starts with this, its rank, and a big-endian size for each axis.
_IMAGES, _LABELS = range(2)  # The places of MNIST's two files.


class FixedLength(FileRecords):
    """A uint8 array for each record, from files whose records are all one size.

    Args:
        files: A path, a URL, a glob, a folder or a list of them. They may be compressed.
        record_bytes: The size of a record.
        header_bytes: How much to skip at the start of each file.
        footer_bytes: How much to skip at the end of each file.
        storage_options: Credentials and settings for URLs.

    Raises:
        ValueError: If a size is not a whole number in range.
        FormatError: On first use, if a file does not hold a whole number of records.

    Example:
        >>> np.arange(7, dtype=np.uint8).tofile("data.bin")
        >>> [row.tolist() for row in formats.FixedLength("data.bin", 3, header_bytes=1)]
        [[1, 2, 3], [4, 5, 6]]
    """

    stateless = immutable = fresh_columns = True

    def __init__(
        self,
        files: Path | Iterable[Path],
        record_bytes: int,
        header_bytes: int = 0,
        footer_bytes: int = 0,
        *,
        storage_options: StorageOptions = None,
    ) -> None:
        super().__init__(files, storage_options=storage_options)
        self._record_bytes = _size("record_bytes", record_bytes, least=1)
        self._header_bytes = _size("header_bytes", header_bytes, least=0)
        self._footer_bytes = _size("footer_bytes", footer_bytes, least=0)

    @cached_property
    def _starts(self) -> Ids:
        reader = self._for_reading(in_order=True)
        self._compressed()  # Fetches every file's first bytes at once, not with one request after another.
        return np.cumsum(
            [0, *(self._count(reader._contents(file)) for file in range(len(self._files.paths)))]
        )

    def _count(self, contents: Contents) -> int:
        size = whole_size(contents)
        count, spare = divmod(size - self._header_bytes - self._footer_bytes, self._record_bytes)
        if spare or count < 0:
            raise FormatError(
                f"{contents.path}: its {size} bytes are not a whole number of {self._layout()}. "
                "If it is cut short, copy it again. If it is another kind of file, leave it out with a glob."
            )
        return count

    def _layout(self) -> str:
        ends = f" between a header of {self._header_bytes} and a footer of {self._footer_bytes}"
        return f"records of {self._record_bytes}{ends if self._header_bytes or self._footer_bytes else ''}"

    def __len__(self) -> int:
        return int(self._starts[-1])

    def locate(self, ids: Ids) -> Extents:
        files = self._starts.searchsorted(ids, "right") - 1
        offsets = self._header_bytes + (ids - self._starts[files]) * self._record_bytes
        return Extents(self._files.paths, files, offsets, np.full(len(ids), self._record_bytes))

    def parse(self, records: Sequence[bytes], ids: Ids) -> Columns:
        return Records.of(records).data.reshape(len(ids), self._record_bytes)

    def key(self, index: int) -> str | int:
        extents = self.locate(np.array([index]))
        return self._key(file := extents.files[0], index - self._starts[file], extents.offsets[0])

    def __repr__(self) -> str:
        return (
            f"FixedLength({self._files!r}, {self._record_bytes}, {self._header_bytes}, {self._footer_bytes})"
        )


def _size(name: str, value: int, least: int) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or not least <= value <= MAX_RECORD_BYTES:
        raise ValueError(f"{name} must be a whole number from {least} to {MAX_RECORD_BYTES}, not {value!r}")
    return int(value)


class _Cifar(FixedLength):
    """A record is a byte for each label, and then three planes of 32 by 32."""

    _classes: ClassVar[dict[str, int]]
    """The labels that start a record, and how many classes each has."""

    def __init__(self, files: Path | Iterable[Path], *, storage_options: StorageOptions = None) -> None:
        super().__init__(files, len(self._classes) + _CIFAR_PIXELS, storage_options=storage_options)

    def _layout(self) -> str:
        return f"{super()._layout()}, as in the .bin files of the binary version of {type(self).__name__}"

    def parse(self, records: Sequence[bytes], ids: Ids) -> Columns:
        rows = super().parse(records, ids)
        columns = {"image": rows[:, len(self._classes) :].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)}
        for (name, classes), labels in reversed([*zip(self._classes.items(), rows.T, strict=False)]):
            if (highest := labels.max()) >= classes:
                raise FormatError(
                    f"its {name} is {highest}, but {type(self).__name__} has {classes} classes. "
                    "The file is damaged, or of another data set: FixedLength reads any."
                )
            columns[name] = labels.tolist()
        return columns

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._files!r})"


class Cifar10(_Cifar):
    """The binary version of CIFAR-10: `{"image": uint8 array of 32 by 32 by 3, "label": int}`.

    Args:
        files: Such as "data_batch_*.bin". A path, a URL, a glob or a list of them.
        storage_options: Credentials and settings for URLs.

    Raises:
        FormatError: If a file does not hold a whole number of records, or a label is out of range.

    Example:
        >>> np.uint8([7] + [0] * 3072).tofile("data_batch_1.bin")
        >>> sample = formats.Cifar10("data_batch_*.bin")[0]
        >>> sample["image"].shape, sample["label"]
        ((32, 32, 3), 7)
    """

    stateless = immutable = fresh_columns = True
    _classes: ClassVar = {"label": 10}


class Cifar100(_Cifar):
    """The binary version of CIFAR-100. A sample is as in `Cifar10`, and has a `"coarse_label"` too.

    Args:
        files: Such as "train.bin". A path, a URL, a glob or a list of them.
        storage_options: Credentials and settings for URLs.

    Raises:
        FormatError: If a file does not hold a whole number of records, or a label is out of range.

    Example:
        >>> np.uint8([4, 72] + [0] * 3072).tofile("train.bin")
        >>> sample = formats.Cifar100("train.bin")[0]
        >>> sample["coarse_label"], sample["label"]
        (4, 72)
    """

    stateless = immutable = fresh_columns = True
    _classes: ClassVar = {"coarse_label": 20, "label": 100}


class _Listing(NamedTuple):
    labels: Bytes
    height: int
    width: int


class Mnist(FileRecords):
    """MNIST, or a data set in its format: `{"image": uint8 array of height by width by 1, "label": int}`.

    Args:
        images: The path or URL of the IDX file of images. Either file may be compressed.
        labels: The path or URL of the IDX file of labels.
        storage_options: Credentials and settings for URLs.

    Raises:
        FormatError: On first use, if a file is not IDX or is cut short, or the two counts differ.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("images").write_bytes(np.array([0x803, 1, 28, 28], ">u4").tobytes() + bytes(784))
        >>> _ = Path("labels").write_bytes(np.array([0x801, 1], ">u4").tobytes() + bytes([5]))
        >>> sample = formats.Mnist("images", "labels")[0]
        >>> sample["image"].shape, sample["label"]
        ((28, 28, 1), 5)
    """

    stateless = immutable = fresh_columns = True

    def __init__(self, images: Path, labels: Path, *, storage_options: StorageOptions = None) -> None:
        for argument, path in (("images", images), ("labels", labels)):
            FileAccess().name(path, argument)  # So that an error names the argument.
        super().__init__([images, labels], storage_options=storage_options)

    @cached_property
    def _listing(self) -> _Listing:
        if len(self._files.paths) != 2:
            raise FormatError(
                f"{self!r} needs one file of images and one of labels: {[*self.data_files()][:5]}"
            )
        reader = self._for_reading(in_order=True)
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

    def _file_stamps(self) -> FileStamps:
        return super()._file_stamps()._replace(files_of=None)  # Each sample comes from both files.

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


class _CifarFormat(Format):
    priority = -2  # CIFAR has no signature, only a size and a range of labels.
    image_field, label_field = "image", "label"
    _source_class: ClassVar[type[_Cifar]]

    @classmethod
    def recognises(cls, path: str, head: bytes, inflated: bool) -> bool:
        classes = cls._source_class._classes.values()
        size = len(classes) + _CIFAR_PIXELS
        is_whole = len(head) > 2 * size if inflated else os.path.getsize(path) % size == 0
        return is_whole and all(max(head[at::size]) < count for at, count in enumerate(classes))

    def open(self) -> Source:
        return self._source_class(self.files)


class Cifar10Format(_CifarFormat):
    name, _source_class = "cifar10", Cifar10


class Cifar100Format(_CifarFormat):
    name, _source_class = "cifar100", Cifar100


class MnistFormat(Format):
    name, signature = "mnist", _UINT8 + rb"[\x01\x03]"
    image_field, label_field = "image", "label"

    def open(self) -> Source:
        if len(self.files) != 2:
            found = some(map(os.path.basename, self.files))
            raise Error(f"MNIST takes one file of images and one of labels, but found {found}. Name the two.")
        labels, images = sorted(self.files, key=lambda file: (inflated_head_of(file) or head_of(file))[3:4])
        return Mnist(images, labels)
