"""Telling an image file's kind from its first bytes."""

JPEG_START = b"\xff\xd8"
PNG_START = b"\x89PNG"


def is_jpeg(data: object) -> bool:
    """Whether `data` is bytes that start as a JPEG does."""
    return isinstance(data, bytes) and data.startswith(JPEG_START)
