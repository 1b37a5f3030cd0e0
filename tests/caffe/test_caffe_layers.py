"""Each of Caffe's data layers, beyond the cases that were recorded from Caffe."""

import gc
import io
import logging
from pathlib import Path

import cv2
import h5py
import numpy as np
import pytest
from caffe_nets import (
    COUNT,
    PLANES,
    WINDOWS,
    crops_of,
    datum,
    folder,  # noqa: F401
    forwards,
    layer,
    net_of,
    source_layer,
    write_db,
    write_mean,
)
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import headrace as hr
from headrace import caffe
from headrace.caffe import Blob, DataTransformer

pytestmark = pytest.mark.usefixtures("folder")

IMAGES = list(PLANES.transpose(0, 2, 3, 1))
MEMORY = "memory_data_param { batch_size: 2 channels: 3 height: 6 width: 7 }"


def encoded(image, extension=".png"):
    return cv2.imencode(extension, image)[1].tobytes()


def decoded(file):
    return cv2.imdecode(np.frombuffer(file, np.uint8), cv2.IMREAD_COLOR).transpose(2, 0, 1)


@pytest.mark.parametrize("kind", ["Data", "ImageData"])
def test_training_takes_every_crop_and_mirror_with_the_mean_under_it(kind):
    write_mean("mean", mean := np.random.default_rng(1).random((3, 6, 7), np.float32) * 100)
    tops = forwards(source_layer(kind, "", 'crop_size: 4 mirror: true mean_file: "mean" scale: 0.3', 100), 5)
    crops = [crops_of((planes - mean) * np.float32(0.3), 4) for planes in PLANES]
    draws = {crops[int(n)][row.tobytes()] for row, n in zip(tops["data"], tops["label"], strict=True)}
    assert len(draws) == 3 * 4 * 2


def test_testing_takes_the_centre_and_still_mirrors():
    tops = forwards(source_layer("Data", "", "crop_size: 4 mirror: true", 49), 1, "TEST")
    assert {crops_of(PLANES[0], 4)[row.tobytes()] for row in tops["data"][::COUNT]} == {(1, 1, 1), (1, 1, -1)}


@pytest.mark.parametrize("kind", ["Data", "ImageData", "HDF5Data"])
@pytest.mark.parametrize("phase", ["TRAIN", "TEST"])
def test_ranks_take_turns_across_the_end_of_the_data(kind, phase):
    for rank in range(3):
        tops = forwards(source_layer(kind), 4, phase, rank=rank, world_size=3)
        assert_array_equal(tops["label"], np.arange(rank, 36, 3) % COUNT)
        assert_array_equal(tops["data"], PLANES[tops["label"].astype(int)])


@pytest.mark.parametrize("kind", ["ImageData", "HDF5Data"])
def test_a_shuffle_is_a_new_order_of_everything_each_epoch(kind):
    tops = forwards(source_layer(kind, "shuffle: true", batch=COUNT), 4)
    epochs = tops["label"].reshape(4, COUNT)
    assert (np.sort(epochs) == np.arange(COUNT)).all() and len(np.unique(epochs, axis=0)) == 4
    assert_array_equal(tops["data"], PLANES[tops["label"].astype(int)])


def test_rand_skip_moves_only_the_start():
    runs = [forwards(source_layer("ImageData", "rand_skip: 3"), 3, seed=seed)["label"] for seed in range(12)]
    assert {run[0] for run in runs} == {0, 1, 2}
    assert all((run == (run[0] + np.arange(9)) % COUNT).all() for run in runs)


@pytest.mark.parametrize("first", range(3))
def test_a_database_may_mix_jpeg_png_and_raw(first):
    jpeg = encoded(IMAGES[0], ".jpg")
    write_db(
        "mixed", np.roll(np.array([datum(jpeg), datum(encoded(IMAGES[1])), datum(PLANES[2])], object), first)
    )
    expected = np.roll([decoded(jpeg), *PLANES[1:3]], first, axis=0)
    assert_array_equal(forwards(source_layer("Data", source="mixed"), 1)["data"], expected)


