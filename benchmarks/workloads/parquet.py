"""Rows of a table in random order, where the work is to decode each row group once and gather from it."""

import numpy as np
from harness import CACHE, Data, Workload, cores, published, warm

from workloads import _loaders

FILES, ROWS, GROUP, WIDTH, BATCH = 8, 131_072, 16_384, 32, 1024
WINDOW = 4  # The row groups that the limit mixes. The peers' buffers hold as many rows.
MOST_STORED = 10  # A larger scale repeats this one's files, by hard links.


def build(scale=1):
    if not (root := CACHE / "data" / f"parquet-x{scale}").exists():
        stored = files(build(MOST_STORED).path) if scale > MOST_STORED else []
        with published(root) as folder:
            for number in range(FILES * scale):
                if stored:
                    (folder / f"{number:04d}.parquet").hardlink_to(stored[number % len(stored)])
                else:
                    write(folder / f"{number:04d}.parquet", number)
    kept = " At this size headrace keeps every row group decoded, so compare with --scale 10." * (scale == 1)
    return Data(root, f"Data: {FILES * scale * ROWS:,} synthetic rows, {warm(root) / 1e6:,.0f} MB.{kept}")


def write(path, number):
    import pyarrow as pa
    import pyarrow.parquet as pq

    ids = np.arange(ROWS) + number * ROWS
    values = np.random.default_rng(number).standard_normal((ROWS, WIDTH), np.float32)
    values[:, 0] = ids % 1000
    features = pa.ListArray.from_arrays(np.arange(ROWS + 1, dtype=np.int32) * WIDTH, values.ravel())
    table = pa.table({"id": ids, "label": ids % 1000, "features": features})
    pq.write_table(table, path, GROUP, compression="zstd")


def files(root):
    return sorted(map(str, root.glob("*.parquet")))


def check(root, output):
    ids, features = output["id"], output["features"]
    assert (features.shape, features.dtype) == ((2 * BATCH, WIDTH), np.float32), "the features' form is wrong"
    copies = -(-len(files(root)) // (FILES * MOST_STORED))
    assert np.unique(ids, return_counts=True)[1].max() <= copies, "a row came more often than it is stored"
    assert (output["label"] == ids % 1000).all() and (features[:, 0] == ids % 1000).all(), "rows are torn"
    assert len(set((ids // GROUP).tolist())) >= 2 and (np.diff(ids) == 1).mean() < 0.1, "rows are in order"


workload = Workload(
    "zstd Parquet in groups of 16,384 rows: two int64 and a list of 32 float32, shuffled, batch 1,024.",
    check,
    data=build,
    scalable=True,
)


@workload.headrace
def pipeline(root):
    import headrace as hr
    from headrace import formats

    return hr.Pipeline(formats.Parquet(root)).shuffle().batch(BATCH).repeat()


def columns(table):
    found = {name: table[name].combine_chunks() for name in table.column_names}
    features = found.pop("features").flatten().to_numpy().reshape(-1, WIDTH)
    return {name: column.to_numpy() for name, column in found.items()} | {"features": features}


@workload.peer("datasets")
def hugging_face(root):
    """Streaming, in Arrow's format, which is its quickest."""
    import datasets

    stream = datasets.IterableDataset.from_parquet(files(root)).with_format("arrow")
    stream = stream.shuffle(seed=0, buffer_size=WINDOW * GROUP)
    for epoch in range(1 << 30):
        stream.set_epoch(epoch)
        yield from map(columns, stream.iter(BATCH, drop_last_batch=True))


def stack(rows):
    batch = _loaders.stack(rows)
    return batch | {"features": batch["features"].astype(np.float32)}


@workload.peer("grain")
def grain_reader(root):
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    tools = grain.experimental
    parts = grain.MapDataset.source(files(root)).shuffle(seed=0).repeat().map(tools.ParquetIterDataset)
    rows = tools.InterleaveIterDataset(parts, cycle_length=WINDOW)
    rows = tools.WindowShuffleIterDataset(rows, window_size=WINDOW * GROUP, seed=0)
    return rows.batch(BATCH, batch_fn=stack).mp_prefetch(grain.MultiprocessingOptions(num_workers=cores()))


@workload.limit
def limit(root):
    """pyarrow decodes four row groups at a time, and NumPy gathers from them."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    opened = [pq.ParquetFile(file, pre_buffer=False) for file in files(root)]
    groups = [(file, group) for file in opened for group in range(file.num_row_groups)]
    order, rng = _loaders.endless(groups, shuffle=True), np.random.default_rng()
    while True:
        chosen = [next(order) for _ in range(WINDOW)]
        window = columns(pa.concat_tables(file.read_row_group(at, use_threads=False) for file, at in chosen))
        for rows in rng.permutation(WINDOW * GROUP).reshape(-1, BATCH):
            yield {name: column.take(rows, 0) for name, column in window.items()}
