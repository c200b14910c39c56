#!/usr/bin/env bash
# From the checkout: sbatch configs/slurm.sbatch METHOD [any further arguments of `train`]
# The run folder must be on a file system that all nodes share. Fifteen minutes before its time is up, the job
# finishes its rollout, saves a checkpoint and requeues itself. A requeued job resumes.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@900
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
method=${1:?name a method}
shift
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
gpus=${SLURM_GPUS_PER_NODE##*:} # It may start with a type, as in h100:8.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=900 # After a SIGTERM, the launcher would kill its workers in 30 seconds.

# The exit status of a process. A trapped signal ends `wait` before the process ends.
outlast() {
  while kill -0 "$1" 2>/dev/null; do wait "$1" || true; done
  wait "$1"
}

# Runs on each node. Slurm signals all of a step's processes, so only this shell listens, and tells the workers once.
launch() {
  trap '' USR1
  .venv/bin/accelerate launch --machine_rank "$SLURM_NODEID" "$@" &
  launcher=$!
  trap 'pkill -TERM -P "$launcher"' USR1
  trap : TERM
  outlast "$launcher"
}

srun --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
  bash -c "$(declare -f outlast launch); launch \"\$@\"" launch \
  --config_file configs/fsdp2.yaml \
  --num_machines "$SLURM_NNODES" --num_processes $((SLURM_NNODES * gpus)) \
  --main_process_ip "$head" --main_process_port 29500 \
  -m grpo_recipes.cli train "$method" --preset paper --out "runs/$(basename "$method")-paper" --resume "$@" &
step=$!

warned=false status=0
trap 'warned=true; kill -USR1 "$step" || true' USR1
trap : TERM
outlast "$step" || status=$?
if $warned && ((status)); then scontrol requeue "$SLURM_JOB_ID"; fi
exit "$status"