def test_exif_turns_a_jpeg_only_where_caffe_names_a_colour_mode():
    (exif := Image.Exif())[0x112] = 6
    for name in ("a.jpg", "a.png"):
        Image.fromarray(IMAGES[0]).save(name, exif=exif)
        Path(f"{name}.txt").write_text(f"{name} 0")
    write_db("turned", [datum(Path("a.jpg").read_bytes())])
    stored = np.asarray(Image.open(io.BytesIO(Path("a.jpg").read_bytes())))[..., ::-1].transpose(2, 0, 1)
    turned = np.rot90(stored, -1, (1, 2))
    for text, expected in [
        (source_layer("Data", source="turned"), stored),
        (source_layer("Data", "", "force_color: true", source="turned"), turned),
        (source_layer("ImageData", source="a.jpg.txt"), turned),
        (source_layer("ImageData", "new_height: 7 new_width: 6", source="a.jpg.txt"), turned),
        (source_layer("ImageData", source="a.png.txt"), PLANES[0, ::-1]),
    ]:
        assert_array_equal(forwards(text, 1)["data"][0], expected)


@pytest.mark.parametrize(
    ("good", "bad", "transform", "message"),
    [
        (
            PLANES[0],
            PLANES[0, :, :3],
            "crop_size: 4",
            "record 3.*crop_size is 4, but the image is only 3 high",
        ),
        (PLANES[0], PLANES[0, :, :3], "", r"\(3, 6, 7\) in .*record 2.*\(3, 3, 7\) in .*record 3.*Set crop"),
        (encoded(IMAGES[0], ".jpg"), encoded(IMAGES[0][:3], ".jpg"), "crop_size: 4", "record 3.*only 3 high"),
        (encoded(IMAGES[0], ".jpg"), encoded(PLANES[0, 0], ".jpg"), "", "record 3.*1 channels.*force_color"),
        (encoded(IMAGES[0]), b"junk", "", "record 3.*no image"),
    ],
    ids=range(5),
)
def test_a_later_record_that_does_not_fit_is_refused_in_its_turn(good, bad, transform, message):
    write_db("odd", map(datum, [good, good, good, bad]))
    with net_of(source_layer("Data", "", transform, 2, "odd"), "TEST") as net:
        net.forward()
        for _ in range(2):
            with pytest.raises(hr.Error, match=f"^layer 'Data': (?!layer)(?!.*on_error).*{message}"):
                net.forward()


@pytest.mark.parametrize(
    ("kind", "name", "text"),
    [
        ("ImageData", "list.txt", "\ufeff\r\n0.png\t0\r\n\r\n./1.png   +1\r\n2.png 2.0"),
        ("ImageData", "list.txt", "path,label\n0.png,0\n1.png,1\n2.png,2\n"),
        ("HDF5Data", "h5.txt", "\ufeff\r\n a.h5\tb.h5 \r\n\r\n"),
        ("HDF5Data", "h5.txt", '# The files\n"a.h5"\nb.h5,\n'),
        ("WindowData", "windows.txt", "\ufeff" + WINDOWS.replace("\n", " \r\n\r\n").replace(" 0", "\t0")),
        ("WindowData", "windows.txt", WINDOWS.replace("\n3\n6\n7\n", " 3 6 7 ")),
    ],
)
def test_a_list_gives_the_same_however_it_was_saved(kind, name, text):
    net = source_layer(kind, "", "crop_size: 4" * (kind == "WindowData"))
    expected = forwards(net, 1)
    Path(name).write_text(text, newline="")
    np.testing.assert_equal(forwards(net, 1), expected)


def test_paths_start_at_the_working_directory_or_after_root_folder():
    Path("lists").mkdir()
    for line, root in [("1.png", ""), (Path("1.png").absolute(), ""), ("/1.png", "."), (".png", "1")]:
        Path("lists/a.txt").write_text(f"{line} 1")
        tops = forwards(source_layer("ImageData", f'root_folder: "{root}"', source="lists/a.txt"), 1)
        assert_array_equal(tops["data"][0], PLANES[1])


def test_a_list_may_mix_absolute_and_relative_paths():
    Path("lists").mkdir()
    beside = Path("1.png").rename("lists/1.png").absolute()
    Path("lists/a.csv").write_text(f'path,label\n0.png,0\n,\n# A remark\n"{beside}",1\n./2.png,2\n,\n')
    assert_array_equal(forwards(source_layer("ImageData", source="lists/a.csv"), 1)["data"], PLANES[:3])


