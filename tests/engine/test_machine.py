"""A machine that is short of something gives one clear error, which never counts against a sample."""

import errno
import gzip
import os
import stat
import struct
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from running import collect
from watching import output_of

import headrace as hr
from headrace import caffe, formats
from headrace.cli import main

WRITES = {
    "TFRecordWriter": "writer.write(noise.tobytes())",
    "HDF5Writer": "writer.write({'x': noise[None], 'text': ['some words' * 100]})",
    "DatumWriter": "writer.write(noise, 0)",
}
PRELUDE = """
import errno, gc, os, resource
import numpy as np
import headrace as hr
from headrace import formats

noise = np.random.default_rng(0).integers(0, 256, (100, 1000), np.uint8)

def limit(kind, value):
    resource.setrlimit(kind, (value, resource.getrlimit(kind)[1]))
"""


def program(code):
    return PRELUDE + textwrap.dedent(code)


@pytest.fixture
def on_a_small_disk(tmp_path):
    """Runs a program whose working directory, `disk`, is a file system of 2 MB, and gives its words."""
    (disk := tmp_path / "disk").mkdir()
    mount = f'mount -t tmpfs -o size=2m tmpfs {disk} && cd {disk} && exec "$@"'
    prefix = ["env", "unshare", "-rm", "sh", "-c", mount, "sh"]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("no mount namespace can be made here")

    def run(code, **variables):
        command = [*prefix, sys.executable, "-c", program(code)]
        done = subprocess.run(
            command, capture_output=True, text=True, env=os.environ | variables, timeout=120
        )
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.split()

    return run


@pytest.mark.slow
@pytest.mark.parametrize("kind", WRITES)
def test_a_writer_on_a_full_disk_names_its_path_and_leaves_nothing(tmp_path, on_a_small_disk, kind):
    code = f"""
        def fails(count):
            try:
                with formats.{kind}("out") as writer:
                    for _ in range(count):
                        {WRITES[kind]}
            except OSError as error:
                print(errno.errorcode[error.errno], error.filename, *os.listdir())
            gc.collect()

        fails(25)  # Some notice only as they close.
        fails(400)
        with formats.{kind}("out") as writer:
            {WRITES[kind]}
        print(*os.listdir())
    """
    assert on_a_small_disk(code) == ["ENOSPC", str(tmp_path / "disk/out")] * 2 + ["out"]


@pytest.mark.slow
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_an_hdf5_writer_survives_running_out_of_room_at_any_byte(tmp_path, compression):
    code = f"""
        os.chdir({str(tmp_path)!r})
        ragged = [noise[0, :length] for length in range(20)]
        block = {{"x": noise[:20], "text": ["some words" * 300] * 20, "ragged": ragged}}
        outcomes = set()
        for room in [0, *np.random.default_rng(0).integers(1, 1_500_000, 60).tolist()]:
            limit(resource.RLIMIT_FSIZE, room)
            try:
                with formats.HDF5Writer("out", {compression!r}) as writer:
                    for _ in range(10):
                        writer.write(block)
            except OSError as error:
                assert error.filename == os.path.abspath("out") and os.listdir() == ["script.py"]
                outcomes.add(errno.errorcode[error.errno])
            else:
                assert [row["text"] for row in formats.HDF5("out", ["text"])] == block["text"] * 10
                os.remove("out")
                outcomes.add("whole")
        print(*sorted(outcomes))
    """
    assert output_of(tmp_path, program(code)) == "EFBIG whole\n"


@pytest.mark.slow
def test_an_hdf5_writer_may_be_open_at_a_fork_and_at_exit(tmp_path):
    code = f"""
        import logging, sys, warnings
        warnings.simplefilter("ignore")
        logging.disable()
        os.chdir({str(tmp_path)!r})
        writer, forgotten = formats.HDF5Writer("out"), formats.HDF5Writer("forgotten")
        writer.write({{"x": [1, 2]}})
        forgotten.write({{"x": noise}})
        wait, go = os.pipe()
        if not (child := os.fork()):
            os.read(wait, 1)
            sys.exit()
        writer.write({{"x": [3]}})
        writer.close()
        os.write(go, b"!")
        print(os.waitpid(child, 0)[1], *(row["x"] for row in formats.HDF5("out", ["x"])))
    """
    assert output_of(tmp_path, program(code)) == "0 1 2 3\n"
    assert sorted(os.listdir(tmp_path)) == ["out", "script.py"]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["range(100)", "lambda: range(100)"], ids=["by sample", "recorded"])
