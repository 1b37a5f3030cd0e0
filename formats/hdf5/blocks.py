"""The blocks that an HDF5 source is shuffled and cached by. Saved states depend on these rules."""

import logging
from collections.abc import Sequence

import numpy as np

from headrace.formats.errors import FormatError
from headrace.formats.hdf5.column import Column
from headrace.formats.source import Ids
from headrace.formats.storage.blocks import Blocks

_MB = 1 << 20
_LEAST_BYTES = 4096  # About what it takes to keep a block, however small.
_MOST_BYTES = 32 * _MB  # A window holds twice this, and two windows are kept.
_MAX_BLOCKS = 1 << 25
_MANY_PIECES = 4
_REMEDY = "Change the chunks with `h5repack -l CHUNK=...`, to about 1 MB of whole rows."
_log = logging.getLogger("headrace")


def blocks_of(columns: Sequence[Column], starts: Ids, title: str) -> Blocks:
    """Blocks follow the chunks of the column with the widest rows. `starts` are the files' first ids."""
    counts, leader = np.diff(starts), max(columns, key=lambda column: column.row_bytes)
    row_bytes = sum(column.row_bytes for column in columns)
    steps = np.where(leader.steps > 1, leader.steps, max(_MB // row_bytes, 1))
    # A longer chunk of another column may be inflated for each block in it. Keep that to half the work.
    longer = sum(np.where(column.steps > steps, column.steps * column.row_bytes, 0) for column in columns)
    steps = np.minimum(steps * np.maximum(longer // (steps * row_bytes), 1), np.maximum(counts, 1))
    # Rows that are too many to hold are cut in pieces, each of which inflates their chunks again.
    pieces = -(-steps // max(_MOST_BYTES // row_bytes, 1))
    lengths = -(-steps // pieces)
    if (total := int((-(-counts // steps) * pieces).sum())) > _MAX_BLOCKS:
        raise FormatError(
            f"{title}: its rows lie in {total} blocks, over the limit of {_MAX_BLOCKS}. {_REMEDY}"
        )
    if pieces.max() >= _MANY_PIECES:
        _log.warning(
            "%s will be slow: a chunk spans too many rows to hold, so it is inflated %d times an epoch. %s",
            *(title, pieces.max(), _REMEDY),
        )
    firsts = []
    for start, stop, step, length in zip(starts[:-1], starts[1:], steps, lengths, strict=True):
        cuts = np.add.outer(np.arange(start, stop, step), np.arange(0, step, length))
        firsts.append(cuts[cuts < stop])
    size = max(int(lengths.max()) * row_bytes, _LEAST_BYTES)
    return Blocks(
        np.concatenate([*firsts, starts[-1:]]), max(min(32, 2 * _MOST_BYTES // size), 16 * _MB // size, 2)
    )
