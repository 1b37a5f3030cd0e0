"""Each epoch sees the state that it starts with, and each loop over a pipeline is its next epoch."""

import asyncio
import json
import multiprocessing
import os
import time
import types
from pathlib import Path

import numpy as np
import pytest
from running import collect, collect_lists
from watching import at_rest, eventually, leaving_nothing, marker, marks

import headrace as hr

SETTINGS = types.SimpleNamespace(value=0)


def loader_of(pipe, **options):
    return hr.Loader(pipe, output="numpy", **options)


class Data:
    shared = 0

    def __init__(self, folder):
        self.size, self.value, self.rows, self.mark = 6, 0, [(Path("a"), 0), (Path("b"), 0)], marker(folder)
        self.array, self.table, self.counter = np.zeros(9000, int), {"a": 0}, multiprocessing.Value("i", 0)
        self.read = lambda self: self.value

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.mark(f"{os.getpid()} {time.monotonic()}")
        return int(self.read(self))


CHANGES = {
    "an attribute": (lambda data: data.value, lambda data, n: setattr(data, "value", n)),
    "a row": (lambda data: data.rows[1][1], lambda data, n: data.rows.__setitem__(1, (Path("b"), n))),
    "an array": (lambda data: data.array[8000], lambda data, n: data.array.__setitem__(8000, n)),
    "a key": (
        lambda data: len(*data.table) - 1,
        lambda data, n: data.table.update({"a" * (n + 1): data.table.popitem()[1]}),
    ),
    "the class": (lambda data: data.shared, lambda data, n: setattr(Data, "shared", n)),
    "a global": (lambda data: SETTINGS.value, lambda data, n: setattr(SETTINGS, "value", n)),
    "a shared value": (lambda data: data.counter.value, lambda data, n: setattr(data.counter, "value", n)),
    "the environment": (
        lambda data: os.environ["A_VALUE"],
        lambda data, n: os.environ.update(A_VALUE=str(n)),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("where", [{"workers": 0}, {"workers": 1}, {"on": "thread"}], ids=str)
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_epochs_applies_to_the_next(name, where, tmp_path, monkeypatch):
    monkeypatch.setenv("A_VALUE", "0")
    data = Data(tmp_path)
    data.read, change = CHANGES[name]
    if name != "a shared value":
        del data.counter  # With one, nothing is read ahead.
    with loader_of(hr.Pipeline(data, on=where.get("on")).batch(2), workers=where.get("workers")) as loader:
        for value in (0, 1, 1, 2):
            change(data, value)
            assert np.concatenate(list(loader)).tolist() == [value] * 6
            time.sleep(0.02)  # Room for reading ahead, which must not show.
        assert loader.stats().stages[-1].items >= 12
    assert len({mark.split()[0] for mark in marks(tmp_path)}) == 1


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_a_source_may_grow_or_be_rewritten(workers):
    numbers, array = [1, 2], np.zeros(3, int)
    pipes = hr.Pipeline(numbers).map(abs), hr.Pipeline(numbers), hr.Pipeline(hr.formats.Arrays(x=array))
    with leaving_nothing():
        loaders = [loader_of(pipe, workers=workers) for pipe in pipes]
        for epoch in range(3):
            assert [list(loader) for loader in loaders] == [numbers, numbers, [{"x": epoch}] * 3]
            time.sleep(0.02)
            numbers[0] += 10
            numbers += [7] * epoch
            array += 1
        for loader in loaders:
            loader.close()


@pytest.mark.slow
def test_reading_ahead_comes_back_when_the_changes_stop(tmp_path):
    data = Data(tmp_path)
    del data.counter
    with loader_of(hr.Pipeline(data), workers=1) as loader:
        list(loader)
        eventually(lambda: len(marks(tmp_path)) == 12)
        data.value = 1
        assert list(loader) == [1] * 6
        assert at_rest(lambda: len(marks(tmp_path))) == 18
        assert [list(loader), list(loader)] == [[1] * 6] * 2
        assert at_rest(lambda: len(marks(tmp_path))) == 36


@pytest.mark.slow
@pytest.mark.parametrize("how", ["rewritten", "replaced", "listed"])
def test_a_file_that_was_read_ahead_may_be_written_before_its_epoch(tmp_path, how):
    (folder := tmp_path / "labels").mkdir()
    (notes := tmp_path / "notes").mkdir()
    mark, path = marker(notes), folder / "labels.npy"

    def read(index):
        label = len(os.listdir(folder)) - 1 if how == "listed" else np.load(path)[index]
        mark(str(time.monotonic()))
        return label

    def write(value):
        np.save(new := path if how == "rewritten" else folder / f"{value}.npy", np.full(3, value))
        if how == "replaced":
            new.replace(path)

    write(0)
    with loader_of(hr.Pipeline(range(3)).map(read), workers=1) as loader:
        assert [list(loader), list(loader)] == [[0] * 3] * 2
        assert at_rest(lambda: len(marks(notes))) == 9
        write(1)
        assert list(loader) == [1] * 3


@pytest.mark.slow
@pytest.mark.parametrize("how", ["rewritten", "removed", "untouched"])
def test_a_file_that_a_native_library_read_ahead_may_be_written_before_its_epoch(tmp_path, how):
    cv2 = pytest.importorskip("cv2")
    (notes := tmp_path / "notes").mkdir()
    mark, path = marker(notes), str(tmp_path / "mask.png")

    def read(index):
        mask = cv2.imread(path)
        mark(str(time.monotonic()))
        return -1 if mask is None else mask.max()

    cv2.imwrite(path, np.zeros((2, 2), np.uint8))
    with loader_of(hr.Pipeline(range(3)).map(read), workers=1) as loader:
        assert list(loader) == [0] * 3
        eventually(lambda: len(marks(notes)) == 6)
        if how == "rewritten":
            cv2.imwrite(path, np.ones((2, 2), np.uint8))
        elif how == "removed":
            os.remove(path)
        assert list(loader) == [{"rewritten": 1, "removed": -1, "untouched": 0}[how]] * 3
        assert at_rest(lambda: len(marks(notes))) == 9
        # Only a Loader that found no change goes on reading ahead, and so has the next epoch's work done.
        list(loader)
        assert at_rest(lambda: len(marks(notes))) == (12 if how == "untouched" else 15)


@pytest.mark.slow
def test_a_tokenizer_may_change_between_epochs():
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "A": 1}, "a"))
    with loader_of(hr.Pipeline(["A"]).map(lambda text: tokenizer.encode(text).ids), workers=1) as loader:
        assert list(loader) == [[1]]
        tokenizer.normalizer = tokenizers.normalizers.Lowercase()
        assert list(loader) == [[0]]


