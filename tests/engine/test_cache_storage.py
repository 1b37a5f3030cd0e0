"""How a cache keeps its samples: exact values, checked bytes, and the files of a folder."""

import collections
import dataclasses
import errno
import os
import pickle
import resource
import stat
import subprocess
import sys

import numpy as np
import psutil
import pytest
from running import collect_lists

import headrace as hr
from headrace import transforms as T
from headrace.ops.cache.stores import DiskStore

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Box:
    value: object


@pytest.fixture(params=["memory", "disk"])
def place(request, tmp_path):
    return tmp_path / "cache" if request.param == "disk" else None


def exactly(value):
    """A form that is equal only for equal values of equal types."""
    if isinstance(value, dict):
        return type(value), [(exactly(name), exactly(each)) for name, each in value.items()]
    if isinstance(value, tuple | list):
        return type(value), list(map(exactly, value))
    if isinstance(value, np.ndarray | np.generic):
        elements = repr(value) if value.dtype.hasobject else value.tobytes()
        return type(value), value.dtype, value.dtype.type, value.shape, elements
    if hasattr(value, "requires_grad"):
        return type(value), value.dtype, value.shape, value.requires_grad, vars(value), value.tolist()
    return type(value), repr(value)


def read_all(pipe, **options):
    with pipe.open(**{"workers": 2} | options) as run:
        return list(run)


def check_comes_back(make, place, count=40):
    pipe = hr.Pipeline(range(count)).shuffle().map(make, on="thread")
    assert exactly(read_all(pipe.cache(place).repeat(2))) == exactly(read_all(pipe.repeat(2)))
    stream = hr.Pipeline(lambda: map(make, range(count)))
    assert exactly(read_all(stream.cache(place).repeat(2))) == exactly(read_all(stream.repeat(2)))


