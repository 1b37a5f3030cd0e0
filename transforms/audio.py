"""Decoding a span of an audio file, at a given rate and with given channels."""

import math
from dataclasses import dataclass
from dataclasses import field as declare
from numbers import Integral
from typing import Any

import numpy as np

from headrace.formats.errors import FormatError
from headrace.transforms import media
from headrace.transforms.audio_readers import MAX_CHANNELS, MAX_HOURS, MAX_RATE, Reader, Samples, open_audio
from headrace.transforms.decode import files_in
from headrace.transforms.fields import Fields
from headrace.transforms.random import Draws
from headrace.transforms.transform import Transform, is_number

MAX_VALUES = 1 << 28  # Of a span, before and after resampling: 1 GiB of float32.
_EXPANSION = 16  # Bytes of float32 for each byte of a file: 2 for a WAV, and 22 for a usual MP3.
_FILTER_REACH = 160  # How far soxr's filter reaches to each side, in samples at the lower of the two rates.


@dataclass(frozen=True)
class DecodeAudio(Transform, pure=True):
    """Decode a WAV, FLAC, Ogg, Opus, MP3 or AAC file, or a video's sound, to float32 samples by channels.

    Only the span is decoded, and its samples are those of a whole decode. It needs the extra `audio`.

    Args:
        rate: The samples a second to resample to, with soxr. By default each file keeps its own, and a new
            field `audio_rate`, named after `field`, tells it.
        channels: 1 gives the mean of the file's channels, and a mono file is repeated to give more. By
            default each file keeps its own.
        seconds: The length of the span. A shorter file is padded with zeros. By default, all of the file.
        start: Where the span starts: `"random"`, `"center"`, or a number of seconds.
        field: The name or position of the file's bytes in a sample.

    Raises:
        ValueError: An argument is out of range, the field does not hold bytes, or there is no `rate` and the
            samples are not dicts.
        FormatError: A file is cut, damaged, empty, too large or of another type, or its channels cannot be
            made into `channels`.

    Example:
        >>> import soundfile
        >>> soundfile.write("tone.flac", np.zeros((88200, 2)), 44100)
        >>> decode = T.DecodeAudio(rate=16000, channels=1, seconds=0.5, field="data")
        >>> decode(formats.Files("tone.flac")[0])["data"].shape
        (8000, 1)
    """

    rate: int | None = None
    channels: int | None = None
    seconds: float | None = None
    start: str | float = "random"
    field: Any = declare(default="audio", kw_only=True)
    decodes_files = True

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, value, most in ("rate", self.rate, MAX_RATE), ("channels", self.channels, MAX_CHANNELS):
            if value is not None and not (isinstance(value, Integral) and 0 < int(value) <= most):
                raise ValueError(f"{name} must be a whole number from 1 to {most:,}, not {value!r}")
        if self.seconds is not None and not (
            is_number(self.seconds) and 0 < self.seconds <= MAX_HOURS * 3600
        ):
            raise ValueError(f"seconds must be above 0 and at most {MAX_HOURS} hours, not {self.seconds!r}")
        media.check_start(self.start)

    def decoded_bytes(self, file: Any, shrinks: bool) -> int:
        """An estimate, since opening each file twice would cost more than a wrong chunk size does."""
        if self.seconds is None:
            return len(file) * _EXPANSION
        return int(4 * self.seconds * (self.rate or 48_000) * (self.channels or 2))

    def edit(self, fields: Fields, draws: Draws) -> None:
        files = files_in(fields, self.field)
        if self.rate is None and not isinstance(fields.columns(), dict):
            raise ValueError(
                "with no rate, DecodeAudio adds a field that tells each file's own, so the samples must be "
                "dicts. Give a rate, as in DecodeAudio(rate=16000)"
            )
        is_drawn = self.start == "random" and self.seconds is not None
        clips, rates = [], []
        for file, draw in zip(files, draws.uniform(1)[0] if is_drawn else [0] * len(files), strict=True):
            with open_audio(file) as reader:
                rates.append(int(self.rate or reader.rate))
                clips.append(self._clip(reader, rates[-1], draw))
        fields[self.field] = clips
        if self.rate is None:
            fields[f"{self.field}_rate"] = rates

    def _clip(self, reader: Reader, rate: int, draw: float) -> Samples:
        channels = int(self.channels or reader.channels)
        if 1 not in (channels, reader.channels) and channels != reader.channels:
            raise FormatError(
                f"the file's {reader.channels} channels cannot be made into {channels}. Ask for 1, or for all"
            )
        total = (2 * reader.length * rate + reader.rate) // (2 * reader.rate)  # Rounded as soxr does.
        first, count = self._span(total, rate, draw)
        stop = min(first + count, total)
        values = max(count * channels, (stop - first) * reader.rate // rate * reader.channels)
        if values > MAX_VALUES:
            raise FormatError(
                f"{count / rate:,.0f} seconds of the file are {values:,} values, over the limit of "
                f"{MAX_VALUES:,}. Decode a shorter span with `seconds`"
            )
        if first >= stop:
            return np.zeros((count, channels), np.float32)
        samples = _resampled(reader, rate, first, stop, mono=channels == 1)
        if samples.shape[1] < channels:
            samples = samples.repeat(channels, axis=1)
        return samples if len(samples) == count else np.pad(samples, [(0, count - len(samples)), (0, 0)])

    def _span(self, total: int, rate: int, draw: float) -> tuple[int, int]:
        """The first sample and the count, in a file of `total` samples at `rate`."""
        count = total if self.seconds is None else max(round(self.seconds * rate), 1)
        if isinstance(self.start, str):
            spare = max(total - count, 0)
            return spare // 2 if self.start == "center" else int(draw * (spare + 1)), count
        first = round(self.start * rate)
        if self.seconds is None and first >= total:
            raise FormatError(f"the file ends after {total / rate:.6g} seconds, before start={self.start}")
        return first, total - first if self.seconds is None else count


def _resampled(reader: Reader, rate: int, first: int, stop: int, *, mono: bool) -> Samples:
    """The samples from `first` to `stop` of the whole file at `rate`."""
    mix = _mean if mono else np.asarray
    if rate == reader.rate:
        return mix(reader.read(first, stop))
    # The two rates' samples coincide once in each period. Starting anywhere else would shift the phase.
    periods = math.gcd(rate, reader.rate)
    given, made = reader.rate // periods, rate // periods
    margin = math.ceil(_FILTER_REACH * max(rate / reader.rate, 1))
    period = max(first - margin, 0) // made
    samples = reader.read(period * given, min((stop + margin) * given // made + 1, reader.length))
    resampled: Samples = media.library("soxr", "audio").resample(mix(samples), reader.rate, rate)
    return resampled[first - period * made : stop - period * made]


def _mean(samples: Samples) -> Samples:
    """The mean of the channels. `mean(axis=1)` takes ten times as long."""
    if (channels := samples.shape[1]) == 1:
        return samples
    total = samples[:, 0] + samples[:, 1]
    for channel in range(2, channels):
        total += samples[:, channel]
    total *= 1 / channels
    return total[:, None]
