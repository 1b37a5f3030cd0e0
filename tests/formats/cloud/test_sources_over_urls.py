"""Sources over URLs, against moto's S3 server and a faulty web server."""

import base64
import gzip
import io
import os
import pickle
import tarfile
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import command
import numpy as np
import pytest
from cloud import QUICK, SECRET, Pieces, collect, local_photos, noise, photos, same, write_records
from command import put
from hypothesis import given, settings
from hypothesis import strategies as st

import headrace as hr
from headrace import caffe, formats

pytestmark = pytest.mark.slow


def both(root, ending):
    return [f"{root}/{shard}.{ending}" for shard in range(2)]


SOURCES = {
    "files": lambda at, **o: formats.Files([f"{at}/odd/{n}" for n in ("a b", "x.1", "x/1")], **o),
    "list": lambda at, **o: formats.ImageList(f"{at}/list.txt", **o),
    "tfrecord": lambda at, **o: formats.TFRecord(both(at, "tfrecord"), **o),
    "mixed": lambda at, **o: formats.TFRecord([f"{at}/0.tfrecord.gz", f"{at}/1.tfrecord"], **o),
    "lines": lambda at, **o: formats.TextLines(both(at, "txt"), **o),
    "jsonl": lambda at, **o: formats.JsonLines(both(at, "jsonl"), **o),
    "megatron": lambda at, **o: formats.Tokens(both(at, "bin"), **o),
    "raw tokens": lambda at, **o: formats.Tokens(f"{at}/labels", "uint8", end=0, **o),
    "tar": lambda at, **o: formats.Tar(both(at, "tar"), **o),
    "tgz": lambda at, **o: formats.Tar(both(at, "tgz"), **o),
    "zstd range": lambda at, **o: formats.Tar(f"{at}/{{00..01}}.tar.zst", **o),
    "zstd choice": lambda at, **o: formats.TextLines(f"{at}/{{01.txt.zst,0.txt}}", **o),
    "fixed": lambda at, **o: formats.FixedLength(f"{at}/labels", 1, 8, **o),
    "cifar10": lambda at, **o: formats.Cifar10(f"{at}/cifar10.bin", **o),
    "cifar100": lambda at, **o: formats.Cifar100(f"{at}/cifar.bin", **o),
    "mnist": lambda at, **o: formats.Mnist(f"{at}/digits.gz", f"{at}/labels", **o),
    "hdf5": lambda at, **o: formats.HDF5(both(at, "h5"), ["plain", "packed", "text", "linked"], **o),
    "coco": lambda at, **o: formats.Coco(f"{at}/coco/annotations/instances_val2017.json", **o),
    "folder": lambda at, **o: formats.ImageFolder(f"{at}/images/", **o),
}


def check_like_local(make, data, url, options):
    def pipe(source):
        return hr.Pipeline(source, seed=3).shuffle().shard(1, 2).repeat(2)

    local = make(data)
    same(collect(hr.Pipeline(make(url, storage_options=options))), local)
    remote = make(url, storage_options=options)
    same(remote, local)
    same([remote[-1]], [local[-1]])
    with pipe(local).open(workers=0) as run:
        next(run)
        state, rest = run.state_dict(), list(run)
    same(collect(pipe(remote), state=state), rest)


@pytest.mark.parametrize("name", SOURCES)
def test_a_bucket_gives_what_its_local_copy_does_and_takes_its_state(name, data, s3):
    check_like_local(SOURCES[name], data, "s3://data", s3)


@pytest.mark.parametrize("name", [name for name in SOURCES if name != "folder"])
@pytest.mark.parametrize(("ranges", "copy"), [(True, 1e9), (False, 0)])
def test_so_does_a_web_server_even_if_it_ignores_range(name, ranges, copy, data, web):
    web.folder, web.ranges = data, ranges
    check_like_local(SOURCES[name], data, web.url, {"local_copy": copy})


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_other_stores_against_a_mock(scheme, data, web):
    web.folder = data.parent
    where = {"base_url": web.url} if scheme == "gs" else {"endpoint": web.url, "account_name": "mock"}
    check_like_local(SOURCES["tar"], data, f"{scheme}://{data.name}", where | {"skip_signature": True})


@pytest.mark.parametrize("name", ["folder", "tfrecord", "hdf5"])
@pytest.mark.parametrize("on", [None, "process"])
def test_in_worker_processes(name, on, data, s3, pool):
    source = SOURCES[name]("s3://data", storage_options=s3)
    same(collect(hr.Pipeline(source, on=on).map(lambda sample: sample), workers=pool), SOURCES[name](data))


