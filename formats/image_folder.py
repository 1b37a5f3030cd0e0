"""Images in a folder for each class."""

import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.formats.access import FileAccess, FileStamps, StorageOptions
from headrace.formats.columns import Columns
from headrace.formats.detect import IMAGE_EXTENSIONS, image_type
from headrace.formats.errors import FormatError
from headrace.formats.paths import PackedStrings, Path, digest
from headrace.formats.source import Extent, Ids, Source, hold_files, listed_stamps, sampled_sizes

_log = logging.getLogger("headrace")

# Files with these endings are not images. Data sets often keep one beside each image, and opening them all
# would take minutes on a network.
_OTHER_FILES = (
    *(".txt", ".json", ".xml", ".csv", ".yaml", ".xmp", ".cls", ".npy", ".npz", ".mat", ".pt", ".pkl"),
    *(".mp4", ".mov", ".avi", ".mkv", ".webm", ".wav", ".mp3", ".flac", ".xlsx", ".docx", ".pdf"),
    *(".h5", ".hdf5", ".pth", ".ckpt", ".safetensors", ".pickle", ".cache", ".parquet", ".feather", ".arrow"),
    *(".db", ".sqlite", ".tfrecord", ".tfrecords", ".pyc", ".lnk", ".xls", ".ods", ".doc", ".rtf", ".pptx"),
)
_ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst", ".7z", ".rar")
_BINARY = re.compile(rb"(?!\xff\xfe|\xfe\xff)[^\0-\x08]*[\0-\x08]")  # Text in UTF-16 has zeros too.
_HEADS_AT_ONCE = 4096


class _Listing(NamedTuple):
    names: PackedStrings  # Relative to the root.
    labels: NDArray[np.int32]
    classes: PackedStrings


class ImageFolder(Source):
    """`{"image": bytes, "label": int}` for each image under `root/<class>/`, in torchvision's order.

    An image is a file whose name or first bytes are those of any image type.

    Args:
        root: The path or URL of the folder that holds a subfolder for each class.
        extensions: List only the files whose names end in one of these, in any letter case.
        storage_options: Credentials and settings for URLs.

    Raises:
        ValueError: `extensions` is not a list of endings of names.
        FormatError: On first use, if the class folders hold no images, or if they hold binary files of an
            unknown type and `extensions` is not given.

    Example:
        >>> from pathlib import Path
        >>> Path("photos/cat").mkdir(parents=True)
        >>> _ = Path("photos/cat/1.jpg").write_bytes(b"pixels")
        >>> photos = formats.ImageFolder("photos")
        >>> photos.classes, photos[0]
        (['cat'], {'image': b'pixels', 'label': 0})
    """

    stateless = immutable = fresh_columns = small_files = True
    # The default is on the class, because an object's attributes are part of a disk cache's name.
    _extensions: tuple[str, ...] | None = None

    def __init__(
        self, root: Path, *, extensions: Iterable[str] | None = None, storage_options: StorageOptions = None
    ) -> None:
        self._file_access = FileAccess(storage_options)
        self._root = self._file_access.name(root, "root")
        if extensions is not None:
            self._extensions = _checked(extensions)

    @property
    def classes(self) -> list[str]:
        """The names of the class folders, sorted. A label is an index into them."""
        return list(self._listing.classes)

    def __len__(self) -> int:
        return len(self._listing.names)

    def locate(self, ids: Ids) -> Sequence[Extent]:
        return list(map(Extent, self._paths(self._listing.names.take(ids))))

    def parse(self, records: Sequence[bytes], ids: Ids) -> Columns:
        return {"image": list(records), "label": self._listing.labels[ids].tolist()}

    def fingerprint(self) -> str:
        return digest(self._listing.names.blob, self._listing.labels, sampled_sizes(self))

    def _paths(self, names: Iterable[str]) -> Iterator[str]:
        return (f"{self._root}/{name}" for name in names)

    def _file_stamps(self) -> FileStamps:
        return listed_stamps(self, self._paths(self._listing.names))

    def __repr__(self) -> str:
        return f"ImageFolder({self._root!r})"

    @cached_property
    def _listing(self) -> _Listing:
        images = self._images()
        self._check(loose=images.pop("."), classified=any(images.values()))
        # An empty class keeps its label, so that a split which lacks one agrees with the other splits.
        classes = sorted(folder for folder in images if "/" not in folder)
        label_of = {name: label for label, name in enumerate(classes)}
        folders = sorted((label_of[folder.partition("/")[0]], folder) for folder in images)
        names = PackedStrings(f"{folder}/{name}" for _, folder in folders for name in images[folder])
        hold_files(self, self._paths(names))
        labels = np.array([label for label, _ in folders], np.int32)
        counts = [len(images[folder]) for _, folder in folders]
        return _Listing(names, labels.repeat(counts), PackedStrings(classes))

    def _images(self) -> dict[str, list[str]]:
        """The sorted names of the images in each folder, by its path from the root."""
        images: dict[str, list[str]] = {}
        doubtful: list[tuple[str, list[str]]] = []  # A path, and the list that it joins if it is an image.
        for folder, names in self._file_access.walk(self._root):
            found = images[os.path.relpath(folder, self._root)] = []
            for name in names:
                if name.lower().endswith(self._extensions or IMAGE_EXTENSIONS):
                    found.append(name)
                elif not self._extensions and not name.lower().removesuffix(".gz").endswith(_OTHER_FILES):
                    doubtful.append((f"{folder}/{name}", found))
        doubtful = [(path, found) for path, found in doubtful if self._file_access.is_file(path)]
        unknown: list[str] = []
        for start in range(0, len(doubtful), _HEADS_AT_ONCE):
            block = doubtful[start : start + _HEADS_AT_ONCE]
            heads = self._file_access.heads([path for path, _ in block])
            for (path, found), head in zip(block, heads, strict=True):
                if image_type(head):
                    found.append(os.path.basename(path))
                elif found is not images["."] and _BINARY.match(head):
                    unknown.append(os.path.relpath(path, self._root))
        # An archive is taken to have been unpacked, unless its class has no images.
        filled = {folder.partition("/")[0] for folder, names in images.items() if names}
        unknown = [
            it for it in unknown if it.partition("/")[0] not in filled or not it.lower().endswith(_ARCHIVES)
        ]
        if unknown:  # No table of image types is complete: many microscopes have a format of their own.
            raise FormatError(
                f"{self._root}: {len(unknown)} binary file(s) of no known image type may hold images: "
                f"{', '.join(map(repr, sorted(unknown)[:5]))}{', ...' * (len(unknown) > 5)}. Move them away, "
                "or give ImageFolder the endings of the files to list, such as extensions=['.jpg', '.png']."
            )
        return {folder: sorted(names) for folder, names in images.items()}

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
            wanted = f" with a name that ends in {' or '.join(self._extensions)}" if self._extensions else ""
            raise FormatError(
                f"{self._root}: no images{wanted} were found. ImageFolder reads root/<class>/<image>. "
                "For files of another kind, give their `extensions`."
            )


def _checked(extensions: Iterable[str]) -> tuple[str, ...]:
    single = isinstance(extensions, str) or not isinstance(extensions, Iterable)
    names: list[Any] = [extensions] if single else list(extensions)
    if not names or not all(isinstance(name, str) and name.strip("*.") for name in names):
        raise ValueError(f"extensions must be endings of names, such as ['.jpg', '.png'], not {extensions!r}")
    return tuple(sorted({"." + name.lower().lstrip("*.") for name in names}))
