"""The Blob's heads and a Net on a real GPU, and what can be checked of them on CuPy with none."""

import asyncio
import ctypes
from types import SimpleNamespace

import numpy as np
import pytest
from caffe_nets import folder, layer, net_of, source_layer  # noqa: F401

import headrace as hr
from headrace.caffe import Blob, SyncedHead, SyncedMemory

cupy = pytest.importorskip("cupy", reason="needs CuPy")
no_gpu = pytest.mark.skipif(not cupy.cuda.is_available(), reason="needs an NVIDIA GPU")

SPIN = cupy.RawKernel(
    """extern "C" __global__ void spin(long long cycles) {
        for (long long start = clock64(); clock64() - start < cycles;);
    }""",
    "spin",
)


def gpu(test):
    return pytest.mark.gpu(no_gpu(test))


def dawdle(stream):
    with stream:
        SPIN((1,), (1,), (400_000_000,))  # About 0.2 s.


@gpu
@pytest.mark.parametrize("device", [None, "cuda"])
@pytest.mark.parametrize("nbytes", [0, 1 << 20])
def test_the_heads_move_as_in_caffe(device, nbytes):
    memory = SyncedMemory(nbytes, device=device)
    assert not memory.cpu_data().any()
    memory.mutable_cpu_data()[:] = 1
    assert (int(memory.gpu_data().sum()), memory.head) == (nbytes, SyncedHead.SYNCED)
    memory.mutable_gpu_data().fill(2)
    assert memory.head is SyncedHead.HEAD_AT_GPU
    assert (memory.cpu_data().sum(), memory.head) == (2 * nbytes, SyncedHead.SYNCED)


@gpu
def test_a_push_returns_at_once_and_a_write_waits_for_it():
    memory, side = SyncedMemory(1 << 24, device="cuda"), cupy.cuda.Stream(non_blocking=True)
    seen = memory.gpu_data()
    memory.mutable_cpu_data()[:] = 7
    dawdle(side)
    memory.async_gpu_push(side)
    assert memory.head is SyncedHead.HEAD_AT_CPU
    memory.mutable_cpu_data()[:] = 9
    side.synchronize()
    assert (int(seen.min()), int(seen.max())) == (7, 7)


@gpu
def test_a_download_waits_for_a_stream_that_is_no_longer_current():
    blob, side = Blob(1000), cupy.cuda.Stream(non_blocking=True)
    with side:
        blob.mutable_gpu_data().fill(4)  # Compiles the kernel.
        dawdle(side)
        blob.mutable_gpu_data().fill(5)
    assert (blob.data == 5).all()


@gpu
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_arithmetic_stays_on_the_gpu(dtype):
    blob, other = Blob(2, 2, dtype=dtype), Blob(dtype=dtype)
    blob.mutable_gpu_data().fill(-3)
    blob.diff[...] = 1
    blob.scale_data(2), blob.scale_diff(0.5), blob.update()
    other.copy_from(blob, reshape=True), other.add_diff_from(blob), blob.clear_diff()
    assert (other.asum_data(), other.sumsq_data(), other.asum_diff(), blob.sumsq_diff()) == (26, 169, 2, 0)
    assert other.data_memory.head is other.diff_memory.head is SyncedHead.HEAD_AT_GPU


@gpu
def test_torch_shares_the_gpu_side_on_its_own_stream():
    torch = pytest.importorskip("torch")
    blob, side = Blob(1000, device="cuda"), torch.cuda.Stream()
    blob.data[...] = 1
    blob.data_memory.async_gpu_push(side)
    with torch.cuda.stream(side):
        tensor = torch.from_dlpack(blob)
        torch.cuda._sleep(100_000_000)
        tensor.add_(2)
    assert tensor.data_ptr() == blob.gpu_data().data.ptr
    assert (blob.data == 3).all()


@gpu
def test_a_pipelines_batches_are_adopted_with_no_copy_and_stay_unchanged():
    rows, blob, kept = np.arange(48, dtype=np.float32).reshape(12, 4), Blob(3, 4), []
    for batch in hr.Pipeline(rows).batch(3).to_device("cuda"):
        blob.set_gpu_data(batch)
        assert blob.gpu_data().data.ptr == batch.data.ptr
        kept.append((batch, blob.cpu_data()))
        blob.reshape(12)
        blob.scale_data(0)
        blob.reshape(3, 4)
    np.testing.assert_array_equal(np.concatenate([batch.get() for batch, _ in kept]), rows)
    np.testing.assert_array_equal(np.concatenate([host for _, host in kept]), rows)


