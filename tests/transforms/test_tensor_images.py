"""A torch tensor is an image with its channels first, wherever a built-in transform meets it."""

import numpy as np
import pytest
from running import collect
from thread_device import ThreadDevice

import headrace as hr
from headrace import transforms as T

torch = pytest.importorskip("torch")

IMAGES = np.random.default_rng(0).integers(256, size=(10, 48, 64, 3), dtype=np.uint8)
ARRAYS = [{"image": image, "label": n} for n, image in enumerate(IMAGES)]
TENSORS = [{**it, "image": torch.from_numpy(it["image"]).permute(2, 0, 1).contiguous()} for it in ARRAYS]
MIXERS = [T.MixUp(num_classes=10), T.CutMix(num_classes=10)]
TRANSFORMS = [
    T.Resize(20),
    T.RandomResizedCrop(16),
    T.CenterCrop((9, 70)),
    T.RandomCrop(20, padding=3),
    T.RandomFlip(),
    T.RandomBrightness(9),
    T.RandomContrast(0.5, 2),
    T.Standardize(),
    T.Normalize((1, 2, 3), (4, 5, 6)),
    T.SubtractMean(IMAGES[0]),
    T.ColorJitter(0.4, 0.4, 0.4, 0.2),
    T.RandomErasing(1, value=(1, 2, 3)),
]
PLACES = {
    "before": lambda pipe, step: pipe.map(step).batch(4),
    "after": lambda pipe, step: pipe.batch(4).map(step),
    "padded": lambda pipe, step: pipe.batch(4, pad_value=0).repeat(2).map(step, on="thread"),
    "two passes": lambda pipe, step: pipe.map(T.RandomFlip(), lambda it: it).cache().map(step).batch(4),
    "after mixing": lambda pipe, step: pipe.batch(4).map(MIXERS[1]).map(step, on="thread"),
}


def same(batch):
    return batch


def name_of(transform):
    return type(transform).__name__


