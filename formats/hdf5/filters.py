"""Undoing HDF5's deflate, shuffle and Fletcher-32 filters, without the GIL."""

from typing import Any

import numpy as np
from isal import igzip_lib

from headrace.formats.errors import FormatError
from headrace.formats.hdf5.layout import DEFLATE, SHUFFLE
from headrace.formats.native import kernel
from headrace.formats.storage.extents import Bytes

_MODULUS = 65535


def decode(data: Bytes, filters: tuple[int, ...], skipped: int, items: int, item_bytes: int) -> Bytes:
    """Undo the `filters` of a chunk of `items` values. `skipped` has a bit for each that was not applied."""
    size = items * item_bytes
    for index, code in reversed(list(enumerate(filters))):
        if skipped >> index & 1:
            continue
        if code == DEFLATE:
            data = _inflate(data, size + 4 * len(filters))  # With room for checksums.
        else:
            data = _unshuffle(data, item_bytes) if code == SHUFFLE else _verify(data)
    if len(data) != size:
        raise FormatError(f"it holds {len(data)} bytes, and not {size}")
    return data


def _inflate(data: Bytes, limit: int) -> Bytes:
    inflater = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_ZLIB)
    try:
        inflated = inflater.decompress(data, limit)
    except igzip_lib.IsalError as error:  # type: ignore[misc]
        raise FormatError(f"it cannot be inflated ({error})") from error
    if not inflater.eof:
        raise FormatError("it is cut short, or inflates to more than a chunk")
    return np.frombuffer(inflated, np.uint8)


def _unshuffle(data: Bytes, item_bytes: int) -> Bytes:
    result, whole = np.empty_like(data), len(data) - len(data) % item_bytes
    planes = data[:whole].reshape(item_bytes, whole // item_bytes)
    if item_bytes in (2, 4, 8):
        _interleave(planes, result[:whole].view(f"<u{item_bytes}"))
    else:
        result[:whole].reshape(-1, item_bytes)[...] = planes.T
    result[whole:] = data[whole:]
    return result


@kernel
def _interleave(planes: Any, words: Any) -> None:
    words[:] = 0
    for byte in range(len(planes)):
        plane, shift = planes[byte], np.uint64(8 * byte)
        for index in range(len(words)):
            words[index] |= np.uint64(plane[index]) << shift


def _verify(data: Bytes) -> Bytes:
    """The data without its Fletcher-32 checksum, which must match."""
    data, stored = data[:-4], data[-4:].tobytes()
    # HDF5 before 1.6.3 swapped the bytes of each sum.
    sums = [tuple(np.frombuffer(stored.ljust(4), order).astype(int) % _MODULUS) for order in ("<u2", ">u2")]
    if _fletcher(data) not in sums:
        raise FormatError("its Fletcher-32 checksum is wrong")
    return data


@kernel
def _fletcher(data: Any) -> tuple[Any, Any]:
    low = high = np.int64(0)
    for start in range(0, len(data), 1 << 16):
        for index in range(start, min(start + (1 << 16), len(data)), 2):
            low += np.int64(data[index]) * 256 + (np.int64(data[index + 1]) if index + 1 < len(data) else 0)
            high += low
        low, high = low % _MODULUS, high % _MODULUS
    return low, high
