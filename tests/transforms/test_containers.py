"""RandomApply, RandomChoice and Views, and how they and the transforms of modern recipes fuse."""

import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from running import collect

import headrace as hr
from headrace import formats
from headrace import transforms as T
from headrace.transforms import libjpeg

JOINT = {"image": "image", "seg": "mask", "masks": "masks", "boxes": "xyxy"}


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def encoded(image, kind="JPEG"):
    Image.fromarray(image).save(file := io.BytesIO(), kind)
    return file.getvalue()


FILES = [
    encoded(noise(30 + 7 * n, 60 - 5 * n, 3, seed=n), kind) for n, kind in enumerate(["JPEG", "PNG", "BMP"])
]


def fused(samples, chain):
    return collect(hr.Pipeline(samples).map(*chain))


def one_by_one(samples, chain, *, apart=False):
    """Each sample in a chunk of its own, and with `apart` each transform in a pass of its own."""
    pipe = hr.Pipeline(samples)
    for transform in chain:
        pipe = pipe.map(transform).map(lambda x: x, on="thread") if apart else pipe.map(transform)
    return [collect(pipe.skip(row).take(1))[0] for row in range(len(samples))]


def assert_same(items, others):
    for item, other in zip(items, others, strict=True):
        if isinstance(item, dict):
            assert list(item) == list(other)
            assert_same(item.values(), other.values())
        else:
            assert_array_equal(item, other, strict=True)


simple = st.sampled_from(
    [
        *(T.RandomFlip(), T.Resize(20), T.Resize((9, 31), interpolation="bicubic"), T.RandomResizedCrop(17)),
        *(T.CenterCrop(25), T.RandomCrop(12, 8), T.Pad(2, fill=1), T.RandomErasing(value=1)),
        *(T.RandomRotation(40, expand=True), T.RandomAffine(9, scale=(1, 2), interpolation="bilinear")),
        *(T.GaussianBlur(5), T.RandomGrayscale(0.5)),
    ]
)
tones = st.sampled_from([T.RandAugment(), T.TrivialAugment(), T.RandomSolarize(99), T.ColorJitter(0.4, 0.4)])
gains = st.sampled_from(
    [T.RandomBrightness(9), T.RandomContrast(0.5, 2), T.Normalize(3, 7), T.SubtractMean(2.5)]
)


def nested(leaves):
    def containers(inner):
        chains = st.lists(inner, min_size=1, max_size=3)
        return st.builds(T.RandomApply, chains) | st.builds(
            T.RandomChoice, st.lists(inner | chains, min_size=2, max_size=3)
        )

    return st.recursive(leaves, containers, max_leaves=5)


@pytest.mark.slow
@settings(max_examples=60)
@given(st.lists(nested(simple | tones), min_size=1, max_size=4), gains, st.booleans())
def test_fused_equals_unfused(chain, gain, planar):
    chain = [T.DecodeImage(), *[T.ChannelsFirst()] * planar, *chain, T.RandomApply([gain])]
    assert_same(fused(FILES * 3, chain), one_by_one(FILES * 3, chain, apart=True))


@pytest.mark.slow
@settings(max_examples=60)
@given(st.lists(nested(simple | gains), min_size=1, max_size=4), st.sampled_from(["u1", "f4", "i2", "f2"]))
def test_a_sample_does_not_depend_on_its_chunk(chain, dtype):
    if dtype == "i2" and "Grayscale" in repr(chain):
        dtype = "u1"
    images = list(noise(8, 20, 24, 3).astype(dtype))
    assert_same(fused(images, chain), one_by_one(images, chain))


@pytest.mark.slow
@settings(max_examples=60)
@given(st.lists(simple | tones, max_size=1), *[st.lists(nested(simple | tones), max_size=3)] * 2, gains)
def test_views_of_files_equal_views_of_arrays(before, first, second, gain):
    chain = [T.DecodeImage(), *before, T.Views(a=[*first, gain], b=[*second, T.ChannelsFirst()])]
    assert_same(fused(FILES * 2, chain), one_by_one(FILES * 2, chain, apart=True))


@pytest.mark.slow
def test_a_modern_recipe_is_one_step_and_the_same_fused():
    colours = T.RandomApply([T.ColorJitter(0.4), T.RandomChoice([T.RandAugment(), T.GaussianBlur(5)])], 0.8)
    crops = T.RandomChoice([T.RandomResizedCrop(16), [T.Resize(20), T.RandomCrop(16)], T.CenterCrop(16)])
    chain = [T.DecodeImage(), crops, colours, T.RandomSolarize(128), T.Normalize(9, 3), T.ChannelsFirst()]
    assert_same(fused(FILES * 5, chain), one_by_one(FILES * 5, chain, apart=True))
    text = hr.Pipeline(FILES).map(*chain).explain()
    assert "transformer(DecodeImage, RandomChoice, RandomApply, RandomSolarize, Normalize, Ch" in text


