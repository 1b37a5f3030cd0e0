"""Mix two corpora, pack them, train a tiny language model on two ranks, and resume on one. It needs torch."""

import tempfile
from itertools import islice
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import headrace as hr
from headrace import formats
from headrace import transforms as T

LENGTH, WIDTH, HEADS, ROWS_IN_STEP = 64, 32, 2, 8


def write_corpora(folder):
    rng, words = np.random.default_rng(0), ["the", "mill", "race", "turns", "a", "wheel"]
    prose = (" ".join(rng.choice(words, rng.integers(2, 20))) for _ in range(400))
    sums = (f"{a}+{b}={a + b}" for a, b in rng.integers(100, size=(400, 2)))
    (folder / "prose.txt").write_text("\n".join(prose))
    (folder / "sums.txt").write_text("\n".join(sums))


def tokenize(texts):
    return [{"input_ids": np.frombuffer(text.encode(), np.uint8)} for text in texts]


def make_pipeline(folder, world_size):
    corpora = [hr.Pipeline(formats.TextLines(folder / name)).shuffle() for name in ("prose.txt", "sums.txt")]
    documents = hr.mix(corpora, [3, 1], until="all").batch(100).flat_map(tokenize, on="thread")
    # With shard after pack, every rank is at the same place, so one state fits any world size.
    return documents.pack(LENGTH, window=200).shard().batch(ROWS_IN_STEP // world_size).map(T.CausalLabels())


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, dropout=0, batch_first=True)
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, input_ids, segment_ids, position_ids):
        # A token attends to the earlier tokens of its own document.
        visible = (segment_ids[:, :, None] == segment_ids[:, None, :]).tril()
        states = self.tokens(input_ids.long()) + self.positions(position_ids)
        return self.head(self.layer(states, ~visible.repeat_interleave(HEADS, 0)))


def train(rank, world_size, folder, steps):
    dist.init_process_group(
        "gloo", (folder / f"ranks-{world_size}").as_uri(), rank=rank, world_size=world_size
    )
    torch.manual_seed(0)
    torch.set_num_threads(1)  # The ranks share one machine.
    model = nn.parallel.DistributedDataParallel(Model())
    optimizer, checkpoint = torch.optim.Adam(model.parameters(), 0.01), folder / "checkpoint.pt"
    loader = hr.Loader(make_pipeline(folder, world_size), with_mask=True)
    parts, tokens, losses = {"model": model, "optimizer": optimizer, "data": loader}, torch.tensor(0), []
    if checkpoint.exists():
        for name, state in torch.load(checkpoint).items():
            parts[name].load_state_dict(state)

    for batch, mask in islice(loader, steps):
        labels = batch.pop("labels")[:, 1:]
        total = nn.functional.cross_entropy(model(**batch)[:, :-1].mT, labels, reduction="sum")
        loss = total / (labels != -100).sum().clamp(min=1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        tokens += batch["segment_ids"][mask].count_nonzero()
        losses.append(loss.item())

    dist.all_reduce(tokens)
    if rank == 0:
        torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint)
        print(
            f"world size {world_size}: {tokens} tokens, loss from {losses[0]:.2f} to {losses[-1]:.2f}",
            flush=True,
        )
    loader.close()
    dist.destroy_process_group()


def main():
    with tempfile.TemporaryDirectory() as name:
        write_corpora(folder := Path(name))
        size = sum(len(line) for path in folder.glob("*.txt") for line in path.read_text().splitlines())
        print(f"the corpora: {size} tokens", flush=True)
        torch.multiprocessing.spawn(train, (2, folder, 20), nprocs=2)
        train(0, 1, folder, None)


if __name__ == "__main__":
    main()
