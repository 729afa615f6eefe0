# shellcheck shell=bash
# Sourced by the launchers. `prepare_environment EXTRAS` makes $VENV ready to use.
#
#   CSSL_VENV    the environment's directory (default: .venv in the checkout)
#   CSSL_PYTHON  the Python to make it with (default: the newest that works)
#   CSSL_DEVICE  cpu, cuda12, cuda13 or tpu (default: what the machine has)

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
VENV=${CSSL_VENV:-$ROOT/.venv}
[[ $VENV == /* ]] || VENV=$PWD/$VENV
# Holds `creating` or `updating` while an install runs, and afterwards what was installed.
STATE=$VENV/.cssl-jax-state

fail() {
  echo "Error: $*" >&2
  exit 2
}

device() {
  if [[ -n ${CSSL_DEVICE:-} ]]; then
    [[ $CSSL_DEVICE =~ ^(cpu|cuda1[23]|tpu)$ ]] ||
      fail "CSSL_DEVICE must be cpu, cuda12, cuda13 or tpu."
    echo "$CSSL_DEVICE"
  elif [[ $(nvidia-smi -L 2>/dev/null) == GPU* ]]; then
    echo cuda12
  # Google's PCI vendor number, with the device numbers by which JAX knows a TPU.
  elif grep -qsE '^PCI_ID=1AE0:00(27|56|5E|62|63|6F|76|7C|83)$' /sys/bus/pci/devices/*/uevent; then
    echo tpu
  else
    echo cpu
  fi
}

# One Python of each minor version from 3.11, newest first: a newer one gets a faster JAX.
pythons() {
  local python candidates=("${CSSL_PYTHON:-}")
  if [[ -z ${CSSL_PYTHON:-} ]]; then
    candidates=(python3 python3.{11..20} "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.*/bin/python)
  fi
  for python in "${candidates[@]}"; do
    "$python" -c 'import sys, ensurepip
if sys.version_info >= (3, 11): print(sys.version_info[1], sys.executable)' 2>/dev/null || true
  done | sort -s -u -k1,1nr | cut -d' ' -f2-
}

# uv is several times faster. pip steps in where only its configuration reaches the packages.
install_packages() {
  local extras=$1 again=${2:-} python=$VENV/bin/python index
  local what=(-c constraints.txt -e ".[$extras]" ${again:+--force-reinstall})
  "$python" -m pip --version >/dev/null 2>&1 || "$python" -m ensurepip >/dev/null || return 1
  index=${PIP_INDEX_URL:-$("$python" -m pip config get global.index-url 2>/dev/null || true)}
  (
    cd "$ROOT" || exit 1
    "$python" -m pip install -q uv &&
      "$python" -m uv pip install -q --system-certs ${index:+--default-index "$index"} \
        --python "$python" "${what[@]}" && exit
    "$python" -m pip install "${what[@]}"
  ) >&2 || return 1
  # Proves the install, and leaves the bytecode that makes each later start seconds shorter.
  PYTHONDONTWRITEBYTECODE='' "$python" -c 'import cssl_jax.main'
}

create_environment() {
  local extras=$1 python found
  found=$(pythons)
  [[ -n $found ]] || fail "cssl-jax needs Python 3.11 or newer, with its venv module" \
    "(python3-venv on Debian and Ubuntu). Install it, or name it in CSSL_PYTHON."
  while read -r python <&3; do
    echo "Installing cssl-jax[$extras] in $VENV with $python. This happens once." >&2
    rm -rf "$VENV"
    mkdir -p "$VENV"
    echo creating >"$STATE"
    "$python" -m venv "$VENV" && install_packages "$extras" && return
  done 3<<<"$found"
  fail "The install failed, for the reason above. The same command tries again."
}

ensure_installed() {
  local extras=$1 state sources
  state=$(cat "$STATE" 2>/dev/null || true)
  sources=$(cat "$ROOT/pyproject.toml" "$ROOT/constraints.txt" - <<<"$ROOT" | cksum)
  if [[ $state == creating || -z $(ls -A "$VENV" 2>/dev/null) ]]; then
    create_environment "$extras"
  elif ! "$VENV/bin/python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
    fail "$VENV has no working Python 3.11 or newer. Remove it, or set CSSL_VENV to another place."
  elif [[ $state == "$sources $extras" || $state == "$sources $extras",* ]]; then
    return
  else
    # Never made anew: it may hold the user's own packages.
    echo "Updating cssl-jax[$extras] in $VENV." >&2
    echo updating >"$STATE"
    install_packages "$extras" "$([[ $state != updating ]] || echo again)" ||
      fail "The install failed, for the reason above. The same command tries again."
  fi
  echo "$sources $extras" >"$STATE"
}

prepare_environment() {
  local extras=$1 accelerator
  accelerator=$(device) || exit
  [[ $accelerator == cpu ]] || extras=$accelerator,$extras
  mkdir -p "$(dirname "$VENV")"
  {
    # Launchers that start together wait for one install.
    if command -v flock >/dev/null; then flock 9; fi
    ensure_installed "$extras"
  } 9>"$VENV.lock"
}
