"""Workers that die, hang, freeze or never start."""

import os
import resource
import signal
import subprocess
import sys
import threading
import time
import types

import numpy as np
import pytest
from watching import eventually, has_ended, marker, marks

import headrace as hr


def noisy(number):
    time.sleep(0.001)
    return {"number": number, "noise": np.random.random(5000), "pid": os.getpid()}


def assert_same(batches, expected):
    assert len(batches) == len(expected)
    for batch, other in zip(batches, expected, strict=True):
        assert batch["number"].tolist() == other["number"].tolist()
        assert batch["noise"].tobytes() == other["noise"].tobytes()


@pytest.mark.slow
def test_killing_workers_changes_nothing(pool):
    pipe = hr.Pipeline(range(400), seed=3).shuffle().map(noisy).batch(8)
    with pipe.open(workers=pool) as run:
        expected = list(run)
    batches, killed = [], set()
    with pipe.open(workers=1) as run:
        for batch in run:
            batches.append(batch)
            if len(killed) < 3 and (pid := int(batch["pid"][-1])) not in killed:
                os.kill(pid, signal.SIGKILL)
                killed.add(pid)
    assert len(killed) == 3
    assert_same(batches, expected)


def test_a_death_after_a_change_in_place_changes_nothing(pool, tmp_path):
    first_time = marker(tmp_path)

    def increment(array):
        array += 1
        if array[0] == 6 and first_time("death"):
            os.kill(os.getpid(), signal.SIGKILL)
        return array

    with hr.Pipeline([np.full(50_000, n) for n in range(9)]).map(increment).open(workers=pool) as run:
        assert [np.unique(array).tolist() for array in run] == [[n + 1] for n in range(9)]


@pytest.mark.slow
def test_a_signal_that_has_no_name_is_a_death_like_any_other(pool, tmp_path, caplog):
    first_time, nameless = marker(tmp_path), signal.SIGRTMIN + 3

    def struck(number):
        if number == 2 and first_time("death"):
            os.kill(os.getpid(), nameless)
        return number

    assert list(hr.Pipeline(range(5)).map(struck).open(workers=pool)) == list(range(5))
    assert f"died of signal {nameless}" in caplog.text


@pytest.mark.slow
def test_a_chunk_survives_meeting_many_workers_that_died_while_idle(tmp_path):
    mark = marker(tmp_path)

    def meet(_):
        mark(os.getpid())
        eventually(lambda: len(marks(tmp_path)) == 5)

    with hr.Pool(5) as pool:
        list(hr.Pipeline(range(20)).map(meet).open(workers=pool))
        pids = [int(pid) for pid in marks(tmp_path)]
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        eventually(lambda: all(map(has_ended, pids)))
        assert list(hr.Pipeline([-1]).map(abs).open(workers=pool)) == [1]


@pytest.mark.slow
def test_a_lost_chunk_goes_to_a_free_worker_while_the_replacement_starts(tmp_path):
    class LoadsTwice:
        """A third worker never finishes loading it."""

        def __init__(self):
            self.loads, self.first_time = tmp_path / "loads", marker(tmp_path)
            self.loads.mkdir()

        def __setstate__(self, state):
            vars(self).update(state)
            marker(self.loads)(os.getpid())
            if len(marks(self.loads)) > 2:
                signal.pause()

        def __call__(self, number):
            eventually(lambda: len(marks(self.loads)) >= 2)
            if number == 7 and self.first_time("death"):
                os.kill(os.getpid(), signal.SIGKILL)
            return number

    assert list(hr.Pipeline(range(20)).map(LoadsTwice()).open(workers=2)) == list(range(20))


def test_a_hung_worker_is_replaced_and_its_stack_logged(pool, tmp_path, caplog):
    first_time = marker(tmp_path)

    def hang_once(number):
        if number == 7 and first_time("hang"):
            time.sleep(1000)
        return number

    with hr.Pipeline(range(20)).map(hang_once).open(workers=pool, timeout=0.5) as run:
        assert list(run) == list(range(20))
    assert "timeout of 0.5 s" in caplog.text
    assert " in hang_once" in caplog.text


@pytest.mark.slow
def test_the_timeout_is_for_each_call_not_each_chunk(pool, caplog):
    def pause_later(number):
        time.sleep(0.1 if number >= 488 else 0)
        return number

    with hr.Pipeline(range(500)).map(pause_later).open(workers=pool, timeout=0.8) as run:
        assert list(run) == list(range(500))
    assert caplog.text == ""


