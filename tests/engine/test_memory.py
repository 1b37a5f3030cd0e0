"""Memory is bounded, shared, and never reused under a batch that someone holds."""

import io
import itertools
import json
import operator
import os
import threading
import time
import weakref
from contextlib import suppress

import numpy as np
import psutil
import pytest
from PIL import Image
from running import collect
from watching import at_rest, eventually, marker, marks, output_of, segments, soon

import headrace as hr
from headrace import formats
from headrace import transforms as T

MB = 1 << 20
TINY = 20_000


def private_bytes(_=None):
    """Of this process, without the files that it maps."""
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("RssAnon"))


def shared_bytes(kind):
    """The pages that exist in this process's files of shared memory."""
    sizes = {}
    for number in os.listdir("/proc/self/fd"):
        # A file that is being sent to a worker has a second descriptor, which may close at any moment.
        with suppress(FileNotFoundError):
            if f"memfd:headrace-{kind}" in os.readlink(path := f"/proc/self/fd/{number}"):
                status = os.stat(path)
                if f"memfd:headrace-{kind}" in os.readlink(path):  # Its number has not been reused.
                    sizes[status.st_ino] = status.st_blocks * 512
    return sum(sizes.values())


# A stream's first items are admitted before it is known what they turn into, and may fill the budget twice.
@pytest.mark.parametrize(("kind", "most_batches"), [("indexed", 10), ("stream", 16)])
def test_work_stops_while_the_consumer_pauses(pool, tmp_path, kind, most_batches):
    mark = marker(tmp_path)
    source = range(10**6) if kind == "indexed" else iter(range(10**6))
    pipe = hr.Pipeline(source).map(lambda number: np.full(MB, mark(number), np.uint8)).batch(8)
    with pipe.open(workers=pool) as run:
        for _ in range(10):
            next(run)
        assert at_rest(lambda: len(marks(tmp_path))) <= 8 * (10 + most_batches)
        assert shared_bytes("arena") <= 8 * MB * (most_batches + 2)


def test_a_burst_after_a_lull_is_not_all_worked_on_at_once(pool, tmp_path):
    mark, more = marker(tmp_path), threading.Event()

    async def bursting():
        for number in range(10**6):
            if number == 85:  # The chunks have grown by now, while nothing was known to be heavy.
                await soon(more.is_set)
            yield number

    pipe = hr.Pipeline(bursting).map(lambda number: np.full(MB, mark(number), np.uint8)).batch(8)
    with pipe.open(workers=pool) as run:
        for _ in range(10):
            next(run)
        more.set()
        eventually(lambda: len(marks(tmp_path)) > 85)
        assert at_rest(lambda: len(marks(tmp_path))) <= 8 * (10 + 16)


