#!/usr/bin/env bash
# Runs every check but the tests: lint, format, types, the import rule and the shell scripts.
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh"

prepare_environment download,dev
cd "$ROOT"
PATH=$VENV/bin:$PATH
ruff check .
ruff format --check .
mypy
lint-imports
shellcheck .ci/run launch/*.sh
