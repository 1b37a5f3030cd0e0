"""What must not change between releases: draws, saved states, and the names of caches on disk.

Class names and private attribute names go into all three, so a rename can fail these tests. The values in
data/golden.json are an earlier release's. Never write them anew: add an entry only for a new case.
"""

import io
import json
import os
import random
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from running import collect, collect_lists

import headrace as hr
from headrace import formats
from headrace import transforms as T

DATA = Path(__file__).parents[1] / "data"
GOLDEN = json.loads((DATA / "golden.json").read_text())

RANDOM = {
    "ColorJitter": T.ColorJitter(0.4, 0.4, 0.4, 0.1),
    "CutMix": T.CutMix(num_classes=4),
    "MixUp": T.MixUp(num_classes=4),
    "RandomBrightness": T.RandomBrightness(40),
    "RandomContrast": T.RandomContrast(0.5, 1.5),
    "RandomCrop": T.RandomCrop(10, padding=2),
    "RandomErasing": T.RandomErasing(p=0.8),
    "RandomFlip": T.RandomFlip(),
    "RandomResizedCrop": T.RandomResizedCrop(8),
}
TRANSFORMS = RANDOM | {
    "Apply": T.Apply(abs),  # Not a function of this file, since bytecode differs between Pythons.
    "CenterCrop": T.CenterCrop(8),
    "ChannelsFirst": T.ChannelsFirst(),
    "DecodeImage": T.DecodeImage(),
    "Normalize": T.Normalize((1, 2, 3), (4, 5, 6)),
    "Resize": T.Resize(8),
    "Standardize": T.Standardize(),
    "SubtractMean": T.SubtractMean((1, 2, 3)),
}
PIXELS = (np.arange(4 * 12 * 12 * 3) ** 2 % 251).astype(np.uint8).reshape(4, 12, 12, 3)


def check(group, case, value):
    assert value == GOLDEN[group][case]


def check_close(group, case, values):
    np.testing.assert_allclose(values, GOLDEN[group][case], rtol=1e-5)


def images():
    return hr.Pipeline(formats.Arrays(image=PIXELS, label=np.arange(4)), seed=7)


def weighted_sums(column):
    """A number for each sample, which changes if a value does, or moves."""
    rows = np.asarray(column, np.float64).reshape(len(column), -1)
    return (rows @ (np.arange(1, rows.shape[1] + 1) ** 2 % 1009)).tolist()


@pytest.mark.parametrize("times", [1, 2])
@pytest.mark.parametrize("name", RANDOM)
def test_batches_of_a_random_transform(name, times):
    steps = [RANDOM[name]] * times
    pipe = images().batch(4).map(*steps) if "Mix" in name else images().map(*steps).batch(4)
    sums = [weighted_sums(b["image"]) + weighted_sums(b["label"]) for b in collect(pipe.repeat(2))]
    check_close("transforms", f"{name} x{times}", sums)


def test_items_of_a_mix():
    parts = [
        hr.Pipeline(range(5), seed=1).shuffle().repeat(),
        hr.Pipeline(range(10, 17), seed=2).map(lambda n, rng: n + 100 * int(rng.integers(9)), rng=True),
        hr.Pipeline(lambda: iter(range(20, 24))).shuffle(3).repeat(),
    ]
    check("orders", "mix", collect(hr.mix(parts, [3, 1, 2], seed=7).take(20).repeat(2)))


def test_draws_of_the_generator_that_a_function_is_given():
    def draw(item, rng):
        return [*item, int(rng.integers(2**31))]

    def choose(epoch, rng):
        return rng.permutation(9)[:3]

    pipe = hr.Pipeline([[n] for n in range(9)], seed=7).sample(choose).map(draw, draw, rng=True)
    check("orders", "rng", collect(pipe.repeat(2)))


def drawer(library):
    if library == "torch":
        torch = pytest.importorskip("torch")
        return lambda: int(torch.randint(2**31, ()))
    return (lambda: random.getrandbits(31)) if library == "random" else lambda: int(np.random.randint(2**31))


def drawing(place, draw):
    class Dataset:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return draw()

    def stream():
        return (draw() for _ in range(4))

    return {
        "map": hr.Pipeline([[]] * 4, seed=7).map(*[lambda item: [*item, draw()]] * 2),
        "getitem": hr.Pipeline(Dataset(), seed=7),
        "collate": hr.Pipeline(range(4), seed=7).batch(2, collate=lambda items: [draw() for _ in items]),
        "stream": hr.Pipeline(stream, seed=7, on="process"),
    }[place]


