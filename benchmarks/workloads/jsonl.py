"""Documents in JSON Lines, in random order, where the work is parsing."""

import json

import numpy as np
from harness import CACHE, Data, Workload, cores, published, warm

from workloads import _loaders

FILES, LINES, WORDS, BATCH = 8, 16_384, 300, 256
BUFFER = 16_384  # The lines that a peer's shuffle holds.


def build(scale=1):
    """As in text from the web, a document has line breaks and quotes, and most have a few other escapes."""
    if not (root := CACHE / "data" / f"jsonl-x{scale}").exists():
        rng = np.random.default_rng(0)
        words = [bytes(rng.integers(97, 123, rng.integers(2, 10), np.uint8)).decode() for _ in range(5000)]
        words = np.array(words + ["end.\n"] * 150 + ['"so"'] * 25 + ["it\u2019s", "caf\xe9"] * 15, object)
        with published(root) as folder:
            for number in range(FILES):
                with open(file := folder / f"{number:04d}.jsonl", "w") as lines:
                    for id in range(number * LINES, (number + 1) * LINES):
                        text = " ".join([str(id), *rng.choice(words, WORDS)])
                        print(json.dumps({"id": id, "text": text, "source": f"site-{id % 100}"}), file=lines)
                for copy in range(1, scale):
                    (folder / f"{copy * FILES + number:04d}.jsonl").hardlink_to(file)
    return Data(root, f"Data: {FILES * scale * LINES:,} synthetic documents, {warm(root) / 1e6:,.0f} MB.")


def files(root):
    return sorted(map(str, root.glob("*.jsonl")))


def check(_, output):
    ids = output["id"].tolist()
    assert len(ids) == 2 * BATCH and (np.diff(ids) == 1).mean() < 0.1, "lines are in order"
    assert [int(text.split(" ", 1)[0]) for text in output["text"]] == ids, "documents are torn"
    assert list(output["source"]) == [f"site-{id % 100}" for id in ids], "documents are torn"


workload = Workload(
    "JSON Lines: documents of 2 KB with three fields, shuffled, batch 256, with the texts as Python strings.",
    check,
    data=build,
    scalable=True,
)


@workload.headrace
def pipeline(root):
    import headrace as hr
    from headrace import formats

    return hr.Pipeline(formats.JsonLines(root)).shuffle().batch(BATCH).repeat()


def streamed(paths):
    """Streaming, in Arrow's format, which is its quickest."""
    import datasets

    stream = datasets.IterableDataset.from_json(paths).with_format("arrow")
    stream = stream.shuffle(seed=0, buffer_size=BUFFER)
    for epoch in range(1 << 30):
        stream.set_epoch(epoch)
        for table in stream.iter(BATCH, drop_last_batch=True):
            texts = {name: table[name].to_numpy().tolist() for name in ("text", "source")}
            yield {"id": table["id"].to_numpy(), **texts}


@workload.peer("datasets")
def hugging_face(root):
    return streamed(files(root))


@workload.peer("datasets-workers", "datasets")
def hugging_face_in_workers(root):
    """A worker for each core streams its own files."""
    import torch

    class Batches(torch.utils.data.IterableDataset):
        def __iter__(self):
            paths, worker = files(root), torch.utils.data.get_worker_info().id
            return streamed(paths[worker % len(paths) :: cores()])

    return torch.utils.data.DataLoader(Batches(), batch_size=None, num_workers=cores(), collate_fn=dict)


@workload.limit
def limit(root):
    """Parse lines that are already in memory."""
    import msgspec

    decode, rng = msgspec.json.Decoder().decode, np.random.default_rng()
    with open(next(_loaders.endless(files(root), shuffle=True)), "rb") as file:
        lines = file.readlines()
    while True:
        for rows in rng.permutation(len(lines)).reshape(-1, BATCH).tolist():
            samples = [decode(lines[row]) for row in rows]
            texts = {name: [sample[name] for sample in samples] for name in ("text", "source")}
            yield {"id": np.array([sample["id"] for sample in samples]), **texts}
