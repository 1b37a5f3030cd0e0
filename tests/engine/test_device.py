"""The real pusher, on a device made of host memory whose streams are threads that dawdle."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
from device_cases import CASES, images
from thread_device import ThreadDevice

import headrace as hr
from headrace import formats

ROW_BYTES = 32 << 10  # Large enough that a batch lies in the arena, and is recycled.


def sums_read_on(device, batches, monkeypatch):
    """The consumer only queues its reading, and drops each batch at once."""
    monkeypatch.setattr("headrace.memory.devices.open_device", lambda *_: device)
    monkeypatch.setattr("headrace.memory.devices._SLOTS", 2)
    rows = hr.Pipeline(range(batches)).map(lambda i: np.full(ROW_BYTES, i % 251, np.uint8), on="thread")
    sums = []
    try:
        with rows.batch(1).to_device("cuda").open(memory_limit=8 * ROW_BYTES) as run:
            for batch in run:
                device.consumer.work.put(lambda memory=batch.memory: sums.append(int(memory.sum())))
                del batch
    finally:
        device.consumer.finish()
    return sums


def right_sums(batches):
    return [index % 251 * ROW_BYTES for index in range(batches)]


@pytest.mark.slow
def test_ten_thousand_batches_keep_their_checksums_in_a_few_buffers(monkeypatch):
    device = ThreadDevice()
    assert sums_read_on(device, 10_000, monkeypatch) == right_sums(10_000)
    assert device.buffers < 30
    assert 0 < device.pins < 60
    assert not device.pinned


def test_copies_are_staged_where_pinning_is_refused(monkeypatch):
    assert sums_read_on(ThreadDevice(can_pin=False), 300, monkeypatch) == right_sums(300)


@pytest.mark.slow
@pytest.mark.parametrize("wait", ["for the copy", "for the consumer"])
def test_without_either_wait_the_data_is_wrong(wait, monkeypatch):
    assert sums_read_on(ThreadDevice(ignored_wait=wait), 600, monkeypatch) != right_sums(600)


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setitem(sys.modules, "headrace.memory.cuda", None)


@pytest.mark.parametrize("case", CASES)
def test_auto_without_a_gpu_gives_what_the_transforms_give_before_the_batch(case, no_gpu):
    samples, transforms = hr.Pipeline(formats.Arrays(image=images(case))), CASES[case][2]
    after, before = samples.batch(4).to_device("auto").map(*transforms), samples.map(*transforms).batch(4)
    for ours, theirs in zip(after, before, strict=True):
        np.testing.assert_array_equal(ours["image"], theirs["image"], strict=True)


def test_cuda_without_cupy_says_what_to_install(no_gpu):
    with pytest.raises(hr.Error, match=r"headrace\[cuda12\]"):
        list(hr.Pipeline(range(4)).batch(2).to_device("cuda"))


@pytest.mark.parametrize(
    ("files", "visible", "level"),
    [(["nvidiactl"], "0", "INFO"), (["nvidia1"], "0", "WARNING"), (["nvidia0"], "", "INFO")],
)
def test_auto_warns_if_a_gpu_is_there_but_fails(files, visible, level, no_gpu, monkeypatch, tmp_path, caplog):
    for name in files:
        (tmp_path / name).touch()
    monkeypatch.setattr("headrace.memory.devices._DEVICE_FILES", tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with caplog.at_level("INFO", "headrace"):
        assert list(hr.Pipeline(range(2)).to_device("auto")) == [0, 1]
    assert [it.levelname for it in caplog.records if "stays on the CPU: CuPy" in it.message] == [level]


def test_cuda_without_a_driver_says_so():
    if pytest.importorskip("cupy").cuda.is_available():
        pytest.skip("there is a GPU")
    with pytest.raises(hr.Error, match="no working GPU or driver"):
        list(hr.Pipeline(range(4)).batch(2).to_device("cuda"))
    assert [batch.tolist() for batch in hr.Pipeline(range(4)).batch(2).to_device("auto")] == [[0, 1], [2, 3]]


def test_items_that_are_not_batched_reach_the_device(monkeypatch):
    device = ThreadDevice()
    monkeypatch.setattr("headrace.memory.devices.open_device", lambda *_: device)
    rows = np.arange(12, dtype=np.uint8).reshape(4, 3)
    try:
        with hr.Pipeline(rows).to_device("cuda").take(3).open() as run:
            items = list(run)
    finally:
        device.consumer.finish()
    assert [item.memory.tolist() for item in items] == rows[:3].tolist()


def test_an_array_on_a_device_with_negative_strides_becomes_a_tensor():
    pytest.importorskip("torch")
    rows = np.arange(6).reshape(2, 3)[:, ::-1]
    flipped = SimpleNamespace(__cuda_array_interface__={}, strides=rows.strides, copy=rows.copy)
    assert hr.Batch(x=flipped).torch()["x"].tolist() == [[2, 1, 0], [5, 4, 3]]
