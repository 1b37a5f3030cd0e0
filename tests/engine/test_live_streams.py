"""One-shot streams lose nothing between runs, and `max_ahead` bounds what is taken and not delivered."""

import asyncio
import collections
import contextlib
import copy
import dataclasses
import functools
import gc
import io
import itertools
import json
import queue
import random
import socket
import threading
import types
import weakref

import anyio
import numpy as np
import pytest
from running import collect, collect_lists
from watching import at_rest, eventually, leaving_nothing, soon

import headrace as hr
from headrace import fit_loop
from headrace.runtime import backlog

COUNT = 240


async def same(items):
    async for item in items:
        yield item


async def fours(items):
    group = []
    async for item in items:
        group.append(item)
        if len(group) == 4:
            yield group
            group = []


async def one_behind(items):
    held = []
    async for item in items:
        held.append(item)
        if len(held) > 1:
            yield held.pop(0)
    for item in held:
        yield item


async def with_a_reader(items):
    held = asyncio.Queue(3)

    async def read():
        async for item in items:
            await held.put(item)
        await held.put(None)

    reader = asyncio.create_task(read())
    try:
        while (item := await held.get()) is not None:
            yield [item]
    finally:
        reader.cancel()


async def rare(items):
    async for item in items:
        if item % 40 == 39:
            yield item


async def echo(item):
    await asyncio.sleep(0)
    return item


async def uneven(item):
    await asyncio.sleep(0.004 if item % 7 == 0 else 0)
    return item


def flat(value):
    if isinstance(value, list | tuple | np.ndarray):
        return [number for part in value for number in flat(part)]
    return [int(value)] if value >= 0 else []


def others():
    return hr.Pipeline([-1] * 1000)


# Each delivers every item of its source once, and needs this many of them in flight.
KEEPING = {
    "nothing": (lambda pipe: pipe, 1),
    "maps": (lambda pipe: pipe.map(abs, on="thread").map(echo).batch(8), 8),
    "batches of batches": (lambda pipe: pipe.batch(2).batch(3), 6),
    "shuffle": (lambda pipe: pipe.shuffle(16).batch(4), 20),
    "two shuffles": (lambda pipe: pipe.shuffle(5).batch(2).shuffle(3), 13),
    "stage": (lambda pipe: pipe.stage(same).batch(4), 4),
    "grouping stage": (lambda pipe: pipe.stage(fours).batch(2), 8),
    "stage that holds one back": (lambda pipe: pipe.stage(one_behind), 2),
    "stage with a reader": (lambda pipe: pipe.stage(with_a_reader), 5),
    "unordered": (lambda pipe: pipe.map(uneven, ordered=False).batch(4), 4),
    "unordered flat_map": (lambda pipe: pipe.flat_map(lambda n: [-1, n], on="thread", ordered=False), 1),
    "flat_map": (lambda pipe: pipe.flat_map(lambda n: [-1, n]), 1),
    "mix": (lambda pipe: hr.mix([pipe, others().repeat()], [1, 1]).batch(4), 8),
    "concat": (lambda pipe: hr.concat([others().take(2), pipe]).batch(4), 8),
    "zip": (lambda pipe: hr.zip([others(), pipe]).batch(4), 8),
}


def channel(items):
    send, receive = anyio.create_memory_object_stream(len(items))
    with send:
        for item in items:
            send.send_nowait(item)
    return receive


async def agenerator(items):
    for item in items:
        await asyncio.sleep(0)
        yield item