@pytest.mark.slow
def test_a_change_reaches_an_async_loop(tmp_path):
    data = Data(tmp_path)
    del data.counter

    async def main():
        async with loader_of(hr.Pipeline(data), workers=1) as loader:
            for data.value in range(3):
                assert [item async for item in loader] == [data.value] * 6

    with leaving_nothing():
        asyncio.run(main())


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_sample_sees_the_weights_that_its_epoch_starts_with(workers):
    weights = np.zeros(4)
    pipe = hr.Pipeline(range(4)).sample(lambda _, rng: rng.choice(4, 8, p=weights)).map(abs)
    with loader_of(pipe, workers=workers) as loader:
        for epoch, wanted in [(0, 1), (1, 2), (1, 3), (0, 0)]:
            weights[:] = np.eye(4)[wanted]
            loader.set_epoch(epoch)
            assert set(loader) == {wanted}


class Numbered:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter([self.epoch])


class Wrapped:
    def __init__(self):
        self.inner = Numbered()

    def set_epoch(self, epoch):
        self.inner.set_epoch(epoch)

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.inner.epoch


class Rewound(Numbered):
    def set_epoch(self, epoch):
        super().set_epoch(epoch)
        self.position = 0

    def __iter__(self):
        self.position += 1
        return super().__iter__()


class Configured:
    def __init__(self):
        self.options = {"epoch": 0}

    def set_epoch(self, epoch):
        self.options["epoch"] = epoch

    def __iter__(self):
        return iter([self.options["epoch"]])


class Chained:
    def __init__(self):
        self.parts = [Numbered()]

    def set_epoch(self, epoch):
        for part in self.parts:
            part.set_epoch(epoch)

    def __iter__(self):
        return iter(self.parts[0])


def test_a_set_epoch_that_needs_more_arguments_is_left_alone():
    class Scheduled(Numbered):
        def set_epoch(self, epoch, total):
            self.epoch = epoch / total

    with loader_of(hr.Pipeline(Scheduled()), workers=0) as loader:
        assert [*loader, *loader] == [0, 0]


