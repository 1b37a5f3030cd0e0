"""`ordered=False` delivers items as their calls end, and resumes with nothing lost or repeated."""

import asyncio
import itertools
import json
import random
import threading
import time

import numpy as np
import pytest
from running import collect
from watching import DEADLINE, at_rest, eventually

import headrace as hr
from headrace import transforms as T

JITTER = random.SystemRandom()


async def jumble(item):
    for _ in range(JITTER.choice([0, 1, 3, 30])):
        await asyncio.sleep(0)
    return item


async def split(number):
    return [10 * await jumble(number) + part for part in range(number % 4)]


async def is_odd(number):
    return await jumble(number) % 2


def draw(number, rng):
    time.sleep(JITTER.choice([0, 0, 0.002]))
    return number + rng.random()


async def totals(numbers):
    total = 0
    async for number in numbers:
        yield (total := total + number)


def flat(items):
    return [value for item in items for value in np.ravel(item).tolist()]


def saved(run):
    return json.loads(json.dumps(run.state_dict()))


NUMBERS = hr.Pipeline(range(14), seed=2).shuffle()
RECIPES = {
    "map": lambda o: NUMBERS.map(jumble, ordered=o),
    "threads": lambda o: NUMBERS.map(draw, rng=True, on="thread", concurrency=3, ordered=o),
    "filter": lambda o: NUMBERS.filter(is_odd, ordered=o).map(abs),
    "flat_map": lambda o: NUMBERS.flat_map(split, ordered=o),
    "two maps": lambda o: NUMBERS.map(jumble, jumble, concurrency=2, ordered=o).batch(3),
    "later flat_map": lambda o: NUMBERS.map(jumble, ordered=o).filter(is_odd).flat_map(split).batch(2),
    "a tree": lambda o: (
        NUMBERS.flat_map(split, ordered=o).flat_map(split).filter(is_odd, ordered=o).map(draw, rng=True)
    ),
    "epochs before": lambda o: NUMBERS.repeat(2).map(draw, rng=True, on="thread", concurrency=3, ordered=o),
    "epochs after": lambda o: NUMBERS.filter(is_odd, ordered=o).take(99).repeat(2).map(draw, rng=True),
    "batches": lambda o: NUMBERS.batch(2).map(jumble, ordered=o),
    "steps before": lambda o: NUMBERS.flat_map(split).shuffle(3).stage(totals).map(jumble, ordered=o),
    "stream": lambda o: hr.Pipeline(lambda: range(14)).shard(1, 3).map(jumble, ordered=o),
    "concat": lambda o: hr.concat([NUMBERS.map(jumble, ordered=o), NUMBERS.flat_map(split, ordered=o)]),
    "mix before": lambda o: hr.mix([NUMBERS, NUMBERS], [1, 2]).map(jumble, ordered=o),
}


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES.keys())
def test_every_state_resumes_exactly(recipe):
    expected, pipe = sorted(flat(collect(recipe(True)))), recipe(False)
    with pipe.open(workers=0) as run:
        items, states = zip(*((item, saved(run)) for item in run), strict=True)
    assert sorted(flat(items)) == expected
    for count, state in enumerate(states, 1):
        assert sorted(flat([*items[:count], *collect(pipe, state=state)])) == expected


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES.keys())
def test_a_resume_after_each_item_loses_and_repeats_nothing(recipe):
    items, state, pipe = [], None, recipe(False)
    while True:
        with pipe.open(workers=0, state=state, max_ahead=8) as run:
            if (item := next(run, None)) is None:
                break
            items.append(item)
            state = saved(run)
    assert sorted(flat(items)) == sorted(flat(collect(recipe(True))))


@pytest.mark.slow
@pytest.mark.parametrize("on", ["loop", "thread", "process"])
def test_a_stuck_call_holds_nothing_back_and_the_state_stays_small(tmp_path, pool, on):
    released = tmp_path / "released"

    def wait(number):
        if number == 0:
            eventually(released.exists)
        return number

    async def wait_async(number):
        return await asyncio.to_thread(wait, number)

    pipe = hr.Pipeline(range(600)).map(
        wait_async if on == "loop" else wait, on=on, concurrency=2, ordered=False
    )
    with pipe.open(workers=pool) as run:
        first = list(itertools.islice(run, 500))
        state = saved(run)
        released.touch()
    assert 0 not in first and state["version"] == 2 and len(json.dumps(state)) < 400
    assert sorted(first + collect(pipe, pool, state=state)) == [*range(600)]


