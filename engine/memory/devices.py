"""Devices: their interface, finding one by name, and copying batches to one safely."""

import functools
import logging
import os
import re
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from headrace.formats.columns import like
from headrace.formats.errors import Error
from headrace.memory.arena import Arena

Streams = dict[int, Any]
"""Streams by their handles."""

_log = logging.getLogger("headrace")

_DEVICE_FILES = Path("/dev")
_SLOTS = 4  # New copies wait once this many dropped items are still in use on the device.


class Event(Protocol):
    @property
    def done(self) -> bool: ...

    def synchronize(self) -> None: ...


class Device(Protocol):
    """What the engine needs of a GPU. `cuda.py` implements it."""

    index: int

    def pin(self, address: int, size: int) -> bool:
        """Lock host memory so that it can be copied directly. False if the device refuses."""

    def unpin(self, address: int) -> None: ...

    def own_stream(self) -> AbstractContextManager[object]:
        """Within this context, use the calling thread's own stream and this run's memory pool."""

    def copy(self, host: NDArray[Any], pinned: bool) -> tuple[Any, object]:
        """Queue a copy on the current stream. Returns the new array, and the host memory that it reads."""

    def record(self, stream: Any = None) -> Event:
        """An event that completes after the work now queued on a stream, by default the current one."""

    def holds(self, value: Any) -> bool: ...

    def current_streams(self) -> Streams:
        """The streams that the calling thread's work would go to."""

    def view(self, array: Any, loan: "Loan") -> Any:
        """A view that keeps `loan` alive, and adds to it each stream that the view is exported to."""

    def loan_of(self, array: Any) -> "Loan | None": ...

    def close(self) -> None: ...

    def selected(self) -> AbstractContextManager[object]:
        """Within this context, this is the current device."""

    # Caffe's blobs use the methods below, on the caller's own streams and outside any run.

    def zeros(self, nbytes: int) -> Any:
        """A uint8 array on the device, cleared on the current stream."""

    def host_buffer(self, nbytes: int) -> NDArray[np.uint8]:
        """Pinned host memory, not cleared."""

    def transfer(self, source: Any, target: Any, stream: Any, after: Iterable[Event]) -> Event:
        """Queue a copy to or from the host, to start after some events, and return the copy's own event.

        The arrays must be contiguous, of one size, and kept until the copy is done. With `stream` None,
        the current stream is used.
        """


class Loan:
    """A device array that the consumer holds. When its last view is dropped, `give_back` is called."""

    def __init__(self, array: Any, give_back: Callable[[Any, Streams], None]) -> None:
        self._array, self._give_back = array, give_back
        self.streams: Streams = {}

    def __del__(self) -> None:
        self._give_back(self._array, self.streams)


