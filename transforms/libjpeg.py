"""Region decoding with libjpeg-turbo. One call handles many images, so the GIL is seldom needed.

libjpeg reports an error by calling a handler that must not return. Each call into libjpeg is therefore made
under `setjmp`, and the handler calls `longjmp`, as in a C program.
"""

import ctypes
import functools
from contextlib import suppress
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from headrace.formats.columns import Ints
from headrace.formats.native import call, helper, kernel, pointer

_OUTPUTS = {"RGB": (6, 3), "BGR": (8, 3), "GRAY": (1, 1)}  # libjpeg's colour space, and its channels.

_FUNCTIONS = (
    *("std_error", "CreateDecompress", "destroy_decompress", "mem_src", "read_header"),
    *("start_decompress", "crop_scanline", "skip_scanlines", "read_scanlines"),
)
_STD_ERROR, _CREATE, _DESTROY, _SOURCE, _HEADER, _START, _CROP, _SKIP, _READ, _VERSION, _SIZE = range(11)
_SYSTEM_LIBRARIES = ("libjpeg.so.8", "libjpeg.so.62")

# The size of `jpeg_decompress_struct` in each version of the ABI. libjpeg refuses any pair but its own.
_ABIS = ((62, 632), (80, 656))
# The offsets of that struct's members, in ints. They are the same in both versions.
_WIDTH, _HEIGHT, _COMPONENTS, _OUT_COLOUR_SPACE, _PRECISION, _MAX_H_SAMP_FACTOR = 12, 13, 14, 16, 74, 102
_SOURCE_MANAGER = 5  # The offset of the member `src`, in words. `err` is word 0.
# A decoder's state is one array of words: that struct, a `jpeg_error_mgr`, a `jmp_buf`, and two ints.
_ERROR_EXIT, _EMIT_MESSAGE, _JUMP_BUFFER, _COLUMNS, _STATE_WORDS = 96, 97, 128, 255, 256

READ_AHEAD = 18  # libjpeg buffers 64 bits. A file stores 0xFF in two bytes, and a marker may follow.

_LONGEST_LINE_BYTES = 16 << 16  # 65,535 pixels of at most 10 components.
_FAILED = -1
_WORD, _INT = ir.IntType(64), ir.IntType(32)


@functools.cache
def functions() -> Ints | None:
    """The addresses of libjpeg-turbo 3's functions, then its ABI. Pillow's copy comes before the system's."""
    from PIL import _imaging

    # A symbol that is looked up in Pillow's module is found in the library that the module links to.
    for path in (_imaging.__file__, *_SYSTEM_LIBRARIES):
        with suppress(OSError):
            library = ctypes.CDLL(path)
            if hasattr(library, "jpeg12_crop_scanline") and ctypes.sizeof(ctypes.c_void_p) == 8:  # From 3.0.
                found = [ctypes.cast(library[f"jpeg_{name}"], ctypes.c_void_p).value for name in _FUNCTIONS]
                for abi in _ABIS:
                    if _abi_matches(api := np.array([*found, *abi]), _new_state()[0]):
                        return api
    return None


def _new_state() -> tuple[Any, Any]:
    """A decoder's state, viewed as words and as ints. Making it in a kernel takes a second to compile."""
    state = np.zeros(_STATE_WORDS, np.int64)
    return state, state.view(np.int32)


def locate(files: list[bytes]) -> Ints:
    """The address and length of each file's bytes."""
    starts = np.frombuffer(memoryview((ctypes.c_char_p * len(files))(*files)), np.int64)
    return np.stack([starts, np.array([len(file) for file in files])], axis=1)


def read_headers(api: Ints, files: Ints) -> Ints:
    """The height, width and MCU width of each file whose regions can be decoded, and zeros for the others."""
    _read_headers(api, *_new_state(), files, headers := np.zeros((len(files), 3), np.int64))
    return headers


