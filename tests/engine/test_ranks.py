"""Ranks end together when a step after `shard` changes the count, and keep their states apart."""

import json
import os
import socket
import subprocess
import sys
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from importlib.util import find_spec
from itertools import islice

import numpy as np
import pytest
import rank_cases
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from rank_cases import fragile, keep, most, shapes, spread
from running import collect
from test_recipes import as_delivered, interpret, marked, recipes

import headrace as hr
from headrace import execution
from headrace import transforms as T
from headrace.runtime.agreement import Group

SHAPES = list(shapes(0, 2))


def sharded(rank=0, size=3, last="pad", length=31):
    return hr.Pipeline(range(length)).shard(rank, size, last=last)


def filtered(pipe):
    return pipe.filter(keep, on="thread")


def state_after(pipe, count, **options):
    with pipe.open(workers=0, **options) as run:
        assert len(list(islice(run, count))) == count
        return json.loads(json.dumps(run.state_dict()))


@pytest.mark.parametrize("last", ["pad", "drop"])
@pytest.mark.parametrize("name", SHAPES)
def test_ranks_that_cannot_agree_are_refused(name, last):
    pipe = shapes(1, 2, last)[name].batch(2)
    for start in (lambda: collect(pipe), lambda: next(iter(hr.Loader(pipe, output="numpy")))):
        with pytest.raises(ValueError, match=r'unequal.*shard later.*repeat endlessly.*last="keep"'):
            start()
    assert "ranks:" not in pipe.explain()


@pytest.mark.parametrize(
    "pipe",
    [
        sharded().batch(2, max_wait=1),
        filtered(sharded()).repeat(2),
        filtered(sharded()).take(3),
        filtered(sharded().repeat().take(9)),
        hr.zip([filtered(sharded()), sharded().repeat()]),
        filtered(hr.concat([sharded(), sharded()])),
        hr.mix([sharded().repeat(), sharded()], [1, 1]),
    ],
)
def test_so_are_the_less_obvious_shapes(pipe):
    with pytest.raises(ValueError, match="unequal"):
        collect(pipe)


@pytest.mark.parametrize(
    "make",
    [
        lambda rank: filtered(hr.Pipeline(range(31))).shard(rank, 3),
        lambda rank: filtered(sharded(rank)).repeat().take(20),
        lambda rank: sharded(rank).repeat().stage(most).batch(2).take(20),
        lambda rank: hr.mix([filtered(sharded(rank)).repeat(), sharded(rank).repeat()], [1, 1]).take(20),
        lambda rank: hr.zip([filtered(sharded(rank)).repeat(), sharded(rank)]),
        lambda rank: hr.concat([sharded(rank).shuffle(3), sharded(rank)]),
        lambda rank: filtered(sharded(0, 1)),
    ],
)
def test_even_shapes_need_no_agreement(make):
    [count] = {len(collect(make(rank))) for rank in range(3)}
    assert count > 0


