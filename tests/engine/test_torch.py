"""The Loader in place of a DataLoader, with real torch."""

import json
import os
import random
import socket
import subprocess
import sys
import textwrap
from collections import namedtuple

import numpy as np
import pytest
from PIL import Image, ImageOps

import headrace as hr
from headrace import transforms as T

torch = pytest.importorskip("torch")
data = torch.utils.data

Pair = namedtuple("Pair", "x y")


class Samples(data.Dataset):
    def __init__(self, make):
        self.make = make

    def __len__(self):
        return 7

    def __getitem__(self, index):
        return self.make(index)


class SplitAmongWorkers(data.IterableDataset):
    def __len__(self):
        return 7

    def __iter__(self):
        info = data.get_worker_info()
        for n in range(7) if info is None else range(info.id, 7, info.num_workers):
            yield torch.full((2,), n), n


TENSORS = data.TensorDataset(torch.arange(28.0).reshape(7, 2, 2).half(), torch.arange(7, dtype=torch.int32))
DATASETS = {
    "tensors": Samples(lambda n: torch.full((2, 3), n / 2).T),
    "tuples": Samples(lambda n: (np.full(2, n, np.uint8), n, n > 2, np.float32(n), f"name {n}")),
    "named tuples": Samples(lambda n: Pair(torch.tensor(n), np.float64(n))),
    "dicts": Samples(lambda n: {"x": torch.ones(2) * n, "more": {"label": n, "path": str(n)}}),
    "TensorDataset": TENSORS,
    "Subset": data.Subset(TENSORS, [5, 0, 3, 3]),
    "ConcatDataset": data.ConcatDataset([TENSORS, data.Subset(TENSORS, [1])]),
    "IterableDataset": SplitAmongWorkers(),
}


def described(batch):
    """Where a DataLoader makes a list of a plain tuple, the Loader keeps it a tuple."""
    if isinstance(batch, torch.Tensor):
        return batch.dtype, batch.tolist()
    if isinstance(batch, dict):
        return type(batch), {name: described(value) for name, value in batch.items()}
    if isinstance(batch, tuple | list):
        return getattr(batch, "_fields", None), list(map(described, batch))
    return batch


@pytest.mark.slow
@pytest.mark.parametrize("name", DATASETS)
def test_an_unchanged_dataset_gives_a_dataloaders_batches(name, pool):
    theirs = data.DataLoader(DATASETS[name], batch_size=3)
    with hr.Loader(hr.Pipeline(DATASETS[name]).batch(3), workers=pool) as ours:
        assert (len(ours), ours.batch_size, ours.dataset) == (len(theirs), 3, theirs.dataset)
        assert described(list(ours)) == described(list(ours)) == described(list(theirs))


def test_a_collate_function_of_torchs(pool):
    pipe = hr.Pipeline(TENSORS).batch(3, collate=lambda samples: tuple(data.default_collate(samples)))
    with hr.Loader(pipe, workers=pool) as tensors, hr.Loader(pipe, output="numpy", workers=0) as arrays:
        assert described(list(tensors)) == described(list(data.DataLoader(TENSORS, batch_size=3)))
        assert [type(x) for x, _ in arrays] == [np.ndarray] * 3


def test_tensors_share_the_batchs_memory_unless_torch_cannot():
    seen = []

    def views(batch):
        seen.append(batch)
        return batch, batch[::-1], batch.astype(">i4")

    with hr.Loader(hr.Pipeline(range(2)).batch(3, last="pad").map(views), workers=0) as loader:
        [(same, flipped, swapped)] = loader
    assert same.data_ptr() == seen[0].ctypes.data
    assert (flipped.tolist(), swapped.tolist()) == ([1, 1, 0], [0, 1, 1])
    assert described(loader.mask) == (torch.bool, [True, True, False])


@pytest.mark.slow
def test_an_iterable_dataset_that_draws_resumes_exactly():
    class Drawing(SplitAmongWorkers):
        def __iter__(self):
            return ((torch.rand(()), n) for _, n in super().__iter__())

    pipe, ours = hr.Pipeline(Drawing(), on="process").batch(3), torch.get_rng_state()
    with hr.Loader(pipe, workers=0) as loader:
        first, _, state = list(loader), next(epoch := iter(loader)), loader.state_dict()
        rest = list(epoch)
    assert torch.cat([n for _, n in first]).tolist() == list(range(7))
    assert described(rest) != described(first[1:])
    assert ours.equal(torch.get_rng_state())
    with hr.Loader(pipe, workers=1, state=state) as loader:
        assert described(list(loader)) == described(rest)


def test_pil_transforms_that_draw_from_the_global_generators(pool):
    def flip(image):
        return ImageOps.mirror(image) if torch.rand(1) < 0.5 else image

    def rotate(image):
        return image.rotate(random.choice([0, 180]), Image.NEAREST)

    def to_tensor(image):
        return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255

    image = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)
    pipe = hr.Pipeline([{"image": image, "label": n} for n in range(32)])
    pipe = pipe.map(T.Apply(lambda image: to_tensor(rotate(flip(image))), pil=True)).batch(32)
    with hr.Loader(pipe, workers=pool) as loader, hr.Loader(pipe, workers=0) as inline:
        epochs = [*loader, *loader]
        assert described(epochs) == described([*inline, *inline])
    assert (epochs[0]["image"].shape, epochs[0]["image"].dtype) == ((32, 3, 2, 2), torch.float32)
    assert set((epochs[0]["image"][:, 0, 0, 0] * 255).round().tolist()) == {0, 3, 6, 9}
    assert not epochs[0]["image"].equal(epochs[1]["image"])


