"""COCO's annotation files, against torchvision and pycocotools."""

import gzip
import json
import sys
from contextlib import suppress
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
from coco import document, runs_of, write_coco
from command import put, refusal, result
from numpy.testing import assert_array_equal
from PIL import Image
from running import collect

import headrace as hr
from headrace import formats
from headrace import transforms as T


@pytest.fixture
def data(tmp_path):
    return write_coco(tmp_path)


@pytest.fixture
def tools():
    return pytest.importorskip("pycocotools.mask")


def rewrite(file, change):
    change(changed := document())
    file.write_text(json.dumps(changed))


def plain(samples):
    return [{name: np.asarray(value).tolist() for name, value in sample.items()} for sample in samples]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_samples_equal_torchvisions(data, tools):
    datasets = pytest.importorskip("torchvision.datasets")
    theirs = datasets.wrap_dataset_for_transforms_v2(datasets.CocoDetection(data[1], data[0]), "all")
    ours = formats.Coco(*data, masks=True, extra=["image_id", "iscrowd", "area"])
    for sample, (_, target) in zip(ours, theirs, strict=True):
        assert sample["image_id"] == target.pop("image_id")
        assert len(sample["boxes"]) == len(target.get("boxes", ()))
        for name in target.keys() & sample.keys():
            assert_array_equal(sample[name], np.asarray(target[name]), strict=name in ("labels", "masks"))


def test_images_come_by_id_and_one_with_no_object_has_empty_arrays(data):
    source = formats.Coco(*data)
    assert [sample["labels"].tolist() for sample in source] == [[1, 1], [], [18, 1], [90]]
    assert list(source[0]) == ["image", "boxes", "labels"]
    assert source[0]["image"] == (data[1] / "10.jpg").read_bytes()
    assert_array_equal(source[0]["boxes"], np.float32([[10, 12, 40, 27], [0, 0, 45, 38]]), strict=True)
    assert_array_equal(source[1]["boxes"], np.empty((0, 4), "f4"), strict=True)
    assert_array_equal(source[1]["labels"], np.empty(0, "i8"), strict=True)
    assert source.categories == {1: "person", 18: "dog", 90: "brush"}


def test_crowds_can_be_left_out(data, tools):
    sample = formats.Coco(*data, masks=True, crowds=False, extra=["iscrowd", "height", "width"])[0]
    assert (sample["iscrowd"].tolist(), sample["height"], sample["width"]) == ([0], 40, 50)
    assert_array_equal(sample["masks"], formats.Coco(*data, masks=True)[0]["masks"][:1])


@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.999, 1])
def test_run_lengths_give_back_their_mask(data, tools, share):
    mask = (np.random.default_rng(0).random((60, 44)) < share).astype("u1")
    for counts in runs_of(mask), tools.encode(np.asfortranarray(mask))["counts"].decode():
        rewrite(data[0], lambda it, counts=counts: it["annotations"][4]["segmentation"].update(counts=counts))
        assert_array_equal(formats.Coco(*data, masks=True)[3]["masks"], mask[None], strict=True)


def test_a_polygon_of_two_corners_is_empty(data, tools):
    rewrite(data[0], lambda it: it["annotations"][4].update(segmentation=[[2, 10, 30, 40]]))
    assert not formats.Coco(*data, masks=True)[3]["masks"].any()


@pytest.mark.parametrize(
    ("segmentation", "said"),
    [
        ([], "no segmentation"),
        (None, "no segmentation"),
        ([1, 2, 3, 4, 5, 6], "list of x, y"),
        ([[1, 2, 3, 4, 5, 6, 7]], "list of x, y"),
        ([[0, 0, 1e9, 0, 5, 5]], "far outside"),
        ({"size": [44, 60], "counts": [2640]}, "its size is"),
        ({"size": [60, 44], "counts": [5, 5]}, "do not add up"),
        ({"size": [60, 44], "counts": "R4n0"}, "do not add up"),
        ({"size": [60, 44]}, "no 'counts'"),
    ],
)
def test_a_bad_segmentation_fails_only_its_sample(data, tools, segmentation, said):
    rewrite(data[0], lambda it: it["annotations"][4].update(segmentation=segmentation))
    source = formats.Coco(*data, masks=True)
    with pytest.raises(hr.SampleError, match=rf"40\.jpg.*{said}"):
        collect(hr.Pipeline(source))
    assert len(collect(hr.Pipeline(source), on_error="skip")) == 3
    assert len(list(formats.Coco(*data))) == 4


