"""What web servers and CDNs really send."""

import asyncio
import datetime
import gzip
import ipaddress
import itertools
import signal
import ssl
import subprocess
import sys
import traceback
import zlib
from functools import partial

import h5py
import numpy as np
import pytest
from cloud import QUICK, SECRET, Pieces, collect, local_photos, noise, photos, same
from command import put
from faulty_server import Server

import headrace as hr
from headrace import formats

pytestmark = pytest.mark.slow

LINES = [f"line {at} {noise(40, at).hex()}" for at in range(2000)]
TEXT = "".join(f"{line}\n" for line in LINES).encode()


def raw(status, headers, body, *, start=b"", more=b"", end=b"\r\n", version="1.1"):
    lines = [f"HTTP/{version} {status} OK", "Connection: close", *(f"{k}: {v}" for k, v in headers.items())]
    lines = [line.encode() for line in lines]
    return start + end.join([lines[0], *[more] * bool(more), *lines[1:], b"", body])


def less(headers, *names):
    return {name: value for name, value in headers.items() if name not in names}


def chunked(_, status, headers, body):
    pieces = [body[at : at + 5000] for at in range(0, len(body), 5000)]
    body = b"".join(b"%x;n=1\r\n%s\r\n" % (len(piece), piece) for piece in pieces) + b"0\r\nX-Sum: 1\r\n\r\n"
    return status, less(headers, "Content-Length") | {"Transfer-Encoding": "chunked"}, body


def encoded(name, compress):
    """As a store does that keeps the file compressed: a range is of those bytes."""

    def rewrite(request, status, headers, _):
        body = whole = compress((request.server.folder / request.path[1:]).read_bytes())
        if status == 206:
            first, last = map(int, request.headers["Range"][6:].split("-"))
            body = whole[first : last + 1]
            headers["Content-Range"] = f"bytes {first}-{first + len(body) - 1}/{len(whole)}"
        return status, headers | {"Content-Encoding": name, "Content-Length": len(body)}, body

    return rewrite


def capped(_, status, headers, body):
    if status == 206 and len(body) > 30_000:
        first, size = int(headers["Content-Range"][6:].partition("-")[0]), len(TEXT)
        part = {"Content-Range": f"bytes {first}-{first + 29_999}/{size}", "Content-Length": 30_000}
        return status, headers | part, body[:30_000]


def widened(request, status, headers, _):
    if status == 206:
        whole = (request.server.folder / request.path[1:]).read_bytes()
        part = {"Content-Range": f"bytes 0-{len(whole) - 1}/{len(whole)}", "Content-Length": len(whole)}
        return status, headers | part, whole


def no_total(_, status, headers, body):
    if status == 206:
        return status, headers | {"Content-Range": headers["Content-Range"].partition("/")[0] + "/*"}, body


def with_header(line):
    return lambda _, *answer: raw(*answer, more=line)


def redirect(status, place):
    def rewrite(request, *_):
        if "Signature" not in request.path:
            return status, {"Location": place(request), "Content-Length": 5}, b"moved"

    return rewrite


def head(status):
    return lambda request, *_: request.command == "HEAD" and (status, {"Content-Length": 0}, b"")


