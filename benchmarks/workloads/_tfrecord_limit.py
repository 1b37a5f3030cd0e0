"""The bare computation of `tfrecord` on one x86-64 core: `pread`, both CRC32Cs and a copy. No headrace code.

Every record has one size and layout, which this knows, so it walks no protobuf.
"""

import itertools
import os

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from workloads.tfrecord import BATCH, PIXELS, example

SAMPLE = example(b"\xff" * PIXELS, 0)
SIZE = len(SAMPLE)
HEAD, FRAME = 12, 12 + SIZE + 4  # A length and its CRC, then the record and its CRC.
IMAGE_AT, LABEL_AT = HEAD + SAMPLE.index(b"\xff" * PIXELS), HEAD + SIZE - 1
START = np.uint32(0xFFFFFFFF)


def _crc_step(name, state_bits, data_bits):
    @intrinsic
    def step(_, state, address):
        def emit(context, builder, signature, arguments):
            state, data = ir.IntType(state_bits), ir.IntType(data_bits)
            instruction = builder.module.declare_intrinsic(name, fnty=ir.FunctionType(state, [state, data]))
            loaded = builder.load(builder.inttoptr(arguments[1], data.as_pointer()), align=1)
            crc = builder.call(instruction, [builder.zext(arguments[0], state), loaded])
            return builder.trunc(crc, ir.IntType(32))

        return numba.uint32(numba.uint32, numba.intp), emit

    return step


add_word = _crc_step("llvm.x86.sse42.crc32.64.64", 64, 64)
add_byte = _crc_step("llvm.x86.sse42.crc32.32.8", 32, 8)


@numba.njit(cache=True)
def matches(frame, start, end, state):
    """Whether the CRC that has reached `state` at `start` ends as the one stored at `end`."""
    for at in range(start, end):
        state = add_byte(state, np.intp(frame.ctypes.data) + at)
    crc = np.int64(state ^ START)
    stored = frame[end] | frame[end + 1] << 8 | frame[end + 2] << 16 | frame[end + 3] << 24
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF == stored


@numba.njit(cache=True)
def unpack(frames, images, labels):
    whole = HEAD + SIZE // 8 * 8
    # Four records at once, because the instruction can start three times while one result is awaited.
    for first in range(0, len(frames), 4):
        base = np.intp(frames.ctypes.data) + first * FRAME
        a = b = c = d = START
        for at in range(base + HEAD, base + whole, 8):
            a, b = add_word(a, at), add_word(b, at + FRAME)
            c, d = add_word(c, at + 2 * FRAME), add_word(d, at + 3 * FRAME)
        for lane, state in enumerate((a, b, c, d)):
            frame, image = frames[first + lane], images[first + lane]
            length_state = add_word(START, base + lane * FRAME)
            if not (matches(frame, 8, 8, length_state) and matches(frame, whole, HEAD + SIZE, state)):
                raise ValueError("a checksum is wrong")
            for index in range(PIXELS):
                image[index] = frame[IMAGE_AT + index]
            labels[first + lane] = frame[LABEL_AT]


def batches(root):
    frames = np.empty((BATCH, FRAME), np.uint8)
    images, labels = np.empty((BATCH, PIXELS), np.uint8), np.empty(BATCH, np.int64)
    for path in itertools.cycle(sorted(root.iterdir())):
        with open(path, "rb", buffering=0) as file:
            for offset in range(0, path.stat().st_size, frames.nbytes):
                rows = os.preadv(file.fileno(), [frames], offset) // FRAME
                unpack(frames[:rows], images, labels)
                yield {"image": images[:rows], "label": labels[:rows]}
