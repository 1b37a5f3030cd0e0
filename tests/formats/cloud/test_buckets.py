"""Odd keys, folders, regions and credentials in buckets.

Every store has a loopback endpoint. Where it has no keys, so has its metadata service.
"""

import traceback
import zlib
from urllib.parse import parse_qs, urlsplit

import pytest
from cloud import QUICK, SECRET, collect
from command import put

import headrace as hr
from headrace import formats

pytestmark = pytest.mark.slow

DATE = "Thu, 01 Jan 2026 00:00:00 GMT"
ONE_BYTE = "<Size>1</Size><LastModified>2026-01-01T00:00:00Z</LastModified>"
KEYS = [
    *(
        "d/-a.txt",
        "d/a b+%41#?.txt",
        "d/logs/-first.txt",
        "d/logs//old.log",
        "d/logs/m.txt",
        "d/logs/z//b.txt",
    ),
    *("d/Icon\r", "d/x/./dot.txt", "d/x/../up.txt", "d/x/é.txt", "d/x/a..b.txt", "all//train//c +%2F/1.txt"),
]
MARKERS = {"d/": b"", "d/x/": b"placeholder", "d/empty//": b"", "d/logs_$folder$": b"", "d/logs": b""}


def fill(s3, bucket, objects):
    from moto.s3.models import s3_backends

    if bucket not in (backend := s3_backends["123456789012"]["aws"]).buckets:
        backend.create_bucket(bucket, "us-east-1")
    for key, value in objects.items():
        backend.put_object(bucket, key, value)


@pytest.fixture(scope="module")
def odd(s3, tmp_path_factory):
    """The folder that a download of the bucket `odd` would give, less what is hidden."""
    fill(s3, "odd", {key: key.encode() for key in KEYS} | MARKERS)
    root = tmp_path_factory.mktemp("odd")
    for key in KEYS:
        if "/." not in key:
            put(root / key, key.encode())
    return root


@pytest.mark.parametrize(
    "pattern",
    [
        "",
        "d",
        "d/**/*.txt",
        "d/*",
        "d/logs/*",
        "*/*/*.log",
        "d/logs//old.log",
        "all//train/",
        "all//train//*/*",
    ],
)
def test_odd_keys_and_folder_markers_give_what_a_local_copy_does(pattern, odd, s3):
    local, remote = formats.Files(odd / pattern), formats.Files(f"s3://odd/{pattern}", storage_options=s3)
    assert collect(hr.Pipeline(remote)) == [
        {"path": sample["path"].replace(str(odd), "s3://odd"), "data": sample["data"]} for sample in local
    ]
    assert remote.fingerprint() == local.fingerprint()


def test_in_worker_processes_too(odd, s3, pool):
    source = formats.Files("s3://odd/d/logs", storage_options=s3)
    got = collect(hr.Pipeline(source, on="process"), workers=pool)
    assert [sample["data"] for sample in got] == [sample["data"] for sample in formats.Files(odd / "d/logs")]


def test_a_listing_with_an_odd_key_follows_pages(s3):
    fill(s3, "pages", {f"a/{at:04}": b"%d" % at for at in range(1100)} | {"a//z": b"z"})
    source = formats.Files("s3://pages/a", storage_options=s3)
    assert (len(source), source[1099]["data"], source[1100]["data"]) == (1101, b"1099", b"z")


def test_two_keys_for_one_name_are_refused_when_that_is_read(s3):
    fill(s3, "twins", {"a/b": b"1", "a//b": b"2", "a/c": b"3"})
    assert [sample["data"] for sample in formats.Files("s3://twins/*/c*", storage_options=s3)] == [b"3"]
    with pytest.raises(hr.Error, match="differ only in a doubled slash"):
        collect(hr.Pipeline(formats.Files("s3://twins/a", storage_options=s3)), on_error="skip")


def answer(status, body="", **headers):
    def rewrite(request, *_):
        sent = body.encode() * (request.command != "HEAD")
        return status, headers | {"Content-Length": len(body)}, sent

    return rewrite


def keys(web):
    return {"endpoint": web.url, "access_key_id": "made-up", "secret_access_key": SECRET}


def azure(web):
    return {"endpoint": web.url, "account_name": "mock", "access_key": "bWFkZXVw"}


@pytest.mark.parametrize("public", [True, False])
def test_an_s3_object_may_have_any_headers(public, web):
    put(web.folder / "data" / "a", b"a\nb\n")
    web.rewrite = lambda _, s, h, b: (s, h | {"Content-Disposition": "inline; filename=café"}, b)
    options = {"endpoint": web.url, "skip_signature": True} if public else keys(web)
    assert list(formats.TextLines("s3://data/a", storage_options=options)) == ["a", "b"]
    assert ("X-Amz-Signature" in web.asked[-1].path) != public