STREAMS = {
    "iterator": iter,
    "generator": lambda items: (item for item in items),
    "channel": channel,
    "async generator": agenerator,
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", STREAMS)
@pytest.mark.parametrize("name", KEEPING)
def test_runs_that_close_early_deliver_each_item_once_between_them(name, kind):
    async def main():
        stream, seen = STREAMS[kind](range(COUNT)), []
        pipe = KEEPING[name][0](hr.Pipeline(stream))
        for count in (3, 0, 1, 5):
            async with pipe.open(workers=0) as run:
                for _ in range(count):
                    seen += flat(await anext(run))
                await asyncio.sleep(0.005)
            left = run.undelivered
            assert sorted(seen + left) == list(range(len(seen + left)))
        async with hr.Pipeline(stream).open(workers=0) as run:
            assert [item async for item in run] == sorted(set(range(COUNT)) - set(seen))
        assert run.undelivered == []
        if kind == "channel":
            stream.close()

    asyncio.run(main())


@pytest.mark.parametrize("name", KEEPING)
def test_blocking_runs_hand_on_what_they_read_ahead(name):
    stream, seen = iter(range(COUNT)), []
    for _ in range(3):
        with KEEPING[name][0](hr.Pipeline(stream)).open(workers=0) as run:
            seen += flat(list(itertools.islice(run, 3)))
            eventually(lambda: run.undelivered)
    assert sorted(seen + collect(hr.Pipeline(stream))) == list(range(COUNT))


def test_take_leaves_in_a_channel_what_it_cannot_use():
    async def main():
        with channel(range(100)) as receive:
            async with hr.Pipeline(receive).skip(1).map(echo).batch(8).take(2).open() as run:
                assert flat([batch async for batch in run]) == list(range(1, 17))
            assert (run.undelivered, receive.receive_nowait()) == ([], 17)

    asyncio.run(main())


def test_dropped_items_do_not_come_again():
    stream = iter(range(COUNT))
    pipe = hr.Pipeline(stream).skip(2).filter(lambda n: n % 2).map(lambda n: n // (n != 5)).take(4)
    assert collect(pipe, on_error="skip") == [3, 7, 9]
    assert [n for n in collect(hr.Pipeline(stream)) if n % 2 or n < 10] == list(range(11, COUNT, 2))


def test_a_failed_run_gives_back_its_items_as_they_were_taken():
    def refilled():
        buffer = np.zeros(2, int)
        for number in range(20):
            buffer[:] = number
            yield buffer

    def spoil(array):
        number, array[:] = array[0], -1
        return 1 // int(number - 6)

    stream = refilled()
    with hr.Pipeline(stream).map(spoil, on="thread").batch(4).open() as run, pytest.raises(hr.SampleError):
        list(run)
    assert [array[0] for array in run.undelivered[:3]] == [4, 5, 6]
    assert collect_lists(hr.Pipeline(stream)) == [[n, n] for n in range(4, 20)]


def test_an_item_that_a_blocked_thread_gets_late_comes_first():
    items = queue.Queue()
    stream = iter(items.get, None)
    items.put(0)
    with hr.Pipeline(stream).open() as first:
        assert next(first) == 0
        eventually(lambda: items.not_empty._waiters)
    with hr.Pipeline(stream).open() as second:
        for item in (1, 2, 3, None):
            items.put(item)
        assert list(second) == [1, 2, 3]
    assert first.undelivered == [1]


@pytest.mark.parametrize("kind", ["async generator", "shielded"])
def test_an_item_that_an_await_gets_late_comes_first(kind):
    async def main():
        items, waiting = asyncio.Queue(), asyncio.Event()

        async def generator():
            while waiting.set() or (item := await items.get()) is not None:
                yield item

        class Shielded:
            def __aiter__(self):
                return self

            async def __anext__(self):
                with anyio.CancelScope(shield=True):
                    return await anext(inner)

        async def consume():
            async with hr.Pipeline(stream).open() as run:
                await anext(run)

        inner = generator()
        stream = Shielded() if kind == "shielded" else inner
        task = asyncio.create_task(consume())
        await waiting.wait()
        task.cancel()
        await asyncio.wait([task])
        async with hr.Pipeline(stream).open() as run:
            for item in (1, 2, 3, None):
                items.put_nowait(item)
            assert [item async for item in run] == [1, 2, 3]

    asyncio.run(main())


def test_a_generator_that_failed_unseen_fails_the_next_run():
    def failing():
        yield from range(3)
        raise KeyError("lost")

    stream = failing()
    with hr.Pipeline(stream).open() as run:
        next(run)
        eventually(lambda: stream.gi_frame is None)
    with hr.Pipeline(stream).open() as run:
        assert [next(run), next(run)] == [1, 2]
        with pytest.raises(hr.Error, match="earlier run: KeyError"):
            next(run)
    assert collect(hr.Pipeline(stream)) == []


def test_blocking_runs_go_on_with_an_async_generator_until_it_is_dropped():
    closed = []

    async def generator():
        loop = asyncio.get_running_loop()
        try:
            for number in itertools.count():
                await asyncio.sleep(0.001)
                assert asyncio.get_running_loop() is loop
                yield number
        finally:
            await asyncio.sleep(0.001)
            closed.append(True)

    collect(others())  # The process's first loop opens a pipe that stays.
    with leaving_nothing():
        pipe = hr.Pipeline(generator()).filter(bool).take(3)
        assert [collect(pipe) for _ in range(3)] == [[1, 2, 3], [4, 5, 6], [7, 8, 9]]
        assert not closed
        del pipe
        eventually(lambda: gc.collect() is None or closed)
    with leaving_nothing():
        pipe = hr.Pipeline(agenerator(range(5))).take(3)
        assert [collect(pipe), collect(pipe)] == [[0, 1, 2], [3, 4]]


def test_an_async_generator_whose_loop_has_closed_does_not_just_end():
    async def two(pipe):
        async with pipe.open() as run:
            return [await anext(run), await anext(run)]

    pipe = hr.Pipeline(agenerator(range(1000))).take(2)
    assert asyncio.run(two(pipe)) == [0, 1]
    with pytest.raises(hr.Error, match="closed along with the event loop"):
        asyncio.run(two(pipe))


def saved_after(pipe, count, **options):
    with pipe.open(workers=0, **options) as run:
        seen = flat(list(itertools.islice(run, count)))
    return seen, json.loads(json.dumps(run.state_dict())), run.undelivered


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 3, 30])
@pytest.mark.parametrize("name", ["nothing", "maps", "shuffle", "stage", "zip"])
def test_a_state_goes_on_with_the_remaining_items_and_refuses_a_restart(name, count):
    then, stream = KEEPING[name][0], STREAMS["generator"](range(999))
    seen, state, left = saved_after(then(hr.Pipeline(stream)), count)
    restarted = STREAMS["generator"](range(999))
    for _ in range(2):
        with pytest.raises(ValueError, match="started again"):
            collect(then(hr.Pipeline(restarted)), state=state)
    for rest in (stream, iter([*left, *range(len(seen + left), 999)])):
        assert sorted(seen + flat(collect(then(hr.Pipeline(rest)), state=state))) == list(range(999))


@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_an_item_whose_new_items_were_partly_delivered_comes_again(count):
    def pipe():
        return hr.Pipeline(iter(range(0, 60, 3))).flat_map(lambda n: range(n, n + 3))

    seen, _, _ = saved_after(again := pipe(), count)
    assert collect(again) == list(range(count // 3 * 3, 60))
    state, seen, exact = None, [], pipe()
    for step in (count, 0, 1, count, 99):
        more, state, _ = saved_after(exact, step, state=state)
        seen += more
    assert seen == list(range(60))


def test_a_restart_is_refused_after_several_runs_and_through_a_loader():
    stream = iter(range(99))
    saved_after(hr.Pipeline(stream), 3)
    _, state, _ = saved_after(hr.Pipeline(stream), 20)
    _, state, _ = saved_after(hr.Pipeline(iter(range(23, 99))), 20, state=state)
    with pytest.raises(ValueError, match="started again"):
        collect(hr.Pipeline(iter(range(99))), state=state, max_ahead=2)
    with hr.Loader(hr.Pipeline(iter(range(9))), output="numpy") as loader:
        next(iter(loader))
        state = loader.state_dict()
        list(loader)
        at_end = loader.state_dict()
    loader = hr.Loader(hr.Pipeline(iter(range(9))), output="numpy", state=state)
    assert loader.state_dict() == state
    with pytest.raises(ValueError, match="started again"):
        list(loader)
    assert list(hr.Loader(hr.Pipeline(iter(range(9))), output="numpy", state=at_end)) == list(range(9))


def test_a_queue_may_give_the_same_items_after_a_resume():
    def pipe():
        items = queue.Queue()
        for item in (0, 1, 2, None):
            items.put(item)
        return hr.Pipeline(iter(items.get, None))

    _, state, _ = saved_after(pipe(), 2)
    assert collect(pipe(), state=state) == [0, 1, 2]
    with pytest.raises(ValueError, match="damaged"):
        pipe().open(state=state | {"heads": [1]})


class Item:
    pass


@pytest.mark.parametrize("kind", ["iterator", "generator"])
def test_a_stream_that_is_dropped_frees_its_backlog(kind):
    stream = STREAMS[kind](Item() for _ in itertools.count())
    stream = map(lambda item: item, stream) if kind == "iterator" else stream  # noqa: C417
    with hr.Pipeline(stream).open() as run:
        next(run)
        eventually(lambda: run.undelivered)  # noqa: F821
    item = weakref.ref(run.undelivered[0])
    del run
    gc.collect()
    assert item() is not None
    del stream
    gc.collect()
    assert item() is None


def test_a_waiting_async_generator_that_is_dropped_is_closed():
    async def main():
        items, closed = asyncio.Queue(), []

        async def generator():
            try:
                yield 0
                yield await items.get()
            finally:
                closed.append(True)

        async with hr.Pipeline(generator()).open() as run:
            await anext(run)
            await asyncio.sleep(0.01)
        del run
        await soon(lambda: gc.collect() is None or closed)
        assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(main())


class Counted:
    """An indexed source that counts its reads."""

    def __init__(self, taken):
        self.taken = taken

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        self.taken.append(index)
        return index


def counted(kind, taken):
    def stream():
        return (taken.append(number) or number for number in range(COUNT))

    if kind == "indexed":
        return hr.Pipeline(Counted(taken), on="thread")
    return hr.Pipeline(stream if kind == "function" else stream())


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["indexed", "function", "one-shot"])
@pytest.mark.parametrize("name", KEEPING)
def test_max_ahead_holds_at_the_least_that_works(name, kind):
    (then, least), taken, seen = KEEPING[name], [], []
    with then(counted(kind, taken)).open(workers=0, max_ahead=least) as run:
        for number, item in enumerate(run):
            seen += flat(item)
            if number == 1 and kind == "one-shot":
                at_rest(lambda: len(taken))
            assert len(taken) - len(seen) <= least
    assert sorted(seen) == list(range(COUNT))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["indexed", "function", "one-shot"])
