"""The Loader's CUDA tensors, on a real GPU."""

import numpy as np
import pytest

import headrace as hr

cupy = pytest.importorskip("cupy", reason="needs CuPy and an NVIDIA GPU")
torch = pytest.importorskip("torch")
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU, and torch built for it"),
]

ROW_BYTES, ROWS, SIZE = 1 << 16, 240, 8
SLOW_CYCLES = 10_000_000  # About 5 ms, so that the host runs far ahead.


def numbered():
    rows = hr.Pipeline(range(ROWS)).map(lambda n: (np.full(ROW_BYTES, n, np.uint8), str(n)), on="thread")
    return rows.batch(SIZE).to_device("cuda")


def test_tensors_lie_where_the_pipeline_put_them():
    with hr.Loader(numbered().map(lambda batch: (*batch, batch[0].data.ptr))) as loader:
        for x, names, address in loader:
            assert (x.is_cuda, x.dtype, x.data_ptr()) == (True, torch.uint8, address)
            assert x[:, 0].tolist() == list(map(int, names))


@pytest.mark.parametrize("on_a_side_stream", [False, True])
def test_queued_work_reads_its_own_batch_across_epochs_and_breaks(on_a_side_stream):
    sums = []
    with (
        torch.cuda.stream(torch.cuda.Stream() if on_a_side_stream else None),
        hr.Loader(numbered()) as loader,
    ):
        for stop in (None, 3, None):
            for number, (x, _) in enumerate(loader, 1):
                torch.cuda._sleep(SLOW_CYCLES)
                sums.append(x.sum(dim=1))
                del x
                if number == stop:
                    break
    torch.cuda.synchronize()
    assert torch.cat(sums).tolist() == [n * ROW_BYTES for n in [*range(ROWS), *range(3 * SIZE), *range(ROWS)]]
