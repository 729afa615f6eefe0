#!/usr/bin/env bash
# Runs the last commit's notebook from its first cell, in a temporary environment with the versions
# of Colab's packages. It needs Python 3.12, and the notebook's install downloads about 1 GB.
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh"

prepare_environment download,dev
cd "$ROOT"
python=$(CSSL_PYTHON='' pythons | while read -r each; do
  [[ $("$each" --version) != "Python 3.12."* ]] || echo "$each"
done)
if [[ -z $python ]]; then
  echo "Skipped: there is no Python 3.12, which Colab has." >&2
  exit
fi
colab=$(mktemp -d)
trap 'rm -rf "$colab"' EXIT
"$python" -m venv "$colab"
"$colab/bin/python" -m pip install -q --no-compile -r tests/colab/packages.txt
"$VENV/bin/python" tests/tour.py "$colab"
