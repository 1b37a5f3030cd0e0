"""Custom stages: their state, their replay and their output. Also the shuffle buffer's resume."""

import asyncio
import collections
import copy
import dataclasses
import io
import itertools
import json
import random
import threading
import time
import types
from collections import Counter, deque
from functools import partial, reduce
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageSequence
from released_stages import RELEASED, TEN, Totals, fragile, pairs
from running import collect

import headrace as hr
from headrace import formats
from headrace.ops import stage


class Distinct:
    def __init__(self):
        self.seen, self.read = set(), 0

    async def __call__(self, items):
        async for item in items:
            self.read += 1
            if item not in self.seen:
                self.seen.add(item)
                yield item

    def state_dict(self):
        return {"seen": list(self.seen)}

    def load_state_dict(self, state):
        self.seen = set(state["seen"])


class Window:
    def __init__(self):
        self.held = deque(maxlen=3)

    async def __call__(self, items):
        async for item in items:
            self.held.append(item)
            if len(self.held) == 3:
                yield list(self.held)

    def state_dict(self):
        return {"held": list(self.held)}

    def load_state_dict(self, state):
        self.held.clear()
        self.held.extend(state["held"])


class Replay:
    def __init__(self):
        self.held, self.rng = [], random.Random(0)

    async def __call__(self, items):
        async for item in items:
            self.held = [*self.held[-4:], item]
            yield self.rng.choice(self.held)
            yield self.rng.choice(self.held)
        while self.held:
            yield self.held.pop()

    def state_dict(self):
        return {"held": self.held, "rng": self.rng.getstate()}

    def load_state_dict(self, state):
        self.held = state["held"]
        self.rng.setstate(state["rng"])


class Logged:
    def __init__(self, length):
        self.length, self.read = length, 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.read += 1
        return index


async def passing(items):
    async for item in items:
        yield item


async def pack(documents, length):
    held = np.empty(0, np.int64)
    async for document in documents:
        held = np.concatenate([held, document])
        while len(held) >= length:
            yield held[:length]
            held = held[length:]


@pytest.fixture
def every_item(monkeypatch):
    """A checkpoint before each item, where the engine would take one only now and then."""
    monkeypatch.setattr(stage, "_LEAST_PAUSE", 0)
    monkeypatch.setattr(stage, "_PAUSE_PER_SECOND", 0)


def trace(pipe, count=None, **options):
    with pipe.open(workers=0, **options) as run:
        items, states = [], [run.state_dict()]
        for item in itertools.islice(run, count):
            items.append((np.asarray(item).tolist(), run.ids.tolist(), run.epoch))
            states.append(run.state_dict())
    return items, json.loads(json.dumps(states))


def state_after(pipe, count, **options):
    with pipe.open(workers=0, **options) as run:
        deque(itertools.islice(run, count), maxlen=0)
        return json.loads(json.dumps(run.state_dict()))


def values(pipe, count=None, **options):
    with pipe.open(workers=0, **options) as run:
        return [np.asarray(item).tolist() for item in itertools.islice(run, count)]


NUMBERS = hr.Pipeline([n * n % 11 for n in range(13)]).shuffle()
SHAPES = {
    "before repeat": lambda kind: NUMBERS.stage(kind()).repeat(2),
    "after repeat": lambda kind: NUMBERS.shard(1, 2, last="keep").repeat(3).stage(kind()).batch(2),
    "after another": lambda kind: NUMBERS.stage(Totals()).flat_map(lambda n: [n, n % 3]).stage(kind()),
    "in a mix of streams": lambda kind: hr.mix([hr.Pipeline(lambda: range(9)).stage(kind())] * 2, [1, 1]),
}


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kind", [Distinct, Window, Replay])
def test_a_stage_with_state_resumes_after_every_item(every_item, kind, shape):
    items, states = trace(SHAPES[shape](kind))
    assert len(items) > 2
    for done, state in enumerate(states):
        assert trace(SHAPES[shape](kind), state=state) == (items[done:], states[done:])


