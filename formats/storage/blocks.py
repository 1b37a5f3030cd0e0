"""Compressed blocks: the samples that must be inflated together, and those that were inflated lately."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from headrace.formats.source import Ids

Key = TypeVar("Key", bound=Hashable)
Block = TypeVar("Block")


class Blocks(NamedTuple):
    """A shuffle takes these in a random order, and mixes the rows of `window` of them at a time.

    Saved states depend on both, so they follow from the data alone, by rules that never change.
    """

    starts: Ids
    """The id of each block's first sample, and then the number of samples."""
    window: int


class BlockCache:
    """The blocks that were used last. Threads that need the same ones share the work of making them."""

    def __init__(self) -> None:
        self._blocks: OrderedDict[Hashable, Future[Any]] = OrderedDict()
        self._lock = threading.Lock()

    def each(
        self, keys: Iterable[Key], make: Callable[[Key], Block], capacity: int
    ) -> Iterator[tuple[Key, Block]]:
        """Each key and its block, with those that another thread is making last."""
        awaited = []
        for key in keys:
            with self._lock:
                if ours := key not in self._blocks:
                    self._blocks[key] = Future()
                future = self._blocks[key]
                self._blocks.move_to_end(key)
                while len(self._blocks) > capacity:
                    self._blocks.popitem(last=False)
            if ours:
                self._make(key, make, future)
            if future.done():
                yield key, future.result()
            else:
                awaited.append((key, future))
        for key, future in awaited:
            yield key, future.result()

    def _make(self, key: Key, make: Callable[[Key], Block], future: Future[Block]) -> None:
        try:
            future.set_result(make(key))
        except BaseException as error:
            with self._lock:
                self._blocks.pop(key, None)  # It may go better next time.
            future.set_exception(error)

    def clear(self) -> None:
        """Let go of them all."""
        with self._lock:
            self._blocks.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockCache, ()
