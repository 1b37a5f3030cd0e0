"""Streams with `on="process"`, whose global generators are seeded for each epoch."""

import itertools
import json
import os
import random
import threading
import time

import numpy as np
import pytest
from PIL import Image
from running import collect_lists
from watching import leaving_nothing, marker

import headrace as hr


def drawing(count=300, before=lambda n: None):
    def stream():
        buffer = np.zeros(3)
        for n in range(count):
            before(n)
            buffer[:] = n, random.random(), np.random.random()
            yield buffer

    return hr.Pipeline(stream, seed=4, on="process")


def test_draws_follow_the_seed_and_the_epoch_and_leave_ours_alone():
    pipe, ours = drawing().repeat(2), (random.getstate(), np.random.get_state()[1].tolist())
    with leaving_nothing():
        items = collect_lists(pipe, workers=2)
    assert collect_lists(pipe, workers=0) == items
    assert (random.getstate(), np.random.get_state()[1].tolist()) == ours
    assert [item[0] for item in items] == [*range(300)] * 2
    assert len({draw for item in items for draw in item[1:]}) == 1200


def test_a_loader_breaks_jumps_and_resumes_exactly():
    pipe = drawing().batch(100)
    expected = collect_lists(pipe.repeat(3), workers=0)
    with hr.Loader(pipe, output="numpy", workers=1) as loader:
        assert next(iter(loader)).tolist() == expected[0]
        assert next(iter(loader)).tolist() == expected[3]
        state = loader.state_dict()
        assert [batch.tolist() for batch in loader] == expected[6:]
        loader.load_state_dict(state)
        assert [batch.tolist() for batch in loader] == expected[4:6]


@pytest.mark.slow
def test_a_dead_worker_changes_nothing(tmp_path):
    first_time = marker(tmp_path)
    dying = drawing(before=lambda n: n == 150 and first_time(n) and os._exit(1))
    assert collect_lists(dying, workers=1) == collect_lists(drawing(), workers=0)


@pytest.mark.slow
def test_an_item_that_always_kills_the_worker_ends_the_run_however_long_the_replay_takes():
    dying = drawing(before=lambda n: os._exit(1) if n == 3 else time.sleep(0.03))
    with dying.open(workers=1) as run:
        assert [item[0] for item in itertools.islice(run, 3)] == [0, 1, 2]
        with pytest.raises(hr.Error, match="worker"):
            next(run)


@pytest.mark.parametrize("state_after", [0, 5])
def test_a_function_that_returns_an_async_stream_is_read_on_the_loop_at_no_workers(state_after):
    async def numbers():
        for number in range(9):
            yield number

    pipe = hr.Pipeline(lambda: numbers(), on="process")
    with pipe.open(workers=0) as run:
        first, state = list(itertools.islice(run, state_after)), run.state_dict()
    assert first + list(pipe.open(workers=0, state=state)) == [*range(9)]


def test_a_mix_may_read_one_stream_twice():
    stream = drawing(20)
    mixed = collect_lists(hr.mix([stream, stream], [1, 1]), workers=0)
    assert len(mixed) > 20
    assert all(item in collect_lists(stream, workers=0) for item in mixed[-3:])


@pytest.mark.slow
def test_an_error_comes_after_the_items_before_it():
    with drawing(before=lambda n: 1 / (n - 7)).open(workers=1) as run:
        assert len(list(itertools.islice(run, 7))) == 7
        with pytest.raises(ZeroDivisionError):
            next(run)


def test_streams_that_cannot_leave_this_process_are_still_seeded():
    event = threading.Event()
    assert collect_lists(drawing(3, lambda _: event.is_set()), workers=1) == collect_lists(drawing(3))
    assert list(hr.Pipeline(iter(range(3)), on="process")) == [0, 1, 2]


class SelfShuffling:
    def __init__(self):
        self.rng = np.random.default_rng()

    def __iter__(self):
        return iter(self.rng.permutation(random.sample(range(60), 60)).tolist())


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "make",
    [
        lambda: hr.Pipeline(SelfShuffling()),
        lambda: hr.mix([hr.Pipeline(SelfShuffling())], [1]),
        lambda: hr.Pipeline(lambda: np.random.default_rng().permutation(60).tolist()),
        lambda: hr.Pipeline(lambda: (number for number in random.sample(range(60), 60))),
    ],
)
def test_ranks_share_out_a_stream_that_shuffles_itself(make, workers):
    ranks = [collect_lists(make().shard(rank, 2).repeat(2), workers) for rank in range(2)]
    assert sorted(ranks[0][:30] + ranks[1][:30]) == sorted(ranks[0][30:] + ranks[1][30:]) == [*range(60)]
    assert ranks[0][:30] != ranks[0][30:]


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_so_they_do_if_it_is_asynchronous_or_cannot_be_sent(workers):
    event = threading.Event()

    async def later():
        for number in random.sample(range(60), 60):
            yield number

    for stream in (later, lambda: event.is_set() or random.sample(range(60), 60)):
        ranks = [collect_lists(hr.Pipeline(stream).shard(rank, 2), workers) for rank in range(2)]
        assert sorted(ranks[0] + ranks[1]) == [*range(60)]


