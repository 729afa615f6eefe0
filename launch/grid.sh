#!/usr/bin/env bash
# Trains and scores every cell of one of the AugNeg paper's tables, once for each seed.
#
#   launch/grid.sh TABLE [--seeds=0,1,2] [--out=runs/augneg] [--dry-run] [--config.KEY=VALUE...]
#
# The variables CIFAR100, CIFAR10, STL10, IMAGENET100 and DOMAINNET may name the data's folders.
# Tables share their runs. What is finished is not done again, and what was stopped resumes.
set -euo pipefail
# shellcheck source=launch/commands.sh
source "$(dirname "$0")/commands.sh"

# train CONFIG METHODS [KEY=VALUE...] leaves the run's directory in $run.
train() {
  local variable flags=()
  # The authors draw another class order for each seed.
  [[ $seed == 0 ]] || flags+=(--config.scenario.class_order=seeded)
  variable=$(tr '[:lower:]' '[:upper:]' <<<"$1")
  [[ -z ${!variable:-} ]] || flags+=("--config.data.path=${!variable}")
  start_run "$seed" "$@" ${flags[@]+"${flags[@]}"}
}

# probe [FLAG...] scores $run's last encoder by the paper's protocol.
probe() {
  cssl_jax evaluate "$run" --config.evaluation.{protocol=paper,methods=linear,encoders=last} "$@"
}

cell() {
  train "$@"
  probe
}

transfer() {
  local name variable
  for name in "$@"; do
    variable=$(tr '[:lower:]' '[:upper:]' <<<"$name")
    if [[ $name == domainnet ]]; then
      probe --config.evaluation.transfer.{name=domainnet,"path=${!variable:-}",domain=clipart}
    else
      probe --config.evaluation.{"transfer.name=$name","transfer.path=${!variable:-}",image_size=96}
    fi
  done
}

# imagenet COMMAND METHODS [KEY=VALUE...] for each of the four ImageNet-100 scenarios.
imagenet() {
  "$1" imagenet100 "${@:2}"
  "$1" imagenet100 "${@:2}" scenario.num_tasks=10
  "$1" imagenet100 "${@:2}" scenario.kind=data
  "$1" imagenet100 "${@:2}" scenario.kind=data scenario.num_tasks=10
}

COMPARED=({moco,simclr,barlow,byol}",cassle" {moco,byol}",augneg")
FINETUNED=({moco,simclr,barlow,byol}",finetune")

table_1() {
  for methods in {moco,simclr,barlow,byol,vicreg},{joint,finetune,cassle,augneg} \
    {simclr,barlow,vicreg},{ewc,der,lump,less_forget}; do
    cell cifar100 "$methods"
  done
}

table_2() {
  for objective in moco simclr byol vicreg; do
    train cifar100 "$objective,finetune"
    probe --config.evaluation.encoders=all
    baseline=$run
    for strategy in cassle augneg; do
      train cifar100 "$objective,$strategy"
      probe --config.evaluation.encoders=all "--baseline=$baseline"
    done
  done
}

table_3() {
  for config in cifar100 imagenet100 domainnet; do
    for objective in moco simclr barlow byol; do cell "$config" "$objective,joint"; done
  done
  for methods in "${FINETUNED[@]}" "${COMPARED[@]}"; do
    cell cifar100 "$methods" scenario.num_tasks=10
    imagenet cell "$methods"
    cell domainnet "$methods"
  done
}

table_4() {
  for methods in "${COMPARED[@]}"; do
    train imagenet100 "$methods"
    for fraction in 0.1 0.01; do probe "--config.evaluation.label_fraction=$fraction"; done
    transfer cifar100 cifar10 stl10 domainnet
  done
}

table_5() {
  local no_current=strategy.current_negatives_in_l2=False
  local no_teacher=strategy.teacher_negatives_in_l1=False
  cell cifar100 moco,augneg
  cell cifar100 moco,augneg "$no_current"
  cell cifar100 moco,augneg "$no_teacher"
  cell cifar100 moco,augneg "$no_current" "$no_teacher"
  cell cifar100 moco,cassle objective.queue_size=131072
}

table_6() {
  for methods in {supcon,vicreg},{cassle,augneg}; do
    for config in cifar100 imagenet100; do
      cell "$config" "$methods"
      cell "$config" "$methods" scenario.num_tasks=10
    done
  done
}

to_small_sets() {
  train "$@"
  transfer cifar100 cifar10 stl10
}

table_7() { for methods in "${COMPARED[@]}"; do imagenet to_small_sets "$methods"; done; }

to_clipart() {
  train "$@"
  transfer domainnet
}

table_8() { for methods in "${COMPARED[@]}"; do imagenet to_clipart "$methods"; done; }

table_9() {
  cell cifar100 moco,augneg
  for size in 128 256 512 1024 4096 8192 16384; do
    cell cifar100 moco,augneg "objective.projector_hidden_dim=$size"
  done
}

table_10() {
  imagenet cell moco,augneg
  cell domainnet moco,augneg
  for size in 4096 8192; do
    imagenet cell moco,augneg "objective.projector_hidden_dim=$size"
    cell domainnet moco,augneg "objective.projector_hidden_dim=$size"
  done
}

table_11() {
  cell cifar100 moco,augneg
  for size in 256 512 1024 2048 4096 8192 16384 32768 131072; do
    cell cifar100 moco,augneg "objective.queue_size=$size"
  done
}

# The paper's 256 images are per GPU, on two.
table_12() {
  for methods in "${FINETUNED[@]}" "${COMPARED[@]}"; do
    cell imagenet100 "$methods" train.batch_size=512
  done
}

table='' seeds=0,1,2 out=runs/augneg
for argument in "$@"; do
  case $argument in
    --seeds=*) seeds=${argument#*=} ;;
    [1-9] | 1[0-2])
      [[ -z $table ]] || usage "Give one table at a time."
      table=$argument
      ;;
    *) common_flag "$argument" || usage "$argument is not understood. The tables are 1 to 12." ;;
  esac
done
[[ -n $table ]] || usage "Name a table, from 1 to 12."
[[ $seeds =~ ^[0-9]+(,[0-9]+)*$ ]] || usage "--seeds takes whole numbers, such as 0,1,2."

for seed in ${seeds//,/ }; do
  "table_$table"
done
