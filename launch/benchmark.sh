#!/usr/bin/env bash
# Times cssl-jax beside a PyTorch baseline, in the environment of test-torch.sh. It takes about
# half an hour, once that is installed.
#
#   launch/benchmark.sh --out=FILE.json [--only=NAME,...] [--smoke]
set -euo pipefail
export CSSL_VENV=${CSSL_VENV:-$(dirname "$0")/../.venv-torch}
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh"

prepare_environment download,dev
"$VENV/bin/python" -m pip install -q -c "$ROOT/constraints.txt" timm torch torchvision
PYTHONPATH=$ROOT${PYTHONPATH:+:$PYTHONPATH} exec "$VENV/bin/python" -m benchmarks.speed "$@"
