"""Images, audio or video in a folder for each class."""

import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.formats.access import FileAccess, FileStamps, StorageOptions
from headrace.formats.columns import Columns
from headrace.formats.description import some
from headrace.formats.detect import EXTENSIONS, medium_named, medium_of
from headrace.formats.errors import FormatError
from headrace.formats.paths import PackedStrings, Path, digest
from headrace.formats.source import Extent, Ids, Source, hold_files, listed_stamps, sampled_sizes

_log = logging.getLogger("headrace")

# Files with these endings are no samples. Data sets often keep one beside each sample, and opening them all
# would take minutes on a network.
_OTHER_FILES = (
    *(".txt", ".json", ".xml", ".csv", ".yaml", ".xmp", ".cls", ".npy", ".npz", ".mat", ".pt", ".pkl"),
    *(".h5", ".hdf5", ".pth", ".ckpt", ".safetensors", ".pickle", ".cache", ".parquet", ".feather", ".arrow"),
    *(".db", ".sqlite", ".tfrecord", ".tfrecords", ".pyc", ".lnk", ".xls", ".ods", ".doc", ".rtf", ".pptx"),
    *(".xlsx", ".docx", ".pdf"),
)
_ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst", ".7z", ".rar")
_BINARY = re.compile(rb"(?!\xff\xfe|\xfe\xff)[^\0-\x08]*[\0-\x08]")  # Text in UTF-16 has zeros too.
_HEADS_AT_ONCE = 4096
_UNKNOWN = "unknown"


class _Listing(NamedTuple):
    names: PackedStrings  # Relative to the root.
    labels: NDArray[np.int32]
    classes: PackedStrings


class ClassFolders(Source):
    """The base of the sources that read `root/<class>/<file>`."""

    _media: ClassVar[tuple[str, ...]]
    """The media whose files are listed. The first names the field."""
    _plural: ClassVar[str]
    """What messages call the files."""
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
        return {self._media[0]: list(records), "label": self._listing.labels[ids].tolist()}

    def fingerprint(self) -> str:
        return digest(self._listing.names.blob, self._listing.labels, sampled_sizes(self))

    def _paths(self, names: Iterable[str]) -> Iterator[str]:
        return (f"{self._root}/{name}" for name in names)

    def _file_stamps(self) -> FileStamps:
        return listed_stamps(self, self._paths(self._listing.names))

    def __repr__(self) -> str:
        return f"{self._media[0].title()}Folder({self._root!r})"

    @cached_property
    def _listing(self) -> _Listing:
        files = self._files_by_folder()
        self._check(loose=files.pop("."), classified=any(files.values()))
        # An empty class keeps its label, so that a split which lacks one agrees with the other splits.
        classes = sorted(folder for folder in files if "/" not in folder)
        label_of = {name: label for label, name in enumerate(classes)}
        folders = sorted((label_of[folder.partition("/")[0]], folder) for folder in files)
        names = PackedStrings(f"{folder}/{name}" for _, folder in folders for name in files[folder])
        hold_files(self, self._paths(names))
        labels = np.array([label for label, _ in folders], np.int32)
        counts = [len(files[folder]) for _, folder in folders]
        return _Listing(names, labels.repeat(counts), PackedStrings(classes))

    def _files_by_folder(self) -> dict[str, list[str]]:
        """The sorted names of the files to list in each folder, by its path from the root."""
        wanted = self._extensions or tuple(it for medium in self._media for it in EXTENSIONS[medium])
        files: dict[str, list[str]] = {}
        others: list[tuple[str, list[str]]] = []  # A path, and the list that it joins if it is a sample.
        for folder, names in self._file_access.walk(self._root):
            found = files[os.path.relpath(folder, self._root)] = []
            for name in names:
                if name.lower().endswith(wanted):
                    found.append(name)
                elif not self._extensions and not name.lower().removesuffix(".gz").endswith(_OTHER_FILES):
                    others.append((f"{folder}/{name}", found))
        left_out: dict[str, list[str]] = {}
        for (path, found), medium in zip(others, self._media_of([path for path, _ in others]), strict=True):
            if medium in self._media:
                found.append(os.path.basename(path))
            elif medium and found is not files["."]:
                left_out.setdefault(medium, []).append(os.path.relpath(path, self._root))
        self._report(left_out, filled={folder.partition("/")[0] for folder, names in files.items() if names})
        return {folder: sorted(names) for folder, names in files.items()}

    def _media_of(self, paths: list[str]) -> list[str | None]:
        """Each file's medium, by its name or else its first bytes. Text has none, and other data _UNKNOWN."""
        media = list(map(medium_named, paths))
        doubtful = [at for at, path in enumerate(paths) if not media[at] and self._file_access.is_file(path)]
        for start in range(0, len(doubtful), _HEADS_AT_ONCE):
            block = doubtful[start : start + _HEADS_AT_ONCE]
            for at, head in zip(block, self._file_access.heads([paths[at] for at in block]), strict=True):
                media[at] = medium_of(head) or (_UNKNOWN if _BINARY.match(head) else None)
        return media

    def _report(self, left_out: dict[str, list[str]], filled: set[str]) -> None:
        """Refuse files of unknown types, and warn of other media. `filled` has the classes with samples."""
        # An archive is taken to have been unpacked, unless its class has no samples.
        unknown = [
            it
            for it in left_out.pop(_UNKNOWN, [])
            if it.partition("/")[0] not in filled or not it.lower().endswith(_ARCHIVES)
        ]
        if unknown:  # No table of types is complete: many microscopes have a format of their own.
            medium = self._media[0]
            raise FormatError(
                f"{self._root}: {len(unknown)} binary file(s) of no known {medium} type may hold "
                f"{self._plural}: {some(map(repr, sorted(unknown)))}. Move them away, or give "
                f"{type(self).__name__} the endings of the files to list, such as "
                f"extensions={list(EXTENSIONS[medium][:2])}."
            )
        for medium, names in left_out.items():
            message = "%s: passing over %d %s file(s), such as %r. %sFolder reads those."
            _log.warning(message, self._root, len(names), medium, min(names), medium.title())

    def _check(self, loose: list[str], classified: bool) -> None:
        medium = self._media[0]
        layout = f"{type(self).__name__} reads root/<class>/<{medium}>."
        if loose and classified:
            message = "%s: passing over %d %s(s) that lie in no class folder, such as %r."
            _log.warning(message, self._root, len(loose), self._plural.removesuffix("s"), loose[0])
        elif loose:
            raise FormatError(
                f"{self._root}: its {self._plural}, such as {loose[0]!r}, are not in class subfolders. "
                f"{layout} For a flat folder use Files, or ImageList if a file lists the labels."
            )
        elif not classified:
            wanted = f" with a name that ends in {' or '.join(self._extensions)}" if self._extensions else ""
            raise FormatError(
                f"{self._root}: no {self._plural}{wanted} were found. {layout} "
                "For files of another kind, give their `extensions`."
            )


