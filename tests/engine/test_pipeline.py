"""Each method of a pipeline, and each kind of source."""

import asyncio
import os
import threading

import anyio
import numpy as np
import pytest
from running import collect
from watching import soon

import headrace as hr
from headrace import formats
from headrace import transforms as T

PLACES = ["process", "thread", "loop"]


class Numbers(formats.Source):
    """Four bytes to a record, after a header of two."""

    def __init__(self, path, long_reads=False):
        self.path, self.long_reads = path, long_reads

    def __len__(self):
        return 10

    def locate(self, ids):
        return [formats.Extent(self.path, 2 + 4 * index, 4) for index in ids.tolist()]

    def parse(self, records, ids):
        return {"n": np.frombuffer(b"".join(records), "<i4"), "name": [f"#{index}" for index in ids]}


def test_a_pipeline_is_immutable_and_can_be_run_again():
    pipe = hr.Pipeline(range(4))
    longer = pipe.repeat(2)
    assert (list(pipe), list(pipe), list(longer)) == ([0, 1, 2, 3], [0, 1, 2, 3], [0, 1, 2, 3] * 2)


async def counting():
    for number in range(3):
        yield number


@pytest.mark.parametrize(
    "source",
    [
        range(3),
        [0, 1, 2],
        (0, 1, 2),
        np.arange(3),
        {0: 0, 1: 1, 2: 2}.keys(),
        lambda: iter(range(3)),
        counting,
    ],
)
def test_sources_that_repeat(source):
    assert collect(hr.Pipeline(source).repeat(2)) == [0, 1, 2, 0, 1, 2]


@pytest.mark.parametrize("make", [lambda: iter(range(3)), counting])
def test_a_one_shot_stream_is_read_but_not_repeated(make):
    pipe = hr.Pipeline(make())
    with pytest.raises(ValueError, match="only once"):
        pipe.repeat()
    assert collect(pipe) == [0, 1, 2]


def test_a_stream_function_is_called_anew_each_epoch():
    starts = iter([0, 10, 20])
    assert collect(hr.Pipeline(lambda: [next(starts)] * 2).repeat(3)) == [0, 0, 10, 10, 20, 20]


def test_closing_a_channel_flushes_the_last_batch():
    async def main():
        send, receive = anyio.create_memory_object_stream(10)
        with receive:
            async with hr.Pipeline(receive).batch(3).open(workers=0) as run:
                with send:
                    for number in range(5):
                        send.send_nowait(number)
                    first = await anext(run)
                return [first.tolist()] + [batch.tolist() async for batch in run]

    assert asyncio.run(main()) == [[0, 1, 2], [3, 4]]


def test_a_dataset_is_read_in_the_workers_or_on_threads(pool):
    class Where:
        def __init__(self, handle=None):
            self.handle = handle

        def __len__(self):
            return 4

        def __getitem__(self, index):
            assert type(index) is int
            return os.getpid()

    assert os.getpid() not in collect(hr.Pipeline(Where()), pool)
    assert collect(hr.Pipeline(Where(threading.Lock()), on="thread"), pool) == [os.getpid()] * 4


def test_torch_datasets():
    torch = pytest.importorskip("torch")

    class Counting(torch.utils.data.IterableDataset):
        def __len__(self):
            return 3

        def __iter__(self):
            return iter(range(3))

    dataset = torch.utils.data.TensorDataset(torch.arange(6.0).reshape(3, 2), torch.arange(3))
    [(x, y)] = collect(hr.Pipeline(dataset).map(lambda pair: (pair[0].add_(1), pair[1])).batch(3))
    assert (x.tolist(), y.tolist(), x.dtype) == ([[1, 2], [3, 4], [5, 6]], [0, 1, 2], np.float32)
    assert dataset[0][0].tolist() == [0, 1]
    assert collect(hr.Pipeline(Counting())) == [0, 1, 2]


@pytest.mark.parametrize("on", [None, "thread", "loop"])
@pytest.mark.parametrize("long_reads", [False, True])
def test_a_source_of_your_own(tmp_path, pool, on, long_reads):
    (tmp_path / "numbers").write_bytes(b"HR" + (np.arange(9, dtype="<i4") * 7).tobytes())
    pipe = hr.Pipeline(Numbers(tmp_path / "numbers", long_reads), on=on).shuffle().batch(10)
    with pipe.open(workers=pool, on_error="skip") as run:
        [batch] = run
        assert [error.key for error in run.errors] == [f"{tmp_path / 'numbers'}: record 9 at byte 38"]
    assert sorted(batch.ids) == list(range(9))
    assert batch["n"].tolist() == (batch.ids * 7).tolist()
    assert batch["name"] == [f"#{index}" for index in batch.ids]


