#!/usr/bin/env bash
# Checks cssl-jax on a GPU. Each call works for nine minutes, and the next goes on from there.
# docs/speed.md lists the parts.
#
#   launch/gpu-check.sh --out=DIR [--cifar20=DIR] [--photos=DIR] [--only=GROUP,...] [--minutes=N]
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh"

prepare_environment download,dev
PYTHONPATH=$ROOT${PYTHONPATH:+:$PYTHONPATH} exec "$VENV/bin/python" -m benchmarks.gpu_check "$@"
