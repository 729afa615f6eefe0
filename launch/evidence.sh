#!/usr/bin/env bash
# The sweeps of docs/results.md, at sizes that a CPU can run.
#
#   launch/evidence.sh cifar20|digits|length|glad [--seeds=A,B] [--out=runs/evidence] [--dry-run]
#                      [--config.KEY=VALUE...]
#
# cifar20 needs --config.data.path. What is finished is not done again, and what was stopped resumes.
set -euo pipefail
# shellcheck source=launch/commands.sh
source "$(dirname "$0")/commands.sh"

study='' seeds='' out=runs/evidence
for argument in "$@"; do
  case $argument in
    cifar20 | digits | length | glad) study=$argument ;;
    --seeds=*) seeds=${argument#*=} ;;
    *) common_flag "$argument" || usage "$argument is not understood." ;;
  esac
done

# compare SEEDS CONFIG METHODS [KEY=A,B]...
compare() { sweep "${@:2}" "--seeds=${seeds:-$1}" "--out=$out/$study.html"; }

case $study in
  cifar20) compare 0,1 cifar20 "$(echo moco,{finetune,cassle,augneg,joint})" ;;
  digits) # The recipes were chosen with other seeds.
    compare 10,11,12 demo "$(echo {moco,simclr,supcon,byol,simsiam,barlow,vicreg},{finetune,cassle,augneg} \
      simclr,{joint,ewc,si,der,lump,less_forget,pfr} {mae,simmim},finetune supervised,{finetune,glad})"
    ;;
  length)
    compare 10,11,12 demo "$(echo moco,{finetune,cassle,augneg,lump})" \
      evaluation.split=validation train.epochs=8,30,100
    ;;
  glad)
    compare 0,1,2 demo "$(echo supervised,{finetune,glad})" \
      evaluation.split=validation strategy.weight=0,0.0001,0.001,0.01,0.1
    ;;
  *) usage "Name the study." ;;
esac