def test_a_source_with_no_files_runs_in_the_workers(pool):
    class Squares(formats.Source):
        def __len__(self):
            return 5

        def parse(self, records, ids):
            return [(int(index) ** 2, os.getpid()) for index in ids]

    squares, pids = zip(*collect(hr.Pipeline(Squares(), on="process"), pool), strict=True)
    assert squares == (0, 1, 4, 9, 16)
    assert os.getpid() not in pids


@pytest.mark.parametrize("in_pool", [False, True])
def test_long_and_short_files_come_whole_and_in_order(tmp_path, pool, in_pool):
    contents = [os.urandom(size) for size in (5 << 20, 10, 0, 4 << 20, 3000, 5 << 20)]
    for number, data in enumerate(contents):
        (tmp_path / f"{number}.bin").write_bytes(data)
    source = formats.Files(tmp_path)
    assert [sample["data"] for sample in collect(hr.Pipeline(source), pool if in_pool else 0)] == contents

    os.truncate(tmp_path / "0.bin", 100)
    os.remove(tmp_path / "1.bin")
    with hr.Pipeline(source).open(workers=0, on_error="skip") as run:
        assert [sample["data"] for sample in run] == contents[2:]
        assert [type(error.__cause__) for error in run.errors] == [hr.FormatError, FileNotFoundError]


@pytest.mark.parametrize("on", [None, *PLACES])
def test_a_function_runs_where_it_is_told(pool, on):
    async def main():
        pipe = hr.Pipeline([0]).map(lambda _: (os.getpid(), threading.get_ident()), on=on)
        async with pipe.open(workers=pool) as run:
            return await anext(run)

    pid, thread = asyncio.run(main())
    place = "process" if pid != os.getpid() else "loop" if thread == threading.get_ident() else "thread"
    assert place == (on or "process")


def test_functions_apply_in_turn(pool):
    assert collect(hr.Pipeline(range(3)).map(lambda n: n + 1, lambda n: n * 10, str), pool) == [
        "10",
        "20",
        "30",
    ]


@pytest.mark.parametrize("concurrency", [1, 5])
def test_async_maps_overlap_up_to_their_concurrency_and_keep_the_order(concurrency):
    running, most = 0, 0

    async def fetch(number):
        nonlocal running, most
        running += 1
        most = max(most, running)
        await soon(lambda: number < 20 or most >= concurrency)  # The first few go alone, to be weighed.
        await asyncio.sleep(0.001 * (3 - number % 3))
        running -= 1
        return -number

    assert collect(hr.Pipeline(range(40)).map(fetch, concurrency=concurrency)) == [-n for n in range(40)]
    assert most == concurrency


def test_one_thread_at_concurrency_one(pool):
    pipe = hr.Pipeline(range(200)).map(lambda _: threading.get_ident(), on="thread", concurrency=1)
    assert len(set(collect(pipe, pool))) == 1


def test_async_filters_and_flat_maps():
    async def odd(number):
        return number % 2

    async def echo(number):
        yield number
        yield -number

    assert collect(hr.Pipeline(range(4)).filter(odd).flat_map(echo)) == [1, -1, 3, -3]


def test_a_flat_map_may_give_very_many_and_resume_among_them():
    pipe = hr.Pipeline([3000, 0, 2500]).flat_map(range)
    expected = [*range(3000), *range(2500)]
    with pipe.open(workers=0) as run:
        assert [next(run) for _ in range(4100)] == expected[:4100]
        state = run.state_dict()
    assert collect(pipe, state=state) == expected[4100:]


def test_offspring_have_their_parents_id_and_draws_of_their_own():
    pipe = hr.Pipeline(range(2)).flat_map(lambda n: [n] * 3).map(lambda _, rng: {"x": rng.random()}, rng=True)
    [batch] = collect(pipe.batch(6))
    assert batch.ids.tolist() == [0, 0, 0, 1, 1, 1]
    assert len(set(batch["x"].tolist())) == 6


@pytest.mark.slow
@pytest.mark.parametrize("on", PLACES)
@pytest.mark.parametrize("kind", ["list", "dataset", "stream", "arrays", "array"])
def test_a_function_that_works_in_place_leaves_the_source_alone(pool, kind, on):
    values = np.zeros((3, 2))
    samples = [{"x": row} for row in values]

    class Dataset:
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return samples[index]

    def bump(sample):
        sample = sample if isinstance(sample, dict) else {"x": sample}
        sample["x"] += 1
        return sample.pop("x").tolist()

    sources = {"list": samples, "dataset": Dataset(), "stream": lambda: samples, "array": values}
    pipe = hr.Pipeline(sources.get(kind, formats.Arrays(x=values))).map(bump, on=on).repeat(2)
    assert collect(pipe, pool) == collect(pipe, 0) == [[1, 1]] * 6
    assert [sample["x"].tolist() for sample in samples] == [[0, 0]] * 3


