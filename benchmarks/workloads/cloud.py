"""The `jpeg` recipe from a bucket that is 30 ms away. It needs the `cloud` extra."""

import os
import subprocess
import sys
from contextlib import contextmanager
from functools import cache, partial
from http.client import HTTPConnection

from harness import Workload

from workloads import _augment, _loaders, _photos, _slow_store, jpeg
from workloads._augment import BATCH, MEAN, SIZE, STD

DELAY_SECONDS = 0.03

workload = Workload(
    "`jpeg`, with each photograph an object in an S3 bucket on loopback that answers after 30 ms. The server "
    "runs on the same cores. headrace signs its requests. torch fetches in `__getitem__`, unsigned, over a "
    "connection that each worker keeps. `local`: headrace on the same files, from the page cache.",
    _augment.check,
    data=_photos.build,
)


@contextmanager
def serving(root):
    command = [sys.executable, "-I", _slow_store.__file__, root, str(DELAY_SECONDS)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        try:
            yield int(server.stdout.readline())
        finally:
            server.kill()


@workload.headrace
def headrace(root):
    import headrace as hr
    from headrace import formats
    from headrace import transforms as T

    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        del os.environ[name]  # They could send requests elsewhere.
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    with serving(root) as port:
        options = {"endpoint": f"http://127.0.0.1:{port}", "access_key_id": "made", "secret_access_key": "up"}
        source = formats.ImageFolder(f"s3://{_slow_store.BUCKET}", storage_options=options)
        crop = T.RandomResizedCrop(SIZE, antialias=False)
        steps = T.DecodeImage(), crop, T.RandomFlip(), T.Normalize(MEAN, STD), T.ChannelsFirst()
        yield from hr.Pipeline(source).shuffle().map(*steps).batch(BATCH).repeat()


@workload.variant("local")
def local(root):
    return _augment.pipeline(root, antialias=False)


@cache
def connection(port):
    return HTTPConnection("127.0.0.1", port), os.memfd_create("photo")


def load(port, photo):
    key, label = photo
    http, descriptor = connection(port)
    http.request("GET", f"/{_slow_store.BUCKET}/{key}")
    # `jpeg` decodes from a path, so the bytes get one, in memory. That is microseconds beside the wait.
    os.ftruncate(descriptor, os.pwrite(descriptor, http.getresponse().read(), 0))
    return jpeg.load_with_opencv((f"/proc/self/fd/{descriptor}", label))


@workload.peer("torch")
def torch(root):
    photos = [(os.path.relpath(path, root), label) for path, label in _photos.listing(root)]
    with serving(root) as port:
        yield from _loaders.torch_loader(partial(load, port), photos, BATCH, shuffle=True)
