#!/usr/bin/env bash
# Runs cssl-jax with the given arguments, and installs it in .venv on first use.
#
#   launch/local.sh --config=configs/demo.py
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh"

prepare_environment download
exec "$VENV/bin/python" -m cssl_jax.main "$@"
