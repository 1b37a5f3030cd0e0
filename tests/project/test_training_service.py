"""The example service, as a real server on a loopback port, beside a reward server that the tests control."""

import json
import re
import signal
import subprocess
import sys
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest
import watching
from prometheus_client.parser import text_string_to_metric_families

pytestmark = pytest.mark.slow

SERVICE = Path(__file__).parents[2] / "examples/training_service"
MAX_AHEAD, QUEUED = 128, 64
TRAINED, STALE, UNSCORABLE = (f"trainer_rollouts_total:{name}" for name in ("trained", "stale", "unscorable"))
WAITING = "trainer_rollouts_waiting"

# Each look is a request to the server.
eventually = partial(watching.eventually, seconds=90, pause=0.05)


def rollout(number, version=0):
    """Its tokens spell its number."""
    return {"version": version, "prompt": number % 16, "tokens": list(divmod(number, 16))}


def number_of(rollout):
    return 16 * rollout["tokens"][0] + rollout["tokens"][1]


class Rewards(ThreadingHTTPServer):
    """`answer(number, tries)` gives a status and a reward, and may block."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Scoring)
        self.url, self.tries = f"http://127.0.0.1:{self.server_port}/score", Counter()
        self.answer, self.released = lambda number, tries: (200, 1.0), threading.Event()

    def held(self):
        self.released.wait()
        return 200, 1.0


class Scoring(BaseHTTPRequestHandler):
    def do_POST(self):
        number = number_of(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.server.tries[number] += 1
        status, reward = self.server.answer(number, self.server.tries[number])
        with suppress(OSError):  # The service has stopped.
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"reward": reward}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def rewards():
    with Rewards() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.released.set()
        server.shutdown()


class Server:
    def __init__(self, process, http, log):
        self.process, self.http, self.log = process, http, log

    def push(self, number, version=0):
        return self.http.post("/rollouts", json=rollout(number, version))

    def accept(self, numbers):
        for number in numbers:
            assert self.push(number).status_code == 202

    def metrics(self):
        """By name and label, as in `trainer_rollouts_total:stale`."""
        families = text_string_to_metric_families(self.http.get("/metrics").raise_for_status().text)
        samples = [sample for family in families for sample in family.samples]
        figures = {":".join([sample.name, *sample.labels.values()]): sample.value for sample in samples}
        assert len(figures) == len(samples), "Prometheus refuses a series that comes twice"
        return figures

    def reach(self, name, least):
        return eventually(lambda: (figures := self.metrics())[name] >= least and figures)

    def end(self, how):
        self.process.send_signal(how)
        self.process.wait()


@contextmanager
def listening(log, *arguments):
    def address():
        assert process.poll() is None, log.read_text()
        return re.search(r"running on (\S+)", log.read_text())

    command = [sys.executable, *arguments]
    with open(log, "w") as file, subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=file) as process:
        try:
            with httpx.Client(base_url=eventually(address)[1], timeout=90, trust_env=False) as http:
                yield Server(process, http, log)
        finally:
            process.kill()


def serving(folder, url, max_lag=1000):
    options = "--port=0", f"--rewards={url}", f"--max-lag={max_lag}"
    return listening(folder / "service.log", SERVICE, folder / "state", *options)


def saved(folder):
    """The checkpoint's weights, its outcomes, and the numbers of its waiting rollouts."""
    with np.load(folder / "state/checkpoint.npz") as file:
        _, outcomes, waiting = json.loads(file["record"].item())
        return file["weights"], outcomes, list(map(number_of, waiting))


def test_it_listens_on_loopback_alone_and_checks_what_is_pushed(tmp_path, rewards):
    with serving(tmp_path, rewards.url) as server:
        assert server.http.get("/health").json() == "ok"
        sockets = psutil.Process(server.process.pid).net_connections()
        assert [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN] == ["127.0.0.1"]

        post, limit = partial(server.http.post, "/rollouts"), 2**18
        for field, value in (
            ("prompt", 16),
            ("tokens", []),
            ("tokens", [-1]),
            ("version", "new"),
            ("reward", 1),
        ):
            reply = post(json=rollout(0) | {field: value})
            assert reply.status_code == 422 and field in reply.json()["detail"]
        assert [post(content=body).status_code for body in (b"", b"[]", b"\xff")] == [422] * 3
        assert post(content=bytes(limit + 1)).status_code == 413
        assert post(content=iter([bytes(limit), b"0"])).status_code == 413  # With no Content-Length.
        assert server.push(0, version=1).status_code == 409
        assert post(content=json.dumps(rollout(5)).ljust(limit)).status_code == 202
        assert server.reach(TRAINED, 1)[WAITING] == 0  # Far short of a batch, so max_wait sent it.
        assert rewards.tries == {5: 1}


