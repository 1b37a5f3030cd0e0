"""ColorJitter, RandomErasing, MixUp and CutMix."""

import colorsys
import itertools
import math

import numpy as np
import pytest
from device_cases import BATCH_CASES, CASES, images, labelled
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from running import collect

import headrace as hr
from headrace import formats
from headrace import transforms as T

MIXERS = [T.MixUp, T.CutMix]
CHANGES = {"brightness": 1.3, "contrast": 0.6, "saturation": 1.7, "hue": -0.2}


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def rng():
    return np.random.default_rng(1)


def adjusted(image, change, amount):
    """torchvision's definitions, in float64."""
    top, x = 255 if image.dtype == np.uint8 else 1, image.astype(float)
    whole = np.floor if top == 255 else np.asarray
    grey = whole(x @ [0.2989, 0.587, 0.114])[..., None] if x.shape[2] == 3 else x
    if change != "hue":
        other = {"brightness": 0, "contrast": grey.mean(), "saturation": grey}[change]
        x = x * amount + other * (1 - amount)
    elif x.shape[2] == 3:
        hsv = [colorsys.rgb_to_hsv(*pixel) for pixel in x.reshape(-1, 3)]
        x = np.reshape([colorsys.hsv_to_rgb((h + amount) % 1, s, v) for h, s, v in hsv], x.shape)
        x *= 255.999 / 255 if top == 255 else 1
    return whole(x.clip(0, top)).astype(image.dtype)


@pytest.mark.slow
@settings(max_examples=60)
@given(
    st.sampled_from(list(CHANGES)),
    st.floats(0, 1),
    st.sampled_from([1, 3]),
    st.sampled_from([("uint8", 1), ("float32", 1e-5), ("float64", 1e-5), ("float16", 1e-3)]),
)
def test_each_change_of_colour_follows_its_definition(change, share, channels, kind):
    (dtype, tolerance), image = kind, noise(7, 9, channels)
    image[:3] = image[:3] // 128 * 255  # Greys and ties.
    image = image if dtype == "uint8" else (image / 255).astype(dtype)
    amount = share - 0.5 if change == "hue" else 2 * share
    result = T.ColorJitter(**{change: (amount, amount)})(image)
    assert result.dtype == dtype
    assert_allclose(result.astype(float), adjusted(image, change, amount), rtol=0, atol=tolerance)


def test_each_sample_has_its_own_order_of_changes():
    image, expected = np.float32(noise(5, 5, 3) / 255), []
    for order in itertools.permutations(CHANGES):
        expected.append(image)
        for change in order:
            expected[-1] = adjusted(expected[-1], change, CHANGES[change])
    jitter = T.ColorJitter(**{change: (amount, amount) for change, amount in CHANGES.items()})
    matches = abs(jitter(np.stack([image] * 300), rng())[:, None] - expected).max(axis=(2, 3, 4)) < 1e-5
    assert matches.any(axis=0).all()
    assert matches.any(axis=1).all()


def test_a_number_is_a_range_about_no_change_and_zero_changes_nothing():
    grey = np.full((500, 1, 1, 1), 0.25, np.float32)
    for spread, ends in [(0.4, (0.6, 1.4)), (2, (0, 3))]:
        factors = T.ColorJitter(spread)(grey, rng()) * 4
        assert_allclose((factors.min(), factors.max()), ends, atol=0.03)
    assert_array_equal(T.ColorJitter(0, None, (1, 1))(noise(4, 5, 3)), noise(4, 5, 3), strict=True)


def box_of(changed):
    """The height and width of the one box that `changed` must be."""
    y, x = np.nonzero(changed)
    size = (np.ptp(y) + 1, np.ptp(x) + 1) if len(y) else (0, 0)
    assert len(y) == math.prod(size)
    return size


def test_erasing_fills_one_box_of_the_asked_share_and_shape():
    erased = T.RandomErasing(0.7, (0.1, 0.2), (2, 3), value=(1, 2, 3))(
        np.zeros((400, 60, 50, 3), "u1"), rng()
    )
    changed = erased.any(axis=3)
    assert (erased[changed] == [1, 2, 3]).all()
    heights, widths = np.array([box_of(image) for image in changed if image.any()]).T
    assert 250 < len(heights) < 310
    assert_allclose(np.quantile(heights * widths / 3000, [0, 1]), (0.1, 0.2), atol=0.01)
    assert_allclose(np.quantile(heights / widths, [0, 1]), (2, 3), atol=0.2)
    assert changed.any(axis=0)[[0, -1]].any(axis=1).all()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", ">f4"])
def test_erasing_keeps_the_dtype_and_gives_up_where_no_box_fits(dtype):
    erased = T.RandomErasing(1, value=1)(np.zeros((20, 20), dtype), rng())
    assert erased.dtype == dtype
    assert np.unique(erased).tolist() == [0, 1]
    assert not T.RandomErasing(1, (1, 1), value=1)(np.zeros((9, 9), dtype)).any()