VALUES = {
    "numbers": lambda n: (n, -(2**63), 2**63 + n, -0.0, float("nan"), n % 2 == 0, n * 1j, None),
    "text": lambda n: {"": "é\udc80\0" * n, 1: b"\0" * n, "array": bytearray(n), "numpy": np.str_(n)},
    "scalars": lambda n: (np.float16(n), np.bool_(n), np.longlong(n), np.datetime64(n, "s"), np.uint64(n)),
    "shapes": lambda n: (np.ones((n % 3, n % 5)), np.array(n), np.array(n, ">i2"), np.arange(n, dtype=">f4")),
    "strides": lambda n: (np.arange(6 * n).reshape(n, 2, 3).T, np.broadcast_to(np.int8(n), (2, 3))),
    "dtypes": lambda n: (np.array([str(n)]), np.array([n, None]), np.zeros(2, "i1,f4"), np.ma.array([n])),
    "nested": lambda n: {"pair": Pair(np.arange(n), ({}, (), [n])), "box": Box(n), "keys": {True: n, 2.0: n}},
    "unlike": lambda n: [None, n, np.arange(n), {"a": n}, (n,), collections.OrderedDict(a=n)][n % 6],
    "large": lambda n: {"a": np.arange(4000 * n), "name": str(n), "b": np.full((n, 9000), n, np.uint8)},
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", VALUES)
def test_every_value_comes_back_with_its_type(kind, place):
    check_comes_back(VALUES[kind], place)


def test_samples_of_very_many_layouts_come_back(place):
    check_comes_back(lambda n: {f"word {n}": n}, place, count=300)


def test_tensors_come_back_as_they_were(place):
    torch = pytest.importorskip("torch")

    def make(n):
        noted, grid = torch.ones(2), torch.arange(6.0 * n).reshape(n, 2, 3)
        noted.note = n
        plain = grid.permute(2, 0, 1), grid.bfloat16(), grid > 3, torch.tensor(n), (grid * 1j).conj()
        return *plain, grid.to(torch.complex128), torch.ones(2, requires_grad=True), noted

    check_comes_back(make, place, count=8)


def test_plain_values_are_not_pickled(tmp_path, monkeypatch):
    def make(n):
        return {"image": np.zeros((n, 2, 3)), "meta": (n, 0.5, str(n), b"x", None, np.int8(n))}

    pipe = hr.Pipeline(range(20)).map(make, on="thread").cache(tmp_path)
    expected = read_all(pipe)
    monkeypatch.setattr(pickle, "loads", None)
    assert exactly(read_all(pipe)) == exactly(expected)


@pytest.mark.parametrize("dtype", ["<i4", ">i4"])
def test_batches_of_cached_rows_are_those_of_the_plain_pipeline(place, dtype):
    def make(n):
        return {"tokens": np.arange(n % 7, dtype=dtype), "pair": np.full(2, n, dtype), "n": n, "text": str(n)}

    pipe = hr.Pipeline(range(200)).shuffle().filter(lambda n: n % 9, on="thread").map(make, on="thread")
    plain, cached = (read_all(each.batch(16, pad_value=-1).repeat(3)) for each in (pipe, pipe.cache(place)))
    assert exactly(cached) == exactly(plain)


def photo(n, dtype="uint8", channels=(3,), side=150):
    shape = side + 7 * (n % 5), side + 11 * (n % 3), *channels
    return (np.random.default_rng(n).random(shape) * 255).astype(dtype)


AFTER = {
    "resized crop": [T.RandomResizedCrop(32), T.RandomFlip()],
    "bicubic": [T.RandomCrop(90), T.Resize(40, interpolation="bicubic"), T.CenterCrop(20)],
    "padded crop": [T.RandomCrop(48, padding=60), T.RandomFlip(), T.ChannelsFirst()],
    "moments": [T.RandomCrop(64), T.RandomFlip(), T.Standardize()],
    "whole": [T.RandomFlip()],
}


@pytest.mark.slow
@pytest.mark.parametrize("after", AFTER)
@pytest.mark.parametrize("kind", [("uint8", (3,)), ("float32", ()), ("uint16", (1,))], ids=str)
def test_transforms_give_the_same_pixels_from_a_cache(place, after, kind):
    def make(n):
        return {"image": photo(n, *kind), "other": photo(n), "label": n}

    pipe = hr.Pipeline(range(40)).shuffle().map(make, on="thread")
    plain, cached = (read_all(each.map(*AFTER[after]).repeat(2)) for each in (pipe, pipe.cache(place)))
    assert exactly(cached) == exactly(plain)


def test_a_cached_image_that_a_transform_refuses_is_a_bad_sample(place):
    pipe = hr.Pipeline(range(30)).map(lambda n: photo(n, side=150 if n % 10 else 5), on="thread")
    plain, cached = (each.map(T.RandomCrop(100)).repeat(2) for each in (pipe, pipe.cache(place)))
    assert len(expected := read_all(plain, on_error="skip")) == 54
    assert exactly(read_all(cached, on_error="skip")) == exactly(expected)


def test_a_crop_reads_only_its_lines(tmp_path):
    pipe = hr.Pipeline(range(20)).map(lambda n: photo(n, side=600), on="thread")
    pipe = pipe.cache(tmp_path, key="so that no sample is read to be compared")
    crops = pipe.map(T.CenterCrop(30))
    for _ in range(2):  # The second run loads the kernels that read.
        read_all(crops)
    stored = sum(path.stat().st_size for path in tmp_path.glob("*/*.segment"))
    before = psutil.Process().io_counters().read_chars
    read_all(crops)
    assert psutil.Process().io_counters().read_chars - before < stored / 3


def test_damage_under_a_crop_ends_the_run_whatever_on_error_says(tmp_path):
    pipe = hr.Pipeline(range(50)).map(lambda n: photo(n, side=300), on="thread").cache(tmp_path)
    images = read_all(pipe)
    (segment,) = tmp_path.glob("*/*.segment")
    data = bytearray(segment.read_bytes())
    data[data.index(images[45][150].tobytes()) + 450] ^= 1
    segment.write_bytes(data)
    with pytest.raises(hr.FormatError, match=f"{segment.name}: this part of the cache is damaged"):
        read_all(pipe.map(T.CenterCrop(30)).batch(4), on_error="skip")


def opened(folder, *arguments):
    (store := DiskStore(folder, *arguments)).open()
    return store


def fill(folder, keys, make=str):
    (store := opened(folder)).put(np.array(keys), list(map(make, keys)))
    store.publish()
    store.close()


def contents(folder):
    store = opened(folder)
    try:
        return dict(zip(store.keys().tolist(), store.get(store.keys()), strict=True))
    finally:
        store.close()


def test_any_changed_or_missing_byte_gives_the_right_samples_or_an_error(tmp_path):
    fill(tmp_path, [1, 2, 3], lambda n: {"x": np.arange(n), "name": "ab" * n})
    expected, (segment,) = exactly(contents(tmp_path)), tmp_path.iterdir()
    data, errors = segment.read_bytes(), 0
    for at in range(len(data)):
        for damaged in (data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :], data[:at]):
            segment.write_bytes(damaged)
            store = DiskStore(tmp_path)
            try:
                store.open()
                keys = np.array([1, 2, 3])
                assert exactly(dict(zip(keys.tolist(), store.get(keys), strict=True))) == expected
            except hr.FormatError as error:
                errors += segment.name in str(error)
            finally:
                store.close()
    assert errors >= 2 * len(data) - 3 * 4  # Only the padding after each record's checksums is never used.


