import gc
import io
import weakref
from dataclasses import replace

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import headrace as hr
from headrace import transforms as T

sides = st.integers(1, 40)
pairs = st.tuples(sides, sides)
filters = {"antialias": st.booleans(), "interpolation": st.sampled_from(["nearest", "bilinear", "bicubic"])}
geometry = st.one_of(
    st.builds(T.Resize, pairs | st.integers(1, 9), **filters),
    st.builds(T.RandomResizedCrop, pairs, **filters),
    st.builds(T.CenterCrop, pairs),
    pairs.map(lambda size: T.RandomCrop(size, padding=(size[1] // 2, size[0] // 2))),
    st.builds(T.RandomCrop, pairs, st.integers(20, 60)),
    st.just(T.RandomFlip()),
)
intensity = st.sampled_from(
    [
        T.RandomBrightness(30),
        T.RandomContrast(0.5, 1.5),
        T.Standardize(),
        T.Normalize(100, 50),
        T.Normalize(3, 2, scale=0.5, dtype="float16"),
        T.Normalize(3, 2, dtype="float64"),
        T.SubtractMean(100.3, scale=0.7),
    ]
)
layout = st.just(T.ChannelsFirst())
erasing = st.just(T.RandomErasing(0.8, value=1))


@st.composite
def arrays(draw):
    dtype = draw(
        st.sampled_from(["uint8", "uint8", "float32", "uint16", "int64", "bool", "float16", "float64"])
    )
    channels = draw(st.sampled_from([(), (1,), (3,), (4,), (7,)]))
    rng, sizes = np.random.default_rng(0), draw(st.lists(pairs, min_size=1, max_size=3))
    return [rng.integers(0, 2 if dtype == "bool" else 256, size + channels).astype(dtype) for size in sizes]


@st.composite
def jpegs(draw):
    file, pixels = io.BytesIO(), np.random.default_rng(0).integers(0, 256, (*draw(pairs), 3), np.uint8)
    image = Image.fromarray(pixels).resize((3 * pixels.shape[1] - 2, 2 * pixels.shape[0] - 1))
    image.save(file, "JPEG", subsampling=draw(st.integers(0, 2)), progressive=draw(st.booleans()))
    return file.getvalue()


def run(samples, chain, fused):
    pipe = hr.Pipeline(samples * 3)
    for transform in chain:
        pipe = pipe.map(transform) if fused else pipe.map(transform).map(lambda x: x, on="thread")
    with pipe.open(workers=0) as items:
        return list(items)


def assert_identical(samples, chain):
    for fused, apart in zip(run(samples, chain, True), run(samples, chain, False), strict=True):
        np.testing.assert_array_equal(fused, apart, strict=True)


@pytest.mark.slow
@settings(max_examples=100)
@given(arrays(), st.lists(geometry | layout, min_size=2, max_size=5))
def test_fusing_geometry_changes_nothing(images, chain):
    assert_identical(images, chain)


@pytest.mark.slow
@settings(max_examples=100)
@given(
    st.lists(jpegs(), min_size=1, max_size=3),
    st.sampled_from(["RGB", "GRAY"]),
    st.lists(geometry, max_size=4),
)
def test_fusing_the_decoder_changes_nothing(files, mode, chain):
    assert_identical(files, [T.DecodeImage(mode), *chain])


@pytest.mark.slow
@settings(max_examples=100)
@given(arrays(), st.lists(geometry, max_size=3), intensity, st.lists(geometry | layout, max_size=2))
def test_fusing_one_change_of_intensity_changes_nothing(images, before, change, after):
    assert_identical(images, [*before, change, *after])


@pytest.mark.slow
@settings(max_examples=60)
@given(
    arrays(),
    st.lists(geometry | erasing, max_size=2),
    intensity,
    st.lists(erasing | layout | geometry, max_size=3),
)
def test_fusing_erasing_changes_nothing(images, before, change, after):
    assert_identical(images, [*before, change, *after])


@pytest.mark.slow
@settings(max_examples=40)
@given(
    st.lists(jpegs(), min_size=1, max_size=3), st.lists(geometry | layout, max_size=2), geometry | intensity
)
def test_fusing_colour_changes_nothing(files, before, after):
    assert_identical(files, [T.DecodeImage(), *before, T.ColorJitter(0.4, 0.4, 0.4, 0.1), after])


@pytest.mark.slow
@settings(max_examples=100)
@given(arrays(), st.lists(geometry | intensity | intensity | layout, min_size=2, max_size=5))
def test_any_chain_agrees_to_within_rounding(images, chain):
    # Standardize would magnify the rounding of a flat image, and float16 would round it to a whole step.
    chain = [t for t in chain if t != T.Standardize() and getattr(t, "dtype", None) != "float16"]
    for fused, apart in zip(run(images, chain, True), run(images, chain, False), strict=True):
        np.testing.assert_allclose(fused, apart, rtol=0, atol=1e-3, strict=True)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "bool", "float16"])
def test_the_cifar_recipe_agrees_to_within_rounding(dtype):
    images = list(np.random.default_rng(0).integers(0, 4, (4, 32, 32, 3)).astype(dtype))
    chain = [
        T.Resize(28),
        T.RandomCrop(24),
        T.RandomBrightness(63),
        T.RandomContrast(0.2, 1.8),
        T.Standardize(),
    ]
    np.testing.assert_allclose(run(images, chain, True), run(images, chain, False), rtol=0, atol=1e-3)


def test_neighbouring_point_operations_look_up_one_table(monkeypatch):
    lookups, look_up = [], cv2.LUT
    monkeypatch.setattr(cv2, "LUT", lambda *given, **named: lookups.append(1) or look_up(*given, **named))
    image = np.random.default_rng(0).integers(0, 256, (9, 9, 3), np.uint8)

    def lookups_for_each_image(chain, fused):
        lookups.clear()
        results = run([image] * 100, chain, fused)
        return len(lookups) / len(results)

    solarizing = [T.RandomSolarize(threshold, p=1) for threshold in (200, 100, 50)]
    assert [lookups_for_each_image(solarizing, fused) for fused in (True, False)] == pytest.approx([1, 3])
    # Five of a policy's fourteen operations are tables, and one does nothing. Those join their neighbours.
    around_policy = [solarizing[0], T.TrivialAugment(), solarizing[1]]
    assert lookups_for_each_image(around_policy, True) == pytest.approx(2 - 6 / 14, abs=0.1)
    assert lookups_for_each_image(around_policy, False) == pytest.approx(2 + 5 / 14, abs=0.1)
    assert_identical([image] * 20, around_policy)


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic"])
def test_fusing_affine_transforms_changes_nothing(interpolation):
    images = [np.random.default_rng(n).integers(0, 256, (30 + n, 41, 3), np.uint8) for n in range(5)]
    chain = [
        T.RandomCrop(27),
        T.RandomAffine(30, (0.1, 0.1), interpolation=interpolation, fill=9),
        T.ChannelsFirst(),
        T.RandAugment(3, interpolation=interpolation, fill=(1, 2, 3)),
        T.RandomRotation(30, interpolation, expand=True),
        T.RandomFlip(),
    ]
    assert_identical(images, chain)


def test_float16_is_rounded_before_the_next_change():
    image = np.random.default_rng(0).integers(0, 256, (9, 9, 3), np.uint8)
    assert_identical([image], [T.Normalize(3, 7, dtype="float16"), T.RandomContrast(1, 2)])


@settings(max_examples=40)
@given(pairs, st.lists(geometry, min_size=2, max_size=4))
def test_fusing_joint_geometry_changes_nothing(size, chain):
    seg = np.random.default_rng(0).integers(0, 2**62, size)
    sample = {"image": seg.astype(np.uint8), "seg": seg, "boxes": np.array([[0, 0, size[1] / 2, size[0]]])}
    chain = [replace(step, field={"image": "image", "seg": "mask", "boxes": "xyxy"}) for step in chain]
    np.testing.assert_equal(run([sample], chain, True), run([sample], chain, False))


@pytest.mark.parametrize(
    "transforms",
    [
        [T.RandomCrop(6), T.RandomFlip(), T.Normalize(9, 2), T.ChannelsFirst()],
        [T.RandomResizedCrop(6), T.RandAugment(), T.RandomErasing()],
        [T.RandomAffine(20), T.RandomApply([T.ColorJitter(0.4), T.GaussianBlur(3)]), T.Pad(1)],
        [T.Views(a=[T.RandomCrop(4)], b=[T.RandomChoice([T.Resize(4), T.CenterCrop(4)])])],
    ],
)
def test_transforms_leave_no_cycle_that_would_hold_a_batch_until_the_collector_runs(transforms):
    def transformed():
        sample = {"image": np.zeros((8, 8, 3), np.uint8), "label": 1, "about": {"tags": ["a"]}}
        for transform in transforms:
            transform(sample)
        return weakref.ref(sample["image"])

    for _ in range(20):  # Compiling a kernel makes cycles.
        transformed()
    gc.disable()
    try:
        assert not any(transformed()() is not None for _ in range(5))
    finally:
        gc.enable()
