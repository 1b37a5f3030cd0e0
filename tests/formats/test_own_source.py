"""A user's Source gets what ours get: blocks, files and promises. It is trusted only as far as it says."""

import asyncio
import json
import os
import pickle
import random
import threading
import time
from collections import Counter
from functools import cached_property

import numpy as np
import pytest
from running import collect

import headrace as hr
from headrace import formats

GROUPS, ROWS = 40, 50
IDS = list(range(GROUPS * ROWS))
LOADS = []


class RowGroups(formats.Source):
    """A compressed file of groups of rows, as in Parquet. It uses public names only."""

    def __init__(self, path):
        self.path = path

    @cached_property
    def starts(self):
        with np.load(self.path) as file:
            return np.cumsum([0, *file["sizes"]])

    def __len__(self):
        return int(self.starts[-1])

    def data_files(self):
        return [self.path]

    def blocks(self):
        return formats.Blocks(self.starts, window=4)

    def parse(self, records, ids):
        return self.from_blocks(ids, self.load)

    def load(self, number):
        LOADS.append(number)
        with np.load(self.path) as file:
            values = file[str(number)]
        return {"id": values, "tags": [[str(value)] for value in values]}


def write(path, first=0):
    groups = {str(n): np.arange(ROWS) + n * ROWS + first for n in range(GROUPS)}
    np.savez_compressed(path, sizes=[ROWS] * GROUPS, **groups)
    return path


@pytest.fixture
def path(tmp_path):
    LOADS.clear()
    return write(tmp_path / "groups.npz")


def ids_of(batches):
    assert all([[str(id)] for id in batch["id"]] == list(batch["tags"]) for batch in batches)
    return np.concatenate([batch["id"] for batch in batches]).tolist()


def batched(source, **options):
    return hr.Pipeline(source, seed=3, **options).shuffle().batch(20, collate=columns)


def columns(samples):
    return {name: [sample[name] for sample in samples] for name in samples[0]}


def test_a_shuffle_keeps_to_a_window_of_blocks_and_loads_each_once(path):
    ids = ids_of(collect(batched(RowGroups(path)), 0))
    assert sorted(ids) == IDS
    windows = np.reshape(ids, (-1, 4 * ROWS)) // ROWS
    assert [len(set(window[:ROWS])) for window in windows] == [4] * len(windows)
    assert [len(set(window)) for window in windows] == [4] * len(windows)
    assert Counter(LOADS) == Counter(range(GROUPS)) and sorted(LOADS) != LOADS


@pytest.mark.parametrize("world_size", [1, 2])
def test_many_threads_load_each_block_about_once(path, world_size):
    class Slow(RowGroups):
        def load(self, number):
            time.sleep(0.01)
            return super().load(number)

    pipe = hr.Pipeline(Slow(path)).shuffle().shard(0, world_size)
    assert len(collect(pipe, 6)) == len(IDS) // world_size
    assert len(LOADS) < 1.5 * GROUPS


@pytest.mark.slow
def test_batches_are_the_same_on_any_workers_and_after_a_resume(path, pool):
    expected = ids_of(collect(pipe := batched(RowGroups(path)), 0))
    assert ids_of(collect(pipe, pool)) == expected
    assert ids_of(collect(batched(RowGroups(path), on="process"), pool)) == expected
    with pipe.open(workers=0) as run:
        first = [next(run) for _ in range(33)]
        state = json.loads(json.dumps(run.state_dict()))
    with batched(RowGroups(path)).open(workers=pool, state=state) as run:
        assert ids_of(first + list(run)) == expected


def test_it_can_be_indexed_iterated_and_pickled(path):
    assert [sample["id"] for sample in RowGroups(path)] == IDS == [*range(len(LOADS) * ROWS)]
    assert (source := RowGroups(path))[-1] == {"id": IDS[-1], "tags": [str(IDS[-1])]}
    assert pickle.loads(pickle.dumps(source))[51]["id"] == 51


def test_a_map_that_works_in_place_does_not_change_a_cached_block(path):
    def tag(sample):
        sample["tags"].append("seen")
        return sample["tags"]

    assert collect(hr.Pipeline(RowGroups(path)).sample([7] * 300).map(tag), 0) == [["7", "seen"]] * 300


def test_a_damaged_block_costs_only_its_own_samples(path):
    class Damaged(RowGroups):
        def load(self, number):
            return super().load(number) if number != 3 else {"id": np.arange(2)}

    with hr.Pipeline(Damaged(path)).shuffle().open(workers=0, on_error="skip") as run:
        assert sorted(sample["id"] for sample in run) == [id for id in IDS if id // ROWS != 3]
        assert all("block 3 should have 50 samples, but has [2]" in str(error) for error in run.errors)


def test_its_files_go_into_its_state_and_the_name_of_its_cache(path, tmp_path):
    def cached():
        return collect(hr.Pipeline(RowGroups(path)).cache(tmp_path / "cache"), 0)[0]["id"]

    with batched(RowGroups(path)).open(workers=0) as run:
        state = run.state_dict()
    assert cached() == 0
    LOADS.clear()
    segments = list(tmp_path.glob("cache/*/*.segment"))
    assert cached() == 0 and list(tmp_path.glob("cache/*/*.segment")) == segments
    os.utime(write(path, first=5), (10**9, 10**9))
    assert cached() == 5
    with pytest.raises(ValueError, match="does not fit"), batched(RowGroups(path)).open(state=state) as run:
        next(run)


@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        (lambda: formats.Blocks([50, 100, 2000]), "begin with 0"),
        (lambda: formats.Blocks([0.0, 2000.0]), "whole numbers"),
        (lambda: formats.Blocks([]), "whole numbers"),
        (lambda: formats.Blocks([0, 2000, 50]), "rising order"),
        (lambda: formats.Blocks([0, 2000], window=0), "1 or more"),
        (lambda: formats.Blocks([0, 50]), "must end with the number of samples"),
        (lambda: [0, 2000], "must return a formats.Blocks"),
        (lambda: None, r"must define blocks\(\)"),
    ],
)
def test_bad_blocks_are_refused(path, blocks, message):
    kind = type("Bad", (RowGroups,), {"blocks": lambda _: blocks()})
    with pytest.raises((ValueError, hr.SampleError), match=message):
        collect(hr.Pipeline(kind(path)), 0)


