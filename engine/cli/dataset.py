"""A recognised source, with the same view of its samples whatever its format."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

import headrace as hr
from headrace import formats
from headrace.cli.fields import Fields, raw_image
from headrace.cli.pixels import decode, swap_red_and_blue
from headrace.cli.sniff import is_encoded
from headrace.cli.text import some


@dataclass
class Dataset:
    name: str
    format: str
    source: formats.Source
    files: list[str]
    notes: list[str]
    """What the user should know of how it is read."""
    fields: Callable[[Any], Fields] = dict
    """From one of the source's samples."""
    peeked: list[Fields] = field(default_factory=list)
    """The good ones among the first few samples."""
    image: str | None = None
    label: str | None = None
    examples: bool = False
    bgr: bool = False

    @property
    def is_caffe(self) -> bool:
        return self.format in ("lmdb", "leveldb")

    @cached_property
    def classes(self) -> list[str]:
        return self.source.classes if isinstance(self.source, formats.ImageFolder) else []

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for fields in self.peeked for name in fields))

    def need_image(self) -> str:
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

    def is_planar(self, value: Any) -> bool:
        shape: tuple[int, ...] = getattr(value, "shape", ())
        return self.format == "hdf5" and len(shape) == 3 and shape[2] > max(shape[0], 4)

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

    def label_of(self, fields: Fields) -> Any:
        """In Python's own types, with a whole number as an int. None if there is none."""
        value = fields.get(self.label or "")
        if isinstance(value, np.ndarray | np.generic):
            value = value.item() if value.size == 1 else value.tolist()
        if isinstance(value, bytes):
            return value.decode(errors="backslashreplace").strip()
        return int(value) if isinstance(value, float) and value.is_integer() else value

    def caption(self, label: Any) -> str:
        if self.classes and self.label == "label":
            return self.classes[int(label)]
        return f"{label:.6g}" if isinstance(label, float) else str(label)
