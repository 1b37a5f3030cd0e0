"""A format that `convert` writes: what it makes of a sample, and what it cannot hold."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from headrace import transforms as T
from headrace.cli.dataset import Dataset
from headrace.cli.fields import SIZE_KEYS, Fields
from headrace.cli.pixels import decode, encode
from headrace.cli.sniff import is_encoded
from headrace.formats.detect import is_jpeg


class Target(ABC):
    """The arguments are `convert`'s options. `side` is that of --resize."""

    format: str
    suffix: str
    is_folder = False
    needs_image = False

    def __init__(self, data: Dataset, side: int | None, encoded: bool, shuffled: bool) -> None:
        self._data, self._side, self._encoded, self._shuffled = data, side, encoded, shuffled
        self._same_format = data.format == self.format
        self.count = 0
        self.notes: set[str] = set()

    @abstractmethod
    def prepare(self, record: Any) -> Any:
        """A row, from one of the source's samples. Several threads call it."""

    def prepare_verified(self, record: Any) -> Any:
        """For --skip-bad: as `prepare`, but an image file is decoded even if it is only copied."""
        self._data.verify(self._data.fields(record), image=not self._side)
        return self.prepare(record)

    def finish(self, row: Any, index: int) -> Any:
        """The row to write. It is called in order, with the sample's index in the source."""
        self.count += 1
        return row

    @abstractmethod
    def write(self, path: Path, rows: Iterable[Any]) -> None:
        """Write one file or database."""

    def _as_uint8_or_float32(self, pixels: np.ndarray) -> np.ndarray:
        if pixels.dtype in (np.uint8, np.float32):
            return pixels
        self.notes.add(f"{pixels.dtype} pixels are stored as float32")
        return pixels.astype(np.float32)

    def _drop(self, name: str, why: str) -> None:
        self.notes.add(f"{name!r} is left out: {why}")

    def _picture(self, fields: Fields) -> bytes | np.ndarray:
        picture = self._data.picture(fields)
        if isinstance(picture, bytes) and not is_encoded(picture):
            decode(picture)  # It raises, with the reason.
        return picture

    def _with_image(self, fields: Fields, as_file: bool) -> Fields:
        """With the image as asked. An image file stays one if `as_file`, or if there is no resize."""
        data, side = self._data, self._side
        if data.classes:
            fields = fields | {"class": data.classes[fields["label"]]}
        if data.image is None:
            return fields
        image = picture = self._picture(fields)
        as_file = self._encoded or (isinstance(picture, bytes) and (as_file or not side))
        if side:
            pixels = decode(picture, "UNCHANGED" if as_file else "RGB")
            if pixels.shape[:2] != (side, side):
                image = T.Resize((side, side))(pixels)
                fields = fields | {key: side for keys in SIZE_KEYS[:2] for key in keys if key in fields}
                if any(name != data.image and is_encoded(value) for name, value in fields.items()):
                    self.notes.add(f"only {data.image!r} is resized. Other images keep their size")
            elif not as_file:
                image = pixels
        if as_file and isinstance(image, np.ndarray):
            image = encode(image, picture)
            if "image/format" in fields:
                fields = fields | {"image/format": b"JPEG" if is_jpeg(image) else b"PNG"}
        return fields | {data.image: image}


def as_bytes(value: Any) -> Any:
    """A name that is not UTF-8 goes back to the bytes that it came from."""
    return value.encode(errors="surrogateescape") if isinstance(value, str) else value
