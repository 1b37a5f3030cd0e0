"""`on="ray"`. What needs a cluster is in ray_cases.py, which runs where there is no network but loopback."""

import os
import secrets
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from isolation import isolation

import headrace as hr
from headrace import formats
from headrace import transforms as T

needs_ray = pytest.mark.skipif(find_spec("ray") is None, reason="Ray is not installed")


@pytest.mark.slow
@needs_ray
@pytest.mark.timeout(400)
def test_on_a_cluster_of_two_nodes():
    if not (prefix := isolation()):
        pytest.skip("no network namespace can be made here")
    cases = Path(__file__).with_name("ray_cases.py")
    command = [sys.executable, "-m", "pytest", "-q", "-n0", "-m", "", cases]
    with tempfile.TemporaryDirectory() as folder:  # Short, since Ray's sockets go there.
        variables = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {
            "RAY_USAGE_STATS_ENABLED": "0",
            "AWS_EC2_METADATA_DISABLED": "true",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this keeps a node to loopback.
            "RAY_AUTH_TOKEN": secrets.token_hex(),  # Or Ray saves one in the home folder.
            "TMPDIR": folder,
        }
        assert subprocess.run([*prefix, *command], env=variables).returncode == 0


def test_with_no_ray_installed_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(hr.Error, match=r"not installed.*headrace\[ray\]"):
        list(hr.Pipeline(range(3)).map(abs, on="ray"))


@needs_ray
def test_with_no_connection_it_does_not_even_import_ray():
    with pytest.raises(hr.Error, match=r"starts no cluster.*ray\.init"):
        list(hr.Pipeline(range(3)).map(abs, on="ray"))
    assert "ray" not in sys.modules


def test_no_workers_runs_it_here_with_the_same_draws(pool):
    def pipe(on):
        return hr.Pipeline(range(20), on=on).map(lambda _: np.random.random(), on=on)

    assert list(pipe("ray").open(workers=0)) == list(pipe("process").open(workers=pool))
    assert set(hr.Pipeline(range(3)).map(lambda _: os.getpid(), on="ray").open(workers=0)) == {os.getpid()}


def test_explain_needs_no_cluster_and_shows_who_reads(tmp_path):
    (tmp_path / "cat").mkdir()
    (tmp_path / "cat" / "0.png").touch()

    def hops(on, **options):
        pipe = hr.Pipeline(formats.ImageFolder(tmp_path), on=on).map(T.DecodeImage())
        return " ".join(pipe.map(len, on="ray", **options).explain(workers=2).split())

    work = "transformer(DecodeImage) transformer(len)"
    assert f"on threads, 2 at once: reader parser 3. in Ray actors, 5 at once: {work}" in hops(
        None, concurrency=5
    )
    assert f"2. in Ray actors, 5 at once: reader parser {work}" in hops("ray", concurrency=5)
    assert "2. in Ray actors, one for each CPU at once: reader" in hops("ray")