def test_max_ahead_is_used_to_the_full(kind):
    taken = []
    with hr.Loader(counted(kind, taken).batch(2), output="numpy", workers=1, max_ahead=5) as loader:
        for number, _ in enumerate(itertools.islice(loader, 3), 1):
            assert at_rest(lambda: len(taken)) == 2 * number + 5


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mix", "concat"])
def test_an_indexed_combination_is_one_source(kind):
    taken = []
    pipes = [counted("indexed", taken)] * 2
    pipe = (hr.mix(pipes, [1, 1]) if kind == "mix" else hr.concat(pipes)).shard(1, 2).batch(4)
    with pipe.open(workers=1, max_ahead=5) as run:
        first = next(run).tolist()
        assert 8 <= at_rest(lambda: len(taken)) <= 9
        assert [first, *(batch.tolist() for batch in run)] == collect_lists(pipe)


def test_max_ahead_bounds_the_items_behind_a_slow_unordered_call():
    async def main():
        taken, released = [], asyncio.Event()

        async def score(item):
            if item == 0:
                await released.wait()
            return item

        pipe = counted("one-shot", taken).map(score, ordered=False)
        async with pipe.open(max_ahead=3) as run:
            for count in range(1, 21):
                assert await anext(run) == count
                assert len(taken) <= count + 3
        assert run.undelivered == [0, *range(21, len(taken))]

    asyncio.run(main())


@pytest.mark.slow
def test_max_ahead_holds_for_a_stream_in_a_worker(tmp_path):
    def stream():
        for number in range(30):
            (tmp_path / str(number)).touch()
            yield number

    with hr.Pipeline(stream, on="process").batch(2).open(workers=1, max_ahead=3) as run:
        assert flat([next(run), next(run)]) == [0, 1, 2, 3]
        assert at_rest(lambda: len(list(tmp_path.iterdir()))) == 7
        assert flat(list(run)) == list(range(4, 30))


