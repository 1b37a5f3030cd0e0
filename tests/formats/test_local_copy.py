"""The local copy's stored format, what a kill leaves in it, and passwords that were not escaped."""

import hashlib
import os
import signal
import subprocess
import sys
import zlib
from importlib.util import find_spec

import pytest
from faulty_server import Server

from headrace import formats

CELL = 2 << 20
DATA = bytes(range(251)) * 12_000  # A cell and a part of one.

# In a process of its own, since one that has used obstore cannot fork. It can stop halfway through a part.
READ = """
import os, sys
from headrace import formats
url, cap, stops = sys.argv[1:]
if stops:
    os.fsync = lambda _: (print(flush=True), sys.stdin.read())
sys.stdout.buffer.write(b"".join(formats.FixedLength(url, 251_000, storage_options={"local_copy": int(cap)})))
"""


@pytest.fixture
def web(tmp_path):
    if not find_spec("obstore"):
        pytest.skip("needs obstore")
    (tmp_path / "rows").write_bytes(DATA)
    with Server(tmp_path) as server:
        yield server
        server.shutdown()


def reader(web, cap=10**9, stops=""):
    variables = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    return subprocess.Popen(
        [sys.executable, "-c", READ, f"{web.url}/rows", str(cap), stops],
        env=variables | {"XDG_CACHE_HOME": str(web.folder / "cache")},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )


def download(web, **options):
    """Reads it all, and gives how many bytes the server had to send."""
    web.asked.clear()
    assert reader(web, **options).communicate()[0] == DATA
    return web.sent()


def digest(*texts):
    return hashlib.sha256(b"".join(len(t).to_bytes(8, "little") + t.encode() for t in texts)).hexdigest()[:16]


def released_copy(web):
    """The files that the first release keeps. Their names depend on the server's port."""
    name, tag = digest(f"{web.url}/rows"), hashlib.blake2b(b"%d" % zlib.crc32(DATA), digest_size=8).digest()
    version = f"{len(DATA)} {int.from_bytes(tag, 'little', signed=True)}"
    folder = web.folder / "cache/headrace/copies" / name
    return {
        folder / name[:2] / f"{name}.0": digest(version, str(CELL)).encode() + DATA[:CELL],
        folder / name[:2] / f"{name}.{CELL}": digest(version, str(len(DATA))).encode() + DATA[CELL:],
        folder / "used": (737 * 4096).to_bytes(8, "little"),
    }


def stored(web):
    return {path: path.read_bytes() for path in web.folder.glob("cache/**/*") if path.is_file()}


@pytest.mark.slow
def test_a_copy_is_written_as_the_first_release_wrote_it(web):
    assert download(web) == len(DATA)
    assert stored(web) == released_copy(web)


@pytest.mark.slow
def test_a_copy_from_the_first_release_is_used(web):
    for path, data in released_copy(web).items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    assert download(web) == 0


@pytest.mark.slow
def test_a_part_is_left_to_its_writer_until_that_is_killed(web):
    cap = 737 * 4096  # Just enough.
    with reader(web, cap, stops="yes") as writer:
        writer.stdout.readline()
        drafts = stored(web).keys() - released_copy(web).keys()
        download(web, cap=cap)
        assert drafts and all(draft.exists() for draft in drafts)
        writer.kill()
    assert writer.returncode == -signal.SIGKILL
    assert download(web, cap=cap) == CELL
    assert stored(web) == released_copy(web)


@pytest.mark.parametrize("password", ["/hunter", "?hunter", "#hunter", "123456/hunter", "hunter/hunter"])
@pytest.mark.parametrize(
    ("kind", "scheme"), [(formats.Files, "http"), (formats.Files, "ftp"), (formats.Datums, "http")]
)
def test_a_password_that_ends_the_servers_name_is_refused_unseen(kind, scheme, password):
    with pytest.raises(ValueError, match=r"In a password|must be") as caught:
        kind(f"{scheme}://me:{password}@127.0.0.1/a")
    assert "hunter" not in str(caught.value) and "123456" not in str(caught.value)


@pytest.mark.parametrize("url", ["http://127.0.0.1:8000/a@2x.png", "http://127.0.0.1:/a.png"])
def test_odd_addresses_with_no_password_are_taken(url):
    assert url in repr(formats.Files(url))