def test_the_names_of_a_sources_own_attributes_and_methods_are_free():
    class Scans(formats.Source):
        def __init__(self):
            self.files = self.scans = self.blocks = self._cache = [5, 6, 7]

        def __len__(self):
            return 3

        def parse(self, records, ids):
            return [self._cache[id] for id in ids]

        def close(self):
            raise AssertionError("it is for the user to close")

    assert list(Scans()) == sorted(collect(hr.Pipeline(Scans()).shuffle())) == [5, 6, 7]


@pytest.mark.parametrize("base", [RowGroups, formats.TextLines])
def test_an_attribute_that_is_set_between_epochs_takes_effect(base, path, tmp_path):
    class Labelled(base):
        def parse(self, records, ids):
            return [self.label] * len(ids)

    (text := tmp_path / "lines.txt").write_text("a\nb\n")
    source = Labelled(path if base is RowGroups else text)
    source.label = 0
    with hr.Loader(hr.Pipeline(source), output="numpy", workers=2) as loader:
        for source.label in range(3):
            assert set(loader) == {source.label}


class Made(formats.Source):
    """It notes where its arrays lie, and keeps none."""

    def __init__(self):
        self.addresses = set()

    def __len__(self):
        return 400

    def parse(self, records, ids):
        rows = np.repeat(ids[:, None], 4096, axis=1)
        self.addresses.add(rows.ctypes.data)
        return rows


class Fresh(Made):
    fresh_columns = True


class Inherited(Fresh):
    pass


@pytest.mark.parametrize(("kind", "adopted"), [(Made, False), (Fresh, True), (Inherited, False)])
def test_fresh_columns_are_delivered_without_a_copy(kind, adopted):
    with hr.Pipeline(source := kind()).batch(8).open(workers=0) as run:
        batches = list(run)
    assert np.concatenate(batches)[:, -1].tolist() == [*range(400)]
    assert any(batch.ctypes.data in source.addresses for batch in batches) == adopted


@pytest.mark.parametrize("promised", [False, True])
def test_a_loader_reads_ahead_only_from_a_source_that_promises_not_to_change(promised):
    calls = threading.Semaphore(0)

    class Counted(formats.Source):
        stateless = immutable = promised

        def __len__(self):
            return 1

        def parse(self, records, ids):
            calls.release()
            return ids

    with hr.Loader(hr.Pipeline(Counted()), output="numpy", workers=2) as loader:
        assert list(loader) == list(loader) == [0]
        assert calls.acquire() and calls.acquire()
        assert calls.acquire(timeout=30 if promised else 0.2) == promised


def test_a_subclass_of_ours_is_seeded_and_blamed_by_row(tmp_path, pool):
    class Noisy(formats.TextLines):
        def __getitem__(self, index):
            return 1 / int(super().__getitem__(index)) + random.random()

    (path := tmp_path / "lines.txt").write_text("1\n0\n2\n")
    found = []
    for workers in (0, pool):
        with hr.Pipeline(Noisy(path)).open(workers=workers, on_error="skip") as run:
            found.append(list(run))
            assert [error.key for error in run.errors] == [f"{path}: line 2 at byte 2"]
    assert found[0] == found[1] and len(found[0]) == 2


def test_the_code_of_a_subclass_of_ours_is_in_the_name_of_its_cache(tmp_path):
    def cached(change):
        class Changed(formats.TextLines):
            stateless = immutable = fresh_columns = True

            def parse(self, records, ids):
                return [change(line) for line in formats.TextLines.parse(self, records, ids)]

        return collect(hr.Pipeline(Changed(path)).cache(tmp_path / "cache"), 0)

    (path := tmp_path / "lines.txt").write_text("a\n")
    assert [cached(lambda line: line + "!"), cached(lambda line: line + "?")] == [["a!"], ["a?"]]


class Costly(formats.Source):
    """It sleeps for each call and for each row, and notes how many rows it is asked for."""

    def __init__(self, length, call_seconds, row_seconds):
        self.length, self.call_seconds, self.row_seconds, self.asked = length, call_seconds, row_seconds, []

    def __len__(self):
        return self.length

    def parse(self, records, ids):
        self.asked.append(len(ids))
        time.sleep(self.call_seconds + self.row_seconds * len(ids))
        return ids.tolist()


def test_a_source_with_a_fixed_cost_for_each_call_gets_large_chunks():
    assert collect(hr.Pipeline(source := Costly(300, 0.07, 0)), 2) == [*range(300)]
    assert len(source.asked) < 30


@pytest.mark.slow
def test_a_slow_step_after_such_a_source_does_not_keep_its_chunks_small():
    async def slow(number):
        await asyncio.sleep(0.07)
        return number

    pipe = hr.Pipeline(source := Costly(300, 0.03, 0)).map(slow)
    assert collect(pipe, 2) == [*range(300)]
    assert len(source.asked) < 100


@pytest.mark.slow
def test_a_source_that_is_slow_for_each_row_gets_small_chunks():
    assert collect(hr.Pipeline(source := Costly(40, 0, 0.07)), 2) == [*range(40)]
    assert max(source.asked) <= 6
