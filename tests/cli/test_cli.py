import io
import json
import logging
import os
import pty
import signal
import subprocess
import sys
import tarfile
import threading
from contextlib import suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import h5py
import numpy as np
import pytest
from command import PIXELS, datums, encoded, examples, hdf5, image_folder, put, refusal, result, run
from PIL import Image, ImageFont

from headrace import formats

HEADRACE = Path(sys.executable).with_name("headrace")
ORANGE = np.broadcast_to(np.uint8([255, 128, 0]), PIXELS.shape)


@pytest.mark.slow
def test_inspect_says_when_it_has_sampled(tmp_path):
    path = hdf5(tmp_path / "x", label=np.arange(12_000) // 6000)
    found = result("inspect", path)
    assert (found["count"], found["read"], found["labels_sampled"]) == (12_000, 10_000, True)
    assert found["labels"].keys() == {"0", "1"}
    assert "Labels (of a sample of 10,000" in run("inspect", path).out
    assert result("inspect", path, "--all")["labels"] == {"0": 6000, "1": 6000}


def test_inspect_reads_only_the_start_of_a_huge_file(tmp_path):
    path = examples(tmp_path / "x", [{"label": 1, "blob": bytes(1 << 20)}] * 70)
    os.truncate(path, 100 * path.stat().st_size)
    found = result("inspect", path)
    assert (found["count"], found["estimated_count"], found["unreadable"]) == (None, 7000, 0)


@pytest.mark.parametrize("augment", [[], ["--augment"]])
@pytest.mark.parametrize(
    ("make", "colour"),
    [
        (lambda path: image_folder(path, ORANGE), (255, 128, 0)),
        (lambda path: datums(path, ORANGE), (255, 128, 0)),
        (lambda path: datums(path, ORANGE[..., 1:2]), (128, 128, 128)),
        (lambda path: hdf5(path, data=np.float32(ORANGE.transpose(0, 3, 1, 2) / 255)), (255, 128, 0)),
    ],
)
def test_preview_shows_true_colours(tmp_path, make, colour, augment):
    assert result("preview", make(tmp_path / "in"), tmp_path / "out.png", *augment)["count"] == 6
    assert Image.open(tmp_path / "out.png").getpixel((80, 80)) == colour


def test_preview_replaces_only_its_own_sheets(tmp_path):
    folder, out = image_folder(tmp_path / "in"), tmp_path / "out.png"
    sheets = []
    for seed in (1, 2, 1):
        assert (
            result("preview", folder, out, "--augment", "--seed", seed)["captions"]
            == ["cat"] * 4 + ["dog"] * 2
        )
        sheets.append(out.read_bytes())
    assert sheets[0] == sheets[2] != sheets[1]
    assert "--force" in refusal("preview", *sorted(folder.glob("cat/*")))


def test_preview_replaces_its_own_sheet_in_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = image_folder(tmp_path / "in")
    assert [result("preview", folder, "~/out.png", "--count", count)["count"] for count in (1, 2)] == [1, 2]


@pytest.mark.slow
def test_check_lists_every_bad_record_when_all_are_bad(tmp_path):
    path = examples(tmp_path / "x", [{"image": b"no" * (n % 7)} for n in range(1200)])
    found = result("check", path, status=1)
    assert (found["good"], len({bad["key"] for bad in found["bad"]})) == (0, 1200)


def test_checks_verdict_does_not_depend_on_logging(tmp_path):
    put(image_folder(tmp_path) / "cat/bad.png", b"")
    logging.disable()
    try:
        status, out, _ = run("check", tmp_path)
    finally:
        logging.disable(logging.NOTSET)
    assert status == 1 and out.endswith("7 records: 6 good, 1 bad\n")


def test_check_finds_a_label_that_is_named_from_the_root_of_an_hdf5_file(tmp_path):
    assert result("check", hdf5(tmp_path / "x", data=PIXELS, n=np.arange(6)), "--label", "/n")["good"] == 6


def test_check_decodes_every_image_of_a_record(tmp_path):
    good = encoded(PIXELS[0])
    path = examples(tmp_path / "x", [{"image": good, "mask": good}, {"image": good, "mask": good[:100]}])
    status, out, _ = run("check", path)
    assert status == 1 and "record 1" in out and out.endswith("2 records: 1 good, 1 bad\n")


def shard(path, samples):
    with tarfile.open(path, "w") as archive:
        for index, sample in enumerate(samples):
            for suffix, data in sample.items():
                (member := tarfile.TarInfo(f"{index}.{suffix}")).size = len(data)
                archive.addfile(member, io.BytesIO(data))
    return path


def database(path, samples):
    with formats.DatumWriter(path) as writer:
        for sample in samples:
            writer.write(sample["image"], 0)
    return path


def rows(path, samples):
    return hdf5(path, **{name: [sample[name] for sample in samples] for name in samples[0]})


PNG = encoded(PIXELS[0])
MEMBERS = {"png": PNG, "cls": b"3", "json": b"{}", "seg.png": PNG}
FEATURES = {"image": PNG, "label": 3, "weight": 0.5}


@pytest.mark.slow
@pytest.mark.parametrize("at", [0, 35])
@pytest.mark.parametrize(
    ("make", "usual", "change", "cause"),
    [
        (shard, MEMBERS, {"cls": None}, "it has no 'cls'"),
        (shard, MEMBERS, {"cls": b" \n"}, "'cls' is empty"),
        (shard, MEMBERS, {"cls": b"three"}, "'cls' is bytes, but"),
        (shard, MEMBERS, {"json": None}, "no 'json', which 39 of 40"),
        (shard, MEMBERS, {"txt": b"hi"}, "has 'txt', which 39 of 40"),
        (shard, MEMBERS, {"json": b"{"}, "not JSON"),
        (shard, MEMBERS, {"seg.png": b""}, "empty"),
        (examples, FEATURES, {"label": None}, "it has no 'label'"),
        (examples, FEATURES, {"label": np.int64([])}, "'label' is empty"),
        (examples, FEATURES, {"label": [1, 2]}, "int64 of shape 2, but"),
        (examples, FEATURES, {"label": 3.0}, "float32, but"),
        (examples, FEATURES, {"weight": None}, "no 'weight'"),
        (examples, FEATURES, {"weight": "heavy"}, "'weight' is bytes, but"),
        (rows, {"image": PIXELS[0], "label": 1.0}, {"label": np.nan}, "NaN"),
        (rows, {"image": PIXELS[0], "label": "cat"}, {"label": ""}, "'label' is empty"),
        (database, {"image": PIXELS[0]}, {"image": PIXELS[0, ..., :1]}, "1 channel, but"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_check_lists_the_record_that_could_not_join_a_batch(tmp_path, make, usual, change, cause, at):
    samples = [usual] * 40
    samples[at] = {name: value for name, value in (usual | change).items() if value is not None}
    found = result("check", path := make(tmp_path / "x", samples), status=1)
    (bad,) = found["bad"]
    assert found["good"] == 39 and cause in bad["reason"]
    assert str(path) in bad["key"] and (not at or str(at) in bad["key"].removeprefix(str(path)))


def test_check_finds_that_the_first_records_lack_the_label_of_the_rest(tmp_path):
    path = shard(tmp_path / "x", [{"png": PNG}] * 33 + [{"png": PNG, "cls": b"1"}] * 34)
    assert result("check", path, status=1)["good"] == 34


@pytest.mark.parametrize(
    ("make", "samples"),
    [
        (shard, [{"png": PNG, "cls": name} for name in (b"pug", b"747", b"owl")]),
        (examples, [{"image": PNG, "label": np.arange(n % 4), "boxes": np.ones(n % 3)} for n in range(12)]),
        (examples, [FEATURES | {"boxes": [1, 2]}] * 2 + [FEATURES]),
        (database, [{"image": PIXELS[0]}, {"image": PIXELS[0, :9]}, {"image": PNG}]),
    ],
)
def test_check_passes_what_a_pipeline_evens_out(tmp_path, make, samples):
    assert result("check", make(tmp_path / "x", samples))["good"] == len(samples)


def test_check_fails_a_table_whose_images_or_masks_are_absent(tmp_path):
    table = put(tmp_path / "labels.csv", b"id,label\n1,owl\n2,bus\n")
    assert "Name the folder with --root." in refusal("check", table)
    found = result("check", table, "--root", tmp_path, status=1)
    assert found["good"] == 0 and "--root" in found["notes"][0]
    put(tmp_path / "2.png", PNG)
    for path in (table, tmp_path):
        assert [bad["key"] for bad in result("check", path, status=1)["bad"]] == [str(tmp_path / "1.png")]
    (bad,) = result("check", put(table, b"image,mask\n2.png,2.png\n2.png,3.png\n"), status=1)["bad"]
    assert "missing" in bad["reason"]


@pytest.mark.slow
@pytest.mark.parametrize("at", [0, 35])
@pytest.mark.parametrize(
    ("usual", "odd", "cause"),
    [
        ({"label": 3}, {}, "it has no 'json/label'"),
        ({"label": 3}, [], "it has no 'json/label'"),
        ({"label": 3}, {"label": None}, "is empty"),
        ({"label": 3}, {"label": []}, "is empty"),
        ({"label": 3}, {"label": "3"}, "is str, but"),
        ({"class": "pug", "url": "x"}, {"class": " "}, "'json/class' is empty"),
        ({"target": [0.5, 1]}, {"target": [0.5, float("nan")]}, "NaN"),
        ({"a": {"category_id": 1}}, {"a": {}}, "it has no 'json/a/category_id'"),
    ],
)
def test_check_looks_for_the_label_inside_json(tmp_path, usual, odd, cause, at):
    samples = [{"png": PNG, "json": json.dumps(odd if n == at else usual).encode()} for n in range(40)]
    for path in (shard(tmp_path / "tar", samples), examples(tmp_path / "tfrecord", samples)):
        found = result("check", path, status=1)
        (bad,) = found["bad"]
        assert found["good"] == 39 and cause in bad["reason"] and f"record {at} " in bad["key"]
        assert result("check", path, "--label", "")["good"] == 40


def test_every_command_takes_a_label_from_inside_json(tmp_path):
    texts = b'{"label": 4, "caption": "a pug", "box": {"y": 1}}', b'{"label": 5, "error": null}'
    path = shard(tmp_path / "x", [{"png": PNG, "json": text} for text in texts])
    assert result("inspect", path)["labels"] == {"4": 1, "5": 1}
    assert result("check", path)["good"] == 2
    assert result("check", path, "--label", "json/caption", status=1)["good"] == 1
    result("convert", path, tmp_path / "db", "--to", "lmdb")
    assert [sample["label"] for sample in formats.Datums(tmp_path / "db")] == [4, 5]
    result("convert", path, tmp_path / "out", "--to", "tfrecord")
    assert formats.parse_example(formats.TFRecord(tmp_path / "out")[0]).keys() == {"__key__", "png", "json"}


@pytest.mark.parametrize(
    ("make", "lacking", "labelled"),
    [
        (shard, {"json": b"{}"}, {"json": b'{"label": 1}'}),
        (shard, {}, {"cls": b"1"}),
        (examples, {}, {"label": 1}),
    ],
)
def test_check_finds_a_label_that_only_a_few_late_records_have(tmp_path, make, lacking, labelled):
    path = make(tmp_path / "x", [{"png": PNG} | lacking] * 40 + [{"png": PNG} | labelled] * 3)
    found = result("check", path, status=1)
    assert found["good"] == 3 and all("it has no" in bad["reason"] for bad in found["bad"])


@pytest.mark.parametrize(
    ("name", "line", "options"),
    [
        ("train.txt", "images/{n}.png masks/{n}.png", []),
        ("train.csv", "{n}.png,{n}.png", []),
        ("train.txt", "{n}.png {n}.png", ["--root", "images"]),
        ("train.txt", "images/{n}.png masks/{n}.npy", []),
    ],
)
def test_check_needs_every_mask_of_a_list(tmp_path, monkeypatch, name, line, options):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "masks").mkdir()
    for n in range(3):
        put(tmp_path / f"images/{n}.png", PNG)
    put(tmp_path / name, "\n".join(line.format(n=n) for n in range(3)).encode())
    found = result("check", name, *options, status=1)
    assert found["good"] == 0 and all("is missing" in bad["reason"] for bad in found["bad"])
    assert not found["notes"]
    assert result("check", name, *options, "--label", "")["good"] == 3
    for n in range(3):
        put(tmp_path / f"masks/{n}{line[-4:]}", encoded(PIXELS[1]))
    assert result("check", name, *options)["good"] == 3
    if line.endswith("png"):
        put(tmp_path / "masks/1.png", PNG[:100])
        (bad,) = result("check", name, *options, status=1)["bad"]
        assert "1.png' is bad" in bad["reason"]


def test_check_takes_no_caption_for_a_mask(tmp_path):
    put(tmp_path / "a.png", PNG)
    table = put(tmp_path / "x.csv", b"image,label\na.png,a pug\na.png,IMG_1.jpg\na.png,an owl\n")
    assert result("check", table)["good"] == 3


def test_check_reads_the_masks_of_a_list_on_a_server(tmp_path):
    for name in ("0.png", "1.png", "masks/0.png"):
        put(tmp_path / name, PNG)
    put(tmp_path / "list.csv", b"image,mask\n0.png,masks/0.png\n1.png,masks/1.png\n")
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        found = result("check", f"http://127.0.0.1:{server.server_port}/list.csv", status=1)
        server.shutdown()
    assert found["good"] == 1 and "'masks/1.png' is missing" in found["bad"][0]["reason"]


def test_check_fails_a_folder_with_fewer_masks_than_images(tmp_path):
    (tmp_path / "masks").mkdir()
    for n in range(2):
        put(tmp_path / f"images/{n}.png", PNG)
    for n in range(2):
        assert f"has {n} file" in refusal("check", tmp_path)
        put(tmp_path / f"masks/{n}.png", PNG)
    assert result("check", tmp_path)["good"] == 4


@pytest.mark.parametrize(
    "text", ["2007_000032\n2007_000039\n", "17\n18\n", "id\na1\nb2\n", "pug/a\npug/b\n", "001 -1\n002  1\n"]
)
def test_check_fails_a_list_of_bare_ids_whose_images_are_absent(tmp_path, text):
    found = result("check", path := put(tmp_path / "train.txt", text.encode()), status=1)
    assert (found["format"], found["good"]) == ("list", 0)
    assert "--root" in found["notes"][0] and "--format text" in found["notes"][0]
    assert result("check", path, "--format", "text")["bad"] == []


@pytest.mark.parametrize(
    "text", ["pug\nowl\n", "0.5\n0.7\n", "1\n1\n2\n", "1,2,3\n4,5,6\n", "1 to go\n2 to go\n"]
)
def test_check_passes_words_and_numbers_as_text(tmp_path, text):
    assert result("check", put(tmp_path / "train.txt", text.encode()))["format"] == "text"


def test_check_fails_hdf5_files_with_fewer_labels_than_images(tmp_path):
    with h5py.File(tmp_path / "short", "w") as file:
        file.update(data=PIXELS, label=[0, 1])
    assert "2 rows of 'label', for 6 images" in refusal("check", tmp_path / "short")
    files = hdf5(tmp_path / "a", data=PIXELS), hdf5(tmp_path / "b", data=PIXELS, label=np.arange(6))
    assert "6 rows of 'label', for 12 images" in refusal("check", *files)


def test_check_fails_a_source_with_no_records(tmp_path):
    assert "no records" in refusal("check", examples(tmp_path / "x", []), "--format", "tfrecord")


@pytest.mark.parametrize("as_json", [[], ["--json"]])
def test_nothing_that_is_printed_has_the_secrets_of_a_url(tmp_path, as_json):
    url = f"ftp://me:{'hunter' * 20}@127.0.0.1/a.png?token=hunter"
    folder = image_folder(tmp_path / "in")
    table = put(folder / "x.csv", f"path,label\ncat/0.png,{url}\n".encode())
    for command in (
        ["inspect", table],
        ["inspect", examples(tmp_path / "x", [{"label": [url, url]}])],
        ["preview", table, tmp_path / "out.png"],
        ["preview", folder, url],
        ["preview", folder, tmp_path / "out.png", "--count", url],
        ["check", url],
        ["check", url, "--format", "list"],
        ["check", folder, "--image", url],
        ["check", table, "--root", url],
        ["check", table, "--label", url],
        ["check", table, "--format", url],
        ["bench", f"{url}.py:pipe"],
        [url],
    ):
        _, out, err = run(*command, *as_json)
        assert out + err and "hunter" not in out + err, command


def test_names_print_as_text(tmp_path):
    name, shown = "[bold]a[i]\x1b[2J\n\udcff", r"[bold]a[i]\x1b[2J\n\udcff"
    put(tmp_path / "in" / name / "a.png", encoded(PIXELS[0]))
    put(tmp_path / "in" / name / "b.png", b"")
    for command in (["inspect"], ["check"], ["preview", tmp_path / "a"], ["mean", tmp_path / "b"]):
        _, out, err = run(command[0], tmp_path / "in", *command[1:])
        assert shown in out + err and "\x1b" not in out + err
    for target in ("tfrecord", "hdf5"):
        assert (
            result("convert", tmp_path / "in", tmp_path / target, "--to", target, "--skip-bad")["count"] == 1
        )


@pytest.mark.slow
def test_bench_reports_a_sweep(tmp_path):
    status, out, _ = run("bench", image_folder(tmp_path), "--workers", "1,2", "--seconds", 0)
    assert status == 0
    for expected in (
        "items a second",
        "first batch",
        "memory MB",
        "The fastest",
        "DecodeImage",
        "Bottleneck:",
    ):
        assert expected in out
    assert "--workers" in refusal("bench", tmp_path, "--workers", "many")


OWN = """
import headrace as hr
print("noise")

def loud(n):
    global ballast
    ballast = b"x" * 300_000_000 if n == 0 else globals().get("ballast")
    print("noise", flush=True)
    return n

def make():
    return hr.Pipeline(range(8)).map(loud).batch(4).repeat()

short = hr.Pipeline(range(10)).batch(4)
broken = hr.Pipeline([0]).map(lambda n: 1 / n, on="thread")
number = 3
"""


@pytest.mark.slow
def test_bench_takes_a_pipeline_and_counts_its_workers_memory(tmp_path):
    put(tmp_path / "own.py", OWN.encode())
    command = [HEADRACE, "bench", "own:make", "--workers", "1", "--seconds", "0", "--json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, check=True)
    (found,) = json.loads(done.stdout)["runs"]
    assert found["memory_bytes"] > 300e6 and found["items_per_second"] > 0 and found["stats"]["advice"]


def test_bench_with_pipelines_that_will_not_do(tmp_path, monkeypatch):
    put(tmp_path / "others.py", OWN.replace('print("noise")', "").encode())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (found,) = result("bench", "others:short")["runs"]
    assert (found["items"], found["ended"]) == (10, True)
    assert "not a Pipeline" in refusal("bench", "others:number")
    assert "division by zero" in refusal("bench", "others:broken")
    assert "no attribute 'absent'" in refusal("bench", "others:absent")
    assert "No module named" in refusal("bench", "absent:pipe")


@pytest.mark.slow
def test_a_terminal_gets_a_bar_and_ctrl_c_leaves_nothing(tmp_path):
    put(tmp_path / "a.png", encoded(np.zeros((1000, 1000), np.uint8)))
    source = put(tmp_path / "list", b"a.png 0\n" * 100_000)
    ours, theirs = pty.openpty()
    command = [
        HEADRACE,
        "convert",
        source,
        tmp_path / "out",
        "--to",
        "lmdb",
        "--resize",
        "8",
        "--shards",
        "2",
    ]
    with subprocess.Popen(
        command, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}
    ) as process:
        os.close(theirs)
        shown = b""
        while b"Converting" not in shown:
            shown += os.read(ours, 4096)
        process.send_signal(signal.SIGINT)
        with suppress(OSError):  # How a terminal ends.
            while more := os.read(ours, 4096):
                shown += more
    os.close(ours)
    assert process.returncode == 130 and b"Traceback" not in shown
    assert sorted(os.listdir(tmp_path)) == ["a.png", "list"]


@pytest.mark.slow
@pytest.mark.parametrize("command", ["check", "inspect"])
def test_a_closed_pipe_is_quiet(tmp_path, command):
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([HEADRACE, command, image_folder(tmp_path)], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (1, b"")


@pytest.mark.slow
def test_help_loads_nothing_heavy():
    heavy = {"numba", "cv2", "h5py", "google.protobuf", "PIL", "torch"}
    code = f"import sys, headrace.cli as c; c.main(['--help']); sys.exit({heavy} & set(sys.modules) or 0)"
    assert (
        "convert"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    )


@pytest.mark.slow
def test_stderr_has_only_our_own_lines_and_any_locale_can_print_a_name(tmp_path):
    put(tmp_path / "in/猫/0.png", encoded(PIXELS[0])[:-100])  # libpng remarks on it.
    put(tmp_path / "in/loose.png", b"")
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run([HEADRACE, "check", tmp_path / "in"], capture_output=True, env=environment)
    assert done.returncode == 1 and rb"\u732b/0.png" in done.stdout
    (line,) = done.stderr.splitlines()
    assert line.startswith(b"headrace: ") and b"loose.png" in line


def test_a_caption_is_drawn_or_spelt_out_but_never_a_box(tmp_path):
    def sheet(label):
        source = examples(tmp_path / "in", [{"image": encoded(PIXELS[0]), "label": label}])
        result("preview", source, tmp_path / "out.png")
        return (tmp_path / "out.png").read_bytes()

    assert sheet("\U00012000") == sheet(r"\U00012000")  # Cuneiform.
    try:
        ImageFont.truetype("DejaVuSans.ttf")
    except OSError:
        pytest.skip("needs the DejaVu fonts")
    assert sheet("é") == sheet("e\u0301") != sheet(r"\xe9")


@pytest.mark.parametrize("count", [101, 250])
def test_preview_draws_as_many_as_asked(tmp_path, count, monkeypatch):
    monkeypatch.setattr("PIL.Image.Image.save", lambda _, path, *__, **___: path.touch())  # It is slow.
    source = hdf5(tmp_path / "x", image=np.zeros((251, 1, 8, 3), np.uint8), label=np.arange(251))
    assert len(set(result("preview", source, tmp_path / "out.png", "--count", count)["captions"])) == count


def test_bench_finds_a_file_outside_the_working_directory(tmp_path, monkeypatch):
    for name, items in {"up": 2, "here/up": 3, "here/only": 3, "v1.0 b/far": 4}.items():
        put(tmp_path / f"{name}.py", b"import headrace\npipe = headrace.Pipeline(range(%d))" % items)
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setattr(sys, "path", list(sys.path))
    for path, items in {"../up.py": 2, tmp_path / "v1.0 b/far.py": 4}.items():
        assert result("bench", f"{path}:pipe")["runs"][0]["items"] == items
    assert "no such file" in refusal("bench", "../only.py:pipe")


def test_bench_says_what_it_skipped(tmp_path):
    put(image_folder(tmp_path) / "cat/bad.png", b"")
    command = "bench", tmp_path, "--seconds", 0, "--workers", 0, "--batch", 16
    line = refusal(*command)
    assert "bad.png" in line and "--skip-bad" in line and "on_error" not in line
    (note,) = result(*command, "--skip-bad")["notes"]
    assert "left out 1 bad record" in note and "bad.png" in note