def test_a_cache_on_a_full_disk_ends_the_run_and_keeps_nothing_torn(tmp_path, on_a_small_disk, source):
    code = f"""
        for size in (100_000, 30_000):
            pipe = hr.Pipeline({source}).map(lambda _, size=size: bytes(size), on="thread").cache("cache")
            try:
                with pipe.open(on_error="skip") as run:
                    list(run)
            except OSError as error:
                print(errno.errorcode[error.errno], os.path.dirname(error.filename), len(run.errors))
        print(*(name for _, _, names in os.walk("cache") for name in names))
    """
    assert on_a_small_disk(code) == ["ENOSPC", str(tmp_path / "disk/cache"), "0"] * 2


@pytest.mark.slow
def test_a_full_tmpdir_is_no_bad_sample(tmp_path, on_a_small_disk):
    (tmp_path / "lines.gz").write_bytes(gzip.compress(b"a line of text\n" * 500_000, 1))
    code = f"""
        for _ in range(2):
            pipe = hr.Pipeline(formats.TextLines({str(tmp_path / "lines.gz")!r}))
            try:
                with pipe.open(on_error="skip") as run:
                    list(run)
            except OSError as error:
                print(errno.errorcode[error.errno], len(run.errors))
            del pipe, run
            gc.collect()
            # With an index saved, the reader is the first to inflate the file.
            import tempfile
            small, tempfile.tempdir = tempfile.gettempdir(), {str(tmp_path)!r}
            len(formats.TextLines({str(tmp_path / "lines.gz")!r}))
            tempfile.tempdir = small
    """
    assert on_a_small_disk(code, TMPDIR=str(tmp_path / "disk")) == ["ENOSPC", "0"] * 2


