"""A Net: its choice of layers, its lifetime, its state, and the layers that users supply."""

import asyncio
import gc
import json
import queue
import runpy
import sys
import threading
import warnings
from dataclasses import dataclass
from pathlib import Path

import anyio
import numpy as np
import psutil
import pytest
from caffe_nets import COUNT, PLANES, folder, forwards, layer, net_of, source_layer  # noqa: F401
from numpy.testing import assert_array_equal, assert_equal
from thread_device import ThreadDevice

import headrace as hr
from headrace import caffe

pytestmark = pytest.mark.usefixtures("folder")

ROOT = Path(__file__).parents[2]
RANDOM = "crop_size: 4 mirror: true"
NOISE = 'dummy_data_param { shape { dim: 2 } data_filler { type: "uniform" } }'
EVERY_KIND = (
    'input: "given" input_shape { dim: 2 }'
    + source_layer("Data", "", RANDOM, tops="d dl")
    + source_layer("ImageData", "shuffle: true rand_skip: 3", RANDOM, tops="i il")
    + source_layer("WindowData", "fg_fraction: 0.5", RANDOM, 64, tops="w wl")
    + source_layer("HDF5Data", "shuffle: true")
    + layer("DummyData", NOISE, "noise")
    + layer("MemoryData", "memory_data_param { batch_size: 2 channels: 3 height: 6 width: 7 }", "m ml")
    + layer("Fork", "", "fed")
)


def every_kind(**options):
    net = net_of(EVERY_KIND, sources={"Fork": hr.Pipeline(np.arange(5)).shuffle().batch(2)}, **options)
    net.set_input_arrays(PLANES[:6].astype(np.float32), np.arange(6))
    return net


def new_threads(before):
    """Those that are still there, given time to end."""
    for thread in set(threading.enumerate()) - before:
        thread.join(5)
    return set(threading.enumerate()) - before


@caffe.register_layer("Gated")
class Gated(caffe.BasePrefetchingDataLayer):
    """Each batch is a number that the test puts in `gate`."""

    def data_layer_setup(self, bottom, top):
        self.gate, self.asked = queue.SimpleQueue(), threading.Semaphore(0)
        top[0].reshape(1)

    def load_batch(self, batch):
        self.asked.release()
        batch.data.data[0] = 1 / self.gate.get()


@dataclass(frozen=True)
class Steps:
    step: int = 1


@caffe.register_layer("Counting")
class Counting(caffe.BasePrefetchingDataLayer):
    messages = {"counting_param": Steps}  # noqa: RUF012
    count = 0

    def load_batch(self, batch):
        self.count += self.counting_param.step
        batch.data.reshape(2, 2), batch.label.reshape(2)
        batch.data.data, batch.label.data = self.count, -self.count


def test_the_seed_fixes_the_batches_and_each_layer_has_its_own_draws():
    text = "".join(
        source_layer("Data", "", RANDOM, 20, tops=a, name="same") + layer("DummyData", NOISE, b)
        for a, b in ["ax", "by"]
    )
    first, again, other = (forwards(text, 2, seed=seed) for seed in (1, 1, 2))
    assert_equal(first, again)
    assert (first["a"] != first["b"]).any() and (first["x"] != first["y"]).all()
    assert all((first[top] != other[top]).any() for top in first)


def test_arrays_from_earlier_forwards_keep_their_values():
    with every_kind() as net:
        view, kept = net.blobs["given"].data, []
        for step in range(30):
            view[...] = step
            outputs = net.forward()
            assert np.shares_memory(outputs["d"], net.blobs["d"].data) and outputs["given"][0] == step
            kept.append((outputs, {top: array.copy() for top, array in outputs.items()}))
    for outputs, copies in kept:
        assert_equal(outputs, copies)


@pytest.mark.slow
@pytest.mark.parametrize("stop", [0, 5])
def test_every_layer_resumes_exactly(stop):
    with every_kind() as net, every_kind() as resumed:
        for _ in range(stop):
            net.forward()
        state = json.loads(json.dumps(net.state_dict()))
        expected = [net.forward() for _ in range(4)]
        for each in (resumed, net):
            each.load_state_dict(state)
            assert each.state_dict() == state
            assert_equal([each.forward() for _ in range(4)], expected)


def test_a_state_in_format_1_still_gives_the_same_batches():
    saved = json.loads((ROOT / "tests/data/caffe_net_state_v1.json").read_text())
    with every_kind(seed=3) as net:
        for old, new in zip(saved["state"]["layers"], net.state_dict()["layers"], strict=True):
            if old["type"] in (
                "Data",
                "ImageData",
                "HDF5Data",
            ):  # Their files' sizes vary with the libraries.
                old["state"]["run"]["data"] = new["state"]["run"]["data"]
        net.load_state_dict(saved["state"])
        assert {top: array.ravel()[:8].tolist() for top, array in net.forward().items()} == saved["next"]