STYLES = {
    "chunked": chunked,
    "ends by closing": lambda _, s, h, b: raw(s, less(h, "Content-Length"), b, version="1.0"),
    "bare line feeds": lambda _, *answer: raw(*answer, end=b"\n"),
    "early hints": lambda _, *answer: raw(*answer, start=b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n"),
    "UTF-8": with_header('Content-Disposition: inline; filename="写真.jpg"'.encode()),
    "Latin-1": with_header(b"Content-Type: image/jpeg; name=caf\xe9"),
    "folded": with_header(b"X-Policy: a\r\n b"),
    "long": with_header(b"Content-Security-Policy: " + b"a" * 40_000),
    "many": with_header(b"\r\n".join(b"Set-Cookie: a%d=b" % at for at in range(150))),
    "empty value": with_header(b"X-Empty:"),
    "two types": with_header(b"Content-Type: text/html\r\nContent-Type: image/jpeg"),
    "no encoding": with_header(b"Content-Encoding: UTF-8"),
    "weak tag": lambda _, s, h, b: (s, h | {"ETag": f"W/{h['ETag']}"}, b),
    "odd date": lambda _, s, h, b: (s, less(h, "ETag") | {"Last-Modified": "2026-01-01T00:00"}, b),
    "no validators": lambda _, s, h, b: (s, less(h, "ETag", "Last-Modified"), b),
    "gzip": encoded("gzip", lambda data: gzip.compress(data, mtime=0)),
    "deflate": encoded("deflate", zlib.compress),
    "short ranges": capped,
    "wide ranges": widened,
    "no total": no_total,
    **{f"HEAD {status}": head(status) for status in (200, 403, 404, 405, 501)},
    **{
        f"redirect {status}": redirect(status, lambda request: f"{request.path}?X-Amz-Signature=a%2Fb")
        for status in (301, 302, 303, 307, 308)
    },
}


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("ranges", [True, False])
def test_every_legal_answer_gives_the_file(style, ranges, web):
    put(web.folder / "lines", TEXT)
    put(web.folder / "empty", b"")
    web.rewrite, web.ranges, options = STYLES[style], ranges, QUICK | {"local_copy": 1e9 * ranges}
    source = formats.TextLines(f"{web.url}/lines", storage_options=options)
    assert collect(hr.Pipeline(source)) == LINES
    assert Pieces([(f"{web.url}/lines", 7, 100_000)], QUICK)[0] == TEXT[7:100_007]
    files = formats.Files([f"{web.url}/lines", f"{web.url}/empty"], storage_options=options)
    assert [sample["data"] for sample in files] == [TEXT, b""]
    assert files.fingerprint() == formats.Files([web.folder / "lines", web.folder / "empty"]).fingerprint()
    same(collect(hr.Pipeline(photos(web, 2, **QUICK))), local_photos(web))


def test_a_gzip_file_that_is_labelled_as_encoded_stays_as_it_is(web):
    put(web.folder / "lines.gz", packed := gzip.compress(TEXT))
    web.rewrite = with_header(b"Content-Encoding: gzip")
    assert formats.Files(f"{web.url}/lines.gz")[0]["data"] == packed
    assert list(formats.TextLines(f"{web.url}/lines.gz")) == LINES


@pytest.mark.parametrize("encoding", ["compress", "gzip, gzip", "gzip", "br"])
def test_bytes_that_cannot_be_decoded_are_never_a_record(encoding, web):
    source, web.rewrite = photos(web, 1, **QUICK), with_header(f"Content-Encoding: {encoding}".encode())
    with pytest.raises(hr.Error, match="cannot be decoded"):
        source[0]


def test_a_chunked_body_that_breaks_off_is_no_record(web):
    source = photos(web, 1, **QUICK)
    web.rewrite = lambda *answer: raw(*chunked(*answer))[:-20]
    with pytest.raises(hr.Error, match="before its end"):
        source[0]


def test_a_signed_target_is_kept_until_it_expires_and_gets_no_password(web):
    put(web.folder / "rows", data := noise(4000))
    with Server(web.folder) as cdn:
        valid = ["1"]
        web.rewrite = redirect(302, lambda request: f"{cdn.url}{request.path}?Signature={valid[0]}")
        cdn.rewrite = lambda asked, *_: asked.path[-1] != valid[0] and (403, {"Content-Length": 0}, b"")
        source = formats.FixedLength(web.url.replace("//", f"//me:{SECRET}@") + "/rows", 1000)
        assert source[0].tobytes() == data[:1000]
        web.asked.clear()
        assert source[1].tobytes() == data[1000:2000] and not web.asked
        valid[0] = "2"
        assert source[2].tobytes() == data[2000:3000]
        assert all(asked.login for asked in web.asked) and not any(asked.login for asked in cdn.asked)
        cdn.shutdown()


@pytest.mark.parametrize(
    ("place", "message"),
    [("/0.jpg?key=", "redirects it over"), ("ftp://127.0.0.1/", "not https"), ("//[", "valid")],
)
def test_a_redirect_that_leads_nowhere_is_named_without_its_address(place, message, web):
    source, web.rewrite = photos(web, 1), redirect(302, lambda _: place + SECRET)
    with pytest.raises(hr.Error, match=message) as caught:
        source[0]
    assert SECRET not in "".join(traceback.format_exception(caught.value)) and not caught.value.__context__


@pytest.mark.parametrize("style", [None, "no validators", "chunked"])
def test_an_image_that_is_replaced_between_epochs_is_a_bad_sample(style, web):
    web.rewrite = STYLES.get(style)
    pipe = hr.Pipeline(photos(web, 3))
    assert len(collect(pipe)) == 3
    put(web.folder / "1.jpg", noise(100, 9))
    with pytest.raises(hr.SampleError, match=r"1\.jpg: .*object has changed"):
        collect(pipe)
    assert [sample["label"] for sample in collect(pipe, on_error="skip")] == [0, 2]


def test_an_image_that_was_only_ever_read_whole_is_held_to_its_contents_and_not_its_tag(web):
    source, tags = photos(web, 1), itertools.count()
    web.rewrite = lambda _, s, h, b: (s, h | {"ETag": f'"{next(tags)}"'}, b)
    assert source[0] == source[0] == local_photos(web)[0]
    put(web.folder / "0.jpg", noise(100, 9))
    with pytest.raises(OSError, match="has changed"):
        source[0]


def test_so_are_objects_whose_stamps_have_been_packed(web, monkeypatch):
    monkeypatch.setattr("headrace.formats.storage.versions._MOST_RECENT", 2)
    source = photos(web, 20)
    assert list(source) == list(source) == list(local_photos(web))
    put(web.folder / "0.jpg", noise(100, 9))
    with pytest.raises(OSError, match="has changed"):
        source[0]


@pytest.mark.parametrize(("status", "query"), [(401, ""), (403, "?Signature=old"), (403, "")])
def test_missing_and_expired_credentials_are_no_bad_samples(status, query, web):
    photos(web, 5)
    web.rewrite = lambda *_: (status, {"Content-Length": 0}, b"")
    source = formats.ImageList(web.folder / "list", f"{web.url}/{query}")
    with (
        pytest.raises(hr.Error, match="credentials") as caught,
        hr.Pipeline(source).open(on_error="skip") as run,
    ):
        list(run)
    assert not isinstance(caught.value, hr.SampleError)


def test_one_forbidden_image_among_others_is_a_bad_sample(web):
    web.rewrite = lambda request, *_: request.path == "/0.jpg" and (403, {"Content-Length": 0}, b"")
    assert [sample["label"] for sample in collect(hr.Pipeline(photos(web, 4)), on_error="skip")] == [1, 2, 3]


@pytest.mark.parametrize("copy", [0, 1e9])
def test_access_that_is_lost_costs_no_sample(copy, web):
    pipe = hr.Pipeline(photos(web, 30, local_copy=copy))
    collect(pipe.take(0))
    web.rewrite = lambda *_: (403, {"Content-Length": 0}, b"")
    with pipe.open(on_error="skip") as run:
        with pytest.raises(hr.Error, match="refuses what it served before"):
            list(run)
        assert not run.errors


def test_headers_of_any_name_go_only_to_their_own_server(web):
    put(web.folder / "a", b"a")
    seen = {}

    def note(name, then, request, *_):
        seen[name] = str(request.headers)
        return then and then(request)

    headers = dict.fromkeys(["Authorization", "Cookie", "X-Api-Key", "Private-Token"], SECRET)
    options = {"client_options": {"default_headers": headers, "user_agent": "trainer"}}
    with Server(web.folder) as cdn:
        web.rewrite = partial(note, "own", redirect(302, lambda request: cdn.url + request.path))
        cdn.rewrite = partial(note, "other", None)
        assert Pieces([(f"{web.url}/a",)], options)[0] == b"a"
        cdn.shutdown()
    assert (seen["own"].count(SECRET), seen["other"].count(SECRET)) == (4, 0) and "trainer" in seen["other"]


def test_a_large_file_that_was_copied_whole_serves_its_parts_and_later_runs(web):
    put(web.folder / "video", data := noise(5 << 20))
    url, options = f"{web.url}/video", {"local_copy": 1e9}
    for _ in range(2):
        web.asked.clear()
        assert collect(hr.Pipeline(formats.Files(url, storage_options=options)))[0]["data"] == data
        assert Pieces([(url, 3 << 20, 9)], options)[0] == data[3 << 20 :][:9]
    assert web.sent() == 0
    put(web.folder / "video", data := noise(5 << 20, 1))
    assert Pieces([(url, 3 << 20, 9)], options)[0] == data[3 << 20 :][:9]


def test_a_server_that_ignores_range_is_called_slow_only_if_records_are_parts(web, caplog):
    web.ranges = False
    same(collect(hr.Pipeline(photos(web, 8, 300_000))), local_photos(web))
    assert not caplog.records
    rows = formats.FixedLength(f"{web.url}/0.jpg", 5000)
    assert b"".join(rows[at] for at in range(60)) == noise(300_000)
    assert caplog.text.count("ignores Range") == 1


def test_each_name_in_braces_gets_the_signature(web):
    for at in range(3):
        put(web.folder / f"part-{at}", b"%d\n" % at)
    web.rewrite = lambda asked, status, *_: (
        (status == 404 or not asked.path.endswith("?sig=a")) and (403, {"Content-Length": 0}, b"")
    )
    assert list(formats.TextLines(f"{web.url}/part-{{0..2}}?sig=a")) == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("login", "rest", "asked"),
    [
        ("me:{a,b}@", "0", ["/0"]),
        ("", '{0,1}?q={"a":1,"b":2}', [f"/{at}?q=%7B%22a%22:1,%22b%22:2%7D" for at in range(2)]),
        ("me:{0..3}@", "0?part={1..2}", ["/0?part=1", "/0?part=2"]),
    ],
)
@pytest.mark.parametrize("form", ["{}", ' "{}" '])
def test_braces_in_a_password_or_in_json_stand_for_nothing(login, rest, asked, form, web):
    put(web.folder / "0", b"a"), put(web.folder / "1", b"b")
    source = formats.Files(form.format(f"{web.url.replace('//', f'//{login}')}/{rest}"))
    assert len(list(source)) == len(asked) and sorted({each.path for each in web.asked}) == asked


