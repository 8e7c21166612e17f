#!/usr/bin/env bash
# Runs one Tilewright job on a Slurm allocation, and requeues it at the time limit. See docs/reference/slurm.md.
#
#   sbatch --nodes=4 --gpus-per-node=4 deploy/slurm.sbatch raw.zarr smooth.zarr gaussian sigma=2
#
# It starts a copy on each node, with a worker for each GPU. Without GPUs, delete the --gpus-per-node line below, and
# each core gets a worker. To resume, repeat the sbatch command. All attempts append to one log.
#
# Two to three minutes before the time limit, or on `scancel --batch --signal=USR1`, it suspends the run and requeues
# the job. On preemption, scancel or a node's failure, Slurm decides whether to requeue. Otherwise it exits as the run
# did. Compiled kernels are kept between attempts only if you set CUPY_CACHE_DIR.
#
# Nodes may be shared: each copy has its own ports and temporary folder, uses only what Slurm gave it, and ends only
# its own processes. A job that is killed outright leaves a small tw-* folder in TMPDIR or /tmp.
#
# The words after the script are those of `tilewright run`. Options given to sbatch replace these:
#SBATCH --job-name=tilewright
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=32G
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

not_requeued() { echo "tilewright on Slurm: Not requeued: $*." >&2; exit 75; }

# The token travels in the environment, which other users cannot read.
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token TILEWRIGHT_BATCH=$SLURM_JOB_ID.${SLURM_RESTART_COUNT:-0}
[[ $CUPY_CACHE_DIR ]] || export CUPY_CACHE_IN_MEMORY=1 CUDA_CACHE_DISABLE=1 # Nodes may not write to your home.
device=$( ((SLURM_GPUS_ON_NODE)) && echo gpu || echo cpu)                   # Your own options come later, and win.
results=$(mktemp) && trap 'rm -f "$results"' EXIT

trap 'warned=yes; scancel --signal=USR1 "$SLURM_JOB_ID"' USR1
trap 'ending=yes' TERM
srun --export=ALL --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
  --mpi=none --kill-on-bad-exit=0 --wait=0 tilewright run --join --device "$device" --grace 20 --json "$@" > "$results" &
while wait $!; status=$?; kill -0 $! 2> /dev/null; do :; done # A signal ends `wait` early.

# One node's trouble does not undo a complete output. After SIGTERM, Slurm knows whether to requeue.
grep -m1 '^{"state": "complete"' "$results" && exit 0
cat "$results"
((status == 75 || status > 128)) && [[ ! $ending ]] || exit "$status"
[[ $warned ]] || not_requeued "the run was paused or killed, or another run holds the output"
grep -q '"computed": [1-9]' "$results" || not_requeued "this attempt finished no chunk. Give it a longer --time"
((SLURM_RESTART_COUNT < ${TILEWRIGHT_MAX_REQUEUES:-100})) || not_requeued "it has reached TILEWRIGHT_MAX_REQUEUES"
scontrol requeue "${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_}${SLURM_ARRAY_TASK_ID:-$SLURM_JOB_ID}"
exit 75
