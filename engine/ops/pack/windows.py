"""What `pack` and `bucket` share where lengths are not known in advance: both arrange a window at a time.

A window ends at a count of items or of tokens, so the same input always gives the same windows. The cursor is
a count of outputs, and its note says where their window began. A resume makes that window again, and drops
the outputs that were delivered. A one-shot stream gives only what was not delivered, so nothing is dropped.
"""

import time
from abc import abstractmethod
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from headrace.batch import Rows, as_array
from headrace.formats.columns import Columns, Ints, to_samples
from headrace.ops.repeat import Restarting, has_place
from headrace.plan.planner import Planner
from headrace.plan.recipe import Op, Recipe
from headrace.runtime.chunk import Chunk, is_tensor
from headrace.runtime.cursor import Deferred, column, encode, number_of, reach
from headrace.runtime.graph import Chunks, Context
from headrace.runtime.ledger import Ledger
from headrace.stages.collation import narrowed
from headrace.steps import ColumnStep
from headrace.transforms.fields import AllocateColumn
from headrace.transforms.tokens import IGNORED

WINDOW = 16_384
_NO_TOKENS = np.empty(0, np.int64)


@dataclass(frozen=True)
class Windowed(Op):
    """An operation that reorders the items of a window by the length of a field."""

    field: Hashable
    pad_value: Any
    window: int
    """The most items in a window."""

    drops_samples = False  # `on_error` applies before the stage, where epochs are still whole.

    def padding(self, name: Hashable, dtype: np.dtype[Any]) -> Any:
        """One `pad_value` is a token, which would be wrong in a mask or in any other field."""
        given = self.pad_value if isinstance(self.pad_value, Mapping) else {self.field: self.pad_value}
        return given.get(name, IGNORED if name == "labels" and dtype.kind == "i" else 0)

    def add_stage(self, planner: Planner, step: "Documents", kind: "type[WindowStage]") -> None:
        if planner.batched:
            raise ValueError(f"{self.name} takes single items. Put it before batch, or flat_map the batches")
        planner.steps.append(step)
        planner.apply_error_policy()
        stage = kind(self, planner)
        planner.plan.cursor_width = 0
        planner.add(stage)
        planner.start_new_items()

    def resuming(self, recipe: Recipe, before: Sequence[Op]) -> str:
        earlier = (recipe := replace(recipe, operations=tuple(before))).resuming()
        how = "starts a new window" if recipe.one_shot else "makes one window again"
        return f"{earlier}; {self.describe()} {how}"


def as_numbers(value: Any) -> Any:
    """A tensor, or a list of numbers, as an array. Any other value is returned unchanged."""
    if is_tensor(type(value)):
        return as_array(value) if value.ndim else value
    if type(value) is not list or (value and not isinstance(value[0], int | float | np.number | np.bool_)):
        return value
    if (array := np.asarray(value) if value else _NO_TOKENS).dtype.kind not in "buif":
        return value
    return narrowed(array, "a list") if value and type(value[0]) is float else array


