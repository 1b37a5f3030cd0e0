"""A text file with a line for each image: its path, then its label."""

import os
from array import array
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from headrace.formats import urls
from headrace.formats.access import FileAccess, StorageOptions
from headrace.formats.columns import Columns
from headrace.formats.errors import FormatError
from headrace.formats.image_list_labels import Labels, labels_of
from headrace.formats.image_list_rows import LineError, Row, rows_of
from headrace.formats.paths import PackedStrings, Path, as_paths, digest, relative_names, sampled_sizes
from headrace.formats.source import Extent, Ids, Source


class _ListedURLError(FormatError, ValueError):
    """A list has a URL that cannot be read. It is a ValueError too, as for such a URL in an argument."""


class _Listing(NamedTuple):
    names: PackedStrings
    labels: Labels  # Each distinct label, once.
    label_ids: Ids


class ImageList(Source):
    """`{"image": bytes, "label": ...}` for each line of `file`, which holds a path and then a label.

    Paths are appended to `root`. Without it, relative ones start at the folder of `file`. The label is an
    int, a float, an array if lines have several numbers, a string, or absent.
    """

    def __init__(
        self, file: Path, root: Path | None = None, *, storage_options: StorageOptions = None
    ) -> None:
        self._file_access = FileAccess(storage_options)
        self._file = self._file_access.name(file, "file")
        self._root = None if root is None else self._file_access.name(root, "root")
        self._prefix = os.path.join(self._root or os.path.dirname(self._file), "")

    def __len__(self) -> int:
        return len(self._listing.names)

    def locate(self, ids: Ids) -> Sequence[Extent]:
        names = self._listing.names.take(ids)
        return [Extent(urls.resolve(self._prefix, name)) for name in names]

    def parse(self, records: Sequence[bytes], ids: Ids) -> Columns:
        _, labels, label_ids = self._listing
        if labels is None:
            return {"image": list(records)}
        if isinstance(labels, PackedStrings):
            return {"image": list(records), "label": labels.take(label_ids[ids])}
        rows = labels[label_ids[ids]]
        return {"image": list(records), "label": rows.tolist() if rows.ndim == 1 else rows}

    def fingerprint(self) -> str:
        names, labels, label_ids = self._listing
        values = relative_names(labels) if isinstance(labels, PackedStrings) else labels
        return digest(
            relative_names(as_paths(names, self._file_access)),
            b"" if values is None else values,
            label_ids,
            sampled_sizes(self),
        )

    def __repr__(self) -> str:
        return f"ImageList({self._file!r}, root={self._root!r})"

    def _rows(self) -> Iterator[Row]:
        for number, path, label in rows_of(self._file, self._file_access):
            path = path[2:].lstrip("/") if path.startswith("./") else path
            if "://" in path and urls.ANY_SCHEME.match(path):
                try:
                    path = self._file_access.name(path, "an image")
                except ValueError as error:
                    raise _ListedURLError(f"{self._file}: line {number}: {error}") from None
            yield number, path.lstrip("/") if self._root else path, label

    @cached_property
    def _listing(self) -> _Listing:
        texts: dict[str, int] = {}
        label_ids, line_numbers = array("q"), array("q")

        def paths() -> Iterator[str]:
            for number, path, label in self._rows():
                line_numbers.append(number)
                label_ids.append(texts.setdefault(label, len(texts)))
                yield path

        try:
            names = PackedStrings(paths())
            if not names:
                raise FormatError(
                    f"{self._file}: it lists no images. Each line should be a path and a label."
                )
            ids = np.frombuffer(label_ids, np.int64)
            labels = labels_of(list(texts), ids, lambda label_id: line_numbers[label_ids.index(label_id)])
        except LineError as error:
            problem = f"line {error.args[0]}: {urls.scrubbed(error.args[1])}"
        else:
            return _Listing(names, labels, ids)
        raise FormatError(f"{self._file}: {problem}")  # Out here, with no context that quotes a signed URL.
