import asyncio
import cmath
import collections
import functools
import importlib
import math
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from running import collect_lists

import headrace as hr
from headrace import formats
from headrace import transforms as T

FIXTURE = Path(__file__).parents[1] / "data" / "cache_v1"


class Calls:
    """Counts calls in a file, so that it works from any process, and leaves a function's digest alone."""

    def __init__(self, folder):
        self.path = folder / "calls"
        self.path.touch()

    def __call__(self, item):
        with self.path.open("a") as file:
            file.write(f"{item}\n")
        return item

    def seen(self):
        return sorted(map(int, self.path.read_text().split()))


@pytest.fixture(params=["memory", "disk"])
def place(request, tmp_path):
    return tmp_path / "cache" if request.param == "disk" else None


def made_again(place, count):
    """A later run compares a few dozen of a disk cache's samples, so all those of a small one."""
    return list(range(count)) if place else []


@pytest.mark.slow
@pytest.mark.parametrize("repeat_first", [True, False])
@pytest.mark.parametrize("on", ["process", "thread"])
def test_each_sample_is_made_once_and_every_epoch_reshuffles(place, tmp_path, pool, repeat_first, on):
    calls = Calls(tmp_path)

    def recipe(samples):
        return samples.repeat(3).batch(4) if repeat_first else samples.batch(4).repeat(3)

    samples = hr.Pipeline(range(10)).shuffle()
    cached = recipe(samples.map(calls, on=on).cache(place))
    assert collect_lists(cached, pool) == collect_lists(recipe(samples))
    assert calls.seen() == list(range(10))
    assert collect_lists(cached, pool) == collect_lists(recipe(samples))
    assert calls.seen() == sorted(made_again(place, 10) + list(range(10)))


def test_steps_before_it_draw_as_in_epoch_0_and_those_after_as_ever(place, pool):
    def draw(item):
        return (*item, random.random())

    samples = hr.Pipeline([(i,) for i in range(6)]).shuffle()
    plain = collect_lists(samples.map(draw, draw).repeat(3), pool)
    cached = collect_lists(samples.map(draw).cache(place).map(draw).repeat(3), pool)
    first_draws = {i: before for i, before, _ in plain[:6]}
    assert cached == [(i, first_draws[i], after) for i, _, after in plain]


def test_built_ins_before_it_draw_as_in_epoch_0(place):
    images = hr.Pipeline(formats.Arrays(image=np.arange(5 * 64, dtype=np.uint8).reshape(5, 8, 8)))
    crops = images.map(T.RandomCrop(3)).select("image").map(lambda sample: sample[0].tolist())
    assert collect_lists(crops.cache(place).repeat(2)) == 2 * collect_lists(crops)


def test_filter_and_flat_map_are_cached_and_still_reshuffle(place, tmp_path, pool):
    calls = Calls(tmp_path)
    samples = (
        hr.Pipeline(range(12)).shuffle().filter(lambda i: calls(i) % 3).flat_map(lambda i: [i] * (i % 4))
    )
    cached = collect_lists(samples.map(lambda i: -i).cache(place).repeat(3), pool)
    assert calls.seen() == list(range(12))
    assert cached == collect_lists(samples.map(lambda i: -i).repeat(3))


def test_a_cache_after_the_batch_still_reshuffles(place, tmp_path):
    calls, samples = Calls(tmp_path), hr.Pipeline(range(9)).shuffle()
    assert collect_lists(samples.map(calls).batch(4).cache(place).repeat(3)) == collect_lists(
        samples.batch(4).repeat(3)
    )
    assert calls.seen() == list(range(9))


def test_a_stream_is_read_once(place, tmp_path):
    calls = Calls(tmp_path)
    pipe = hr.Pipeline(lambda: map(calls, range(20))).shuffle(5).cache(place).repeat(3)
    with pipe.open() as run:
        seen = [(item, run.epoch) for item in run]
    epochs = [[item for item, at in seen if at == epoch] for epoch in range(3)]
    assert all(sorted(epoch) == list(range(20)) for epoch in epochs)
    assert epochs[0] != epochs[1]
    assert calls.seen() == list(range(20))
    assert list(pipe) == [item for item, _ in seen]
    assert calls.seen() == sorted(made_again(place, 20) + list(range(20)))