async def twice(items):
    async for item in items:
        yield item
        yield item


@pytest.mark.parametrize("on", PLACES)
@pytest.mark.parametrize(
    "double",
    [
        lambda pipe: pipe.flat_map(lambda item: [item, item]),
        lambda pipe: pipe.stage(twice),
        lambda pipe: pipe.sample([0, 0]),
    ],
)
def test_an_item_that_comes_twice_is_changed_once_each_time(pool, double, on):
    pipe = double(hr.Pipeline([np.zeros(1)])).map(lambda x: np.add(x, 1, out=x), on=on)
    assert [x.tolist() for x in collect(pipe, pool)] == [[1], [1]]


def test_a_batch_that_comes_twice_is_changed_once_each_time():
    pipe = hr.Pipeline([{"x": 0}]).batch(1).stage(twice)
    batches = collect(pipe.map(lambda batch: {"x": np.add(batch["x"], 1, out=batch["x"])}))
    assert [batch["x"].tolist() for batch in batches] == [[1], [1]]


def test_sample_takes_a_sequence_or_a_function():
    pipe = hr.Pipeline(list("abcd"))
    assert collect(pipe.sample([3, 0, 3])) == ["d", "a", "d"]
    assert collect(pipe.sample([])) == []
    assert collect(pipe.sample(lambda epoch, rng: [epoch, 3]).repeat(3)) == list("adbdcd")
    drawn = hr.Pipeline(range(1000)).sample(lambda epoch, rng: rng.choice(1000, 5)).repeat(2)
    first = collect(drawn)
    assert (len(drawn), collect(drawn)) == (10, first)
    assert first[:5] != first[5:]
    with pytest.raises(ValueError, match="index 4"):
        collect(pipe.sample([4]))
    with pytest.raises(ValueError, match="as many indices"):
        collect(pipe.sample(lambda epoch, rng: [0] * (epoch + 1)).repeat(2))


def test_a_window_moves_no_item_ahead_by_more_than_its_size():
    shuffled = collect(hr.Pipeline(lambda: range(500)).shuffle(10).repeat(2))
    assert sorted(shuffled[:500]) == sorted(shuffled[500:]) == list(range(500))
    assert shuffled[:500] != shuffled[500:]
    assert max(item - place for place, item in enumerate(shuffled[:500])) == 9


def test_a_window_does_not_depend_on_how_its_items_arrive():
    pipe = hr.Pipeline(range(3000)).shuffle(1100)
    assert collect(pipe) == collect(pipe, memory_limit=2000)
    assert sorted(collect(pipe.shuffle(10**15))) == list(range(3000))


def test_an_endless_repeat_of_nothing_ends():
    assert collect(hr.Pipeline([]).repeat()) == collect(hr.Pipeline(lambda: ()).repeat()) == []


def test_prefetch_works_ahead_of_an_idle_consumer():
    reached = threading.Event()
    pipe = hr.Pipeline(range(10**6)).map(lambda n: reached.set() if n == 50_000 else None, on="thread")
    with pipe.batch(1000).prefetch(60).open(workers=1):
        assert reached.wait(30)


def test_select():
    pipe = hr.Pipeline([{"a/b": 1, "c": "x", "d": 0}, {"a/b": 2, "c": "y"}])
    assert collect(pipe.select("c", "a/b")) == [("x", 1), ("y", 2)]
    assert collect(pipe.select(n="a/b")) == [{"n": 1}, {"n": 2}]
    assert collect(pipe.select("c", "a/b").select(1)) == [(1,), (2,)]
    [batch] = collect(pipe.select(n="a/b", c="c").batch(2).select(m="n"))
    assert (list(batch), batch["m"].tolist(), batch.ids.tolist()) == (["m"], [1, 2], [0, 1])
    with pytest.raises(hr.SampleError, match=r"sample 1: .*no field 'd'"):
        collect(pipe.select("d"))


def test_a_stage_is_called_anew_each_epoch_only_before_repeat():
    async def total(items):
        yield sum([item async for item in items])

    assert collect(hr.Pipeline(range(4)).stage(total).repeat(2)) == [6, 6]
    assert collect(hr.Pipeline(range(4)).repeat(2).stage(total)) == [12]


