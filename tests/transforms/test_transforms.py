import random
import warnings
from collections import namedtuple

import cv2
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageOps
from running import collect

import headrace as hr
from headrace import transforms as T

DTYPES = ["uint8", "uint16", "int64", "bool", "float16", "float32", "float64", ">u2", ">f4"]
CHANNELS = [(), (1,), (3,), *(pytest.param((count,), marks=pytest.mark.slow) for count in (4, 7))]
SIZES = [(1, 1), (1, 300), (300, 1), (2, 3), (37, 53), (38, 52), (224, 224), (5, 1500)]
JOINT = {"image": "image", "seg": "mask", "boxes": "xyxy"}


def noise(*shape, dtype="uint8"):
    """Values that use all of the dtype's bits."""
    rng, native = np.random.default_rng(0), np.dtype(dtype).newbyteorder("=")
    if native.kind == "f":
        return (rng.random(shape) * 255).astype(dtype)
    return rng.integers(0, 1 if native.kind == "b" else np.iinfo(native).max, shape, native, True).astype(
        dtype
    )


def positions(height, width):
    """An image whose pixels say where they are."""
    return np.dstack(np.mgrid[:height, :width]).astype(np.uint8)


def pillow_resize(image, size, resample):
    planes = np.moveaxis(np.atleast_3d(image), -1, 0)
    resized = np.dstack([Image.fromarray(plane).resize(size[::-1], resample) for plane in planes])
    return resized.reshape(size + image.shape[2:])


def many(image, count, *transforms):
    return collect(hr.Pipeline([image] * count).map(*transforms).batch(count))[0]


@pytest.mark.parametrize("source", SIZES)
def test_bilinear_matches_pillow(source):
    checks = (np.indices((*source, 3)).sum(axis=0) % 2 * 255).astype(np.uint8)
    for image in (noise(*source, 3), checks):
        for size in SIZES:
            gap = abs(T.Resize(size)(image).astype(int) - pillow_resize(image, size, Image.BILINEAR))
            assert gap.mean() <= 1.5 and gap.max() <= 1, size


@pytest.mark.parametrize("source", SIZES)
def test_bilinear_without_antialias_matches_opencv(source):
    image = noise(*source, 3)
    for size in SIZES:
        assert_allclose(T.Resize(size, antialias=False)(image), cv2.resize(image, size[::-1]), atol=1)


@pytest.mark.parametrize("source", SIZES)
def test_bicubic_matches_pillow(source):
    image = noise(*source, dtype="float32")
    for size in SIZES:
        expected = pillow_resize(image, size, Image.BICUBIC)
        assert_allclose(T.Resize(size, interpolation="bicubic")(image), expected, atol=0.01)


def test_bicubic_without_antialias_matches_opencv_away_from_the_edges():
    image = noise(37, 53, 3)
    for size in [(20, 30), (70, 90)]:
        resized = T.Resize(size, interpolation="bicubic", antialias=False)(image)
        expected = cv2.resize(image, size[::-1], interpolation=cv2.INTER_CUBIC)
        assert_allclose(resized[4:-4, 4:-4], expected[4:-4, 4:-4], atol=1)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int32", "int64", "uint64"])
def test_bicubic_overshoot_is_clipped_and_does_not_wrap(dtype):
    edge = np.array([[0, 0, 0, 1, 1, 1]], dtype) * np.iinfo(dtype).max
    resized = T.Resize((1, 24), interpolation="bicubic")(edge)[0] / np.iinfo(dtype).max
    assert (resized[:10] < 0.03).all() and (resized[14:] > 0.97).all()


@pytest.mark.parametrize("channels", CHANNELS, ids=str)
@pytest.mark.parametrize("dtype", DTYPES)
def test_moving_pixels_is_exact_for_any_image(dtype, channels):
    image = noise(9, 11, *channels, dtype=dtype)
    padded = np.zeros((13, 15, *channels), dtype)
    padded[2:-2, 2:-2] = image
    for transform, expected in [
        (T.RandomFlip(1), image[:, ::-1]),
        (T.RandomFlip(0), image),
        (T.CenterCrop((5, 3)), image[2:7, 4:7]),
        (T.CenterCrop((13, 15)), padded),
        (T.RandomCrop((13, 15), padding=2), padded),
        (T.Resize((3, 22), interpolation="nearest"), image[1::3].repeat(2, axis=1)),
        (T.ChannelsFirst(), np.moveaxis(np.atleast_3d(image), -1, 0)),
    ]:
        assert_array_equal(transform(image), expected, repr(transform), strict=True)


