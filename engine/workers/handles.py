"""Pickling open handles: files, maps, databases and locks. Each worker opens the same file again."""

import ctypes
import fcntl
import gc
import io
import mmap
import operator
import os
import stat
import sys
import tempfile
import threading
import weakref
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.formats.errors import Error
from headrace.memory.region import Bytes, FileMap, FileMaps, Span, address_of, span_of

Reduced = tuple[Any, ...]

_DELETED = " (deleted)"
_FRESH = {type(make()): make for make in (threading.Lock, threading.RLock, threading.local)}
_COMPRESSED = frozenset({("gzip", "GzipFile"), ("bz2", "BZ2File"), ("lzma", "LZMAFile")})
_lock_files: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class Replaced(Error):
    def __init__(self, path: str) -> None:
        super().__init__(path)

    def __str__(self) -> str:
        return f"{self.args[0]} has been replaced since this program opened it. Open it again"


class _File(NamedTuple):
    path: str
    inode: int | None
    """None for another machine, which checks the file's dates instead."""

    def checked(self) -> str:
        if self.inode not in (None, os.stat(self.path).st_ino):
            raise Replaced(self.path)
        return self.path


class Call(NamedTuple):
    """Pickles as the result of a call."""

    function: Any
    arguments: tuple[Any, ...]

    def __reduce__(self) -> Reduced:
        return self.function, self.arguments