def test_one_ranks_state_serves_another_number_of_ranks():
    with net_of(source_layer("Data"), rank=1, world_size=2) as net, net_of(source_layer("Data")) as alone:
        net.forward()
        alone.load_state_dict(net.state_dict())
        assert alone.forward()["label"].tolist() == [6, 0, 1]


def test_a_state_that_does_not_fit_changes_nothing():
    with every_kind() as net, every_kind() as same, every_kind(seed=1) as other:
        early = net.state_dict()
        net.forward(), same.forward()
        early["layers"][4]["state"]["run"]["data"] = "other"
        for state, message in [
            (early, "layer 'HDF5Data': the state does not fit"),
            (other.state_dict(), "seed 1, not 0"),
            (early | {"layers": early["layers"][1:]}, "with the layers"),
            (early | {"version": 2}, "version 2"),
            (early | {"layers": [3]}, "damaged"),
            (None, "must be what"),
        ]:
            with pytest.raises(ValueError, match=message):
                net.load_state_dict(state)
        assert_equal(net.forward(), same.forward())


def test_a_users_layer_is_prefetched_in_order_and_says_that_it_has_no_state(caplog):
    with net_of(layer("Counting", "counting_param { step: 2 }")) as net:
        assert net.blobs["data"].shape == (2, 2)
        outputs = [net.forward() for _ in range(20)]
        net.load_state_dict(state := net.state_dict())
    assert [(out["data"][1, 1], out["label"][0]) for out in outputs] == [(n, -n) for n in range(2, 42, 2)]
    assert state["layers"][0]["state"] is None and "layer 'Counting' saves no state" in caplog.text


def test_prefetch_is_how_far_a_users_layer_runs_ahead_and_its_error_comes_in_turn():
    with net_of(layer("Gated", "data_param { prefetch: 6 }", "x")) as net:
        (gated,) = net.layers
        for number in [1] * 6 + [0]:
            gated.gate.put(number)
        assert all(gated.asked.acquire(timeout=10) for _ in range(6)) and not gated.asked.acquire(
            timeout=0.05
        )
        assert [net.forward()["x"][0] for _ in range(6)] == [1] * 6
        with pytest.raises(ZeroDivisionError):
            net.forward()


def test_a_cancelled_aforward_frees_the_loop_and_loses_nothing():
    async def main():
        async with net_of(source_layer("Data") + layer("Gated", "", "x")) as net:
            state, gate = net.state_dict(), net.layers[1].gate
            for _ in range(2):
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(net.aforward(), 0.01)
            for number in range(1, 20):
                gate.put(1 / number)
            assert net.state_dict() == state
            return [net.forward(), *await asyncio.gather(net.aforward(), net.aforward())]

    before = set(threading.enumerate())
    outputs = asyncio.run(main())
    assert [(out["x"][0], out["label"][0]) for out in outputs] == [(1, 0), (2, 3), (3, 6)]
    assert not new_threads(before)


def test_an_aforward_that_follows_a_cancelled_one_says_when_the_net_is_closed():
    async def main():
        net = net_of(layer("Gated", "", "x"))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(net.aforward(), 0.01)
        second = asyncio.create_task(net.aforward())
        await asyncio.sleep(0)
        net.layers[0].gate.put(1)
        net.close()
        with pytest.raises(hr.Error, match="this Net is closed"):
            await second

    asyncio.run(main())


@caffe.register_layer("Doubling")
class Doubling(caffe.Layer):
    def reshape(self, bottom, top):
        top[0].reshape_like(bottom[0])

    def forward(self, bottom, top):
        top[0].data = 2 * bottom[0].data


@pytest.mark.parametrize("sync", [False, True])
@pytest.mark.parametrize("change", ["nothing", "input", "arrays"])
def test_what_is_given_after_a_cancelled_aforward_is_used(change, sync):
    text = (
        'input: "x" input_shape { dim: 1 }'
        + source_layer("Data")
        + layer("MemoryData", "memory_data_param { batch_size: 1 channels: 1 height: 1 width: 1 }", "m ml")
        + layer("Doubling", 'bottom: "x"', "y")
    )

    async def main():
        async with net_of(text) as net:
            net.set_input_arrays(np.ones((2, 1, 1, 1), np.float32), [1, 2])
            task = asyncio.create_task(net.aforward(x=[1]))
            await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            while net.layers[2].state_dict()["position"] == 0:  # Until the cancelled forward has its rows.
                await asyncio.sleep(0)
            if change == "arrays":
                net.set_input_arrays(np.ones((2, 1, 1, 1), np.float32), [8, 9])
            x = [5 if change == "input" else 1]
            return net.forward(x=x) if sync else await net.aforward(x=x)

    out = asyncio.run(main())
    expected = [0, 10 if change == "input" else 2, 8 if change == "arrays" else 1]
    assert [out[top].flat[0] for top in ("label", "y", "ml")] == expected


