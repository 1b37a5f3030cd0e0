"""`on="ray"` on a real cluster of two nodes. Run `.ci/test-ray`, which gives Ray no network but loopback."""

import asyncio
import json
import os
import pickle
import random
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from watching import eventually

import headrace as hr
from headrace import formats
from headrace import transforms as T

if [name for _, name in socket.if_nameindex()] != ["lo"] or os.environ.get("RAY_USAGE_STATS_ENABLED") != "0":
    pytest.skip("Ray would probe the network. Run .ci/test-ray instead", allow_module_level=True)

import ray
from ray.cluster_utils import Cluster
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

pytestmark = pytest.mark.slow

MANUAL = Path(__file__).parents[2] / "docs/scaling.md"
NODE = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "include_dashboard": False}
# Ray's defaults take 20 s to notice that a node has gone.
WATCHFUL = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 200}
OWN_VIEW = Path("/proc/self/cwd")  # One path, at which the nodes and the driver see different folders.

until = partial(eventually, seconds=60, pause=0.05)


@pytest.fixture(scope="module")
def nodes_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("nodes")


@pytest.fixture(scope="module")
def cluster(nodes_folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(nodes_folder)
        cluster = Cluster(initialize_head=True, head_node_args=NODE | {"_system_config": WATCHFUL})
        cluster.add_node(**NODE)
    ray.init(cluster.address, _node_ip_address="127.0.0.1", log_to_driver=False)
    yield cluster
    ray.shutdown()
    cluster.shutdown()


@pytest.fixture(autouse=True)
def leaves_no_actor(cluster):
    yield
    if ray.is_initialized():
        until(lambda: free_cpus() == ray.cluster_resources()["CPU"])


def free_cpus():
    return ray.available_resources().get("CPU", 0)


def frozen(batch):
    arrays = {name: (value.dtype.str, value.shape, value.tobytes()) for name, value in batch.items()}
    return arrays, batch.ids.tolist(), batch.mask.tolist(), batch.epoch


def local(pipe, **options):
    return [frozen(batch) for batch in pipe.open(workers=0, **options)]


def noisy():
    """A closure, so that an actor need not import this module, and pytest with it."""

    def function(number, rng):
        image = np.random.randint(0, 256, (64, 64, 3), np.uint8)
        return {"image": image, "own": rng.random(), "global": random.random(), "number": number}

    return function


def test_the_batches_stats_trace_and_state_are_those_of_a_local_run(tmp_path, pool):
    def pipe(on):
        numbers = hr.Pipeline(range(300), seed=5).shuffle().filter(lambda n: random.random() < 0.9, on=on)
        twice = numbers.flat_map(lambda n: [n, -n], on=on).map(noisy(), on=on, rng=True)
        return twice.map(T.RandomCrop(48)).batch(32, last="pad").to_device("cpu")

    expected = [frozen(batch) for batch in pipe("process").open(workers=pool)]
    assert "in Ray actors, 2 at once" in pipe("ray").explain()
    started = time.perf_counter()
    with pipe("ray").open(trace=tmp_path / "trace.json") as run:
        batches = list(islice(run, 5))
        state, stats = run.state_dict(), run.stats()
    assert list(map(frozen, batches)) == expected[:5]
    assert all(column.flags.writeable for batch in batches for column in batch.values())
    assert next(stage for stage in stats.stages if stage.name == "transformer(function)").items >= 160
    spans = [event for event in json.loads((tmp_path / "trace.json").read_text()) if event["ph"] == "X"]
    assert "transformer(function)" in {span["name"] for span in spans}
    assert all(started < span["ts"] / 1e6 < time.perf_counter() for span in spans)

    async def resumed():
        async with pipe("ray").open(state=state, memory_limit=1 << 20) as run:
            return [frozen(batch) async for batch in run]

    assert asyncio.run(resumed()) == expected[5:]


def test_a_slow_consumer_holds_the_actors_back_and_surplus_actors_hold_up_nothing(tmp_path):
    def mark(number):
        (tmp_path / str(number)).touch()
        return np.full(1 << 20, number % 256, np.uint8)

    with hr.Pipeline(range(10_000)).map(mark, on="ray", concurrency=3).batch(2).open() as run:
        assert [batch[:, 0].tolist() for batch in islice(run, 20)] == [[n, n + 1] for n in range(0, 40, 2)]
        until(lambda: run.stats().stages[0].blocked_seconds > 3 * run.stats().stages[2].busy_seconds)
        assert len(list(tmp_path.iterdir())) < 150


def test_bad_samples_crashes_and_hangs(tmp_path):
    def fragile(number):
        with open(tmp_path / str(number), "a") as tries:
            first = tries.tell() == 0
            tries.write("x")
        if number == 3:
            raise KeyError("no label")
        if number == 11:
            os.kill(os.getpid(), signal.SIGKILL)
        if number == 20 and first:
            re.match("(a*)*b", "a" * 99)  # It holds the GIL, so the actor cannot say that it is stuck.
        return number

    with hr.Pipeline(range(30)).map(fragile, on="ray").open(on_error="skip", timeout=1) as run:
        assert list(run) == [number for number in range(30) if number not in (3, 11)]
    raised, fatal = run.errors
    assert (raised.key, type(raised.__cause__)) == (3, KeyError)
    assert (fatal.key, fatal.stage) == (11, "transformer(fragile)")
    assert "cost 3 workers" in str(fatal)
    assert (tmp_path / "11").read_text() == "xxx"
    assert not list(Path(tempfile.gettempdir()).glob("headrace-actor-*"))


def test_actors_read_a_source_that_they_share(tmp_path):
    (tmp_path / "records").write_bytes(np.random.default_rng(0).bytes(100 * 50))

    def pipe(on):
        source = hr.Pipeline(formats.FixedLength(tmp_path / "records", 50), on=on).shuffle()
        parse = lambda record: {"row": np.frombuffer(pickle.dumps(record), np.uint8)}  # noqa: E731
        return source.map(parse, on="ray", concurrency=1).batch(16)

    assert [frozen(batch) for batch in pipe("ray")] == local(pipe(None))


def test_a_disk_cache_notices_the_files_and_draws_of_actors(tmp_path, caplog):
    def write(value):
        Image.new("L", (2, 2), value).save(tmp_path / "101.png")

    def run(seed, rare=0):
        def read(n):
            import cv2

            if n == 101:  # The cache does not compare this sample.
                return random.random() if rare else int(cv2.imread(f"{root}/{n}.png")[0, 0, 0])
            return n

        return list(hr.Pipeline(range(200), seed=seed).map(read, on="ray").cache(tmp_path / "cache"))

    root = str(tmp_path)
    write(1)
    assert run(seed=0) == [*range(101), 1, *range(102, 200)]
    segments = list(tmp_path.glob("cache/*/*.segment"))
    assert run(seed=1)[101] == 1 and list(tmp_path.glob("cache/*/*.segment")) == segments
    write(2)
    assert run(seed=1)[101] == 2 and "101.png, which its steps read, has changed" in caplog.text
    assert run(seed=0, rare=1)[101] != run(seed=1, rare=1)[101]


def test_actors_read_urls(tmp_path):
    pytest.importorskip("obstore")
    (tmp_path / "lines").write_text("".join(f"line {number}\n" for number in range(50)))
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        source = formats.TextLines(f"http://127.0.0.1:{server.server_port}/lines")
        pipe = hr.Pipeline(source, on="ray").shuffle().map(str.upper, on="ray", concurrency=1)
        assert "in Ray actors, 1 at once: reader" in " ".join(pipe.explain().split())
        lines = list(pipe)
        server.shutdown()
    here = hr.Pipeline(formats.TextLines(tmp_path / "lines")).shuffle().map(str.upper)
    assert lines == list(here.open(workers=0))


def test_the_manuals_example(cluster, tmp_path):
    (code,) = re.findall(r"```py\n(.*?)```", MANUAL.read_text().partition("\n## Ray\n")[2], re.DOTALL)
    (folder := tmp_path / "photos" / "cat").mkdir(parents=True)
    for index in range(70):
        Image.new("RGB", (64, 48), (index, 100, 200)).save(folder / f"{index}.jpg")
    variables = os.environ | {"RAY_ADDRESS": cluster.address}
    shown = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=variables, text=True)
    assert code.rpartition("# ")[2].strip() in shown.splitlines()