@pytest.mark.slow
def test_a_hugging_face_stream_in_a_worker_gets_each_epoch():
    pytest.importorskip("torch")
    table = pytest.importorskip("datasets").Dataset.from_dict({"x": range(12)})
    stream, expected = table.to_iterable_dataset(4).shuffle(seed=1, buffer_size=3), []
    for workers in (0, 1):
        stream.set_epoch(0)
        with loader_of(hr.Pipeline(stream).shard(0, 1), workers=workers) as loader:
            expected.append([[row["x"] for row in loader] for _ in range(3)])
    assert expected[0] == expected[1]
    assert len(set(map(tuple, expected[0]))) == 3


@pytest.mark.parametrize("held", [False, True])
def test_sample_is_seeded_whatever_it_draws_from(held):
    generator = np.random.default_rng() if held else np.random
    pipe = hr.Pipeline(range(30)).sample(lambda *_: generator.permutation(30))
    ranks = [collect(pipe.shard(rank, 2).repeat(2), 0) for rank in range(2)]
    assert sorted(ranks[0][:15] + ranks[1][:15]) == sorted(ranks[0][15:] + ranks[1][15:]) == [*range(30)]
    assert ranks[0][:15] != ranks[0][15:]


@pytest.mark.slow
@pytest.mark.parametrize("on", [None, "process"])
@pytest.mark.parametrize("kind", [Numbered, Wrapped, Rewound, Configured, Chained])
def test_a_source_gets_the_loaders_epoch_unless_it_was_given_its_own(kind, on):
    source = kind()
    with loader_of(hr.Pipeline(source, on=on), workers=1) as loader:
        seen = [*loader, *loader]
        loader.set_epoch(7)
        seen += [*loader, *loader]
        for epoch in (100, 101):
            source.set_epoch(epoch)
            seen += loader
        state = loader.state_dict()
    assert seen == [0, 1, 7, 8, 100, 101]
    with loader_of(hr.mix([hr.Pipeline(kind())], [1]), workers=0, epoch=3) as mixed:
        assert [*mixed, *mixed] == [3, 4]
    with loader_of(hr.Pipeline(kind()), workers=0, state=state) as resumed:
        assert [*resumed] == [11]


def test_a_stream_that_counts_its_own_epochs_is_opened_once_for_each():
    class Counting:
        opened = 0

        def __iter__(self):
            self.opened += 1
            return iter([self.opened])

    for on, workers in [(None, 0), (None, 2), ("process", 2)]:
        with loader_of(hr.Pipeline(Counting(), on=on), workers=workers) as loader:
            assert [*loader, *loader, *loader] == [1, 2, 3]


NOISY = hr.Pipeline(range(9), seed=3).shuffle().map(lambda n, rng: n + rng.random(), on="thread", rng=True)


def test_each_loop_over_a_pipeline_is_its_next_epoch():
    pipe, epochs = NOISY.batch(9), collect_lists(NOISY.batch(9).repeat(4))
    iter(pipe)  # It never starts.
    assert [batch.tolist() for _ in range(3) for batch in pipe] == epochs[:3]
    assert [collect_lists(pipe, epoch=epoch)[0] for epoch in (0, 3)] == epochs[::3]
    assert [batch.tolist() for batch in pipe.take(1)] == epochs[:1]
    numbered = hr.Pipeline(Numbered())
    assert [*numbered, *numbered] == [0, 1]


def test_a_state_keeps_its_epoch():
    with NOISY.open(epoch=2) as run:
        next(run)
        assert run.epoch == 2
        state, rest = json.loads(json.dumps(run.state_dict())), list(run)
    assert collect(NOISY, state=state) == collect(NOISY, state=state, epoch=2) == rest
    with pytest.raises(ValueError, match="epoch 2, not 1"):
        NOISY.open(state=state, epoch=1)
    with pytest.raises(ValueError, match="epoch must be"):
        NOISY.open(epoch=-1)


def test_a_pipeline_that_is_a_source_resumes_exactly():
    outer = hr.Pipeline(NOISY.take(9)).repeat(2)
    with outer.open() as run:
        for _ in range(11):
            next(run)
        assert collect(outer, state=run.state_dict()) == list(run)


def test_a_loader_with_no_length_gives_its_mask_with_the_batch():
    pipe = hr.Pipeline(range(5)).filter(lambda _: True, on="thread").batch(3, last="pad")
    with loader_of(pipe, with_mask=True) as loader:
        assert [batch[mask].tolist() for batch, mask in loader] == [[0, 1, 2], [3, 4]]
        for name in ("mask", "ids"):
            with pytest.raises(hr.Error, match="with_mask"):
                getattr(loader, name)
