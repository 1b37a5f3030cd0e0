"""A 4-D value in a sample is a clip, and each of its frames gets what one image in that sample would get."""

import numpy as np
import pytest
from running import collect

import headrace as hr
from headrace import formats
from headrace import transforms as T

CLIPS = np.random.default_rng(0).integers(0, 256, (6, 3, 20, 28, 3), np.uint8)
NORMALIZE = T.Normalize((120, 110, 100), (60, 55, 50))
JITTER = T.ColorJitter(0.4, 0.4, 0.4, 0.2)


class Darken(T.Transform, pure=True):
    def edit(self, fields, draws):
        amounts = (draws.uniform(1)[0] * 4 + 1).astype("u1")

        def darken(images, rows):
            images //= amounts[rows, None, None, None]

        fields.params(self.field).in_place(darken)


CHAINS = {
    "recipe": [T.RandomResizedCrop(12), T.RandomFlip(), NORMALIZE, T.ChannelsFirst()],
    "two-passes": [T.RandomFlip(), T.Resize(14), T.Pad(2), T.Resize(9), T.CenterCrop(8)],
    "padding": [T.RandomCrop(18, 4, fill=9), T.Pad(2, padding_mode="reflect")],
    "warps": [T.RandomAffine(30, shear=10, interpolation="bilinear"), T.RandomRotation(40)],
    "policies": [T.RandAugment(4), T.TrivialAugment()],
    "colour": [JITTER, T.GaussianBlur(5), T.RandomGrayscale(0.5), T.RandomSolarize(128)],
    "planar": [T.ChannelsFirst(), T.RandomCrop(12), JITTER, T.RandomErasing(0.8)],
    "noise": [T.RandomBrightness(20), T.RandomErasing(0.8, value="random")],
    "mean": [T.SubtractMean(CLIPS[0, 0]), T.RandomCrop(9)],
    "choices": [T.RandomApply([JITTER, T.RandomFlip()]), T.RandomChoice([T.Resize((9, 9)), T.RandomCrop(9)])],
    "views": [T.Views(a=[T.RandomResizedCrop(9), JITTER], b=[T.RandomCrop(7), T.ChannelsFirst()])],
    "subclass": [Darken()],
}


def batch_of(pipe):
    (batch,) = collect(pipe)
    return batch


def source(images):
    return hr.Pipeline(formats.Arrays(image=np.ascontiguousarray(images), label=np.arange(len(images))))


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_array_equal(actual[name], expected[name], strict=True)


def by_frame(finish):
    """The batch of clips that comes of running each frame through the pipeline as an image."""
    batches = [batch_of(finish(source(CLIPS[:, frame]))) for frame in range(CLIPS.shape[1])]
    return {
        name: column if name == "label" else np.stack([batch[name] for batch in batches], axis=1)
        for name, column in batches[0].items()
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", CHAINS)
def test_each_frame_gets_what_an_image_would(name):
    chain = CHAINS[name]
    expected = by_frame(lambda pipe: pipe.map(*chain).batch(6))
    assert_same(batch_of(source(CLIPS).map(*chain).batch(6)), expected)
    assert_same(batch_of(source(CLIPS).batch(6).map(dict).map(*chain)), expected)
    unfused = source(CLIPS)
    for transform in chain:
        unfused = unfused.map(transform).map(dict)
    assert_same(batch_of(unfused.batch(6)), expected)


@pytest.mark.parametrize("mix", [T.MixUp(num_classes=6), T.CutMix(num_classes=6)])
def test_a_clip_is_mixed_with_the_clip_before_it(mix):
    def finish(pipe):
        return pipe.batch(6).map(T.ChannelsFirst(), T.RandomApply([mix], 0.8))

    assert_same(batch_of(finish(source(CLIPS))), by_frame(finish))
    with pytest.raises(ValueError, match="of one size"):
        mix({"image": [CLIPS[0], CLIPS[1, :2]], "label": np.array([0, 1])})


def test_statistics_are_of_the_whole_clip():
    clips = CLIPS // np.array([1, 2, 4], "u1")[:, None, None, None]
    mean, deviation = (each(clips, axis=(1, 2, 3, 4), keepdims=True) for each in (np.mean, np.std))
    done = batch_of(source(clips).map(T.Standardize()).batch(6))["image"]
    np.testing.assert_allclose(done, (clips - mean) / deviation, atol=1e-5)


@pytest.mark.parametrize("name", ["recipe", "choices", "warps", "colour"])
def test_clips_may_differ_in_length_and_strides(name):
    clips = [np.asfortranarray(clip[: 1 + row % 3]) if row % 2 else clip for row, clip in enumerate(CLIPS)]
    whole = collect(hr.Pipeline(list(CLIPS)).map(*CHAINS[name]))
    for done, given, expected in zip(
        collect(hr.Pipeline(clips).map(*CHAINS[name])), clips, whole, strict=True
    ):
        np.testing.assert_array_equal(done, expected[: len(given)], strict=True)


def test_a_clip_moves_with_its_masks_and_boxes():
    field = {"image": "image", "seg": "mask", "still": "mask", "boxes": "xyxy"}
    seg, boxes = CLIPS[0, ..., :1].astype(np.int64), np.tile([1.0, 2, 5, 6], (3, 1, 1))
    sample = {"image": CLIPS[0], "seg": seg, "still": seg[0, ..., 0], "boxes": boxes}
    (done,) = collect(hr.Pipeline([sample]).map(T.RandomFlip(1, field=field)))
    mirrored = {"image": CLIPS[0, :, :, ::-1], "seg": seg[:, :, ::-1], "still": seg[0, :, ::-1, 0]}
    assert_same(done, mirrored | {"boxes": np.tile(np.float32([23, 2, 27, 6]), (3, 1, 1))})


@pytest.mark.parametrize("on_disk", [False, True])
def test_clips_come_whole_from_a_cache(on_disk, tmp_path):
    cached = (
        source(CLIPS).cache(*[tmp_path / "cache"] * on_disk).map(T.CenterCrop((16, 24))).batch(6).repeat(2)
    )
    for batch in collect(cached):
        np.testing.assert_array_equal(batch["image"], CLIPS[:, :, 2:-2, 2:-2], strict=True)


def test_a_tensor_is_frames_by_channels():
    torch = pytest.importorskip("torch")
    planes = CLIPS.transpose(0, 1, 4, 2, 3)
    tensors = hr.Pipeline([{"image": torch.tensor(clip), "label": 0} for clip in planes])
    crop, keep = T.CenterCrop((16, 24)), T.CutMix(num_classes=1, p=0)
    for pipe in tensors.map(crop).batch(6), tensors.batch(6).map(keep, crop):
        np.testing.assert_array_equal(batch_of(pipe)["image"], planes[..., 2:-2, 2:-2], strict=True)


def test_called_alone_a_4d_array_is_a_batch_unless_its_field_is_video():
    frames = np.repeat(CLIPS[0, :1], 40, axis=0)

    def kinds(images):
        return len({image.tobytes() for image in images})

    assert kinds(T.RandomFlip()({"image": frames})["image"]) == 2
    assert kinds(T.RandomFlip(field="video")({"video": frames})["video"]) == 1
    clips = T.RandomFlip()(np.stack([frames] * 40))
    assert kinds(clips) == 2 and set(map(kinds, clips)) == {1}


def test_another_pipelines_batch_is_not_taken_for_a_clip():
    batches = hr.Pipeline([batch_of(source(CLIPS[:, 0]).batch(6))])
    with pytest.raises(hr.SampleError, match="another pipeline's Batch"):
        collect(batches.map(T.RandomFlip()))
