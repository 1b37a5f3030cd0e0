"""`stage`: an async generator that the user wrote, over single items.

Its cursor is a count of its outputs. A resume calls the function again, from its last checkpoint if it has
state and else from the start, and drops the outputs that were delivered. The count's note holds that
checkpoint, and the place in the input that the replay must arrive at.
"""

import asyncio
import copy
import dis
import inspect
import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

import anyio
import numpy as np

from headrace.batch import EPOCH, MASK, NO_RECEIPT, RECEIPT, real_rows
from headrace.formats.errors import Error
from headrace.ops.cache.digest import digest
from headrace.ops.one_shot import bookmark
from headrace.ops.repeat import Restarting, has_place, replayed
from headrace.ops.shard import Shard
from headrace.plan.planner import Planner, namer_of
from headrace.plan.recipe import Op, Recipe
from headrace.plan.text import call_text, declared, name_of
from headrace.runtime.attribution import Attribution, Holding
from headrace.runtime.chunk import Chunk
from headrace.runtime.cursor import Noted, column, encode, needs_notes, number_of, reach
from headrace.runtime.feed import Feed
from headrace.runtime.graph import Chunks, Context, helpers
from headrace.runtime.ledger import receipts_of
from headrace.runtime.stats import Stopwatch
from headrace.runtime.tuning import ChunkTuner
from headrace.runtime.values import from_json, to_json
from headrace.runtime.waiting import in_thread
from headrace.stages.lister import numbered
from headrace.transforms.random import Keys, derive
from headrace.yielded import Outputs

_TURN_SECONDS = 0.002
_CLEANUP_SECONDS = 0.5
_WATCHED_READS = 16  # Only a call's first reads are checked for the task that makes them, which is slow.
_LEAST_PAUSE, _PAUSE_PER_SECOND = 0.02, 25  # Between checkpoints. So they take at most 4% of the time.
_PROLOGUE = "RETURN_GENERATOR", "POP_TOP", "RESUME", "NOP"  # The bytecode before a generator's first line.

_SPENT: Iterator[Any] = iter(())
_running: set[int] = set()  # The `id` of each object with state that a stage is using.
_claiming = threading.Lock()


@dataclass(frozen=True)
class Stage(Op):
    fn: Callable[..., Any]

    name = "stage"
    calls_function = True
    drops_samples = False  # `on_error` applies before the stage, where epochs are still whole.

    def __post_init__(self) -> None:
        _ = self.initial

    @cached_property
    def initial(self) -> list[Any]:
        """The state that each epoch starts from, as JSON, if `fn` has one. No cache's name has it."""
        fn: Any = self.fn
        has_state = all(declared(fn, name, None) for name in ("state_dict", "load_state_dict"))
        return [_as_json(fn, fn.state_dict())] if has_state else []

    @property
    def may_remember(self) -> bool:
        """Whether `fn` could keep something of its inputs that no state has."""
        return not (self.initial or _keeps_nothing(self.fn))

    def build(self, planner: Planner) -> None:
        planner.detach()
        planner.apply_error_policy()
        seed = planner.seeds("Stage")
        shards = (
            op for part, _ in planner.built().parts() for op in part.operations if isinstance(op, Shard)
        )
        for rank, size in map(Shard.resolved, shards):
            seed = derive(derive(seed, size), rank) if size > 1 else seed
        planner.key_rules = planner.key_rules.started(seed)
        stage = UserStage(self, planner.plan.cursor_width, has_place(planner.recipe), seed)
        planner.plan.cursor_width = 0
        planner.add(stage)
        if self.initial:
            bookmark(planner, self)
        else:  # Its record is empty, but a state then counts on what the run drops later.
            stage.saves_progress = planner.recipe.one_shot
        if planner.recipe.one_shot and (self.initial or self.may_remember):
            stage.remembers = stage.name
        if planner.recipe.one_shot and self.may_remember:
            stage.unsaved = (
                f"{stage.name} has no state, so a resume would lose whatever it remembers. Give the stage "
                "state_dict and load_state_dict, with an empty state if it keeps nothing"
            )
        planner.start_new_items()
        planner.namers, planner.items_on, planner.borrowed = [namer_of(None)], None, False

    def describe(self) -> str:
        return call_text("stage", name_of(self.fn))

    def resuming(self, recipe: Recipe, before: Sequence[Op]) -> str | None:
        earlier = replace(recipe, operations=tuple(before)).resuming()
        if self.initial:
            return f"{earlier}; {self.describe()} goes on from its last state"
        if recipe.one_shot and self.may_remember:
            return f"refused, because {self.describe()} has no state and a one-shot stream cannot be replayed"
        if recipe.one_shot:
            return f"{earlier}; {self.describe()} keeps nothing between items"
        return f"replays the {replayed(recipe, before)} so far, because of {self.describe()}"


