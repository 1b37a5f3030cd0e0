"""`concat` and `zip`."""

import itertools
import json
import threading
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import headrace as hr
from headrace import formats
from headrace import transforms as T


def functions():
    """Made here so that they travel to the workers by value."""

    def jitter(value, rng):
        return value, int(rng.integers(1 << 40))

    def fragile(value):
        if value % 100 == 3:
            raise OSError(f"cannot read {value}")
        return value

    return jitter, fragile


jitter, fragile = functions()

STEPS = {
    "shuffle": lambda pipe: pipe.shuffle(None if pipe._recipe.folds and "repeat" not in repr(pipe) else 3),
    "jitter": lambda pipe: pipe.map(jitter, rng=True, on="thread"),
    "take": lambda pipe: pipe.take(5),
    "skip": lambda pipe: pipe.skip(2),
    "shard": lambda pipe: pipe.shard(1, 3),
    "uneven shard": lambda pipe: pipe.shard(1, 3, last="keep"),
    "repeat": lambda pipe: pipe.repeat(2),
    "filter": lambda pipe: pipe.filter(lambda item: len(repr(item)) % 3, on="thread"),
    "flat_map": lambda pipe: pipe.flat_map(lambda item: [item, item], on="thread"),
    "cache": lambda pipe: pipe.cache(),
}


def read(pipe, **options):
    with pipe.open(**{"workers": 0, **options}) as run:
        return list(run)


def leaves(start, length, stream):
    values = range(start, start + length)
    return hr.Pipeline((lambda: values) if stream else values, seed=start)


def with_steps(pipe, names):
    for name in names:
        if name not in ("filter", "flat_map") or "world_size=3)" not in repr(pipe):  # That would be refused.
            pipe = STEPS[name](pipe)
    return pipe


steps = st.lists(st.sampled_from(sorted(STEPS)), max_size=2)
sources = st.builds(leaves, st.sampled_from([0, 100]), st.integers(0, 9), st.sampled_from([0, 0, 0, 1]))
simple = st.builds(with_steps, sources, steps)
combiners = st.sampled_from([hr.concat, hr.zip])
nested = st.builds(lambda combine, pipes: combine(pipes), combiners, st.lists(simple, min_size=1, max_size=2))
inputs = st.lists(simple | st.builds(with_steps, nested, steps), min_size=1, max_size=3)


@pytest.mark.slow
@settings(max_examples=150, deadline=None, derandomize=True)
@given(combiners, inputs, st.integers(0, 2), st.sampled_from([0, 2]))
def test_each_pipeline_gives_what_it_would_alone(combine, pipes, epoch, workers):
    alone = [read(pipe, epoch=epoch) for pipe in pipes]
    expected = list(itertools.chain(*alone) if combine is hr.concat else zip(*alone, strict=False))
    assert read(combine(pipes), epoch=epoch, workers=workers) == expected
    if all(pipe._recipe.folds for pipe in pipes):
        assert len(combine(pipes)) == len(expected)
        shuffled = read(combine(pipes).shuffle(), epoch=epoch, workers=workers)
        assert sorted(map(repr, shuffled)) == sorted(map(repr, expected))


@pytest.mark.slow
@settings(max_examples=60, deadline=None, derandomize=True)
@given(combiners, inputs, steps)
def test_it_resumes_after_every_item(combine, pipes, later):
    pipe = with_steps(combine(pipes), later).take(12)
    with pipe.open(workers=2) as run:
        seen = [(item, json.loads(json.dumps(run.state_dict()))) for item in run]
    items = [item for item, _ in seen]
    assert items == read(pipe)
    for done, (_, state) in enumerate(seen, 1):
        assert read(pipe, state=state) == items[done:]


class Logged:
    def __init__(self, start, length):
        self.start, self.length, self.asked = start, length, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.asked.append(index)
        return self.start + index


