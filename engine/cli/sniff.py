"""What one file is, told from its first bytes."""

import bz2
import gzip
import lzma
import os
import re
import zlib
from contextlib import suppress
from typing import Any

from headrace.formats.detect import IMAGE_EXTENSIONS

IMAGE_SUFFIXES = tuple(extension[1:] for extension in IMAGE_EXTENSIONS)

_HEAD_BYTES = 1 << 16
_OPENERS: dict[bytes, Any] = {b"\x1f\x8b\x08": gzip.open, b"BZh": bz2.open, b"\xfd7z": lzma.open}
_IMAGE = re.compile(
    rb"\xff\xd8\xff|\x89PNG\r\n|RIFF....WEBP|GIF8[79]a|BM.{13}\0\0\0|II[*+]\0|MM\0[*+]|P[1-6]\s+(#|\d+\s+\d+\s)",
    re.DOTALL,
)
_SIGNATURES = {
    "lmdb": rb"(.{16}|.{24})\xde\xc0\xef\xbe",
    "leveldb": rb"MANIFEST-\d+\r?\n\Z",
    "hdf5": rb"(|.{512}|.{1024}|.{2048}|.{4096}|.{8192})\x89HDF\r\n\x1a\n",
    "tar": rb".{257}ustar[\0 ]",
    "mnist": rb"\0\0\x08[\x01\x03]",
}
_CIFAR_CLASSES = {"cifar10": (10,), "cifar100": (20, 100)}
_LISTED_IMAGE = re.compile(r"\S\.(" + "|".join(IMAGE_SUFFIXES) + r')"?([\s,;]|$)', re.IGNORECASE)


def is_encoded(value: object) -> bool:
    """Whether it is the bytes of an image file."""
    return isinstance(value, bytes) and _IMAGE.match(value) is not None


def head_of(path: str) -> tuple[bytes, bool]:
    """The start of a file's contents, and whether they had to be inflated."""
    with open(path, "rb") as file:
        head = file.read(_HEAD_BYTES)
    if not _is_tfrecord(head):  # A record's length can look like any magic number.
        with suppress(OSError, EOFError, zlib.error, lzma.LZMAError):
            if opener := _OPENERS.get(head[:3]):
                with opener(path) as file:
                    return file.read1(_HEAD_BYTES), True
            if _is_tfrecord(inflated := zlib.decompressobj().decompress(head, 12)):
                return inflated, True
    return head, False


def kind_of(path: str) -> str:
    """A format's name, or "empty" or "unknown"."""
    if not os.path.isfile(path):  # A dangling link, or a pipe that would never answer.
        return "unknown"
    head, inflated = head_of(path)
    if not head:
        return "empty"
    if _is_tfrecord(head):
        return "tfrecord"
    for kind, signature in _SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            return kind
    if is_encoded(head) and not inflated:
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


def _is_tfrecord(head: bytes) -> bool:
    """A length, and then its CRC-32C, masked. The formats' own checksum would load Numba."""
    crc = 0xFFFFFFFF
    for byte in head[:8]:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    crc ^= 0xFFFFFFFF
    return head[8:12] == ((crc >> 15 | crc << 17) + 0xA282EAD8 & 0xFFFFFFFF).to_bytes(4, "little")
