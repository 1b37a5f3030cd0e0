"""Finding a clip's frames in a video file, and decoding as few others as possible.

A frame's number is its place in a plain decode from the front. The quick way to a frame starts at a keyframe
and relies on the file's timestamps. If the decoder contradicts them, the file is decoded from the front.
"""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np

from headrace.formats.columns import Ints
from headrace.formats.errors import FormatError
from headrace.transforms import media

MAX_FRAMES = 1_000_000
MAX_FRAME_PIXELS = 40_000_000  # Enough for 8K.

_DEMUXERS = "mov,matroska,avi"
_LIMITED = {"max_pixels": str(MAX_FRAME_PIXELS)}
_UNPROBED = {"probesize": "32", "codec_whitelist": "none"}  # Probing would decode the file's first frames.
_ROUNDING_SECONDS = 0.0005  # Matroska rounds timestamps to milliseconds.

Frames = Generator[tuple[range, Any], None, None]
"""Yields some places in a clip, and PyAV's frame for them. The first frame has none, and shows the size."""


class _Irregular(Exception):
    """The file's packets do not tell which frames it has, or the decoder does not give those frames."""


@dataclass(frozen=True)
class Clip:
    """Some frames of a file, as `DecodeVideo` describes them. `draw`, from 0 to 1, picks a random start."""

    file: bytes
    frames: int
    stride: int
    start: str | float
    draw: float

    def decode(self) -> Frames:
        """The frames in order. They begin again if the quick way fails part of the way through."""
        irregular = suppress(_Irregular, media.library("av", "video").FFmpegError)
        with media.opened(self.file, "video", _DEMUXERS, **_UNPROBED) as stream:
            _prepare(stream)
            with irregular:
                yield from _from_keyframe(stream, *self._packets(stream))
                return
        yield from self._from_front()

    def _numbers(self, count: int, times: Sequence[float]) -> Ints:
        """The numbers of the clip's frames, of `count` in all. Only a start in seconds needs their times."""
        spare = max(count - 1 - (self.frames - 1) * self.stride, 0)
        if isinstance(self.start, str):
            first = spare // 2 if self.start == "center" else int(self.draw * (spare + 1))
        else:
            first = int(np.searchsorted(times, times[0] + self.start + _ROUNDING_SECONDS, "right")) - 1
        return np.minimum(first + self.stride * np.arange(self.frames), count - 1)

    def _from_front(self) -> Frames:
        """Decode the file once to count its frames, and again to pick the clip's."""
        times = frame_times(self.file)
        places = _places(self._numbers(len(times), times))
        with media.opened(self.file, "video", _DEMUXERS, **_LIMITED) as stream:
            for number, frame in enumerate(islice(_plain_decode(stream), max(places) + 1)):
                if number == min(places):
                    yield range(0), frame
                if number in places:
                    yield places[number], frame

    def _packets(self, stream: Any) -> tuple[list[Any], Ints]:
        """The packets from a keyframe before the clip to one after it, and the clip's timestamps."""
        unread = media.demux(stream)
        head = list(islice(unread, 2))
        # A decoder may drop the frames that come before its first keyframe.
        if not head or not head[0].is_keyframe or _stamps(head)[:1] < _stamps(head[:1]):
            raise _Irregular
        if stream.codec_context.name == "h264":
            # Only the first packet names x264's version, and the decoder must allow for old versions' bugs.
            stream.codec_context.skip_frame = "ALL"
            stream.codec_context.decode(head[0])
        # An MP4's index lists every packet, but not when it is shown. Other files must be read through.
        indexed = isinstance(self.start, str) and _has_whole_index(stream, self.file)
        entries = stream.index_entries[:] if indexed else _listed(chain(head, unread))
        shown_before = np.cumsum([0] + [not entry.is_discard for entry in entries])
        if not shown_before[-1]:
            raise _Irregular
        times: Any = () if indexed else np.array(_stamps(entries)) * float(stream.time_base)
        numbers = self._numbers(int(shown_before[-1]), times)
        keys = [at for at, entry in enumerate(entries) if entry.is_keyframe]
        end = next((at for at in keys if shown_before[at] > numbers[-1]), len(entries))
        for key in (at for at in reversed(keys) if shown_before[at] <= numbers[0]):
            if indexed:
                # FFmpeg subtracts the B-frames' delay, so the keyframe's own time would land a group early.
                last = next((at for at in keys if at > key), len(entries)) - 1
                stream.container.seek(entries[last].timestamp, stream=stream)
            packets = _run_from(
                entries[key].pos, end - key, media.demux(stream) if indexed else iter(entries)
            )
            if len(stamps := _stamps(packets)) != shown_before[end] - shown_before[key]:
                break
            wanted = np.array(stamps)[numbers - shown_before[key]]
            # In an open group, the frames that are shown before the keyframe refer to the previous group.
            if wanted[0] >= packets[0].pts:
                return packets, wanted
        raise _Irregular


def frame_pixels(file: bytes) -> int:
    """The size of a frame, as the header states it."""
    with media.opened(file, "video", _DEMUXERS, **_UNPROBED) as stream:
        return int(stream.codec_context.height * stream.codec_context.width)


