"""What can be sent to workers, what comes back, and where functions run."""

import asyncio
import multiprocessing
import os
import socket
import sys
import threading
import time

import numpy as np
import pytest
from running import collect
from watching import DEADLINE, eventually, marker, marks, output_of, segments

import headrace as hr


def test_lambdas_and_closures_run_in_other_processes(pool):
    table = {number: str(number) for number in range(50)}

    def look_up(number):
        return table[number]

    items = collect(hr.Pipeline(range(50)).map(look_up, lambda text: (text, os.getpid())), workers=pool)
    assert [text for text, _ in items] == list(table.values())
    assert os.getpid() not in {pid for _, pid in items}


@pytest.mark.slow
def test_a_script_needs_no_guard_and_gets_its_own_classes_back(tmp_path):
    source = """
        import dataclasses, enum
        import headrace as hr

        print("top level")
        SCALE = 1

        class Side(enum.Enum):
            LEFT = 0
            RIGHT = 1

        @dataclasses.dataclass
        class Point:
            x: int
            side: Side

            def scaled(self):
                return self.x * SCALE

        class Refusal(Exception):
            pass

        def make(x):
            if x == 4:
                raise Refusal("not 4")
            return Point(x, Side(x % 2))

        points = []
        try:
            for point in hr.Pipeline(range(5)).map(make):
                points.append(point)
        except hr.SampleError as error:
            print(type(error.__cause__) is Refusal)
        SCALE = 10
        print(points == [Point(x, Side(x % 2)) for x in range(4)], points[3].scaled())
    """
    assert output_of(tmp_path, source).splitlines() == ["top level", "True", "True 30"]


def test_print_in_a_worker_is_seen(capfd):
    def chatter(number):
        print(f"out {number}", end=";")
        print(f"err {number}", file=sys.stderr)

    collect(hr.Pipeline(range(3)).map(chatter), workers=1)
    assert capfd.readouterr() == ("out 0;out 1;out 2;", "err 0\nerr 1\nerr 2\n")


@pytest.mark.parametrize("batched", [False, True])
def test_arrays_come_back_through_shared_memory(pool, batched):
    pipe = hr.Pipeline(range(12)).map(lambda number: np.full((200, 100), number, np.float32).T)
    arrays = collect(pipe.batch(4) if batched else pipe, workers=pool)
    assert all(any(array.ctypes.data in span for span in segments()) for array in arrays)
    assert all(array.flags.writeable for array in arrays)
    assert (np.reshape(arrays, (12, 100, 200)) == np.arange(12)[:, None, None]).all()


def test_a_function_that_does_not_pickle_is_named(pool):
    numbers = (number for number in range(3))

    def guarded(number):
        return numbers and number

    with pytest.raises(hr.Error, match=r"guarded.* cannot be sent to a worker.*generator.*workers=0"):
        collect(hr.Pipeline(range(3)).map(guarded), workers=pool)
    assert collect(hr.Pipeline(range(3)).map(guarded), workers=0) == [0, 1, 2]


def test_a_sample_that_does_not_pickle_is_explained(pool):
    with pytest.raises(hr.Error, match=r"a sample for .*repr.* cannot be sent.*lock.*workers=0"):
        collect(hr.Pipeline([threading.Lock()]).map(repr), workers=pool)


def test_a_result_that_does_not_pickle_is_explained(pool):
    def make_lock(_):
        return threading.Lock()

    pipe = hr.Pipeline(range(3)).map(make_lock)
    for each in (pipe, pipe.batch(2)):
        with pytest.raises(hr.Error, match=r"make_lock.* cannot leave a worker.*lock.*workers=0"):
            collect(each, workers=pool)


def test_a_memmap_travels_by_its_path(pool, tmp_path):
    np.save(tmp_path / "table.npy", np.arange(40_000).reshape(200, 200))
    view = np.load(tmp_path / "table.npy", mmap_mode="r")[::-2, 7:]

    def read(row):
        with open("/proc/self/maps") as maps:
            return view[row, :3].tolist(), str(tmp_path / "table.npy") in maps.read()

    expected = [(view[row, :3].tolist(), True) for row in range(5)]
    assert collect(hr.Pipeline(range(5)).map(read), workers=pool) == expected


