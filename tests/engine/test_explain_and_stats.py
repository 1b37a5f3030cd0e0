"""Why is it slow? A pipeline's repr and explanation, a run's advice, and its timeline."""

import asyncio
import json
import os
import signal
import threading
import time
from itertools import pairwise

import numpy as np
import pytest
from watching import eventually, marker

import headrace as hr
from headrace import formats
from headrace import transforms as T


def wait(item):
    time.sleep(0.02)
    return item


def spin(item):
    until = time.thread_time() + 0.01
    while time.thread_time() < until:
        pass
    return item


async def passing(items):
    async for item in items:
        yield item


def test_repr_is_the_recipe_as_written_and_reads_nothing():
    pipe = hr.Pipeline(range(9), seed=3).shuffle().map(abs, wait).filter(bool, on="thread").batch(4)
    assert (
        repr(pipe)
        == "Pipeline(range(0, 9), seed=3).shuffle().map(abs, wait).filter(bool, on='thread').batch(4)"
    )
    pipe = (
        hr.Pipeline(formats.ImageFolder("/no/such/folder"))
        .shard(last="drop")
        .sample(np.arange(10**6))
        .map(T.DecodeImage(), T.Resize(8, antialias=False), T.Apply(wait))
        .select(x="image")
        .batch(2, pad_value=0)
        .repeat()
        .to_device("cuda")
    )
    assert repr(pipe).split("\n    ") == [
        "Pipeline(ImageFolder('/no/such/folder'), seed=0)",
        ".shard(last='drop')",
        ".sample(<int64 array of shape (1000000,)>)",
        ".map(DecodeImage(), Resize(8, antialias=False), Apply(wait))",
        ".select(x='image')",
        ".batch(2, pad_value=0)",
        ".repeat()",
        ".to_device('cuda')",
    ]
    assert (
        repr(hr.mix([hr.Pipeline([0] * 10**6)], [1]))
        == "mix([Pipeline(<list of 1,000,000>, seed=0)], [1.0], seed=0)"
    )


def test_explain_says_what_fused_and_what_runs_where():
    pipe = (
        hr.Pipeline(formats.Arrays(image=np.zeros((4, 8, 8, 3), np.uint8))).shuffle().map(wait, concurrency=2)
    )
    lines = [
        line.strip()
        for line in pipe.map(T.RandomFlip()).batch(2).map(T.ChannelsFirst()).explain(workers=3).splitlines()
    ]
    start = lines.index("1. lister: computes the order (shuffled)")
    assert lines[start + 1 : start + 8] == [
        "2. on threads, 3 at once:",
        "parser",
        "3. in processes, 2 at once:",
        "transformer(wait)",
        "4. on threads, 3 at once:",
        "transformer(RandomFlip, ChannelsFirst) "
        "[fused; the last 1 moved before the batch; writes into the batch]",
        "batcher(stack)",
    ]


@pytest.mark.parametrize(
    ("pipe", "resumes"),
    [
        (hr.Pipeline(range(9)).shuffle().filter(bool).batch(2).repeat(), "seeks to its place"),
        (
            hr.Pipeline(range(9)).repeat().shuffle(4),
            "seeks to its place, and reads no earlier sample; shuffle(4) starts about 1,000 items earlier",
        ),
        (
            hr.Pipeline(range(9)).repeat().stage(passing),
            "replays the whole run so far, because of stage(passing)",
        ),
        (hr.Pipeline(lambda: range(9)), "replays the epoch so far, because the source is a stream"),
        (hr.Pipeline(iter(range(9))), "restores the counters only"),
        (hr.mix([hr.Pipeline(range(9)), hr.Pipeline(set)], [1, 1]), "pipeline 0 seeks"),
    ],
)
def test_explain_says_how_it_resumes(pipe, resumes):
    assert pipe.explain().splitlines()[-1].startswith(f"Resume: {resumes}")


def advice_for(pipe, step=lambda item: None, **options):
    with pipe.open(**options) as run:
        for item in run:
            step(item)
        stats = run.stats()
    assert str(stats).splitlines()[-1] == stats.advice == stats.as_dict()["advice"]
    return stats.advice


@pytest.mark.slow
def test_advice_follows_from_where_the_time_goes(ready_pool):
    items = hr.Pipeline(range(30))
    assert advice_for(items.take(0)).startswith("Too little")
    assert advice_for(items.map(abs, on="thread").batch(1).prefetch(30), wait).startswith(
        "Your loop sets the pace"
    )
    assert advice_for(items.map(wait), workers=ready_pool).startswith("transformer(wait) waits for")
    assert "workers=0" in advice_for(items.map(spin), workers=0)
    assert "one item at a time" in advice_for(hr.Pipeline(map(wait, range(30))))


def test_every_step_has_a_name_of_its_own_and_the_bottleneck_is_one_of_them():
    quick, slow = (hr.Pipeline(range(10)).map(fn) for fn in (lambda item: item, lambda item: wait(item)))
    with hr.zip([quick, slow]).open(workers=0) as run:
        list(run)
    stats = run.stats()
    busy = {stage.name: stage.busy_seconds for stage in stats.stages}
    assert isinstance(stats, hr.Stats) and len(busy) == len(stats.stages)
    assert stats.bottleneck == max(busy, key=busy.get) == "transformer(<lambda>) #2"
    assert stats.advice.startswith(stats.bottleneck)


