"""Saved states. Random recipes are resumed in test_recipes.py."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from running import collect

import headrace as hr
from headrace import formats


def values(pipe, state=None):
    return [np.asarray(item).tolist() for item in collect(pipe, state=state)]


def stop_after(pipe, count, state=None):
    with pipe.open(workers=0, state=state) as run:
        items = [np.asarray(item).tolist() for item in itertools.islice(run, count)]
    return items, json.loads(json.dumps(run.state_dict()))


class Logged:
    def __init__(self, length):
        self.length, self.read = length, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.read.append(index)
        return index


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe",
    [
        lambda pipe: pipe.shuffle().batch(3),
        lambda pipe: pipe.shuffle().shard(1, 2).map(int).skip(1).batch(2).repeat(1),
        lambda pipe: pipe.sample(range(11, 0, -1)).filter(lambda n: n % 3).skip(2).take(50),
        lambda pipe: pipe.flat_map(lambda n: [n, n]).batch(2),
        lambda pipe: pipe.batch(2).shard(0, 1).batch(2),
    ],
)
def test_an_indexed_source_seeks(recipe):
    source = Logged(12)
    pipe = recipe(hr.Pipeline(source))
    whole = values(pipe)
    for count in range(len(whole) + 1):
        first, state = stop_after(pipe, count)
        source.read.clear()
        assert first + values(pipe, state) == whole
        assert not set(source.read) & {n for item in first for n in np.ravel(item)}


def test_a_run_can_be_stopped_again_and_again():
    pipe = hr.Pipeline(range(9)).shuffle().flat_map(range).shuffle(4).batch(5).repeat(2)
    items, state = [], None
    for count in (1, 0, 6, 1, 3, 100, 1):
        more, state = stop_after(pipe, count, state)
        items += more
    assert items == values(pipe)


def test_a_far_position_is_reached_with_no_reads_and_the_state_is_small():
    source = Logged(2 * 10**9)
    pipe = hr.Pipeline(source).shuffle().shard(0, 10**9).repeat()
    _, state = stop_after(pipe, 1)  # One round of all those ranks.
    assert len(json.dumps(state)) < 2000
    expected = values(hr.Pipeline(range(2 * 10**9)).shuffle().skip(10**9).take(3))
    source.read.clear()
    assert stop_after(hr.Pipeline(source).shuffle().shard(0, 1).repeat(), 3, state)[0] == expected
    assert source.read[:3] == expected


def test_the_state_of_a_long_sample_is_small():
    assert len(json.dumps(stop_after(hr.Pipeline(range(10**5)).sample(np.arange(10**5)), 1)[1])) < 2000


def test_a_stream_replays_only_the_current_epoch():
    opened = []
    pipe = hr.Pipeline(lambda: opened.append(1) or range(3)).repeat(4)
    _, state = stop_after(pipe, 10)
    opened.clear()
    assert (values(pipe, state), len(opened)) == ([1, 2], 1)


def test_a_one_shot_stream_resumes_its_counters():
    _, state = stop_after(hr.Pipeline(iter(range(9))).batch(2), 2)
    with hr.Pipeline(iter([40, 50])).batch(2).open(workers=0, state=state) as run:
        assert (next(run).tolist(), run.ids.tolist()) == ([40, 50], [4, 5])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("batches", [0, 1, 7, 13, 15])
def test_from_two_ranks_to_three_with_another_batch_size(batches, stream):
    def seen(rank, world_size, size, count=None, state=None):
        pipe = hr.Pipeline(lambda: range(101)).shuffle(20) if stream else hr.Pipeline(range(101)).shuffle()
        with pipe.shard(rank, world_size).batch(size).repeat(2).open(workers=0, state=state) as run:
            rows = [[(run.epoch, n) for n in batch[run.mask]] for batch in itertools.islice(run, count)]
            return rows, run.state_dict()

    before, states = zip(*(seen(rank, 2, 4, batches) for rank in range(2)), strict=True)
    assert states[0] == states[1]
    after = [seen(rank, 3, 5, state=states[0])[0] for rank in range(3)]
    assert len(set(map(len, after))) == 1
    rows = [row for rank in (*before, *after) for batch in rank for row in batch]
    assert sorted(rows) == [(epoch, n) for epoch in range(2) for n in range(101)]


def test_maps_and_the_number_of_epochs_may_change():
    _, state = stop_after(hr.Pipeline(range(3)).repeat(1), 2)
    assert values(hr.Pipeline(range(3)).map(lambda n: -n).repeat(2).prefetch(2), state) == [-2, 0, -1, -2]


@pytest.mark.slow
@pytest.mark.parametrize("source", [range(20), lambda: range(20)], ids=["indexed", "stream"])
@pytest.mark.parametrize(
    "later",
    [
        lambda pipe: pipe,
        lambda pipe: pipe.batch(4),
        lambda pipe: pipe.skip(1).take(15).flat_map(lambda n: [n, n]).batch(3).repeat(1),
        lambda pipe: pipe.shard(0, 1).filter(bool),
    ],
)
def test_a_take_may_grow(source, later):
    small, large = (later(hr.Pipeline(source).take(count)) for count in (6, 11))
    for count in range(len(values(small)) + 1):
        first, state = stop_after(small, count)
        assert np.hstack(first + values(large, state)).tolist() == np.hstack(values(large)).tolist()


def test_a_loader_takes_a_larger_take():
    pipe = hr.Pipeline(range(9)).shuffle().repeat()
    with hr.Loader(pipe.take(5), output="numpy", workers=0, epoch=1) as loader:
        first, state = list(itertools.islice(loader, 3)), loader.state_dict()
    with hr.Loader(pipe.take(9), output="numpy", workers=0, state=state) as loader:
        assert sorted(first + list(loader)) == list(range(9))


@pytest.mark.parametrize(
    "source", [hr.Pipeline(range(9)).shuffle(), hr.Pipeline(lambda: range(9)).shuffle(4)]
)
@pytest.mark.parametrize("around", [lambda pipe: pipe, lambda pipe: hr.mix([pipe], [1]).flat_map(range)])
def test_a_repeat_may_grow_in_any_epoch(source, around):
    small, large = (around(source.repeat(count)) for count in (2, 3))
    passes = [collect(around(source), epoch=epoch) for epoch in range(9)]
    with small.open(workers=0, epoch=1) as run:
        first, state = list(itertools.islice(run, 5)), run.state_dict()
    more, state = stop_after(large, 7, state)
    assert first + more + values(large, state) == passes[2] + passes[3] + passes[4]
    with hr.Loader(
        large, output="numpy", workers=0, state={"version": 1, "epoch": 1, "run": state}
    ) as loader:
        assert [list(loader), list(loader)] == [values(large, state), passes[6] + passes[7] + passes[8]]


async def passed(items):
    async for item in items:
        yield item


OTHER = hr.Pipeline(range(100, 130))
AROUND = {
    "mix": lambda pipe: hr.mix([pipe, OTHER], [1, 1]).batch(2),
    "mix, stage": lambda pipe: hr.mix([OTHER, pipe], [1, 1]).stage(passed).shuffle(1),
    "mix, shard": lambda pipe: hr.mix([OTHER, pipe], [1, 1]).shard(0, 1).take(99),
    "zip": lambda pipe: hr.zip([pipe, OTHER]),
    "zip of streams": lambda pipe: hr.zip([pipe, OTHER.filter(bool)]),
    "concat, last": lambda pipe: hr.concat([OTHER.take(3), pipe]).batch(2),
    "concat, first": lambda pipe: hr.concat([pipe, OTHER.take(3)]),
    "concat of streams, first": lambda pipe: hr.concat([pipe, OTHER.filter(bool).take(3)]).take(99),
}


@pytest.mark.slow
@pytest.mark.parametrize("step", ["take", "repeat"])
@pytest.mark.parametrize("name", AROUND)
def test_a_count_may_grow_inside_a_combination(name, step):
    source = hr.Pipeline(range(9 if step == "take" else 2)).shuffle()
    small, large = (AROUND[name](getattr(source, step)(count)) for count in (2, 5))
    whole = values(small)
    for count in range(len(whole) + 1):
        first, state = stop_after(small, count)
        past_concat = "first" in name and count > len(whole) - 3
        past_stage = "stage" in name and count == len(whole)  # The buffer had been emptied.
        if past_concat or past_stage:
            with pytest.raises(ValueError, match="does not fit"):
                values(large, state)
        else:
            assert np.hstack(first + values(large, state)).tolist() == np.hstack(values(large)).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("step", ["take", "repeat"])
@pytest.mark.parametrize(
    "later",
    [
        lambda pipe, rank: pipe.shard(rank, 2, last="keep"),
        lambda pipe, rank: pipe.shard(rank, 2).take(99),
        lambda pipe, rank: pipe.shard(rank, 2, last="keep").filter(np.isfinite),
        lambda pipe, rank: pipe.shuffle(3).stage(passed).take(99 * rank),
        lambda pipe, rank: pipe.shuffle(3).flat_map(lambda n: [n, -n]).take(99 * rank),
        lambda pipe, rank: pipe.batch(2).stage(passed).stage(passed).take(99 * rank),
    ],
)
def test_near_its_old_end_a_larger_count_is_exact_or_refused(step, later):
    source = OTHER if step == "take" else hr.Pipeline(range(1, 2)).map(lambda _, rng: rng.random(), rng=True)

    def real(count, rank, most=None, state=None):
        with later(getattr(source, step)(count), rank).open(workers=0, state=state) as run:
            items = [n for item in itertools.islice(run, most) if run.mask.all() for n in np.ravel(item)]
            return items, run.state_dict()

    whole, outcomes = sorted(real(12, 0)[0] + real(12, 1)[0]), []
    for done in range(15):
        starts = [real(7, rank, done) for rank in range(2)]
        try:
            rests = [real(12, rank, state=state)[0] for rank, (_, state) in enumerate(starts)]
            outcomes.append(sorted(starts[0][0] + starts[1][0] + rests[0] + rests[1]) == whole)
        except ValueError as error:
            assert "does not fit" in str(error)
    assert outcomes and all(outcomes)


def test_a_repeated_part_of_a_mix_may_grow():
    small, large = (hr.mix([OTHER.take(count).repeat()], [1]).shard(0, 1) for count in (3, 5))
    assert stop_after(large, 6, stop_after(small, 4)[1])[0] == [101, 102, 103, 104, 100, 101]


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda n: hr.mix([OTHER.take(n).shuffle()], [1]), "the order of shuffle"),
        (lambda n: hr.concat([OTHER, OTHER.repeat(n)]).shuffle(), "the order of shuffle"),
        (lambda n: hr.mix([OTHER.shuffle().repeat(n)], [1]).repeat(), "a later repeat"),
        (lambda n: hr.zip([OTHER.take(n).repeat(2)]), "zip finds its place"),
        (lambda n: OTHER.take(n).repeat().flat_map(range), "flat_map finds its place"),
        (lambda n: hr.mix([OTHER.take(n).repeat()], [1]).shard(0, 2).filter(bool), "different places"),
        (lambda n: OTHER.take(n).shard(0, 2, last="keep").filter(bool), "different places"),
        (lambda n: hr.mix([OTHER.take(9 - n)], [1]), "cannot shrink"),
    ],
)
def test_a_count_that_the_place_depends_on_changes_only_between_epochs(make, why):
    with pytest.raises(ValueError, match=f"does not fit.*{why}"):
        stop_after(make(5), 1, stop_after(make(3), 2)[1])
    assert stop_after(make(5), 2, stop_after(make(3), 0)[1]) == stop_after(make(5), 2)


def test_data_is_recognised_by_names_and_sizes_wherever_it_lies(tmp_path):
    (tmp_path / "here").mkdir()
    for name in "abc":
        (tmp_path / "here" / name).write_text(name)
    shutil.copytree(tmp_path / "here", tmp_path / "there")

    def pipe(folder):
        return hr.Pipeline(formats.Files(tmp_path / folder)).map(lambda sample: sample["data"])

    _, state = stop_after(pipe("here"), 1)
    assert values(pipe("there"), state) == [b"b", b"c"]
    (tmp_path / "there" / "a").write_text("longer")
    with pytest.raises(ValueError, match=r"does not fit.*data"):
        values(pipe("there"), state)


TEN = hr.Pipeline(range(10))


@pytest.mark.parametrize(
    ("saved", "other"),
    [
        (TEN, hr.Pipeline(range(11))),
        (TEN, hr.Pipeline(lambda: range(10))),
        (TEN.shuffle(), hr.Pipeline(range(10), seed=1).shuffle()),
        (TEN.shuffle(), TEN),
        (TEN.shuffle(3), TEN.shuffle(4)),
        (TEN.sample([1, 2]), TEN.sample([2, 1])),
        (TEN.skip(1), TEN.skip(2)),
        (TEN.repeat(2), TEN),
        (TEN.take(5), TEN.take(4)),
        (TEN.take(5).shuffle(), TEN.take(6).shuffle()),
        (TEN.take(5).repeat(2).skip(6), TEN.take(6).repeat(2).skip(6)),
        (TEN.take(5).repeat(2).shard(0, 2), TEN.take(6).repeat(2).shard(0, 2)),
        (TEN.batch(2).take(3), TEN.batch(3).take(3)),
        (TEN.shard(0, 2).take(3), TEN.shard(0, 3).take(3)),
        (TEN.shard(0, 2, last="keep").filter(bool), TEN.shard(1, 2, last="keep").filter(bool)),
    ],
)
def test_a_state_that_does_not_fit(saved, other):
    with pytest.raises(ValueError, match="does not fit"):
        values(other, stop_after(saved, 1)[1])


@pytest.mark.parametrize(
    "damage",
    [
        {"version": 3},
        {"notes": {"7": 1}},
        {"notes": []},
        {"cursor": None},
        {"cursor": [-1]},
        {"cursor": [1.5]},
        {"cursor": [1, 1]},
        {"seed": "0"},
        {"counts": 3},
    ],
)
def test_a_damaged_state(damage):
    with pytest.raises(ValueError, match="state"):
        values(TEN, stop_after(TEN, 1)[1] | damage)


@pytest.mark.parametrize("state", [{}, "state.json", [1]])
def test_something_that_is_no_state(state):
    with pytest.raises(ValueError, match="state_dict"):
        TEN.open(state=state)


SAVED = {
    "sharded": hr.Pipeline(range(301), seed=4).shuffle().shard(1, 50).batch(3).repeat(2),
    "sampled": hr.Pipeline(range(9), seed=4)
    .sample([8, 1, 1, 5])
    .shuffle()
    .repeat(2)
    .flat_map(range)
    .take(12),
    "stream": hr.Pipeline(lambda: range(7), seed=4).shuffle(3).batch(2).repeat(2),
    "arrays": hr.Pipeline(formats.Arrays(x=np.arange(6, dtype="<i8")), seed=4).shuffle().select("x"),
}


@pytest.mark.parametrize("name", SAVED)
def test_states_of_format_version_1_still_resume(name):
    saved = json.loads((Path(__file__).parents[1] / "data" / "states_v1.json").read_text())[name]
    assert values(SAVED[name], saved["state"]) == saved["rest"]