class Handles:
    def __init__(self, *, local: bool) -> None:
        """Only a `local` worker can reach a file that has no name, or share memory."""
        self.paths: set[str] = set()
        """The files that workers will open."""
        self._local, self._maps = local, FileMaps()
        self._mapped: dict[tuple[str, int, str], Call | None] = {}

    def reduce(self, value: Any) -> Reduced | None:
        kind = type(value)
        library, name = str(kind.__module__), kind.__name__
        if kind is np.ndarray or kind is np.memmap:
            return self._array(value)
        if kind in _FRESH:
            return _FRESH[kind], ()
        if kind is threading.Condition or library in ("asyncio.locks", "asyncio.queues"):
            raise TypeError(f"a copy of a {name}, or of a queue or an event, would wait for ever")
        if kind in (io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper):
            return self._stream(value)
        if kind is memoryview:
            return memoryview, (np.asarray(value),)
        if kind is mmap.mmap:
            return self._map(value)
        if kind is getattr(sys.modules.get("numpy.lib.npyio"), "NpzFile", None):
            return kind, (value.zip.fp, True, value.allow_pickle, value.pickle_kwargs)
        if library.startswith("h5py") and name in ("File", "Group", "Dataset"):
            return self._hdf5(value)
        if library.startswith("h5py") and name == "AttributeManager":
            return getattr, (_hdf5_node(value._id), "attrs")
        if (library, name) in _COMPRESSED and not value.closed and value.readable():
            return self._compressed(value)
        if name in ("Environment", "Transaction", "_Database"):
            return self._lmdb(value) if kind is getattr(sys.modules.get("lmdb"), name, None) else None
        return self._shared(value) if self._local else None

    def _file(self, descriptor: int) -> _File:
        link, status = f"/proc/{os.getpid()}/fd/{descriptor}", os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode) and (path := os.readlink(link)) != os.devnull:
            raise TypeError(f"{path} is not a regular file")
        file = self._named(os.readlink(link))
        if file is None and not self._local:
            raise TypeError("an open file has no name")
        return file or _File(link, status.st_ino)

    def _named(self, path: str) -> _File | None:
        """`path` is an open file's name in /proc. Returns None if the file has been deleted."""
        if os.path.exists(path):
            self.paths.add(path)
            return _File(path, os.stat(path).st_ino if self._local else None)
        if os.path.exists(path := path.removesuffix(_DELETED)):
            raise Replaced(path)
        return None

    def _mapped_file(self, mapped: FileMap) -> _File | None:
        if (file := self._named(mapped.path)) or not self._local:
            return file
        for number in map(int, os.listdir("/proc/self/fd")):  # A mapped file is usually still open.
            with suppress(OSError):
                if (os.readlink(f"/proc/self/fd/{number}"), os.fstat(number).st_ino) == (
                    mapped.path,
                    mapped.inode,
                ):
                    return self._file(number)
        return None

    def _in_file(self, data: Bytes) -> tuple[Call, int] | None:
        """If `data` lies in a mapped file: the worker's map of that file, and the offset of `data`."""
        if not len(data) or (mapped := self._maps.behind(data)) is None:
            return None
        if (key := (mapped.path, mapped.inode, mapped.mode)) not in self._mapped:
            file = self._mapped_file(mapped)
            self._mapped[key] = file and Call(_open_map, (file, mapped.mode))
        whole = self._mapped[key]
        return whole and (whole, mapped.offset + address_of(data) - mapped.start)

    def _array(self, array: NDArray[Any]) -> Reduced | None:
        if array.base is None or array.dtype.hasobject or not array.size:
            return None
        data = span_of(array)
        # A copy of overlapping windows would be many times larger than the memory that they view.
        buffer, start = self._in_file(data) or (data if len(data) < array.nbytes else None, 0)
        if buffer is None:
            return None
        start += address_of(array) - address_of(data)
        return _view, (type(array), array.shape, array.dtype, buffer, start, array.strides)

    def _map(self, value: mmap.mmap) -> Reduced:
        if value.closed:
            return _closed, ()
        data = np.frombuffer(value, np.uint8)
        if (found := self._in_file(data)) is None:
            raise TypeError("an mmap has no file that holds its contents")
        return _open_map, (*found[0].arguments, len(data), found[1], value.tell())

    def _stream(self, stream: Any) -> Reduced:
        for name in ("stdout", "stderr"):
            if stream is getattr(sys, name) or stream is getattr(sys, f"__{name}__"):
                return getattr, (sys, name)
        if stream.closed:
            return _closed, ()
        if stream.writable():
            stream.flush()
        if type(stream) is io.FileIO:
            mode = "a" if not stream.readable() else "r+" if stream.writable() else "r"
            return _open_raw, (self._file(stream.fileno()), mode, stream.tell(), stream.name)
        if type(stream) is io.TextIOWrapper:
            return _open_text, (
                stream.buffer,
                stream.encoding,
                stream.errors,
                _newline(stream),
                stream.tell(),
            )
        # Workers are killed without flushing, so their writes must not be buffered.
        return _open_buffered, (stream.raw, None if stream.writable() else type(stream), stream.tell())

    def _compressed(self, stream: Any) -> Reduced:
        """The worker inflates the file again from its start, as a seek would."""
        inner = stream.fileobj if hasattr(stream, "fileobj") else stream._fp
        return _open_compressed, (sys.modules[type(stream).__module__].open, inner, stream.tell())

    def _hdf5(self, node: Any) -> Reduced:
        if not node:
            return _closed, ()
        file = node.file
        if type(node) is not type(file):
            return operator.getitem, (file, node.name)
        if file.driver != "sec2":
            raise TypeError(f"an HDF5 file with the {file.driver} driver cannot be opened again")
        _, slots, size, weight = file.id.get_access_plist().get_cache()
        options = {"rdcc_nslots": slots, "rdcc_nbytes": size, "rdcc_w0": weight, "swmr": file.swmr_mode}
        if file.mode != "r":
            file.flush()
            options["locking"] = False
        return _open_hdf5, (self._file(file.id.get_vfd_handle()), options)

    def _lmdb(self, handle: Any) -> Reduced:
        lmdb = sys.modules["lmdb"]
        if type(handle) is lmdb.Environment:
            flags, path = handle.flags(), os.path.realpath(handle.path())
            data = os.path.join(path, "data.mdb") if flags["subdir"] else path
            if data not in {each.path for each in self._maps.all} or not (file := self._named(data)):
                raise Replaced(data)
            options = {name: flags[name] for name in ("subdir", "lock", "readahead")}
            return _open_lmdb, (file, path, options | {"max_readers": handle.max_readers()})
        environment = _pointed_to(handle, lmdb.Environment)
        with environment.begin() as now:
            if type(handle) is not lmdb.Transaction:
                return operator.methodcaller("open_db", _database_name(environment, now, now, handle)), (
                    environment,
                )
            if handle.id() != now.id():
                raise TypeError("an LMDB transaction writes, or its database has changed since it began")
            name = _database_name(environment, now, handle, None)
            return _begin, (environment, name, type(handle.cursor().key()) is memoryview)

    def _shared(self, value: Any) -> Reduced | None:
        """Shared values, locks and tensors, which `multiprocessing` gives only to its own children."""
        library, name = type(value).__module__, type(value).__name__
        if library == "multiprocessing.sharedctypes" and name.startswith("Synchronized"):
            return sys.modules[library].synchronized, (value.get_obj(), value.get_lock())
        if library == "multiprocessing.synchronize" and name in ("Lock", "RLock"):
            if value not in _lock_files:
                _lock_files[value] = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                weakref.finalize(value, _lock_files[value].close)
            return _FileLock, (_lock_files[value],)
        if (library, name) == ("torch", "Tensor") and not vars(value):
            return self._shared_tensor(value)
        if isinstance(value, ctypes.Array | ctypes.Structure | ctypes._SimpleCData):
            kind, count = (
                (value._type_, len(value)) if isinstance(value, ctypes.Array) else (type(value), None)
            )
            return _ctypes_object, (kind, count, np.frombuffer(memoryview(value), np.uint8))
        return None

    def _shared_tensor(self, tensor: Any) -> Reduced | None:
        """torch must know that the tensor is shared, or `share_memory_` in a worker would copy it."""
        dense = tensor.is_cpu and str(tensor.layout) == "torch.strided" and not tensor.is_nested
        if not dense or tensor.requires_grad or not tensor.numel() or not tensor.is_shared():
            return None
        found = self._in_file(np.asarray(Span(tensor, tensor.data_ptr(), tensor.element_size())))
        if found is None or found[0].arguments[1] != "r+":
            return None
        layout = found[1] // tensor.element_size(), tuple(tensor.shape), tensor.stride()
        return _open_tensor, (found[0].arguments[0], tensor.dtype, *layout)


