"""A data set may hold open files, maps and databases, as under a DataLoader that forks."""

import bz2
import gzip
import lzma
import mmap
import multiprocessing
import os
import queue
import tarfile
import tempfile
import threading
import tracemalloc
import zipfile
from contextlib import ExitStack

import h5py
import lmdb
import numpy as np
import pytest
from running import collect, collect_lists

import headrace as hr

COUNT = 40
LINES = [f"{n:02d} café\r\n".encode() for n in range(COUNT)]
WIDTH = len(LINES[0])


class Held:
    def __init__(self, handle, read):
        self.handle, self.read, self.lock = handle, read, threading.Lock()

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        with self.lock:
            return self.read(self.handle, index)


def line(file, index):
    file.seek(index * WIDTH)
    return file.readline()


def opened(*arguments, **options):
    def make(path, stack):
        path.write_bytes(b"".join(LINES))
        return stack.enter_context(open(path, *arguments, **options))

    return make


def mapped(path, stack):
    return stack.enter_context(mmap.mmap(opened("rb")(path, stack).fileno(), 0, access=mmap.ACCESS_READ))


def npz(path, stack):
    with path.open("wb") as file:
        np.savez(file, **{str(n): np.arange(n) for n in range(COUNT)})
    return stack.enter_context(np.load(path))


def zipped(path, stack):
    with zipfile.ZipFile(path, "w") as archive:
        for n in range(COUNT):
            archive.writestr(str(n), LINES[n])
    return stack.enter_context(zipfile.ZipFile(path))


def compressed(library):
    def make(path, stack):
        path.write_bytes(library.compress(b"".join(LINES)))
        return stack.enter_context(library.open(path))

    return make


def tarred(path, stack, mode="w"):
    opened()(member := path.with_name("member"), stack)
    with tarfile.open(path, mode) as archive:
        archive.add(member, "lines")
    return stack.enter_context(tarfile.open(path))


def hdf5(mode, pick=lambda file: file):
    def make(path, stack):
        with h5py.File(path, "w") as file:
            file["group/x"] = file.require_group("group").attrs["x"] = np.arange(COUNT) * 3
        return pick(stack.enter_context(h5py.File(path, mode)))

    return make


def database(pick, named=False):
    def make(path, stack):
        with lmdb.open(str(path), subdir=False, max_dbs=2) as writer:
            for name in (b"other", b"lines") if named else (None,):
                with writer.begin(writer.open_db(name), write=True) as transaction:
                    for n in range(COUNT):
                        transaction.put(b"%d" % n, LINES[n].swapcase() if name == b"other" else LINES[n])
        return pick(stack.enter_context(lmdb.open(str(path), subdir=False, readonly=True, max_dbs=2)))

    return make


def memmap(pick, mode="r"):
    def make(path, stack):
        np.arange(4 * COUNT, dtype=np.uint16).tofile(path)
        return pick(np.memmap(path, np.uint16, mode, offset=8))

    return make


def row(rows, index):
    return np.asarray(rows[index]).tolist()


HANDLES = {
    "bytes": (opened("rb"), line),
    **{library.__name__: (compressed(library), line) for library in (gzip, bz2, lzma)},
    "tar.gz": (lambda *given: tarred(*given, "w:gz"), lambda tar, n: line(tar.extractfile("lines"), n)),
    "h5py attributes": (hdf5("r", lambda file: file["group"].attrs), lambda attrs, n: attrs["x"][n]),
    "unbuffered": (opened("rb", 0), line),
    "for update": (opened("r+b"), line),
    "text": (opened(encoding="utf-8"), line),
    "latin-1": (opened(encoding="latin-1"), line),
    "untranslated": (opened(encoding="utf-8", newline=""), line),
    "by CR": (opened(encoding="ascii", errors="replace", newline="\r"), line),
    "mmap": (mapped, line),
    "npz": (npz, lambda file, n: file[str(n)].tolist()),
    "zip": (zipped, lambda archive, n: archive.read(str(n))),
    "tar": (tarred, lambda archive, n: line(archive.extractfile("lines"), n)),
    "h5py file": (hdf5("r"), lambda file, n: int(file["group/x"][n])),
    "h5py group": (hdf5("r+", lambda file: file["group"]), lambda group, n: int(group["x"][n])),
    "h5py dataset": (hdf5("r", lambda file: file["group/x"]), row),
    "lmdb": (database(lambda each: each), lambda each, n: each.begin().get(b"%d" % n)),
    "lmdb transaction": (database(lambda each: each.begin()), lambda each, n: each.get(b"%d" % n)),
    "lmdb named": (
        database(lambda each: (each, each.open_db(b"lines")), named=True),
        lambda pair, n: pair[0].begin(pair[1]).get(b"%d" % n),
    ),
    "memmap": (memmap(lambda array: array[::-2]), row),
    "memmap windows": (memmap(lambda array: np.lib.stride_tricks.sliding_window_view(array, 9)), row),
    "memmap buffer": (memmap(lambda array: np.frombuffer(memoryview(array), np.uint32)), row),
    "copy on write": (memmap(lambda array: array, "c"), row),
}


