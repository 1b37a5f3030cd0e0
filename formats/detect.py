"""The table of image types and compressions, told from first bytes. A `Format` adds its own signature."""

import functools
import re
from typing import NamedTuple


class ImageType(NamedTuple):
    name: str
    signature: bytes | None  # A pattern for the start of the file.
    extensions: str  # Only those that no other kind of file uses.
    decodable: bool = False  # By `DecodeImage`.


_JPEG = rb"\xff\xd8\xff(?!\xf7)"

# The first match counts: AVIF and CR3 are kinds of HEIF, and CR2 is a kind of TIFF.
IMAGE_TYPES = (
    ImageType("JPEG", _JPEG, ".jpg .jpeg .jpe .jfif .mpo", True),
    ImageType("PNG", rb"\x89PNG", ".png .apng", True),
    ImageType("WebP", rb"RIFF....WEBP", ".webp", True),
    ImageType("GIF", rb"GIF8[79]a", ".gif", True),
    ImageType("BMP", rb"BM.{13}\0\0\0", ".bmp", True),
    ImageType(
        "camera raw",
        rb"II\*\0....CR\x02|IIR[OS]\x08\0|MMOR\0\0|IIU\0.\0|FUJIFILMCCD-RAW|FOVb|....ftypcrx |II....HEAPCCDR",
        ".dng .cr2 .cr3 .crw .nef .nrw .arw .sr2 .raf .orf .rw2 .pef .srw .x3f .3fr .iiq",
    ),
    ImageType("TIFF", rb"II[*+]\0|MM\0[*+]", ".tif .tiff", True),
    ImageType("PNM", rb"P[1-6](\s*#|\s+\d+(\s*#|\s+\d+\s))", ".ppm .pgm .pbm .pnm", True),
    ImageType("AVIF", rb"\0\0..ftyp(....){0,9}avi[fs]", ".avif", True),
    ImageType("JPEG 2000", rb"\0\0\0\x0cjP  \r\n\x87\n|\xff\x4f\xff\x51", ".jp2 .j2k .j2c .jpx .jpf", True),
    ImageType("HEIF", rb"\0\0..ftyp(hei[cmsx]|hev[cmsx]|m[is]f1)", ".heic .heif .hif"),
    ImageType("JPEG XL", rb"\0\0\0\x0cJXL \r\n\x87\n|\xff\x0a", ".jxl"),
    ImageType("JPEG XR", rb"II\xbc[\0\x01]", ".jxr .wdp"),
    ImageType("JPEG-LS", rb"\xff\xd8\xff\xf7", ".jls"),
    ImageType("DICOM", rb".{128}DICM", ".dcm .dicom"),
    ImageType("NIfTI", rb".{344}n\+1\0|....n\+2\0\r\n", ".nii .nii.gz"),
    ImageType("FITS", rb"SIMPLE  = {20,}T", ".fits"),
    ImageType("OpenEXR", rb"v/1\x01", ".exr"),
    ImageType("Radiance HDR", rb"#\?(RADIANCE|RGBE)\s", ""),
    ImageType("PFM", rb"P[Ff]\s+\d+\s+\d+\s", ".pfm"),
    ImageType("PAM", rb"P7\n(#|WIDTH|HEIGHT)", ".pam"),
    ImageType("Photoshop", rb"8BPS\0[\x01\x02]", ".psd .psb"),
    ImageType("QOI", rb"qoif.{8}[\x03\x04]", ".qoi"),
    ImageType("DDS", rb"DDS \x7c\0\0\0", ".dds"),
    ImageType("SGI", rb"\x01\xda[\0\x01][\x01\x02]\0[\x01-\x03]", ".sgi"),
    ImageType("Sun raster", rb"\x59\xa6\x6a\x95", ""),
    ImageType("SVG", rb"(<\?xml[^>]*>\s*)?(<![^>]*>\s*)*<svg\s", ".svg"),
    # These start like too many other files.
    ImageType("TGA", None, ".tga"),
    ImageType("PCX", None, ".pcx"),
    ImageType("icon", None, ".ico"),
)
IMAGE_EXTENSIONS = tuple(extension for kind in IMAGE_TYPES for extension in kind.extensions.split())
DECODABLE_SUFFIXES = tuple(
    extension[1:] for kind in IMAGE_TYPES if kind.decodable for extension in kind.extensions.split()
)

# zlib is left out, because too many plain files start with its two bytes.
_CODECS = {
    "gzip": rb"\x1f\x8b\x08([\0-\x1f]|\Z)",
    "bzip2": rb"BZh.(1AY&SY|\x17rE8P\x90)",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "xz": rb"\xfd7zXZ\0",
}
_SKIPPABLE_FRAME = rb"[\x50-\x5f]\x2a\x4d\x18...."


def image_type(head: bytes) -> ImageType | None:
    """The type of the image file that starts with `head`, if it is one."""
    return next((kind for kind in IMAGE_TYPES if kind.signature and starts_with(head, kind.signature)), None)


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