def assert_alike(planar, interleaved):
    for ours, theirs in zip(planar, interleaved, strict=True):
        assert type(ours["image"]) is np.ndarray
        np.testing.assert_array_equal(ours["image"], theirs["image"].transpose(0, 3, 1, 2), strict=True)
        np.testing.assert_array_equal(ours["label"], theirs["label"], strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("transform", TRANSFORMS, ids=name_of)
def test_tensors_get_what_arrays_do(transform, place):
    assert_alike(*(collect(PLACES[place](hr.Pipeline(source), transform)) for source in (TENSORS, ARRAYS)))


@pytest.mark.slow
@pytest.mark.parametrize("mixer", MIXERS, ids=name_of)
def test_rows_of_tensors_are_mixed_as_arrays_are(mixer, pool):
    pipes = (hr.Pipeline(source).map(same).repeat(5).batch(8).map(mixer) for source in (TENSORS, ARRAYS))
    assert_alike(*(collect(pipe, pool) for pipe in pipes))


def test_a_cache_gives_tensors_back(tmp_path):
    expected = collect(hr.Pipeline(ARRAYS).map(T.Resize(20), T.RandomFlip()).batch(4))
    for path in (None, tmp_path):
        pipe = hr.Pipeline(TENSORS).map(T.Resize(20)).cache(path).map(T.RandomFlip()).batch(4)
        assert_alike(collect(pipe), expected)
        assert_alike(collect(pipe), expected)


@pytest.mark.parametrize("channels", [1, 3, 4, 13])
@pytest.mark.parametrize(
    "between",
    [
        lambda pipe: pipe.map(same),
        lambda pipe: pipe.map(same).cache(),
        lambda pipe: pipe.select(image="image"),
        lambda pipe: hr.mix([pipe], [1]),
        lambda pipe: pipe.flat_map(lambda batch: [{"image": image} for image in batch["image"]]).batch(2),
    ],
)
def test_where_the_layout_is_lost_the_error_says_how_to_keep_it(between, channels):
    image = torch.arange(channels * 6 * 8.0).reshape(channels, 6, 8)
    pipe = hr.Pipeline([{"image": image}] * 2)
    with pytest.raises((ValueError, hr.Error), match=r"T\.ChannelsFirst\(\)\) before batch"):
        collect(between(pipe.batch(2)).map(T.RandomFlip(1)))
    [batch] = collect(between(pipe.map(T.ChannelsFirst()).batch(2)).map(T.RandomFlip(1)))
    np.testing.assert_array_equal(batch["image"][1], image.flip(-1))


def test_a_function_may_put_a_batch_channels_last():
    pipe = hr.Pipeline(TENSORS).batch(10).map(lambda batch: batch["image"].transpose(0, 2, 3, 1))
    np.testing.assert_array_equal(collect(pipe.map(T.RandomFlip(1)))[0], IMAGES[:, :, ::-1])


def test_a_collate_functions_tensors_stay_tensors():
    pipe = hr.Pipeline(TENSORS).batch(10, collate=torch.utils.data.default_collate)
    [batch] = collect(pipe.map(T.RandomFlip(1), same, T.CenterCrop((48, 64))))
    assert torch.equal(batch["image"], torch.from_numpy(IMAGES).permute(0, 3, 1, 2).flip(-1))


@pytest.mark.parametrize("collate", [None, torch.utils.data.default_collate])
def test_tensors_do_not_pass_for_channels_last_on_a_device(collate, monkeypatch):
    monkeypatch.setattr("headrace.memory.devices.open_device", lambda *_: ThreadDevice())
    pipe = hr.Pipeline([{"image": torch.zeros(4, 8, 8)}]).batch(1, collate=collate).to_device("cuda")
    with pytest.raises(ValueError, match="ChannelsFirst"):
        collect(pipe.map(T.RandomFlip()))


def test_what_is_ambiguous_is_refused():
    with pytest.raises(ValueError, match="permute"):
        T.RandomFlip()(torch.from_numpy(IMAGES[0]))
    with pytest.raises(ValueError, match="height, width, channel"):
        T.RandomFlip()(collect(hr.Pipeline(TENSORS).batch(4))[0])
    square = np.zeros((3, 3, 3))
    with pytest.raises(ValueError, match="both torch tensors"):
        collect(hr.Pipeline([square, torch.tensor(square)]).batch(2, pad_value=0).map(T.RandomFlip()))


def test_pillow_gets_a_tensor_the_right_way_round():
    turn = T.Apply(lambda image: image.rotate(90, expand=True), pil=True)
    expected = collect(hr.Pipeline(ARRAYS).map(turn).batch(4))
    assert_alike(collect(hr.Pipeline(TENSORS).map(turn).batch(4)), expected)
    assert_alike(collect(hr.Pipeline(TENSORS).map(T.ChannelsFirst()).batch(4).map(turn)), expected)
    with pytest.raises(ValueError, match="ChannelsFirst"):
        collect(hr.Pipeline(TENSORS).batch(4).map(turn))


@pytest.mark.parametrize("shape", [(3, 20, 30), (1, 20, 30), (7, 20, 30), (2, 3, 20, 30)])
def test_called_alone_they_match_torchvision(shape):
    v2 = pytest.importorskip("torchvision.transforms.v2")
    image, numbers = torch.rand(shape, generator=torch.Generator().manual_seed(0)), range(1, shape[-3] + 1)
    for ours, theirs in [
        (T.Resize(12), v2.Resize(12)),
        (T.CenterCrop((8, 34)), v2.CenterCrop((8, 34))),
        (T.RandomFlip(1), v2.RandomHorizontalFlip(1)),
        (T.Normalize([*numbers], [*numbers]), v2.Normalize(numbers, numbers)),
        (T.ChannelsFirst(), same),
    ]:
        torch.testing.assert_close(ours(image), theirs(image))


def test_torchvisions_classes_move_together_and_stay_themselves():
    v2, tv = pytest.importorskip("torchvision.transforms.v2"), pytest.importorskip("torchvision.tv_tensors")
    sample = {
        "image": tv.Image(TENSORS[0]["image"]),
        "seg": tv.Mask(TENSORS[1]["image"][0]),
        "each": tv.Mask(TENSORS[2]["image"][:2]),
        "boxes": tv.BoundingBoxes([[10.0, 12, 30, 40]], format="XYXY", canvas_size=(48, 64)),
    }
    joint = {"image": "image", "seg": "mask", "each": "masks", "boxes": "xyxy"}
    [ours] = collect(hr.Pipeline([sample]).map(T.CenterCrop(32, field=joint), T.RandomFlip(1, field=joint)))
    theirs = v2.RandomHorizontalFlip(1)(v2.CenterCrop(32)(sample))
    for name in joint:
        assert type(ours[name]) is type(theirs[name]) and torch.equal(ours[name], theirs[name])
    assert tuple(ours["boxes"].canvas_size) == (32, 32)
    sample["boxes"] = v2.ConvertBoundingBoxFormat("XYWH")(sample["boxes"])
    with pytest.raises(ValueError, match="XYWH"):
        T.RandomFlip(field=joint)(sample)


@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_bad_samples_and_padding_do_not_hide_the_layout(on_error, pool):
    def fragile(sample):
        assert sample["label"] != 5
        return sample

    pipes = (hr.Pipeline(it).map(fragile).batch(4, last="pad").map(*MIXERS) for it in (TENSORS, ARRAYS))
    assert_alike(*(collect(pipe, pool, on_error=on_error) for pipe in pipes))
