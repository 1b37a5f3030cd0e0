"""Whether an audio file is whole, told from its headers and frames without decoding.

libsndfile and FFmpeg take a cut file for a shorter recording, and a span near its start would decode well.
"""

import functools
import math
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Literal

from headrace.formats.detect import id3_end
from headrace.formats.errors import FormatError

_RUN = 4  # This many frames in a row are audio, and no chance pattern in a tag's picture.
_MPEG_1, _LAYER_3 = 3, 1
_MPEG_RATES = 44100, 48000, 32000
_KILOBITS_1_3 = 0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0
_KILOBITS_1_2 = 0, 32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384, 0
_KILOBITS_2 = 0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0
_FIRST_PAGE, _LAST_PAGE = 2, 4
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def whole_audio(file: bytes, kind: str) -> bytes:
    """The file as the decoders take it, without the tags around it. `kind` is the name of its type.

    A FLAC is checked by its reader, and the video containers by `media.opened`.

    Raises:
        FormatError: The file is cut short, or its framing is damaged.
    """
    file = file[id3_end(file) :]
    match kind:
        case "WAV":
            return _whole_chunks(file, b"data", "big" if file.startswith(b"RIFX") else "little")
        case "AIFF":
            return _whole_chunks(file, b"SSND", "big")
        case "AU" if not _is_placeholder(size := int.from_bytes(file[8:12])):
            _check_length(file, int.from_bytes(file[4:8]) + size)
        case "SPHERE":
            sizes = re.findall(rb"\n(?:sample_count|channel_count|sample_n_bytes) \S+ (\d+)", file[:1024])
            is_compressed = b"embedded" in file[:1024]  # The decoders refuse such a file.
            _check_length(file, 0 if is_compressed else 1024 + math.prod(map(int, sizes)))
        case "Ogg":
            _check_pages(file)
        case "MP3":
            return _whole_frames(file, _mp3_frame_size)
        case "AAC":
            return _whole_frames(file, _adts_frame_size)
    return file


def cut_short(evidence: str) -> FormatError:
    """Nothing in a file tells the two causes apart."""
    return FormatError(
        f"the file is cut short, or is a piece of a longer recording: {evidence}. "
        "Copy a cut file again, and re-encode a piece, as with `ffmpeg -i piece new.flac`"
    )


def _check_length(file: bytes, length: int) -> None:
    if length > len(file):
        raise cut_short(f"at least {length - len(file):,} bytes are missing")


def _is_placeholder(size: int) -> bool:
    """Whether it is a size that a program writes to a pipe, where it cannot go back to mend the header."""
    return size >= 0xFFFF0000 or 0x7EFF0000 <= size <= 0x80000100


def _whole_chunks(file: bytes, name: bytes, order: Literal["little", "big"]) -> bytes:
    """A WAV or an AIFF, whose samples are in the chunk `name`."""
    at = 12
    while True:
        _check_length(file, at + 8)
        size = int.from_bytes(file[at + 4 : at + 8], order)
        if file.startswith(name, at):
            break
        at += 8 + size + size % 2
    if file.startswith(b"RF64"):
        if not any(file[20:36]):  # A streamed file has no sizes, and libsndfile would read no sample.
            return b"".join([file[:28], (len(file) - at - 8).to_bytes(8, "little"), memoryview(file)[36:]])
        size = int.from_bytes(file[28:36], "little")
    elif _is_placeholder(size):
        return file
    elif not size and int.from_bytes(file[4:8], order) + 8 != len(file):  # libsndfile would read no sample.
        return b"".join([file[: at + 4], b"\xff" * 4, memoryview(file)[at + 8 :]])
    _check_length(file, at + 8 + size)
    return file


def flac_length(file: bytes) -> int:
    """The count of samples that a FLAC states. A streamed file states 0."""
    return int.from_bytes(file[21:26]) & (1 << 36) - 1


def is_spliced_flac(file: bytes) -> bool:
    """Whether the frames start at a number other than 0, or start again, after FFmpeg's `-c copy`."""
    at, is_last = 4, False
    while not is_last and at < len(file):  # The blocks of metadata.
        at, is_last = at + 4 + int.from_bytes(file[at + 1 : at + 4]), file[at] >= 0x80
    zeroth = re.compile(re.escape(file[at : at + 3]) + rb".\0", re.DOTALL)
    return not zeroth.match(file, at) or (b"Lavf" in file[:200] and bool(zeroth.search(file, at + 1)))


def check_flac_numbers(frames: Iterable[tuple[bytes, int]]) -> None:
    """Refuse a FLAC whose numbering has a gap, where FFmpeg passed over a damaged frame in silence.

    `frames` has the header and the count of samples of each frame that FFmpeg found.
    """
    expected = math.inf
    for header, samples in frames:
        header = header.ljust(5)
        width = 8 - (header[4] ^ 0xFF).bit_length()  # The number is coded as in UTF-8.
        number = header[4] & 0x7F >> width
        for byte in header[5 : 4 + width]:
            number = number << 6 | byte & 0x3F
        if number > expected:
            raise FormatError("the file is damaged: some of its FLAC frames cannot be read")
        expected = number + (samples if header[1] & 1 else 1)  # Frames of varying size count samples.