def decode_regions(
    api: Ints, files: Ints, starts: Ints, sizes: Ints, targets: Ints, mode: str, failed: NDArray[np.bool_]
) -> None:
    """Decode a region of each file that has not yet `failed` to an address. A warning counts as a failure."""
    lines = np.empty(sizes[:, 0].max(), np.int64)
    _decode_regions(api, *_new_state(), lines, files, (starts, sizes, targets), _OUTPUTS[mode], failed)


def bytes_read(file: bytes) -> int | None:
    """How many bytes libjpeg reads to decode every pixel, or 0 if it warns or fails among the pixels.

    The count includes up to `READ_AHEAD` bytes after the pixels. It is None if there is no library, or if
    libjpeg does not take the header for that of an 8-bit image.
    """
    if (api := functions()) is None:
        return None
    line, lines = np.empty(_LONGEST_LINE_BYTES, np.uint8), np.empty(1, np.int64)
    lines[0] = line.ctypes.data
    count: int = _bytes_read(api, *_new_state(), lines, locate([file])[0])
    return None if count == _FAILED else count


def _define(module: Any, name: str, result: Any, arguments: list[Any]) -> tuple[Any, Any]:
    """A private function of this module, and a builder for its body."""
    function = ir.Function(module, ir.FunctionType(result, arguments), module.get_unique_name(name))
    function.linkage = "internal"
    function.attributes.add("noinline")
    return function, ir.IRBuilder(function.append_basic_block())


def _from_libc(module: Any, name: str, result: Any, arguments: list[Any], attribute: str) -> Any:
    function = cgutils.get_or_insert_function(module, ir.FunctionType(result, arguments), name)
    function.attributes.add(attribute)
    return function


def _jump_buffer(builder: Any, decoder: Any) -> Any:
    return builder.inttoptr(builder.add(decoder, _WORD(8 * _JUMP_BUFFER)), cgutils.voidptr_t)


@intrinsic
def _handlers(_: Any) -> Any:
    """The addresses of an `error_exit`, and of an `emit_message` that takes a warning for an error."""
    result = types.UniTuple(types.int64, 2)

    def generate(context: Any, builder: Any, _: Any, __: Any) -> Any:
        module, void = builder.module, ir.VoidType()
        longjmp = _from_libc(module, "_longjmp", void, [cgutils.voidptr_t, _INT], "noreturn")
        error_exit, body = _define(module, "error_exit", void, [_WORD])
        body.call(longjmp, [_jump_buffer(body, error_exit.args[0]), _INT(1)])
        body.unreachable()
        emit_message, body = _define(module, "emit_message", void, [_WORD, _INT])
        decoder, level = emit_message.args
        with body.if_then(body.icmp_signed("<", level, _INT(0))):
            body.call(error_exit, [decoder])
        body.ret_void()
        addresses = [builder.ptrtoint(handler, _WORD) for handler in (error_exit, emit_message)]
        return context.make_tuple(builder, result, addresses)

    return result(), generate


