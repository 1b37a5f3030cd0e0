"""`pack`: documents laid side by side in rows of one length."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from headrace.batch import MASK, NO_SOURCE, RECEIPT, SOURCE
from headrace.formats.columns import Columns, Ints, Ragged
from headrace.formats.storage.extents import groups_of
from headrace.ops.pack.windows import (
    WINDOW,
    Choice,
    Documents,
    Progress,
    Spans,
    Windowed,
    WindowStage,
    has_tokens,
)
from headrace.plan.planner import Planner, namer_of
from headrace.plan.recipe import Op
from headrace.plan.text import call_text
from headrace.runtime.chunk import Chunk, bytes_per_item
from headrace.runtime.graph import Context
from headrace.runtime.ledger import Ledger
from headrace.runtime.lineage import branch, renumber
from headrace.runtime.waiting import in_thread
from headrace.stages.collation import native, padding_in
from headrace.transforms.fields import AllocateColumn
from headrace.transforms.tokens import sets_loss

if TYPE_CHECKING:
    from headrace.transforms.packing import Layout

# A window wastes about half a row, so it has many rows' worth of tokens. Very long rows get fewer.
_ROWS, _LEAST_ROWS, _MOST_TOKENS = 512, 32, 1 << 22
_NUMBERING = ("segment_ids", "position_ids")
_REMEDY = "Give every document the field, or leave it out with select."


@dataclass(frozen=True)
class Packing(Windowed):
    size: int
    """The length of a row."""
    how: str
    long: str

    name = "pack"

    @property
    def window_tokens(self) -> int:
        return min(_ROWS * self.size, max(_MOST_TOKENS, _LEAST_ROWS * self.size))

    def items_held(self, outputs: int) -> int:
        if self.how == "concat":  # A row waits until it is full, however short the documents are.
            return (outputs - 1) * self.size + max(self.window, self.size)
        return (outputs - 1) * min(self.window, self.size) + self.window

    def build(self, planner: Planner) -> None:
        self.add_stage(planner, _Packable(self), _Packer)
        planner.namers, planner.items_on, planner.borrowed = [namer_of(None)], None, False
        planner.may_have_tensors, planner.key_rules = False, planner.key_rules.branched().renumbered()

    def state_token(self, later: Sequence[Op]) -> str:
        return f"pack({self.size},{self.field},{self.how},{self.long},{self.window})"

    def describe(self) -> str:
        return call_text(
            "pack",
            str(self.size),
            field=None if self.field == "input_ids" else self.field,
            how=None if self.how == "best_fit" else self.how,
            long=None if self.long == "split" else self.long,
            pad_value=self.pad_value or None,
            window=None if self.window == WINDOW else self.window,
        )

    def used(self, lengths: Ints) -> Ints:
        """How many tokens of each document are packed."""
        return lengths if self.long == "split" else np.minimum(lengths, np.int64(self.size))

    def check_length(self, length: int) -> None:
        if self.long == "error" and length > self.size:
            raise ValueError(
                f"the document has {length} tokens, and a row holds {self.size}. "
                "Pass long='split' or long='truncate'"
            )

    def lay_out(self, lengths: Ints, taken: int = 0) -> "Layout":
        from headrace.transforms.packing import lay_out  # It loads Numba.

        return lay_out(np.ascontiguousarray(lengths, np.int64), self.size, self.how, taken)

    def choose(self, documents: Columns, left_out: Collection[str] = ()) -> Choice:
        """Pack the fields that mostly have a value for each token. Others may be as long only by chance."""
        lengths, packed, others = lengths_of(documents[self.field]), [], set(left_out)
        for name, column in documents.items():
            if name in _NUMBERING or repr(name) in others or (own := lengths_of(column)).max() < 0:
                continue
            if sets_loss(name) or 2 * (own == lengths).sum() > len(lengths):
                packed.append(name)
            else:
                others.add(repr(name))
        return Choice(packed, sorted(others))

    def rows(
        self, layout: "Layout", documents: Columns, choice: Choice, allocate: AllocateColumn | None = None
    ) -> Columns:
        """The rows of `layout`. For each field, `documents` has a `Ragged` column or a list of values."""
        from headrace.transforms.packing import fill, number

        def new(name: Hashable, dtype: Any, *axes: int) -> Any:
            shape = layout.rows, self.size, *axes
            return allocate((name,), shape, np.dtype(dtype)) if allocate else np.empty(shape, dtype)

        lengths, rows = lengths_of(documents[self.field]), {}
        firsts = lengths.cumsum() - lengths
        self._check_unpacked(documents, choice, lengths)
        for name in choice.packed:
            self._check_follows(name, column := documents.get(name, [None] * len(lengths)), lengths)
            values = _end_to_end(name, column, choice.dtypes.get(name))
            padding = padding_in(values.dtype, self.padding(name, values.dtype), f"the field {name!r}")
            rows[name] = new(name, native(values.dtype), *values.shape[1:])
            fill(rows[name], layout, values, firsts, padding)
        segments, positions = (rows.setdefault(name, new(name, np.int32)) for name in _NUMBERING)
        number(segments, positions, layout.sizes, layout.bounds)
        return rows

    def _check_follows(self, name: Hashable, column: Any, lengths: Ints) -> None:
        if not (same := (own := lengths_of(column)) == lengths).all():
            at = same.argmin()
            raise ValueError(
                f"cannot pack the field {name!r}: every document needs it as long as {self.field!r}, but one "
                f"of {lengths[at]} tokens has {own[at] if own[at] >= 0 else 'no'} values in it. {_REMEDY}"
            )

    def _check_unpacked(self, documents: Columns, choice: Choice, lengths: Ints) -> None:
        """Refuse a field that the first documents lacked, if it may have a value for each token."""
        for name, column in documents.items():
            if name in choice.packed or name in _NUMBERING or repr(name) in choice.left_out:
                continue
            own = lengths_of(column)
            if (own >= 0 if sets_loss(name) else own == lengths).any():
                raise ValueError(
                    f"cannot pack the field {name!r}: every document needs it, but the first ones lack it. "
                    + _REMEDY
                )


def lengths_of(column: Any) -> Ints:
    """With -1 for a value that is no array of numbers."""
    if isinstance(column, Ragged):
        return np.diff(column.bounds)
    return np.array([len(value) if has_tokens(value) else -1 for value in column], np.int64)


def by_field(documents: Sequence[dict[Hashable, Any]]) -> Columns:
    names = dict.fromkeys(name for document in documents for name in document)
    return {name: [document.get(name) for document in documents] for name in names}


def _end_to_end(name: Hashable, column: Any, dtype: np.dtype[Any] | None) -> Any:
    try:
        values = column.values[column.bounds[0] :] if isinstance(column, Ragged) else np.concatenate(column)
    except ValueError as error:
        raise ValueError(f"cannot pack the field {name!r}: its later axes differ ({error})") from None
    if dtype is not None and not np.can_cast(values.dtype, dtype):
        raise ValueError(
            f"cannot pack the field {name!r}: it is {dtype} in the first documents, which cannot hold the "
            f"{values.dtype} of a later one. Give every document the same dtype."
        )
    return values if dtype is None else values.astype(dtype, copy=False)


class _Packable(Documents):
    """Keeps only the arrays, so that a window holds no text."""

    _op: Packing

    def document(self, item: Any) -> dict[Hashable, Any]:
        document = super().document(item)
        self._op.check_length(len(document[self._op.field]))
        return {name: value for name, value in document.items() if has_tokens(value)}


class _Packer(WindowStage):
    summary = "pack: lays each window of documents out in rows"

    def __init__(self, op: Packing, planner: Planner) -> None:
        super().__init__(op, planner)
        self._op, self.most_tokens = op, op.window_tokens
        self.least_tokens = op.size if op.how == "concat" else 0

    def admitted(self, spans: Spans, ledger: Ledger) -> Spans:
        spans = spans._replace(sizes=self._op.used(spans.sizes))
        if not (real := (spans.rows[:, MASK] != 0) & (spans.sizes > 0)).all():
            ledger.drop(spans.rows[~real])
            spans = spans.at(np.flatnonzero(real))
        if not ledger.begun or not len(spans.sizes):
            return spans
        # An earlier run has delivered parts of some of a one-shot stream's items.
        items = zip(spans.rows[:, RECEIPT].tolist(), spans.sizes.tolist(), strict=True)
        parts = [(at, *part) for at, item in enumerate(items) for part in ledger.spans_left(*item)]
        numbers, receipts, starts, stops = np.array(parts, np.int64).reshape(-1, 4).T
        spans = spans.at(numbers)._replace(starts=starts, sizes=stops - starts)
        spans.rows[:, RECEIPT] = receipts
        return spans

    async def arrange(
        self, window: Spans, progress: Progress, context: Context, *, last: bool
    ) -> tuple[Chunk, Spans]:
        op, ledger = self._op, context.shared.ledger
        waits = op.how == "concat" and not last and window.sizes.sum() % op.size != 0
        layout, data = await in_thread(partial(self._rows, window, progress, waits))
        pieces = window.at(layout.documents)._replace(starts=layout.starts, sizes=layout.sizes)
        if ledger.windows:
            _share_receipts(pieces, layout.documents, ledger)
        bounds = layout.bounds[: len(layout.bounds) - waits]
        rows = pieces.rows[bounds[:-1]]
        branch(rows, pieces.starts[bounds[:-1]])
        renumber(rows, progress.made + np.arange(len(rows)))
        rows[:, SOURCE] = NO_SOURCE
        rows = ledger.joined(rows, np.split(pieces.rows, bounds[1:])[:-1] if ledger.windows else ())
        chunk = Chunk(rows, rows[:, :0], data, item_bytes=bytes_per_item(data, len(rows)))
        return chunk, pieces.at(np.arange(bounds[-1], len(pieces.sizes)))

    def _rows(self, window: Spans, progress: Progress, last_row_waits: bool) -> tuple["Layout", Columns]:
        layout = self._op.lay_out(window.sizes)
        layout = layout._replace(starts=layout.starts + window.starts[layout.documents])
        documents = by_field(window.items)
        if not progress.choice.packed:
            progress.choice = self._op.choose(documents, progress.choice.left_out)
        return layout, self._op.rows(layout.span(0, layout.rows - last_row_waits), documents, progress.choice)


def _share_receipts(pieces: Spans, documents: Ints, ledger: Ledger) -> None:
    """Give each piece of a document that was cut a receipt of its own."""
    cut = np.flatnonzero(np.bincount(documents)[documents] > 1)
    for own in map(cut.take, groups_of(documents[cut]).values()):
        spans = list(zip(pieces.starts[own], pieces.starts[own] + pieces.sizes[own], strict=True))
        pieces.rows[own, RECEIPT] = ledger.cut(int(pieces.rows[own[0], RECEIPT]), spans)