@pytest.mark.slow
@pytest.mark.parametrize("place", ["map", "getitem", "collate", "stream"])
@pytest.mark.parametrize("library", ["random", "numpy", "torch"])
def test_draws_of_the_global_generators(library, place, pool):
    pipe = drawing(place, drawer(library)).repeat(2)
    for workers in (pool, 0):
        check("draws", f"{library} in {place}", np.ravel(collect(pipe, workers)).tolist())


async def passed_on(items):
    async for item in items:
        yield item


NUMBERS = hr.Pipeline(range(40), seed=7)
STREAM = hr.Pipeline(lambda: iter(range(40)), seed=7)
OPERATIONS = {
    "indexed": NUMBERS,
    "stream": STREAM,
    "shuffle": NUMBERS.shuffle(),
    "shuffle with a buffer": STREAM.shuffle(5),
    "sample": NUMBERS.sample([5, 3, 8, 1, 1]),
    "sample by a function": NUMBERS.sample(lambda _, rng: rng.permutation(9)),
    "shard": NUMBERS.shard(1, 3),
    "shard then take": NUMBERS.shard(1, 3, last="drop").take(9),
    "shard then filter": NUMBERS.shard(1, 3, last="keep").filter(bool),
    "repeat": NUMBERS.take(2).repeat(3),
    "repeat twice": NUMBERS.take(1).repeat(2).repeat(3),
    "take": NUMBERS.take(9),
    "skip": NUMBERS.skip(9),
    "map": NUMBERS.map(abs),
    "filter": NUMBERS.filter(bool),
    "flat_map": NUMBERS.flat_map(range),
    "select": images().select("label"),
    "stage": NUMBERS.stage(passed_on),
    "batch": NUMBERS.batch(4),
    "batch then take": NUMBERS.batch(4, last="drop").take(9),
    "cache": NUMBERS.cache(),
    "cache of a stream": STREAM.cache(),
    "prefetch": NUMBERS.prefetch(2),
    "to_device": NUMBERS.batch(4).to_device("cpu"),
    "mix": hr.mix([NUMBERS.shuffle(), STREAM], [2, 1], seed=7),
}


def check_state(group, case, pipe, items):
    with pipe.open(workers=0) as run:
        assert len(list(zip(range(items), run, strict=False))) == items
        state = run.state_dict()
    check("contents", case, state.pop("contents", None))  # The first release's states lack it.
    assert ("mixes" in state) == (case == "mix")
    state.pop("mixes", None)  # They lack this too.
    state.pop("counts", None)  # They lack this too.
    if "notes" in state:  # They lack this too.
        check("notes", case, state.pop("notes"))
    check(group, case, json.dumps(state))


@pytest.mark.parametrize("name", OPERATIONS)
def test_the_state_of_an_operation(name):
    check_state("states", name, OPERATIONS[name], 3)


# A cache's name holds absolute paths. This one is the same in every process, and leads to its own folder.
HERE = "/proc/self/cwd"
FEATURES = {"a": formats.Fixed(np.int64), "b": formats.VarLen(np.float32), "c": formats.Raw(np.uint8, 2)}
SOURCES = {
    "Arrays": lambda: formats.Arrays(image=PIXELS),
    "Cifar10": lambda: formats.Cifar10(f"{HERE}/cifar10/data.bin"),
    "Cifar100": lambda: formats.Cifar100(f"{HERE}/cifar100/data.bin"),
    "Datums": lambda: formats.Datums(f"{HERE}/data_lmdb_color/db"),
    "Datums in LevelDB": lambda: formats.Datums(f"{HERE}/data_leveldb_color/db"),
    "Files": lambda: formats.Files(f"{HERE}/photos"),
    "FixedLength": lambda: formats.FixedLength(f"{HERE}/labels", 1, header_bytes=8),
    "HDF5": lambda: formats.HDF5(f"{HERE}/hdf5_single/a.h5", ["data", "label"]),
    "ImageFolder": lambda: formats.ImageFolder(f"{HERE}/photos"),
    "ImageList": lambda: formats.ImageList(f"{HERE}/list.txt"),
    "Mnist": lambda: formats.Mnist(f"{HERE}/images", f"{HERE}/labels"),
    "TFRecord": lambda: formats.TFRecord(f"{HERE}/records"),
    "TFRecord with features": lambda: formats.TFRecord(f"{HERE}/records", FEATURES),
    "Tar": lambda: formats.Tar(f"{HERE}/shard.tar"),
    "TextLines": lambda: formats.TextLines(f"{HERE}/list.txt"),
}
PICTURE = b"P6 12 12 255\n" + PIXELS[0].tobytes()


