"""`flat_map`: any number of items in the place of each."""

import itertools
from dataclasses import dataclass

import numpy as np

from headrace.batch import RECEIPT
from headrace.ops.map import Function
from headrace.plan.planner import Planner
from headrace.runtime.chunk import Chunk, bytes_per_item, rekey
from headrace.runtime.failure import Failure
from headrace.runtime.graph import Chunks, Context, Stage
from headrace.stages.transformer import Expand

_MOST_ITEMS = 1024  # In one chunk.


@dataclass(frozen=True)
class FlatMap(Function):
    name = "flat_map"

    def build(self, planner: Planner) -> None:
        self.add_call(planner, Expand, "flat_map")
        planner.flush()
        planner.add(Flatten())
        planner.start_new_items()


class Flatten(Stage):
    """Lays out the lists that `Expand` made. Within a list, the cursor is the previous item's and a count."""

    summary = "flat_map: lays out the new items"
    counts = True

    async def run(self, inbox: Chunks, outbox: Chunks, context: Context) -> None:
        before, delivered = context.cursor[:-1], context.replayed
        ledger = context.shared.ledger
        async for chunk in inbox:
            lists = [[item] if type(item) is Failure else item for item in chunk.data]
            bounds = np.cumsum([0, *map(len, lists)])
            cursors = np.vstack([before or np.zeros_like(chunk.cursors[0]), chunk.cursors])
            item_bytes = chunk.weight // max(int(bounds[-1]), 1) + bytes_per_item([], 1)
            children = itertools.islice(itertools.chain.from_iterable(lists), delivered, None)
            if (receipts := ledger.split(chunk.rows, np.diff(bounds).tolist())) is not None:
                ledger.settle(receipts[:delivered].tolist())
            for start in range(delivered, bounds[-1], _MOST_ITEMS):
                items = list(itertools.islice(children, _MOST_ITEMS))
                places = start + np.arange(len(items))
                parents = bounds.searchsorted(places, "right") - 1
                numbers, last = places - bounds[parents], places + 1 == bounds[parents + 1]
                rows = chunk.rows[parents]
                rekey(rows, numbers)
                if receipts is not None:
                    rows[:, RECEIPT] = receipts[places]
                flat = Chunk(rows, cursors[parents + last], item_bytes=item_bytes).holding(items)
                await outbox.send(flat.counted(np.where(last, 0, numbers + 1)))
            before, delivered = tuple(cursors[-1].tolist()), 0
