#!/usr/bin/env bash
# Runs cssl-jax on every worker of a Cloud TPU that you have created.
#
#   launch/tpu.sh start TPU [--dry-run] [--GCLOUD-FLAG[=VALUE]...] -- ARGUMENT...
#   launch/tpu.sh status|stop TPU [--dry-run] [--GCLOUD-FLAG[=VALUE]...]
#   launch/tpu.sh start my-tpu --zone=us-central2-b -- --config=cifar100 --workdir=gs://bucket/run
#
# `start` copies this checkout, installs it and leaves it running. What follows -- goes to
# cssl-jax. `status` shows the end of each worker's log, and `stop` saves and ends the run.
#
# Paths are the workers', from ~/cssl-jax, so keep a config of your own in configs/. For several
# workers, first run `ssh-add ~/.ssh/google_compute_engine`. The TPU's service account must be able to
# write to the bucket. `gcloud compute tpus tpu-vm`, which this calls, does not cover TPU7x and later.
set -euo pipefail
# shellcheck source=launch/commands.sh
source "$(dirname "$0")/commands.sh"

on_workers() {
  local command
  printf -v command ' %q' "$@"
  perform gcloud compute tpus tpu-vm ssh "$tpu" "${flags[@]}" "--command=bash tpu-worker.sh$command"
}

action='' tpu='' flags=(--worker=all)
while [[ $# -gt 0 && $1 != -- ]]; do
  case ${1%%=*} in
    --dry-run) dry_run=yes ;;
    --config | --config.* | --workdir) usage "$1 is for cssl-jax. Put it after --." ;;
    --worker | --command) usage "$1 cannot be used with this launcher." ;;
    --?*) flags+=("$1") ;;
    *)
      [[ -z $tpu && $1 != -* ]] || usage "$1 is not understood. Write flags as --zone=ZONE."
      if [[ -z $action ]]; then action=$1; else tpu=$1; fi
      ;;
  esac
  shift
done
[[ $action =~ ^(start|status|stop)$ ]] || usage "Begin with start, status or stop."
[[ -n $tpu ]] || usage "Name the TPU."
[[ -n $dry_run ]] || command -v gcloud >/dev/null || usage "Install gcloud, Google Cloud's command."

if [[ $action != start ]]; then
  [[ $# -eq 0 ]] || usage "Only start takes arguments after --."
  on_workers "$action"
  exit
fi

[[ $# -gt 1 ]] || usage "Give the arguments of cssl-jax after --."
shift
[[ " $*" =~ (--workdir[= ]| evaluate )gs:// ]] ||
  echo "Warning: the run's directory is not in gs://. A worker's disk is lost with the TPU." >&2

root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export COPYFILE_DISABLE=1 # Or the tar of macOS adds a ._ file beside each config.
perform tar -czf "$scratch/cssl-jax.tar.gz" -C "$root" --exclude=__pycache__ \
  cssl_jax configs launch pyproject.toml constraints.txt README.md LICENSE
perform gcloud compute tpus tpu-vm scp "$scratch/cssl-jax.tar.gz" "$root/launch/tpu-worker.sh" \
  "$tpu:" "${flags[@]}"
# In two calls, so that no worker starts and waits for one whose install has failed.
on_workers install
on_workers start "$@"
