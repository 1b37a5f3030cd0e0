"""The blocks that an HDF5 source is shuffled and cached by. Saved states depend on these rules."""

from collections.abc import Sequence

import numpy as np

from headrace.formats.errors import FormatError
from headrace.formats.hdf5.column import Column
from headrace.formats.source import Ids
from headrace.formats.storage.blocks import Blocks

_MB = 1 << 20
_LEAST_BYTES = 4096  # About what it takes to keep a block, however small.
_MAX_BLOCKS = 1 << 25


def blocks_of(columns: Sequence[Column], starts: Ids) -> Blocks:
    """Blocks follow the chunks of the column with the widest rows. `starts` are the files' first ids."""
    counts, leader = np.diff(starts), max(columns, key=lambda column: column.row_bytes)
    row_bytes = sum(column.row_bytes for column in columns)
    steps = np.where(leader.steps > 1, leader.steps, max(_MB // row_bytes, 1))
    # A longer chunk of another column may be inflated for each block in it. Keep that to half the work.
    longer = sum(np.where(column.steps > steps, column.steps * column.row_bytes, 0) for column in columns)
    steps = np.minimum(steps * np.maximum(longer // (steps * row_bytes), 1), np.maximum(counts, 1))
    if (total := int((-(-counts // steps)).sum())) > _MAX_BLOCKS:
        raise FormatError(
            f"its rows lie in {total} runs of chunks, over the limit of {_MAX_BLOCKS}. "
            "Make larger chunks with `h5repack -l CHUNK=...`."
        )
    size = max(int(steps.max()) * row_bytes, _LEAST_BYTES)
    firsts = [np.arange(*span) for span in zip(starts[:-1], starts[1:], steps, strict=True)]
    return Blocks(
        np.concatenate([*firsts, starts[-1:]]), max(min(32, 128 * _MB // size), 16 * _MB // size, 2)
    )
