"""`convert --to tfrecord`: an Example for each sample."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from headrace import formats
from headrace.cli.fields import SIZE_KEYS
from headrace.cli.survey import form_of
from headrace.cli.target import Target, as_bytes


class Examples(Target):
    """A row is a record's bytes. A TFRecord's are copied, unless its images must change."""

    format, suffix = "tfrecord", ".tfrecord"

    def prepare(self, record: Any) -> Any:
        data = self._data
        if self._same_format and not (self._side or self._encoded or data.bgr):
            return record
        fields = self._with_image(data.fields(record), as_file=True)
        if data.image and isinstance(pixels := fields[data.image], np.ndarray):
            for keys, size in zip(SIZE_KEYS, pixels.shape, strict=True):
                fields[next((key for key in keys if key in fields), keys[0])] = size
            fields[data.image] = self._as_uint8_or_float32(pixels).tobytes()
        kept = {name: as_bytes(value) for name, value in fields.items() if self._holds(name, value)}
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

    def write(self, path: Path, rows: Iterable[Any]) -> None:
        with formats.TFRecordWriter(path) as writer:
            for row in rows:
                writer.write(row)
