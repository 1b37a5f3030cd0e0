"""Where compiled kernels are kept. Each test runs programs on a copy of headrace, as if it were installed."""

import os
import shutil
import subprocess
import sys

import pytest

import headrace as hr

# Reading records of a fixed length needs one small kernel.
PROGRAM = """
import sys
from numba.core import event
import headrace as hr

{before}
with event.install_recorder("numba:compile") as compiled:
    with hr.Pipeline(hr.formats.FixedLength(sys.argv[1], 2)).open(workers=0) as run:
        assert list(map(bytes, run)) == [b"ab", b"cd"]
{after}
print("compiled" if compiled.buffer else "loaded")
"""


class Install:
    def __init__(self, folder):
        self.site, self.home, self.data = folder / "site", folder / "home", folder / "records"
        self.kernels = self.home / ".cache/headrace/kernels"
        for package in (hr, hr.formats, hr.transforms):
            place = self.site / package.__name__.replace(".", "/")
            shutil.copytree(package.__path__[0], place, dirs_exist_ok=True)
        self.home.mkdir()
        self.data.write_bytes(b"abcd")

    def run(self, before="", after="", prefix=(), **variables):
        inherited = {k: v for k, v in os.environ.items() if k not in ("XDG_CACHE_HOME", "NUMBA_CACHE_DIR")}
        done = subprocess.run(
            [*prefix, sys.executable, "-c", PROGRAM.format(before=before, after=after), self.data],
            env=inherited | {"HOME": str(self.home), "PYTHONPATH": str(self.site)} | variables,
            cwd=self.home,
            capture_output=True,
            text=True,
        )
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.strip()

    def saved(self):
        return sorted(self.kernels.glob("*/*"))


@pytest.fixture
def install(tmp_path):
    return Install(tmp_path)


def mounted(script, *folders):
    """What to put before a command, to run it with mounts of its own. Unlike modes, they stop root too."""
    for flags in ("-m", "-rm"):
        prefix = [
            "unshare",
            flags,
            "sh",
            "-c",
            f'{script} && shift {len(folders)} && exec "$@"',
            "sh",
            *folders,
        ]
        if subprocess.run(["env", *prefix, "true"], capture_output=True).returncode == 0:
            return prefix
    pytest.skip("nothing can be mounted here")


def read_only(folder):
    return mounted('mount --bind "$1" "$1" && mount -o remount,bind,ro "$1"', folder)


@pytest.mark.slow
def test_kernels_are_kept_in_the_cache_folder_and_not_in_the_install(install):
    before = set(install.site.rglob("*"))
    assert install.run(before="import os; os.umask(0)") == "compiled" and install.saved()
    assert install.run() == "loaded"
    assert {path.suffix for path in set(install.site.rglob("*")) - before if path.is_file()} <= {".pyc"}


def test_every_kernel_uses_this_cache(install):
    assert not [path for path in install.site.rglob("*.py") if "cache=True" in path.read_text()]


@pytest.mark.slow
@pytest.mark.parametrize("variable", ["XDG_CACHE_HOME", "NUMBA_CACHE_DIR"])
def test_a_variable_moves_them(install, tmp_path, variable):
    install.run(**{"XDG_CACHE_HOME": str(install.home / ".cache"), variable: str(tmp_path / "chosen")})
    assert list(tmp_path.glob("chosen/headrace/kernels/*/*")) and not install.saved()


@pytest.mark.slow
def test_the_users_own_kernels_stay_where_numba_puts_them(install):
    (install.home / "own.py").write_text("import numba\n@numba.njit(cache=True)\ndef one(): return 1\n")
    install.run(after="import own; own.one()")
    assert list(install.home.glob("__pycache__/own.one*.nbi"))


@pytest.mark.slow
def test_a_changed_helper_in_another_file_takes_effect(install):
    (install.site / "headrace/transforms/user.py").write_text(
        "from headrace.formats.native import kernel\n"
        "from headrace.formats.used import number\n"
        "@kernel\ndef answer(): return number()\n"
    )
    for number in (1, 22):
        (install.site / "headrace/formats/used.py").write_text(
            f"from headrace.formats.native import helper\n@helper\ndef number(): return {number}\n"
        )
        install.run(after=f"from headrace.transforms.user import answer; assert answer() == {number}")


@pytest.mark.slow
def test_a_changed_kernel_of_the_engine_takes_effect(install):
    for number in (1, 22):
        (install.site / "headrace/ops/own.py").write_text(
            f"from headrace.formats.native import kernel\n@kernel\ndef answer(): return {number}\n"
        )
        install.run(after=f"from headrace.ops.own import answer; assert answer() == {number}")


@pytest.mark.slow
def test_other_code_and_other_compilers_have_kernels_of_their_own(install):
    install.run()
    assert install.run(before="import numba; numba.__version__ += '.1'") == "compiled"
    assert install.run(NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="") == "compiled"
    assert install.run(NUMBA_BOUNDSCHECK="1") == "compiled"
    assert install.run() == "loaded"
    (install.site / "headrace/transforms/new.py").touch()
    assert install.run() == "compiled"


@pytest.mark.slow
def test_nothing_is_saved_once_the_source_has_changed_under_a_process(install):
    path = install.site / "headrace/formats/storage/pread.py"
    install.run(before=f"import headrace.formats.native; print(file=open({str(path)!r}, 'a'))")
    assert not install.saved()


@pytest.mark.slow
@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda data: data[:1000] + bytes(byte ^ 1 for byte in data[1000:1500]) + data[1500:]],
)
def test_a_damaged_kernel_is_replaced(install, damage):
    install.run()
    for path in install.saved():
        path.write_bytes(damage(path.read_bytes()))
    assert [install.run(), install.run()] == ["compiled", "loaded"]


@pytest.mark.slow
def test_what_other_users_could_have_written_is_not_loaded(install):
    install.run()
    file = install.saved()[0]
    file.chmod(0o664)
    assert install.run() == "compiled"
    file.parent.chmod(0o777)
    assert install.run() == "compiled"
    file.parent.chmod(0o755)
    assert install.run() == "loaded"
    if os.geteuid() == 0:
        os.chown(file.parent, 1, 1)
        assert install.run() == "compiled"


@pytest.mark.slow
def test_no_home_is_needed(install):
    assert install.run(HOME=str(install.data)) == "compiled"


@pytest.mark.slow
def test_a_read_only_machine_compiles_or_loads_what_it_has(install, tmp_path):
    prefix = read_only(tmp_path)
    assert install.run(prefix=prefix) == "compiled" and not install.saved()
    install.run()
    assert install.run(prefix=prefix) == "loaded"


@pytest.mark.slow
def test_a_disk_that_fills_up_while_a_kernel_is_saved(install):
    prefix = mounted('mount -t tmpfs -o size=4k none "$1"', install.home)
    pattern = f"{install.kernels}/*"
    after = f"from glob import glob; assert glob({pattern!r}) and not glob({pattern!r} + '/*')"
    assert install.run(after=after, prefix=prefix) == "compiled"
