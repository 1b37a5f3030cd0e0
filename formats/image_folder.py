"""Images in a folder for each class."""

import logging
import os
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.formats.access import FileAccess, StorageOptions
from headrace.formats.columns import Columns
from headrace.formats.detect import IMAGE_EXTENSIONS
from headrace.formats.errors import FormatError
from headrace.formats.paths import PackedStrings, Path, digest, sampled_sizes
from headrace.formats.source import Extent, Ids, Source

_log = logging.getLogger("headrace")


class _Listing(NamedTuple):
    names: PackedStrings  # Relative to the root.
    labels: NDArray[np.int32]
    classes: PackedStrings


class ImageFolder(Source):
    """`{"image": bytes, "label": int}` for each image under `root/<class>/`, in torchvision's order."""

    def __init__(self, root: Path, *, storage_options: StorageOptions = None) -> None:
        self._file_access = FileAccess(storage_options)
        self._root = self._file_access.name(root, "root")

    @property
    def classes(self) -> list[str]:
        """The names of the class folders, sorted. A label is an index into them."""
        return list(self._listing.classes)

    def __len__(self) -> int:
        return len(self._listing.names)

    def locate(self, ids: Ids) -> Sequence[Extent]:
        return [Extent(f"{self._root}/{name}") for name in self._listing.names.take(ids)]

    def parse(self, records: Sequence[bytes], ids: Ids) -> Columns:
        return {"image": list(records), "label": self._listing.labels[ids].tolist()}

    def fingerprint(self) -> str:
        return digest(self._listing.names.blob, self._listing.labels, sampled_sizes(self))

    def __repr__(self) -> str:
        return f"ImageFolder({self._root!r})"

    @cached_property
    def _listing(self) -> _Listing:
        images = {
            os.path.relpath(folder, self._root): sorted(filter(_is_image, names))
            for folder, names in self._file_access.walk(self._root)
        }
        self._check(loose=images.pop("."), classified=any(images.values()))
        # An empty class keeps its label, so that a split which lacks one agrees with the other splits.
        classes = sorted(folder for folder in images if "/" not in folder)
        label_of = {name: label for label, name in enumerate(classes)}
        folders = sorted((label_of[folder.partition("/")[0]], folder) for folder in images)
        names = PackedStrings(f"{folder}/{name}" for _, folder in folders for name in images[folder])
        labels = np.array([label for label, _ in folders], np.int32)
        counts = [len(images[folder]) for _, folder in folders]
        return _Listing(names, labels.repeat(counts), PackedStrings(classes))

    def _check(self, loose: list[str], classified: bool) -> None:
        if loose and classified:
            message = "%s: passing over %d image(s) that lie in no class folder, such as %r."
            _log.warning(message, self._root, len(loose), loose[0])
        elif loose:
            raise FormatError(
                f"{self._root}: its images, such as {loose[0]!r}, are not in class subfolders. "
                "ImageFolder reads root/<class>/<image>. For a flat folder use Files, "
                "or ImageList if a file lists the labels."
            )
        elif not classified:
            raise FormatError(
                f"{self._root}: no images were found. ImageFolder reads root/<class>/<image>, "
                f"where an image's name ends in one of {' '.join(IMAGE_EXTENSIONS)}"
            )


def _is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_EXTENSIONS)
