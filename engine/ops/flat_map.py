"""`flat_map`: any number of items in the place of each."""

import itertools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from headrace.batch import MASK, NO_RECEIPT, RECEIPT, ROW_WIDTH, Rows
from headrace.ops.map import Function
from headrace.ops.repeat import has_place
from headrace.plan.planner import Planner
from headrace.runtime.chunk import Chunk, bytes_per_item
from headrace.runtime.cursor import Reaching
from headrace.runtime.failure import Failure
from headrace.runtime.graph import Chunks, Context, Stage
from headrace.runtime.lineage import branch
from headrace.stages.transformer import Expand, ExpandBatches

_MOST_ITEMS = 1024  # In one chunk.


@dataclass(frozen=True)
class FlatMap(Function):
    name = "flat_map"

    def build(self, planner: Planner) -> None:
        self.add_call(planner, ExpandBatches if planner.batched else Expand, "flat_map")
        planner.flush()
        planner.add(Flatten(has_place=has_place(planner.built())))
        planner.start_new_items()
        planner.key_rules = planner.key_rules.branched()


class Flatten(Stage):
    """Lays out the lists that `Expand` made. Within a list, the cursor is the previous item's and a count."""

    summary = "flat_map: lays out the new items"
    counts = True

    def __init__(self, *, has_place: bool) -> None:
        super().__init__()
        self._has_place = has_place

    async def run(self, inbox: Chunks, outbox: Chunks, context: Context) -> None:
        # After a one-shot stream, the ledger knows which new items were delivered.
        before, delivered, ledger = context.cursor[:-1], context.replayed, context.shared.ledger
        if delivered != context.count and self._has_place:
            context.shared.progress.require("the new items of flat_map that were delivered")
        async for chunk in inbox:
            lists = [[item] if type(item) is Failure else item for item in chunk.data]
            sources, gaps = _first_real_rows(chunk)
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
                branch(rows, numbers)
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


def _first_real_rows(chunk: Chunk) -> tuple[Rows, NDArray[np.bool_]]:
    """The row that each item passes on, and whether it is a batch with a masked row before a real one."""
    rows, gaps = chunk.rows.copy(), np.zeros(len(chunk), bool)
    for at, members in enumerate(chunk.members or ()):
        real = np.flatnonzero(members[..., MASK])
        if len(real) and real[-1] >= len(real):
            rows[at], gaps[at] = members.reshape(-1, ROW_WIDTH)[real[0]], True
    return rows, gaps