def has_tokens(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim > 0 and value.dtype.kind in "buif"


def tokens_of(value: Any, field: Hashable) -> Any:
    """The array that `field` holds. A null is an empty document."""
    if not has_tokens(tokens := _NO_TOKENS if value is None else as_numbers(value)):
        advice = ". Tokenise the text first" if isinstance(value, str | bytes) else ""
        raise ValueError(
            f"the field {field!r} must be an array or a list of numbers, not {value!r:.80}{advice}"
        )
    return tokens


class Documents(ColumnStep):
    """Checks each item and turns its lists into arrays, in the worker that made it."""

    light = True

    def __init__(self, op: Windowed) -> None:
        self.name, self._op = f"{op.name}(check)", op

    def apply(self, columns: Columns, rows: Rows, allocate: AllocateColumn | None) -> Columns:
        return list(map(self.document, to_samples(columns)))

    def document(self, item: Any) -> dict[Hashable, Any]:
        field = self._op.field
        if not isinstance(item, Mapping):
            return {field: tokens_of(item, field)}
        if field not in item:
            raise ValueError(f"the sample has no field {field!r}; its fields are {list(item)}")
        return {name: tokens_of(it, name) if name == field else as_numbers(it) for name, it in item.items()}


class Choice(NamedTuple):
    """Which arrays `pack` keeps. The first documents decide, so that all rows have the same fields."""

    packed: Sequence[Hashable] = ()
    left_out: Collection[str] = ()
    """The `repr` of each other array's name, which a state can hold."""
    dtypes: Mapping[Hashable, np.dtype[Any]] = {}
    """Without its dtype here, a field takes that of the documents that are packed together."""


class Spans(NamedTuple):
    """Items that wait for their window to fill, each with the span of its tokens that is still to go out."""

    items: Any
    """An array of objects."""
    rows: Rows
    starts: Ints
    sizes: Ints
    cursors: Any
    """An array of each item's cursor, as a tuple."""
    earlier: Any
    """Likewise, the cursor from which each item comes again."""

    def at(self, index: slice | Ints) -> "Spans":
        return Spans(*(part[index] for part in self))


def _joined(parts: Sequence[Spans]) -> Spans:
    return parts[0] if len(parts) == 1 else Spans(*map(np.concatenate, zip(*parts, strict=True)))


class WindowStage(Restarting):
    most_tokens: int
    """A window ends with the item that brings it to this many tokens."""
    least_tokens = 0
    """With fewer, a window goes on past its most items."""

    def __init__(self, op: Windowed, planner: Planner) -> None:
        super().__init__(op.describe(), planner.plan.cursor_width, has_place(planner.recipe), metered=True)
        self._field, self._most_items = op.field, op.window

    def admitted(self, spans: Spans, ledger: Ledger) -> Spans:
        """Those that enter a window."""
        return spans

    @abstractmethod
    async def arrange(
        self, window: Spans, progress: "Progress", context: Context, *, last: bool
    ) -> tuple[Chunk, Spans]:
        """The window's outputs, with no cursors, and the spans that still wait."""

    async def run(self, inbox: Chunks, outbox: Chunks, context: Context) -> None:
        ledger, cursor = context.shared.ledger, tuple(self.cursor_before(context))
        progress = Progress(self, context, cursor)
        held: list[Spans] = []
        items = tokens = 0
        skip = progress.skip

        async def close(window: Spans, *, last: bool) -> Spans:
            started = time.perf_counter()
            chunk, left = await self.arrange(window, progress, context, last=last)
            self.meter.add((len(chunk), time.perf_counter() - started))
            counts = progress.counts(window, left, len(chunk), last=last)
            ledger.drop(chunk.rows[: (delivered := len(chunk) - len(counts))])
            if len(counts):
                chunk = chunk[delivered:]
                await outbox.send(chunk.at(chunk.rows, counts[:, None]))
            return left

        async for chunk in inbox:
            if not len(chunk):
                continue
            spans, cursor = self._spans(chunk, cursor)
            spans = self.admitted(spans, ledger)
            if skip and len(spans.sizes):
                progress.check(skip < spans.sizes[0])
                spans.starts[0], spans.sizes[0], skip = skip, spans.sizes[0] - skip, 0
            held.append(spans)
            items, tokens = items + len(spans.sizes), tokens + int(spans.sizes.sum())
            del chunk, spans
            while tokens >= self.most_tokens or (items >= self._most_items and tokens >= self.least_tokens):
                waiting = _joined(held)
                most, least = waiting.sizes.cumsum().searchsorted([self.most_tokens, self.least_tokens]) + 1
                stop = min(most, max(self._most_items, least))
                held = [await close(waiting.at(slice(stop)), last=False), waiting.at(slice(stop, None))]
                items, tokens = (sum(map(measure, (it.sizes for it in held))) for measure in (len, np.sum))
                del waiting
        if items:
            await close(_joined(held), last=True)
        progress.check(progress.made >= context.count)

    def _spans(self, chunk: Chunk, cursor: tuple[Any, ...]) -> tuple[Spans, tuple[Any, ...]]:
        """Whole items, which follow `cursor`, and the last one's cursor."""
        items, cursors = chunk.items(), column([cursor, *map(tuple, chunk.cursors.tolist())])
        sizes = np.array([len(item[self._field]) for item in items], np.int64)
        spans = Spans(
            column(items), chunk.rows.copy(), np.zeros_like(sizes), sizes, cursors[1:], cursors[:-1]
        )
        return spans, cursors[-1]


class Progress:
    """Where the open window began, how many outputs came before it, and which fields those had."""

    def __init__(self, stage: WindowStage, context: Context, cursor: tuple[Any, ...]) -> None:
        self._name, self._count, self._replays = stage.name, context.count, context.shared.replays
        self._cursor, self._saved_place = cursor, None
        self.made, self.skip = self._count, 0
        """`skip` counts the tokens of the window's first item that went out with the window before."""
        self.choice = Choice()
        match context.note:
            case None:
                pass
            case {"made": int(made), "skip": int(skip), "place": list(place)} if (
                0 <= made < self._count and skip >= 0 and _are_strings(context.note.get("left_out", []))
            ):
                self.choice = Choice((), context.note.get("left_out", ()))
                if self._replays:
                    self.made, self.skip, self._saved_place = made, skip, place
            case note:
                raise ValueError(f"the state is damaged: the note of {self._name} is {note!r:.200}")

    def counts(self, window: Spans, left: Spans, outputs: int, *, last: bool) -> Any:
        """The cursors' entries for those of a window's outputs that were not delivered before."""
        end = window.cursors[-1]
        place = [len(window.sizes), int(window.sizes.sum()), outputs, *map(number_of, end)]
        self.check(self._saved_place in (None, place))
        start, rest = self._cursor, {"made": self.made, "skip": self.skip, "place": place}
        rest |= {"left_out": list(self.choice.left_out)} if self.choice.left_out else {}
        ended = self._name if last else None

        def note(_: int) -> Any:
            return {"from": encode(start), **rest, **reach(end, ended=ended)}

        numbers = range(max(self.made, self._count) + 1, self.made + outputs + 1)
        self._cursor, self.skip = (left.earlier[0], int(left.starts[0])) if len(left.sizes) else (end, 0)
        self.made, self._saved_place = self.made + outputs, None
        return column([Deferred(number, note) for number in numbers])

    def check(self, arrived: bool) -> None:
        if not arrived:
            raise ValueError(
                f"the state does not fit: {self._name} made its last window again, and got another. The "
                "steps before it must give the same items as when the state was saved."
            )


def _are_strings(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, str) for each in value)
