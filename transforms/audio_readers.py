"""Reading any span of an audio file, at its own rate and with its own channels, by libsndfile or FFmpeg."""

import io
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.formats.detect import TYPES, clip_type
from headrace.formats.errors import FormatError
from headrace.transforms import media
from headrace.transforms.audio_framing import (
    check_flac_numbers,
    has_speech_frames,
    has_true_positions,
    is_from_ffmpeg,
    is_numbered_from_zero,
    last_page_samples,
    whole_audio,
)

Samples = NDArray[np.float32]
"""Samples by channels."""

MAX_RATE, MAX_CHANNELS, MAX_HOURS = 768_000, 256, 24
_MAX_PACKETS = 1 << 22
_SKIPPED_AT_ONCE = 1 << 16

_DTYPES = {"u8": "u1", "s16": "i2", "s32": "i4", "s64": "i8", "flt": "f4", "dbl": "f8"}
_SNDFILE_TYPES = "WAV", "FLAC", "Ogg", "AIFF", "AU", "SPHERE"
DEMUXERS = "wav,flac,ogg,aiff,au,mp3,aac,mov,matroska,avi"
# A decoder needs this much sound before a span to reach the state that a whole decode has there.
_OPUS_PREROLL_SECONDS = 1
_PREROLL_PACKETS, _PREROLL_BYTES = 4, 1024  # An MP3 frame's bits may start 511 bytes before the frame.
_EDGE_PACKETS = 10  # An MP3's header can trim 4,624 samples from an end, which lie in nine small frames.


class Reader(ABC):
    """An open audio file. `length` counts the samples of one channel."""

    rate: int
    channels: int
    length: int

    @abstractmethod
    def read(self, start: int, stop: int) -> Samples:
        """The samples that a whole decode has from `start` to `stop`, which is at most `length`."""


@contextmanager
def open_audio(file: bytes) -> Iterator[Reader]:
    """A reader of the file, which is whole, has samples, and is within the limits."""
    kind = type_of(file)
    file = whole_audio(file, kind)
    with _reader(file, kind) as reader:
        if reader.length < 1:
            raise FormatError("the audio file has no samples")
        if not 0 < reader.rate <= MAX_RATE or reader.channels > MAX_CHANNELS:
            raise FormatError(
                f"the file has {reader.channels} channel(s) at {reader.rate:,} Hz, but the limits are "
                f"{MAX_CHANNELS} channels and {MAX_RATE:,} Hz"
            )
        if (hours := reader.length / reader.rate / 3600) > MAX_HOURS:
            raise FormatError(f"the file lasts {hours:,.1f} hours, over the limit of {MAX_HOURS}")
        yield reader


def type_of(file: bytes) -> str:
    """The name of the file's type. A type that no reader takes is an error."""
    if not file:
        raise FormatError("the audio file is empty")
    if (kind := clip_type(file)) and kind.decodable:
        return kind.name
    known = ", ".join(dict.fromkeys(it.name for it in (*TYPES["audio"], *TYPES["video"]) if it.decodable))
    if kind is None:
        raise FormatError(f"the data starts with {file[:16]!r}, and is no audio of these types: {known}")
    raise FormatError(
        f"the file's type is {kind.name}, which DecodeAudio does not decode. "
        f"Decode it with a function of your own, or convert it to one of these: {known}"
    )


@contextmanager
def _reader(file: bytes, kind: str) -> Iterator[Reader]:
    """libsndfile where it knows the codec and the length, since it is quicker. FFmpeg reads the rest."""
    soundfile, sound = media.library("soundfile", "audio"), None
    if kind in _SNDFILE_TYPES:
        with suppress(soundfile.LibsndfileError):
            sound = soundfile.SoundFile(_Bytes(file))
    if sound is not None:
        with sound:
            if _seeks_truly(file, sound):
                try:
                    yield _Sndfile(file, sound)
                except soundfile.LibsndfileError as error:
                    raise FormatError(f"the file is damaged or cut short ({error.error_string})") from error
                return
    with media.opened(file, "audio", DEMUXERS) as stream:
        yield _Packets(file, stream)