def test_depth_is_what_waits_after_each_step():
    def depths():
        return {stage.name: stage.depth for stage in run.stats().stages if stage.depth}

    with hr.Pipeline(range(20)).map(abs, on="thread").batch(4).prefetch(5).open() as run:
        for left in range(4, 0, -1):
            next(run)
            eventually(lambda left=left: depths() == {"pusher": left})
    assert depths() == {}


def test_depth_shows_the_queue_before_a_stage_that_is_stuck():
    go = threading.Event()

    def depths():
        return {stage.name: stage.depth for stage in run.stats().stages}

    async def stuck(items):
        await asyncio.to_thread(go.wait)
        async for item in items:
            yield item

    with hr.Pipeline(range(100)).stage(stuck).open() as run:
        try:
            eventually(lambda: depths()["reader"])
            assert depths()["stage(stuck)"] == depths()["pusher"] == 0
        finally:
            go.set()
        assert len(list(run)) == 100 and not any(depths().values())


def test_a_busy_loop_hands_over_several_batches_in_a_turn_and_keeps_their_order():
    turns, busy = [], threading.Event()

    async def hog():
        while True:
            time.sleep(0.05 * busy.is_set())
            turns.append(None)
            await asyncio.sleep(0 if busy.is_set() else 0.001)

    async def beside_a_hog(items):
        hogs.append(asyncio.create_task(hog()))
        async for item in items:
            await asyncio.sleep(0.005)  # So that each batch is a chunk of its own.
            yield item

    hogs = []
    with hr.Pipeline(range(60)).stage(beside_a_hog).batch(2).prefetch(60).open(workers=1) as run:
        eventually(lambda: run.stats().stages[-1].depth == 30)
        busy.set()
        turns.clear()
        batches = [next(run).tolist() for _ in range(20)]
        assert len(turns) < 15 and run.stats().stages[-1].depth == 10
        busy.clear()
        assert batches + [batch.tolist() for batch in run] == np.arange(60).reshape(30, 2).tolist()


def test_the_total_of_errors_goes_past_those_that_are_kept():
    pipe = hr.Pipeline(range(2400)).map(lambda number: 1 / (number % 2))
    with pipe.open(workers=0, on_error="skip", max_errors=None) as run:
        list(run)
    assert (run.stats().errors, len(run.errors)) == (1200, 1000)
    assert "errors: 1,200, retries: 0, replaced workers: 0" in str(run.stats())


def test_a_loader_adds_up_errors_retries_and_replaced_workers_over_its_runs(tmp_path, pool):
    first_time, data = marker(tmp_path), [0, 1, 2, 3]

    def unlucky(number):
        if number == 0 and first_time("death"):
            os.kill(os.getpid(), signal.SIGKILL)
        if number == 3:
            raise ValueError("always")
        return number

    pipe = hr.Pipeline(data).map(unlucky, retries=1).map(abs, on="thread")
    with hr.Loader(pipe, output="numpy", workers=pool, on_error="skip") as loader:
        assert len(list(loader)) == 3
        data.append(4)  # The next epoch needs a new run.
        assert len(list(loader)) == 4
        stats = loader.stats()
    assert (stats.errors, stats.retries, stats.replaced_workers) == (2, 2, 1)
    with hr.Pipeline([1]).map(abs).open(workers=pool) as run:
        assert list(run) == [1] and run.stats().replaced_workers == 0


def test_the_trace_has_each_steps_work_in_lanes_that_never_overlap(tmp_path, pool):
    pipe = hr.Pipeline(range(20)).map(wait).stage(passing).batch(4)
    with pipe.open(workers=pool, trace=tmp_path / "trace.json") as run:
        assert len(list(run)) == 5
        busy = {stage.name: stage.busy_seconds for stage in run.stats().stages}
    events = json.loads((tmp_path / "trace.json").read_text())
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    spans = [event for event in events if event["ph"] == "X"]
    waits = [span for span in spans if span["name"] == "transformer(wait)"]
    assert {tracks[span["tid"]] for span in waits} == {"2. process"}
    assert sum(span["args"]["items"] for span in waits) == 20
    assert sum(span["dur"] for span in waits) / 1e6 == pytest.approx(busy["transformer(wait)"], abs=1e-3)
    assert {"stage(passing)", "batcher", "waiting for data"} <= {span["name"] for span in spans}
    for lane in tracks:
        ours = [span for span in spans if span["tid"] == lane]
        assert all(first["ts"] + first["dur"] <= second["ts"] for first, second in pairwise(ours))


def test_a_trace_that_cannot_be_written_says_so_at_the_start(tmp_path):
    with (
        pytest.raises(FileNotFoundError, match="missing"),
        hr.Pipeline([1]).open(trace=tmp_path / "missing/t"),
    ):
        pass