def test_a_resume_reads_only_what_came_after_the_checkpoint(every_item):
    source = Logged(500)
    state = state_after(hr.Pipeline(source).stage(Window()), 490)
    source.read = 0
    assert values(hr.Pipeline(source).stage(Window()), state=state)[0] == [490, 491, 492]
    assert source.read == 9


@pytest.mark.slow
def test_a_million_items_are_not_redone():
    state = state_after(hr.Pipeline(range(10**7)).stage(Distinct()).batch(1000), 1000)
    pipe = hr.Pipeline(range(10**7)).stage(distinct := Distinct())
    assert values(pipe, 1, state=state) == [10**6]
    assert distinct.read < 600_000


def test_a_costly_state_is_taken_rarely(monkeypatch):
    now, taken = [0.0], []

    class Costly(Totals):
        async def __call__(self, items):
            async for item in items:
                now[0] += 0.001
                yield item

        def state_dict(self):
            now[0] += 0.01
            taken.append(now[0])
            return {"total": 0}

    monkeypatch.setattr(stage, "time", type("Clock", (), {"perf_counter": staticmethod(lambda: now[0])}))
    collect(hr.Pipeline(range(3000)).stage(Costly()))
    assert 0.03 < 0.01 * len(taken) / now[0] < 0.05


def test_a_large_state_is_copied_off_the_loop(every_item):
    threads = []

    class Watched(list):
        def __iter__(self):
            threads.append(threading.current_thread().name)
            time.sleep(0.005)
            return super().__iter__()

    class Large(Totals):
        def state_dict(self):
            return super().state_dict() | {"rest": Watched(range(20_000))}

    pipe = hr.Pipeline(range(4)).stage(Large())
    threads.clear()
    state = state_after(pipe, 3)
    assert set(threads) == {"headrace call"}
    assert state["notes"]["0"]["checkpoint"][4]["rest"] == list(range(20_000))


def test_each_epoch_and_run_starts_from_the_state_that_stage_was_given():
    distinct = Distinct()
    distinct.seen = {1}
    pipe = hr.Pipeline([0, 1, 2, 0]).stage(distinct)
    assert collect(pipe.repeat(2)) == collect(pipe) * 2 == [0, 2, 0, 2]
    assert distinct.seen == {0, 1, 2}


