"""`pack` on a source that knows its lengths: the rows are an indexed source of their own.

The documents are divided into windows once, for all epochs. The number of rows in a window depends only on
its documents' lengths, and not on their order, so every epoch has the same length. A shuffle before `pack`
deals each window's documents out anew in each epoch, and then shuffles the rows with the windows for blocks.
Those blocks have the source's lanes, so ranks do not decode each other's row groups.

Saved states point into these windows, so they must not change.
"""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, takewhile
from typing import TYPE_CHECKING, Any, NamedTuple, Self, cast

import numpy as np

from headrace.batch import EPOCH, ID, Rows
from headrace.formats.access import FileAccess, FileStamps
from headrace.formats.columns import Columns, Ints, Ragged, to_samples
from headrace.formats.errors import FormatError
from headrace.formats.paths import digest
from headrace.formats.source import (
    Ids,
    Source,
    blocks_of,
    is_copied,
    keeps_samples,
    knows_lengths,
    overrides,
    promises,
)
from headrace.formats.storage.blocks import Blocks
from headrace.ops.pack.rows import Packing, by_field, lengths_of
from headrace.ops.pack.windows import Choice, as_numbers, has_tokens, tokens_of
from headrace.ops.permutations import permute
from headrace.ops.repeat import Repeat
from headrace.ops.sample import Sample
from headrace.ops.shuffle import Shuffle
from headrace.ops.slice import Skip, Take
from headrace.ops.source import Indexed
from headrace.plan.planner import Planner
from headrace.plan.recipe import Op, OrderOp, Recipe
from headrace.runtime.failure import Failure, describe
from headrace.runtime.order import Order
from headrace.stages.parser import Parse
from headrace.transforms.fields import AllocateColumn
from headrace.transforms.random import derive, salt_of

if TYPE_CHECKING:
    from headrace.transforms.packing import Layout

_WINDOWS_IN_LANE = 16  # Windows of small blocks shrink to give a lane this many, but not below _LEAST_ROWS.
_LEAST_ROWS = 32
_MOST_MERGED = 4  # A window has at most this many times the blocks that the source mixes at once.
_CONCAT_RUN = 8  # Under "concat" a window's last row ends in the next, so runs of windows stay together.
_EXAMINED = 32  # This many documents show which fields have a value for each token.
_EXAMINED_WINDOWS = 8  # Where a window's first documents are all bad, a later window is tried.
_TOKEN_BYTES = 16  # In a row: the token, its segment and its position.


def indexed_pack(before: Recipe, op: Packing) -> Recipe | None:
    """An indexed recipe for `before` and then `op`, or None if an epoch's documents are not known in advance.

    They are not if they differ by rank or by epoch, as after `shard` or after `shuffle().take(n)`.
    """
    source, operations = before.source, before.operations
    if not knows_lengths(source) or overrides(source, "__getitem__"):
        return None
    chosen = tuple(takewhile(_chooses_once, operations))
    shuffles = tuple(takewhile(_is_shuffle, operations[len(chosen) :]))
    repeats = operations[len(chosen) + len(shuffles) :]
    # Each pass is packed by itself, which under "concat" would leave a row unfilled.
    if not all(isinstance(each, Repeat) and op.how != "concat" for each in repeats):
        return None
    kind = _FixedRows if promises(source, "stateless") and promises(source, "immutable") else PackedRows
    rows = kind(source, op, chosen, before.seed, shuffled=bool(shuffles))
    return Recipe(
        _PackedStart(rows, before.start.on), before.seed, (_RowShuffle(None),) * bool(shuffles) + repeats
    )


def _chooses_once(op: Op) -> bool:
    return isinstance(op, Take | Skip) or (isinstance(op, Sample) and not callable(op.indices))


def _is_shuffle(op: Op) -> bool:
    return isinstance(op, Shuffle) and op.buffer is None


class _RowShuffle(Shuffle):
    def describe(self) -> str:
        return ""  # The start shows the shuffle where it was written.


