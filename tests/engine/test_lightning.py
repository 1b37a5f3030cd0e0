"""Lightning's Trainer, fed by a Loader."""

import pytest

import headrace as hr

lightning = pytest.importorskip("lightning")
torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:::lightning")

DATASET = torch.utils.data.TensorDataset(torch.arange(10.0)[:, None])
SIZED = hr.Pipeline(DATASET).shuffle().map(lambda row: row[0] + torch.rand(1), on="process").batch(3)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen, self.validated = torch.nn.Parameter(torch.ones(1)), [], []

    def training_step(self, batch):
        self.seen.append((self.current_epoch, batch.tolist()))
        return (self.weight * batch - 1).square().mean()

    def validation_step(self, batch):
        self.validated += batch.tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.001)


class NamesTheEpoch(lightning.LightningDataModule):
    def __init__(self, loader):
        super().__init__()
        self.loader = loader

    def train_dataloader(self):
        self.loader.set_epoch(self.trainer.fit_loop.epoch_progress.current.processed)
        return self.loader


def fit(pipe, *, saving=None, resume=None, validation=None, wrap=lambda loader: loader, **options):
    trainer = lightning.Trainer(
        max_epochs=3,
        accelerator="cpu",
        logger=False,
        enable_checkpointing=saving is not None,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=saving
        and lightning.pytorch.callbacks.ModelCheckpoint(save_top_k=-1, filename="{step}", **saving),
        **options,
    )
    with hr.Loader(pipe, workers=0) as loader:
        trainer.fit(model := Model(), wrap(loader), validation, ckpt_path=resume)
    return model


def test_fit_sees_the_epochs_of_repeat_and_validates_on_everything():
    with hr.Loader(hr.Pipeline(range(5)).batch(2)) as validation:
        model = fit(SIZED, validation=validation)
    with SIZED.repeat(3).open(workers=0) as run:
        assert model.seen == [(run.epoch, batch.tolist()) for batch in run]
    assert model.validated == [0, 1, 2, 3, *[0, 1, 2, 3, 4] * 3]
    assert fit(SIZED, limit_train_batches=1).seen == model.seen[::4]


@pytest.mark.parametrize(
    ("saving", "step"),
    [
        pytest.param({"every_n_train_steps": 2}, 2, id="in the first epoch"),
        pytest.param({"every_n_train_steps": 2}, 6, id="in a later epoch"),
        pytest.param({"every_n_train_steps": 2}, 8, id="at an epoch's last batch"),
        pytest.param({"every_n_epochs": 1}, 4, id="at an epoch's end"),
    ],
)
def test_a_checkpoint_resumes_to_the_same_batches(tmp_path, saving, step):
    unbroken = fit(SIZED, saving={"dirpath": tmp_path, **saving})
    resumed = fit(SIZED, resume=tmp_path / f"step={step}.ckpt")
    assert len(unbroken.seen) == 12
    assert resumed.seen == unbroken.seen[step:]
    assert resumed.weight.equal(unbroken.weight)


def test_a_checkpoint_that_holds_the_place_of_an_epochs_last_batch_goes_on_with_the_next(tmp_path):
    unbroken = fit(SIZED, saving={"dirpath": tmp_path})
    checkpoint = torch.load(path := tmp_path / "step=4.ckpt", weights_only=False)
    [state] = checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"]
    state["epoch"], state["run"]["cursor"] = 0, [10]
    torch.save(checkpoint, path)
    assert fit(SIZED, resume=path).seen == unbroken.seen[4:]


def test_the_epoch_may_be_named_in_the_hook(tmp_path):
    pipe = SIZED.filter(lambda _: True)
    unbroken = fit(pipe, saving={"dirpath": tmp_path})
    assert unbroken.seen == fit(SIZED).seen
    assert fit(pipe, resume=tmp_path / "step=4.ckpt", wrap=NamesTheEpoch).seen == unbroken.seen[4:]


@pytest.mark.slow
@pytest.mark.parametrize("dataloader", [True, False])
# A Trainer holds the signal handlers that it found, and that of the timeout leads to all of pytest.
@pytest.mark.timeout(method="thread")
def test_collate_may_be_a_method_of_the_data_module(dataloader):
    class Data(lightning.LightningDataModule):
        def collate(self, samples):
            return torch.tensor(samples) + 10 * self.trainer.current_epoch

        def train_dataloader(self):
            if dataloader:
                return hr.DataLoader(range(4), 2, collate_fn=self.collate, num_workers=1)
            return hr.Loader(hr.Pipeline(range(4)).batch(2, collate=self.collate), workers=1)

    class Noting(lightning.LightningModule):
        def training_step(self, batch):
            seen.extend(batch.tolist())

        def configure_optimizers(self):
            return None

    seen = []
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(max_epochs=2, accelerator="cpu", **options).fit(Noting(), Data())
    assert seen == [0, 1, 2, 3, 10, 11, 12, 13]
