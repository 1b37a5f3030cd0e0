"""Servers on loopback. Every client in this folder is given its keys and its endpoint."""

import gzip
import io
import logging
import os
import socket
import struct
import tarfile

import h5py
import numpy as np
import pytest
from cloud import (
    ODD_NAMES,
    SECRET,
    noise,
    write_records,
    zstd,
)
from coco import write_coco
from command import put
from documents import megatron
from faulty_server import Server


@pytest.fixture(scope="module", autouse=True)
def _no_real_cloud():
    """obstore asks a cloud's metadata service whenever it lacks keys, and no setting turns that off."""
    for library in ("obstore", "aiohttp", "moto", "flask", "flask_cors"):
        pytest.importorskip(library)
    if [name for _, name in socket.if_nameindex()] != ["lo"] and not os.environ.get("HEADRACE_TEST_CLOUD"):
        pytest.skip("run .ci/test-cloud, which gives these tests no network but loopback")
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("AWS_", "AZURE_", "GOOGLE_")) or name.lower().endswith("_proxy"):
                patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")  # For boto3.
        yield


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    images = [f"{kind}/{name}.jpg" for kind in ("cat", "cat-2", "cat/in") for name in ("1", "b #%2", "B")]
    for seed, name in enumerate([*images, "cat/.x.jpg", ".junk/1.jpg", "cat/notes.txt"]):
        put(root / "images" / name, noise(100 + seed, seed))
    (root / "images" / "bat").mkdir()
    (root / "list.txt").write_text("".join(f"images/{name}\t{at}\n" for at, name in enumerate(images)))
    for seed, name in enumerate(ODD_NAMES):
        put(root / "odd" / name, noise(seed * 7, seed))
    for shard in range(2):
        write_records(root / f"{shard}.tfrecord", 12, 100, shard)
        write_records(root / f"{shard}.tfrecord.gz", 12, 100, shard, "gzip")
        put(root / f"{shard}.txt", b"".join(b"line %d %d\r\n" % (shard, at) for at in range(20)))
        put(root / f"{shard}.jsonl", b"".join(b'{"n": [%d, %d]}\n\n' % (shard, at) for at in range(20)))
        megatron(root / f"{shard}.bin", [[range(shard, at)] for at in range(9)])
        with tarfile.open(root / f"{shard}.tar", "w") as archive:
            for index in range(9):
                (member := tarfile.TarInfo(f"{shard}{index}.bin")).size = 600
                archive.addfile(member, io.BytesIO(noise(600, index)))
        put(root / f"{shard}.tgz", gzip.compress((root / f"{shard}.tar").read_bytes()))
        for ending in ("tar", "txt"):
            put(root / f"0{shard}.{ending}.zst", zstd.compress((root / f"{shard}.{ending}").read_bytes()))
        with h5py.File(root / f"{shard}.h5", "w") as file:
            file["plain"] = np.arange(40).reshape(10, 4) + shard
            file.create_dataset("packed", data=np.arange(10) * shard, chunks=(3,), compression="gzip")
            file["text"] = [f"row {at}" for at in range(10)]
            file["linked"] = h5py.ExternalLink("0.h5", "plain")
    write_coco(root / "coco")
    put(root / "cifar.bin", b"".join(b"\1\2" + noise(3072, at) for at in range(7)))
    put(root / "cifar10.bin", b"".join(b"\3" + noise(3072, at) for at in range(7)))
    put(root / "digits.gz", gzip.compress(struct.pack(">4I", 0x803, 9, 2, 2) + noise(36)))
    put(root / "labels", struct.pack(">2I", 0x801, 9) + bytes(range(9)))
    return root


@pytest.fixture(scope="module")
def s3(data):
    """The options for a server whose bucket `data` is a copy of that folder, and whose `many` is large."""
    import boto3
    from moto.s3.models import s3_backends
    from moto.server import ThreadedMotoServer

    assert os.environ["AWS_EC2_METADATA_DISABLED"] == "true"
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    url = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    keys = {"aws_access_key_id": "made-up", "aws_secret_access_key": SECRET}
    client = boto3.client("s3", "us-east-1", endpoint_url=url, **keys)
    for bucket in ("data", "many"):
        client.create_bucket(Bucket=bucket)
    for path in data.rglob("*"):
        key = str(path.relative_to(data))
        if path.is_file():
            client.put_object(Bucket="data", Key=key, Body=path.read_bytes())
        elif path.name in ("bat", "cat"):  # As a console makes folders.
            client.put_object(Bucket="data", Key=f"{key}/")
    for index in range(1100):  # Requests would take seconds.
        s3_backends["123456789012"]["aws"].put_object("many", f"all/{index:04}", b"%d" % index)
    yield {"endpoint": url, "access_key_id": "made-up", "secret_access_key": SECRET}
    server.stop()


@pytest.fixture
def web(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with Server(tmp_path) as server:
        yield server
        server.shutdown()
