"""The program that every rank runs for `test_ranks.py`. It notes what it saw, and the tests judge that.

Usage: `rank_cases.py PART`, in the folder for the results. Starting torch is slow, so a part has many cases.
"""

import asyncio
import json
import os
import signal
import sys
import threading
import time
from datetime import timedelta
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import numpy as np
from thread_device import ThreadDevice

import headrace as hr

TIMEOUT = 3  # For the store, in the cases that wait for it.


def keep(n):
    return n % 6 != 1 and n % 4 != 3


def spread(n):
    return [100 * n + part for part in range(n % 3 + n % 2)]


async def most(items):
    async for n in items:
        if keep(n):
            yield n


def fragile(n):
    if n % 2 and 10 < n < 40:
        raise OSError("unreadable")
    return n


def shapes(rank=None, size=None, last="pad"):
    """Each shape that gives the ranks unequal counts. No item occurs twice in an epoch."""

    def shard(source):
        return hr.Pipeline(source).shard(rank, size, last=last)

    return {
        "filter": shard(range(61)).filter(keep, on="thread"),
        "flat_map": shard(range(31)).flat_map(spread, on="thread"),
        "stage": shard(range(61)).stage(most),
        "stream": shard(lambda: range(61)).filter(keep, on="thread"),
        "mix": hr.mix([shard(range(30)), shard(range(100, 130))], [2, 1], seed=3),
        "concat": hr.concat([shard(range(30)).stage(most), shard(range(100, 113))]),
        "shuffle": shard(range(60)).filter(keep, on="thread").shuffle(5),
        "empty rank": shard(range(60)).filter(lambda n: n % 6 == 5, on="thread"),
        "nothing": shard(range(9)).filter(lambda n: False, on="thread"),
    }


async def spread_slowly(n):
    await asyncio.sleep(0.01 * (n % 5 == 0))
    return spread(n) * keep(n)


def unordered(last="pad"):
    """Its order differs from run to run."""
    return hr.Pipeline(range(61)).shard(last=last).flat_map(spread_slowly, ordered=False).batch(3)


def step_of(batch, mask):
    return [batch.tolist(), mask.tolist()]


def trace(pipe, **options):
    with pipe.open(**{"workers": 0, **options}) as run:
        steps, states = [], [run.state_dict()]
        for batch in run:
            steps.append(step_of(batch, run.mask))
            states.append(json.loads(json.dumps(run.state_dict())))
            in_step()
            batch += 1000  # Padding must not show what the consumer did to an earlier batch.
    return steps, states


def in_step():
    """As a training step does, it waits for every rank."""
    dist.all_reduce(ONE)


def loader_of(pipe, **options):
    return hr.Loader(pipe, **{"workers": 1, "with_mask": True, "output": "numpy", **options})


def loop(steps):
    return [(step_of(*step), in_step())[0] for step in steps]


def uneven(first=0):
    return hr.Pipeline(range(first, first + 61)).shuffle().shard().filter(keep, on="thread").batch(3)


def failure(work):
    try:
        work()
    except (hr.Error, ValueError) as error:
        return f"{type(error).__name__}: {error}"
    return None


