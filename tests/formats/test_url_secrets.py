"""No error, log line or description shows a URL's password or query, wherever and however it was given."""

import os
import traceback
from pathlib import Path

import pytest

import headrace as hr
from headrace import caffe, formats

SECRET = "hunter2"
FORMS = {
    "spaced": lambda url: f" \t{url}\n",
    "quoted": lambda url: f'"{url}"',
    "capitals": lambda url: url.replace("http", "HTTP"),
    "Path": Path,
    "Path, as text": lambda url: str(Path(url)),
    "absolute": os.path.abspath,
    "joined": lambda url: os.path.join("data", url),
    "bytes": str.encode,
    "in a list": lambda url: [url],
    "with spaces": lambda url: url.replace("list", "my list").replace("me:", "me:a "),
    "long": lambda url: url.replace(f"{SECRET}@", f"{SECRET * 400}@"),
    "plain": str,
}


class Own(formats.Source):
    def __init__(self, file):
        self.file = file

    def __len__(self):
        return 1

    def locate(self, ids):
        return [formats.Extent(self.file)]

    def parse(self, records, ids):
        return list(records)


def written(text):
    Path("file").write_text(text)
    return "file"


def text(url):
    return os.fsdecode(url[0] if isinstance(url, list) else url).strip()


def set_up(kind, **parameters):
    with kind(batch_size=1, **parameters) as layer:
        layer.setup([], [caffe.Blob(), caffe.Blob()])


def net(kind, fields):
    return caffe.Net(written(f'layer {{ name: "a" type: "{kind}" top: "b" top: "c" {fields} }}'))


PLACES = {
    "Pipeline": hr.Pipeline,
    "map": lambda url: hr.Pipeline([1]).map(url),
    "cache": lambda url: hr.Pipeline([1]).cache(url),
    "trace": lambda url: hr.Pipeline([1]).open(trace=url),
    "TextLines": lambda url: len(formats.TextLines(url)),
    "HDF5": lambda url: len(formats.HDF5(url, "a")),
    "ImageFolder": lambda url: len(formats.ImageFolder(url)),
    "ImageList": lambda url: len(formats.ImageList(url)),
    "its root": lambda url: list(hr.Pipeline(formats.ImageList(written("a.jpg 1"), url))),
    "its rows": lambda url: list(hr.Pipeline(formats.ImageList(written(f"{text(url)}\t1")))),
    "an extent": lambda url: list(hr.Pipeline(Own(url))),
    "Datums": formats.Datums,
    "DatumWriter": formats.DatumWriter,
    "HDF5Writer": formats.HDF5Writer,
    "TFRecordWriter": formats.TFRecordWriter,
    "Net": caffe.Net,
    "Data": lambda url: set_up(caffe.DataLayer, source=url),
    "HDF5Data": lambda url: set_up(caffe.HDF5DataLayer, source=url),
    "its list": lambda url: set_up(caffe.HDF5DataLayer, source=written(text(url))),
    "ImageData": lambda url: set_up(caffe.ImageDataLayer, source=url),
    "its images": lambda url: set_up(caffe.ImageDataLayer, source=written(f"{text(url)} 1")),
    "root_folder": lambda url: set_up(caffe.ImageDataLayer, source=written("a.jpg 1"), root_folder=url),
    "WindowData": lambda url: set_up(caffe.WindowDataLayer, source=url),
    "its windows": lambda url: set_up(
        caffe.WindowDataLayer, source=written(f"# 0\n{text(url)}\n3 9 9\n1\n1 1 0 0 4 4"), crop_size=2
    ),
    "mean_file": lambda url: caffe.DataTransformer(mean_file=url),
    "a prototxt": lambda url: net("HDF5Data", f"hdf5_data_param {{ batch_size: 1 source: '{text(url)}' }}"),
    "an open string": lambda url: net("Data", f"data_param {{ source: '{text(url)}"),
    "a number": lambda url: net("Data", f"data_param {{ batch_size: '{text(url)}' }}"),
}


@pytest.fixture(autouse=True)
def no_requests(tmp_path, monkeypatch):
    """A process that has made one cannot fork. The errors of requests are tested in cloud/."""

    def refuse():
        raise hr.Error("a request")

    monkeypatch.setattr("headrace.formats.remote.client.check_usable", refuse)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("place", PLACES)
def test_no_error_shows_them(place, caplog):
    for name, form in FORMS.items():
        if (place, name) in (("Pipeline", "in a list"), ("an extent", "in a list")):
            continue  # A list is a source, and is no file.
        with pytest.raises((hr.Error, ValueError, OSError, TypeError)) as caught:
            PLACES[place](form(f"http://me:{SECRET}@127.0.0.1:9/list.txt?token={SECRET}"))
        error, shown = caught.value, caplog.text + "".join(traceback.format_exception(caught.value))
        while error:
            shown, error = f"{shown}{error!r} {error} {vars(error)}", error.__cause__ or error.__context__
        assert SECRET not in shown, name
        assert os.listdir() in ([], ["file"]), name


@pytest.mark.parametrize("form", ["spaced", "quoted", "capitals", "plain"])
def test_nor_does_a_description(form):
    url = FORMS[form](f"http://me:{SECRET}@127.0.0.1:9/list.txt?token={SECRET}")
    pipe = hr.Pipeline(formats.Files(url))
    assert repr(pipe) == "Pipeline(Files('http://127.0.0.1:9/list.txt'), seed=0)"
    layer = caffe.ImageDataLayer(source=url)
    assert SECRET not in repr(
        [layer, layer.image_data_param, hr.Pipeline([url]), hr.Pipeline([url]).explain()]
    )


def test_a_mirror_may_have_a_folder_that_is_named_like_a_scheme():
    (file := Path("https:/host/get?id=1")).parent.mkdir(parents=True)
    file.write_text("a\n")
    assert list(formats.TextLines(file)) == list(formats.TextLines("https:/host/get*")) == ["a"]