@pytest.fixture
def unshared(tmp_path, nodes_folder, monkeypatch):
    """The nodes lack `missing`, and their `other` has the size and date of ours, but not its bytes."""
    monkeypatch.chdir(tmp_path)
    for name in ("missing", "other"):
        Path(name).write_bytes(b"ours")
    (nodes_folder / "other").write_bytes(b"else")
    shutil.copystat("other", nodes_folder / "other")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda: formats.Files(OWN_VIEW / "missing"), "missing cannot be read on the Ray node"),
        (lambda: formats.FixedLength(OWN_VIEW / "other", 2), "other is another file"),
    ],
)
def test_files_that_a_node_does_not_share_end_the_run(unshared, source, message):
    pipe = hr.Pipeline(source(), on="ray").map(len, on="ray", concurrency=1)
    with pytest.raises(hr.Error, match=message):
        next(iter(pipe.open(on_error="skip")))


def test_by_default_files_are_read_here_and_one_that_a_function_misses_is_no_bad_sample(unshared):
    def look(sample):
        return Path(sample["path"]).read_bytes() if sample["path"].endswith("missing") else sample["data"]

    pipe = hr.Pipeline(formats.Files([OWN_VIEW / "other", OWN_VIEW / "missing"]))
    with pipe.map(look, on="ray", concurrency=1).open(on_error="skip") as run:
        assert next(run) == b"ours"
        with pytest.raises(hr.Error, match="missing cannot be read on the Ray node"):
            next(run)


