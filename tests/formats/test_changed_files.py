"""A source reads each file as it first found it, and a state knows its data."""

import datetime
import gzip
import io
import json
import os
import pickle
import shutil
import subprocess
import sys
import tarfile
import time
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
from watching import eventually

import headrace as hr
from headrace import formats

COUNT = 40


def text(version):
    return "".join(f"line {n:03} of version {version}\n" for n in range(COUNT)).encode()


def write_text(path, version):
    path.write_bytes(text(version))


def write_tar(path, version):
    with tarfile.open(path, "w") as archive:
        for n, line in enumerate(text(version).splitlines()):
            (member := tarfile.TarInfo(f"{n}.txt")).size = len(line)
            archive.addfile(member, io.BytesIO(line))


def write_records(path, version):
    with formats.TFRecordWriter(path) as writer:
        for line in text(version).splitlines():
            writer.write(line)


def write_lmdb(path, version):
    with formats.DatumWriter(folder := path.with_name("lmdb")) as writer:
        for n in range(COUNT):
            writer.write(np.full((2, 2, 1), version, np.uint8), n)
    shutil.move(folder / "data.mdb", path)
    shutil.rmtree(folder)


def hdf5(**options):
    def write(path, version):
        with h5py.File(path, "w") as file:
            file.create_dataset("x", data=np.arange(COUNT) + version, **options)

    return write, lambda path: formats.HDF5(path, "x")


class Own(formats.Source):
    def __init__(self, path):
        self.path = path

    def __len__(self):
        return COUNT

    def locate(self, ids):
        return [formats.Extent(self.path, 22 * n, 22) for n in ids.tolist()]

    def parse(self, records, ids):
        return list(records)


KINDS = {
    "lines": (write_text, formats.TextLines),
    "gzip": (lambda path, version: path.write_bytes(gzip.compress(text(version), 0)), formats.TextLines),
    "fixed": (write_text, lambda path: formats.FixedLength(path, 22)),
    "tar": (write_tar, formats.Tar),
    "tfrecord": (write_records, formats.TFRecord),
    "lmdb": (write_lmdb, formats.Datums),
    "hdf5": hdf5(),
    "hdf5 gzip": hdf5(chunks=(8,), compression="gzip", compression_opts=0),
    "hdf5 lzf": hdf5(chunks=(8,), compression="lzf"),
    "files": (write_text, formats.Files),
    "long files": (lambda path, version: path.write_bytes(text(version) * 5000), formats.Files),
    "images": (write_text, lambda path: formats.ImageFolder(path.parent.parent)),
    "own": (write_text, Own),
}


def made(folder, kind, version):
    (path := folder / "cat/data.png").parent.mkdir(parents=True, exist_ok=True)
    KINDS[kind][0](path, version)
    return path


