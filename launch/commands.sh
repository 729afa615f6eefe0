# shellcheck shell=bash
# Sourced by the launchers that have a --dry-run, which sets $dry_run.

dry_run='' overrides=()

# Ends with the comment at the top of the launcher, and what was wrong.
usage() {
  sed -n '1d; /^#/!q; s/^# \{0,1\}//p' "$0" >&2
  echo "Error: $*" >&2
  exit 2
}

# Prints a command so that a shell can read it back, and runs it unless this is a dry run.
perform() {
  printf '%q ' "$@"
  echo
  [[ -n $dry_run ]] || "$@"
}

cssl_jax() {
  perform "$(dirname "$0")/local.sh" "$@"
}

# Takes --out, --dry-run or --config.KEY=VALUE, and fails on any other argument.
common_flag() {
  case $1 in
    --out=*) out=${1#*=} ;;
    --dry-run) dry_run=yes ;;
    --config.*=*) overrides+=("$1") ;;
    *) return 1 ;;
  esac
}

# start_run SEED CONFIG METHODS [KEY=VALUE | --FLAG]... trains in a directory of $out, and leaves it
# in $run. A KEY=VALUE goes into the directory's name, and a --FLAG does not.
start_run() {
  local seed=$1 config=$2 methods=$3 setting flags=("--config.seed=$1")
  shift 3
  run=$out/$config-${methods/,/-}
  for setting in "$@"; do
    if [[ $setting == --* ]]; then
      flags+=("$setting")
    else
      run+=-${setting#*.}
      flags+=("--config.$setting")
    fi
  done
  run+=-seed=$seed
  cssl_jax "--config=$config:$methods" "--workdir=$run" "${flags[@]}" ${overrides[@]+"${overrides[@]}"}
}
