"""Decoding a span of an ordinary FLAC, by RFC 9639, in one call that holds no GIL.

It takes 60% of libsndfile's time, which also calls back into Python for every 8 kB. The libraries still read
any span that `decode` declines, such as one that is damaged or has blocks of varying size.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.cpython.unsafe.numbers import leading_zeros
from numba.extending import intrinsic

from headrace.formats.native import helper, kernel, pointer
from headrace.formats.storage.crc32c import load

_HISTORY = 32  # The highest order of a predictor. Each channel's samples follow this many unused places.
_SURE_BITS = 57  # Of a `_peek`.
_LEFT_SIDE, _SIDE_RIGHT, _MID_SIDE = 8, 9, 10
_FIXED_WEIGHTS = np.array([[0, 0, 0, 0], [1, 0, 0, 0], [2, -1, 0, 0], [3, -3, 1, 0], [4, -6, 4, -1]])
_DEPTHS = np.array([0, 8, 12, -1, 16, 20, 24, 32])


class _Bytes(NamedTuple):
    """An array would have its references counted, atomically, at each call of a helper."""

    start: Any
    size: int


def _crc_tables(polynomial: int, bits: int) -> Any:
    """The tables for slicing-by-8. Row n has the effect of a byte that is followed by n more."""
    states, rows = np.arange(256) << bits - 8, []
    for _ in range(8):
        for _ in range(8):
            states = states << 1 ^ (states >> bits - 1) * polynomial
        rows.append(states)
    return np.array(rows, np.uint16)


_CRC_8, _CRC_16 = _crc_tables(0x107, 8)[0], _crc_tables(0x18005, 16)


class Stream:
    """What a FLAC's first block of metadata states, and its frames. A `length` of 0 is unknown."""

    def __init__(self, file: bytes) -> None:
        form, self._block = int.from_bytes(file[18:26]), max(int.from_bytes(file[10:12]), 1)
        self.rate, self.channels, self.length = form >> 44, (form >> 41 & 7) + 1, form & (1 << 36) - 1
        self._depth = (form >> 36 & 31) + 1
        at, is_last = 4, False
        while not is_last and at < len(file):
            at, is_last = at + 4 + int.from_bytes(file[at + 1 : at + 4]), file[at] >= 0x80
        self._frames = np.frombuffer(file, np.uint8)[at:]

    def decode(self, start: int, stop: int) -> Any:
        """The float32 samples from `start` to `stop`, by channels. None if a frame is not as expected."""
        samples = np.empty((stop - start, self.channels), np.float32)
        return samples if _decode(self._frames, self._block, self._depth, start, samples) else None


@kernel
def _decode(frames: Any, block: int, depth: int, start: int, samples: Any) -> bool:
    planes, weights = np.zeros((samples.shape[1], _HISTORY + block), np.int64), np.zeros(_HISTORY, np.int64)
    data = _Bytes(pointer(np.int64(frames.ctypes.data), frames), len(frames))
    number, done = start // block, 0
    at, scale = _find_frame(data, number, block), np.float32(0.5 ** (depth - 1))
    while done < len(samples):
        found, count, bit = _header(data, at, block)
        skipped, coding = start + done - number * block, _unsigned(data, 8 * at + 24, 4)
        channels = 2 if coding >= _LEFT_SIDE else coding + 1
        if found != number or not 0 <= skipped < count or channels != len(planes):
            return False
        if _DEPTHS[_unsigned(data, 8 * at + 28, 3)] not in (0, depth):
            return False
        for channel in range(channels):
            is_side = coding >= _LEFT_SIDE and channel == int(coding != _SIDE_RIGHT)
            bit = _subframe(data, bit, depth + is_side, planes[channel, : _HISTORY + count], weights)
            if bit < 0:
                return False
        end = (bit + 7) // 8 + 2
        if end > len(frames) or _crc_16(frames[at:end]):
            return False
        taken = min(count - skipped, len(samples) - done)
        _store(planes, _HISTORY + skipped, coding, scale, samples[done : done + taken])
        at, number, done = end, number + 1, done + taken
    return True


