"""`on="ray"`. The tests that need a cluster are in test_ray_cluster.py."""

import os
import sys
from importlib.util import find_spec

import numpy as np
import pytest

import headrace as hr
from headrace import formats
from headrace import transforms as T

needs_ray = pytest.mark.skipif(find_spec("ray") is None, reason="Ray is not installed")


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
