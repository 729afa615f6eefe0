#!/usr/bin/env bash
# The sweeps of docs/results.md, at sizes that a CPU can run.
#
#   launch/evidence.sh STUDY [--seeds=A,B] [--out=runs/evidence] [--dry-run] [--config.KEY=VALUE...]
#
# The studies order, transfer, masked, cifar20 and glad-pretrained need --config.data.path. digits,
# length and glad are on the bundled digits. What is finished is not done again, and what was
# stopped resumes.
set -euo pipefail
# shellcheck source=launch/commands.sh
source "$(dirname "$0")/commands.sh"

study='' seeds='' out=runs/evidence
for argument in "$@"; do
  case $argument in
    order | transfer | masked | cifar20 | digits | length | glad | glad-pretrained) study=$argument ;;
    --seeds=*) seeds=${argument#*=} ;;
    *) common_flag "$argument" || usage "$argument is not understood." ;;
  esac
done

# compare SEEDS CONFIG METHODS [KEY=A,B]...
compare() { sweep "${@:2}" "--seeds=${seeds:-$1}" "--out=$out/$study.html"; }

plain_tuning=(--config.evaluation.{tasks=3,finetune.{mixup=0,cutmix=0,crop_scale_from=0.4}})

case $study in
  order) # As in the AugNeg paper: the statistics update, and the first task has no teacher.
    compare 0 domains "$(echo {simclr,moco},{finetune,cassle,augneg,joint})" train.steps=80,320 \
      --config.train.{precision=bfloat16,batch_norm=updated,protect_start=False}
    ;;
  transfer)
    compare 0 domains "$(echo supervised,{finetune,glad})" "${plain_tuning[@]}" \
      --config.{encoder.init_from=facebook/dinov2-small,data.image_size=56} \
      --config.{train.{precision=bfloat16,steps=40},optimizer.learning_rate=1e-4,strategy.weight=0.1} \
      --config.evaluation.{methods=finetune\,knn,encoders=last} \
      --config.evaluation.finetune.{epochs=3,batch_size=48,warmup_epochs=0.3} \
      --config.evaluation.finetune.{learning_rate=0.02,layer_decay=0.2}
    ;;
  masked)
    compare 0 folder mae,finetune "${plain_tuning[@]}" --config.train.{epochs=15,batch_size=64} \
      --config.scenario.{kind=domain,domains=bloodcells\,eurosat\,signs\,everyday,held_out=1} \
      --config.evaluation.{methods=finetune\,linear,scope=per_task} \
      --config.evaluation.finetune.{epochs=15,batch_size=64,learning_rate=0.016}
    ;;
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
    compare 0,1,2,3,4,5,6,7,8,9 demo "$(echo supervised,{finetune,glad})" \
      evaluation.split=validation strategy.weight=0.001,0.01
    ;;
  glad-pretrained)
    compare 0 domains "$(echo supervised,{finetune,glad})" \
      evaluation.split=validation optimizer.learning_rate=1e-5 strategy.weight=0.001,0.01,0.1 \
      --config.{encoder.init_from=facebook/dinov2-small,data.image_size=56} \
      --config.{train.steps=40,optimizer.train_last_blocks=0} \
      --config.evaluation.{tasks=2\,3,encoders=last,scope=per_task}
    ;;
  *) usage "Name the study." ;;
esac