def test_members_draw_apart_from_each_other_and_from_their_container():
    image = np.arange(4, dtype="u1").reshape(1, 4)
    twice = T.RandomApply([T.RandomFlip(), T.RandomCrop((1, 3)), T.RandomFlip(), T.RandomCrop((1, 2))])
    results = [tuple(item[0]) for item in fused([image] * 4000, [twice])]
    shares = {result: results.count(result) / 4000 for result in set(results)}
    expected = {(0, 1): 1, (1, 0): 1, (1, 2): 2, (2, 1): 2, (2, 3): 1, (3, 2): 1, (0, 1, 2, 3): 8}
    assert shares == pytest.approx({result: count / 16 for result, count in expected.items()}, abs=0.025)


def test_a_chain_sees_only_the_samples_that_chose_it():
    enlarged = T.RandomApply([T.Resize(40), T.RandomCrop(32)])
    assert {image.shape for image in fused([noise(8, 8)] * 30, [enlarged])} == {(8, 8), (32, 32)}


def test_every_sample_gets_the_dtypes_of_the_members():
    sample = {"image": noise(4, 6, 3), "seg": noise(4, 6), "masks": [], "boxes": [[0, 0, 2, 3]]}
    both = T.RandomApply([T.RandomFlip(1, field=JOINT), T.Normalize(0, 2, dtype="float16")])
    results = one_by_one([sample] * 12, [both])
    for result in results:
        flipped = result["boxes"][0, 0] == 4
        assert_array_equal(
            result["boxes"], np.float32([[4, 0, 6, 3] if flipped else [0, 0, 2, 3]]), strict=True
        )
        image = sample["image"][:, ::-1] / 2 if flipped else sample["image"]
        assert_array_equal(result["image"], image.astype("f2"), strict=True)
        assert_array_equal(result["seg"], sample["seg"][:, :: -1 if flipped else 1])
        assert result["masks"].shape == (0, 4, 6)
    assert len({result["boxes"].tobytes() for result in results}) == 2
    assert_same(fused([sample] * 12, [both]), results)


def test_sanitized_and_untouched_samples_share_a_batch():
    boxes, joint = [[5, 5, 15, 15], [0, 0, 3, 3]], {"image": "image", "boxes": "xyxy"}
    samples = [{"image": noise(20, 20, 3), "boxes": boxes[:n], "labels": [7, 8][:n]} for n in [0, 1, 2] * 8]
    maybe = T.RandomApply([T.CenterCrop(10, field=joint), T.SanitizeBoxes()])
    [batch] = collect(hr.Pipeline(samples).map(maybe).batch(24, pad_value=0))
    assert (batch["boxes"].dtype, batch["labels"].dtype) == (np.float32, np.int64)
    cropped = ~batch["image"][2::3, 10:].any(axis=(1, 2, 3))
    assert batch["labels"][2::3].tolist() == [[7, 0] if each else [7, 8] for each in cropped]
    assert 0 < cropped.sum() < 8


def test_tensors_stay_tensors():
    torch, tv_tensors = pytest.importorskip("torch"), pytest.importorskip("torchvision.tv_tensors")
    boxes = tv_tensors.BoundingBoxes([[0, 0, 2, 3]], format="XYXY", canvas_size=(8, 6))
    samples = [{"image": torch.from_numpy(noise(3, 8, 6)), "boxes": boxes}] * 12
    resize = T.RandomApply([T.Resize(12, field={"image": "image", "boxes": "xyxy"})])
    for result in fused(samples, [resize, T.Views(a=[T.RandomApply([T.Apply(lambda x: x.flip(0))])], b=[])]):
        assert type(result["a"]) is type(result["b"]) is torch.Tensor
        assert result["a"].shape == result["b"].shape == (3, *result["boxes"].canvas_size)
        assert result["a"].equal(result["b"]) or result["a"].equal(result["b"].flip(0))


class Halve(T.Transform):
    def edit(self, fields, draws):
        fields.params(self.field).scale(0.5, 0)


class DeclaredHalve(Halve):
    def result_dtype(self, dtype):
        return np.dtype("f4")


