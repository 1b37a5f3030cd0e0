"""A disk cache is served only if it would be made the same again."""

import argparse
import asyncio
import dataclasses
import importlib
import json
import os
import pty
import random
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import cv2
import h5py
import lmdb
import numpy as np
import pytest
from running import collect, collect_lists

import headrace as hr
from headrace import formats
from headrace import transforms as T
from headrace.ops.cache import folders
from headrace.ops.cache.digest import digest

COUNT, COMPARED = 200, 32
RARE = 101  # A sample that is not among those compared, so that only a check of files can show its change.


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def segments(cache):
    return sorted(cache.glob("*/*.segment"))


def rewrite(path, text):
    """Only the file's ctime shows the change, if the text is as long as before."""
    status = path.stat()
    time.sleep(0.02)  # Dates have a coarse clock.
    path.write_text(text)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def texts(folder, count=COUNT):
    folder.mkdir()
    for n in range(count):
        (folder / f"{n:03}").write_text("old")
    return folder


class Counted:
    """Counts its calls in a file, from any process."""

    def __init__(self, folder):
        self.path = folder / "calls"

    def __call__(self, item):
        with self.path.open("a") as file:
            file.write(".")
        return item

    def take(self):
        count = self.path.stat().st_size if self.path.exists() else 0
        self.path.unlink(missing_ok=True)
        return count


def numbers(kind, **options):
    return hr.Pipeline(range(COUNT) if kind == "samples" else lambda: iter(range(COUNT)), **options)


KINDS = pytest.mark.parametrize("kind", ["samples", "recording"])


@pytest.mark.slow
@KINDS
@pytest.mark.parametrize("on", ["inline", "thread", "process", "loop", "pool"])
def test_a_file_that_a_step_opened_is_watched(kind, on, cache, tmp_path, pool, caplog):
    (file := tmp_path / "rare").write_text("old")

    def read(n):
        return file.read_text() if n == RARE else ""

    async def read_async(n):
        return read(n)

    async def read_in_pool(n):
        return await asyncio.get_running_loop().run_in_executor(None, read, n)

    fn = {"loop": read_async, "pool": read_in_pool}.get(on, read)
    pipe = numbers(kind).map(fn, on="thread" if on == "thread" else None).cache(cache)
    workers = 0 if on == "inline" else pool
    assert collect(pipe, workers)[RARE] == "old"
    first = segments(cache)
    assert collect(pipe, workers)[RARE] == "old" and segments(cache) == first and not caplog.messages
    rewrite(file, "new")
    assert collect(pipe, workers)[RARE] == "new"
    assert f"{file}, which its steps read, has changed" in caplog.text
    assert len(list(cache.iterdir())) == 1


@pytest.mark.parametrize(
    "where", ["stream", "stream in a worker", "stage", "earlier cache", "listing", "absent"]
)
@pytest.mark.slow
def test_other_ways_to_read_a_file_are_watched(where, cache, tmp_path):
    (folder := tmp_path / "data").mkdir()
    (file := folder / "rare").write_text("old")

    def read(n):
        if n != RARE:
            return ""
        if where == "listing":
            return sorted(os.listdir(folder))[0]
        try:
            return (folder / "new").read_text() if where == "absent" else file.read_text()
        except FileNotFoundError:
            return "old"

    async def stage(items):
        async for n in items:
            yield read(n)

    if where.startswith("stream"):
        pipe = hr.Pipeline(lambda: map(read, range(COUNT)), on="process" if "worker" in where else None)
    else:
        pipe = numbers("samples").stage(stage) if where == "stage" else numbers("samples").map(read)
    if where == "earlier cache":
        collect(pipe := pipe.cache(tmp_path / "earlier"))
    pipe, workers = pipe.map(str, on="thread").cache(cache), int("worker" in where)
    assert collect(pipe, workers)[RARE] != "new"
    rewrite(file, "new")
    (folder / "new").write_text("new")
    assert collect(pipe, workers)[RARE] == "new"


def write_image(path, value):
    cv2.imwrite(str(path), np.full((2, 2), value, np.uint8))


def write_hdf5(path, value):
    with h5py.File(path, "w") as file:
        file["x"] = value


def read_hdf5(path):
    with h5py.File(path) as file:
        return file["x"][()]


def write_lmdb(path, value):
    with lmdb.open(str(path), subdir=False) as database, database.begin(write=True) as transaction:
        transaction.put(b"x", bytes([value]))


def read_lmdb(path):
    with lmdb.open(path, subdir=False) as database, database.begin() as transaction:
        return transaction.get(b"x")[0]


def write_parquet(path, value):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    pq.write_table(pa.table({"x": [value]}), path)


def read_parquet(path):
    import pyarrow.parquet

    return pyarrow.parquet.read_table(path, memory_map=True)["x"][0].as_py()


def read_with_torchvision(path):
    import torchvision

    return torchvision.io.decode_image(path)[0, 0, 0]


def write_byte(path, value):
    path.write_bytes(bytes([value]))


