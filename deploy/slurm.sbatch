#!/usr/bin/env bash
# Runs one Tilewright job on a Slurm allocation, and requeues it at the time limit. See docs/slurm.md.
#
#   sbatch --nodes=4 --gpus-per-node=4 deploy/slurm.sbatch raw.zarr smooth.zarr gaussian sigma=2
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
set -u

say() { echo "tilewright on Slurm: $*" >&2; }
refuse() { say "$@"; exit 2; }

# Ray's socket paths begin with this folder, and must fit in 107 bytes.
new_scratch() {
  local parent=${TMPDIR:-/tmp}
  ((${#parent} <= 26)) || parent=/tmp
  mktemp -d "$parent/tw-XXXXXXXX"
}

# Port 0 is any free port, so jobs can share a node. Slurm signals every process of a job that it preempts:
# with those signals blocked, Ray outlasts the suspension.
# The head's client server refuses port 0. Its port stays bound here, or another process could be given it first.
run_ray() {
  trap '' TERM USR1
  for _ in 1 2 3; do # Ray gives up if its agents are slow to start, as on a cold shared file system.
    python3 -c 'import os, signal, socket, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGUSR1])
if "--head" in sys.argv:
    spare = socket.socket()
    spare.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    spare.bind(("", 0))
    spare.set_inheritable(True)
    sys.argv.append(f"--ray-client-server-port={spare.getsockname()[1]}")
os.execvp("ray", ["ray", *sys.argv[1:]])' start --block --temp-dir="$scratch" --min-worker-port=0 --max-worker-port=0 \
      --dashboard-agent-listen-port=0 --object-store-memory=$((256 << 20)) --include-log-monitor=false "$@"
    [[ ! -s $scratch/ray_current_cluster ]] || break
  done < /dev/null > "$scratch/ray.log" 2>&1
}

last_words() { grep -v state-dump "$scratch/ray.log" | tail -n 20; }

end_tree() {
  local child
  kill -STOP "$1" 2> /dev/null
  for child in $(pgrep -P "$1"); do end_tree "$child"; done
  kill -KILL "$1" 2> /dev/null
}

# A Ray that crashes leaves its agents behind. Slurm gives the script, and each task, a process group of its own.
end_orphans() {
  local orphan
  for orphan in $(pgrep -g $$); do
    ((orphan == $$)) || end_tree "$orphan"
  done
}

# Runs on each node, until its input closes.
# shellcheck disable=SC2317
serve() {
  trap '' TERM USR1
  scratch=$(new_scratch) || exit 1
  trap 'rm -rf "$scratch"' EXIT
  export TILEWRIGHT_SCRATCH=$scratch CUPY_CACHE_DIR=${CUPY_CACHE_DIR:-$scratch/cupy}
  export CUDA_CACHE_PATH=${CUDA_CACHE_PATH:-$scratch/cuda}
  run_ray --address="$1" --num-cpus="$SLURM_CPUS_ON_NODE" --num-gpus="${SLURM_GPUS_ON_NODE:-0}" &
  local ray=$!
  while kill -0 "$ray" 2> /dev/null; do
    if read -r -t 1 || (($? <= 128)); then # Above 128, the read timed out.
      disown "$ray" && end_tree "$ray"
      return 0
    fi
  done
  say "Ray ended on $SLURMD_NODENAME: $(last_words)"
  end_orphans
  return 1
}

[[ ${SLURM_JOB_ID:-} ]] || refuse "Submit this script with sbatch."
(($# >= 3)) || refuse "Give SOURCE, OUTPUT and the steps after the script's name."
for program in tilewright ray python3; do
  command -v $program > /dev/null || refuse "$program is not on PATH. Activate Tilewright's environment before sbatch."
done

# The token travels in the environment, which other users cannot read.
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled
export RAY_memory_monitor_refresh_ms=0 # Or Ray kills workers for other jobs' use of memory.
unset RAY_ADDRESS RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER

name=$(scontrol show node "$SLURMD_NODENAME" | grep -oP 'NodeAddr=\K\S+')
host=${TILEWRIGHT_HEAD_IP:-$(getent ahosts "$name" | awk '$1 !~ /^(127\.|::1$)/ { print $1; exit }')}
[[ $host ]] || host=$(hostname -I | cut -d' ' -f1)

warned='' ending='' head='' nodes='' driver=''
suspend() { [[ -z $driver ]] || kill -"$1" "$driver" 2> /dev/null; }
trap 'warned=yes; suspend USR1' USR1
trap 'ending=yes; suspend TERM' TERM

scratch=$(new_scratch) || exit 1
clean_up() {
  if [[ $nodes ]]; then
    exec {leash}>&-
    for _ in {1..100}; do kill -0 "$nodes" 2> /dev/null && sleep 0.1; done
  fi
  [[ -z $head ]] || { disown "$head" && end_tree "$head"; } 2> /dev/null
  end_orphans
  head='' nodes=''
  rm -rf "$scratch"
}
trap clean_up EXIT

# The head computes nothing. Without this file in its HOME, it would ask the cloud metadata addresses.
echo '{}' > "$scratch/ray_bootstrap_config.yaml"
PYTHONUSERBASE=${PYTHONUSERBASE:-~/.local} HOME=$scratch DASHBOARD_METRIC_PORT=0 \
  run_ray --head --node-ip-address="$host" --port=0 --num-cpus=0 --num-gpus=0 --include-dashboard=false --no-monitor &
head=$!
until [[ -s $scratch/ray_current_cluster ]]; do
  [[ -z $warned$ending ]] || { say "Stopped before Ray was up."; exit 75; }
  kill -0 "$head" 2> /dev/null || { say "Ray did not start: $(last_words)"; exit 1; }
  sleep 0.2
done
address=$(< "$scratch/ray_current_cluster")
say "Attempt $((${SLURM_RESTART_COUNT:-0} + 1)), on $SLURM_JOB_NODELIST, with Ray at $address."

exec {leash}> >(
  exec srun --export=ALL --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    --mpi=none --kill-on-bad-exit=0 --wait=0 \
    bash -c "$(declare -f say new_scratch run_ray last_words end_tree end_orphans serve); serve $address"
)
nodes=$!

# `auto` would look before the nodes have joined, and find no GPU. Your own options come later, and win.
device=$( ((${SLURM_GPUS_ON_NODE:-0})) && echo gpu || echo cpu)
RAY_TMPDIR=$scratch tilewright run --address "$address" --device "$device" --grace 20 --json "$@" \
  > "$scratch/result.json" {leash}>&- &
driver=$!
[[ -z $warned$ending ]] || suspend TERM

broken=''
while kill -0 $driver 2> /dev/null; do
  # The driver would wait for workers until the time limit.
  if [[ -z $broken$ending ]] && ! { kill -0 "$nodes" && kill -0 "$head"; } 2> /dev/null; then
    broken=yes
    kill -0 "$head" 2> /dev/null || say "Ray's head ended: $(last_words)"
    suspend TERM
  fi
  sleep 0.2
done
wait $driver
status=$?
driver=''
cat "$scratch/result.json"
read -r state computed < <(python3 -c 'import json, sys
result = json.load(sys.stdin)
print(result["state"], result["objects"]["computed"])' < "$scratch/result.json" 2> /dev/null)
# A crash on the way out, after the run has reported how it ended, changes nothing in the store.
# Nor does SIGUSR1 or SIGTERM before the run is ready for them.
if ((status > 128)); then
  case $state:$status in complete:*) status=0 ;; suspended:* | :138 | :143) status=75 ;; esac
fi
clean_up

# After SIGTERM, Slurm itself knows whether the job was preempted or cancelled.
if ((status != 75)) || [[ $ending ]]; then
  exit $status
elif [[ $broken ]]; then
  say "Not requeued: Ray's head, or every node, ended during the run."
  exit 1
elif [[ -z $warned ]]; then
  say "Not requeued: the run was paused, or another run holds the output."
elif ((${computed:-0} == 0)); then
  say "Not requeued: this attempt finished no chunk, so the next would not either. Give it a longer --time."
elif ((${SLURM_RESTART_COUNT:-0} >= ${TILEWRIGHT_MAX_REQUEUES:-100})); then
  say "Not requeued: it has restarted ${SLURM_RESTART_COUNT:-0} times, which is TILEWRIGHT_MAX_REQUEUES."
else
  say "Requeueing, as the time limit is near."
  # In a job array, a bare number may stand for the whole array.
  job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_${SLURM_ARRAY_TASK_ID}}
  scontrol requeue "${job:-$SLURM_JOB_ID}"
fi
exit 75
