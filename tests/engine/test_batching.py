"""Collation, the Batch, and maps that come after it."""

import asyncio
import collections
import copy
import pickle

import anyio
import numpy as np
import pytest
from running import collect

import headrace as hr
from headrace import formats
from headrace import transforms as T

Pair = collections.namedtuple("Pair", "x y")
IMAGES = np.random.default_rng(0).integers(256, size=(11, 40, 48, 3), dtype=np.uint8)


def collated(samples, **options):
    [batch] = collect(hr.Pipeline(samples).batch(len(samples), **options))
    return batch


@pytest.mark.parametrize(
    ("samples", "dtype"),
    [
        ([1, 2**40], "int64"),
        ([0.5, 1.5], "float32"),
        ([True, False], "bool"),
        ([1, 2, 0.5], "float32"),
        ([np.uint8(1), np.uint8(2)], "uint8"),
        ([np.float64(0.1), np.float64(0.2)], "float64"),
        ([np.ones((2, 3), "float16")] * 2, "float16"),
        ([np.ones(2, "uint8"), np.full(2, 300, "int16")], "int16"),
        ([np.zeros((0, 4), "float32")] * 2, "float32"),
        ([np.datetime64("2020-01-01"), np.datetime64("2021-01-01")], "datetime64[D]"),
    ],
)
def test_numbers_and_arrays_are_stacked(samples, dtype):
    np.testing.assert_array_equal(collated(samples), np.array(samples, dtype), strict=True)


@pytest.mark.parametrize("samples", [["a", "bc"], [b"a\0", b""], [None, "a"], [[1], [2, 3]], [{1}, {2}]])
def test_other_things_are_listed(samples):
    assert collated(samples) == samples


def test_dicts_and_tuples_keep_their_structure():
    batch = collated([{"pair": Pair(n, str(n)), "deep": {"both": (n, 0.5)}} for n in range(2)])
    assert (type(batch), type(batch["pair"]), type(batch["deep"])) == (hr.Batch, Pair, dict)
    assert (batch["pair"].x.tolist(), batch["pair"].y) == ([0, 1], ["0", "1"])
    assert [column.tolist() for column in batch["deep"]["both"]] == [[0, 1], [0.5, 0.5]]


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([{"x": np.ones(1)}, {"x": np.ones(2)}], "'x': the shapes differ.*pad_value"),
        ([{"x": 1}, {"y": 1}], "the fields differ"),
        ([(1, 2), (1,)], "the fields differ"),
        ([{"x": {"y": 1}}, {"x": {"y": None}}], "'x.y': numbers are mixed"),
    ],
)
def test_samples_that_do_not_collate_raise_under_any_policy(samples, message):
    with pytest.raises(ValueError, match=message):
        collect(hr.Pipeline(samples).batch(2), on_error="skip")


def test_a_batch_depends_on_its_own_samples_alone(pool):
    def make(n):
        return {"x": n + 0.5 if n == 301 else n, "row": np.ones(3 if n == 500 else 2, np.int8)}

    batches = collect(hr.Pipeline(range(600)).map(make).batch(4, pad_value=0), pool)
    assert [n for n, batch in enumerate(batches) if batch["x"].dtype != np.int64] == [75]
    assert [n for n, batch in enumerate(batches) if batch["row"].shape != (4, 2)] == [125]


def test_pad_value():
    samples = [
        {"a": np.ones((1, 2), "int8"), "b": np.ones(1)},
        {"a": np.ones((2, 1), "int8"), "b": np.ones(2)},
    ]
    batch = collated(samples, pad_value={"a": -1, "b": 9})
    assert (batch["a"].tolist(), batch["a"].dtype) == ([[[1, 1], [-1, -1]], [[1, -1], [1, -1]]], "int8")
    assert batch["b"].tolist() == [[1, 9], [1, 1]]
    assert collated(samples, pad_value=0)["b"].tolist() == [[1, 0], [1, 1]]
    with pytest.raises(ValueError, match="'b': the shapes differ"):
        collated(samples, pad_value={"a": 0})