@pytest.mark.parametrize(
    ("kind", "text", "message"),
    [
        ("ImageData", "0.png 0\n\n1.png cat\n2.png 2", "line 3"),
        ("ImageData", "0.png 0\n\n1.png 5.58", "line 3: .*whole number.*'1.png 5.58'"),
        ("ImageData", "path,label\n# 0.png\n0.png,0\n,\n0.png,0.5\n,", "line 5: .*whole number"),
        ("ImageData", "0.png 0 1 0", "line 1: .*one whole number"),
        ("ImageData", "\n0.png\n1.png", "line 2: .*a label"),
        ("ImageData", "0.png masks/0.png", "line 1"),
        ("ImageData", "0.png 0\nftp://127.0.0.1/1.png 1", "line 2: .*must be a path"),
        ("ImageData", "\n", "no images"),
        ("HDF5Data", "\n", "no HDF5 files"),
        ("WindowData", "\n", "empty"),
        ("WindowData", WINDOWS.replace("# 1", "# 2"), "line 10: .*expected 1, not 2"),
        ("WindowData", WINDOWS.replace("7\n3\n", "7\n4\n"), "line 10: .*4 windows"),
        ("WindowData", WINDOWS.replace("7\n3\n", "7\n2\n"), "line 9: .*too low"),
        ("WindowData", WINDOWS.replace("7\n1\n", "7\n2\n"), "line 16: .*1 of this image's 2"),
        ("WindowData", WINDOWS.replace("1 1 2 2", "1 1.5 2 2"), "line 8: .*whole numbers"),
        ("WindowData", WINDOWS.replace("0.4", "0,4"), "line 8"),
        ("WindowData", WINDOWS.replace("png\n3", "png\n1"), "line 3: .*3 channels, not 1"),
        ("WindowData", WINDOWS.replace("5 0.9", "0 0.9"), "line 7: .*class must be above 0"),
        ("WindowData", WINDOWS.replace("0.1", "0.9").replace("0.4", "0.9"), "needs 3 windows .*bg_threshold"),
        ("WindowData", WINDOWS.replace("6 5", "7 5").replace("0.4", "0.9"), r"line 9 .*\[3, 2, 7, 5\]"),
    ],
    ids=lambda value: value[:10],
)
def test_a_list_that_caffe_would_misread_is_refused_with_its_line(kind, text, message):
    Path("bad.txt").write_text(text)
    with pytest.raises(hr.Error, match=f"^layer '{kind}': .*{message}"):
        forwards(source_layer(kind, "", "crop_size: 4" * (kind == "WindowData"), source="bad.txt"), 1)


@pytest.mark.parametrize("kind", ["Data", "ImageData", "HDF5Data", "WindowData"])
def test_a_missing_source_is_named_with_its_layer(kind):
    with pytest.raises(FileNotFoundError, match=f"layer '{kind}'.*nowhere"):
        net_of(source_layer(kind, "", "crop_size: 4" * (kind == "WindowData"), source="nowhere"))


def test_any_path_may_start_at_the_home_folder(monkeypatch):
    write_mean("mean", np.ones((3, 6, 7)))
    Path("h5.txt").write_text("~/a.h5\n~/b.h5 ~/a.h5")
    root, transform = 'root_folder: "~/"', 'crop_size: 4 mean_file: "~/mean"'
    Path("net").write_text(
        source_layer("ImageData", root, source="~/list.txt", tops="i il")
        + source_layer("WindowData", root, transform, source="~/windows.txt", tops="w wl")
        + source_layer("HDF5Data", source="~/h5.txt")
    )
    monkeypatch.setenv("HOME", str(Path.cwd()))
    monkeypatch.chdir("db")
    with caffe.Net("~/net") as net:
        tops = net.forward()
    assert_array_equal([tops["i"], tops["data"]], [PLANES[:3]] * 2)


def test_an_hdf5_file_is_not_taken_for_its_list():
    with pytest.raises(hr.FormatError, match="must be a text file that lists"):
        net_of(source_layer("HDF5Data", source="a.h5"))


def test_an_hdf5_file_with_a_user_block_is_not_taken_for_its_list():
    h5py.File("matlab.mat", "w", userblock_size=512).close()
    with pytest.raises(hr.FormatError, match="must be a text file that lists"):
        net_of(source_layer("HDF5Data", source="matlab.mat"))