@pytest.mark.parametrize("combine", [hr.concat, hr.zip])
def test_a_resume_and_a_shard_read_only_their_own_samples(combine):
    sets = Logged(0, 300), Logged(1000, 300)
    pipe = combine(map(hr.Pipeline, sets)).shuffle().shard(1, 3)
    with pipe.open(workers=0) as run:
        list(itertools.islice(run, len(pipe) - 10))
        state = run.state_dict()
    for each in sets:
        each.asked.clear()
    assert len(read(pipe, state=state)) == 10
    assert sum(len(each.asked) for each in sets) == (10 if combine is hr.concat else 20)


@pytest.mark.slow
def test_a_shuffle_mixes_the_pipelines_and_ranks_share_them_out():
    both = hr.concat([hr.Pipeline(range(500)), hr.Pipeline(range(500, 1000)).map(abs)]).shuffle()
    ranks = [read(both.shard(rank, 2).batch(100), workers=2) for rank in range(2)]
    assert sorted(np.concatenate(ranks[0] + ranks[1]).tolist()) == list(range(1000))
    assert all(30 < (batch < 500).sum() < 70 for batch in ranks[0])
    assert read(both, epoch=1) != read(both) != read(hr.concat([hr.Pipeline(range(1000), seed=1)]).shuffle())


@pytest.mark.parametrize("combine", [hr.concat, hr.zip])
def test_later_draws_differ_by_row_epoch_and_seed(combine):
    pipes = [hr.Pipeline(range(20)), hr.Pipeline(range(20)).repeat(2)]
    draws = [
        draw for seed in (0, 1) for _, draw in read(combine(pipes, seed=seed).map(jitter, rng=True).repeat(2))
    ]
    assert len(set(draws)) == len(draws) == 4 * len(combine(pipes))


def test_a_position_that_is_sampled_twice_is_drawn_for_twice():
    pipe = hr.concat([hr.Pipeline(range(3)).map(jitter, rng=True)])
    first, again = read(pipe.sample([1, 1]))
    assert first == read(pipe)[1]
    assert first[0] == again[0] and first[1] != again[1]


def test_images_and_labels_are_zipped_transformed_and_batched():
    images = np.random.default_rng(0).integers(0, 255, (50, 8, 8, 3), np.uint8)
    pairs = hr.zip([hr.Pipeline(images), hr.Pipeline(range(50))]).shuffle()
    with pairs.map(T.CenterCrop(4, field=0)).batch(16).open(workers=2) as run:
        batches = [(crops, labels, run.ids) for crops, labels in run]
    assert sorted(np.concatenate([labels for _, labels, _ in batches]).tolist()) == list(range(50))
    for crops, labels, ids in batches:
        assert np.array_equal(crops, images[labels, 2:6, 2:6])
        assert np.array_equal(ids, labels)


def test_lengths():
    ten, endless = hr.Pipeline(range(10)), hr.Pipeline(range(3)).repeat()
    assert len(hr.concat([ten.batch(4), ten.batch(5)])) == 5
    assert len(hr.zip([endless, ten]).shuffle()) == 10
    assert len(hr.Loader(hr.zip([ten.batch(4), endless.batch(4)]), output="numpy")) == 3
    assert read(hr.concat([ten.take(1), endless]).take(5)) == [0, 0, 1, 2, 0]
    for pipe in hr.concat([ten, endless]), hr.zip([endless, endless]), hr.zip([ten, ten.filter(bool)]):
        with pytest.raises(TypeError, match="no length"):
            len(pipe)
        with pytest.raises(ValueError, match="needs a buffer"):
            pipe.shuffle()