@pytest.mark.slow
def test_buffers_are_reused(pool):
    pipe = hr.Pipeline(range(1200)).map(lambda number: np.full(MB // 8, number)).batch(8)
    with pipe.open(workers=pool) as run:
        assert len({batch.ctypes.data for batch in run}) <= 14


@pytest.mark.parametrize("shape", ["plain", "mapped batches", "repeated", "samples"])
def test_the_engine_lets_go_of_what_it_has_delivered(pool, shape):
    def owner(array):
        while isinstance(array, np.ndarray) and array.base is not None:
            array = array.base
        return weakref.ref(array)

    more = threading.Event()

    def stalling():
        yield from range(8)
        more.wait()

    pipe = hr.Pipeline(stalling).map(lambda number: np.full(MB // 8, number))
    pipe = {
        "plain": pipe.batch(4),
        "mapped batches": pipe.batch(4).map(lambda batch: batch, on="thread"),
        "repeated": pipe.batch(4).filter(len, on="thread").repeat(2),
        "samples": pipe,
    }[shape]
    with pipe.open(workers=pool) as run:
        try:
            owners = [owner(next(run)) for _ in range(8 if shape == "samples" else 2)]
            eventually(lambda: all(alive() is None for alive in owners), 5)
        finally:
            more.set()


@pytest.mark.slow
@pytest.mark.parametrize("where", ["process", "thread", "loop", "inline", "stream", "reader"])
def test_memory_limit_holds_when_tiny_samples_turn_huge(pool, tmp_path, where):
    mark = marker(tmp_path)

    def make(number):
        return number if number < TINY else np.full(MB, mark(number) or 1, np.uint8)

    class Records(formats.Source):
        def __len__(self):
            return 10**6

        def locate(self, ids):
            return [("nowhere", number, 0) for number in ids.tolist()]

        def read(self, extents):
            return [make(number) for _, number, _ in extents]

        def parse(self, records, ids):
            return list(records)

    if where == "reader":
        pipe = hr.Pipeline(Records())
    elif where == "stream":
        pipe = hr.Pipeline(map(make, range(10**6)))
    else:
        pipe = hr.Pipeline(range(10**6)).map(
            make, on="process" if where == "inline" else where, concurrency=2
        )
    with pipe.open(workers=0 if where == "inline" else pool, memory_limit=16 * MB) as run:
        assert [next(run) for _ in range(TINY)] == list(range(TINY))
        ahead = [at_rest(lambda: len(marks(tmp_path)))]
        for delivered, _ in enumerate(itertools.islice(run, 200), 1):
            assert run.ids.tolist() == [TINY + delivered - 1]
            ahead.append(len(marks(tmp_path)) - delivered)
    assert delivered == 200
    assert max(ahead) <= 32


@pytest.mark.slow
@pytest.mark.parametrize("on", ["process", "thread"])
@pytest.mark.parametrize("limit", [1, 300_000])
def test_memory_limit_does_not_change_the_output(pool, on, limit):
    def count(sample):
        sample["calls"] += 1
        return sample

    def inflate(sample, rng):
        if sample["number"] % 50 == 7:
            raise KeyError
        size = 100_000 if sample["number"] > 200 and rng.random() < 0.3 else 1
        return {**sample, "blob": rng.bytes(size), "row": np.full(2000, sample["number"])}

    samples = [{"number": number, "calls": 0} for number in range(400)]
    pipe = hr.Pipeline(samples).map(count, on=on).filter(lambda sample: sample["number"] % 3, on=on)
    pipe = pipe.map(inflate, on=on, rng=True).batch(16)

    def contents(**options):
        with pipe.open(workers=pool, on_error="skip", **options) as run:
            return [
                (
                    batch.ids.tolist(),
                    batch["calls"].tolist(),
                    batch["blob"],
                    batch["row"].tobytes(),
                    run.state_dict(),
                )
                for batch in run
            ]

    assert contents(memory_limit=limit) == contents()


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("limit", [1, 200_000])
def test_a_tight_limit_stalls_no_kind_of_stage(pool, stream, limit):
    async def echo(items):
        async for item in items:
            yield item

    def grow(number):
        return bytes(50_000 if number % 7 == 0 else number)

    pipe = hr.Pipeline((lambda: range(60)) if stream else range(60)).flat_map(lambda n: [n] * (n % 3))
    pipe = pipe.map(grow).shuffle(5).stage(echo).map(lambda blob: 2 * blob, on="thread").batch(4)
    pipe = pipe.map(lambda blobs: list(map(len, blobs))).repeat(3)
    assert list(pipe.open(workers=pool, memory_limit=limit)) == list(pipe.open(workers=pool))


@pytest.mark.slow
def test_kept_batches_stay_intact_with_few_descriptors(tmp_path):
    source = """
        import resource
        import numpy as np
        import headrace as hr

        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        pipe = hr.Pipeline(range(10_000)).map(lambda number: np.full(2048, number)).batch(2)
        kept = [batch[1, ::2] for batch in pipe.open(workers=1)]
        print(len(kept), all((view == 2 * index + 1).all() for index, view in enumerate(kept)))
    """
    assert output_of(tmp_path, source) == "5000 True\n"


def test_a_kept_batch_holds_only_its_own_pages(pool):
    def resident():
        spans = {f"{span.start:x}-{span.stop:x}" for span in segments() if kept.ctypes.data in span}
        return sum(area.rss for area in psutil.Process().memory_maps(grouped=False) if area.addr in spans)

    batches = list(hr.Pipeline(range(40)).map(lambda number: np.full(MB // 8, number)).open(workers=pool))
    assert [batch.mean() for batch in batches] == list(range(40))
    kept = batches[17]
    del batches
    eventually(lambda: resident() <= 2 * MB)
    assert (kept == 17).all()
    [addresses] = [span for span in segments() if kept.ctypes.data in span]
    assert len(addresses) < 100 * MB


def test_dev_shm_is_not_used(pool):
    def files_used(_):
        process = psutil.Process()
        return [area.path for area in process.memory_maps()] + [file.path for file in process.open_files()]

    before = set(files_used(None))
    with hr.Pipeline(range(8)).map(lambda _: (np.ones(MB), files_used(_))).batch(4).open(workers=pool) as run:
        paths = [path for _, samples in itertools.islice(run, 2) for paths in samples for path in paths]
        assert any("memfd:headrace-arena" in path for path in paths)
        assert not [path for path in {*paths, *files_used(None)} - before if path.startswith("/dev/shm")]


def test_a_data_sets_array_is_shared_by_the_workers(pool):
    class Table:
        def __init__(self):
            self.rows = np.ones((400, MB), np.uint8)

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, index):
            return int(self.rows[index, ::4096].sum()), private_bytes()

    before = max(hr.Pipeline(range(200)).map(private_bytes).open(workers=pool))
    with hr.Pipeline(Table()).open(workers=pool) as run:
        assert 400 * MB <= shared_bytes("program") < 410 * MB
        totals, private = zip(*run, strict=True)
    assert set(totals) == {256}
    assert max(private) < before + 40 * MB


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["list", "ImageList"])
def test_a_long_list_costs_a_worker_no_private_memory(tmp_path, kind):
    (tmp_path / "photograph-with-a-long-name.jpg").write_bytes(b"x")

    def cost(count):
        lines = [f"photograph-with-a-long-name.jpg {label}" for label in range(count)]
        (tmp_path / f"{count}.txt").write_text("\n".join(lines))
        source = lines if kind == "list" else formats.ImageList(tmp_path / f"{count}.txt")
        return max(hr.Pipeline(source).shuffle().take(500).map(private_bytes).open(workers=pool))

    with hr.Pool(1) as pool:
        short = cost(500)
        assert cost(400_000) < short + 4 * MB


def test_the_few_samples_that_a_filter_keeps_do_not_hold_their_chunks():
    rows = hr.formats.Arrays(x=np.zeros((20_000, 256), np.uint8), n=np.arange(20_000))
    kept = list(hr.Pipeline(rows).filter(lambda sample: sample["n"] % 1000 == 999, on="thread"))
    assert len(kept) == 20
    assert all(sample["x"].base is None or sample["x"].base.nbytes < 1024 for sample in kept)


def test_a_kept_batch_of_threads_holds_only_its_own_pages():
    pipe = hr.Pipeline(range(200)).map(lambda number: np.full(MB // 8, number), on="thread").batch(2)
    batches = list(pipe.open(workers=2))
    kept, with_all = batches[17], private_bytes()
    del batches
    eventually(lambda: private_bytes() <= with_all - 190 * MB)
    assert (kept.T == [34, 35]).all()


@pytest.mark.slow
@pytest.mark.parametrize("built_ins", [(), (T.RandomFlip(p=0),)], ids=["records", "transformed"])
def test_a_sample_that_a_workers_function_keeps_stays_intact(tmp_path, pool, built_ins):
    (np.arange(300) % 10).astype(np.uint8).repeat(100 * 3073).tofile(tmp_path / "data")
    kept = []

    def all_intact(sample):
        if not kept or kept[-1][1] != sample["label"]:
            kept.append((sample["image"], sample["label"]))
        return all(image[0, 0, 0] == label for image, label in kept[-30:])

    pipe = hr.Pipeline(formats.Cifar10(tmp_path / "data")).map(*built_ins, all_intact).batch(700)
    assert np.concatenate(list(pipe.open(workers=pool))).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "where",
    [
        "process",
        "thread",
        "loop",
        "inline",
        "Dataset",
        "flat_map",
        "stream",
        "stage",
        "second step",
        "batches",
    ],
)
def test_by_default_a_jump_in_size_holds_little(pool, tmp_path, where):
    mark, numbers = marker(tmp_path), range(TINY + 600)

    def make(number):
        if number >= TINY:
            mark(number)
        return np.full(8 if number < TINY else MB, number % 251, np.uint8)

    class Clips:
        def __len__(self):
            return len(numbers)

        def __getitem__(self, number):
            return make(number)

    async def stage(items):
        async for number in items:
            yield make(number)

    source = hr.Pipeline(numbers)
    pipe = {
        "inline": lambda: source.map(make),
        "Dataset": lambda: hr.Pipeline(Clips()),
        "flat_map": lambda: source.flat_map(lambda number: [make(number)]),
        "stream": lambda: hr.Pipeline(map(make, numbers)),
        "stage": lambda: source.stage(stage),
        "second step": lambda: hr.Pipeline([number] for number in numbers).map(list.pop, make, on="thread"),
        "batches": lambda: source.batch(1).map(lambda batch: make(batch.item())),
    }.get(where, lambda: source.map(make, on=where))()
    with pipe.open(workers=0 if where == "inline" else pool) as run:
        firsts = [sample[0] for sample in itertools.islice(run, TINY + 1)]
        assert at_rest(lambda: len(marks(tmp_path))) <= 250
        firsts += [sample[0] for sample in run]
    assert firsts == [number % 251 for number in numbers]


def most_at_once(pipe, folder, tiny, large):
    """Of the large items, which follow the tiny ones, the most that came in one chunk."""
    with pipe.open(workers=2, trace=folder / "trace.json") as run:
        assert [run.ids.item() for _ in run] == list(range(tiny + large))
    events = json.loads((folder / "trace.json").read_text())
    counts = [event["args"]["items"] for event in events if event["name"] == "waiting for data"]
    assert sum(counts) == tiny + large
    return np.minimum(counts, np.cumsum(counts) - tiny).max()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["TFRecord", "HDF5", "Files", "ImageFolder", "list", "cache", "recording"])
def test_by_default_large_records_after_tiny_ones_are_read_a_few_at_a_time(tmp_path, kind):
    records, path = [b"tiny"] * 1000 + [bytes(MB)] * 150, tmp_path / "data"
    if kind == "TFRecord":
        with formats.TFRecordWriter(path) as writer:
            for record in records:
                writer.write(record)
        pipe = hr.Pipeline(formats.TFRecord(path))
    elif kind == "HDF5":
        with formats.HDF5Writer(path) as writer:
            writer.write({"x": records})
        pipe = hr.Pipeline(formats.HDF5(path, ["x"]))
    elif kind in ("Files", "ImageFolder"):
        (path / "class").mkdir(parents=True)
        for number, record in enumerate(records):
            with open(path / "class" / f"{number:04}.jpg", "wb") as file:
                file.truncate(len(record))
        pipe = hr.Pipeline(getattr(formats, kind)(path))
    elif kind == "list":
        pipe = hr.Pipeline(records)
    else:
        source = hr.Pipeline((lambda: records) if kind == "recording" else records)
        collect(pipe := source.map(bytearray, on="thread").cache(path))
    assert most_at_once(pipe, tmp_path, 1000, 150) <= 70


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in ["JPEG", "PNG", "GIF", "WEBP", "AVIF", "JPEG2000"]),
        ("WEBP", {"lossless": True}),
        ("WEBP", {"exif": b"Exif\0\0II*\0"}),
        ("TIFF", {"compression": "tiff_adobe_deflate"}),
    ],
)
def test_by_default_large_images_after_tiny_ones_are_decoded_a_few_at_a_time(tmp_path, kind, options):
    def encoded(size):
        Image.new("RGB", size).save(file := io.BytesIO(), kind, **options)
        return file.getvalue()

    pipe = hr.Pipeline([encoded((8, 8))] * 100 + [encoded((1500, 1400))] * 16).map(T.DecodeImage())
    assert most_at_once(pipe, tmp_path, 100, 16) <= 11


@pytest.mark.slow
@pytest.mark.parametrize("on", ["thread", "loop", "inline", "process"])
@pytest.mark.parametrize("limit", [None, 2 * MB])
def test_one_worker_gets_its_samples_in_order_though_chunks_are_cut(pool, on, limit):
    seen = []

    def count(number):
        seen.append(number)
        return len(seen), np.empty(MB if number % 1000 >= 960 else 1, np.uint8)

    pipe = hr.Pipeline(range(3000)).map(count, on=None if on == "inline" else on, concurrency=1)
    with pipe.open(workers={"inline": 0, "process": 1}.get(on, pool), memory_limit=limit) as run:
        counts = [sample[0] for sample in run]
    assert np.diff(counts).tolist() == [1] * 2999


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_on_threads_no_function_sees_a_sample_twice_wherever_chunks_are_cut(seed):
    sizes = np.random.default_rng(seed).choice([1, 3 * MB], (3, 1500), p=[0.98, 0.02])

    def step(index):
        def function(sample):
            sample["steps"] += [index]
            return sample | {"blob": np.empty(sizes[index, sample["number"]], np.uint8)}

        return function

    pipe = hr.Pipeline({"number": number, "steps": []} for number in range(1500)).map(step(0), on="thread")
    pipe = pipe.filter(lambda sample: sample["number"] % 7, on="thread").map(step(1), step(2), on="thread")
    with pipe.open(workers=1 + seed % 2, memory_limit=[None, 30 * MB, MB][seed % 3]) as run:
        found = [(sample["number"], sample["steps"], run.ids.item()) for sample in run]
    assert found == [(number, [0, 1, 2], number) for number in range(1500) if number % 7]


def test_a_sample_that_holds_itself_can_be_weighed():
    def knot(number):
        (sample := [number]).append(sample)
        return sample

    assert collect(hr.Pipeline(range(5)).map(knot, operator.itemgetter(0), on="thread")) == [*range(5)]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["no locate", "own read", "Hugging Face"])
def test_by_default_sources_of_unknown_sizes_are_read_a_few_rows_at_a_time(tmp_path, kind):
    records = [b"tiny"] * 12_000 + [bytes(MB // 16)] * 3000

    class Parsing(formats.Source):
        def __len__(self):
            return len(records)

        def parse(self, _, ids):
            return {"id": ids, "data": [bytearray(records[id]) for id in ids]}

    class Reading(Parsing):
        def locate(self, ids):
            return [formats.Extent("memory", id) for id in ids.tolist()]

        def read(self, extents):
            return [bytearray(records[extent.offset]) for extent in extents]

        def parse(self, found, ids):
            return found

    if kind == "Hugging Face":
        source = pytest.importorskip("datasets").Dataset.from_dict({"data": records})
    else:
        source = Parsing() if kind == "no locate" else Reading()
    assert most_at_once(hr.Pipeline(source, on="thread"), tmp_path, 12_000, 3000) <= 1500


def test_a_source_whose_calls_have_a_fixed_cost_is_still_asked_for_many_rows():
    asked = []

    class RowGroups(formats.Source):
        def __len__(self):
            return 20_000

        def parse(self, _, ids):
            asked.append(len(ids))
            time.sleep(0.002)
            return ids

    assert np.concatenate(collect(hr.Pipeline(RowGroups()).batch(1000), 0)).tolist() == [*range(20_000)]
    assert max(asked) > 128