@pytest.mark.parametrize("rank", [0, 1])
def test_windows_keep_their_fraction_and_are_each_drawn_both_ways(rank, caplog):
    caplog.set_level(logging.INFO, "headrace")
    fields = "fg_fraction: 0.35 bg_threshold: 0.3 cache_images: true"
    text = source_layer("WindowData", fields, "crop_size: 4 mirror: true", 10)
    with net_of(text, rank=rank, world_size=2) as net:
        Path("0.png").unlink()
        batches = [net.forward() for _ in range(20)]
    assert all((batch["label"] > 0).tolist() == [False] * 7 + [True] * 3 for batch in batches)
    crops = crops_of(PLANES[0], 4) | crops_of(PLANES[1], 4)
    seen = {(n, *crops[row.tobytes()]) for b in batches for row, n in zip(*b.values(), strict=True)}
    assert seen == {(*window, step) for window in [(0, 2, 3), (5, 0, 0), (8, 1, 2)] for step in (1, -1)}
    assert [line.split(": ")[1] for line in caplog.messages] == [
        f"class {n} has 1 samples" for n in (0, 5, 8)
    ]


def test_a_mirrored_window_has_its_padding_on_the_other_side():
    Path("edge.txt").write_text("# 0\n0.png\n3\n6\n7\n1\n0 0 0 2 2 3\n")
    text = source_layer(
        "WindowData", "fg_fraction: 0 context_pad: 2", "crop_size: 8 mirror: true", 20, "edge.txt"
    )
    first, second = np.unique(forwards(text, 1)["data"], axis=0)
    assert not first[..., :2].any() and first[..., 2:].any(axis=0).all()
    assert_array_equal(first, second[..., ::-1])


def filled(filler, shape=(50, 8, 5, 5)):
    body = f"dummy_data_param {{ shape {{ dim: {list(shape)} }} data_filler {{ {filler} }} }}"
    return forwards(layer("DummyData", body, "x"), 2)["x"].reshape(2, *shape)


@pytest.mark.parametrize(
    ("filler", "mean", "deviation"),
    [
        ('type: "uniform" min: -1 max: 3', 1, 4 / 12**0.5),
        ('type: "gaussian" mean: 2 std: 3', 2, 3),
        ('type: "gaussian" sparse: 10', 0, 0.2**0.5),
        ('type: "positive_unitball"', 1 / 200, 1 / 200 / 3**0.5),
        ('type: "xavier"', 0, (1 / 200) ** 0.5),
        ('type: "xavier" variance_norm: FAN_OUT', 0, (1 / 1250) ** 0.5),
        ('type: "msra" variance_norm: AVERAGE', 0, (2 / 725) ** 0.5),
    ],
)
def test_a_random_filler_draws_anew_from_its_distribution(filler, mean, deviation):
    values = filled(filler)
    assert_allclose([values.mean(), values.std()], [mean, deviation], atol=deviation / 25)
    assert (values[0] != values[1]).any()


@pytest.mark.parametrize("line", [[0.25, 0.75, 0.75, 0.25], [0.25, 0.75, 0.75], [1]])
def test_the_bilinear_filler_is_that_of_caffe_1(line):
    assert_array_equal(
        filled('type: "bilinear"', (1, 2, len(line), len(line)))[1, 0, 1], np.outer(line, line)
    )


def test_memory_data_goes_round_the_callers_arrays():
    data = PLANES[:4].astype(np.float32)
    with net_of(layer("MemoryData", MEMORY)) as net:
        with pytest.raises(hr.Error, match="no data yet"):
            net.forward()
        for bad, message in [
            (data[:3], "multiple of batch_size, 2"),
            (PLANES, "float32"),
            (data[:, 0] + 0, "width"),
        ]:
            with pytest.raises(hr.Error, match=f"layer 'MemoryData': .*{message}"):
                net.set_input_arrays(bad, np.zeros(len(bad)))
        net.set_input_arrays(data, np.arange(4))
        outputs = [net.forward() for _ in range(3)]
    assert np.shares_memory(outputs[1]["data"], data[2:])
    assert_array_equal(
        [output["label"] for output in outputs], np.reshape([0, 1, 2, 3, 0, 1], (3, 2, 1, 1, 1))
    )


