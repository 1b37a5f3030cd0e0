"""The heads of SyncedMemory and Blob, on a device of host memory whose work is only queued."""

import sys
import threading
from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from thread_device import Stream, ThreadDevice

import headrace as hr
from headrace.caffe import Blob, SyncedHead, SyncedMemory

UNINITIALIZED, AT_CPU, AT_GPU, SYNCED = SyncedHead


@pytest.fixture(scope="module")
def side():
    stream = Stream(0.001)
    yield stream
    stream.finish()


@contextmanager
def thread_device():
    device = ThreadDevice()
    device.consumer.delay = 0.0002
    try:
        yield device
    finally:
        device.consumer.finish()


@pytest.fixture
def device():
    with thread_device() as device:
        yield device


@contextmanager
def held(stream):
    """Holds back the work on a stream until the block ends. The hold lapses, so the block may wait."""
    gate = threading.Event()
    stream.work.put(lambda: gate.wait(0.1))
    try:
        yield
    finally:
        gate.set()


def on_device(device, values):
    values = np.asarray(values)
    array = device.zeros(values.nbytes).view(values.dtype).reshape(values.shape)
    device.transfer(values, array, None, []).synchronize()
    return array


def test_memory_is_allocated_late_and_copied_only_when_stale(device):
    memory = SyncedMemory(4, device=device)
    assert (memory.head, memory.size()) == (UNINITIALIZED, 4)
    assert memory.cpu_data().tolist() == [0, 0, 0, 0]
    assert (memory.head, device.log) == (AT_CPU, [])
    memory.mutable_cpu_data()[:] = 1
    assert memory.gpu_data().get().tolist() == [1, 1, 1, 1]
    memory.cpu_data(), memory.gpu_data(), memory.async_gpu_push()
    assert (memory.head, device.log) == (SYNCED, ["allocate", "up"])
    memory.mutable_gpu_data().fill(2)
    assert memory.head is AT_GPU
    assert memory.cpu_data().tolist() == [2, 2, 2, 2]
    assert (memory.head, device.log) == (SYNCED, ["allocate", "up", "down"])
    with pytest.raises(ValueError, match="read-only"):
        memory.cpu_data()[0] = 3


def test_memory_first_used_on_the_device_is_zeros_there(device):
    memory = SyncedMemory(2, device=device)
    assert memory.gpu_data().get().tolist() == [0, 0]
    assert (memory.head, device.log) == (AT_GPU, ["allocate"])


@pytest.mark.parametrize("then", ["write", "read", "push again"])
def test_a_push_is_not_synced_or_disturbed_until_its_copy_is_done(device, side, then):
    memory = SyncedMemory(4, device=device)
    seen = memory.gpu_data()
    memory.mutable_cpu_data()[:] = 7
    with held(side):
        memory.async_gpu_push(side)
        if then == "write":
            memory.mutable_cpu_data()[:] = 9
        elif then == "read":
            assert memory.gpu_data().get().tolist() == [7] * 4
        else:
            assert memory.head is AT_CPU or seen.memory.tolist() == [7] * 4
            memory.async_gpu_push(side)
    device.record(side).synchronize()
    assert seen.get().tolist() == [7] * 4
    assert memory.head is (AT_CPU if then == "write" else SYNCED)
    assert device.log.count("up") == 1


def test_copies_wait_for_work_on_other_streams(device, side):
    blob = Blob(3, device=device)
    device.current = side
    with held(side):
        blob.mutable_gpu_data().fill(5)
        device.current = device.consumer
        assert blob.cpu_data().tolist() == [5, 5, 5]
    with held(device.consumer):
        read = abs(blob.gpu_data())
        blob.data[...] = 6
        blob.data_memory.async_gpu_push(side)
        assert blob.gpu_data().get().tolist() == [6, 6, 6]
    assert read.get().tolist() == [5, 5, 5]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_arithmetic_stays_on_the_device(device, dtype):
    blob, other = Blob(2, 2, dtype=dtype, device=device), Blob(dtype=dtype)
    blob.mutable_gpu_data().fill(-3)
    blob.mutable_gpu_diff().fill(1)
    blob.scale_data(2), blob.scale_diff(0.5), blob.update()
    (
        other.copy_from(blob, reshape=True),
        other.add_diff_from(blob),
        other.add_diff_from(blob),
        blob.clear_diff(),
    )
    assert (other.asum_data(), other.sumsq_data(), other.asum_diff(), blob.sumsq_diff()) == (26, 169, 4, 0)
    assert {b.data_memory.head for b in (blob, other)} | {other.diff_memory.head} == {AT_GPU}
    assert set(device.log) == {"allocate"}
    assert blob.__dlpack_device__() == (2, 0)
    assert np.from_dlpack(blob, device="cpu").tolist() == [[-6.5, -6.5]] * 2