def test_actors_have_the_users_modules_as_the_driver_does(tmp_path, monkeypatch):
    source = "SIZE = 1\nclass Item:\n    def size(self): return SIZE\n"
    (file := tmp_path / "only_here.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("A_SETTING", "set")
    import only_here

    file.unlink()
    only_here.SIZE = 5
    pipe = hr.Pipeline(lambda: [only_here.Item()] * 3)
    pipe = pipe.map(lambda item: (item, item.size(), os.environ["A_SETTING"]), on="ray")
    assert [(type(item), *rest) for item, *rest in pipe] == [(only_here.Item, 5, "set")] * 3


@pytest.mark.parametrize("bundles", [1, 2], ids=["none to spare", "the whole cluster"])
def test_a_caller_in_a_placement_group_finds_a_cpu_outside_it_or_in_it(bundles):
    @ray.remote(num_cpus=1)
    class Trial:
        def train(self):
            os.environ["HEADRACE_RAY_WAIT"] = "20"
            return list(hr.Pipeline(range(-3, 0)).map(abs, on="ray", concurrency=1))

    group = ray.util.placement_group([{"CPU": 1}] * bundles)
    inside = PlacementGroupSchedulingStrategy(group, 0, placement_group_capture_child_tasks=True)
    try:
        trial = Trial.options(scheduling_strategy=inside).remote()
        assert ray.get(trial.train.remote()) == [3, 2, 1]
    finally:
        ray.util.remove_placement_group(group)


def test_a_full_cluster_is_an_error_and_a_killed_driver_frees_its_actors(cluster, monkeypatch):
    script = f"""if True:
        import ray, headrace as hr
        ray.init({cluster.address!r}, _node_ip_address="127.0.0.1", log_to_driver=False)
        with hr.Pipeline(range(9)).map(abs, on="ray").repeat().open() as run:
            print(next(run), flush=True)
            input()
    """
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        try:
            assert other.stdout.readline() == b"0\n"
            until(lambda: free_cpus() == 0)
            monkeypatch.setenv("HEADRACE_RAY_WAIT", "0.3")
            with pytest.raises(hr.Error, match="no room for an actor"):
                list(hr.Pipeline(range(3)).map(abs, on="ray"))
        finally:
            other.kill()


def test_losing_a_node_in_the_middle_of_a_chunk_changes_no_batch(cluster, tmp_path):
    (node,) = cluster.worker_nodes
    doomed, draw = node.node_id, noisy()

    def work(number, rng):
        if ray.get_runtime_context().get_node_id() == doomed:
            (tmp_path / "stuck").touch()
            signal.pause()
        return draw(number, rng)

    def remove_once_stuck():
        until((tmp_path / "stuck").exists)
        cluster.remove_node(node, allow_graceful=False)

    pipe = hr.Pipeline(range(64)).shuffle().map(work, on="ray", rng=True).batch(8).repeat()
    with ThreadPoolExecutor(1) as threads, pipe.open() as run:
        removal, batches = threads.submit(remove_once_stuck), []
        while not removal.done():
            batches.append(frozen(next(run)))
        removal.result()
        batches += map(frozen, islice(run, 24))
    assert batches == local(pipe.take(len(batches)))


def test_disconnecting_under_a_run_is_an_error_and_starts_no_cluster():
    with hr.Pipeline(range(9)).map(abs, on="ray").repeat().open() as run:
        next(run)
        ray.shutdown()
        with pytest.raises(hr.Error, match="needs a connection"):
            list(run)
    assert not ray.is_initialized()
