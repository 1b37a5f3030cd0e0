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
@given(names=st.lists(st.sampled_from(sorted(PARTS)), min_size=1, max_size=3), size=st.integers(1, 4))
def test_resume_equals_the_unbroken_run(names, size):
    pipe = hr.mix([PARTS[name]() for name in names], range(1, len(names) + 1)).take(15).batch(size).repeat(2)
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
        collect_lists(hr.mix(parts, [1, 2]), state=state)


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
