"""The item type goes through a pipeline, so mypy catches a function that does not fit."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import headrace as hr

SETTINGS = """
[mypy]
strict = True
follow_imports = silent
[mypy-torch.*,ray.*,numba.*]
follow_imports = skip
"""
PROGRAM = """
from collections.abc import AsyncIterator
from typing import Any, assert_type

import numpy as np

import headrace as hr

def spell(n: int) -> str: return str(n)
def is_short(word: str) -> bool: return len(word) < 2
def jitter(n: int, rng: np.random.Generator) -> float: return n + rng.random()
async def fetch(word: str) -> bytes: return word.encode()
async def lengths(words: AsyncIterator[str]) -> AsyncIterator[int]:
    async for word in words:
        yield len(word)

numbers = hr.Pipeline(range(9)).shuffle()
words = numbers.map(spell, on="thread").filter(is_short).repeat()
assert_type(words, hr.Pipeline[str])
assert_type(numbers.map(jitter, rng=True), hr.Pipeline[float])
assert_type(words.map(fetch), hr.Pipeline[bytes])
assert_type(words.flat_map(fetch), hr.Pipeline[int])
assert_type(words.stage(lengths).open(), hr.Run[int])
assert_type(hr.mix([words, words], [1, 2]), hr.Pipeline[str])
assert_type(next(iter(hr.Loader(words))), str)
assert_type(hr.Loader(words, with_mask=True), hr.Loader[tuple[str, Any]])
images: hr.Pipeline = hr.Pipeline(hr.formats.ImageFolder("photos")).map(hr.transforms.DecodeImage()).batch(8)

words.map(spell)  # wrong
numbers.filter(is_short)  # wrong
numbers.stage(lengths)  # wrong
numbers.map(jitter)  # wrong
"""


@pytest.mark.slow
def test_mypy_catches_a_function_that_does_not_fit(tmp_path):
    pytest.importorskip("mypy")
    (package := tmp_path / "headrace").mkdir()  # mypy cannot follow an editable install of three folders.
    folders = [Path(module.__file__).parent for module in (hr.formats, hr.transforms)]
    for entry in {entry.name: entry for entry in [*Path(hr.__file__).parent.iterdir(), *folders]}.values():
        (package / entry.name).symlink_to(entry)
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "mypy.ini").write_text(SETTINGS)
    said = subprocess.run(
        [sys.executable, "-m", "mypy", "program.py"], cwd=tmp_path, capture_output=True, text=True
    ).stdout
    wrong = {number for number, line in enumerate(PROGRAM.split("\n"), 1) if line.endswith("# wrong")}
    assert set(map(int, re.findall(r"^program.py:(\d+): error", said, re.MULTILINE))) == wrong, said


def test_the_classes_take_a_type_at_run_time():
    assert list(hr.Pipeline[int]([1, 2])) == [1, 2]
