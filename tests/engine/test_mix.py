import asyncio
import itertools
import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from running import collect_lists

import headrace as hr

DATA = Path(__file__).parents[1] / "data"


def endless(start):
    return hr.Pipeline(range(start, start + 50)).shuffle().repeat()


def test_it_draws_by_weight_and_keeps_each_pipelines_order():
    parts = [endless(0), endless(100), endless(200), endless(300)]
    items = collect_lists(hr.mix(parts, [6, 3, 1, 0]).take(20_000))
    shares = Counter(item // 100 for item in items)
    assert [shares[index] / 20_000 for index in range(4)] == pytest.approx([0.6, 0.3, 0.1, 0], abs=0.015)
    for index, part in enumerate(parts):
        assert [item for item in items if item // 100 == index] == collect_lists(part.take(shares[index]))


def test_the_seed_decides_and_the_workers_do_not(pool):
    def mixed(seed):
        parts = [endless(0).map(lambda item: item + 0.5), endless(100)]
        return hr.mix(parts, [1, 1], seed=seed).map(float).batch(8).take(20)

    assert (
        collect_lists(mixed(0)) == collect_lists(mixed(0), pool) == collect_lists(mixed(0), pool, join=False)
    )
    assert collect_lists(mixed(0)) != collect_lists(mixed(1))


def test_it_ends_when_any_pipeline_does_and_repeats_with_new_draws():
    with hr.mix([hr.Pipeline(range(5)), endless(100)], [1, 1]).repeat(2).open() as run:
        seen = [(item, run.epoch) for item in run]
    assert [item for item, _ in seen if item < 100] == [0, 1, 2, 3, 4] * 2
    assert [epoch for item, epoch in seen if item < 100] == [0] * 5 + [1] * 5
    places = [place for place, (item, _) in enumerate(seen) if item < 100]
    assert np.diff(places[:5]).tolist() != np.diff(places[5:]).tolist()


def test_a_pipeline_that_is_seldom_drawn_does_not_starve_the_others():
    heavy = hr.Pipeline(range(9)).repeat().map(lambda _: np.zeros(1 << 20, np.uint8), on="thread")
    items = collect_lists(hr.mix([heavy, endless(0)], [1e-9, 1]).take(3000), 2, memory_limit=4 << 20)
    assert items == collect_lists(endless(0).take(3000))


def test_batches_keep_their_rows():
    parts = [
        hr.Pipeline([{"x": base + i} for i in range(5)]).batch(2, last="pad").repeat() for base in (0, 10)
    ]
    batches = list(hr.mix(parts, [1, 1]).take(30))
    assert all((batch["x"] % 10 == batch.ids).all() for batch in batches)
    assert {tuple(batch.mask) for batch in batches} == {(True, True), (True, False)}


def test_alike_pipelines_get_different_draws_afterwards():
    part = hr.Pipeline(range(50))
    draws = collect_lists(hr.mix([part, part], [1, 1]).map(lambda _, rng: rng.random(), rng=True))
    assert len(set(draws)) == len(draws) > 50


def test_errors_come_out_in_order_and_follow_the_policy():
    pipe = hr.mix([hr.Pipeline([1, 0, 2]).map(lambda item: 2 // item), endless(100)], [1, 1])
    seen = []
    with pytest.raises(hr.SampleError) as caught, pipe.open(workers=0) as run:
        seen.extend(run)
    assert (caught.value.key, [item for item in seen if item < 100]) == (1, [2])
    assert [item for item in collect_lists(pipe, on_error="skip") if item < 100] == [2, 1]


PARTS = {
    "indexed": lambda: hr.Pipeline(range(7)).shuffle().repeat(2),
    "stream": lambda: hr.Pipeline(lambda: iter(range(10, 18))).shuffle(3),
    "flat": lambda: hr.Pipeline(range(20, 26)).flat_map(lambda i: [i] * (i % 3)).repeat(),
    "nested": lambda: hr.mix([endless(100), endless(200)], [1, 2]),
}


@pytest.mark.slow
@settings(max_examples=20)
@given(
    names=st.lists(st.sampled_from(sorted(PARTS)), min_size=1, max_size=3),
    size=st.integers(1, 4),
    until=st.sampled_from(["first", "all"]),
)
def test_resume_equals_the_unbroken_run(names, size, until):
    pipe = hr.mix([PARTS[name]() for name in names], range(1, len(names) + 1), until=until)
    pipe = pipe.take(25).batch(size).repeat(2)
    with pipe.open(workers=0) as run:
        states = [run.state_dict()]
        whole = [states.append(run.state_dict()) or batch.tolist() for batch in run]
    for done, state in enumerate(states):
        assert collect_lists(pipe, state=json.loads(json.dumps(state))) == whole[done:]


def test_resume_seeks_in_each_pipeline():
    read = []
    parts = [hr.Pipeline(range(base, base + 1000)).map(lambda i: read.append(i) or i) for base in (0, 1000)]
    with hr.mix(parts, [1, 1]).open(workers=0) as run:
        delivered = {next(run) for _ in range(500)}
        state = run.state_dict()
    read.clear()
    assert collect_lists(hr.mix(parts, [1, 1]), state=state)
    assert not delivered & set(read)
    with pytest.raises(ValueError, match="does not fit"):
        collect_lists(hr.mix(parts, [1, 1], seed=1), state=state)


@pytest.mark.parametrize("weights", [[1], [1, -1], [0, 0], [1, float("nan")], [1, "2"]])
def test_bad_weights_are_refused(weights):
    with pytest.raises(ValueError, match="weights"):
        hr.mix([endless(0), endless(100)], weights)


def test_what_a_mix_cannot_do_is_refused():
    mixed = hr.mix([endless(0), hr.Pipeline(iter([1]))], [1, 1])
    for attempt in (mixed.shuffle, mixed.repeat, lambda: hr.mix([], [])):
        with pytest.raises(ValueError):
            attempt()
    with pytest.raises(TypeError):
        len(mixed)
    with pytest.raises(ValueError, match="batched"):
        collect_lists(hr.mix([endless(0), endless(0).batch(2)], [1, 1]))


def test_a_bad_sample_after_the_mix_is_named_by_its_own_source(tmp_path):
    for name in "abc":
        (tmp_path / name).touch()
    a, b, c = (hr.Pipeline(hr.formats.Files(tmp_path / name)).repeat() for name in "abc")
    pipe = hr.mix([a, hr.mix([b, c], [1, 1])], [1, 2]).take(30).flat_map(lambda sample: [sample["path"]])
    paths = collect_lists(pipe)
    with pipe.map(lambda path: int(path) if path[-1] != "a" else 0).open(workers=0, on_error="skip") as run:
        list(run)
    assert [error.key for error in run.errors] == [path for path in paths if path[-1] != "a"]
    assert len(set(paths)) == 3


def test_max_errors_counts_the_samples_of_each_source_apart():
    pipe = hr.mix([hr.Pipeline(range(8)).repeat()] * 2, [1, 1]).take(200).map(lambda item: 1 // (item // 3))
    assert collect_lists(pipe, on_error="skip", max_errors=6)
    with pytest.raises(hr.SampleError, match="of the mix"):
        collect_lists(pipe, on_error="skip", max_errors=5)


def tagged(number, length=6):
    return hr.Pipeline([{"tag": number}] * length)


COMBINED = {
    "mix": lambda pipes: hr.mix([pipe.repeat() for pipe in pipes], [1] * len(pipes)).take(30),
    "concat": hr.concat,
    "concat of streams": lambda pipes: hr.concat(pipe.filter(bool) for pipe in pipes),
}
SHAPES = {
    "samples": lambda combine, pipes: combine(pipes),
    "batched after": lambda combine, pipes: combine(pipes).shuffle(5).batch(4, last="pad"),
    "batched before": lambda combine, pipes: combine([pipe.batch(2) for pipe in pipes]),
    "batched twice": lambda combine, pipes: combine([pipe.batch(2) for pipe in pipes]).batch(3),
    "nested": lambda combine, pipes: combine([combine([pipe, pipe]) for pipe in pipes]).batch(4),
    "flat_map": lambda combine, pipes: combine(pipes).flat_map(lambda item: [item, item]).batch(4),
    "cached": lambda combine, pipes: combine(pipes).batch(4).map(dict).cache().repeat(2),
}


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("combine", COMBINED)
def test_sources_number_the_pipelines_of_the_outermost_call(combine, shape):
    pipe, seen = SHAPES[shape](COMBINED[combine], [*map(tagged, range(3))]), set()
    with pipe.open(workers=0) as run:
        for item in run:
            assert run.sources.tolist() == np.atleast_1d(item["tag"]).tolist()
            assert shape == "samples" or item.sources.tolist() == run.sources.tolist()
            seen.update(run.sources.flat)
    assert seen == {0, 1, 2}


def test_a_worker_and_a_loader_see_the_sources(pool):
    pipe = hr.concat([tagged(0, 3), tagged(1, 3)]).batch(2).map(lambda batch: batch.sources)
    with hr.Loader(pipe, output="numpy", workers=pool) as loader:
        seen = [(batch.tolist(), loader.sources.tolist()) for batch in loader]
    assert seen == [(sources, sources) for sources in ([0, 0], [0, 1], [1, 1])]
    with pytest.raises(hr.Error, match="its sources may be the next"):
        _ = hr.Loader(pipe.filter(len), output="numpy").sources


def test_sources_after_a_zip_a_stage_or_no_mix_at_all():
    async def anew(items):
        async for item in items:
            yield item

    def sources(pipe):
        with pipe.open(workers=0) as run:
            return [int(run.sources[0]) for _ in run]

    both = hr.concat([tagged(0, 1), tagged(1, 2)])
    assert sources(hr.zip([both, tagged(2)])) == [0, 1, 1]
    assert sources(both.stage(anew)) == sources(tagged(0, 3)) == [-1] * 3


def test_a_recording_of_the_first_release_plays_with_no_sources(tmp_path):
    folder = shutil.copytree(DATA / "recording_v1", tmp_path / "cache")
    pipe = hr.mix([hr.Pipeline(range(4)), hr.Pipeline(range(10, 14))], [1, 1]).batch(2).map(abs)
    with pipe.cache(folder).open(workers=0) as run:
        seen = [(batch.tolist(), run.ids.tolist(), run.sources.tolist()) for batch in run]
    assert seen == [([10, 11], [0, 1], [-1, -1]), ([12, 13], [2, 3], [-1, -1])]


def trace(pipe, most=None, **options):
    """Each item with its rows, and the state before each item and after the last."""
    with pipe.open(**{"workers": 0, **options}) as run:
        items, states = [], [run.state_dict()]
        for item in itertools.islice(run, most):
            rows = run.ids.tolist(), run.mask.tolist(), run.sources.tolist(), run.epoch
            items.append((np.asarray(item).tolist(), *rows))
            states.append(run.state_dict())
    return items, json.loads(json.dumps(states))


def values(pipe, most=None, **options):
    return [item[0] for item in trace(pipe, most, **options)[0]]


def corpora(*shard):
    pipes = [hr.Pipeline(range(at, at + 20), seed=at).shuffle() for at in (0, 100)]
    return [(pipe.shard(*shard) if shard else pipe).repeat() for pipe in pipes]


async def passed_on(items):
    async for item in items:
        yield item


async def pairs(items):
    held = []
    async for item in items:
        held.append(item)
        if len(held) == 2:
            yield held
            held = []


def test_the_ranks_items_of_each_step_follow_the_weights():
    drawn = np.array([values(hr.mix(corpora(rank, 8), [3, 1]), 400) for rank in range(8)]) // 100
    assert set(drawn.sum(axis=0)) == {2}
    assert drawn.mean(axis=1) == pytest.approx([0.25] * 8, abs=0.07)


@pytest.mark.parametrize("around", [lambda pipe: pipe, lambda pipe: hr.zip([pipe]).stage(pairs)])
def test_the_state_of_a_mix_of_shards_is_its_ranks_own(around):
    def pipe(rank, world_size):
        return around(hr.mix(corpora(rank, world_size), [3, 1]))

    items, states = trace(pipe(1, 2), 20)
    assert trace(pipe(1, 2), 12, state=states[8]) == (items[8:], states[8:])
    for other in [(0, 2), (1, 3), (0, 1)]:
        with pytest.raises(ValueError, match="does not fit"):
            trace(pipe(*other), 1, state=states[8])


RELEASED = json.loads((DATA / "mix_states_v1.json").read_text())
RELEASED_RECIPES = {
    "sharded inside": lambda *shard: hr.mix(corpora(*shard), [2, 1], seed=3),
    "then a stage": lambda *shard: hr.mix(corpora(*shard), [2, 1], seed=3).stage(pairs),
    "nested": lambda *shard: hr.mix([hr.mix(corpora(*shard), [2, 1]), corpora(*shard)[1]], [3, 1], seed=3),
    "sharded after": lambda *shard: hr.mix(corpora(), [2, 1], seed=3).shard(*shard),
}


@pytest.mark.parametrize("name", RELEASED)
def test_a_state_of_the_first_release_goes_on_with_its_draws(name):
    case = RELEASED[name]
    pipe = RELEASED_RECIPES[name](case["rank"], case["world_size"])
    assert values(pipe, 12, state=case["state"]) == case["rest"]
    assert values(pipe, 7, state=trace(pipe, 5, state=case["state"])[1][-1]) == case["rest"][5:]
    with hr.Loader(pipe, output="numpy", workers=0) as loader:
        start, anew = loader.state_dict(), list(itertools.islice(loader, 12))
        loader.load_state_dict({"version": 1, "epoch": 0, "run": case["state"]})
        assert list(itertools.islice(loader, 5)) == case["rest"][:5]
        assert values(pipe, 7, state=loader.state_dict()["run"]) == case["rest"][5:]
        loader.load_state_dict(start)
        assert list(itertools.islice(loader, 12)) == anew


async def headed(items):
    yield -1
    async for item in items:
        yield item


RUNS_DRY = hr.Pipeline(range(9)).shuffle().take(1).filter(bool).repeat()
NOTHING = hr.Pipeline(range(3)).shard(3, 4, last="keep")
STARVED = {
    "an empty share": hr.mix([endless(0), NOTHING.repeat()], [1, 1]),
    "a stage of an empty share": hr.mix([endless(0), NOTHING.repeat().stage(pairs)], [1, 1]),
    "too few for a stage": hr.mix([endless(0), hr.Pipeline([1]).stage(pairs).repeat()], [1, 1], until="all"),
    "a later epoch": hr.mix(
        [endless(0), hr.Pipeline(range(9)).shuffle().take(1).filter(bool).repeat()], [1, 1]
    ),
    "a later epoch, then a stage": hr.mix([endless(0), RUNS_DRY.stage(pairs)], [1, 1]),
    "then flat_map and filter": hr.mix([endless(0), RUNS_DRY.flat_map(range).filter(bool)], [1, 1]),
    "then a take": hr.mix([endless(0), RUNS_DRY.take(10**6)], [1, 1]),
    "in a zip": hr.mix([endless(0), hr.zip([endless(0), RUNS_DRY]).map(sum)], [1, 1]),
    "a stage that needs no item": hr.mix([endless(0), hr.Pipeline([]).repeat().stage(headed)], [1, 1]),
    "repeated after": hr.mix([endless(0), NOTHING], [1, 1]).repeat(),
    "sharded after": hr.mix([endless(0), hr.Pipeline([]).repeat()], [1, 1]).shard(0, 2),
}


@pytest.mark.parametrize("name", STARVED)
def test_an_endless_mix_does_not_end_in_silence(name):
    with pytest.raises(hr.Error, match="a whole epoch of its pipeline 1 gave no item"):
        values(STARVED[name], 1000, on_error="skip")


def test_nor_does_a_repeated_mix_whose_epoch_is_filtered_away():
    with pytest.raises(hr.Error, match="this mix should go on for ever"):
        values(hr.mix([hr.Pipeline([0, 0])], [1]).filter(bool).repeat())
    assert values(hr.mix([endless(0), NOTHING.repeat()], [1, 0]), 9) == values(endless(0), 9)


def test_a_take_or_a_stage_may_end_a_repeated_pipeline():
    async def first(items):
        yield await anext(items)

    for ending, count in [
        (endless(100).take(3), 3),
        (endless(100).take(0), 0),
        (endless(100).stage(first), 1),
    ]:
        assert sum(item >= 100 for item in values(hr.mix([endless(0), ending], [1, 1]))) == count


def test_until_all_gives_every_item_and_shares_out_the_weight_of_those_that_ended():
    parts = [
        hr.Pipeline(range(at, at + length)) for at, length in [(0, 9), (1000, 0), (2000, 700), (3000, 5)]
    ]
    pipe = hr.mix([*parts, endless(4000)], [5, 1, 1e-9, 1e-12, 0], until="all")
    assert values(pipe)[:9] == list(range(9))
    assert sorted(values(pipe)) == values(hr.concat(parts))
    assert len(pipe) == 714

    def sources(until):
        return [item // 100 for item in values(hr.mix(three, [6, 3, 1], until=until), 4000)]

    three = [hr.Pipeline(range(30)), endless(100), endless(200)]
    first, every = sources("first"), sources("all")
    assert every[: len(first)] == first
    assert every[100:].count(1) / 3900 == pytest.approx(0.75, abs=0.025)
    with pytest.raises(ValueError, match="until must be one of 'first', 'all'"):
        hr.mix(parts, [1] * 4, until="last")


def test_a_mix_has_a_length_only_where_the_draws_do_not_decide_it():
    assert len(hr.mix(corpora(), [1, 1]).take(10).batch(4)) == 3
    for pipe in (hr.mix(corpora(), [1, 1]), hr.mix([endless(0), hr.Pipeline([1])], [1, 1]).take(9)):
        with pytest.raises(TypeError, match="no length"):
            len(pipe)


@pytest.mark.slow
@pytest.mark.parametrize(
    "after",
    [
        lambda pipe: pipe,
        lambda pipe: pipe.map(abs).filter(np.isfinite).take(9000).batch(1).repeat(),
        lambda pipe: hr.concat([hr.Pipeline([]), pipe]),
    ],
)
def test_the_weights_may_change_at_a_resume(after):
    def pipe(weights, until="first"):
        return after(hr.mix([endless(0), endless(100).stage(passed_on)], weights, until=until))

    before, state = values(pipe([1, 0]), 70), trace(pipe([1, 0]), 70)[1][-1]
    middle, state = values(pipe([1, 4]), 500, state=state), trace(pipe([1, 4]), 500, state=state)[1][-1]
    with hr.Loader(pipe([1, 1], "all"), output="numpy", workers=0) as loader:
        loader.load_state_dict({"version": 1, "epoch": 0, "run": state})
        items = np.ravel([*before, *middle, *itertools.islice(loader, 50)])
    assert np.mean(np.ravel(middle) >= 100) == pytest.approx(0.8, abs=0.06)
    for start in (0, 100):
        own = items[items // 100 * 100 == start].tolist()
        assert own == values(endless(start), len(own))


class Packer:
    def __init__(self):
        self.held = []

    async def __call__(self, items):
        async for item in items:
            self.held.append(item)
            if len(self.held) == 3:
                row, self.held = self.held, []
                yield row

    def state_dict(self):
        return {"held": self.held}

    def load_state_dict(self, state):
        self.held = state["held"]


async def after_a_while(item):
    await asyncio.sleep(0.001 * (item % 7 == 0))
    return [item, item]


def counting(weights, length):
    return hr.mix([hr.Pipeline(range(at, at + length)) for at in (0, 10**6)], weights, until="all")


REPLAYING = {  # With the number of times that each gives an item.
    "stage": (lambda pipe: pipe.stage(pairs), 1),
    "stage with state": (lambda pipe: pipe.stage(Packer()).batch(2), 1),
    "buffer": (lambda pipe: pipe.shuffle(4), 1),
    "flat_map": (lambda pipe: pipe.filter(np.isfinite).flat_map(lambda item: [item] * 3), 3),
    "unordered": (lambda pipe: pipe.flat_map(after_a_while, concurrency=4, ordered=False), 2),
    "chain": (lambda pipe: pipe.shuffle(3).stage(Packer()).shuffle(2).flat_map(list).stage(passed_on), 1),
    "nested": (lambda pipe: hr.zip([hr.mix([pipe.stage(Packer())], [1])]).stage(passed_on), 1),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", REPLAYING)
def test_the_weights_may_change_under_steps_that_make_items_again(name):
    (after, copies), seen, state = REPLAYING[name], [], None
    for weights, count in [([1, 0], 7), ([1, 1], 0), ([1, 3], 1), ([0, 1], 40), ([0, 1], 2), ([1, 0], 50)]:
        items, states = trace(after(counting(weights, 450)), count, state=state)
        seen, state = seen + [item[0] for item in items], states[-1]
        if count >= 40:
            assert set(np.ravel(seen[-5:]) // 10**6) == {weights[1]}
    assert state["version"] == 2  # The first release would replay with the last weights alone.
    rest = values(after(counting([2, 1], 450)), state=state)
    every = np.concatenate([np.ravel(item) for item in seen + rest])
    assert sorted(every) == sorted([*range(450), *range(10**6, 10**6 + 450)] * copies)


@pytest.mark.slow
@pytest.mark.parametrize("after", [lambda pipe: pipe.repeat(2).stage(pairs), lambda pipe: pipe.shuffle(4)])
def test_new_weights_resume_after_every_item_and_last_into_the_next_epoch(after):
    old, new = (after(counting(weights, 6)) for weights in ([1, 3], [3, 1]))
    before, states = trace(old, epoch=1)
    for done, state in enumerate(states):
        rest, later = trace(new, state=state)
        assert sorted(np.ravel([item[0] for item in before[:done] + rest])) == sorted(np.ravel(values(old)))
        assert trace(new, state=later[len(rest) // 2])[0] == rest[len(rest) // 2 :]
    with hr.Loader(new, output="numpy", workers=0) as loader:
        loader.load_state_dict({"version": 1, "epoch": 1, "run": states[3]})
        assert [list(loader), list(loader)] == [values(new, state=states[3]), values(new, epoch=2)]


def test_ranks_that_share_a_buffers_state_change_weights_at_the_same_draw():
    def ranks(weights, most, state=None):
        pipes = (counting(weights, 30).shard(rank, 2).shuffle(4) for rank in range(2))
        return [trace(pipe, most, state=state) for pipe in pipes]

    first = ranks([1, 5], 9)
    both = first + ranks([5, 1], None, first[1][1][-1])
    assert sorted(item[0] for items, _ in both for item in items) == sorted(values(counting([1, 1], 30)))


@pytest.mark.parametrize(
    ("after", "why"),
    [
        (lambda pipe: pipe.cache(), "cache needs those"),
        (lambda pipe: pipe.shard(0, 2).stage(pairs), "the ranks are at different places"),
        (lambda pipe: pipe.shard(0, 2).filter(bool), "the ranks are at different places"),
    ],
)
def test_where_the_weights_cannot_change(after, why):
    states, changed = trace(after(hr.mix(corpora(), [1, 2])), 4)[1], after(hr.mix(corpora(), [2, 1]))
    assert values(changed, 9, state=states[0]) == values(changed, 9)
    with pytest.raises(ValueError, match=rf"does not fit: it was saved with the weights \[1.0, 2.0\].*{why}"):
        values(changed, 1, state=states[-1])


def test_a_stages_state_of_the_first_release_needs_its_weights():
    case = RELEASED["then a stage"]
    with pytest.raises(ValueError, match="does not fit"):
        pipe = hr.mix(corpora(case["rank"], case["world_size"]), [1, 2], seed=3).stage(pairs)
        values(pipe, 1, state=case["state"])


def test_other_weights_do_not_excuse_another_difference():
    state = trace(hr.mix(corpora(), [1, 2]), 4)[1][-1]
    for other in ([endless(0), endless(100)], corpora(0, 2), corpora()[:1]):
        with pytest.raises(ValueError, match="does not fit"):
            values(hr.mix(other, [5] * len(other)), 1, state=state)
    (settings,) = state["mixes"]
    for damaged in (None, [{}], [settings | {"weights": ["1", 2]}], [settings | {"recipes": []}]):
        with pytest.raises(ValueError, match="damaged: its 'mixes'"):
            values(hr.mix(corpora(), [1, 2]), 1, state=state | {"mixes": damaged})


def jitter(item, rng):
    return item * 1000 % 10**9 + int(rng.integers(1000))


INDEXED = {
    "plain": lambda: hr.Pipeline(range(9)),
    "empty": lambda: hr.Pipeline([]),
    "drawing": lambda: hr.Pipeline(range(10, 17)).shuffle().map(jitter, rng=True).repeat(2),
    "endless": lambda: hr.Pipeline(range(20, 23)).shuffle().repeat(),
    "sliced": lambda: hr.Pipeline(range(30, 36)).sample([1, 1, 4, 0]).repeat(3).skip(1).cache(),
    "concat": lambda: hr.concat([hr.Pipeline(range(40, 43)), hr.Pipeline(range(50, 54))]).shuffle(),
}
BETWEEN = {
    "map": lambda pipe: pipe.map(jitter, rng=True),
    "take": lambda pipe: pipe.take(11),
    "skip": lambda pipe: pipe.skip(2),
    "repeat": lambda pipe: pipe.repeat(2),
    "shard": lambda pipe: pipe.shard(1, 2),
}


@pytest.mark.slow
@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    names=st.lists(st.sampled_from(sorted(INDEXED)), min_size=1, max_size=3),
    steps=st.lists(st.sampled_from(sorted(BETWEEN)), max_size=2),
    until=st.sampled_from(["first", "all"]),
    rank=st.integers(0, 2),
    last=st.sampled_from(["pad", "drop", "keep"]),
)
def test_a_shard_after_the_mix_keeps_what_it_would_of_all_the_items(names, steps, until, rank, last):
    def sharded(between):
        pipe = between(hr.mix([INDEXED[name]() for name in names], range(1, len(names) + 1), until=until))
        for step in steps:
            pipe = BETWEEN[step](pipe)
        return pipe.shard(rank, 3, last=last).map(jitter, rng=True)

    # No operation after a prefetch is moved before the items are made.
    pipe, wasteful = sharded(lambda pipe: pipe), sharded(lambda pipe: pipe.prefetch(1))
    assert "only this rank's" in pipe.explain() and "only this rank's" not in wasteful.explain()
    items, states = trace(pipe, 12, epoch=1)
    assert (items, states) == trace(wasteful, 12, epoch=1)
    for done, state in enumerate(states):
        for plan in (pipe, wasteful):
            assert trace(plan, 12 - done, state=state) == (items[done:], states[done:])


def test_a_shard_after_the_mix_makes_only_its_own_items_and_resumes_at_any_world_size(pool):
    made = []
    parts = [hr.Pipeline(range(at, at + 600)).shuffle() for at in (0, 1000)]
    mixed = hr.mix([part.map(lambda item: made.append(item) or item) for part in parts], [3, 1], until="all")
    whole = values(hr.mix(parts, [3, 1], until="all"))
    state = trace(mixed.shard(3, 4).batch(10), 5, workers=pool)[1][-1]
    for rank in range(5):
        made.clear()
        assert values(mixed.shard(rank, 5), state=state) == whole[200 + rank :: 5]
        assert sorted(made) == sorted(whole[200 + rank :: 5])
    assert values(mixed.shard(0, 1), state=state) == whole[200:]


def test_a_bad_sample_of_a_mix_that_is_sharded_after_costs_only_its_own_rank():
    mixed = hr.mix(
        [hr.Pipeline(range(8)), hr.Pipeline([5, 0, 5]).map(lambda n: 500 // n)], [1, 1], until="all"
    )
    ranks = [values(mixed.shard(rank, 2, last="keep"), on_error="skip") for rank in range(2)]
    assert sorted(ranks[0] + ranks[1]) == [*range(8), 100, 100]
    with pytest.raises(hr.SampleError, match="sample 1 of source 1 of the mix"):
        for rank in range(2):
            values(mixed.shard(rank, 2))


def test_a_small_pipelines_bad_sample_is_not_taken_for_a_bad_epoch():
    small = hr.Pipeline([5, 0]).shuffle().map(lambda n: 500 // n).repeat()
    pipe = hr.mix([endless(0), small], [1, 9]).shard(0, 2)
    assert len(values(pipe, 100, on_error="skip")) == 100