def test_memory_data_transforms_what_is_added_and_waits_until_it_is_consumed():
    with net_of(layer("MemoryData", MEMORY + " transform_param { scale: 2 }")) as net:
        (memory,) = net.layers
        memory.add_datum_vector([datum(PLANES[0], 5), datum(encoded(IMAGES[1]), 6)])
        with pytest.raises(hr.Error, match="consumed"):
            memory.set_batch_size(3)
        first = net.forward()
        memory.set_batch_size(3)
        memory.add_mat_vector(IMAGES[2:5], [7, 8, 9])
        tops = {top: np.concatenate([first[top], array]) for top, array in net.forward().items()}
    assert_array_equal(tops["data"], 2.0 * PLANES[:5])
    assert tops["label"].ravel().tolist() == [5, 6, 7, 8, 9]


OUTPUT = layer("HDF5Output", 'bottom: "data" bottom: "label" hdf5_output_param { file_name: "out.h5" }', "")


@pytest.mark.parametrize("closed", [True, False])
def test_output_is_appended_and_then_published(closed):
    net = net_of(source_layer("Data") + OUTPUT)
    net.forward(), net.forward()
    assert not Path("out.h5").exists()
    if closed:
        net.close()
    else:
        del net
        gc.collect()
    with h5py.File("out.h5") as file:
        assert_array_equal(file["data"], PLANES[:6])
        assert_array_equal(file["label"], np.arange(6).reshape(6, 1, 1, 1))


def test_output_is_not_written_of_changed_blobs_or_after_an_error():
    forwards(source_layer("Data") + layer("ReLU", 'bottom: "data"', "data") + OUTPUT, 1)
    with pytest.raises(KeyError), net_of(source_layer("Data") + OUTPUT) as net:
        net.forward()["loss"]
    assert not [*Path().glob("*out.h5*")]


