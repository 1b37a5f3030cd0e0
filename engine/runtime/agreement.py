"""How ranks learn each other's item counts, through torch.distributed's key-value store.

For each loop over a pipeline, every rank writes its status to a key of its own. A rank reads the others' keys
only while it waits for them. One more key shows that a rank whose Loader is between loops still lives.
To stop with the shortest, every step needs every count, so rank 0 reads them all for the other ranks.
Every call to the store blocks, so a thread makes them all.
"""

import os
import pickle
import sys
import threading
import time
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

import cloudpickle

from headrace.formats.errors import Error
from headrace.runtime.failure import describe
from headrace.runtime.waiting import completion

T = TypeVar("T")

_BEAT_SECONDS = 0.5  # A rank writes its status at least this often, as a sign of life.
_SILENCE_SECONDS = 60.0  # After this, or the process group's timeout if shorter, a rank is taken for dead.
_BETWEEN_LOOPS_SECONDS = 1800.0  # The least wait for a living rank's next loop. It is gloo's default timeout.
_LEAST_PAUSE, _MOST_PAUSE = 0.0005, 0.05
_STOP_SECONDS = 2.0
_PIECE_BYTES = 4 << 20  # A TCPStore refuses a value of over 8 MB.
_SAME_LOOPS = "Every rank must start the same loops over this pipeline, in the same order."
_LEFT = "the loop was left while it waited for the other ranks"

_names: Counter[str] = Counter()
_numbering = threading.Lock()
_connections: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_connections.clear)


class Group(NamedTuple):
    store: Any
    rank: int
    size: int


def default_group() -> Group | None:
    """That of torch.distributed, if the program has initialised it."""
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    if c10d is not None and c10d.is_initialized():
        with suppress(KeyError):  # A worker's group has a rank, but no store.
            return Group(c10d._get_default_store(), c10d.get_rank(), c10d.get_world_size())
    return None


def numbered(name: str) -> str:
    """`name`, and how often this process has asked for it. Ranks that run the same program get the same."""
    with _numbering:
        _names[name] += 1
        return f"{name}/{_names[name]}"


class Status(NamedTuple):
    epoch: int
    items: int = 0
    """How many the rank has made in this loop, without padding."""
    dry: int = False
    """It will make no more."""
    done: int = False
    """It has reached the agreed end."""
    left: int = False
    """It will not use the store again."""
    lent: int = 0
    """The number of keys that hold its `sample`."""
    beat: int = 0
    fewest: int = 0
    """On rank 0: how many items all the others are known to have."""
    failed: int = False
    """On rank 0: it has left because of another rank, and the key "failure" says why."""

    @classmethod
    def parse(cls, value: bytes) -> "Status":
        return cls(*map(int, value.split()))


