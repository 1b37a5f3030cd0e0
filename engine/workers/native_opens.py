"""A log of the files that native libraries open, as `cv2.imread` does, which raises no audit event.

A shared library calls libc through its global offset table. `patch_libraries` points the entries for `open`,
`fopen` and `opendir` at stubs, which append the path to the log and then call libc. The stubs are machine
code, because a library's thread could deadlock if it had to wait for the GIL.
"""

import ctypes
import fcntl
import mmap
import os
import platform
import re
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from itertools import count, takewhile
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.memory.region import anonymous_file

SUPPORTED = sys.platform == "linux" and platform.machine() in ("x86_64", "aarch64") and sys.maxsize > 2**32

# For each function: its argument that is the path, and how to print the next one, which is flags or a mode.
_FUNCTIONS = {
    **dict.fromkeys(("open", "open64", "__open_2", "__open64_2"), (0, "%d")),
    **dict.fromkeys(("openat", "openat64", "__openat_2", "__openat64_2"), (1, "%d")),
    **dict.fromkeys(("fopen", "fopen64"), (0, "%.1s")),
    "opendir": (0, "l%.0s"),
}
_MODES = {b"r": os.O_RDONLY, b"l": os.O_DIRECTORY}  # Any other mode writes.

# An entry is "thread flags path" and a zero byte. One `write` appends it whole, whatever other threads do.
_STUB = """
define i64 @stub_{name}(i64 %a0, i64 %a1, i64 %a2, i64 %a3) {{
    %buffer = alloca [4160 x i8]
    %log = load volatile i32, i32* inttoptr (i64 {log} to i32*)
    %copy = load volatile i32, i32* inttoptr (i64 {copy} to i32*)
    %signs = and i32 %log, %copy
    %is_on = icmp sge i32 %signs, 0
    br i1 %is_on, label %print, label %call
print:
    %entry = ptrtoint [4160 x i8]* %buffer to i64
    %thread = call i64 @pthread_self()
    %length = call i32 (i64, i64, i64, ...) @snprintf(
        i64 %entry, i64 4160, i64 {template}, i64 %thread, i64 {how}, i64 %a{path})
    %wide = sext i32 %length to i64
    %size = add i64 %wide, 1
    call i64 @write(i32 %log, i64 %entry, i64 %size)
    call i64 @write(i32 %copy, i64 %entry, i64 %size)
    br label %call
call:
    %result = call i64 (i64, i64, ...) inttoptr (i64 {original} to i64 (i64, i64, ...)*)(
        i64 %a0, i64 %a1, i64 %a2, i64 %a3)
    ret i64 %result
}}
"""
_DECLARATIONS = """
declare i64 @pthread_self()
declare i32 @snprintf(i64, i64, i64, ...)
declare i64 @write(i32, i64, i64)
"""

# From <elf.h>, <dlfcn.h> and <fcntl.h>.
_DT_PLTRELSZ, _DT_STRTAB, _DT_SYMTAB, _DT_RELA, _DT_RELASZ, _DT_JMPREL = 2, 5, 6, 7, 8, 23
_GOT_RELOCATIONS = 6, 7, 1025, 1026  # GLOB_DAT and JUMP_SLOT, for x86-64 and for AArch64.
_RELOCATION = np.dtype([("offset", "u8"), ("type", "u4"), ("symbol", "u4"), ("addend", "i8")])
_SYMBOL = np.dtype([("name", "u4"), ("info", "u2"), ("section", "u2"), ("value", "u8"), ("size", "u8")])
_RTLD_DI_LINKMAP = 2
_PUNCH_HOLE = 3

_PYTHONS_OWN = re.compile(rf"/libpython\d|^{re.escape(sysconfig.get_path('stdlib'))}/lib-dynload/")

_libc = ctypes.PyDLL(None)  # Its calls are short, and keep the GIL.
_libc.lseek.restype = ctypes.c_long


class NativeOpen(NamedTuple):
    thread: int
    """As `threading.get_ident` gives it."""
    flags: int
    path: str


def parse(entry: bytes) -> NativeOpen:
    thread, how, path = entry.split(b" ", 2)
    flags = int(how) if how.isdigit() else _MODES.get(how, os.O_WRONLY)
    return NativeOpen(int(thread), flags, os.fsdecode(path))


