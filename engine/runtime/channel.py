"""A bounded channel between two stages. It keeps their accounts, and tells an end from a failure."""

import asyncio
from collections import deque
from collections.abc import Sequence
from typing import Any, Generic, Protocol, Self, TypeVar

import anyio

from headrace.runtime.budget import Budget
from headrace.runtime.chunk import Chunk
from headrace.runtime.stats import Meter
from headrace.runtime.waiting import wake


class Cargo(Protocol):
    @property
    def weight(self) -> int: ...


T = TypeVar("T", bound=Cargo)


class Channel(Generic[T]):
    """One sender and one receiver. Neither yields to the loop unless it has to wait.

    A chunk counts against the budget until the receiver asks for the next, or calls `release`.
    """

    def __init__(self, budget: Budget, capacity: int, sender: Meter, receiver: Meter) -> None:
        # Not anyio's stream: that yields for every item, and a native cancellation can make it drop one.
        self._buffer: deque[tuple[T, int]] = deque()
        self._budget, self._sender, self._receiver = budget, sender, receiver
        self._last_weight = 0
        self._taken: asyncio.Future[None] | None = None
        self._sent: asyncio.Future[None] | None = None
        self.finished = False
        self._error: Exception | None = None
        self.end_cursor: Sequence[Any] | None = None
        """The cursor at the end of the data, where that lies past the last item's, as on a shorter rank."""
        self.capacity = capacity  # May be lowered for a while.

    def has_cargo(self, least: int = 1) -> bool:
        return len(self._buffer) >= least

    async def send(self, cargo: T) -> None:
        await self.room()
        self.put(cargo)

    async def room(self) -> None:
        # Over budget, every channel holds just one chunk: that bounds stages that make more than they take.
        while self._buffer and (len(self._buffer) >= self.capacity or self._budget.overdrawn):
            self._taken = asyncio.Future()
            with self._sender.blocked:
                await self._taken

    def put(self, cargo: T) -> None:
        """Send, after `room` has returned."""
        if self.finished:  # Or a sender that never has to wait would never meet its cancellation.
            raise anyio.ClosedResourceError
        weight = cargo.weight
        self._buffer.append((cargo, weight))
        self._budget.hold(weight)
        self._sender.depth += _items_in(cargo)
        wake(self._sent)

    def finish(self, error: Exception | None = None) -> None:
        """The receiver gets what was sent, and then the end, or `error`. Only the first call counts."""
        if not self.finished:
            self.finished, self._error = True, error
            self._traceback = None if error is None else error.__traceback__
            wake(self._sent)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        self.release()
        while not self._buffer and not self.finished:
            self._sent = asyncio.Future()
            with self._receiver.starved:
                await self._sent
        if not self._buffer:
            raise self._error or StopAsyncIteration
        return self._take()

    def take_all_but_one(self) -> list[T]:
        """They count against the budget for as long as the chunk before them does."""
        return [self._take() for _ in range(len(self._buffer) - 1)]

    def _take(self) -> T:
        cargo, weight = self._buffer.popleft()
        self._last_weight += weight
        self._sender.depth -= _items_in(cargo)
        wake(self._taken)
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
        left, self._buffer = self._buffer, deque()
        self._budget.release(sum(weight for _, weight in left))
        self._sender.depth -= sum(_items_in(cargo) for cargo, _ in left)
        self.finish()
        return [cargo for cargo, _ in left]


def _items_in(cargo: Cargo) -> int:
    """Other cargo than chunks stands for work that is still under way."""
    return len(cargo) if isinstance(cargo, Chunk) else 0
