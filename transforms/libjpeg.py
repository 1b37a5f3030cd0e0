"""Region decoding with libjpeg-turbo, and its verdict on whether a JPEG is whole.

One call handles many images, so the GIL is seldom needed.

libjpeg reports an error by calling a handler that must not return. Each call into libjpeg is therefore made
under `setjmp`, and the handler calls `longjmp`, as in a C program.
"""

import ctypes
import functools
import importlib.util
import re
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from headrace.formats.columns import Ints
from headrace.formats.errors import FormatError, LibraryError
from headrace.formats.native import call, helper, kernel, pointer

_OUTPUTS = {"RGB": (6, 3), "BGR": (8, 3), "GRAY": (1, 1)}  # libjpeg's colour space, and its channels.

_FUNCTIONS = (
    *("std_error", "CreateDecompress", "destroy_decompress", "mem_src", "read_header", "start_decompress"),
    *("crop_scanline", "skip_scanlines", "read_scanlines", "consume_input", "finish_decompress"),
)
_STD_ERROR, _CREATE, _DESTROY, _SOURCE, _HEADER, _START, _CROP, _SKIP, _READ, _CONSUME, _FINISH = range(11)
_VERSION, _SIZE, _ADOBE_CODE, _EXTRANEOUS_CODE = range(11, 15)
_LINKED_MODULES = ("PIL._imaging", "imagecodecs._jpeg8", "imagecodecs._jpeg")  # imagecodecs renamed its own.

# Each version of the ABI, its size of `jpeg_decompress_struct`, and its codes for JWRN_ADOBE_XFORM and
# JWRN_EXTRANEOUS_DATA. libjpeg refuses any version and size but its own.
_ABIS = ((62, 632, 114, 116), (80, 656, 116, 119))
# The offsets of that struct's members, in ints. They are the same in both versions.
_WIDTH, _HEIGHT, _COMPONENTS, _COLOUR_SPACE, _OUT_COLOUR_SPACE, _BUFFERED_IMAGE = 12, 13, 14, 15, 16, 22
_SCAN_NUMBER, _PRECISION, _MAX_H_SAMP_FACTOR = 43, 74, 102
_SOURCE_MANAGER, _COEF_BITS, _COMP_INFO = 5, 24, 38  # These offsets are in words. `err` is word 0.
_MARKER_READER, _DISCARDED_BYTES = -6, 9  # `marker`, in words from the struct's end, and its member, in ints.
_COMPONENT_WORDS, _QUANT_TABLE = 12, 10  # The size of `jpeg_component_info`, and its member, in words.
# A decoder's state is one array of words: that struct, a `jpeg_error_mgr`, a `jmp_buf`, and our own values.
_ERROR_EXIT, _EMIT_MESSAGE, _FORMAT_MESSAGE, _JUMP_BUFFER, _STATE_WORDS = 96, 97, 99, 128, 256
_API, _FILE, _NO_END_MARKER, _COLUMNS = range(252, 256)
_MESSAGE_CODE = 2 * _ERROR_EXIT + 10  # In ints. The message's parameters follow it.

# The warnings that need not mean damage, as distances from JWRN_EXTRANEOUS_DATA in libjpeg's list.
_EXTRANEOUS_DATA, _JFIF_MAJOR, _JPEG_EOF, _NOT_SEQUENTIAL = 0, 3, 4, 6
_RESTART_LEVEL = 3  # The level of the message that traces a restart marker.
_STRAY_BYTES = 16  # Some encoders leave a few bytes between coded pixels and the next marker.
_START_MARKER, _END_MARKER = 0xD8, 0xD9
_REACHED_END, _SCAN_COMPLETED = 2, 4  # Results of `jpeg_consume_input`.

READ_AHEAD = 18  # libjpeg buffers 64 bits. A file stores 0xFF in two bytes, and a marker may follow.

_LONGEST_LINE_BYTES = 3 << 16
_MESSAGE_BYTES = 200  # JMSG_LENGTH_MAX.
_FAILED, _WHOLE, _SCANS_MISSING, _NOT_STARTED = -1, -2, -3, -4
_WORD, _INT = ir.IntType(64), ir.IntType(32)