TRAINING = """
    import json, os, signal, sys
    import torch
    import torch.distributed as dist
    import headrace as hr

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(0)
    dataset = torch.utils.data.TensorDataset(torch.randn(37, 3), torch.randn(37, 1))
    pipe = hr.Pipeline(dataset).shuffle().shard().map(lambda s: (s[0] + torch.randn(3), s[1])).batch(4)
    reduced = []  # torch 2.4 deadlocks if gloo's thread frees a tensor while the group is being destroyed.

    def train(name, checkpoint=None, dies_at=None):
        torch.manual_seed(1)
        model = torch.nn.Linear(3, 1)
        with hr.Loader(pipe, workers=0) as loader:
            if checkpoint:
                model.load_state_dict(checkpoint["model"])
                loader.load_state_dict(checkpoint["loader"])
            seen = []
            for epoch in range(loader.epoch, 3):
                loader.sampler.set_epoch(epoch)
                for x, y in loader:
                    model.zero_grad()
                    (model(x) - y)[loader.mask].square().sum().backward()
                    for weight in model.parameters():
                        reduced.append(weight.grad)
                        dist.all_reduce(weight.grad)
                        weight.data -= 0.01 * weight.grad
                    seen.append(loader.ids[loader.mask].tolist())
                    if len(seen) == 7 and rank == 0 and dies_at:
                        torch.save({"model": model.state_dict(), "loader": loader.state_dict()}, "saved.pt")
                    if len(seen) == dies_at and rank == 1:
                        os.kill(os.getpid(), signal.SIGKILL)
        with open(f"{name}{rank}.json", "w") as file:
            json.dump({"weights": [weight.tolist() for weight in model.parameters()], "seen": seen}, file)

    if os.path.exists("saved.pt"):
        train("resumed", torch.load("saved.pt"))
    else:
        train("unbroken")
        train("killed", dies_at=9)
    dist.destroy_process_group()
"""


@pytest.fixture
def port():
    """Bound but not listening, so that no other test is given it and torch can still take it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it names Linux's loopback interface")
def test_two_ranks_are_killed_and_resume_to_the_same_weights(tmp_path, port):
    def torchrun():
        options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
        return subprocess.run(
            [sys.executable, "-m", "torch.distributed.run", *options, "train.py"],
            cwd=tmp_path,
            env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
            capture_output=True,
            text=True,
        )

    def results(name):
        return [json.loads((tmp_path / f"{name}{rank}.json").read_text()) for rank in range(2)]

    (tmp_path / "train.py").write_text(textwrap.dedent(TRAINING))
    killed = torchrun()
    assert "SIGKILL" in killed.stderr
    assert "has no .shard" not in killed.stderr
    resumed = torchrun()
    assert resumed.returncode == 0, resumed.stderr
    unbroken = results("unbroken")
    assert sorted(n for rank in unbroken for batch in rank["seen"][:5] for n in batch) == list(range(37))
    assert results("resumed") == [{**rank, "seen": rank["seen"][7:]} for rank in unbroken]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e5m2])
def test_floats_that_numpy_lacks(pool, dtype):
    workers = pool if dtype == torch.bfloat16 else 0  # torch cannot unpickle its own float8.
    pipe = hr.Pipeline(Samples(lambda n: {"x": torch.full((1 + n // 6,), n / 2).to(dtype)}))
    expected = [[[0], [0.5], [1], [1.5]], [[2, -1], [2.5, -1], [3, 3]]]
    for output, kind in (("torch", dtype), ("numpy", np.float32)):
        with hr.Loader(pipe.batch(4, pad_value=-1), output=output, workers=workers) as loader:
            assert [(batch["x"].dtype, batch["x"].tolist()) for batch in loader] == [
                (kind, x) for x in expected
            ]


class Inputs(dict):
    __getattr__ = dict.__getitem__


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("workers", [0, 1])
def test_what_collate_returns_arrives_as_it_is(pool, workers):
    def collate(numbers):
        eye = torch.eye(len(numbers))
        sparse = {"coo": eye.to_sparse(), "csr": eye.to_sparse_csr()}
        return Inputs(ids=np.array(numbers), size=eye.shape, parts=[eye.requires_grad_()], **sparse)

    with hr.Loader(hr.Pipeline(range(2)).batch(2, collate=collate), workers=workers and pool) as loader:
        [batch] = loader
    assert [type(each) for each in (batch, batch.ids, batch.size)] == [Inputs, np.ndarray, torch.Size]
    assert batch.parts[0].requires_grad
    assert [str(batch[name].layout) for name in ("coo", "csr")] == ["torch.sparse_coo", "torch.sparse_csr"]
    assert batch.coo.to_dense().tolist() == batch.csr.to_dense().tolist() == [[1, 0], [0, 1]]


def test_a_map_over_batches_keeps_its_containers_and_gets_tensors():
    pipe = hr.Pipeline(range(2)).batch(2).map(lambda batch: Inputs(x=batch))
    with hr.Loader(pipe, workers=0) as loader:
        [batch] = loader
    assert (type(batch), type(batch.x)) == (Inputs, torch.Tensor)
