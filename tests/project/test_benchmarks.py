"""The benchmark harness, run as a user runs it, on a workload that a user has added."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

ROOT = Path(__file__).parents[2]
WORKLOAD = """
import itertools

from harness import Data, Workload


def check(path, output):
    assert output.tolist() == [0, 1, 0, 1], "not the pairs"


def pairs(path):
    return itertools.repeat([0, 1])


workload = Workload("Pairs of numbers.", check, data=lambda n: Data(note=f"Times {n}."), scalable=True)
workload.headrace(pairs)
workload.peer("plain")(pairs)
workload.peer("wrong")(lambda path: itertools.repeat([1, 0]))
workload.peer("absent")(lambda path: __import__("no_such_loader"))
workload.variant("other")(pairs)
workload.limit(pairs)
"""


pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the harness pins processes and reads /proc")


@pytest.fixture
def copy(tmp_path):
    folder = tmp_path / "benchmarks"
    shutil.copytree(ROOT / "benchmarks", folder, ignore=shutil.ignore_patterns("results"))
    (folder / "workloads" / "pairs.py").write_text(WORKLOAD)
    return folder


def run(copy, *arguments, **variables):
    return subprocess.run(
        [sys.executable, copy / "run.py", *arguments, "--rounds=1", "--seconds=0.1", "--cores=1"],
        env={**os.environ, "XDG_CACHE_HOME": str(copy.parent), **variables},
        capture_output=True,
        text=True,
    )


@pytest.mark.slow
def test_an_added_workload_is_checked_measured_and_reported(copy):
    done = run(copy, "pairs", "--no-install")

    assert done.returncode == 1, done.stderr  # Because of the wrong peer.
    document = json.loads((copy / "results" / "pairs.json").read_text())
    (table,) = document["tables"]
    results = table["results"]
    assert {name: result["status"] for name, result in results.items()} == {
        "headrace": "ok",
        "plain": "ok",
        "wrong": "failed",
        "absent": "skipped",
        "other": "ok",
        "limit": "ok",
    }
    ours, peer, limit = (results[name]["rounds"][0] for name in ("headrace", "plain", "limit"))
    assert (table["cores"], table["fastest_peer"]) == (1, "plain")
    assert table["ratio_to_fastest_peer"] == results["plain"]["headrace_ratio"] == ours / peer
    assert results["other"]["headrace_ratio"] == ours / results["other"]["rounds"][0]
    assert results["headrace"]["share_of_limit"] == ours / limit
    assert results["headrace"]["peak_pss_mb"] > 0
    assert "numpy" in document["versions"]["current"]

    markdown = (copy / "results" / "pairs.md").read_text()
    assert f"| headrace | {ours:,.0f} items/s |" in markdown
    assert "wrong failed: `wrong output: AssertionError: not the pairs`" in markdown
    assert "absent skipped: `ModuleNotFoundError: No module named 'no_such_loader'`" in markdown


@pytest.mark.slow
def test_a_quick_run_of_a_group_still_checks_every_contender(copy):
    with open(copy / "workloads" / "pairs.py", "a") as file:
        file.write('workload.group = "mine"')

    done = run(copy, "mine", "--quick", "--no-install", "--only=headrace,wrong,limit")

    assert done.returncode == 1, done.stderr
    (table,) = json.loads((copy / "results" / "pairs.json").read_text())["tables"]
    outcomes = {name: (result["status"], len(result["rounds"])) for name, result in table["results"].items()}
    assert outcomes == {"headrace": ("ok", 1), "wrong": ("failed", 0), "limit": ("ok", 1)}
    assert table["results"]["headrace"]["peak_pss_mb"] is None


@pytest.mark.slow
def test_scale_reaches_the_data_and_gets_results_of_its_own(copy):
    done = run(copy, "pairs", "--only=headrace,other", "--scale=10")

    assert done.returncode == 0, done.stderr
    assert sorted(os.listdir(copy / "results")) == ["pairs-x10.json", "pairs-x10.md"]
    (table,) = json.loads((copy / "results" / "pairs-x10.json").read_text())["tables"]
    assert (table["data"], table["fastest_peer"]) == ("Times 10.", None)


OUTSIDE = """
import itertools
import time

from beside import square
from harness import Workload

# Each reading of the clock is a second after the last, so a rate is the size of a batch.
ticks = itertools.count()


def check(path, output):
    numbers, fields = output
    assert numbers.tolist() == [*range(5)] * 2 and fields["square"].tolist() == [0, 1, 4, 9, 16] * 2


def pair(number):
    return number, {"square": square(number)}