def _keeps_nothing(fn: Any) -> bool:
    """Whether `fn` starts with a loop over its input, and names nothing else but that loop's item.

    Only the code can show this. A suspended frame does not show what globals remember, or whether a variable
    will be read again, and it would refuse a state only after the run had relied on earlier ones.
    """
    if not inspect.isfunction(fn):
        return False
    code = fn.__code__
    if code.co_argcount != 1 or code.co_nlocals != 2 or code.co_freevars or code.co_cellvars:
        return False
    steps = [step for step in dis.get_instructions(code) if step.opname not in _PROLOGUE]
    if any("GLOBAL" in step.opname or step.opname in ("IMPORT_NAME", "MAKE_FUNCTION") for step in steps):
        return False
    names = [step.argval if isinstance(step.argval, tuple) else (step.argval,) for step in steps]
    uses = [at for at, step in enumerate(steps) if "FAST" in step.opname and code.co_varnames[0] in names[at]]
    return uses == [0] and steps[1].opname == "GET_AITER"


def _as_json(fn: Any, state: Any) -> Any:
    try:
        return to_json(state)
    except TypeError as error:
        raise ValueError(
            f"the state of stage({name_of(fn)}) cannot be saved: {error}. Have its state_dict return dicts, "
            "lists, tuples, strings, bytes, numbers and NumPy arrays."
        ) from None


@contextmanager
def _exclusive(fn: Any) -> Iterator[Any]:
    """`fn` itself, or a copy of it if another run, or another place in this run, is using it."""
    with _claiming:
        if id(fn) in _running:
            try:
                fn = copy.deepcopy(fn)
            except Exception as error:
                raise Error(
                    f"stage({name_of(fn)}) is running elsewhere, and cannot be copied. "
                    "Give each pipeline that runs at the same time an object of its own."
                ) from error
        _running.add(id(fn))
    try:
        yield fn
    finally:
        _running.discard(id(fn))


@dataclass
class _Checkpoint:
    """Where a replay starts: the function is waiting for an item, or has yet to be called."""

    cursor: Sequence[Any] = ()
    """The cursor of the last item that the function had read."""
    read: int = 0
    made: int = 0
    epoch: int = 0
    checksum: int = 0
    state: list[Any] = field(default_factory=list)
    """As `Stage.initial`."""
    items: list[Any] = field(default_factory=list)
    """The items read since, as JSON, if a one-shot stream cannot give them again."""


@dataclass(slots=True)
class _Place(Noted):
    """The count of outputs at one output. Its `note` is the last checkpoint."""

    replays: bool = True
    unmasked: int = 0
    cursor: Sequence[Any] = ()
    read: int = 0
    length: int = 0
    checksum: int = 0
    ended: bool = False
    name: str = ""

    def place(self) -> list[int]:
        return [self.read, self.length, int(self.ended), *map(number_of, self.cursor)]

    def saved(self) -> Any:
        start: _Checkpoint = self.note
        note = {"place": self.place(), "from": encode(start.cursor if self.replays else self.cursor)}
        items = start.items[: self.read - start.read]
        if unfit := [item for item in items if isinstance(item, ValueError)]:
            raise ValueError(*unfit[0].args)
        numbers = start.read, start.made, start.epoch, start.checksum
        checkpoint = start.state and [*numbers, *start.state, items]
        optional = {"checksum": self.checksum, "checkpoint": checkpoint, "unmasked": self.unmasked}
        note |= reach(self.cursor, ended=self.name if self.ended else None)
        return note | {name: value for name, value in optional.items() if value}