def as_other_tools_write(changed):
    for image in changed["images"]:
        image.update(file_name=f".\\{image['file_name']}", height=float(image["height"]))
    for found in changed["annotations"]:
        found.update(image_id=str(found["image_id"]), bbox=list(map(str, found["bbox"])), id=0)
        found["iscrowd"] = (bool, float, str)[int(found["image_id"]) % 3](found["iscrowd"])
    changed["annotations"].append(changed["annotations"][0] | {"image_id": 999})
    changed.update(info=None, categories=None)


def test_other_spellings_give_the_same_samples(data):
    file, root = data
    expected = plain(formats.Coco(file, root, extra=["iscrowd", "height"]))
    rewrite(file, as_other_tools_write)
    file.write_bytes(gzip.compress(file.read_text().encode("utf-8-sig")))
    assert plain(formats.Coco(file, root, extra=["iscrowd", "height"])) == expected


def test_lvis_names_its_images_by_cocos_addresses(data):
    def as_lvis(changed):
        for image in changed["images"]:
            image["coco_url"] = f"http://images.invalid/val2017/{image.pop('file_name')}"

    expected = plain(formats.Coco(*data))
    rewrite(data[0], as_lvis)
    assert plain(formats.Coco(data[0], data[1].parent)) == expected


def test_a_file_may_have_no_annotations_and_text_for_ids(data):
    data[0].write_text(json.dumps({"images": [{"id": name, "file_name": "10.jpg"} for name in "ba"]}))
    samples = formats.Coco(*data, extra="image_id")
    assert [(sample["image_id"], sample["boxes"].shape) for sample in samples] == [
        ("a", (0, 4)),
        ("b", (0, 4)),
    ]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda it: it.pop("images"), "`images`"),
        (lambda it: it["images"].clear(), "no images"),
        (lambda it: it["images"][1].update(id=30), "two images have the id 30"),
        (lambda it: it["images"][1].pop("file_name"), "id 10 has no usable file_name"),
        (lambda it: it["annotations"][2].pop("bbox"), r"annotations\[2\].*`bbox`"),
        (lambda it: it["annotations"][2].update(bbox=[1, 2, 3, 4, 5]), r"annotations\[2\].*length 4"),
        (lambda it: it["annotations"][2].update(category_id=1.5), r"annotations\[2\].*category_id"),
        (lambda it: it["annotations"][2].update(bbox=[1, 2, 3, np.nan]), "malformed"),
        (lambda it: it["annotations"][2].update(bbox=[1, 2, 3, "nan"]), r"annotations\[2\].*not finite"),
        (lambda it: [each.update(image_id="x") for each in it["annotations"]], "no annotation's image_id"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(data, change, said):
    rewrite(data[0], change)
    with pytest.raises(hr.FormatError, match=rf"instances_val2017\.json.*{said}"):
        len(formats.Coco(*data))


@pytest.mark.parametrize("indent", [None, 1])
def test_brackets_and_quotes_in_strings_do_not_cut_a_list(data, indent):
    expected, changed, odd = plain(formats.Coco(*data)), document(), '"],[{\\", é}\\'
    for each in (changed, changed["info"], *changed["images"], *changed["annotations"]):
        each[odd] = [odd, {odd: []}]
    changed["categories"][0]["name"] = odd
    data[0].write_text(json.dumps({"licenses": []} | changed, indent=indent, sort_keys=True))
    assert plain(source := formats.Coco(*data)) == expected
    assert source.categories[1] == odd


@pytest.mark.parametrize("before", ['"file_name"', '"bbox"', '"categories"'])
def test_invalid_json_is_refused_with_its_offset(data, before):
    text = data[0].read_text()
    data[0].write_text(text.replace(before, "?" + before, 1))
    with pytest.raises(hr.FormatError, match=rf"malformed.*\(byte {text.index(before)}\)"):
        len(formats.Coco(*data))


@pytest.mark.slow
def test_a_file_that_is_cut_anywhere_is_refused(data):
    text = data[0].read_text()
    for length in [*range(0, len(text), 13), len(text) - 2, len(text) - 1]:
        data[0].write_text(text[:length])
        with pytest.raises(hr.FormatError, match="truncated"):
            len(formats.Coco(*data))


def test_the_parser_is_never_given_a_long_text(data, monkeypatch):
    """It holds the GIL, and so the caller's event loop, for the whole of a call."""
    lengths, decoder = [], msgspec.json.Decoder

    def spied(*arguments, **options):
        decode = decoder(*arguments, **options).decode
        return SimpleNamespace(decode=lambda text: lengths.append(len(text)) or decode(text))

    monkeypatch.setattr(msgspec.json, "Decoder", spied)
    rewrite(data[0], lambda it: it.update(annotations=it["annotations"] * 2000, info={"a": [0] * 9999}))
    assert len(formats.Coco(*data)[3]["boxes"]) == 2000
    assert max(lengths) < 1000


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000"])
def test_an_image_of_another_size_than_its_annotations_is_a_bad_sample(data, kind):
    Image.new("RGB", (32, 24)).save(data[1] / "30.jpg", kind)
    for apply_exif in False, True:
        with pytest.raises(hr.SampleError, match=r"30\.jpg.*32 by 24, but its annotations are for 64 by 48"):
            collect(hr.Pipeline(formats.Coco(*data, apply_exif=apply_exif)))


def test_a_turned_photograph_needs_apply_exif(data):
    (exif := Image.Exif())[0x112] = 6
    Image.new("RGB", (48, 64)).save(data[1] / "30.jpg", exif=exif)
    with pytest.raises(hr.SampleError, match="apply_exif=True"):
        collect(hr.Pipeline(formats.Coco(*data)))
    pipe = hr.Pipeline(formats.Coco(*data, apply_exif=True)).map(T.DecodeImage(apply_exif=True))
    assert collect(pipe)[2]["image"].shape == (48, 64, 3)
    Image.new("RGB", (64, 48)).save(data[1] / "30.jpg", exif=exif)
    with pytest.raises(hr.SampleError, match="48 by 64, but its annotations are for 64 by 48"):
        collect(hr.Pipeline(formats.Coco(*data, apply_exif=True)))


@pytest.mark.parametrize("apply_exif", [False, True])
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_a_turned_image_is_delivered_only_at_its_stated_size(data, kind, apply_exif):
    (exif := Image.Exif())[0x112] = 6
    shapes = []
    for size in (48, 64), (64, 48):
        Image.new("RGB", size).save(data[1] / "30.jpg", kind, exif=exif.tobytes())
        pipe = hr.Pipeline(formats.Coco(*data, apply_exif=apply_exif))
        with suppress(hr.SampleError):
            shapes.append(collect(pipe.map(T.DecodeImage(apply_exif=apply_exif)))[2]["image"].shape)
    assert shapes == [(48, 64, 3)]


@pytest.mark.parametrize("apply_exif", [False, True])
def test_coco_and_the_decoder_must_agree_about_exif(data, apply_exif):
    pipe = hr.Pipeline(formats.Coco(*data, apply_exif=apply_exif))
    for each in pipe, hr.concat([pipe, pipe]):
        with pytest.raises(ValueError, match="Give both the same"):
            collect(each.map(T.DecodeImage(apply_exif=not apply_exif)))


def test_geometry_that_forgets_the_boxes_is_refused(data):
    pipe = hr.Pipeline(formats.Coco(*data, masks=True)).map(T.DecodeImage(), T.RandomFlip())
    for on_error in "raise", "skip":
        with pytest.raises(hr.Error, match=r"RandomFlip would leave \['boxes', 'masks'\]"):
            collect(pipe, on_error=on_error)


def test_bad_arguments_are_refused(data, monkeypatch):
    with pytest.raises(ValueError, match="not 'keypoints'"):
        formats.Coco(*data, extra=["keypoints"])
    monkeypatch.setitem(sys.modules, "pycocotools.mask", None)
    with pytest.raises(ImportError, match=r"headrace\[coco\]"):
        formats.Coco(*data, masks=True)
    assert len(list(formats.Coco(*data))) == 4


def test_the_root_is_found_unless_that_is_ambiguous(data, tmp_path):
    assert plain(formats.Coco(data[0])) == plain(formats.Coco(*data))
    put(tmp_path / "images/10.jpg", b"another")
    with pytest.raises(hr.FormatError, match=r"images/ and .*val2017/\. Name .* root="):
        len(formats.Coco(data[0]))


@pytest.mark.parametrize(
    "change",
    [
        lambda it: it["annotations"][0].update(category_id=2),
        lambda it: it["annotations"][0].update(bbox=[1, 2, 3, 4]),
        lambda it: it["annotations"][0].update(image_id=20),
        lambda it: it["annotations"][0].update(segmentation=[[0, 0, 9, 0, 9, 9]]),
        lambda it: it["images"][0].update(file_name="other.jpg"),
    ],
)
def test_changed_annotations_are_not_served_from_a_cache_or_resumed(data, tools, tmp_path, change):
    def cached():
        return plain(collect(hr.Pipeline(formats.Coco(*data, masks=True)).cache(tmp_path / "cache")))

    put(data[1] / "other.jpg", b"another")
    before = cached()
    with hr.Pipeline(formats.Coco(*data, masks=True)).open(workers=0) as run:
        next(run)
        state = run.state_dict()
    rewrite(data[0], change)
    assert before != cached() == plain(formats.Coco(*data, masks=True))
    with pytest.raises(ValueError, match="state"):
        collect(hr.Pipeline(formats.Coco(*data, masks=True)), state=state)


def test_a_changed_image_is_not_served_from_a_cache(data, tmp_path):
    collect(hr.Pipeline(formats.Coco(*data)).cache(tmp_path / "cache"))
    (data[1] / "20.jpg").write_bytes(b"new")
    assert collect(hr.Pipeline(formats.Coco(*data)).cache(tmp_path / "cache"))[1]["image"] == b"new"


def test_a_detection_recipe_gives_the_same_padded_batches_in_workers(data, tools, pool):
    joint = {"image": "image", "boxes": "xyxy", "masks": "masks"}
    steps = T.DecodeImage(), T.RandomCrop(32, pad_if_needed=True, field=joint), T.SanitizeBoxes()
    pipe = hr.Pipeline(formats.Coco(*data, masks=True)).map(*steps, on="process")
    pipe = pipe.batch(4, pad_value={"boxes": 0, "labels": -1, "masks": 0})
    (batch,) = collect(pipe)
    assert batch["masks"].shape == (4, 2, 32, 32)
    assert_array_equal(batch["labels"] >= 0, batch["boxes"].any(axis=2))
    assert plain(collect(pipe, pool)) == plain([batch])


def test_a_batch_may_have_no_object_at_all(data):
    pipe = hr.Pipeline(formats.Coco(*data)).sample([1, 1]).map(T.DecodeImage(), T.SanitizeBoxes())
    (batch,) = collect(pipe.batch(2, pad_value={"boxes": 0, "labels": -1}))
    assert (batch["boxes"].shape, batch["labels"].shape) == ((2, 0, 4), (2, 0))


def test_the_command_recognises_it(data, tmp_path):
    found = result("inspect", data[0])
    assert (found["format"], found["count"]) == ("coco", 4)
    assert found["labels"] == {"brush": 1, "dog": 1, "person": 3}
    assert result("preview", data[0], tmp_path / "a.png")["captions"] == [
        "2 boxes",
        "0 boxes",
        "2 boxes",
        "1 box",
    ]
    assert result("bench", data[0], "--seconds", 0, "--workers", 0)["runs"][0]["items"]
    assert "instances_val2017.json" in " ".join(result("inspect", tmp_path)["notes"])
    result("check", data[0])
    data[1].rename(tmp_path / "elsewhere")
    assert "--root" in refusal("inspect", data[0])
    assert result("inspect", data[0], "--root", tmp_path / "elsewhere")["unreadable"] == 0


@pytest.mark.parametrize("first", ["images", "annotations", "categories"])
def test_the_command_recognises_it_by_its_first_list(data, first):
    changed = document()
    changed["categories"][0]["supercategory"] = "person"
    data[0].write_text(json.dumps({first: None, "long": "x" * 70_000} | changed, indent=1))
    assert result("inspect", data[0])["format"] == "coco"


def test_json_lines_of_such_objects_stay_json_lines(tmp_path):
    file = put(tmp_path / "rows.json", (json.dumps(document()) + "\n").encode() * 3)
    assert result("inspect", file)["format"] == "jsonl"


def test_check_finds_an_image_of_another_size_than_its_annotations(data):
    rewrite(data[0], lambda it: it["images"][0].update(height=64, width=48))
    assert "it is 64 by 48, but its annotations are for 48 by 64" in str(result("check", data[0], status=1))