def timed(batches):
    batches = iter(batches)
    yield next(batches)
    time.perf_counter = lambda: next(ticks)
    yield from batches


workload = Workload("Tuples.", check)


@workload.headrace
def headrace(path):
    import headrace as hr

    return timed(itertools.cycle(list(hr.Pipeline(range(5)).map(pair).batch(5))))


@workload.peer("torch")
def torch(path):
    from torch.utils.data import DataLoader

    return timed(itertools.cycle(list(DataLoader(list(map(pair, range(5))), 5))))
"""


@pytest.mark.slow
@pytest.mark.parametrize("contender", ["headrace", pytest.param("torch", marks=pytest.mark.slow)])
def test_a_workload_in_another_folder_with_batches_that_are_tuples(tmp_path, contender):
    pytest.importorskip(contender)
    (tmp_path / "my_tuples.py").write_text(OUTSIDE)
    (tmp_path / "beside.py").write_text("def square(number): return number * number")

    arguments = f"--only={contender}", "--quick", "--no-install", f"--out={tmp_path}"
    done = run(ROOT / "benchmarks", tmp_path / "my_tuples.py", *arguments, XDG_CACHE_HOME=str(tmp_path))

    assert done.returncode == 0, done.stderr
    document = json.loads((tmp_path / "my-tuples.json").read_text())
    assert document["workload"] == "my-tuples"
    assert document["tables"][0]["results"][contender]["rounds"] == [5]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("absent.py", None, "there is no file"),
        ("empty.py", "", "does not define `workload"),
        ("json.py", WORKLOAD, "Rename the file"),
        ("noop.py", WORKLOAD, "have one name"),
    ],
    ids=["absent", "empty", "hidden", "twice"],
)
def test_a_file_that_cannot_be_a_workload_is_refused(copy, tmp_path, name, text, message):
    if text is not None:
        (tmp_path / name).write_text(text)

    done = run(copy, "noop", tmp_path / name)

    assert done.returncode == 2 and message in done.stderr


def test_scale_is_refused_for_data_of_a_fixed_size(copy):
    done = run(copy, "noop", "--scale=10")

    assert done.returncode == 2
    assert "--scale does not apply to ['noop']" in done.stderr


def test_caffe_is_skipped_with_a_note_where_nothing_can_install_it(copy):
    with open(copy / "workloads" / "pairs.py", "a") as file:
        file.write('workload.peer("caffe")(pairs)')

    done = run(copy, "pairs", "--only=caffe", PATH=str(copy))

    assert done.returncode == 0, done.stderr
    assert "caffe skipped: `it comes from conda-forge, and none of micromamba" in done.stdout


def panels_of(picture):
    """For each workload: the ratio in its title, and the labels and the widths of its bars."""
    panels = {}
    for shape in ElementTree.fromstring(picture)[1:]:  # The first is the background.
        if title := re.fullmatch(r"(.+): ([\d.]+). the fastest peer", shape.text or ""):
            _, rates, widths = panels[title[1]] = float(title[2]), [], []
        elif shape.text is None:
            widths.append(float(shape.get("width")))
        elif shape.text.endswith("/s"):
            rates.append(int(shape.text.removesuffix("/s").replace(",", "")))
    return panels


def test_a_charts_ratio_is_that_of_its_bars_and_not_the_median_over_rounds(copy):
    medians = {"headrace": 1403.0, "slow": 351.0, "fast": 964.2}
    results = {
        name: {"name": name, "role": "peer" if name != "headrace" else name, "status": "ok", "median": median}
        for name, median in medians.items()
    }
    (copy / "results").mkdir()
    table = {"ratio_to_fastest_peer": 1.62, "results": results}
    (copy / "results" / "pairs.json").write_text(json.dumps({"tables": [table]}))

    picture = subprocess.check_output([sys.executable, copy / "chart.py", "pairs"], text=True)

    assert panels_of(picture) == {"pairs": (1.5, [1400, 964, 351], [200, 138, 50])}


def test_the_readmes_picture_agrees_with_itself_and_with_the_performance_page():
    panels, page = (
        panels_of((ROOT / "docs/speed.svg").read_text()),
        (ROOT / "docs/performance.md").read_text(),
    )

    assert len(panels) == 13
    for name, (ratio, rates, widths) in panels.items():
        ours, fastest = rates[0], max(rates[1:])
        assert ratio == round(ours / fastest, 1), name
        assert widths == pytest.approx([max(widths) * rate / max(rates) for rate in rates], abs=1), name
        name = name.removesuffix("-x10")
        assert re.search(rf"^\| `{name}`[^|]*\| {ours:,} \|[^|]*: {fastest:,} \|", page, re.MULTILINE), name
