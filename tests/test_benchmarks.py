"""The benchmark harness, run as a user runs it, on a workload that a user has added."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

WORKLOAD = """
import itertools

from harness import Workload


def check(path, output):
    assert output.tolist() == [0, 1, 0, 1], "not the pairs"


def pairs(path):
    return itertools.repeat([0, 1])


workload = Workload("Pairs of numbers.", check)
workload.headrace(pairs)
workload.peer("plain")(pairs)
workload.peer("wrong")(lambda path: itertools.repeat([1, 0]))
workload.peer("absent")(lambda path: __import__("no_such_loader"))
workload.limit(pairs)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the harness pins processes and reads /proc")
def test_an_added_workload_is_checked_measured_and_reported(tmp_path: Path) -> None:
    copy = tmp_path / "benchmarks"
    shutil.copytree(
        Path(__file__).parent.parent / "benchmarks", copy, ignore=shutil.ignore_patterns("results")
    )
    (copy / "workloads" / "pairs.py").write_text(WORKLOAD)

    done = subprocess.run(
        [
            sys.executable,
            copy / "run.py",
            "pairs",
            "--no-install",
            "--rounds=1",
            "--seconds=0.1",
            "--cores=1",
        ],
        env={**os.environ, "XDG_CACHE_HOME": str(tmp_path)},
        capture_output=True,
        text=True,
    )

    assert done.returncode == 1, done.stderr  # Because of the wrong peer.
    document = json.loads((copy / "results" / "pairs.json").read_text())
    (table,) = document["tables"]
    results = table["results"]
    assert {name: result["status"] for name, result in results.items()} == {
        "headrace": "ok",
        "plain": "ok",
        "wrong": "failed",
        "absent": "skipped",
        "limit": "ok",
    }
    ours, peer, limit = (results[name]["rounds"][0] for name in ("headrace", "plain", "limit"))
    assert (table["cores"], table["fastest_peer"]) == (1, "plain")
    assert table["ratio_to_fastest_peer"] == results["plain"]["headrace_ratio"] == ours / peer
    assert results["headrace"]["share_of_limit"] == ours / limit
    assert results["headrace"]["peak_pss_mb"] > 0
    assert "numpy" in document["versions"]["current"]

    markdown = (copy / "results" / "pairs.md").read_text()
    assert f"| headrace | {ours:,.0f} items/s |" in markdown
    assert "wrong failed: `wrong output: AssertionError: not the pairs`" in markdown
    assert "absent skipped: `ModuleNotFoundError: No module named 'no_such_loader'`" in markdown
