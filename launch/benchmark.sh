#!/usr/bin/env bash
# Times cssl-jax beside a PyTorch baseline, in the environment of test-torch.sh. It takes about
# half an hour, once that is installed.
#
#   launch/benchmark.sh --out=FILE.json [--only=NAME,...] [--smoke]
set -euo pipefail
# shellcheck source=launch/torch-environment.sh
source "$(dirname "$0")/torch-environment.sh"

prepare_torch_environment timm
PYTHONPATH=$ROOT${PYTHONPATH:+:$PYTHONPATH} exec "$VENV/bin/python" -m benchmarks.speed "$@"
