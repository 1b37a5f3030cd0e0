"""Which inputs of a custom stage its outputs stand for.

`Attribution` decides which items of a one-shot stream are still undelivered. `Holding` decides which inputs
still count towards `max_ahead`. They differ because an item that is safe in a stage's state still ages there.
"""

from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from headrace.batch import NO_RECEIPT
from headrace.runtime import backlog
from headrace.runtime.graph import Shared
from headrace.runtime.ledger import Joint, Ledger, lock

T = TypeVar("T")

_DEPTH = 3  # Of the lists, tuples and dicts in which `Holding` looks for inputs.
_REMEDY = "Give the stage state_dict and load_state_dict (with an empty state if it keeps nothing) and resume"


class _Unused(Generic[T]):
    """The inputs that no output stands for yet, each with a value. They are numbered as they were taken."""

    def __init__(self) -> None:
        self.taken = 0
        self.entries: OrderedDict[int, tuple[Any, T]] = OrderedDict()
        self._numbers: dict[int, list[int]] = {}  # By the `id` of the item, which `entries` keeps alive.

    def add(self, item: Any, value: T) -> None:
        self.entries[self.taken] = item, value
        self._numbers.setdefault(id(item), []).append(self.taken)
        self.taken += 1

    def pop(self, number: int) -> T:
        item, value = self.entries.pop(number)
        if len(numbers := self._numbers[id(item)]) == 1:
            del self._numbers[id(item)]
        else:
            del numbers[-1 if numbers[-1] == number else numbers.index(number)]
        return value

    def oldest(self) -> list[int]:
        """Its number, in a list that is empty if there is no input."""
        return [next(iter(self.entries))] if self.entries else []

    def within(self, output: Any, depth: int, uses: dict[int, int] | None = None) -> Iterator[int | None]:
        """The input that the output is, or else those of its parts, to this depth. None is a new value."""
        uses = {} if uses is None else uses
        if (used := uses.get(id(output), 0)) < len(numbers := self._numbers.get(id(output), ())):
            uses[id(output)] = used + 1
            yield numbers[-1 - used]
        elif depth and (parts := _parts(output)):
            for part in parts:
                yield from self.within(part, depth - 1, uses)
        else:
            yield None


def _parts(item: Any) -> Iterable[Any]:
    return item.values() if isinstance(item, dict) else item if isinstance(item, list | tuple) else ()