def test_nothing_imports_torch():
    program = (
        "import sys, headrace as hr\n"
        "try: list(hr.Pipeline(range(4)).shard(0, 2).filter(bool, on='thread'))\n"
        "except ValueError: print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


def steps_of(pipe, **options):
    with pipe.open(workers=0, **options) as run:
        return [[run.ids.tolist(), run.mask.tolist()] for _ in run]


def real(steps):
    return [value for values, mask in steps for value, is_real in zip(values, mask, strict=True) if is_real]


@pytest.mark.slow
@pytest.mark.parametrize("last", ["pad", "drop"])
@pytest.mark.parametrize("size", [None, 2, 3, 7])
def test_skipping_loses_no_step_so_any_ranks_state_fits_all(size, last):
    pipes = [sharded(rank, 2, last, 42).map(fragile, on="thread") for rank in range(2)]
    pipes = [pipe.batch(size) if size else pipe for pipe in pipes]
    ranks = [steps_of(pipe, on_error="skip") for pipe in pipes]
    assert len(ranks[0]) == len(ranks[1]) == len(pipes[0])
    assert sorted(real(ranks[0] + ranks[1])) == [n for n in range(42) if not (n % 2 and 10 < n < 40)]
    assert all(len(set(mask)) == 1 for _, mask in ranks[1])  # A batch with a good sample gets no stand-in.
    for done in range(len(ranks[0]) + 1):
        state = state_after(pipes[1], done, on_error="skip")
        assert [steps_of(pipe, on_error="skip", state=state) for pipe in pipes] == [
            steps[done:] for steps in ranks
        ]


@pytest.mark.parametrize(
    "pipe",
    [
        sharded(1, 2, "keep", 42).map(fragile, on="thread"),
        sharded(0, 1, "pad", 42).map(fragile, on="thread"),
        hr.Pipeline(range(42)).map(fragile, on="thread").batch(1).shard(0, 2, last="drop"),
    ],
)
def test_skipping_adds_no_stand_in_where_no_rank_needs_one(pipe):
    assert all(all(mask) for _, mask in steps_of(pipe, on_error="skip"))


def two(make):
    return [make(hr.Pipeline(range(first, first + 61)).shuffle()) for first in (0, 100)]


OWN_STATES = {
    "filter": lambda shard: filtered(shard(hr.Pipeline(range(61)))),
    "stage": lambda shard: shard(hr.Pipeline(range(61))).stage(most),
    "repeat": lambda shard: shard(hr.Pipeline(range(7))).repeat(),
    "max_wait": lambda shard: shard(hr.Pipeline(range(61))).batch(2, max_wait=60),
    "mix": lambda shard: hr.mix(two(shard), [3, 1]),
    "mix, stage": lambda shard: hr.mix(two(shard), [3, 1]).stage(most),
    "concat, filter": lambda shard: filtered(hr.concat(two(shard))),
    "zip, filter": lambda shard: hr.zip(two(shard)).filter(lambda pair: keep(pair[0]), on="thread"),
}


@pytest.mark.parametrize("saver", [(0, 1), (0, 2), (1, 3)])
@pytest.mark.parametrize("name", OWN_STATES)
def test_a_state_that_fits_one_rank_is_refused_on_others(name, saver):
    def pipe(rank, size):
        return OWN_STATES[name](lambda pipe: pipe.shard(rank, size, last="keep"))

    state = state_after(pipe(*saver), 5)
    assert state_after(pipe(*saver), 2, state=state) == state_after(pipe(*saver), 7)
    if (name, saver) == ("repeat", (0, 1)):  # One rank cannot drift from another.
        assert state_after(pipe(1, 2), 1, state=state)["cursor"] == [7, 0]
        return
    for rank, size in {(0, 1), (0, 2), (1, 2), (1, 3), (1, 4)} - {saver}:
        with pytest.raises(ValueError, match="does not fit"):
            state_after(pipe(rank, size), 1, state=state)
        with pytest.raises(ValueError, match="does not fit"):
            hr.Loader(pipe(rank, size), output="numpy", state={"version": 1, "epoch": 0, "run": state})


def test_under_keep_a_state_fits_all_if_the_ranks_have_equal_shares():
    state = state_after(sharded(0, 2, "keep", 6).repeat(), 4)
    assert collect(sharded(1, 2, "keep", 6).repeat(2), state=state) == [3, 5]


@pytest.mark.slow
@pytest.mark.parametrize("source", [range(11), lambda: range(11)], ids=["indexed", "stream"])
@pytest.mark.parametrize(
    ("then", "fits_all"),
    [
        (lambda pipe: pipe.batch(2), True),
        (lambda pipe: pipe.batch(3), True),
        (lambda pipe: pipe.map(abs, on="thread").batch(1).batch(2).take(9), True),
        (lambda pipe: pipe.take(9).batch(2), False),
        (lambda pipe: pipe.skip(1).batch(3), False),
    ],
)
def test_under_keep_a_shorter_ranks_state_repeats_nothing(source, then, fits_all):
    pipes = [then(hr.Pipeline(source).shard(rank, 3, last="keep")) for rank in range(3)]
    ranks = [steps_of(pipe) for pipe in pipes]
    for saver, steps in enumerate(ranks):
        for done in range(1, len(steps) + 1):
            state = state_after(pipes[saver], done)
            for rank, pipe in enumerate(pipes):
                if fits_all or saver in (0, rank):
                    assert steps_of(pipe, state=state) == ranks[rank][done:]
                else:
                    with pytest.raises(ValueError, match="each rank's own state"):
                        steps_of(pipe, state=state)


@pytest.mark.parametrize(
    "pipe",
    [
        sharded(1, 2, length=8).filter(lambda n: n % 2 == 0, on="thread"),
        sharded(2, 3, "keep", 2),
        sharded(2, 3, "keep", 5).batch(2, last="drop"),
        hr.Pipeline(lambda: range(2)).shard(2, 3, last="keep"),
        hr.concat([sharded(2, 3, "keep", 2)] * 2),
    ],
)
def test_an_endless_repeat_does_not_end_on_one_rank(pipe):
    with pytest.raises(hr.Error, match="a whole epoch gave this rank no item"):
        collect(pipe.repeat().take(5))


async def up_to_twenty(items):
    async for item in items:
        if item > 20:
            return
        yield item


def returning(last="pad"):
    return sharded(1, 3, last).repeat().stage(up_to_twenty)


@pytest.mark.parametrize(
    "pipe",
    [
        returning(),
        returning("drop").batch(2).take(50),
        hr.Pipeline(range(31)).repeat().shard(1, 3).stage(up_to_twenty),
        hr.mix([returning(), sharded(1).repeat()], [1, 1]),
        hr.mix([returning(), returning()], [1, 1], until="all"),
    ],
)
def test_a_stage_does_not_end_an_endless_pipeline_on_one_rank(pipe):
    with pytest.raises(hr.Error, match="returned although its input repeats for ever"):
        collect(pipe)


def test_a_stage_may_return_where_the_ranks_stay_even_or_need_not():
    share = list(range(1, 20, 3))
    assert collect(returning("keep")) == collect(returning().take(7)) == share
    assert collect(returning().repeat().take(14)) == share * 2
    assert collect(hr.Pipeline(range(31)).repeat().stage(up_to_twenty).shard(1, 3)) == share
    assert len(collect(hr.mix([returning(), sharded(1).repeat()], [1, 1], until="all").take(60))) == 60


def test_an_empty_epoch_ends_a_repeat_where_all_ranks_have_it():
    assert collect(sharded(0, 3, "drop", 2).repeat()) == []
    assert collect(hr.Pipeline([0]).filter(bool, on="thread").repeat().shard(0, 2)) == []


class CountingStore:
    """What the ranks use of a torch store, for ranks that are threads."""

    timeout = timedelta(seconds=60)

    def __init__(self):
        self.values, self.readers, self.lock = {}, defaultdict(set), threading.Lock()

    def set(self, key, value):
        self.values[key] = value.encode()

    def add(self, key, amount):
        with self.lock:
            self.values[key] = self.values.get(key, 0) + amount
            return self.values[key]

    def check(self, keys):
        return all(key in self.values for key in keys)

    def multi_get(self, keys):
        for key in keys:
            self.readers[key].add(threading.get_ident())
        return [self.values[key] for key in keys]

    def delete_key(self, key):
        self.values.pop(key, None)


def test_under_drop_the_stores_work_is_linear_in_the_ranks(monkeypatch):
    size, store, local = 12, CountingStore(), threading.local()
    monkeypatch.setattr("headrace.ops.ranks.default_group", lambda: Group(store, local.rank, size))
    monkeypatch.setattr("headrace.runtime.agreement.numbered", lambda name: name)

    def steps(rank):
        local.rank = rank
        return len(collect(sharded(rank, size, "drop", 600).filter(lambda n: n % 60 != 7, on="thread")))

    with ThreadPoolExecutor(size) as threads:
        assert list(threads.map(steps, range(size))) == [40] * size
    # Rank 0 reads the others' keys and they read its key. The last to leave reads all of them.
    assert sum(map(len, store.readers.values())) <= 3 * size
    assert store.values == {}


@pytest.mark.parametrize(
    "then",
    [
        lambda rows: rows.map(T.CausalLabels()).batch(2).select(target="labels").prefetch(1),
        lambda rows: rows.batch(2).map(T.PaddingFree()).select(target="labels"),
        lambda rows: rows.map(T.CausalLabels()).select(target="labels"),
    ],
)
def test_the_padding_of_a_shorter_rank_has_no_labels(monkeypatch, then):
    store, local = CountingStore(), threading.local()
    monkeypatch.setattr("headrace.ops.ranks.default_group", lambda: Group(store, local.rank, 2))
    monkeypatch.setattr("headrace.runtime.agreement.numbered", lambda name: name)
    documents = hr.Pipeline([{"input_ids": [at] * (2 + 2 * (at % 2))} for at in range(12)])

    def targets(rank):
        local.rank = rank
        return [item["target"].ravel() for item in collect(then(documents.shard(rank, 2).pack(4)))]

    with ThreadPoolExecutor(2) as threads:
        short, long = threads.map(targets, range(2))
    assert len(short) == len(long)
    assert sorted(it for it in np.concatenate(short) if it != -100) == [0, 2, 4, 6, 8, 10]
    labelled = documents.shard(0, 2).pack(4).map(T.CausalLabels()).select(target="labels")
    local.rank = 0
    with pytest.raises(ValueError, match="cannot run before the padding that ends the ranks together"):
        collect(labelled.batch(2))


def saved_under_pad(recipe, cursor, length=31):
    """As the first release wrote it."""
    return {"version": 1, "seed": 0, "data": f"{length} samples", "recipe": recipe, "cursor": cursor}


def test_a_state_saved_under_pad_loads_under_keep():
    state, pipe = saved_under_pad("shard(pad,1/3) filter", [12]), filtered(sharded(1, 3, "keep"))
    assert collect(pipe, state=state) == [16, 22, 28]
    with hr.Loader(pipe, output="numpy", state={"version": 1, "epoch": 0, "run": state}) as loader:
        assert list(loader) == [16, 22, 28]
    with pytest.raises(ValueError, match="does not fit"):
        collect(filtered(sharded(2, 3, "keep")), state=state)


@pytest.mark.slow
@pytest.mark.parametrize("length", [30, 31])
@pytest.mark.parametrize(
    "then",
    [
        lambda pipe: filtered(pipe).shuffle(4),
        lambda pipe: pipe.shuffle(4).stage(most),
        lambda pipe: pipe.repeat(2).flat_map(spread, on="thread"),
        lambda pipe: pipe.repeat(2).stage(most),
        lambda pipe: pipe.repeat(2).batch(3).stage(rank_cases.passed).flat_map(list, on="thread"),
        lambda pipe: hr.concat([pipe, pipe]).batch(3).stage(rank_cases.passed).flat_map(list, on="thread"),
        lambda pipe: hr.mix([pipe, pipe.repeat(2)], [1, 2]).stage(most),
    ],
)
def test_it_resumes_exactly_even_if_its_cursor_counts_the_padding(monkeypatch, then, length):
    def rest(pipe, state):
        with pipe.open(workers=0, state=state) as run:
            return [value for value in run if run.mask.all()]

    with monkeypatch.context() as patch:  # As a rank that has agreed with the others, up to its own end.
        patch.setattr(execution, "agreeing_group", lambda recipe: None)
        padded = then(sharded(1, 3, "pad", length))
        states = [state_after(padded, done) for done in range(len(collect(padded)) + 1)]
        expected = [rest(padded, state) for state in states]
    kept = then(sharded(1, 3, "keep", length))
    assert rest(kept, states[0]) == rest(kept, None)
    assert [rest(kept, state) for state in states[1:]] == expected[1:]
    assert rest(kept, state_after(kept, 1, state=states[1])) == expected[2]
    with hr.Loader(kept, output="numpy", with_mask=True, workers=0) as loader:
        for state, values in [(states[2], expected[2]), (state_after(kept, 0), rest(kept, None))]:
            loader.load_state_dict({"version": 1, "epoch": 0, "run": state})
            assert [value for value, mask in loader if mask.all()] == values


def under_torch(test):
    test = pytest.mark.skipif(sys.platform != "linux" or not find_spec("torch"), reason="gloo on `lo`")(test)
    return pytest.mark.slow(pytest.mark.timeout(400)(test))


def launch(folder, part, size, *, torchrun=True):
    """Run a part of `rank_cases` on loopback. It returns each rank's notes, and the launcher's errors."""
    with socket.socket() as holder:  # Bound but not listening, so that torch can still take the port.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port, script = holder.getsockname()[1], [rank_cases.__file__, part]
        options = [f"--nproc-per-node={size}", "--master-addr=127.0.0.1", f"--master-port={port}"]
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(size)}
        starts = [(script, place | {"RANK": str(rank)}) for rank in range(size)]
        starts = [(["-m", "torch.distributed.run", *options, *script], {})] if torchrun else starts
        with (folder / f"{part}.log").open("w") as log:
            processes = [
                subprocess.Popen(
                    [sys.executable, *arguments],
                    cwd=folder,
                    env={
                        **os.environ,
                        "GLOO_SOCKET_IFNAME": "lo",
                        "PYTHONPATH": os.path.dirname(__file__),
                        **variables,
                    },
                    stderr=log,
                )
                for arguments, variables in starts
            ]
            try:
                for process in processes:
                    process.wait(300)
            finally:
                for process in processes:
                    process.terminate()
    notes = [json.loads(path.read_text()) for path in sorted(folder.glob(f"{part}*.json"))]
    return notes, (folder / f"{part}.log").read_text()