def test_failed_calls_are_retried_and_the_metrics_count_them(tmp_path, rewards):
    first_answers = {1: (503, None), 2: (404, None), 3: (200, float("nan")), 4: (200, "high"), 5: (422, None)}
    rewards.answer = lambda number, tries: first_answers.get(number, (200, 1.0)) if tries < 3 else (200, 1.0)
    with serving(tmp_path, rewards.url) as server:
        server.accept(range(40))
        figures = server.reach(TRAINED, 39)
        assert server.http.get("/metrics").headers["Content-Type"].startswith("text/plain; version=")
        assert "503" in server.log.read_text()
    assert [figures[name] for name in (TRAINED, UNSCORABLE, STALE, WAITING)] == [39, 1, 0, 0]
    assert figures["headrace_retries_total"] == rewards.tries.total() - 40 == 8
    assert figures["headrace_stage_items_total:lister"] == 40
    assert (figures["headrace_stage_depth:pusher"], figures["trainer_reward"]) == (0, 1)


def test_a_slow_rollout_is_overtaken_and_never_trained_on_once_it_is_stale(tmp_path, rewards):
    rewards.answer = lambda number, tries: (500 if number == 1 else 200, 1.0) if number else rewards.held()
    with serving(tmp_path, rewards.url, max_lag=2) as server:
        server.accept([0, 1])
        for step in range(3):
            server.accept([2 + step])
            server.reach(TRAINED, step + 1)
        assert (server.push(5, version=0).status_code, server.http.get("/policy").json()["version"]) == (
            409,
            3,
        )
        rewards.released.set()
        figures = server.reach(STALE, 2)
    assert (figures[TRAINED], figures[WAITING]) == (3, 0)
    assert figures["trainer_lag_steps_bucket:2.0"] == figures["trainer_lag_steps_count"] == 3


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_an_outage_holds_producers_back_and_a_restart_loses_nothing(tmp_path, rewards, how):
    with serving(tmp_path, rewards.url) as server:
        server.accept(range(10))
        server.reach(TRAINED, 10)
        rewards.answer = lambda number, tries: rewards.held() if number % 2 else (503, None)
        accepted = 10
        while (reply := server.push(accepted)).status_code == 202:
            accepted += 1
            assert accepted <= 10 + MAX_AHEAD + QUEUED
        assert (reply.status_code, reply.headers["Retry-After"]) == (429, "1")
        assert server.metrics()[WAITING] == accepted - 10
        policy = server.http.get("/policy").json()
        server.end(how)
    assert saved(tmp_path)[2] == list(range(10, accepted))

    with serving(tmp_path, rewards.url) as server:
        assert server.http.get("/policy").json() == policy
        rewards.answer = lambda number, tries: (200, 1.0)
        rewards.released.set()
        server.reach(TRAINED, accepted)
        server.end(how)
    weights, outcomes, waiting = saved(tmp_path)
    assert (outcomes, waiting) == ({"trained": accepted, "stale": 0, "unscorable": 0}, [])
    assert np.isfinite(weights).all()


def test_sigterm_in_mid_flow_accounts_for_every_accepted_rollout(tmp_path, rewards):
    accepted = []

    def produce():
        with suppress(httpx.TransportError):
            while True:
                if server.push(len(accepted) % 256).status_code == 202:
                    accepted.append(True)

    for _ in range(2):
        with serving(tmp_path, rewards.url) as server:
            (producer := threading.Thread(target=produce)).start()
            server.reach(TRAINED, len(accepted) + 100)
            server.end(signal.SIGTERM)
            producer.join()
        _, outcomes, waiting = saved(tmp_path)
        assert outcomes["trained"] + len(waiting) == len(accepted)


def test_a_step_that_fails_is_reported_and_its_rollouts_are_kept(tmp_path, rewards):
    (tmp_path / "state").mkdir()
    np.savez(tmp_path / "state/checkpoint.npz", weights=np.zeros((1, 16)), record=b'[0, {"trained": 0}, []]')
    with serving(tmp_path, rewards.url) as server:
        server.accept([3])  # Those weights have no row for its prompt.
        eventually(lambda: server.http.get("/health").status_code == 503)
        assert server.push(4).status_code == 503 and "IndexError" in server.log.read_text()
        server.end(signal.SIGTERM)
    assert saved(tmp_path)[2] == [3]


def test_the_three_programs_learn_together_and_sigkill_goes_back_to_a_checkpoint(tmp_path):
    with listening(tmp_path / "rewards.log", SERVICE / "rewards.py", "0") as rewards:
        url = rewards.http.base_url.join("/score")
        with serving(tmp_path, url, max_lag=16) as server:
            command = [sys.executable, SERVICE / "producer.py", str(server.http.base_url)]
            with subprocess.Popen(command) as producer:
                try:
                    figures = server.reach("trainer_reward", 0.5)  # By chance it would be 1/16.
                    eventually((tmp_path / "state/checkpoint.npz").exists)
                finally:
                    producer.kill()
            server.end(signal.SIGKILL)
        assert figures["headrace_retries_total"] > 0
        _, outcomes, waiting = saved(tmp_path)
        with serving(tmp_path, url) as server:
            assert outcomes["trained"] > 0 and server.reach(TRAINED, outcomes["trained"] + len(waiting))
