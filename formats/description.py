"""How a format describes itself to the `headrace` command, and which format each file has."""

import os
import re
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import Any, ClassVar

import numpy as np

from headrace.formats.access import FileAccess
from headrace.formats.detect import codec_of, starts_with
from headrace.formats.errors import Error
from headrace.formats.source import Source
from headrace.formats.storage.contents import Inflated

Fields = dict[str, Any]
"""A sample's values by name. A tuple holds the steps of a SequenceExample's list."""

FORMATS: dict[str, type["Format"]] = {}
"""Every subclass of `Format` that has a name."""

EMPTY, UNKNOWN = "empty", "unknown"  # What `files_by_format` calls the files of no format.
FILES_OPENED = 200  # For each suffix. Later files are taken to be like most of these.

_HEAD_BYTES = 1 << 16


class Format(ABC):
    r"""Tells the `headrace` command how to recognise and read one kind of data. Defining a subclass adds it.

    A subclass needs a `name`, a `signature` or `recognises`, and `open`. The command makes the instance.

    Args:
        files: The files that hold the data. They are kept as `self.files`, and the others likewise.
        image: The value of --image. After `peek`, the command sets `self.image` to the image's field.
        label: The value of --label. After `peek`, the command sets `self.label` to the label's field.
        root: The value of --root.

    Example:
        >>> class Subtitles(formats.Format):
        ...     name, signature = "webvtt", rb"WEBVTT\n"
        ...
        ...     def open(self):
        ...         return formats.TextLines(self.files)
        >>> from pathlib import Path
        >>> from headrace.cli import main
        >>> _ = Path("film.vtt").write_text("WEBVTT\n\n00:01.000 --> 00:02.000\nHello\n")
        >>> status = main(["inspect", "film.vtt"])
        Format: webvtt
        Records: 4
        ...
    """

    name: ClassVar[str]
    """What --format calls it."""

    signature: ClassVar[bytes | None] = None
    """A regular expression for the first bytes of a file, in which a dot matches any byte."""
    priority: ClassVar[int] = 0
    """If several formats recognise a file, the one with the highest priority has it."""
    plain_text: ClassVar[bool] = False
    """A README could pass for this format, so it is chosen only where no other is found."""
    extensions: ClassVar[tuple[str, ...]] = ()
    """A damaged file with one of these endings is read and fails, instead of being passed over."""
    sidecars: ClassVar[str] = ""
    """A regular expression for the names of files that lie beside the data, and are not among `files`."""
    takes_root: ClassVar[bool] = False
    """It lists other files, by paths that start at --root."""
    settings: ClassVar[Mapping[str, Callable[[str], Any]]] = {}
    """What `--format name:key=value,...` may set, with each value's type. The values go in `self.chosen`."""

    image_field: ClassVar[str | None] = None
    """The image's field, or "" if there is none. With None, it is guessed, and records may be uneven."""
    medium: ClassVar[str] = ""
    """If each sample is a whole file, "image", "audio" or "video", which also names the file's field."""
    label_field: ClassVar[str | None] = None
    """The label's field, or "" if there is none. With None, it is guessed."""
    documents: ClassVar[bool] = False
    """Its records are often text or tokens. Where they have no image, `preview` draws their values."""
    bgr: ClassVar[bool] = False
    """Raw pixels have blue first, as in Caffe's databases."""
    numbers_as_text: ClassVar[bool] = False
    """`fields` parses numbers from text, so a number among names is one more name."""
    examples = False
    """The records are TensorFlow's Examples, in which an absent list is an empty one."""
    classes: Sequence[str] = ()
    """The names that the labels are indices of."""
    box_labels: Mapping[Any, str] | None = None
    """If the records have "boxes" with their "labels", as `Coco` gives them, the names of those labels."""

    sparse: ClassVar[bool] = False
    """A file may be mostly a hole, which takes no time to scan."""
    estimable: ClassVar[bool] = True
    """The lengths of the first extents and the size of the files tell about how many records there are."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "name" in vars(cls):
            FORMATS[cls.name] = cls

    def __init__(self, files: list[str], image: str | None, label: str | None, root: str | None) -> None:
        self.files, self.image, self.label, self.root = files, image, label, root
        self.chosen: dict[str, Any] = {}
        self.notes: list[str] = []
        """Sentences for the user about how the data is read."""

    @classmethod
    def recognises(cls, path: str, head: bytes, inflated: bool) -> bool:
        """Whether a file is in this format. By default, whether it starts with `signature`.

        Args:
            path: The file.
            head: Its first 64 KiB. If no format recognises those of a compressed file, all are asked again.
            inflated: True that second time, when `head` is the start of the decompressed contents.
        """
        return cls.signature is not None and starts_with(head, cls.signature)

    @classmethod
    def takes_whole(cls, path: str, named: bool) -> bool:
        """Whether to open a folder or a URL as it is, and not look at its files one by one.

        Args:
            path: As the user gave it.
            named: True if --format names this format.
        """
        return False

    @classmethod
    def takes_over(cls, paths: list[str], found: "Format") -> list[str] | None:
        """The files to read in this format, if it fits better than the one that their bytes show.

        Args:
            paths: As the user gave them.
            found: The format that would be opened otherwise. Notes for the user go in its `notes`.
        """
        return None

    @abstractmethod
    def open(self) -> Source:
        """Make the source that reads `files`."""

    @cached_property
    def source(self) -> Source:
        """What `open` gave."""
        return self.open()

    def peek(self, samples: list[Any]) -> None:  # noqa: B027
        """Learn from the first few samples. It is called once, before `fields`."""

    def fields(self, sample: Any) -> Fields:
        """A sample as values by name. By default, nested dicts get names such as "a/b"."""
        return flatten(sample) if isinstance(sample, Mapping) else {"record": sample}

    def medium_in(self, name: str) -> str | None:
        """The medium whose files the field `name` must hold, if the format tells. Otherwise its bytes do."""
        return name if name == self.medium else None

    def verify(self, fields: Fields, decode: Callable[[bytes], object]) -> None:  # noqa: B027
        """Raise `FormatError` for a fault of a sample that only this format can see.

        Args:
            fields: The sample, as `fields` gave it.
            decode: Raises for bytes that are not a good image file.
        """

    def verify_files(self) -> None:  # noqa: B027
        """Raise `Error` for a fault that no one sample shows."""

    def all_labels(self) -> Iterable[Any] | None:
        """Every sample's label, if those are known without reading the samples."""
        return None

    def sample_names(self) -> list[str]:
        """If each sample is a file, the names that Caffe's `convert_imageset` would put in its keys."""
        return []

    def for_training(self) -> tuple[Source, str | None]:
        """The source that a training pipeline would read, and the key of the image in its samples.

        The key is None if only `fields` can find the image.
        """
        return self.source, self.image if type(self).fields is Format.fields else None

    def _only(self, paths: list[str]) -> str:
        if len(paths) > 1:
            raise Error(f"only one {self.name} can be read at a time, but found {some(paths)}. Name one.")
        return paths[0]