@pytest.mark.parametrize("channels", CHANNELS, ids=str)
@pytest.mark.parametrize("dtype", DTYPES)
def test_resizing_keeps_the_dtype_and_the_channels(dtype, channels):
    image = noise(19, 23, *channels, dtype=dtype)
    for size in [(4, 3), (13, 14), (15, 20), (30, 41)]:
        resized, expected = T.Resize(size)(image), pillow_resize(image.astype("f4"), size, Image.BILINEAR)
        assert (resized.dtype, resized.shape) == (image.dtype, expected.shape)
        rounding = 0.501 if image.dtype.kind != "f" else 0.07 if dtype == "float16" else 0
        assert_allclose(resized.astype(float), expected, rtol=1e-5, atol=rounding)


@pytest.mark.parametrize("source", SIZES)
def test_nearest_matches_pillow_unless_a_centre_falls_on_a_border(source):
    image = noise(*source, 3)
    for size in SIZES:
        centres = [(2 * np.arange(new) + 1) * old % (2 * new) for old, new in zip(source, size, strict=True)]
        clear = np.ix_(*map(np.flatnonzero, centres))
        expected = pillow_resize(image, size, Image.NEAREST)
        assert_array_equal(T.Resize(size, interpolation="nearest")(image)[clear], expected[clear])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["uint8", "int64", "float32"])
def test_any_memory_layout_is_read_and_left_alone(dtype):
    image = noise(12, 12, 6, dtype=dtype)
    unaligned = np.frombuffer(b"\0" + image.tobytes(), dtype, offset=1).reshape(image.shape)
    views = [image[::-1, ::2], image[..., ::-2], image.T, image[..., 2], image[:1, :, 2:3], unaligned]
    for view in [*views, np.broadcast_to(image[0, 0], (5, 5, 6))]:
        for transform in (T.Resize((7, 5)), T.RandomFlip(1), T.Standardize()):
            assert_array_equal(transform(view), transform(view.copy()))
            assert_array_equal(transform(np.atleast_3d(view)[None])[0], np.atleast_3d(transform(view)))
    assert_array_equal(image, noise(12, 12, 6, dtype=dtype))


@pytest.mark.parametrize(
    ("source", "size"), [((375, 500), (32, 42)), ((500, 333), (48, 32)), ((1, 9), (32, 288))]
)
def test_an_int_is_the_shorter_side(source, size):
    assert T.Resize(32)(np.zeros(source, np.uint8)).shape == size


@pytest.mark.parametrize(
    ("width", "first"), [(5, 0), (6, 1), (7, 2), (9, 2), (11, 4), (3, 0), (2, -1), (1, -1)]
)
def test_center_crop_rounds_as_torchvision(width, first):
    expected = [x + 1 if 0 <= x < width else 0 for x in range(first, first + 4)]
    assert T.CenterCrop((1, 4))(np.arange(1, width + 1)[None]).tolist() == [expected]


@pytest.mark.parametrize("width", range(1, 13))
def test_center_crop_can_round_down_as_caffe(width):
    first = (width - 4) // 2
    expected = [x + 1 if 0 <= x < width else 0 for x in range(first, first + 4)]
    line = np.arange(1, width + 1)[None]
    assert T.CenterCrop((1, 4), round_down=True)(line).tolist() == [expected]
    assert T.CenterCrop((4, 1), round_down=True)(line.T).T.tolist() == [expected]


def test_random_crop_takes_every_place_equally_often():
    image = noise(4, 5)
    padded = np.pad(image, [(1, 1), (2, 2)])
    crops = many(image, 3000, T.RandomCrop((4, 6), padding=(2, 1)))
    counts = [(crops == padded[y : y + 4, x : x + 6]).all(axis=(1, 2)).sum() for y, x in np.ndindex(3, 4)]
    assert sum(counts) == 3000 and min(counts) > 200 and max(counts) < 300


def test_a_crop_wholly_in_the_padding_is_black():
    assert not many(noise(5, 5, 3), 50, T.Resize(7), T.RandomCrop(4, padding=10**8)).any()