@helper
def _find_frame(data: _Bytes, number: int, block: int) -> int:
    """Where the frame starts, by bisection. If samples pass for a header, decoding fails afterwards."""
    low, high = 0, data.size
    while low < high:
        middle = (low + high) // 2
        at, found = middle, -1
        for at in range(middle, high):
            if data.start[at] == 0xFF:
                stated, count, _ = _header(data, at, block)
                if stated == number or (stated >= 0 and count == block):  # Only the last frame is shorter.
                    found = stated
                    break
        if found == number:
            return at
        low, high = (at + 1, high) if 0 <= found < number else (low, middle)
    return data.size


@helper
def _header(data: _Bytes, at: int, block: int) -> tuple[int, int, int]:
    """The frame's number, or -1 if no frame starts here; its count of samples; the bit after its header."""
    bit = 8 * at
    size_code, rate_code = _unsigned(data, bit + 16, 4), _unsigned(data, bit + 20, 4)
    if _unsigned(data, bit, 16) != 0xFFF8 or not size_code or _unsigned(data, bit + 24, 4) > _MID_SIDE:
        return -1, 0, 0
    ones = min(_zeros(~_peek(data, bit + 32)), 7)  # The number is coded as in UTF-8.
    number, bit = _unsigned(data, bit + 33 + ones, 7 - ones), bit + 40
    for _ in range(ones - 1):
        number, bit = number << 6 | _unsigned(data, bit + 2, 6), bit + 8
    count = 192 if size_code == 1 else 144 << size_code if size_code < 6 else 1 << size_code
    if size_code in (6, 7):
        count, bit = _unsigned(data, bit, 8 * (size_code - 5)) + 1, bit + 8 * (size_code - 5)
    bit += 8 + (8 if rate_code == 12 else 16 if rate_code > 12 else 0)
    crc: Any = 0
    for place in range(8 * at, bit, 8):
        crc = np.int64(_CRC_8[crc ^ _unsigned(data, place, 8)])
    return (-1 if crc or count > block else number), count, bit


@helper
def _subframe(data: _Bytes, bit: int, depth: int, plane: Any, weights: Any) -> int:
    """Decode one channel of a frame. Returns the bit after it, or -1."""
    kind, wasted = _unsigned(data, bit, 7), 0
    if _unsigned(data, bit + 7, 1):
        wasted = _zeros(_peek(data, bit + 8)) + 1
    bit, depth, count = bit + 8 + wasted, depth - wasted, len(plane) - _HISTORY
    # A constant and a verbatim subframe have only the plain samples that a predictor starts from.
    plain = 1 if kind == 0 else count if kind == 1 else kind - 8 if kind <= 12 else kind - 31
    if depth < 1 or not 0 <= plain <= count or kind >= 64:
        return -1
    for at in range(_HISTORY, _HISTORY + plain):
        plane[at], bit = _signed(data, bit, depth), bit + depth
    if kind == 0:
        plane[_HISTORY:] = plane[_HISTORY]
    elif kind > 1:
        weights[:], shift = 0, 0
        if kind <= 12:
            for at in range(4):
                weights[at] = _FIXED_WEIGHTS[plain, at]
        else:
            precision, shift, bit = _unsigned(data, bit, 4) + 1, _signed(data, bit + 4, 5), bit + 9
            for at in range(plain):
                weights[at], bit = _signed(data, bit, precision), bit + precision
        bit = _predict(data, bit, plane, weights, plain, shift) if shift >= 0 else -1
    for at in range(_HISTORY, len(plane) if wasted else 0):
        plane[at] <<= wasted
    return bit


@helper
def _predict(data: _Bytes, bit: int, plane: Any, weights: Any, order: int, shift: int) -> int:
    """Read each residual and add its prediction. In one loop, the two chains of work overlap."""
    method, partitions, bit = _unsigned(data, bit, 2), 1 << _unsigned(data, bit + 2, 4), bit + 6
    size, at = (len(plane) - _HISTORY) // partitions, _HISTORY + order
    if method > 1 or size * partitions != len(plane) - _HISTORY or size < order:
        return -1
    values, factors = (
        pointer(np.int64(plane.ctypes.data), plane),
        pointer(np.int64(weights.ctypes.data), weights),
    )
    for partition in range(partitions):
        low_bits, bit = _unsigned(data, bit, 4 + method), bit + 4 + method
        escaped = low_bits == (16 << method) - 1
        if escaped:
            low_bits, bit = _unsigned(data, bit, 5), bit + 5
        end = _HISTORY + (partition + 1) * size
        while at < end:
            if escaped:
                residual, bit = _signed(data, bit, low_bits), bit + low_bits
            else:
                folded, bit = _rice(data, bit, low_bits)
                residual = folded >> 1 ^ -(folded & 1)
            total = _four_terms(values, at, factors, 0)
            if order > 4:
                total += _four_terms(values, at, factors, 4)
                for first in range(8, order, 4):
                    total += _four_terms(values, at, factors, first)
            values[at] = residual + (total >> shift)
            at += 1
    return bit


