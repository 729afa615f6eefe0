#!/usr/bin/env bash
# The batch script that slurm.sh submits. It runs its arguments as the job's tasks, and requeues
# the job if they were stopped by preemption or for the time limit.
#
# SLURM runs a copy from its spool directory, so this sources nothing.
set -uo pipefail

warned='' timer='' interrupted=''

# shellcheck disable=SC2317,SC2329 # The trap calls it.
stop_tasks() {
  interrupted=yes
  [[ -z $warned ]] || return 0
  warned=yes
  echo "The job's time is nearly over. Asking the tasks to save."
  # This reaches the tasks alone. srun answers a SIGTERM of its own by killing them, which is
  # the last resort: a job that runs into its limit is not requeued.
  scancel --signal=TERM "$SLURM_JOB_ID"
  { sleep 180 && kill "$step"; } >/dev/null 2>&1 &
  timer=$!
}

echo "$(date): job $SLURM_JOB_ID starts, after ${SLURM_RESTART_COUNT:-0} requeues."
trap stop_tasks USR1
trap 'interrupted=yes' TERM # The tasks get it too, and have until this script ends to save.

# The first task to exit must not end the one that is still writing. Some versions of srun do not
# inherit the job's --cpus-per-task.
srun --kill-on-bad-exit=0 --wait=0 "--cpus-per-task=${SLURM_CPUS_PER_TASK:-1}" "$@" &
step=$!
while true; do # A signal makes `wait` return early.
  interrupted=''
  wait "$step"
  status=$?
  [[ -n $interrupted ]] || break
done
[[ -z $timer ]] || kill "$timer" 2>/dev/null
[[ $status != [02] ]] || exit "$status"

# A job that is no longer RUNNING was cancelled, or SLURM is requeueing it already. In a grace
# time it is still RUNNING, and only the tasks were signalled.
job=$(scontrol --oneliner show job "$SLURM_JOB_ID")
if [[ $job != *" JobState=RUNNING "* ]]; then
  echo "The job was ended from outside."
elif [[ -n $warned && $job == *" TimeLimit=00:0"* ]]; then
  echo "Not requeueing: under a limit of 10 minutes the job might never advance. Raise --time."
elif [[ -n $warned || ($job == *" PreemptTime="* && $job != *" PreemptTime=None"*) ]]; then
  echo "Requeueing."
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