@pytest.mark.parametrize(
    ("harm", "message"),
    [(os.unlink, "cannot be read: No such"), (lambda path: os.truncate(path, 9), "damaged")],
)
def test_a_segment_that_goes_or_shrinks_while_it_is_open_is_named(tmp_path, harm, message):
    fill(tmp_path, [1])
    store, (segment,) = opened(tmp_path), tmp_path.iterdir()
    harm(segment)
    with pytest.raises(hr.FormatError, match=f"{segment.name}.*{message}"):
        store.get(np.array([1]))
    store.close()


def test_more_segments_than_descriptors_can_be_read(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", int)
    store, keys = opened(tmp_path), np.arange(500)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 100, limits[1]))
    try:
        for key in keys.tolist():
            store.put(np.array([key]), [str(key)])
            store.publish()
        assert store.get(keys[::-1]) == list(map(str, keys[::-1]))
        assert contents(tmp_path) == {key: str(key) for key in keys.tolist()}
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        store.close()
    assert len(os.listdir(tmp_path)) == 500


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def test_dropped_samples_stay_for_open_readers_and_their_space_comes_back_after(tmp_path):
    for keys in (range(20), range(20), range(20, 40)):  # Two ranks may store the same samples.
        fill(tmp_path, keys, lambda n: bytes([n]) * 10_000)
    reader, dropper, before = opened(tmp_path), opened(tmp_path, 0o600), size_of(tmp_path)
    dropper.drop(np.arange(5, 21))
    dropper.put(np.array([7]), [b"new"])
    dropper.publish()
    expected = {n: bytes([n]) * 10_000 for n in [*range(5), *range(21, 40)]} | {7: b"new"}
    assert sorted(dropper.keys()) == sorted(expected)
    dropper.close()
    assert contents(tmp_path) == expected
    assert reader.get(np.array([6, 7])) == [b"\6" * 10_000, b"\7" * 10_000]
    reader.close()
    assert size_of(tmp_path) < 0.55 * before
    assert contents(tmp_path) == expected
    (store := opened(tmp_path)).drop(store.keys())
    store.close()
    assert not os.listdir(tmp_path)


def test_files_are_created_with_the_given_mode(tmp_path):
    (store := opened(tmp_path, 0o600)).put(np.arange(9), list(range(9)))
    store.drop(np.array([0]))
    store.put(np.array([0]), [0])
    modes = {path.suffix: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()}
    assert modes == dict.fromkeys([".segment", ".dropped", ".draft"], 0o600)
    store.close()


@pytest.mark.slow
def test_a_full_disk_leaves_no_draft_and_the_error_names_the_cache(tmp_path):
    script = """if True:
        import resource, sys, headrace as hr
        resource.setrlimit(resource.RLIMIT_FSIZE, (2 << 20, 2 << 20))
        for source in ([bytes(4000)] * 2000, lambda: [bytes(4000)] * 2000):
            try:
                list(hr.Pipeline(source).cache(sys.argv[1]))
            except OSError as error:
                print(error.errno, error.filename.startswith(sys.argv[1]))
    """
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert done.stdout.splitlines() == [f"{errno.EFBIG} True"] * 2, done.stderr
    assert not list(tmp_path.rglob("*.draft"))


def test_a_copy_of_a_pipeline_has_a_memory_cache_of_its_own():
    pipe = hr.Pipeline(range(5)).map(str, on="thread").cache()
    expected, copy = collect_lists(pipe), pickle.loads(pickle.dumps(pipe))
    del pipe
    assert collect_lists(copy) == expected
