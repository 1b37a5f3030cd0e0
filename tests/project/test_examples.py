"""The examples, and the README's, run as a user would run them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def output_of(script, folder):
    result = subprocess.run([sys.executable, script], cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def test_training_resumes_to_the_same_weights(tmp_path):
    assert output_of(ROOT / "examples/train_and_resume.py", tmp_path) == [
        "stopped at step 25",
        "resuming at step 20",
        "weights: [2.0, -1.0, 0.5]",
        "same as an unbroken run: True",
    ]


def test_a_live_stream_is_flushed_between_bursts(tmp_path):
    assert output_of(ROOT / "examples/live_stream.py", tmp_path) == ["[1, 2, 3, 4]", "[5, 6]", "[7, 8]"]


def test_the_classic_cifar_input(tmp_path):
    train = "train: float32 (128, 24, 24, 3), deviation 1.00"
    assert output_of(ROOT / "examples/cifar10_input.py", tmp_path) == [*[train] * 3, "test: 200 images"]


def test_examples_are_written_and_read_back(tmp_path):
    assert output_of(ROOT / "examples/write_and_read_examples.py", tmp_path) == [
        f"({rows}, 784) ({rows},) labels match" for rows in (80, 80, 40)
    ]


def test_a_language_model_sees_every_token_once_on_two_ranks_and_then_one(tmp_path):
    pytest.importorskip("torch")
    lines = output_of(ROOT / "examples/language_model.py", tmp_path)
    [whole], two, one = ([*map(float, re.findall(r"[\d.]+", line.split(":")[1]))] for line in lines)
    assert two[0] + one[0] == whole and min(two[0], one[0]) > 0
    assert max(one[1:]) < two[1] / 2


def test_a_source_of_ones_own(tmp_path):
    assert output_of(ROOT / "examples/own_source.py", tmp_path) == [f"({n}, 100) True" for n in (4, 4, 1)]


def test_the_readme_example(tmp_path):
    for name in ("cat", "dog"):
        folder = tmp_path / "photos" / name
        folder.mkdir(parents=True)
        for index in range(40):
            Image.new("RGB", (64, 48), (index, 100, 200)).save(folder / f"{index}.jpg")
    (code,) = re.findall(r"```python\n(import asyncio.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    (tmp_path / "example.py").write_text(code)
    assert output_of("example.py", tmp_path) == [
        f"{epoch} ({rows}, 3, 224, 224) ({rows},)" for epoch in range(2) for rows in (64, 16)
    ]