@helper
def _four_terms(values: Any, at: int, factors: Any, first: int) -> Any:
    total = 0
    for lag in range(4):
        total += factors[first + lag] * values[at - 1 - first - lag]
    return total


@helper
def _rice(data: _Bytes, bit: int, low_bits: int) -> tuple[int, int]:
    """A number whose high part is a run of zeros, and the bit after it."""
    word = _peek(data, bit)
    zeros = _zeros(word)
    used = zeros + 1 + low_bits
    if used <= _SURE_BITS:
        return (zeros - 1 << low_bits) + np.int64(word >> np.uint64(64 - used)), bit + used
    zeros = 0
    while bit + zeros < 8 * data.size and not _unsigned(data, bit + zeros, 1):
        zeros += 1
    return zeros << low_bits | _unsigned(data, bit + zeros + 1, low_bits), bit + zeros + 1 + low_bits


@helper
def _store(planes: Any, first: int, coding: int, scale: Any, samples: Any) -> None:
    """Undo the coding of stereo, and interleave the channels."""
    if coding < _LEFT_SIDE:
        for channel in range(len(planes)):
            plane = planes[channel, first:]
            for at in range(len(samples)):
                samples[at, channel] = np.float32(np.int32(plane[at])) * scale
        return
    ones, others, pairs = planes[0, first:], planes[1, first:], samples.reshape(-1)
    for at in range(len(samples)):
        one, other = ones[at], others[at]
        left = (
            one + (other + 1 >> 1) if coding == _MID_SIDE else one + other if coding == _SIDE_RIGHT else one
        )
        right = other if coding == _SIDE_RIGHT else left - other
        pairs[2 * at], pairs[2 * at + 1] = (
            np.float32(np.int32(left)) * scale,
            np.float32(np.int32(right)) * scale,
        )


@helper
def _crc_16(frame: Any) -> Any:
    """It is 0 for a frame with its checksum."""
    data = pointer(np.int64(frame.ctypes.data), frame)
    crc: Any = 0
    whole = len(frame) // 8 * 8
    for at in range(0, whole, 8):
        word, crc = load(data, at, 8) ^ (crc >> 8 | (crc & 0xFF) << 8), 0
        for index in range(8):
            crc ^= np.int64(_CRC_16[7 - index, word >> 8 * index & 0xFF])
    for at in range(whole, len(frame)):
        crc = np.int64(_CRC_16[0, crc >> 8 ^ data[at]]) ^ (crc << 8 & 0xFFFF)
    return crc


@intrinsic
def _swap_bytes(_: Any, word: Any) -> Any:
    return types.uint64(types.int64), lambda _, builder, __, arguments: builder.bswap(arguments[0])


@helper
def _peek(data: _Bytes, bit: int) -> Any:
    """A word that starts with the bits from `bit` on. Past the data's end, all bits are 0."""
    at = bit >> 3
    word = load(data.start, at, 8) if at + 8 <= data.size else load(data.start, at, max(data.size - at, 0))
    return _swap_bytes(word) << np.uint64(bit & 7)


@helper
def _zeros(word: Any) -> Any:
    return np.int64(leading_zeros(word))


@helper
def _unsigned(data: _Bytes, bit: int, count: int) -> Any:
    return np.int64(_peek(data, bit) >> np.uint64(64 - count)) if count else 0


@helper
def _signed(data: _Bytes, bit: int, count: int) -> Any:
    return np.int64(_peek(data, bit)) >> 64 - count if count else 0