def test_hdf5_is_read_from_inside_a_running_loop(web):
    with h5py.File(web.folder / "rows.h5", "w") as file:
        file["text"] = ["a", "bc"]

    async def notebook():
        rows = list(formats.HDF5(f"{web.url.replace('127.0.0.1', 'localhost')}/rows.h5", "text"))
        await asyncio.sleep(0)
        return rows

    np.testing.assert_equal(asyncio.run(notebook()), list(formats.HDF5(web.folder / "rows.h5", "text")))


def test_client_options_and_proxies_apply(web, monkeypatch):
    put(web.folder / "a", b"a")
    seen = []
    web.rewrite = lambda request, *_: seen.append((request.headers["User-Agent"], request.headers["X-Key"]))
    far = "http://127.0.0.1:9/a"  # The proxy answers for it.
    options = {
        "proxy_url": web.url,
        "user_agent": "me",
        "default_headers": {"X-Key": b"1"},
        "timeout": "1m 5s",
    }
    assert Pieces([(far,)], {"client_options": options})[0] == b"a"
    assert (web.asked[0].path, seen) == (far, [("me", "1")])
    monkeypatch.setenv("http_proxy", web.url)
    assert Pieces([(far,)])[0] == b"a"
    with pytest.raises(hr.Error, match="does not take these storage_options"):
        Pieces([(far,)], {"client_options": {"time_out": "1s"}})[0]