@pytest.mark.parametrize(
    "pattern",
    ["odd", "odd/*", "odd/**", "odd/**/?", "odd/x[1]/*", "odd/.*", "*/x?1", "images/c*/[1B].jpg", "images"],
)
def test_listing_is_that_of_a_local_copy(pattern, data, s3):
    local, remote = formats.Files(data / pattern), formats.Files(f"s3://data/{pattern}", storage_options=s3)
    assert collect(hr.Pipeline(remote)) == [
        {"path": sample["path"].replace(str(data), "s3://data"), "data": sample["data"]} for sample in local
    ]
    assert remote.fingerprint() == local.fingerprint()


@pytest.mark.parametrize("pattern", ["s3://many", "s3://many/all/*"])
def test_listing_follows_pages(pattern, s3):
    source = formats.Files(pattern, storage_options=s3)
    assert (len(source), source[1099]["data"]) == (1100, b"1099")


def test_a_missing_source_is_not_found(s3, web):
    for url in ("s3://data/nothing", "s3://data/*.png", "s3://no-bucket/a", f"{web.url}/nothing"):
        with pytest.raises(FileNotFoundError, match="404"):
            len(formats.Tar(url, storage_options=s3))
    put(web.folder / "0.tar", b"")
    put(web.folder / "1.tar", b"")
    for root in ("s3://data", web.url):
        with pytest.raises(FileNotFoundError, match=r"/2\.tar"):
            len(formats.Tar(f"{root}/{{0..2}}.tar", storage_options=s3))
    with pytest.raises(FileNotFoundError):
        len(formats.ImageFolder("s3://data/nothing", storage_options=s3))
    with pytest.raises(ValueError, match="cannot be listed"):
        len(formats.ImageFolder(web.url))


EDGES = st.builds(lambda cell, by: max((cell << 21) + by, 0), st.integers(0, 2), st.integers(-70000, 70000))


@pytest.mark.parametrize("copy", [0, 3e6])
def test_any_extents_of_a_source_of_your_own(copy, web):
    put(path := web.folder / "blob", noise((4 << 20) + 1000))

    @settings(max_examples=15)
    @given(st.lists(st.tuples(st.booleans(), EDGES, st.none() | EDGES), max_size=6))
    def check(spans):
        spans = [(True, 0, 1), *spans]
        remote = Pieces([(f"{web.url}/blob" if far else path, *s) for far, *s in spans], {"local_copy": copy})
        local = Pieces([(path, *span) for _, *span in spans])
        assert collect(hr.Pipeline(remote), on_error="skip") == collect(hr.Pipeline(local), on_error="skip")

    check()


@pytest.mark.parametrize("options", [{"on_error": "skip"}, {"on_error": "replace", "memory_limit": 2000}])
def test_a_missing_object_is_a_bad_sample(options, web):
    remote = photos(web, 30)
    (web.folder / "7.jpg").unlink()
    ours, theirs = (hr.Pipeline(s).shuffle().cache().batch(4).repeat(2) for s in (remote, local_photos(web)))
    same(collect(ours, **options), collect(theirs, **options))
    with pytest.raises(hr.SampleError, match="404") as caught:
        collect(hr.Pipeline(remote))
    assert (caught.value.key, type(caught.value.__cause__)) == (f"{web.url}/7.jpg", FileNotFoundError)


def test_requests_wait_together(web):
    source, meeting = photos(web, 8), threading.Barrier(4, timeout=20)
    web.faults += [meeting.wait] * 4
    same(collect(hr.Pipeline(source)), local_photos(web))
    assert not meeting.broken


def test_a_shard_is_indexed_by_reading_it_once_and_neighbours_share_a_request(web):
    write_records(path := web.folder / "shard", 3000, 500)
    assert len(formats.TFRecord(f"{web.url}/shard")) == 3000
    assert web.sent() <= path.stat().st_size + 512 and len(web.asked) < 15
    web.asked.clear()
    assert len(source := formats.TFRecord(f"{web.url}/shard")) == 3000 and web.sent() == 0
    ids = np.arange(3000)[::-2]
    assert source.parse(source.read(source.locate(ids)), ids) == list(formats.TFRecord(path))[::-2]
    assert len(web.asked) < 8
    write_records(path, 5, 10)
    assert len(formats.TFRecord(f"{web.url}/shard")) == 5