def alone(pipe, **options):
    with pipe.open(workers=0, **options) as run:
        return [rank_cases.step_of(batch, run.mask) for batch in run]


def check_shapes(ranks):
    size = len(ranks)
    for name in SHAPES:
        padded, dropped = ([notes[f"{name}, {last}"] for notes in ranks] for last in ("pad", "drop"))
        for each in (padded, dropped):
            assert len({len(rank["steps"]) for rank in each}) == 1, name
            values = [value for rank in each for value in real(rank["steps"])]
            assert len(set(values)) == len(values), name
            for rank in each:
                assert rank["threads"] == rank["steps"], name
                assert name == "flat_map" or all(max(batch) < 1000 for batch, _ in rank["steps"]), name
                for done, rest in enumerate(rank["resumed"]):
                    # A rank with no item pads with the first that another has made since the resume.
                    masks = [mask for _, mask in rank["steps"][done:]]
                    assert rest == rank["steps"][done:] or not (real(rank["steps"]) or real(rest)), (
                        name,
                        done,
                    )
                    assert len(rest) == len(masks), (name, done)
        kept = [shapes(rank, size, "keep")[name].batch(3) for rank in range(size)]
        for pipe, rank, short in zip(kept, padded, dropped, strict=True):
            assert real(rank["steps"]) == real(alone(pipe)), name
            assert all(all(mask) for _, mask in short["steps"]), name
            assert real(short["steps"]) == real(alone(pipe))[: len(real(short["steps"]))], name
            for done, state in enumerate(rank["states"]):
                assert real(alone(pipe, state=state)) == real(rank["steps"][done:]), (name, done)
        counts = [len(alone(pipe)) for pipe in kept]
        assert max(counts) <= len(padded[0]["steps"]) <= max(counts) + 1, name
        assert min(counts) - 1 <= len(dropped[0]["steps"]) <= min(counts), name