def test_a_stream_that_was_cut_short_is_not_taken_for_the_whole(place):
    pipe = hr.Pipeline(lambda: iter(range(5000))).cache(place)
    assert collect_lists(pipe.take(3).repeat(2)) == [0, 1, 2, 0, 1, 2]
    assert collect_lists(pipe) == list(range(5000))


@pytest.mark.slow
def test_recorded_batches_keep_their_rows(place):
    batches = hr.Pipeline([{"x": i} for i in range(5)]).batch(2, last="pad").map(lambda b: {"x": b["x"] * 2})
    seen = [
        (b["x"].tolist(), b.ids.tolist(), b.mask.tolist(), b.epoch) for b in batches.cache(place).repeat(2)
    ]
    assert seen == [(b["x"].tolist(), b.ids.tolist(), b.mask.tolist(), b.epoch) for b in batches.repeat(2)]


def test_changing_a_sample_in_place_leaves_the_cache_alone(place):
    def bump(array):
        array += 1
        return array

    pipe = hr.Pipeline(np.zeros((3, 2), int)).cache(place).map(bump, on="thread").repeat(3)
    assert collect_lists(pipe) == [[1, 1]] * 9


def test_a_bad_sample_is_not_cached(place, tmp_path):
    def fragile(index):
        return index if index != 2 else int((tmp_path / "two").read_text())

    pipe = hr.Pipeline(range(4)).map(fragile).cache(place).repeat(2)
    assert collect_lists(pipe, on_error="skip") == [0, 1, 3] * 2
    (tmp_path / "two").write_text("2")
    assert collect_lists(pipe) == [0, 1, 2, 3] * 2


@pytest.mark.slow
@pytest.mark.parametrize("on_error", ["skip", "replace"])
@pytest.mark.parametrize("kind", ["stream", "mix", "batches"])
def test_a_recording_with_a_bad_sample_serves_only_its_own_run(place, tmp_path, kind, on_error):
    calls = Calls(tmp_path)

    def fragile(index):
        return index if calls(index) != 2 else int((tmp_path / "two").read_text())

    samples = hr.Pipeline((lambda: iter(range(4))) if kind == "stream" else range(4)).map(fragile)
    recorded = {"stream": samples, "mix": hr.mix([samples], [1]), "batches": samples.batch(2).map(abs)}[kind]
    pipe = recorded.cache(place).repeat(2)
    assert 2 not in np.hstack(collect_lists(pipe, on_error=on_error))
    assert calls.seen() == [0, 1, 2, 3]
    (tmp_path / "two").write_text("2")
    assert np.hstack(collect_lists(pipe)).tolist() == [0, 1, 2, 3] * 2


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_row_of_a_tensor_is_stored_without_the_rest_of_it(tmp_path, dtype):
    torch = pytest.importorskip("torch")
    table = torch.arange(50.0)[:, None].repeat(1, 1000)
    pipe = hr.Pipeline(range(50)).map(lambda row: table.to(getattr(torch, dtype))[row]).cache(tmp_path)
    for _ in range(2):
        assert torch.stack(collect_lists(pipe)).float().equal(table)
    assert sum(path.stat().st_size for path in tmp_path.glob("*/*")) < 2 * table.nbytes