def test_large_members_and_plain_loops_take_few_requests_too(web):
    with tarfile.open(web.folder / "shard", "w") as archive:
        for index in range(24):
            (member := tarfile.TarInfo(f"{index}.bin")).size = 700_000
            archive.addfile(member, io.BytesIO(bytes(member.size)))
    assert len(formats.Tar(f"{web.url}/shard")) == 24 and len(web.asked) < 20
    put(web.folder / "lines", b"line\n" * 2000)
    assert list(formats.TextLines(f"{web.url}/lines")) == ["line"] * 2000 and len(web.asked) < 60


FAULTS = {503: "503 Service Unavailable", "reset": "broke off", "stall": "stalled", "short": "before its end"}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("etags", [True, False])
def test_faults_are_retried_and_then_named(fault, etags, web):
    stalls = {"client_options": {"read_timeout": "300ms"}} if fault == "stall" else {}
    # On a busy machine a sound reply can take that long too, and then needs a retry of its own.
    spare = {"retry_config": QUICK["retry_config"] | {"max_retries": 10}} if stalls else QUICK
    web.etags = etags
    web.faults += [fault] * 2
    same(collect(hr.Pipeline(photos(web, 1, 5000, **spare, **stalls))), local_photos(web))
    source, web.always = photos(web, 1, 5000, **QUICK, **stalls), fault
    with pytest.raises(hr.Error, match=rf"0\.jpg: .*{FAULTS[fault]}"):
        source[0]


@pytest.mark.parametrize("on", [None, "thread"])
def test_a_store_that_goes_down_ends_the_run_and_no_chunk_is_halved(on, web):
    source, got = photos(web, 300, **QUICK), []
    collect(hr.Pipeline(source).take(0))  # The first run samples the contents, for its state.
    web.asked.clear()
    web.faults += [None] * 100
    web.always = 503
    with hr.Pipeline(source, on=on).open(workers=2, on_error="skip") as run:
        with pytest.raises(hr.Error, match="503") as caught:
            got += (sample["label"] for sample in run)
        assert not run.errors and not isinstance(caught.value, hr.SampleError)
    paths = [asked.path for asked in web.asked if asked.downloads]
    assert got == list(range(len(got))) and max(map(paths.count, paths)) == 3


def test_403_is_a_bad_sample_until_all_are(web):
    source, web.always = photos(web, 300), 403
    with pytest.raises(PermissionError, match="403 Forbidden"):
        source[0]
    with pytest.raises(hr.Error, match=r"403 Forbidden.*in a row"):
        collect(hr.Pipeline(source), on_error="skip")


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_closing_a_run_ends_its_requests(compress, web):
    put(web.folder / "lines", compress(b"a\nb\n"))
    len(source := formats.TextLines(f"{web.url}/lines"))
    collect(hr.Pipeline(source).take(1))
    web.always = "stall"
    with hr.Pipeline(source).take(1).open(workers=2):
        assert web.stalled.acquire(timeout=10)
    assert web.hung_up.acquire(timeout=10)


@pytest.mark.parametrize("copy", [0, 1e9])
def test_a_replaced_object_gives_no_wrong_bytes(copy, web):
    put(path := web.folder / "rows", old := noise(3 << 20))
    source = formats.FixedLength(f"{web.url}/rows", 1 << 20, storage_options={"local_copy": copy})
    assert source[0].tobytes() == old[: 1 << 20]
    put(path, new := noise(3 << 20, 1))
    with pytest.raises(OSError, match="has changed"):
        source[2]
    again = formats.FixedLength(f"{web.url}/rows", 1 << 20, storage_options={"local_copy": copy})
    assert b"".join(again) == new


def test_a_large_file_on_a_server_that_ignores_range_is_refused(web):
    put(web.folder / "large", bytes(17 << 20))
    web.ranges = False
    with pytest.raises(hr.Error, match="ignores Range"):
        len(formats.FixedLength(f"{web.url}/large", 1 << 20))
    assert formats.Files(f"{web.url}/large")[0]["data"] == bytes(17 << 20)


