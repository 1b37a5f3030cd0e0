"""Bytes that live on the host, on a device or on both, and are copied only when one side is stale."""

import enum
from typing import Any, Literal, cast

import numpy as np
from numpy.typing import NDArray

from headrace import Error
from headrace.memory import devices
from headrace.memory.devices import Device, Event, Streams

Placement = Device | Literal["cpu"] | None
"""A GPU, "cpu" for memory that may never use one, or None if the GPU is chosen when it is first needed."""


class SyncedHead(enum.IntEnum):
    """Where the newest bytes of a `SyncedMemory` are.

    Example:
        >>> from headrace import caffe
        >>> caffe.SyncedMemory(8).head is caffe.SyncedHead.UNINITIALIZED
        True
    """

    UNINITIALIZED = 0
    HEAD_AT_CPU = 1
    HEAD_AT_GPU = 2
    SYNCED = 3


_UNINITIALIZED, _AT_CPU, _AT_GPU, _SYNCED = SyncedHead


def place(device: Any) -> Placement:
    """Open the device that a `device` argument names. One that is already open is returned as it is."""
    if device is None or hasattr(device, "transfer"):
        return cast(Placement, device)
    name = devices.device_name(device)
    if name == "cpu":
        return "cpu"
    return devices.open_device(name, devices.current_index(), f"device={name!r}") or "cpu"


