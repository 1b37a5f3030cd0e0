"""A bad sample is named, and the policy decides what happens to it."""

import threading
import traceback

import numpy as np
import pytest
from PIL import Image
from running import collect

import headrace as hr
from headrace import formats
from headrace import transforms as T


def refusing(*bad):
    def check(number):
        if number in bad:
            raise KeyError(f"no {number}")
        return number

    return check


def report(error):
    return "".join(traceback.format_exception(error))


@pytest.mark.slow
@pytest.mark.parametrize("on", ["process", "thread", "loop"])
def test_the_error_comes_in_order_and_names_the_sample_the_stage_and_the_function(pool, on):
    with hr.Pipeline(range(100)).map(refusing(41, 42), on=on).batch(10).open(workers=pool) as run:
        assert [next(run)[0] for _ in range(4)] == [0, 10, 20, 30]
        with pytest.raises(hr.SampleError, match=r"sample 41: .*no 41.*on_error='skip'") as caught:
            next(run)
    assert (caught.value.key, caught.value.stage) == (41, "transformer(check)")
    assert type(caught.value.__cause__) is KeyError
    assert ", in check\n" in report(caught.value)


def test_a_workers_traceback_shows_the_file_and_the_line(pool):
    with pytest.raises(hr.SampleError) as caught:
        collect(hr.Pipeline([1]).map(refusing(1)), pool)
    assert f'File "{__file__}"' in caught.value.__cause__.__notes__[0]
    assert 'raise KeyError(f"no {number}")' in report(caught.value)


@pytest.mark.parametrize("flaw", ["dump", "load"])
def test_the_file_and_record_are_named_even_when_the_error_does_not_pickle(tmp_path, pool, flaw):
    path = tmp_path / "records"
    path.write_bytes(b"ab?d")

    class Awkward(Exception):
        def __init__(self, what, where):
            super().__init__(f"{what} {where}")
            self.lock = threading.Lock() if flaw == "dump" else None

    class Letters(formats.Source):
        def __len__(self):
            return 4

        def locate(self, ids):
            return [formats.Extent(path, index, 1) for index in ids.tolist()]

        def parse(self, records, ids):
            if b"?" in records:
                raise Awkward("no letter", "here")
            return list(records)

    with pytest.raises(hr.SampleError, match="Awkward: no letter here") as caught:
        collect(hr.Pipeline(Letters(), on="process"), pool)
    assert (caught.value.key, caught.value.stage) == (f"{path}: record 2 at byte 2", "parser")
    assert ", in parse\n" in report(caught.value)


@pytest.mark.parametrize("error", [OSError, IndexError, StopIteration])
@pytest.mark.parametrize("on", [None, "thread"])
def test_an_error_in_getitem_is_a_bad_sample(pool, on, error):
    class Photos:
        def __len__(self):
            return 5

        def __getitem__(self, index):
            if index == 3:
                raise error("unreadable")
            return index

    pipe = hr.Pipeline(Photos(), on=on).sample([4, 3, 0]).map(abs)
    assert collect(pipe, pool, on_error="skip") == [4, 0]
    with pytest.raises(hr.SampleError) as caught:
        collect(pipe, pool)
    assert (caught.value.key, caught.value.stage) == (3, "reader(Photos.__getitem__)")
    assert type(caught.value.__cause__) is error


@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_labels_stay_with_their_images(tmp_path, pool, on_error):
    for label in range(12):
        (tmp_path / f"{label:02}").mkdir()
        Image.new("RGB", (90, 90), (label,) * 3).save(tmp_path / f"{label:02}" / "photo.png")
    bad = [tmp_path / name / "photo.png" for name in ("00", "05", "06")]
    for path in bad:
        path.write_text("<html>")
    pipe = (
        hr.Pipeline(formats.ImageFolder(tmp_path)).shuffle().map(T.DecodeImage(), T.RandomCrop(80)).batch(4)
    )
    with pipe.open(workers=pool, on_error=on_error) as run:
        batches = list(run)
        assert sorted(error.key for error in run.errors) == list(map(str, bad))
    assert all((batch["image"] == batch["label"][:, None, None, None]).all() for batch in batches)
    labels = np.concatenate([batch["label"][batch.mask] for batch in batches])
    assert sorted(labels) == [1, 2, 3, 4, 7, 8, 9, 10, 11]


def test_skip_makes_batches_short_but_never_empty(caplog):
    pipe = hr.Pipeline(range(8)).map(refusing(1, 2, 3, 7)).batch(2)
    assert [batch.tolist() for batch in collect(pipe, on_error="skip")] == [[0], [4, 5], [6]]
    assert [record.levelname for record in caplog.records] == ["WARNING"] * 4
    assert "sample 7" in caplog.text


def test_replace_takes_the_next_good_sample_and_past_the_end_the_first():
    pipe = hr.Pipeline(range(8)).map(refusing(0, 3, 4, 6, 7), lambda n: {"n": n}).batch(3)
    rows = [(b["n"].tolist(), b.ids.tolist(), b.mask.tolist()) for b in collect(pipe, on_error="replace")]
    assert rows == [
        ([1, 1, 2], [0, 1, 2], [0, 1, 1]),
        ([5, 5, 5], [3, 4, 5], [0, 0, 1]),
        ([1, 1], [6, 7], [0, 0]),
    ]


