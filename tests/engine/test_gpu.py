"""The CUDA path on a real GPU. `benchmarks/gpu.sh` runs these, and then the GPU benchmarks."""

import gc
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from device_cases import CASES, NORMALIZE, images

import headrace as hr
from headrace import formats
from headrace import transforms as T

cupy = pytest.importorskip("cupy", reason="needs CuPy and an NVIDIA GPU")
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not cupy.cuda.is_available(), reason="needs an NVIDIA GPU")]

ROW_BYTES, SIZE, BATCHES = 1 << 16, 8, 60
SLOW_CYCLES = 10_000_000  # About 5 ms, so that the host runs far ahead.

SPIN = cupy.RawKernel(
    """extern "C" __global__ void spin(long long cycles) {
        for (long long start = clock64(); clock64() - start < cycles;);
    }""",
    "spin",
)


def numbered(batches=BATCHES):
    """Batches whose every byte says which row it is in."""

    def row(index):
        return {"x": np.full(ROW_BYTES, index % 251, np.uint8), "id": index}

    return hr.Pipeline(range(batches * SIZE)).map(row, on="thread").batch(SIZE)


def expected_sums(batches=BATCHES):
    return (np.arange(batches * SIZE) % 251 * ROW_BYTES).reshape(-1, SIZE).tolist()


@pytest.mark.parametrize("case", CASES)
def test_kernels_match_the_cpu_bit_for_bit(case):
    batches = hr.Pipeline(formats.Arrays(image=images(case)), seed=3).shuffle().batch(4)
    on_cpu, on_gpu = (list(batches.to_device(name).map(*CASES[case][2])) for name in ("cpu", "cuda"))
    assert len(on_gpu) == 3
    for ours, theirs in zip(on_gpu, on_cpu, strict=True):
        assert isinstance(ours["image"], cupy.ndarray)
        np.testing.assert_array_equal(ours["image"].get(), theirs["image"], strict=True)
        np.testing.assert_array_equal(ours.ids, theirs.ids)


def test_auto_finds_the_gpu_and_moves_only_arrays_of_numbers():
    samples = [({"a": np.arange(3) + i, "name": f"n{i}"}, float(i)) for i in range(2)]
    ((fields, number),) = hr.Pipeline(samples).batch(2).to_device("auto")
    assert fields["a"].get().tolist() == [[0, 1, 2], [1, 2, 3]]
    assert fields["name"] == ["n0", "n1"]
    assert number.get().tolist() == [0, 1]


def test_single_samples_and_strided_arrays_go_to_the_device():
    source = (np.arange(12, dtype=">i4").reshape(3, 4).T + i for i in range(3))
    assert [item.get()[1].tolist() for item in hr.Pipeline(source).to_device("cuda:0")] == [
        [1 + i, 5 + i, 9 + i] for i in range(3)
    ]


def test_a_function_after_to_device_gets_cupy_arrays():
    pipe = numbered(4).to_device("cuda").map(lambda batch: {"sum": batch["x"].sum(axis=1, dtype="int64")})
    assert [batch["sum"].get().tolist() for batch in pipe] == expected_sums(4)


@pytest.mark.parametrize("pins", [True, False])
def test_host_buffers_are_not_reused_while_their_copies_are_queued(pins, monkeypatch):
    copy = hr.memory.devices.open_device("cuda", 0).__class__.copy

    def copy_late(*arguments, **options):
        SPIN((1,), (1,), (SLOW_CYCLES,))
        return copy(*arguments, **options)

    monkeypatch.setattr("headrace.memory.cuda.Cuda.copy", copy_late)
    if not pins:
        monkeypatch.setattr("headrace.memory.cuda.Cuda.pin", lambda *_: False)
    sums = [batch["x"].sum(axis=1).get().tolist() for batch in numbered().to_device("cuda")]
    assert sums == expected_sums()


@pytest.mark.parametrize("side_stream", [False, True])
def test_device_buffers_outlive_cupy_work_that_is_only_queued(side_stream):
    sums = []
    with cupy.cuda.Stream(non_blocking=True) if side_stream else cupy.cuda.Stream.null as stream:
        for batch in numbered().to_device("cuda"):
            SPIN((1,), (1,), (SLOW_CYCLES,))
            sums.append(batch["x"].sum(axis=1))
            del batch
        stream.synchronize()
    assert [total.get().tolist() for total in sums] == expected_sums()


@pytest.mark.parametrize("handover", ["torch", "dlpack of a view"])
def test_device_buffers_outlive_torch_work_on_a_side_stream(handover):
    torch = pytest.importorskip("torch")
    side, sums = torch.cuda.Stream(), []
    for batch in numbered().to_device("cuda"):
        with torch.cuda.stream(side):  # Current neither at delivery, nor when the batch is dropped.
            x = batch.torch()["x"] if handover == "torch" else torch.from_dlpack(batch["x"][:, :])
            assert x.data_ptr() == batch["x"].data.ptr
            torch.cuda._sleep(SLOW_CYCLES)
            sums.append(x.sum(dim=1))
        del batch, x
    side.synchronize()
    assert [total.tolist() for total in sums] == expected_sums()


def test_those_tests_would_notice_a_missing_wait(monkeypatch):
    monkeypatch.setattr("headrace.memory.devices.Transfers._take_back", lambda *_: None)
    sums = []
    for batch in numbered().to_device("cuda"):
        SPIN((1,), (1,), (SLOW_CYCLES,))
        sums.append(batch["x"].sum(axis=1))
    assert [total.get().tolist() for total in sums] != expected_sums()


