#!/usr/bin/env bash
# Two rows of the GLAD paper's Table 2: pre-trains on tasks 0 to 4, then goes on from that encoder
# through tasks 5 to 8 with labels, once without GLAD and once with it.
#
#   launch/glad.sh supervised|simmim|mae [--out=runs/glad] [--dry-run] [--config.KEY=VALUE...]
#
# The flags --config.* go to all three runs. Started again, it skips what is finished.
set -euo pipefail
# shellcheck source=launch/commands.sh
source "$(dirname "$0")/commands.sh"

run() {
  cssl_jax "$@" ${overrides[@]+"${overrides[@]}"}
}

objective='' out=runs/glad
for argument in "$@"; do
  case $argument in
    supervised | simmim | mae) objective=$argument ;;
    *) common_flag "$argument" || usage "$argument is not understood." ;;
  esac
done
[[ -n $objective ]] || usage "Name the objective to pre-train with."

first=$out/$objective-pretraining
second=("--config.encoder.init_from=$first")
if [[ $objective != supervised ]]; then # Table 3's rate after masked pre-training.
  second+=(--config.{optimizer,evaluation.finetune}.learning_rate=1e-3)
fi
if [[ $objective == mae ]]; then
  second+=(--config.encoder.{name=vit_base,pooling=mean})
  second+=(--config.{optimizer,evaluation.finetune}.layer_decay=0.65)
fi

run "--config=imagenet_split:$objective,finetune" "--workdir=$first" \
  --config.scenario.held_out=5 --config.evaluation.methods=
for strategy in finetune glad; do
  run "--config=glad:supervised,$strategy" "--workdir=$out/$objective-$strategy" "${second[@]}"
done