@pytest.mark.parametrize(
    ("kind", "keywords"),
    [
        (caffe.DataLayer, {"source": "db", "batch_size": 2, "scale": 1}),
        (caffe.DataLayer, {"data_param": {"source": "db", "batch_size": 2}, "transform_param": {}}),
        (caffe.DataLayer, {"data_param": {"source": "db", "batch_size": 2, "prefetch": np.int64(2)}}),
        (caffe.ImageDataLayer, {"source": Path("list.txt"), "batch_size": 2, "prefetch": 1}),
        (caffe.HDF5DataLayer, {"source": "h5.txt", "batch_size": 2, "tops": ["data", "label"]}),
        (caffe.PipelineLayer, {"pipeline": hr.Pipeline([*zip(PLANES, range(COUNT), strict=True)]).batch(2)}),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_layer_can_be_built_from_keywords(kind, keywords, dtype):
    top = [Blob(dtype=dtype), Blob(dtype=dtype)]
    with kind(**keywords) as built:
        built.setup([], top)
        assert [blob.shape for blob in top] == [(2, 3, 6, 7), (2,)]
        built.forward([], top)
    assert_array_equal(top[0].data, PLANES[:2].astype(dtype), strict=True)


@pytest.mark.parametrize("kind", [caffe.InputLayer, caffe.DummyDataLayer])
@pytest.mark.parametrize("shape", [(2, 3), [[2, 3]], [(2, 3), {"dim": [2, 3]}], np.array([2, 3])])
def test_a_shape_can_be_its_numbers(kind, shape):
    kind(shape=shape).setup([], top := [Blob(), Blob()])
    assert [blob.shape for blob in top] == [(2, 3)] * 2


@pytest.mark.parametrize(
    "use",
    [
        lambda: caffe.DummyDataLayer(shape=[1]).forward([], [Blob()]),
        lambda: caffe.PythonLayer(module="a", layer="B").forward([], [Blob()]),
        lambda: caffe.HDF5OutputLayer(file_name="out.h5").forward([Blob(1), Blob(1)], []),
        lambda: caffe.MemoryDataLayer(batch_size=1, channels=1, height=1, width=1).state_dict(),
        lambda: caffe.DataLayer(source="db", batch_size=1).state_dict(),
    ],
)
def test_a_layer_that_is_not_set_up_says_so(use):
    with pytest.raises(hr.Error, match="call setup"):
        use()


def test_output_that_is_set_up_again_keeps_the_later_rows():
    with caffe.HDF5OutputLayer(file_name="out.h5") as output:
        for rows in (1, 2):
            output.setup(bottom := [Blob(rows), Blob(rows)], [])
            output.forward(bottom, [])
    del output
    gc.collect()
    with h5py.File("out.h5") as file:
        assert len(file["data"]) == 2


def test_a_load_batch_that_a_built_in_layer_would_ignore_is_refused():
    class Blanked(caffe.DataLayer):
        def load_batch(self, batch):
            batch.data.data = 0

    with pytest.raises(hr.Error, match="never calls load_batch"):
        Blanked(source="db", batch_size=1).setup([], [Blob()])


def test_a_bad_image_is_named_with_its_key_and_cause():
    Path("4.png").unlink()
    cv2.imwrite("1.png", IMAGES[1][:3])
    with pytest.raises(hr.Error, match=r"0\.png, but \(3, 3, 7\) in .*1\.png"):
        forwards(source_layer("ImageData"), 1)
    with pytest.raises(hr.SampleError, match=r"^layer 'ImageData': (?!.*on_error).*4\.png") as caught:
        forwards(source_layer("ImageData", batch=1), 5)
    assert caught.value.key.endswith("4.png") and isinstance(caught.value.__cause__, FileNotFoundError)


@pytest.mark.parametrize("junk", [bytes(900), b"Bad gateway. " * 70], ids=["zeros", "text"])
def test_what_follows_a_cut_in_a_jpeg_is_not_taken_for_pixels(junk):
    Path("1.png").write_bytes(encoded(IMAGES[1], ".jpg")[:-20] + junk)
    with pytest.raises(hr.SampleError, match=r"1\.png.*cut short"):
        forwards(source_layer("ImageData"), 1)


def test_a_bad_keyword_is_named():
    with pytest.raises(ValueError, match=r"layer 'Data': .*no parameter 'crop'"):
        caffe.DataLayer(source="db", batch_size=1, crop=3)


def test_the_transformer_takes_every_kind_of_input():
    transformer = DataTransformer({"crop_size": 3, "mean_value": [1, 2, 3], "scale": 0.5}, caffe.TEST)
    expected = (PLANES[:2, :, 1:4, 2:5] - np.float32([1, 2, 3])[:, None, None]) / 2
    (blob := Blob(2, 3, 6, 7)).data = PLANES[:2]
    several = [IMAGES[:2], blob, [datum(PLANES[0]), datum(encoded(IMAGES[1]))]]
    for source in [*several, IMAGES[0], datum(PLANES[0]), hr.formats.Datums("db")[0]]:
        result = transformer.transform(source, target := Blob(2, 3, 3, 3))
        assert result.shape == transformer.infer_blob_shape(source)
        assert_array_equal([result, target.data[: len(result)]], [expected[: len(result)]] * 2)
    with pytest.raises(hr.Error, match=r"\(2, 3, 3, 3\) does not fit"):
        transformer.transform(blob, Blob(1, 3, 3, 3))


@given(st.integers(0, 2**64), st.integers(1, 6))
def test_the_transformer_draws_for_each_image_but_once_for_a_blob(seed, size):
    transformer, crops = DataTransformer(crop_size=size, mirror=True, seed=seed), crops_of(PLANES[0], size)
    (blob := Blob(3, 3, 6, 7)).data = PLANES[0]
    assert len({crops[row.tobytes()] for row in transformer.transform(blob)}) == 1
    if seed % 10 == 0:
        assert len({crops[row.tobytes()] for row in transformer.transform([IMAGES[0]] * 12)}) > 1


def test_a_bad_device_is_refused_for_a_pipeline():
    with pytest.raises(ValueError, match="device must be"):
        caffe.PipelineLayer(hr.Pipeline([1]).batch(1), device="gpu").setup([], [Blob()])


def test_a_source_that_is_an_unreadable_url_is_named_with_its_layer():
    with pytest.raises(hr.Error, match=r"^layer 'ImageData': .*must be a path"):
        forwards(source_layer("ImageData", source="ftp://127.0.0.1/list.txt"), 1)
