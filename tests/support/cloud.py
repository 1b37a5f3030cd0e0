"""What the tests in formats/cloud/ share."""

import importlib
import sys
from datetime import timedelta
from functools import partial

import numpy as np
import running
from command import put

from headrace import formats

SECRET = "hunter2hunter2"
QUICK = {"retry_config": {"max_retries": 2, "backoff": {"init_backoff": timedelta(milliseconds=1)}}}
ODD_NAMES = ["a b", "é%20#?+", "x-1", "x.1", "x/1", "x[1]/2", ".hidden", ".git/3", "__MACOSX/4", "Thumbs.db"]

zstd = importlib.import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
collect = partial(running.collect, workers=2)


def noise(size, seed=0):
    return np.random.default_rng(seed).bytes(size)


def write_records(path, count, size, seed=0, compression=None):
    with formats.TFRecordWriter(path, compression) as writer:
        for index in range(count):
            writer.write(noise(size + index, [seed, index]))


def pathless(sample):
    return {k: v for k, v in sample.items() if k != "path"} if isinstance(sample, dict) else sample


def same(ours, theirs):
    np.testing.assert_equal([*map(pathless, ours)], [*map(pathless, theirs)])


class Pieces(formats.Source):
    def __init__(self, extents, storage_options=None):
        self.extents, self.storage_options = [formats.Extent(*extent) for extent in extents], storage_options

    def __len__(self):
        return len(self.extents)

    def locate(self, ids):
        return [self.extents[index] for index in ids]

    def parse(self, records, ids):
        return list(records)


def photos(web, count, size=100, **options):
    for index in range(count):
        put(web.folder / f"{index}.jpg", noise(size, index))
    (web.folder / "list").write_text("".join(f"{index}.jpg {index}\n" for index in range(count)))
    len(source := formats.ImageList(web.folder / "list", root=web.url, storage_options=options))
    return source


def local_photos(web):
    return formats.ImageList(web.folder / "list")
