"""A data set as the commands see it: its image and label whatever the format, and reading it in parallel."""

import json
import logging
import os
import re
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, TypeVar

import numpy as np

import headrace as hr
from headrace import formats
from headrace.cli import clips
from headrace.cli.output import progress
from headrace.cli.values import SIZE_KEYS, decode, raw_image, swap_red_and_blue
from headrace.formats import urls
from headrace.formats.description import Fields, counted, flatten, some
from headrace.formats.detect import SUFFIXES, is_decodable, medium_named

Result = TypeVar("Result")

QUICK_BYTES = 256 << 20  # The most that `inspect` and `preview` scan to count the records.
ROOT_ADVICE = "--root says where the paths start. If the file lists no images, pass --format text."

_PEEKED = 32  # The records that the image and the label are guessed from.
_RUNS = 100  # A sample of a source is taken from this many places.
_SMALLEST_SIDE = 8  # Below it, a table of numbers is likelier than a grey image.
_SPLITS = re.compile(r"(?<![a-z])(train|data_batch|test|val|eval)", re.IGNORECASE)

# The usual names of fields, the likeliest first.
_ENCODED = ("image", "image/encoded", *SUFFIXES["image"])
_SURE_IMAGES = (*_ENCODED, "images", "img", "imgs", "image_raw", "encoded", "pixels")
_IMAGES = (*_SURE_IMAGES, "data", "x")
_SURE_LABELS = ("label", "labels", "image/class/label", "cls", "class", "class_id", "target", "targets")
_LABELS = (*_SURE_LABELS, "y")
_JSON_LABELS = (*_SURE_LABELS, "label_id", "class_name", "category", "category_id")  # In JSON, y is a place.


