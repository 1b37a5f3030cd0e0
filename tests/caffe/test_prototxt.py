"""How a Net reads a prototxt: its syntax, its fields, and which of its layers run."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
from caffe_nets import PLANES, datum, folder, forwards, layer, net_of, source_layer, write_db, write_mean  # noqa: F401
from google.protobuf import text_encoding
from hypothesis import given
from hypothesis import strategies as st

import headrace as hr
from headrace import caffe

pytestmark = pytest.mark.usefixtures("folder")

ONE = "dummy_data_param { shape { dim: 1 } }"
PLAIN = """layer {
name: "a/b#é" # café
type: "Data" top: "data" include { min_level: -1 }
transform_param { scale: 0.125 force_color: true mean_value: 1000 mean_value: 0.5 mean_value: 0 }
data_param { source: "db" batch_size: 4 backend: LMDB }
}
"""
ODD = """layer: [<name: 'a/' # between
  "b#\\303\\251"; type: 'Data', top: ["data"] bottom: [] include: { min_level: -1 }
transform_param < scale: 125e-3f force_color: True mean_value: [1000., .5] mean_value: 0 >
data_param { source: 'db' batch_size: 0x4, backend: 1 }>]"""


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.encode(),
        ODD.encode(),
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN.replace("\n", "\r").replace("LMDB", "lmdb").replace("true", "TRUE").encode(),
        b"# \xb2\xe2 in another encoding\n\n\t" + PLAIN.encode(),
    ],
)
def test_any_spelling_of_a_file_gives_the_same_net(content):
    Path("net.prototxt").write_bytes(content)
    with caffe.Net("net.prototxt") as net:
        assert list(net.layer_dict) == ["a/b#é"]
        expected = (PLANES[:4] - np.float32([1000, 0.5, 0])[:, None, None]) / 8
        np.testing.assert_array_equal(net.forward()["data"], expected)


def test_keywords_take_what_people_have_at_hand():
    built = caffe.DataLayer(
        source=Path("db"),
        batch_size=np.int64(8),
        backend="lmdb",
        mean_value=np.array([1, 0.5]),
        mean_file=None,
    )
    assert (built.data_param.source, built.data_param.batch_size) == ("db", 8)
    assert built.transform_param.mean_value == (1, 0.5)
    assert caffe.DataTransformer(built.transform_param).param == built.transform_param
    assert caffe.DataTransformer(mean_value=3).param.mean_value == (3,)


@pytest.mark.parametrize(
    ("text", "value", "message"),
    [
        ("batch_sise: 1", 1, "no field 'batch_sise'. Did you mean batch_size"),
        ("context_pad: -1", -1, "context_pad must be a whole number, 0 or more, not -1"),
        ("context_pad: 1.5", 1.5, "context_pad must be a whole number.* not 1.5"),
        ("context_pad: true", True, "context_pad must be a whole number"),
        ('scale: "2"', "2", "scale must be a number"),
        ("scale: { }", {}, "scale must be a number"),
        ("cache_images: 2", 2, "cache_images must be true or false"),
        ("crop_mode: 'round'", "round", "one of warp, square"),
    ],
)
def test_a_bad_field_is_named_with_its_line_or_as_an_argument(text, value, message):
    with pytest.raises(hr.FormatError, match=f"layer 'WindowData': net.prototxt, line 5: .*{message}"):
        net_of(source_layer("WindowData", f"\n\n{text}"))
    with pytest.raises(ValueError, match=message):
        caffe.WindowDataLayer(
            window_data_param={"source": "x", "batch_size": 1, text.partition(":")[0]: value}
        )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (layer("Data"), "line 1: data_param needs a source"),
        (source_layer("Data", "\nsource: 'b'"), "line 4: .*twice, here and on line 3"),
        (layer("Data", "data_param { source: train }"), "string in quotes, not train"),
        (layer("Data", "data_param { backend: ROCKSDB }"), "one of LEVELDB, LMDB, not ROCKSDB"),
        (source_layer("Data", batch="${SIZE}"), "line 3: .*template"),
        (source_layer("Data", batch=0), "line 3: .*batch_size must be a whole number, at least 1, not 0"),
        (source_layer("Data", "prefetch: 0"), "line 3: .*prefetch must be a whole number, at least 1, not 0"),
        (layer("MemoryData", "memory_data_param { width: 0 }"), "width must be a whole number, at least 1"),
        (source_layer("Data", batch=10**9), "layer 'Data': the shape .* over the limit"),
        (source_layer("ImageData", "new_height: 99999 new_width: 99999"), "line 3: .*over the limit"),
        (source_layer("Data", tops="a b c"), "1 or 2 tops, not 3"),
        (source_layer("ImageData", "new_height: 5"), "new_height is 5 and new_width is 0"),
        (source_layer("WindowData"), "crop_size is 0"),
        (source_layer("Data") * 2, "line 5: its top 'data' is made twice"),
        (layer("Input", "input_param { shape: 3 }"), "shape must be a message"),
        (layer("Input", "input_param { shape { dims: 1 } }"), "no field 'dims'. Did you mean dim"),
        (layer("Input", "input_param { shape {} shape {} shape {} }"), "once or 2 times, not 3"),
        (layer("DummyData", "dummy_data_param { num: 1 }"), "either shape or all of"),
        (layer("DummyData", ONE + " include {} exclude {}"), "both include and exclude"),
        (layer("DummyData", ONE + " include { phse: TEST }"), "Did you mean phase"),
        (layer("DummyData", ONE + " fork_param {}"), "line 3: .*no field 'fork_param'"),
        (layer("Input") + "layers {}", "line 5: V1's `layers` cannot be mixed"),
        ("input: 'a' input_dim: [1, 2]", "four input_dim.* 2 of input_dim"),
        ("layers { layer { type: 'data' } }", "V0"),
        ("\nnet: 'train.prototxt'", "line 2: .*solver"),
        ("", "no data layer"),
        ("\nshape {\n dim: 1\n", "line 2: shape is never closed"),
        ("shape { dim: 1 >", "'}', but found '>'"),
        ("shape { }\n}", "line 2: expected a field's name"),
        ("level:\nscale: 1", "line 1: level has no value"),
        ("level:", "end of the file"),
        ("\nsource: 'abc\n'", "line 2: .*closed on its line"),
        ("source: \u201cabc\u201d", "straight quotes"),
        (r"source: 'C:\Users'", "backslash"),
        ("mean_value: [1 2]", "',' or ']'"),
        ("a {" * 65, "nested deeper"),
        ("level: 1".encode("utf-16-le").decode(), "not UTF-8"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_malformed_file_is_refused_with_the_cause(text, message):
    with pytest.raises(hr.Error, match=message):
        net_of(text)


def test_a_huge_file_is_refused():
    with pytest.raises(hr.FormatError, match="limit"):
        net_of(" " * (17 << 20))


def test_without_strict_only_what_is_unknown_is_let_through(caplog):
    text = source_layer("Data", "\n fork { a: B }") + layer("Fork", "", "x")
    assert forwards(text, 1, strict=False).keys() == {"data", "label"}
    assert "line 4: data_param has no field 'fork'" in caplog.text and "'Fork' is left out" in caplog.text
    for text, message in [
        (source_layer("Data", batch="MANY"), "batch_size"),
        (layer("Fork"), "no data layer"),
    ]:
        with pytest.raises(hr.FormatError, match=message):
            net_of(text, strict=False)


def test_a_forks_fields_never_matter_in_other_layers():
    others = layer("Fork", 'bottom: "data" include { mood: ODD } a: ${B}', "data") + layer(
        "Parameter", "", "w"
    )
    inactive = layer("Data", "include { phase: TEST } data_param { backend: FORK }")
    assert forwards("precision: HALF " + source_layer("Data") + others + inactive, 1)["label"].tolist() == [
        0,
        1,
        2,
    ]


@pytest.mark.parametrize(
    ("rules", "runs"),
    [
        ("include { phase: TEST }", True),
        ("include { phase: TRAIN }", False),
        ("include { phase: TRAIN } include { min_level: 2 max_level: 2 }", True),
        ("include { phase: TEST min_level: 3 }", False),
        ("include { max_level: 0 }", False),
        ("include { stage: ['given', 'own'] }", True),
        ("include { stage: ['given', 'other'] }", False),
        ("include { not_stage: ['other', 'own'] }", False),
        ("exclude { not_stage: 'other' }", False),
        ("exclude { phase: TEST stage: 'other' }", True),
        ("exclude { }", False),
    ],
)
def test_rules_choose_by_phase_level_and_stage(rules, runs):
    text = "state { stage: 'own' level: 9 }" + layer("Input", "", "always") + layer("Input", rules, "maybe")
    with net_of(text, "TEST", stages=["given"], level=2) as net:
        assert ("maybe" in net.blobs) == runs


@pytest.mark.parametrize("kind", ["DATA", "5"])
def test_in_v1_the_old_fields_replace_those_of_transform_param(kind):
    text = f"""layers {{ type: {kind} top: "x" blobs_lr: 1 transform_param {{ scale: 3 mean_value: 1 }}
        data_param {{ source: "db" backend: LMDB batch_size: 2 scale: 2 crop_size: 4 }} }}"""
    np.testing.assert_array_equal(forwards(text, 1, "TEST")["x"], (PLANES[:2, :, 1:5, 1:5] - 1.0) * 2)


@pytest.mark.slow
@given(st.text(st.characters(codec="utf-8") | st.sampled_from("\\\"'xu")))
def test_any_string_that_protobuf_writes_is_read_back(value):
    written = text_encoding.CEscape(value.encode(), as_utf8=False)
    assert net_of(f'input: "{written}" input_shape {{}}').inputs == [value]


WORDS = ["layer {", "input", "input_shape", "type: 'Input'", "top", "include", "dim", "1", "'x'"]


@given(st.lists(st.sampled_from([*"{}<>[]:,;$#\n'\"\\-", *WORDS]), max_size=20))
def test_any_text_gives_a_net_or_names_the_place(tokens):
    try:
        assert net_of(" ".join(tokens)).layers
    except hr.Error as error:
        assert re.search(", line |^layer |no data layer", str(error))


# Why a file does not build, in both phases or in one. All the others must.
WILD_REFUSALS = {
    "caffe__mnist_autoencoder TEST": r"no data layer .*needs phase TEST and stage \['test-on-train'\]",
    "caffe__solver_with_inline_net": "solver",
    "caffe__v0_imagenet": "V0",
    "deeplab__template TRAIN": "type 'IMAGE_SEG_DATA'",
    "deeplab__template TEST": "no data layer .*needs phase TRAIN",
    "deeplab__v1_train": "type 'IMAGE_SEG_DATA'",
    "hashnet__coco_multilabel TRAIN": "no field 'label_dim'",
    "hashnet__coco_multilabel TEST": "no data layer .*needs phase TRAIN",
    "intel-caffe__resnet50": "no field 'random_(aspect_ratio|resize)_param'",
    "intel-caffe__ssd300_train TRAIN": "type 'AnnotatedData'",
    "intel-caffe__ssd300_train TEST": "no data layer .*needs phase TRAIN",
    "intel-caffe__vgg16_crlf TRAIN": "no field 'shuffle'",
    "mobilenet-ssd__test TRAIN": "no data layer .*needs phase TEST",
    "mobilenet-ssd__test TEST": "type 'AnnotatedData'",
    "nvcaffe__alexnet_augment": "no field 'img_rand_resize_lower'",
    "nvcaffe__resnet50_fp16 TRAIN": "no field 'img_rand_resize_lower'",
    "py-faster-rcnn__zf_train": "allow_python",
}


@pytest.mark.skipif("HEADRACE_WILD" not in os.environ, reason="needs HEADRACE_WILD")
@pytest.mark.parametrize("phase", ["TRAIN", "TEST"])
def test_real_files_build_their_data_layers_or_say_why_not(phase):
    paths = sorted(Path(os.environ["HEADRACE_WILD"], "prototxt").glob("*.prototxt"))
    assert paths
    write_db("large", [datum(np.zeros((3, 256, 256), np.uint8))])
    write_mean("mean", np.zeros((3, 256, 256)))
    for path in paths:
        if refusal := WILD_REFUSALS.get(f"{path.stem} {phase}", WILD_REFUSALS.get(path.stem)):
            with pytest.raises(hr.FormatError, match=f"(?=.*line ).*{refusal}"):
                caffe.Net(path, phase)
            continue
        text = re.sub(r"backend: \w+", "", path.read_text())
        sources = {"image_data": "list.txt", "window_data": "windows.txt", "hdf5_data": "h5.txt"}
        source = next(
            (f'"{name}"' for kind, name in sources.items() if kind in text), '"large" backend: LMDB'
        )
        text = re.sub(r'source: *".*"', f"source: {source}", re.sub(r'(mean_file: *)".*"', r'\1"mean"', text))
        with net_of(
            re.sub(r"(batch_size|dim): (10|\d\d+0|32|50|64|128|256)\b", r"\1: 4", text), phase
        ) as net:
            shapes = {top: blob.shape for top, blob in net.blobs.items()}
            assert shapes and shapes == {top: array.shape for top, array in net.forward().items()}, path