def serve_azure(web, names):
    """`names` has each blob's size, or None for a folder of a hierarchical namespace."""

    def rewrite(request, *_):
        url = urlsplit(request.path)
        if "list" in url.query:
            prefix = parse_qs(url.query).get("prefix", [""])[0]
            blobs = "".join(
                f"<Blob><Name>{name}</Name><Properties><Last-Modified>{DATE}</Last-Modified><Etag>1</Etag>"
                f"<Content-Length>{size or 0}</Content-Length><Content-Type>a/b</Content-Type>"
                f"<ResourceType>{'directory' if size is None else 'file'}</ResourceType></Properties></Blob>"
                for name, size in names.items()
                if name.startswith(prefix)
            )
            body = f"<EnumerationResults><Prefix>{prefix}</Prefix><Blobs>{blobs}</Blobs></EnumerationResults>"
            return answer(200, body)(request)
        if (name := url.path.removeprefix("/data/")) in names:
            kind = "directory" if names[name] is None else "file"
            headers = {"ETag": '"1"', "Last-Modified": DATE, "x-ms-resource-type": kind}
            return answer(200, "x" * (names[name] or 0), **headers)(request)

    web.rewrite = rewrite


def test_an_azure_folder_is_listed_and_an_empty_file_is_not(web):
    serve_azure(web, {"train": None, "train/a": 1, "train/in": None, "train/in/b": 2, "empty": 0})
    source = formats.Files(
        ["az://data/train", "az://data/empty", "az://data/train/in/"], storage_options=azure(web)
    )
    assert [sample["data"] for sample in source] == [b"x", b"xx", b"", b"xx"]


def test_so_is_a_folder_that_an_empty_blob_marks(web):
    serve_azure(web, {"train": 0, "train/a": 1})
    assert [sample["data"] for sample in formats.Files("az://data/train", storage_options=azure(web))] == [
        b"x"
    ]


def test_an_odd_key_that_a_store_cannot_list_is_named(web):
    serve_azure(web, {"train/a//b": 1})
    with pytest.raises(hr.Error, match='the key "train/a//b" has `//`'):
        len(formats.Files("az://data/train", storage_options=azure(web)))


def test_a_listing_goes_on_after_a_failure(web):
    failures = [503, 429]

    def rewrite(request, *_):
        query = parse_qs(urlsplit(request.path).query)
        if "continuation-token" in query and failures:
            return answer(failures.pop())(request)
        first = int(query.get("continuation-token", query.get("start-after", ["-1"]))[0]) + 1
        page = "".join(
            f"<Contents><Key>{n:04}</Key>{ONE_BYTE}</Contents>" for n in range(first, first + 1000)
        )
        more = f"<NextContinuationToken>{first + 999}</NextContinuationToken>" * (first < 2000)
        return answer(200, f"<ListBucketResult>{page}{more}</ListBucketResult>")(request)

    web.rewrite = rewrite
    assert len(formats.Files("s3://data", storage_options=keys(web) | QUICK)) == 3000
    assert not failures and len(web.asked) == 5


def check_says(message, root, options, web):
    """For a listing, a named object, and images that would be skipped if they were bad."""
    put(listed := web.folder / "list", b"0.jpg 0\n1.jpg 1\n")
    for source in (
        formats.ImageFolder(f"{root}/train", storage_options=options),
        formats.Tar(f"{root}/a.tar", storage_options=options),
        formats.ImageList(listed, root, storage_options=options),
    ):
        with pytest.raises(hr.Error, match=message) as caught:
            collect(hr.Pipeline(source), on_error="skip")
        assert not isinstance(caught.value, hr.SampleError)
        assert SECRET not in "".join(traceback.format_exception(caught.value))


def error(code, more=""):
    return f"<Error><Code>{code}</Code>{more}<Key>{SECRET}</Key></Error>"


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (301, error("PermanentRedirect"), "another region. Set storage_options={'region': "),
        (400, error("AuthorizationHeaderMalformed", "<Region>eu-west-1</Region>"), "'region': 'eu-west-1'"),
        (400, error("IllegalLocationConstraintException"), "another region"),
        (403, error("InvalidAccessKeyId"), r"InvalidAccessKeyId\), so the credentials are missing, wrong"),
        (403, error("SignatureDoesNotMatch"), "credentials are missing, wrong"),
        (400, error("ExpiredToken"), "credentials are missing, wrong or expired"),
    ],
)
def test_a_wrong_region_or_key_says_so(status, body, message, web):
    web.rewrite = answer(status, body)
    check_says(message, "s3://data", keys(web), web)


