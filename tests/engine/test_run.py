"""A run's two forms, its end, its errors and what it reports."""

import asyncio
import json
import os
import time

import numpy as np
import pytest
import uvloop
from watching import eventually, marker, marks

import headrace as hr

PIPE = hr.Pipeline(range(10)).map(lambda number: {"square": number**2}).batch(4)
SQUARES = [[0, 1, 4, 9], [16, 25, 36, 49], [64, 81]]
loops = pytest.mark.parametrize("run_loop", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])


@loops
def test_the_async_form_runs_on_the_callers_loop(pool, run_loop):
    async def main():
        async def note_loop(batch):
            return {**batch, "loop": asyncio.get_running_loop()}

        async with PIPE.map(note_loop).open(workers=pool) as run:
            batches = [batch async for batch in run]
        assert [batch["square"].tolist() for batch in batches] == SQUARES
        assert {batch["loop"] for batch in batches} == {asyncio.get_running_loop()}

    run_loop(main())


def test_the_blocking_form_works_inside_a_running_loop(pool):
    async def cell():
        with PIPE.open(workers=pool) as run:
            return [batch["square"].tolist() for batch in run]

    assert asyncio.run(cell()) == SQUARES


def test_the_two_forms_do_not_mix(pool):
    async def main():
        async with PIPE.open(workers=pool) as run:
            with pytest.raises(hr.Error, match="either"):
                next(run)

    asyncio.run(main())


def test_an_abandoned_for_stops_its_stream():
    closed = []

    def count():
        try:
            yield from range(10**9)
        finally:
            closed.append(True)

    for _ in hr.Pipeline(count):
        break
    eventually(lambda: closed)


def test_closing_is_idempotent_and_ends_the_iteration(pool):
    async def main():
        async with hr.Pipeline(range(100)).open(workers=pool) as run:
            await anext(run)
            await run.aclose()
            run.close()
            await run.aclose()
            assert [item async for item in run] == []

    asyncio.run(main())
    with PIPE.open(workers=pool) as run:
        batch = next(run)
        run.close()
        asyncio.run(run.aclose())
        assert list(run) == []
    assert batch["square"].tolist() == SQUARES[0]


def test_a_run_that_was_closed_unused_does_not_start():
    run = PIPE.open()
    run.close()
    with pytest.raises(hr.Error, match="closed"), run:
        pass


@pytest.mark.parametrize("on", ["process", "thread", "loop"])
@pytest.mark.parametrize("kind", [KeyError, StopIteration, StopAsyncIteration])
def test_an_error_comes_in_order_and_never_looks_like_the_end(pool, on, kind):
    def fail_at_3(number):
        if number == 3:
            raise kind
        return number

    pipe = hr.Pipeline(range(9)).map(fail_at_3, on=on)
    with pipe.open(workers=pool) as run:
        assert [next(run) for _ in range(3)] == [0, 1, 2]
        for _ in range(2):
            with pytest.raises(hr.SampleError, match="sample 3"):
                next(run)

    async def main():
        async with pipe.open(workers=pool) as run:
            assert [await anext(run) for _ in range(3)] == [0, 1, 2]
            for _ in range(2):
                with pytest.raises(hr.SampleError, match="sample 3"):
                    await anext(run)

    asyncio.run(main())


@pytest.mark.parametrize("on", ["thread", "loop"])
@pytest.mark.parametrize("kind", [SystemExit, asyncio.CancelledError])
def test_a_function_cannot_end_or_cancel_its_caller(pool, on, kind):
    def leave(_):
        raise kind

    async def main():
        async with hr.Pipeline(range(9)).map(leave, on=on).open(workers=pool) as run:
            with pytest.raises(hr.Error, match=kind.__name__):
                await anext(run)

    asyncio.run(main())


def test_state_and_stats_before_the_first_item(pool):
    run = PIPE.open(workers=pool)
    for ask in (run.state_dict, run.stats):
        with pytest.raises(hr.Error, match="not started"):
            ask()
    with run:
        state = run.state_dict()
        assert "bottleneck" in str(run.stats())
        assert (run.ids.tolist(), run.mask.tolist(), run.epoch) == ([], [], None)
    with PIPE.open(workers=pool, state=state) as run:
        assert [batch["square"].tolist() for batch in run] == SQUARES