class ImageFolder(ClassFolders):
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
    _media, _plural = ("image",), "images"


class AudioFolder(ClassFolders):
    """`{"audio": bytes, "label": int}` for each audio or video file under `root/<class>/`.

    Videos are listed for their sound tracks. In all else it is like `ImageFolder`.

    Args:
        root: The path or URL of the folder that holds a subfolder for each class.
        extensions: List only the files whose names end in one of these, in any letter case.
        storage_options: Credentials and settings for URLs.

    Raises:
        ValueError: `extensions` is not a list of endings of names.
        FormatError: On first use, if the class folders hold no such files, or if they hold binary files of an
            unknown type and `extensions` is not given.

    Example:
        >>> from pathlib import Path
        >>> Path("words/yes").mkdir(parents=True)
        >>> _ = Path("words/yes/1.wav").write_bytes(b"samples")
        >>> formats.AudioFolder("words")[0]
        {'audio': b'samples', 'label': 0}
    """

    stateless = immutable = fresh_columns = True
    _media, _plural = ("audio", "video"), "audio files"


class VideoFolder(ClassFolders):
    """`{"video": bytes, "label": int}` for each video under `root/<class>/`. It is like `ImageFolder`.

    Args:
        root: The path or URL of the folder that holds a subfolder for each class.
        extensions: List only the files whose names end in one of these, in any letter case.
        storage_options: Credentials and settings for URLs.

    Raises:
        ValueError: `extensions` is not a list of endings of names.
        FormatError: On first use, if the class folders hold no videos, or if they hold binary files of an
            unknown type and `extensions` is not given.

    Example:
        >>> from pathlib import Path
        >>> Path("actions/jump").mkdir(parents=True)
        >>> _ = Path("actions/jump/1.mp4").write_bytes(b"frames")
        >>> formats.VideoFolder("actions")[0]
        {'video': b'frames', 'label': 0}
    """

    stateless = immutable = fresh_columns = True
    _media, _plural = ("video",), "videos"


def _checked(extensions: Iterable[str]) -> tuple[str, ...]:
    single = isinstance(extensions, str) or not isinstance(extensions, Iterable)
    names: list[Any] = [extensions] if single else list(extensions)
    if not names or not all(isinstance(name, str) and name.strip("*.") for name in names):
        raise ValueError(f"extensions must be endings of names, such as ['.jpg', '.png'], not {extensions!r}")
    return tuple(sorted({"." + name.lower().lstrip("*.") for name in names}))