def test_a_workers_output_is_pinned_where_it_lies_and_unpinned_at_the_end():
    host = []

    async def keep_one(batches):
        async for batch in batches:
            host[:] = host or [batch["x"]]
            yield batch

    def is_pinned():
        return cupy.cuda.runtime.pointerGetAttributes(host[0].ctypes.data).type == 1  # cudaMemoryTypeHost

    rows = hr.Pipeline(range(64)).map(lambda i: {"x": np.full(ROW_BYTES, i, np.uint8)}, on="process")
    with rows.batch(SIZE).stage(keep_one).to_device("cuda").open(workers=2) as run:
        first = next(run)
        assert is_pinned()
    assert not is_pinned()
    assert first["x"][:, 0].get().tolist() == host[0][:, 0].tolist() == list(range(SIZE))


def test_kept_batches_stay_valid_after_the_run():
    kept = [batch["x"][:, ::2] for batch in numbered().to_device("cuda")]
    list(numbered().shuffle(9).to_device("cuda"))
    assert [(2 * x.sum(axis=1)).get().tolist() for x in kept] == expected_sums()


def free_bytes():
    gc.collect()
    return cupy.cuda.runtime.memGetInfo()[0]


def test_running_out_of_memory_is_a_clear_error_that_leaves_nothing():
    pipe = hr.Pipeline(formats.Arrays(image=images("normalise", 64))).batch(8).to_device("cuda")
    list(pipe.map(NORMALIZE, T.ChannelsFirst()))
    before, total = free_bytes(), cupy.cuda.runtime.memGetInfo()[1]
    with pytest.raises(hr.Error, match="no room"):
        list(pipe.map(lambda batch: cupy.empty(2 * total, "uint8")))
    assert free_bytes() >= before


def test_closing_frees_the_device_memory():
    list(numbered(4).to_device("cuda"))
    before = free_bytes()
    with numbered().to_device("cuda").map(lambda batch: cupy.zeros(1 << 28, "uint8")).open() as run:
        next(run)
        assert free_bytes() <= before - (1 << 28)
    assert free_bytes() >= before


def test_a_missing_device_is_named():
    with pytest.raises(hr.Error, match="no cuda:99"):
        list(numbered().to_device("cuda:99"))


@pytest.mark.parametrize("ending", ["run.close()", "pass"])
def test_a_program_ends_quietly_while_it_holds_batches(ending):
    program = f"""
        import numpy as np, headrace as hr
        run = hr.Pipeline(np.ones((64, 1 << 16), "uint8")).batch(8).repeat().to_device("cuda").open()
        kept = [next(run) for _ in range(5)]
        {ending}
        print(int(kept[-1].sum()))
    """
    done = subprocess.run([sys.executable, "-X", "dev", "-c", textwrap.dedent(program)], capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"524288\n", b"")


def test_masks_and_boxes_move_with_the_image_as_on_the_cpu():
    rng, kinds = np.random.default_rng(0), {"image": "image", "seg": "mask", "boxes": "xyxy"}
    source = formats.Arrays(
        image=rng.integers(0, 60_000, (8, 30, 40, 3), np.uint16),
        seg=rng.integers(0, 9, (8, 30, 40), np.int32),
        boxes=np.tile(np.float32([[5, 6, 30, 20]]), (8, 1, 1)),
    )
    steps = T.RandomResizedCrop(16, field=kinds), T.RandomFlip(field=kinds)
    (ours,), (theirs,) = (
        hr.Pipeline(source).batch(8).to_device(name).map(*steps) for name in ("cuda", "cpu")
    )
    for name in kinds:
        np.testing.assert_array_equal(ours[name].get(), theirs[name], strict=True)


def test_a_flipped_array_becomes_a_tensor():
    pytest.importorskip("torch")
    pipe = hr.Pipeline(formats.Arrays(x=np.arange(6).reshape(2, 3))).batch(2).to_device("cuda")
    (batch,) = pipe.map(lambda batch: {"x": batch["x"][:, ::-1]})
    assert batch.torch()["x"].tolist() == [[2, 1, 0], [5, 4, 3]]


def test_apply_gets_each_sample_on_the_device():
    (batch,) = numbered(1).to_device("cuda").map(T.Apply(cupy.max, field="x"))
    assert batch["x"].get().tolist() == list(range(SIZE))


def test_torch_captures_a_graph_while_the_pipeline_works():
    program = """
        import numpy as np, torch, headrace as hr

        def item(number):  # They grow, so that the pipeline goes on allocating.
            return np.full((64 + 9 * number, 400, 3), 7, np.uint8)

        pipe = hr.Pipeline(range(120)).map(item, on="thread").batch(1).to_device("cuda")
        with pipe.open() as run:
            x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
            x * 2, next(run)
            with torch.cuda.graph(graph):
                y, kept = x * 2, [next(run) for _ in range(40)]
                del kept[:20]
                kept += [next(run) for _ in range(40)]
            graph.replay()
            print(y.sum().item(), {int(batch.max()) for batch in [*kept, *run]})
    """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(program)], capture_output=True, text=True)
    assert done.stdout == "8.0 {7}\n", done.stderr