def test_runs_side_by_side_do_not_share_a_state():
    pipe = hr.Pipeline(range(50_000)).stage(totals := Totals())
    with pipe.open(workers=0) as first, pipe.open(workers=0) as second:
        assert all(a == b == n * (n + 1) // 2 for n, (a, b) in enumerate(zip(first, second, strict=True)))
    totals.lock = threading.Lock()
    with pipe.open(workers=0) as first, pytest.raises(hr.Error, match="an object of its own"):
        next(first), collect(pipe)


def test_a_loader_resumes_a_stage_and_can_be_copied(every_item):
    pipe = NUMBERS.stage(Totals())
    with hr.Loader(pipe, output="numpy", workers=0) as loader:
        list(itertools.islice(loader, 2))  # This epoch is abandoned.
        items = iter(loader)
        list(itertools.islice(items, 5))
        state = copy.deepcopy(loader).state_dict()
        assert state == loader.state_dict()
        rest = list(items)
    with hr.Loader(pipe, output="numpy", workers=0, state=state) as loader:
        assert list(loader) == rest == values(pipe, epoch=1)[5:]


@pytest.mark.parametrize("odd", [np.int8(3), (1, 2), b"x", 2.5, True, np.arange(1)])
def test_a_long_list_of_integers_in_a_state_keeps_what_is_no_integer(odd):
    stage = Totals()
    stage.state_dict = lambda: [0] * 20_000 + [odd, 0]
    stage.load_state_dict = (loaded := []).append
    pipe = hr.Pipeline(range(3)).stage(stage)
    values(pipe, state=state_after(pipe, 1))
    assert [repr(state[-2]) for state in loaded] == [repr(odd)] * 2


def test_a_state_comes_back_as_it_was(every_item):
    given = {
        "counts": Counter({3: 1, (1, "a"): 2}),
        "$": [
            b"\xff",
            (1.5, None),
            np.float32(2),
            np.arange(6, dtype=">i2").reshape(2, 3).T,
            np.zeros((0, 2)),
        ],
    }
    loaded = []

    class Holds(Totals):
        def state_dict(self):
            return given

        def load_state_dict(self, state):
            loaded.append(state)

    pipe = hr.Pipeline(range(5)).stage(Holds())
    values(pipe, state=state_after(pipe, 3))
    assert repr(loaded[-1]) == repr(given | {"counts": dict(given["counts"])})


def test_a_state_that_is_not_fit_for_json_is_refused():
    class Careless(Distinct):
        def state_dict(self):
            return {"seen": self.seen}

    with pytest.raises(ValueError, match=r"stage\(Careless\) cannot be saved: a value of type set"):
        NUMBERS.stage(Careless())


DOCUMENTS = hr.Pipeline(np.arange(20_000).reshape(-1, 500))


@pytest.mark.parametrize(
    ("saved", "other"),
    [
        (DOCUMENTS.stage(partial(pack, length=64)), DOCUMENTS.stage(partial(pack, length=256))),
        (DOCUMENTS.stage(partial(pack, length=64)), DOCUMENTS.stage(partial(pack, length=65))),
        (DOCUMENTS.stage(partial(pack, length=64)), DOCUMENTS.stage(partial(pack, length=9000))),
        (NUMBERS.filter(bool).stage(passing), NUMBERS.filter(lambda n: n != 9).stage(passing)),
        (NUMBERS.stage(Totals()), NUMBERS.stage(passing)),
        (
            NUMBERS.take(8).repeat(1).stage(Replay()).skip(12),
            NUMBERS.take(8).repeat(2).stage(Replay()).skip(12),
        ),
        (NUMBERS.repeat(1).shuffle(9), NUMBERS.repeat(2).shuffle(9)),
        (NUMBERS.filter(bool).shuffle(2), NUMBERS.filter(lambda n: n == 1).shuffle(2)),
    ],
)
def test_a_replay_that_arrives_elsewhere_is_refused(saved, other):
    with pytest.raises(ValueError, match="does not fit"):
        values(other, state=state_after(saved, 9))


@pytest.mark.parametrize("pipe", [NUMBERS.stage(Totals()), NUMBERS.shuffle(12)], ids=["stage", "shuffle"])
@pytest.mark.parametrize(
    "damage", [{"from": None}, {"from": {"cursor": [1, 2, 3]}}, {"place": 1, "seen": "1"}]
)
def test_a_damaged_note(pipe, damage):
    state = state_after(pipe, 5)
    state["notes"]["0"] |= damage
    with pytest.raises(ValueError, match="state"):
        values(pipe, state=state)


def test_a_map_before_a_stage_may_change():
    state = state_after(DOCUMENTS.filter(lambda row: row[0]).stage(passing), 38)
    assert values(DOCUMENTS.map(lambda row: row[:1]).filter(any).stage(passing), state=state) == [[19_500]]


def test_a_stage_that_reads_ahead_in_a_task_is_checked_by_its_output():
    async def reading_ahead(items, ahead, step=1):
        queue = asyncio.Queue(ahead)

        async def read():
            async for item in items:
                await queue.put(item)
            await queue.put(None)

        task = asyncio.create_task(read())
        try:
            while (item := await queue.get()) is not None:
                if item % step == 0:
                    yield item
        finally:
            task.cancel()

    def pipe(*arguments):
        return hr.Pipeline(range(40)).stage(lambda items: reading_ahead(items, *arguments))

    state = state_after(pipe(1), 10)
    assert values(pipe(30), state=state) == list(range(10, 40))
    with pytest.raises(ValueError, match="does not fit"):
        values(pipe(1, 2), state=state)


def test_a_timeout_on_the_next_item_loses_none():
    async def ticking(items):
        while True:
            try:
                yield await asyncio.wait_for(anext(items), 0.001)
            except TimeoutError:
                continue
            except StopAsyncIteration:
                return

    assert collect(hr.Pipeline(lambda: (time.sleep(0.01) or n for n in range(5))).stage(ticking)) == [
        *range(5)
    ]


@pytest.mark.parametrize("kind", [Window, Replay])
def test_a_stage_with_state_goes_on_exactly_over_a_one_shot_stream(kind):
    def rollouts(start):
        return hr.Pipeline(np.array([n]) for n in range(start, 12)).stage(kind())

    items, states = trace(rollouts(0))
    for done, state in enumerate(states[1:], 1):
        taken = state["progress"]["steps"][0]["notes"]["0"]["from"]["cursor"][0]
        assert trace(rollouts(taken), state=state)[0] == items[done:]


def test_a_state_and_the_items_that_a_run_gives_back_fit_together():
    whole = values(hr.Pipeline(range(12)).stage(Replay()))
    for done in range(1, 8):
        pipe = hr.Pipeline(n for n in range(12)).stage(Replay())
        assert values(pipe, state=state_after(pipe, done)) == whole[done:]


def test_one_shot_items_that_a_state_cannot_hold():
    with hr.Pipeline(iter([object()] * 3)).stage(Distinct()).open(workers=0) as run:
        next(run)
        with pytest.raises(ValueError, match="type object is not fit for JSON"):
            run.state_dict()


def with_live():
    return hr.mix([hr.Pipeline(-1 for _ in itertools.count()), hr.Pipeline(range(9000)).shuffle()], [1, 1])


@pytest.mark.slow
@pytest.mark.parametrize(
    "step",
    [
        lambda pipe: pipe.stage(passing),
        lambda pipe: pipe.stage(Replay()),
        lambda pipe: pipe.flat_map(lambda n: [n] * 3),
    ],
)
def test_a_corpus_beside_a_one_shot_stream_goes_on_in_its_place(step):
    whole = values(step(with_live()), 150)
    for done in range(20, 32):
        rest = values(step(with_live()), 90, state=state_after(step(with_live()), done))
        assert [n for n in rest if n >= 0][:8] == [n for n in whole[done:] if n >= 0][:8]


@pytest.mark.slow
@pytest.mark.parametrize(
    "step",
    [
        lambda pipe: pipe.shuffle(16),
        lambda pipe: pipe.filter(lambda n: n % 5).shuffle(3).shuffle(9),
        lambda pipe: pipe.flat_map(lambda n: [n, n]).shuffle(7),
    ],
)
def test_a_shuffled_mix_with_a_one_shot_stream_loses_and_repeats_nothing(step):
    def mixed():
        live = hr.Pipeline(-n for n in range(1, 150))
        return step(hr.mix([live, hr.Pipeline(range(200)).shuffle()], [1, 1], until="all"))

    pipe, items, state = mixed(), [], None
    for count in (40, 1, 2, 90, 3, 100, 20, None):
        more, states = trace(pipe, count, state=state)
        items, state = items + [item for item, *_ in more], states[-1]
    whole = values(mixed())
    assert sorted(n for n in items if n >= 0) == sorted(n for n in whole if n >= 0)
    assert set(items) == set(whole)
    assert state["version"] == 2


def test_shuffled_batches_of_a_mix_with_a_one_shot_stream_lose_and_repeat_nothing():
    state = state_after(with_live().batch(2).shuffle(16), 200)
    before, after = (values(with_live().batch(2).shuffle(16), 200, state=each) for each in (None, state))
    assert set(np.ravel(before)) & set(np.ravel(after)) == {-1}
    assert set(values(with_live(), 420)) <= set(np.ravel(before + after))
    del state["progress"]  # As the first release saved it.
    state.pop("notes", None)
    with pytest.raises(ValueError, match="cannot be replayed"):
        values(with_live().batch(2).shuffle(16), 1, state=state)


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 50, 1500])
def test_a_shuffle_buffer_after_repeat_goes_back_only_to_its_oldest_item(size):
    source = Logged(700)
    pipe = hr.Pipeline(source).shuffle().repeat(60).shuffle(size).batch(50)
    items, states = trace(pipe)
    for done in [1, 20, 21, 41, 400, 620, 809, 811, 830, 839, 840]:
        source.read = 0
        assert trace(pipe, state=states[done]) == (items[done:], states[done:])
        assert source.read <= 50 * (840 - done) + 16 * size + 2048