NATIVE = {
    "cv2": (write_image, lambda path: cv2.imread(path)[0, 0, 0]),
    "h5py": (write_hdf5, read_hdf5),
    "lmdb": (write_lmdb, read_lmdb),
    "pyarrow": (write_parquet, read_parquet),
    "torchvision": (write_image, read_with_torchvision),
    "subprocess": (write_byte, lambda path: subprocess.check_output(["cat", path])[0]),
    "shlex": (write_byte, lambda path: subprocess.check_output(f"cat '{path}'", shell=True)[0]),
}


def native_cases():
    yield "cv2", "samples", "process"
    for on in ["inline", "thread", "pool"]:
        yield pytest.param("cv2", "samples", on, marks=pytest.mark.slow)
    for on in ["inline", "thread", "process", "pool"]:
        yield pytest.param("cv2", "recording", on, marks=pytest.mark.slow)
    for library in list(NATIVE)[1:]:
        for on in ["thread", "process"]:
            yield pytest.param(library, "samples", on, marks=pytest.mark.slow)


@pytest.mark.parametrize(("library", "kind", "on"), list(native_cases()))
def test_a_file_that_native_code_read_is_watched(library, kind, on, cache, tmp_path, pool, caplog):
    pytest.importorskip(library)
    (write, read), root = NATIVE[library], str(tmp_path)
    write(file := tmp_path / f"a mask {RARE}.png", 1)
    time.sleep(0.02)

    def step(n):
        return int(read(f"{root}/a photo {n}.png".replace("photo", "mask"))) if n == RARE else 0

    async def step_in_pool(n):
        return await asyncio.get_running_loop().run_in_executor(None, step, n)

    pipe = numbers(kind).map(step_in_pool if on == "pool" else step, on="thread" if on == "thread" else None)
    pipe, workers = pipe.cache(cache), 0 if on == "inline" else pool
    assert collect(pipe, workers)[RARE] == 1
    first = segments(cache)
    (tmp_path / "checkpoint").touch()
    assert collect(pipe, workers)[RARE] == 1 and segments(cache) == first and not caplog.messages
    write(file, 2)
    assert collect(pipe, workers)[RARE] == 2
    assert f"{file}, which its steps read, has changed" in caplog.text


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.slow
def test_a_library_that_a_step_loads_is_watched_from_its_first_call(workers, tmp_path):
    program = f"""if True:
        import headrace as hr
        def step(n):
            if n == {RARE}:
                import cv2
                return cv2.imread("rare.png")[0, 0, 0]
        print(list(hr.Pipeline(range({COUNT})).map(step).cache("cache").open(workers={workers}))[{RARE}])
    """
    for value in (1, 2):
        write_image(tmp_path / "rare.png", value)
        assert int(subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path)) == value


def test_a_file_that_changes_just_after_a_native_read_is_not_trusted(cache, tmp_path):
    write_image(file := tmp_path / "rare.png", 1)
    write_image(newer := tmp_path / "newer.png", 2)

    def step(n):
        if n == RARE:
            value = cv2.imread(file)[0, 0, 0]
            time.sleep(0.02)
            if newer.exists():
                newer.rename(file)
            return value

    pipe = numbers("samples").map(step, on="thread").cache(cache)
    assert [collect(pipe)[RARE] for _ in range(2)] == [1, 2]


@KINDS
def test_native_reads_after_the_cache_do_not_count(kind, cache, tmp_path, caplog):
    file = tmp_path / "later.png"
    pipe = numbers(kind).map(abs, on="thread").cache(cache)
    pipe = pipe.map(lambda _: cv2.imread(file)[0, 0, 0], on="thread")
    for value in (1, 2):
        write_image(file, value)
        assert {(item, cv2.imread(file)[0, 0, 0]) for item in pipe.open(workers=2)} == {(value, value)}
    assert not caplog.messages


def test_files_that_steps_write_or_read_after_the_cache_do_not_count(cache, tmp_path, caplog):
    (later := tmp_path / "later").write_text("a")

    def through_a_file(n):
        with tempfile.TemporaryDirectory(dir=tmp_path) as folder:
            Path(folder, "x").write_text(str(n))
            return Path(folder, "x").read_text()

    pipe = hr.Pipeline(range(5)).map(through_a_file, on="thread").cache(cache)
    pipe = pipe.map(lambda text: text + later.read_text(), on="thread")
    assert collect(pipe, 2)[0] == "0a"
    first = segments(cache)
    later.write_text("b")
    assert collect(pipe, 2)[0] == "0b" and segments(cache) == first and not caplog.messages


def test_a_walk_that_meets_the_cache_or_a_replaced_file_keeps_it(tmp_path, caplog):
    cache = (folder := texts(tmp_path / "data", 3)) / "cache"
    pipe = hr.Pipeline(lambda: iter(sorted(path.name for path in folder.rglob("00?")))).cache(cache)
    (folder / "checkpoint").touch()
    assert collect(pipe) == ["000", "001", "002"]
    first = segments(cache)
    time.sleep(0.02)
    (folder / "draft").touch()
    (folder / "draft").rename(folder / "checkpoint")
    assert collect(pipe) == ["000", "001", "002"] and segments(cache) == first and not caplog.messages


