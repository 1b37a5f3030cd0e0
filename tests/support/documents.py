"""Documents whose every token is unique, so that a lost, repeated or misplaced token shows."""

import json
import struct
from itertools import islice

import numpy as np
from command import put

STRIDE = 100_000
"""Token `t` of document `d` is `d * STRIDE + t + 1`."""
_CODES = {"uint8": 1, "int32": 4, "uint16": 8}


def document(number, length):
    tokens = number * STRIDE + np.arange(1, length + 1)
    return {"input_ids": tokens, "weights": (-tokens).astype(np.float64), "name": f"d{number}"}


def documents(lengths, first=0):
    return [document(number, length) for number, length in enumerate(lengths, first)]


def megatron(path, documents, dtype="uint16", modes=False):
    """Write Megatron's pair of files. Each document is a list of sequences."""
    sequences = [np.array(sequence, dtype) for document in documents for sequence in document]
    lengths = np.array(list(map(len, sequences)), "<i4")
    pointers = (lengths.cumsum(dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    firsts = np.cumsum([0, *map(len, documents)], dtype="<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, _CODES[dtype], len(lengths), len(firsts))
    put(path.with_suffix(".idx"), b"".join([header, lengths, pointers, firsts, bytes(modes * len(lengths))]))
    return put(path.with_suffix(".bin"), b"".join(sequences))


def some_lengths(count, longest, seed=0):
    return np.random.default_rng(seed).integers(0, longest + 1, count).tolist()


def every_token(items, most=None):
    return sorted(token for item in items for token in item["input_ids"][:most].tolist())


def segments_of(row):
    """The tokens of each segment, after checking all that a row promises."""
    tokens, segments, positions = (
        np.asarray(row[name]) for name in ("input_ids", "segment_ids", "position_ids")
    )
    real = int((segments > 0).sum())
    assert real and not (tokens[real:].any() or segments[real:].any() or positions[real:].any())
    assert (np.asarray(row["weights"]) == -tokens).all()
    assert segments[0] == 1 and set(np.diff(segments[:real])) <= {0, 1}
    found = []
    for number in range(1, segments.max() + 1):
        own = segments == number
        assert positions[own].tolist() == list(range(own.sum()))
        assert (tokens[own] - tokens[own][0] == positions[own]).all()
        found.append(tokens[own].tolist())
    return found


def tokens_in(rows):
    return sorted(token for row in rows for segment in segments_of(row) for token in segment)


def real_rows(batches):
    return [
        {name: column[at] for name, column in batch.items()}
        for batch in batches
        for at in np.flatnonzero(batch.mask)
    ]


def plain(items):
    return [{name: np.asarray(value).tolist() for name, value in item.items()} for item in items]


def first(pipe, count, workers=0, **options):
    """Up to `count` items, and the state after them."""
    with pipe.open(workers=workers, **options) as run:
        return list(islice(run, count)), json.loads(json.dumps(run.state_dict()))