def test_leave_to_read_two_prefixes_is_enough(web):
    def rewrite(request, status, *_):
        if prefix := parse_qs(urlsplit(request.path).query).get("prefix"):
            rest = f"{ONE_BYTE}<ETag>{zlib.crc32(b'1')}</ETag>"
            page = f"<ListBucketResult><Contents><Key>{prefix[0]}a</Key>{rest}</Contents></ListBucketResult>"
            return answer(200, page)(request)
        return status == 404 and answer(403, error("AccessDenied"))(request)

    web.rewrite = rewrite
    for name in ("train", "val"):
        put(web.folder / "data" / name / "a", b"1")
    source = formats.Files(["s3://data/train", "s3://data/val"], storage_options=keys(web))
    assert [sample["data"] for sample in source] == [b"1", b"1"]


def test_leave_to_list_but_not_to_read_is_no_bad_sample(web):
    page = "".join(f"<Contents><Key>cat/{at}.jpg</Key>{ONE_BYTE}</Contents>" for at in range(20))
    listed, denied = answer(200, f"<ListBucketResult>{page}</ListBucketResult>"), answer(403)
    web.rewrite = lambda request, *_: (listed if "list-type" in request.path else denied)(request)
    with pytest.raises(hr.Error, match=r"credentials.*for every object"):
        collect(hr.Pipeline(formats.ImageFolder("s3://data", storage_options=keys(web))), on_error="skip")


def test_access_that_is_withdrawn_is_no_bad_sample(web):
    for at in range(20):
        put(web.folder / "data" / f"{at}.jpg", b"1")
    put(listed := web.folder / "list", b"".join(b"%d.jpg 0\n" % at for at in range(20)))
    pipe = hr.Pipeline(formats.ImageList(listed, "s3://data", storage_options=keys(web)))
    assert len(collect(pipe)) == 20
    web.rewrite = answer(403, error("AccessDenied"))
    with pytest.raises(hr.Error, match=r"AccessDenied.*refuses what it served before"):
        collect(pipe, on_error="skip")


@pytest.mark.parametrize("slip", ["endpoint", "access_key_id", "token"])
def test_an_endpoint_with_no_scheme_or_a_key_with_a_line_break_is_named(slip, web):
    value = web.url.removeprefix("http://") if slip == "endpoint" else f"{SECRET}\n"
    check_says("endpoint starts with.*line break", "s3://data", keys(web) | {slip: value}, web)


def test_a_wrong_key_says_so_on_azure(web):
    web.rewrite = answer(403, error("AuthenticationFailed"))
    check_says("credentials are missing, wrong", "az://data", azure(web), web)


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
@pytest.mark.parametrize("service", [answer(404), answer(403), answer(503), lambda *_: b"\0"])
def test_missing_credentials_say_so(scheme, service, web, monkeypatch):
    monkeypatch.setenv("HOME", str(web.folder))  # Google's tools leave credentials there.
    for name in ("GCE_METADATA_HOST", "GCE_METADATA_IP"):
        monkeypatch.setenv(name, web.url.removeprefix("http://"))
    monkeypatch.setattr(web.RequestHandlerClass, "do_PUT", web.RequestHandlerClass.do_GET, raising=False)
    web.rewrite = service
    options = {
        "s3": {"endpoint": web.url, "metadata_endpoint": web.url},
        "gs": {"base_url": web.url},
        "az": {"endpoint": web.url, "account_name": "mock", "msi_endpoint": f"{web.url}/token"},
    }[scheme]
    check_says("no credentials were found.*skip_signature", f"{scheme}://data", options | QUICK, web)


def test_and_a_provider_that_fails(web):
    def provider():
        raise RuntimeError("no such profile")

    options = {"endpoint": web.url, "metadata_endpoint": web.url, "credential_provider": provider}
    check_says("no credentials were found.*no such profile", "s3://data", options, web)


def test_a_replaced_object_is_a_bad_sample(s3):
    fill(s3, "live", {"a": b"1", "b": b"2"})
    len(source := formats.Files("s3://live", storage_options=s3))
    fill(s3, "live", {"b": b"3"})
    with pytest.raises(hr.SampleError, match=r"live/b: .*object has changed"):
        collect(hr.Pipeline(source))
