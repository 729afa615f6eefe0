#!/usr/bin/env bash
# Submits cssl-jax to SLURM, with one task for each GPU. The job goes back into the queue when it
# is preempted or nears its time limit, and resumes from there.
#
#   launch/slurm.sh [--dry-run] [--gpus-per-node=1] [--SBATCH-OPTION[=VALUE]...] -- ARGUMENT...
#   launch/slurm.sh --nodes=2 --gpus-per-node=4 --time=12:00:00 -- --config=cifar100
#
# What follows -- goes to cssl-jax. The checkout must be on storage that the nodes share, and a
# requeued job runs its code as it is by then. Five minutes before the time limit the tasks save and
# exit, so --time must be at least 10 minutes. Under PreemptMode=CANCEL, submit the job again. Under
# a small disk quota, first point XDG_CACHE_HOME, TFDS_DATA_DIR and CSSL_VENV to scratch space.
set -euo pipefail
# shellcheck source=launch/commands.sh
source "$(dirname "$0")/commands.sh"
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh"

gpus=--gpus-per-node=1 options=()
while [[ $# -gt 0 && $1 != -- ]]; do
  case ${1%%=*} in
    --dry-run) dry_run=yes ;;
    --gpus-per-node) gpus=$1 ;;
    --gres) if [[ $1 == *gpu* ]]; then gpus=$1; else options+=("$1"); fi ;;
    # JAX takes the GPU numbered SLURM_LOCALID, so each task must see all of its node's.
    --gpus | --gpus-per-* | --gpu-bind | --ntasks | --ntasks-per-*)
      usage "$1 would upset the one task for each GPU. Use --nodes and --gpus-per-node."
      ;;
    --signal | --wrap | --array) usage "$1 cannot be used with this launcher." ;;
    --config | --config.* | --workdir) usage "$1 is for cssl-jax. Put it after --." ;;
    --?*) options+=("$1") ;;
    *) usage "$1 is not understood. Write sbatch's options in full, as in --partition=gpu." ;;
  esac
  shift
done
[[ $# -gt 1 ]] || usage "Give the arguments of cssl-jax after --."
shift
[[ $gpus =~ ^[^,]*[=:]([1-9][0-9]*)$ ]] || usage "$gpus must name one number of GPUs, such as 4."
tasks=${BASH_REMATCH[1]}

if [[ -z $dry_run ]]; then
  command -v sbatch >/dev/null || fail "There is no sbatch here. Run this on a login node."
  # Here, since the nodes may have no network. A login node has no GPU to detect.
  CSSL_DEVICE=${CSSL_DEVICE:-cuda12} prepare_environment download
fi

# Of an option given twice, sbatch takes the later.
perform sbatch --job-name=cssl-jax --nodes=1 --cpus-per-task=8 "$gpus" "--ntasks-per-node=$tasks" \
  --requeue --open-mode=append --signal=B:USR1@300 ${options[@]+"${options[@]}"} \
  "$ROOT/launch/slurm-job.sh" "$VENV/bin/python" -m cssl_jax.main "$@"