def test_your_own_code_as_a_member():
    choice = T.RandomChoice([DeclaredHalve(), T.Apply(np.invert), []])
    results = fused([np.full((1, 1), 5, "u1")] * 40, [choice])
    assert {(image.item(), image.dtype.name) for image in results} == {(x, "float32") for x in (2.5, 250, 5)}
    assert not choice.pure and T.RandomChoice([T.RandomFlip()]).pure
    for member, message in (Halve(), "Define its result_dtype"), (T.Apply(np.sqrt), "uint8 into float16"):
        with pytest.raises(ValueError, match=message):
            T.RandomApply([member], 1)(noise(2, 2))


def flat_batch(rows=400):
    return hr.Pipeline(
        formats.Arrays(
            image=np.arange(rows).repeat(256).reshape(-1, 16, 16, 1).astype("f4"), label=np.arange(rows)
        )
    )


def test_deits_switch_gives_each_row_one_of_the_two():
    mixers = [kind(alpha, num_classes=400, smoothing=0.1) for kind, alpha in [(T.MixUp, 9), (T.CutMix, 9)]]
    [batch] = collect(flat_batch().batch(400).map(T.RandomChoice(mixers)))
    rows, labels = np.arange(400), (batch["label"] - 0.1 / 400) / 0.9
    own, before = labels[rows, rows], labels[rows, rows - 1]
    assert_allclose(own + before, 1, atol=1e-5)
    assert_allclose(labels.sum(axis=1), 1, atol=1e-4)
    assert_allclose(batch["image"].mean(axis=(1, 2, 3)), own * rows + before * np.roll(rows, 1), atol=2e-3)
    blended = np.array([len(np.unique(image)) == 1 for image in batch["image"]])
    assert 0.4 < blended.mean() < 0.6 and (before > 0.001).all()
    assert (batch["image"][~blended] % 1 == 0).all()


def test_unmixed_rows_get_smoothed_labels_and_padding_is_no_partner():
    maybe = T.RandomApply([T.MixUp(9, num_classes=30, smoothing=0.3)])
    [batch] = collect(flat_batch(30).batch(40, last="pad").map(maybe))
    kept = np.isclose(batch["label"].max(axis=1), 0.71)
    assert batch["label"].dtype == np.float32 and kept[30:].all() and 5 < kept[:30].sum() < 25
    assert_allclose(batch["label"].min(axis=1), 0.01, atol=1e-6)
    assert_allclose(batch["label"].sum(axis=1), 1, atol=1e-5)
    with pytest.raises(ValueError, match="RandomApply mixes the rows"):
        collect(flat_batch(4).map(maybe))


@pytest.mark.parametrize("kind", [T.MixUp, T.CutMix])
def test_smoothing_is_torchs(kind):
    torch = pytest.importorskip("torch")
    plain, smooth = (
        collect(flat_batch(8).batch(8).map(kind(num_classes=8, smoothing=share)))[0] for share in (0, 0.2)
    )
    logits, loss = torch.from_numpy(noise(8, 8) / np.float32(99)), torch.nn.functional.cross_entropy
    expected = loss(logits, torch.from_numpy(plain["label"]), label_smoothing=0.2)
    assert loss(logits, torch.from_numpy(smooth["label"])).item() == pytest.approx(expected.item())
    assert_array_equal(plain["image"], smooth["image"])


def test_views_decode_once_and_only_what_they_need(monkeypatch):
    regions, decode = [], libjpeg.decode_regions

    def record(files, starts, sizes, *others):
        regions.extend(sizes.tolist())
        decode(files, starts, sizes, *others)

    file = encoded(noise(400, 400, 3))
    whole = T.DecodeImage()(file)
    monkeypatch.setattr(libjpeg, "decode_regions", record)
    wide = [T.CenterCrop((20, 100)), T.RandomFlip(1), T.Resize((20, 100)), T.RandomContrast(1, 1)]
    tall = [T.RandomChoice([T.CenterCrop((60, 10))] * 2), T.RandomSolarize(255, 0)]
    results = fused(
        [{"id": 1, "image": file, "label": 2}] * 5, [T.DecodeImage(), T.Views(wide=wide, tall=tall)]
    )
    assert len(regions) == 5 and all(60 <= height < 66 and 100 <= width < 125 for height, width in regions)
    for result in results:
        assert list(result) == ["id", "wide", "tall", "label"]
        assert_array_equal(result["wide"], whole[190:210, 150:250][:, ::-1])
        assert_array_equal(result["tall"], whole[170:230, 195:205])


