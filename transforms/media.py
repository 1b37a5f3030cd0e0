"""What the audio and video decoders share: opening a file's bytes with PyAV, and checking their arguments."""

import io
import struct
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from headrace.formats.errors import FormatError, optional
from headrace.transforms.transform import is_number

_SEGMENT, _CLUSTER = 0x18538067, 0x1F43B675


def library(name: str, kind: str) -> Any:
    """A module that the extra `kind`, which is "audio" or "video", installs."""
    return optional(name, f"Decoding {kind}", kind)


def check_start(start: Any) -> None:
    if not (start in ("random", "center") if isinstance(start, str) else is_number(start) and start >= 0):
        raise ValueError(f"start must be 'random', 'center' or a number of seconds from 0, not {start!r}")


@contextmanager
def opened(file: bytes, kind: str, demuxers: str, **options: str) -> Iterator[Any]:
    """The first stream of a `kind` in `file`. FFmpeg's errors inside the block become FormatErrors.

    Args:
        file: A whole file.
        kind: "audio" or "video".
        demuxers: FFmpeg's names for the containers to accept, with commas between. Naming them keeps out
            playlists and concat lists, which make FFmpeg open other files.
        options: FFmpeg's options for the decoders that probe the file.
    """
    av = library("av", kind)
    if not file:
        raise FormatError(f"the {kind} file is empty")
    allowed = {"format_whitelist": demuxers, "protocol_whitelist": "none"}
    # PyAV 18 would refuse a file whose title is not UTF-8. Later versions do not, and lack the argument.
    lenient = {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}
    try:
        container = av.open(io.BytesIO(file), "r", options=options, container_options=allowed, **lenient)
    except av.FFmpegError as error:
        raise FormatError(
            f"the file is damaged, cut short, or not a supported type of {kind} file ({error.strerror})"
        ) from error
    with container:
        _check_whole(file, container.format.name)
        cover = av.stream.Disposition.attached_pic
        stream = next((s for s in container.streams if s.type == kind and not s.disposition & cover), None)
        if stream is None:
            raise FormatError(f"the file has no {kind} stream")
        if stream.codec_context is None:
            raise FormatError(f"PyAV has no decoder for the file's {kind} stream")
        with decoding(kind):
            yield stream


@contextmanager
def decoding(kind: str) -> Iterator[None]:
    """Turn FFmpeg's errors into FormatErrors."""
    av = library("av", kind)  # First, since nothing can be imported if the block ends as Python exits.
    try:
        yield
    except av.FFmpegError as error:
        error.__traceback__ = None  # From Python 3.12 it forms a cycle with contextlib, which holds the file.
        raise FormatError(f"the {kind} data is damaged or cut short ({error.strerror})") from error


def demux(stream: Any) -> Iterator[Any]:
    """The stream's packets from its present position."""
    with closing(stream.container.demux(stream)) as packets:  # Dropped unclosed, PyAV's generator leaks.
        yield from (packet for packet in packets if packet.size)


def _check_whole(file: bytes, demuxer: str) -> None:
    """Refuse a file that is shorter than its headers say. FFmpeg would take it for a shorter recording."""
    measure = {"mov": _mp4_length, "matroska": _matroska_length, "avi": _avi_length}.get(
        demuxer.split(",")[0]
    )
    if measure and (length := measure(file)) > len(file):
        raise FormatError(f"the file is cut short: it has {len(file):,} bytes of at least {length:,}")


def mp4_boxes(file: bytes) -> Iterator[tuple[bytes, int]]:
    """The name and the end of each top-level box of an MP4 file."""
    at = 0
    while at + 8 <= len(file):
        size, name = struct.unpack_from(">I4s", file, at)
        if size == 1:
            size = max(int.from_bytes(file[at + 8 : at + 16]), 16)
        at = at + size if size >= 8 else len(file)  # A size of 0 means the rest of the file.
        yield name, at


def _mp4_length(file: bytes) -> int:
    """Where the last box of media or of its index ends. Cameras append data that is not a box."""
    to_follow = {b"moov": 0, b"mdat": 0, b"moof": 8}  # A fragment's media follows its index.
    return max((end + to_follow[name] for name, end in mp4_boxes(file) if name in to_follow), default=0)


def _matroska_length(file: bytes) -> int:
    """Where the segment ends. A live recording states no length, and ends with its last element."""
    at = 0
    while at < len(file):
        size_at = at + 9 - file[at].bit_length()
        if not file[at] or size_at >= len(file):
            return size_at + 1 if file[at] else at
        name, width = int.from_bytes(file[at:size_at]), 9 - file[size_at].bit_length()
        at, unknown = size_at + width, (1 << 7 * width) - 1
        size = int.from_bytes(file[size_at:at]) & unknown
        if size != unknown or name not in (_SEGMENT, _CLUSTER):
            at += size
            if name == _SEGMENT:
                break
    return at


def _avi_length(file: bytes) -> int:
    """Where the last RIFF chunk ends. A live recording states no length."""
    at = 0
    while file[at : at + 4] == b"RIFF" and file[at + 4 : at + 8] != b"\xff" * 4:
        at += 8 + int.from_bytes(file[at + 4 : at + 8], "little")
    return at
