"""Indexes of record offsets, and the orders that the engine gives indexed and compressed files."""

import gzip
import json
import os
import pickle
import pty
import select
import subprocess
import sys
from itertools import islice
from pathlib import Path

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from running import collect
from watching import DEADLINE

import headrace as hr
from headrace.formats import FixedLength, TextLines

DATA = Path(__file__).parents[1] / "data"


@pytest.fixture
def indexes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/headrace/indexes"


def shards(folder, sizes, compress=bytes):
    """Files of numbered lines."""
    folder.mkdir(exist_ok=True)
    numbers = map(b"%d\n".__mod__, range(sum(sizes)))
    for shard, size in enumerate(sizes):
        (folder / f"{shard:04}").write_bytes(compress(b"".join(islice(numbers, size))))
    return folder


def numbers(pipe, **options):
    return list(map(int, collect(pipe, **options)))


def python(code, *arguments, **options):
    return subprocess.Popen(
        [sys.executable, "-c", f"import sys, headrace as hr\n{code}", *arguments], **options
    )


def test_an_index_is_kept_and_is_rebuilt_when_its_file_changes(tmp_path, indexes):
    (path := tmp_path / "text").write_text("a\nb\n")
    assert len(TextLines(path)) == 2
    (index,), before = indexes.iterdir(), path.stat()
    saved = index.stat().st_ino
    assert list(TextLines(path)) == ["a", "b"] and index.stat().st_ino == saved
    path.write_text("abc\n")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert list(TextLines(path)) == ["abc"]
    assert list(indexes.iterdir()) == [index]


@pytest.mark.slow
def test_a_damaged_index_is_rebuilt(tmp_path, indexes):
    folder = shards(tmp_path / "data", [3])
    len(TextLines(folder))
    (index,) = indexes.iterdir()
    good = index.read_bytes()
    for at in range(len(good)):
        for damaged in (good[:at], good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :]):
            index.write_bytes(damaged)
            assert list(TextLines(folder)) == ["0", "1", "2"]
    assert index.read_bytes() == good


def test_index_files_are_in_format_version_1(tmp_path, indexes):
    (path := tmp_path / "text").write_bytes(gzip.compress(b"a\nbc\n")[:-1])
    len(TextLines(path))
    (index,) = indexes.iterdir()
    header, table = index.read_bytes().split(b"\n", 1)
    header = json.loads(header)
    assert (header["version"], header["shape"], header["damage"][0][0]) == (1, [3, 2], 2)
    assert list(memoryview(table[:-4]).cast("q")) == [0, 2, 2, 3, 5, 0]
    with pytest.raises(hr.FormatError, match="cut short"):  # Damage is remembered too.
        list(TextLines(path))


def test_no_cache_folder_is_needed_and_nothing_is_written_beside_the_data(tmp_path, monkeypatch):
    folder = shards(tmp_path / "data", [5, 5], gzip.compress)
    monkeypatch.setenv("XDG_CACHE_HOME", "/proc/version")
    assert sorted(numbers(hr.Pipeline(TextLines(folder)).shuffle())) == list(range(10))
    assert sorted(os.listdir(folder)) == ["0000", "0001"]


@pytest.mark.slow
def test_ranks_may_start_together(tmp_path, indexes):
    folder = shards(tmp_path / "data", [500] * 40)
    code = (
        "pipe = hr.Pipeline(hr.formats.TextLines(sys.argv[1])).shuffle()\n"
        "print(*pipe.shard(int(sys.argv[2]), 3, last='keep'))"
    )
    ranks = [python(code, folder, str(rank), stdout=subprocess.PIPE) for rank in range(3)]
    assert sorted(int(word) for rank in ranks for word in rank.communicate()[0].split()) == list(
        range(20_000)
    )
    assert len(list(indexes.iterdir())) == 40


def test_a_front_to_back_read_starts_without_an_index(tmp_path, indexes):
    folder = shards(tmp_path / "data", [400_000, 10, 10])
    assert next(iter(TextLines(folder))) == TextLines(folder)[0] == "0"
    with hr.Pipeline(TextLines(folder)).shard(1, 2).repeat().batch(2).open() as run:
        assert next(run) == ["1", "3"]
        state = run.state_dict()
    assert not indexes.exists()
    with hr.Pipeline(TextLines(folder)).shard(1, 2).repeat().batch(2).open(state=state) as run:
        assert next(run) == ["5", "7"]


_ARRANGEMENTS = st.one_of(
    st.tuples(st.sampled_from(["take", "skip"]), st.tuples(st.sampled_from([0, 3, 1030, 2500])), st.just({})),
    st.tuples(st.just("repeat"), st.tuples(st.integers(0, 2)), st.just({})),
    st.tuples(
        st.just("shard"),
        st.tuples(st.integers(0, 1), st.integers(2, 4)),
        st.fixed_dictionaries({"last": st.sampled_from(["pad", "drop", "keep"])}),
    ),
)