def test_files_are_not_read_again(place, tmp_path):
    (folder := tmp_path / "files").mkdir()
    for name in "abc":
        (folder / name).write_text(name)
    pipe = hr.Pipeline(formats.Files(folder)).map(lambda sample: sample["data"], on="thread")
    pipe = pipe.cache(place, key=place and "unchecked")
    assert collect_lists(pipe.take(2), 2) == [b"a", b"b"]
    for name in "ab":
        status = (folder / name).stat()
        (folder / name).write_text("?")
        os.utime(folder / name, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert collect_lists(pipe, 2) == [b"a", b"b", b"c"]


@pytest.mark.slow
@settings(max_examples=25)
@given(stream=st.booleans(), length=st.integers(0, 9), size=st.integers(1, 4), warm=st.booleans())
def test_resume_equals_the_unbroken_run(stream, length, size, warm):
    def recipe():
        source = hr.Pipeline(lambda: iter(range(length))) if stream else hr.Pipeline(range(length)).shuffle()
        return (
            source.map(lambda i, rng: 100 * i + int(rng.integers(100)), rng=True)
            .cache()
            .batch(size)
            .repeat(3)
        )

    pipe = recipe()
    with pipe.open(workers=0) as run:
        states = [run.state_dict()]
        whole = [states.append(run.state_dict()) or batch.tolist() for batch in run]
    for done, state in enumerate(states):
        assert collect_lists(pipe if warm else recipe(), state=state) == whole[done:]


def test_ranks_share_a_disk_cache_and_may_change_in_number(tmp_path):
    calls = Calls(tmp_path)

    def rank(number, size):
        samples = hr.Pipeline(range(12)).shuffle().shard(number, size)
        return samples.map(calls, on="thread").cache(tmp_path / "cache").batch(2)

    async def read(pipe):
        async with pipe.open() as run:
            return [item async for batch in run for item in batch.tolist()]

    async def side_by_side():
        return await asyncio.gather(read(rank(0, 2)), read(rank(1, 2)))

    first, second = asyncio.run(side_by_side())
    assert sorted(first + second) == sorted(set(calls.seen())) == list(range(12))
    segments = sorted(tmp_path.glob("cache/*/*.segment"))
    with rank(0, 2).open() as run:
        next(run)
        state = run.state_dict()
    rest = [
        item for number in range(4) for batch in collect_lists(rank(number, 4), state=state) for item in batch
    ]
    assert sorted(first[:2] + second[:2] + rest) == list(range(12))
    assert sorted(tmp_path.glob("cache/*/*.segment")) == segments


FACTOR = 2


def scaled(item):
    return item * FACTOR


class Table:
    def __init__(self, values):
        self.values = np.array(values)

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return int(self.values[index])


@pytest.mark.slow
def test_a_disk_cache_is_never_served_for_other_data_or_steps(tmp_path, monkeypatch):
    def adding(number):
        return lambda item: item + number

    def through(source, *functions, **options):
        return collect_lists(hr.Pipeline(source, **options).map(*functions).cache(tmp_path))

    assert through([1, 2], adding(1)) == [2, 3]
    assert through([1, 5], adding(1)) == [2, 6]
    assert through([1, 2], adding(2)) == [3, 4]
    assert through([1, 2], lambda item: item - 1) == [0, 1]
    assert through([1, 2], adding(1), adding(1)) == [3, 4]
    assert through([1, 2], scaled) == [2, 4]
    monkeypatch.setitem(globals(), "FACTOR", 3)
    assert through([1, 2], scaled) == [3, 6]
    assert [through(Table(values), int) for values in ([1, 2], [3, 4])] == [[1, 2], [3, 4]]
    arrays = [formats.Arrays(x=np.full(2, value)) for value in (7, 8)]
    assert [through(source, lambda sample: int(sample["x"])) for source in arrays] == [[7, 7], [8, 8]]
    assert through([0], lambda _: random.random(), seed=1) != through([0], lambda _: random.random(), seed=2)
    ranks = [hr.Pipeline(lambda: iter(range(4))).shard(rank, 2).cache(tmp_path) for rank in (0, 1)]
    assert list(map(collect_lists, ranks)) == [[0, 2], [1, 3]]


class Times:
    def __init__(self, fn, factor):
        functools.update_wrapper(self, fn)
        self.factor = factor

    def __call__(self, item):
        return self.factor * self.__wrapped__(item)


def test_a_disk_cache_tells_apart_wrappers_masks_and_namesakes(tmp_path):
    def through(fn):
        return collect_lists(hr.Pipeline([2.25]).map(fn).cache(tmp_path))[0]

    def rounding(digits):
        return functools.update_wrapper(functools.partial(round, ndigits=digits), round)

    def summing(mask):
        values = np.ma.array([1, 2], mask=mask)
        return lambda _: int(values.sum())

    assert [through(Times(abs, factor)) for factor in (2, 4)] == [4.5, 9]
    assert [through(rounding(digits)) for digits in (0, 2)] == [2, 2.25]
    assert [through(summing(mask)) for mask in ([0, 1], [1, 0])] == [1, 2]
    assert [type(through(fn)) for fn in (math.sqrt, cmath.sqrt, np.sqrt)] == [float, complex, np.float64]


def test_a_library_counts_by_its_full_names_wherever_it_is_installed(tmp_path, monkeypatch):
    (package := tmp_path / "site-packages" / "a_library").mkdir(parents=True)
    for version in (1, 2):
        code = f"import threading\nLOCK = threading.Lock()\ndef convert(_): return LOCK and {version}"
        (package / f"v{version}.py").write_text(code)
    monkeypatch.syspath_prepend(package.parent)
    for version in (1, 2):
        convert = importlib.import_module(f"a_library.v{version}").convert
        assert collect_lists(hr.Pipeline([0]).map(convert).cache(tmp_path / "cache")) == [version]


def test_a_disk_cache_follows_dotted_names_into_the_users_modules(tmp_path, monkeypatch):
    (tmp_path / "a_project").mkdir()
    for name in ("__init__", "settings"):
        (tmp_path / "a_project" / f"{name}.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    import a_project.settings

    pipe = hr.Pipeline([0]).map(lambda _: a_project.settings.SIZE).cache(tmp_path / "cache")
    for size in (1, 2):
        a_project.settings.SIZE = size
        assert collect_lists(pipe) == [size]


def test_a_disk_cache_is_found_again_through_patterns_and_global_generators(tmp_path):
    pattern, draws = re.compile("a+"), (random.random, np.random.rand)
    pipe = hr.Pipeline(["aab"]).map(lambda text: pattern.match(text).end() + draws[0]()).cache(tmp_path)
    for draw in (*draws, int):
        collect_lists(pipe)
        draw()
    assert len(list(tmp_path.iterdir())) == 1


SCRIPT = """
    import dataclasses, os, signal, sys
    import headrace as hr
    from headrace import formats

    @dataclasses.dataclass
    class Square:
        names: frozenset = frozenset("abcdef")

        def __call__(self, sample):
            index = int(sample["index"])
            print("made", flush=True)
            if os.environ.get("DIE") == str(index):
                os.kill(os.getpid(), signal.SIGKILL)
            return index * index

    pipe = hr.Pipeline(formats.Arrays(index=range(400))).map(Square()).cache(sys.argv[1])
    with pipe.open(workers=0) as run:
        print(sum(run))
"""


@pytest.mark.slow
def test_a_kill_in_mid_write_spoils_nothing_and_the_next_process_finds_the_cache(tmp_path, monkeypatch):
    def run_script():
        command = [sys.executable, "-c", textwrap.dedent(SCRIPT), tmp_path]
        return subprocess.run(command, capture_output=True, text=True)

    with monkeypatch.context() as patch:
        patch.setenv("DIE", "399")
        assert run_script().returncode == -signal.SIGKILL
    assert [len(list(tmp_path.glob(f"*/*.{kind}"))) for kind in ("draft", "segment")] == [1, 0]
    total = str(sum(index * index for index in range(400)))
    assert run_script().stdout.split() == ["made"] * 400 + [total]
    assert run_script().stdout.split() == ["made"] * 32 + [total]  # Those that are compared.


@pytest.mark.parametrize("damage", [lambda data: data[:-3], lambda data: b"x" + data[1:], lambda data: b""])
def test_a_damaged_segment_is_named(damage, tmp_path):
    pipe = hr.Pipeline(range(5)).cache(tmp_path)
    collect_lists(pipe)
    (segment,) = tmp_path.glob("*/*.segment")
    segment.write_bytes(damage(segment.read_bytes()))
    with pytest.raises(hr.FormatError, match=segment.name):
        collect_lists(pipe)
    segment.unlink()
    assert collect_lists(pipe) == list(range(5))


def test_what_cannot_be_cached_says_why(tmp_path):
    with pytest.raises(hr.Error, match="does not pickle"):
        collect_lists(hr.Pipeline(range(2)).map(lambda _: threading.Lock()).cache())
    lock = threading.Lock()
    with pytest.raises(ValueError, match="cannot be examined"):
        collect_lists(hr.Pipeline(range(2)).map(lambda item: lock and item).cache(tmp_path))


def stored_pipelines(path):
    """The two kinds of cache. They use no function of this file, since bytecode differs between Pythons."""
    images = np.arange(4 * 36, dtype=np.uint8).reshape(4, 6, 6, 1)
    crops = hr.Pipeline(formats.Arrays(image=images, label=np.arange(4)), seed=7).map(T.RandomCrop(2))
    return crops.cache(path), hr.Pipeline(frozenset([5])).cache(path)


def test_a_cache_of_format_version_1_is_still_served(tmp_path):
    path = shutil.copytree(FIXTURE, tmp_path / "cache")
    by_sample, recorded = stored_pipelines(path)
    assert [(int(s["label"]), int(s["image"][0, 0, 0])) for s in collect_lists(by_sample)] == [
        (0, 9),
        (1, 37),
        (2, 88),
        (3, 123),
    ]
    assert collect_lists(recorded) == [5]
    for pattern in ("*", "*/*.segment"):
        assert sorted(p.name for p in path.glob(pattern)) == sorted(p.name for p in FIXTURE.glob(pattern))


def test_a_file_that_is_rewritten_at_the_same_size_is_read_again(tmp_path):
    file = tmp_path / "data.txt"
    for date, text in enumerate([b"aa", b"bb"]):
        file.write_bytes(text)
        os.utime(file, (date, date))
        (sample,) = hr.Pipeline(formats.Files(file)).cache(tmp_path / "cache")
        assert sample["data"] == text


Pair = collections.namedtuple("Pair", "left right")


@pytest.mark.parametrize(
    "make",
    [
        lambda n: {"x": np.full((2, 3), n, ">f4"), "n": n, "s": np.int16(n), "in": (str(n), None)},
        lambda n: np.arange(n % 3),
        lambda n: np.array(n),
        lambda n: [n, float(n), np.float32(n), True][n % 4],
        lambda n: {"a": n, "b": 0} if n % 2 else {"b": 0, "a": n},
        lambda n: Pair([n], np.str_(n)),
        lambda n: {} if n % 5 else (),
    ],
)
def test_a_memory_cache_gives_back_each_value_and_type(make):
    pipe = hr.Pipeline(range(300)).shuffle().map(make, on="thread")
    expected = [repr(item) for item in pipe.repeat(3)]
    assert [repr(item) for item in pipe.cache().repeat(3)] == expected


def test_changing_a_cached_array_in_place_leaves_the_cache_as_it_was():
    def spoil(sample):
        sample["x"] += 1
        return sample

    pipe = hr.Pipeline(hr.formats.Arrays(x=np.zeros((500, 4)))).shuffle().cache()
    for batch in pipe.map(spoil, on="thread").repeat(3).batch(64):
        assert (batch["x"] == 1).all()
    for batch in pipe.batch(64).repeat(2):
        assert not batch["x"].any()
        batch["x"][:] = 7


def test_each_of_many_samples_is_made_once_and_found_again():
    made = []

    def make(number):
        made.append(number)
        return 3 * number

    pipe = hr.Pipeline(range(30_000), seed=2).map(make, on="thread").cache().shuffle().batch(1000).repeat(3)
    plain = hr.Pipeline(range(30_000), seed=2).shuffle().batch(1000).repeat(3)
    assert np.array_equal(list(pipe.open(workers=2)), 3 * np.array(list(plain)))
    assert sorted(made) == list(range(30_000))


@pytest.mark.parametrize("source", [range(4), lambda: range(4)], ids=["by sample", "recorded"])
def test_only_a_run_touches_a_disk_cache(tmp_path, source):
    pipe = hr.Pipeline(source).map(abs).cache(tmp_path / "cache")

    def look():
        assert "cache" in hr.mix([pipe], [1]).explain() + pipe.explain()
        assert not isinstance(source, range) or len(pipe) == len(hr.Loader(pipe, output="numpy")) == 4

    look()
    assert not os.listdir(tmp_path)
    collect_lists(pipe)
    (folder,) = (tmp_path / "cache").iterdir()
    (abandoned := folder / "old.draft").touch()
    os.utime(abandoned, (0, 0))
    look()
    assert abandoned.exists()
    assert collect_lists(pipe) == [0, 1, 2, 3]
    assert not abandoned.exists()
