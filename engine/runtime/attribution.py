"""Which inputs of a custom stage its outputs come of, for the ledger.

An output that is one of the unused inputs, or a list, tuple or dict of them, comes of just those. So does the
one new item that a stage yields for each input. Any other output is taken to come of the unused inputs, or of
the same inputs as the previous output. That is exact if the stage has state, and is otherwise a guess.

A stage with no state is called afresh by the next run. Two signs show that it remembered earlier inputs: it
yields an input a second time, or its next call yields an input that this call passed over.
"""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

from headrace.batch import NO_RECEIPT, RECEIPT, Rows
from headrace.runtime import backlog
from headrace.runtime.graph import Shared
from headrace.runtime.ledger import ABSORBED, ASIDE, COUNTED, Joint, lock

_REMEDY = "Give the stage state_dict and load_state_dict (with an empty state if it keeps nothing) and resume"
_SHARED = int, float, str, bytes, type(None)  # Unrelated equal values of these types may be one object.


class Attribution:
    """Follows one call of a stage."""

    def __init__(self, shared: Shared, name: str, hash: Callable[[Any], str], *, has_state: bool) -> None:
        """`hash` identifies an input, or gives an empty string."""
        self._ledger, self._name, self._replays = shared.ledger, name, shared.replays
        # A state has the inputs up to its output, so the first output that comes of an input settles it.
        self._saves_inputs = has_state and not shared.replays
        self._unused: OrderedDict[int, tuple[int, int, Any]] = OrderedDict()  # The receipt, size and item.
        self._numbers: dict[int, list[int]] = {}  # The keys of `_unused`, by the `id` of the item.
        self._taken = self._passed = self._bytes = 0  # The unused inputs before `_passed` were passed over.
        self._joint: Joint | None = None  # That of the last output, until the stage asks for an input.
        self._hold = NO_RECEIPT  # Keeps that joint open while the stage may yield more.
        self._unstamped: deque[int] = deque()
        self._outputs: deque[int] = deque()  # The receipts of the outputs, from the oldest open one on.
        self._guessed = self._returned = False
        self._forgotten = 0  # How many inputs were settled unused, to bound the memory.
        self._covering = NO_RECEIPT  # The first output after those, whose state would have them.
        self._hash, self._afresh = hash, not (has_state or shared.replays)
        self._previous = self._latest = None  # The last two inputs, if the stage is called afresh.
        self._made = self._made_again = 0  # Its outputs, and those that have an input for the second time.
        self._remembers = False
        self._asked_after = 0  # How many inputs the stage had when it last asked for one.
        self._filters = True  # Each output was the latest input, before the stage asked for another.
        self._last_output = self._before_unused = NO_RECEIPT  # The second came before all unused inputs.
        self._oldest = -1, ""  # The number and hash of the oldest unused input, when it was last asked for.
        self._passed_earlier = shared.progress.passed_over.get(name) if self._afresh else None
        if not shared.replays:
            shared.progress.watch(self)

    @property
    def holds_inputs(self) -> bool:
        return bool(self._unused)

    def asked(self) -> None:
        """The stage wants its next input."""
        if self._joint is not None:
            self._release()
        self._asked_after = self._taken
        if self._unused:
            self._ledger.mark(self._unused.get(self._taken - 1, ())[:1], ABSORBED)
            while self._bytes > backlog.MOST_KEPT_BYTES:  # A stage that adds up its inputs keeps none.
                with lock:
                    self._forgotten, self._covering = self._forgotten + 1, NO_RECEIPT
                    self._ledger.settle([self._use(next(iter(self._unused)))])

    def took(self, receipt: int, item: Any, size: int) -> None:
        if self._afresh:
            self._previous, self._latest = self._latest, item
            if not self._unused:
                self._before_unused = self._last_output
            if self._passed_earlier and (self._taken or self._hash(item) != self._passed_earlier):
                self._passed_earlier = None
        with lock:  # A state may be reading the unused inputs.
            self._unused[self._taken] = receipt, (size := size + backlog.ITEM_BYTES), item
        self._numbers.setdefault(id(item), []).append(self._taken)
        self._taken += 1
        self._bytes += size

    def left_out(self, receipt: int) -> None:
        """For a masked row, which the stage does not get."""
        self._ledger.settle([receipt])

    def _use(self, number: int) -> int:
        receipt, size, item = self._unused.pop(number)
        self._bytes -= size
        if len(numbers := self._numbers[id(item)]) == 1:
            del self._numbers[id(item)]
        else:
            del numbers[-1 if numbers[-1] == number else numbers.index(number)]
        return receipt

    def _release(self) -> None:
        with lock:
            self._joint = None
            self._ledger.settle_one(self._hold)

    def _traced(self, item: Any) -> list[int]:
        """The unused inputs that are this output or all its parts, if there are such."""
        if id(item) in self._numbers:
            return self._numbers[id(item)][-1:]
        found: list[int] = []
        uses: dict[int, int] = {}
        for part in map(id, _parts(item)):
            uses[part] = uses.get(part, 0) + 1
            if uses[part] > len(self._numbers.get(part, ())):
                return []
            found.append(self._numbers[part][-uses[part]])
        return sorted(found)

    def _sources(self, item: Any, *, reads_ahead: bool) -> list[int]:
        if self._saves_inputs or (len(self._unused) == 1 and self._passed == self._taken - 1):
            return list(self._unused)
        if traced := self._traced(item):
            return traced
        self._guessed = True
        return [next(iter(self._unused))] if reads_ahead and self._unused else list(self._unused)

    def yielded(self, item: Any, *, dropped: bool, reads_ahead: bool) -> None:
        """Record an output, which is `dropped` if an earlier run has delivered it.

        A stage `reads_ahead` if other tasks take its inputs.
        """
        ledger = self._ledger
        with lock:
            if self._afresh:
                self._look_for_memory(item, reads_ahead=reads_ahead)
            numbers = self._sources(item, reads_ahead=reads_ahead)
            if numbers or self._joint is None:
                if self._joint is not None:
                    self._release()
                parts = list(map(self._use, numbers))
                joint = Joint(ledger, parts) if self._saves_inputs else ledger.join(parts)
                receipt = joint.share() if self._saves_inputs else joint.whole
                if ledger.limited:
                    joint.counted = parts[-1:] if numbers and numbers[-1] >= self._passed else []
                    ledger.mark(joint.counted, COUNTED)
                if numbers:
                    self._pass_over(numbers[-1] + 1)
                if not (self._saves_inputs or reads_ahead):
                    self._joint, self._hold = joint, joint.share()
            else:
                receipt = self._joint.share()
            if self._forgotten and self._covering == NO_RECEIPT:
                self._covering = receipt
            self._last_output = receipt
            if dropped:
                ledger.settle((receipt,))
            else:
                self._unstamped.append(receipt)

    def _look_for_memory(self, output: Any, *, reads_ahead: bool) -> None:
        self._made += 1
        if output is not self._latest or self._asked_after == self._taken or reads_ahead:
            self._filters = False
            used = self._taken > 1 and self._taken - 2 not in self._unused
            previous = self._previous
            if used and previous is not self._latest and id(previous) in map(id, (output, *_parts(output))):
                self._made_again += 1
                self._remembers |= not isinstance(previous, _SHARED)
        elif self._passed_earlier:
            raise ValueError(
                f"{self._name} now yields an item of a one-shot stream that it left out in an earlier run, "
                "so it has forgotten the items before that one, and would repeat them. Give the stage "
                "state_dict and load_state_dict."
            )

    def passed_over(self) -> dict[str, str]:
        if self._passed_earlier:
            return {self._name: self._passed_earlier}
        if not (self._afresh and self._filters and self._made and self._unused):
            return {}
        number, (_, _, item) = next(iter(self._unused.items()))
        earlier = (each for each in chain(self._outputs, self._unstamped) if each <= self._before_unused)
        if number >= self._asked_after or self._ledger.still_open(earlier):
            return {}
        if self._oldest[0] != number:
            self._oldest = number, self._hash(item)
        return {self._name: self._oldest[1]}

    def _pass_over(self, end: int) -> None:
        """The stage has dropped the unused inputs before `end`, or keeps them for later."""
        if self._unused and (numbers := [at for at in range(self._passed, end) if at in self._unused]):
            if self._replays:
                self._ledger.settle([self._use(number) for number in numbers])
            else:
                self._ledger.mark((self._unused[number][0] for number in numbers), ASIDE)
        self._passed = max(self._passed, end)

    def stamp(self, rows: Rows) -> None:
        """Give the next outputs their receipts."""
        with lock:
            rows[:, RECEIPT] = receipts = [self._unstamped.popleft() for _ in range(len(rows))]
            self._outputs.extend(receipts)
            while self._outputs and not self._ledger.is_open(self._outputs[0]):
                self._outputs.popleft()

    def returned(self, *, read_all: bool) -> None:
        """The stage has ended. If it had `read_all` its input, it has dropped what it did not use."""
        with lock:
            self._release()
            self._ledger.settle([self._use(number) for number in list(self._unused) if read_all])
            self._returned = True

    def doubt(self, *, resumes: bool) -> str | None:
        if self._returned and not self._unstamped and not self._ledger.still_open(self._outputs):
            return None
        covered = self._saves_inputs and self._covering != NO_RECEIPT
        if self._forgotten and not (covered and not self._ledger.is_open(self._covering)):
            remedy = "Take the state after its next output" if self._saves_inputs else _REMEDY
            return f"{self._name} took over 256 MB of items without yielding, and may hold some. {remedy}"
        if self._guessed:
            return f"{self._name} has no state, and may hold items that it has not yielded. {_REMEDY}"
        if resumes and (self._remembers or 0 < self._made_again == self._made - 1):
            return f"{self._name} has no state, and keeps items that it has yielded. {_REMEDY}"
        if resumes and (joint := self._joint) is not None and not self._ledger.is_open(joint.whole):
            return f"{self._name} has no state, and was still at work on a delivered item. {_REMEDY}"
        return None


def _parts(item: Any) -> Iterable[Any]:
    return item.values() if isinstance(item, dict) else item if isinstance(item, list | tuple) else ()
