"""An async training service. Run it as `python examples/training_service DATA STATE`; see docs/service.md."""

import argparse
from pathlib import Path

import uvicorn
from routes import make_app

parser = argparse.ArgumentParser(prog="training_service", description=__doc__)
parser.add_argument("data", type=Path, help="the folder whose image folders jobs may read")
parser.add_argument("state", type=Path, help="the folder for checkpoints")
parser.add_argument("--host", default="127.0.0.1", help="there is no login, so the default is loopback")
parser.add_argument("--port", type=int, default=8000)
parser.add_argument("--workers", type=int, help="processes for all jobs together (default: one a core)")
options = parser.parse_args()
if not options.data.is_dir():
    parser.error(f"{options.data} is not a folder")
options.state.mkdir(parents=True, exist_ok=True)

app = make_app(options.data.resolve(), options.state, options.workers)
# With no limit, one stalled client would keep SIGTERM from saving the jobs.
uvicorn.run(app, host=options.host, port=options.port, timeout_graceful_shutdown=5)
