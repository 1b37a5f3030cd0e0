"""A service that trains on rollouts: `python examples/training_service STATE`. See docs/service.md."""

import argparse
from pathlib import Path

import uvicorn
from routes import make_app
from trainer import Trainer

parser = argparse.ArgumentParser(prog="training_service", description=__doc__)
parser.add_argument("state", type=Path, help="the folder for the checkpoint")
parser.add_argument("--rewards", default="http://127.0.0.1:8001/score", help="the reward server's URL")
parser.add_argument("--max-lag", type=int, default=16, help="the steps by which a rollout may be out of date")
parser.add_argument("--host", default="127.0.0.1", help="there is no login, so the default is loopback")
parser.add_argument("--port", type=int, default=8000)
options = parser.parse_args()
if options.max_lag < 0:
    parser.error("--max-lag cannot be negative")
options.state.mkdir(parents=True, exist_ok=True)

app = make_app(Trainer(options.state / "checkpoint.npz", options.rewards, options.max_lag))
# With no limit, one stalled client would keep SIGTERM from saving the checkpoint.
uvicorn.run(app, host=options.host, port=options.port, access_log=False, timeout_graceful_shutdown=5)