def test_erasing_noise_is_standard_normal_and_independent():
    erased = T.RandomErasing(1, (0.64, 0.64), (1, 1), "random")(np.full((2, 100, 100, 3), 9, "f4"), rng())
    boxes = erased[erased != 9].reshape(2, 80, 80, 3)
    assert_allclose([boxes.mean(), boxes.std(), (abs(boxes) < 1).mean()], [0, 1, 0.683], atol=0.02)
    assert all(abs((boxes * np.roll(boxes, 1, axis)).mean()) < 0.03 for axis in range(4))


def numbered(rows, *size):
    return {
        "image": np.arange(rows, dtype="f4").reshape(-1, 1, 1, 1) + np.zeros(size, "f4"),
        "label": np.arange(rows),
    }


@pytest.mark.parametrize("kind", MIXERS)
@pytest.mark.parametrize("rows", [1, 2, 9])
def test_labels_say_how_much_of_the_previous_row_is_in_the_image(kind, rows):
    mixed = kind(num_classes=rows)(numbered(rows, 11, 14, 3), rng())
    labels, own = mixed["label"], np.eye(rows, dtype=bool)
    assert (labels.dtype, labels.shape) == (np.float32, (rows, rows))
    assert not labels[~(own | np.roll(own, 1, axis=0))].any()
    assert_allclose(labels.sum(axis=1), 1, atol=1e-6)
    assert_allclose(mixed["image"].mean(axis=(1, 2, 3)), labels @ np.arange(rows), atol=1e-4)
    assert len(set(labels[own].tolist())) > rows // 2


def test_cutmix_copies_one_box_from_the_same_place():
    before = np.arange(30 * 12 * 17).reshape(30, 12, 17, 1) + 2**60
    after, labels = T.CutMix(num_classes=30, field=0, label=1)((before, np.arange(30)), rng())
    assert_array_equal(after, np.where(after == before, before, np.roll(before, 1, axis=0)), strict=True)
    areas = [math.prod(box_of(changed[..., 0])) for changed in after != before]
    assert_allclose(labels.diagonal(), 1 - np.array(areas) / (12 * 17), atol=1e-6)


@pytest.mark.parametrize("alpha", [1e-4, 0.2, 1, 8])
def test_mixup_weights_are_beta_distributed(alpha):
    labels = np.arange(20_000) % 2
    mixed = T.MixUp(alpha, num_classes=2)(
        {"image": np.zeros((20_000, 1, 1, 1), "u1"), "label": labels}, rng()
    )
    assert mixed["image"].dtype == np.float32
    ours, theirs = mixed["label"][np.arange(20_000), labels], rng().beta(alpha, alpha, 200_000)
    for share in (0.001, 0.1, 0.3, 0.45, 0.5, 0.6, 0.9):
        assert (ours < share).mean() == pytest.approx((theirs < share).mean(), abs=0.012)


@pytest.mark.parametrize("kind", MIXERS)
def test_p_is_the_share_of_rows_that_are_mixed(kind):
    batch = numbered(600, 30, 30, 1)
    mixed = kind(num_classes=600, p=0.25)(batch, rng())
    kept = (mixed["image"] == batch["image"]).all(axis=(1, 2, 3))
    assert 420 < kept.sum() < 480
    assert_array_equal(mixed["label"].diagonal() == 1, kept)


def test_the_two_chain_and_padding_does_not_leak():
    samples = hr.Pipeline(formats.Arrays(**numbered(4, 10, 10, 3)))
    (batch,) = collect(samples.batch(7, last="pad").map(*(kind(num_classes=4) for kind in MIXERS)))
    (unpadded,) = collect(samples.batch(4).map(*(kind(num_classes=4) for kind in MIXERS)))
    assert_allclose(batch["image"].mean(axis=(1, 2, 3)), batch["label"] @ np.arange(4), atol=1e-5)
    np.testing.assert_equal({name: column[:4] for name, column in batch.items()}, dict(unpadded))
    assert (batch["image"][4:] == 3).all()
    (padded,) = collect(samples.batch(7, last="pad"))
    assert T.MixUp(num_classes=4)(padded, rng())["label"][4:].tolist() == [[0, 0, 0, 1]] * 3


@pytest.mark.parametrize("kind", MIXERS)
@pytest.mark.parametrize("on_error", ["raise", "skip", "replace"])
def test_mixing_before_the_batch_is_an_error_under_every_policy(kind, on_error, pool):
    for on, workers in [(None, 0), (None, 2), ("process", pool)]:
        pipe = hr.Pipeline(formats.Arrays(**labelled())).map(kind(num_classes=5), on=on).batch(4)
        with pytest.raises(ValueError, match=r"after \.batch"):
            collect(pipe, workers, on_error=on_error, max_errors=None)