# The checksums of files that libjpeg has found whole, in buckets. Later epochs need not read past a region.
# Threads share the table without a lock: a lost entry only means that a file is read to its end again.
_found_whole = np.zeros((1 << 19, 4), np.uint64)


@functools.cache
def functions() -> Ints:
    """The addresses of libjpeg-turbo 3's functions, then its ABI."""
    for module in filter(importlib.util.find_spec, _LINKED_MODULES):
        # A symbol that is looked up in a module is found in the library that the module links to.
        library = ctypes.CDLL(importlib.import_module(module).__file__)
        if hasattr(library, "jpeg12_crop_scanline") and ctypes.sizeof(ctypes.c_void_p) == 8:  # From 3.0.
            found = [ctypes.cast(library[f"jpeg_{name}"], ctypes.c_void_p).value for name in _FUNCTIONS]
            for abi in _ABIS:
                if _abi_matches(api := np.array([*found, *abi]), _new_state()[0]):
                    return api
    raise LibraryError("neither Pillow nor imagecodecs is linked to libjpeg-turbo 3. Install their wheels")


def _new_state() -> tuple[Any, Any]:
    """A decoder's state, viewed as words and as ints. Making it in a kernel takes a second to compile."""
    state = np.zeros(_STATE_WORDS, np.int64)
    return state, state.view(np.int32)


def locate(files: list[bytes]) -> Ints:
    """The address and length of each file's bytes."""
    starts = np.frombuffer(memoryview((ctypes.c_char_p * len(files))(*files)), np.int64)
    return np.stack([starts, np.array([len(file) for file in files])], axis=1)


def read_headers(files: Ints) -> Ints:
    """The height, width and MCU width of each file whose regions can be decoded, and zeros for the others."""
    _read_headers(functions(), *_new_state(), files, headers := np.zeros((len(files), 3), np.int64))
    return headers


def decode_regions(
    files: Ints, starts: Ints, sizes: Ints, targets: Ints, mode: str, failed: NDArray[np.bool_]
) -> None:
    """Decode a region of each file that has not yet `failed` to an address. Only a whole file succeeds."""
    buffers = np.empty(sizes[:, 0].max(), np.int64), np.empty(_LONGEST_LINE_BYTES, np.uint8), _found_whole
    regions = starts, sizes, targets
    _decode_regions(functions(), *_new_state(), buffers, files, regions, _OUTPUTS[mode], failed)


def decode(file: bytes, mode: str) -> NDArray[np.uint8] | None:
    """All the pixels, or None unless the file is whole and its regions can be decoded."""
    files = locate([file])
    sizes = read_headers(files)[:, :2]
    image, failed = np.empty((*sizes[0], _OUTPUTS[mode][1]), np.uint8), sizes[:, 0] == 0
    decode_regions(
        files, np.zeros((1, 2), np.int64), sizes.copy(), np.array([image.ctypes.data]), mode, failed
    )
    return None if failed[0] else image


def unmarked_end(file: bytes) -> int | None:
    """Read every scan of a JPEG of any kind. Give None if the end marker follows the last one.

    If something else follows it, give how many bytes libjpeg had read by then, which includes up to
    `READ_AHEAD` bytes after the pixels. If pixels are missing or corrupt, raise libjpeg's reason.
    """
    state, ints = _new_state()
    result: int = _read_scans(functions(), state, ints, locate([file])[0])
    if result == _WHOLE:
        return None
    if result >= 0:
        return result
    if result == _SCANS_MISSING:  # A shorter scan script gives the same bytes as a cut between two scans.
        raise FormatError(
            "the JPEG lacks some of its scans: it was cut short, or saved without its finer detail. "
            "If it looks right, save it again"
        )
    if (reason := _last_message(state)).startswith("Insufficient memory"):
        raise MemoryError(reason)
    # libjpeg calls a marker unsupported that damage has made, so its wording counts only before the pixels.
    if result == _NOT_STARTED and re.search("implemented|supported (?!marker)", reason):
        raise NotImplementedError(reason)
    raise FormatError(f"the JPEG data is damaged or cut short: {reason}")