@pytest.mark.slow
@pytest.mark.parametrize("p", [0, 0.2, 0.5, 1])
def test_flip_has_its_probability(p):
    assert many(np.array([[0, 1]]), 3000, T.RandomFlip(p))[:, 0, 0].mean() == pytest.approx(p, abs=0.03)


@pytest.mark.parametrize(("height", "width"), [(40, 40), (30, 60), (64, 20)])
def test_random_resized_crop_draws_as_torchvision(height, width):
    def draw(rng):
        for _ in range(10):
            area, ratio = height * width * rng.uniform(0.08, 1), np.exp(rng.uniform(*np.log([3 / 4, 4 / 3])))
            h, w = round((area / ratio) ** 0.5), round((area * ratio) ** 0.5)
            if 0 < h <= height and 0 < w <= width:
                return rng.randint(0, height - h), rng.randint(0, width - w), h, w
        h, w = min(height, round(width * 4 / 3)), min(width, round(height * 4 / 3))
        return (height - h) // 2, (width - w) // 2, h, w

    rng = random.Random(0)
    expected = np.array([draw(rng) for _ in range(3000)])
    crops = many(positions(height, width), 3000, T.RandomResizedCrop(64, interpolation="nearest"))
    drawn = np.hstack([crops[:, 0, 0], crops[:, -1, -1] - crops[:, 0, 0] + 1])
    steps = np.arange(65)[:, None, None]
    assert abs((drawn <= steps).mean(axis=1) - (expected <= steps).mean(axis=1)).max() < 0.05


def test_random_resized_crop_falls_back_to_the_centre():
    crop = T.RandomResizedCrop(8, scale=(0.9, 1))
    wide, tall, square = noise(6, 100, 3), noise(100, 6, 3), noise(20, 20, 3)
    assert_array_equal(crop(wide), T.Resize((8, 8))(wide[:, 46:54]))
    assert_array_equal(crop(tall), T.Resize((8, 8))(tall[46:54]))
    assert_array_equal(T.RandomResizedCrop(8, scale=(2, 3))(square), T.Resize(8)(square))


def test_brightness_adds_one_number_and_clips_nothing():
    image = noise(4, 5, 3)
    deltas = (many(image, 1000, T.RandomBrightness(63)) - image).reshape(1000, -1)
    assert deltas.dtype == np.float32 and np.ptp(deltas, axis=1).max() < 1e-4
    assert_allclose(np.quantile(deltas[:, 0], [0, 0.25, 0.5, 1]), [-63, -31.5, 0, 63], atol=5)


def test_contrast_draws_one_factor_for_all_channels():
    image = noise(4, 5, 3)
    factors = many(image, 1000, T.RandomContrast(0.2, 1.8)).std(axis=(1, 2)) / image.std(axis=(0, 1))
    assert np.ptp(factors, axis=1).max() < 1e-4
    assert_allclose(np.quantile(factors[:, 0], [0, 0.25, 0.5, 1]), [0.2, 0.6, 1, 1.8], atol=0.07)


@pytest.mark.parametrize("channels", CHANNELS, ids=str)
@pytest.mark.parametrize("dtype", DTYPES)
def test_intensity_matches_numpy(dtype, channels):
    image = noise(9, 11, *channels, dtype=dtype)
    x = image.astype(float)
    means = x.mean(axis=(0, 1))
    for transform, expected in [
        (T.RandomContrast(1.5, 1.5), (x - means) * 1.5 + means),
        (T.Standardize(), (x - x.mean()) / x.std()),
        (T.Normalize(means, x.std(axis=(0, 1)), scale=2), (x * 2 - means) / x.std(axis=(0, 1))),
    ]:
        assert_allclose(transform(image), expected.astype("f4"), atol=1e-6 * abs(expected).max(), strict=True)


def test_standardize_has_a_floor_for_flat_images():
    image = np.zeros((10, 10), np.float32)
    assert not T.Standardize()(image + 3).any()
    image[0, 0] = 0.01
    assert_allclose(T.Standardize()(image), (image - image.mean()) * 10, atol=1e-6)


@pytest.mark.parametrize("dtype", ["float16", "float32", np.float64])
def test_normalize_gives_its_dtype(dtype):
    image, mean, std = noise(5, 6, 3), [0.4, 0.5, 0.6], [0.2, 0.25, 0.3]
    expected = ((image / 255 - mean) / std).astype(dtype)
    assert_allclose(T.Normalize(mean, std, 1 / 255, dtype)(image), expected, atol=2e-3, strict=True)