def test_what_could_only_go_wrong_is_refused():
    ten, once = hr.Pipeline(range(10)), hr.Pipeline(iter(range(10)))
    with pytest.raises(ValueError, match="pipeline 0 repeats for ever"):
        hr.concat([ten.repeat(), ten])
    with pytest.raises(ValueError, match="same iterator"):
        hr.zip([once, once.map(abs)])
    with pytest.raises(ValueError, match="all batched or all not"):
        read(hr.concat([ten, ten.batch(2)]))
    for combine, wrong in itertools.product([hr.concat, hr.zip], [[], ten, [range(3)]]):
        with pytest.raises(ValueError, match="list of one or more pipelines"):
            combine(wrong)


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_sample_is_named_and_takes_its_whole_tuple_along(stream):
    pipes = [leaves(0, 6, stream), leaves(100, 6, stream).map(fragile)]
    for combine in hr.zip, hr.concat:
        with pytest.raises(hr.SampleError, match=f"sample 3 of source 1 of the {combine.__name__}"):
            read(combine(pipes), workers=2)
    assert read(hr.zip(pipes), on_error="skip") == [(n, 100 + n) for n in (0, 1, 2, 4, 5)]
    assert read(hr.zip(pipes), on_error="replace") == [(n, 100 + n) for n in (0, 1, 2, 4, 4, 5)]
    assert read(hr.concat(pipes), on_error="skip") == [*range(6), 100, 101, 102, 104, 105]


@pytest.mark.parametrize("on_error", ["skip", "replace"])
@pytest.mark.parametrize("regroup", [lambda pipe: pipe.batch(2), STEPS["flat_map"]])
def test_a_zip_never_goes_on_out_of_step(regroup, on_error):
    pipes = [regroup(hr.Pipeline(range(6))), regroup(hr.Pipeline(range(6)).map(fragile))]
    with pytest.raises(hr.SampleError, match="could pair the wrong items"):
        read(hr.zip(pipes), on_error=on_error)


@pytest.mark.slow
@pytest.mark.parametrize("combine", [hr.concat, hr.zip])
@pytest.mark.parametrize("on_disk", [False, True])
def test_a_later_cache_spares_the_pipelines_and_keeps_them_apart(combine, on_disk, tmp_path):
    inner = [
        hr.concat([hr.Pipeline(range(at, at + 5)), hr.Pipeline(range(at + 5, at + 10))]) for at in (0, 10)
    ]
    pipe = combine([each.map(jitter, rng=True) for each in inner])
    cached = pipe.cache(tmp_path if on_disk else None).shuffle()
    first, second = read(cached), read(cached, epoch=1)
    assert first != second
    assert sorted(first) == sorted(second) == sorted(read(pipe))

    logged = Logged(0, 5)
    cached = combine([hr.Pipeline(logged), hr.Pipeline(range(5))]).cache()
    assert read(cached) == read(cached)
    assert logged.asked == list(range(5))


@pytest.mark.parametrize("combine", [hr.concat, hr.zip, lambda pipes: hr.mix(pipes, [1])])
def test_a_later_function_cannot_change_the_data_set(combine):
    class Held:
        rows = (np.zeros(2), np.zeros(2))

        def __len__(self):
            return 2

        def __getitem__(self, index):
            return self.rows[index]

    def spoil(item):
        (item[0] if isinstance(item, tuple) else item)[:] = 1

    assert len(read(combine([hr.Pipeline(Held())]).map(spoil))) == 2
    assert not np.any(Held.rows)


@pytest.mark.parametrize("combine", [hr.concat, hr.zip])
def test_a_state_of_other_pipelines_is_refused(combine):
    ten, other = hr.Pipeline(range(10)), hr.Pipeline(range(10, 20))
    with combine([ten, other.repeat(2)]).open(workers=0) as run:
        next(run)
        state = run.state_dict()
    for pipes in [other, ten.repeat(2)], [ten, other.take(20)], [ten.shuffle(), other.repeat(2)], [ten]:
        with pytest.raises(ValueError, match="does not fit"):
            read(combine(pipes), state=state)
    longer = combine([ten, other.repeat(3)])
    assert list(longer.open(workers=0, state=state)) == list(longer.open(workers=0))[1:]