def _open_tensor(file: _File, dtype: Any, *layout: Any) -> Any:
    import torch

    storage = torch.UntypedStorage.from_file(file.checked(), True, os.path.getsize(file.path))
    return torch.empty(0, dtype=dtype).set_(storage, *layout)


def _view(kind: Any, *layout: Any) -> Any:
    return np.ndarray(*layout).view(kind)


def _closed() -> io.BytesIO:
    with io.BytesIO() as file:
        return file


def _open_map(file: _File, mode: str, size: int = 0, offset: int = 0, position: int = 0) -> mmap.mmap:
    access = {"r": mmap.ACCESS_READ, "r+": mmap.ACCESS_WRITE, "c": mmap.ACCESS_COPY}[mode]
    with open(file.checked(), "r+b" if mode == "r+" else "rb") as opened:
        mapped = mmap.mmap(opened.fileno(), size, access=access, offset=offset)
    mapped.seek(position)
    return mapped


def _open_raw(file: _File, mode: str, position: int, name: Any) -> io.FileIO:
    raw = io.FileIO(file.checked(), mode)
    raw.name = name
    raw.seek(position)
    return raw


def _open_buffered(raw: Any, kind: Any, position: int) -> Any:
    stream = raw if kind is None else kind(raw)
    stream.seek(position)
    return stream


def _open_compressed(opener: Any, inner: Any, position: int) -> Any:
    inner.seek(0)
    stream = opener(inner)
    stream.seek(position)
    return stream


def _open_text(buffer: Any, encoding: str, errors: str, newline: str | None, position: int) -> Any:
    text = io.TextIOWrapper(buffer, encoding, errors, newline, write_through=True)
    text.seek(position)
    return text


