"""`flat_map`: any number of items in the place of each."""

import itertools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from headrace.batch import KEY, MASK, NO_RECEIPT, RECEIPT, ROW_WIDTH, Rows
from headrace.ops.map import Function
from headrace.ops.repeat import replayable_sources
from headrace.plan.planner import Planner
from headrace.plan.recipe import Recipe
from headrace.runtime.chunk import ORIGINS, Chunk, bytes_per_item, rekey
from headrace.runtime.cursor import Reaching
from headrace.runtime.failure import Failure
from headrace.runtime.graph import Chunks, Context, Stage
from headrace.stages.transformer import Expand, ExpandBatches

_MOST_ITEMS = 1024  # In one chunk.


@dataclass(frozen=True)
class FlatMap(Function):
    name = "flat_map"

    def build(self, planner: Planner) -> None:
        self.add_call(planner, ExpandBatches if planner.batched else Expand, "flat_map")
        planner.flush()
        before = planner.built()
        maker = next((op for op in reversed(before.operations) if op.name not in ("map", "select")), None)
        remade = bool(getattr(maker, "initial", None))
        planner.add(Flatten(replayable_sources(before), remade=remade, hidden=hides_pieces(before)))
        planner.start_new_items()


def hides_pieces(before: Recipe) -> bool:
    """Whether a custom stage keeps the ledger from tracing new items back to a one-shot stream's items."""
    return any(op.name == "stage" and earlier.one_shot for op, earlier, _ in before.walk())


class Flatten(Stage):
    """Lays out the lists that `Expand` made. Within a list, the cursor is the previous item's and a count."""

    summary = "flat_map: lays out the new items"
    counts = True

    def __init__(self, replayable: list[bool], *, remade: bool, hidden: bool) -> None:
        """`replayable` is from `replayable_sources`. Items are `remade` on a resume by a stage with state.

        `hidden` is from `hides_pieces`.
        """
        super().__init__()
        self._replayable, self._remade, self._hidden = replayable, remade, hidden

    async def run(self, inbox: Chunks, outbox: Chunks, context: Context) -> None:
        before, delivered, ledger = context.cursor[:-1], context.count, context.shared.ledger
        async for chunk in inbox:
            lists = [[item] if type(item) is Failure else item for item in chunk.data]
            sources, gaps = _first_real_rows(chunk)
            if delivered and not self._comes_again(sources[0], context):
                if self._hidden and int(chunk.rows[0, RECEIPT]) not in ledger.begun:
                    raise ValueError(
                        "a one-shot stream cannot be replayed, and the state is partway through the items "
                        "that flat_map made of one output of a stage, so some would be repeated. Put "
                        "flat_map directly after a stage with state, or open the pipeline without this state."
                    )
                delivered = 0  # The ledger knows what came of an item in a one-shot stream's backlog.
            if delivered and gaps[0] and context.note is None:
                raise ValueError(
                    "the state counts the stand-ins for bad samples, which flat_map now leaves out"
                )
            delivered = min(delivered, len(lists[0]))  # The first release also counted a batch's padding.
            bounds = np.cumsum([0, *map(len, lists)])
            cursors = np.vstack([before or np.zeros_like(chunk.cursors[0]), chunk.cursors])
            item_bytes = chunk.weight // max(int(bounds[-1]), 1) + bytes_per_item([], 1)
            children = itertools.islice(itertools.chain.from_iterable(lists), delivered, None)
            receipts = ledger.split(chunk.rows, np.diff(bounds).tolist())
            if receipts is not None:
                ledger.settle(receipts[:delivered].tolist())
            for start in range(delivered, bounds[-1], _MOST_ITEMS):
                items = list(itertools.islice(children, _MOST_ITEMS))
                places = start + np.arange(len(items))
                parents = bounds.searchsorted(places, "right") - 1
                numbers, last = places - bounds[parents], places + 1 == bounds[parents + 1]
                rows = sources[parents]
                rekey(rows, numbers)
                if receipts is not None:
                    rows[:, RECEIPT] = receipts[places]
                flat = Chunk(rows, cursors[parents + last], item_bytes=item_bytes).holding(items)
                counts = np.where(last, 0, numbers + 1)
                if len(noted := np.flatnonzero((gaps[parents] | (cursors.dtype == object)) & ~last)):
                    counts = counts.astype(object)
                    counts[noted] = list(
                        map(Reaching, counts[noted], cursors[parents[noted] + 1], gaps[parents[noted]])
                    )
                flat = flat.counted(counts)
                if receipts is not None and (rows[:, RECEIPT] == NO_RECEIPT).any():
                    flat = flat.pick(np.flatnonzero(rows[:, RECEIPT] != NO_RECEIPT).tolist())
                if len(flat):
                    await outbox.send(flat)
            before, delivered = tuple(cursors[-1].tolist()), 0

    def _comes_again(self, row: Rows, context: Context) -> bool:
        """Whether the first item after a resume is the one that was being laid out."""
        if context.shared.replays or self._remade:
            return True
        return bool(self._replayable) and self._replayable[row[KEY] % ORIGINS]


def _first_real_rows(chunk: Chunk) -> tuple[Rows, NDArray[np.bool_]]:
    """The row that each item passes on, and whether it is a batch with a masked row before a real one."""
    rows, gaps = chunk.rows.copy(), np.zeros(len(chunk), bool)
    for at, members in enumerate(chunk.members or ()):
        real = np.flatnonzero(members[..., MASK])
        if len(real) and real[-1] >= len(real):
            rows[at], gaps[at] = members.reshape(-1, ROW_WIDTH)[real[0]], True
    return rows, gaps