@pytest.mark.parametrize(("cap", "kept"), [(1e9, 40), (25 * 8192, 25)])
def test_ranks_share_a_local_copy_that_helps_even_when_it_is_too_small(cap, kept, web):
    def epoch(source):
        return collect(hr.Pipeline(source))

    with ThreadPoolExecutor(3) as ranks:
        epochs = [*ranks.map(epoch, [photos(web, 40, 8000, local_copy=cap) for _ in range(3)])]
    for _ in range(2):
        web.asked.clear()
        epochs.append(epoch(photos(web, 40, 8000, local_copy=cap)))
        assert web.sent() == (40 - kept) * 8000
    assert epochs == [list(local_photos(web))] * 5
    assert sum(file.stat().st_size for file in web.folder.glob("cache/*/copies/*/*/*")) <= cap


def signed(web, name, secret=SECRET):
    return f"{web.url.replace('//', f'//me:{secret}@')}/{name}?X-Amz-Signature={secret}"


def signed_sources(web, secret=SECRET):
    (web.folder / "list").write_text(f"{signed(web, 'lines', secret)} 1\n")
    options = QUICK | {"secret_access_key": secret, "local_copy": 1e6}
    return [
        formats.Files(signed(web, "lines", secret), storage_options=options),
        formats.TextLines(signed(web, "lines", secret), storage_options=options),
        formats.ImageList(web.folder / "list", storage_options=options),
        formats.ImageList(web.folder / "names", signed(web, "", secret), storage_options=options),
    ]


def test_secrets_are_sent_but_never_shown_or_kept_and_may_change(web):
    put(web.folder / "lines", b"a\nb\n")
    put(web.folder / "names", b"lines 1\n")
    seen = []
    for secret in (SECRET, "rotated"):
        shown = []
        for source in signed_sources(web, secret):
            with hr.Pipeline(source).cache(web.folder / "cache" / "samples").open(workers=1) as run:
                shown += [
                    repr(source),
                    hr.Pipeline(source).explain(),
                    source.key(0),
                    list(run),
                    run.state_dict(),
                ]
        seen.append([shown, {file: file.read_bytes() for file in web.folder.glob("cache/**/*.*")}])
    assert seen[0] == seen[1] and SECRET not in repr(seen)
    login = f"Basic {base64.b64encode(f'me:{SECRET}'.encode()).decode()}"
    assert web.asked[0][1:3] == (f"/lines?X-Amz-Signature={SECRET}", login)
    assert all(asked.login and "Signature" in asked.path for asked in web.asked)


@pytest.mark.parametrize("fault", [400, 401, 403, 404, 503, "reset"])
def test_nor_are_they_in_errors(fault, web, caplog):
    put(web.folder / "lines", b"a\nb\n")
    put(web.folder / "names", b"lines 1\n")
    web.always = fault
    for source in [*signed_sources(web), Pieces([(signed(web, "lines"), 1, 1)], QUICK)]:
        with pytest.raises((hr.Error, OSError)) as caught:
            collect(hr.Pipeline(source), on_error="skip")
        error = caught.value
        assert (
            "lines" in str(error) and SECRET not in "".join(traceback.format_exception(error)) + caplog.text
        )
        while error:
            assert SECRET.encode() not in pickle.dumps(error)
            error = error.__cause__ or error.__context__


def test_addresses_that_differ_only_in_their_query_stay_apart(web):
    put(web.folder / "get", b"")
    source = formats.Files([f"{web.url}/get?id={at}" for at in range(2)])
    assert len({sample["path"] for sample in source}) == 2
    assert {asked.path for asked in web.asked} == {"/get?id=0", "/get?id=1"}


@pytest.mark.parametrize(
    "queries", [("?id=0&sig=a", "?id=1&sig=a"), ("?token=0", "?token=1"), ("", "?id=1"), ("?id=1", "")]
)
def test_and_nothing_on_disk_mixes_them_up_though_they_have_one_size_and_date(queries, web):
    web.etags, names = False, [f"get{query}" for query in queries]
    for at, name in enumerate(names):
        put(web.folder / name, b"%d\n" % at)

    def lines(*names):
        source = formats.TextLines([f"{web.url}/{n}" for n in names], storage_options={"local_copy": 1e6})
        return collect(hr.Pipeline(source).cache(web.folder / "cache" / "samples"))

    assert [lines(*names), lines(names[0]), lines(names[1])] == [["0", "1"], ["0"], ["1"]]


@pytest.mark.parametrize(
    "path", ["a%2Fb?alt=media", "a%2Bb", "a+b", "a%3Db", "a//b", "a/b/?x=1", "caf%E9", "caf%C3%A9", "a%2520b"]
)
def test_an_address_is_sent_as_it_was_written(path, web):
    web.always = 404
    with pytest.raises(FileNotFoundError):
        Pieces([(f"{web.url}/{path}",)])[0]
    assert {asked.path for asked in web.asked} == {f"/{path}"}


