"""The example service, as a real server on a loopback port."""

import io
import re
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest
import watching
from PIL import Image

pytestmark = pytest.mark.slow

SERVICE = Path(__file__).parents[2] / "examples/training_service"
WORKERS = 2

# The server may have kernels to compile, and each look is a request to it.
eventually = partial(watching.eventually, seconds=120, pause=0.05)


def picture(label, seed=0):
    """Noise, with more red for label 0 and more green for 1."""
    pixels = np.random.default_rng(seed).integers(0, 128, (24, 32, 3), np.uint8)
    pixels[..., label] += 127
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


class Server:
    def __init__(self, process, http, state):
        self.process, self.http, self.state = process, http, state

    def create(self, name, **spec):
        assert self.http.put(f"/jobs/{name}", json=spec).status_code == 201

    def upload(self, name, body, label=0):
        return self.http.post(f"/jobs/{name}/uploads", params={"label": label}, content=body)

    def job(self, name):
        return self.http.get(f"/jobs/{name}").raise_for_status().json()

    def order(self, name, verb):
        return self.http.post(f"/jobs/{name}/{verb}").raise_for_status().json()

    def reach(self, name, field, least):
        def look():
            job = self.job(name)
            assert job["status"] != "failed", job["error"]
            return job[field] >= least

        eventually(look)

    def weights(self, name):
        with np.load(self.state / f"{name}.npz") as saved:
            return saved["weights"]

    def workers(self):
        return psutil.Process(self.process.pid).children()

    def end(self, how):
        self.process.send_signal(how)
        self.process.wait()


@contextmanager
def serving(data, state):
    log = state.with_suffix(".log")
    command = [sys.executable, SERVICE, data, state, "--port=0", f"--workers={WORKERS}"]

    def address():
        assert process.poll() is None, log.read_text()
        return re.search(r"running on (\S+)", log.read_text())

    with open(log, "w") as file, subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=file) as process:
        try:
            with httpx.Client(base_url=eventually(address)[1], timeout=120, trust_env=False) as http:
                yield Server(process, http, state)
        finally:
            process.kill()


@contextmanager
def frozen(processes):
    with ExitStack() as stack:
        for process in processes:
            process.suspend()
            stack.callback(process.resume)
        yield


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    top = tmp_path_factory.mktemp("service")
    for folder, count in ("data/colours", 150), ("private", 2):
        for index in range(count):
            file = top / folder / ("red", "verdant")[index % 2] / f"{index}.jpg"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(picture(index % 2, index))
    (top / "data/colours/red/torn\udce9.jpg").write_bytes(b"torn")  # Its name is Latin-1.
    (top / "data/link").symlink_to(top / "private")
    (top / "data/empty").mkdir()
    return top / "data"


@pytest.fixture(scope="module")
def server(data):
    with serving(data, data.parent / "state") as server:
        yield server


def test_it_listens_on_loopback_alone(server):
    assert server.http.get("/health").json() == "ok"
    sockets = psutil.Process(server.process.pid).net_connections()
    assert [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN] == ["127.0.0.1"]


def test_a_bad_upload_is_named_and_training_goes_on(server):
    server.create("mixed", classes=2)
    server.upload("mixed", picture(0))
    server.reach("mixed", "samples", 1)  # Far short of a batch, so max_wait sent it.

    bodies = b"not an image", b"", picture(0)[:-40]
    bad = {server.upload("mixed", body).json()["id"] for body in bodies}
    eventually(lambda: set(server.job("mixed")["bad"]) == bad)
    server.upload("mixed", picture(1), label=1)
    server.reach("mixed", "samples", 2)

    job = server.order("mixed", "stop")
    assert (job["status"], job["samples"], set(job["bad"])) == ("stopped", 2, bad)
    assert "empty" in job["bad"]["1-2"]


def test_a_job_that_got_only_bad_uploads_stops_cleanly(server):
    server.create("unlucky", classes=2)
    bad = server.upload("unlucky", b"not an image").json()["id"]
    job = server.order("unlucky", "stop")
    assert (job["status"], list(job["bad"]), job["lost_from"]) == ("stopped", [bad], [])


def test_a_full_queue_answers_429_and_a_stop_trains_all_that_was_accepted(server):
    server.create("busy", classes=2)
    server.upload("busy", body := picture(0))
    server.reach("busy", "samples", 1)
    accepted = 1
    with frozen(server.workers()):
        while (reply := server.upload("busy", body)).status_code == 202:
            accepted += 1
            assert accepted < 1000
        assert (reply.status_code, reply.headers["Retry-After"]) == (429, "1")
        assert server.http.get("/health").status_code == 200
    assert server.order("busy", "stop")["samples"] == accepted
    assert server.upload("busy", body).status_code == 409

    assert server.order("busy", "resume")["status"] == "running"
    assert server.upload("busy", body).json() == {"id": "2-0"}
    assert server.order("busy", "stop")["samples"] == accepted + 1