def test_the_calls_into_cupy_fit_its_arrays_and_signatures(monkeypatch):
    """Real CuPy arrays over host memory. Each call that needs a driver is checked against its signature."""
    from headrace.memory import cuda

    def stand_in(name, call):
        signature = getattr(cupy.cuda.runtime, name).__doc__.partition("(")[2].partition(")")[0]
        names = signature.split(",") if signature else []

        def checked(*arguments):
            assert sum("=" not in name for name in names) <= len(arguments) <= len(names)
            assert all(isinstance(argument, int) for argument in arguments)
            return call(*arguments)

        monkeypatch.setattr(cupy.cuda.runtime, name, checked)

    def zeros(nbytes, dtype):
        host = np.zeros(nbytes, dtype)
        memory = cupy.cuda.UnownedMemory(host.ctypes.data, nbytes, host, 0)
        return cupy.ndarray(nbytes, dtype, cupy.cuda.MemoryPointer(memory, 0))

    copies, runtime = [], cupy.cuda.runtime
    for name in ("free", "eventRecord", "streamWaitEvent", "streamIsCapturing", "getDevice"):
        stand_in(name, lambda *_: 0)
    stand_in("getDeviceCount", lambda: 1)
    stand_in("memcpyAsync", lambda *call: copies.append(call[3:]) or ctypes.memmove(*call[:3]))
    event = SimpleNamespace(ptr=1, done=True, synchronize=lambda: None)
    monkeypatch.setattr(cupy, "zeros", zeros)
    monkeypatch.setattr(cupy.cuda, "Event", lambda **_: event)
    monkeypatch.setattr(cupy.cuda, "Device", lambda _: SimpleNamespace(use=bool))
    monkeypatch.setattr(cuda, "driver", SimpleNamespace(ctxGetCurrent=int, ctxSetCurrent=int))
    monkeypatch.setattr(cupy.cuda, "MemoryPool", object)
    monkeypatch.setattr(cupy.cuda, "alloc_pinned_memory", bytearray)
    monkeypatch.setattr(cupy.cuda, "get_current_stream", lambda *_: SimpleNamespace(ptr=0))

    blob, other = Blob(2, 3, device="cuda:0"), Blob(6)
    blob.data.flat = range(6)
    blob.data_memory.async_gpu_push(SimpleNamespace(cuda_stream=77))
    loan = SimpleNamespace(streams={})
    other.set_gpu_data(cuda.Cuda(0).view(blob.gpu_data(), loan))
    assert type(other.mutable_gpu_data()) is cuda.ndarray  # So DLPack still tells the loan its stream.
    assert (other.gpu_data().shape, other.gpu_data().dtype, list(loan.streams)) == ((6,), np.float32, [0])
    assert other.data.tolist() == [0, 1, 2, 3, 4, 5]
    assert copies == [(runtime.memcpyHostToDevice, 77), (runtime.memcpyDeviceToHost, 0)]


NET = (
    source_layer("Data", "", "crop_size: 4 mirror: true mean_value: 9", 64)
    + source_layer("WindowData", "", "crop_size: 4", 64, tops="window class")
    + layer("DummyData", 'dummy_data_param { shape { dim: 9 } data_filler { type: "gaussian" } }', "noise")
    + layer("Input", "input_param { shape { dim: 2 } }", "given")
    + layer("Fork", "", "fed")
)


@gpu
@pytest.mark.usefixtures("folder")
@pytest.mark.parametrize("own_device", [False, True])
def test_a_net_gives_the_hosts_batches_as_cupy_arrays(own_device):
    pipe = hr.Pipeline(np.arange(9)).batch(3)
    with net_of(NET, sources={"Fork": pipe}) as net:
        expected = [net.forward(given=[n, 1]) for n in range(20)]
    with net_of(NET, device="cuda", sources={"Fork": pipe.to_device("cuda") if own_device else pipe}) as net:
        outputs = [
            asyncio.run(net.aforward(given=[n, 1])) if n % 2 else net.forward(given=[n, 1]) for n in range(20)
        ]
        assert net.blobs["data"].data_memory.head is SyncedHead.HEAD_AT_GPU
        np.testing.assert_array_equal(net.blobs["data"].data, expected[-1]["data"])
    np.testing.assert_equal([{top: array.get() for top, array in out.items()} for out in outputs], expected)


@gpu
@pytest.mark.usefixtures("folder")
def test_a_nets_batch_is_not_reused_under_work_that_is_queued():
    text, side = (
        source_layer("Data", "", "crop_size: 4 mirror: true", 4096),
        cupy.cuda.Stream(non_blocking=True),
    )
    with net_of(text) as net:
        expected = [float(net.forward()["data"].sum(dtype=np.float64)) for _ in range(30)]
    with net_of(text, device="cuda") as net, side:
        dawdle(side)
        sums = [net.forward()["data"].sum(dtype=np.float64) for _ in range(30)]
        assert [float(total) for total in sums] == expected


@pytest.mark.skipif(cupy.cuda.is_available(), reason="needs a machine with no GPU")
@pytest.mark.usefixtures("folder")
def test_with_no_gpu_a_net_says_so_or_stays_on_the_host():
    with pytest.raises(hr.Error, match="device='cuda' needs a GPU"):
        net_of(source_layer("Data"), device="cuda")
    with net_of(source_layer("Data"), device="auto") as net:
        assert net.forward()["label"].tolist() == [0, 1, 2]
