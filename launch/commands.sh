# shellcheck shell=bash
# Sourced by the launchers that have a --dry-run, which sets $dry_run.

dry_run=''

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
