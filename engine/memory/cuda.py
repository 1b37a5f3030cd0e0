"""The `Device` interface for NVIDIA GPUs, on CuPy."""

import ctypes
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import cupy
import numpy as np
from cupy.cuda import driver, runtime
from numpy.typing import NDArray

from headrace.formats.errors import Error
from headrace.memory.devices import Event, Loan, Streams

_PORTABLE = 1  # cudaHostRegisterPortable
_LEGACY_STREAM = 0


class _LentMemory(cupy.cuda.UnownedMemory):  # type: ignore[misc]
    loan: Loan


class ndarray(cupy.ndarray):  # type: ignore[misc]
    """A CuPy array that notes each stream it is exported to, since CuPy has no `record_stream`."""

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        if isinstance(self.data.mem, _LentMemory):
            # In DLPack, -1 asks for no ordering, and 1 and 2 are default streams. Use the legacy stream.
            handle = stream if stream is not None and stream > 2 else _LEGACY_STREAM
            current = cupy.cuda.get_current_stream()
            self.data.mem.loan.streams.setdefault(handle, current if current.ptr == handle else handle)
        return super().__dlpack__(stream=stream, **options)


class Cuda:
    def __init__(self, index: int) -> None:
        count = runtime.getDeviceCount()
        if index >= count:
            raise Error(f"there is no cuda:{index}, since {count} devices are visible")
        self.index = index
        self._pool = cupy.cuda.MemoryPool()
        self._thread = threading.local()
        with self.selected():
            runtime.free(0)  # Creates the context, so that an unusable device fails now.

    def pin(self, address: int, size: int) -> bool:
        try:
            runtime.hostRegister(address, size, _PORTABLE)
        except runtime.CUDARuntimeError:
            return False
        return True

    def unpin(self, address: int) -> None:
        with self.selected():
            runtime.hostUnregister(address)

    @contextmanager
    def own_stream(self) -> Iterator[None]:
        if not hasattr(self._thread, "stream"):
            cupy.cuda.Device(self.index).use()
            _allow_captures()
            # A blocking stream would wait for the null stream, where torch computes.
            self._thread.stream = cupy.cuda.Stream(non_blocking=True)
        with self._thread.stream, cupy.cuda.using_allocator(self._allocate):
            yield

    def _allocate(self, size: int) -> Any:
        try:
            return self._pool.malloc(size)
        except cupy.cuda.memory.OutOfMemoryError:
            raise Error(
                f"cuda:{self.index} has no room for {size:,} more bytes; the pipeline holds "
                f"{self._pool.used_bytes():,}. Use smaller batches, keep fewer, or pass a memory_limit."
            ) from None

    def copy(self, host: NDArray[Any], pinned: bool) -> tuple[Any, object]:
        array = cupy.empty(host.shape, host.dtype.newbyteorder("="))
        if host.size:
            if not pinned:
                memory = cupy.cuda.alloc_pinned_memory(host.nbytes)
                host, unpinned = np.frombuffer(memory, array.dtype, host.size).reshape(host.shape), host
                host[...] = unpinned
            array.data.copy_from_host_async(host.ctypes.data, host.nbytes, self._thread.stream)
        return array, host

    def record(self, stream: Any = None) -> Event:
        with self.selected():
            # Waiting for an event that is not blocking would spin a core.
            event: Any = cupy.cuda.Event(block=True, disable_timing=True)
            # An event on a stream that is being captured could never be waited for.
            handle = _handle(stream)
            runtime.eventRecord(event.ptr, _LEGACY_STREAM if runtime.streamIsCapturing(handle) else handle)
        recorded: Event = event
        return recorded

    def holds(self, value: Any) -> bool:
        return isinstance(value, cupy.ndarray)

    def current_streams(self) -> Streams:
        stream = cupy.cuda.get_current_stream(self.index)
        streams = {stream.ptr: stream}  # Holding the object keeps the stream alive as long as the array.
        torch = sys.modules.get("torch")
        if torch is not None and hasattr(torch, "cuda") and torch.cuda.is_initialized():
            handle = torch.cuda.current_stream(self.index).cuda_stream
            streams.setdefault(handle, handle)
        return streams

    def view(self, array: Any, loan: Loan) -> Any:
        owned = array.data.mem
        memory = _LentMemory(owned.ptr, owned.size, None, self.index)
        memory.loan = loan
        pointer = cupy.cuda.MemoryPointer(memory, array.data.ptr - owned.ptr)
        return ndarray(array.shape, array.dtype, pointer, array.strides)

    def loan_of(self, array: Any) -> Loan | None:
        return getattr(array.data.mem, "loan", None)

    def close(self) -> None:
        with self.selected():
            self._pool.free_all_blocks()
        self._pool = cupy.cuda.MemoryPool()  # A block that is still lent is now freed with its last view.

    @contextmanager
    def selected(self) -> Iterator[None]:
        before = driver.ctxGetCurrent()
        cupy.cuda.Device(self.index).use()
        try:
            yield
        finally:
            # A thread that had no context stays here, since going back to device 0 would make one there.
            if before:
                driver.ctxSetCurrent(before)

    def zeros(self, nbytes: int) -> Any:
        try:
            with self.selected():
                return cupy.zeros(nbytes, np.uint8)
        except cupy.cuda.memory.OutOfMemoryError:
            raise Error(f"cuda:{self.index} has no room for {nbytes:,} more bytes.") from None

    def host_buffer(self, nbytes: int) -> NDArray[np.uint8]:
        with self.selected():
            return np.frombuffer(cupy.cuda.alloc_pinned_memory(max(nbytes, 1)), np.uint8)[:nbytes]

    def transfer(self, source: Any, target: Any, stream: Any, after: Iterable[Any]) -> Event:
        with self.selected():
            handle, size = _handle(stream), source.nbytes
            for event in after:
                runtime.streamWaitEvent(handle, event.ptr)
            # From host memory that is not pinned, the driver stages the copy, and this call may wait for it.
            if size and self.holds(target):
                runtime.memcpyAsync(
                    target.data.ptr, source.ctypes.data, size, runtime.memcpyHostToDevice, handle
                )
            elif size:
                runtime.memcpyAsync(
                    target.ctypes.data, source.data.ptr, size, runtime.memcpyDeviceToHost, handle
                )
            return self.record(handle)


def _allow_captures() -> None:
    """By default, allocating or waiting in this thread would break a graph capture in any other thread."""
    with suppress(OSError):  # CuPy lacks the call, and not every build of CuPy uses this library.
        relaxed = ctypes.c_int(runtime.streamCaptureModeRelaxed)
        ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(relaxed))


def _handle(stream: Any) -> int:
    """The handle of a CuPy or torch stream. None means CuPy's current stream."""
    stream = cupy.cuda.get_current_stream() if stream is None else stream
    return int(getattr(stream, "ptr", getattr(stream, "cuda_stream", stream)))
