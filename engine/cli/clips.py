"""Audio and video files as the commands see them: their headers, their faults and their pictures."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

import headrace as hr
from headrace import transforms as T
from headrace.cli.values import Form, augmentation
from headrace.formats.description import counted, some
from headrace.formats.detect import clip_type, medium_of
from headrace.transforms import media, video_frames
from headrace.transforms.audio_readers import DEMUXERS, Reader, open_audio

PROPERTIES = {"audio": ("rates", "channels"), "video": ("sizes", "frame_rates")}
"""What is counted of each medium's files."""
MEDIA = tuple(PROPERTIES)
STRIP_WIDTH = 640

_LIBRARIES = {"audio": ("av", "soundfile"), "video": ("av",)}
_VALUES_AT_ONCE = 1 << 26
_STRIP_FRAMES, _STRIP_STRIDE, _STRIP_HEIGHT = 6, 6, 160
_WAVE_HEIGHT, _WAVE_CHANNELS, _WAVE_SECONDS = 96, 4, 300
_PAPER, _INK = (245, 245, 245), (31, 88, 160)


class Header(NamedTuple):
    """What a file holds."""

    medium: str
    form: Form
    """Its type or codec, and the shape of all its samples or frames."""
    seconds: float
    properties: tuple[Any, ...]
    """In the order of `PROPERTIES`."""


def medium_in(files: list[bytes], stated: str | None = None) -> str | None:
    """Whether a field's values are "audio" or "video". `stated` is what the format says of the field.

    Most values decide, since raw samples or pixels may start like an MP3 by chance.
    """
    found = Counter(map(medium_of, files))
    is_mostly_clips = 2 * sum(found[it] for it in MEDIA) >= max(len(files), 1)
    medium = stated or (max(MEDIA, key=found.__getitem__) if is_mostly_clips else None)
    if medium not in MEDIA:
        return None
    _require(medium)
    if medium == "video" and 2 * sum(map(_has_only_sound, files)) > len(files):
        _require(medium := "audio")
    return medium


def _require(medium: str) -> None:
    for name in _LIBRARIES[medium]:
        media.library(name, medium)


def _has_only_sound(file: bytes) -> bool:
    with suppress(hr.FormatError):
        video_frames.read_header(file)
        return False
    with suppress(hr.FormatError), media.opened(file, "audio", DEMUXERS):
        return True
    return False


def header_of(file: bytes, medium: str) -> Header:
    if medium == "audio":
        with open_audio(file) as reader:
            return _audio_header(file, reader)
    return _video_header(file, *video_frames.read_header(file))


def _video_header(file: bytes, codec: str, times: list[float]) -> Header:
    height, width = _frame_at(file, 0).shape[:2]  # Only a decoded frame tells the rotation.
    step = (times[-1] - times[0]) / max(len(times) - 1, 1)
    properties = f"{width}x{height}", f"{1 / step:.3g}" if step else "none"
    return Header("video", (codec, (len(times), height, width, 3)), step * len(times), properties)


def _audio_header(file: bytes, reader: Reader) -> Header:
    kind = clip_type(file)
    form = kind and kind.name, (reader.length, reader.channels)
    return Header("audio", form, reader.length / reader.rate, (reader.rate, reader.channels))


def _frame_at(file: bytes, seconds: float) -> np.ndarray:
    return np.asarray(T.DecodeVideo(1, start=seconds)({"video": file})["video"][0])


def verified(file: bytes, medium: str) -> Header:
    """The header of a file whose every sample or frame can be decoded."""
    if medium == "video":
        video_frames.frame_times(file)
        return header_of(file, medium)
    with open_audio(file) as reader:
        step = _VALUES_AT_ONCE // reader.channels
        for start in range(0, reader.length, step):
            if not np.isfinite(reader.read(start, min(start + step, reader.length))).all():
                raise hr.FormatError("the audio has a sample that is NaN or infinite")
        return _audio_header(file, reader)


