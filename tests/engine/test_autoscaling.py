"""Stages gain workers while they wait for I/O: built-in threads by default, and others with "auto"."""

import asyncio
import itertools
import os
import threading
import time
from contextlib import nullcontext

import numpy as np
import psutil
import pytest
from watching import DEADLINE

import headrace as hr
from headrace import formats


class Waiter:
    """Stands for a call to a distant server, and counts those under way."""

    def __init__(self):
        self.calls, self.most = set(), 0

    def __call__(self, number, rng):
        self.calls.add(threading.get_ident())
        self.most = max(self.most, len(self.calls))
        time.sleep(0.02)
        self.calls.remove(threading.get_ident())
        return number, rng.random()


@pytest.fixture(autouse=True)
def one_cpu(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "100000")


def recipe(fn, count, **options):
    return hr.Pipeline(range(count), seed=1).shuffle().map(fn, on="thread", rng=True, **options)


@pytest.mark.slow
@pytest.mark.parametrize("memory_limit", [None, 1 << 20])
def test_waiting_threads_multiply_and_the_items_stay_the_same(memory_limit):
    wait, items, deadline = Waiter(), [], time.monotonic() + DEADLINE
    with recipe(wait, 10**6, concurrency="auto").open(memory_limit=memory_limit) as run:
        while (wait.most < 2 or len(items) < 60) and time.monotonic() < deadline:
            items.append(next(run))
    assert 2 <= wait.most <= 8
    assert items == list(recipe(lambda number, rng: (number, rng.random()), 10**6).take(len(items)))


def test_a_function_that_did_not_ask_keeps_its_count():
    assert len(list(recipe(wait := Waiter(), 50))) == 50
    assert wait.most == 1


@pytest.mark.slow
@pytest.mark.parametrize("workers", [None, 1])
def test_files_on_a_slow_disk_get_more_readers_unless_workers_was_given(tmp_path, monkeypatch, workers):
    (tmp_path / "cat").mkdir()
    (tmp_path / "cat/0.jpg").write_bytes(b"file")
    wait, pread, deadline = Waiter(), os.pread, time.monotonic() + DEADLINE
    monkeypatch.setattr(os, "pread", lambda *call: wait(0, np.random) and pread(*call))
    with hr.Pipeline(formats.ImageFolder(tmp_path)).repeat().open(workers=workers) as run:
        for count, sample in enumerate(run):
            assert sample["image"] == b"file"
            if wait.most > 1 or (count > 50 if workers else time.monotonic() > deadline):
                break
    assert (wait.most > 1) == (workers is None)


@pytest.mark.slow
def test_waiting_coroutines_multiply_and_the_items_stay_the_same():
    calls, counts, items, deadline = set(), [0], [], time.monotonic() + DEADLINE

    async def fetch(number):
        calls.add(number)
        counts.append(len(calls))
        await asyncio.sleep(0.1)
        calls.remove(number)
        return number

    with hr.Pipeline(range(10**6)).map(fetch, concurrency="auto").open() as run:
        while max(counts) <= 16 and time.monotonic() < deadline:
            items.append(next(run))
    assert 16 < max(counts) <= 128
    assert items == list(range(len(items)))


def wait_in_a_process(number):
    time.sleep(0.02)
    return number, os.getpid()


@pytest.mark.slow
def test_waiting_processes_multiply_and_end_with_the_run():
    items, pids, deadline = [], set(), time.monotonic() + DEADLINE
    with hr.Pipeline(range(10**6)).map(wait_in_a_process, concurrency="auto").open() as run:
        while len(pids) < 2 and time.monotonic() < deadline:
            number, pid = next(run)
            items.append(number)
            pids.add(pid)
    assert len(pids) == 2
    assert items == list(range(len(items)))
    assert not any(map(psutil.pid_exists, pids))


@pytest.mark.slow
@pytest.mark.parametrize("shared", [False, True])
def test_processes_never_outnumber_the_workers_that_were_given(shared):
    pipe = hr.Pipeline(range(60)).map(wait_in_a_process, concurrency="auto")
    with hr.Pool(1) if shared else nullcontext(1) as workers, pipe.open(workers=workers) as run:
        assert len({pid for _, pid in run}) == 1


def test_auto_is_not_for_ray():
    with pytest.raises(ValueError, match="not for on='ray'"):
        hr.Pipeline([1]).map(abs, on="ray", concurrency="auto")
    assert "concurrency='auto'" in repr(hr.Pipeline([1]).map(abs, on="thread", concurrency="auto"))


@pytest.mark.slow
def test_a_thread_that_computes_stays_alone():
    def compute(number, rng):
        end = time.thread_time() + 0.01
        while time.thread_time() < end:
            pass
        return threading.get_ident()

    assert len(set(recipe(compute, 80, concurrency="auto"))) == 1


class LoadsOnce:
    """Only the first worker ever gets it unpickled."""

    def __init__(self, folder):
        self.folder = folder

    def __setstate__(self, state):
        (state["folder"] / str(os.getpid())).touch()
        while len(os.listdir(state["folder"])) > 1:
            time.sleep(0.1)

    def __call__(self, number):
        return wait_in_a_process(number)


@pytest.mark.slow
def test_a_process_that_is_still_starting_holds_up_nothing(tmp_path):
    with hr.Pipeline(range(10**6)).map(LoadsOnce(tmp_path), concurrency="auto").open() as run:
        items = []
        while len(os.listdir(tmp_path)) < 2:
            items.append(next(run))
        items += itertools.islice(run, 50)
    assert [number for number, _ in items] == list(range(len(items)))
    assert not any(psutil.pid_exists(int(name)) for name in os.listdir(tmp_path))