def test_a_relative_path_means_another_file_in_another_working_directory(cache, tmp_path, monkeypatch):
    pipe = numbers("samples").map(lambda n: Path("config").read_text() if n == RARE else "").cache(cache)
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "config").write_text(name)
        monkeypatch.chdir(tmp_path / name)
        assert collect(pipe)[RARE] == name


def test_a_memory_mapped_file_is_watched(cache, tmp_path):
    def run():
        return collect(hr.Pipeline(np.memmap(file, mode="r")).map(chr).cache(cache))[RARE]

    (file := tmp_path / "mapped").write_text("a" * COUNT)
    assert run() == "a"
    rewrite(file, "a" * RARE + "b" + "a" * (COUNT - RARE - 1))
    assert run() == "b" and len(list(cache.iterdir())) == 1


@pytest.mark.slow
@KINDS
@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_the_state_of_a_generator_that_a_step_holds_does_not_count(kind, make, cache):
    def pipe():
        generator = make()  # As Albumentations makes one, from the system's entropy.
        return numbers(kind).map(lambda _: generator.random())

    assert collect(pipe().cache(cache)) == collect(pipe())
    first = segments(cache)
    assert collect(pipe().cache(cache)) == collect(pipe()) and segments(cache) == first


@dataclasses.dataclass
class Settings:
    size: int
    name: str

    @property
    def title(self):
        return self.name.title()


@pytest.mark.parametrize("make", [argparse.Namespace, Settings])
def test_settings_count_by_the_fields_that_a_step_reads(make, cache):
    def run(**fields):
        args = make(**fields)
        return collect(numbers("samples").map(lambda n: args.size if n == RARE else 0).cache(cache))[RARE]

    assert run(size=1, name="a") == run(size=1, name="b") == len(segments(cache)) == 1
    assert run(size=2, name="b") == 2


@pytest.mark.parametrize("use", ["passed on", "property", "inner function"])
def test_settings_that_are_used_in_other_ways_count_whole(use, cache):
    def run(name):
        args = Settings(1, name)
        step = {
            "passed on": lambda n: repr(args) if n == RARE else args.size,
            "property": lambda n: args.title if n == RARE else args.size,
            "inner function": lambda n: (lambda: args.name)() if n == RARE else args.size,
        }[use]
        return collect(numbers("samples").map(step).cache(cache))[RARE]

    assert run("a") != run("b")


LIBRARY_PROGRAMS = {
    "albumentations": """
resize = albumentations.Compose([albumentations.Resize(2, 2)])
pipe = hr.Pipeline(range(3, 9)).map(lambda n: resize(image=np.ones((n, n), "u1"))["image"], on="thread")
""",
    "datasets": """
import huggingface_hub
huggingface_hub.HfFileSystem()
pipe = hr.Pipeline(datasets.Dataset.from_dict({"n": [1, 2]}).to_iterable_dataset())
""",
}


@pytest.mark.parametrize("library", LIBRARY_PROGRAMS)
@pytest.mark.slow
def test_a_librarys_bookkeeping_does_not_count(library, cache):
    pytest.importorskip(library)
    program = f"import {library}, headrace as hr, numpy as np{LIBRARY_PROGRAMS[library]}"
    program += f"for _ in range(2): list(pipe.cache({str(cache)!r}))"
    for seed in "12":
        variables = {"PYTHONHASHSEED": seed, "NO_ALBUMENTATIONS_UPDATE": "1", "HF_HUB_OFFLINE": "1"}
        subprocess.run([sys.executable, "-c", program], env=os.environ | variables, check=True)
    assert [path.parent.name[-2:] for path in segments(cache)] == ["-1"]


def test_the_state_of_a_generator_that_a_stream_holds_counts(cache):
    def pipe(seed):
        generator = random.Random(seed)
        return hr.Pipeline(lambda: (generator.random() if n == RARE else n for n in range(COUNT)))

    for seed in (0, 1):
        assert collect(pipe(seed).cache(cache))[RARE] == random.Random(seed).random()


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["plain", "draws", "concat"])
def test_one_changed_file_costs_only_its_own_sample(shape, cache, tmp_path, caplog):
    folder, calls = texts(tmp_path / "texts"), Counted(tmp_path)

    def run():
        pipe = hr.Pipeline(formats.Files(folder))
        pipe = hr.concat([pipe, hr.Pipeline([{"data": b""}])]) if shape == "concat" else pipe
        pipe = pipe.map(lambda sample, rng: sample, rng=True) if shape == "draws" else pipe
        return [sample["data"] for sample in collect(pipe.map(calls).cache(cache))]

    expected = run()
    for changed in (RARE, 7):
        calls.take()
        rewrite(folder / f"{changed:03}", "new")
        expected[changed] = b"new"
        assert run() == expected
        assert calls.take() <= COMPARED + 1
        assert f"{folder}/{changed:03} has changed" in caplog.text and len(list(cache.iterdir())) == 1


