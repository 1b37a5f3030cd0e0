"""Reading any span of an audio file, at its own rate and with its own channels, by libsndfile or FFmpeg."""

from bisect import bisect
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import accumulate, islice, pairwise, takewhile
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from headrace.formats.detect import TYPES, clip_type
from headrace.formats.errors import FormatError
from headrace.transforms import media
from headrace.transforms.audio_framing import (
    check_flac_numbers,
    cut_short,
    flac_length,
    single_page_length,
    whole_audio,
)

Samples = NDArray[np.float32]
"""Samples by channels."""

MAX_RATE, MAX_CHANNELS, MAX_HOURS = 768_000, 256, 24
_MAX_PACKETS = 1 << 22

_DTYPES = {"u8": "u1", "s16": "i2", "s32": "i4", "s64": "i8", "flt": "f4", "dbl": "f8"}
_SNDFILE_TYPES = "WAV", "FLAC", "AIFF", "AU", "SPHERE"
DEMUXERS = "wav,flac,ogg,aiff,au,mp3,aac,mov,matroska,avi"
# A decoder needs this much sound before a span to reach the state that a whole decode has there.
_OPUS_PREROLL = 48_000  # Samples, which FFmpeg's Opus decoder always gives at 48 kHz.
_PREROLL_PACKETS, _PREROLL_BYTES = 4, 1024  # An MP3 frame's bits may start 511 bytes before the frame.
_HEAD_PACKETS = 10  # An MP3's header can trim 4,624 samples from the start, which lie in nine small frames.
# The samples in a frame, by the first five bits of an Opus packet.
_OPUS_FRAMES = (480, 960, 1920, 2880) * 3 + (480, 960) * 2 + (120, 240, 480, 960) * 4


class Reader(Protocol):
    """An open audio file. `length` counts the samples of one channel."""

    rate: int
    channels: int
    length: int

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
    """libsndfile reads uncompressed files and FLAC where it can seek in them. FFmpeg reads the rest."""
    if kind in _SNDFILE_TYPES:
        from headrace.transforms.audio_sndfile import Sndfile  # It loads Numba.

        with closing(Sndfile(file)) as sound:
            if sound.seeks_truly():
                yield sound
                return
    with media.opened(file, "audio", DEMUXERS) as stream:
        reader = _Packets(file, stream)
        if kind == "FLAC" and reader.length < flac_length(file):
            raise cut_short(f"it has {reader.length:,} samples of {flac_length(file):,}")
        yield reader