@pytest.mark.slow
def test_compressed_files_are_shuffled_by_blocks(tmp_path):
    import h5py

    for name, start in ("a", 0), ("b", 10_000):
        with h5py.File(tmp_path / f"{name}.h5", "w") as file:
            data = np.repeat(np.arange(start, start + 10_000)[:, None], 2048, axis=1)
            file.create_dataset("x", data=data, chunks=(64, 2048), compression="gzip")
    pipes = [hr.Pipeline(formats.HDF5(tmp_path / f"{name}.h5", ["x"])) for name in "ab"]
    shuffled = hr.concat(pipes).shuffle()
    assert "block shuffled" in shuffled.explain()
    assert "block shuffled" in hr.zip(pipes).shuffle().explain()
    firsts = np.concatenate([batch["x"][:, 0] for batch in read(shuffled.batch(500), workers=2)])
    assert sorted(firsts.tolist()) == list(range(20_000))


def test_a_loader_gives_the_epochs_of_repeat():
    pipe = hr.concat([hr.Pipeline(range(7)).map(abs), hr.Pipeline(range(7, 12))]).shuffle().batch(4)
    with hr.Loader(pipe, output="numpy", workers=2) as loader:
        epochs = [batch.tolist() for _ in range(3) for batch in loader]
    assert epochs == [batch.tolist() for batch in read(pipe.repeat(3))]


def test_many_inputs_are_shuffled_together():
    pipes = [hr.Pipeline(np.arange(at, at + 100)) for at in range(0, 5000, 100)]
    assert sorted(read(hr.concat(pipes).shuffle(), workers=2)) == list(range(5000))


class Pages(formats.Source):
    def __len__(self):
        return 2000

    def blocks(self):
        return formats.Blocks([0, 1000, 2000], window=1)

    def parse(self, records, ids):
        return self.from_blocks(ids, self.load)

    def load(self, number):
        rows = np.zeros((1000, 4096), np.uint8)
        self.loaded.append(weakref.ref(rows))
        return rows


@pytest.mark.parametrize("prepare", [lambda pipe: pipe, lambda pipe: pipe.batch(10)])
def test_a_finished_input_frees_its_blocks(prepare):
    Pages.loaded = loaded = []
    with hr.concat([prepare(hr.Pipeline(Pages())) for _ in range(20)]).open(workers=0) as run:
        held = [sum(ref() is not None for ref in loaded) for at, _ in enumerate(run) if at % 100 == 0]
    assert len(loaded) == 40
    assert max(held) <= 16


@pytest.mark.slow
def test_a_pipeline_that_a_mix_seldom_draws_keeps_its_block():
    Pages.loaded = loaded = []
    pipe = hr.mix([hr.Pipeline(Pages()), hr.Pipeline([-1]).repeat()], [1, 600]).take(12_000).shard(0, 2)
    with pipe.open(workers=0, max_ahead=200) as run:
        assert sum(run.sources[0] == 0 for _ in run) > 3
    assert len(loaded) == 1


def test_an_empty_input_keeps_the_shuffle_by_blocks():
    assert "block shuffled" in hr.concat([hr.Pipeline(Pages()), hr.Pipeline([])]).shuffle().explain()
    assert read(hr.concat([hr.Pipeline([])]).shuffle()) == []


def test_a_loader_believes_the_lengths_of_streams():
    pipes = [hr.Pipeline(set(range(5))), hr.Pipeline(set(range(3)))]
    assert len(hr.Loader(hr.concat(pipes).batch(2), output="numpy")) == 4
    assert len(hr.Loader(hr.zip(pipes), output="numpy")) == 3


@pytest.mark.slow
@pytest.mark.parametrize("shuffled", [False, True])
def test_many_inputs_share_a_few_threads(shuffled):
    def part(number):
        def tagged(item):
            return number, item, threading.get_ident()

        return hr.Pipeline(range(4)).map(tagged, on="thread", concurrency=1)

    pipe = hr.concat(map(part, range(60)))
    with (pipe.shuffle() if shuffled else pipe).open(workers=2) as run:
        items = list(run)
    assert sorted(item[:2] for item in items) == [(number, n) for number in range(60) for n in range(4)]
    assert len({thread for _, _, thread in items}) == 8
    assert len({(number, thread) for number, _, thread in items}) == 60  # Each function keeps its one thread.