def test_two_jobs_share_the_workers_and_have_stats_of_their_own(server):
    counts = {"left": 3, "right": 5}
    for name, count in counts.items():
        server.create(name, classes=2)
        for _ in range(count):
            server.upload(name, picture(0))
    for name, count in counts.items():
        server.reach(name, "samples", count)
    assert 1 <= len(server.workers()) <= WORKERS
    stats = server.http.get("/stats").json()
    assert {name: stats[name]["stages"][0]["items"] for name in counts} == counts

    server.order("left", "stop")
    server.upload("right", picture(0))
    assert server.order("right", "stop")["samples"] == 6


def test_uploads_are_checked(server):
    server.create("strict", classes=2)
    limit = 8 * 2**20
    assert server.upload("strict", bytes(limit + 1)).status_code == 413
    assert server.upload("strict", iter([bytes(limit), b"0"])).status_code == 413  # With no Content-Length.
    assert [server.upload("strict", b"0", label).status_code for label in (-1, 2, "cat")] == [422] * 3
    assert server.upload("absent", b"0").status_code == 404
    assert server.http.put("/jobs/strict", json={"classes": 2}).status_code == 409
    assert server.upload("strict", picture(0).ljust(limit, b"\0")).json() == {"id": "1-0"}
    assert server.order("strict", "stop")["samples"] == 1


def test_a_client_is_kept_inside_the_two_folders(server, data):
    before = sorted(data.parent.rglob("*"))
    outside = "../private", "colours/../../private", "link", str(data.parent / "private")
    unusable = "absent", "empty", "", "a\0b", "a" * 5000
    for status, folders in (403, outside), (422, unusable):
        for folder in folders:
            assert server.http.put("/jobs/nosy", json={"folder": folder}).status_code == status, folder
    for name in "..%2Fout", "%2E%2E", "out%0A", "a" * 65:
        assert server.http.put(f"/jobs/{name}", json={"classes": 2}).status_code in (404, 422), name
    assert sorted(data.parent.rglob("*")) == before


def test_jobs_outlive_a_stop_sigterm_and_sigkill(data, tmp_path):
    state = tmp_path / "state"
    with serving(data, state) as server:
        server.create("folder", folder="colours")
        server.reach("folder", "steps", 1)
        steps = server.order("folder", "stop")["steps"]
        server.order("folder", "resume")
        server.reach("folder", "steps", steps + 1)
        server.create("idle", classes=2)
        server.order("idle", "stop")
        server.create("live", classes=2)
        replies = [server.upload("live", body) for body in [b"bad", *[picture(0)] * 5]]
        assert [reply.status_code for reply in replies] == [202] * 6
        steps, workers = server.job("folder")["steps"], server.workers()
        server.end(signal.SIGTERM)
        assert not any(worker.is_running() for worker in workers)

    with serving(data, state) as server:
        assert server.job("folder")["steps"] >= steps
        assert server.job("idle")["status"] == "stopped"
        live = server.job("live")
        assert (live["status"], live["samples"], live["lost_from"]) == ("running", 5, [])
        assert list(live["bad"]) == ["1-0"]
        last = server.upload("live", picture(0)).json()["id"]
        server.end(signal.SIGKILL)

    with serving(data, state) as server:
        assert server.job("live")["lost_from"] == [last]
        server.reach("folder", "steps", max(steps + 1, 12))
        job = server.order("folder", "stop")
        server.create("unbroken", folder="colours", max_steps=job["steps"])
        eventually(lambda: server.job("unbroken")["status"] != "running")
        assert server.order("unbroken", "stop") == {**job, "status": "done", "max_steps": job["steps"]}
        assert np.array_equal(server.weights("folder"), server.weights("unbroken"))
        assert job["loss"] < 0.3
        assert [Path(file).name for file in job["bad"]] == [r"torn\udce9.jpg"]


def test_a_job_that_fails_says_why_and_can_be_resumed(server, data):
    (file := data / "ruined/red/0.jpg").parent.mkdir(parents=True)
    file.write_bytes(picture(0)[:-40])
    server.create("ruined", folder="ruined", max_steps=2)
    eventually(lambda: server.job("ruined")["status"] == "failed")
    assert "ruined/red/0.jpg" in server.order("ruined", "stop")["error"]

    file.write_bytes(picture(0))
    server.order("ruined", "resume")
    eventually(lambda: server.job("ruined")["status"] != "running")
    job = server.job("ruined")
    assert (job["status"], job["error"], job["steps"]) == ("done", None, 2)
