import os
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from command import run
from PIL import Image

pytestmark = pytest.mark.slow

HEADRACE = Path(sys.executable).with_name("headrace")


def accuracy(output):
    return float(re.search(r"Accuracy: ([\d.]+)% on \d+ held-out", output)[1])


def test_the_demo_learns_and_leaves_nothing_behind(tmp_path):
    result = subprocess.run(
        [HEADRACE, "demo"], capture_output=True, text=True, env=os.environ | {"TMPDIR": str(tmp_path)}
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert accuracy(result.stdout) > 95
    for expected in ("Compiling", "images a second", "RandomResizedCrop", "starved", "Bottleneck:"):
        assert expected in result.stdout
    rows = re.findall(r"([\d,]+) +(\d+\.\d\d) +\d+\.\d\d +\d+\.\d\d", result.stdout)
    assert 0 < len(rows) <= 6 and all(items != "0" and busy != "0.00" for items, busy in rows)
    assert not list(tmp_path.iterdir())


def test_a_folder_with_bad_files_and_odd_names(tmp_path):
    for name, colour in [("[bold]red[blink] :fire:", "red"), ("blue\x1b[2J\n\udcff", "blue")]:
        (tmp_path / name).mkdir()
        for index in range(15):
            Image.new("RGB", (20 + index, 30), colour).save(tmp_path / name / f"{index}.jpg")
        (tmp_path / name / "[i]\x1b]0;empty\a.jpg").touch()
    result = run("demo", tmp_path)
    assert (result.status, result.err) == (0, "")
    assert accuracy(result.out) == 100
    assert r"[bold]red[blink] :fire:, blue\x1b[2J\n\udcff" in result.out
    assert "Bad files skipped: 2\n" in result.out
    assert r"[i]\x1b]0;empty\x07.jpg" in result.out
    assert "\x1b" not in result.out


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([], "No such file"),
        (["a/notes.txt"], "no images"),
        (["flat.jpg"], "class subfolders"),
        (["a/0.jpg"], "at least two"),
        ([f"a/{index}.jpg" for index in range(5)], "empty"),
    ],
)
def test_a_folder_that_will_not_do_is_one_line(tmp_path, files, message):
    root = tmp_path / "two\nlines\x1b[2J"
    for name in files:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    result = run("demo", root)
    assert result.status == 1
    (line,) = result.err.splitlines()
    assert message in line and r"two\nlines\x1b[2J" in line


def test_version_help_and_usage():
    assert run("--version").out == f"headrace {version('headrace')}\n"
    assert "demo" in run().out
    result = run("demo", "--fast")
    assert result.status == 2
    (line,) = result.err.splitlines()
    assert "--fast" in line