def _seeks_truly(file: bytes, sound: Any) -> bool:
    """Whether libsndfile knows the file's length, and its seeks land on the right sample."""
    # libsndfile guesses an MP3's length, and gives the largest integer for an unknown one.
    if not sound.seekable() or sound.frames >= 1 << 62 or sound.subtype.startswith("MPEG"):
        return False
    if sound.format == "OGG":
        return has_true_positions(file, sound.subtype == "OPUS")
    if sound.format == "FLAC" and is_from_ffmpeg(file):
        try:
            sound.seek(sound.frames - 1)
        except media.library("soundfile", "audio").LibsndfileError:
            return False
        return is_numbered_from_zero(file)
    return True


class _Bytes(io.BytesIO):
    """An exception in libsndfile's callbacks would be printed, so a damaged offset is clipped to the file."""

    def __init__(self, file: bytes) -> None:
        super().__init__(file)
        self._size = len(file)

    def seek(self, offset: int, whence: int = 0, /) -> int:
        return super().seek(min(max(offset + (0, self.tell(), self._size)[whence], 0), self._size))


class _Sndfile(Reader):
    """Reads with libsndfile, from as far before the span as the codec needs."""

    def __init__(self, file: bytes, sound: Any) -> None:
        self._sound = sound
        sound.seekable = lambda: False  # Otherwise soundfile seeks after each read, which resets the decoder.
        self.rate, self.channels, self.length = sound.samplerate, sound.channels, sound.frames
        self._preroll, self._last_seek = 0, self.length
        if sound.subtype == "VORBIS":  # libsndfile's seeks into the last page land on a wrong sample.
            self._last_seek -= last_page_samples(file) + 1
        elif sound.subtype == "OPUS":  # After a seek, SILK's rounded state never quite settles.
            self._preroll = self.length if has_speech_frames(file) else _OPUS_PREROLL_SECONDS * self.rate
        elif sound.format == "FLAC" and self.length:
            sound.seek(self.length - 1)  # This decodes the last frame, and so fails if the file is cut.

    def read(self, start: int, stop: int) -> Samples:
        self._sound.seek(first := max(min(start - self._preroll, self._last_seek), 0))
        for at in range(first, start, _SKIPPED_AT_ONCE):
            self._sound.read(min(start - at, _SKIPPED_AT_ONCE), "float32")
        return _checked(self._sound.read(stop - start, "float32", always_2d=True), stop - start)


