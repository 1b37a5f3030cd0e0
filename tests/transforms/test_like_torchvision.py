"""Affine transforms, blur, grey, solarize, RandAugment and TrivialAugment, against torchvision's v2."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from headrace import transforms as T

torch = pytest.importorskip("torch")
v2 = pytest.importorskip("torchvision.transforms.v2")
tv_tensors = pytest.importorskip("torchvision.tv_tensors")

JOINT = {"image": "image", "seg": "mask", "masks": "masks", "boxes": "xyxy"}


def picture(height=37, width=50, channels=3, dtype="uint8"):
    """Noise that leaves room for a change of contrast, with another range in each channel."""
    image = np.random.default_rng(0).beta(2, 3, (height, width, channels)) * 200 + 15 * np.arange(channels)
    return image.astype(dtype) if dtype == "uint8" else (image / 255).astype(dtype)


def tensor(image):
    return torch.from_numpy(image).permute(2, 0, 1)


def theirs(transform, image):
    return transform(tensor(image)).permute(1, 2, 0).numpy()


def many(transform, image, count):
    return transform(np.repeat(image[None], count, axis=0), np.random.default_rng(0))


def bound(image):
    return 1 if image.dtype == np.uint8 else 2e-5


def distance(image, other):
    return np.abs(image.astype(float) - other)


def assert_same_distribution(ours, others):
    """Kolmogorov and Smirnov's test, at a level of one in ten thousand."""
    values = np.concatenate([ours, others])
    shares = [np.sort(sample).searchsorted(values, "right") / len(sample) for sample in (ours, others)]
    assert np.abs(shares[0] - shares[1]).max() < 2.23 * np.sqrt(1 / len(ours) + 1 / len(others))


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def fixed(value):
    return value, value


MOVEMENTS = [
    ("RandomAffine", {"degrees": fixed(17), "scale": fixed(1.23), "shear": (*fixed(11), *fixed(-7))}),
    ("RandomAffine", {"degrees": fixed(-140), "scale": fixed(0.61), "center": [9.3, 30.1]}),
    ("RandomRotation", {"degrees": fixed(33)}),
    ("RandomRotation", {"degrees": fixed(33), "center": [4, 7]}),
    ("RandomRotation", {"degrees": fixed(-71), "expand": True}),
    ("RandomRotation", {"degrees": fixed(21), "expand": True, "center": [4, 7]}),
    ("RandomRotation", {"degrees": fixed(90), "expand": True}),
    ("RandomRotation", {"degrees": fixed(180)}),
]


@pytest.mark.parametrize(("name", "options"), MOVEMENTS)
@pytest.mark.parametrize(
    ("image", "fill"),
    [(picture(), (9, 200, 70)), (picture(channels=1), 0), (picture(channels=5, dtype="float32"), 0.5)],
)
def test_affine_pixels(name, options, image, fill):
    for interpolation in ("nearest", "bilinear"):
        mode = v2.InterpolationMode(interpolation)
        expected = theirs(getattr(v2, name)(**options, fill=fill, interpolation=mode), image)
        result = getattr(T, name)(**options, fill=fill, interpolation=interpolation)(image)
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        if interpolation == "nearest":
            assert (result != expected).any(axis=2).mean() < 0.002
        else:
            assert distance(result, expected).max() <= bound(image)