def whole_runs(notes):
    for last in ("pad", "drop"):
        for name, pipe in shapes(last=last).items():
            steps, states = trace(pipe.batch(3))
            notes[f"{name}, {last}"] = {
                "steps": steps,
                "threads": trace(pipe.batch(3), workers=2)[0] if name != "stream" else steps,
                "resumed": [trace(pipe.batch(3), state=state)[0] for state in states],
                "states": states,
            }
    skipping = hr.Pipeline(range(61)).shard().map(fragile, on="thread")
    notes["skip"] = trace(skipping.batch(2), on_error="skip")[0]
    notes["skip, filter"] = trace(skipping.filter(keep, on="thread").batch(2), on_error="skip")[0]
    cached = shapes()["filter"].batch(3).cache()
    notes["cached"] = [trace(cached)[0] for _ in range(2)]
    on_threads = hr.Pipeline(range(61)).shard().filter(keep, on="thread", ordered=False)
    notes["unordered"] = trace(on_threads.batch(3), workers=2)[0]
    for last in ("pad", "drop"):
        steps, states = trace(unordered(last))
        notes[f"unordered, {last}"] = [
            steps[:done] + trace(unordered(last), state=state)[0] for done, state in enumerate(states)
        ]
    with patch("headrace.memory.devices.open_device", return_value=(device := ThreadDevice())):
        with shapes()["filter"].batch(3).to_device("cuda").open(workers=1) as run:
            on_device = [(batch, run.mask) for batch in run]
        device.consumer.finish()
    notes["device"] = [step_of(batch.memory, mask) for batch, mask in on_device]
    notes["explain"] = uneven().explain()
    notes["too few"] = failure(lambda: trace(shapes(0, 5)["filter"]))
    notes["one-shot"] = trace(hr.Pipeline(iter(range(61))).shard().filter(keep, on="thread").batch(3))[0]

    large = shapes()["empty rank"].map(lambda n: {"x": np.full(10 << 20, n, np.uint8)}, on="thread").take(2)
    notes["large"] = [[int(batch["x"].max()), batch.mask.tolist()] for batch in large.batch(1).stage(passed)]


async def passed(items):
    async for item in items:
        yield item


def loaders(notes):
    pipe = hr.Pipeline(range(61)).shuffle().shard().filter(keep).batch(3)  # In a process, so it reads ahead.
    with loader_of(pipe) as loader:
        epochs = [loop(loader), loop(islice(loader, 2)), loop(loader)]
        loader.set_epoch(2)
        epochs.append(loop(loader))
        loop(islice(loader, len(epochs[0]) - 2))
        state = loader.state_dict()
        loader.load_state_dict(state)
        notes["loader"] = {"epochs": epochs, "resumed": loop(loader), "runs": []}
    notes["loader"]["runs"] = [trace(uneven(), epoch=epoch)[0] for epoch in range(4)]

    # The two recipes differ only in their data.
    with loader_of(uneven()) as train, loader_of(uneven(1000)) as validation:
        notes["nested"] = [(loop([step]), loop(validation)) for step in train]

    async def side_by_side():
        async def read(loader, delay):
            await asyncio.sleep(delay)
            async with loader:
                return [step_of(*step) async for step in loader]

        delays = (0, 0.2) if dist.get_rank() else (0.2, 0)
        return await asyncio.gather(*map(read, [loader_of(uneven()), loader_of(uneven(1000))], delays))

    notes["side by side"] = asyncio.run(side_by_side())


def troubles(notes):
    rank, store = dist.get_rank(), dist.distributed_c10d._get_default_store()
    size = dist.get_world_size()
    store.set_timeout(timedelta(seconds=TIMEOUT))

    async def slow():
        """Rank 1 blocks its loop for longer than the timeout, while the others' loops must stay free."""
        gaps, steps = [], 0

        async def tick():
            while True:
                await asyncio.sleep(0.01)
                gaps.append(steps)

        ticking = asyncio.create_task(tick())
        async with shapes(last="drop")["filter"].open(workers=0) as run:
            time.sleep((TIMEOUT + 1.5) * (rank == 1))
            async for _ in run:
                steps += 1
        ticking.cancel()
        return {"steps": steps, "ticks": len(gaps)}

    notes["slow"] = asyncio.run(slow())
    dist.barrier()

    with loader_of(uneven(), workers=0) as loader:
        list(loader)
        time.sleep((TIMEOUT + 1.5) * (rank == 1))
        notes["slow between loops"] = len(list(loader))
    dist.barrier()
    endless = shapes()["empty rank"].repeat().take(5)
    notes["empty epoch"] = failure(lambda: list(endless.open(workers=0)))

    def fails(n):
        return 1 / (rank != 1)

    notes["fails"] = failure(lambda: list(hr.Pipeline(range(9)).shard().filter(fails, on="thread").open()))
    dist.barrier()
    last_fails = (
        hr.Pipeline(range(9)).shard(last="drop").filter(lambda _: 1 / (rank != size - 1), on="thread")
    )
    notes["fails, drop"] = failure(lambda: list(last_fails.open()))
    dist.barrier()
    notes["epochs"] = failure(lambda: list(shapes()["stage"].open(epoch=rank)))
    dist.barrier()


