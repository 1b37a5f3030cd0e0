"""Telling a file's type from its first bytes."""

HEAD_BYTES = 512
"""Enough to tell a file's kind."""

IMAGE_EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".gif"),
    *(".bmp", ".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm"),
)

JPEG_START = b"\xff\xd8"
PNG_START = b"\x89PNG"


def codec_of(head: bytes) -> str | None:
    """How a file that starts so is compressed. Not zlib: its two bytes start too many plain files."""
    if head.startswith(b"\x1f\x8b\x08") and head[3:4] < b"\x20":
        return "gzip"
    if head.startswith(b"BZh") and head[4:10] in (b"1AY&SY", b"\x17rE8P\x90"):
        return "bzip2"
    if head.startswith(b"\x28\xb5\x2f\xfd"):
        return "zstd"
    return "xz" if head.startswith(b"\xfd7zXZ\0") else None


def is_jpeg(data: object) -> bool:
    """Whether `data` is bytes that start as a JPEG does."""
    return isinstance(data, bytes) and data.startswith(JPEG_START)