@intrinsic
def _guarded(_: Any, function: Any, decoder: Any, first: Any, second: Any) -> Any:
    """`function(decoder, first, second)` as an unsigned int, or `_FAILED` if a handler jumped out of it.

    `setjmp` gets a frame of its own, so that no variable of a kernel is live across it.
    """

    def generate(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        setjmp = _from_libc(builder.module, "_setjmp", _INT, [cgutils.voidptr_t], "returns_twice")
        guard, body = _define(builder.module, "guard", _WORD, [_WORD] * 4)
        jumped = body.call(setjmp, [_jump_buffer(body, guard.args[1])])
        with body.if_then(body.icmp_signed("!=", jumped, _INT(0))):
            body.ret(_WORD(_FAILED))
        callee = body.inttoptr(guard.args[0], ir.FunctionType(_INT, [_WORD] * 3).as_pointer())
        body.ret(body.zext(body.call(callee, guard.args[1:]), _WORD))
        return builder.call(guard, arguments)

    return types.int64(*[types.int64] * 4), generate


@helper
def _create(api: Any, state: Any) -> bool:
    """Each image gets a new decoder. A used decoder would apply its old tables to a file that has none."""
    decoder = np.int64(state.ctypes.data)
    state[0] = call(api[_STD_ERROR], (decoder + 8 * _ERROR_EXIT,))
    state[_ERROR_EXIT], state[_EMIT_MESSAGE] = _handlers()
    return bool(_guarded(api[_CREATE], decoder, api[_VERSION], api[_SIZE]) != _FAILED)


@helper
def _open(api: Any, state: Any, file: Any) -> bool:
    """Read the header. Call `_close` afterwards, even if this fails."""
    decoder = np.int64(state.ctypes.data)
    return bool(
        _create(api, state)
        and _guarded(api[_SOURCE], decoder, file[0], file[1]) != _FAILED
        and _guarded(api[_HEADER], decoder, 1, 0) == 1
    )


@helper
def _close(api: Any, state: Any) -> None:
    _guarded(api[_DESTROY], np.int64(state.ctypes.data), 0, 0)


@kernel
def _abi_matches(api: Any, state: Any) -> bool:
    created = _create(api, state)
    _close(api, state)
    return bool(created)


@kernel
def _read_headers(api: Any, state: Any, ints: Any, files: Any, headers: Any) -> None:
    for row in range(len(files)):
        if _open(api, state, files[row]) and ints[_PRECISION] == 8 and ints[_COMPONENTS] in (1, 3):
            headers[row, 0], headers[row, 1] = ints[_HEIGHT], ints[_WIDTH]
            headers[row, 2] = 8 * ints[_MAX_H_SAMP_FACTOR]
        _close(api, state)


@kernel
def _bytes_read(api: Any, state: Any, ints: Any, lines: Any, file: Any) -> int:
    decoder, count = np.int64(state.ctypes.data), _FAILED
    if _open(api, state, file) and ints[_PRECISION] == 8:
        last = ints[_HEIGHT] - 1
        good = (
            _guarded(api[_START], decoder, 0, 0) == 1
            and _guarded(api[_SKIP], decoder, last, 0) == last
            and _guarded(api[_READ], decoder, np.int64(lines.ctypes.data), 1) == 1
        )
        unread = pointer(state[_SOURCE_MANAGER], state)[1]  # `bytes_in_buffer`.
        count = file[1] - unread if good else 0
    _close(api, state)
    return count


@kernel
def _decode_regions(
    api: Any, state: Any, ints: Any, lines: Any, files: Any, regions: Any, output: Any, failed: Any
) -> None:
    decoder, (starts, sizes, targets), (colour_space, channels) = np.int64(state.ctypes.data), regions, output
    for row in range(len(files)):
        if failed[row]:
            continue
        top, left, height, width = starts[row, 0], starts[row, 1], sizes[row, 0], sizes[row, 1]
        for line in range(height):
            lines[line] = targets[row] + line * width * channels
        good = _open(api, state, files[row])
        ints[_OUT_COLOUR_SPACE], ints[2 * _COLUMNS], ints[2 * _COLUMNS + 1] = colour_space, left, width
        good = (
            good
            and _guarded(api[_START], decoder, 0, 0) == 1
            and _guarded(api[_CROP], decoder, decoder + 8 * _COLUMNS, decoder + 8 * _COLUMNS + 4) != _FAILED
            and ints[2 * _COLUMNS + 1] == width  # If libjpeg widened the crop, lines would overrun.
            and (top == 0 or _guarded(api[_SKIP], decoder, top, 0) == top)
        )
        done = 0
        while good and done < height:
            count = _guarded(api[_READ], decoder, np.int64(lines.ctypes.data) + 8 * done, height - done)
            good, done = count > 0, done + count
        failed[row] = not good
        _close(api, state)
