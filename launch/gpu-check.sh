#!/usr/bin/env bash
# Checks cssl-jax on a GPU. Each call works for nine minutes, and the next goes on from there.
#
#   launch/gpu-check.sh --out=DIR [--cifar20=DIR] [--photos=DIR] [--only=GROUP,...] [--minutes=N]
#
#   tests     The recorded cases and the quick tests, in full float32.
#   numerics  bfloat16 and fused attention against float32, and a run that is killed and resumed.
#   speed     launch/benchmark.sh at the papers' batch sizes. Its PyTorch needs a driver from 580 on.
#   cifar20   The paper's ResNet-18 for 500 epochs a task, with fine-tuning, CaSSLe and AugNeg.
#   photos    adapt, adapt:simclr, embed beside PyTorch, and 400 of ImageNet-100's steps. The folder
#             has train/<class>/ and test/<class>/, with four classes or more.
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh"

prepare_environment download,dev
PYTHONPATH=$ROOT${PYTHONPATH:+:$PYTHONPATH} exec "$VENV/bin/python" -m benchmarks.gpu_check "$@"