@pytest.mark.slow
@settings(max_examples=60)
@given(
    st.lists(st.sampled_from([0, 1, 2, 1023, 1024]), min_size=1, max_size=4),
    st.lists(_ARRANGEMENTS, max_size=3),
)
def test_finding_the_end_while_reading_changes_no_order_mask_or_cursor(tmp_path_factory, sizes, arrangements):
    def batches(source):
        pipe = hr.Pipeline(source)
        for name, arguments, keywords in arrangements:
            pipe = getattr(pipe, name)(*arguments, **keywords)
        with pipe.batch(100).open(workers=0) as run:
            return [(batch, run.mask.tolist(), run.epoch, run.state_dict()["cursor"]) for batch in run]

    folder = shards(tmp_path_factory.mktemp("data"), sizes)
    assert batches(TextLines(folder)) == batches(list(map(str, range(sum(sizes)))))


def test_a_half_indexed_source_pickles_and_works_in_workers(tmp_path, indexes, pool):
    source = TextLines(shards(tmp_path / "data", [200_000, 5], gzip.compress))
    assert source[3] == "3"
    assert pickle.loads(pickle.dumps(source))[200_001] == "200001"
    pipe = hr.Pipeline(source, on="process").skip(199_998)
    assert numbers(pipe, workers=pool) == list(range(199_998, 200_005))