@pytest.mark.parametrize("lines", [100, 99])
def test_a_changed_shard_moves_the_samples_after_it(lines, cache, tmp_path):
    folder, calls = tmp_path / "shards", Counted(tmp_path)
    folder.mkdir()
    for name in "abc":
        (folder / name).write_text("".join(f"{name}{n}\n" for n in range(100)))
    collect(hr.Pipeline(formats.TextLines(folder)).map(calls).cache(cache))
    calls.take()
    (folder / "b").write_text("new\n" * lines)
    assert collect(hr.Pipeline(formats.TextLines(folder)).map(calls).cache(cache)) == list(
        formats.TextLines(folder)
    )
    assert calls.take() == COMPARED + (100 if lines == 100 else 199)


def test_a_recording_and_a_held_source_notice_any_file(cache, tmp_path):
    folder = texts(tmp_path / "texts")

    def run():
        held = formats.Files(folder)
        recorded = hr.Pipeline(formats.Files(folder)).batch(1).map(lambda batch: batch["data"][0])
        looked_up = numbers("samples").map(lambda n: held[n]["data"])
        return [collect(pipe.cache(cache))[RARE] for pipe in (recorded, looked_up)]

    assert run() == [b"old"] * 2
    rewrite(folder / f"{RARE:03}", "new")
    assert run() == [b"new"] * 2 and len(list(cache.iterdir())) == 2