@pytest.fixture
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for case in ("cifar10", "cifar100", "data_lmdb_color", "data_leveldb_color", "hdf5_single"):
        shutil.copytree(next(DATA.glob(f"conformance/*/{case}")), case)
    os.makedirs("photos/cat")
    Path("photos/cat/a.ppm").write_bytes(PICTURE)
    Path("list.txt").write_text("photos/cat/a.ppm 3\n")
    Path("images").write_bytes(np.array([0x803, 2, 1, 1], ">u4").tobytes() + b"ab")
    Path("labels").write_bytes(np.array([0x801, 2], ">u4").tobytes() + b"\1\2")
    with formats.TFRecordWriter("records") as writer:
        writer.write(formats.encode_example({"a": 1, "b": [0.5], "c": b"ab"}))
    with tarfile.open("shard.tar", "w") as archive:
        (member := tarfile.TarInfo("a.txt")).size = 2
        archive.addfile(member, io.BytesIO(b"ab"))
    for path in tmp_path.rglob("*"):
        os.utime(path, (10**9, 10**9))


def check_cache_name(group, case, folder, run):
    """A folder that has only segments is taken over if it has the name that the release gave it."""
    run()
    (made,) = folder.iterdir()
    (released := folder / GOLDEN[group][case]).mkdir()
    for segment in made.glob("*.segment"):
        segment.rename(released / segment.name)
    shutil.rmtree(made)
    run()
    assert list(folder.iterdir()) == [released] and (released / "manifest.json").exists()


@pytest.mark.usefixtures("_files")
@pytest.mark.parametrize("name", SOURCES)
def test_the_cache_name_and_the_state_of_a_source(name, tmp_path):
    folder = tmp_path / "cache"
    check_cache_name(
        "caches of sources", name, folder, lambda: collect(hr.Pipeline(SOURCES[name]()).cache(folder))
    )
    check_state("states of sources", name, hr.Pipeline(SOURCES[name]()), 1)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_the_cache_name_of_a_transform(name, tmp_path):
    pipe = hr.Pipeline([{"image": PICTURE}]) if name == "DecodeImage" else images()
    pipe = pipe.batch(4) if "Mix" in name else pipe
    cached = pipe.map(TRANSFORMS[name]).cache(tmp_path)
    check_cache_name("caches of transforms", name, tmp_path, lambda: collect(cached))


def test_the_cache_name_of_operations(tmp_path):
    labels = images().sample([3, 1, 2]).shuffle().shard(0, 2).select("label").filter(bool).flat_map(tuple)
    pipe = hr.mix([labels.repeat(3), NUMBERS.map(abs)], [1, 2]).skip(1).take(4).shuffle(2).batch(2).take(2)
    # Sharded mixes now draw for each rank, so only the release's own state asks for its recording.
    recipe = "skip(1) take(4) shuffle(2) batch(2,keep) take(2) cache repeat() take(3)"
    data = "a mix of 2 (b54ed0e3f71025a5)"
    state = {"version": 1, "seed": 0, "data": data, "recipe": recipe, "cursor": [1, 0, 1]}

    def run():
        assert collect_lists(pipe.cache(tmp_path).repeat().take(3), state=state) == [[3, 4], [2, 1]]

    check_cache_name("caches of operations", "mix", tmp_path, run)


def test_every_source_and_transform_is_pinned():
    # The first release stored nothing of these.
    newer = {"Arrow", "JsonLines", "Parquet", "Tokens", "CausalLabels", "PaddingFree"}
    newer |= {"Coco", "Pad", "SanitizeBoxes"}
    newer |= {"AudioFolder", "DecodeAudio", "DecodeVideo", "VideoFolder"}
    newer |= {"GaussianBlur", "RandAugment", "RandomAffine", "RandomApply", "RandomChoice", "RandomGrayscale"}
    newer |= {"RandomRotation", "RandomSolarize", "TrivialAugment", "Views"}
    exported = {name: getattr(formats, name) for name in formats.__all__ if name != "Source"}
    sources = {
        n for n, kind in exported.items() if isinstance(kind, type) and issubclass(kind, formats.Source)
    }
    assert sources - newer <= set(SOURCES)
    assert set(T.__all__) - newer == {*TRANSFORMS, "Transform"}