def test_a_list_may_have_any_names_under_a_web_root(web):
    names = [f"a{mark}b.jpg" for mark in " !#$%&'()*+,:;<=>?@[]^`{|}~é"]
    for name in names:
        put(web.folder / name, name.encode())
    (listed := web.folder / "list").write_text("".join(f"{name}\t1\n" for name in names))
    remote = formats.ImageList(listed, signed(web, ""))
    assert [sample["image"].decode() for sample in collect(hr.Pipeline(remote))] == names


def test_a_loader_over_a_mix_of_cached_sources(data, s3, web, pool):
    web.folder = data

    def batches(bucket, server, **options):
        sources = [formats.TextLines(f"{at}/{n}.txt", **options) for n, at in enumerate([bucket, server])]
        mixed = hr.mix([hr.Pipeline(source).shuffle().cache() for source in sources], [1, 1])
        loader = hr.Loader(mixed.map(str.upper).batch(8), output="numpy", workers=pool)
        return [[list(batch) for batch in loader] for _ in range(2)]

    assert batches("s3://data", web.url, storage_options=s3) == batches(data, data) != [[], []]


def test_a_tables_ids_find_their_images_on_a_server(web, tmp_path):
    for name in ("train/007.png", "train/008.png"):
        put(web.folder / name, command.encoded(command.PIXELS[0]))
    table = put(web.folder / "train.csv", b"label,id\n3,007\n4,008\n5,009\n")
    assert "--root" in command.refusal("check", signed(web, "train.csv"))
    for file in (signed(web, "train.csv"), table):
        found = command.result("check", file, "--root", signed(web, "train/"), "--label", "0", status=1)
        assert (found["good"], [bad["key"] for bad in found["bad"]]) == (2, [f"{web.url}/train/009.png"])
    remote = formats.ImageList(f"{web.url}/train.csv", f"{web.url}/train")
    assert remote.fingerprint() == formats.ImageList(table, web.folder / "train").fingerprint()


def test_and_in_a_bucket_each_has_its_own_extension(s3):
    from moto.s3.models import s3_backends

    objects = {"labels.csv": b"id,label\n1,owl\n2,bus\n", "train/1.png": b"a", "train/2.webp": b"b"}
    for key, value in objects.items():
        s3_backends["123456789012"]["aws"].put_object("many", f"table/{key}", value)
    try:
        samples = list(
            formats.ImageList("s3://many/table/labels.csv", "s3://many/table/train", storage_options=s3)
        )
    finally:
        for key in objects:
            s3_backends["123456789012"]["aws"].delete_object("many", f"table/{key}")
    assert samples == [{"image": b"a", "label": "owl"}, {"image": b"b", "label": "bus"}]


def test_the_command_reads_a_local_list_of_images_on_a_server(web):
    command.image_folder(web.folder / "photos")
    (listed := web.folder / "list.txt").write_text("cat/0.png 0\ndog/5.png 1\n")
    assert command.result("check", listed, "--root", f"{web.url}/photos")["good"] == 2


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_is_told_why_it_cannot_read(web):
    (source := photos(web, 1))[0]
    if not (child := os.fork()):
        try:
            source[0]
        except hr.Error as error:
            os._exit("spawn" not in str(error))
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_a_lists_urls_serve_a_caffe_layer_and_leave_no_secret_in_an_lmdb(web, tmp_path):
    command.image_folder(web.folder)
    lines = f"{web.folder}/cat/0.png 0\n{signed(web, 'cat/1.png').replace('http', 'HTTP')} 1"
    listed, top = put(tmp_path / "list", lines.encode()), [caffe.Blob(), caffe.Blob()]
    with caffe.ImageDataLayer(source=listed, batch_size=2) as layer:
        layer.setup([], top)
        layer.forward([], top)
    np.testing.assert_array_equal(top[0].data.transpose(0, 2, 3, 1)[..., ::-1], command.PIXELS[:2])
    command.result("convert", listed, tmp_path / "db", "--to", "lmdb")
    stored = (tmp_path / "db/data.mdb").read_bytes()
    assert f"00000001_{web.url.replace('http', 'HTTP')}/cat/1.png".encode() in stored
    assert SECRET.encode() not in stored