class _Packets:
    """Reads with FFmpeg. It counts samples, since Matroska rounds timestamps and recorders let them drift."""

    def __init__(self, file: bytes, stream: Any) -> None:
        self._file, self._decoder, self._packets = file, stream.codec_context, _packets_of(stream)
        self._codec = self._decoder.codec.canonical_name
        self.rate = self.channels = 0
        # FFmpeg trims a Vorbis file of one page wrongly, so its packets are copied without that trimming.
        if stated := single_page_length(file) if self._codec == "vorbis" else 0:
            self._packets = [type(packet)(bytes(packet)) for packet in self._packets]
        # An encoder's delay, and what an MP4's edit list hides, are cut from the packets of the head.
        self._head = sum(packet.is_discard for packet in self._packets) + _HEAD_PACKETS
        self._starts = self._index(stream.container.format.name)
        # The last packets may be trimmed, so they are decoded to be counted. With no index, all packets are.
        position, frames = self._decode_from(self._head + len(self._starts) - _PREROLL_PACKETS)
        decoded = position + sum(frame.samples for frame in frames)
        self.length = min(stated or decoded, decoded)

    def _index(self, container: str) -> list[int]:
        """The first sample of each packet from the head's end to the next packet that is trimmed.

        The list has at most one item if a decode cannot start at those packets.
        """
        head = list(self._decode(self._decoder, self._packets[: self._head]))
        packets = list(takewhile(_is_untrimmed, self._packets[self._head : -1]))
        if not head or not packets:
            return []
        if self._codec == "opus":
            sizes = [_opus_samples(memoryview(packet)) for packet in packets]
        elif self._codec == "vorbis" and container == "ogg":
            sizes = _vorbis_samples(self._decoder.extradata, [self._packets[self._head - 1], *packets])
        elif self._codec == "flac" and container in ("ogg", "flac"):
            sizes = [packet.duration for packet in packets]  # These demuxers read it from the frame's header.
        elif self._codec in ("mp3", "aac") and self._decoder.profile in (None, "LC"):
            sizes = [head[-1].samples] * len(packets)
        else:  # The state of HE-AAC, for one, depends on all earlier frames.
            return []
        return list(accumulate(sizes, initial=sum(frame.samples for frame in head)))

    def read(self, start: int, stop: int) -> Samples:
        settled = start - _OPUS_PREROLL * (self._codec == "opus")
        first, size = self._head + bisect(self._starts, settled) - 1 - _PREROLL_PACKETS, 0
        while first > self._head and size < _PREROLL_BYTES:
            first -= 1
            size += self._packets[first].size

        def gather(packet: int) -> Samples:
            return _gather(*self._decode_from(packet), start, stop)

        if self._codec != "aac":
            return gather(first)
        # AAC may fill a band with noise, from a generator whose state depends on every earlier frame.
        # A span that has no such band decodes alike twice, which pays only if the span is late.
        if first > self._head and 2 * start > stop and np.array_equal(span := gather(first), gather(first)):
            return span
        return gather(0)

    def _decode_from(self, packet: int) -> tuple[int, Iterator[Any]]:
        """The number of a sample, and the frames from it on. A packet that is not indexed means the start."""
        if packet < self._head:
            return 0, self._from_start()
        self._decoder.flush_buffers()
        silent = self._codec == "vorbis"  # The first packet that a Vorbis decoder gets gives no samples.
        return self._starts[packet - self._head + silent], self._decode(self._decoder, self._packets[packet:])

    def _from_start(self) -> Iterator[Any]:
        """A flush does not reset all of a decoder's state, so the file is opened again for a new decoder."""
        with media.opened(self._file, "audio", DEMUXERS) as stream:
            yield from self._decode(stream.codec_context, self._packets)

    def _decode(self, decoder: Any, packets: Iterable[Any]) -> Iterator[Any]:
        if self._codec == "flac" and not decoder.is_open:  # Other codecs have had wrong checksums.
            decoder.options = {"err_detect": "crccheck+explode"}
        for packet in *packets, None:
            for frame in decoder.decode(packet):
                form = frame.sample_rate, frame.layout.nb_channels
                if self.rate and form != (self.rate, self.channels):
                    raise FormatError("the file changes its rate or its channels part of the way through")
                self.rate, self.channels = form
                yield frame


def _gather(position: int, frames: Iterable[Any], start: int, stop: int) -> Samples:
    """The samples from `start` to `stop`, out of frames that begin at the sample `position`."""
    queue = media.library("av", "audio").AudioFifo()
    for frame in frames:
        if not queue.samples and position + frame.samples <= start:
            position += frame.samples
            continue
        frame.pts = None  # The queue refuses timestamps with gaps.
        queue.write(frame)
        if position + queue.samples >= stop:
            return _as_floats(queue.read())[start - position : stop - position]
    raise FormatError("the file is damaged: some of its packets give too few samples")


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


def _is_untrimmed(packet: Any) -> bool:
    return not packet.is_discard and not packet.has_sidedata("skip_samples")


def _opus_samples(packet: memoryview) -> int:
    """The first byte tells the frames' size, and their count unless the second byte does."""
    return _OPUS_FRAMES[packet[0] >> 3] * (1, 2, 2, packet[:2][-1] & 63)[packet[0] & 3]


def _vorbis_samples(headers: bytes, packets: list[Any]) -> list[int]:
    """The samples of each packet after the first, which are a quarter of its block and of the one before.

    Encoders choose the short or the long block with a packet's second bit. FFmpeg's durations confirm that,
    but are wrong where the block changes. A file that they do not confirm gets no sizes.
    """
    exponents = headers[headers.index(b"\x01vorbis") + 28]
    quarters = 1 << (exponents & 15) >> 2, 1 << (exponents >> 4) >> 2
    pairs = list(pairwise(quarters[memoryview(packet)[0] >> 1 & 1] for packet in packets))
    if any(a == b and a + b != packet.duration for (a, b), packet in zip(pairs, packets[1:], strict=True)):
        return []
    return [a + b for a, b in pairs]