def test_a_run_resumed_at_a_bad_tail_finds_a_replacement_under_a_tight_memory_limit():
    pipe = hr.Pipeline(range(6)).map(refusing(0, 4, 5), lambda n: np.full(10_000, n)).batch(2).repeat(3)
    with pipe.open(workers=0, on_error="replace") as run:
        next(run), next(run)
    rest = collect(pipe, on_error="replace", state=run.state_dict(), memory_limit=200_000)
    assert [batch[:, 0].tolist() for batch in rest] == [[1, 1], *[[1, 1], [2, 3], [1, 1]] * 2]


@pytest.mark.parametrize("method", ["filter", "flat_map"])
def test_errors_in_filters_and_flat_maps_are_bad_samples(method):
    pipe = getattr(hr.Pipeline(range(3)), method)(lambda n: [refusing(1)(n)])
    assert collect(pipe, on_error="skip") == [0, 2]
    with pytest.raises(hr.SampleError, match=f"sample 1: {method}"):
        collect(pipe)


@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_max_errors_counts_distinct_samples(on_error):
    pipe = hr.Pipeline(range(5)).map(refusing(1, 3)).repeat(4)
    assert set(collect(pipe, on_error=on_error, max_errors=2)) == {0, 2, 4}
    with pytest.raises(hr.SampleError, match=r"sample 3: .*max_errors=1"):
        collect(pipe, on_error=on_error, max_errors=1)


def test_only_the_latest_errors_are_kept(caplog):
    caplog.set_level("ERROR", "headrace")
    pipe = hr.Pipeline(range(1102)).map(refusing(*range(1, 1101)))
    with pipe.open(workers=0, on_error="skip", max_errors=None) as run:
        assert list(run) == [0, 1101]
        assert [error.key for error in run.errors] == list(range(101, 1101))


@pytest.mark.parametrize("on_error", ["skip", "replace"])
@pytest.mark.parametrize("source", [[0], [0, 1], lambda: [0, 1]])
@pytest.mark.parametrize(
    "then",
    [
        lambda pipe: pipe,
        lambda pipe: pipe.repeat().batch(4),
        lambda pipe: pipe.batch(4).repeat(),
        lambda pipe: pipe.repeat().take(9),
        lambda pipe: pipe.shard(0, 2).repeat(),
    ],
)
def test_a_source_that_is_all_bad_fails_however_small(source, then, on_error):
    with pytest.raises(hr.SampleError, match="Every sample"):
        collect(then(hr.Pipeline(source).map(refusing(0, 1))), on_error=on_error, max_errors=None)


def test_an_endless_window_of_bad_samples_fails(caplog):
    caplog.set_level("ERROR", "headrace")
    with pytest.raises(hr.SampleError, match="Every sample"):
        collect(hr.Pipeline([0, 1]).map(refusing(0, 1)).repeat().shuffle(5), on_error="skip")


def test_a_later_epoch_that_is_all_bad_fails():
    pipe = hr.Pipeline(range(3)).sample(lambda epoch, _: [epoch]).map(refusing(1)).repeat(3)
    with pytest.raises(hr.SampleError, match="of epoch 1 is bad"):
        collect(pipe, on_error="skip")


def test_a_piece_of_an_epoch_is_not_taken_for_all_of_it():
    pipe = hr.Pipeline(range(2)).map(refusing(1))
    assert collect(pipe.repeat(3).skip(1), on_error="skip") == [0, 0]
    assert collect(pipe.repeat(30).shuffle(8), on_error="skip") == [0] * 30


def test_a_rank_judges_by_its_own_share():
    pipe = hr.Pipeline(range(2)).map(refusing(1))
    assert collect(pipe.shard(0, 2), on_error="skip") == [0]
    with pytest.raises(hr.SampleError, match="Every sample that this run got"):
        collect(pipe.shard(1, 2), on_error="skip")


async def checking(items):
    async for item in items:
        yield refusing(2)(item)


@pytest.mark.parametrize("on_error", ["raise", "skip", "replace"])
@pytest.mark.parametrize(
    "pipe",
    [
        hr.Pipeline(lambda: map(refusing(2), range(5))),
        hr.Pipeline(range(5)).batch(1, collate=lambda samples, check=refusing(2): check(samples[0])),  # noqa: B008
        hr.Pipeline(range(5)).batch(1).map(np.sum, refusing(2)),
        hr.Pipeline(range(5)).stage(checking),
    ],
    ids=["stream", "collate", "batch map", "stage"],
)
def test_errors_that_are_no_samples_come_as_themselves(pool, pipe, on_error):
    with pipe.repeat().open(workers=pool, on_error=on_error) as run:
        assert [next(run), next(run)] == [0, 1]
        with pytest.raises(KeyError, match="no 2"):
            next(run)


def test_a_stage_cannot_make_a_failure_look_like_the_end():
    async def forgiving(items):
        try:
            async for item in items:
                yield item
        except hr.SampleError:
            return

    pipe = hr.Pipeline(range(4)).map(refusing(2)).stage(forgiving)
    assert collect(pipe, on_error="skip") == [0, 1, 3]
    with pytest.raises(hr.SampleError, match="sample 2"):
        collect(pipe)


def test_a_files_name_stays_text_in_the_log(tmp_path, caplog):
    (tmp_path / "a\n\x1b[31m").symlink_to("nowhere")
    (tmp_path / "b").write_bytes(b"")
    with hr.Pipeline(hr.formats.Files(tmp_path)).open(on_error="skip") as run:
        assert len(list(run)) == 1
    (record,) = caplog.records
    assert record.getMessage().isprintable() and r"a\n\x1b[31m" in record.getMessage()
    assert record.sample_error is run.errors[0]
