"""The table of images, audio, video and compressions, told from first bytes. A `Format` adds its own."""

import functools
import re
from collections.abc import Iterable
from typing import NamedTuple


class FileType(NamedTuple):
    name: str
    signature: bytes | None  # A pattern for the start of the file.
    extensions: str  # Only those that no other kind of file uses.
    decodable: bool = False  # By `DecodeImage`, `DecodeAudio` or `DecodeVideo`.


_JPEG = rb"\xff\xd8\xff(?!\xf7)"

# The first match counts: AVIF and CR3 are kinds of HEIF, and CR2 is a kind of TIFF.
IMAGE_TYPES = (
    FileType("JPEG", _JPEG, ".jpg .jpeg .jpe .jfif .mpo", True),
    FileType("PNG", rb"\x89PNG", ".png .apng", True),
    FileType("WebP", rb"RIFF....WEBP", ".webp", True),
    FileType("GIF", rb"GIF8[79]a", ".gif", True),
    FileType("BMP", rb"BM.{13}\0\0\0", ".bmp", True),
    FileType(
        "camera raw",
        rb"II\*\0....CR\x02|IIR[OS]\x08\0|MMOR\0\0|IIU\0.\0|FUJIFILMCCD-RAW|FOVb|....ftypcrx |II....HEAPCCDR",
        ".dng .cr2 .cr3 .crw .nef .nrw .arw .sr2 .raf .orf .rw2 .pef .srw .x3f .3fr .iiq",
    ),
    FileType("TIFF", rb"II[*+]\0|MM\0[*+]", ".tif .tiff", True),
    FileType("PNM", rb"P[1-6](\s*#|\s+\d+(\s*#|\s+\d+\s))", ".ppm .pgm .pbm .pnm", True),
    FileType("AVIF", rb"\0\0..ftyp(....){0,9}avi[fs]", ".avif", True),
    FileType("JPEG 2000", rb"\0\0\0\x0cjP  \r\n\x87\n|\xff\x4f\xff\x51", ".jp2 .j2k .j2c .jpx .jpf", True),
    FileType("HEIF", rb"\0\0..ftyp(hei[cmsx]|hev[cmsx]|m[is]f1)", ".heic .heif .hif"),
    FileType("JPEG XL", rb"\0\0\0\x0cJXL \r\n\x87\n|\xff\x0a", ".jxl"),
    FileType("JPEG XR", rb"II\xbc[\0\x01]", ".jxr .wdp"),
    FileType("JPEG-LS", rb"\xff\xd8\xff\xf7", ".jls"),
    FileType("DICOM", rb".{128}DICM", ".dcm .dicom"),
    FileType("NIfTI", rb".{344}n\+1\0|....n\+2\0\r\n", ".nii .nii.gz"),
    FileType("FITS", rb"SIMPLE  = {20,}T", ".fits"),
    FileType("OpenEXR", rb"v/1\x01", ".exr"),
    FileType("Radiance HDR", rb"#\?(RADIANCE|RGBE)\s", ""),
    FileType("PFM", rb"P[Ff]\s+\d+\s+\d+\s", ".pfm"),
    FileType("PAM", rb"P7\n(#|WIDTH|HEIGHT)", ".pam"),
    FileType("Photoshop", rb"8BPS\0[\x01\x02]", ".psd .psb"),
    FileType("QOI", rb"qoif.{8}[\x03\x04]", ".qoi"),
    FileType("DDS", rb"DDS \x7c\0\0\0", ".dds"),
    FileType("SGI", rb"\x01\xda[\0\x01][\x01\x02]\0[\x01-\x03]", ".sgi"),
    FileType("Sun raster", rb"\x59\xa6\x6a\x95", ""),
    FileType("SVG", rb"(<\?xml[^>]*>\s*)?(<![^>]*>\s*)*<svg\s", ".svg"),
    # These start like too many other files.
    FileType("TGA", None, ".tga"),
    FileType("PCX", None, ".pcx"),
    FileType("icon", None, ".ico"),
)
_AUDIO_TYPES = (
    FileType("WAV", rb"(RIFF|RIFX|RF64)....WAVE", ".wav .wave .bwf .rf64", True),
    FileType("FLAC", rb"fLaC[\0\x80]", ".flac", True),
    FileType("Ogg", rb"OggS\0(?!.{23}(\x80theora|fishead))", ".ogg .oga .opus .spx", True),
    FileType(
        "MP3", rb"\xff[\xe2-\xe5\xf2-\xf5\xfa-\xfd][\x10-\xeb]|ID3[\x02-\x04]\0", ".mp3 .mp2 .mpga", True
    ),
    FileType("AAC", rb"\xff[\xf0\xf1\xf8\xf9][\0-\x33\x40-\x73]", ".aac .adts", True),
    FileType("M4A", rb"\0\0..ftypM4[AB] ", ".m4a .m4b", True),
    FileType("AIFF", rb"FORM....AIF[FC]", ".aiff .aif .aifc", True),
    FileType("AU", rb"\.snd\0\0", ".au .snd", True),
    FileType("SPHERE", rb"NIST_1A\n", ".sph", True),
    FileType("Matroska", None, ".mka .weba", True),  # It starts as a video does.
    FileType("Wave64", rb"riff\x2e\x91\xcf\x11", ".w64"),
    FileType("CAF", rb"caff\0\x01", ".caf"),
    FileType("AMR", rb"#!AMR", ".amr .awb"),
    FileType("WavPack", rb"wvpk", ".wv"),
    FileType("Monkey's Audio", rb"MAC .\x0f", ".ape"),
    FileType("DSD", rb"DSD \x1c\0|FRM8", ".dsf .dff"),
    FileType("MIDI", rb"MThd\0\0\0\x06", ".mid .midi"),
    FileType("WMA", None, ".wma"),
    FileType("AC-3", None, ".ac3 .eac3"),
)
_VIDEO_TYPES = (
    FileType("MP4", rb"\0\0..ftyp|\0\0\0\x08wide|\0...(moov\0\0\0|mdat)", ".mp4 .m4v .mov .3gp .3g2", True),
    FileType("Matroska", rb"\x1a\x45\xdf\xa3", ".mkv .webm", True),
    FileType("AVI", rb"RIFF....AVI ", ".avi", True),
    FileType("MPEG-TS", rb"(....)?\x47\x40\x00\x10|(\x47[\x40-\x5f].{186}){2}\x47", ".mts .m2ts"),
    FileType("MPEG", rb"\0\0\x01[\xb3\xba]", ".mpg .mpeg .vob"),
    FileType("Windows Media", rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11", ".wmv .asf"),
    FileType("Flash", rb"FLV\x01", ".flv"),
    FileType("Ogg Theora", rb"OggS\0", ".ogv"),
    FileType("YUV4MPEG", rb"YUV4MPEG2 ", ".y4m"),
)
TYPES = {"image": IMAGE_TYPES, "audio": _AUDIO_TYPES, "video": _VIDEO_TYPES}
"""By medium. The first match counts here too: AVIF and M4A are kinds of MP4."""

EXTENSIONS = {
    medium: tuple(extension for kind in kinds for extension in kind.extensions.split())
    for medium, kinds in TYPES.items()
}
SUFFIXES = {
    medium: tuple(extension[1:] for kind in kinds if kind.decodable for extension in kind.extensions.split())
    for medium, kinds in TYPES.items()
}
"""The extensions of the types that are decoded, without their dots."""
IMAGE_EXTENSIONS = EXTENSIONS["image"]

# zlib is left out, because too many plain files start with its two bytes.
_CODECS = {
    "gzip": rb"\x1f\x8b\x08([\0-\x1f]|\Z)",
    "bzip2": rb"BZh.(1AY&SY|\x17rE8P\x90)",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "xz": rb"\xfd7zXZ\0",
}
_SKIPPABLE_FRAME = rb"[\x50-\x5f]\x2a\x4d\x18...."


def image_type(head: bytes) -> FileType | None:
    """The type of the image file that starts with `head`, if it is one."""
    return _first_match(head, IMAGE_TYPES)


def clip_type(head: bytes) -> FileType | None:
    """The type of the audio or video file that starts with `head`. An AVIF image passes for an MP4."""
    # FLAC and AAC may follow an ID3 tag too. A tag that no known header follows is taken for an MP3's.
    kinds = *_AUDIO_TYPES, *_VIDEO_TYPES
    return _first_match(head[id3_end(head) :], kinds) or _first_match(head, kinds)


def medium_of(head: bytes) -> str | None:
    """The key in `TYPES` of the file that starts with `head`. A "video" may turn out to hold only sound."""
    kind = image_type(head) or clip_type(head)
    return next((medium for medium, kinds in TYPES.items() if kind in kinds), None)


def medium_named(path: str) -> str | None:
    """The key in `TYPES` that a file's extension belongs to."""
    return next((medium for medium, ends in EXTENSIONS.items() if path.lower().endswith(ends)), None)


def id3_end(head: bytes) -> int:
    """Where the ID3 tags at the start of a file end. A length has seven bits in each of its bytes."""
    at = 0
    while head.startswith(b"ID3", at) and at + 10 <= len(head):
        footer = 10 * bool(head[at + 5] & 0x10)
        at += 10 + footer + sum(byte << 7 * place for place, byte in enumerate(head[at + 9 : at + 5 : -1]))
    return at


def _first_match(head: bytes, kinds: Iterable[FileType]) -> FileType | None:
    return next((kind for kind in kinds if kind.signature and starts_with(head, kind.signature)), None)


def is_decodable(data: object) -> bool:
    """Whether `data` is bytes that start as an image file that `DecodeImage` takes."""
    return isinstance(data, bytes) and (kind := image_type(data)) is not None and kind.decodable


def is_jpeg(data: object) -> bool:
    """Whether `data` is bytes that start as a JPEG does."""
    return isinstance(data, bytes) and starts_with(data, _JPEG)


def codec_of(head: bytes) -> str | None:
    """The compression of the file that starts with `head`, if it has one."""
    at = 0
    # pzstd starts with a skippable frame. LZ4 has such frames too, so the next frame decides.
    while starts_with(head[at:], _SKIPPABLE_FRAME):
        at += 8 + int.from_bytes(head[at + 4 : at + 8], "little")
    if at:
        return "zstd" if at + 8 > len(head) or starts_with(head[at:], _CODECS["zstd"]) else None
    return next((codec for codec, signature in _CODECS.items() if starts_with(head, signature)), None)


def starts_with(head: bytes, signature: bytes) -> bool:
    """Whether the regular expression `signature` matches at the start. Its dots match any byte."""
    return _compiled(signature).match(head) is not None


@functools.cache
def _compiled(signature: bytes) -> re.Pattern[bytes]:
    return re.compile(signature, re.DOTALL)