def test_a_stage_may_stop_early_and_keeps_the_rows_of_batches():
    async def second(items):
        await anext(items)
        yield await anext(items)

    [batch] = collect(hr.Pipeline(formats.Arrays(x=np.arange(6))).repeat().batch(2).stage(second))
    assert batch["x"].tolist() == batch.ids.tolist() == [2, 3]


def test_a_stage_must_yield():
    async def returns(items):
        return []

    with pytest.raises(ValueError, match=r"stage\(returns\) must be an `async def` that yields"):
        collect(hr.Pipeline(range(2)).stage(returns))


@pytest.mark.parametrize(
    "pipe",
    [
        hr.Pipeline(lambda: [1]).take(1),
        hr.Pipeline([1]).repeat(),
        hr.Pipeline([1]).filter(bool),
        hr.Pipeline([1]).batch(1, max_wait=1),
    ],
)
def test_pipelines_with_no_length(pipe):
    with pytest.raises(TypeError, match="no length"):
        len(pipe)
    assert pipe


@pytest.mark.parametrize(
    ("message", "make"),
    [
        ("not a source", lambda _: hr.Pipeline("data/train")),
        ("not a source", lambda _: hr.Pipeline({"x": [1]})),
        ("a source must be", lambda _: hr.Pipeline(5)),
        ("seed", lambda _: hr.Pipeline([1], seed=0.5)),
        ("on must be", lambda _: hr.Pipeline([1], on="gpu")),
        ("needs a buffer", lambda _: hr.Pipeline(iter([1])).shuffle()),
        ("needs a buffer", lambda pipe: pipe.repeat(2).shuffle()),
        ("needs a buffer", lambda pipe: pipe.batch(2).shuffle()),
        ("needs a buffer", lambda pipe: pipe.filter(bool).shuffle()),
        ("buffer", lambda pipe: pipe.shuffle(0)),
        ("buffer", lambda pipe: pipe.shuffle(True)),
        ("integers", lambda pipe: pipe.sample([-1])),
        ("integers", lambda pipe: pipe.sample([0.5])),
        ("integers", lambda pipe: pipe.sample([True, False])),
        ("indexed source", lambda pipe: pipe.batch(2).sample([0])),
        ("rank", lambda pipe: pipe.shard(2, 2)),
        ("world_size", lambda pipe: pipe.shard(0, 0)),
        ("last", lambda pipe: pipe.shard(last="wrap")),
        ("epochs", lambda pipe: pipe.repeat(-1)),
        ("n must be", lambda pipe: pipe.take(-1)),
        ("n must be", lambda pipe: pipe.skip(1.5)),
        ("n must be", lambda pipe: pipe.prefetch(None)),
        ("at least one", lambda pipe: pipe.map()),
        ("a function", lambda pipe: pipe.map([abs])),
        ("is a class", lambda pipe: pipe.map(T.RandomFlip)),
        ("on must be", lambda pipe: pipe.map(abs, on="processes")),
        ("concurrency", lambda pipe: pipe.map(abs, concurrency=0)),
        ("async def", lambda pipe: pipe.map(asyncio.sleep, on="thread")),
        ("a function", lambda pipe: pipe.filter(None)),
        ("a function", lambda pipe: pipe.stage(1)),
        ("select", lambda pipe: pipe.select()),
        ("select", lambda pipe: pipe.select("a", b="c")),
        ("field name", lambda pipe: pipe.select(["a", "b"])),
        ("size", lambda pipe: pipe.batch(0)),
        ("last", lambda pipe: pipe.batch(2, last=True)),
        ("max_wait", lambda pipe: pipe.batch(2, max_wait=float("nan"))),
        ("a function", lambda pipe: pipe.batch(2, collate=1)),
        ("not both", lambda pipe: pipe.batch(2, pad_value=0, collate=list)),
        ("device", lambda pipe: pipe.to_device("tpu")),
        ("only one", lambda pipe: pipe.to_device("cpu").to_device("cpu")),
        ("workers", lambda pipe: pipe.open(workers=-1)),
        ("on_error", lambda pipe: pipe.open(on_error="ignore")),
        ("max_errors", lambda pipe: pipe.open(max_errors=-1)),
        ("timeout", lambda pipe: pipe.open(timeout=0)),
        ("memory_limit", lambda pipe: pipe.open(memory_limit="1 GB")),
    ],
)
def test_a_bad_argument_is_refused_at_once(message, make):
    with pytest.raises(ValueError, match=message):
        make(hr.Pipeline(range(4)))