def rewrite_with_the_old_date(path, new):
    before = path.stat()
    path.write_bytes(new.read_bytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def swap_folders(path, new):
    shutil.rmtree(path.parent)
    new.parent.rename(path.parent)


CHANGES = {
    "renamed over": lambda path, new: new.replace(path),
    "rewritten": lambda path, new: path.write_bytes(new.read_bytes()),
    "rewritten with the old date": rewrite_with_the_old_date,
    "grown": lambda path, new: path.write_bytes(b"\n" + new.read_bytes()),
    "cut": lambda path, new: os.truncate(path, path.stat().st_size - 3),
    "folders swapped": swap_folders,
}


def read(source, **options):
    with hr.Pipeline(source).open(**{"workers": 0, **options}) as run:
        return [pickle.dumps(sample) for sample in run]


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_changed_file_is_an_error(tmp_path, kind, change):
    path, new = made(tmp_path / "old", kind, 1), made(tmp_path / "new", kind, 2)
    source = KINDS[kind][1](path)
    assert read(source)
    CHANGES[change](path, new)
    with pytest.raises(hr.Error, match=r"data\.png has changed"):
        read(source)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_worker_knows_the_version_that_its_parent_found(tmp_path, kind, pool):
    path, new = made(tmp_path / "old", kind, 1), made(tmp_path / "new", kind, 2)
    source = KINDS[kind][1](path)
    assert read(source)
    new.replace(path)
    with (
        pytest.raises(hr.Error, match=r"data\.png has changed"),
        hr.Pipeline(source, on="process").open(workers=pool) as run,
    ):
        next(run)


@pytest.mark.parametrize("kind", KINDS)
def test_new_permissions_and_links_are_no_change(tmp_path, kind):
    before = read(source := KINDS[kind][1](path := made(tmp_path / "data", kind, 1)))
    path.chmod(0o400)
    assert read(source) == before
    os.link(path, tmp_path / "backup")
    assert read(source) == before


def test_only_the_changed_files_are_lost_among_thousands(tmp_path):
    for n in range(5000):
        (tmp_path / f"{n:04}").write_bytes(b"a\nb\n")
    files, lines = formats.Files(tmp_path), formats.TextLines(f"{tmp_path}/00*")
    assert (len(files), len(lines)) == (5000, 200)
    for name in ("0007", "4999"):
        (tmp_path / name).write_bytes(b"c\nd\n")
    for source in files, lines:
        with hr.Pipeline(source).shuffle().open(on_error="skip") as run:
            found = list(run)
            assert len(found) == len(source) - 2 and all("has changed" in str(e) for e in run.errors)
        assert {item["data"] if source is files else item for item in found} <= {b"a\nb\n", "a", "b"}


def state_of(source):
    with hr.Pipeline(source).open(workers=0) as run:
        next(run)
        return json.loads(json.dumps(run.state_dict()))


@dataclass
class Row:
    path: Path
    label: int


def check_refused(first, other):
    state = state_of(first())
    assert read(first(), state=state) == read(first())[1:]
    with pytest.raises(ValueError, match="does not fit"):
        read(other(), state=state)
    with pytest.raises(ValueError, match="does not fit"):
        hr.Loader(hr.Pipeline(other()), output="numpy").load_state_dict(
            {"version": 1, "epoch": 0, "run": state}
        )


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "own"])
def test_a_state_is_refused_on_files_of_the_same_size(tmp_path, kind):
    first, other = (made(tmp_path / str(version), kind, version) for version in (1, 2))
    check_refused(lambda: KINDS[kind][1](first), lambda: KINDS[kind][1](other))


@pytest.mark.parametrize(
    "make",
    [
        lambda order: [f"{n}.jpg" for n in order],
        lambda order: tuple({"path": f"/data/{n}/frames.npy", "label": 0} for n in order),
        lambda order: [Row(Path("/data/a.jpg"), n) for n in order],
        lambda order: [(np.full((3, 3), n / 7), b"") for n in order],
        lambda order: order,
        lambda order: np.array(order).astype("U4"),
        lambda order: formats.Arrays(x=np.zeros((len(order), 5, 5)), y=np.array(order)),
        lambda order: formats.Arrays(x=np.array(order)[:, None, None] * np.ones((5, 5), "f2")),
    ],
)
def test_a_state_is_refused_on_other_items_and_a_released_one_is_not(make):
    check_refused(lambda: make(range(1000)), lambda: make(range(999, -1, -1)))
    del (released := state_of(make(range(1000))))["contents"]
    assert read(make(range(1000)), state=released) == read(make(range(1000)))[1:]


def test_a_state_is_refused_on_a_mix_of_other_lists():
    def mixed(names):
        return hr.mix([hr.Pipeline(range(9)), hr.Pipeline(names)], [1, 1])

    with mixed(["a", "b"]).open(workers=0) as run:
        state = run.state_dict()
    with pytest.raises(ValueError, match="other data"), mixed(["b", "a"]).open(state=state) as run:
        next(run)


@pytest.mark.parametrize("root", ["/scratch/job2/photos", "s3://bucket/photos", "https://example.com"])
def test_a_list_of_paths_may_move_to_another_folder(root):
    def listing(folder):
        return [(f"{folder}/class{n % 3}/{n}.jpg", n % 3, object()) for n in range(100)]

    with hr.Pipeline(listing(root)).open(workers=0, state=state_of(listing("/data"))) as run:
        assert next(run)[0] == f"{root}/class1/1.jpg"


@pytest.mark.parametrize("kind", ["lines", "files", "images"])
def test_new_permissions_excuse_no_later_write(tmp_path, kind):
    path, new = made(tmp_path / "old", kind, 1), made(tmp_path / "new", kind, 2)
    before = read(source := KINDS[kind][1](path))
    for mode in 0o600, 0o644, 0o640:
        path.chmod(mode)
        assert read(source) == before
        source = pickle.loads(pickle.dumps(source))
    rewrite_with_the_old_date(path, new)
    with pytest.raises(hr.Error, match=r"data\.png has changed"):
        read(source)