def test_a_resume_does_not_call_the_function_for_delivered_items():
    calls, released = [], threading.Event()

    async def note(number):
        calls.append(number)
        await asyncio.sleep(0 if number or released.is_set() else DEADLINE)
        return number

    pipe = hr.Pipeline(range(50)).map(note, ordered=False)
    with pipe.open(workers=0) as run:
        assert sorted(itertools.islice(run, 49)) == [*range(1, 50)]
        state = saved(run)
    calls.clear()
    released.set()
    assert collect(pipe, state=state) == calls == [0]


def test_concurrency_calls_stay_under_way():
    meeting, active, most = asyncio.Barrier(8), set(), 0

    async def meet(number):
        nonlocal most
        active.add(number)
        most = max(most, len(active))
        await meeting.wait()
        active.remove(number)

    assert (
        len(collect(hr.Pipeline(range(400)).map(meet, concurrency=8, ordered=False), timeout=DEADLINE)) == 400
    )
    assert most == 8


def test_ids_masks_and_length_go_with_the_items():
    pipe = hr.Pipeline(range(100, 121)).shard(1, 2).map(jumble, ordered=False).batch(4)
    with pipe.open(workers=0) as run:
        rows = [row for batch in run for row in zip(batch, run.ids, run.mask, strict=True)]
    assert sorted(rows) == [(100, 0, False), *((100 + id, id, True) for id in range(1, 21, 2))]
    assert len(pipe) == 3


def test_a_state_fits_only_its_own_rank_and_its_own_kind_of_order():
    def sharded(rank, ordered=False):
        return NUMBERS.shard(rank, 2).map(jumble, ordered=ordered)

    with sharded(0).open(workers=0) as run:
        next(run)
        state = saved(run)
    for other in (sharded(1), sharded(0, ordered=True)):
        with pytest.raises(ValueError, match="does not fit"):
            collect(other, state=state)
    for notes in ({}, {"1": 5}, {"1": {"taken": "3", "undone": []}}, {"1": {"taken": 3, "undone": [[]]}}):
        with pytest.raises(ValueError, match="damaged"):
            collect(sharded(0), state=state | {"cursor": [2, 1], "notes": notes})


def test_a_loader_resumes_and_goes_on_to_its_next_epoch():
    pipe = NUMBERS.map(jumble, ordered=False).batch(2)
    with hr.Loader(pipe, output="numpy", workers=0) as loader:
        batches = iter(loader)
        first, state = [next(batches), next(batches)], saved(loader)
    with hr.Loader(pipe, output="numpy", workers=0) as loader:
        loader.load_state_dict(state)
        assert sorted(flat([*first, *loader])) == sorted(flat(loader)) == [*range(14)]


def test_bad_samples_are_named_skipped_or_replaced():
    pipe = hr.Pipeline(range(9)).flat_map(
        lambda n: [n // (n - 4) * 0 + n], on="thread", ordered=False, retries=1
    )
    with pytest.raises(hr.SampleError, match="sample 4"):
        collect(pipe)
    assert sorted(collect(pipe, on_error="skip")) == [0, 1, 2, 3, 5, 6, 7, 8]
    assert len(collect(pipe, on_error="replace")) == 9


def test_an_error_of_the_stream_comes_after_its_items():
    def numbers():
        yield from range(5)
        raise KeyError("the end")

    items = []
    with pytest.raises(KeyError, match="the end"):
        items.extend(hr.Pipeline(numbers).map(jumble, ordered=False))
    assert sorted(items) == [*range(5)]


def test_an_error_of_the_run_is_not_skipped():
    pipe = NUMBERS.flat_map(split, ordered=False).map(lambda n: jumble(n), on="thread", ordered=False)
    with pytest.raises(hr.Error, match="nothing would await"):
        collect(pipe, on_error="skip")


def test_built_in_transforms_can_be_among_the_functions():
    images = hr.Pipeline([{"image": np.full((8, 8, 3), n, np.uint8)} for n in range(6)])
    [batch] = collect(images.map(jumble, T.Resize((4, 4)), ordered=False).batch(6))
    assert batch["image"].shape == (6, 4, 4, 3)
    assert batch["image"][:, 0, 0, 0].tolist() == batch.ids.tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    "steps",
    [
        lambda pipe, o: pipe.filter(is_odd, ordered=o).shuffle(3).map(jumble, ordered=o),
        lambda pipe, o: pipe.flat_map(split, ordered=o).filter(is_odd, ordered=o),
        lambda pipe, o: pipe.flat_map(split).map(jumble, ordered=o),
        lambda pipe, o: pipe.flat_map(split).flat_map(split, ordered=o).batch(2),
    ],
)
@pytest.mark.parametrize("count", [1, 4])
def test_a_one_shot_stream_loses_and_repeats_nothing_between_runs(steps, count):
    pipe, items, state = steps(hr.Pipeline(iter(range(30))), False), [], None
    for most in [count] * 12 + [None]:
        with pipe.open(workers=0, state=state, max_ahead=9) as run:
            items += itertools.islice(run, most)
            state = saved(run)
    assert sorted(flat(items)) == sorted(flat(collect(steps(hr.Pipeline(range(30)), True))))