def _newline(text: io.TextIOWrapper) -> str | None:
    """The `newline` that `open` was given. It has no attribute, but follows the codecs in the referents."""
    parts = gc.get_referents(text)
    codecs = [at for at, part in enumerate(parts) if hasattr(part, "setstate")]
    decoder, following = parts[codecs[-1]], parts[codecs[-1] + 1]
    if type(decoder) is not io.IncrementalNewlineDecoder:
        return following if following in ("", "\n", "\r", "\r\n") else None
    state = decoder.getstate()
    decoder.reset()
    translates = "\r" not in decoder.decode("\r\n".encode(text.encoding), True)
    decoder.setstate(state)
    return None if translates else ""


def _hdf5_node(identifier: Any) -> Any:
    h5py = sys.modules["h5py"]
    return h5py.File(h5py.h5i.get_file_id(identifier))[h5py.h5i.get_name(identifier)]


def _open_hdf5(file: _File, options: dict[str, Any]) -> Any:
    import h5py

    try:
        return h5py.File(file.checked(), "r", **options)
    except OSError:  # The import of the user's module may have opened the file with other options.
        return h5py.File(file.checked(), "r", **options | {"locking": "locking" in options})


def _open_lmdb(file: _File, path: str, options: dict[str, Any]) -> Any:
    import lmdb

    file.checked()
    try:
        return lmdb.open(path, readonly=True, max_dbs=128, **options)
    except lmdb.Error:  # A process can open a database only once, and the user's module may have.
        holders = gc.get_referents(*gc.get_objects())
        for each in (*holders, *gc.get_referents(*(holder for holder in holders if type(holder) is dict))):
            with suppress(lmdb.Error, TypeError):
                opened = _pointed_to(each, lmdb.Environment) if type(each) is lmdb.Transaction else each
                if type(opened) is lmdb.Environment and os.path.realpath(opened.path()) == path:
                    return opened
        raise


def _pointed_to(handle: Any, kind: type) -> Any:
    """py-lmdb hides a handle's environment, so follow its pointers. Reading /proc/self/mem cannot crash."""
    words = (ctypes.c_size_t * (type(handle).__basicsize__ // 8)).from_address(id(handle))
    with open("/proc/self/mem", "rb", buffering=0) as memory:
        for address in words:
            with suppress(OSError, OverflowError):
                if int.from_bytes(os.pread(memory.fileno(), 8, address + 8), sys.byteorder) == id(kind):
                    return ctypes.cast(address, ctypes.py_object).value
    raise TypeError("an LMDB handle is closed")


def _database_name(environment: Any, now: Any, transaction: Any, database: Any) -> bytes | None:
    """py-lmdb hides a database's name, so find the only one with the same size, first and last records."""

    def marks(reader: Any, each: Any) -> Any:
        cursor = reader.cursor(each) if each is not None else reader.cursor()
        ends = [move() and [*map(bytes, cursor.item())] for move in (cursor.first, cursor.last)]
        return reader.stat(each) if each is not None else reader.stat(), ends

    if (wanted := marks(transaction, database)) == marks(now, None):
        return None
    names = [name for name in environment.dbs() if marks(now, environment.open_db(name, now)) == wanted]
    if len(names) != 1:
        raise TypeError("an LMDB database cannot be told from another in its file")
    return bytes(names[0])


def _begin(environment: Any, name: bytes | None, buffers: bool) -> Any:
    return environment.begin(environment.open_db(name), buffers=buffers)


def _ctypes_object(kind: Any, count: int | None, data: Bytes) -> Any:
    return (kind if count is None else kind * count).from_buffer(data)


class _FileLock:
    """Replaces a `multiprocessing` lock among the workers. The lock is released if its holder dies."""

    def __init__(self, file: io.FileIO) -> None:
        self._file, self._threads, self._depth = file, threading.RLock(), 0

    def acquire(self, block: bool = True, timeout: float | None = None) -> bool:
        self._threads.acquire()
        fcntl.flock(self._file, fcntl.LOCK_EX)
        self._depth += 1
        return True

    def release(self) -> None:
        self._depth -= 1
        if not self._depth:
            fcntl.flock(self._file, fcntl.LOCK_UN)
        self._threads.release()

    __enter__ = acquire

    def __exit__(self, *_: object) -> None:
        self.release()