def test_a_new_class_or_label_is_noticed(cache, tmp_path):
    (tmp_path / "photos").mkdir()
    for file in list(texts(tmp_path / "photos/cat").iterdir()):
        file.rename(file.with_suffix(".jpg"))
    table = tmp_path / "list.txt"
    table.write_text("".join(f"photos/cat/{n:03}.jpg 0\n" for n in range(COUNT)))

    def labels():
        sources = (
            formats.ImageList(table, tmp_path),
            formats.ImageFolder(tmp_path / "photos"),
        )
        return [collect(hr.Pipeline(source).cache(cache))[RARE]["label"] for source in sources]

    assert labels() == [0, 0]
    rewrite(table, table.read_text().replace(f"{RARE}.jpg 0", f"{RARE}.jpg 1"))
    (tmp_path / "photos/ant").mkdir()
    assert labels() == [1, 1]


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A folder of modules, and a name for one that no other test has imported."""
    (folder := tmp_path / "project").mkdir()
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return folder, f"module_{uuid.uuid4().hex}"


def forget(name):
    for each in [each for each in sys.modules if each.startswith(name)]:
        del sys.modules[each]
    importlib.invalidate_caches()


@KINDS
@pytest.mark.parametrize("loaded", [True, False])
@pytest.mark.parametrize(
    "body",
    [
        "from {0} import outer; return outer.rare(n)",
        "return importlib.import_module('{0}.outer').rare(n)",
    ],
)
@pytest.mark.slow
def test_an_edit_to_a_module_is_noticed_however_it_is_imported(kind, loaded, body, project, cache, caplog):
    folder, name = project
    (package := folder / name).mkdir()
    (package / "outer.py").write_text("from .inner import rare\n")
    exec(f"def step(n): {body.format(name)}", namespace := {"importlib": importlib})
    for value in (1, 2):
        (package / "inner.py").write_text(f"def rare(n): return {value} * (n == {RARE})\n")
        forget(name)
        if loaded:
            importlib.import_module(f"{name}.outer")
        assert collect(numbers(kind).map(namespace["step"]).cache(cache))[RARE] == value
    assert "is stale" in caplog.text and len(list(cache.iterdir())) == 1


def test_an_edit_replaces_the_cache_and_another_argument_adds_one(project, cache, caplog):
    folder, name = project

    def run(factor, offset, comment=""):
        code = f"def adding(offset): return lambda n: {factor} * n + offset  {comment}\n"
        (folder / f"{name}.py").write_text(code)
        forget(name)
        step = importlib.import_module(name).adding(offset)
        return collect(hr.Pipeline([1]).map(step).cache(cache))[0], len(list(cache.iterdir()))

    assert [run(2, 0), run(2, 5), run(2, 0, "# A comment."), not caplog.messages] == [
        (2, 1),
        (7, 2),
        (2, 2),
        True,
    ]
    assert run(3, 0) == (3, 2)
    assert f"{name}.py was edited" in caplog.text


def test_a_cache_that_is_long_unused_goes_when_its_source_gets_another(cache):
    for source, step in [(range(2), abs), (range(3), abs), (range(3), str)]:
        collect(hr.Pipeline(source).map(step).cache(cache))
        for lock in cache.glob("*/lock"):
            os.utime(lock, (0, 0))
    manifests = [json.loads(path.read_text()) for path in cache.glob("*/manifest.json")]
    assert sorted(manifest["pipeline"] for manifest in manifests) == [
        "Pipeline(range(0, 2), seed=0).map(abs)",
        "Pipeline(range(0, 3), seed=0).map(str)",
    ]


@KINDS
@pytest.mark.parametrize("upgraded", ["called", "required"])
def test_another_version_of_a_library_is_noticed(kind, upgraded, tmp_path, cache, monkeypatch, caplog):
    (site := tmp_path / "site-packages").mkdir()
    monkeypatch.syspath_prepend(site)
    name = f"library_{uuid.uuid4().hex}"
    (site / f"{name}.py").write_text("def convert(n): return n\n")

    def install(distribution, version, more=""):
        (info := site / f"{distribution}-1.dist-info").mkdir(exist_ok=True)
        (info / "METADATA").write_text(f"Name: {distribution}\nVersion: {version}\n{more}")
        importlib.invalidate_caches()

    install(name, 1, "Requires-Dist: its_backend>=1\n")
    install("its_backend", 1)
    pipe = numbers(kind).map(importlib.import_module(name).convert).cache(cache)
    collect(pipe)
    first = segments(cache)
    install(changed := name if upgraded == "called" else "its_backend", 2)
    assert collect(pipe) == list(range(COUNT))
    assert f"the version of {changed} was 1, and is now 2" in caplog.text
    assert len(segments(cache)) == 1 and segments(cache) != first


def from_the_environment(n):
    return n + int(os.environ["OFFSET"])


@pytest.mark.parametrize("shape", ["samples", "recording", "after flat_map", "after concat", "batches"])
@pytest.mark.parametrize("in_workers", [False, True])
@pytest.mark.slow
def test_what_cannot_be_seen_is_found_by_comparing(shape, in_workers, cache, monkeypatch, pool, caplog):
    pipe = {
        "after flat_map": numbers("samples").flat_map(lambda n: [n]),
        "after concat": hr.concat([hr.Pipeline(range(50)), hr.Pipeline(range(50, COUNT))]),
        "batches": numbers("samples").batch(8),
    }.get(shape)
    pipe = (numbers(shape) if pipe is None else pipe).map(from_the_environment).cache(cache)
    for offset in (0, 0, 1000, 1000):
        monkeypatch.setenv("OFFSET", str(offset))
        assert np.hstack(collect(pipe, pool if in_workers else 0)).tolist() == list(
            range(offset, offset + COUNT)
        )
        assert len(list(cache.iterdir())) == 1
    assert len(caplog.messages) == 1 and "is not as it was" in caplog.text


def test_the_comparison_reaches_the_end_of_the_source_and_is_not_counted(cache, monkeypatch):
    pipe = numbers("samples").map(lambda n: from_the_environment(n) if n == COUNT - 1 else n).cache(cache)
    for offset in (0, 1):
        monkeypatch.setenv("OFFSET", str(offset))
        with pipe.open(workers=0) as run:
            assert list(run)[-1] == COUNT - 1 + offset
            assert {stage.items for stage in run.stats().stages} == {COUNT}


def test_rows_that_are_under_way_survive_a_late_rejection(cache, monkeypatch):
    parts = [numbers("samples").map(abs), numbers("samples").map(from_the_environment)]
    pipe = hr.concat(parts).cache(cache).batch(16)
    for offset in (0, 7, 7):
        monkeypatch.setenv("OFFSET", str(offset))
        assert np.hstack(collect(pipe)).tolist() == [*range(COUNT), *range(offset, offset + COUNT)]


@KINDS
def test_steps_that_differ_each_time_need_a_key(kind, cache):
    def noisy(pipe):
        return pipe.map(lambda _: os.urandom(1)[0] % 2, on="thread")

    collect(pipe := noisy(numbers(kind)).cache(cache))
    first = segments(cache)
    with pytest.raises(hr.Error, match=r"same result twice.*key="):
        collect(pipe)
    assert segments(cache) == first
    kept = collect(noisy(numbers(kind)).cache(cache, key="v1"))
    assert collect(numbers(kind, seed=5).map(str).map(len).cache(cache, key="v1")) == kept
    assert collect(numbers(kind).cache(cache, key="v2")) == list(range(COUNT))


def test_ranks_keep_their_own_recordings_under_one_key(cache):
    for _ in range(2):
        shares = [hr.Pipeline(iter(range(4))).shard(rank, 2).cache(cache, key="k") for rank in (0, 1)]
        assert list(map(collect, shares)) == [[0, 2], [1, 3]]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["{}", "file:{}?mode=ro"])
def test_a_change_that_is_only_in_a_databases_write_ahead_log_is_noticed(name, cache, tmp_path):
    name = name.format(path := tmp_path / "labels.db")

    def read(n):
        with closing(sqlite3.connect(name, uri=True)) as reader:
            return reader.execute("select label from labels where id = ?", [n]).fetchone()[0]

    pipe = numbers("samples").map(read, on="thread").cache(cache)
    with closing(sqlite3.connect(path)) as writer:
        writer.executescript("pragma journal_mode = wal; create table labels(id, label)")
        with writer:
            writer.executemany("insert into labels values(?, 'old')", zip(range(COUNT)))
        time.sleep(0.02)
        collect(pipe)
        first = segments(cache)
        assert collect(pipe)[RARE] == "old" and segments(cache) == first
        with writer:
            writer.execute("update labels set label = 'new' where id = ?", [RARE])
        assert collect(pipe)[RARE] == "new"


class Feed:
    """A one-shot stream whose items no look at the object can tell."""

    def __iter__(self):
        return self

    def __next__(self):
        return os.environ["FEED"]


def test_a_one_shot_stream_on_disk_needs_a_key(cache):
    for pipe in (hr.Pipeline(Feed()), hr.concat([numbers("samples"), hr.Pipeline(Feed())])):
        with pytest.raises(ValueError, match=r"one-shot stream.*key="):
            pipe.take(3).cache(cache)


def test_a_key_takes_over_the_releases_recording_of_a_one_shot_stream(cache, monkeypatch):
    def run(key, seed=0):
        return collect(hr.Pipeline(Feed(), seed=seed).take(3).cache(cache, key=key))

    monkeypatch.setenv("FEED", "old")
    run("made")
    (made,) = segments(cache)
    (old := cache / digest(hr.Pipeline(Feed()).take(3)._recipe.cache_key(), "release")).mkdir()
    released = made.rename(old / made.name)
    shutil.rmtree(made.parent)
    monkeypatch.setenv("FEED", "new")
    assert run("v1") == run("v1", seed=1) == ["old"] * 3 and segments(cache) == [released]
    assert run("v2") == ["new"] * 3


def test_a_key_is_a_string_for_a_cache_on_disk(cache):
    with pytest.raises(ValueError, match="needs a path"):
        numbers("samples").cache(key="a")
    with pytest.raises(ValueError, match="must be a string"):
        numbers("samples").cache(cache, key=1)


@KINDS
def test_a_passing_fault_does_not_cost_the_cache(kind, cache, monkeypatch):
    monkeypatch.setenv("OFFSET", "0")
    collect(pipe := numbers(kind).map(from_the_environment).cache(cache))
    first = segments(cache)
    monkeypatch.delenv("OFFSET")
    with pytest.raises(hr.SampleError, match="OFFSET"):
        collect(pipe)
    monkeypatch.setenv("OFFSET", "0")
    assert collect(pipe) == list(range(COUNT)) and segments(cache) == first


async def passed_on(items):
    async for item in items:
        yield item


BEFORE = {
    "function": (lambda pipe: pipe.map(lambda n: n + 1), False),
    "filter": (lambda pipe: pipe.filter(lambda n: n % 3), False),
    "stage": (lambda pipe: pipe.stage(passed_on), False),
    "batches": (lambda pipe: pipe.batch(8).map(abs), False),
    "rare draw": (lambda pipe: pipe.map(lambda n: random.random() if n == RARE else n), True),
    "numpy": (lambda pipe: pipe.map(lambda n: np.random.default_rng().random()), True),
    "rng": (lambda pipe: pipe.map(lambda n, rng: rng.random(), rng=True, on="thread"), True),
    "transform": (lambda pipe: pipe.map(lambda _: np.eye(4, dtype="u1"), T.RandomCrop(2)), True),
    "shuffle": (lambda pipe: pipe.shuffle(8).stage(passed_on), True),
}


@KINDS
@pytest.mark.parametrize("name", BEFORE)
@pytest.mark.slow
def test_seeds_share_a_cache_unless_its_steps_draw(kind, name, cache, pool):
    before, draws = BEFORE[name]

    def after(pipe):
        return pipe.map(lambda item, rng: (np.array(item).tolist(), rng.random()), rng=True, on="thread")

    for seed, workers in [(0, 0), (1, pool), (0, pool)]:
        pipe = before(numbers(kind, seed=seed))
        assert collect(after(pipe.cache(cache)), workers) == collect(after(pipe))
    assert len(segments(cache)) == len(list(cache.iterdir())) == 1 + draws


def several(n):
    return [n + part / 8 for part in range(int(n) % 4)]


def odd(n):
    return n % 2


COMBINED = {
    "flat_map": lambda new, seed: new().flat_map(several).filter(bool).flat_map(several),
    "concat": lambda new, seed: hr.concat([new().map(abs), new()], seed=seed),
    "concat of seeds": lambda new, seed: hr.concat([new(), new(seed=1).flat_map(several)]),
    "zip": lambda new, seed: hr.zip([new(), new().skip(3), new()], seed=seed).map(sum),
    "nested": lambda new, seed: hr.zip(
        [new().filter(odd), hr.concat([new().take(9), new()], seed=seed).flat_map(several)], seed=seed
    ).flat_map(list),
    "batches": lambda new, seed: hr.concat([new().batch(8), new().flat_map(several).batch(4)], seed=seed),
    "batched last": lambda new, seed: hr.concat([new(), new()]).flat_map(several).batch(8),
    "pack": lambda new, seed: new().map(lambda n: np.arange(n % 7 + 1)).pack(4, pad_value=0).map(str),
}


@KINDS
@pytest.mark.parametrize("name", COMBINED)
@pytest.mark.slow
def test_seeds_share_a_cache_after_items_are_split_or_combined(kind, name, cache):
    def image(item):
        return np.tile(np.eye(9, dtype="u1")[..., None], (*np.shape(item), 1, 1, 1))

    def after(pipe):
        drawn = pipe.map(lambda item, rng: (np.array(item).tolist(), rng.random()), rng=True, on="thread")
        return collect(drawn), collect_lists(pipe.map(image).map(T.RandomCrop(5)))

    for seed in (2, 3, 4):
        pipe = COMBINED[name](partial(numbers, kind, seed=seed), seed).map(lambda item: item)
        assert after(pipe.cache(cache)) == after(pipe)
    assert len(segments(cache)) == len(list(cache.iterdir())) == 1


@KINDS
@pytest.mark.parametrize("draws", ["before", "within", "after", "order", "too deep"])
@pytest.mark.slow
def test_split_items_are_kept_for_each_seed_if_a_step_draws(kind, draws, cache):
    def pipe(seed):
        pipe = numbers(kind, seed=seed)
        if draws == "order":
            return hr.zip([pipe, pipe.shuffle(8)]).map(list)
        for _ in range(9 if draws == "too deep" else 0):
            pipe = pipe.flat_map(lambda n: [None, None, n]).filter(bool)
        pipe = pipe.map(lambda n: n + random.random() if draws == "before" and n == RARE else n)
        pipe = pipe.flat_map(lambda n: [n, random.random() if draws == "within" and n == RARE else 0])
        return pipe.map(lambda n: random.random() if draws == "after" and n == RARE else n)

    def after(pipe):
        return collect(pipe.map(lambda item, rng: (item, rng.random()), rng=True))

    for seed in (0, 1, 0):
        assert after(pipe(seed).cache(cache)) == after(pipe(seed))


def test_batches_of_inputs_with_equal_seeds_do_not_serve_unequal_ones(cache):
    for seeds in [(0, 0), (1, 2), (3, 4), (5, 5)]:
        parts = [hr.Pipeline([np.eye(9, dtype="u1")] * 8, seed=seed).batch(4).map(abs) for seed in seeds]
        pipe, crop = hr.concat(parts).map(lambda batch: batch[..., None]), T.RandomCrop(5)
        assert collect_lists(pipe.cache(cache).map(crop)) == collect_lists(pipe.map(crop))
    assert len(segments(cache)) == 2


def test_the_batches_of_an_inner_pipeline_keep_their_own_keys(cache):
    inner = hr.Pipeline([{"image": np.eye(9, dtype="u1")[..., None]}] * 8).batch(4)

    def crops(pipe):
        return collect(pipe.map(T.RandomCrop(5)).map(lambda batch: batch["image"].tolist()))

    for seed in (0, 1):
        assert crops(hr.Pipeline(inner, seed=seed).cache(cache)) == crops(hr.Pipeline(inner, seed=seed))


@pytest.mark.slow
def test_a_seeded_stream_has_a_recording_for_each_seed(cache):
    def stream():
        return (random.random() if n == RARE else n for n in range(COUNT))

    for seed in (0, 1):
        pipe = hr.Pipeline(stream, seed=seed, on="process")
        assert collect(pipe.cache(cache)) == collect(pipe)


def test_seeds_that_fill_one_folder_side_by_side_keep_their_own_draws(cache):
    plain = [numbers("samples", seed=seed).map(lambda n, rng: rng.random(), rng=True) for seed in (0, 1)]
    with plain[0].cache(cache).open(workers=0) as first, plain[1].cache(cache).open(workers=0) as second:
        assert [list(first), list(second)] == list(map(collect, plain))
    assert [collect(pipe.cache(cache)) for pipe in plain] == list(map(collect, plain))


@KINDS
def test_a_run_keeps_its_cache_while_another_replaces_it(kind, cache, tmp_path):
    (file := tmp_path / "text").write_text("old")
    pipe = numbers(kind).map(lambda _: file.read_text(), on="thread").cache(cache)
    collect(pipe)
    with pipe.repeat(50).open(workers=0) as reading:
        next(reading)
        rewrite(file, "new")
        assert set(collect(pipe)) == {"new"} and len(list(cache.iterdir())) == 2
        assert set(reading) == {"old"}
    assert set(collect(pipe)) == {"new"} and len(list(cache.iterdir())) == 1


@pytest.mark.parametrize("change", ["file", "environment"])
@pytest.mark.slow
def test_ranks_that_find_a_cache_stale_together_fill_one_new_one(change, cache, tmp_path, monkeypatch):
    folder, calls = texts(tmp_path / "texts"), Counted(tmp_path)

    def step(sample):
        return calls(sample["data"].decode() + os.environ["SUFFIX"])

    def rank(number, size=4):
        pipe = hr.Pipeline(formats.Files(folder)).shard(number, size).map(step, on="thread")
        return collect(pipe.cache(cache), 1)

    monkeypatch.setenv("SUFFIX", "")
    rank(0, 1)
    if change == "file":
        for file in folder.iterdir():
            file.write_text("old!")
    else:
        monkeypatch.setenv("SUFFIX", "!")
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(rank, range(4))) == [["old!"] * (COUNT // 4)] * 4
    calls.take()
    assert rank(0, 1) == ["old!"] * COUNT
    assert calls.take() == COMPARED and len(list(cache.iterdir())) == 1


def test_a_rank_joins_a_cache_that_is_made_while_it_looks_for_one(cache, tmp_path, monkeypatch):
    files, look = formats.Files(texts(tmp_path / "texts", 4)), folders.caches_in

    def rank(number):
        return collect(hr.Pipeline(files).shard(number, 2).cache(cache))

    def overtaken(path):
        monkeypatch.setattr(folders, "caches_in", look)
        found = look(path)
        with ThreadPoolExecutor(1) as other:
            other.submit(rank, 1).result()
        return found

    monkeypatch.setattr(folders, "caches_in", overtaken)
    rank(0)
    assert len(list(cache.iterdir())) == 1 and len(segments(cache)) == 2


@pytest.mark.parametrize(
    ("file_mode", "folder_mode", "step", "expected"),
    [
        (0o644, 0o755, None, 0o755),
        (0o640, 0o755, None, 0o750),
        (0o600, 0o755, None, 0o700),
        (0o644, 0o700, None, 0o700),
        (0o644, 0o755, dict, 0o700),
    ],
)
def test_a_cache_is_no_more_readable_than_its_source(file_mode, folder_mode, step, expected, cache, tmp_path):
    (folder := texts(tmp_path / "texts", 3)).chmod(folder_mode)
    for file in folder.iterdir():
        file.chmod(file_mode if file.name == "001" else 0o644)
    pipe, umask = hr.Pipeline(formats.Files(folder)), os.umask(0o022)
    try:
        collect((pipe.map(step) if step else pipe).cache(cache))
    finally:
        os.umask(umask)
    (made,) = cache.iterdir()
    assert made.stat().st_mode & 0o777 == expected
    assert {file.stat().st_mode & 0o777 for file in made.iterdir()} == {expected & 0o666}


@pytest.mark.parametrize("changed", [None, "before", "after"])
def test_the_releases_cache_is_served_but_for_the_files_that_changed(changed, cache, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("texts").mkdir()
    expected = [(b"%02d" % n,) for n in range(100)]
    for (name,) in expected:
        Path("texts", name.decode()).write_bytes(name)
        os.utime(Path("texts", name.decode()), (10**9, 10**9))
    shutil.copytree(Path(__file__).parents[1] / "data/cache_v1_files", cache, copy_function=shutil.copy)
    (released,) = segments(cache)

    def run():  # The release's name for a cache has its source's path, and this one is the same everywhere.
        return collect_lists(hr.Pipeline(formats.Files("/proc/self/cwd/texts")).select("data").cache(cache))

    if changed != "before":
        assert run() == expected and segments(cache) == [released]
    if changed:
        rewrite(Path("texts/50"), "xx")
        expected[50] = (b"xx",)
        assert run() == run() == expected
        assert len(list(cache.iterdir())) == 1 and released.name in [path.name for path in segments(cache)]


@pytest.mark.slow
@KINDS
@pytest.mark.parametrize("changed", ["before", "after"])
def test_the_releases_cache_notices_a_file_like_those_that_its_steps_read(kind, changed, cache, tmp_path):
    folder = texts(tmp_path / "texts")
    pipe = numbers(kind).map(lambda n, rng: (folder / f"{n:03}").read_text(), rng=True, on="thread")
    time.sleep(0.02)
    collect(pipe.cache(cache))
    (made,) = segments(cache)
    (old := cache / digest(pipe._recipe.cache_key(), "release")).mkdir()  # It had only segments.
    released = made.rename(old / made.name)
    shutil.rmtree(made.parent)
    (folder / "notes.txt").touch()
    if changed == "after":
        assert collect(pipe.cache(cache))[RARE] == "old" and segments(cache) == [released]
    rewrite(folder / f"{RARE:03}", "new")
    assert collect(pipe.cache(cache))[RARE] == "new"


def test_a_file_that_changes_between_the_listing_and_the_run_is_noticed(cache, tmp_path):
    folder = texts(tmp_path / "texts")
    collect(hr.Pipeline(formats.Files(folder)).cache(cache))
    (pipe := hr.Pipeline(formats.Files(folder)).cache(cache)).explain()
    rewrite(folder / f"{RARE:03}", "new")
    with pytest.raises(hr.Error, match="has changed since this source found it"):
        collect(pipe)


@pytest.mark.parametrize("terminal", [True, False])
@pytest.mark.slow
def test_filling_shows_progress_on_a_terminal_only(terminal, tmp_path):
    code = """if True:
        import headrace as hr, headrace.formats.indexed
        headrace.formats.indexed._QUIET_SECONDS = 0
        for name, source in [("samples", range(50)), ("recording", lambda: iter(range(50)))]:
            list(hr.Pipeline(source).cache(name).open(workers=0))
    """
    reader, writer = pty.openpty() if terminal else os.pipe()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "200"}
    with subprocess.Popen(
        [sys.executable, "-c", code], stderr=writer, cwd=tmp_path, env=environment
    ) as child:
        os.close(writer)
        shown = b""
        with open(reader, "rb", buffering=0) as stream, pytest.raises((OSError, EOFError)):
            while data := stream.read(4096):
                shown += data
            raise EOFError
    assert child.returncode == 0
    assert (
        (b"Filling the cache samples" in shown and b"Filling the cache recording" in shown)
        if terminal
        else not shown
    )