def _pages(file: bytes) -> Iterator[tuple[int, int]]:
    """The start and the end of each page of an Ogg file, for as long as one follows another."""
    at = 0
    while file.startswith(b"OggS", at):
        _check_length(file, at + 27)
        body = at + 27 + file[at + 26]
        _check_length(file, end := body + sum(file[at + 27 : body]))
        yield at, end
        at = end


def _check_pages(file: bytes) -> None:
    """Each stream of an Ogg file must end with a page that is marked as its last."""
    unfinished = end = 0
    for at, end in _pages(file):
        flags = file[at + 5]
        if at and not unfinished and flags & _FIRST_PAGE:
            raise FormatError("the Ogg file is a chain of several recordings. Split it, or encode it again")
        if not _checksum_matches(file[at:end]):  # FFmpeg would leave the page out in silence.
            raise FormatError(f"the file is damaged: its page at byte {at:,} fails its checksum")
        unfinished += bool(flags & _FIRST_PAGE) - bool(flags & _LAST_PAGE)
    if file.find(b"OggS", end) >= 0:
        raise FormatError(f"the file is damaged: its pages break off at byte {end:,}")
    if unfinished > 0:
        raise cut_short("it has no end-of-stream page")


def single_page_length(file: bytes) -> int:
    """The count of samples that an Ogg file states, if they all lie in one page. Otherwise 0."""
    positions = (int.from_bytes(file[at + 6 : at + 14], "little", signed=True) for at, _ in _pages(file))
    counts = list(islice((count for count in positions if count > 0), 2))
    return counts[0] if len(counts) == 1 else 0


def _checksum_matches(page: bytes) -> bool:
    """Ogg's CRC-32 is zlib's with the bits in the opposite order, and with neither end inverted."""
    page = page.translate(_MIRRORED)
    checksum = zlib.crc32(page[:22] + bytes(4) + page[26:], 0xFFFFFFFF) ^ 0xFFFFFFFF
    return checksum.to_bytes(4) == page[22:26]


def _whole_frames(file: bytes, frame_size: Callable[[bytes, int], int]) -> bytes:
    """The frames of an MP3 or an ADTS file. FFmpeg would take a tag after them for a damaged frame."""
    start = 0 if frame_size(file, 0) else _next_run(file, 0, frame_size)
    if start < 0:
        raise FormatError("the file is cut short or damaged: it has no audio frames")
    end, count = start, 0
    while size := frame_size(file, end):
        end, count = end + size, count + 1
    _check_length(file, end + 7 if file.startswith(b"\xff", end) and len(file) - end < 7 else end)
    if _next_run(file, end, frame_size) >= 0:
        raise FormatError(f"the file is damaged, or several joined: its frames break off after {count:,}")
    xing = re.search(rb"(?s)(?:Xing|Info)\0\0\0(.)(....)", file[start : start + 50])
    if xing and xing[1][0] & 1 and count < (stated := int.from_bytes(xing[2])):
        raise cut_short(f"it has {count:,} frames of {stated:,}")
    return file[start:end]


def _next_run(file: bytes, at: int, frame_size: Callable[[bytes, int], int]) -> int:
    """Where the next frames begin, or -1."""
    while (at := file.find(b"\xff", at)) >= 0:
        end, count = at, 0
        while count < _RUN and (size := frame_size(file, end)):
            end, count = end + size, count + 1
        if count == _RUN:
            break
        at += 1
    return at


def _adts_frame_size(file: bytes, at: int) -> int:
    """The size of the frame at `at`, or 0 if none starts there."""
    header = int.from_bytes(file[at : at + 6])
    return header >> 5 & 0x1FFF if header >> 32 & 0xFFF6 == 0xFFF0 else 0


def _mp3_frame_size(file: bytes, at: int) -> int:
    """The size of the frame at `at`, or 0 if none starts there."""
    return _mp3_size(file[at : at + 3])


@functools.lru_cache(1024)
def _mp3_size(header: bytes) -> int:
    bits = int.from_bytes(header)
    version, layer, rate = bits >> 11 & 3, bits >> 9 & 3, bits >> 2 & 3
    if bits >> 13 != 0x7FF or version == 1 or layer in (0, 3) or rate == 3:
        return 0
    table = _KILOBITS_2 if version != _MPEG_1 else _KILOBITS_1_3 if layer == _LAYER_3 else _KILOBITS_1_2
    samples = 576 if layer == _LAYER_3 and version != _MPEG_1 else 1152
    size = samples * 125 * table[bits >> 4 & 15] // (_MPEG_RATES[rate] >> min(_MPEG_1 - version, 2))
    return size and size + (bits >> 1 & 1)