def test_plain_files_shuffle_record_by_record(tmp_path):
    source = TextLines(shards(tmp_path / "data", [20] * 100))
    assert numbers(hr.Pipeline(source, seed=3).shuffle()) == numbers(
        hr.Pipeline(range(2000), seed=3).shuffle()
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "before",
    [
        lambda pipe: pipe,
        lambda pipe: pipe.skip(333),
        lambda pipe: pipe.sample([n * 7 % 2000 for n in range(1500)]),
    ],
    ids=["all", "skip", "sample"],
)
def test_compressed_files_shuffle_in_windows_of_files(tmp_path, before, pool):
    pipe = before(hr.Pipeline(TextLines(shards(tmp_path / "data", [20] * 100, gzip.compress))))
    both, wanted = numbers(pipe.shuffle().repeat(2)), sorted(numbers(pipe))
    first, second = both[: len(wanted)], both[len(wanted) :]
    assert sorted(first) == sorted(second) == wanted and first != second
    files = [number // 20 for number in first]
    assert max(len(set(files[:at]) & set(files[at:])) for at in range(0, len(files), 10)) <= 32
    assert len(set(files[:100])) > 20 and set(files[:100]) != {number // 20 for number in second[:100]}

    same = pipe.shuffle().repeat(2).map(int)
    with same.open(workers=pool) as run:
        assert list(islice(run, 700)) == both[:700]
        state = run.state_dict()
    assert numbers(same, state=state, memory_limit=20_000, join=False) == both[700:]


def test_the_block_shuffle_and_its_saved_states_never_change(tmp_path):
    saved = json.loads((DATA / "block_state_v1.json").read_text())
    stored = lambda data: gzip.compress(data, compresslevel=0)  # noqa: E731 - Its size is the same anywhere.
    source = TextLines(shards(tmp_path / "data", [1 + shard % 7 for shard in range(70)], stored))
    assert (
        numbers(hr.Pipeline(source, seed=5).shuffle().repeat(2), state=saved["state"])[:30] == saved["next"]
    )


@pytest.mark.slow
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_5000_shards_under_256_descriptors(tmp_path, compress):
    code = (
        "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))\n"
        "pipe = hr.Pipeline(hr.formats.TextLines(sys.argv[1]))\n"
        "assert list(map(int, pipe)) == sorted(map(int, pipe.shuffle())) == list(range(10_000))"
    )
    assert python(code, shards(tmp_path / "data", [2] * 5000, compress)).wait() == 0


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_closed_run_leaves_no_file_open(tmp_path, indexes, shuffled):
    source = TextLines(shards(tmp_path / "data", [300_000, 9, 9], gzip.compress))
    assert numbers(hr.Pipeline(range(1))) == [0]
    before = psutil.Process().num_fds()
    with (hr.Pipeline(source).shuffle() if shuffled else hr.Pipeline(source)).open(workers=2) as run:
        next(run)
    assert psutil.Process().num_fds() <= before + 1  # The run, which we still hold, maps its arena.


def test_a_state_or_a_cache_of_other_files_is_not_taken(tmp_path):
    folder = shards(tmp_path / "data", [5])
    with hr.Pipeline(TextLines(folder)).open() as run:
        state = run.state_dict()
    source, calls = TextLines(folder), tmp_path / "calls"

    def noted(line):
        with calls.open("a") as file:
            return file.write(line)

    for each in (source, source, TextLines(folder)):
        assert numbers(hr.Pipeline(each).map(noted).cache(tmp_path / "kept")) == [1] * 5
    assert len(list(tmp_path.glob("kept/*/*.segment"))) == 1
    assert sorted(calls.read_text()) == sorted("01234" * 3)  # The later runs only compare them.
    moved = folder.rename(tmp_path / "moved")
    assert numbers(hr.Pipeline(TextLines(moved)), state=state) == list(range(5))
    with pytest.raises(ValueError, match="does not fit"):
        numbers(hr.Pipeline(TextLines(shards(moved, [6]))), state=state)


@pytest.mark.slow
@pytest.mark.parametrize("terminal", [True, False])
def test_long_indexing_shows_progress_on_a_terminal_only(tmp_path, terminal):
    code = (
        "import time\n"
        "class Slow(hr.formats.TextLines):\n"
        "    def _find(self, contents):\n"
        "        return time.sleep(1.5) or sys.stdin.read() or super()._find(contents)\n"
        "len(Slow(sys.argv[1]))"
    )
    ours, theirs = pty.openpty() if terminal else os.pipe()
    wide = os.environ | {"TERM": "xterm", "COLUMNS": "200"}
    folder, shown = shards(tmp_path / "[red]", [3]), b""
    with python(code, folder, stdin=subprocess.PIPE, stderr=theirs, env=wide) as process:
        # Indexing lasts until stdin closes, so a busy machine cannot finish it before the bar is drawn.
        while terminal and b"Indexing" not in shown and select.select([ours], [], [], DEADLINE)[0]:
            shown += os.read(ours, 1 << 16)
    assert process.returncode == 0
    os.write(theirs, b".")
    assert (b"Indexing Slow(" in shown + os.read(ours, 1 << 16)) == terminal
    os.close(ours)
    os.close(theirs)


@pytest.mark.slow
def test_forked_processes_share_a_file_that_is_half_inflated(tmp_path):
    code = (
        "import os\n"
        "source = hr.formats.FixedLength(sys.argv[1], 7)\n"
        "source[0]\n"
        "if os.fork() == 0:\n"
        "    source[100_000]\n"
        "    os._exit(0)\n"
        "os.wait()\n"
        "assert all(int(source[n].tobytes()) == n for n in range(0, 200_000, 999))"
    )
    (path := tmp_path / "data").write_bytes(gzip.compress(b"".join(b"%7d" % n for n in range(200_000)), 1))
    assert python(code, path).wait() == 0


_STUCK = (
    "import os, signal, threading\n"
    "scanning, parent = threading.Event(), os.getpid()\n"
    "class Stuck(hr.formats.TextLines):\n"
    "    def _find(self, contents):\n"
    "        if os.getpid() == parent: scanning.set(), threading.Event().wait()\n"
    "        return super()._find(contents)\n"
    "source = Stuck(sys.argv[1])\n"
    "signal.alarm(30)\n"
    "threading.Thread(target=len, args=[source], daemon=True).start()\n"
    "scanning.wait()\n"
)


@pytest.mark.slow
def test_indexing_holds_up_neither_a_forked_process_nor_the_exit(tmp_path):
    code = f"{_STUCK}if os.fork() == 0: signal.alarm(30), os._exit(len(source))\nprint(os.wait()[1] >> 8)"
    process = python(code, shards(tmp_path / "data", [3, 4]), stdout=subprocess.PIPE)
    assert (process.communicate()[0], process.returncode) == (b"7\n", 0)


def test_inflating_goes_on_after_a_failure_that_has_passed(tmp_path):
    (folder := tmp_path / "mount").mkdir()
    (path := folder / "data").write_bytes(gzip.compress(data := os.urandom(1 << 20), 0))
    source = FixedLength(path, 1024)
    assert source[0].tobytes() == data[:1024]
    folder.rename(tmp_path / "away")
    with pytest.raises(FileNotFoundError):
        source[-1]
    (tmp_path / "away").rename(folder)
    assert source[-1].tobytes() == data[-1024:]


def test_a_subclass_has_its_own_items_and_length_however_it_is_read(tmp_path):
    class Negated(TextLines):
        def __getitem__(self, index):
            return -int(super().__getitem__(index))

    class Half(TextLines):
        def __len__(self):
            return super().__len__() // 2

    folder = shards(tmp_path / "data", [2000, 2000])
    assert list(Negated(folder)) == numbers(hr.Pipeline(Negated(folder))) == [-n for n in range(4000)]
    assert list(map(int, Half(folder))) == numbers(hr.Pipeline(Half(folder))) == list(range(2000))
    many = Half(shards(tmp_path / "many", [2] * 100, gzip.compress))
    assert sorted(numbers(hr.Pipeline(many).shuffle())) == list(range(100))


@pytest.mark.slow
@pytest.mark.parametrize(("files", "compress"), [(1, bytes), (1, gzip.compress), (3, gzip.compress)])
def test_an_index_far_larger_than_its_files_is_refused(tmp_path, files, compress):
    (folder := tmp_path / "data").mkdir()
    for number in range(files):
        (folder / str(number)).write_bytes(compress(b"\n" * (20_000_000 // files)))
    with pytest.raises(hr.FormatError, match=r"data.* past the limit for an index"):
        len(TextLines(folder))