class SyncedMemory:
    """Bytes that are kept on the host and on a GPU, and copied only when the side that is asked for is stale.

    They start as zeros, and each side is allocated when it is first used. The arrays are flat and of uint8.
    Ask for a `mutable_` array again before each write, since that call marks the other side as stale.

    Args:
        nbytes: The size.
        device: What `Pipeline.to_device` takes. The default is the CUDA device that is current when one is
            first needed. Naming a GPU also pins the host side, so that copies can overlap other work.

    Raises:
        ValueError: `nbytes` is not a whole number, 0 or more.

    Example:
        >>> from headrace import caffe
        >>> memory = caffe.SyncedMemory(3)
        >>> memory.mutable_cpu_data()[0] = 7
        >>> memory.cpu_data().tolist(), memory.head.name
        ([7, 0, 0], 'HEAD_AT_CPU')
    """

    _push: Event | None = None  # Marks the end of a copy to the device that may still be running.

    def __init__(self, nbytes: int = 0, *, device: Any = None) -> None:
        if not isinstance(nbytes, int | np.integer) or nbytes < 0:
            raise ValueError(f"nbytes must be a whole number, 0 or more, not {nbytes!r}")
        self._nbytes, self._placement = int(nbytes), place(device)
        self._head = _UNINITIALIZED
        self._host: Any = None
        self._gpu: Any = None
        self._streams: Streams = {}  # The streams that may have work queued on `_gpu`.
        self._adopted: SyncedHead | None = None  # Which side, if any, is an array that the caller gave.
        self._copy_on_write = False

    @property
    def head(self) -> SyncedHead:
        """Where the newest bytes are. After `async_gpu_push`, SYNCED only once the copy has finished."""
        return _AT_CPU if self._push is not None and not self._push.done else self._head

    def size(self) -> int:
        """The number of bytes."""
        return self._nbytes

    def cpu_data(self) -> NDArray[np.uint8]:
        """A read-only array on the host."""
        self._to_cpu()
        view: NDArray[np.uint8] = self._host.view()
        view.flags.writeable = False
        return view

    def gpu_data(self) -> Any:
        """A CuPy array, for reading. CuPy has no read-only arrays, so nothing prevents a write.

        Raises:
            headrace.Error: There is no GPU, or `device` is the CPU.
        """
        device = self._device()
        self._finish_push()
        self._streams.update(device.current_streams())
        if self._head is _UNINITIALIZED:
            self._gpu, self._head = device.zeros(self._nbytes), _AT_GPU
        elif self._head is _AT_CPU:
            self.async_gpu_push()
            self._finish_push()
        return self._gpu.view()

    def mutable_cpu_data(self) -> NDArray[np.uint8]:
        """A writable array on the host. The device side becomes stale."""
        self._to_cpu()
        self._finish_push()
        if self._copy_on_write:
            copy = self._new_host()
            copy[...] = self._host
            self._replace(copy, None, _AT_CPU)
        elif self._adopted is _AT_GPU:
            self._replace(self._host, None, _AT_CPU)
        self._head = _AT_CPU
        view: NDArray[np.uint8] = self._host.view()
        return view

    def mutable_gpu_data(self) -> Any:
        """A CuPy array, for writing. The host side becomes stale."""
        self.gpu_data()
        if self._copy_on_write:
            copy = self._device().zeros(self._nbytes)
            with self._device().selected():
                copy[...] = self._gpu
            self._replace(None, copy, _AT_GPU)
        elif self._adopted is _AT_CPU:
            self._replace(None, self._gpu, _AT_GPU)
        self._head = _AT_GPU
        return self.gpu_data()

    def set_cpu_data(self, data: Any) -> None:
        """Use an array as the host side, with no copy. Arrays that were given out before keep their values.

        Args:
            data: A C-contiguous array or buffer. It is written only through `mutable_cpu_data`, never by a
                copy from the device. If it is read-only, writes go to a copy.

        Raises:
            ValueError: `data` is not a contiguous array on the host, or has another size.
        """
        try:
            array = data if type(data) is np.ndarray else np.asarray(memoryview(data))
        except TypeError:
            raise ValueError(f"set_cpu_data takes an array on the host, not {type(data).__name__}") from None
        self._replace(self._as_bytes(array), None, _AT_CPU)
        self._adopted, self._copy_on_write = _AT_CPU, not array.flags.writeable

    def set_gpu_data(self, data: Any) -> None:
        """Use an array as the device side, as `set_cpu_data` does for the host.

        Args:
            data: A C-contiguous CuPy array.

        Raises:
            ValueError: `data` is not a contiguous array on this memory's device, or has another size.
        """
        index = getattr(getattr(data, "device", None), "id", None)
        device = self._device(index)
        if not device.holds(data):
            raise ValueError(f"set_gpu_data takes a CuPy array, not {type(data).__name__}")
        if index != device.index:
            raise ValueError(f"the array is on cuda:{index}, but this memory is on cuda:{device.index}")
        self._replace(None, self._as_bytes(data), _AT_GPU)
        self._adopted = _AT_GPU
        # If the array is a pipeline's batch, the pipeline must wait for our streams before it reuses it.
        loan = device.loan_of(data)
        self._streams = {} if loan is None else loan.streams
        self._streams.update(device.current_streams())

    def async_gpu_push(self, stream: Any = None) -> None:
        """Start the copy to the device, if that side is stale.

        Any later call that could see or disturb the unfinished copy waits for it.

        Args:
            stream: A CuPy or torch stream. The default is the current one.
        """
        device = self._device()
        if self._head is _AT_CPU:
            if self._gpu is None:
                self._gpu = device.zeros(self._nbytes)
            self._push, self._head = self._transfer(self._host, self._gpu, stream), _SYNCED

    def __repr__(self) -> str:
        return f"<SyncedMemory of {self._nbytes:,} bytes, {self.head.name}>"

    def __del__(self) -> None:
        self._finish_push()  # Otherwise both arrays could be freed while the copy runs.

    def _to_cpu(self) -> None:
        if self._host is None:
            self._host = self._new_host()
        if self._head is _UNINITIALIZED:
            self._head = _AT_CPU
        elif self._head is _AT_GPU:
            self._transfer(self._gpu, self._host, None).synchronize()
            self._head = _SYNCED

    def _new_host(self) -> NDArray[np.uint8]:
        if self._placement is None or isinstance(self._placement, str):
            return np.zeros(self._nbytes, np.uint8)
        host = self._placement.host_buffer(self._nbytes)
        if self._head is _UNINITIALIZED:
            host.fill(0)
        return host

    def _transfer(self, source: Any, target: Any, stream: Any) -> Event:
        device = self._device()
        users = self._streams | device.current_streams()
        return device.transfer(source, target, stream, [device.record(user) for user in users.values()])

    def _finish_push(self) -> None:
        if self._push is not None:
            self._push.synchronize()
            self._push = None

    def _replace(self, host: Any, gpu: Any, head: SyncedHead) -> None:
        self._finish_push()
        self._streams = self._streams if gpu is self._gpu else {}
        self._host, self._gpu, self._head = host, gpu, head
        self._adopted, self._copy_on_write = None, False

    def _as_bytes(self, array: Any) -> Any:
        if array.nbytes != self._nbytes:
            raise ValueError(f"the array has {array.nbytes:,} bytes, but this memory has {self._nbytes:,}")
        if not array.flags.c_contiguous or array.dtype.hasobject:
            raise ValueError(
                "only a C-contiguous array of numbers can be used with no copy: pass array.copy()"
            )
        return array.reshape(-1).view(np.uint8)

    def _device(self, index: int | None = None) -> Device:
        if self._placement is None:
            index = devices.current_index() if index is None else index
            self._placement = devices.open_device("cuda", index, "gpu_data")
        if self._placement is None or isinstance(self._placement, str):
            raise Error("gpu_data needs a GPU, but this memory's device is the CPU. Pass device='cuda'.")
        return self._placement


# Blob and Net use these. They are functions so that SyncedMemory shows only Caffe's own methods.


def gpu_of(memory: SyncedMemory) -> Device | None:
    """The device on which to do arithmetic, or None for the host. As in Caffe, the device wins a tie."""
    return memory._device() if memory._head >= _AT_GPU else None


def try_device(memory: SyncedMemory, device: Device) -> bool:
    """Give `memory` this device if it has none yet, and return whether its device is now this one."""
    memory._placement = memory._placement or device
    return memory._placement != "cpu" and memory._device().index == device.index


def is_adopted(memory: SyncedMemory) -> bool:
    """Whether one side is an array that `set_cpu_data` or `set_gpu_data` was given."""
    return memory._adopted is not None


def copy_on_next_write(memory: SyncedMemory) -> None:
    """Send the next write to a copy, so that arrays adopted or given out so far keep their values."""
    if (head := memory._head) is not _UNINITIALIZED:
        host, gpu = None if head is _AT_GPU else memory._host, None if head is _AT_CPU else memory._gpu
        memory._replace(host, gpu, head)
        memory._copy_on_write = True