class Agreement:
    """One rank's part in one loop. It holds a thread until it is closed, or another follows it."""

    def __init__(self, group: Group, name: str, epoch: int, previous: "Agreement | None") -> None:
        """The next loop of that `name`. It starts once `previous` has ended, so `close` waits for both."""
        self._store, self._rank, self._size = group
        self._prefix, self._pulse_prefix = f"headrace/{numbered(name)}/", f"headrace/{name}/pulse"
        self._previous = previous
        if previous is not None:
            previous.end()
        self.epoch, self.items, self.dry = epoch, 0, False
        self.sample: Any = None
        """An item that a rank with none may borrow."""
        self._done = self._leaving = self._ending = False
        self._lent = self._least = 0
        self._relayed = False
        self._known = {rank: Status(epoch) for rank in range(group.size) if rank != group.rank}
        self._pulses = dict.fromkeys(self._known, 0)  # Of ranks that have yet to start this loop.
        self._posted, self._beat_at = Status(epoch), -_BEAT_SECONDS
        self._question: tuple[Callable[[], Any], Future[Any]] | None = None
        self._failure: Error | None = None
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="headrace ranks", daemon=True)
        self._thread.start()

    def made(self, count: int) -> None:
        self.items += count
        self._wake.set()

    async def fewest(self, step: int) -> int:
        """How many items all the others are known to have. It exceeds `step` unless one has no more."""
        return await self._ask(partial(self._follow if self._rank else self._fewest, step))

    async def most(self, step: int) -> int:
        """The most items that another is known to have. It exceeds `step` unless none has more."""
        return await self._ask(partial(self._most, step))

    async def borrow(self) -> Any:
        """The `sample` of the first rank that has an item. One must be known to have."""
        return await self._ask(self._borrow)

    async def finish(self, *, lends: bool) -> None:
        """At the agreed end, wait for the ranks that may still need this one."""
        self._done = True
        if lends or self._rank == 0:
            await self._ask(partial(self._wait, self._dependents))

    def leave(self) -> None:
        self._leaving = True
        self._wake.set()

    def end(self) -> None:
        """Leave, and give no more signs of life."""
        self._ending = True
        self.leave()

    def close(self) -> None:
        """End, and wait until the others have been told."""
        self.end()
        self._thread.join(_STOP_SECONDS)

    async def _ask(self, question: Callable[[], T]) -> T:
        answer: Future[T] = Future()
        self._question = question, answer
        self._wake.set()
        await completion(answer)
        return answer.result()

    def _serve(self) -> None:
        """The thread. All the methods below run on it."""
        if self._previous is not None:
            self._previous._thread.join()
            self._previous = None
        self._attempt(self._connect)
        while not self._leaving:
            self._attempt(self._post)
            if self._question is None:
                self._pause(_BEAT_SECONDS)
                continue
            (question, answer), self._question = self._question, None
            result = self._attempt(question)
            if self._failure is None:
                answer.set_result(result)
            else:
                answer.set_exception(self._failure)
        failure, self._failure = self._failure, None
        self._attempt(partial(self._depart, failure))
        self.sample = None
        self._attempt(self._linger)
        self._store = self._failure = None  # The store must be able to end with its group.

    def _pause(self, seconds: float) -> None:
        self._wake.wait(seconds)
        self._wake.clear()

    def _attempt(self, work: Callable[[], T]) -> T | None:
        """The first failure answers every later question."""
        try:
            return work() if self._failure is None else None
        except Error as error:
            self._failure = error
        except Exception as error:
            self._failure = Error(
                f"the ranks could not agree on the end, since torch.distributed's store failed: {error}. "
                "The process that holds the store, usually rank 0, may have ended."
            )
            self._failure.__cause__ = error
        return None

    def _connect(self) -> None:
        shared = self._store
        self._timeout = shared.timeout.total_seconds()
        # A connection makes one call at a time, and torch's own may wait for long. Torch 2.4 has no `clone`.
        if hasattr(shared, "clone"):
            self._store = _connections[shared] = _connections.get(shared) or shared.clone()

    def _key(self, name: object) -> str:
        return f"{self._prefix}{name}"

    def _pulse(self, rank: int) -> str:
        return f"{self._pulse_prefix}{rank}"

    def _linger(self) -> None:
        """Between a Loader's loops, show that this rank is slow and not dead."""
        while not self._ending:
            self._pause(_BEAT_SECONDS)
            self._store.add(self._pulse(self._rank), 1)
        self._store.delete_key(self._pulse(self._rank))

    def _post(self, *, left: bool = False) -> None:
        if beats := left or time.monotonic() - self._beat_at >= _BEAT_SECONDS:
            self._beat_at = time.monotonic()
            self._store.add(self._pulse(self._rank), 1)
        if beats or self._done:
            self._lend_if_asked()
        dry, done = self.dry, self._done  # They are read first, since the count is final once one is set.
        status = Status(
            self.epoch, self.items, dry, done, left, self._lent, self._posted.beat, self._least, self._relayed
        )
        if beats or status != self._posted:
            self._posted = status._replace(beat=status.beat + 1)
            self._store.set(self._key(self._rank), " ".join(f"{number:d}" for number in self._posted))

    def _depart(self, failure: Error | None) -> None:
        """The last rank to leave deletes the loop's keys."""
        if self._rank == 0 and failure is not None and failure.args != (_LEFT,):
            self._store.set(self._key("failure"), str(failure))
            self._relayed = True
        self._post(left=True)
        if self._store.add(self._key("left"), 1) == self._size:
            keys = [self._key(rank) for rank in range(self._size)]
            lent = max(Status.parse(value).lent for value in self._store.multi_get(keys))
            for key in (*keys, *self._pieces(lent), *map(self._key, ("lender", "failure", "left"))):
                self._store.delete_key(key)

    def _those(self, test: Callable[[Status], object]) -> list[int]:
        return [rank for rank, status in self._known.items() if test(status)]

    def _fewest(self, step: int) -> int:
        def undecided() -> list[int]:
            short = self._those(lambda status: status.items <= step)
            return [] if any(self._known[rank].dry for rank in short) else short

        self._wait(undecided)
        self._least = min(status.items for status in self._known.values())
        return self._least

    def _follow(self, step: int) -> int:
        """As `_fewest`, from what rank 0 has found."""

        def allowed() -> int:
            return min(self._known[0].items, self._known[0].fewest)

        self._wait(lambda: [] if allowed() > step or self._known[0].done else [0])
        return allowed()

    def _most(self, step: int) -> int:
        def undecided() -> list[int]:
            ahead = self._those(lambda status: status.items > step)
            return [] if ahead else self._those(lambda status: not status.dry)

        self._wait(undecided)
        return max(status.items for status in self._known.values())

    def _dependents(self) -> list[int]:
        """Those that may yet borrow. Rank 0 waits for all, since the store may end with its process."""
        return self._those(lambda it: not it.left and (self._rank == 0 or not (it.items or it.done)))

    def _borrow(self) -> Any:
        def first() -> int:
            return self._those(lambda status: status.items or not status.dry)[0]

        self._wait(lambda: [] if self._known[first()].items else [first()])
        lender = first()
        self._store.set(self._key("lender"), str(lender + 1))
        self._wait(lambda: [] if self._known[lender].lent else [lender])
        sample = pickle.loads(b"".join(map(self._store.get, self._pieces(self._known[lender].lent))))
        if isinstance(sample, str):
            raise Error(f"this rank has no item to pad with, and rank {lender}'s cannot be pickled: {sample}")
        return sample

    def _lend_if_asked(self) -> None:
        if self.sample is None or self._lent or self._store.add(self._key("lender"), 0) != self._rank + 1:
            return
        try:
            data = cloudpickle.dumps(self.sample)
        except Exception as error:
            data = pickle.dumps(describe(error))
        starts = range(0, len(data), _PIECE_BYTES)
        for key, start in zip(self._pieces(len(starts)), starts, strict=True):
            self._store.set(key, data[start : start + _PIECE_BYTES])
        self._lent = len(starts)

    def _pieces(self, count: int) -> list[str]:
        return [self._key(f"sample{number}") for number in range(count)]

    def _wait(self, awaited: Callable[[], list[int]]) -> None:
        """Read the statuses of the ranks that `awaited` names, until it names none."""
        waited, pause, heard_at = 0.0, 0.0, defaultdict[int, float](float)
        while (ranks := awaited()) and not self._leaving:
            for rank in ranks:
                self._check_alive(rank, waited, waited - heard_at[rank])
            started = time.monotonic()
            self._pause(pause)
            self._post()
            for rank in self._read(ranks):
                heard_at[rank] = waited
            # A long gap means that this process was stopped, which says nothing about the others.
            waited += min(time.monotonic() - started, 2 * _BEAT_SECONDS)
            pause = min(max(waited / 8, _LEAST_PAUSE), _MOST_PAUSE)
        if self._leaving:
            raise Error(_LEFT)

    def _read(self, ranks: list[int]) -> list[int]:
        """Update what is known of them, and return those that have written since."""
        # To get a key that is absent would block.
        new = {rank: self._key(rank) for rank in ranks if not self._known[rank].beat}
        absent: set[int] = set()
        if new and not self._store.check(list(new.values())):
            absent = {rank for rank, key in new.items() if not self._store.check([key])}
        ranks = [rank for rank in ranks if rank not in absent]
        values = self._store.multi_get([self._key(rank) for rank in ranks]) if ranks else []
        statuses = dict(zip(ranks, map(Status.parse, values), strict=True))
        for rank, status in statuses.items():
            if status.epoch != self.epoch:
                raise Error(
                    f"rank {rank} is in epoch {status.epoch}, and this one in {self.epoch}. {_SAME_LOOPS}"
                )
        changed = [rank for rank, status in statuses.items() if status != self._known[rank]]
        self._known |= statuses
        return changed + list(filter(self._has_new_pulse, absent))

    def _has_new_pulse(self, rank: int) -> bool:
        key, before = self._pulse(rank), self._pulses[rank]
        # Unlike `get`, `add` does not block if the key has just been deleted. It makes the key anew.
        self._pulses[rank] = self._store.add(key, 0) if (exists := self._store.check([key])) else 0
        if exists and not self._pulses[rank]:
            self._store.delete_key(key)
        return self._pulses[rank] != before

    def _check_alive(self, rank: int, waited: float, silence: float) -> None:
        status = self._known[rank]
        if status.failed:
            raise Error(f"rank 0 has left this loop: {self._store.get(self._key('failure')).decode()}")
        if status.left:
            raise Error(
                f"rank {rank} failed, or left this loop before its end, so the ranks cannot end together. "
                + _SAME_LOOPS
            )
        patience = max(self._timeout, _BETWEEN_LOOPS_SECONDS) if self._pulses[rank] else self._timeout
        if not status.beat and (waited if self._pulses[rank] else silence) > patience:
            raise Error(
                f"rank {rank} has not started this loop within {patience:g} s. {_SAME_LOOPS} "
                "To wait longer, pass a timeout to init_process_group."
            )
        if (status.beat or self._pulses[rank]) and silence > (most := min(_SILENCE_SECONDS, self._timeout)):
            raise Error(f"rank {rank} has given no sign of life for {most:g} s, so it has most likely died")