@pytest.mark.parametrize("dtype", ["uint8", "float32", "uint16"])
@pytest.mark.parametrize("channels", [1, 2, 3, 6])
def test_bicubic_pixels(channels, dtype):
    """torchvision has no bicubic for tensors, so this compares with the function that it would call."""
    image = picture(channels=channels, dtype="float32" if dtype == "float32" else "uint8").astype(dtype)
    cos, sin = np.cos(np.radians(33)), np.sin(np.radians(33))
    theta = torch.tensor([[[cos, -sin * 37 / 50, 0], [sin * 50 / 37, cos, 0]]])
    grid = torch.nn.functional.affine_grid(theta, (1, channels, 37, 50), align_corners=False)
    planes = tensor(image.astype(float))[None] - 1
    expected = torch.nn.functional.grid_sample(planes, grid, "bicubic", align_corners=False)[0] + 1
    expected = expected.permute(1, 2, 0).numpy().clip(*(-9, 9) if dtype == "float32" else (0, None))
    result = T.RandomRotation(fixed(33), "bicubic", fill=1)(image)
    assert result.dtype == dtype
    assert distance(result, expected.clip(None, 255) if dtype == "uint8" else expected).max() <= (
        2e-5 if dtype == "float32" else 1
    )


@pytest.mark.parametrize("dtype", ["bool", "int8", "int16", "int32", "int64", "float16", "float64"])
@pytest.mark.parametrize("channels", [1, 2, 3, 5])
def test_nearest_copies_the_values_of_any_dtype(channels, dtype):
    bits = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 120, (9, 14, channels, 8), "u1")
    image = bits.view(dtype)[..., 0]
    turned = T.RandomRotation(fixed(90), expand=True)(image)
    assert_array_equal(turned, np.rot90(image), strict=True)
    fill = 1 if dtype == "bool" else -100
    assert (T.RandomRotation(fixed(45), fill=fill)(image)[0, 0] == fill).all()


@pytest.mark.parametrize("build", [partial(T.Resize, 9), partial(T.RandomRotation, 9), T.RandAugment])
def test_interpolation_may_be_torchvisions_or_pillows(build):
    for name in ("nearest", "bilinear", "bicubic"):
        for mode in (v2.InterpolationMode(name), Image.Resampling[name.upper()]):
            assert build(interpolation=mode) == build(interpolation=name)
    assert build(interpolation=v2.InterpolationMode.NEAREST_EXACT) == build(interpolation="nearest")
    with pytest.raises(ValueError, match="interpolation must be one of"):
        build(interpolation=v2.InterpolationMode.LANCZOS)


def scene():
    masks = np.zeros((2, 37, 50), bool)
    masks[0, 12:22, 15:30] = masks[1, 16:26, 22:34] = True
    boxes = np.array([[15, 12, 30, 22], [22, 16, 34, 26]], np.float32)
    return {"image": picture(), "seg": masks[0] * (2**40 + 1), "masks": masks, "boxes": boxes}


@pytest.mark.parametrize(("name", "options"), [each for each in MOVEMENTS if "expand" not in each[1]])
def test_affine_masks_and_boxes(name, options):
    sample = scene()
    moved = getattr(T, name)(**options, interpolation="bilinear", fill={"seg": 255}, field=JOINT)(sample)
    boxes = tv_tensors.BoundingBoxes(sample["boxes"], format="XYXY", canvas_size=(37, 50))
    masks = tv_tensors.Mask(sample["masks"].astype("u1"))
    boxes, masks = getattr(v2, name)(**options, fill=255)(boxes, masks)
    assert_allclose(moved["boxes"], boxes, atol=1e-3)
    assert (moved["masks"] != (masks == 1).numpy()).mean() < 0.002
    assert (moved["seg"] != np.where(masks[0] == 1, 2**40 + 1, masks[0].long())).mean() < 0.002


@pytest.mark.parametrize(
    "transform",
    [
        T.RandomAffine(40, (0.1, 0.1), (0.8, 1.1), 10, field=JOINT),
        T.RandomRotation(180, expand=True, field=JOINT),
        T.RandAugment(1, 9, field=JOINT),
    ],
)
def test_boxes_stay_around_their_masks(transform):
    rng, seen = np.random.default_rng(0), set()
    for _ in range(40):
        moved = transform(scene(), rng)
        assert_array_equal(moved["seg"] != 0, moved["masks"][0])
        for mask, box in zip(moved["masks"], moved["boxes"], strict=True):
            y, x = np.nonzero(mask)
            assert_allclose(box, [x.min(), y.min(), x.max() + 1, y.max() + 1], atol=1.6)
        seen.add(moved["boxes"].tobytes())
    assert len(seen) > 5


