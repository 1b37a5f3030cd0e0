"""Images, audio and video as the command sees them: as loose files, or in a folder for each class."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from itertools import filterfalse, islice
from typing import Any, ClassVar

import numpy as np

from headrace.formats import urls
from headrace.formats.class_folders import AudioFolder, ClassFolders, ImageFolder, VideoFolder
from headrace.formats.description import (
    FILES_OPENED,
    FORMATS,
    Fields,
    Format,
    counted,
    files_by_format,
    is_vague,
    sample_files,
)
from headrace.formats.detect import EXTENSIONS, medium_named, medium_of
from headrace.formats.errors import Error
from headrace.formats.files import Files
from headrace.formats.paths import absolute, is_hidden, walk
from headrace.formats.source import Source

_FOLDERS_SEEN = 50


class _LooseFiles(Format):
    """Files of one medium, with no labels."""

    priority, image_field, label_field = -1, "", ""

    @classmethod
    def recognises(cls, path: str, head: bytes, inflated: bool) -> bool:
        medium = None if inflated else medium_of(head)
        if (
            medium == "video" and medium_named(path) == "audio"
        ):  # Such as an .m4a that starts as any MP4 does.
            medium = "audio"
        # An MP3's signature is short, and files with none, such as tokens, may start with it by chance.
        claimed = (kind.extensions for kind in FORMATS.values() if not kind.medium)
        return medium == cls.medium and not (medium == "audio" and any(map(path.lower().endswith, claimed)))

    def open(self) -> Source:
        self._folder = os.path.commonpath([os.path.dirname(file) for file in self.files])
        return Files(self.files)

    def fields(self, sample: Any) -> Fields:
        return {self.medium: sample["data"], "path": sample["path"][len(self._folder) :].lstrip("/")}

    def sample_names(self) -> list[str]:
        return [os.path.relpath(file, self._folder) for file in self.files]

    def for_training(self) -> tuple[Source, str | None]:
        return self.source, "data"


class ImagesFormat(_LooseFiles):
    name, medium, extensions, image_field = "images", "image", EXTENSIONS["image"], "image"


class AudioFormat(_LooseFiles):
    name, medium, extensions = "audio", "audio", EXTENSIONS["audio"]


class VideoFormat(_LooseFiles):
    name, medium, extensions = "video", "video", EXTENSIONS["video"]


class LabelledFiles(Format):
    """Each sample is a file, whose label is in the source's listing."""

    image_field, label_field = "", "label"

    def all_labels(self) -> Iterable[Any]:
        count = len(self.source)  # `parse` takes the labels from the listing, so it needs no real files.
        labels: Iterable[Any] = self.source.parse([b""] * count, np.arange(count)).get("label", ())
        return labels


class _ClassFoldersFormat(LabelledFiles):
    _source_type: ClassVar[type[ClassFolders]]

    @classmethod
    def takes_whole(cls, path: str, named: bool) -> bool:
        return not urls.typed(path) and (named or _medium_of_classes(path) == cls.medium)

    def open(self) -> Source:
        source = self._source_type(self._only(self.files))
        self.classes = source.classes
        return source

    def sample_names(self) -> list[str]:
        return [os.path.relpath(file, self.files[0]) for file in sample_files(self.source)]


class FolderFormat(_ClassFoldersFormat):
    name, medium, _source_type, image_field = "folder", "image", ImageFolder, "image"

    def verify_files(self) -> None:
        """`images/` beside `masks/` is no pair of classes: each image needs a mask."""

        def count(name: str) -> int:
            return sum(len(names) for _, names in walk(absolute(f"{self.files[0]}/{name}", "PATH")))

        for masks in filter(None, (re.fullmatch(r"(?i)(.*)masks?", name) for name in self.classes)):
            for images in self.classes:
                is_pair = re.fullmatch(rf"(?i){re.escape(masks[1])}(image|img)s?", images)
                if is_pair and (found := count(masks[0])) < (wanted := count(images)):
                    raise Error(
                        f"not every image has a mask: {self.files[0]} has {counted(found, 'file')} in "
                        f"{masks[0]}, but {wanted:,} in {images}. Name that folder to check it alone."
                    )


class AudioFolderFormat(_ClassFoldersFormat):
    name, medium, _source_type = "audio-folder", "audio", AudioFolder


class VideoFolderFormat(_ClassFoldersFormat):
    name, medium, _source_type = "video-folder", "video", VideoFolder


def commonest_medium(counts: Counter[str]) -> str:
    """Of media with as many files, a video is taken to be the source of the audio beside it."""
    return max(("image", "video", "audio"), key=counts.__getitem__)


def _medium_of_classes(folder: str) -> str | None:
    """What the first subfolders mostly hold. None if that is no medium, or if other data lies nearby."""
    counts = Counter[str]()
    for parent, folders, names in islice(os.walk(folder, followlinks=True), _FOLDERS_SEEN):
        folders[:] = sorted(filterfalse(is_hidden, folders))
        files = sorted(os.path.join(parent, name) for name in filterfalse(is_hidden, names))
        media = {file: medium_named(file) for file in files}
        unnamed = [file for file in files if not media[file]]
        for name, found in files_by_format(unnamed[:FILES_OPENED] + files[:1]).items():
            if not is_vague(name):
                if not FORMATS[name].medium:
                    return None
                media |= dict.fromkeys(found, FORMATS[name].medium)
        if parent != folder:
            counts.update(filter(None, media.values()))
    return commonest_medium(counts) if counts else None