@pytest.mark.slow
def test_indexes_kernels_and_workers_need_no_room_on_disk(tmp_path, on_a_small_disk):
    (tmp_path / "lines").write_text("one\ntwo\n")
    code = f"""
        with open("filler", "wb", buffering=0) as filler:
            filler.write(bytes(4 << 20))
        pipe = hr.Pipeline(formats.TextLines({str(tmp_path / "lines")!r})).shuffle()
        print(*sorted(len(array) for array in pipe.map(lambda line: np.ones(1 << 20)).open(workers=1)))
    """
    folders = dict.fromkeys(["TMPDIR", "HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(tmp_path / "disk"))
    assert on_a_small_disk(code, **folders) == [str(1 << 20)] * 2


@pytest.mark.slow
def test_many_runs_fit_under_a_ulimit_of_16_gb(tmp_path):
    code = """
        import contextlib
        limit(resource.RLIMIT_AS, 16 << 30)
        with contextlib.ExitStack() as stack:
            pool, firsts = stack.enter_context(hr.Pool(1)), []
            for on in ["process", "thread"] * 2:
                pipe = hr.Pipeline(range(100)).map(lambda n: np.full(1 << 15, n), on=on)
                pipe = pipe.cache().batch(4)
                firsts.append(next(stack.enter_context(pipe.open(workers=pool))))
                firsts.append(next(iter(stack.enter_context(hr.Loader(pipe, workers=pool)))))
            spare = np.empty(8 << 30, "u1")
            print(all(batch[:, 0].tolist() == [0, 1, 2, 3] for batch in firsts), spare.size >> 30)
    """
    assert output_of(tmp_path, program(code)) == "True 8\n"


@pytest.mark.slow
@pytest.mark.parametrize("on", ["process", "thread"])
def test_batches_stay_intact_as_the_arena_grows(pool, on):
    pipe = hr.Pipeline(range(48)).map(lambda n: np.full(n << 15, n), on=on).map(lambda a: a, on="thread")
    kept = collect(pipe.map(lambda a: a, on=on).batch(1), pool)
    assert [(batch.size >> 15, (batch == n).all()) for n, batch in enumerate(kept)] == [
        (n, True) for n in range(48)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("on", ["process", "thread"])
def test_running_out_of_address_space_ends_the_run(tmp_path, on):
    code = f"""
        import psutil
        pipe = hr.Pipeline(range(10_000)).map(lambda n: np.zeros(4 << 20, "u1"), on={on!r}).batch(4)
        with pipe.open(workers=1, on_error="skip") as run:
            kept = [next(run)]
            limit(resource.RLIMIT_AS, psutil.Process().memory_info().vms + (200 << 20))
            try:
                kept += run
            except (OSError, MemoryError):
                print(len(run.errors), [batch.shape for batch in kept] == [(4, 4 << 20)] * len(kept))
    """
    assert output_of(tmp_path, program(code)) == "0 True\n"


@pytest.mark.slow
def test_a_limit_on_file_sizes_is_named_when_workers_need_more(tmp_path):
    code = """
        limit(resource.RLIMIT_FSIZE, 1 << 20)
        def pipe(on):
            return hr.Pipeline(range(8)).map(lambda n: np.zeros(1 << 20, "u1"), on=on).batch(4)
        print(len(list(pipe("thread"))))
        try:
            list(pipe("process").open(workers=1, on_error="skip"))
        except OSError as error:
            print(error)
    """
    assert output_of(tmp_path, program(code)).splitlines() == [
        "2",
        "[Errno 27] cannot grow shared memory: File too large. Raise `ulimit -f`",
    ]


def failing(error):
    def function(number):
        if number == 5:
            raise error()
        return number

    return function


def system_error(code):
    return lambda: OSError(code, os.strerror(code), "/some/path")


def wrapped():
    error = ValueError("cannot load the sample")
    error.__cause__ = OSError(errno.EMFILE, os.strerror(errno.EMFILE))
    return error


MACHINES = {
    **{
        name: system_error(getattr(errno, name))
        for name in ["ENOSPC", "EDQUOT", "EMFILE", "ENFILE", "ENOMEM"]
    },
    "a cause": wrapped,
    "a thread": lambda: RuntimeError("can't start new thread"),
    "a library": lambda: ImportError("libx.so: cannot open shared object file: Too many open files"),
}


@pytest.mark.slow
@pytest.mark.parametrize("on_error", ["raise", "skip", "replace"])
@pytest.mark.parametrize("where", ["process", "thread", "loop", "source"])
@pytest.mark.parametrize("error", MACHINES.values(), ids=MACHINES.keys())
def test_an_error_of_the_machine_ends_the_run_as_itself(pool, error, where, on_error):
    function = failing(error)

    class Numbers(formats.Source):
        def __len__(self):
            return 20

        def parse(self, records, ids):
            return list(map(function, ids.tolist()))

    pipe = hr.Pipeline(Numbers()) if where == "source" else hr.Pipeline(range(20)).map(function, on=where)
    with pipe.batch(2).open(workers=pool, on_error=on_error) as run, pytest.raises(type(error())) as caught:
        list(run)
    assert (str(caught.value), run.errors) == (str(error()), [])


@pytest.mark.parametrize("on", ["process", "thread"])
@pytest.mark.parametrize(
    "error",
    [
        lambda: np.empty(1 << 50, np.uint8),
        lambda: bytes(1 << 50),
        lambda: ValueError("cannot parse the line 'No space left on device'"),
        lambda: FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), "Too many open files.jpg"),
    ],
)
def test_a_samples_own_fault_stays_its_own(pool, error, on):
    with hr.Pipeline(range(8)).map(failing(error), on=on).open(workers=pool, on_error="skip") as run:
        assert list(run) == [0, 1, 2, 3, 4, 6, 7]
    assert [error.key for error in run.errors] == [5]


@pytest.mark.slow
@pytest.mark.parametrize("on", ["process", "thread"])
def test_any_shortage_of_descriptors_gives_the_samples_or_says_so(tmp_path, on):
    (tmp_path / "files").mkdir()
    for number in range(8):
        (tmp_path / "files" / str(number)).write_bytes(b"x")
    code = f"""
        pipe = hr.Pipeline(formats.Files({str(tmp_path / "files")!r}))
        pipe = pipe.map(lambda file: len(file["data"]), on={on!r})
        used, outcomes = len(os.listdir("/proc/self/fd")), set()
        for spare in [*range(1, 30), 100]:
            limit(resource.RLIMIT_NOFILE, used + spare)
            try:
                with pipe.open(workers=1, on_error="skip") as run:
                    outcomes.add(sum(run))
            except (OSError, hr.Error) as error:
                outcomes.add("Too many open files" in str(error) or error)
        print(outcomes == {{8, True}} or outcomes)
    """
    assert output_of(tmp_path, program(code)) == "True\n"


@pytest.mark.slow
@pytest.mark.parametrize("on", ["process", "thread"])
@pytest.mark.parametrize("driver", ["list(pipe.open(**options))", "asyncio.run(read())"])
def test_any_shortage_of_threads_gives_the_samples_or_says_so(tmp_path, on, driver):
    code = f"""
        import asyncio, psutil, threading
        pipe = hr.Pipeline(lambda: range(8)).map(abs, on={on!r}).batch(2)
        options = {{"workers": 2, "on_error": "skip"}}

        async def read():
            async with pipe.open(**options) as run:
                return [batch async for batch in run]

        threading.stack_size(1 << 30)  # So that the address space decides how many there can be.
        used, outcomes = psutil.Process().memory_info().vms, set()
        for spare in [0, 1, 2, 3, 4, 12]:
            limit(resource.RLIMIT_AS, used + (spare << 30) + (900 << 20))
            try:
                outcomes.add(len({driver}))
            except RuntimeError as error:
                outcomes.add(str(error))
            assert not psutil.Process().children()
        print(outcomes == {{4, "can't start new thread"}} or outcomes)
    """
    assert output_of(tmp_path, program(code)) == "True\n"


def write(kind, path, meanwhile=lambda: None):
    with getattr(formats, kind)(path) as writer:
        exec(WRITES[kind], {"writer": writer, "noise": np.ones((2, 2), np.uint8)})
        meanwhile()


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.mark.parametrize("kind", WRITES)
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666])
def test_a_rewritten_file_keeps_its_mode_and_its_draft_is_private(tmp_path, usual_umask, kind, mode):
    path, drafts = tmp_path / "out", []
    if kind == "DatumWriter":
        path.mkdir()
        mode |= mode >> 2 & 0o111
    else:
        path.touch()
    path.chmod(mode)
    write(kind, path, lambda: drafts.extend(map(mode_of, tmp_path.glob(".*"))))
    assert (mode_of(path), [draft & ~mode for draft in drafts]) == (mode, [0])
    write(kind, tmp_path / "new")
    assert mode_of(tmp_path / "new") == (0o755 if path.is_dir() else 0o644)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may give a file away")