def check_epoch(ranks, expected):
    assert len(set(map(len, ranks))) == 1
    assert sorted(value for steps in ranks for value in real(steps)) == list(expected)


@under_torch
@pytest.mark.parametrize("size", [2, 3])
def test_ranks_end_together_under_torchrun(tmp_path, size):
    ranks, log = launch(tmp_path, "many", size)
    assert len(ranks) == size, log[-5000:]

    def of(name):
        return [notes[name] for notes in ranks]

    check_shapes(ranks)
    good, train = [n for n in range(61) if not (n % 2 and 10 < n < 40)], list(filter(keep, range(61)))
    check_epoch(of("skip"), good)
    check_epoch(of("skip, filter"), filter(keep, good))
    check_epoch(of("one-shot"), train)
    check_epoch(of("unordered"), train)
    spread_out = sorted(value for n in train for value in spread(n))
    for done in range(len(ranks[0]["unordered, pad"])):
        check_epoch([resumed[done] for resumed in of("unordered, pad")], spread_out)
    for resumed in zip(*of("unordered, drop"), strict=True):
        values = [value for steps in resumed for value in real(steps)]
        assert len(set(map(len, resumed))) == 1
        assert 0 < len(values) == len(set(values) & set(spread_out))
    for notes in ranks:
        assert [notes["device"], *notes["cached"]] == [notes["filter, pad"]["steps"]] * 3
    assert all("ranks: pads to the longest" in text for text in of("explain"))
    assert all(f"has a world size of {size}" in text for text in of("too few"))
    assert of("large") == [[[5, [False]]] * 2] * (size - 1) + [[[5, [True]], [11, [True]]]]

    for loader in of("loader"):
        runs = loader["runs"]
        assert loader["epochs"] == [runs[0], runs[1][:2], runs[2], runs[2]]
        assert loader["resumed"] == runs[3][len(runs[0]) - 2 :]
    for epoch in range(4):
        check_epoch([loader["runs"][epoch] for loader in of("loader")], train)
    validation = list(filter(keep, range(1000, 1061)))
    check_epoch([[step for [step], _ in nested] for nested in of("nested")], train)
    for at in range(len(ranks[0]["nested"])):
        check_epoch([nested[at][1] for nested in of("nested")], validation)
    check_epoch([both[0] for both in of("side by side")], train)
    check_epoch([both[1] for both in of("side by side")], validation)

    assert len({slow["steps"] for slow in of("slow")}) == 1
    assert ranks[0]["slow"]["steps"] > 0 < ranks[0]["slow"]["ticks"] - 20
    assert len(set(of("slow between loops"))) == 1
    for rank, notes in enumerate(ranks):
        assert notes["empty epoch"] is None if rank == size - 1 else "no item" in notes["empty epoch"]
        assert ("ZeroDivisionError" if rank == 1 else "failed, or left this loop") in notes["fails"]
        assert rank == 1 or "rank 1 has not started" in notes["absent"] or "left" in notes["absent"]
        assert ("ZeroDivisionError" if rank == size - 1 else f"rank {size - 1} failed") in notes[
            "fails, drop"
        ]
        assert "is in epoch" in notes["epochs"]
        assert (notes["new keys"], notes["threads"]) == (0, [])