@pytest.mark.parametrize(("memory_limit", "most"), [(None, 100), (8 << 20, 16)])
def test_a_slow_consumer_holds_the_calls_back(memory_limit, most):
    calls = []

    async def large(number):
        calls.append(number)
        return np.zeros(1 << 20, np.uint8)

    pipe = hr.Pipeline(range(10**6)).map(large, concurrency=8, ordered=False)
    with pipe.open(workers=1, memory_limit=memory_limit) as run:
        next(run)
        assert at_rest(lambda: len(calls)) <= most


def test_closing_a_run_cancels_its_calls():
    async def stall(number):
        await asyncio.sleep(DEADLINE * bool(number))
        return [number]

    async def main():
        async with hr.Pipeline(range(99)).flat_map(stall, ordered=False).open() as run:
            assert await anext(run) == 0
        assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(main())


UNORDERED = NUMBERS.map(jumble, ordered=False)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: UNORDERED.shard(0, 2), "put shard before"),
        (lambda: hr.Pipeline(iter([1])).map(abs, ordered=False).shard(0, 2), "put shard before"),
        (lambda: hr.mix([UNORDERED, NUMBERS], [1, 1]).batch(2).shard(0, 2), "put shard before"),
        (lambda: UNORDERED.shuffle(), "Put shuffle before"),
        (lambda: UNORDERED.batch(2).shuffle(4), "Put shuffle before"),
        (lambda: UNORDERED.stage(totals), "Put stage before"),
        (lambda: UNORDERED.cache(), "Put cache before"),
        (lambda: UNORDERED.batch(2).flat_map(list), "directly after it"),
        (lambda: hr.concat([UNORDERED]).map(abs, ordered=False), "directly after it"),
        (lambda: NUMBERS.batch(2, max_wait=1).map(abs, ordered=False), "after max_wait"),
        (lambda: hr.zip([NUMBERS, hr.Pipeline(iter([1]))]).map(len, ordered=False), "in each of the"),
        (lambda: hr.Pipeline(UNORDERED), "cannot be a source"),
        (lambda: NUMBERS.to_device("cuda").map(abs, ordered=False), "cannot run on the device"),
        (lambda: NUMBERS.map(abs, ordered="no"), "ordered must be one of True, False"),
    ],
)
def test_what_could_not_be_exact_is_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_it_is_shown_as_written_and_explained():
    assert repr(UNORDERED.map(abs)).endswith(".shuffle().map(jumble, ordered=False).map(abs)")
    assert "skips the delivered ones" in UNORDERED.explain(workers=1)


def test_a_thread_that_is_late_ends_the_run():
    released = threading.Event()
    pipe = hr.Pipeline(range(10**9)).map(
        lambda n: n or released.wait(), on="thread", concurrency=2, ordered=False
    )
    with pytest.raises(hr.Error, match="ran past its timeout"):
        collect(pipe, timeout=0.1)
    released.set()


def test_waiting_calls_multiply_with_auto():
    active, most = set(), 0

    async def wait(number):
        nonlocal most
        active.add(number)
        most = max(most, len(active))
        await asyncio.sleep(0.1)
        active.remove(number)

    deadline = time.monotonic() + DEADLINE
    with hr.Pipeline(range(10**6)).map(wait, concurrency="auto", ordered=False).open() as run:
        while most <= 16 and time.monotonic() < deadline:
            next(run)
    assert most > 16
