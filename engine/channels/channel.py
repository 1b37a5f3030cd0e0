"""A bounded channel between two stages. It keeps their accounts, and tells an end from a failure."""

import asyncio
from typing import Generic, Protocol, Self, TypeVar

import anyio

from headrace.channels.budget import Budget
from headrace.channels.stats import Meter


class Cargo(Protocol):
    @property
    def weight(self) -> int: ...


T = TypeVar("T", bound=Cargo)


class Channel(Generic[T]):
    """One sender and one receiver. Neither yields to the loop unless it has to wait.

    A chunk counts against the budget until the receiver asks for the next, or calls `release`.
    """

    def __init__(self, budget: Budget, capacity: int, sender: Meter, receiver: Meter) -> None:
        self._send, self._receive = anyio.create_memory_object_stream[tuple[T, int]](capacity)
        self._budget, self._sender, self._receiver = budget, sender, receiver
        self._buffered = self._last_weight = 0
        self._taken: asyncio.Event | None = None
        self._sent: asyncio.Event | None = None
        self._finished = False
        self._error: Exception | None = None
        self.capacity = capacity  # May be lowered for a while.

    def has_cargo(self) -> bool:
        return self._buffered > 0

    async def send(self, cargo: T) -> None:
        await self.room()
        self.put(cargo)

    async def room(self) -> None:
        # Over budget, every channel holds just one chunk: that bounds stages that make more than they take.
        while self._buffered >= (1 if self._budget.overdrawn else self.capacity):
            self._taken = asyncio.Event()
            with self._sender.blocked:
                await self._taken.wait()

    def put(self, cargo: T) -> None:
        """Send, after `room` has returned."""
        weight = cargo.weight
        self._send.send_nowait((cargo, weight))
        self._budget.hold(weight)
        self._buffered += 1
        _wake(self._sent)

    def finish(self, error: Exception | None = None) -> None:
        """The receiver gets what was sent, and then the end, or `error`. Only the first call counts."""
        if not self._finished:
            self._finished, self._error = True, error
            self._traceback = None if error is None else error.__traceback__
            self._send.close()
            _wake(self._sent)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        self.release()
        # Never `receive()`: a native cancellation can drop a chunk that it has already been handed.
        while not self._buffered and not self._finished:
            self._sent = asyncio.Event()
            with self._receiver.starved:
                await self._sent.wait()
        if not self._buffered:
            raise self._error or StopAsyncIteration
        cargo, self._last_weight = self._receive.receive_nowait()
        self._buffered -= 1
        self._budget.moved()
        _wake(self._taken)
        return cargo

    def as_sent(self, error: Exception) -> Exception:
        """If `error` came through here, forget the frames that only passed it on."""
        return error.with_traceback(self._traceback) if error is self._error else error

    def release(self) -> None:
        if self._last_weight:
            self._budget.release(self._last_weight)
            self._last_weight = 0

    def close(self) -> list[T]:
        """Give up what was not received. For whoever made the channel, once its sender has stopped."""
        self.release()
        left = [self._receive.receive_nowait() for _ in range(self._buffered)]
        self._buffered = 0
        self._budget.release(sum(weight for _, weight in left))
        self.finish()
        self._receive.close()
        return [cargo for cargo, _ in left]


def _wake(waiter: asyncio.Event | None) -> None:
    if waiter is not None:
        waiter.set()
