#!/usr/bin/env bash
# Compares methods at a size that a CPU can run: trains each one for each seed, and reports them.
#
#   launch/evidence.sh cifar20|digits|length|glad [--seeds=A,B] [--out=runs/evidence] [--dry-run]
#                      [--config.KEY=VALUE...]
#
# cifar20 needs --config.data.path. What is finished is not done again, and what was stopped resumes.
set -euo pipefail
# shellcheck source=launch/commands.sh
source "$(dirname "$0")/commands.sh"

# train CONFIG METHODS [KEY=VALUE...]
train() {
  for seed in ${seeds//,/ }; do
    start_run "$seed" "$@" --config.evaluation.report=False
    runs+=("$run")
  done
}

study='' seeds='' out=runs/evidence runs=()
for argument in "$@"; do
  case $argument in
    cifar20 | digits | length | glad) study=$argument ;;
    --seeds=*) seeds=${argument#*=} ;;
    *) common_flag "$argument" || usage "$argument is not understood." ;;
  esac
done
[[ $seeds =~ ^([0-9]+(,[0-9]+)*)?$ ]] || usage "--seeds takes numbers, as in --seeds=0,1."

case $study in
  cifar20)
    seeds=${seeds:-0,1}
    for strategy in finetune cassle augneg joint; do
      train cifar20 "moco,$strategy"
    done
    ;;
  digits)
    seeds=${seeds:-10,11,12} # The recipes were chosen with others.
    for methods in {moco,simclr,supcon,byol,simsiam,barlow,vicreg},{finetune,cassle,augneg} \
      simclr,{joint,ewc,si,der,lump,less_forget,pfr} {mae,simmim},finetune \
      supervised,{finetune,glad}; do
      train demo "$methods"
    done
    ;;
  length)
    seeds=${seeds:-10,11,12}
    for strategy in finetune cassle augneg lump; do
      for epochs in 8 30 100; do # It chooses a default, so it must not see the test images.
        train demo "moco,$strategy" evaluation.split=validation "train.epochs=$epochs"
      done
    done
    ;;
  glad)
    seeds=${seeds:-0,1,2}
    train demo supervised,finetune evaluation.split=validation
    for weight in 0 0.0001 0.001 0.01 0.1; do
      train demo supervised,glad evaluation.split=validation "strategy.weight=$weight"
    done
    ;;
  *) usage "Name the study." ;;
esac
cssl_jax report "${runs[@]}" "--out=$out/$study.html"
