"""A source of your own: windows of a file of token ids. Shuffling, sharding and resuming come with it."""

import os
import tempfile

import numpy as np

import headrace as hr
from headrace.formats import Extent, Source


class Tokens(Source):
    """`length` uint16 tokens, and as the target, the token that follows each."""

    def __init__(self, path, length):
        self.path, self.length = os.path.abspath(path), length

    def __len__(self):
        return (os.path.getsize(self.path) // 2 - 1) // self.length

    def locate(self, ids):
        return [Extent(self.path, 2 * self.length * index, 2 * (self.length + 1)) for index in ids.tolist()]

    def parse(self, records, ids):
        tokens = np.frombuffer(b"".join(records), "<u2").reshape(len(ids), -1)
        return {"input": tokens[:, :-1].astype(np.int64), "target": tokens[:, 1:].astype(np.int64)}


if __name__ == "__main__":
    with tempfile.NamedTemporaryFile() as file:
        np.arange(1000, dtype="<u2").tofile(file.name)
        for batch in hr.Pipeline(Tokens(file.name, 100)).shuffle().batch(4):
            print(batch["input"].shape, (batch["input"] + 1 == batch["target"]).all())