def test_the_diff_is_read_on_the_device_apart_from_the_data(device):
    blob = Blob(2, 1, dtype="float64", device=device)
    blob.data, blob.diff = 1, [[2], [3]]
    np.testing.assert_array_equal(blob.gpu_diff().get(), np.float64([[2], [3]]), strict=True)
    assert (blob.data_memory.head, blob.diff_memory.head) == (AT_CPU, SYNCED)
    assert blob.cpu_diff().tolist() == [[2], [3]] and device.log == ["allocate", "up"]
    blob.diff += 1
    assert blob.gpu_diff().get().tolist() == [[3], [4]]


def test_a_blob_that_is_kept_on_the_cpu_copies_from_one_on_the_device(device):
    source, target = Blob(2, device=device), Blob(2, device="cpu")
    source.mutable_gpu_data().fill(4)
    target.copy_from(source)
    assert target.data.tolist() == [4, 4]
    with pytest.raises(hr.Error, match="device is the CPU"):
        target.gpu_data()


STEPS = [
    "adopt host",
    "adopt device",
    "read host",
    "read device",
    "write host",
    "write device",
    "push",
    "scale",
]


@given(st.lists(st.sampled_from(STEPS), max_size=12))
def test_any_order_of_calls_gives_the_latest_values_and_spares_earlier_batches(side, steps):
    with thread_device() as device:
        blob, sharer, value, batches = Blob(3, device=device), Blob(3), 0, []
        sharer.share_data(blob)
        for number, step in enumerate(steps, 1):
            if step in ("write host", "write device", "scale"):
                sharer.reshape(3)
            match step:
                case "adopt host":
                    blob.set_cpu_data(batch := np.full(3, value := number, np.float32))
                    batches.append((batch, value))
                case "adopt device":
                    blob.set_gpu_data(batch := on_device(device, np.full(3, value := number, np.float32)))
                    batches.append((batch.memory, value))
                case "read host":
                    assert sharer.cpu_data().tolist() == [value] * 3
                case "read device":
                    assert sharer.gpu_data().get().tolist() == [value] * 3
                case "write host":
                    sharer.data += 100
                    value += 100
                case "write device":
                    sharer.mutable_gpu_data().fill(value := -number)
                case "push":
                    blob.data_memory.async_gpu_push(side)
                case "scale":
                    blob.scale_data(2)
                    value *= 2
        assert blob.data.tolist() == [value] * 3
    assert [batch.tolist() for batch, _ in batches] == [[first] * 3 for _, first in batches]


def test_a_copy_from_the_other_side_never_lands_in_an_earlier_array(device):
    blob, host = Blob(2, device=device), np.float32([1, 1])
    blob.set_cpu_data(host)
    blob.mutable_gpu_data().fill(2)
    downloaded = blob.cpu_data()
    blob.set_gpu_data(batch := on_device(device, np.float32([3, 3])))
    blob.data += 1
    assert blob.gpu_data().get().tolist() == [4, 4]
    assert (host.tolist(), downloaded.tolist(), batch.get().tolist()) == ([1, 1], [2, 2], [3, 3])


def test_a_pipelines_batch_is_not_recycled_under_a_blobs_work_on_another_stream(device, side, monkeypatch):
    monkeypatch.setattr("headrace.memory.devices.open_device", lambda *_: device)
    rows = hr.Pipeline(range(40)).map(lambda i: np.full(8192, i, np.float32), on="thread")
    blob, copies = Blob(1, 8192), []
    with rows.batch(1).to_device("cuda").open(memory_limit=1 << 17) as run, held(side):
        for _ in range(40):
            blob.set_gpu_data(next(run))
            device.current = side
            copies.append(abs(blob.gpu_data()))
            device.current = device.consumer
    device.record(side).synchronize()
    assert [copy.memory.max() for copy in copies] == list(range(40))
    assert device.log == []


def test_what_cannot_be_adopted_is_refused(device):
    memory = SyncedMemory(8, device=device)
    for adopt, array, message in [
        (memory.set_cpu_data, bytes(4), "4 bytes"),
        (memory.set_cpu_data, [1, 2], "not list"),
        (memory.set_cpu_data, device.zeros(8), "on the host"),
        (memory.set_cpu_data, np.zeros(4, np.float32)[::2], "contiguous"),
        (memory.set_gpu_data, np.zeros(2, np.float32), "CuPy array"),
    ]:
        with pytest.raises(ValueError, match=message):
            adopt(array)
    assert memory.head is UNINITIALIZED
    memory.set_cpu_data(buffer := bytearray(8))
    memory.mutable_cpu_data()[0] = 1
    assert buffer[0] == 1
    with pytest.raises(ValueError, match="nbytes"):
        SyncedMemory(-1)


def test_without_a_gpu_the_device_side_says_what_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "headrace.memory.cuda", None)
    blob = Blob(2)
    blob.data[...] = 1
    for call in (blob.gpu_data, blob.data_memory.async_gpu_push, lambda: SyncedMemory(1, device="cuda")):
        with pytest.raises(hr.Error, match=r"needs a GPU.*headrace\[cuda12\]"):
            call()
    assert (blob.data_memory.head, blob.asum_data()) == (AT_CPU, 2)
    assert Blob(2, device="auto").data.tolist() == [0, 0]