class Dataset:
    """Opens `format`, and finds the image and the label in its first records.

    `name` is for messages, and `channels` is the value of --channels.
    """

    def __init__(self, name: str, format: formats.Format, channels: str | None) -> None:
        self.name, self.format, self.notes, self.source = name, format, format.notes, format.source
        self.bgr = channels == "bgr" if channels else format.bgr
        self.uneven = format.image_field is None  # A field may be absent, or change its type or shape.
        self.wants_label = "" not in (format.label, format.label_field)
        self.clip_media: dict[str, str] = {}
        """After `find_clips`, "audio" or "video" for each field of such files."""
        self._warn_of_splits()
        self.samples = list(each(hr.Pipeline(self.source).take(_PEEKED), lambda sample: sample, Skipped()))
        format.peek(self.samples)
        self.peeked: list[Fields] = []  # The fields of those first samples that are good.
        for sample in self.samples:
            with suppress(hr.FormatError):
                self.peeked.append(format.fields(sample))
        self.names = _names_in(self.peeked)
        format.image = self._find_image()
        format.label = self._find_label() if format.label or self.wants_label else None
        # Later records are searched too, unless the format knows its label or the user was asked to choose.
        self._seeks_label = self.wants_label and format.label_field is None and not _labels_in(self.peeked)

    @property
    def image(self) -> str | None:
        """The image's field."""
        return self.format.image

    @property
    def label(self) -> str | None:
        """The label's field, or its path inside a field of JSON, such as "json/label"."""
        return self.format.label

    def find_clips(self) -> None:
        """Tell which fields hold audio or video files. It is an error if their decoders are missing."""
        media = {}
        for name in self.names:
            files = [fields[name] for fields in self.peeked if isinstance(fields.get(name), bytes)]
            if name != self.image and (medium := clips.medium_in(files, self.format.medium_in(name))):
                media[name] = medium
        self.clip_media = media

    def clips_in(self, fields: Fields) -> Iterator[tuple[str, str, bytes]]:
        """The field, the medium and the bytes of each audio or video file of a record."""
        for name, value in fields.items():
            medium = self.clip_media.get(name) or self.format.medium_in(name)
            if medium in clips.MEDIA and isinstance(value, bytes):
                yield name, medium, value

    def _warn_of_splits(self) -> None:
        files = (file for file in self.format.files if not medium_named(file))
        parts = self.format.classes or map(os.path.basename, files)
        found = {match[1].lower(): name for name in parts if (match := _SPLITS.search(name))}
        is_mixed = found.keys() & {"train", "data_batch"} and found.keys() & {"test", "val", "eval"}
        if is_mixed and len(self.format.classes) < 4:
            self.notes.append(f"reading {some(found.values())} together. Name one split to keep them apart.")

    def _named(self, option: str, name: str, names: list[str]) -> str:
        if self.peeked and name not in names:
            raise hr.Error(f"{option}: {self.name} has no field {name!r}, only {some(names, 20)}")
        return name

    def _pick(self, option: str, names: list[str]) -> str | None:
        if len(names) > 1:
            self.notes.append(f"any of {some(names)} could be the {option[2:]}. Choose with {option}.")
        return names[0] if len(names) == 1 else None

    def _find_image(self) -> str | None:
        if self.image is not None:
            image: str | None = self._named("--image", self.image, self.names)
        elif self.format.image_field is not None:
            image = self.format.image_field or None
        else:
            images = list(filter(self._holds_images, self.names))
            image = self._pick("--image", _likeliest(images, _IMAGES) or images)
        if image and any(_is_rgba_or_float(fields.get(image), fields) for fields in self.peeked):
            self.notes.append(
                f"{image!r} is taken as RGBA. If it is grey float32, add a feature channels = 1."
            )
        return image

    def _holds_images(self, name: str) -> bool:
        lengths = set()
        for fields in self.peeked:
            try:
                picture = self.picture(fields, name)
            except hr.FormatError:
                continue
            if isinstance(picture, bytes):
                if is_decodable(picture):
                    return True
                lengths.add(len(picture))
            elif picture.shape[2] in (1, 3, 4) and (
                np.ndim(fields[name]) != 2 or min(picture.shape[:2]) >= _SMALLEST_SIDE
            ):
                return True
        if not lengths or name.lower() not in _SURE_IMAGES:
            return False
        size = lengths.pop()
        if self.format.examples and not lengths and not size % 4 and size >= _SMALLEST_SIDE**2:
            self.notes.append(
                f"{name!r} may be raw pixels, but no height and width features say in what shape."
            )
            return False
        return name.lower() in _ENCODED  # Bytes under such a name are images, which must be damaged.

    def _find_label(self) -> str | None:
        if self.label:
            return self._named("--label", self.label, self.names + _names_in(map(_inside_json, self.peeked)))
        if (usual := self.format.label_field) is not None:
            return usual if usual in self.names or not self.peeked else None
        return self._pick("--label", _labels_in(self.peeked))

    def label_in(self, fields: Fields) -> str | None:
        """The label's name in one record, for a data set whose first records showed no label."""
        return next(iter(_labels_in([fields])), None) if self._seeks_label else None

    def with_label(self, fields: Fields, label: str) -> Fields:
        """`fields`, with the label added if it lies inside a field of JSON."""
        if label not in fields and label in (inside := _inside_json(fields)):
            return fields | {label: inside[label]}
        return fields

    def label_of(self, fields: Fields) -> Any:
        """The label in Python's own types, with a whole number as an int. None if there is none."""
        value = self.with_label(fields, self.label).get(self.label) if self.label else None
        if isinstance(value, np.ndarray | np.generic):
            value = value.item() if value.size == 1 else value.tolist()
        if isinstance(value, bytes):
            return value.decode(errors="backslashreplace").strip()
        return int(value) if isinstance(value, float) and value.is_integer() else value

    def caption(self, label: Any) -> str:
        """A label as it is shown."""
        if self.format.classes and self.label == self.format.label_field:
            return self.format.classes[int(label)]
        return f"{label:.6g}" if isinstance(label, float) else urls.scrubbed(str(label))

    def need_image(self) -> str:
        """The image's field. It is an error if there is none."""
        if self.image is None:
            found = f"Its fields are {some(self.names, 20)}" if self.names else "Its first records are bad"
            raise hr.Error(
                f"{self.name}: no image was recognised in this {self.format.name}. {found}. See --image."
            )
        return self.image

    def is_planar(self, value: Any) -> bool:
        """Whether a stored array has its channels first. A format that names its image has them last."""
        shape: tuple[int, ...] = getattr(value, "shape", ())
        return self.uneven and len(shape) == 3 and shape[2] > max(shape[0], 4)

    def picture(self, fields: Fields, name: str | None = None) -> bytes | np.ndarray:
        """The image, or else the field `name`: as a file's bytes, or as pixels with red first."""
        name = name or self.need_image()
        if (value := fields.get(name)) is None:
            raise hr.FormatError(f"it has no {name!r}, only {some(fields)}")
        if isinstance(value, np.ndarray) and value.ndim == 1 and is_decodable(value[:32].tobytes()):
            return value.tobytes()
        if isinstance(value, bytes):
            if is_decodable(value) or (pixels := raw_image(value, fields)) is None:
                return value
        elif isinstance(value, np.ndarray) and value.ndim in (2, 3) and value.dtype.kind in "biuf":
            pixels = value.transpose(1, 2, 0) if self.is_planar(value) else np.atleast_3d(value)
        else:
            raise hr.FormatError(f"its {name!r} is not an image file, or pixels with a height and a width")
        return swap_red_and_blue(pixels) if self.bgr else pixels

    def verify(self, fields: Fields, *, image: bool = True) -> None:
        """Raise if any image file of a record is damaged. With `image=False`, the main one is not decoded."""
        if image and self.image is not None:
            decode(self.picture(fields), "UNCHANGED")
        for name, value in fields.items():
            if name != self.image and is_decodable(value):
                decode(value, "UNCHANGED")
        self.format.verify(fields, lambda file: decode(file, "UNCHANGED"))

    def scan_bytes(self) -> int:
        """How many bytes must be read to count the records."""
        if not self.source.lazy_length:
            return 0
        found = map(os.stat, filter(os.path.exists, self.source.data_files()))
        return sum(min(it.st_size, 512 * it.st_blocks) if self.format.sparse else it.st_size for it in found)

    def sample(self, count: int) -> hr.Pipeline:
        """Up to `count` records from all over the source, or from its start if it is long to scan."""
        pipe = hr.Pipeline(self.source)
        if self.scan_bytes() > QUICK_BYTES or (total := len(self.source)) <= count:
            return pipe.take(count)
        # Take runs of neighbours, since one row of a compressed data set costs its whole chunk.
        length, rng = -(-count // _RUNS), np.random.default_rng(0)
        starts = rng.choice(total // length, count // length, replace=False) * length
        ids = (starts[:, None] + np.arange(length)).ravel()
        return pipe.sample(np.union1d(ids, np.setdiff1d(np.arange(count), ids)[: count % length]))


def _names_in(records: Iterable[Fields]) -> list[str]:
    return list(dict.fromkeys(name for fields in records for name in fields))


def _likeliest(names: list[str], usual: Sequence[str]) -> list[str]:
    """The names that match the earliest of `usual`. A whole name counts before the last part of a path."""
    for word in usual:
        if found := [name for name in names if name.lower() == word]:
            return found
    for word in usual:
        if found := [name for name in names if name.lower().endswith(f"/{word}")]:
            shallowest = min(name.count("/") for name in found)
            return [name for name in found if name.count("/") == shallowest]
    return []


def _labels_in(records: list[Fields]) -> list[str]:
    """The fields with the likeliest name for a label, or else such keys inside fields of JSON."""
    fields = _likeliest(_names_in(records), _LABELS)
    return fields or _likeliest(_names_in(map(_inside_json, records)), _JSON_LABELS)


def _inside_json(fields: Fields) -> Fields:
    """The values inside fields such as "json" and "meta.json", named as in "json/label"."""
    found: Fields = {}
    for name, text in fields.items():
        if name.rpartition(".")[2] == "json" and isinstance(text, bytes | str):
            with suppress(ValueError, RecursionError):
                found |= flatten({name: json.loads(text)})
    return found


def _is_rgba_or_float(value: Any, fields: Fields) -> bool:
    """Whether `value` has four raw bytes a pixel, and no field says how many channels they make."""
    if not isinstance(value, bytes) or is_decodable(value) or not fields.keys().isdisjoint(SIZE_KEYS[2]):
        return False
    return (pixels := raw_image(value, fields)) is not None and pixels.strides[1] == 4


def each(
    pipe: hr.Pipeline,
    work: Callable[[Any], Result],
    on_bad: Callable[[hr.SampleError], None] | None,
    title: str | None = None,
    total: int | None = None,
    finish: Callable[[Result, int], Result] | None = None,
) -> Generator[Result, None, None]:
    """The result of `work` for each good sample, in order.

    Args:
        pipe: The samples.
        work: Called from several threads. A sample is bad if this raises.
        on_bad: Called for each bad sample. With None, a bad sample is an error.
        title: Of the progress bar. With None, there is no bar.
        total: How many samples fill the bar.
        finish: Applied to each result in order, with the sample's index in the source.
    """
    reported = 0

    def hear(error: hr.SampleError) -> None:
        nonlocal reported
        reported += 1
        if on_bad:
            on_bad(error)

    # Threads, since decoding, resizing and encoding release the GIL, and processes are slow to start.
    run = pipe.map(work, on="thread").open(on_error="skip" if on_bad else "raise", max_errors=None)
    try:
        with _reporting_bad(hear), run, progress(title, total) as show:
            for done, result in enumerate(run, 1):
                show(done + reported)
                yield finish(result, int(run.ids[0])) if finish else result
    except hr.SampleError as error:
        if not reported:  # Otherwise the error only says that all samples were bad, and each was reported.
            remedy = "`headrace check` lists every bad record, and --skip-bad leaves them out."
            raise hr.Error(f"{error.key}: {reason(error)}. {remedy}") from None


class Skipped:
    """An `on_bad` that counts the bad samples, and keeps the first one's reason."""

    def __init__(self, errors: Iterable[hr.SampleError] = ()) -> None:
        self.count, self.first = 0, ""
        for error in errors:
            self(error)

    def __call__(self, error: hr.SampleError) -> None:
        self.count, self.first = self.count + 1, self.first or f"{error.key}: {reason(error)}"

    def notes(self) -> list[str]:
        """A note, if any record was bad."""
        return [f"left out {counted(self.count, 'bad record')}, such as {self.first}"] if self.count else []

    def nothing_in(self, name: str) -> hr.Error:
        """The error for a data set that gave no good record."""
        return hr.Error(
            f"{name}: no record is good. {self.first}" if self.count else f"{name} has no records"
        )


def reason(error: hr.SampleError) -> str:
    """What is wrong with the sample, without its name."""
    cause = error.__cause__
    if isinstance(cause, OSError) and cause.strerror:
        return cause.strerror
    return str(cause or error).removeprefix(f"{error.key}: ").rstrip(".")


class _Listener(logging.Handler):
    def __init__(self, hear: Callable[[logging.LogRecord], None]) -> None:
        super().__init__(logging.WARNING)
        self._hear = hear

    def emit(self, record: logging.LogRecord) -> None:
        self._hear(record)


@contextmanager
def listening(hear: Callable[[logging.LogRecord], None]) -> Iterator[None]:
    """Give `hear` each of headrace's warnings."""
    logger, listener = logging.getLogger("headrace"), _Listener(hear)
    logger.addHandler(listener)
    try:
        yield
    finally:
        logger.removeHandler(listener)


def sample_error(record: logging.LogRecord) -> hr.SampleError | None:
    """The bad sample that a warning is about."""
    return getattr(record, "sample_error", None)


def _reporting_bad(on_bad: Callable[[hr.SampleError], None]) -> AbstractContextManager[None]:
    """Give `on_bad` each sample that a run skips.

    They come from the log, because `run.errors` keeps only the latest 1,000.
    """

    def hear(record: logging.LogRecord) -> None:
        if error := sample_error(record):
            on_bad(error)

    return listening(hear)


@contextmanager
def distinct_bad() -> Iterator[Collection[hr.SampleError]]:
    """Collects the samples that runs skip. Each counts once, even if several epochs meet it."""
    by_key: dict[str | int, hr.SampleError] = {}
    with _reporting_bad(lambda error: by_key.update({error.key: error})):
        yield by_key.values()