class NativeOpens:
    """Make only one, and never free it, since the libraries go on calling its stubs."""

    def __init__(self) -> None:
        self._file = anonymous_file("native-opens")
        fcntl.fcntl(self._file, fcntl.F_SETFL, os.O_APPEND)
        self._taken = 0
        self._log = ctypes.c_int(-1)  # The stubs write to this descriptor, unless it is negative.
        self._copy = ctypes.c_int(-1)  # And to this one, which another process reads.
        self._patched: set[str] = set()
        self._compile()
        # A library may open a file after Python has ended.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def _compile(self) -> None:
        from llvmlite import binding as llvm

        functions = {name: how for name, how in _FUNCTIONS.items() if hasattr(_libc, name)}
        self._templates = {
            name: ctypes.create_string_buffer(f"%lu {how} %.4096s".encode())
            for name, (_, how) in functions.items()
        }
        stubs = (
            _STUB.format(
                name=name,
                log=ctypes.addressof(self._log),
                copy=ctypes.addressof(self._copy),
                template=ctypes.addressof(self._templates[name]),
                how=ctypes.addressof(self._templates[name]) if name == "opendir" else f"%a{path + 1}",
                path=path,
                original=ctypes.cast(_libc[name], ctypes.c_void_p).value,
            )
            for name, (path, _) in functions.items()
        )
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        self._context = llvm.create_context()  # Numba may be compiling in the global one.
        module = llvm.parse_assembly(_DECLARATIONS + "".join(stubs), self._context)
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(opt=0, jit=True)
        self._engine = llvm.create_mcjit_compiler(module, machine)
        self._engine.finalize_object()
        self._stubs = {name.encode(): self._engine.get_function_address(f"stub_{name}") for name in functions}

    def switch(self, *, on: bool) -> None:
        self._log.value = self._file if on else -1

    def copy_to(self, descriptor: int | None) -> None:
        self._copy.value = -1 if descriptor is None else descriptor

    def take(self) -> list[NativeOpen]:
        """The entries that are new since the last call."""
        if (size := _libc.lseek(self._file, ctypes.c_long(0), os.SEEK_END) - self._taken) == 0:
            return []
        *entries, unfinished = os.pread(self._file, size, self._taken).split(b"\0")
        self._taken += size - len(unfinished)
        _libc.fallocate(self._file, _PUNCH_HOLE, ctypes.c_long(0), ctypes.c_long(self._taken))
        return list(map(parse, entries))

    def patch_libraries(self) -> None:
        """Make the libraries that were loaded since the last call use the stubs."""
        paths = {path for _, _, rights, path in _mappings() if "x" in rights and ".so" in path}
        slots: list[tuple[int, int]] = []
        for path in paths - self._patched:
            with suppress(OSError):  # The file is mapped, but is no loaded library.
                if not _PYTHONS_OWN.search(path):  # The audit hook sees what Python opens.
                    slots += [(at, self._stubs[name]) for name, at in _imports(path) if name in self._stubs]
                self._patched.add(path)
        for start, end, rights, _ in _mappings() if slots else ():
            for address, stub in (slot for slot in slots if start <= slot[0] < end):
                _store(address, stub, rights)


def _mappings() -> list[tuple[int, int, str, str]]:
    """The start, end, rights and path of each part of a file that this process has mapped."""
    with open("/proc/self/maps", errors="surrogateescape") as file:
        found = re.findall(r"^(\w+)-(\w+) (\S+) \S+ \S+ \S+ *(/.*)", file.read(), re.M)
    return [
        (int(start, 16), int(end, 16), rights, path.removesuffix(" (deleted)"))
        for start, end, rights, path in found
    ]


def _imports(path: str) -> Iterator[tuple[bytes, int]]:
    """Each name that a loaded library takes from others, and the address of its entry in the offset table."""
    # This waits until the library is wholly loaded, and keeps the library from being unloaded.
    library, link_map = ctypes.CDLL(path, os.RTLD_NOLOAD), ctypes.c_void_p()
    _libc.dlinfo(ctypes.c_void_p(library._handle), _RTLD_DI_LINKMAP, ctypes.byref(link_map))
    base, _, dynamic = _array(link_map.value or 0, np.uint64, 3).tolist()
    entries = (_array(dynamic + 16 * at, np.uint64, 2).tolist() for at in count())
    tags = dict(takewhile(lambda entry: entry[0], entries))

    def address(tag: int) -> int:
        return int(tags[tag] + base * (tags[tag] < base))  # Only some loaders add the base themselves.

    for table, size in (_DT_JMPREL, _DT_PLTRELSZ), (_DT_RELA, _DT_RELASZ):
        if tags.get(size):
            relocations = _array(address(table), _RELOCATION, tags[size] // _RELOCATION.itemsize)
            relocations = relocations[np.isin(relocations["type"], _GOT_RELOCATIONS)]
            numbers, names = relocations["symbol"], address(_DT_STRTAB)
            symbols = _array(address(_DT_SYMTAB), _SYMBOL, int(numbers.max(initial=0)) + 1)[numbers]
            undefined = symbols["section"] == 0
            offsets = relocations["offset"][undefined].tolist()
            for name, offset in zip(symbols["name"][undefined].tolist(), offsets, strict=True):
                yield ctypes.string_at(names + name), base + offset


def _array(address: int, dtype: Any, length: int) -> NDArray[Any]:
    return np.frombuffer((ctypes.c_char * (length * np.dtype(dtype).itemsize)).from_address(address), dtype)


def _store(address: int, value: int, rights: str) -> None:
    """The loader makes most offset tables read-only, and this leaves them so."""
    page = ctypes.c_void_p(address - address % mmap.PAGESIZE), ctypes.c_size_t(mmap.PAGESIZE)
    protection = mmap.PROT_READ | mmap.PROT_WRITE * ("w" in rights) | mmap.PROT_EXEC * ("x" in rights)
    if _libc.mprotect(*page, protection | mmap.PROT_WRITE):
        raise OSError("cannot watch which files native libraries open. Name a disk cache with key=.")
    _array(address, np.uint64, 1)[0] = value
    _libc.mprotect(*page, protection)
