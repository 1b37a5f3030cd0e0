"""hr.DataLoader, and hr.Loader, under the real Lightning, accelerate, transformers and Keras."""

import json
import os
import socket
import subprocess
import sys
import textwrap

import pytest

import headrace as hr

torch = pytest.importorskip("torch")
data = torch.utils.data

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


class Noisy(data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index + torch.rand(1) / 2


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(torch.randperm(8)[:, None] + torch.rand(8, 1) / 2)


class Unsized:
    """A sampler with epochs, and no length."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        yield from torch.randperm(8, generator=torch.Generator().manual_seed(self.epoch)).tolist()


LOADERS = {
    "shuffle": lambda **more: hr.DataLoader(Noisy(), 2, shuffle=True, **more),
    "distributed": lambda **more: hr.DataLoader(
        Noisy(), 2, sampler=data.DistributedSampler(Noisy(), 1, 0), **more
    ),
    "unsized": lambda **more: hr.DataLoader(Noisy(), 2, sampler=Unsized(), **more),
    "stream": lambda **more: hr.DataLoader(Stream(), 2, **more),
    "Loader": lambda: hr.Loader(hr.Pipeline(Noisy()).shuffle().batch(2), workers=0),
    "unsized Loader": lambda: hr.Loader(hr.Pipeline(Noisy()).shuffle().filter(len).batch(2), workers=0),
}


def fit(loader, folder, *, resume=None, validate=False, max_epochs=3, **options):
    """The batches of three epochs, and each checkpoint with the number of batches before it."""
    lightning = pytest.importorskip("lightning")
    seen, saved = [], []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            seen.append((self.current_epoch, batch.flatten().tolist()))
            return torch.nn.functional.dropout(self.linear(batch)).sum()

        def validation_step(self, batch):
            pass

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

        def save(self, when):
            if resume is None:
                self.trainer.save_checkpoint(path := folder / f"{len(seen)} {when}.ckpt")
                saved.append((path, len(seen)))

        def on_train_batch_end(self, *_):
            self.save("batch")

        def on_validation_end(self):
            self.save("validation")

        def on_train_epoch_end(self):
            self.save("epoch")

    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=max_epochs, num_sanity_val_steps=0, **quiet, **options
    )
    torch.manual_seed(0 if resume is None else 1)
    with loader:
        validation = hr.DataLoader(Noisy(), 4, generator=torch.Generator()) if validate else None
        trainer.fit(Model(), loader, validation, ckpt_path=resume)
    return seen, saved


@pytest.mark.parametrize("options", [{}, {"validate": True}, {"limit_train_batches": 3}], ids=str)
@pytest.mark.parametrize("kind", LOADERS)
def test_lightning_resumes_exactly_from_every_checkpoint(kind, options, tmp_path):
    seen, saved = fit(LOADERS[kind](), tmp_path, **options)
    assert len(seen) == 3 * options.get("limit_train_batches", 4)
    rests = {path.name: fit(LOADERS[kind](), tmp_path, resume=path, **options)[0] for path, _ in saved}
    assert rests == {path.name: seen[done:] for path, done in saved}


@pytest.mark.parametrize("validate", [False, True])
@pytest.mark.parametrize("kind", ["shuffle", "stream", "Loader", "unsized Loader"])
def test_lightning_resumes_exactly_under_max_steps(kind, validate, tmp_path):
    """It then miscounts its epochs after a resume, whatever the loader, so only the batches are compared."""
    options = {"max_steps": 12, "max_epochs": -1, "validate": validate}
    seen, saved = fit(LOADERS[kind](), tmp_path, **options)
    for path, done in saved:
        rest, _ = fit(LOADERS[kind](), tmp_path, resume=path, **options)
        assert [batch for _, batch in rest] == [batch for _, batch in seen[done:]], path.name


@pytest.mark.parametrize("kind", LOADERS)
def test_lightning_goes_on_in_the_epoch_that_max_steps_cut_short(kind, tmp_path):
    whole, _ = fit(LOADERS[kind](), tmp_path)
    _, saved = fit(LOADERS[kind](), tmp_path, max_steps=6)
    rest, _ = fit(LOADERS[kind](), tmp_path, resume=saved[-1][0], max_steps=8)
    assert [batch for _, batch in rest] == [batch for _, batch in whole[6:8]]


@pytest.mark.parametrize("kind", ["distributed", "stream"])
def test_lightning_resumes_exactly_with_workers(kind, tmp_path):
    seen, saved = fit(LOADERS[kind](num_workers=1), tmp_path)
    for path, done in saved[6:10:3]:
        assert fit(LOADERS[kind](num_workers=1), tmp_path, resume=path)[0] == seen[done:]


def on_two_ranks(folder, source, *arguments):
    """What each rank's script leaves in `result`."""
    ending = "\nimport json, os\njson.dump(result, open(os.environ['RANK'] + '.json', 'w'))\n"
    (folder / "script.py").write_text(textwrap.dedent(source) + ending)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo",
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "OMP_NUM_THREADS": "1",
    }
    ranks = [
        subprocess.Popen(
            [sys.executable, "script.py", *arguments],
            cwd=folder,
            env=os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank},
        )
        for rank in "01"
    ]
    try:
        assert [rank.wait(170) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in "01"]