@pytest.mark.parametrize("name", ["headers", "timeout", "verify_ssl", "localcopy", 7])
def test_an_unknown_option_is_refused_by_name_before_any_request(name, web):
    put(web.folder / "a", b"a")
    options = {name: SECRET, "region": "eu-west-1", "account_name": "mock"}  # A bucket's keys are allowed.
    for source in (
        formats.Files(f"{web.url}/a", storage_options=options),
        Pieces([(f"{web.url}/a",)], options),
    ):
        with pytest.raises(hr.Error, match=rf"has no key {name!r}\. .*client_options") as caught:
            collect(hr.Pipeline(source), on_error="skip")
        assert SECRET not in str(caught.value)
    assert not web.asked


def test_tls_is_verified(web):
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    years = datetime.datetime(2020, 1, 1), datetime.datetime(2200, 1, 1)
    host = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    draft = x509.CertificateBuilder(name, name, key.public_key(), 1, *years).add_extension(host, False)
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    root = draft.sign(key, hashes.SHA256()).public_bytes(pem)
    put(web.folder / "pem", root + key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain))
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(web.folder / "pem")
    web.socket = context.wrap_socket(web.socket, server_side=True)
    put(web.folder / "a", b"a")
    extents = [(f"{web.url.replace('http', 'https')}/a",)]
    with pytest.raises(hr.Error, match="certificate is not trusted"):
        Pieces(extents)[0]
    for options in ({"root_certificate": root}, {"allow_invalid_certificates": True}):
        assert Pieces(extents, {"client_options": options})[0] == b"a"


