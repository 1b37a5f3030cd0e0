import os
import pickle
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import headrace as hr
from headrace.formats import Arrays, Extent, Files, ImageFolder, ImageList


def make(folder, *names):
    """Files that each hold their own name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(os.fsencode(name))
    return folder


def images(source):
    return [(os.fsdecode(sample["image"]), sample["label"]) for sample in source]


def contents(files):
    return [os.fsdecode(sample["data"]) for sample in Files(files)]


def test_image_folder_has_torchvisions_order(tmp_path):
    expected = [
        ("Zebra/1.PNG", 0),
        ("cat/10.jpg", 1),
        ("cat/9.JPEG", 1),
        ("cat/z.webp", 1),
        ("cat/a/1.jpg", 1),
        ("cat/a b/1.jpg", 1),
        ("cat/a/b/1.jpg", 1),
        ("cat 2/é.jpg", 2),
        ("eel/1.jpg", 4),
    ]
    source = ImageFolder(make(tmp_path, *[name for name, _ in reversed(expected)], "dog/notes.txt"))
    assert source.classes == ["Zebra", "cat", "cat 2", "dog", "eel"]
    assert images(source) == expected
    ids = np.array([8, 0])
    columns = source.parse(source.read(source.locate(ids)), ids)
    assert columns == {"image": [b"eel/1.jpg", b"Zebra/1.PNG"], "label": [4, 0]}
    assert type(columns["label"][0]) is int


def test_image_folder_passes_over_litter(tmp_path, caplog):
    make(tmp_path, "cat/1.jpg", "cat/._1.jpg", "cat/Thumbs.db", "cat/.ipynb_checkpoints/1.jpg", "cat/1.xml")
    source = ImageFolder(make(tmp_path, "__MACOSX/cat/1.jpg", ".cache/1.jpg", ".DS_Store", "README"))
    assert (source.classes, images(source), caplog.text) == (["cat"], [("cat/1.jpg", 0)], "")


def test_image_folder_follows_symlinks_but_not_cycles(tmp_path):
    root = make(tmp_path, "root/cat/1.jpg", "other/2.jpg") / "root"
    links = {"dog": "../other", "eel": "../other", "cat/2.jpg": "../../other/2.jpg", "eel/3.jpg": "absent"}
    for name, target in {**links, "cat/up": "..", "cat/here": ".", "cat/loop": "loop"}.items():
        (root / name).symlink_to(target)
    source = ImageFolder(root)
    names = ["cat/1.jpg", "cat/2.jpg", "dog/2.jpg", "dog/3.jpg", "eel/2.jpg", "eel/3.jpg"]
    assert [source.key(index) for index in range(len(source))] == [f"{root}/{name}" for name in names]
    assert source[4] == {"image": b"other/2.jpg", "label": 2}
    assert source.fingerprint()
    with pytest.raises(FileNotFoundError, match=r"eel/3\.jpg"):
        source[-1]


def test_image_folder_warns_of_images_beside_the_classes(tmp_path, caplog):
    assert images(ImageFolder(make(tmp_path, "cat/1.jpg", "stray.png"))) == [("cat/1.jpg", 0)]
    assert [(record.name, record.levelname) for record in caplog.records] == [("headrace", "WARNING")]
    assert "stray.png" in caplog.text


@pytest.mark.parametrize(
    ("names", "message"),
    [([], "no images"), (["cat/1.txt"], "no images"), (["1.jpg", "labels/1.txt"], "Files, or ImageList")],
)
def test_image_folder_needs_images_in_classes(tmp_path, names, message):
    with pytest.raises(hr.FormatError, match=message):
        len(ImageFolder(make(tmp_path, *names)))


def test_files_have_their_paths_and_lengths(tmp_path):
    source = Files(make(tmp_path, "a.bin"))
    (tmp_path / "empty").touch()
    assert source.long_reads
    assert source.locate(np.arange(2)) == [
        Extent(f"{tmp_path}/a.bin", 0, 5),
        Extent(f"{tmp_path}/empty", 0, 0),
    ]
    assert list(source) == [
        {"path": f"{tmp_path}/a.bin", "data": b"a.bin"},
        {"path": f"{tmp_path}/empty", "data": b""},
    ]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (".", ["a1.txt", "a[1].txt", "b.bin", "d[x]/c.txt", "d[x]/e/f.txt"]),
        ("**", ["a1.txt", "a[1].txt", "b.bin", "d[x]/c.txt", "d[x]/e/f.txt"]),
        ("**/*.txt", ["a1.txt", "a[1].txt", "d[x]/c.txt", "d[x]/e/f.txt"]),
        ("*", ["a1.txt", "a[1].txt", "b.bin"]),
        ("a[1].txt", ["a[1].txt"]),
        ("a[0-9].txt", ["a1.txt"]),
        ("d[x]/*.txt", ["d[x]/c.txt"]),
        ("*/?/*", ["d[x]/e/f.txt"]),
        (".hidden/g.txt", [".hidden/g.txt"]),
        (["b.bin", Path("d[x]/e"), "a?.txt", "b.bin"], ["b.bin", "d[x]/e/f.txt", "a1.txt", "b.bin"]),
        ({"b.bin", "a1.txt", "a[1].txt"}, ["a1.txt", "a[1].txt", "b.bin"]),
    ],
)
def test_files_expand(tmp_path, monkeypatch, files, expected):
    names = ["b.bin", "a[1].txt", "a1.txt", "d[x]/e/f.txt", "d[x]/c.txt", ".hidden/g.txt", "Thumbs.db"]
    monkeypatch.chdir(make(tmp_path / "[run]", *names))
    Path("d[x]/up").symlink_to("..")
    assert contents(files) == expected


def test_dot_dot_after_a_symlink_goes_where_the_system_goes(tmp_path):
    make(tmp_path, "far/inner/a", "far/b", "b")
    (tmp_path / "link").symlink_to("far/inner")
    assert contents(tmp_path / "link/../b") == ["far/b"]


@pytest.mark.parametrize("name", ["absent", "*.absent", "absent/**/*", "empty"])
def test_files_must_each_match_something(tmp_path, name):
    (make(tmp_path, "a") / "empty").mkdir()
    with pytest.raises(FileNotFoundError, match=re.escape(name)):
        len(Files([tmp_path / "a", tmp_path / name]))


@pytest.mark.parametrize("kind", [ImageFolder, Files])
class TestFolderSources:
    def test_listing_waits_for_first_use_and_is_kept(self, tmp_path, kind):
        source = kind(tmp_path / "data")
        assert repr(source) == f"{kind.__name__}('{tmp_path}/data')"
        with pytest.raises(FileNotFoundError):
            len(source)
        make(tmp_path, "data/cat/1.jpg")
        assert len(source) == 1
        make(tmp_path, "data/cat/2.jpg")
        assert len(source) == len(pickle.loads(pickle.dumps(source))) == 1

    def test_the_listing_travels_out_of_band(self, tmp_path, kind):
        source, buffers = kind(make(tmp_path, *[f"cat/{index:09}.jpg" for index in range(500)])), []
        len(source)
        pickled = pickle.dumps(source, 5, buffer_callback=buffers.append)
        assert len(pickled) < 2000
        assert list(pickle.loads(pickled, buffers=[bytes(buffer) for buffer in buffers])) == list(source)

    @pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
    def test_a_name_need_not_be_utf8(self, tmp_path, kind):
        source = kind(make(tmp_path, os.fsdecode(b"caf\xe9/\xff.jpg")))
        assert b"caf\xe9/\xff.jpg" in source[0].values()
        assert source.fingerprint()

    def test_the_fingerprint_follows_the_data(self, tmp_path, kind):
        data = make(tmp_path / "data", "cat/1.jpg", "dog/2.jpg")
        moved, renamed, resized = (shutil.copytree(data, tmp_path / name) for name in ("a/b", "c", "d"))
        (renamed / "dog/2.jpg").rename(renamed / "dog/3.jpg")
        (resized / "dog/2.jpg").write_bytes(b"")
        pinned = {ImageFolder: "37549e9d65113bfb", Files: "c3d5d1bd58c6187a"}[
            kind
        ]  # Saved states hold these.
        assert kind(data).fingerprint() == kind(moved).fingerprint() == pinned
        assert pinned not in (kind(renamed).fingerprint(), kind(resized).fingerprint())


def test_relative_paths_survive_a_change_of_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(make(tmp_path, "data/cat/1.jpg"))
    Path("list.txt").write_text("cat/1.jpg 0\n")
    sources = [ImageFolder("data"), ImageList("list.txt", "data"), Files("data/*/*.jpg")]
    monkeypatch.chdir("data/cat")
    assert all(b"data/cat/1.jpg" in source[0].values() for source in sources)


@pytest.mark.parametrize("kind", [ImageFolder, ImageList, Files])
@pytest.mark.parametrize("argument", [None, 3, "", [], [None]])
def test_a_bad_path_argument_is_refused_at_once(kind, argument):
    with pytest.raises(ValueError, match="path"):
        kind(argument)


def test_arrays_give_a_row_of_each():
    x = np.arange(6, dtype=np.float32).reshape(3, 2)
    source = Arrays(x=x, label=[7, 8, 9], name=np.array(["a", "bb", "c"]), raw=[b"\0", b"a\0", b""])
    columns = source.parse((), np.array([1, 0]))
    np.testing.assert_array_equal(columns.pop("x"), x[[1, 0]], strict=True)
    np.testing.assert_array_equal(columns.pop("label"), np.array([8, 7]), strict=True)
    assert columns == {"name": ["bb", "a"], "raw": [b"a\0", b"\0"]}
    assert [sample["label"] for sample in source] == [7, 8, 9]
    assert repr(source).startswith("Arrays(x=float32[3, 2], label=int64[3]")


def test_arrays_give_copies():
    x, ragged = np.zeros((2, 2)), np.array([np.zeros(1), np.zeros(2)], object)
    for row in Arrays(x=x, ragged=ragged)[1].values():
        row += 1
    assert not x.any() and not ragged[1].any()


def test_a_memmap_is_not_loaded(tmp_path):
    mapped = np.memmap(tmp_path / "x", np.uint8, "w+", shape=(4, 2))
    source = Arrays(x=mapped)
    mapped[2] = 5
    row = source[2]["x"]
    assert type(row) is np.ndarray and row.tolist() == [5, 5]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({}, "at least one"),
        ({"x": np.zeros((3, 2)), "y": [1, 2]}, "x is (3, 2), y is (2,)"),
        ({"x": 3}, "x is ()"),
        ({"x": [[1], [1, 2]]}, "x cannot be made into an array"),
    ],
)
def test_arrays_must_have_rows_in_step(arrays, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        Arrays(**arrays)


def test_the_fingerprint_of_arrays_is_their_names_shapes_and_types():
    x = np.zeros((3, 2), np.float32)
    assert (
        Arrays(x=x, y=[1, 2, 3]).fingerprint() == Arrays(y=[0, 0, 0], x=x).fingerprint() == "35949602055fb473"
    )
    others = [Arrays(x=x), Arrays(y=x), Arrays(x=x[:, 0]), Arrays(x=x.astype(int))]
    assert len({source.fingerprint() for source in others}) == 4


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("s-{008..010}.tar", ["s-008.tar", "s-009.tar", "s-010.tar"]),
        ("{9..11}", ["9", "10", "11"]),
        ("{4..0..2}", ["4", "2", "0"]),
        ("{val,train}/{0..1}", ["val/0", "val/1", "train/0", "train/1"]),
        ("{b,a}/*.x", ["b/1.x", "b/2.x", "a/1.x"]),
        ("{0..1}", ["{0..1}"]),
        ("lr={1,2}/*", ["lr={1,2}/a"]),
        ("lr={1,2}/{0..1}", ["lr={1,2}/0", "lr={1,2}/1"]),
    ],
)
def test_braces_expand_as_in_a_shell_unless_a_name_has_them(tmp_path, pattern, names):
    assert contents(f"{make(tmp_path, *names, 's-011.tar', '1')}/{pattern}") == names


def test_a_gap_in_a_brace_range_is_named_and_a_vast_one_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="s-01"):
        contents(f"{make(tmp_path, 's-00', 's-02')}/s-{{00..02}}")
    with pytest.raises(ValueError, match="limit of 1,000,000"):
        contents(f"{tmp_path}/{{0..99999999999}}")