def test_workers_are_not_confused_by_a_default_socket_timeout():
    socket.setdefaulttimeout(5)
    try:
        assert collect(hr.Pipeline(range(3)).map(lambda x: -x), workers=1) == [0, -1, -2]
    finally:
        socket.setdefaulttimeout(None)


def test_with_no_workers_functions_run_in_the_consumers_thread():
    pipe = hr.Pipeline(range(40)).map(lambda _: (os.getpid(), threading.get_ident()))

    async def collect_async():
        async with pipe.open(workers=0) as run:
            return [item async for item in run]

    here = [(os.getpid(), threading.get_ident())] * 40
    assert collect(pipe, workers=0) == here
    assert asyncio.run(collect_async()) == here


def test_the_default_is_a_worker_for_each_usable_cpu(monkeypatch):
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    cpus = os.sched_getaffinity(0)
    assert 1 <= hr.Pool().workers <= len(cpus)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(os.cpu_count()))
    assert hr.Pool().workers == 1
    monkeypatch.delenv("LOCAL_WORLD_SIZE")
    os.sched_setaffinity(0, [min(cpus)])
    try:
        assert hr.Pool().workers == 1
        assert len(set(hr.Pipeline(range(200)).map(lambda _: os.getpid()))) == 1
    finally:
        os.sched_setaffinity(0, cpus)


@pytest.mark.parametrize(
    ("on", "concurrency"), [("process", 1), ("process", 2), ("thread", 1), ("thread", 5)]
)
def test_concurrency_is_reached_and_never_passed(pool, tmp_path, on, concurrency):
    mark = marker(tmp_path)

    def span(number):
        start = time.monotonic()
        mark(number)
        eventually(lambda: len(marks(tmp_path)) >= concurrency, DEADLINE)
        time.sleep(0.002)
        return start, time.monotonic()

    spans = collect(hr.Pipeline(range(40)).map(span, on=on, concurrency=concurrency), workers=pool)
    assert max(sum(start <= at < end for start, end in spans) for at, _ in spans) == concurrency


@pytest.mark.parametrize("on", ["process", "thread"])
@pytest.mark.parametrize("method", ["map", "filter", "flat_map"])
def test_a_coroutine_that_nothing_would_await_is_refused(pool, method, on):
    async def check(number):
        return [number] * (number % 2)

    step = getattr(hr.Pipeline(range(4)), method)
    with pytest.raises(hr.Error, match=r"returned a coroutine.*async def.*on='loop'"):
        collect(step(lambda number: check(number), on=on), pool, on_error="skip")
    assert collect(step(lambda number: check(number), on="loop")) == collect(step(check))


def test_other_things_that_nothing_would_await_are_refused():
    class Later:
        def __await__(self):
            return asyncio.sleep(0, False).__await__()

    with pytest.raises(hr.Error, match="nothing would await"):
        collect(hr.Pipeline(range(4)).filter(lambda _: Later(), on="thread"))
    assert collect(hr.Pipeline(range(4)).filter(lambda _: Later(), on="loop")) == []
    with pytest.raises(ValueError, match="nothing would await"):
        hr.transforms.Apply(asyncio.sleep)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_cannot_use_a_run_or_a_pool_and_does_them_no_harm(pool):
    pipe = hr.Pipeline(range(50)).map(abs)

    def child():
        for use in (lambda: next(run), lambda: collect(pipe, pool), lambda: next(epoch)):
            with pytest.raises(hr.Error, match="belongs to the process"):
                use()
        run.close()
        pool.close()
        assert list(loader) == collect(pipe, 1) == [*range(50)]

    with pipe.open(workers=pool) as run, hr.Loader(pipe, output="numpy", workers=1) as loader:
        next(run), next(epoch := iter(loader))
        (process := multiprocessing.get_context("fork").Process(target=child)).start()
        process.join(DEADLINE)
        assert process.exitcode == 0
        assert list(run) == list(epoch) == [*range(1, 50)]