# The loop is told of each answer by one of obstore's threads, which is here slow to get the GIL back.
ENDS = """
import asyncio, sys, threading, time
from headrace import formats
url, endpoint, stalls = sys.argv[1:]
wake = asyncio.SelectorEventLoop._write_to_self
def slowly(loop):
    wake(loop)
    for _ in range(300 * (threading.get_ident() != threading.main_thread().ident)):
        time.sleep(0.001)
asyncio.SelectorEventLoop._write_to_self = slowly
source = formats.Files(url, storage_options={"endpoint": endpoint, "skip_signature": True})
assert len(source) == 1
if stalls:
    threading.Thread(target=lambda: source[0], daemon=True).start()
    sys.stdin.read()
sys.exit(7)
"""


@pytest.mark.parametrize("scheme", ["s3", "http"])
@pytest.mark.parametrize("stalls", ["", "yes"])
def test_a_program_exits_with_its_own_status_right_after_a_request_or_during_one(scheme, stalls, web):
    put(web.folder / "data" / "a", b"abc")
    web.always, url = "stall", "s3://data/a" if scheme == "s3" else f"{web.url}/data/a"
    command = [sys.executable, "-W", "error::ResourceWarning", "-c", ENDS, url, web.url, stalls]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as child:
        assert not stalls or web.stalled.acquire(timeout=60)
        said = child.communicate()[1]
    assert (child.returncode, said) == (7, "")


INTERRUPTED = """
import signal, sys
import headrace as hr
from headrace import formats
signal.signal(signal.SIGINT, signal.default_int_handler)
options = {"endpoint": sys.argv[2], "skip_signature": True}
list(hr.Pipeline(formats.Files(sys.argv[1], storage_options=options)))
"""


@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_ctrl_c_during_a_request_is_the_last_thing_said(scheme, web):
    put(web.folder / "data" / "a", b"abc")
    web.always, url = "stall", "s3://data/a" if scheme == "s3" else f"{web.url}/data/a"
    command = [sys.executable, "-c", INTERRUPTED, url, web.url]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as child:
        assert web.stalled.acquire(timeout=60)
        child.send_signal(signal.SIGINT)
        said = child.communicate()[1]
    assert child.returncode == -signal.SIGINT and said.endswith("KeyboardInterrupt\n")