class _PackedStart(Indexed):
    def build(self, planner: Planner) -> None:
        super().build(planner)
        [parse] = planner.steps
        assert isinstance(parse, Parse)
        reader = cast(PackedRows, parse._source)
        reader.widen_cache()
        if reader.blocks().lanes > 1 and parse.window_rows < math.inf:
            # `window_rows` bounds the chunks. Small ones would mostly wait for another thread's new block.
            parse = parse.replace(by_blocks=False)
        planner.steps = [_ParseRows(reader, parse._waits, self.on, reads=False).replace(**vars(parse))]

    def describe_start(self, seed: int) -> str:
        rows: PackedRows = self.source
        operations = (*rows.chosen, *[Shuffle(None)] * rows.shuffled, rows.op)
        return str(Recipe(Indexed(rows.documents, self.on), seed, operations))


class _ParseRows(Parse):
    """Unlike `parse`, it knows each row's epoch, and writes into the batch."""

    _source: "PackedRows"

    def apply(self, columns: Columns, rows: Rows, allocate: AllocateColumn | None) -> Columns:
        return self._source.rows(rows[:, ID], rows[:, EPOCH] * (not self.cached), allocate)


@dataclass(frozen=True)
class _Documents:
    """The documents that are packed, in the order in which they are divided into windows."""

    lengths: Any
    """Of every document of the source."""
    chosen: Ints | None
    """Their ids, unless they are all the source's."""
    mixed_by: Any
    """The key of a permutation of them, if there is one."""

    def __len__(self) -> int:
        return len(self.lengths if self.chosen is None else self.chosen)

    def ids(self, start: int, stop: int) -> Ints:
        places = np.arange(start, stop)
        if self.mixed_by is not None and start < stop:
            places = permute(self.mixed_by, np.zeros_like(places), places, len(self))
        return places if self.chosen is None else self.chosen[places]


class _Plan(NamedTuple):
    documents: _Documents
    cuts: Ints
    """Each window's first place among the documents, and then their number."""
    offsets: Ints
    """Where each window starts if all the rows are laid end to end, in tokens, and then the end."""
    blocks: Blocks
    """The rows that start in each window."""
    spread: int
    """The rows' blocks need this many times the cache that the source's own do."""
    token: str
    choice: Choice