def test_collate_gets_the_samples_as_they_were(pool):
    async def on_loop(samples):
        return {"samples": samples}

    samples = [{"x": 0.1}, (1, "a"), None]
    for collate in (lambda samples: {"samples": samples}, on_loop):
        [batch] = collect(hr.Pipeline(samples).batch(4, last="pad", collate=collate), pool)
        assert batch == {"samples": [*samples, None]}
        assert (batch.ids.tolist(), batch.mask.tolist()) == ([0, 1, 2, 2], [True, True, True, False])


def test_collate_may_change_its_samples_in_place():
    samples = [{"x": 1}, {"x": 2}, {"x": 3}]
    for source in (samples, lambda: samples, collections.deque(samples)):
        pipe = hr.Pipeline(source).batch(2, last="pad", collate=lambda group: [s.pop("x") for s in group])
        assert collect(pipe.repeat(2)) == [[1, 2], [3, 3]] * 2


@pytest.mark.parametrize(
    ("last", "tail", "mask"),
    [("keep", [3, 4], [1, 1]), ("drop", [0, 1, 2], [1, 1, 1]), ("pad", [3, 4, 4], [1, 1, 0])],
)
def test_the_last_batch(last, tail, mask):
    batch = collect(hr.Pipeline(formats.Arrays(x=np.arange(5))).batch(3, last=last).repeat(2))[-1]
    assert (batch["x"].tolist(), batch.ids.tolist(), batch.mask.tolist(), batch.epoch) == (
        tail,
        tail,
        mask,
        1,
    )
    assert (batch.ids.dtype, batch.mask.dtype) == (np.int64, bool)


def test_a_batch_after_repeat_runs_across_epochs():
    batches = collect(hr.Pipeline(formats.Arrays(x=np.arange(3))).repeat(2).batch(2))
    assert [(batch.ids.tolist(), batch.epoch) for batch in batches] == [([0, 1], 0), ([2, 0], 0), ([1, 2], 1)]


@pytest.mark.parametrize(("last", "expected"), [("keep", [7]), ("drop", [7]), ("pad", [7, 7, 7])])
def test_max_wait_flushes_a_stream_that_stays_open(last, expected):
    async def main():
        send, receive = anyio.create_memory_object_stream(10)
        with send, receive:
            async with hr.Pipeline(receive).batch(3, last=last, max_wait=0.01).open(workers=0) as run:
                for _ in range(2):
                    send.send_nowait(7)
                    assert (await anext(run)).tolist() == expected

    asyncio.run(main())


