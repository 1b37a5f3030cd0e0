"""A user's subclass of Transform, and the attributes that any callable may declare."""

import os
import random
import subprocess
import sys
import time
from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from running import collect

import headrace as hr
from headrace import formats
from headrace import transforms as T

IMAGES = np.random.default_rng(0).integers(0, 256, (40, 8, 8, 3), np.uint8)
PIPE = hr.Pipeline(formats.Arrays(image=IMAGES, label=np.arange(40)), seed=1)


@dataclass(frozen=True)
class RandomInvert(T.Transform):
    chance: float = 0.5

    def edit(self, fields, draws):
        inverted = draws.uniform(1).transpose() < self.chance
        fields.params(self.field).scale(np.where(inverted, -1, 1), 255 * inverted)


class PureInvert(RandomInvert, pure=True):
    pass


def column(items, name="image"):
    return np.concatenate([item[name] for item in items])


@pytest.mark.slow
@pytest.mark.parametrize("invert", [RandomInvert(), PureInvert()], ids=["default", "pure"])
def test_it_draws_for_each_sample_and_fuses_with_built_ins(invert):
    crops = PIPE.map(T.RandomCrop(6))
    pipe = crops.map(invert, T.ChannelsFirst()).batch(8)
    assert f"transformer(RandomCrop, {type(invert).__name__}, ChannelsFirst) [fused" in pipe.explain()
    assert ("process" in pipe.explain(workers=2)) == (not invert.pure)

    images, plain = column(collect(pipe)), column(collect(crops.batch(8))).transpose(0, 3, 1, 2)
    inverted = (images != plain).any(axis=(1, 2, 3))
    assert 10 < inverted.sum() < 30
    assert_array_equal(images, np.where(inverted[:, None, None, None], 255 - plain, plain))
    assert_array_equal(column(collect(pipe, workers=2)), images)
    assert_array_equal(column(collect(crops.batch(5).map(invert, T.ChannelsFirst()))), images)


class GlobalNoise(T.RandomFlip):
    """It inherits from a pure transform, and draws from the global generators."""

    def edit(self, fields, draws):
        rows = len(draws)
        fields.params(self.field).scale(1, np.random.rand(rows, 1))
        fields["noise"] = [random.random() for _ in range(rows)]


class HeldNoise(T.Transform):
    def __init__(self):
        self.rng = np.random.default_rng()

    def edit(self, fields, draws):
        fields["noise"] = self.rng.random(len(draws))


@pytest.mark.slow
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize(("noise", "on"), [(GlobalNoise(), None), (HeldNoise(), "thread")])
def test_its_generators_are_seeded(noise, on, batch_first):
    steps = T.RandomFlip(), noise
    pipe = PIPE.batch(8).map(*steps, on=on) if batch_first else PIPE.map(*steps, on=on).batch(8)
    before = random.getstate(), np.random.get_state()[1].tolist()
    expected, actual = collect(pipe), collect(pipe, workers=2)
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before
    assert len(set(column(expected, "noise"))) == 40
    for name in ("noise", "image"):
        assert_array_equal(column(actual, name), column(expected, name))


@dataclass(frozen=True)
class FailsOnSeven(T.Transform):
    how: str

    def edit(self, fields, draws):
        if 7 in fields["label"]:
            {"raise": lambda: 1 / 0, "crash": lambda: os._exit(1), "hang": lambda: time.sleep(600)}[
                self.how
            ]()


@pytest.mark.slow
@pytest.mark.parametrize("how", ["raise", "crash", pytest.param("hang", marks=pytest.mark.slow)])
def test_a_failure_is_blamed_on_its_row(how):
    pipe = PIPE.map(T.RandomFlip(), FailsOnSeven(how))
    items = collect(pipe, workers=1, on_error="skip", timeout=3 if how == "hang" else None)
    assert [item["label"] for item in items] == [label for label in range(40) if label != 7]


class Halve(T.Transform):
    def edit(self, fields, draws):
        for image in fields[self.field]:
            image //= 2


@pytest.mark.parametrize("steps", [[], [T.RandomFlip(0)], [T.ChannelsFirst()]], ids=repr)
def test_it_may_read_and_change_the_pixels_and_the_source_stays_as_it_was(steps):
    samples = [{"image": image.copy()} for image in IMAGES]
    pipe = hr.Pipeline(samples).map(*steps, Halve(), T.RandomFlip(1), T.ChannelsFirst()).batch(8)
    assert_array_equal(column(collect(pipe)), IMAGES[:, :, ::-1].transpose(0, 3, 1, 2) // 2)
    assert_array_equal([sample["image"] for sample in samples], IMAGES)


def test_it_may_crop_and_change_the_result_in_place():
    class Corner(T.Transform):
        def edit(self, fields, draws):
            params, labels = fields.params(self.field), np.asarray(fields["label"])
            params.crop(params.sizes // 2, params.sizes // 2)
            params.in_place(lambda images, rows: np.copyto(images[:, 0, 0, 0], labels[rows], "unsafe"))

    expected = IMAGES[:, 4:, 4:].copy()
    expected[:, 0, 0, 0] = range(40)
    assert_array_equal(column(collect(PIPE.map(Corner()).batch(8))), expected)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda params: params.scale(np.ones(3), 0), r"must have shape \(rows, 1\)"),
        (lambda params: params.crop(params.sizes, params.sizes * 0), "at least 1, not 0"),
    ],
)
def test_an_ambiguous_gain_or_an_empty_crop_is_refused(edit, message):
    class Bad(T.Transform):
        def edit(self, fields, draws):
            edit(fields.params(self.field))

    with pytest.raises(ValueError, match=message):
        Bad()(IMAGES[:3])


PROGRAM = """
import dataclasses, numpy as np, headrace as hr

@dataclasses.dataclass(frozen=True)
class Add(hr.transforms.Transform):
    def edit(self, fields, draws):
        fields[self.field] = [image + {} for image in fields[self.field]]

with hr.Pipeline([np.zeros((1, 1))]).map(Add()).cache("cache").open(workers=0) as run:
    print(*[image.item() for image in run])
"""


@pytest.mark.slow
def test_its_code_is_part_of_a_caches_name(tmp_path):
    names = []
    for number in (1, 1, 2):
        (tmp_path / "main.py").write_text(PROGRAM.format(number))
        assert float(subprocess.check_output([sys.executable, "main.py"], cwd=tmp_path)) == number
        names += (tmp_path / "cache").iterdir()
    assert len(names) == 3 and names[0] == names[1] != names[2]


def test_any_callable_may_declare_that_it_decodes_or_ask_what_its_items_are():
    class Decoder:
        decodes_files = True

        def __call__(self, sample):
            return sample

    class Reporter:
        def for_items(self, batched, planar):
            return lambda item: (batched, list(planar))

        def __call__(self, item):
            raise AssertionError

    with pytest.raises(ValueError, match="Decoder cannot run on the device"):
        PIPE.batch(8).to_device("cuda").map(Decoder())
    assert collect(PIPE.map(Reporter()))[0] == (False, [])
    assert collect(PIPE.map(T.ChannelsFirst()).batch(8).map(Reporter()))[0] == (True, ["image"])


def test_a_second_draw_gives_new_numbers():
    class Drawing(T.Transform, pure=True):
        def edit(self, fields, draws):
            fields["drawn"] = np.concatenate([draws.uniform(count) for count in self.counts]).T

    def drawn(*counts):
        Drawing.counts = counts
        return Drawing()({"image": np.zeros((2, 2))}, np.random.default_rng(0))["drawn"].tolist()

    assert drawn(1, 2) == drawn(3) and len(set(drawn(3))) == 3