def test_normalize_warns_only_of_a_forgotten_scale():
    with pytest.warns(UserWarning, match="scale=1/255"):
        T.Normalize(0.5, 0.2)(noise(2, 2))
    with warnings.catch_warnings(action="error"):
        for transform in (T.Normalize(0.5, 0.2, scale=1 / 255), T.Normalize(128, 64), T.Normalize(0, 255)):
            transform(noise(2, 2))
        T.Normalize(0.5, 0.2)(noise(2, 2, dtype="float32"))


def test_a_call_keeps_the_kind_of_sample():
    image, Pair = noise(4, 5, 3), namedtuple("Pair", "image label")
    flipped = image[:, ::-1]
    sample = {"image": image, "label": 3, "notes": {"by": ("a", "b")}}
    np.testing.assert_equal(T.RandomFlip(1)(sample), {**sample, "image": flipped})
    assert sample["image"] is image
    np.testing.assert_equal(T.RandomFlip(1, field="x")({"x": image, "image": 1}), {"x": flipped, "image": 1})
    np.testing.assert_equal(T.RandomFlip(1, field=1)(("cat", image)), ("cat", flipped))
    assert_array_equal(T.RandomFlip(1, field=0)(Pair(image, 3)).image, flipped)
    assert_array_equal(T.RandomFlip(1)(Image.fromarray(image)), flipped)


def test_a_call_on_a_batch_draws_for_each_row():
    (batch,) = collect(hr.Pipeline([{"image": np.array([[0, 1]]), "label": 1}] * 40).shuffle().batch(40))
    flipped = T.RandomFlip()(batch, np.random.default_rng(1))
    assert_array_equal(flipped.ids, batch.ids)
    assert set(flipped["image"][:, 0, 0]) == {0, 1}
    bare = T.RandomFlip()(batch["image"][..., None], np.random.default_rng(1))
    assert_array_equal(bare[..., 0], flipped["image"])
    assert not np.array_equal(T.RandomFlip()(batch, np.random.default_rng(2))["image"], flipped["image"])


@pytest.mark.parametrize("channels", [(), (3,)], ids=str)
@pytest.mark.parametrize(
    ("wrap", "field"), [(lambda x: {"image": x, "n": 1}, "image"), (lambda x: (1, x), 1), (lambda x: x, None)]
)
def test_before_or_after_the_batch_makes_no_difference(wrap, field, channels, pool):
    pipe = hr.Pipeline([wrap(image) for image in noise(7, 12, 14, *channels)])
    named = {} if field is None else {"field": field}
    steps = T.RandomResizedCrop(6, **named), T.RandomContrast(0, 2, **named), T.ChannelsFirst(**named)
    before = collect(pipe.map(*steps).batch(4))
    assert (before[0] if field is None else before[0][field]).shape == (4, *(channels or (1,)), 6, 6)
    np.testing.assert_equal(collect(pipe.batch(4).map(*steps), pool), before)
    np.testing.assert_equal(collect(pipe.batch(4).map(lambda x: x).map(*steps), pool), before)


def test_transforms_after_channels_first_follow_it():
    image = noise(8, 9, 3)
    steps = T.Resize((4, 6)), T.Normalize([1, 2, 3], 2)
    pipe = hr.Pipeline([image]).map(T.ChannelsFirst()).map(lambda x: x, on="thread").map(*steps)
    assert_array_equal(collect(pipe)[0], steps[1](steps[0](image)).transpose(2, 0, 1))


def test_an_image_its_mask_and_its_boxes_move_together():
    seg = np.zeros((40, 50), np.int64)
    seg[10:30, 5:30] = 2**40 + 1
    sample = {"image": np.dstack([seg > 0] * 3).astype("f4"), "seg": seg, "boxes": [[5, 10, 30, 30]]}
    steps = (
        T.RandomCrop((44, 48), padding=4, field=JOINT),
        T.RandomFlip(field=JOINT),
        T.RandomResizedCrop((60, 70), scale=(0.6, 1), field=JOINT),
        T.CenterCrop(56, field=JOINT),
    )
    for moved in collect(hr.Pipeline([sample] * 50).map(*steps)):
        assert set(np.unique(moved["seg"])) == {0, 2**40 + 1}
        for inside in (moved["seg"] > 0, moved["image"][..., 0] > 0.5):
            y, x = np.nonzero(inside)
            assert_allclose(moved["boxes"], [[x.min(), y.min(), x.max() + 1, y.max() + 1]], atol=0.51)


