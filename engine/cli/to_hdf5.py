"""`convert --to hdf5`: a data set for each field."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

import headrace as hr
from headrace import formats
from headrace.cli.dataset import Dataset
from headrace.cli.fields import Fields, bytes_in
from headrace.cli.reading import Skipped, each
from headrace.cli.survey import Alike, Survey, form_of
from headrace.cli.target import Target, as_bytes

_BLOCK_ROWS, _BLOCK_BYTES = 1024, 16 << 20


class Hdf5(Target):
    """A row is a sample's fields. Every image must have the same form."""

    format, suffix = "hdf5", ".h5"

    def __init__(self, data: Dataset, side: int | None, encoded: bool, shuffled: bool) -> None:
        super().__init__(data, side, encoded, shuffled)
        self._alike = Alike(data.source)
        self._dropped: set[str] = set()
        self._blanks: Fields = {}  # For fields that some records lack. An array makes the data set ragged.
        if data.uneven:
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
        if data.image and self._same_format and isinstance(pixels := fields[data.image], np.ndarray):
            stored = given[data.image]  # It keeps its layout.
            if data.is_planar(stored):
                fields[data.image] = pixels.transpose(2, 0, 1)
            elif np.ndim(stored) == 2:
                fields[data.image] = pixels[..., 0]
        for name, blank in self._blanks.items():
            value = fields.get(name, [])
            if isinstance(blank, np.ndarray):
                fields[name] = np.array(value, blank.dtype, ndmin=1)
            elif isinstance(value, list):
                fields[name] = blank
        return {name: _as_utf8(value) for name, value in fields.items() if name not in self._dropped}

    def finish(self, row: Any, index: int) -> Any:
        self._alike.check(form_of(row.get(self._data.image)), index, "Pass --resize N, or --encoded")
        return super().finish(row, index)

    def write(self, path: Path, rows: Iterable[Any]) -> None:
        block, size = list[Fields](), 0
        with formats.HDF5Writer(path) as writer:
            for row in rows:
                block.append(row)
                size += bytes_in(row)
                if len(block) == _BLOCK_ROWS or size > _BLOCK_BYTES:
                    writer.write(self._columns(block))
                    block, size = [], 0
            if block:
                writer.write(self._columns(block))

    def _columns(self, rows: list[Fields]) -> Fields:
        columns: Fields = {name: [row[name] for row in rows] for name in rows[0]}
        for name, blank in self._blanks.items():
            if isinstance(blank, np.ndarray):
                columns[name] = np.fromiter(columns[name], object, len(rows))
        return columns


def _as_utf8(value: Any) -> Any:
    """HDF5's strings are UTF-8, so what is not is spelt out."""
    return as_bytes(value).decode(errors="backslashreplace") if isinstance(value, str) else value
