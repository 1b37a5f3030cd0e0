"""The kernels that copy and resample, against plain NumPy, however the images lie in memory."""

import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import headrace as hr
from headrace import transforms as T
from headrace.transforms.kernels import windows


def planes(x):
    return np.moveaxis(np.moveaxis(x, -1, -3).copy(), -3, -1)


def records(x):
    """Planes, each image after a label of one byte."""
    rows = np.pad(np.moveaxis(x, -1, 1).copy().reshape(len(x), -1).view(np.uint8), [(0, 0), (1, 0)])
    return np.moveaxis(rows[:, 1:].view(x.dtype).reshape(len(x), x.shape[3], *x.shape[1:3]), 1, -1)


def backwards(store, *axes):
    return lambda x: np.flip(store(np.flip(x, axes)), axes)


# The layouts in a group share their compiled kernels.
LAYOUTS = {
    "packed": [np.copy, backwards(np.ascontiguousarray, 0, 1), lambda x: x.repeat(2, axis=1)[:, ::2]],
    "planes": [planes, records, backwards(planes, 1, 3)],
    "spaced": [backwards(np.ascontiguousarray, 2), lambda x: np.concatenate([x, x], -1)[..., : x.shape[3]]],
    "scattered": [backwards(np.ascontiguousarray, 2, 3), backwards(planes, 2), np.asfortranarray],
}
# Layout, dtype, channels, and whether the result has its channels first.
CASES = [
    ("planes", "uint8", 3, True),
    ("planes", "uint8", 3, False),
    ("packed", "uint8", 3, True),
    ("packed", "uint8", 3, False),
    ("planes", "float32", 3, True),
    ("packed", "float32", 1, False),
    pytest.param("spaced", "uint8", 4, True, marks=pytest.mark.slow),
    pytest.param("scattered", "float32", 3, False, marks=pytest.mark.slow),
    pytest.param("packed", "uint8", 11, False, marks=pytest.mark.slow),
]
cases = pytest.mark.parametrize(("layout", "dtype", "channels", "first"), CASES)
sides = st.tuples(st.integers(2, 6), st.integers(2, 35))


def noise(shape, dtype):
    return (np.random.default_rng(0).random(shape) * 256).astype(dtype)


def run(images, *chain):
    """Transform one batch, which stays as it lies in memory."""
    pipe = hr.Pipeline([0]).batch(1).map(lambda _: {"image": images}, on="thread").map(*chain)
    with pipe.open(workers=0) as batches:
        return next(iter(batches))["image"]


def move(images, geometry):
    """What `geometry` does to these, learned from where it puts numbers that stand for the pixels."""
    count, height, width, _ = images.shape
    numbers = run(
        np.arange(1, count * height * width + 1.0, dtype="f4").reshape(count, height, width, 1), *geometry
    )
    return np.pad(images.reshape(-1, images.shape[3]), [(1, 0), (0, 0)])[numbers[..., 0].astype(int)]


def assert_same_bits(actual, expected):
    assert_array_equal(actual, expected, strict=True)
    assert actual.tobytes() == expected.tobytes()


def draw_case(data, layout, dtype, channels, first):
    images = noise((3, *data.draw(sides), channels), dtype)
    stored = data.draw(st.sampled_from(LAYOUTS[layout]))(images)
    assert_array_equal(stored, images)
    ending = [T.ChannelsFirst()] * first

    def transform(*chain):
        result = np.asarray(run(list(stored) if data.draw(st.booleans()) else stored, *chain, *ending))
        return np.moveaxis(result, 1, -1) if first else result

    return images, transform


def draw_geometry(data, images):
    down, across = data.draw(st.just((0, 0)) | st.tuples(st.integers(0, 7), st.integers(0, 12)))
    height, width = images.shape[1] + 2 * down, images.shape[2] + 2 * across
    size = height - data.draw(st.integers(0, height - 1)), width - data.draw(st.integers(0, width - 1))
    return data.draw(st.permutations([T.RandomCrop(size, padding=(across, down)), T.RandomFlip()]))


@pytest.mark.slow
@cases
@settings(max_examples=20)
@given(st.data(), sides, st.booleans())
def test_a_window_holds_the_right_pixels(layout, dtype, channels, first, data, size, flip):
    images, transform = draw_case(data, layout, dtype, channels, first)
    y, x = 40 + (images.shape[1:3] - np.array(size)) // 2
    expected = np.pad(images, [(0, 0), (40, 40), (40, 40), (0, 0)])[:, y : y + size[0], x : x + size[1]]
    actual = transform(T.CenterCrop(size, round_down=True), T.RandomFlip(int(flip)))
    assert_same_bits(actual, expected[:, :, ::-1] if flip else expected)


@pytest.mark.slow
@cases
@settings(max_examples=15)
@given(st.data())
def test_intensity_is_that_of_the_window(layout, dtype, channels, first, data):
    images, transform = draw_case(data, layout, dtype, channels, first)
    geometry = draw_geometry(data, images)
    window, mean = move(images, geometry), np.arange(channels) + 1.5
    expected = window.astype("f4") * np.float32(1 / 3) + (-mean / 3).astype("f4")
    assert_same_bits(transform(*geometry, T.Normalize(mean, 3)), expected)

    means = window.mean(axis=(1, 2), keepdims=True, dtype=float)
    x = (window - means) * 1.5 + means
    deviation = np.maximum(x.std(axis=(1, 2, 3), keepdims=True), x[0].size ** -0.5)
    expected = (x - x.mean(axis=(1, 2, 3), keepdims=True)) / deviation
    assert_allclose(transform(*geometry, T.RandomContrast(1.5, 1.5), T.Standardize()), expected, atol=1e-3)


