"""A recognised source, with the same view of its samples whatever its format."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

import headrace as hr
from headrace import formats
from headrace.cli.fields import Fields, flatten, raw_image
from headrace.cli.pixels import decode, swap_red_and_blue
from headrace.cli.sniff import is_encoded
from headrace.cli.text import some
from headrace.formats import urls


@dataclass
class Dataset(ABC):
    """`by_format` has a subclass for each format, which changes the settings and methods that it must."""

    name: str
    format: str
    files: list[str]
    notes: list[str]  # What the user should know of how it is read.
    image: str | None
    label: str | None
    root: str | None
    bgr: bool

    usual_label: ClassVar[str | None] = "label"
    name_field: ClassVar[str | None] = None  # The field that repeats `sample_names`.
    free_form = False  # Its writer named the fields, so the image and the label must be guessed.
    uneven = False  # A field may be absent, or change its type or shape.
    packed = False  # Only `fields` can find a sample's image.
    untyped = False  # Its numbers are stored as text.
    examples = False  # Its records are TensorFlow's Examples.
    lists_labels = False  # Every label is known without reading a sample.
    takes_root = False  # It names its images, by paths that start at --root.
    is_caffe = False  # A database of Datums, with files of its own beside the data.
    sparse = False  # Its file may be mostly a hole.
    estimable = True  # The sizes of its first records tell how many it has.

    def __post_init__(self) -> None:
        self.classes: list[str] = []
        self.peeked: list[Fields] = []
        self.source = self._open()

    @abstractmethod
    def _open(self) -> formats.Source:
        """The source that reads `files`."""

    def _only(self, paths: list[str]) -> str:
        if len(paths) > 1:
            raise hr.Error(
                f"only one {self.format} can be read at a time, but found {some(paths)}. Name one."
            )
        return paths[0]

    def peek(self, records: list[Any]) -> None:
        """Learn from the first few samples, and keep the good ones as `peeked`."""
        for record in records:
            with suppress(hr.FormatError):
                self.peeked.append(self.fields(record))

    def fields(self, record: Any) -> Fields:
        """From one of the source's samples."""
        return flatten(record)

    def is_planar(self, value: Any) -> bool:
        """Whether these stored pixels have their channels first."""
        return False

    def image_column(self) -> str | None:
        """What to select from the source's samples, to have the image as "image". None if nothing need be."""
        return None

    def part_names(self) -> Iterable[str]:
        """The names that would tell if several splits were being read together."""
        return map(os.path.basename, self.files)

    def finds_mask(self, label: Any) -> bool | None:
        """If the label names a local image file, whether that is there."""
        return None

    def sample_names(self) -> list[str]:
        """If each sample is a file, what Caffe would call it."""
        return []

    @property
    def names(self) -> list[str]:
        """Those of the fields in `peeked`."""
        return list(dict.fromkeys(name for fields in self.peeked for name in fields))

    def need_image(self) -> str:
        """The image's field. It is an error if there is none."""
        if self.image is None:
            found = (
                f"Its fields are {some(self.names, 20)}"
                if self.names
                else "It has no good record at its start"
            )
            raise hr.Error(
                f"{self.name}: no image was recognised in this {self.format}. {found}. See --image."
            )
        return self.image

    def picture(self, fields: Fields) -> bytes | np.ndarray:
        """An image file's bytes, or height by width by channel with red first."""
        if (value := fields.get(self.need_image())) is None:
            raise hr.FormatError(f"it has no {self.image!r}, only {some(fields)}")
        if isinstance(value, np.ndarray) and value.ndim == 1 and is_encoded(value[:32].tobytes()):
            return value.tobytes()
        if isinstance(value, bytes):
            if is_encoded(value) or (raw := raw_image(value, fields)) is None:
                return value
            value = raw
        if not isinstance(value, np.ndarray) or value.ndim not in (2, 3) or value.dtype.kind not in "biuf":
            raise hr.FormatError(
                f"its {self.image!r} is not an image file, or pixels with a height and a width"
            )
        pixels = value.transpose(1, 2, 0) if self.is_planar(value) else np.atleast_3d(value)
        return swap_red_and_blue(pixels) if self.bgr else pixels

    def verify(self, fields: Fields, *, image: bool = True) -> None:
        """Decode each image file, which raises for a damaged one. Without `image`, only the others."""
        if image and self.image is not None:
            decode(self.picture(fields), "UNCHANGED")
        for name, value in fields.items():
            if name != self.image and is_encoded(value):
                decode(value, "UNCHANGED")

    def verify_files(self) -> None:  # noqa: B027
        """Raise for a fault that no one sample shows."""

    def label_of(self, fields: Fields) -> Any:
        """In Python's own types, with a whole number as an int. None if there is none."""
        value = fields.get(self.label or "")
        if isinstance(value, np.ndarray | np.generic):
            value = value.item() if value.size == 1 else value.tolist()
        if isinstance(value, bytes):
            return value.decode(errors="backslashreplace").strip()
        return int(value) if isinstance(value, float) and value.is_integer() else value

    def caption(self, label: Any) -> str:
        """A label as it is shown."""
        if self.classes and self.label == "label":
            return self.classes[int(label)]
        return f"{label:.6g}" if isinstance(label, float) else urls.scrubbed(str(label))