def test_boxes_are_clamped_and_may_be_absent():
    crop = T.CenterCrop((4, 6), field={"boxes": "xyxy", "image": "image"})
    for boxes, expected in [
        ([[0, 0, 5, 9], [0, 0, 1, 1]], [[0, 0, 3, 4], [0, 0, 0, 0]]),
        (np.array([3, 4, 5, 6]), [1, 1, 3, 3]),
        (np.zeros((0, 4)), np.zeros((0, 4))),
        ([], np.zeros((0, 4))),
    ]:
        moved = crop({"image": noise(10, 10, 3), "boxes": boxes})["boxes"]
        assert_array_equal(moved, np.array(expected, np.float32), strict=True)


def test_a_batch_is_told_from_its_image_whatever_field_is_named_first():
    batch = {"seg": noise(2, 4, 5), "image": noise(2, 4, 5, 3)}
    flipped = T.RandomFlip(1, field={"seg": "mask", "image": "image"})(batch)
    np.testing.assert_equal(flipped, {name: images[:, :, ::-1] for name, images in batch.items()})


def test_apply():
    image = noise(4, 5, 3)
    np.testing.assert_equal(T.Apply(len, field="text")({"text": "cat", "n": 1}), {"text": 3, "n": 1})
    assert T.Apply(len)([(1, 2), (3, 4), (5, 6)]) == 3
    for view in (image, image[..., 0], image[..., :1], np.stack([image, image // 2])):
        assert_array_equal(T.Apply(ImageOps.invert, pil=True)(view), 255 - view, strict=True)
    (batch,) = collect(hr.Pipeline([{"image": image[..., 0]}] * 2).batch(2).map(T.Apply(np.transpose)))
    assert_array_equal(batch["image"], [image[..., 0].T] * 2)


def test_apply_takes_a_clip_whole_in_a_pipeline():
    clips = [{"image": clip} for clip in noise(2, 5, 4, 6, 3)]
    backwards = T.Apply(lambda clip: clip[::-1])
    expected = [clip["image"][::-1] for clip in clips]
    assert_array_equal([item["image"] for item in collect(hr.Pipeline(clips).map(backwards))], expected)
    assert_array_equal(collect(hr.Pipeline([clips[0]["image"]]).map(backwards)), expected[:1])
    (batch,) = collect(hr.Pipeline(clips).batch(2).map(backwards))
    assert_array_equal(batch["image"], expected)
    with pytest.raises(hr.SampleError, match="must hold one image"):
        collect(hr.Pipeline(clips).map(T.Apply(ImageOps.invert, pil=True)))


def test_apply_draws_alike_wherever_it_runs(pool):
    pipe = hr.Pipeline([noise(2, 2)] * 6).map(T.Apply(lambda image: image + np.random.rand()))
    assert_array_equal(collect(pipe, pool), collect(pipe))
    assert len(np.unique(collect(pipe), axis=0)) == 6


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        (T.Resize, {}, {"size": [0, -1, 2.5, (1, 2, 3), (), "ab", b"ab", None, True, 2**63, (1, 2**40)]}),
        (T.Resize, {"size": 2}, {"interpolation": ["lanczos", 2, []], "field": [{}, ["a"], {"a": "xyxy"}]}),
        (
            T.CenterCrop,
            {"size": 2},
            {"field": [{"image": "picture"}, {"image": []}], "round_down": ["yes", None]},
        ),
        (
            T.SubtractMean,
            {"mean": 1},
            {"mean": [[], np.nan, None, "mean.binaryproto", np.ones((1, 3, 4, 4))]},
        ),
        (T.SubtractMean, {"mean": 1}, {"scale": ["1/255", np.inf], "field": [JOINT]}),
        (T.RandomCrop, {"size": 2}, {"padding": [-1, 0.5, (1, 2, 3, 4), 2**62]}),
        (
            T.RandomResizedCrop,
            {"size": 2},
            {"scale": [0.5, (1, 0.5), ("a", "b")], "ratio": [(0, 1), (1, np.inf)]},
        ),
        (T.RandomFlip, {}, {"p": [-0.1, 2, np.nan, "half", None]}),
        (T.RandomBrightness, {"max_delta": 1}, {"max_delta": [-1, np.nan, np.inf, None], "field": [JOINT]}),
        (T.RandomContrast, {"lower": 1, "upper": 2}, {"lower": [-1, 3, None], "upper": [np.inf]}),
        (T.Normalize, {"mean": [1, 2], "std": 1}, {"mean": [[], [[1]], np.nan, None], "std": [0, [1, 2, 3]]}),
        (
            T.Normalize,
            {"mean": 0, "std": 1},
            {"scale": ["1/255"], "dtype": ["uint8", "real"], "field": [JOINT]},
        ),
        (T.Standardize, {}, {"field": [JOINT]}),
        (T.ColorJitter, {}, {"brightness": [-0.1, (2, 1), (-1, 1), "a", np.inf], "hue": [0.6, -0.1, (0, 1)]}),
        (T.ColorJitter, {}, {"contrast": [np.nan], "saturation": [(1, 2, 3)], "field": [JOINT]}),
        (T.RandomErasing, {}, {"p": [2], "scale": [0.5, (0, 2)], "ratio": [(0, 1), (2, 1)]}),
        (T.RandomErasing, {}, {"value": ["noise", None, [], np.nan, [[1]]], "field": [JOINT]}),
        (T.MixUp, {"num_classes": 2}, {"alpha": [0, None], "num_classes": [0, 2.5, None], "p": [-1]}),
        (T.CutMix, {"num_classes": 2}, {"label": ["image", ["a"]], "field": [JOINT]}),
        (T.ChannelsFirst, {}, {"field": [JOINT]}),
        (T.DecodeImage, {}, {"mode": ["L", None], "field": [JOINT]}),
        (T.Apply, {"fn": len}, {"fn": [None], "field": [JOINT]}),
    ],
)
def test_a_bad_argument_is_refused_at_once_by_name(kind, good, bad):
    for name, values in bad.items():
        for value in values:
            with pytest.raises(ValueError, match=name):
                kind(**{**good, name: value})


@pytest.mark.parametrize(
    ("transform", "sample", "message"),
    [
        (T.Resize(2), {"picture": noise(2, 2)}, "no field 'image'.*picture"),
        (T.Resize(2), b"\xff\xd8", "DecodeImage"),
        (T.Resize(2), noise(5), "must hold an image"),
        (T.Resize(2), "cat.jpg", "must hold an image"),
        (T.Resize(2), np.zeros((2, 2), complex), "must hold an image"),
        (T.Resize(2), noise(0, 5, 3), "no pixels"),
        (T.Resize(2), noise(5, 5, 0), "no pixels"),
        (T.Resize(2), noise(0, 5, 5, 3), "no images"),
        (T.Resize(2), [], "no images"),
        (T.Resize(2), [noise(2, 2, 3), noise(2, 2, 4)], "differ in their channels"),
        (T.Resize(10**8), noise(1, 1000), "over the limit"),
        (T.CenterCrop(10**5), noise(2, 2), "over the limit"),
        (T.RandomCrop(5), noise(4, 9), "4 high and 9 wide"),
        (T.Normalize([1, 2, 3], 1), noise(2, 2, 4), "3 channels.*has 4"),
        (T.SubtractMean([1, 2, 3]), noise(2, 2, 4), "3 channels.*has 4"),
        (T.SubtractMean(noise(3, 4, 5)), noise(4, 5, 3), r"\(3, 4, 5\).*\(4, 5, 3\)"),
        (T.SubtractMean(noise(4, 5)), noise(4, 5, 3), r"\(4, 5, 1\).*\(4, 5, 3\)"),
        (T.SubtractMean(noise(1, 1, 3)), noise(4, 5, 3), r"\(1, 1, 3\).*\(4, 5, 3\)"),
        (T.SubtractMean(noise(4, 5)), [noise(4, 5), noise(4, 6)], r"\(4, 5, 1\).*\(4, 6, 1\)"),
        (T.RandomFlip(field=JOINT), noise(2, 2), "bare array"),
        (T.RandomFlip(field=JOINT), {"image": noise(2, 2), "seg": noise(2, 3), "boxes": []}, "one size"),
        (
            T.RandomFlip(field=JOINT),
            {"image": noise(2, 2), "seg": noise(2, 2), "boxes": noise(4, 5)},
            "4 numbers",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_sample_that_does_not_fit_says_why(transform, sample, message):
    with pytest.raises(ValueError, match=message):
        transform(sample)
