"""Pipelines whose states, as the first release saved them, are in data/states_v1_stages.json.

Each entry has the state after `count` items, and the next items as the release gave them.
"""

import headrace as hr


async def pairs(items):
    previous = None
    async for item in items:
        if previous is not None:
            yield [previous, item]
        previous = item


class Totals:
    total = 0

    async def __call__(self, items):
        async for item in items:
            self.total += item
            yield self.total

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def fragile(n):
    return n if n != 1 else 1 / 0


TEN = hr.Pipeline(range(10), seed=4)
# Each has its pipeline, the count, and how many of the next items are kept.
RELEASED = {
    "stage": (TEN.shuffle().repeat(2).stage(pairs), 12, 7),
    "stage with state": (TEN.shuffle().stage(Totals()), 4, 6),
    "stage after padding": (TEN.shuffle().shard(2, 3).repeat(4).stage(pairs), 8, 2),
    "shuffle after repeat": (TEN.repeat(500).shuffle(7), 3000, 20),
    "flat_map within padding": (TEN.batch(8, last="pad").repeat(2).flat_map(list), 16 - 3, 0),
    "flat_map after a stand-in": (TEN.map(fragile).batch(5).flat_map(list), 3, 7),
}