def _length(item: Any) -> int:
    """Of a list or an array, or of the first one in a dict or tuple."""
    for part in item.values() if isinstance(item, dict) else item if isinstance(item, tuple) else (item,):
        if isinstance(part, list) or (isinstance(part, np.ndarray) and part.ndim):
            return len(part)
    return 0


def _hash(item: Any) -> str:
    """It is empty for an item that cannot be hashed."""
    with suppress(Exception):
        return digest(item)[:12]
    return ""


class _Call:
    """One call of the function. It is the iterator that the function reads, and knows each output's place."""

    def __init__(self, stage: "UserStage", fn: Any, inbox: Chunks, context: Context) -> None:
        self._name, self._fn, self._inbox = stage.name, fn, inbox
        self._replays, self._count, self._note = context.shared.replays, context.count, context.note or {}
        self._start = start = stage.checkpoint(context)
        self._cursor, self._read, self._checksum = start.cursor, start.read, start.checksum
        self._made, self._logged = start.made, deque(start.items)
        self._entries: Iterator[tuple[Any, Sequence[Any], int, Any, int]] = _SPENT
        self._first_epoch, self._epoch = context.epoch, start.epoch
        self._needed = not self._replays and bool(start.state or stage.has_place)
        self._needed |= bool(start.cursor) and needs_notes(context.cursor)
        # The first release let masked rows in. A replay of its state must too, up to that state's count.
        self._unmasked_until = self._note.get("unmasked", 0) if self._note else self._count
        self._unmasked = self._note.get("unmasked", 0)
        self._last_item: Any = None
        self._watched = start.read + _WATCHED_READS
        self._receiving = asyncio.Lock()
        self._task: asyncio.Task[Any] | None = None
        self._is_running = self._reads_in_tasks = self._has_notes = self._ended = False
        self._turn_at = self._checkpoint_at = 0.0
        self._is_large = bool(start.state)  # Until a checkpoint shows otherwise.
        self.places: list[_Place] = []
        self.epochs: list[int] = []
        self.waiting = Stopwatch()
        self.receipts: list[int] = []
        self._attribution: Attribution | None = None
        self._holding: Holding | None = None
        shared, keeps_nothing = context.shared, _keeps_nothing(fn)
        self._ledger = shared.ledger
        if not shared.replays:
            self._attribution = Attribution(
                shared, stage.name, has_state=bool(start.state), keeps_nothing=keeps_nothing
            )
        if shared.ledger.limited:
            self._holding = Holding(shared, stage.op, stage.name, keeps_nothing=keeps_nothing)
        self._item_bytes = 0
        self._input_error: Exception | None = None
        self.copier = Outputs(stage.name, shared.deliveries)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        if self._attribution is not None:
            self._attribution.asked()
        if self._holding is not None:
            self._holding.asked()
        if (now := time.perf_counter()) > self._turn_at:
            await self._give_turn()
        if self._read < self._watched:
            self._reads_in_tasks |= asyncio.current_task() is not self._task
        if self._logged:
            self._read, self._last_item = self._read + 1, from_json(self._logged.popleft())
            return self._last_item
        if self._start.state and now > self._checkpoint_at and self._is_running and not self._ended:
            await self._take_checkpoint()
        while True:
            for item, cursor, epoch, masked, receipt in self._entries:
                if masked is not None and self._made < self._unmasked_until and self._replays:
                    self._unmasked = self._unmasked_until
                elif masked is not None:
                    self._needed = True
                    if not masked[..., MASK].any():
                        self._ledger.settle([receipt])
                        continue
                    item = real_rows(item, masked, self._name)
                self._last_item, self._cursor, self._epoch = item, cursor, epoch
                self._needed = self._needed or (self._has_notes and needs_notes(cursor))
                self._read += 1
                if self._holding is not None:
                    self._holding.took(receipt, item)
                if self._attribution is not None:
                    self._attribution.took(receipt, item, self._item_bytes)
                elif self._holding is not None:  # A resume makes the item again, so only its claims matter.
                    self._ledger.settle([receipt])
                if not self._replays and self._start.state:
                    self._start.items.append(self._loggable(item))
                return item
            self._entries, item = _SPENT, None  # The spent chunk must not stay in memory during the wait.
            async with self._receiving:
                if self._entries is _SPENT:  # Another of the function's tasks may have received a chunk.
                    await self._receive()

    async def aclose(self) -> None:
        """A function may close its input, as it would an async generator."""

    async def _receive(self) -> None:
        self._last_item = None
        try:
            with self.waiting:
                chunk: Chunk = await anext(self._inbox)
        except StopAsyncIteration:
            self._ended = True
            raise
        except Exception as error:
            self._input_error = error
            raise
        self.copier.given(items := chunk.items())
        masked: list[Any] = [None] * len(chunk)  # The rows of each item that has a masked one.
        if chunk.members is not None:
            masked = [None if rows[..., MASK].all() else rows for rows in chunk.members]
        else:
            for row in np.flatnonzero(chunk.rows[:, MASK] == 0).tolist():
                masked[row] = chunk.rows[row]
        self._has_notes = chunk.cursors.dtype == object
        epochs = chunk.rows[:, EPOCH].tolist()
        cursors = zip(*chunk.cursors.T.tolist(), strict=True)  # Lists would keep the garbage collector busy.
        self._entries = zip(items, cursors, epochs, masked, receipts_of(chunk.rows), strict=True)
        self._item_bytes = chunk.item_bytes

    def _loggable(self, item: Any) -> Any:
        """An item that cannot be saved is an error only if someone asks for a state."""
        try:
            return to_json(item)
        except TypeError as error:
            return ValueError(
                f"a one-shot stream cannot give its items again, so the state of {self._name} includes the "
                f"latest, but {error}. Map them to dicts, lists, strings, numbers and NumPy arrays first."
            )

    async def _take_checkpoint(self) -> None:
        started = time.perf_counter()
        if self._read > self._start.read:
            state = [await self._copied(self._fn.state_dict())]
            self._start = _Checkpoint(
                self._cursor, self._read, self._made, self._epoch, self._checksum, state
            )
        now = time.perf_counter()
        self._checkpoint_at = now + max((now - started) * _PAUSE_PER_SECOND, _LEAST_PAUSE)

    async def _copied(self, state: Any) -> Any:
        """As JSON. A large state is copied on a thread, unless the function's other tasks could change it."""
        started, convert = time.perf_counter(), partial(_as_json, self._fn, state)
        copies = []
        if self._is_large and not self._reads_in_tasks:
            with suppress(RuntimeError):  # Other code on the loop has resized a dict in the state.
                copies = [await in_thread(convert)]
        copies = copies or [convert()]
        self._is_large = time.perf_counter() - started > _TURN_SECONDS
        return copies[0]

    async def _give_turn(self) -> None:
        with self.waiting:
            await asyncio.sleep(0)
        self._turn_at = time.perf_counter() + _TURN_SECONDS

    async def outputs(self) -> AsyncGenerator[Any, None]:
        """Those that were not delivered before. Each adds to `places`, `epochs` and `receipts`."""
        for state in self._start.state:
            self._fn.load_state_dict(from_json(state))
        self._task, stream = asyncio.current_task(), self._fn(self)
        if not hasattr(stream, "__aiter__"):
            if inspect.iscoroutine(stream):
                stream.close()
            raise ValueError(f"{self._name} must be an `async def` that yields its items")
        try:
            self._is_running, read = True, self._read
            async for item in stream:
                self._is_running = False
                self._made += 1
                # Where other tasks read ahead, only the outputs themselves can tell the place.
                if self._reads_in_tasks and (self._replays or self._start.state):
                    self._checksum = (self._checksum + int(_hash(item) or "0", 16)) % 2**48
                receipt = self._receipt_of(item) if self._ledger.windows else NO_RECEIPT
                if self._made > self._count:
                    self.receipts.append(receipt)
                    self.places.append(self._place_of(item))
                    # What other tasks have read by now depends on timing, and draws must not.
                    self.epochs.append(self._first_epoch if self._reads_in_tasks else self._epoch)
                    yield item
                else:
                    self._ledger.settle([receipt])
                    if self._made == self._count:
                        self._check_arrival(self._place_of(item))
                del item
                if self._read == read and time.perf_counter() > self._turn_at:  # A read gives turns too.
                    await self._give_turn()
                self._is_running, read = True, self._read
        finally:
            if inspect.isasyncgen(stream):
                with anyio.move_on_after(_CLEANUP_SECONDS, shield=True):
                    await stream.aclose()
        if self._input_error:  # The function swallowed it, but the data did not end.
            raise self._input_error
        if self._made < self._count:
            raise self._misfit(f"it ended after {self._made} of the {self._count} items that were delivered")
        if self._attribution is not None:
            self._attribution.returned(read_all=self._ended)
        if self._holding is not None:
            self._holding.returned()

    def _receipt_of(self, output: Any) -> int:
        claim = NO_RECEIPT if self._holding is None else self._holding.yielded(output)
        if self._attribution is None:
            return claim
        receipt = self._attribution.yielded(output, reads_ahead=self._reads_in_tasks)
        if self._holding is not None:
            self._ledger.tie(receipt, claim)
        return receipt

    def _place_of(self, item: Any) -> _Place:
        # Rows of another length can end within the same input.
        length = 0 if self._made == self._read or item is self._last_item else _length(item)
        return _Place(
            self._made,
            self._start,
            self._needed,
            self._replays,
            self._unmasked,
            self._cursor,
            self._read,
            length,
            self._checksum,
            self._ended,
            self._name,
        )

    def _check_arrival(self, place: _Place) -> None:
        saved = self._note
        if saved and saved["place"] != place.place() and saved.get("checksum") != place.checksum:
            raise self._misfit(f"its item {self._count} is not the one that was delivered")

    def _misfit(self, why: str) -> ValueError:
        return ValueError(
            f"the state does not fit: {self._name} was replayed, and {why}. The stage, and the steps before "
            "it, must give the same items as when the state was saved."
        )