class ClipSurvey:
    """The headers of each field's files."""

    def __init__(self) -> None:
        self._seconds: dict[str, list[float]] = {}
        self._kinds: dict[str, Counter[tuple[str, tuple[Any, ...]]]] = {}

    def add(self, headers: dict[str, Header]) -> None:
        """Count one record."""
        for name, header in headers.items():
            self._seconds.setdefault(name, []).append(header.seconds)
            self._kinds.setdefault(name, Counter())[header.medium, header.properties] += 1

    def summary(self) -> dict[str, Any]:
        """For each field: its medium, its durations, and how many files have each value of a property."""
        fields: dict[str, Any] = {}
        for name, seconds in self._seconds.items():
            [((medium, _), _)] = self._kinds[name].most_common(1)
            durations = {"min": min(seconds), "mean": sum(seconds) / len(seconds), "max": max(seconds)}
            fields[name] = {"medium": medium, "seconds": durations}
            for place, key in enumerate(PROPERTIES[medium]):
                counts = Counter[str]()
                for (_, properties), count in self._kinds[name].items():
                    counts[str(properties[place])] += count
                fields[name][key] = dict(counts.most_common())
        return fields

    def notes(self) -> Iterator[str]:
        """On what is no fault, but needs an argument of `DecodeAudio`."""
        for name, field in self.summary().items():
            for key, argument in ("rates", "rate"), ("channels", "channels"):
                if len(field.get(key, ())) > 1:
                    yield f"{name!r} has different {key}: {some(field[key])}. See DecodeAudio's {argument}."


def picture_of(file: bytes, medium: str) -> tuple[np.ndarray, str]:
    """A waveform or a strip of frames, and words for its caption."""
    if medium == "audio":
        with open_audio(file) as reader:
            count = min(reader.length, _WAVE_SECONDS * reader.rate, _VALUES_AT_ONCE // reader.channels)
            pixels, words = waveform(reader.read(0, count))
            part = f"{count / reader.rate:.4g} s of " * (count < reader.length)
            return pixels, f"{part}{reader.length / reader.rate:.4g} s at {reader.rate:,} Hz, {words}"
    codec, times = video_frames.read_header(file)
    header, count = _video_header(file, codec, times), len(times)
    frames = [_frame_at(file, times[place] - times[0]) for place in strip_places(count)]
    strip = np.hstack([T.Resize(min(_STRIP_HEIGHT, *frame.shape[:2]))(frame) for frame in frames])
    return strip, f"{header.seconds:.4g} s, {counted(count, 'frame')} of {header.properties[0]}"


def augmented_strip(file: bytes, rng: np.random.Generator) -> np.ndarray:
    """Frames from a random place in a video, with one random crop and flip."""
    sample = {"video": file}
    for step in T.DecodeVideo(_STRIP_FRAMES, _STRIP_STRIDE), *augmentation(_STRIP_HEIGHT, "video"):
        sample = step(sample, rng)
    return np.hstack(list(np.asarray(sample["video"])))


def strip_places(frames: int) -> list[int]:
    """The frames that a strip shows, from the first to the last."""
    return [round(place) for place in np.linspace(0, frames - 1, min(frames, _STRIP_FRAMES))]


def waveform(samples: np.ndarray) -> tuple[np.ndarray, str]:
    """A row for each channel, in which each column spans its samples' least and greatest value."""
    shown = np.nan_to_num(samples[:, :_WAVE_CHANNELS], posinf=0, neginf=0)
    starts = np.arange(STRIP_WIDTH) * len(shown) // STRIP_WIDTH
    low, high = np.minimum.reduceat(shown, starts), np.maximum.reduceat(shown, starts)
    peak, height = float(max(-low.min(), high.max())), _WAVE_HEIGHT // shown.shape[1]
    top, bottom = (
        np.round((1 - 0.95 * it.T / (peak or 1)) * (height - 1) / 2)[:, None] for it in (high, low)
    )
    lines = np.arange(height)[:, None]
    inked = ((top <= lines) & (lines <= bottom)).reshape(-1, STRIP_WIDTH, 1)
    pixels = np.where(inked, _INK, _PAPER).astype(np.uint8)
    return pixels, f"{len(samples):,} x {samples.shape[1]}, peak {abs(peak):.2g}"
