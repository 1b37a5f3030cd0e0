"""Threads that mostly wait get company, if they are ours or were told to."""

import os
import threading
import time

import numpy as np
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


@pytest.mark.parametrize("on", [None, "process", "loop", "ray"])
def test_auto_is_for_threads(on):
    with pytest.raises(ValueError, match="needs on='thread'"):
        hr.Pipeline([1]).map(abs, on=on, concurrency="auto")
    assert "concurrency='auto'" in repr(hr.Pipeline([1]).map(abs, on="thread", concurrency="auto"))


def test_a_thread_that_computes_stays_alone():
    def compute(number, rng):
        end = time.thread_time() + 0.01
        while time.thread_time() < end:
            pass
        return threading.get_ident()

    assert len(set(recipe(compute, 80, concurrency="auto"))) == 1