def test_views_draw_apart_and_keep_their_layouts():
    view = [T.RandomResizedCrop(8), T.ChannelsFirst()]
    pipe = hr.Pipeline(FILES * 4).map(T.DecodeImage(), T.Views(a=view, b=view, c=view[:1])).batch(12)
    [batch] = collect(pipe.map(dict, on="thread").map(*(T.CenterCrop((4, 6), field=name) for name in "ac")))
    assert [view.shape for view in batch.values()] == [(12, 3, 4, 6), (12, 3, 8, 8), (12, 4, 6, 3)]
    assert (batch["a"] != batch["b"][:, :, 2:6, 1:7]).any(axis=(1, 2, 3)).all()
    assert "Views(a=[RandomResizedCrop(8), ChannelsFirst()], b=" in repr(pipe)
    assert list(T.Views(a=[], b=[])({"image": noise(2, 4, 4, 3)})) == ["a", "b"]


def test_containers_read_a_cache_in_place(tmp_path):
    decoded = hr.Pipeline([{"image": file} for file in FILES * 4]).map(T.DecodeImage())
    crops = [T.RandomResizedCrop(8), T.RandomResizedCrop(8, interpolation="nearest")]
    for step in T.Views(a=crops[:1], b=crops[1:]), T.RandomChoice(crops):
        for _ in range(2):
            assert_same(collect(decoded.cache(tmp_path).map(step)), collect(decoded.map(step)))


@pytest.mark.slow
def test_workers_give_the_same_batches():
    view = [T.RandomResizedCrop(16), T.RandomApply([T.RandAugment(), T.RandomBrightness(9)]), T.Standardize()]
    pipe = hr.Pipeline(FILES * 8).map(T.DecodeImage(), T.Views(a=view, b=view), on="process").batch(5)
    assert_same(collect(pipe, workers=2), collect(pipe))


def test_a_container_needs_the_host_if_a_member_does():
    on_host = (
        T.GaussianBlur(3),
        T.RandAugment(),
        T.RandomRotation(9),
        T.RandomGrayscale(),
        T.RandomSolarize(9),
    )
    on_device = hr.Pipeline([noise(4, 4, 3)]).batch(1).to_device("cuda")
    for member in on_host:
        for step in member, T.RandomChoice([T.RandomApply([member]), []]), T.Views(a=[member]):
            with pytest.raises(ValueError, match=type(step).__name__):
                on_device.map(step)
    on_device.map(T.RandomApply([T.ColorJitter(0.1)]), T.Views(a=[T.RandomFlip()]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: T.RandomApply([]), "at least one"),
        (lambda: T.RandomApply(T.RandomFlip()), "a list"),
        (lambda: T.RandomApply([np.invert]), "T.Apply"),
        (lambda: T.RandomApply([T.RandomFlip()], 2), "p must"),
        (lambda: T.RandomApply([T.DecodeImage()]), "cannot hold DecodeImage"),
        (lambda: T.RandomApply([T.ChannelsFirst()]), "same layout"),
        (lambda: T.RandomChoice([T.Views(a=[])]), "cannot hold Views"),
        (lambda: T.RandomChoice([T.RandomFlip()], [1, 1]), "1 weights"),
        (lambda: T.RandomChoice([T.RandomFlip()], [0]), "not all 0"),
        (lambda: T.Views(), "at least one view"),
        (lambda: T.Views(a=T.RandomFlip()), "a list"),
        (lambda: T.Views(a=[T.RandomFlip(field=JOINT)]), "only an image"),
        (lambda: T.Views(a=[T.MixUp(num_classes=2)]), "only an image"),
        (lambda: T.Views(label=[])({"image": noise(2, 2), "label": 1}), "already has a field 'label'"),
        (lambda: T.Views(a=[], field=0)((noise(2, 2), 1)), r"select\(image=0"),
        (lambda: T.MixUp(num_classes=2, smoothing=2), "smoothing"),
        (lambda: T.RandAugment(magnitude=31), "from 0 to 30"),
        (lambda: T.RandAugment(interpolation="lanczos"), "interpolation"),
        (lambda: T.RandAugment()(noise(4, 4, 4)), "1 or 3 channels"),
        (lambda: T.RandAugment()(noise(4, 4, 3) * 1.0), "before Normalize"),
        (lambda: T.RandAugment(fill=300)(noise(4, 4, 3)), "does not fit"),
        (lambda: T.RandomAffine(-3), "degrees"),
        (lambda: T.RandomAffine(0, translate=(2, 0)), "translate"),
        (lambda: T.RandomAffine(0, scale=(0, 1)), "scale"),
        (lambda: T.RandomAffine(0, shear=90), "shear"),
        (lambda: T.RandomRotation(0, center=3), "center"),
        (lambda: T.GaussianBlur(4), "odd"),
        (lambda: T.GaussianBlur(3, (0, 1)), "sigma"),
        (lambda: T.RandomSolarize(128)(np.zeros((2, 2))), "threshold"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
