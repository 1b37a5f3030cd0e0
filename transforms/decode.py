"""From an image file's bytes to its pixels."""

from dataclasses import dataclass

import numpy as np

from headrace.transforms import codecs
from headrace.transforms.fields import Fields
from headrace.transforms.form import Form
from headrace.transforms.random import Draws
from headrace.transforms.transform import Transform

_MODES = ("RGB", "BGR", "GRAY", "UNCHANGED")


@dataclass(frozen=True)
class DecodeImage(Transform):
    """Decode a JPEG, PNG, WebP, AVIF, JPEG 2000, GIF, BMP, TIFF or PNM to height, width, channel.

    `"RGB"`, `"BGR"` and `"GRAY"` give uint8, dropping alpha and all but the top 8 bits. `"UNCHANGED"` keeps
    the depth, the alpha, every band and a palette's indices. Of a JPEG, only the region that later crops need
    is decoded.
    """

    mode: str = "RGB"
    apply_exif: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mode not in _MODES:
            raise ValueError(f"mode must be one of {_MODES}, not {self.mode!r}")

    def edit(self, fields: Fields, draws: Draws) -> None:
        column = fields[self.field]
        if isinstance(column, Form):
            raise ValueError(f"the field {self.field!r} is already decoded")
        files = [self._as_bytes(file) for file in column]
        if self.mode == "UNCHANGED":
            fields[self.field] = [codecs.decode(file, self.mode, self.apply_exif) for file in files]
        else:
            from headrace.transforms.encoded import EncodedPixels  # It loads Numba.

            fields[self.field] = Form(EncodedPixels(files, self.mode, self.apply_exif))

    def _as_bytes(self, file: object) -> bytes:
        if isinstance(file, bytes | bytearray | memoryview) or (
            isinstance(file, np.ndarray) and file.ndim == 1 and file.dtype == np.uint8
        ):
            return bytes(file)
        raise ValueError(f"the field {self.field!r} must hold a file's bytes, not {type(file).__name__}")