def test_a_source_of_ones_own_is_held_to_its_files_from_the_start_of_a_run(tmp_path, pool):
    path, new = made(tmp_path / "old", "own", 1), made(tmp_path / "new", "own", 2)
    pipe = hr.Pipeline(Own(path), on="process")
    with pipe.open(workers=pool) as run:
        assert b"".join(run) == text(1)
    new.replace(path)  # Only workers have read it.
    with pytest.raises(hr.Error, match=r"data\.png has changed"), pipe.open(workers=pool) as run:
        next(run)


def test_a_source_of_ones_own_is_held_to_its_data_files_before_it_reads_them(tmp_path):
    class Whole(Own):
        def locate(self, ids):
            return [formats.Extent(self.path)] * len(ids)

        def data_files(self):
            return paths

    paths = images(tmp_path, 100)
    source = Whole(paths[0])
    assert read(source)
    paths[1].write_bytes(b"other")
    with pytest.raises(hr.Error, match=r"0001\.png has changed"):
        source.read([formats.Extent(paths[1])])


def test_a_disk_cache_takes_nothing_from_a_file_that_is_newer_than_its_name(tmp_path):
    (folder := tmp_path / "data/cat").mkdir(parents=True)
    for n in range(2500):
        (folder / f"{n:04}.png").write_bytes(b"old")
    with hr.Pipeline(formats.ImageFolder(folder.parent)).cache(tmp_path / "cache").open(workers=0) as run:
        next(run)
        (folder / "2498.png").write_bytes(b"new")
        with pytest.raises(hr.Error, match=r"2498\.png has changed"):
            list(run)


class Counted(Own):
    def __getstate__(self):
        with open(f"{self.path}.sent", "a") as file:
            file.write("x")
        return vars(self)


def test_reading_a_source_of_ones_own_is_no_reason_to_send_it_again(tmp_path, pool):
    source = Counted(path := made(tmp_path, "own", 1))
    with hr.Loader(hr.Pipeline(source, on="process"), output="numpy", workers=pool) as loader:
        assert b"".join(loader) == text(1)
        sent = Path(f"{path}.sent").read_text()
        for epoch in range(3):
            other = made(tmp_path / str(epoch), "own", 2)
            assert source.read([formats.Extent(other)]) == [text(2)]
            assert b"".join(loader) == text(1)
    assert Path(f"{path}.sent").read_text() == sent


def test_nor_is_a_workers_look_at_its_own_process(tmp_path, pool):
    def look(sample):  # As a worker does by itself, after any import.
        Path("/proc/self/maps").read_bytes()
        Path(tmp_path, f"{time.time_ns()}.call").touch()
        return sample

    pipe = hr.Pipeline(Counted(path := made(tmp_path, "own", 1)), on="process").map(look)
    with hr.Loader(pipe, output="numpy", workers=pool) as loader:
        calls, sent = len(list(loader)), Path(f"{path}.sent").read_text()
        eventually(lambda: len(list(tmp_path.glob("*.call"))) > calls)
        assert b"".join(loader) == text(1)
    assert Path(f"{path}.sent").read_text() == sent


@pytest.mark.parametrize("wrap", [list, np.array, lambda items: formats.Arrays(x=np.array(items))])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_loaders_state_knows_the_data_of_its_own_epoch(wrap, workers):
    def loader_of(data):
        return hr.Loader(hr.Pipeline(data).batch(4), output="numpy", workers=workers)

    items = np.arange(COUNT)
    data = formats.Arrays(x=items) if isinstance(wrap(items), formats.Arrays) else (items := wrap(items))
    with loader_of(data) as loader:
        list(loader)
        items[:] = list(range(COUNT, 0, -1))
        next(batches := iter(loader))
        state, rest = loader.state_dict(), repr(list(batches))
    with loader_of(wrap(range(COUNT, 0, -1))) as loader:
        loader.load_state_dict(state)
        assert repr(list(loader)) == rest
    with pytest.raises(ValueError, match="other data"):
        loader_of(wrap(range(COUNT))).load_state_dict(state)


class Clip:
    def __init__(self, name):
        self.name, self.frames, self._address = name, None, id(self)


class Slotted:
    __slots__ = ("number",)

    def __init__(self, number):
        self.number = number