def _last_message(state: Any) -> str:
    format_message = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_char_p)(int(state[_FORMAT_MESSAGE]))
    format_message(state.ctypes.data, text := ctypes.create_string_buffer(_MESSAGE_BYTES))
    return text.value.decode()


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


@helper
def _is_inside_another_jpeg(file: Any, at: int) -> bool:
    """If a header is cut and another JPEG follows, libjpeg skips that one's start and decodes its pixels."""
    for index in range(at - 2, 1, -1):
        if file[index] == 0xFF and file[index + 1] == _END_MARKER:  # The end of a thumbnail.
            break
        if file[index] == 0xFF and file[index + 1] == _START_MARKER and file[index + 2] == 0xFF:
            return True
    return False


def _means_damage(decoder: int, level: int) -> bool:
    """Whether the message that libjpeg is emitting says that pixels are missing or corrupt."""
    state, ints = pointer(decoder, np.int64), pointer(decoder, np.int32)
    api = pointer(state[_API], np.int64)
    if level == _RESTART_LEVEL:  # libjpeg would add this interval's stray bytes to those of later ones.
        pointer(state[api[_SIZE] // 8 + _MARKER_READER], np.int32)[_DISCARDED_BYTES] = 0
    if level >= 0 or ints[_MESSAGE_CODE] == api[_ADOBE_CODE]:
        return False
    warning = ints[_MESSAGE_CODE] - api[_EXTRANEOUS_CODE]
    if (
        warning == _JPEG_EOF
    ):  # libjpeg goes on as if the end marker were here, and warns again if it is early.
        state[_NO_END_MARKER] = 1
        return False
    if warning != _EXTRANEOUS_DATA:
        return warning not in (_JFIF_MAJOR, _NOT_SEQUENTIAL)
    count, marker = ints[_MESSAGE_CODE + 1], ints[_MESSAGE_CODE + 2]
    at = pointer(state[_SOURCE_MANAGER], np.int64)[0]  # `next_input_byte`, which is at the marker.
    if state[_NO_END_MARKER]:
        return True
    if ints[_SCAN_NUMBER] == 0:
        return bool(_is_inside_another_jpeg(pointer(state[_FILE], np.uint8), at - state[_FILE]))
    # Corrupt data often makes the decoder finish early, and the rest of the coded pixels is then left over.
    # Zeros are padding. But before the end marker they may fill a cut file, which the caller looks into.
    stray, zeros = pointer(at - count, np.uint8), 0
    while zeros < count and stray[count - 1 - zeros] == 0:
        zeros += 1
    return bool(marker == _END_MARKER if zeros == count else count > _STRAY_BYTES)


@intrinsic
def _handlers(_: Any) -> Any:
    """The addresses of an `error_exit`, and of an `emit_message` that calls it if `_means_damage`."""
    result = types.UniTuple(types.int64, 2)

    def generate(context: Any, builder: Any, _: Any, __: Any) -> Any:
        module, void = builder.module, ir.VoidType()
        longjmp = _from_libc(module, "_longjmp", void, [cgutils.voidptr_t, _INT], "noreturn")
        error_exit, body = _define(module, "error_exit", void, [_WORD])
        body.call(longjmp, [_jump_buffer(body, error_exit.args[0]), _INT(1)])
        body.unreachable()
        emit_message, body = _define(module, "emit_message", void, [_WORD, _INT])
        signature = types.boolean(types.int64, types.int32)
        compiled = context.compile_subroutine(body, _means_damage, signature, caching=False)
        _, is_damage = context.call_internal_no_propagate(body, compiled.fndesc, signature, emit_message.args)
        with body.if_then(is_damage):
            body.call(error_exit, emit_message.args[:1])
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
    state[_API] = api.ctypes.data
    return bool(_guarded(api[_CREATE], decoder, api[_VERSION], api[_SIZE]) != _FAILED)


@helper
def _open(api: Any, state: Any, file: Any) -> bool:
    """Read the header. Call `_close` afterwards, even if this fails."""
    decoder = np.int64(state.ctypes.data)
    state[_FILE], state[_NO_END_MARKER] = file[0], 0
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


@helper
def _has_every_scan(state: Any, ints: Any) -> bool:
    """libjpeg does not warn of a file that ends between two scans."""
    components, whole = pointer(state[_COMP_INFO], state), True
    for index in range(ints[_COMPONENTS]):
        # A component gets its quantization table at its first scan. In a lossless file, none gets one.
        whole &= (components[index * _COMPONENT_WORDS + _QUANT_TABLE] == 0) == (components[_QUANT_TABLE] == 0)
    for index in range(64 * ints[_COMPONENTS] if state[_COEF_BITS] else 0):
        whole &= pointer(state[_COEF_BITS], ints)[index] == 0  # How many low bits are yet to come.
    return whole


@kernel
def _read_scans(api: Any, state: Any, ints: Any, file: Any) -> int:
    decoder, good = np.int64(state.ctypes.data), _open(api, state, file)
    ints[_BUFFERED_IMAGE], ints[_OUT_COLOUR_SPACE] = 1, ints[_COLOUR_SPACE]
    status = _guarded(api[_START], decoder, 0, 0) if good else _FAILED
    result = _NOT_STARTED if status == _FAILED else _FAILED
    while status not in (_FAILED, _REACHED_END):
        status = _guarded(api[_CONSUME], decoder, 0, 0)
        if status == _SCAN_COMPLETED and _has_every_scan(state, ints):
            unread = 0 if state[_NO_END_MARKER] else pointer(state[_SOURCE_MANAGER], state)[1]
            result = file[1] - unread
        elif status == _REACHED_END and result == _FAILED:
            result = _SCANS_MISSING
        elif status == _REACHED_END and not state[_NO_END_MARKER]:
            result = _WHOLE
    _close(api, state)
    return result


@helper
def _checksum(file: Any) -> Any:
    """A nonzero 64-bit sum in the manner of XXH3's inner loop, which the compiler vectorises."""
    words, total, key = pointer(file[0], np.uint64), np.uint64(file[1]), np.uint64(0)
    for index in range(file[1] // 8):
        key += np.uint64(0x9E3779B97F4A7C15)
        keyed = words[index] ^ key
        total += (keyed & np.uint64(0xFFFFFFFF)) * (keyed >> np.uint64(32)) + words[index]
    for index in range(file[1] & ~7, file[1]):
        total = (total ^ np.uint64(pointer(file[0], np.uint8)[index])) * np.uint64(0x9E3779B97F4A7C15)
    return total | np.uint64(not total)


@helper
def _is_whole(api: Any, state: Any, ints: Any, buffers: Any, file: Any, lines_left: int) -> bool:
    """Read on from a region to the end marker. Often libjpeg notices damage only there, far below it."""
    decoder, (lines, spare_line, found_whole) = np.int64(state.ctypes.data), buffers
    checksum = _checksum(file)
    bucket, slot = found_whole[checksum % np.uint64(len(found_whole))], 0
    while slot < len(bucket) - 1 and bucket[slot] != checksum and bucket[slot] != 0:
        slot += 1
    if bucket[slot] == checksum:
        return True
    lines[0] = spare_line.ctypes.data
    # The last line is read, because libjpeg decodes nothing when it is asked to skip to the very end.
    if lines_left and (
        _guarded(api[_SKIP], decoder, lines_left - 1, 0) != lines_left - 1
        or _guarded(api[_READ], decoder, np.int64(lines.ctypes.data), 1) != 1
    ):
        return False
    if (
        not _has_every_scan(state, ints)
        or _guarded(api[_FINISH], decoder, 0, 0) != 1
        or state[_NO_END_MARKER]
    ):
        return False
    bucket[slot] = checksum
    return True


@kernel
def _decode_regions(
    api: Any, state: Any, ints: Any, buffers: Any, files: Any, regions: Any, output: Any, failed: Any
) -> None:
    decoder, (starts, sizes, targets), (colour_space, channels) = np.int64(state.ctypes.data), regions, output
    lines = buffers[0]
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
        failed[row] = not (
            good and _is_whole(api, state, ints, buffers, files[row], ints[_HEIGHT] - top - height)
        )
        _close(api, state)