def test_a_set_of_strings_cannot_be_sharded():
    with pytest.raises(ValueError, match="sorted"):
        collect_lists(hr.Pipeline({"a", "b"}).shard(0, 2))


def shuffled():
    return iter(random.sample(range(200), 200))


async def passed_on(items):
    async for item in items:
        yield item


def state_after(pipe, count):
    with pipe.open(workers=0) as run:
        return list(itertools.islice(run, count)), json.loads(json.dumps(run.state_dict()))


@pytest.mark.parametrize(
    "steps",
    [
        lambda pipe: pipe,
        lambda pipe: pipe.repeat(2).batch(3),
        lambda pipe: hr.mix([pipe, hr.Pipeline(range(200))], [1, 1]),
        lambda pipe: hr.zip([hr.Pipeline(range(200)), pipe]),
        lambda pipe: pipe.shuffle(4).flat_map(lambda n: [n, n]),
        lambda pipe: pipe.take(40).repeat(4).stage(passed_on),
        lambda pipe: pipe.map(lambda n: {"input_ids": [n]}, on="thread").bucket(1),
        lambda pipe: pipe.cache(),
    ],
)
def test_a_random_stream_resumes_exactly_if_it_is_seeded_and_is_refused_if_not(steps):
    seeded = steps(hr.Pipeline(shuffled, on="process"))
    _, state = state_after(seeded, 100)
    assert str(list(seeded.open(state=state, workers=0))) == str(list(seeded.open(workers=0))[100:])
    _, state = state_after(steps(hr.Pipeline(shuffled)), 100)
    pipe = steps(hr.Pipeline(shuffled))
    with pytest.raises(ValueError, match="the stream was replayed"):
        list(pipe.open(state=state, workers=0))
    assert list(pipe.open(state=state | {"check_replays": False}, workers=0))


class Sample:
    def __init__(self, **fields):
        vars(self).update(fields)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda n: {"messages": [{"content": [{"text": str(n)}]}]},
        lambda n: Sample(inner=Sample(row=np.full(3, n))),
        lambda n: Image.new("L", (4, 4), n),
        lambda n: pytest.importorskip("pyarrow").record_batch({"text": [str(n)]}),
        lambda n: pytest.importorskip("pandas").DataFrame({"text": [str(n)], "one": [1]}),
        lambda n: {str(n), "all"},
    ],
)
def test_a_replay_is_checked_whatever_the_items_are(wrap):
    wrap(0)  # A missing library skips the test here, and not inside the stream.
    ordered = hr.Pipeline(lambda: map(wrap, range(200)))
    _, state = state_after(ordered, 30)
    assert len(list(ordered.open(state=state, workers=0))) == 170
    with pytest.raises(ValueError, match="the stream was replayed"):
        list(hr.Pipeline(lambda: map(wrap, shuffled())).open(state=state, workers=0))


def test_a_stream_resumes_though_its_folder_has_moved_and_its_items_refer_to_it():
    def stream(folder):
        reader = Sample()
        for reader.position in range(200):
            yield Sample(path=f"{folder}/{reader.position}.jpg", url="https://example.com/a", reader=reader)

    _, state = state_after(hr.Pipeline(lambda: stream("/old")), 30)
    assert next(hr.Pipeline(lambda: stream("/new/data")).open(state=state)).path == "/new/data/30.jpg"


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("other", [range(49), [*range(35), *range(40, 100)]])
def test_a_stream_whose_items_have_changed_is_refused(other, workers):
    _, state = state_after(hr.Pipeline(lambda: iter(range(100)), on="process"), 50)
    with pytest.raises(ValueError, match="the stream was replayed"):
        list(hr.Pipeline(lambda: iter(other), on="process").open(state=state, workers=workers))


def test_one_ranks_state_restores_a_stream_that_shards_itself(monkeypatch):
    pipe = hr.Pipeline(lambda: iter(range(int(os.environ["RANK"]), 10, 2))).shard(0, 1)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    _, state = state_after(pipe, 3)
    monkeypatch.setenv("RANK", "1")
    assert list(pipe.open(state=state, workers=0)) == [7, 9]


def test_a_loader_checks_its_streams_replay():
    with hr.Loader(hr.Pipeline(shuffled), workers=0, output="numpy") as loader:
        assert len(list(itertools.islice(loader, 50))) == 50
        loader.load_state_dict(state := loader.state_dict())
        with pytest.raises(ValueError, match="the stream was replayed"):
            list(loader)
        state["run"]["check_replays"] = False
        loader.load_state_dict(state)
        assert len(list(loader)) == 150