def test_a_rewritten_file_keeps_its_owner_group_and_acl(tmp_path):
    (path := tmp_path / "out").touch()
    entries = [(1, 6, -1), (2, 4, 4321), (4, 0, -1), (16, 4, -1), (32, 0, -1)]  # One more user may read.
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.chown(path, 1234, 5678)
        os.setxattr(path, "system.posix_acl_access", acl)
    except OSError:
        pytest.skip("this file system has no such users, or no ACLs")
    write("TFRecordWriter", path)
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 5678)
    assert os.getxattr(path, "system.posix_acl_access") == acl


def test_a_caffe_layers_output_keeps_its_mode(tmp_path, usual_umask):
    (path := tmp_path / "out.h5").touch(0o600)
    (tmp_path / "net.prototxt").write_text(f"""
        layer {{ type: "DummyData" top: "a" top: "b"
            dummy_data_param {{ shape {{ dim: 2 }} shape {{ dim: 2 }} }} }}
        layer {{ type: "HDF5Output" bottom: "a" bottom: "b" hdf5_output_param {{ file_name: "{path}" }} }}
    """)
    with caffe.Net(tmp_path / "net.prototxt", caffe.TRAIN) as net:
        net.forward()
    assert (mode_of(path), len(formats.HDF5(path, ["data"]))) == (0o600, 2)


def test_the_commands_keep_the_modes_of_what_they_replace(tmp_path, usual_umask):
    write("DatumWriter", tmp_path / "in")
    for command, out in [(["mean"], "mean.binaryproto"), (["convert", "--to", "lmdb"], "out")]:
        arguments = [*command, str(tmp_path / "in"), str(path := tmp_path / out), "--force"]
        assert main(arguments) == 0
        modes = {each: mode_of(each) & 0o700 for each in [path, *path.glob("*")]}
        for each, mode in modes.items():
            each.chmod(mode)
        assert main(arguments) == 0
        assert {each: mode_of(each) for each in modes} == modes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("own", "files", "workers"),
    [
        ("0::/job/step", {"job/cpu.max": "300000 100000", "job/step/cpu.max": "max 100000"}, 3),
        ("4:cpu,cpuacct:/job/step", {"cpu,cpuacct/job": 300_000, "cpu,cpuacct/job/step": -1}, 3),
        ("4:cpu:/job/step\n0::/", {"cpu": -1, "cpu/job": 800_000, "cpu/job/step": 200_000}, 2),
        ("4:cpu:/docker/abc", {"cpu": 500_000}, 5),
        ("4:cpu:/docker/abc/inner", {"cpu": 500_000, "cpu/inner": 400_000}, 4),
        ("5:cpuset:/job\n4:cpu:/", {"cpu": -1, "cpu/job": 100_000}, 16),
    ],
)
def test_the_default_workers_follow_a_nested_quota(tmp_path, on_a_small_disk, own, files, workers):
    (tmp_path / "own").write_text(f"{own}\n")
    for name, content in files.items():
        folder = tmp_path / "groups" / name.removesuffix("cpu.max")
        folder.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            (folder / "cpu.max").write_text(f"{content}\n")
        else:
            (folder / "cpu.cfs_quota_us").write_text(f"{content}\n")
            (folder / "cpu.cfs_period_us").write_text("100000\n")
    code = f"""
        os.system(f"mount --bind {tmp_path}/own /proc/{{os.getpid()}}/cgroup")
        os.system("mount --rbind {tmp_path}/groups /sys/fs/cgroup")
        os.cpu_count, os.sched_getaffinity = lambda: 16, lambda _: range(16)
        print(hr.Pool().workers)
    """
    assert on_a_small_disk(code) == [str(workers)]