def test_rand_augment_moves_an_image_with_its_mask():
    image = np.where(scene()["masks"][0], 100, 0).astype("u1")[..., None]
    batch = {"image": np.repeat(image[None], 200, axis=0), "seg": np.repeat(image[None], 200, axis=0)}
    moved = T.RandAugment(3, field={"image": "image", "seg": "mask"})(batch, np.random.default_rng(0))
    assert set(np.unique(moved["seg"])) == {0, 100} and len(np.unique(moved["image"])) > 5
    assert ((moved["image"] > 60) == (moved["seg"] > 0)).mean() > 0.995


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("RandomAffine", {"degrees": (-10, 40)}),
        ("RandomAffine", {"degrees": 0, "translate": (0.05, 0.2)}),
        ("RandomAffine", {"degrees": 0, "scale": (0.5, 1.4)}),
        ("RandomAffine", {"degrees": 0, "shear": 25}),
        ("RandomAffine", {"degrees": 20, "translate": (0.1, 0), "scale": (1, 1.2), "shear": (0, 9, -30, 5)}),
        ("RandomRotation", {"degrees": (-10, 70)}),
    ],
)
def test_affine_draws(name, options):
    point = np.array([[32, 13, 32, 13]], np.float32)
    batch = {"image": np.zeros((1000, 37, 50, 1), "u1"), "boxes": np.repeat(point[None], 1000, axis=0)}
    transform = getattr(T, name)(**options, field={"image": "image", "boxes": "xyxy"})
    ours, other = transform(batch, np.random.default_rng(0))["boxes"][:, 0], getattr(v2, name)(**options)
    box = tv_tensors.BoundingBoxes(point, format="XYXY", canvas_size=(37, 50))
    others = np.array([other(box)[0].numpy() for _ in range(500)])
    for axis in range(2):
        assert_same_distribution(ours[:, axis].round(3), others[:, axis].round(3))


IMAGES = [picture(), picture(channels=1), picture(dtype="float32"), picture(dtype="float64")]


@pytest.mark.parametrize("image", [*IMAGES, picture(channels=6), picture().astype("i2")])
@pytest.mark.parametrize(("sides", "sigma"), [(23, 0.1), (23, 0.4), (23, 2), ((3, 9), 1.5), (5, 30)])
def test_blur_pixels(image, sides, sigma):
    result = T.GaussianBlur(sides, sigma)(image)
    assert result.dtype == image.dtype
    limit = 2e-5 if image.dtype.kind == "f" else 1
    assert distance(result, theirs(v2.GaussianBlur(sides, sigma), image)).max() <= limit


@pytest.mark.parametrize("image", IMAGES)
def test_grey_and_solarized_pixels(image):
    grey, threshold = T.RandomGrayscale(1)(image), 100 if image.dtype == np.uint8 else 0.4
    assert distance(grey, theirs(v2.RandomGrayscale(1), image)).max() <= bound(image)
    solarized = T.RandomSolarize(threshold, 1)(image)
    assert_allclose(solarized, theirs(v2.RandomSolarize(threshold, 1), image), atol=1e-6)
    assert grey.dtype == solarized.dtype == image.dtype


@pytest.mark.slow
@pytest.mark.parametrize(
    "build",
    [
        lambda module: module.GaussianBlur(5),
        lambda module: module.RandomGrayscale(),
        lambda module: module.RandomSolarize(0.5),
        lambda module: module.RandomApply([module.RandomGrayscale(1), module.RandomSolarize(0.1)], 0.7),
        lambda module: module.RandomChoice(
            [module.RandomGrayscale(1), module.RandomApply([module.GaussianBlur(3)])], [1, 3]
        ),
    ],
)
def test_other_draws(build):
    image = np.zeros((5, 5, 3), "f4")
    image[2, 2, 0] = 1
    others = np.array([theirs(build(v2), image)[2, 2, 0] for _ in range(1000)])
    assert_same_distribution(many(build(T), image, 3000)[:, 2, 2, 0].round(3), others.round(3))