@pytest.mark.parametrize("size", [1, 7, 64])
def test_large_batches_are_whole_and_stay_so(pool, size):
    pipe = hr.Pipeline(range(150)).shuffle().map(lambda n: {"x": np.full(20_000, n, np.int32)})
    batches = collect(pipe.batch(size, last="pad").repeat(2), pool)
    assert len(batches) == 2 * -(-150 // size)
    assert all((batch["x"] == batch.ids[:, None]).all() for batch in batches)


@pytest.mark.parametrize(
    "clone", [lambda batch: pickle.loads(pickle.dumps(batch)), copy.deepcopy, hr.Batch.copy]
)
def test_a_copy_of_a_batch_keeps_its_rows(clone):
    batch = clone(collect(hr.Pipeline([{"x": 5}]).batch(2, last="pad").repeat(2))[1])
    assert (type(batch), batch["x"].tolist()) == (hr.Batch, [5, 5])
    assert (batch.ids.tolist(), batch.mask.tolist(), batch.epoch) == ([0, 0], [True, False], 1)


def test_tensors_collate_and_come_back_with_no_copy():
    torch = pytest.importorskip("torch")
    batch = collated([{"x": torch.ones(2), "more": {"n": 1}, "name": "a"}] * 2)
    tensors = batch.torch()
    batch["x"][0, 0] = 5
    assert (type(tensors), tensors["x"].tolist(), tensors["name"]) == (dict, [[5, 1], [1, 1]], ["a", "a"])
    assert tensors["more"]["n"].dtype == torch.int64


@pytest.mark.parametrize("on", ["process", "thread", "loop"])
def test_a_map_after_batch_gets_a_writable_batch(pool, on):
    def change(batch):
        batch["image"][~batch.mask] = 0
        return {"image": batch["image"], "ids": batch.ids}

    batch = collect(hr.Pipeline(formats.Arrays(image=IMAGES)).batch(4, last="pad").map(change, on=on), pool)[
        -1
    ]
    assert batch["ids"].tolist() == batch.ids.tolist() == [8, 9, 10, 10]
    np.testing.assert_array_equal(batch["image"], [*IMAGES[8:], IMAGES[0] * 0])


@pytest.mark.parametrize("between", [lambda pipe: pipe, lambda pipe: pipe.repeat(2).skip(1).take(4)])
@pytest.mark.parametrize(
    "transforms",
    [
        [T.RandomCrop(16, padding=2), T.RandomFlip()],
        [T.RandomResizedCrop(20)],
        [T.RandomBrightness(9), T.Normalize(100, 50), T.ChannelsFirst()],
        [T.ChannelsFirst(), T.CenterCrop(8), T.Standardize()],
    ],
)
def test_built_ins_after_a_batch_give_the_same_wherever_they_run(transforms, between):
    def fragile(sample):
        assert sample["label"] != 5
        return sample

    source = formats.Arrays(image=IMAGES, label=np.arange(11))
    pipe = between(hr.Pipeline(source).shuffle().map(fragile, T.RandomFlip()).batch(4, last="pad"))
    moved = collect(pipe.map(*transforms), on_error="replace")
    in_place = collect(pipe.map(lambda batch: batch).map(*transforms), on_error="replace")
    assert len(moved) == len(pipe)
    for ours, theirs in zip(moved, in_place, strict=True):
        np.testing.assert_array_equal(ours["image"], theirs["image"], strict=True)
        assert (ours.ids.tolist(), ours.mask.tolist()) == (theirs.ids.tolist(), theirs.mask.tolist())


@pytest.mark.parametrize("on_error", ["raise", "skip", "replace"])
def test_an_error_in_a_built_in_after_a_batch_always_raises(on_error):
    images = [IMAGES[0], IMAGES[1], IMAGES[2, ..., :1], IMAGES[3, ..., :1]]
    pipe = hr.Pipeline(images).map(T.RandomFlip()).batch(2).map(T.Normalize([1, 2, 3], 1))
    with pipe.open(workers=0, on_error=on_error) as run:
        assert next(run).shape == (2, 40, 48, 3)
        with pytest.raises(ValueError, match="3 channels"):
            next(run)


def test_an_error_in_a_built_in_before_a_batch_is_still_the_samples():
    pipe = hr.Pipeline([IMAGES[0], b"?", IMAGES[2]]).map(T.CenterCrop(4)).batch(3).map(T.ChannelsFirst())
    assert [batch.shape for batch in collect(pipe, on_error="skip")] == [(2, 3, 4, 4)]


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("size", [1, 7, 64])
def test_every_batch_is_in_native_byte_order(workers, size):
    rows = np.arange(600, dtype=">i4").reshape(200, 3)
    plain = hr.Pipeline(formats.Arrays(x=rows, y=rows[:, 0]))
    for pipe in (plain, plain.shuffle(5), plain.filter(lambda row: row["y"] % 5, on="thread"), plain.cache()):
        for batch in collect(pipe.batch(size, last="pad").repeat(2), workers):
            assert batch["x"].dtype == batch["y"].dtype == np.int32
            assert np.array_equal(batch["x"], rows[batch["y"] // 3])
