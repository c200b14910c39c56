#!/usr/bin/env bash
# From the checkout: sbatch configs/slurm.sbatch expo
# The run folder must be on a file system that all nodes share. A requeued job resumes.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --time=24:00:00
#SBATCH --requeue
set -euo pipefail
method=${1:?name a method}
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# Each node expands its own $SLURM_NODEID.
srun --kill-on-bad-exit=1 bash -c 'exec .venv/bin/accelerate launch --machine_rank "$SLURM_NODEID" "$@"' launch \
  --config_file configs/fsdp2.yaml \
  --num_machines "$SLURM_NNODES" --num_processes $((SLURM_NNODES * SLURM_GPUS_PER_NODE)) \
  --main_process_ip "$head" --main_process_port 29500 \
  -m grpo_recipes.cli train "$method" --preset paper --out "runs/$method-paper" --resume