def outcomes(policy, image, bins):
    """Each operation's name and result, with either sign."""
    for name, (magnitudes_of, signed) in policy._AUGMENTATION_SPACE.items():
        magnitudes = magnitudes_of(policy.num_magnitude_bins, *image.shape[:2])
        for magnitude in [0.0] if magnitudes is None else magnitudes[bins].tolist():
            for sign in (1, -1)[: 1 + signed]:
                mode = v2.InterpolationMode(policy.interpolation)
                arguments = tensor(image), name, sign * magnitude, mode, policy._fill
                yield name, policy._apply_image_or_video_transform(*arguments).permute(1, 2, 0).numpy()


def closest(results, candidates):
    """For each result, the number of the candidate that is most like it."""
    results, candidates = (np.reshape(each, (len(each), -1)).astype(float) for each in (results, candidates))
    return (np.square(candidates).sum(axis=1) - 2 * results @ candidates.T).argmin(axis=1)


def assert_among(results, policy, image, bins):
    names, candidates = zip(*outcomes(policy, image, bins), strict=True)
    found = closest(results, candidates)
    for result, number in zip(results, found, strict=True):
        assert distance(result, candidates[number]).max() <= bound(image), names[number]
    return {names[number] for number in found}


@pytest.mark.parametrize("image", IMAGES[:3])
@pytest.mark.parametrize(
    ("magnitude", "interpolation", "fill"),
    [(9, "nearest", None), (15, "bilinear", None), (30, "bilinear", 1)],
)
def test_rand_augment_pixels(image, magnitude, interpolation, fill):
    results = many(T.RandAugment(1, magnitude, interpolation=interpolation, fill=fill), image, 200)
    policy = v2.RandAugment(1, magnitude, interpolation=v2.InterpolationMode(interpolation), fill=fill)
    assert results.dtype == image.dtype
    assert len(assert_among(results, policy, image, [magnitude])) == 14 - (image.shape[2] == 1)


def test_trivial_augment_pixels():
    image, policy = picture(), v2.TrivialAugmentWide(interpolation=v2.InterpolationMode.BILINEAR)
    results = many(T.TrivialAugment(interpolation="bilinear"), image, 3000)
    assert len(assert_among(results, policy, image, slice(None))) == 14


def test_a_joined_table_gives_what_its_operations_give_in_turn():
    image, policy = picture(), v2.RandAugment(1, 20)
    tables = {"Brightness", "Posterize", "Solarize", "AutoContrast", "Equalize"}
    firsts = [result for name, result in outcomes(policy, image, [20]) if name in tables]
    pairs = {
        result.tobytes()
        for first in firsts
        for name, result in outcomes(policy, np.ascontiguousarray(first), [20])
        if name in tables
    }
    assert pairs <= {result.tobytes() for result in many(T.RandAugment(2, 20), image, 6000)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ours", "other", "bins"),
    [
        (T.RandAugment(1), v2.RandAugment(1), [9]),
        (T.RandAugment(), v2.RandAugment(), [9]),
        (T.TrivialAugment(4), v2.TrivialAugmentWide(4), slice(None)),
    ],
)
def test_policy_draws(ours, other, bins):
    image = picture(24, 24)
    candidates = [result for _, result in outcomes(other, image, bins)]
    samples = many(ours, image, 2000), [theirs(other, image) for _ in range(2000)]
    counts = np.array([np.bincount(closest(each, candidates), minlength=len(candidates)) for each in samples])
    counts = counts[:, counts.any(axis=0)]
    chi_square, freedom = (np.square(counts[0] - counts[1]) / counts.sum(axis=0)).sum(), counts.shape[1] - 1
    assert chi_square < freedom + 5 * np.sqrt(2 * freedom)