@under_torch
@pytest.mark.parametrize("size", [2, 3])
def test_ranks_are_killed_and_resume(tmp_path, size):
    before, log = launch(tmp_path, "killed", size)
    assert "SIGKILL" in log
    after, log = launch(tmp_path, "resumed", size)
    assert len(before) == len(after) == size, log[-5000:]
    for name in SHAPES:
        for old, new in zip(before, after, strict=True):
            steps = old[name]["steps"] + new[name]
            assert (len(steps), real(steps)) == (len(old[name]["unbroken"]), real(old[name]["unbroken"]))
    steps = [old["unordered"]["steps"] + new["unordered"] for old, new in zip(before, after, strict=True)]
    check_epoch(steps, sorted(value for n in filter(keep, range(61)) for value in spread(n)))


@under_torch
@pytest.mark.parametrize("part", ["dies", "dies_between_loops"])
def test_a_rank_that_dies_gives_the_other_an_error(tmp_path, part):
    [survivor], log = launch(tmp_path, part, 2, torchrun=False)
    assert survivor.get("whole", 10) == 10, log[-5000:]
    assert "rank 1 has given no sign of life" in survivor["dead"]


@under_torch
def test_random_recipes_end_together_and_resume(tmp_path):
    drawn, size = [], 3

    @settings(
        max_examples=80, database=None, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
    )
    @given(recipes(random=False), st.sampled_from(["pad", "drop"]))
    def draw(recipe, last):
        kind, length, steps = recipe
        steps = [step for step in steps if step[0] not in ("shard", "sample") and step != ("repeat", None)]
        steps = [("filter", "thread"), *steps] if len(drawn) % 2 else [("stage", True), *steps]
        shards = [("shard", rank, size, last) for rank in range(size)]
        own = [interpret(2 * length, marked(kind, [shard, *steps])) for shard in shards]
        drawn.append(((kind, 2 * length, steps, last), [list(map(as_delivered, items)) for items in own]))

    draw()
    (tmp_path / "recipes.json").write_text(json.dumps(dict(enumerate(recipe for recipe, _ in drawn))))
    ranks, log = launch(tmp_path, "random_recipes", size)
    assert len(ranks) == size, log[-5000:]
    for number, (recipe, own) in enumerate(drawn):
        steps = (max if recipe[-1] == "pad" else min)(map(len, own))
        for notes, expected in zip(ranks, own, strict=True):
            items, resumed = notes[str(number)]
            assert len(items) == steps, recipe
            assert items[: len(expected)] == list(map(list, expected[:steps])), recipe
            assert not any(np.any(mask) for _, _, mask, _ in items[len(expected) :]), recipe
            for done, rest in zip(range(steps, -1, -2), resumed, strict=True):
                assert rest == items[done:] if expected else len(rest) == steps - done, recipe