class _LastOutput:
    """Keeps the inputs of a stage's last output open, for a next output that stands for no other input."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.joint: Joint | None = None
        self._hold = NO_RECEIPT

    def hold(self, joint: Joint) -> None:
        """Keep the joint open until `release`."""
        self.joint, self._hold = joint, joint.share()

    def release(self) -> None:
        if self.joint is not None:
            with lock:
                self.joint = None
                self._ledger.settle_one(self._hold)


class Attribution:
    """Follows one call of a stage over a one-shot stream.

    An output that is one of the unused inputs, or a list, tuple or dict of them, comes of just those. So does
    the one new item that a stage yields for each input. Any other output is taken to come of the unused
    inputs, or of the same inputs as the previous output. That is exact if the stage has state. Otherwise it
    is a guess, and `doubt` refuses the next run.
    """

    def __init__(self, shared: Shared, name: str, *, has_state: bool, keeps_nothing: bool) -> None:
        """A stage that `keeps_nothing` is known to be done with an input when it asks for the next."""
        self._ledger, self._name = shared.ledger, name
        # A state has the inputs up to its output, so the first output that comes of an input settles it.
        self._has_state, self._keeps_nothing = has_state, keeps_nothing
        self._unused = _Unused[tuple[int, int]]()  # With the receipt and the size of each.
        self._passed = self._bytes = 0  # The unused inputs before `_passed` were passed over.
        self._last = _LastOutput(shared.ledger)
        self._outputs: deque[int] = deque()  # The receipts of the outputs, from the oldest open one on.
        self._guessed = self._returned = False
        self._forgotten = 0  # How many inputs were settled unused, to bound the memory.
        self._covering = NO_RECEIPT  # The first output after those, whose state would have them.
        shared.progress.watch(self)

    def asked(self) -> None:
        """The stage wants its next input."""
        self._last.release()
        if self._unused.entries and self._keeps_nothing:
            with lock:
                self._ledger.settle(self._use(self._unused.oldest()))
                self._passed = self._unused.taken
        while self._bytes > backlog.MOST_KEPT_BYTES:  # A stage that adds up its inputs keeps none.
            with lock:
                self._forgotten, self._covering = self._forgotten + 1, NO_RECEIPT
                self._ledger.settle(self._use(self._unused.oldest()))

    def took(self, receipt: int, item: Any, size: int) -> None:
        self._unused.add(item, (receipt, size := size + backlog.ITEM_BYTES))
        self._bytes += size

    def _use(self, numbers: Iterable[int]) -> list[int]:
        """The receipts of these inputs."""
        receipts = []
        for receipt, size in map(self._unused.pop, numbers):
            receipts.append(receipt)
            self._bytes -= size
        return receipts

    def _sources(self, item: Any, *, reads_ahead: bool) -> list[int]:
        unused = self._unused
        if self._has_state or (len(unused.entries) == 1 and self._passed == unused.taken - 1):
            return list(unused.entries)
        traced = []
        for number in unused.within(item, 1):
            if number is None:
                break
            traced.append(number)
        else:
            return sorted(traced)
        self._guessed = True
        return unused.oldest() if reads_ahead else list(unused.entries)

    def yielded(self, item: Any, *, reads_ahead: bool) -> int:
        """The receipt of an output. A stage `reads_ahead` if other tasks take its inputs."""
        ledger = self._ledger
        with lock:
            numbers = self._sources(item, reads_ahead=reads_ahead)
            if numbers or self._last.joint is None:
                self._last.release()
                parts = self._use(numbers)
                joint = Joint(ledger, parts) if self._has_state else ledger.join(parts)
                receipt = joint.share() if self._has_state else joint.whole
                if numbers:
                    self._passed = max(self._passed, numbers[-1] + 1)
                if not (self._has_state or reads_ahead):
                    self._last.hold(joint)
            else:
                receipt = self._last.joint.share()
            if self._forgotten and self._covering == NO_RECEIPT:
                self._covering = receipt
            while self._outputs and not ledger.is_open(self._outputs[0]):
                self._outputs.popleft()
            self._outputs.append(receipt)
        return receipt

    def returned(self, *, read_all: bool) -> None:
        """The stage has ended. If it had `read_all` its input, it has dropped what it did not use."""
        with lock:
            self._last.release()
            if read_all:
                self._ledger.settle(self._use(list(self._unused.entries)))
            self._returned = True

    def doubt(self, *, resumes: bool) -> str | None:
        if self._returned and not self._ledger.still_open(self._outputs):
            return None
        covered = self._has_state and self._covering != NO_RECEIPT
        if self._forgotten and not (covered and not self._ledger.is_open(self._covering)):
            remedy = "Take the state after its next output" if self._has_state else _REMEDY
            return f"{self._name} took over 256 MB of items without yielding, and may hold some. {remedy}"
        if self._guessed:
            return f"{self._name} has no state, and may hold items that it has not yielded. {_REMEDY}"
        if resumes and (joint := self._last.joint) is not None and not self._ledger.is_open(joint.whole):
            return f"{self._name} has no state, and was still at work on a delivered item. {_REMEDY}"
        return None


@dataclass(frozen=True)
class _Holds:
    """The most that any call of a custom stage has been seen to hold, in its own inputs."""

    at_once: int = 1
    in_an_output: int = 1

    def __call__(self, outputs: int) -> int:
        return (outputs - 1) * self.in_an_output + self.at_once


_ONE_FOR_ONE = _Holds()


class Holding:
    """Counts the inputs of one call of a stage towards `max_ahead`, until its outputs stand for them.

    An output stands for the unused inputs that are in it. If there is only one unused input, any output
    stands for that. The stage may have kept any other input in some form, so that input goes on counting.
    When there is no room for more, such inputs are taken as dropped. From then on an output must have nothing
    but inputs that still count, since any other value could have come of a dropped input.
    """

    def __init__(self, shared: Shared, operation: object, name: str, *, keeps_nothing: bool) -> None:
        self._ledger, self._scopes, self._name = shared.ledger, shared.scopes, name
        self._key, self._keeps_nothing = id(operation), keeps_nothing
        self._unused = _Unused[list[int]]()  # With the claims of each.
        self._last = _LastOutput(shared.ledger)
        self._is_waiting = False
        self._passed = 0  # The number of the newest input that has been in an output.
        self._lacking = 0  # How much more room the stage needed when it last had inputs taken as dropped.

    def asked(self) -> None:
        """The stage wants its next input. Make room for it, so that the run cannot stall."""
        self._last.release()
        if self._keeps_nothing:
            self._ledger.settle(self._use(self._unused.oldest()))
        self._is_waiting = True
        if lacking := self._admit(at_once=len(self._unused.entries) + 1):
            passed_over = [number for number in self._unused.entries if number < self._passed]
            self._ledger.settle(self._use(passed_over or self._unused.oldest()))
            self._lacking = lacking

    def took(self, receipt: int, item: Any) -> None:
        self._unused.add(item, self._ledger.claim(receipt, self._scopes))
        self._is_waiting = False

    def _use(self, numbers: Iterable[int]) -> list[int]:
        """The claims of these inputs."""
        return [claim for number in numbers for claim in self._unused.pop(number)]

    def yielded(self, output: Any) -> int:
        """The receipt that counts for an output. Raises ValueError if `max_ahead` cannot hold for it."""
        if len(self._unused.entries) <= 1 and not self._lacking:
            found: list[int | None] = [*self._unused.oldest()]
        else:
            found = list(self._unused.within(output, _DEPTH))
        numbers = [number for number in found if number is not None]
        if lacking := (self._lacking if None in found else 0) or self._admit(in_an_output=len(numbers)):
            raise ValueError(
                f"max_ahead is too small for {self._name}, which may hold items while it takes others. Raise "
                f"max_ahead by {lacking} or more. If the stage drops or merges items, have it yield the rest "
                "unchanged, alone or in a list, tuple or dict, and change them in a later map."
            )
        self._passed = max([self._passed, *numbers])
        with lock:
            if not numbers:
                return NO_RECEIPT if self._last.joint is None else self._last.joint.share()
            self._last.release()
            joint = Joint(self._ledger, self._use(numbers))
            if not self._is_waiting:  # A task that already waits for an input would never release the joint.
                self._last.hold(joint)
            return joint.share()

    def returned(self) -> None:
        self._last.release()
        self._ledger.settle(self._use(list(self._unused.entries)))

    def _admit(self, *, at_once: int = 1, in_an_output: int = 1) -> int:
        """Reserve room for the stage to hold so many inputs, or return how much `max_ahead` lacks."""
        seen = self._ledger.stage_holds.get(self._key, _ONE_FOR_ONE)
        if at_once <= seen.at_once and in_an_output <= seen.in_an_output:
            return 0
        holds = _Holds(max(seen.at_once, at_once), max(seen.in_an_output, in_an_output))
        return self._ledger.admit(self._key, holds)
