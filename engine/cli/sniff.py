"""What one file is: by its signature, or else by the look of its contents."""

import bz2
import gzip
import lzma
import os
import re
import sys
import zlib
from contextlib import suppress
from functools import partial
from typing import Any

from headrace.formats.detect import IMAGE_EXTENSIONS, IMAGE_TYPES, codec_of, container_of, image_type

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

IMAGE_SUFFIXES = tuple(name[1:] for kind in IMAGE_TYPES if kind.decodable for name in kind.extensions.split())

_HEAD_BYTES = 1 << 16
_OPENERS: dict[str, Any] = {
    "gzip": gzip.open,
    "bzip2": bz2.open,
    "xz": lzma.open,
    "zstd": partial(
        zstd.open, options={zstd.DecompressionParameter.window_log_max: 31}
    ),  # For `zstd --long`.
}
_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError)
_CIFAR_CLASSES = {"cifar10": (10,), "cifar100": (20, 100)}
_LISTED_IMAGE = re.compile(rf'\S({"|".join(map(re.escape, IMAGE_EXTENSIONS))})"?([\s,;]|$)', re.IGNORECASE)


def is_encoded(value: object) -> bool:
    """Whether it is the bytes of an image file, of a type that we decode."""
    return isinstance(value, bytes) and (kind := image_type(value)) is not None and kind.decodable


def head_of(path: str) -> tuple[bytes, bool]:
    """The start of a file's contents, and whether they had to be inflated."""
    with open(path, "rb") as file:
        head = file.read(_HEAD_BYTES)
    if container_of(head) == "tfrecord":
        return head, False
    if codec := codec_of(head):
        inflated = b""  # What comes before any damage still shows the format.
        with suppress(*_DAMAGE), _OPENERS[codec](path) as file:
            while piece := file.read1(_HEAD_BYTES - len(inflated)):
                inflated += piece
            return inflated, True
        return inflated or head, bool(inflated)
    with suppress(zlib.error):
        if container_of(inflated := zlib.decompressobj().decompress(head, 12)) == "tfrecord":
            return inflated, True
    return head, False


def kind_of(path: str) -> str:
    """A format's name, or "empty" or "unknown"."""
    if not os.path.isfile(path):  # A dangling link, or a pipe that would never answer.
        return "unknown"
    head, inflated = head_of(path)
    if not head:
        return "empty"
    if container := container_of(head):
        return container
    if image_type(head) and not inflated:
        return "images"
    for kind, classes in _CIFAR_CLASSES.items():
        size = len(classes) + 3 * 32 * 32
        whole = len(head) > 2 * size if inflated else os.path.getsize(path) % size == 0
        if whole and all(max(head[at::size]) < count for at, count in enumerate(classes)):
            return kind
    return _kind_of_text(head.decode("utf-8-sig", "replace"))


def _kind_of_text(text: str) -> str:
    if "\0" in text or text.count("\ufffd") > 1 + len(text) // 10:
        return "unknown"
    lines = [line for line in text.splitlines() if line.strip() and not line.startswith(("# ", "{"))][:100]
    return (
        "list"
        if lines and 2 * sum(bool(_LISTED_IMAGE.search(line)) for line in lines) >= len(lines)
        else "text"
    )
