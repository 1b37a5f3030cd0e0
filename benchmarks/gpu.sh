#!/usr/bin/env bash
# The tests that need a GPU, and then its benchmarks. Arguments go to run.py.
set -euo pipefail
cd "$(dirname "$0")/.."
python -m pytest -n0 -m gpu
python benchmarks/run.py gpu jpeg-gpu --no-install "$@"
