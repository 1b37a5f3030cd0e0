"""Taking a look at a source that may be too large to read."""

import os

import numpy as np

import headrace as hr
from headrace.cli.dataset import Dataset
from headrace.formats.storage.stored import Stored

QUICK_BYTES = 256 << 20  # What a command that only takes a look may read.
_RUNS = 100


def scan_bytes(data: Dataset) -> int:
    """How much there is to go through to count the records."""
    if not (isinstance(data.source, Stored) and data.source.scans):
        return 0
    found = map(os.stat, filter(os.path.exists, data.source.files()))
    return sum(min(s.st_size, 512 * s.st_blocks) if data.sparse else s.st_size for s in found)


def glance(data: Dataset, count: int) -> hr.Pipeline:
    """`count` samples, if it has as many: from all over it, or from its start if it is long to scan."""
    pipe = hr.Pipeline(data.source)
    if scan_bytes(data) > QUICK_BYTES or (total := len(data.source)) <= count:
        return pipe.take(count)
    # In runs, since a row of a compressed data set costs its whole chunk.
    length, rng = -(-count // _RUNS), np.random.default_rng(0)
    starts = rng.choice(total // length, count // length, replace=False) * length
    ids = (starts[:, None] + np.arange(length)).ravel()
    return pipe.sample(np.union1d(ids, np.setdiff1d(np.arange(count), ids)[: count % length]))