SAVED = json.loads((Path(__file__).parents[1] / "data" / "states_v1_stages.json").read_text())


@pytest.mark.parametrize("name", list(RELEASED)[:4])
def test_a_state_of_the_first_release_resumes_and_saves_again(name):
    pipe, state, expected = RELEASED[name][0], SAVED[name]["state"], SAVED[name]["next"]
    if name == "stage after padding":  # Its ranks could end apart, which is now refused under "pad".
        pipe = TEN.shuffle().shard(2, 3, last="keep").repeat(4).stage(pairs)
    rest = values(pipe, state=state)
    assert rest[: len(expected)] == expected
    assert values(pipe, state=state_after(pipe, 1, state=state)) == rest[1:]


def test_a_state_of_the_first_release_within_a_batch_that_has_masked_rows():
    name = "flat_map within padding"
    assert values(RELEASED[name][0], state=SAVED[name]["state"]) == list(range(10))
    name = "flat_map after a stand-in"
    with pytest.raises(ValueError, match="stand-ins"):
        values(RELEASED[name][0], state=SAVED[name]["state"], on_error="replace")


def test_each_rank_draws_its_own_numbers_after_a_stage():
    def draws(pipe):
        return values(pipe.stage(passing).map(lambda _, rng: rng.random(), rng=True))

    shards = [hr.Pipeline(range(40)).shard(rank, 4, last="keep") for rank in range(4)]
    assert len({draw for shard in shards for draw in draws(shard)}) == 40
    assert len({draw for shard in shards for draw in draws(hr.concat([shard]))}) == 40
    assert draws(hr.Pipeline(range(9)).shard(0, 1)) == draws(hr.Pipeline(range(9)))