ITEMS = {
    "objects": lambda n: Clip(f"{n}.mp4"),
    "slots": Slotted,
    "namespaces": lambda n: SimpleNamespace(label=n),
    "dates": lambda n: datetime.date.fromordinal(n + 1),
    "NumPy's times": lambda n: (np.timedelta64(n, "D"), np.datetime64("NaT"), np.longdouble(1)),
    "complex numbers": lambda n: np.full(3, n * 1j),
    "bools": lambda n: np.bool_(n < 50),
    "numbered keys": lambda n: {0: n, None: range(10**30)},
    "wide records": lambda n: {f"a{k}": 0 for k in range(20)} | {"text": str(n)},
    "long prompts": lambda n: "Answer the question. " * 100 + str(n),
    "one-hot rows": lambda n: np.arange(1000) == n + 2,
    "bfloat16": lambda n: pytest.importorskip("torch").tensor([n]).bfloat16(),
}


@pytest.mark.parametrize("kind", ITEMS)
def test_a_state_tells_items_of_any_usual_kind_apart(kind):
    def items(order):
        return list(map(ITEMS[kind], order))

    state = state_of(items(range(100)))
    assert state_of(items(range(100))) == state
    with pytest.raises(ValueError, match="other data"):
        read(items(range(99, -1, -1)), state=state)


def test_what_an_item_fills_in_as_it_is_used_is_no_other_data():
    state = state_of(clips := [Clip("a"), Clip("b")])
    clips[0].frames = np.ones(3)
    assert state_of(clips) == state


def test_a_dataset_is_not_asked_for_attributes_that_it_lacks():
    class Columns:
        def __getattr__(self, name):
            return object.__getattribute__(self, name) if name.startswith("__") else {"label": [0, 1]}[name]

        def __len__(self):
            return 2

        def __getitem__(self, index):
            return index

    assert "contents" not in state_of(Columns())


def test_a_state_is_refused_on_other_files_behind_hdf5_links(tmp_path):
    def linked(version):
        path = made(tmp_path / str(version), "hdf5", version)
        with h5py.File(links := path.with_name("links.h5"), "w") as file:
            file["x"] = h5py.ExternalLink(path.name, "x")
        return formats.HDF5(links, "x")

    check_refused(lambda: linked(1), lambda: linked(2))


def test_contents_are_the_same_in_any_container_and_process(tmp_path):
    rows = np.arange(300, dtype="f4").reshape(100, 3)
    np.save(tmp_path / "rows.npy", rows)
    forms = [rows, np.load(tmp_path / "rows.npy", "r"), np.asfortranarray(rows), rows.astype(">f8"), [*rows]]
    assert len({state_of(form)["contents"] for form in forms}) == 1
    items = "[{key: (n, {'a', 'b', 'c'}) for key in {'x', 'y', 'z', n}} for n in range(9)]"
    code = f"import headrace as hr; print(hr.Loader(hr.Pipeline({items}), output='numpy').state_dict())"
    runs = (
        subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    )
    assert b"contents" in next(iter(outputs := set(runs))) and len(outputs) == 1


def move_link(path, new):
    path.unlink()
    path.symlink_to(new)


LISTERS = {
    "folder": formats.ImageFolder,
    "list": lambda root: formats.ImageList(root / "list.txt"),
    "files": lambda root: formats.Files(f"{root}/*/*.png"),
}


def images(root, count):
    (root / "cat").mkdir(parents=True)
    for path in (paths := [root / f"cat/{n:04}.png" for n in range(count)]):
        path.write_bytes(b"first")
    (root / "list.txt").write_text("".join(f"{path} 0\n" for path in paths))
    return paths


@pytest.mark.parametrize("on", ["thread", "process"])
@pytest.mark.parametrize("lister", LISTERS)
@pytest.mark.parametrize("kernel_files", [1, 10**6])
def test_an_unread_image_is_held_to_its_version_when_it_was_listed(
    tmp_path, pool, monkeypatch, on, lister, kernel_files
):
    monkeypatch.setattr("headrace.formats.storage.statuses._KERNEL_FILES", kernel_files)
    paths, others = images(tmp_path / "data", 200), images(tmp_path / "other", 200)
    os.utime(paths[3], (2**32, 2**32))
    os.utime(paths[4], (-5, -5))
    source = LISTERS[lister](tmp_path / "data")
    assert len(source) == 200
    paths[3].chmod(0o600)
    os.link(paths[5], tmp_path / "backup")
    changes = [move_link, *(change for change in CHANGES.values() if change is not swap_folders)]
    for at, change in enumerate(changes, 101):
        others[at].write_bytes(b"other")
        change(paths[at], others[at])
    with hr.Pipeline(source, on=on).open(workers=pool, on_error="skip") as run:
        assert [sample.get("image") or sample["data"] for sample in run] == [b"first"] * 194
        assert [f"{at:04}.png has changed" in str(e) for at, e in enumerate(run.errors, 101)] == [True] * 6


