"""Why is it slow? A pipeline's repr and explanation, a run's advice, and its timeline."""

import json
import time
from itertools import pairwise

import numpy as np
import pytest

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


def test_advice_follows_from_where_the_time_goes(ready_pool):
    items = hr.Pipeline(range(30))
    assert advice_for(items.take(0)).startswith("Too little")
    assert advice_for(items.map(abs, on="thread").batch(1).prefetch(30), wait).startswith(
        "Your loop sets the pace"
    )
    assert advice_for(items.map(wait), workers=ready_pool).startswith("transformer(wait) waits for")
    assert "workers=0" in advice_for(items.map(spin), workers=0)
    assert "one item at a time" in advice_for(hr.Pipeline(map(wait, range(30))))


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