def test_an_output_has_the_epoch_of_the_last_input():
    assert [epoch for *_, epoch in trace(hr.Pipeline(range(2)).repeat(3).stage(pairs))[0]] == [0, 1, 1, 2, 2]


def refilled(count):
    row = {"x": np.empty(2)}
    for n in range(count):
        row["x"][:] = n
        yield row


async def refilled_async(count):
    for row in refilled(count):
        yield row


@dataclasses.dataclass(frozen=True)
class Record:
    row: np.ndarray


@pytest.mark.parametrize(
    "kind", [Record, types.SimpleNamespace, collections.OrderedDict, collections.UserDict]
)
@pytest.mark.parametrize("method", ["stage", "flat_map"])
def test_a_buffer_in_a_record_may_be_filled_again(method, kind):
    def records(count):
        record = kind(row=(row := np.zeros(2)))
        for row[:] in range(count):
            yield record

    async def stage(items):
        async for count in items:
            for record in records(count):
                yield record

    seen = list(getattr(hr.Pipeline([4]), method)(stage if method == "stage" else records).open(workers=0))
    assert {type(each) for each in seen} == {kind}
    assert [(each.row if hasattr(each, "row") else each["row"])[0] for each in seen] == [0, 1, 2, 3]


class Plain:
    def __init__(self, value):
        self.value = value


@dataclasses.dataclass
class Holder:
    value: object


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


def in_array(wrap):
    row = np.zeros(2)
    for row[:] in range(4):
        yield wrap(row)


def in_list(wrap):
    row = [0]
    for row[0] in range(4):
        yield wrap(row)


def in_deque(wrap):
    row = deque(maxlen=1)
    for n in range(4):
        row.append(n)
        yield wrap(row)


def in_attribute(wrap):
    record = wrap(None)
    for record.value in range(4):
        yield record


def in_attribute_array(wrap):
    record = wrap(None)
    for record.value in np.arange(4)[:, None]:
        yield record


def twice_each(wrap):
    for n in range(100):
        yield (record := wrap(n))
        record.value = -1
        yield record


def in_turn(wrap):
    ring = [wrap(np.zeros(1)) for _ in range(8)]
    for n in range(100):
        ring[n % 8].value[:] = n
        yield ring[n % 8]


def in_nested_list(wrap):
    record = wrap(wrap([0]))
    for record.value.value[0] in range(4):
        yield record


def in_bytes(wrap):
    row = bytearray(1)
    for row[0] in range(4):
        yield wrap(np.frombuffer(row, np.uint8))