class Transfers:
    """Copies items to a device, on threads that have their own streams and do all the waiting.

    An item is passed on only when its stream has finished, so the item is ready on every stream and its host
    buffer is free. A device buffer that the consumer drops is reused only after the work that was queued on
    the consumer's streams is done.
    """

    def __init__(self, device: Device, arena: Arena) -> None:
        self._device, self._arena = device, arena
        self._returned: deque[tuple[Any, list[Event]]] = deque()
        self._arrays_per_item = 1
        self._thread = threading.local()
        self._pinning, self._reclaiming = threading.Lock(), threading.Lock()
        self._can_pin = True
        self._closed = False

    @contextmanager
    def working(self) -> Iterator[None]:
        """The context for one chunk's steps: this thread's stream, which is waited for at the end."""
        with self._device.own_stream():
            self._thread.sources = []
            try:
                yield
            finally:
                self.wait()

    def wait(self) -> None:
        self._device.record().synchronize()
        self._thread.sources.clear()

    def upload(self, items: list[Any]) -> list[Any]:
        self._reclaim()
        return [_map_arrays(self._upload, item) for item in items]

    def _upload(self, value: Any) -> Any:
        if hasattr(value, "numpy") and hasattr(value, "__dlpack__") and str(value.device) == "cpu":
            try:
                value = value.numpy()
            except TypeError as error:
                raise Error(
                    f"a {value.dtype} tensor cannot go through to_device. Convert it after"
                ) from error
        if not isinstance(value, np.ndarray) or value.dtype.kind not in "buifc":
            return value
        array, source = self._device.copy(value, pinned=self._pin(value))
        # The copy is only queued. Free its source now, and a worker overwrites what is yet to be read.
        self._thread.sources.append(source)
        return array

    def _pin(self, array: NDArray[Any]) -> bool:
        """Pin the arena's block that holds `array`, if possible. A reused block is pinned only once."""
        block = self._arena.block_of(array)
        if block is None or not array.flags.c_contiguous or not array.dtype.isnative:
            return False
        with self._pinning:
            if block.unpin is None and self._can_pin:
                address = block.address
                self._can_pin = self._device.pin(address, block.size)
                block.unpin = functools.partial(self._device.unpin, address) if self._can_pin else None
        return block.unpin is not None

    def lend(self, item: Any) -> Any:
        """Replace each device array with a view that reports when the consumer has dropped it."""
        count = 0

        def lend_array(value: Any) -> Any:
            nonlocal count
            if not self._device.holds(value) or not value.size:
                return value
            count += 1
            return (
                value
                if self._device.loan_of(value)
                else self._device.view(value, Loan(value, self._take_back))
            )

        item = _map_arrays(lend_array, item)
        self._arrays_per_item = max(self._arrays_per_item, count)
        return item

    def deliver(self, item: Any) -> None:
        """Note the streams on which `item` may be used. Call it in the consumer's thread."""
        streams = self._device.current_streams()

        def note(value: Any) -> None:
            if self._device.holds(value) and (loan := self._device.loan_of(value)):
                loan.streams.update(streams)

        _map_arrays(note, item)

    def _take_back(self, array: Any, streams: Streams) -> None:
        # The last view is gone, but kernels that read it may still be queued.
        if not self._closed:
            streams = streams | self._device.current_streams()
            self._returned.append((array, [self._device.record(stream) for stream in streams.values()]))

    def _reclaim(self) -> None:
        with self._reclaiming:
            while self._returned and not self._closed:
                events = self._returned[0][1]
                if len(self._returned) < _SLOTS * self._arrays_per_item and not all(e.done for e in events):
                    return
                for event in events:
                    event.synchronize()
                self._returned.popleft()  # This frees the array's memory for the next copy.

    def close(self) -> None:
        """Free the device's memory. Nothing is allocated afterwards, so lent arrays stay valid."""
        self._closed = True
        with self._device.selected():  # Destroying an event makes a context on the current device.
            self._returned = deque()
        self._device.close()


def _map_arrays(fn: Callable[[Any], Any], item: Any) -> Any:
    if isinstance(item, dict):
        return {name: _map_arrays(fn, value) for name, value in item.items()}
    if isinstance(item, tuple):
        return like(item, [_map_arrays(fn, value) for value in item])
    return [_map_arrays(fn, value) for value in item] if isinstance(item, list) else fn(item)


def device_name(device: Any) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name := str(device)):
        raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or such as 'cuda:1', not {device!r}")
    return name


def current_index() -> int:
    """The calling thread's CUDA device. It is 0 unless torch or CuPy is loaded and has chosen another."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch is not None and torch.cuda.is_initialized():
        return int(torch.cuda.current_device())
    try:
        return 0 if cupy is None else int(cupy.cuda.runtime.getDevice())
    except RuntimeError:
        return 0  # `open_device` says what is wrong.


def open_device(name: str, current: int, asker: str | None = None) -> Device | None:
    """The device with this name, or None for the CPU. `asker` names the caller in messages."""
    asker = asker or f"to_device({name!r})"
    if name == "cpu":
        return None
    try:
        from headrace.memory.cuda import Cuda

        return Cuda(int(name.partition(":")[2] or current))
    except (ImportError, RuntimeError) as error:
        if isinstance(error, ImportError):
            reason = (
                f"CuPy cannot be imported ({error}): pip install 'headrace[cuda12]', or 'headrace[cuda13]'"
            )
        else:
            reason = f"CUDA has no working GPU or driver here ({error})"
        if name != "auto":
            raise Error(f"{asker} needs a GPU, but {reason}.") from error
    _log.log(logging.WARNING if _has_gpu() else logging.INFO, "%s stays on the CPU: %s.", asker, reason)
    return None


def _has_gpu() -> bool:
    """Whether a GPU is there for this process, whether or not it works."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any(_DEVICE_FILES.glob("nvidia[0-9]*"))
