"""`convert --to lmdb`: Datums, as Caffe's `convert_imageset` makes them."""

import os
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from headrace import formats
from headrace.cli.layout import files_of
from headrace.cli.pixels import as_caffe_reads, decode, encode, swap_red_and_blue
from headrace.cli.target import Target
from headrace.formats import urls
from headrace.formats.access import FileAccess
from headrace.formats.image_list_rows import rows_of

_KEY_BYTES = 511  # The most that LMDB takes.


class Lmdb(Target):
    suffix = ".lmdb"

    @cached_property
    def _names(self) -> list[str]:
        """If each sample is a file: its name in the list, or else its path in the folder."""
        data = self._data
        if data.format == "list":
            return [urls.public(path) for _, path, _ in rows_of(data.files[0], FileAccess())]
        if data.format not in ("folder", "images"):
            return []
        folders = data.files if data.format == "folder" else set(map(os.path.dirname, data.files))
        start = os.path.commonpath(list(map(os.path.abspath, folders)))
        return [os.path.relpath(file, start) for file in files_of(data.source)]

    def prepare(self, record: Any) -> tuple[bytes | np.ndarray, int]:
        data, fields = self._data, self._data.fields(record)
        for name in fields.keys() - {data.image, data.label, "path" if data.format == "images" else None}:
            self._drop(name, "a Datum holds only an image and a label")
        if data.classes:
            self.notes.add("the classes' names are left out. A label is a name's place in sorted order")
        label = data.label_of(fields)
        if not isinstance(label, int) or not -(2**31) <= label < 2**31:
            what = "a record has no label" if label is None else f"{data.label!r} is not one 32-bit integer"
            self.notes.add(f"where {what}, the Datum's label is 0. See --label")
            label = 0
        picture = self._picture(fields)
        if self._encoded and isinstance(picture, bytes):
            shape = decode(picture).shape[:2] if self._side or self._verified else None
            if not self._side or shape == (self._side, self._side):
                return picture, label
        elif isinstance(picture, np.ndarray) and picture.dtype not in (np.uint8, np.float32):
            self.notes.add(f"{picture.dtype} pixels are stored as float32")
        pixels = as_caffe_reads(picture, self._side)
        return encode(pixels, picture) if self._encoded else swap_red_and_blue(pixels), label

    def finish(self, row: Any, index: int) -> Any:
        # Caffe numbers the lines of its list, so a bad image leaves a gap.
        number = self.count if self._shuffled else index
        key = os.fsencode(f"{number:08d}_{self._names[index]}")[:_KEY_BYTES] if self._names else None
        return super().finish((*row, key), index)

    def write(self, path: Path, rows: Iterable[Any]) -> None:
        with formats.DatumWriter(path) as writer:
            for image, label, key in rows:
                writer.write(image, label, key=key)