@pytest.mark.slow
@pytest.mark.parametrize(("make", "read"), HANDLES.values(), ids=HANDLES)
def test_each_worker_reads_the_same_file_and_never_its_replacement(pool, tmp_path, make, read):
    with ExitStack() as stack:
        data = Held(make(tmp_path / "data", stack), read)
        expected = [data[n] for n in range(COUNT)]
        for _ in range(2):  # The second run finds what the first left open in the workers.
            assert collect(hr.Pipeline(data), pool) == expected
        (tmp_path / "new").write_bytes(bytes(1 << 16))
        os.replace(tmp_path / "new", tmp_path / "data")
        with pytest.raises(hr.Error, match=r"data has been replaced"):
            collect(hr.Pipeline(data), pool, on_error="skip")
        assert collect(hr.Pipeline(data), 0) == expected


@pytest.mark.slow
def test_a_file_that_is_replaced_before_a_worker_opens_it_is_an_error(tmp_path):
    def replace_and_die(file, index):
        (tmp_path / "new").touch()
        os.replace(tmp_path / "new", tmp_path / "data")
        os._exit(1)

    with ExitStack() as stack, pytest.raises(hr.Error, match="has been replaced"):
        collect(hr.Pipeline(Held(opened()(tmp_path / "data", stack), replace_and_die)), 1)


def test_files_with_no_name_a_position_or_a_bare_descriptor(pool, tmp_path):
    with ExitStack() as stack:
        nameless = stack.enter_context(tempfile.TemporaryFile())
        nameless.write(b"".join(LINES))
        text = opened(encoding="utf-8")(tmp_path / "data", stack)
        text.readline()
        descriptor = text.fileno()
        pipe = hr.Pipeline([3]).map(
            lambda n: (line(nameless, n), text.readline(), os.pread(descriptor, 2, WIDTH))
        )
        assert collect(pipe, pool) == collect(pipe, 0) == [(LINES[3], "01 café\n", b"01")]


def test_a_log_is_appended_to_and_a_closed_file_is_no_obstacle(pool, tmp_path):
    with open(tmp_path / "log", "w") as closed:
        pass
    with open(tmp_path / "log", "w") as log:
        log.write("start\n")
        collect(hr.Pipeline(range(COUNT)).map(lambda n: closed.closed and log.write(f"{n}\n")), pool)
    assert sorted((tmp_path / "log").read_text().split()) == sorted(["start", *map(str, range(COUNT))])


def test_a_private_map_that_was_written_to_keeps_its_changes(pool, tmp_path):
    array = memmap(lambda array: array, "c")(tmp_path / "data", None)
    array[1] = 999
    assert collect(hr.Pipeline(Held(array, row)), pool)[:3] == [4, 999, 6]


def test_overlapping_windows_are_not_copied_one_by_one(pool):
    windows = np.lib.stride_tricks.sliding_window_view(np.arange(50_000), 2000)
    tracemalloc.start()
    try:
        rows = collect_lists(hr.Pipeline([0, 47_000]).map(lambda n: windows[n, -1:]), pool)
        assert tracemalloc.get_traced_memory()[1] < windows.nbytes / 10
    finally:
        tracemalloc.stop()
    assert rows == [[1999], [48_999]]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_values_and_arrays_of_multiprocessing_are_shared(ready_pool, method):
    context = multiprocessing.get_context(method)
    total, seen, scale = context.Value("q", 0), context.Array("i", 2000), context.RawValue("d", 0.5)

    def count(number):
        with total.get_lock():
            total.value += 1
        seen[number] = number
        return number * scale.value

    assert collect(hr.Pipeline(range(2000)).map(count), ready_pool) == [n / 2 for n in range(2000)]
    assert (total.value, seen[:]) == (2000, [*range(2000)])


def test_a_managers_list_is_read(pool):
    with multiprocessing.get_context("spawn").Manager() as manager:
        names = manager.list("abc")
        assert collect(hr.Pipeline(range(3)).map(lambda n: names[n]), pool) == [*"abc"]


def test_a_queue_is_refused_since_its_copy_would_never_fill(pool):
    inbox = queue.Queue()
    with pytest.raises(hr.Error, match=r"cannot be sent.*queue.*workers=0"):
        collect(hr.Pipeline(range(3)).map(lambda _: inbox.get()), pool)