def test_ids_mask_and_epoch_are_those_of_the_last_item(pool):
    with hr.Pipeline(range(10, 13)).batch(2, last="pad").repeat(2).open(workers=pool) as run:
        seen = [(run.ids.tolist(), run.mask.tolist(), run.epoch) for _ in run]
    assert seen == [(*rows, epoch) for epoch in (0, 1) for rows in [([0, 1], [1, 1]), ([2, 2], [1, 0])]]
    with hr.Pipeline(list("abc")).open(workers=pool) as run:
        assert [(item, run.ids.tolist()) for item in run] == [("a", [0]), ("b", [1]), ("c", [2])]


def slow(item):
    time.sleep(0.02)
    return item


def fast(item):
    return item


def slow_stream():
    return map(slow, range(20))


async def slow_stage(items):
    async for item in items:
        await asyncio.sleep(0.02)
        yield item


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pipe", "consume", "name"),
    [
        (hr.Pipeline(range(20)).map(fast, slow, fast), fast, "transformer(slow)"),
        (hr.Pipeline(range(20)).map(slow, on="thread").map(fast).batch(2), fast, "transformer(slow)"),
        (hr.Pipeline(slow_stream).map(fast), fast, "lister"),
        (hr.Pipeline(range(20)).map(fast).stage(slow_stage), fast, "stage(slow_stage)"),
        (hr.Pipeline(slow_stream).stage(lambda items: items), fast, "lister"),
        (hr.Pipeline(range(20)).map(fast), slow, "consumer"),
    ],
)
def test_stats_name_the_bottleneck(ready_pool, pipe, consume, name):
    with pipe.open(workers=ready_pool) as run:
        for item in run:
            consume(item)
    assert run.stats().bottleneck == name


def test_stats_count_items_and_go_into_json(pool):
    with hr.Pipeline(range(10)).map(slow).batch(4).open(workers=pool) as run:
        list(run)
    stats = run.stats()
    stages = {stage.pop("name"): stage for stage in json.loads(json.dumps(stats.as_dict()))["stages"]}
    assert [stages[name]["items"] for name in ("lister", "transformer(slow)", "batcher")] == [10, 10, 3]
    assert stages["transformer(slow)"]["busy_seconds"] >= 0.2
    assert set(stages["lister"]) == {"items", "busy_seconds", "starved_seconds", "blocked_seconds", "depth"}
    assert all(name in str(stats) for name in stages)


@pytest.mark.slow
@loops
@pytest.mark.parametrize("on", ["process", "thread"])
def test_work_goes_on_while_the_consumer_blocks_its_loop(pool, tmp_path, run_loop, on):
    mark = marker(tmp_path)

    def make(number):
        time.sleep(0.003)
        mark(number)
        return np.full(100_000, number)

    async def main():
        async with hr.Pipeline(range(80)).map(make, on=on).batch(8).open(workers=pool) as run:
            async for batch in run:
                following = set(map(str, range(80)[batch[-1, 0] + 1 :][:8]))
                eventually(lambda following=following: following <= marks(tmp_path), 10)

    run_loop(main())


def test_with_no_workers_other_tasks_get_turns_between_slow_samples():
    turns = [0]

    async def tick():
        while True:
            turns[0] += 1
            await asyncio.sleep(0)

    def note_turn(_):
        time.sleep(0.03)
        return turns[0]

    async def main():
        ticker = asyncio.create_task(tick())
        async with hr.Pipeline(range(8)).map(note_turn).open(workers=0) as run:
            seen = [turn async for turn in run]
        ticker.cancel()
        return seen

    assert len(set(asyncio.run(main()))) == 8


@pytest.mark.slow
@pytest.mark.parametrize("regrouped", [False, True])
def test_the_next_epoch_is_made_ahead_by_the_same_workers(tmp_path, regrouped):
    def make(number, rng):
        (tmp_path / f"{number}-{rng.integers(2**62)}").write_text("")
        return os.getpid()

    pipe = hr.Pipeline(range(12)).map(make, rng=True)
    pipe = pipe.filter(bool) if regrouped else pipe
    with pipe.batch(4).repeat(2).open(workers=1) as run:
        first = [next(run) for _ in range(3)]
        eventually(lambda: len(marks(tmp_path)) >= 12 + 4)
        assert run.epoch == 0
        assert len(np.unique([*first, *run])) == 1
        assert run.epoch == 1