def in_image(wrap):
    frames = [Image.new("L", (2, 2), n) for n in range(4)]
    frames[0].save(file := io.BytesIO(), "TIFF", save_all=True, append_images=frames[1:])
    return map(wrap, ImageSequence.Iterator(Image.open(file)))


def first_number(item):
    if np.isscalar(item):
        return int(item)
    return first_number(item.value if hasattr(item, "value") else item[0])


def yielding(method, generate):
    """A pipeline whose one step yields what `generate()` does."""

    async def stage(items):
        async for _ in items:
            for item in generate():
                yield item

    async def expand(_):
        for item in generate():
            yield item

    return {
        "stage": lambda: hr.Pipeline([0]).stage(stage),
        "flat_map": lambda: hr.Pipeline([0]).flat_map(lambda _: generate()),
        "async flat_map": lambda: hr.Pipeline([0]).flat_map(expand),
        "stream": lambda: hr.Pipeline(generate),
        "seeded stream": lambda: hr.Pipeline(generate, on="process"),
        "one-shot stream": lambda: hr.Pipeline(generate()),
    }[method]()


STEPS = ["stage", "flat_map", "async flat_map"]
STREAMS = ["stream", "seeded stream", "one-shot stream"]


@pytest.mark.parametrize(
    ("generate", "wrap"),
    [
        (in_array, lambda row: Holder([Holder(row)])),
        (in_bytes, Holder),
        (in_deque, lambda row: row),
        (in_list, lambda row: collections.defaultdict(list, {0: row})),
    ],
)
@pytest.mark.parametrize("method", STEPS)
def test_a_buffer_in_nested_records_and_containers_may_be_filled_again(method, generate, wrap):
    seen = list(yielding(method, partial(generate, wrap)).open(workers=0))
    assert list(map(first_number, seen)) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("generate", "wrap"),
    [
        (in_array, Plain),
        (in_array, lambda row: {"x": [Plain([Plain(row[:1])])]}),
        (in_list, Holder),
        (in_deque, Slotted),
        (in_attribute, Plain),
        (in_attribute, Holder),
        (in_bytes, Plain),
        (in_bytes, memoryview),
        (twice_each, Holder),
        (in_turn, Plain),
        (in_nested_list, Plain),
        (in_attribute_array, Plain),
        (in_array, lambda row: [*map(Path, "a" * 300), Plain(row)]),
        (in_image, lambda image: {"frame": image}),
    ],
)
@pytest.mark.parametrize("method", STEPS + STREAMS)
def test_refilling_an_object_that_is_not_copied_is_refused(method, generate, wrap):
    with pytest.raises(hr.Error, match="again that has changed since"):
        list(yielding(method, partial(generate, wrap)).open(workers=0))


@pytest.mark.parametrize(
    ("start", "turn"),
    [(list, ["hello"]), (str, "hello"), (lambda: np.zeros(1), 1)],
    ids=["list", "text", "array"],
)
@pytest.mark.parametrize("wrap", [lambda chat: chat, lambda chat: {"chat": chat}], ids=["bare", "in a dict"])
@pytest.mark.parametrize("side_by_side", [1, 100])
def test_one_change_to_an_object_while_its_stage_waits_is_refused(side_by_side, wrap, start, turn):
    async def talk(items):
        async for number in items:
            chats = [Plain(start()) for _ in range(side_by_side)]
            for _ in range(2 if number else 1):  # The first chats have one turn.
                for chat in chats[: None if number else 1]:
                    chat.value += turn
                    yield wrap(chat)
                await asyncio.sleep(0.003)

    with pytest.raises(hr.Error, match="again that has changed since"):
        list(hr.Pipeline(range(2)).stage(talk).open(workers=0))


@pytest.mark.parametrize("score", [None, 0])
def test_a_number_that_changes_within_the_first_batch_is_refused(score):
    async def scored(items):
        async for _ in items:
            yield (sample := Holder(score))
            await asyncio.sleep(0.003)
            sample.value = 1
            yield sample

    with pytest.raises(hr.Error, match="again that has changed since"):
        list(hr.Pipeline([0]).stage(scored).batch(2, collate=list).open(workers=0))