def test_lightning_gives_each_rank_a_sampler_and_rank_0s_checkpoint_resumes_both(tmp_path):
    pytest.importorskip("lightning")
    source = """
        import lightning, torch
        from headrace import DataLoader

        class Noisy(torch.utils.data.Dataset):
            def __len__(self):
                return 12

            def __getitem__(self, index):
                return index + torch.rand(1) / 2

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.linear, self.seen = torch.nn.Linear(1, 1), []

            def train_dataloader(self):
                return DataLoader(Noisy(), 2, shuffle=True, num_workers=self.workers)

            def training_step(self, batch):
                assert type(self.trainer.train_dataloader) is DataLoader
                self.seen.append(batch.flatten().tolist())
                return self.linear(batch).sum()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)

        def fit(workers, resume=None):
            lightning.seed_everything(0)
            saving = lightning.pytorch.callbacks.ModelCheckpoint(
                "resumed" if resume else "first", "{step}", every_n_train_steps=1, save_top_k=-1
            )
            model = Model()
            model.workers = workers
            lightning.Trainer(
                accelerator="cpu", devices=2, strategy="ddp", max_epochs=3, logger=False, callbacks=[saving]
            ).fit(model, ckpt_path=resume)
            return model.seen

        result = [fit(1), fit(0, "first/step=4.ckpt"), fit(0, "first/step=6.ckpt")]
    """
    ranks = on_two_ranks(tmp_path, source)
    for whole, from_4, from_6 in ranks:
        assert (from_4, from_6) == (whole[4:], whole[6:])
    for start in (0, 3, 6):
        epoch = [int(value) for whole, *_ in ranks for batch in whole[start : start + 3] for value in batch]
        assert sorted(epoch) == list(range(12))


def test_accelerate_on_two_ranks_gives_what_it_gives_with_torchs(tmp_path):
    pytest.importorskip("accelerate")
    source = """
        import accelerate, torch
        import headrace as hr

        accelerator = accelerate.Accelerator(cpu=True)

        def run(kind, on_engine=False):
            torch.manual_seed(0)
            loader = accelerator.prepare(kind(range(11), 2, shuffle=True))
            if on_engine:
                loader.base_dataloader = hr.DataLoader(
                    loader.dataset, batch_sampler=loader.batch_sampler, num_workers=1
                )
            gather = accelerator.gather_for_metrics
            gathered = [[gather(batch).tolist() for batch in loader] for _ in range(2)]
            assert not on_engine or loader.stats().stages[0].items == 12
            return gathered, [batch.tolist() for batch in accelerator.skip_first_batches(loader, 1)]

        result = [run(torch.utils.data.DataLoader), run(hr.DataLoader), run(hr.DataLoader, on_engine=True)]
    """
    for theirs, ours, on_engine in on_two_ranks(tmp_path, source):
        assert theirs == ours == on_engine
        gathered, skipped = ours
        assert sorted(index for batch in gathered[1] for index in batch) == list(range(11))
        assert len(skipped) == 2


def test_a_prepared_loader_on_the_engine_resumes_at_every_batch():
    accelerate = pytest.importorskip("accelerate")

    def make():
        loader = accelerate.Accelerator(cpu=True).prepare(hr.DataLoader(Noisy(), 2, shuffle=True))
        loader.base_dataloader = hr.DataLoader(loader.dataset, batch_sampler=loader.batch_sampler)
        return loader

    loader = make()
    steps = [(batch.tolist(), loader.state_dict()) for _ in range(2) for batch in loader]
    for done, (_, state) in enumerate(steps, 1):
        (loader := make()).load_state_dict(state)
        rest = [batch.tolist() for _ in range(state["epoch"], 2) for batch in loader]
        assert rest == [batch for batch, _ in steps[done:]]


@pytest.mark.parametrize("on_engine", [False, True])
def test_transformers_trainer_resumes_in_mid_epoch(on_engine, tmp_path):
    pytest.importorskip("accelerate")
    transformers = pytest.importorskip("transformers")
    rows = [{"input_ids": torch.full((4,), index), "labels": torch.full((4,), index)} for index in range(12)]

    def train(kind, resume=None):
        seen = []

        class Trainer(transformers.Trainer):
            def get_train_dataloader(self):
                loader = self.accelerator.prepare(kind(rows, 2, shuffle=True))
                if on_engine:
                    loader.base_dataloader = kind(rows, batch_sampler=loader.batch_sampler, num_workers=1)
                return loader

            def training_step(self, model, inputs, *more):
                seen.append(inputs["input_ids"][:, 0].tolist())
                return super().training_step(model, inputs, *more)

        torch.manual_seed(0)
        config = transformers.GPT2Config(vocab_size=12, n_positions=4, n_embd=8, n_layer=1, n_head=1)
        model = transformers.GPT2LMHeadModel(config)
        arguments = transformers.TrainingArguments(
            str(tmp_path), num_train_epochs=3, save_steps=8, use_cpu=True, report_to=[], disable_tqdm=True
        )
        Trainer(model, arguments, train_dataset=rows).train(resume)
        return seen, model.lm_head.weight.tolist()

    theirs, (seen, weights) = train(data.DataLoader), train(hr.DataLoader)
    assert (seen, weights) == theirs and len(seen) == 18
    assert train(hr.DataLoader, str(tmp_path / "checkpoint-8")) == (seen[8:], weights)


def test_keras_learns_what_it_learns_with_torchs(monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    keras = pytest.importorskip("keras")
    inputs = torch.arange(30.0).reshape(10, 3) / 30
    dataset = data.TensorDataset(inputs, inputs.sum(1))

    def run(kind):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        loader, validation = kind(dataset, 4, shuffle=True, num_workers=1), kind(dataset, 4)
        history = model.fit(loader, epochs=3, validation_data=validation, shuffle=False, verbose=0).history
        return history, model.predict(validation, verbose=0).tolist()

    assert run(hr.DataLoader) == run(data.DataLoader)