def test_a_users_layer_may_shape_its_tops_in_a_setup_of_its_own():
    @caffe.register_layer("OwnSetup")
    class OwnSetup(caffe.BasePrefetchingDataLayer):
        def setup(self, bottom, top):
            self.numbers = iter(range(99))
            top[0].reshape(2)

        def load_batch(self, batch):
            batch.data.data = next(self.numbers)

    assert forwards(layer("OwnSetup", "", "x"), 2)["x"].tolist() == [0, 0, 1, 1]
    with OwnSetup(data_param={"prefetch": 2}) as alone:
        alone.setup([], top := [caffe.Blob()])
        alone.forward([], top), alone.forward([], top)
    assert (top[0].data.tolist(), alone.prefetch) == ([1, 1], 2)


def test_among_ranks_only_a_source_with_no_shard_is_warned_of(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    text = EVERY_KIND + layer("Counting", "", "c")
    for source, expected in [(hr.Pipeline([1, 2]).shard(), 0), (hr.Pipeline([1, 2]), 1)]:
        with (
            warnings.catch_warnings(record=True, action="always") as caught,
            net_of(text, rank=1, world_size=2, sources={"Fork": source.batch(1)}) as net,
        ):
            net.load_state_dict(net.state_dict())
        assert sum("no .shard()" in str(warning.message) for warning in caught) == expected


def test_sync_and_async_forwards_mix_across_loops():
    with every_kind() as net, every_kind() as plain:
        outputs = [asyncio.run(net.aforward()), net.forward(), asyncio.run(net.aforward())]
        assert_equal(outputs, [plain.forward() for _ in range(3)])


def test_a_source_can_be_a_channel_on_the_callers_loop():
    async def main():
        send, receive = anyio.create_memory_object_stream(4)
        async with (
            receive,
            net_of(layer("Fork", "", "x"), sources={"Fork": hr.Pipeline(receive).batch(2)}) as net,
        ):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(net.aforward(), 0.01)
            with send:
                for number in range(3):
                    send.send_nowait(number)
            assert [(await net.aforward())["x"].tolist() for _ in range(2)] == [[0, 1], [2]]
            with pytest.raises(hr.Error, match=r"layer 'Fork': .*no more batches"):
                await net.aforward()

    asyncio.run(main())


def test_in_a_loop_a_source_has_its_shapes_once_the_net_is_entered():
    async def main():
        async with every_kind() as net:
            state = net.state_dict()
            assert net.blobs["fed"].shape == (2,)
            first = await net.aforward()
            net.load_state_dict(state)
            assert_equal(await net.aforward(), first)
        with every_kind() as net:
            assert net.blobs["fed"].shape == (2,)
            assert_equal(net.forward(), first)

    asyncio.run(main())


@pytest.mark.parametrize("ending", ["close", "drop", "failed setup"])
def test_a_net_starts_no_process_and_leaves_no_thread(ending):
    before, children = set(threading.enumerate()), psutil.Process().children()
    text = (
        source_layer("Data")
        + source_layer("WindowData", "", RANDOM, tops="w wl")
        + layer("Counting", "", "c")
    )
    if ending == "failed setup":
        with pytest.raises(FileNotFoundError):
            net_of(text + source_layer("Data", source="nowhere", tops="x"))
    else:
        net = net_of(text)
        kept = asyncio.run(net.aforward())
        assert psutil.Process().children() == children
        if ending == "close":
            net.close(), net.close()
            with pytest.raises(hr.Error, match="closed"):
                net.forward()
        else:
            del net
            gc.collect()
        assert_array_equal(kept["data"], PLANES[:3])
    assert not new_threads(before)


@pytest.mark.parametrize("change", [lambda p: p, lambda p: p.repeat(), lambda p: p.to_device("cpu")])
def test_a_source_replaces_a_layer_and_starts_again_at_its_end(change):
    pipe = hr.Pipeline(hr.formats.Arrays(image=PLANES, n=np.arange(COUNT))).batch(4)
    tops = forwards(layer("AnnotatedData", "fork { a: B }"), 3, sources={"AnnotatedData": change(pipe)})
    assert_array_equal(tops["label"], np.arange(11, dtype=np.float32) % COUNT, strict=True)
    assert_array_equal(tops["data"], PLANES[np.arange(11) % COUNT])


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ({"Frok": hr.Pipeline([1])}, r"'Frok', but the data layers are \['Fork'\]"),
        ({"Fork": [1]}, "must be a batched Pipeline"),
        ({"Fork": hr.Pipeline([{"a": 1}]).batch(1)}, r"layer 'Fork': .*2 tops.*1 fields \(a\)"),
        ({"Fork": hr.Pipeline([(1, 2)])}, "batched"),
        ({"Fork": hr.Pipeline([(1, "cat")]).batch(1)}, "array of numbers"),
    ],
)
def test_a_source_that_does_not_fit_is_refused(sources, message):
    with pytest.raises((hr.Error, ValueError), match=message):
        net_of(layer("Fork"), sources=sources)


