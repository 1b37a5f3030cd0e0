import os
import shutil
from pathlib import Path

import pytest
from command import image_folder, put, refusal, result, run

import headrace as hr
from headrace import formats


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    return tmp_path / "home/headrace"


@pytest.fixture
def pipe(tmp_path, home):
    """A pipeline whose cache is full. There is also an index, and a local copy."""
    pipe = hr.Pipeline(formats.ImageFolder(image_folder(tmp_path / "images"))).cache(tmp_path / "kept")
    assert len(list(pipe)) == 6
    assert len(formats.TextLines(put(tmp_path / "text", b"a\nb\n"))) == 2
    put(home / "copies/0123/ab/part.0", bytes(5000))
    return pipe


def kinds(*arguments, status=0):
    return [entry["kind"] for entry in result("cache", *arguments, status=status)["entries"]]


def test_list_shows_each_thing_with_its_size(pipe, tmp_path):
    listed = result("cache", "list")
    assert [entry["kind"] for entry in listed["entries"]] == ["cache", "indexes", "local copy"]
    for entry in listed["entries"]:
        files = (path for path in Path(entry["path"]).rglob("*") if path.is_file())
        assert entry["bytes"] == sum(path.stat().st_size for path in files) > 0
    assert listed["bytes"] == sum(entry["bytes"] for entry in listed["entries"])
    cache = listed["entries"][0]
    assert "ImageFolder" in cache["of"] and Path(cache["path"]).parent == tmp_path / "kept"
    assert kinds("list", tmp_path / "kept") == kinds("list", cache["path"]) == ["cache"]
    assert cache["path"] in (out := run("cache", "list").out) and "5.0 kB" in out


def test_clean_removes_a_disk_cache_only_when_asked(pipe, tmp_path):
    assert kinds("clean") == ["indexes", "local copy"]
    assert kinds("list") == ["cache"]
    assert kinds("clean", "--all") == ["cache"]
    assert kinds("list") == os.listdir(tmp_path / "kept") == []
    assert len(list(pipe)) == 6


def test_clean_leaves_the_users_files(pipe, tmp_path):
    own = [put(tmp_path / "kept" / name, b"{}") for name in ("notes", "f" * 32, f"{'0' * 32}/manifest.json")]
    assert kinds("clean", tmp_path / "kept") == ["cache"]
    assert all(path.exists() for path in own)
    assert kinds("list") == ["indexes", "local copy"]


def test_a_cache_that_is_in_use_or_recent_is_kept(pipe, tmp_path):
    with pipe.repeat().open() as items:
        next(items)
        assert kinds("clean", tmp_path / "kept", status=1) == []
    assert kinds("clean", "--all", "--older-than", 1) == []
    for path in (tmp_path / "kept").rglob("*"):
        os.utime(path, (1e9, 1e9))
    assert kinds("clean", "--all", "--older-than", 1) == ["cache"]


def test_caches_of_the_first_release(tmp_path, home):
    folder = shutil.copytree(Path(__file__).parents[1] / "data/cache_v1", tmp_path / "old")
    assert kinds("list", folder) == kinds("clean", folder) == ["cache", "cache"]
    assert os.listdir(folder) == []


def test_nothing_to_show(tmp_path, home):
    assert kinds("list") == kinds("clean", "--all") == []
    assert "is not a folder" in refusal("cache", "clean", tmp_path / "absent")