class _Packets(Reader):
    """Reads with FFmpeg. It counts samples, since Matroska rounds timestamps and recorders let them drift."""

    def __init__(self, file: bytes, stream: Any) -> None:
        self._file, self._decoder = file, stream.codec_context
        self._packets = _packets_of(stream)
        self.rate = self.channels = self._frame_size = 0
        self._head = self._head_samples = 0  # The packets before the regular ones, and their samples.
        self.length = self._count_packets() or sum(frame.samples for frame in self._from_start())

    def _count_packets(self) -> int:
        """The length, if all packets but the first and the last few decode to `_frame_size` samples."""
        decoder, packets = self._decoder, self._packets
        if decoder.codec.canonical_name not in ("mp3", "aac"):
            return 0
        # An encoder's delay, and an MP4's edit list, are cut from the ends.
        hidden = sum(packet.is_discard for packet in packets)
        self._head, tail = hidden + _EDGE_PACKETS, len(packets) - _EDGE_PACKETS
        if self._head >= tail or any(packet.is_discard for packet in packets[self._head : tail]):
            return 0
        head = list(self._decode(decoder, packets[: self._head]))
        # The state of HE-AAC depends on all earlier frames.
        if not head or decoder.profile not in (None, "LC"):
            return 0
        self._head_samples, self._frame_size = sum(frame.samples for frame in head), head[-1].samples
        last = sum(frame.samples for frame in self._decode(decoder, packets[tail:]))
        return int(self._head_samples + (tail - self._head) * self._frame_size + last)

    def read(self, start: int, stop: int) -> Samples:
        if (first := self._first_packet(start)) is None:
            return self._gather(self._from_start(), start, stop)
        position = self._head_samples + (first - self._head) * self._frame_size

        def sought() -> Samples:
            self._decoder.flush_buffers()
            frames = self._decode(self._decoder, islice(self._packets, first, None))
            return self._gather(frames, start - position, stop - position)

        if self._decoder.name != "aac":
            return sought()
        # AAC may fill a band with noise, from a generator whose state depends on every earlier frame.
        # A span that has no such band decodes alike twice.
        if position > stop - position and np.array_equal(samples := sought(), sought()):
            return samples
        return self._gather(self._from_start(), start, stop)

    def _first_packet(self, start: int) -> int | None:
        """Where to begin decoding for the sample `start`. None means at the start of the file."""
        if not self._frame_size:
            return None
        first = self._head + (start - self._head_samples) // self._frame_size - _PREROLL_PACKETS
        size = 0
        while first > self._head and size < _PREROLL_BYTES:
            first -= 1
            size += self._packets[first].size
        return first if first > self._head else None

    def _from_start(self) -> Iterator[Any]:
        """A flush does not reset all of a decoder's state, so the file is opened again for a new decoder."""
        with media.opened(self._file, "audio", DEMUXERS) as stream:
            if stream.codec_context.name == "flac":  # Encoders of other codecs have written wrong checksums.
                stream.codec_context.options = {"err_detect": "crccheck+explode"}
            yield from self._decode(stream.codec_context, [*self._packets, None])

    def _decode(self, decoder: Any, packets: Iterable[Any]) -> Iterator[Any]:
        for packet in packets:
            for frame in decoder.decode(packet):
                form = frame.sample_rate, frame.layout.nb_channels
                if self.rate and form != (self.rate, self.channels):
                    raise FormatError("the file changes its rate or its channels part of the way through")
                self.rate, self.channels = form
                yield frame

    def _gather(self, frames: Iterable[Any], start: int, stop: int) -> Samples:
        """The samples from `start` to `stop`, counted from the first of the frames."""
        queue, skipped = media.library("av", "audio").AudioFifo(), 0
        for frame in frames:
            if not queue.samples and skipped + frame.samples <= start:
                skipped += frame.samples
                continue
            frame.pts = None  # The queue refuses timestamps with gaps.
            queue.write(frame)
            if skipped + queue.samples >= stop:
                break
        samples = _as_floats(queue.read()) if queue.samples else np.empty((0, 0), np.float32)
        return _checked(samples[start - skipped : stop - skipped], stop - start)


def _as_floats(frame: Any) -> Samples:
    """PyAV's resampler would convert it, but leaves a reference cycle that holds FFmpeg's buffers."""
    dtype, channels = np.dtype(_DTYPES[frame.format.packed.name]), frame.layout.nb_channels
    count = frame.samples * (1 if frame.format.is_planar else channels)
    planes = [np.frombuffer(plane, dtype, count) for plane in frame.planes]
    samples: Samples = np.stack(planes, axis=1, dtype=np.float32).reshape(-1, channels)
    if dtype.kind != "f":
        samples *= 0.5 ** (8 * dtype.itemsize - 1)
        samples -= dtype.kind == "u"
    return samples


def _packets_of(stream: Any) -> list[Any]:
    if len(packets := list(islice(media.demux(stream), _MAX_PACKETS + 1))) > _MAX_PACKETS:
        raise FormatError(f"the file is over the limit of {_MAX_PACKETS:,} packets")
    if stream.container.format.name == "flac":
        check_flac_numbers((bytes(memoryview(packet)[:11]), packet.duration) for packet in packets)
    while packets and packets[-1].is_discard:
        packets.pop()
    return packets


def _checked(samples: Samples, count: int) -> Samples:
    if len(samples) != count:
        raise FormatError("the file is damaged or cut short: it has fewer samples than its header says")
    return samples