def test_a_python_layer_runs_only_when_allowed(monkeypatch):
    Path("tally_layer.py").write_text(
        "from headrace import caffe\n"
        "class Tally(caffe.Layer):\n"
        "    def setup(self, bottom, top): self.step = int(self.param_str) * (self.phase == caffe.TEST)\n"
        "    def reshape(self, bottom, top): top[0].reshape(1)\n"
        "    def forward(self, bottom, top): top[0].data[...] += self.step\n"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    text = layer("Python", 'python_param { module: "tally_layer" layer: "Tally" param_str: "3" }', "x")
    with pytest.raises(hr.FormatError, match=r"line 1: .*allow_python=True"):
        net_of(text)
    assert "tally_layer" not in sys.modules
    assert forwards(text, 3, "TEST", allow_python=True)["x"].tolist() == [3, 6, 9]
    with pytest.raises(hr.Error, match="no class 'Other'"):
        net_of(text.replace("Tally", "Other"), allow_python=True)


def test_inputs_are_filled_by_keyword():
    with net_of('input: "a" input: "b" input_dim: [1, 1, 1, 2, 4, 3, 2, 1]') as net:
        assert (net.inputs, net.blobs["b"].shape) == (["a", "b"], (4, 3, 2, 1))
        assert net.forward(a=[[[[1, 2]]]])["a"].ravel().tolist() == [1, 2]
        with pytest.raises(hr.Error, match=r"\(1, 1, 1, 2\), not \(2,\)"):
            net.forward(a=[1, 2])


class UnevenDevice(ThreadDevice):
    def copy(self, host, pinned):
        self.free = []  # Its buffers are recycled whatever their sizes.
        return super().copy(host, pinned)


def test_on_a_device_batches_arrive_there_and_equal_the_hosts(monkeypatch):
    with every_kind() as net:
        expected = [net.forward() for _ in range(3)]
    device = UnevenDevice()
    monkeypatch.setattr("headrace.memory.devices.open_device", lambda name, *_: device)
    monkeypatch.setattr(device, "close", lambda: None)
    try:
        with every_kind(device="cuda") as net:
            outputs = [net.forward(), asyncio.run(net.aforward()), net.forward()]
            assert {net.blobs[top].data_memory.head.name for top in ("d", "wl", "fed")} == {"HEAD_AT_GPU"}
            assert_array_equal(net.blobs["d"].data, expected[-1]["d"])
            assert_equal([{top: array.get() for top, array in out.items()} for out in outputs], expected)
    finally:
        ThreadDevice.close(device)
        device.consumer.finish()


def test_the_example_runs(capsys):
    runpy.run_path(str(ROOT / "examples/caffe_net.py"))
    assert capsys.readouterr().out.splitlines() == [
        "blobs: {'data': (32, 3, 24, 24), 'label': (32,)}",
        "TRAIN: first labels [0, 2, 4]",
        "resumed with the same batch: True",
        "TEST: (50, 3, 24, 24)",
    ]


def test_the_manual_prints_what_its_comments_say(capsys):
    blocks = (ROOT / "docs/caffe.md").read_text().split("```python\n")[1:]
    Path("manual.py").write_text(manual := "".join(block.partition("```")[0] for block in blocks))
    runpy.run_path("manual.py")
    said = [line.partition("  # ")[2] for line in manual.splitlines() if "print(" in line]
    assert capsys.readouterr().out.splitlines() == said


def test_a_users_messages_add_to_those_of_its_base():
    with net_of(layer("Counting", "transform_param { scale: 2 }")) as net:
        assert net.layers[0].data_transformer.transform(np.ones((1, 1, 1), np.uint8)).item() == 2
    with pytest.raises(hr.FormatError, match="no field 'scael'"):
        net_of(layer("Counting", "transform_param { scael: 2 }"))
    with pytest.raises(ValueError, match="no parameter 'scale'"):
        caffe.HDF5DataLayer(source="h5.txt", batch_size=1, scale=2)