@pytest.mark.parametrize("lister", LISTERS)
def test_a_swapped_symlink_above_unread_images_is_an_error(tmp_path, lister):
    for version in "12":
        images(tmp_path / version, 3)
        (tmp_path / version / "list.txt").write_text("cat/0000.png 0\ncat/0001.png 0\ncat/0002.png 0\n")
        time.sleep(0.02)  # Without inode numbers, only the dates tell the two versions apart.
    (latest := tmp_path / "latest").symlink_to("1")
    source = LISTERS[lister](latest)
    assert len(source) == 3
    move_link(latest, "2")
    with pytest.raises(hr.Error, match=r"0001\.png has changed"):
        source[1]


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_files_stamp_stays_until_it_changes(tmp_path, kind, change):
    path, new = made(tmp_path / "old", kind, 1), made(tmp_path / "new", kind, 2)
    path.chmod(0o640)
    source = KINDS[kind][1](path)
    paths, stamps, modes, groups, files_of = source._file_stamps()
    assert ([*paths], [*modes], [*groups]) == ([str(path)], [0o640], [path.stat().st_gid])
    assert kind == "lmdb" or not files_of(np.arange(len(source))).any()
    assert KINDS[kind][1](path)._file_stamps().stamps == stamps
    CHANGES[change](path, new)
    assert source._file_stamps().stamps != stamps


def test_a_tables_stamp_changes_with_its_labels_alone(tmp_path):
    def stamp(label):
        (tmp_path / "list.txt").write_text(f"cat/0000.png {label}\n")
        return LISTERS["list"](tmp_path)._file_stamps().stamps[-1]

    images(tmp_path, 1)
    assert stamp(1) == stamp(1) != stamp(2) and stamp("/a/x") != stamp("/b/x")


class Backwards(formats.ImageFolder):
    def locate(self, ids):
        return super().locate(len(self) - 1 - ids)


@pytest.mark.parametrize(
    "lister", [*LISTERS.values(), Backwards, lambda root: formats.TextLines(f"{root}/cat")]
)
def test_stamps_name_the_samples_of_a_changed_file(tmp_path, monkeypatch, lister):
    paths = images(tmp_path, 300)
    before = lister(tmp_path)._file_stamps()
    paths[250].write_bytes(b"other")
    monkeypatch.setattr("headrace.formats.storage.statuses._KERNEL_FILES", 1)
    monkeypatch.setattr("headrace.formats.storage.statuses._SLOW_SECONDS", 0)
    monkeypatch.setattr("headrace.formats.access._FILES_AT_ONCE", 200)
    monkeypatch.setattr("headrace.formats.source._LOCATED_AT_ONCE", 70)
    after = lister(tmp_path)._file_stamps()
    changed = (before.stamps != after.stamps)[after.files_of(np.arange(300))]
    assert np.flatnonzero(changed).tolist() == [49 if lister is Backwards else 250]
    assert np.array_equal([before.modes, before.groups], [after.modes, after.groups])


def test_a_file_of_over_4_gib_is_read_rightly_and_held(tmp_path):
    with open(path := tmp_path / "sparse", "wb") as file:
        file.seek(2**32)
        file.write(b"the end of it")
    source = formats.Files(path)
    assert len(source) == 1
    extents = [
        formats.Extent(path, 2**32 + 4, 3),
        formats.Extent(path, 2**32 + 8),
        formats.Extent(path, 0, 2),
    ]
    assert source.read(extents) == [b"end", b"of it", b"\0\0"]
    os.truncate(path, 2**32 + 12)
    with pytest.raises(hr.Error, match="sparse has changed"):
        source.read(extents[:1])


def test_a_file_that_was_missing_when_it_was_measured_does_not_come_out_empty(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/link").symlink_to(tmp_path / "target")
    assert len(source := formats.Files(tmp_path / "data")) == 1
    (tmp_path / "target").write_bytes(b"late")
    assert source[0]["data"] == b"late"


def test_a_state_is_refused_on_a_database_that_only_starts_alike(tmp_path):
    for version in 1, 2:
        with formats.DatumWriter(tmp_path / str(version)) as writer:
            for n in range(8):
                writer.write(np.full((256, 256, 3), n * version, np.uint8), n)
    check_refused(lambda: formats.Datums(tmp_path / "1"), lambda: formats.Datums(tmp_path / "2"))
