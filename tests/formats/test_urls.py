"""URLs that are refused. The tests that make requests are in cloud/."""

import os
import subprocess
import sys

import pytest
from command import image_folder, refusal

from headrace import formats


@pytest.mark.slow
@pytest.mark.parametrize("library", ["obstore", "aiohttp"])
def test_without_a_library_the_error_names_the_extra(library):
    code = f"import sys, headrace.formats as f; sys.modules[{library!r}] = None; len(f.Files(sys.argv[1]))"
    done = subprocess.run(
        [sys.executable, "-c", code, "http://127.0.0.1:9/a"], capture_output=True, text=True
    )
    assert "pip install 'headrace[cloud]'" in done.stderr


@pytest.mark.parametrize(
    "kind", [formats.Datums, formats.DatumWriter, formats.TFRecordWriter, formats.HDF5Writer]
)
def test_databases_and_writers_must_be_local(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=r"must be local, not the URL 'https://127.0.0.1/db'"):
        kind("https://me:hunter2@127.0.0.1/db?sig=hunter2")
    assert not os.listdir()


@pytest.mark.parametrize(
    ("url", "options", "message"),
    [
        ("ftp://me:hunter2@127.0.0.1/a", None, "start with one of s3://"),
        ("s3://me:hunter2@bucket/a", None, "Put keys and endpoint in storage_options"),
        ("http://me:hunter2/x@127.0.0.1/a", None, "In a password, write"),
        ("http://me:hunter2#x@127.0.0.1/a", None, "In a password, write"),
        ("az://container/a?sv=1&sig=hunter2", None, "has a signature"),
        ("s3://bucket/a?X-Amz-Signature=hunter2", None, "has a signature"),
        ("s3://bucket/a", "hunter2", "must be a dict"),
        ("s3://bucket/a", {"local_copy": "50GB"}, "number of bytes"),
    ],
)
def test_bad_arguments_are_refused_with_no_request(url, options, message):
    with pytest.raises(ValueError, match=message) as caught:
        formats.Files(url, storage_options=options)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "line",
    [
        *(f"{name} URL" for name in ("inspect", "check", "bench", "demo")),
        *("preview photos URL", "mean photos URL", "convert photos URL --to hdf5"),
    ],
)
def test_the_command_says_that_it_needs_a_local_path(line, tmp_path, monkeypatch):
    monkeypatch.chdir(image_folder(tmp_path / "photos").parent)
    said = refusal(*line.replace("URL", "http://127.0.0.1:9/a?sig=hunter2").split())
    assert "needs a local path" in said and "hunter2" not in said
    assert os.listdir() == ["photos"]