def bilinear(x, axis, size, antialias):
    """Resize along one axis, adding the float32 terms in order."""
    x, scale, lines = np.moveaxis(x, axis, 0).astype("f4"), x.shape[axis] / size, []
    support = max(scale, 1) if antialias else 1
    for centre in (np.arange(size) + 0.5) * scale:
        taps = np.arange(max(int(centre - support + 0.5), 0), min(int(centre + support + 0.5), len(x)))
        weights = np.maximum(1 - abs((taps + 0.5 - centre) / support), 0)
        weights = (weights / sum(weights)).astype("f4")
        lines.append(sum(x[tap] * weight for tap, weight in zip(taps, weights, strict=True)))
    return np.moveaxis(np.array(lines), 0, axis)


@pytest.mark.slow
@cases
@settings(max_examples=25)
@given(st.data(), st.tuples(st.integers(1, 9), st.integers(1, 35)), st.booleans())
def test_a_resize_is_exact(layout, dtype, channels, first, data, size, antialias):
    images, transform = draw_case(data, layout, dtype, channels, first)
    resized = bilinear(bilinear(images, 1, size[0], antialias), 2, size[1], antialias)
    resized = np.rint(resized).astype(dtype) if dtype == "uint8" else resized
    geometry = draw_geometry(data, resized)
    steps, expected = [T.Resize(size, antialias=antialias), *geometry], move(resized, geometry)
    if first:
        mean = np.arange(channels) + 1.5
        steps.append(T.Normalize(mean, 3))
        expected = expected.astype("f4") * np.float32(1 / 3) + (-mean / 3).astype("f4")
    assert_same_bits(transform(*steps), expected)


@pytest.mark.slow
@cases
@settings(max_examples=20)
@given(st.data(), st.sampled_from([0, 1, 3]), st.sampled_from([1, 0.017, 1 / 255]), st.booleans())
def test_subtracting_a_mean_is_exact(layout, dtype, channels, first, data, axes, scale, before):
    images, transform = draw_case(data, layout, dtype, channels, first)
    geometry = draw_geometry(data, images)
    x = images if before else move(images, geometry)
    mean = np.random.default_rng(1).random(x.shape[4 - axes :]) * 255
    expected = (x.astype("f4") - np.float32(mean)) * np.float32(scale)
    if before:
        assert_same_bits(transform(T.SubtractMean(mean, scale), *geometry), move(expected, geometry))
    else:
        assert_same_bits(transform(*geometry, T.SubtractMean(mean, scale)), expected)


@pytest.mark.parametrize("dtype", ["uint8", "int64", "float16", "float64", "bool"])
def test_a_mean_is_subtracted_from_any_dtype_and_keeps_the_sign_of_zero(dtype):
    image = noise((5, 9), dtype)
    assert_same_bits(T.SubtractMean(image.astype("f4"), -2)(image), np.full((5, 9), -0.0, "f4"))


@pytest.mark.parametrize(
    "steps",
    [[], [T.Resize((20, 30))], [T.CenterCrop((20, 30))], [T.RandomFlip(1)], [T.RandomBrightness(9)]],
    ids=["whole", "resized", "cropped", "flipped", "brightened"],
)
@pytest.mark.parametrize("axes", [1, 3])
def test_a_mean_is_subtracted_from_a_jpeg(steps, axes):
    file = io.BytesIO()
    Image.fromarray(noise((70, 90, 3), "uint8")).save(file, "JPEG")
    files, geometry = [file.getvalue()] * 4, [T.RandomCrop(11), T.RandomFlip(1)]
    x = run(files, T.DecodeImage(), *steps)
    mean = noise(x.shape[4 - axes :], "f4")
    actual = run(files, T.DecodeImage(), *steps, T.SubtractMean(mean, 0.3), *geometry)
    expected = move((x - mean) * np.float32(0.3), geometry)
    assert_same_bits(actual, expected)


@pytest.mark.slow
def test_images_of_a_list_may_differ_in_size_and_layout():
    images = [noise((1, 4 + index, 20 - 3 * index, 3), "uint8") for index in range(4)]
    for stores in ([planes] * 4, [planes, np.copy, records, np.asfortranarray]):
        stored = [store(image)[0] for store, image in zip(stores, images, strict=True)]
        for actual, (image,) in zip(T.SubtractMean([1, 2, 3])(stored), images, strict=True):
            assert_same_bits(actual, image - np.array([1, 2, 3], "f4"))
        for actual, (image,) in zip(T.Standardize()(stored), images, strict=True):
            assert_same_bits(actual, T.Standardize()(image))


@pytest.mark.parametrize("shape", [(1, 300_001, 3), (40_000, 9, 3)])
def test_the_sums_of_a_large_bright_image_do_not_overflow(shape):
    image = np.full(shape, 255, np.uint8)
    image[:, ::50] = 0
    assert_allclose(T.Standardize()(image), (image - image.mean()) / image.std(), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("nontemporal", [True, False])
@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize(("side", "padding"), [(5, 0), (24, 0), (227, 0), (227, 3)])
def test_a_result_too_large_for_the_cache_is_stored_right(monkeypatch, side, padding, first, nontemporal):
    monkeypatch.setattr(windows, "NONTEMPORAL", nontemporal)  # Both ways, whatever this processor is.
    images = planes(noise((400_000 // side**2 + 1, side + 2, side + 2, 3), "uint8"))
    geometry = T.RandomCrop(side, padding=padding), T.RandomFlip()
    expected = move(images, geometry) - np.float32([1, 2, 3])
    actual = run(images, *geometry, T.Normalize([1, 2, 3], 1), *[T.ChannelsFirst()] * first)
    assert_same_bits(np.moveaxis(actual, 1, -1) if first else actual, expected)