@pytest.mark.parametrize("on", ["thread", "process"])
def test_a_flat_map_must_not_change_an_object_that_its_items_share(on):
    def turns(_):
        chat = Plain([])
        for turn in range(2):
            chat.value.append(turn)
            yield {"chat": chat}

    with pytest.raises(hr.Error, match="again that has changed since"):
        collect(hr.Pipeline(range(9)).flat_map(turns, on=on), 1)


def test_one_change_to_an_input_while_its_stage_waits_is_refused():
    async def talk(chats):
        async for chat in chats:
            yield chat
            await asyncio.sleep(0.003)
            chat.value.append("hello")
            yield chat

    with pytest.raises(hr.Error, match="again that has changed since"):
        list(hr.Pipeline([Holder([])]).stage(talk).open(workers=0))


@pytest.mark.parametrize("refill", [lambda n: n, lambda n: np.full(1, n)])
def test_a_slow_stream_that_keeps_refilling_an_object_is_refused(refill):
    def frames():
        frame = Plain(None)
        for n in range(12):
            time.sleep(0.005)
            frame.value = refill(n)
            yield frame

    with pytest.raises(hr.Error, match="again that has changed since"):
        list(hr.Pipeline(frames).open(workers=0))


@pytest.mark.parametrize("samples", [1, 4])
def test_the_consumer_may_set_the_priority_of_a_replayed_object(samples):
    buffer = [Plain(0) for _ in range(16)]

    async def replay(items):
        choice = random.Random(0).choice
        async for _ in items:
            buffer.append(Plain(0))
            for _ in range(samples):
                yield choice(buffer)

    for batch in hr.Pipeline(range(100)).stage(replay).batch(4, collate=list).open(workers=0):
        for each in batch:
            each.value += 1
    assert sum(each.value for each in buffer) == 100 * samples


def test_a_job_may_be_changed_and_queued_again():
    job, queue = Plain([]), asyncio.Queue()

    async def jobs():
        while True:
            yield await queue.get()

    async def slowly(items):
        async for item in items:
            yield item
            await asyncio.sleep(0.005)

    async def main():
        queue.put_nowait(job)
        async with hr.Pipeline(jobs()).stage(slowly).take(6).open(workers=0) as run:
            async for each in run:
                each.value.append("failed")
                queue.put_nowait(each)

    asyncio.run(main())
    assert job.value == ["failed"] * 6


@pytest.mark.parametrize("method", STEPS + STREAMS)
def test_objects_are_passed_on_as_they_are_and_may_share_what_is_no_buffer(method):
    rows, session, made = np.arange(8).reshape(4, 2), Plain([]), []

    def generate():
        for at in (0, 1, 1, 1, 2, 3):
            session.value.append(at)
            made.append(Plain([rows[at], rows, session]))
            yield made[-1]

    seen = list(yielding(method, generate).open(workers=0))
    assert [each.value[0][0] for each in seen] == [0, 2, 2, 2, 4, 6]
    assert list(map(id, seen)) == list(map(id, made))


@pytest.mark.parametrize("method", STEPS + STREAMS)
def test_an_image_may_be_a_view_of_a_refilled_array(method):
    pipe = yielding(method, partial(in_bytes, lambda row: Image.fromarray(row[None])))
    assert [image.getpixel((0, 0)) for image in pipe.open(workers=0)] == [0, 1, 2, 3]


def test_a_record_may_lead_to_itself_or_to_a_long_chain():
    first = Holder(None)
    first.value = [np.zeros(1), first]
    last = reduce(lambda earlier, n: Holder([np.full(1, n), earlier]), range(2000), first)
    assert list(map(first_number, yielding("stage", lambda: [first, last]).open(workers=0))) == [0, 1999]


@pytest.mark.parametrize("kind", [Plain, Holder, Slotted])
@pytest.mark.parametrize("method", ["stage", "flat_map"])
def test_a_part_of_an_input_stays_the_same_object(method, kind):
    async def late(jobs):
        for job in [job async for job in jobs]:
            yield job.value

    parts = [kind(np.zeros(1)) for _ in range(40)]
    jobs = hr.Pipeline(map(Plain, parts))
    pipe = jobs.stage(late) if method == "stage" else jobs.flat_map(lambda it: iter([it.value]), on="loop")
    assert list(map(id, pipe.open(workers=0))) == list(map(id, parts))


