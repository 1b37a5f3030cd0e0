"""The Fashion-MNIST example, briefly, on made-up files."""

import gzip
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

SCRIPT = Path(__file__).parents[2] / "examples/fashion_mnist.py"

pytestmark = pytest.mark.skipif(find_spec("torch") is None, reason="needs torch")


def write_idx(path, array):
    header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
    path.write_bytes(gzip.compress(header + array.astype(np.uint8).tobytes(), 1))


@pytest.mark.slow
def test_both_loaders_teach_the_network(tmp_path):
    rng = np.random.default_rng(0)
    for split, count in ("train", 1500), ("t10k", 200):
        labels = rng.integers(0, 7, count)
        stripes = np.arange(28)[:, None] // 4 == labels[:, None, None]  # The label is the stripe's height.
        write_idx(
            tmp_path / f"{split}-images-idx3-ubyte.gz", rng.integers(0, 99, (count, 28, 28)) + 150 * stripes
        )
        write_idx(tmp_path / f"{split}-labels-idx1-ubyte.gz", labels)

    done = subprocess.run([sys.executable, SCRIPT, tmp_path, "--epochs=2"], capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    results = re.findall(r"^([\w.]+).*: (.+)% test accuracy, trained in [\d.]+ s$", done.stdout, re.MULTILINE)
    assert [name for name, _ in results] == ["hr.Loader", "DataLoader"]
    assert all(float(accuracy) > 95 for _, accuracy in results), done.stdout