def never_arrives(notes):
    if dist.get_rank() != 1:
        notes["absent"] = failure(lambda: list(shapes()["flat_map"].open(workers=0)))
    dist.barrier()


def keys():
    dist.barrier()
    found = dist.distributed_c10d._get_default_store().num_keys()
    dist.barrier()
    return found


def many(notes):
    before = keys()
    whole_runs(notes)
    loaders(notes)
    troubles(notes)
    notes["new keys"] = keys() - before
    never_arrives(notes)
    notes["threads"] = [each.name for each in threading.enumerate() if each.name == "headrace ranks"]


def killed(notes):
    """Each rank saves its states in the last steps, where some pad. Then rank 1 is killed."""
    for name, pipe in shapes().items():
        unbroken = trace(pipe.batch(3))[0]
        with loader_of(pipe.batch(3), workers=0) as loader:
            steps = loop(islice(loader, max(len(unbroken) - 1, 0)))
            notes[name] = {"unbroken": unbroken, "steps": steps, "state": loader.state_dict()}
    with loader_of(unordered(), workers=0) as loader:
        notes["unordered"] = {"steps": loop(islice(loader, 3)), "state": loader.state_dict()}
    save("killed", notes)
    for _ in loader_of(uneven()):
        in_step()
        if dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)


def resumed(notes):
    saved = json.loads(Path(f"killed{dist.get_rank()}.json").read_text())
    for name, pipe in shapes().items():
        with loader_of(pipe.batch(3), workers=0, state=saved[name]["state"]) as loader:
            notes[name] = loop(loader)
    with loader_of(unordered(), workers=0, state=saved["unordered"]["state"]) as loader:
        notes["unordered"] = loop(loader)


def dies(notes):
    """With no launcher to end the others, and with the store in rank 0."""
    store = dist.distributed_c10d._get_default_store()
    notes["whole"] = len(list(shapes(last="drop")["filter"].open(workers=0)))
    dist.barrier()
    store.set_timeout(timedelta(seconds=TIMEOUT))

    def deadly(n):
        if n > 20 and dist.get_rank() == 1:
            time.sleep(0.5)
            os.kill(os.getpid(), signal.SIGKILL)
        return True

    notes["dead"] = failure(lambda: list(hr.Pipeline(range(60)).shard().filter(deadly).open(workers=0)))


def dies_between_loops(notes):
    dist.distributed_c10d._get_default_store().set_timeout(timedelta(seconds=TIMEOUT))
    with loader_of(uneven(), workers=0) as loader:
        loop(loader)
        if dist.get_rank() == 1:
            time.sleep(0.5)
            os.kill(os.getpid(), signal.SIGKILL)
        notes["dead"] = failure(lambda: list(loader))


def random_recipes(notes):
    """The test has drawn them, and has an interpreter for them."""
    from test_recipes import build
    from test_recipes import trace as items_and_states

    for name, (kind, length, steps, last) in json.loads(Path("recipes.json").read_text()).items():
        pipe = build(kind, length, [("shard", dist.get_rank(), dist.get_world_size(), last), *steps])
        items, states = items_and_states(pipe, workers=0)
        notes[name] = [items, [items_and_states(pipe, workers=0, state=state)[0] for state in states[::-2]]]


def save(part, notes):
    Path(f"{part}{dist.get_rank()}.json").write_text(json.dumps(notes))


if __name__ == "__main__":
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    ONE = torch.zeros(1)
    globals()[sys.argv[1]](found := {})
    save(sys.argv[1], found)
    dist.destroy_process_group()
