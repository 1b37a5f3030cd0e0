"""Tokenised documents in Parquet, where the work is decoding row groups and packing."""

import itertools
import time
from collections import defaultdict

import numpy as np
from harness import CACHE, Data, Workload, cores, published

FILES, DOCUMENTS, GROUP = 8, 8192, 1024
LENGTH, BATCH = 2048, 16
BLOCK = 16 * BATCH  # The rows that a peer's worker sends at once.


def data(scale=1):
    import pyarrow as pa
    import pyarrow.parquet as pq

    if not (path := CACHE / "data" / f"tokens-x{scale}").exists():
        rng = np.random.default_rng(0)
        with published(path) as folder:
            for number in range(FILES):
                lengths = np.ceil(rng.lognormal(np.log(400), 1, DOCUMENTS)).astype(np.int32)
                values = rng.integers(1, 50_257, lengths.sum(), np.int32)
                column = pa.ListArray.from_arrays(np.append(0, lengths.cumsum()).astype(np.int32), values)
                file = folder / f"train-{number:03}.parquet"
                pq.write_table(pa.table({"input_ids": column}), file, GROUP, compression="zstd")
                for copy in range(1, scale):
                    (folder / f"train-{copy * FILES + number:03}.parquet").hardlink_to(file)
    kept = " At this size headrace keeps every row group decoded, so compare with --scale 10." * (scale == 1)
    return Data(path, f"An item is a row of {LENGTH:,} tokens.{kept}")


def check(root, output):
    """Every row must be whole documents, or the parts of a long one, and then padding."""
    import pyarrow.parquet as pq

    pieces = defaultdict(list)  # By first token.
    for document in pq.read_table(sorted(root.iterdir())[:FILES])["input_ids"].to_numpy():
        for start in range(0, len(document), LENGTH):
            pieces[document[start]].append(document[start : start + LENGTH])
    rows = output["input_ids"]
    assert rows.shape == (2 * BATCH, LENGTH), f"two batches have the shape {rows.shape}"
    for rest in rows:
        while rest.any():
            found = [len(it) for it in pieces[rest[0]] if np.array_equal(it, rest[: len(it)])]
            assert found, "a row has tokens that are no document's"
            rest = rest[max(found) :]


workload = Workload(
    "Documents of a median 400 tokens, in 8 zstd Parquet files: shuffle, pack to 2,048, batch 16.",
    check,
    data=data,
    scalable=True,
)


def packed(root):
    import headrace as hr
    from headrace import formats

    return hr.Pipeline(formats.Parquet(root)).shuffle().pack(LENGTH).batch(BATCH)


@workload.headrace
def headrace(root):
    return packed(root).repeat()


@workload.probe("fill", "% of the rows")
def fill(root, seconds):
    counts = [(np.count_nonzero(batch["segment_ids"]), batch["segment_ids"].size) for batch in packed(root)]
    return 100 * np.divide(*np.sum(counts, axis=0))


@workload.probe("resume", "ms more than a fresh start")
def resume(root, seconds):
    """To the first batch of a new pipeline, from nine tenths of the way through an epoch."""
    with (pipe := packed(root)).open() as run:
        for _ in itertools.islice(run, len(pipe) * 9 // 10):
            pass
        deep = run.state_dict()

    def first_batch(state):
        started = time.perf_counter()
        with packed(root).open(state=state) as run:
            next(run)
            return time.perf_counter() - started

    return 1000 * np.median([first_batch(deep) - first_batch(None) for _ in range(3)])


@workload.peer("trl")
def trl(root):
    """A worker for each core streams its own files, and shuffles the files and the packed rows."""
    import datasets
    import torch
    from trl import pack_dataset

    files = sorted(map(str, root.iterdir()))

    class Rows(torch.utils.data.IterableDataset):
        def __iter__(self):
            rng = np.random.default_rng(worker := torch.utils.data.get_worker_info().id)
            own = [files[worker % len(files)]] if cores() > len(files) else files[worker :: cores()]
            streams = [datasets.IterableDataset.from_parquet(file).with_format("arrow") for file in own]
            streams = [pack_dataset(each, LENGTH, "bfd_split", {"batch_size": GROUP}) for each in streams]
            while True:
                for number in rng.permutation(len(streams)):
                    for table in streams[number].iter(BLOCK):
                        yield self.padded(table["input_ids"].combine_chunks(), rng)

        def padded(self, column, rng):
            rows = np.zeros((len(column), LENGTH), np.int32)
            values, bounds = column.values.to_numpy(), column.offsets.to_numpy()
            for row, start, stop in zip(rng.permutation(len(rows)), bounds, bounds[1:], strict=False):
                rows[row, : stop - start] = values[start:stop]
            return rows

    for rows in torch.utils.data.DataLoader(Rows(), batch_size=None, num_workers=cores()):
        yield from ({"input_ids": batch} for batch in rows.split(BATCH) if len(batch) == BATCH)


@workload.limit
def limit(root):
    """Decode a row group, and pack it with headrace's kernel."""
    import pyarrow.parquet as pq

    from headrace.transforms import packing

    files, rng = [pq.ParquetFile(path) for path in sorted(root.iterdir())], np.random.default_rng()
    groups = [(file, group) for file in files for group in range(file.num_row_groups)]
    while True:
        for file, group in (groups[at] for at in rng.permutation(len(groups))):
            column = file.read_row_group(group, use_threads=False)["input_ids"].chunk(0)
            values, bounds = column.values.to_numpy(), column.offsets.to_numpy().astype(np.int64)
            order = rng.permutation(len(column))
            layout = packing.lay_out(np.diff(bounds)[order], LENGTH, "best_fit")
            tokens, segments, positions = np.empty((3, layout.rows, LENGTH), np.int32)
            packing.fill(tokens, layout, values, bounds[order], 0)
            packing.number(segments, positions, layout.sizes, layout.bounds)
            for start in range(0, layout.rows, BATCH):
                yield {"input_ids": tokens[start : start + BATCH]}