def files_by_format(files: Iterable[str]) -> dict[str, list[str]]:
    """The files, under the name of each one's format, or under EMPTY or UNKNOWN."""
    seen: defaultdict[str, Counter[str]] = defaultdict(Counter)
    found: dict[str, list[str]] = {}
    for file in files:
        votes = seen[_suffix(file) or shard_family(file)]
        if votes.total() < FILES_OPENED:
            votes[name := _format_of(file)] += 1
        else:
            name = max(votes, key=votes.__getitem__)
        found.setdefault(name, []).append(file)
    return found


def is_vague(name: str) -> bool:
    """Whether a stray or a damaged file could be listed under this name by `files_by_format`."""
    return name in (EMPTY, UNKNOWN) or FORMATS[name].plain_text


def _format_of(path: str) -> str:
    if not os.path.isfile(path):  # A dangling link, or a pipe that would never answer.
        return UNKNOWN
    if not (head := head_of(path)):
        return EMPTY
    return _recognised(path, head, False) or _recognised(path, inflated_head_of(path), True) or UNKNOWN


def _recognised(path: str, head: bytes, inflated: bool) -> str | None:
    kinds = sorted(FORMATS.values(), key=lambda kind: -kind.priority)
    return next((kind.name for kind in kinds if head and kind.recognises(path, head, inflated)), None)


def head_of(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read(_HEAD_BYTES)


def inflated_head_of(path: str) -> bytes:
    """The start of a compressed file's contents. It is empty for any other file."""
    codec = codec_of(head_of(path)) or "zlib"  # zlib has no signature to trust, so it is simply tried.
    return Inflated(path, codec, os.path.getsize(path), FileAccess().reader(path)).read(0, _HEAD_BYTES)


def text_of(head: bytes) -> str | None:
    """The start of a file as text, or None if the file is binary."""
    text = head.decode("utf-8-sig", "replace")
    return None if "\0" in text or text.count("\ufffd") > 1 + len(text) // 10 or codec_of(head) else text


def shard_family(file: str) -> str:
    """What the names of one data set's shards have in common."""
    suffix = _suffix(file)
    return re.sub(r"\d+", "0", os.path.basename(file)) if suffix in ("", ".gz", ".txt", ".json") else suffix


def _suffix(file: str) -> str:
    return re.sub(r"\d+", "0", os.path.splitext(file)[1].lower())


def sample_files(source: Source) -> Iterator[str]:
    """The file of each sample."""
    return (os.fspath(extent.file) for extent in source.locate(np.arange(len(source))))


def flatten(sample: Mapping[str, Any], prefix: str = "") -> Fields:
    """The values of nested dicts, each named by its path."""
    fields: Fields = {}
    for name, value in sample.items():
        fields |= flatten(value, f"{prefix}{name}/") if isinstance(value, dict) else {prefix + name: value}
    return fields


def some(names: Iterable[str], most: int = 5) -> str:
    """The first few names, for a message, with "..." if there are more."""
    shown = list(islice(names, most + 1))
    return ", ".join(shown[:most] + ["..."] * (len(shown) > most))


def counted(count: int, noun: str) -> str:
    """Such as "1 record" or "1,200 records"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"