@pytest.mark.slow
def test_a_frozen_worker_is_replaced_after_the_timeout():
    with hr.Pool(1) as pool:
        pipe = hr.Pipeline(range(5)).map(lambda number: (number, os.getpid()))
        with pipe.open(workers=pool) as run:
            _, pid = list(run)[-1]
        os.kill(pid, signal.SIGSTOP)
        with pipe.open(workers=pool, timeout=0.3) as run:
            assert [number for number, _ in run] == list(range(5))
        assert has_ended(pid)


@pytest.mark.slow
def test_with_no_timeout_a_frozen_worker_may_thaw():
    with hr.Pipeline(range(300)).map(noisy).open(workers=1) as run:
        pid = next(run)["pid"]
        os.kill(pid, signal.SIGSTOP)
        threading.Timer(0.3, os.kill, [pid, signal.SIGCONT]).start()
        assert [(item["number"], item["pid"]) for item in run] == [(n, pid) for n in range(1, 300)]


@pytest.mark.slow
def test_a_sample_that_always_kills_is_named_and_alone_lost(pool):
    def crash(number):
        if number == 13:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            os.abort()
        return number

    with hr.Pipeline(range(40)).map(crash).batch(8).open(workers=pool, on_error="skip") as run:
        assert np.concatenate(list(run)).tolist() == [n for n in range(40) if n != 13]
    [error] = run.errors
    assert (error.key, error.stage) == (13, "transformer(crash)")
    assert "SIGABRT" in str(error)


@pytest.mark.slow
def test_a_record_that_kills_its_parser_is_found(pool):
    class Fragile(hr.formats.Source):
        def __len__(self):
            return 30

        def parse(self, records, ids):
            if 21 in ids:
                os._exit(7)
            return ids.tolist()

    items = []
    with pytest.raises(hr.SampleError, match=r"sample 21.*status 7"):
        items.extend(hr.Pipeline(Fragile(), on="process").open(workers=pool))
    assert items == list(range(21))


@pytest.mark.slow
def test_a_dead_workers_children_go_with_it(pool, tmp_path):
    first_time = marker(tmp_path)

    def spawn_and_die(number):
        if first_time("death"):
            (tmp_path / "pid").write_text(str(subprocess.Popen(["sleep", "60"]).pid))
            os._exit(1)
        return number

    with hr.Pipeline(range(3)).map(spawn_and_die).open(workers=pool) as run:
        assert list(run) == [0, 1, 2]
    eventually(lambda: has_ended(int((tmp_path / "pid").read_text())))


def test_a_timeout_on_a_thread_ends_the_run(pool):
    release = threading.Event()

    def stuck(_):
        release.wait()

    try:
        with pytest.raises(hr.Error, match=r"stuck.*timeout of 0\.2 s on a thread"):
            list(hr.Pipeline(range(3)).map(stuck, on="thread").open(workers=pool, timeout=0.2))
    finally:
        release.set()


@pytest.mark.slow
def test_a_worker_that_cannot_start_says_why_once(tmp_path, monkeypatch, capfd, caplog):
    (tmp_path / "cloudpickle.py").write_text("raise ImportError('this copy is ' + 'broken')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(hr.Error, match="could not start") as caught:
        list(hr.Pipeline(range(9)).map(abs).open(workers=2))
    assert str(caught.value).count("this copy is broken") == 1
    assert (capfd.readouterr().err, caplog.text) == ("", "")


@pytest.mark.slow
def test_a_replacement_that_its_run_no_longer_needs_is_no_death_in_the_next_run(tmp_path, caplog):
    class SlowToLoadAgain:
        def __init__(self):
            self.folder = tmp_path

        def __setstate__(self, state):
            vars(self).update(state)
            if (self.folder / "died").exists():
                (self.folder / "loading").touch()
                time.sleep(60)

        def __call__(self, number):
            (self.folder / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    with hr.Pool(1) as pool:
        with hr.Pipeline(range(3)).map(SlowToLoadAgain()).open(workers=pool):
            eventually((tmp_path / "loading").exists)
        caplog.clear()
        with hr.Pipeline([-1]).map(abs).open(workers=pool) as run:
            assert (list(run), run.stats().replaced_workers, caplog.text) == ([1], 0, "")


def test_a_worker_that_cannot_import_says_why_once(pool, monkeypatch, capfd, caplog):
    module = types.ModuleType("only_in_the_parent")
    module.__file__ = "/nowhere/site-packages/only_in_the_parent.py"  # A library, which is not sent.
    exec("def double(number): return 2 * number", module.__dict__)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    with pytest.raises(hr.Error, match="No module named 'only_in_the_parent'"):
        list(hr.Pipeline(range(9)).map(module.double).open(workers=pool, on_error="skip"))
    assert (capfd.readouterr().err, caplog.text) == ("", "")