def test_a_record_that_a_stage_passes_on_stays_the_same_object():
    async def listed(items):
        async for item in items:
            yield [item["record"]]

    given = [Record(np.zeros(2)) for _ in range(3)]
    seen = hr.Pipeline({"record": each} for each in given).stage(listed).open(workers=0)
    assert [id(each) for (each,) in seen] == list(map(id, given))


async def refilling(items):
    async for count in items:
        for row in refilled(count):
            yield row


@pytest.mark.parametrize(
    ("method", "fn"), [("stage", refilling), ("flat_map", refilled), ("flat_map", refilled_async)]
)
def test_a_buffer_may_be_filled_again(method, fn):
    assert [row["x"][0] for row in collect(getattr(hr.Pipeline([99]), method)(fn))] == list(range(99))


@pytest.mark.parametrize(("inputs", "outputs"), [(200, 0), (1, 200)])
def test_a_stage_that_computes_gives_the_loop_turns(inputs, outputs):
    done = 0

    def work():
        nonlocal done
        time.sleep(0.001)
        done += 1

    async def busy(items):
        async for _ in items:
            work()
            for _ in range(outputs):
                yield work()

    async def main():
        async def consume():
            async with hr.Pipeline(range(inputs)).stage(busy).open(workers=0) as run:
                return [item async for item in run]

        task, most = asyncio.create_task(consume()), 0
        while not task.done():
            before = done
            await asyncio.sleep(0)
            most = max(most, done - before)
        assert len(task.result()) == outputs
        return most

    assert 0 < asyncio.run(main()) <= 5


async def unbatched(batches):
    async for batch in batches:
        for n in rows_of(batch):
            yield n


def rows_of(batch):
    assert len(batch) > 0
    if isinstance(batch, dict):
        assert batch.mask.tolist() == [True] * len(batch["x"])
    return [int(n) for n in (batch["x"] if isinstance(batch, dict) else batch)]


SEVEN = hr.Pipeline(range(7))


@pytest.mark.slow
@pytest.mark.parametrize("split", [lambda pipe: pipe.stage(unbatched), lambda pipe: pipe.flat_map(rows_of)])
@pytest.mark.parametrize(
    ("batches", "expected"),
    [
        (SEVEN.batch(5, last="pad").repeat(2), [*range(7)] * 2),
        (SEVEN.batch(5, last="pad", collate=list), [*range(7)]),
        (hr.Pipeline(formats.Arrays(x=np.arange(7))).batch(4, last="pad"), [*range(7)]),
        (SEVEN.batch(3).shard(1, 2, last="pad").repeat(2), [3, 4, 5] * 2),
        (SEVEN.skip(1).map(fragile).batch(4), [2, 3, 4, 5, 6]),
        (SEVEN.shard(1, 2).map(fragile).batch(1), [3, 5]),
    ],
)
def test_masked_rows_stay_out(split, batches, expected):
    pipe = split(batches)
    if "shard" in repr(pipe):  # A finite run would be refused, since the ranks could end apart.
        pipe = pipe.repeat().take(len(expected))
    with pipe.open(workers=0, on_error="replace") as run:
        assert [(n, *run.mask) for n in run] == [(n, True) for n in expected]
    for done, state in enumerate(trace(pipe, on_error="replace")[1]):
        assert values(pipe, state=state, on_error="replace") == expected[done:]


def test_a_state_past_a_masked_row_has_version_2():
    states = trace(SEVEN.take(4).map(fragile).stage(passing), on_error="replace")[1]
    assert [state["version"] for state in states] == [1, 1, 2, 2]


def test_masked_rows_that_cannot_be_taken_out_are_refused():
    with pytest.raises(ValueError, match=r"stage\(passing\) would get a batch with padding"):
        collect(SEVEN.batch(5, last="pad", collate=set).stage(passing))