def read_header(file: bytes) -> tuple[str, list[float]]:
    """The codec's name, and when each frame is shown by the packets' timestamps. No frame is decoded."""
    with media.opened(file, "video", _DEMUXERS, **_LIMITED) as stream:
        stamps = _listed(packet.pts for packet in media.demux(stream) if not packet.is_discard)
        times = [None if stamp is None else float(stamp * stream.time_base) for stamp in stamps]
        return stream.codec_context.codec.canonical_name, _in_order(times, stream)


def frame_times(file: bytes) -> list[float]:
    """When each frame is shown, in seconds. Every frame is decoded, so any damage raises a FormatError."""
    with media.opened(file, "video", _DEMUXERS, **_LIMITED) as stream:
        return _in_order(_listed(frame.time for frame in _plain_decode(stream)), stream)


def _in_order(times: list[Any], stream: Any) -> list[float]:
    """The frames' times, sorted. If any is missing, the frames are taken to be evenly spaced."""
    if not times:
        raise FormatError("the file has no video frame that can be decoded")
    if None in times:
        return [number / float(stream.guessed_rate or 25) for number in range(len(times))]
    return sorted(times)


def _from_keyframe(stream: Any, packets: list[Any], wanted: Ints) -> Frames:
    places, given = _places(wanted), [packet.pts for packet in packets]
    # B-frames can be skipped, and show as timestamps out of order. In an AVI those are FFmpeg's guesses.
    if skips := given != sorted(given) and stream.container.format.name != "avi":
        last = max(at for at, stamp in enumerate(given) if stamp in places)
        packets, expected = packets[: last + 1], list(places)
    else:
        expected = [stamp for stamp in _stamps(packets) if given[0] <= stamp <= wanted[-1]]
    decoder = stream.codec_context

    def decoded() -> Iterator[Any]:
        for packet in packets:
            decoder.skip_frame = "NONREF" if skips and packet.pts not in places else "DEFAULT"
            yield from decoder.decode(packet)
        yield from decoder.decode(None)

    frames = decoded()
    # A stream that refreshes gradually marks keyframes that have no whole picture.
    if (frame := next(frames, None)) is None or not (frame.key_frame or packets[0].is_discard):
        raise _Irregular
    yield range(0), frame
    for stamp in expected:
        while frame is not None and not frame.is_corrupt and skips and frame.pts < stamp:
            frame = next(frames, None)
        if frame is None or frame.is_corrupt or frame.pts != stamp:
            raise _Irregular
        if stamp in places:
            yield places[stamp], frame
        frame = next(frames, None) if stamp != expected[-1] else None


def _plain_decode(stream: Any) -> Iterator[Any]:
    _prepare(stream)
    frames = chain.from_iterable(map(stream.codec_context.decode, chain(media.demux(stream), [None])))
    for number, frame in enumerate(frames):
        if frame.is_corrupt:
            raise FormatError(f"frame {number:,} of the video is damaged")
        yield frame


def _run_from(position: int, count: int, packets: Iterator[Any]) -> list[Any]:
    """`count` packets, from the one at a position in the file."""
    for packet in packets:
        if packet.pos == position:
            return [packet, *islice(packets, count - 1)]
        if packet.is_keyframe and packet.has_sidedata("new_extradata"):  # The decoder would miss the change.
            break
    raise _Irregular


def _stamps(packets: list[Any]) -> list[int]:
    """The timestamps of the frames that an edit list does not hide, in the order that they are shown."""
    stamps = [packet.pts for packet in packets if not packet.is_discard]
    if any(packet.pts is None for packet in packets) or len(set(stamps)) < len(stamps):
        raise _Irregular
    return sorted(stamps)


def _places(ascending: Ints) -> dict[int, range]:
    """The places of each value. A file's last frame may have several."""
    starts, ends = ascending.searchsorted(ascending, "left"), ascending.searchsorted(ascending, "right")
    return dict(zip(ascending.tolist(), map(range, starts.tolist(), ends.tolist()), strict=True))


def _has_whole_index(stream: Any, file: bytes) -> bool:
    is_mp4 = stream.container.format.name.startswith("mov")
    fragmented = is_mp4 and any(name == b"moof" for name, _ in media.mp4_boxes(file))
    return bool(is_mp4 and not fragmented and len(stream.index_entries) == stream.frames)


def _prepare(stream: Any) -> None:
    """Check the headers against the limits. The decoder and `_listed` refuse a file that understates them."""
    width, height = stream.codec_context.width, stream.codec_context.height
    if width * height > MAX_FRAME_PIXELS:
        raise FormatError(f"the video is {width} by {height}, over the limit of {MAX_FRAME_PIXELS:,} pixels")
    _check_count(len(stream.index_entries))
    stream.codec_context.options = dict(_LIMITED)
    stream.codec_context.thread_count = 1  # The pipeline has a thread for each core.


def _listed(frames: Iterable[Any]) -> list[Any]:
    listed = list(islice(frames, MAX_FRAMES + 1))
    _check_count(len(listed))
    return listed


def _check_count(frames: int) -> None:
    if frames > MAX_FRAMES:
        raise FormatError(f"the video is longer than the limit of {MAX_FRAMES:,} frames")
