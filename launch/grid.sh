#!/usr/bin/env bash
# The sweeps that train and score one of the AugNeg paper's tables.
#
#   launch/grid.sh TABLE [--seeds=0,1,2] [--out=runs/augneg] [--jobs=1] [--dry-run]
#                  [--config.KEY=VALUE...]
#
# The variables CIFAR100, CIFAR10, STL10, IMAGENET100 and DOMAINNET may name the data's folders.
# Tables share their runs. What is finished is not done again, and what was stopped resumes.
set -euo pipefail
# shellcheck source=launch/commands.sh
source "$(dirname "$0")/commands.sh"

path_of() {
  local variable
  variable=$(tr '[:lower:]' '[:upper:]' <<<"$1")
  echo "${!variable:-}"
}

# train CONFIG "METHODS..." [KEY=A,B]... leaves the sweep's arguments in $cells.
train() {
  cells=("$@" "--seeds=$seed" "--jobs=$jobs" --out=)
  # The authors draw another class order for each seed.
  [[ $seed == 0 ]] || cells+=(--config.scenario.class_order=seeded)
  [[ -z $(path_of "$1") ]] || cells+=("--config.data.path=$(path_of "$1")")
  sweep "${cells[@]}"
}

# probe [FLAG...] scores the last encoders of those runs by the paper's protocol.
probe() {
  sweep "${cells[@]}" --config.evaluation.{protocol=paper,methods=linear,encoders=last} "$@"
}

cell() {
  train "$@"
  probe
}

transfer() {
  local name
  for name in "$@"; do
    if [[ $name == domainnet ]]; then
      probe --config.evaluation.transfer.{name=domainnet,"path=$(path_of "$name")",domain=clipart}
    else
      probe --config.evaluation.{"transfer.name=$name","transfer.path=$(path_of "$name")",image_size=96}
    fi
  done
}

# imagenet COMMAND "METHODS..." [KEY=A,B]... for each of the four ImageNet-100 scenarios.
imagenet() {
  "$1" imagenet100 "${@:2}"
  "$1" imagenet100 "${@:2}" scenario.num_tasks=10
  "$1" imagenet100 "${@:2}" scenario.kind=data
  "$1" imagenet100 "${@:2}" scenario.kind=data scenario.num_tasks=10
}

COMPARED=$(echo {moco,simclr,barlow,byol},cassle {moco,byol},augneg)
FINETUNED=$(echo {moco,simclr,barlow,byol},finetune)

table_1() {
  cell cifar100 "$(echo {moco,simclr,barlow,byol,vicreg},{joint,finetune,cassle,augneg} \
    {simclr,barlow,vicreg},{ewc,der,lump,less_forget})"
}

# Its report has the stability, and the plasticity against fine-tuning.
table_2() {
  train cifar100 "$(echo {moco,simclr,byol,vicreg},{finetune,cassle,augneg})"
  probe --config.evaluation.encoders=all "--out=$out/table-2-seed=$seed.html"
}

table_3() {
  for config in cifar100 imagenet100 domainnet; do
    cell "$config" "$(echo {moco,simclr,barlow,byol},joint)"
  done
  cell cifar100 "$FINETUNED $COMPARED" scenario.num_tasks=10
  imagenet cell "$FINETUNED $COMPARED"
  cell domainnet "$FINETUNED $COMPARED"
}

table_4() {
  train imagenet100 "$COMPARED"
  probe --config.evaluation.label_fraction=0.1
  probe --config.evaluation.label_fraction=0.01
  transfer cifar100 cifar10 stl10 domainnet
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
  for config in cifar100 imagenet100; do
    cell "$config" "$(echo {supcon,vicreg},{cassle,augneg})"
    cell "$config" "$(echo {supcon,vicreg},{cassle,augneg})" scenario.num_tasks=10
  done
}

to_small_sets() {
  train "$@"
  transfer cifar100 cifar10 stl10
}

table_7() { imagenet to_small_sets "$COMPARED"; }

to_clipart() {
  train "$@"
  transfer domainnet
}

table_8() { imagenet to_clipart "$COMPARED"; }

table_9() {
  cell cifar100 moco,augneg
  cell cifar100 moco,augneg objective.projector_hidden_dim=128,256,512,1024,4096,8192,16384
}

table_10() {
  imagenet cell moco,augneg
  cell domainnet moco,augneg
  imagenet cell moco,augneg objective.projector_hidden_dim=4096,8192
  cell domainnet moco,augneg objective.projector_hidden_dim=4096,8192
}

table_11() {
  cell cifar100 moco,augneg
  cell cifar100 moco,augneg objective.queue_size=256,512,1024,2048,4096,8192,16384,32768,131072
}

# The paper's 256 images are per GPU, on two.
table_12() { cell imagenet100 "$FINETUNED $COMPARED" train.batch_size=512; }

table='' seeds=0,1,2 out=runs/augneg jobs=1
for argument in "$@"; do
  case $argument in
    --seeds=*) seeds=${argument#*=} ;;
    --jobs=*) jobs=${argument#*=} ;;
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