DROPPING = {
    "filter": lambda pipe: pipe.filter(lambda n: n % 40 == 39).batch(2),
    "stage": lambda pipe: pipe.stage(rare).batch(2),
    "stages": lambda pipe: pipe.flat_map(lambda n: [n, n]).stage(same).stage(rare).batch(2),
    "flat_map": lambda pipe: pipe.flat_map(lambda n: [n] * 3 * (n % 40 == 39)).batch(4),
    "unordered": lambda pipe: pipe.filter(lambda n: n % 40 == 39, ordered=False, concurrency=1).batch(2),
    "skip": lambda pipe: pipe.filter(bool).skip(200).batch(4),
    "shard": lambda pipe: pipe.filter(bool).shard(1, 3).batch(2),
    "bad samples": lambda pipe: pipe.map(lambda n: n // (n % 40 > 9)).batch(4),
    "take": lambda pipe: pipe.filter(bool).take(3).repeat(9).batch(4),
    "last": lambda pipe: pipe.take(7).batch(4, last="drop").repeat(5),
    "cache": lambda pipe: pipe.filter(bool).take(9).cache().repeat(3).batch(4),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["indexed", "function"])
@pytest.mark.parametrize("name", DROPPING)
def test_dropped_items_make_room_also_on_a_resume(name, kind):
    pipe = DROPPING[name](hr.Pipeline(range(COUNT) if kind == "indexed" else lambda: range(COUNT)))
    on_error = "replace" if kind == "indexed" else "skip"
    with pipe.open(workers=0, max_ahead=4, on_error=on_error) as run:
        first, state = [next(run).tolist(), next(run).tolist()], run.state_dict()
    rest = collect_lists(pipe, max_ahead=4, on_error=on_error, state=state)
    assert first + rest == collect_lists(pipe, on_error=on_error)


def test_a_loaders_broken_epochs_make_room():
    pipe = hr.Pipeline(range(40)).shuffle().shuffle(4).batch(4)
    with hr.Loader(pipe, output="numpy", workers=1, max_ahead=8) as loader:
        for _ in range(4):
            next(iter(loader))
        state = loader.state_dict()
        assert sorted(flat(list(loader))) == list(range(40))
        loader.load_state_dict(state)
        assert len(list(loader)) == 9


@pytest.mark.parametrize("name", ["maps", "batches of batches", "shuffle", "two shuffles", "zip"])
def test_a_max_ahead_that_would_stall_is_refused(name):
    then, least = KEEPING[name]
    with pytest.raises(ValueError, match=f"Raise max_ahead to {least}"):
        collect(then(hr.Pipeline(iter(range(9)))), max_ahead=least - 1)


class Rollout:
    def __init__(self, tokens, version):
        self.tokens, self.version = tokens, version


def record_types():
    fields = {"tokens": (list, ...), "version": (int, ...)}
    yield from (Rollout, types.SimpleNamespace, dataclasses.make_dataclass("Slots", fields, slots=True))
    yield pytest.importorskip("pydantic").create_model("Model", **fields)


@pytest.mark.parametrize("number", range(4))
def test_an_undelivered_object_is_as_it_was_taken(number):
    async def change(rollout):
        rollout.tokens.append(-1)
        rollout.version += 1
        return rollout

    kind = next(itertools.islice(record_types(), number, None))
    given = [kind(tokens=[n], version=0) for n in range(9)]
    pipe = hr.Pipeline(iter(given)).map(change)
    assert collect(pipe.batch(10, last="drop"), workers=0) == []
    assert [each.version for each in given] == [1] * 9
    assert [(each.tokens, each.version) for each in collect(pipe)] == [([n, -1], 1) for n in range(9)]


@dataclasses.dataclass
class Turn:
    tokens: list
    rollout: Rollout = None


def with_a_cycle():
    rollout = Rollout([Turn([1])], 0)
    rollout.tokens[0].rollout = rollout
    return rollout


def image():
    return pytest.importorskip("PIL.Image").new("L", (2, 2))


def with_gradients():
    return Rollout(pytest.importorskip("torch").ones(2, requires_grad=True) * 2, 0)


# How to make the object, to change it in place and to read it.
NESTED = {
    "dataclass": (lambda: Turn([1]), lambda turn: turn.tokens.append(2), lambda turn: turn.tokens),
    "cycle": (
        with_a_cycle,
        lambda rollout: rollout.tokens[0].tokens.clear(),
        lambda rollout: (rollout.tokens[0].tokens, rollout.tokens[0].rollout is rollout),
    ),
    "array": (lambda: Turn(np.ones(2)), lambda turn: turn.tokens.fill(0), lambda turn: turn.tokens.sum()),
    "tensor": (with_gradients, lambda each: each.tokens.data.zero_(), lambda each: each.tokens.tolist()),
    "objects": (lambda: np.array([Turn([1])]), lambda all: all[0].tokens.clear(), lambda all: all[0].tokens),
    "set": (lambda: {1}, set.clear, sorted),
    "deque": (lambda: collections.deque([[1]], 3), lambda each: each[0].clear(), repr),
    "defaultdict": (lambda: collections.defaultdict(list, a=[1]), lambda each: each["b"], repr),
    "bytearray": (lambda: bytearray(b"ab"), bytearray.clear, bytes),
    "BytesIO": (lambda: io.BytesIO(b"ab"), io.BytesIO.read, io.BytesIO.tell),
    "image": (image, lambda each: each.putpixel((0, 0), 9), lambda each: each.tobytes()),
}


@pytest.mark.parametrize("name", NESTED)
def test_an_object_within_an_undelivered_item_is_as_it_was_taken(name):
    make, change, read = NESTED[name]
    make()  # It skips the test if a library is missing.

    async def spoil(item):
        change(item["parts"][0].tokens)
        return 0

    stream = ({"parts": [Rollout(make(), 0)]} for _ in range(3))
    for _ in range(2):
        with hr.Pipeline(stream).map(spoil).batch(4, last="drop").open(workers=0) as run:
            assert list(run) == []
        assert [read(item["parts"][0].tokens) for item in run.undelivered] == [read(make())] * 3
    assert [read(item["parts"][0].tokens) for item in collect(hr.Pipeline(stream))] == [read(make())] * 3


def test_handles_and_shared_or_unchanged_objects_stay_the_same_objects():
    async def spoil(item):
        item.tokens.append(2)
        item.calls.version += 1
        item.handles[0].set()
        item.handles[1].put_nowait(0)
        return 0

    async def main():
        calls, (send, receive) = Rollout([], 0), anyio.create_memory_object_stream()
        with send, receive, socket.socket() as connection:
            given = [Rollout([1], 0) for _ in range(3)]
            for each in given:
                each.calls, each.reply = calls, Rollout(threading.Event(), 0)
                each.handles = [asyncio.Event(), queue.Queue(), asyncio.Future(), connection, send, object()]
            async with hr.Pipeline(iter(given)).map(spoil).batch(4, last="drop").open(workers=0) as run:
                assert [batch async for batch in run] == []
        for each, left in zip(given, run.undelivered, strict=True):
            assert (each.tokens, left.tokens) == ([1, 2], [1])
            assert (left.calls, left.reply, left.handles) == (calls, each.reply, each.handles)

    asyncio.run(main())


def test_max_wait_allows_a_max_ahead_below_the_batch():
    assert collect_lists(hr.Pipeline(range(4)).batch(8, max_wait=0.05), max_ahead=1) == [[0], [1], [2], [3]]
    with pytest.raises(ValueError, match="max_ahead must be"):
        hr.Pipeline(range(4)).open(max_ahead=0)


class Threes:
    def __init__(self):
        self.group = []

    async def __call__(self, items):
        async for item in items:
            self.group.append(item)
            if len(self.group) == 3:
                group, self.group = self.group, []
                yield group

    def state_dict(self):
        return {"group": self.group}

    def load_state_dict(self, state):
        self.group = state["group"]


def twice(number):
    return [2 * number, 2 * number + 1]


RESUMED = {
    "shard": lambda pipe: pipe.shard(1, 3),
    "shard, flat_map": lambda pipe: pipe.shard(0, 2, last="keep").flat_map(twice),
    "skip, flat_map": lambda pipe: pipe.skip(2).flat_map(twice),
    "skip, shuffle": lambda pipe: pipe.skip(2).shuffle(4),
    "skip, stage, cache": lambda pipe: pipe.skip(2).stage(same).cache(),
    "flat_map, shuffle": lambda pipe: pipe.flat_map(twice).shuffle(4),
    "flat_map, mix, shuffle": lambda pipe: hr.mix([pipe.flat_map(twice)], [1]).shuffle(4),
    "batch, flat_map": lambda pipe: pipe.batch(4).flat_map(np.ndarray.tolist),
    "stage with state, flat_map": lambda pipe: pipe.stage(Threes()).flat_map(list),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", RESUMED)
def test_resumes_on_the_same_stream_lose_and_repeat_nothing(name):
    whole = collect(RESUMED[name](hr.Pipeline(iter(range(40)))), workers=0)
    pipe, seen, state = RESUMED[name](hr.Pipeline(iter(range(40)))), [], None
    for count in (1, 2, 4, 100):
        with pipe.open(workers=0, state=state) as run:
            seen += itertools.islice(run, count)
            at_rest(lambda: len(run.undelivered))
            state = json.loads(json.dumps(run.state_dict()))
    assert sorted(seen) == sorted(whole)


def test_a_shard_of_a_one_shot_stream_goes_on_under_the_least_max_ahead():
    pipe = hr.Pipeline(iter(range(60))).shard(1, 3).batch(4)
    assert flat(collect(pipe, workers=0, max_ahead=6)) == list(range(1, 60, 3))


@pytest.mark.slow
@pytest.mark.parametrize("resumes", [True, False])
def test_a_stage_with_state_before_a_shuffle_buffer_goes_on_with_the_state_or_without(resumes):
    pipe = hr.Pipeline(iter(range(40))).stage(Threes()).shuffle(4)
    seen, state = stopped(pipe, 2)
    assert sorted(flat(seen + collect(pipe, workers=0, state=state if resumes else None))) == list(range(39))


def test_a_resumed_concat_starts_a_later_one_shot_stream_afresh():
    pipe = hr.concat([hr.Pipeline(iter([[0], [1]])), hr.Pipeline(iter(range(8))).skip(2).stage(Threes())])
    with pipe.open(workers=0, max_ahead=2) as run:
        first, state = next(run), run.state_dict()
    assert [first, *collect(pipe, workers=0, state=state)] == [[0], [1], [2, 3, 4], [5, 6, 7]]


async def unchanged(item):
    return item


def stopped(pipe, count):
    """The first items and the state after them, once the run has read as far ahead as it will."""
    with pipe.open(workers=0) as run:
        seen = list(itertools.islice(run, count))
        with contextlib.suppress(ValueError):  # A stage may hold items unseen.
            at_rest(lambda: len(run.undelivered))
        return seen, json.loads(json.dumps(run.state_dict()))


def beside_a_list(pipe):
    return hr.mix([pipe, hr.Pipeline([100, 101])], [1, 9], until="all")


AHEAD_OF_THE_CURSOR = {
    "state, filter": lambda pipe: pipe.stage(Threes()).filter(lambda row: row[0] % 2),
    "state, mix, filter": lambda pipe: beside_a_list(pipe.stage(Threes())).filter(bool),
    "state, unordered": lambda pipe: pipe.stage(Threes()).map(unchanged, ordered=False),
    "take, filter": lambda pipe: pipe.take(7).filter(lambda n: n % 2),
    "take, shuffle": lambda pipe: pipe.take(7).shuffle(3),
    "take, unordered": lambda pipe: pipe.take(7).map(unchanged, ordered=False),
    "stage, flat_map": lambda pipe: pipe.stage(same).flat_map(twice),
    "stage, mix, flat_map": lambda pipe: hr.mix([pipe.stage(same)], [1]).flat_map(twice),
    "stage, flat_map, shuffle": lambda pipe: pipe.stage(same).flat_map(twice).shuffle(3),
    "stage, unordered": lambda pipe: pipe.stage(same).flat_map(twice, ordered=False),
    "stage, skip, mix": lambda pipe: beside_a_list(pipe.stage(same).skip(2)),
    "mix, skip": lambda pipe: beside_a_list(pipe).skip(1).shuffle(3),
    "cache, shuffle": lambda pipe: pipe.cache().shuffle(3),
    "zip, shuffle": lambda pipe: hr.zip([pipe, hr.Pipeline(range(100, 140))]).map(sum).shuffle(3),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", AHEAD_OF_THE_CURSOR)
def test_a_resume_is_exact_where_steps_settle_items_ahead_of_the_cursor(name):
    pipe, other = (AHEAD_OF_THE_CURSOR[name](hr.Pipeline(iter(range(40)))) for _ in "ab")
    seen, state = stopped(pipe, 1)
    assert sorted(flat(seen + collect(pipe, workers=0, state=state))) == sorted(flat(collect(other)))


def test_a_loader_and_its_copy_keep_the_count_of_take():
    def pipe(items):
        return hr.Pipeline(iter(items)).take(7).filter(lambda n: n % 2)

    with hr.Loader(pipe(range(20)), output="numpy", workers=0) as loader:
        assert next(iter(loader)) == 1
        state = loader.state_dict()
        assert copy.copy(loader).state_dict() == state
    rest = hr.Loader(pipe([*loader.undelivered, *range(20, 30)]), output="numpy", workers=0, state=state)
    assert rest.state_dict() == state
    assert list(rest) == [3, 5]


def test_a_batch_that_lightning_has_only_read_ahead_comes_again_from_a_corpus(monkeypatch):
    monkeypatch.setattr(fit_loop, "trained_steps", lambda: 0)
    monkeypatch.setattr(fit_loop, "progress", lambda: fit_loop.Progress(None, unused=1, trained=2))

    def pipe():
        return hr.concat([hr.Pipeline(range(5)), hr.Pipeline(iter([]))])

    with hr.Loader(pipe(), output="numpy", workers=0) as loader:
        assert list(itertools.islice(loader, 3)) == [0, 1, 2]
        state = loader.state_dict()
    assert collect(pipe(), state=state["run"]) == [2, 3, 4]


async def sums(items):
    async for group in fours(items):
        yield sum(group) + 1000


async def doubled(items):
    async for item in items:
        yield item
        yield item


REFUSED = {
    "two outputs for an input": (lambda pipe: pipe.stage(doubled), "Give the stage state_dict"),
    "a group of other items": (lambda pipe: pipe.shuffle(9).batch(4).flat_map(list), "Put flat_map before"),
    "take of other items": (lambda pipe: pipe.shuffle(9).take(4).flat_map(twice), "Put flat_map before take"),
    "a state between shuffles": (lambda pipe: pipe.shuffle(9).stage(Threes()).shuffle(9), "only one side"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_resume_that_would_lose_or_repeat_items_is_refused(name):
    steps, message = REFUSED[name]
    pipe = steps(hr.Pipeline(iter(range(40))))
    _, state = stopped(pipe, 5)
    with pytest.raises(ValueError, match=f"cannot resume exactly.*{message}"):
        collect(pipe, workers=0, state=state)


@pytest.mark.parametrize("damage", [1, {"steps": [], "begun": []}, {"steps": [{"count": ""}], "begun": [[]]}])
def test_damaged_progress(damage):
    _, state = stopped(pipe := hr.Pipeline(iter(range(9))).take(5), 1)
    with pytest.raises(ValueError, match="damaged"):
        collect(pipe, workers=0, state=state | {"progress": damage})


def test_the_next_run_is_told_of_a_stage_that_may_have_held_items():
    stream = iter(range(40))
    assert collect(hr.Pipeline(stream).take(8).stage(sums)) == [1006, 1022]
    with hr.Pipeline(stream).stage(sums).take(1).open() as run:
        assert list(run) == [1038]
    with pytest.raises(ValueError, match=r"not all known: stage\(sums\) has no state"):
        _ = run.undelivered
    with pytest.raises(ValueError, match=r"may have lost items when it closed: stage\(sums\)"):
        collect(hr.Pipeline(stream))
    assert collect(hr.Pipeline(stream))[0] == 12


def test_the_items_that_a_stage_has_passed_over_come_again():
    async def evens_first(items):
        odds = []
        async for item in items:
            if item % 2:
                odds.append(item)
            else:
                yield item
        for item in odds:
            yield item

    stream = iter(range(99))
    seen = collect(hr.Pipeline(stream).stage(evens_first).take(5), max_ahead=2)
    assert sorted(seen + collect(hr.Pipeline(stream))) == list(range(99))


class Rare(Threes):
    async def __call__(self, items):
        async for item in rare(items):
            yield item


@pytest.fixture
def little_is_kept(monkeypatch):
    monkeypatch.setattr(backlog, "MOST_KEPT_BYTES", 10 * backlog.ITEM_BYTES)


def test_a_stage_whose_unused_inputs_were_let_go_resumes_only_from_a_state_that_has_them(little_is_kept):
    pipe = hr.Pipeline(iter(range(81))).stage(Rare())
    with pytest.raises(ValueError, match="over 256 MB"):
        collect(pipe, state=stopped(pipe, 1)[1])
    pipe = hr.Pipeline(iter(range(81))).stage(Rare())
    seen, state = stopped(pipe, 2)
    assert seen + collect(pipe, state=state) == [39, 79]
    pipe = hr.Pipeline(iter(range(999))).stage(lambda items: rare(items))
    assert collect(pipe.take(2)) == [39, 79]
    with pytest.raises(ValueError, match="over 256 MB"):
        collect(pipe)
    pipe = hr.Pipeline(iter(range(160))).stage(rare)  # It keeps nothing, so the run need not keep its inputs.
    with pipe.open(workers=0) as run:
        seen = [next(run), next(run)]
    assert seen + collect(pipe, state=run.state_dict()) == [39, 79, 119, 159]


def test_a_state_that_the_run_has_dropped_too_much_past_is_taken_again(little_is_kept):
    items, dropped = queue.Queue(), []
    pipe = hr.Pipeline(iter(items.get, None)).take(50)
    pipe = pipe.filter(lambda n: n < 0 or dropped.append(n), on="thread")
    with pipe.open(workers=1) as run:
        early = run.state_dict()
        for number in range(40):
            items.put(number)
        eventually(lambda: len(dropped) == 40)
        at_rest(lambda: len(dropped))
    with pytest.raises(ValueError, match="Call state_dict again"):
        _ = run.undelivered
    with pytest.raises(ValueError, match="Call state_dict again"):
        collect(pipe, state=early)
    state = run.state_dict()
    for number in range(-30, 0):
        items.put(number)
    assert collect(pipe, state=state) == list(range(-30, -20))


def test_max_ahead_counts_all_but_the_items_that_a_stage_has_gone_past():
    taken, read = [], []

    async def sieve(items):
        async for item in items:
            read.append(item)
            if item % 10 == 9:
                yield item

    with counted("one-shot", taken).stage(sieve).open(workers=0, max_ahead=3) as run:
        assert next(run) == 9
        at_rest(lambda: len(taken))
        assert taken == read == list(range(len(taken)))
        assert 1 <= sum(item % 10 == 9 for item in taken[10:]) <= 3


async def distinct_fours(items):
    async for group in fours(distinct(items)):
        yield group


@pytest.mark.parametrize("limit", [8, 40])
def test_a_stage_may_drop_any_number_of_items_and_group_the_rest(limit):
    pipe = hr.Pipeline([n // 50 for n in range(4000)]).stage(distinct).batch(4)
    assert flat(collect(pipe, workers=0, max_ahead=limit)) == list(range(80))
    pipe = hr.Pipeline(n for n in range(2000) for _ in range(1 + (n % 5 == 2))).stage(distinct_fours)
    assert flat(collect(pipe, workers=0, max_ahead=limit)) == list(range(2000))


def test_a_value_that_may_have_come_of_a_dropped_item_is_never_delivered():
    async def late(items):
        first = None
        async for item in items:
            first = first or [item + 0.5]
            if item:
                yield first if item == 60 else item

    seen = []
    with pytest.raises(ValueError, match=r"too small for stage\(late\).*in a later map"):
        for item in hr.Pipeline(iter(range(99))).stage(late).open(workers=0, max_ahead=1):
            seen.append(item)
    assert seen == list(range(1, 60))


def test_a_restart_is_noticed_after_many_equal_items():
    def pipe():
        return hr.Pipeline(iter([0] * 20 + [1, 2, 3]))

    with pytest.raises(ValueError, match="started again"):
        collect(pipe(), state=stopped(pipe(), 22)[1])


def test_flat_map_after_a_stage_resumes_between_two_outputs_of_the_stage():
    pipe = hr.Pipeline(iter(range(5))).stage(same).flat_map(twice)
    seen, state = stopped(pipe, 4)
    assert seen + collect(pipe, workers=0, state=state) == list(range(10))


def test_skip_does_not_run_again_before_its_streams_first_delivery():
    pipe = beside_a_list(hr.Pipeline(iter(range(8))).skip(2))
    seen, state = stopped(pipe, 1)
    assert seen == [100]
    rest = collect(beside_a_list(hr.Pipeline(iter(range(2, 8))).skip(2)), workers=0, state=state)
    assert sorted(rest) == [*range(2, 8), 101]
    assert sorted(collect(pipe, workers=0, state=state)) == [*range(2, 8), 101]


def test_take_resumes_before_a_cache_whether_or_not_the_cache_is_complete():
    pipe = hr.Pipeline(iter(range(40))).take(7).cache()
    seen, state = stopped(pipe, 1)
    assert seen + collect(pipe, workers=0, state=state) == list(range(7))
    again = hr.Pipeline(iter(range(1, 40))).take(7).cache()
    assert seen + collect(again, workers=0, state=state) == list(range(7))
    del state["progress"]  # As the first release saved it.
    with pytest.raises(ValueError, match="lacks the count of take"):
        collect(hr.Pipeline(iter(range(1, 40))).take(7).cache(), workers=0, state=state)


def test_flat_map_repeats_nothing_where_the_state_has_no_place_in_its_stream():
    async def first_is_slow(number):
        await asyncio.sleep(0.2 * (number == 0))
        return number

    pieces = hr.Pipeline(iter(range(4))).flat_map(twice).stage(same)
    pipe = hr.concat([pieces]).map(first_is_slow, ordered=False)
    seen, state = stopped(pipe, 1)
    assert sorted(seen + collect(pipe, workers=0, state=state)) == list(range(8))


async def distinct(items):
    seen = set()
    async for item in items:
        if item not in seen:
            seen.add(item)
            yield item


async def sliding(items):
    window = []
    async for item in items:
        if len(window := [*window[-1:], item]) == 2:
            yield window


async def replaying(items):
    seen = []
    async for item in items:
        seen.append(item)
        yield seen[len(seen) // 2]


async def totals(items, total=0):
    async for item in items:
        yield (total := total + item)


async def delegating(items):
    async for item in distinct(items):
        yield item


async def after_a_marker(items):
    async for item in items:
        if item == 1:
            break
    async for item in items:
        yield item


async def by_turns(items):
    for item in (1, -1):
        async for item in items:
            yield item


SEEN = set()


async def distinct_in_a_global(items):
    async for item in items:
        if item not in SEEN:
            SEEN.add(item)
            yield item


def distinct_in_a_closure(seen):
    async def stage(items):
        async for item in items:
            if item not in seen:
                seen.add(item)
                yield item

    return stage


REMEMBERING = [distinct, sliding, replaying, sums, totals, delegating, after_a_marker, by_turns]


@pytest.mark.parametrize("stage", [*REMEMBERING, distinct_in_a_global, distinct_in_a_closure(set())])
def test_the_first_state_of_a_stage_that_may_remember_is_refused(stage):
    pipe = hr.Pipeline(n // 2 for n in range(COUNT)).stage(stage).shuffle(2).batch(1, collate=list)
    message = rf"stage\(.*{stage.__name__}\) has no state.*state_dict and load_state_dict, with an empty"
    with pipe.open(workers=0) as run:
        for _ in range(3):
            with pytest.raises(ValueError, match=message):
                run.state_dict()
            next(run)
    assert "refused, because stage(" in pipe.explain()


def test_a_loader_refuses_the_state_of_a_stage_that_may_remember_and_goes_on():
    pipe = hr.mix([hr.Pipeline(n // 2 for n in range(8)).stage(distinct)], [1])
    with hr.Loader(pipe, output="numpy", workers=0) as loader:
        assert next(items := iter(loader)) == 0
        with pytest.raises(ValueError, match=r"stage\(distinct\) has no state"):
            loader.state_dict()
        assert list(items) == [1, 2, 3]


@pytest.mark.parametrize("earlier", [same, Threes()])
def test_a_stage_that_may_remember_resumes_from_no_other_stages_state(earlier):
    _, state = stopped(hr.Pipeline(iter(range(40))).stage(earlier), 2)
    with pytest.raises(ValueError, match=r"cannot resume exactly.*stage\(distinct\) has no state"):
        collect(hr.Pipeline(iter(range(6, 40))).stage(distinct), state=state)


def test_what_a_stage_with_no_state_left_out_is_not_lost_to_the_next_run():
    stream = (n // 2 for n in range(COUNT))
    seen = collect(hr.Pipeline(stream).stage(distinct).take(5), max_ahead=8)
    assert sorted(seen + collect(hr.Pipeline(stream))) == [n // 2 for n in range(COUNT)]


@pytest.mark.slow
def test_a_stage_that_keeps_nothing_resumes_at_every_item():
    async def odd_squares(items):
        async for item in items:
            if item % 2:
                yield item * item

    for done in range(7):
        pipe = hr.Pipeline(iter(range(12))).stage(odd_squares)
        seen, state = stopped(pipe, done)
        assert seen + collect(pipe, workers=0, state=state) == [1, 9, 25, 49, 81, 121]


RELEASED_STATE = {"version": 1, "seed": 0, "data": "stream", "recipe": "stage", "cursor": [3]}


@pytest.mark.parametrize(("stage", "rest"), [(distinct, [3, 4]), (Threes(), [[3, 3, 4]])])
def test_the_first_releases_state_opens_once_its_stages_may_start_afresh(stage, rest):
    pipe = hr.Pipeline(iter([3, 3, 4])).stage(stage)
    with pytest.raises(ValueError, match=r"without what stage.* remembers.*state\['fresh_stages'\] = True"):
        collect(pipe, state=RELEASED_STATE)
    with pipe.open(state=RELEASED_STATE | {"fresh_stages": True}) as run:
        assert (next(run), run.ids.tolist()) == (rest[0], [3])
        assert list(run) == rest[1:]


def test_the_first_releases_state_opens_as_it_is_where_no_stage_had_anything_to_remember():
    assert collect(hr.Pipeline(iter([3, 4])).stage(same), state=RELEASED_STATE) == [3, 4]
    assert collect(hr.Pipeline(iter([3, 3])).stage(distinct), state=RELEASED_STATE | {"cursor": []}) == [3]


def test_a_loader_keeps_the_consent_to_fresh_stages_until_its_stages_have_states():
    def loader(run):
        pipe = hr.Pipeline(iter(range(6))).stage(Threes())
        return hr.Loader(pipe, output="numpy", workers=0, state={"version": 1, "epoch": 0, "run": run})

    with pytest.raises(ValueError, match="fresh_stages"):
        list(loader(RELEASED_STATE))
    with loader(loader(RELEASED_STATE | {"fresh_stages": True}).state_dict()["run"]) as resumed:
        assert next(iter(resumed)) == [0, 1, 2]
        assert "fresh_stages" not in resumed.state_dict()["run"]


class ByPrompt(Threes):
    """Groups of three, of which `width` are open at once."""

    def __init__(self, width):
        self.width, self.group = width, {}

    async def __call__(self, items):
        async for item in items:
            prompt = item[0] // 3 - item[0] % 3 * (self.width // 2)
            self.group.setdefault(prompt, []).append(item)
            if item[0] % 3 == 2:
                yield {"prompt": prompt, "rollouts": self.group.pop(prompt)}


def delayed(count):
    async def stage(items):
        held = []
        async for item in items:
            held.append(item)
            if len(held) > count:
                yield held.pop(0)

    return stage


# Each with the least `max_ahead` that it runs under.
HOLDING = {
    "groups": (lambda pipe: pipe.stage(fours), 4),
    "batches of groups": (lambda pipe: pipe.stage(fours).batch(4), 16),
    "groups of batches": (lambda pipe: pipe.batch(2).stage(fours), 8),
    "groups of groups": (lambda pipe: pipe.stage(fours).stage(fours), 16),
    "groups with state": (lambda pipe: pipe.stage(Threes()).batch(2), 6),
    "sums": (lambda pipe: pipe.stage(fours).map(sum).batch(2), 8),
    "groups after a mix": (lambda pipe: hr.mix([pipe], [1]).stage(fours).batch(2), 8),
    "groups in a concat": (lambda pipe: hr.concat([pipe.stage(fours)]).batch(2), 8),
    "groups of pieces": (lambda pipe: pipe.flat_map(lambda n: [[n] for _ in range(4)]).stage(fours), 4),
    "a delay": (lambda pipe: pipe.stage(delayed(9)).batch(2), 11),
    "a long delay": (lambda pipe: pipe.stage(delayed(99)), 100),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["function", "one-shot"])
@pytest.mark.parametrize("name", HOLDING)
def test_a_stage_that_holds_more_than_max_ahead_is_refused(name, kind):
    then, least = HOLDING[name]
    whole = flat(collect(then(counted(kind, [])), workers=0))
    assert flat(collect(then(counted(kind, [])), workers=0, max_ahead=least)) == whole
    for limit in (least - 1, max(least // 4, 2)):
        with (
            then(counted(kind, [])).open(workers=0, max_ahead=limit) as run,
            pytest.raises(ValueError, match=r"max_ahead is too small for stage"),
        ):
            list(itertools.islice(run, 2))


def test_the_groups_that_a_stage_keeps_open_count_towards_max_ahead():
    def pipe(taken):
        return hr.Pipeline(taken.append(n) or [n] for n in range(COUNT)).stage(ByPrompt(8))

    with pytest.raises(ValueError, match="max_ahead is too small"):
        collect(pipe([]), workers=0, max_ahead=8)
    with pipe(taken := []).open(workers=0, max_ahead=24) as run:
        delivered = sum(len(group["rollouts"]) for group in itertools.islice(run, 40))
        assert at_rest(lambda: len(taken)) - delivered <= 24


class Reservoir:
    """Holds a varying number of items, as they are or in new values, and yields them singly or in groups."""

    def __init__(self, seed):
        rng = random.Random(seed)
        self.seed, self.most, self.widest = seed, rng.choice([1, 3, 12]), rng.choice([1, 1, 3])
        self.copies, self.read, self.held = rng.random() < 0.3, 0, []

    async def __call__(self, items):
        async for item in items:
            self.read += 1
            self.held.append(flat(item) if self.copies else item)
            rng = random.Random(self.seed + self.read)
            while len(self.held) >= rng.randint(1, self.most):
                count = min(rng.randint(1, self.widest), len(self.held))
                yield [self.held.pop(rng.randrange(len(self.held))) for _ in range(count)]
        while self.held:
            yield self.held.pop()

    def state_dict(self):
        return {"read": self.read, "held": self.held}

    def load_state_dict(self, state):
        self.read, self.held = state["read"], state["held"]


async def boxed(number):
    return np.array([number])


async def merged(item):
    return np.array(flat(item))


def random_steps(pipe, rng):
    """With at least one stage. Each source item is delivered once, and no step copies a number unseen."""
    steps = [
        lambda pipe: pipe.stage(Reservoir(rng.getrandbits(32))),
        lambda pipe: pipe.stage(functools.partial(Reservoir(rng.getrandbits(32)))),  # It hides the state.
        lambda pipe: pipe.stage(same),
        lambda pipe: pipe.shuffle(3),
        lambda pipe: pipe.batch(2, collate=list),
        lambda pipe: hr.concat([pipe]),
    ]
    chosen = [rng.choice(steps[:2]), *rng.choices(steps, k=rng.randrange(3))]
    pipe = pipe.map(boxed)
    for step in rng.sample(chosen, len(chosen)):
        pipe = step(pipe).map(merged)
    return pipe


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [range(20), pytest.param(range(20, 400), marks=pytest.mark.slow)], ids=str)
def test_max_ahead_holds_through_any_stages_or_the_run_is_refused(seeds):
    async def is_refused(seed):
        rng, seen, delivered_at = random.Random(seed), [], []
        limit = rng.choice([4, 12, 40])

        async def source():
            for number in range(90):
                delivered_at.append(len(seen))
                yield number

        pipe = random_steps(hr.Pipeline(source if seed % 2 else source()), rng)
        try:
            async with asyncio.timeout(20), pipe.open(workers=0, max_ahead=limit) as run:
                async for item in run:
                    seen += flat(item)
                    for _ in range(rng.choice([0, 30])):
                        await asyncio.sleep(0)
        except ValueError as error:
            assert "Raise max_ahead" in str(error), seed
        else:
            assert sorted(seen) == list(range(90)), seed
        for number, count in enumerate(delivered_at):  # An item that is never delivered was dropped.
            assert sum(each <= number for each in seen[count:]) <= limit, seed
        return len(seen) < 90

    refused = [asyncio.run(is_refused(seed)) for seed in seeds]
    assert 0.15 < sum(refused) / len(refused) < 0.7