class UserStage(Restarting):
    def __init__(self, op: Stage, width: int, has_place: bool, seed: Keys) -> None:
        super().__init__(op.describe(), width, has_place, metered=True)
        self.op, self._seed = op, seed

    def checkpoint(self, context: Context) -> _Checkpoint:
        cursor, note = self.cursor_before(context), context.note or {"place": [0]}
        match note.get("checkpoint"), note.get("place"), self.op.initial:
            case [int(read), int(made), int(epoch), int(checksum), state, list(items)], list(), [_]:
                return _Checkpoint(cursor, read, made, epoch, checksum, [state], items.copy())
            case None, [int(read), *_], initial:
                if context.shared.replays:
                    return _Checkpoint(epoch=context.epoch, state=initial)
                return _Checkpoint(cursor, read, context.count, context.epoch, state=initial)
            case list(), _, []:
                raise ValueError(f"the state does not fit: it has a state of {self.name}, which takes none")
        raise ValueError(f"the state is damaged: the note of {self.name} is {note!r:.200}")

    async def run(self, inbox: Chunks, outbox: Chunks, context: Context) -> None:
        await context.previous_epoch()
        budget, position, tuner, counted = context.shared.budget, context.count, ChunkTuner(), 0.0
        with _exclusive(self.op.fn) if self.op.initial else nullcontext(self.op.fn) as fn:
            call = _Call(self, fn, inbox, context)
            feed = Feed(context, call.copier)
            async with helpers() as tasks:
                tasks.start_soon(lambda: feed.fill(feed.read_stream(call.outputs())))
                while items := await feed.take(
                    lambda: min(tuner.items, budget.most_items(tuner.item_bytes, 2))
                ):
                    chunk = numbered(items, self._seed, call.epochs[: len(items)], position)
                    chunk.cursors = column(call.places[: len(items)])[:, None]
                    chunk.rows[:, RECEIPT] = call.receipts[: len(items)]
                    del call.epochs[: len(items)], call.places[: len(items)], call.receipts[: len(items)]
                    tuner.observe(len(items), 0, chunk.item_bytes)
                    position += len(items)
                    seconds = max(feed.reading.seconds - call.waiting.seconds - counted, 0)
                    self.meter.add((len(items), seconds))
                    counted += seconds
                    await outbox.send(chunk)
                    del items, chunk
        context.shared.stage_returned(self.op)
