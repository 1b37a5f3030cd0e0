"""`concurrency` counts calls, and `retries` calls again."""

import asyncio
import random
import threading
import time
import urllib.request
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from running import collect
from watching import DEADLINE

import headrace as hr

PLACES = ["loop", "thread", "process"]


def test_slow_calls_overlap_after_a_spell_of_quick_ones():
    meeting, active, most = asyncio.Barrier(8), set(), 0

    async def score(number):
        nonlocal most
        if 3000 <= number < 3032:
            active.add(number)
            most = max(most, len(active))
            await meeting.wait()
            active.remove(number)
        return number

    assert collect(hr.Pipeline(range(4000)).map(score, concurrency=8), timeout=DEADLINE) == [*range(4000)]
    assert most == 8


def test_calls_on_the_loop_start_in_order_and_keep_their_own_draws():
    started = []

    async def draw(number, rng):
        started.append(number)
        first = rng.random()
        await asyncio.sleep(0)
        return first, rng.random()

    numbers = hr.Pipeline(range(2000))
    expected = collect(numbers.map(lambda _, rng: (rng.random(), rng.random()), rng=True))
    assert collect(numbers.map(draw, rng=True)) == expected
    assert started == [*range(2000)]


def test_calls_that_an_epoch_abandons_leave_their_places_to_the_next():
    stalls = threading.Semaphore(2)
    stalled = threading.Semaphore(0)

    async def stall(number):
        if number and stalls.acquire(blocking=False):
            stalled.release()
            await asyncio.Event().wait()
        return number

    with hr.Loader(hr.Pipeline(range(9)).map(stall, concurrency=2), output="numpy", workers=0) as loader:
        first = iter(loader)
        assert next(first) == 0
        assert stalled.acquire(timeout=DEADLINE) and stalled.acquire(timeout=DEADLINE)
        del first
        assert list(loader) == [*range(9)]


@pytest.mark.slow
@pytest.mark.parametrize("ordered", [True, False])
def test_calls_that_never_wait_leave_the_loop_its_turns(ordered):
    turns, seen = 0, Counter()

    async def compute(_):
        time.sleep(0.001)
        seen[turns] += 1

    async def count_turns():
        nonlocal turns
        while True:
            turns += 1
            await asyncio.sleep(0)

    async def main():
        counting = asyncio.create_task(count_turns())
        async with hr.Pipeline(range(400)).map(compute, concurrency=64, ordered=ordered).open() as run:
            assert len([item async for item in run]) == 400
        counting.cancel()

    asyncio.run(main())
    assert max(seen.values()) <= 8


class Flaky:
    """Spoils its item and its generators, and raises, the first `failures` times that it gets an item."""

    def __init__(self, failures):
        self.failures, self.tries, self.held = failures, Counter(), random.Random()

    def __call__(self, item, rng):
        item["draws"] += [rng.random(), self.held.random()]
        self.tries[item["id"]] += 1
        if item["id"] % 4 == 1 and self.tries[item["id"]] <= self.failures:
            raise ConnectionError(f"try {self.tries[item['id']]}")
        return item


ITEMS = hr.Pipeline([{"id": id, "draws": []} for id in range(8)])


@pytest.mark.slow
@pytest.mark.parametrize("on", PLACES)
@pytest.mark.parametrize("method", ["map", "filter", "flat_map"])
def test_a_retry_gets_the_same_item_and_draws(pool, method, on):
    step = getattr(ITEMS, method)
    expected = collect(step(Flaky(0), rng=True))
    assert collect(step(Flaky(2), rng=True, on=on, retries=2), pool) == expected


def test_a_retry_gets_the_same_global_draws():
    tries = Counter()

    def draw(number, failures):
        drawn, tries[number] = random.random(), tries[number] + 1
        return drawn / (tries[number] > failures)

    numbers = hr.Pipeline(range(3))
    retried = collect(numbers.map(lambda number: draw(number, 1), retries=1))
    assert retried == collect(numbers.map(lambda number: draw(number, 0)))


@pytest.mark.parametrize("on", PLACES)
def test_the_last_error_makes_the_sample_bad(on):
    with ITEMS.map(Flaky(9), rng=True, on=on, retries=1).open(workers=0, on_error="skip") as run:
        assert [item["id"] for item in run] == [0, 2, 3, 4, 6, 7]
    assert run.stats().retries == 2
    assert [(error.key, str(error.__cause__)) for error in run.errors] == [(1, "try 2"), (5, "try 2")]


def test_a_generator_that_fails_midway_starts_again():
    tries = Counter()

    async def halves(number):
        tries[number] += 1
        yield number
        yield number / (tries[number] - 1) + 0.5

    assert collect(hr.Pipeline(range(2)).flat_map(halves, retries=1)) == [0, 0.5, 1, 1.5]


def test_a_late_call_on_the_loop_is_tried_again():
    tries = Counter()

    async def hang_once(number):
        tries[number] += 1
        if tries[number] == 1:
            await asyncio.Event().wait()
        return number

    assert collect(hr.Pipeline(range(3)).map(hang_once, retries=1), timeout=0.05) == [0, 1, 2]


@pytest.mark.slow
def test_the_timeout_does_not_count_the_waits_between_tries():
    pipe = ITEMS.take(2).map(Flaky(5), rng=True, on="thread", retries=5)
    assert len(collect(pipe, timeout=0.5)) == 2


def test_closing_a_run_ends_the_retries():
    failed, threads = threading.Event(), []

    def fail(_):
        threads.append(threading.current_thread())
        failed.set()
        raise ConnectionError

    with hr.Pipeline(range(1)).map(fail, on="thread", retries=10**6).open(workers=1):
        assert failed.wait(DEADLINE)
    threads[0].join(DEADLINE)
    assert not threads[0].is_alive()


@pytest.fixture
def doubler():
    """The port of a server that doubles a number, and fails one request in twenty."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(503 if next(server.requests) % 20 == 0 else 200)
            self.end_headers()
            self.wfile.write(b"%d" % (2 * int(self.path[1:])))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = iter(range(10**6))
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield server.server_port
        server.shutdown()
        thread.join()


@pytest.mark.slow
@pytest.mark.parametrize("on", PLACES)
def test_a_server_that_sometimes_fails_loses_nothing(doubler, pool, on):
    def fetch(number):
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            f"http://127.0.0.1:{doubler}/{number}"
        ) as reply:
            return int(reply.read())

    async def fetch_async(number):
        return await asyncio.to_thread(fetch, number)

    pipe = hr.Pipeline(range(100)).map(
        fetch_async if on == "loop" else fetch, on=on, concurrency=4, retries=6
    )
    assert collect(pipe, pool) == [*range(0, 200, 2)]


def test_retries_are_checked_and_shown_and_leave_a_cache_its_name(tmp_path):
    numbers = hr.Pipeline(range(3))
    for bad in (-1, 1.5, True, None):
        with pytest.raises(ValueError, match="retries must be a whole number"):
            numbers.map(abs, retries=bad)
    assert repr(numbers.map(abs, retries=2).map(str)).endswith(".map(abs, retries=2).map(str)")
    for retries in (0, 2):
        assert collect(numbers.map(abs, retries=retries).cache(tmp_path)) == [0, 1, 2]
    assert len(list(tmp_path.iterdir())) == 1
