#!/usr/bin/env bash
# Runs the tests with timm, transformers and the trackers, in an environment of their own,
# .venv-torch. PyTorch takes several GB, and the tests download pretrained models.
set -euo pipefail
export CSSL_VENV=${CSSL_VENV:-$(dirname "$0")/../.venv-torch}
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh"

prepare_environment download,dev
cd "$ROOT"
"$VENV/bin/python" -m pip install -q -c constraints.txt timm torch torchvision transformers \
  mlflow-skinny wandb
exec "$VENV/bin/python" -m pytest -m torch "$@"
