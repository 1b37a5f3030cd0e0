"""The device interface, and the two waits that make a transfer safe on any device."""

import functools
import logging
import re
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from headrace.formats.columns import like
from headrace.formats.errors import Error
from headrace.memory.arena import Arena

Streams = dict[int, Any]
"""Streams by their handles."""

_log = logging.getLogger("headrace")

_SLOTS = 4  # Items that may be back but still busy, before the copies wait for one.


class Event(Protocol):
    @property
    def done(self) -> bool: ...

    def synchronize(self) -> None: ...


class Device(Protocol):
    index: int

    def pin(self, address: int, size: int) -> bool:
        """Lock host memory so that it can be copied directly. False if the device refuses."""

    def unpin(self, address: int) -> None: ...

    def own_stream(self) -> AbstractContextManager[object]:
        """Makes current a stream that belongs to the calling thread, and memory that belongs to this run."""

    def copy(self, host: NDArray[Any], pinned: bool) -> tuple[Any, object]:
        """Queue a copy on the current stream. Returns the new array, and the host memory that it reads."""

    def record(self, stream: Any = None) -> Event:
        """An event behind the work now queued on a stream; by default, the current one."""

    def holds(self, value: Any) -> bool: ...

    def current_streams(self) -> Streams:
        """The streams that the calling thread's work would go to."""

    def view(self, array: Any, loan: "Loan") -> Any:
        """A view that keeps `loan` alive, as its own views do, and tells it each stream it is sent to."""

    def loan_of(self, array: Any) -> "Loan | None": ...

    def close(self) -> None: ...

    # The rest serves memory that belongs to no run, on the caller's own streams.

    def selected(self) -> AbstractContextManager[object]:
        """Makes this the device that computes."""

    def zeros(self, nbytes: int) -> Any:
        """A uint8 array on the device, cleared on the current stream."""

    def host_buffer(self, nbytes: int) -> NDArray[np.uint8]:
        """Pinned host memory, not cleared."""

    def transfer(self, source: Any, target: Any, stream: Any, after: Iterable[Event]) -> Event:
        """Queue a copy to or from the host, behind these events. Keep both arrays until its event is done.

        They are contiguous and of one size. A `stream` of None is the current one.
        """


class Loan:
    """A device array that is out of our hands."""

    def __init__(self, array: Any, give_back: Callable[[Any, Streams], None]) -> None:
        self._array, self._give_back = array, give_back
        self.streams: Streams = {}

    def __del__(self) -> None:
        self._give_back(self._array, self.streams)


class Transfers:
    """Copies run ahead on threads and streams of their own, and those threads do all the waiting.

    An item is handed on only once its stream has finished. So it is ready on every stream, and its host
    buffer is free. A device buffer that comes back is held until the work on its borrowers' streams is done.
    """

    def __init__(
        self,
        device: Device,
        arena: Arena,
    ) -> None:
        self._device, self._arena = device, arena
        self._returned: deque[tuple[Any, list[Event]]] = deque()
        self._arrays_per_item = 1
        self._thread = threading.local()
        self._pinning, self._reclaiming = threading.Lock(), threading.Lock()
        self._can_pin = True
        self._closed = False

    @contextmanager
    def working(self) -> Iterator[None]:
        """The setting for one chunk's steps."""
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
        """Blocks are recycled, so each is pinned once and then serves batch after batch."""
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
        """Call this in the consumer's thread, where its streams are current."""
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
                self._returned.popleft()  # Dropped, its memory is free for the next copy.

    def close(self) -> None:
        """Nothing is allocated after this, so what is still lent can never be overwritten."""
        self._closed = True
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
    """The calling thread's CUDA device. Only a library that is already loaded can have chosen one."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch is not None and torch.cuda.is_initialized():
        return int(torch.cuda.current_device())
    try:
        return 0 if cupy is None else int(cupy.cuda.runtime.getDevice())
    except RuntimeError:
        return 0  # `open_device` says what is wrong.


def open_device(name: str, current: int, asker: str | None = None) -> Device | None:
    """None is the CPU. `asker` is what wants the device, for messages."""
    asker = asker or f"to_device({name!r})"
    if name == "cpu":
        return None
    try:
        from headrace.memory.cuda import Cuda

        return Cuda(int(name.partition(":")[2] or current))
    except ImportError as error:
        cause, reason = (
            error,
            f"CuPy cannot be imported ({error}). Install headrace[cuda12] or headrace[cuda13]",
        )
    except RuntimeError as error:
        cause, reason = error, f"CUDA has no working GPU or driver here ({error})"  # type: ignore[assignment]
    if name != "auto":
        raise Error(f"{asker} needs a GPU, but {reason}.") from cause
    _log.info("%s stays on the CPU: %s.", asker, reason)
    return None
