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
    """A row is an image, its label and its key."""

    format, suffix = "lmdb", ".lmdb"
    is_folder = needs_image = True

    @cached_property
    def _names(self) -> list[str]:
        return self._data.sample_names()

    def prepare(self, record: Any) -> tuple[bytes | np.ndarray, int]:
        data, fields = self._data, self._data.fields(record)
        for name in fields.keys() - {data.image, data.label, data.name_field}:
            self._drop(name, "a Datum holds only an image and a label")
        if data.classes:
            self.notes.add("the classes' names are left out. A label is a name's place in sorted order")
        label = data.label_of(fields)
        if not isinstance(label, int) or not -(2**31) <= label < 2**31:
            what = "a record has no label" if label is None else f"{data.label!r} is not one 32-bit integer"
            self.notes.add(f"where {what}, the Datum's label is 0. See --label")
            label = 0
        picture = self._picture(fields)
        if isinstance(picture, np.ndarray):
            picture = self._as_uint8_or_float32(picture)
        elif self._encoded and (not self._side or decode(picture).shape[:2] == (self._side, self._side)):
            return picture, label
        pixels = as_caffe_reads(picture, self._side)
        return encode(pixels, picture) if self._encoded else swap_red_and_blue(pixels), label

    def prepare_verified(self, record: Any) -> tuple[bytes | np.ndarray, int]:
        row = self.prepare(record)
        if self._encoded and not self._side:  # The one case in which a Datum gets a file that is only copied.
            decode(self._data.picture(self._data.fields(record)))
        return row

    def finish(self, row: Any, index: int) -> Any:
        # Caffe numbers the lines of its list, so a bad image leaves a gap.
        number = self.count if self._shuffled else index
        key = os.fsencode(f"{number:08d}_{self._names[index]}")[:_KEY_BYTES] if self._names else None
        return super().finish((*row, key), index)

    def write(self, path: Path, rows: Iterable[Any]) -> None:
        with formats.DatumWriter(path) as writer:
            for image, label, key in rows:
                writer.write(image, label, key=key)