class PackedRows(Source):
    """The packed rows of a source that has `list_lengths`."""

    fresh_columns = True

    def __init__(
        self, documents: Source, op: Packing, chosen: Sequence[Op], seed: int, *, shuffled: bool
    ) -> None:
        """`chosen` are the order operations that choose the documents."""
        self.documents, self.op, self.chosen, self.shuffled = documents, op, chosen, shuffled
        self._seed = seed if shuffled else 0

    def __len__(self) -> int:
        if len(self._plan.documents.lengths) != len(self.documents):  # A source of the user's may grow.
            del self._plan
        _ = self._file_access  # The planner looks for URLs there.
        return int(self._plan.blocks.starts[-1])

    @cached_property
    def _plan(self) -> _Plan:
        op, count = self.op, len(self.documents)
        lengths, blocks, chosen = self._lengths(count), blocks_of(self.documents), self._chosen_ids(count)
        if blocks is not None and chosen is not None and self.shuffled:
            chosen = np.sort(chosen)
        scattered = chosen is not None and (np.diff(chosen) < 0).any()
        if blocks is None or len(blocks.starts) - 1 <= blocks.window or scattered:
            documents = _Documents(lengths, chosen, self._key(0) if self.shuffled else None)
            division = _divide_evenly(op, op.used(lengths if chosen is None else lengths[chosen]))
        else:
            documents = _Documents(lengths, chosen, None)
            division = _divide_by_blocks(op, documents, blocks)
        tokens, spans = [], []
        for start, stop in pairwise(division.cuts.tolist()):
            used = op.used(lengths[documents.ids(start, stop)])
            tokens.append(int(used.sum(dtype=np.int64)))
            spans.append(tokens[-1] if op.how == "concat" else op.lay_out(used).rows * op.size)
        offsets = np.cumsum([0, *spans])
        rows = Blocks(-(-offsets // op.size), division.window, division.lanes, division.groups)
        token = digest(rows.token().encode(), division.cuts.tobytes(), np.array(tokens, np.int64).tobytes())
        choice = self._choice(_Documents(lengths, chosen, None), division.cuts, np.flatnonzero(tokens))
        return _Plan(documents, division.cuts, offsets, rows, division.spread, token, choice)

    def _choice(self, documents: _Documents, cuts: Ints, windows: Ints) -> Choice:
        """The first good documents of these windows decide, unless the format has no other array."""
        source, op = self.documents, self.op
        if source._list_fields() == [op.field] and keeps_samples(source):
            return Choice([op.field])
        reader = source._for_reading(in_order=True) if is_copied(source) else source
        try:
            for window in windows[:: len(windows) // _EXAMINED_WINDOWS + 1].tolist():
                ids = documents.ids(*cuts[window : window + 2].tolist())
                ids = ids[documents.lengths[ids] > 0][:_EXAMINED]
                lengths = documents.lengths[ids].astype(np.int64)
                ids = np.unique(ids[lengths.cumsum() - lengths < op.window_tokens])
                if found := by_field(_good_documents(reader, ids, op.field)):
                    choice = op.choose(found)
                    return choice._replace(dtypes={name: _dtype_of(found[name]) for name in choice.packed})
        finally:
            if reader is not source:
                reader._end_reading()
        return Choice([op.field])

    def _lengths(self, count: int) -> Any:
        field: Any = self.op.field
        lengths = np.asarray(self.documents.list_lengths(field))
        if lengths.shape != (count,) or (count and (lengths.dtype.kind not in "iu" or lengths.min() < 0)):
            raise ValueError(
                f"to pack, {type(self.documents).__name__}.list_lengths({field!r}) must give a length for "
                f"each of its {count} samples, not {lengths!r:.200}"
            )
        return lengths

    def _chosen_ids(self, count: int) -> Ints | None:
        order = Order(count, self._key(0))
        for each in self.chosen:
            assert isinstance(each, OrderOp)
            order = each.fold(order, lambda _: self._key(0), None)
        positions = np.arange(order.length or 0) if self.chosen else None
        return None if positions is None else order.rows(np.zeros_like(positions), positions)[:, ID].copy()

    def _key(self, salt: int) -> Any:
        return derive(derive(self._seed, salt_of("Pack")), salt)

    def _window(self, key: tuple[int, int]) -> Ragged:
        """A window's layout in an epoch. A row has the id, the start and the size of each of its pieces."""
        (epoch, window), plan = key, self._plan
        ids = plan.documents.ids(*plan.cuts[window : window + 2].tolist())
        if self.shuffled:
            ids = ids[derive(derive(self._key(epoch + 1), window), np.arange(len(ids))).argsort()]
        taken = int(plan.offsets[window]) % self.op.size
        layout = self.op.lay_out(self.op.used(plan.documents.lengths[ids]), taken)
        pieces = np.column_stack([ids[layout.documents], layout.starts, layout.sizes])
        return Ragged(pieces.ravel(), 3 * layout.bounds)

    def _layout_of(self, ids: Ids, epochs: Ints) -> tuple["Layout", Ints]:
        """That of these rows, and each piece's window. Under "concat", a row may reach into several."""
        from headrace.formats.gathering import gather_rows  # These load Numba.
        from headrace.transforms.packing import Layout

        offsets, size, cache = self._plan.offsets, self.op.size, self._block_cache
        ends = np.minimum((ids + 1) * size, offsets[-1])
        places, windows = _ranges(offsets.searchsorted(ids * size, "right") - 1, offsets.searchsorted(ends))
        filled = offsets[windows] < offsets[windows + 1]
        places, windows = places[filled], windows[filled]
        numbers: dict[tuple[int, int], int] = {}
        keys = zip(epochs[places].tolist(), windows.tolist(), strict=True)
        which = np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)
        layouts = dict(cache.each(numbers, self._window, 2 * cache.capacity(self._plan.blocks)))
        pieces = gather_rows([layouts[key] for key in numbers], which, ids[places] - offsets[windows] // size)
        (documents, starts, sizes), bounds = pieces.values.reshape(-1, 3).T.copy(), pieces.bounds // 3
        layout = Layout(documents, starts, sizes, bounds[places.searchsorted(np.arange(len(ids) + 1))])
        return layout, windows.repeat(np.diff(bounds))

    def rows(self, ids: Ids, epochs: Ints, allocate: AllocateColumn | None = None) -> Columns:
        layout, windows = self._layout_of(ids, epochs)
        wanted, pieces, numbers = np.unique(layout.documents, return_index=True, return_inverse=True)
        # Windows are read in order of first use, so that a cache keeps the blocks that the next rows need.
        _, firsts, which = np.unique(windows, return_index=True, return_inverse=True)
        order = firsts[which[pieces]].argsort(kind="stable")
        wanted, numbers = wanted[order], order.argsort()[numbers]
        try:
            documents = self._read(wanted)
        except Exception as error:
            if len(ids) == 1 and not Failure(error, "pack").fatal:
                self._name_bad_document(wanted)
            raise
        return self.op.rows(layout._replace(documents=numbers), documents, self._plan.choice, allocate)

    def _read(self, ids: Ids) -> dict[Hashable, Any]:
        """The documents, as `Packing.rows` takes them."""
        found = _columns_of(self.documents, ids, field := self.op.field)
        lengths, promised = lengths_of(found[field]), self._plan.documents.lengths[ids]
        if not np.array_equal(lengths, promised):  # The kernel would read past the documents.
            raise ValueError(f"{field!r} has {lengths} tokens, where list_lengths gave {promised}")
        self.op.check_length(int(lengths.max()))
        return found

    def _name_bad_document(self, ids: Ids) -> None:
        for id in ids.tolist():
            try:
                self._read(np.array([id]))
            except Exception as error:
                key = self.documents.key(id)
                raise FormatError(
                    f"{key if isinstance(key, str) else f'sample {key}'}: {describe(error)}"
                ) from error

    def parse(self, records: Sequence[bytes], ids: Ids) -> Columns:
        return self.rows(ids, np.zeros_like(ids))

    def key(self, index: int) -> str:
        return f"packed row {index}"

    def weigh(self, ids: Ids) -> Ints:
        return np.full(len(ids), _TOKEN_BYTES * self.op.size)

    def blocks(self) -> Blocks:
        return self._plan.blocks

    def fingerprint(self) -> str:
        steps = " ".join(op.state_token(()) for op in (*self.chosen, self.op))
        return f"{steps} {self._plan.token} {self.documents.fingerprint()}".strip()

    def data_files(self) -> Iterable[str]:
        return self.documents.data_files()

    @cached_property
    def _file_access(self) -> FileAccess:
        return self.documents._file_access

    def _file_stamps(self) -> FileStamps:
        return self.documents._file_stamps()._replace(files_of=None)

    def _for_reading(self, *, in_order: bool) -> Self:
        reader = super()._for_reading(in_order=in_order)
        if is_copied(self.documents):
            reader.documents = self.documents._for_reading(in_order=in_order)
        return reader

    def widen_cache(self) -> None:
        """Have a reader keep the source's blocks for the lanes that it reads."""
        if blocks_of(self.documents) is not None:
            lanes = self._block_cache.lanes or self._plan.blocks.lanes
            self.documents._block_cache.lanes = lanes * self._plan.spread

    def _end_reading(self) -> None:
        super()._end_reading()
        if is_copied(self.documents):
            self.documents._end_reading()


class _FixedRows(PackedRows):
    stateless = immutable = fresh_columns = True


class _Division(NamedTuple):
    """The windows, as `_Plan.cuts`, and how a shuffle takes them, as for `Blocks`."""

    cuts: Ints
    window: int = 4
    lanes: int = 1
    groups: Ints | None = None
    spread: int = 1


def _divide_evenly(op: Packing, lengths: Any) -> _Division:
    count = max(int(lengths.sum(dtype=np.int64)) // op.window_tokens, -(-len(lengths) // op.window), 1)
    return _Division(np.arange(count + 1) * len(lengths) // count)


def _divide_by_blocks(op: Packing, documents: _Documents, blocks: Blocks) -> _Division:
    """A window is one block, or neighbours that together have enough tokens to fill their rows well."""
    starts = blocks.starts if documents.chosen is None else documents.chosen.searchsorted(blocks.starts)
    lengths = (op.used(documents.lengths[documents.ids(*span)]) for span in pairwise(starts.tolist()))
    tokens = [int(each.sum(dtype=np.int64)) for each in lengths]
    enough = op.window_tokens // 2
    if blocks.lanes > 1:
        enough = min(enough, max(sum(tokens) // (_WINDOWS_IN_LANE * blocks.lanes), _LEAST_ROWS * op.size))
    firsts, cuts, held, merged, widest = set(blocks.group_starts.tolist()), [0], 0, 0, 1
    for stop, count in enumerate(tokens, 1):
        held, merged = held + count, merged + (count > 0)
        # A window that starts within a group ends with it, or the groups would be chained into one.
        ends_group = stop in firsts and cuts[-1] not in firsts
        if held >= enough or merged == _MOST_MERGED * blocks.window or ends_group or stop == len(tokens):
            cuts.append(stop)
            held, merged, widest = 0, 0, max(widest, merged)
    window, spills = max(blocks.window // widest, 1), op.how == "concat"
    groups = [at for at, block in enumerate(cuts[:-1]) if block in firsts][:: _CONCAT_RUN if spills else 1]
    spread = -(-window * widest // blocks.window) * (1 + spills)
    return _Division(starts[cuts], window, blocks.lanes, np.array([*groups, len(cuts) - 1]), spread)


def _ranges(starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
    """These ranges end to end: for each value the number of its range, and the values."""
    counts = stops - starts
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) + (stops - counts.cumsum())[owners]


def _columns_of(source: Source, ids: Ids, field: Hashable) -> dict[Hashable, Any]:
    columns = source._parse_for_batch(source.read(source.locate(ids)), ids)
    columns = columns if isinstance(columns, dict) else by_field(to_samples(columns))
    if field not in columns:
        raise ValueError(f"the sample has no field {field!r}; its fields are {list(columns)}")
    found = {name: _as_ragged(it) for name, it in columns.items() if not isinstance(it, dict | tuple)}
    if not isinstance(found.get(field), Ragged):
        found[field] = [tokens_of(value, field) for value in to_samples(columns[field])]
    return found


def _good_documents(source: Source, ids: Ids, field: Hashable) -> list[dict[Hashable, Any]]:
    """Those that can be read. The run meets the bad ones too, and names them."""
    try:
        columns = _columns_of(source, ids, field)
    except Exception as error:
        if Failure(error, "pack").fatal:
            raise
        halves = np.array_split(ids, 2) if len(ids) > 1 else []
        return [document for half in halves for document in _good_documents(source, half, field)]
    return to_samples({name: list(column) for name, column in columns.items()})


def _dtype_of(values: list[Any]) -> np.dtype[Any]:
    return np.result_type(*{value.dtype for value in values if has_tokens(value)})


def _as_ragged(column: Any) -> Any:
    """A column as a `Ragged` if it is one array of numbers, and else as a list."""
    if isinstance(column, np.ndarray) and column.ndim > 1 and column.dtype.kind in "buif":
        values = column.reshape(len(column) * column.shape[1], *column.shape[2:])
        return Ragged(values, np.arange(len(column) + 1) * column.shape[1])
    return column if isinstance(column, Ragged) else list(map(as_numbers, column))
