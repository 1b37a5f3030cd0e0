"""CRC-32C, as TFRecord and LevelDB store it, for kernels to call."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from headrace.formats.native import helper, kernel, prefetch

START = 0xFFFFFFFF
"""The state before any byte."""

_AHEAD_BYTES = 2048
_HAS_INSTRUCTION = "+sse4.2" in cpu_target.target_context.codegen().magic_tuple()[2]


def _tables() -> Any:
    """The tables for slicing-by-8. Row n has the effect of a byte that is followed by n more."""
    states, rows = np.arange(256, dtype=np.uint32), []
    for _ in range(8):
        for _ in range(8):
            states = (states >> 1) ^ (states & 1) * np.uint32(0x82F63B78)
        rows.append(states)
    return np.array(rows)


_TABLES = _tables()


@helper
def load(data: Any, at: int, size: int) -> Any:
    """The little-endian integer of `size` bytes at `at`. One of eight bytes may be negative."""
    value: Any = 0
    for index in range(size):  # Unsigned indices let this become one load.
        value |= np.int64(data[np.uint64(at) + np.uint64(index)]) << 8 * index
    return value


@helper
def add_byte(state: int, byte: int) -> Any:
    return np.int64(_TABLES[0, (state ^ byte) & 0xFF]) ^ (state >> 8)


@intrinsic
def _add_word_natively(_: Any, state: Any, word: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        signature = ir.FunctionType(ir.IntType(64), [ir.IntType(64)] * 2)
        instruction = builder.module.declare_intrinsic("llvm.x86.sse42.crc32.64.64", fnty=signature)
        return builder.call(instruction, arguments)

    return types.int64(types.int64, types.int64), generate


@helper
def _add_word_by_table(state: Any, word: int) -> Any:
    mixed, state = state ^ word, 0
    for index in range(8):
        state ^= np.int64(_TABLES[7 - index, (mixed >> 8 * index) & 0xFF])
    return state


_add_word = _add_word_natively if _HAS_INSTRUCTION else _add_word_by_table


@helper
def masked(state: int) -> int:
    """The stored form of a checksum. It is scrambled, since the CRC of data that holds CRCs is weak."""
    crc = state ^ START
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


@kernel
def checksum(data: Any, start: int, end: int) -> Any:
    """The masked CRC of `data[start:end]`."""
    return _finish(np.int64(START), data, start, end)


@helper
def checksums(data: Any, start: int, end: int, other_start: int, other_end: int) -> Any:
    """Two checksums in about the time of one, since each step of a CRC waits for the step before."""
    state = other = np.int64(START)
    shared = min(end - start, other_end - other_start) // 8
    for index in range(shared):
        if not index % 8:  # The hardware prefetcher does not follow two short runs.
            prefetch(np.int64(data.ctypes.data) + other_end + _AHEAD_BYTES + 16 * index)
            prefetch(np.int64(data.ctypes.data) + other_end + _AHEAD_BYTES + 16 * index + 64)
        state = _add_word(state, load(data, start + 8 * index, 8))
        other = _add_word(other, load(data, other_start + 8 * index, 8))
    return _finish(state, data, start + 8 * shared, end), _finish(
        other, data, other_start + 8 * shared, other_end
    )


@helper
def _finish(state: Any, data: Any, start: int, end: int) -> Any:
    words = (end - start) // 8
    for index in range(words):
        state = _add_word(state, load(data, start + 8 * index, 8))
    for at in range(start + 8 * words, end):
        state = add_byte(state, data[at])
    return masked(state)
