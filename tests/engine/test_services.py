"""Runs inside a long-lived program: many tasks, many threads, one pool."""

import asyncio
import os
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import pytest
from watching import DEADLINE, eventually, marker, marks, soon

import headrace as hr


def dawdle(number):
    time.sleep(0.002)
    return number


async def collect(run):
    return [item async for item in run]


def test_one_task_opens_another_iterates_and_a_third_closes(pool):
    async def take(run):
        return [await anext(run) for _ in range(5)]

    async def main():
        run = await asyncio.create_task(
            hr.Pipeline(range(9)).map(abs).repeat().open(workers=pool).__aenter__()
        )
        assert await asyncio.create_task(take(run)) == [0, 1, 2, 3, 4]
        await asyncio.create_task(run.aclose())
        assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(main())


def test_tasks_or_threads_that_share_a_run_get_each_item_once(pool):
    pipe = hr.Pipeline(range(3000)).map(abs)

    async def main():
        async with pipe.open(workers=pool) as run:
            return await asyncio.gather(*(collect(run) for _ in range(3)))

    with pipe.open(workers=pool) as run, ThreadPoolExecutor(3) as threads:
        for shares in (list(threads.map(list, [run] * 3)), asyncio.run(main())):
            assert sorted(item for share in shares for item in share) == list(range(3000))


@pytest.mark.parametrize("library", ["asyncio", "anyio"])
def test_a_timed_out_anext_loses_nothing(pool, library):
    limit = asyncio.timeout if library == "asyncio" else anyio.fail_after

    async def attempt(run, seconds):
        if library == "asyncio":
            async with limit(seconds):
                return await anext(run, None)
        with limit(seconds):
            return await anext(run, None)

    async def main():
        items, timeouts = [], 0
        async with hr.Pipeline(range(150)).map(dawdle).open(workers=pool) as run:
            while None not in items:
                try:
                    items.append(await attempt(run, timeouts % 4 * 0.001))
                except TimeoutError:
                    timeouts += 1
        return items, timeouts

    items, timeouts = asyncio.run(main())
    assert items == [*range(150), None]
    assert timeouts


@pytest.mark.parametrize("where", ["process", "thread", "loop", "stream"])
def test_cancellation_does_not_wait_for_a_stuck_function(pool, tmp_path, where):
    mark = marker(tmp_path)

    def stuck(_=None):
        mark("stuck")
        eventually(lambda: "released" in marks(tmp_path), 4 * DEADLINE)
        return ()

    async def stuck_async(_):
        mark("stuck")
        await asyncio.Event().wait()

    async def consume():
        pipe = hr.Pipeline(range(1)).map(
            stuck_async if where == "loop" else stuck, on=None if where == "stream" else where
        )
        async with (hr.Pipeline(stuck) if where == "stream" else pipe).open(workers=pool) as run:
            await anext(run)

    async def main():
        task = asyncio.create_task(consume())
        await soon(lambda: marks(tmp_path))
        task.cancel()
        await asyncio.wait([task], timeout=DEADLINE)
        assert task.cancelled()

    try:
        asyncio.run(main())
    finally:
        mark("released")


@pytest.mark.parametrize("closer", ["task", "blocking call", "thread", "another loop"])
def test_closing_wakes_a_task_that_waits(closer):
    async def main():
        waiting = asyncio.Event()

        async def silent():
            waiting.set()
            await asyncio.Event().wait()
            yield

        async with hr.Pipeline(silent).open() as run:
            reader = asyncio.create_task(collect(run))
            await waiting.wait()
            match closer:
                case "task":
                    await run.aclose()
                case "blocking call":
                    run.close()
                case "thread":
                    await asyncio.to_thread(run.close)
                case "another loop":
                    await asyncio.to_thread(asyncio.run, run.aclose())
            assert await asyncio.wait_for(reader, DEADLINE) == []

    asyncio.run(main(), debug=True)


@pytest.mark.parametrize("delay", [0, 0.001, 0.01, 0.05])
def test_threads_can_close_a_run_that_another_is_reading(pool, delay):
    for pipe in (hr.Pipeline(range(10**12)), hr.Pipeline(range(10**6)).map(dawdle)):
        with pipe.open(workers=pool) as run, ThreadPoolExecutor(3) as threads:
            reader = threads.submit(list, run)
            time.sleep(delay)
            for closing in [threads.submit(run.close) for _ in range(2)]:
                closing.result(DEADLINE)
            items = reader.result(DEADLINE)
        assert items == list(range(len(items)))


@pytest.mark.slow
def test_eight_runs_share_a_pool_fairly_and_one_fails_alone(ready_pool):
    def fail(number):
        if number == 5:
            raise KeyError
        return number

    def stamp(number):
        return dawdle(number), time.monotonic()

    async def main():
        pipes = [hr.Pipeline(range(100)).map(fail), *[hr.Pipeline(range(100)).map(stamp)] * 7]
        runs = [await pipe.open(workers=ready_pool).__aenter__() for pipe in pipes]
        return await asyncio.gather(*map(collect, runs), return_exceptions=True)

    failure, *others = asyncio.run(main())
    assert isinstance(failure, hr.SampleError)
    assert [[number for number, _ in items] for items in others] == [list(range(100))] * 7
    assert max(items[10][1] for items in others) < min(items[-1][1] for items in others)


@pytest.mark.slow
def test_closing_a_run_in_mid_chunk_spares_the_shared_workers(tmp_path, caplog):
    mark = marker(tmp_path)

    def late(_):
        mark(os.getpid())
        eventually(lambda: "closed" in marks(tmp_path))
        return np.zeros(100_000)

    with hr.Pool(1) as pool:
        with hr.Pipeline(range(1)).map(late).open(workers=pool):
            eventually(lambda: marks(tmp_path))
        mark("closed")
        [pid] = hr.Pipeline(range(1)).map(lambda _: os.getpid()).open(workers=pool)
    assert marks(tmp_path) == {"closed", str(pid)}
    assert caplog.text == ""


@pytest.mark.slow
def test_closing_a_pool_fails_the_run_that_needs_it():
    pipe = hr.Pipeline(range(10**6)).map(dawdle)
    with hr.Pool(1) as pool, pipe.open(workers=pool, on_error="skip") as run:
        next(run)
        pool.close()
        with pytest.raises(hr.Error, match="workers were closed"):
            list(run)
    with pytest.raises(hr.Error, match="Pool is closed"), pipe.open(workers=pool):
        pass


@pytest.mark.parametrize("attempt", range(8))  # `asyncio.run` cancels its tasks in no set order.
def test_no_call_begins_once_the_loop_is_shutting_down(attempt):
    calls = []

    async def fetch(number):
        calls.append(number)
        await asyncio.sleep(0 if number < 40 else DEADLINE)

    async def main(run):
        await anext(run)
        while len(calls) < 41:
            await asyncio.sleep(0.01)
        return len(calls)

    run = hr.Pipeline(range(1000)).map(fetch, concurrency=1).prefetch(100).open()
    assert asyncio.run(main(run)) == len(calls)
