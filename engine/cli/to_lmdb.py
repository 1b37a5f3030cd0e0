"""`convert --to lmdb`: Datums, as Caffe's `convert_imageset` makes them."""

import os
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from headrace import formats
from headrace.cli.pixels import as_caffe_reads, decode, encode, swap_red_and_blue
from headrace.cli.target import Target

_KEY_BYTES = 511  # The most that LMDB takes.


class Lmdb(Target):
    suffix = ".lmdb"
    _finished = 0

    @cached_property
    def _names(self) -> list[str]:
        return self._data.image_names()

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
            if not self._side or decode(picture).shape[:2] == (self._side, self._side):
                return picture, label
        elif isinstance(picture, np.ndarray) and picture.dtype not in (np.uint8, np.float32):
            self.notes.add(f"{picture.dtype} pixels are stored as float32")
        pixels = as_caffe_reads(picture, self._side)
        return encode(pixels, picture) if self._encoded else swap_red_and_blue(pixels), label

    def finish(self, row: Any, index: int) -> Any:
        if not self._names:
            return *row, None
        # Caffe numbers the lines of its list, so a bad image leaves a gap.
        number, self._finished = self._finished if self._shuffled else index, self._finished + 1
        return *row, os.fsencode(f"{number:08d}_{self._names[index]}")[:_KEY_BYTES]

    def write(self, path: Path, rows: Iterable[Any]) -> int:
        count = 0
        with formats.DatumWriter(path) as writer:
            for image, label, key in rows:
                writer.write(image, label, key=key)
                count += 1
        return count
