"""Which inputs of a custom stage its outputs come of, for the ledger and for `max_ahead`.

An output that is one of the unused inputs, or a list, tuple or dict of them, comes of just those. So does the
one new item that a stage yields for each input. Any other output is taken to come of the unused inputs, or of
the same inputs as the previous output. That is exact if the stage has state, and is otherwise a guess.
"""

from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import Any

from headrace.batch import NO_RECEIPT, RECEIPT, Rows
from headrace.runtime import backlog
from headrace.runtime.graph import Shared, Stage
from headrace.runtime.ledger import ABSORBED, ASIDE, COUNTED, Joint, lock

_REMEDY = "Give the stage state_dict and load_state_dict (with an empty state if it keeps nothing) and resume"


class Attribution:
    """Follows one call of a stage."""

    def __init__(self, shared: Shared, name: str, *, has_state: bool, keeps_nothing: bool) -> None:
        """A stage that `keeps_nothing` is known to be done with an input when it asks for the next."""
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
        self._keeps_nothing = keeps_nothing
        if not shared.replays:
            shared.progress.watch(self)

    def asked(self) -> None:
        """The stage wants its next input."""
        if self._joint is not None:
            self._release()
        if self._unused and self._keeps_nothing:
            with lock:
                self._ledger.settle([self._use(self._taken - 1)])
                self._passed = self._taken
        elif self._unused:
            self._ledger.mark(self._unused.get(self._taken - 1, ())[:1], ABSORBED)
            while self._bytes > backlog.MOST_KEPT_BYTES:  # A stage that adds up its inputs keeps none.
                with lock:
                    self._forgotten, self._covering = self._forgotten + 1, NO_RECEIPT
                    self._ledger.settle([self._use(next(iter(self._unused)))])

    def took(self, receipt: int, item: Any, size: int) -> None:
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
            if dropped:
                ledger.settle((receipt,))
            else:
                self._unstamped.append(receipt)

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
        if resumes and (joint := self._joint) is not None and not self._ledger.is_open(joint.whole):
            return f"{self._name} has no state, and was still at work on a delivered item. {_REMEDY}"
        return None


class Holding:
    """Refuses an output that shows that one call of a stage holds more items than `max_ahead` allows.

    A window lets a stage take items past its limit, since the stage may have dropped the earlier ones. An
    output shows that it has not: it kept every input from the oldest one in that output on. An output that
    has none of its inputs in it is taken to come of all those since the previous output.
    """

    def __init__(
        self, shared: Shared, stage: Stage, name: str, outputs_needed: int, *, has_state: bool
    ) -> None:
        """The later stages hold `outputs_needed` of its outputs before they deliver an item."""
        self._ledger, self._stage, self._name = shared.ledger, stage, name
        self._saves_inputs = has_state and not shared.replays
        # By number, the latest inputs that were in no output, each with its weight (how many source
        # items it adds to those of the input before it) and its number of source items.
        self._inputs: OrderedDict[int, tuple[Any, int, int]] = OrderedDict()
        self._numbers: dict[int, int] = {}  # The last key in `_inputs` for the `id` of each item.
        self._most_weight = 2 * sum(window.limit for window in self._ledger.windows.values())
        self._taken = self._weight = 0
        self._first_new = self._new_weight = 0  # Of the inputs since the last output.
        self._last_sources: set[int] = set()
        self._extras = deque([0] * outputs_needed)  # What each output holds beyond the one input that is due.
        self._extra = 0

    def took(self, receipt: int, item: Any) -> None:
        sources = self._ledger.sources_of(receipt)
        weight, self._last_sources = len(sources - self._last_sources), sources  # Pieces share a source.
        self._inputs[self._taken], self._numbers[id(item)] = (item, weight, len(sources)), self._taken
        self._taken += 1
        self._weight += weight
        self._new_weight += weight
        while self._weight > self._most_weight and len(self._inputs) > 1:
            self._forget(next(iter(self._inputs)))

    def _forget(self, number: int) -> None:
        item, weight, _ = self._inputs.pop(number)
        self._weight -= weight
        if self._numbers.get(id(item)) == number:
            del self._numbers[id(item)]

    def yielded(self, output: Any) -> None:
        found = {self._numbers[part] for part in map(id, _within(output)) if part in self._numbers}
        oldest = min(found, default=self._first_new)
        held = {at: self._inputs[at][1] for at in takewhile(oldest.__le__, reversed(self._inputs))}
        # As in `Attribution`, the receipt of an output stands for these inputs, and only the last one counts.
        joined = [
            at for at in held if (at >= self._first_new if self._saves_inputs or not found else at in found)
        ]
        weight = sum(map(held.__getitem__, joined))
        kept = sum(held.values()) - weight
        if joined:
            self._extras.append(max((weight if found else self._new_weight) - self._inputs[joined[0]][2], 0))
            self._extra += self._extras[-1] - self._extras.popleft()
        for number in found or joined:
            self._forget(number)
        self._first_new, self._new_weight = self._taken, 0
        if lacking := self._ledger.hold(self._stage, joined=self._extra, kept=kept):
            raise ValueError(
                f"max_ahead is too small for {self._name}, which holds items while it takes others. Raise "
                f"max_ahead by {lacking} or more. If the stage drops those items, have it yield the others "
                "unchanged, and change them in a map after it."
            )


def _within(output: Any) -> Iterator[Any]:
    """The output, its parts and theirs."""
    yield output
    for part in _parts(output):
        yield part
        yield from _parts(part)


def _parts(item: Any) -> Iterable[Any]:
    return item.values() if isinstance(item, dict) else item if isinstance(item, list | tuple) else ()