@pytest.mark.slow
def test_a_recipe_gives_the_same_however_it_runs_and_leaves_its_source_alone(pool):
    columns = labelled(50)
    samples = hr.Pipeline(formats.Arrays(**columns), seed=2).shuffle().select("image", "label")
    steps = [
        T.ColorJitter(0.4, 0.4, 0.4, 0.1, field=0),
        T.Normalize(128, 64, field=0),
        T.RandomErasing(value="random", field=0),
        T.MixUp(num_classes=5, field=0, label=1),
        T.CutMix(num_classes=5, field=0, label=1),
        T.RandomFlip(field=0),
    ]
    expected, apart = collect(samples.batch(8).map(*steps)), samples.batch(8)
    for step in steps:
        apart = apart.map(lambda batch: batch, on="thread").map(step)
    np.testing.assert_equal(collect(apart, 2), expected)
    early = samples.map(*steps[:3], on="process").batch(8).map(*steps[3:], on="process")
    np.testing.assert_equal(collect(early, pool, join=False), expected)
    planar = collect(samples.map(T.ChannelsFirst(field=0)).batch(8).map(*steps))
    np.testing.assert_equal([(images.transpose(0, 2, 3, 1), labels) for images, labels in planar], expected)
    np.testing.assert_equal(columns, labelled(50))


@pytest.mark.parametrize(
    "transform", [T.ColorJitter(0.5), T.RandomErasing(1), T.MixUp(num_classes=3), T.CutMix(num_classes=3)]
)
def test_the_callers_arrays_are_not_changed(transform):
    def make():
        return {"image": np.float32(noise(3, 20, 20, 3) / 255), "label": np.eye(3, dtype="f4")}

    batch = make()
    assert (transform(batch, rng())["image"] != batch["image"]).any()
    np.testing.assert_equal(batch, make())


def batch_with(labels):
    return {"image": noise(2, 4, 4, 3), "label": labels}


@pytest.mark.parametrize(
    ("transform", "sample", "message"),
    [
        (T.ColorJitter(0.1), noise(2, 2, 4), "1 or 3 channels.*has 4"),
        (T.ColorJitter(0.1), noise(2, 2, 3).astype("u2"), "of uint16"),
        (T.ColorJitter(0.1), noise(2, 2, 3).astype("f4"), "floats from 0 to 1"),
        (T.ColorJitter(0.1), np.full((2, 2), np.nan), "floats from 0 to 1"),
        (T.RandomErasing(value=(1, 2)), noise(2, 2, 3), "2 channels.*has 3"),
        (T.RandomErasing(value=-1), noise(2, 2, 3), "cannot hold"),
        (T.RandomErasing(value="random"), noise(2, 2, 3), "after Normalize"),
        (T.MixUp(num_classes=3), {"image": noise(4, 4, 3), "label": 1}, r"after \.batch"),
        (T.MixUp(num_classes=3), noise(2, 4, 4, 3), "bare array"),
        (T.MixUp(num_classes=3, label="class"), batch_with([0, 1]), "no field 'class'"),
        (T.MixUp(num_classes=3), batch_with([0, 3]), "holds 3"),
        (T.MixUp(num_classes=3), batch_with([-1, 0]), "holds -1"),
        (T.MixUp(num_classes=3), batch_with([0.5, 0]), "holds 0.5"),
        (T.MixUp(num_classes=3), batch_with(["cat", "dog"]), "must be numbers"),
        (T.CutMix(num_classes=3), batch_with(np.eye(2)), r"\(2, 3\), not float64 of shape \(2, 2\)"),
        (T.CutMix(num_classes=3), {"image": [noise(4, 4), noise(4, 5)], "label": [0, 1]}, "one size"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_taken_says_why(transform, sample, message):
    with pytest.raises(ValueError, match=message):
        transform(sample)


def test_a_batch_whose_rows_were_changed_is_refused():
    pipe = hr.Pipeline(formats.Arrays(**labelled())).batch(5)
    pipe = pipe.map(lambda batch: {name: column[:2] for name, column in batch.items()}, on="thread")
    with pytest.raises(ValueError, match="5 rows, but 'image' holds 2"):
        collect(pipe.map(T.CutMix(num_classes=5)))


def device_case(case):
    columns = labelled(annotated=case == "joint") if case in BATCH_CASES else {"image": images(case)}
    return hr.Pipeline(formats.Arrays(**columns)).batch(4, last="pad"), BATCH_CASES.get(case) or CASES[case][
        2
    ]


@pytest.mark.parametrize(
    "case", [*BATCH_CASES, *(case for case in CASES if case.startswith(("jitter", "erase", "clip")))]
)
def test_the_devices_array_operations_give_the_cpus_bits(case, monkeypatch):
    from headrace.transforms.kernels import cpu
    from headrace.transforms.kernels.in_place import ArrayInPlace

    batches, steps = device_case(case)
    expected = collect(batches.map(*steps))
    monkeypatch.setattr(cpu, "in_place", ArrayInPlace(np))
    for ours, theirs in zip(collect(batches.map(*steps)), expected, strict=True):
        for name, column in theirs.items():
            assert_array_equal(ours[name], column, strict=True)


@pytest.mark.gpu
@pytest.mark.parametrize("case", BATCH_CASES)
def test_batches_on_a_gpu_match_the_cpus(case):
    if not pytest.importorskip("cupy", reason="needs CuPy and an NVIDIA GPU").cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    batches, steps = device_case(case)
    for ours, theirs in zip(batches.to_device("cuda").map(*steps), batches.map(*steps), strict=True):
        for name, column in theirs.items():
            assert_array_equal(ours[name].get(), column, strict=True)
