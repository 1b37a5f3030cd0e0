"""The formats that `convert` writes: what each makes of a sample, and what it cannot hold."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

import headrace as hr
from headrace import formats
from headrace.cli.dataset import SIZE_KEYS, Dataset, Fields
from headrace.cli.pixels import as_caffe_reads, decode, encode, resize, swap_red_and_blue
from headrace.cli.reading import Skipped, each
from headrace.cli.sniff import is_encoded
from headrace.cli.survey import Survey, form_of

_BLOCK_ROWS, _BLOCK_BYTES = 1024, 16 << 20
_KEY_BYTES = 511  # The most that LMDB takes.


class Target(ABC):
    suffix: str

    def __init__(self, data: Dataset, side: int | None, encoded: bool, shuffled: bool) -> None:
        self._data, self._side, self._encoded, self._shuffled = data, side, encoded, shuffled
        self.notes: set[str] = set()

    @abstractmethod
    def prepare(self, record: Any) -> Any:
        """A row, from one of the source's samples. Several threads call it."""

    def finish(self, row: Any, index: int) -> Any:
        """The row to write. It is called in order, with the sample's index in the source."""
        return row

    @abstractmethod
    def write(self, path: Path, rows: Iterable[Any]) -> int:
        """Write one file or database, and count its rows."""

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
                image = resize(pixels, side)
                fields = fields | {key: side for keys in SIZE_KEYS[:2] for key in keys if key in fields}
                if any(name != data.image and is_encoded(value) for name, value in fields.items()):
                    self.notes.add(f"only {data.image!r} is resized. Other images keep their size")
            elif not as_file:
                image = pixels
        if as_file and isinstance(image, np.ndarray):
            image = encode(image, picture)
            if "image/format" in fields:
                fields = fields | {"image/format": b"JPEG" if image.startswith(b"\xff\xd8") else b"PNG"}
        return fields | {data.image: image}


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


class Examples(Target):
    suffix = ".tfrecord"

    def prepare(self, record: Any) -> Any:
        data = self._data
        if data.format == "tfrecord" and not (self._side or self._encoded or data.bgr):
            return record
        fields = self._with_image(data.fields(record), as_file=True)
        if data.image and isinstance(pixels := fields[data.image], np.ndarray):
            if pixels.dtype not in (np.uint8, np.float32):
                self.notes.add(f"{pixels.dtype} pixels are stored as float32")
                pixels = pixels.astype(np.float32)
            for keys, size in zip(SIZE_KEYS, pixels.shape, strict=True):
                fields[next((key for key in keys if key in fields), keys[0])] = size
            fields[data.image] = pixels.tobytes()
        kept = {name: _as_bytes(value) for name, value in fields.items() if self._holds(name, value)}
        return formats.encode_example(kept)

    def _holds(self, name: str, value: Any) -> bool:
        kind, shape = form_of(value)
        if kind and kind.startswith(("steps", "complex", "object", "void")):
            self._drop(name, f"an Example cannot hold {kind}")
            return False
        if len(shape) > 1:
            self.notes.add(f"{name!r} is flattened, since a feature is a list")
        if isinstance(value, np.ndarray | np.generic) and kind == "float64":
            self.notes.add(f"{name!r} is rounded to float32")
        return True

    def write(self, path: Path, rows: Iterable[Any]) -> int:
        count = 0
        with formats.TFRecordWriter(path) as writer:
            for row in rows:
                writer.write(row)
                count += 1
        return count


class Hdf5(Target):
    suffix = ".h5"

    def __init__(self, data: Dataset, side: int | None, encoded: bool, shuffled: bool) -> None:
        super().__init__(data, side, encoded, shuffled)
        self._dropped: set[str] = set()
        self._blanks: Fields = {}  # For fields that some records lack. An array makes the data set ragged.
        if data.examples or data.format in ("tar", "hdf5"):
            self._plan()

    def _plan(self) -> None:
        """A data set has one type and shape, and records need not, so all are looked at first."""
        data, survey = self._data, Survey()

        def look(record: Any) -> Fields:
            return {name: form_of(value) for name, value in data.fields(record).items() if name != data.image}

        for forms in each(hr.Pipeline(data.source), look, Skipped(), "Surveying", len(data.source)):
            survey.add(forms)
        for name in survey.forms:
            types, shapes, missing = survey.types(name), survey.shapes(name), survey.missing(name)
            kind = types[0] if len(types) == 1 and not types[0].startswith(("steps", "object")) else None
            if kind and len(shapes) == 1 and not missing:
                continue
            if kind in ("bytes", "str") and shapes <= {(), (0,)}:
                self._blanks[name] = b"" if kind == "bytes" else ""
                self.notes.add(f"{name!r} is empty where a record lacks it")
            elif kind and kind not in ("bytes", "str") and max(map(len, shapes)) <= 1:
                self._blanks[name] = np.empty(0, kind)
            else:
                self._dropped.add(name)
                self._drop(name, f"no data set can hold its values ({', '.join(types) or 'it has none'})")

    def prepare(self, record: Any) -> Fields:
        data, given = self._data, self._data.fields(record)
        fields = self._with_image(given, as_file=False)
        if data.image and data.format == "hdf5" and isinstance(pixels := fields[data.image], np.ndarray):
            stored = given[data.image]  # It keeps its layout.
            fields[data.image] = (
                pixels.transpose(2, 0, 1)
                if data.is_planar(stored)
                else pixels[..., 0]
                if np.ndim(stored) == 2
                else pixels
            )
        for name, blank in self._blanks.items():
            value = fields.get(name, [])
            if isinstance(blank, np.ndarray):
                fields[name] = np.array(value, blank.dtype, ndmin=1)
            elif isinstance(value, list):
                fields[name] = blank
        return {name: _as_utf8(value) for name, value in fields.items() if name not in self._dropped}

    def write(self, path: Path, rows: Iterable[Any]) -> int:
        block, count, size, first = list[Fields](), 0, 0, None
        with formats.HDF5Writer(path) as writer:
            for row in rows:
                form = form_of(row.get(self._data.image))
                if form != (first := first or form):
                    raise hr.Error(f"the images differ: {first} and {form}. Pass --resize N, or --encoded.")
                block.append(row)
                count += 1
                size += sum(
                    len(v) if isinstance(v, bytes | str) else getattr(v, "nbytes", 8) for v in row.values()
                )
                if len(block) == _BLOCK_ROWS or size > _BLOCK_BYTES:
                    writer.write(self._columns(block))
                    block, size = [], 0
            if block:
                writer.write(self._columns(block))
        return count

    def _columns(self, rows: list[Fields]) -> Fields:
        columns: Fields = {name: [row[name] for row in rows] for name in rows[0]}
        for name, blank in self._blanks.items():
            if isinstance(blank, np.ndarray):
                columns[name] = np.fromiter(columns[name], object, len(rows))
        return columns


def _as_bytes(value: Any) -> Any:
    """A name that is not UTF-8 goes back to the bytes that it came from."""
    return value.encode(errors="surrogateescape") if isinstance(value, str) else value


def _as_utf8(value: Any) -> Any:
    """HDF5's strings are UTF-8, so what is not is spelt out."""
    return _as_bytes(value).decode(errors="backslashreplace") if isinstance(value, str) else value


TARGETS: dict[str, type[Target]] = {"tfrecord": Examples, "lmdb": Lmdb, "hdf5": Hdf5}
