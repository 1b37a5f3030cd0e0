"""Threads that mostly wait get company, unless the run was told how many to have."""

import threading
import time

import pytest
from watching import DEADLINE

import headrace as hr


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


@pytest.mark.parametrize("memory_limit", [None, 1 << 20])
def test_waiting_threads_multiply_and_the_items_stay_the_same(memory_limit):
    wait, items, deadline = Waiter(), [], time.monotonic() + DEADLINE
    with recipe(wait, 10**6).open(memory_limit=memory_limit) as run:
        while (wait.most < 2 or len(items) < 60) and time.monotonic() < deadline:
            items.append(next(run))
    assert 2 <= wait.most <= 8
    assert items == list(recipe(lambda number, rng: (number, rng.random()), 10**6).take(len(items)))


@pytest.mark.parametrize(("workers", "concurrency"), [(1, None), (None, 1)])
def test_a_count_that_was_given_stands(workers, concurrency):
    wait = Waiter()
    with recipe(wait, 40, concurrency=concurrency).open(workers=workers) as run:
        assert len(list(run)) == 40
    assert wait.most == 1


def test_a_thread_that_computes_stays_alone():
    def compute(number, rng):
        end = time.thread_time() + 0.01
        while time.thread_time() < end:
            pass
        return threading.get_ident()

    assert len(set(recipe(compute, 60))) == 1
